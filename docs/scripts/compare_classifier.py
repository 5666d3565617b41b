#!/usr/bin/env python3
"""Check `examples/classifier` beside the same recipe in PyTorch, under kills, and in TensorBoard.

It needs `torch` and `tensorboard`, and exits with status 1 if any of the three fails.
"""

import argparse
import gzip
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

EPOCHS, BATCH, HELD_OUT = 3, 64, 5000


def read(folder: Path, part: str) -> tuple[Any, Any]:
    def values(name: str, header: int) -> Any:
        data = bytearray(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()))
        return torch.frombuffer(data, dtype=torch.uint8, offset=header)

    return values("images-idx3", 16).view(-1, 1, 28, 28) / 255, values("labels-idx1", 8).long()


def accuracy(model: Any, images: Any, classes: Any) -> float:
    with torch.no_grad():
        guesses = torch.cat([model.eval()(part).argmax(1) for part in images.split(BATCH)])
    return float((guesses == classes).float().mean())


def pytorch(folder: Path, seed: int) -> float:
    """The test accuracy of the epoch with the best validation accuracy."""
    torch.manual_seed(seed)
    model = nn.Sequential()
    for inputs, outputs in [(1, 32), (32, 64)]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        model.extend([convolution, nn.BatchNorm2d(outputs), nn.MaxPool2d(2), nn.ReLU()])
    model.extend([nn.Flatten(), nn.Dropout(0.25), nn.Linear(64 * 7 * 7, 128)])
    model.extend([nn.ReLU(), nn.Linear(128, 10)])
    (images, classes), test = read(folder, "train"), read(folder, "t10k")
    held, rest = torch.randperm(len(images)).tensor_split([HELD_OUT])
    optimizer, steps = torch.optim.AdamW(model.parameters()), EPOCHS * len(rest.split(BATCH))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, cycle_momentum=False)
    results = []
    for _ in range(EPOCHS):
        for batch in rest[torch.randperm(len(rest))].split(BATCH):
            x = images[batch]
            x = torch.where(torch.rand(len(x), 1, 1, 1) < 0.5, x.flip(3), x)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(x), classes[batch]).backward()
            optimizer.step()
            schedule.step()
        results.append((accuracy(model, images[held], classes[held]), accuracy(model, *test)))
    return max(results)[1]


def curves(run: Path) -> dict[str, list[tuple[int, float]]]:
    log = EventAccumulator(str(run / "logs"), {"scalars": 0}).Reload()
    return {tag: [(it.step, it.value) for it in log.Scalars(tag)] for tag in log.Tags()["scalars"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the example's executable")
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    def ours(out: Path, timeout: float | None = None) -> float:
        command = [args.binary, f"--data={args.data}", f"--seed={args.seed}", f"--out={out}"]
        return float(subprocess.check_output(command, timeout=timeout).split()[-1])

    with tempfile.TemporaryDirectory() as folder:
        whole, killed, kills = Path(folder, "whole"), Path(folder, "killed"), 0
        start, our_accuracy, middle = time.monotonic(), ours(whole), time.monotonic()
        their_accuracy, end = pytorch(args.data, args.seed), time.monotonic()
        for share in [0.13, 0.31, 0.22]:
            try:
                ours(killed, share * (middle - start))
            except subprocess.TimeoutExpired:
                kills += 1
        ours(killed)
        files = ["checkpoint.safetensors", "model.safetensors", "best/model.safetensors"]
        same = all((whole / name).read_bytes() == (killed / name).read_bytes() for name in files)
        logged = curves(whole)
        same_curves = logged == curves(killed) and len(logged["validation/accuracy"]) == EPOCHS + 1
    print(f"ours: accuracy {our_accuracy:.4f} in {middle - start:.0f} s")
    print(f"PyTorch: accuracy {their_accuracy:.4f} in {end - middle:.0f} s")
    print(f"after {kills} kills: same files {same}, same curves {same_curves}")
    print("TensorBoard reads", {tag: len(points) for tag, points in logged.items()})
    return int(not (our_accuracy >= their_accuracy - 0.01 and kills > 0 and same and same_curves))


if __name__ == "__main__":
    sys.exit(main())
