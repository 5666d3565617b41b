#!/usr/bin/env python3
"""Compile a folder of recorded kernels to machine code with hiprtc.

usage: hiprtc.py LIBRARY ARCHITECTURE FOLDER
"""

import ctypes
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

# hiprtc's own header takes longer to parse than a kernel does to compile, so kernels share a unit.
KERNELS_AT_ONCE = 40


def as_part(index: int, path: Path) -> str:
    # hiprtc has these declarations built in, and conda-forge has no copy of the headers.
    source = re.sub(r"#include <hip/hip_(runtime|fp16)\.h>", "", path.read_text(encoding="utf-8"))
    source = re.sub(r"(__launch_bounds__\(\d+\) \w+)", rf"\1_{index}", source)
    return f'namespace part_{index} {{\n#line 1 "{path.name}"\n{source}\n}}\n'


def failure(library: str, architecture: str, paths: list[Path]) -> str:
    """The compiler's messages, unless it gave machine code for every kernel."""
    hiprtc, program, size = ctypes.CDLL(library), ctypes.c_void_p(), ctypes.c_size_t()
    source = "".join(as_part(*it) for it in enumerate(paths)).encode()
    hiprtc.hiprtcCreateProgram(ctypes.byref(program), source, None, 0, None, None)

    def output(part: str) -> bytes:
        getattr(hiprtc, f"hiprtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        getattr(hiprtc, f"hiprtcGet{part}")(program, buffer)
        return buffer.raw

    # CubeCL's own options, and the target that it would take from the GPU.
    options = [b"--std=c++17", b"-O3", f"--offload-arch={architecture}".encode()]
    if hiprtc.hiprtcCompileProgram(program, 3, (ctypes.c_char_p * 3)(*options)):
        problem = f"with {paths[0].name}: {output('ProgramLog').decode(errors='replace')[:3000]}"
    else:
        built = set(re.findall(rb"_(\d+)\.kd", output("Code")))
        problem = "" if len(built) == len(paths) else f"kernels are missing beside {paths[0].name}"
    hiprtc.hiprtcDestroyProgram(ctypes.byref(program))
    return problem


def main(library: str, architecture: str, folder: str) -> int:
    paths = sorted(Path(folder).glob("*.cu"))
    units = [paths[at : at + KERNELS_AT_ONCE] for at in range(0, len(paths), KERNELS_AT_ONCE)]
    with ProcessPoolExecutor() as pool:
        failures = [it for it in pool.map(partial(failure, library, architecture), units) if it]
    if failures or not paths:
        print(*failures[:5] or [f"{folder} has no kernel"], sep="\n", file=sys.stderr)
        return 1
    print(f"hiprtc compiled {len(paths)} kernels for {architecture}")
    return 0


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
