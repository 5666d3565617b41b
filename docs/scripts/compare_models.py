#!/usr/bin/env python3
"""Time `tensorjack bench` beside llama.cpp and PyTorch on the CPU, and print a Markdown table.

We and the peer take turns, several times over. Each row gives the median of each side's figures,
and the median and the range of the ratios within a turn.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

PHASES = {"prefill": (512, 512), "decode": (128, 1)}  # tokens in all, and in each step
Run = Callable[[list[list[int]]], None]


def llama_cpp(file: Path, threads: int) -> Run:
    from llama_cpp import Llama

    settings = {"n_ctx": 1024, "n_batch": 512, "n_threads": threads, "n_threads_batch": threads}
    model = Llama(str(file), flash_attn=True, verbose=False, **settings)

    def run(steps: list[list[int]]) -> None:
        model.reset()
        for step in steps:
            model.eval(step)

    return run


def pytorch(name: str, threads: int) -> Run:
    import torch
    import transformers

    torch.set_num_threads(threads)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def run(steps: list[list[int]]) -> None:
        cache = None
        with torch.inference_mode():
            for step in steps:
                ids = torch.tensor([step])
                cache = model(ids, past_key_values=cache, logits_to_keep=1).past_key_values

    return run


def peer_speed(run: Run, phase: str) -> float:
    """The method of `bench`: the median of three runs after a warm-up."""
    count, step = PHASES[phase]
    tokens = range(100, 100 + 37 * count, 37)
    steps = [list(tokens[start : start + step]) for start in range(0, count, step)]
    speeds = []
    for _ in range(4):
        began = time.perf_counter()
        run(steps)
        speeds.append(count / (time.perf_counter() - began))
    return statistics.median(speeds[1:])


def our_speeds(binary: str, file: Path, threads: int) -> dict[str, float]:
    command = [binary, "bench", "--backend", "cpu", "--model", str(file), "--json"]
    report = json.loads(subprocess.check_output([*command, "--threads", str(threads)]))
    return {phase: report[f"{phase}_tokens_per_s"] for phase in PHASES}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tensorjack binary")
    parser.add_argument("files", nargs="+", type=Path, help="GGUF files of one model")
    parser.add_argument("--pytorch", metavar="MODEL", help="compare with this model, in f32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    print("| Weights | Phase | Peer | tensorjack | Peer's | Ratio | Range |")
    print("|---|---|---|--:|--:|--:|--:|")
    for file in args.files:
        name = "PyTorch f32" if args.pytorch else "llama.cpp"
        peer = (
            pytorch(args.pytorch, args.threads) if args.pytorch else llama_cpp(file, args.threads)
        )
        turns: dict[str, list[tuple[float, float]]] = {phase: [] for phase in PHASES}
        for _ in range(args.rounds):
            for phase, speed in our_speeds(args.binary, file, args.threads).items():
                turns[phase].append((speed, peer_speed(peer, phase)))
        for phase, pairs in turns.items():
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            ratios = [a / b for a, b in pairs]
            print(
                f"| {file.stem} | {phase} | {name} | {ours:.0f} | {theirs:.0f} "
                f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
