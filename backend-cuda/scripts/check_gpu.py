#!/usr/bin/env python3
"""Run the conformance suite, the shared cases and `bench` beside PyTorch, on a CUDA machine.

Needs torch and transformers. Exits with 1 if any check fails.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

ROOT = Path(__file__).resolve().parents[2]
PROMPT_TOKENS, NEW_TOKENS, RUNS = 512, 128, 3


def run(*command: str | Path) -> bool:
    print("$", *command, flush=True)
    return subprocess.run(command, check=False).returncode == 0


def check_cases(binary: Path, backend: str, folder: Path) -> bool:
    if not (folder / "check.py").is_file():
        print(f"skipped the shared cases: {folder} has no check.py")
        return True
    return run(
        sys.executable,
        folder / "check.py",
        binary,
        backend,
        *sorted(folder.glob("*.jsonl")),
    )


def time_pytorch(name: str) -> dict[str, float]:
    """Times what `tensorjack bench` times, in eager mode and with no TF32."""
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    torch.nn.Module.cuda(model)

    def tokens_per_second(batches: list[list[int]]) -> float:
        seconds = []
        for _ in range(1 + RUNS):
            cache, start = None, time.perf_counter()
            for batch in batches:
                with torch.inference_mode():
                    ids = torch.tensor([batch], device="cuda")
                    output = model(ids, past_key_values=cache, logits_to_keep=1)
                    output.logits.argmax().item()
                cache = output.past_key_values
            seconds.append(time.perf_counter() - start)
        return sum(map(len, batches)) / statistics.median(seconds[1:])

    tokens = list(range(100, 100 + PROMPT_TOKENS))
    return {
        "prefill_tokens_per_s": tokens_per_second([tokens]),
        "decode_tokens_per_s": tokens_per_second([[token] for token in tokens[:NEW_TOKENS]]),
    }


def bench(binary: Path, backends: list[str], model: str) -> bool:
    peer = time_pytorch(model)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; tokens a second")
    print("| Backend | Weights | Prefill | Decode | Launches a token |\n|---|---|---|---|---|")
    print("| PyTorch | f32 |", *(f"{speed:,.0f} |" for speed in peer.values()), "|")
    sizes = [f"--prompt-tokens={PROMPT_TOKENS}", f"--new-tokens={NEW_TOKENS}"]
    for backend in backends:
        for weights in ("f32", "bf16", "q8_0", "q4_0"):
            choice = [
                f"--backend={backend}",
                f"--model={model}",
                f"--weights={weights}",
            ]
            command = [str(binary), "bench", "--json", *choice, *sizes]
            result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
            if result.returncode != 0:
                return False
            ours = json.loads(result.stdout)
            cells = (f"{ours[key]:,.0f} ({ours[key] / peer[key]:.2f}×) |" for key in peer)
            print(
                f"| {backend} | {weights} |",
                *cells,
                f"{ours['launches_per_token']:.0f} |",
            )
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, help="a tensorjack binary (default: build one)")
    parser.add_argument("--backends", nargs="+", default=["cuda"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--cases", type=Path, default=ROOT.parent / "shared" / "cases")
    args = parser.parse_args()

    binary = args.binary or ROOT / "target" / "release" / "tensorjack"
    build = ["cargo", "build", "--release", f"--target-dir={ROOT / 'target'}"]
    if not args.binary and not run(*build, f"--manifest-path={ROOT / 'cli' / 'Cargo.toml'}"):
        return 1
    passed = [run(binary, "conform", "--backend", backend) for backend in args.backends]
    passed += [check_cases(binary, backend, args.cases) for backend in args.backends]
    passed.append(bench(binary, args.backends, args.model))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
