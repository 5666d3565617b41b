#!/usr/bin/env python3
"""Time the rows of `tensorjack bench --ops` on us and on each peer, and print a Markdown table.

Everyone takes turns, several times over, and keeps their best time for each row, since noise only
ever slows a run. A row's speed is the fastest peer's time over ours: above 1, we are faster.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
Times = list[float | None]
PYTORCH_DEVICES = {"pytorch": "cpu", "pytorch-cuda": "cuda"}


def median_seconds(call: Callable[[], object]) -> float:
    """The method of `bench --ops`: the median of 7 samples of at least 15 ms, after a warm-up."""

    def timed(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    timed(1)
    calls = 1
    while timed(calls) < 0.015:
        calls *= 2
    return statistics.median(timed(calls) for _ in range(7)) / calls


def pytorch_backward(name: str, x: list[Any]) -> Callable[[], object]:
    """The kernel that autograd calls. What it keeps from the forward pass is made beforehand."""
    import torch

    aten = torch.ops.aten
    if name.startswith("conv2d"):
        stride, kernel = x[0].shape[2] // x[2].shape[2], x[1].shape[2]
        sizes = [stride] * 2, [0 if stride == kernel else kernel // 2] * 2, [1, 1]
        wanted = ["input" in name, "weight" in name, False]
        return lambda: aten.convolution_backward(
            x[2], x[0], x[1], None, *sizes, False, [0, 0], 1, wanted
        )
    if name == "max_pool2d_backward":
        window = [3, 3], [2, 2], [1, 1], [1, 1], False
        winners = aten.max_pool2d_with_indices(x[0], *window)[1]
        return lambda: aten.max_pool2d_with_indices_backward(x[1], x[0], *window, winners)
    if name == "avg_pool2d_backward":
        return lambda: aten.avg_pool2d_backward(
            x[1], x[0], [2, 2], [2, 2], [0, 0], False, True, None
        )
    if name == "batch_norm_backward":
        kept = aten.native_batch_norm(x[0], x[2], x[2], None, None, True, 0.1, 1e-5)[1:]
        return lambda: aten.native_batch_norm_backward(
            x[1], x[0], x[2], None, None, *kept, True, 1e-5, [True] * 3
        )
    if name == "layer_norm_backward":
        kept = aten.native_layer_norm(x[0], x[2].shape, x[2], None, 1e-5)[1:]
        return lambda: aten.native_layer_norm_backward(
            x[1], x[0], x[2].shape, *kept, x[2], None, [True, False, False]
        )
    q, k, v = (operand.requires_grad_() for operand in x[:3])
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return lambda: torch.autograd.grad(result, (q, k, v), x[3], retain_graph=True)


def pytorch(row: Row, device: str) -> float:
    import torch
    from torch.nn import functional

    # TF32, which cuDNN uses by default, keeps 10 bits of each operand.
    torch.backends.cudnn.allow_tf32 = False
    x = [torch.randn(shape, device=device) for shape in row["shapes"]]
    ops: dict[str, Callable[[], object]] = {
        "matmul": lambda: x[0] @ x[1],
        "conv2d": lambda: functional.conv2d(x[0], x[1], padding=x[1].shape[2] // 2),
        "causal_attention": lambda: functional.scaled_dot_product_attention(
            x[0], x[1], x[2], is_causal=True
        ),
        "softmax": lambda: x[0].softmax(-1),
        "layer_norm": lambda: functional.layer_norm(x[0], x[1].shape, x[1], x[2], 1e-5),
        "rms_norm": lambda: functional.rms_norm(x[0], x[1].shape, x[1], 1e-5),
        "sum_dim0": lambda: x[0].sum(0, True),
        "sum_dim1": lambda: x[0].sum(1, True),
        "amax_dim0": lambda: x[0].amax(0, True),
        "amax_dim1": lambda: x[0].amax(1, True),
        "transposed_copy": lambda: x[0].T.contiguous(),
        "swapped_heads_copy": lambda: x[0].transpose(1, 2).contiguous(),
        "add": lambda: x[0] + x[1],
        "add_row": lambda: x[0] + x[1],
        "exp": lambda: x[0].exp(),
        "gelu": lambda: functional.gelu(x[0]),
        "chain": lambda: ((x[0] * x[1] + x[2]).tanh() * 0.5).exp(),
    }
    is_forward = row["op"] in ops
    op = ops[row["op"]] if is_forward else pytorch_backward(row["op"], x)
    with torch.inference_mode(is_forward):
        return median_seconds(op if device == "cpu" else lambda: (op(), torch.cuda.synchronize()))


def output_of(command: list[str], stdin: str = "") -> str:
    return subprocess.run(
        command, input=stdin, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def best(runs: list[Times]) -> Times:
    return [min(filter(None, row), default=None) for row in zip(*runs, strict=True)]


def print_table(rows: list[Row], times: dict[str, Times]) -> None:
    print(f"| Op | Operands | {' | '.join(times)} | Speed |")
    print("|---|---|" + "--:|" * (len(times) + 1))
    speeds = []
    for row, ours, *peers in zip(rows, *times.values(), strict=True):
        shapes = ", ".join(dict.fromkeys("×".join(map(str, shape)) for shape in row["shapes"]))
        cells = [f"{t * 1e6:,.{2 if t < 1e-5 else 0}f}" if t else "–" for t in (ours, *peers)]
        speed = min(filter(None, peers), default=0.0) / ours
        speeds += [speed] if speed else []
        print(
            f"| {row['op']} | {shapes} | {' | '.join(cells)} | {f'{speed:.2f}' if speed else '–'} |"
        )
    mean, lowest = statistics.geometric_mean(speeds), min(speeds)
    print(f"\nTimes are in µs. Speed: geometric mean {mean:.2f}, lowest {lowest:.2f}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the tensorjack binary")
    parser.add_argument("compare", help="the binary of examples/compare-ops")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--peers", nargs="+", default=["pytorch", "candle", "burn-flex"])
    parser.add_argument("--ops", default="", help="only the ops whose names contain this")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    runs: dict[str, list[Times]] = {name: [] for name in ["tensorjack", *args.peers]}
    for _ in range(args.rounds):
        report = output_of(
            [args.binary, "bench", "--backend", args.backend, "--json", f"--ops={args.ops}"]
        )
        rows = json.loads(report)["ops"]
        runs["tensorjack"].append([row["seconds"] for row in rows])
        for peer in args.peers:
            if peer in PYTORCH_DEVICES:
                runs[peer].append([pytorch(row, PYTORCH_DEVICES[peer]) for row in rows])
            else:
                runs[peer].append(json.loads(output_of([args.compare, peer], report)))
    print(json.loads(report)["description"], end="\n\n")
    print_table(rows, {name: best(times) for name, times in runs.items()})


if __name__ == "__main__":
    main()
