#!/usr/bin/env python3
"""Compare `tensorjack finetune` with PyTorch and peft, on the CPU in f32.

agree: train both from one adapter on the same batches, compare the losses, then swap adapters
       and compare logits. Exits with 1 if they differ.
speed: time a step of each in turn, and report the ratios of time and of peak memory.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

LEARNING_RATE = 5e-4
RANK = 8
PROMPT = "The capital of France is"
TOLERANCE = 1e-3
WARM_UP_STEPS = 2


def run(command: list[str]) -> tuple[Any, int]:
    """Run a command that prints JSON. Return that, and its peak resident memory in bytes."""
    with tempfile.TemporaryFile("w+") as log:
        child = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log)
        assert child.stdout is not None
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            log.seek(0)
            sys.exit(f"{' '.join(command)} failed:\n{log.read()}")
    return json.loads(printed), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def ours(args: argparse.Namespace, command: str, model: str, *flags: object) -> tuple[Any, int]:
    common = [
        "--model",
        model,
        "--weights",
        "f32",
        "--backend",
        "cpu",
        "--threads",
        args.threads,
        "--json",
    ]
    return run([args.binary, command, *map(str, [*common, *flags])])


def our_training(args: argparse.Namespace, out: Path, *flags: object) -> tuple[Any, int]:
    data = ["--data", args.text, "--context", args.tokens, "--no-shuffle"]
    return ours(
        args,
        "finetune",
        args.model,
        *data,
        "--steps",
        args.steps,
        "--lr",
        LEARNING_RATE,
        "--out",
        out,
        *flags,
    )


def base_model(args: argparse.Namespace) -> Any:
    # Imported late: children inherit the peak memory of the process that measures theirs.
    import torch
    import transformers

    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)


def new_adapter(args: argparse.Namespace) -> Any:
    import peft

    targets = args.targets if args.targets == "all-linear" else args.targets.split(",")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=RANK, lora_alpha=2 * RANK, target_modules=targets
    )
    return peft.get_peft_model(base_model(args), config)


def their_training(args: argparse.Namespace, model: Any) -> dict[str, list[float]]:
    """Train as `finetune` does by default, on the windows that it cuts from a text."""
    import torch
    import transformers

    # In transformers 5, AutoTokenizer may split digits otherwise than tokenizer.json says.
    tokenizer: Any = transformers.PreTrainedTokenizerFast.from_pretrained(args.model)
    ids = tokenizer(args.text.read_text(encoding="utf-8-sig"), add_special_tokens=False).input_ids
    begin = [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
    size = args.tokens + 1 - len(begin)
    if len(ids) < size * args.steps:
        sys.exit(f"{args.text} has {len(ids)} tokens; {args.steps} steps need {size * args.steps}")
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, weight_decay=0.0)
    losses, seconds = [], []
    for step in range(args.steps):
        window = torch.tensor(begin + ids[step * size : (step + 1) * size])
        start = time.perf_counter()
        loss = torch.nn.functional.cross_entropy(
            model(window[None, :-1], use_cache=False).logits[0], window[1:]
        )
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
        losses.append(loss.item())
    return {"losses": losses, "step_seconds": seconds}


def logit_gap(args: argparse.Namespace, our_model: str, adapter: Path, their_model: Any) -> float:
    """The largest difference among our five highest logits after the prompt."""
    import torch

    result, _ = ours(
        args, "generate", our_model, "--adapter", adapter, "--prompt", PROMPT, "--max-tokens", 1
    )
    with torch.no_grad():
        logits = their_model(torch.tensor([result["prompt_tokens"]])).logits[0, -1]
    return max(
        abs(float(logit) - float(logits[int(token)]))
        for token, logit in result["top_logits"].items()
    )


def agree(args: argparse.Namespace, folder: Path) -> int:
    import peft

    start, theirs, mine = folder / "start", folder / "theirs", folder / "ours"
    model = new_adapter(args)
    model.save_pretrained(start)
    their_losses = their_training(args, model)["losses"]
    model.save_pretrained(theirs)
    our_losses = our_training(args, mine, "--adapter", start)[0]["losses"]
    with_ours = peft.PeftModel.from_pretrained(base_model(args), mine)
    gaps = {
        f"losses of {args.steps} steps": max(
            abs(a - b) for a, b in zip(our_losses, their_losses, strict=True)
        ),
        "logits with their adapter": logit_gap(args, args.model, theirs, model),
        "logits with our adapter": logit_gap(args, args.model, mine, with_ours),
    }
    if args.gguf:
        gaps["logits with our adapter, over the GGUF file"] = logit_gap(
            args, args.gguf, mine, with_ours
        )
    for name, gap in gaps.items():
        print(f"{name}: within {gap:.1e}")
    effect = logit_gap(args, args.model, start, with_ours)
    print(f"training itself moved the logits by {effect:.1e}")
    return 0 if all(gap <= TOLERANCE for gap in gaps.values()) and effect > 10 * TOLERANCE else 1


def speed(args: argparse.Namespace, folder: Path) -> int:
    seconds: dict[str, list[float]] = {"tensorjack": [], "PyTorch": []}
    peaks = dict.fromkeys(seconds, 0)
    peer = [sys.executable, __file__, *sys.argv[1:], "--peer"]
    for _ in range(args.rounds):
        flags = ["--rank", RANK, "--targets", args.targets, "--overwrite"]
        for name, (result, peak) in {
            "tensorjack": our_training(args, folder, *flags),
            "PyTorch": run(peer),
        }.items():
            seconds[name] += result["step_seconds"][WARM_UP_STEPS:]
            peaks[name] = max(peaks[name], peak)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    for name, median in medians.items():
        print(f"{name}: {median:.3f} s a step, {peaks[name] / 2**20:.0f} MiB at the peak")
    faster, memory = (
        medians["PyTorch"] / medians["tensorjack"],
        peaks["tensorjack"] / peaks["PyTorch"],
    )
    print(f"{faster:.2f} times PyTorch's speed, in {memory:.2f} of its memory")
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("check", choices=["agree", "speed"])
    parser.add_argument("binary", help="the tensorjack command")
    parser.add_argument("text", type=Path, help="a .txt file to train on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--gguf", help="the same model as an f32 GGUF file, for `agree`")
    parser.add_argument("--targets", default="q_proj,v_proj")
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, help="by default 20 for `agree`, and 7 for `speed`")
    parser.add_argument(
        "--rounds", type=int, default=2, help="turns that each side takes in `speed`"
    )
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    args.steps = args.steps or (20 if args.check == "agree" else 7)
    if args.check == "speed" and (args.steps <= WARM_UP_STEPS or args.rounds < 1):
        parser.error(f"`speed` needs a round of more than {WARM_UP_STEPS} steps")
    if args.peer:
        print(json.dumps(their_training(args, new_adapter(args))))
        return 0
    with tempfile.TemporaryDirectory() as folder:
        return (agree if args.check == "agree" else speed)(args, Path(folder))


if __name__ == "__main__":
    sys.exit(main())
