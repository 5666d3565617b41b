#!/usr/bin/env python3
"""Measure `--parallel` on two ranks of one thread, each in a network namespace of its own.

It needs root, Open MPI, `ip`, and a `tensorjack` with the feature `mpi`. Bytes are those that the
kernel counted on the link between the namespaces. It exits with status 1 if the losses differ.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

SPACES = ["tensorjack0", "tensorjack1"]
# Runs a rank, and then reports its peak memory.
STARTER = """import resource, subprocess, sys
status = subprocess.call(sys.argv[1:])
sys.stderr.write(f"peak {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss}\\n")
sys.exit(status)"""


def ip(words: str) -> str:
    return subprocess.check_output(["ip", *words.split()], text=True)


@contextmanager
def network() -> Iterator[None]:
    """The launcher is in the first namespace, which the second reaches through one link."""
    for space in SPACES:
        ip(f"netns add {space}")
    try:
        ip(f"link add wire netns {SPACES[0]} type veth peer name wire netns {SPACES[1]}")
        for number, space in enumerate(SPACES, 1):
            ip(f"-n {space} address add 10.77.0.{number}/24 dev wire")
            ip(f"-n {space} link set wire up")
            ip(f"-n {space} link set lo up")
        yield
    finally:
        for space in SPACES:
            ip(f"netns delete {space}")


def wire_bytes() -> int:
    counts = json.loads(ip(f"-n {SPACES[0]} -json -statistics link show wire"))[0]["stats64"]
    return int(counts["rx"]["bytes"] + counts["tx"]["bytes"])


def run(command: list[str], mode: str | None) -> tuple[dict[str, Any], float, int]:
    """Its report, the highest peak in MiB, and the bytes in both directions."""
    command = [sys.executable, "-c", STARTER, *command, "--json", "--threads=1", "--backend=cpu"]
    if mode:
        enter = ["sh", "-c", 'exec ip netns exec "tensorjack$OMPI_COMM_WORLD_RANK" "$@"', "sh"]
        server = "PMIX_MCA_ptl_tcp_remote_connections=1 PMIX_MCA_ptl_tcp_if_include=wire"
        launch = f"ip netns exec {SPACES[0]} env {server} mpirun --allow-run-as-root -n 2"
        launch += " --mca btl self,tcp --mca btl_tcp_if_include wire --oversubscribe"
        command = [*launch.split(), *enter, *command, f"--parallel={mode}"]
    before = wire_bytes()
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    peaks = [int(line[5:]) for line in done.stderr.splitlines() if line.startswith("peak ")]
    return json.loads(done.stdout), max(peaks) / 1024, wire_bytes() - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("model")
    args = parser.parse_args()
    with network(), tempfile.TemporaryDirectory() as folder:
        generate = [args.binary, "generate", f"--model={args.model}", "--prompt=1, 2, 3,"]
        whole = run([*generate, "--max-tokens=4"], None)[1]
        for mode in "pipeline", "tensor":
            (few, peak, first), (many, _, second) = (
                run([*generate, f"--max-tokens={count}"], mode) for count in (4, 24)
            )
            each = (second - first) / (len(many["tokens"]) - len(few["tokens"]))
            print(f"{mode}: {each:,.0f} bytes a token; peak {peak:.0f} of {whole:.0f} MiB")

        data = Path(folder, "data.txt")
        data.write_text(" ".join(str(number * number) for number in range(2000)))
        train = [args.binary, "finetune", f"--model={args.model}", f"--data={data}", "--overwrite"]
        train += [f"--out={folder}/out", "--batch-size=2", "--context=128"]
        first = run([*train, "--steps=1"], "data")[2]
        gap, speeds = 0.0, []
        for _ in range(5):
            one, (two, _, second) = (
                run([*train, "--steps=3"], None)[0],
                run([*train, "--steps=3"], "data"),
            )
            gap = max(gap, *(abs(a - b) for a, b in zip(one["losses"], two["losses"], strict=True)))
            speeds.append(median(one["step_seconds"]) / median(two["step_seconds"]))
        each, speed = (second - first) / 2, median(speeds)
        print("each round:", *(f"{it:.2f}" for it in speeds))
        print(f"data: {each:,.0f} bytes a step; {speed:.2f} times as fast; losses within {gap:.1e}")
        return int(gap > 1e-4)


if __name__ == "__main__":
    sys.exit(main())
