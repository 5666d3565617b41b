#!/usr/bin/env python3
"""Compare `tensorjack run` with ONNX Runtime on real models: results, or speed and memory.

It needs `onnxruntime`, `safetensors` and `huggingface_hub`, and `optimum-onnx` to export a model
that FOLDER does not have yet. `agree` exits with status 1 if a model does not.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from safetensors.numpy import load_file, save_file

Arrays = dict[str, Any]
RANDOM = np.random.default_rng(0)
DOWNLOADS = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "minilm-quantized": ("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
EXPORTS = {
    "resnet": ("microsoft/resnet-50", "image-classification"),
    "vit": ("google/vit-base-patch16-224", "image-classification"),
    "whisper": ("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
    "gpt2": ("distilbert/distilgpt2", "text-generation-with-past"),
    "t5": ("google-t5/t5-small", "text2text-generation-with-past"),
}


def find(name: str, folder: Path) -> Path:
    if name in DOWNLOADS:
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download(*DOWNLOADS[name]))
    export, _, part = name.partition("/")
    if not (folder / export).exists():
        from optimum.exporters.onnx import main_export

        main_export(EXPORTS[export][0], folder / export, EXPORTS[export][1], do_validation=False)
    return folder / export / f"{part or 'model'}.onnx"


def inputs(path: Path, batch: int, length: int) -> Arrays:
    """`length` is that of a text, of a cache, or of an image's side where that is open."""
    names = {it.name: it for it in onnxruntime.InferenceSession(path).get_inputs()}
    is_cached = any(name.startswith("past") for name in names)
    new = 1 if is_cached else length
    open_sizes = {"batch_size": batch, "num_channels": 3, "sequence_length": new}
    open_sizes |= {"decoder_sequence_length": new, "past_sequence_length + 1": length + 1}
    arrays: Arrays = {}
    for name, port in names.items():
        shape = [it if isinstance(it, int) else open_sizes.get(it, length) for it in port.shape]
        if name.endswith("attention_mask"):
            shape[1] = length + (is_cached and name == "attention_mask")
            arrays[name] = np.ones(shape, np.int64)
            arrays[name][1:, length // 2 : length - 1] = 0
        elif port.type == "tensor(int64)":
            most = {"token_type_ids": 2, "input_ids": 5000}.get(name, 100)
            arrays[name] = RANDOM.integers(0, most, shape)
        else:
            arrays[name] = RANDOM.standard_normal(shape, np.float32)
    given = {
        "input_lengths": np.full([batch], length),
        "scales": np.array([0, 1, 0], np.float32),
        "use_cache_branch": np.array([True]),
    }
    return arrays | {name: value for name, value in given.items() if name in names}


def agree(args: argparse.Namespace, scratch: Path) -> int:
    texts, status = [(1, 7), (3, 40)], 0
    sizes = {
        "minilm": texts,
        "minilm-quantized": texts,
        "resnet": [(1, 224), (2, 160)],
        "vit": [(1, 224), (2, 224)],
        "whisper/encoder_model": [(1, 0), (2, 0)],
        "whisper/decoder_model": texts,
        "whisper/decoder_with_past_model": texts,
        "whisper/decoder_model_merged": texts,
        "piper": [(1, 11), (1, 60)],
        "gpt2": texts,
        "t5/encoder_model": texts,
        "t5/decoder_model_merged": texts,
    }
    print("| Model | Largest difference over the largest value, at each size |\n|---|---|")
    for name in args.models or sizes:
        path, errors = find(name, args.folder), []
        for size in sizes[name]:
            given, session = inputs(path, *size), onnxruntime.InferenceSession(path)
            save_file(given, scratch / "in")
            files = f"--inputs={scratch}/in", f"--out={scratch}/out", f"--model={path}"
            subprocess.check_output([args.binary, "run", f"--backend={args.backend}", *files])
            ours, names = load_file(scratch / "out"), [it.name for it in session.get_outputs()]
            pairs = list(zip([ours[it] for it in names], session.run(names, given), strict=True))
            assert all(a.shape == b.shape for a, b in pairs), f"{name}: the shapes differ"
            errors.append(max(abs(a - b).max() / abs(b).max() for a, b in pairs if b.size))
        # One activation that rounds the other way moves all that follows it by a step.
        status |= not max(errors) < (0.05 if "quantized" in name else 1e-3)
        print(f"| {name} | {', '.join(f'{error:.1e}' for error in errors)} |", flush=True)
    return status


def time_onnxruntime(model: str, given: str, repeat: int) -> None:
    """Prints what `tensorjack run --json` does, and the KiB that the imports took."""
    imported, options = (
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        onnxruntime.SessionOptions(),
    )
    options.intra_op_num_threads = 2
    session, arrays, seconds = onnxruntime.InferenceSession(model, options), load_file(given), []
    for _ in range(repeat + 1):
        start = time.perf_counter()
        session.run(None, arrays)
        seconds.append(time.perf_counter() - start)
    print(json.dumps({"seconds": statistics.median(seconds[1:]), "imported": imported}))


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds a run, and MiB."""
    # A process starts with the peak of its parent, so a small one stands between.
    starter = "import resource as r, subprocess, sys; subprocess.check_call(sys.argv[1:]); "
    starter += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    lines = subprocess.check_output([sys.executable, "-c", starter, *command]).splitlines()
    report, peak = map(json.loads, lines)
    return report["seconds"], (peak - report.get("imported", 0)) / 1024


def speed(args: argparse.Namespace, scratch: Path) -> int:
    sizes = [("minilm", 1, 16), ("minilm", 1, 128), ("minilm", 8, 128), ("resnet", 1, 224)]
    sizes += [("resnet", 8, 224), ("vit", 1, 224), ("vit", 4, 224), ("minilm-quantized", 1, 128)]
    print("| Model | Batch, length | Ours, ms | ONNX Runtime, ms | Ratio | Ours, MiB | Its MiB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for name, batch, length in sizes:
        if args.models and name not in args.models:
            continue
        path, given, repeat = (
            str(find(name, args.folder)),
            str(scratch / "in"),
            "3" if batch > 1 or name == "vit" else "15",
        )
        save_file(inputs(Path(path), batch, length), given)
        flags = "--backend=cpu", "--threads=2", "--json", f"--repeat={repeat}"
        ours = [args.binary, "run", *flags, f"--model={path}", f"--inputs={given}"]
        theirs = [sys.executable, __file__, "onnxruntime", path, given, repeat]
        rounds = [[measure(side) for side in (ours, theirs)] for _ in range(7)]
        # A shared machine's speed drifts, so times are compared only within a round.
        rounds.sort(key=lambda it: it[0][0] / it[1][0])
        (our_time, our_peak), (their_time, their_peak) = rounds[len(rounds) // 2]
        times = f"{our_time * 1e3:.2f} | {their_time * 1e3:.2f} | {our_time / their_time:.2f}"
        print(f"| {name} | {batch}, {length} | {times} | {our_peak:.0f} | {their_peak:.0f} |")
    return 0


def main() -> int:
    if sys.argv[1:2] == ["onnxruntime"]:
        time_onnxruntime(sys.argv[2], sys.argv[3], int(sys.argv[4]))
        return 0
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["agree", "speed"])
    parser.add_argument("binary", help="the tensorjack binary")
    parser.add_argument("folder", type=Path, help="where exports are kept")
    parser.add_argument("models", nargs="*")
    parser.add_argument("--backend", default="cpu", help="for agree")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        return (agree if args.mode == "agree" else speed)(args, Path(scratch))


if __name__ == "__main__":
    sys.exit(main())
