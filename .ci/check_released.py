#!/usr/bin/env python3
"""Compile the release's examples, tests and doc samples, unchanged, against today's crates.

usage: check_released.py COMMIT FOLDER    FOLDER is replaced with a scratch workspace
"""

import io
import os
import re
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Iterator
from pathlib import Path

from scratch import add_members, copy_repository, git

# The release's, which stay the same when today's grow.
EXAMPLES = [
    f"examples/{name}"
    for name in ["minimal-backend", "train-small", "ternary-weights", "custom-kernel"]
]
TESTED = ["autodiff", "backend-cpu", "backend-wgpu", "conformance", "nn"]
LIBRARIES = ["", "-autodiff", "-conformance", "-cpu", "-cubecl", "-cuda", "-nn", "-wgpu"]
FENCE = re.compile(r"^ *```([^\n]*)\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def samples(file: Path) -> Iterator[str]:
    """The programs that rustdoc makes of a page, or of a source file's comments."""
    text = file.read_text()
    if file.suffix == ".rs":
        text = "".join(re.findall(r"^ *//[/!] ?(.*\n)", text, re.MULTILINE))
    for language, code in FENCE.findall(text):
        if set(language.split(",")) <= {"", "rust", "no_run"}:
            code = re.sub(r"^ *#( |$)", "", code, flags=re.MULTILINE)
            if "fn main" in code:
                yield code
            else:
                yield f"fn main() {{ let _ = || {{\n{code}}}; }}\n"


def lay_out(commit: str, folder: Path) -> int:
    """Makes the workspace, and gives the number of doc samples in it."""
    copy_repository(folder)
    old = folder / "released"
    with tarfile.open(fileobj=io.BytesIO(git("archive", commit))) as archive:
        archive.extractall(old)

    crate = folder / "samples"
    (crate / "examples").mkdir(parents=True)
    count = 0
    for file in [*old.rglob("*.md"), *old.glob("**/src/**/*.rs")]:
        for index, code in enumerate(samples(file)):
            name = re.sub(r"\W", "_", str(file.relative_to(old)))
            (crate / "examples" / f"{name}_{index}.rs").write_text(f"#![allow(unused)]\n{code}")
            count += 1
    (crate / "Cargo.toml").write_text(
        '[package]\nname = "samples"\nedition = "2024"\n[dependencies]\n'
        + "".join(f"tensorjack{suffix}.workspace = true\n" for suffix in LIBRARIES)
        + 'custom-kernel.path = "../examples/custom-kernel"\n'
        + "tempfile.workspace = true\nthiserror.workspace = true\n"
    )

    for path in EXAMPLES + [f"{name}/tests" for name in TESTED]:
        shutil.rmtree(folder / path)
        shutil.copytree(old / path, folder / path)
    add_members(folder, ["samples", *EXAMPLES])
    return count


def errors(folder: Path) -> str:
    command = ["cargo", "check", "--workspace", "--all-targets", "--all-features", "--quiet"]
    # Cargo takes a copy of a crate for the crate itself, unless their wrappers differ.
    apart = {**os.environ, "RUSTC_WORKSPACE_WRAPPER": "env"}
    result = subprocess.run(
        command, cwd=folder, env=apart, stderr=subprocess.PIPE, text=True, check=False
    )
    return result.stderr if result.returncode else ""


def main() -> int:
    commit, folder = sys.argv[1], Path(sys.argv[2])
    count = lay_out(commit, folder)
    renamed = [it for it in folder.glob("*/src/**/*.rs") if "set_frozen" in it.read_text()]
    # Or cargo would keep what an earlier run compiled with the planted rename.
    for source in renamed:
        source.touch()
    if found := errors(folder):
        print(f"{found}\na program written for {commit} no longer compiles", file=sys.stderr)
        return 1
    print(f"the examples, the tests and {count} doc samples of {commit} compile")

    # A check that compiled none of the release's code would pass too.
    for source in renamed:
        source.write_text(source.read_text().replace("set_frozen", "freeze"))
    if "no method named `set_frozen`" not in errors(folder):
        print("a planted rename went unnoticed", file=sys.stderr)
        return 1
    print("a planted rename fails")
    return 0


if __name__ == "__main__":
    sys.exit(main())
