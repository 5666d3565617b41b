#!/usr/bin/env python3
"""Copy the repository into one workspace that has the stand-alone examples as members.

There they share the workspace's dependencies. Apart, each has other features and builds its own.

usage: scratch.py FOLDER    FOLDER is replaced
"""

import shutil
import subprocess
import sys
from pathlib import Path

# Not compare-ops, which calls nothing of ours, nor browser, which is for another target.
EXAMPLES = [
    f"examples/{name}"
    for name in ["minimal-backend", "train-small", "ternary-weights", "custom-kernel"]
]


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", *arguments], stdout=subprocess.PIPE, check=True).stdout


def copy_repository(folder: Path) -> None:
    """Files keep their times, so that cargo rebuilds only what changed."""
    shutil.rmtree(folder, ignore_errors=True)
    for name in git("ls-files", "-z", "-co", "--exclude-standard").decode().split("\0"):
        if Path(name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(name, folder / name)


def add_members(folder: Path, paths: list[str]) -> None:
    for path in paths:
        manifest = folder / path / "Cargo.toml"
        manifest.write_text(manifest.read_text().replace("[workspace]", "").split("[profile")[0])
    members = "".join(f'"{path}", ' for path in paths)
    manifest = folder / "Cargo.toml"
    manifest.write_text(manifest.read_text().replace("members = [", f"members = [{members}"))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    copy_repository(Path(sys.argv[1]))
    add_members(Path(sys.argv[1]), EXAMPLES)
