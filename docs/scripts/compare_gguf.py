#!/usr/bin/env python3
"""Compare tensorjack's GGUF files and perplexities with llama.cpp's, on the default model.

usage: compare_gguf.py BINARY TEXT_FILE

Needs gguf and llama-cpp-python. Exits with 1 if the two quantizers' tensors differ, or if a
perplexity of Q8_0 or Q4_0 is more than 1% from llama.cpp's.
"""

import ctypes
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np

CONTEXT = 512


def tensorjack(binary: str, *args: str | Path) -> Any:
    return json.loads(subprocess.check_output([binary, *args, "--backend", "cpu", "--json"]))


def tensors(path: Path) -> dict[str, bytes]:
    return {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}


def their_quantize(source: Path, target: Path, kind: str) -> None:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, "LLAMA_FTYPE_MOSTLY_" + kind.upper())
    if llama_cpp.llama_model_quantize(bytes(source), bytes(target), ctypes.pointer(options)):
        sys.exit(f"llama.cpp could not write {kind}")


def their_perplexity(path: Path, text: bytes) -> float:
    model = llama_cpp.Llama(str(path), n_ctx=CONTEXT, logits_all=True, verbose=False)
    ids = model.tokenize(text, add_bos=False)
    losses: list[float] = []
    for start in range(0, len(ids), CONTEXT):
        window = ids[start : start + CONTEXT]
        model.reset()
        model.eval(window)
        for logits, target in zip(model.scores, window[1:], strict=False):
            losses.append(float(np.log(np.exp(logits - logits[target], dtype=np.float64).sum())))
    return float(np.exp(np.mean(losses)))


def main(binary: str, text: Path, folder: Path) -> bool:
    source, ours, theirs = (folder / f"{name}.gguf" for name in ("f32", "ours", "theirs"))
    exact = ("perplexity", "--text", text, "--exact-activations", "--model")
    tensorjack(binary, "quantize", "--weights", "f32", "--out", source)
    print("f32:", tensorjack(binary, *exact, source))
    agree = True
    for kind in ("q8_0", "q4_0", "q4_k_m"):
        their_quantize(source, theirs, kind)
        expected = their_perplexity(theirs, text.read_bytes())
        actual = tensorjack(binary, "perplexity", "--text", text, "--model", theirs)["perplexity"]
        unrounded = tensorjack(binary, *exact, theirs)["perplexity"]
        print(f"{kind}: llama.cpp {expected:.3f}, tensorjack {actual:.3f}, exact {unrounded:.3f}")
        if kind != "q4_k_m":
            tensorjack(binary, "quantize", "--weights", kind, "--out", ours)
            same = tensors(ours) == tensors(theirs)
            print(f"{kind}: the quantizers' tensors {'are the same' if same else 'DIFFER'}")
            agree &= same and abs(actual / expected - 1) <= 0.01
    return agree


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(sys.argv[1], Path(sys.argv[2]), Path(scratch)) else 1)
