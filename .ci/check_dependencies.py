#!/usr/bin/env python3
"""Check that the interface stays light, and that our crates depend on one another one way only."""

import json
import subprocess
import sys

MOST_CRATES = {"tensorjack": 20, "tensorjack-cpu-core": 45}
HEAVY = ("candle", "cubecl", "wgpu")
GPU_RUNTIME = {"tensorjack", "tensorjack-cubecl"}
BELOW_NN = {"tensorjack"} | {
    f"tensorjack-{name}" for name in ("autodiff", "collective", "derive", "files")
}
MAY_DEPEND_ON = {
    "tensorjack": set(),
    "tensorjack-cpu-core": {"tensorjack"},
    "tensorjack-cpu": {"tensorjack", "tensorjack-cpu-core"},
    "tensorjack-interop": {"tensorjack"},
    "tensorjack-cubecl": {"tensorjack"},
    "tensorjack-wgpu": GPU_RUNTIME,
    "tensorjack-cuda": GPU_RUNTIME,
    "tensorjack-rocm": GPU_RUNTIME,
    "tensorjack-files": {"tensorjack"},
    "tensorjack-conformance": {"tensorjack", "tensorjack-files"},
    "tensorjack-autodiff": {"tensorjack"},
    "tensorjack-collective": {"tensorjack", "tensorjack-autodiff"},
    "tensorjack-derive": set(),
    "tensorjack-nn": BELOW_NN,
    "tensorjack-graph": BELOW_NN | {"tensorjack-nn"},
    "tensorjack-onnx": BELOW_NN | {"tensorjack-nn", "tensorjack-graph"},
    "tensorjack-train": BELOW_NN | {"tensorjack-nn"},
    "tensorjack-text": BELOW_NN | {"tensorjack-nn", "tensorjack-train"},
}
BACKENDS = {f"tensorjack-{name}" for name in ("cpu", "cubecl", "wgpu", "cuda", "rocm")}


def cargo(*arguments: str) -> str:
    return subprocess.run(
        ["cargo", *arguments], stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def tree(package: str) -> set[tuple[str, ...]]:
    """The name and version of each crate that building `package` builds, itself included."""
    listing = cargo("tree", "--locked", "-p", package, "-e", "normal,build", "--prefix", "none")
    return {tuple(line.split()[:2]) for line in listing.splitlines()}


def main() -> int:
    problems = []
    for package, most in MOST_CRATES.items():
        count = len(tree(package))
        print(f"{package} has {count} crates in its tree")
        if count > most:
            problems.append(f"{package} is over its limit of {most} crates")
    packages = json.loads(cargo("metadata", "--no-deps", "--format-version", "1"))["packages"]
    ours = {package["name"] for package in packages if package["publish"] is None}
    for package in sorted(ours - {"tensorjack-cli"}):
        names = {crate[0] for crate in tree(package)} - {package}
        forbidden = (names & ours) - MAY_DEPEND_ON[package]
        if package not in BACKENDS:
            forbidden |= {name for name in names if name.startswith(HEAVY)}
        problems += [f"{package} must not depend on {name}" for name in sorted(forbidden)]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
