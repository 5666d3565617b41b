#!/usr/bin/env python3
"""Check that `generate` gives the recorded tokens and logits of a real model.

usage: check_model.py BINARY BACKEND EXPECTED.json [MODEL]

MODEL, such as an f32 GGUF file, stands in for the model that EXPECTED.json names.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

LOGIT_TOLERANCE = 1e-3


def differences(expected: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    found = [
        f"{key}: expected {expected[key]}, got {actual[key]}"
        for key in ("prompt_tokens", "tokens")
        if expected[key] != actual[key]
    ]
    for token, logit in expected["top_logits"].items():
        given = actual["top_logits"].get(token)
        if given is None or not abs(given - logit) <= LOGIT_TOLERANCE:
            found.append(f"logit of token {token}: expected {logit}, got {given}")
    return found


def check(binary: str, backend: str, model: str, run: dict[str, Any]) -> list[str]:
    command = [binary, "generate", "--json", "--backend", backend, "--model", model]
    command += ["--prompt", run["prompt"], "--max-tokens", str(len(run["tokens"]))]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        return [f"generate ended with status {result.returncode}"]
    actual = json.loads(result.stdout)
    if actual["backend"] != backend.partition(":")[0]:
        return [f"it ran on {actual['backend']}"]
    return differences(run, actual)


def main(binary: str, backend: str, path: str, model: str | None = None) -> int:
    expected = json.loads(Path(path).read_text(encoding="utf-8"))
    passed = 0
    for run in expected["runs"]:
        problems = check(binary, backend, model or expected["model"], run)
        passed += not problems
        for problem in problems:
            print(f"FAILED {run['prompt']!r}: {problem}")
    print(f"{passed} of {len(expected['runs'])} prompts match on {backend}")
    return 0 if 0 < passed == len(expected["runs"]) else 1


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
