#!/usr/bin/env python3
"""Time a training step of each model of `nn/benches/steps.rs` on us and on PyTorch, in turn.

Each side runs in a process of its own, and keeps its best time. PyTorch's memory is its peak beyond
what importing it takes; ours is the whole peak.
"""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import time
from typing import Any

MODELS = ["resnet18", "resnet18-small", "lstm", "transformer", "transformer-dropout"]
CLASSES, WIDTH = 1000, 256


def resnet(shape: list[int]) -> tuple[Any, Any]:
    import torch
    from torch import nn

    def layer(inputs: int, outputs: int, kernel: int, stride: int) -> list[Any]:
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        return [convolution, nn.BatchNorm2d(outputs)]

    stem = nn.Sequential(*layer(3, 64, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
    widths, head, blocks = [64, 64, 64, 128, 128, 256, 256, 512, 512], nn.Linear(512, CLASSES), []
    for inputs, outputs in zip(widths, widths[1:], strict=False):
        stride = outputs // inputs
        branch = [*layer(inputs, outputs, 3, stride), nn.ReLU(True), *layer(outputs, outputs, 3, 1)]
        shortcut = layer(inputs, outputs, 1, stride) if stride > 1 else []
        blocks.append(nn.ModuleList([nn.Sequential(*branch), nn.Sequential(*shortcut)]))
    images, labels = torch.randn(shape), torch.randint(CLASSES, shape[:1])

    def loss() -> Any:
        x = stem(images)
        for branch, shortcut in blocks:
            x = branch(x).add_(shortcut(x)).relu_()
        return nn.functional.cross_entropy(head(x.mean((2, 3))), labels)

    parameters = nn.ModuleList([stem, head, *blocks]).parameters()
    return loss, torch.optim.SGD(parameters, 1e-3, momentum=0.9)


def language_model(name: str) -> tuple[Any, Any]:
    import torch
    from torch import nn

    embedding, head = nn.Embedding(CLASSES, WIDTH), nn.Linear(WIDTH, CLASSES)
    if name == "lstm":
        body, ids = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True), torch.randint(CLASSES, [32, 64])
    else:
        dropout = 0.0 if name == "transformer" else 0.1
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout, batch_first=True)
        body, ids = nn.TransformerEncoder(layer, 4), torch.randint(CLASSES, [16, 128])
    mask = nn.Transformer.generate_square_subsequent_mask(ids.shape[1])

    def loss() -> Any:
        x = embedding(ids)
        x = body(x)[0] if name == "lstm" else body(x, mask, is_causal=True)
        return nn.functional.cross_entropy(head(x).flatten(0, 1), ids.flatten().flip(0))

    return loss, torch.optim.AdamW(nn.ModuleList([embedding, body, head]).parameters(), 1e-3)


def pytorch(name: str) -> None:
    """Prints the median of five steps after two, and the KiB that the imports took."""
    import torch

    # The first optimizer imports much of the compiler.
    torch.optim.SGD([torch.zeros(1)])
    imported, seconds = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, []
    shapes = {"resnet18": [8, 3, 224, 224], "resnet18-small": [64, 3, 32, 32]}
    loss, optimizer = resnet(shapes[name]) if name in shapes else language_model(name)
    for _ in range(7):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds[2:]), imported)


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds a step, and MiB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        seconds, *imported = map(float, process.stdout.read().split())
        return seconds, (os.wait4(process.pid, 0)[2].ru_maxrss - sum(imported)) / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the benchmark's executable, or `pytorch` to be that side")
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.binary == "pytorch":
        return pytorch(args.models[0])
    print("| Model | Ours, ms | PyTorch, ms | Speed | Ours, MiB | PyTorch, MiB |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in args.models:
        sides = [args.binary, name], [sys.executable, __file__, "pytorch", name]
        rounds = [[measure(side) for side in sides] for _ in range(args.rounds)]
        (ours, our_peak), (theirs, their_peak) = map(min, zip(*rounds, strict=True))
        cells = f"{ours * 1e3:.0f} | {theirs * 1e3:.0f} | {theirs / ours:.2f}"
        print(f"| {name} | {cells} | {our_peak:.0f} | {their_peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
