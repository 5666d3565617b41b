#!/usr/bin/env python3
"""Save a PyTorch model's activations, in execution order, for `tensorjack diff`.

For any `torch.nn.Module`, import it (needs torch and safetensors):

    with Recorder(model) as recorder:
        model(x)
    recorder.save("expected.safetensors")

For a Hugging Face model, run it (needs transformers too, and pillow for images):

    observe_torch.py --model NAME (--prompt TEXT | --image FILE) --out expected.safetensors
"""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch.utils.hooks import RemovableHandle

if TYPE_CHECKING:
    from typing import Self

LOGITS = "model.logits"
PROCESSOR_OUTPUT = "model.processor.output"


class Recorder:
    """Within a `with` block, records each submodule's output under the module's name.

    Of a tuple, list or dict, the first tensor is kept. A module that runs again is recorded as
    `NAME#2`, `NAME#3` and so on. The root has no name, so its output is `model.logits` if it is a
    tensor or has `logits`. With `select`, only the paths under those prefixes are kept.
    """

    def __init__(self, model: torch.nn.Module, select: Sequence[str] = ()) -> None:
        self.values: dict[str, torch.Tensor] = {}
        self._model = model
        self._select = [select] if isinstance(select, str) else list(select)
        self._visits: Counter[str] = Counter()
        self._hooks: list[RemovableHandle] = []

    def __enter__(self) -> Self:
        for name, module in self._model.named_modules():
            self._hooks.append(module.register_forward_hook(partial(self._on_output, name)))
        return self

    def __exit__(self, *_: object) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def record(self, path: str, value: object) -> None:
        """Records a value that is not a module's output, such as the model's input."""
        tensor = first_tensor(value)
        if tensor is None or (self._select and not any(is_under(path, p) for p in self._select)):
            return
        self._visits[path] += 1
        visit = self._visits[path]
        # A copy, since later layers may write in place.
        self.values[path if visit == 1 else f"{path}#{visit}"] = widened_copy(tensor)

    def unmatched(self) -> list[str]:
        """The prefixes in `select` under which nothing has been recorded."""
        return [p for p in self._select if not any(is_under(path, p) for path in self._visits)]

    def save(self, file: str | os.PathLike[str]) -> None:
        """Writes a safetensors file. On a failure, the file that was there stays whole."""
        notes = {"observations.version": "1", "observations.order": json.dumps(list(self.values))}
        target = Path(file).resolve()
        draft = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            # `save_file` makes a file that only its owner can read.
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            save_file(self.values, draft, metadata=notes)
            draft.chmod(mode)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)

    def _on_output(self, name: str, _module: object, _inputs: object, output: object) -> None:
        if name:
            self.record(name, output)
        elif isinstance(output, torch.Tensor):
            self.record(LOGITS, output)
        elif isinstance(output, Mapping):
            self.record(LOGITS, output.get("logits"))
        else:
            self.record(LOGITS, getattr(output, "logits", None))


def is_under(path: str, prefix: str) -> bool:
    return path == prefix or path.startswith(f"{prefix}.")


def first_tensor(value: object) -> torch.Tensor | None:
    if isinstance(value, torch.Tensor):
        return value
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return next((found for found in map(first_tensor, value) if found is not None), None)
    return None


def widened_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A dense copy on the host. Floats become f32, and a complex number becomes a pair."""
    tensor = tensor.detach().to_dense()
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    return tensor.to("cpu", dtype, copy=True).contiguous()


def load(name: str, prompt: str | None, image: Path | None) -> tuple[torch.nn.Module, torch.Tensor]:
    """The model in f32, and its input, as `tensorjack observe` makes them."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name)
    heads = "".join(config.architectures or [])
    kind: Any = transformers.AutoModel
    if "ForImageClassification" in heads:
        kind = transformers.AutoModelForImageClassification
    elif "ForCausalLM" in heads or config.model_type in ("llama", "mistral"):
        kind = transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype=torch.float32).eval()
    if image is None:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name)
        return model, tokenizer(prompt, return_tensors="pt")["input_ids"]

    from PIL import Image
    from transformers.image_utils import load_image
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    # With torchvision installed, the default resizes by another method, which rounds differently.
    automatic: Any = AutoImageProcessor
    processor = automatic.from_pretrained(name, backend="pil")
    return model, processor(load_image(Image.open(image)), return_tensors="pt")["pixel_values"]


def main() -> int:
    parser = argparse.ArgumentParser(description="Save a Hugging Face model's activations.")
    parser.add_argument("--model", required=True, help="a Hugging Face name or a folder")
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--prompt", metavar="TEXT")
    source.add_argument("--image", metavar="FILE", type=Path)
    parser.add_argument("--select", metavar="PREFIX", action="append", default=[])
    parser.add_argument("--out", metavar="FILE.safetensors", required=True, type=Path)
    args = parser.parse_args()
    if args.out.suffix != ".safetensors":
        parser.error("--out must end in .safetensors")

    try:
        model, model_input = load(args.model, args.prompt, args.image)
        if model_input.numel() == 0:
            raise ValueError("the prompt is empty")
        with torch.no_grad(), Recorder(model, args.select) as recorder:
            recorder.record(PROCESSOR_OUTPUT, model_input)
            model(model_input)
        for prefix in recorder.unmatched():
            print(f"warning: --select {prefix} matches no path of this model", file=sys.stderr)
        if not recorder.values:
            raise ValueError(f"nothing was observed, so {args.out} was not written")
        recorder.save(args.out)
    except (OSError, ValueError, SafetensorError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"saved {len(recorder.values)} values to {args.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
