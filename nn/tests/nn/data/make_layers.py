#!/usr/bin/env python3
"""Write layers.safetensors: what PyTorch's layers, losses, optimizers and schedules compute.

Needs torch and lion-pytorch. Nothing in the file comes from tensorjack.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from lion_pytorch import Lion
from safetensors.torch import save_file
from torch import nn, optim
from torch.nn import functional

RECORD: dict[str, torch.Tensor] = {}


def keep(name: str, value: torch.Tensor) -> None:
    RECORD[name] = value.detach().clone().contiguous()


def flat(result: Any) -> torch.Tensor:
    return torch.cat([flat(it) for it in result]) if isinstance(result, tuple) else result.flatten()


def layer(name: str, module: nn.Module, *shapes: list[int], call: Any = None) -> None:
    """Records a training step: the state, the output, every gradient, and then an evaluation."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.copy_(0.4 * torch.randn_like(weight))
    for key, value in module.state_dict().items():
        keep(f"{name}.{key}", value)
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    output = flat(call(module, *inputs) if call else module(*inputs))
    (output * torch.arange(len(output)).cos()).sum().backward()
    keep(f"output/{name}", output)
    for index, x in enumerate(inputs):
        keep(f"input{index}/{name}", x)
    for key, weight in [*module.named_parameters(), ("input", inputs[0])]:
        assert weight.grad is not None
        keep(f"gradient/{name}.{key}", weight.grad)
    if list(module.buffers()):
        keep(f"evaluated/{name}", module.eval()(*inputs))


def layers() -> None:
    layer("conv3d", nn.Conv3d(4, 2, (2, 3, 1), (2, 1, 1), (1, 0, 0), groups=2), [2, 4, 3, 4, 2])
    layer("up1d", nn.ConvTranspose1d(4, 6, 3, 2, 1, 1, groups=2), [2, 4, 5])
    layer("up2d", nn.ConvTranspose2d(3, 2, (3, 2), (2, 3), (1, 0), (1, 2)), [2, 3, 3, 2])
    layer("batch", nn.BatchNorm2d(3, 0.01, 0.3), [2, 3, 2, 4])
    layer("group", nn.GroupNorm(2, 6, 0.01), [2, 6, 3])
    layer("instance", nn.InstanceNorm2d(3, 0.01), [2, 3, 2, 4])
    sequence = nn.Sequential(
        nn.Conv2d(2, 3, 3),
        nn.PReLU(3),
        nn.MaxPool2d(2),
        nn.Upsample(scale_factor=3, mode="bilinear"),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d((2, 3)),
        nn.Flatten(2),
        nn.Conv1d(3, 2, 1),
        nn.MaxPool1d(2, 1),
        nn.AvgPool1d(2),
    )
    layer("sequence", sequence, [2, 2, 8, 8])
    deep: dict[str, Any] = {"num_layers": 2, "bidirectional": True, "batch_first": True}
    layer("rnn", nn.RNN(3, 4, nonlinearity="relu", bias=False, batch_first=True), [2, 5, 3])
    layer("gru", nn.GRU(3, 4, **deep), [2, 5, 3], [4, 2, 4])
    states = [[4, 2, 4]] * 2
    layer("lstm", nn.LSTM(3, 4, **deep), [2, 5, 3], *states, call=lambda it, x, *h: it(x, h))
    padded = torch.tensor([[False] * 4, [False, False, False, True]])
    attention = nn.MultiheadAttention(6, 2, batch_first=True)
    shapes = [[2, 3, 6], [2, 4, 6], [2, 4, 6]]
    layer("attention", attention, *shapes, call=lambda it, *x: it(*x, padded)[0])
    first = nn.TransformerEncoderLayer(6, 2, 5, 0.0, "gelu", 0.01, True, norm_first=True)
    encoder = nn.TransformerEncoder(first, 2, nn.LayerNorm(6, 0.01), enable_nested_tensor=False)
    layer("encoder", encoder, [2, 4, 6], call=lambda it, x: it(x, src_key_padding_mask=padded))
    decoder = nn.TransformerDecoder(nn.TransformerDecoderLayer(6, 3, 5, 0.0, batch_first=True), 2)
    masks = {"tgt_mask": torch.ones(3, 3).triu(1).bool(), "memory_key_padding_mask": padded}
    layer("decoder", decoder, *shapes[:2], call=lambda it, *x: it(*x, **masks))


def losses() -> None:
    def loss(name: str, function: Callable[..., torch.Tensor], *shapes: list[int]) -> None:
        layer(name, nn.Identity(), *shapes, call=lambda _, *x: function(*x))

    weights, target = torch.tensor([0.5, 2, 1, 3]), torch.tensor([[3, -100], [0, 1], [1, 3]])
    smooth: dict[str, Any] = {"weight": weights, "label_smoothing": 0.2}
    entropy = functional.cross_entropy
    loss("smoothed", lambda x: entropy(x, target, **smooth), [3, 4, 2])
    loss("each", lambda x: entropy(x, target, weights, reduction="none"), [3, 4, 2])
    loss("soft", lambda x, y: entropy(x, y.softmax(1), **smooth), [3, 4], [3, 4])
    labels = torch.tensor([[0, 0, 3], [2, 3, 9], [9, 9, 9]])

    def ctc(x: torch.Tensor) -> torch.Tensor:
        by_step = x.log_softmax(2).transpose(0, 1)
        return functional.ctc_loss(by_step, labels % 9, (6, 4, 2), (3, 2, 0), blank=1)

    loss("ctc", ctc, [3, 6, 4])


def optimizers() -> None:
    """Twenty steps down the sum of `sin(3 w)`, for a matrix and a vector."""
    makers: dict[str, Callable[..., optim.Optimizer]] = {
        "nesterov": lambda w: optim.SGD(w, 0.02, 0.8, nesterov=True),
        "adam": lambda w: optim.Adam(w, 0.02, (0.8, 0.95), 0.01, 0.3),
        "rmsprop": lambda w: optim.RMSprop(w, 0.02, 0.9, 0.01),
        "centered": lambda w: optim.RMSprop(w, 0.02, 0.9, 0.1, 0.3, 0.5, centered=True),
        "adagrad": lambda w: optim.Adagrad(w, 0.02, weight_decay=0.3, eps=0.1),
        "adafactor": lambda w: optim.Adafactor(w, 0.02, weight_decay=0.3),
        "lion": lambda w: Lion(w, 0.02, (0.7, 0.9), 0.3),
    }
    runs = {name: lambda w, make=make: [make(w)] for name, make in makers.items()}
    runs["muon"] = lambda w: [optim.Muon(w[:1], 0.02, 0.3, 0.8), optim.AdamW(w[1:], 0.01)]
    start = [torch.randn(5, 3), torch.randn(4)]
    for name, weight in zip(["matrix", "vector"], start, strict=True):
        keep(name, weight)
    for name, make in runs.items():
        weights = [it.clone().requires_grad_() for it in start]
        each = make(weights)
        for _ in range(20):
            (3 * flat(tuple(weights))).sin().sum().backward()
            # Muon would round its iteration to bf16.
            with mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone):
                for optimizer in each:
                    optimizer.step()
                    optimizer.zero_grad()
        keep(f"optimized/{name}", flat(tuple(weights)))


def schedules() -> None:
    kinds = optim.lr_scheduler
    makers: dict[str, Callable[..., Any]] = {
        "step": lambda it: kinds.StepLR(it, 3, 0.5),
        "exponential": lambda it: kinds.ExponentialLR(it, 0.9),
        "one_cycle": lambda it: kinds.OneCycleLR(it, 2.0, 21, cycle_momentum=False),
        "plateau": lambda it: kinds.ReduceLROnPlateau(it, factor=0.5, patience=2),
    }
    for name, make in makers.items():
        optimizer, rates = optim.SGD([torch.zeros(1)], 2.0), []
        schedule = make(optimizer)
        for step in range(20):
            rates.append(optimizer.param_groups[0]["lr"])
            optimizer.step()
            schedule.step(*([3 + step % 5 - step // 12] if name == "plateau" else []))
        keep(f"rates/{name}", torch.tensor(rates))


if __name__ == "__main__":
    torch.manual_seed(0)
    for part in (layers, losses, optimizers, schedules):
        part()
    save_file(RECORD, Path(__file__).with_name("layers.safetensors"))
