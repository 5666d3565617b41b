#!/usr/bin/env python3
"""Trade tensors with the library of this example, and check their addresses and values.

usage: with_pytorch.py LIBRARY [cpu|cuda]
"""

import ctypes
import sys
import weakref
from typing import Any

import torch

# A capsule keeps only a pointer to its name.
UNUSED, USED = b"dltensor_versioned", b"used_dltensor_versioned"


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


Capsule, Pointer, Name = ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p
new_capsule = python_function("PyCapsule_New", Capsule, Pointer, Name, Pointer)
get_pointer = python_function("PyCapsule_GetPointer", Pointer, Capsule, Name)
set_name = python_function("PyCapsule_SetName", ctypes.c_int, Capsule, Name)


def call(function: Any, x: torch.Tensor) -> torch.Tensor:
    capsule, address = x.__dlpack__(max_version=(1, 0)), ctypes.c_size_t()
    pointer = get_pointer(capsule, UNUSED)
    set_name(capsule, USED)
    function.restype = Pointer
    if not (result := function(Pointer(pointer), ctypes.byref(address))):
        raise ValueError("the library refused the tensor")
    y = torch.from_dlpack(new_capsule(result, UNUSED, None))
    assert y.data_ptr() == address.value, "PyTorch copied our tensor"
    return y


def main(path: str, device: str = "cpu") -> None:
    library, count = ctypes.CDLL(path), 0
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.bool, torch.uint8, torch.int32, torch.int64]:
        whole = torch.randint(0, 3, (37, 21), device=device).to(dtype)
        for x in (whole, whole.T, whole[3:, 1::2], whole[5].expand(4, 21), whole[36:, 20:]):
            y = call(library.view, x)
            assert y.data_ptr() == x.data_ptr() and y.device == x.device and torch.equal(y, x)
            before, updated = x.clone(), call(library.set_first_row, x)
            assert torch.equal(x, before), "an update wrote to PyTorch's memory"
            assert updated[0].eq(1).all() and torch.equal(updated[1:], x[1:])
            if dtype in floats:
                assert torch.equal(call(library.gram, x), x @ x.T)
            count += 1
    assert call(library.view, torch.zeros(0, 3, device=device)).shape == (0, 3)

    x = torch.ones(1000, device=device)
    storage, y = weakref.ref(x.untyped_storage()), call(library.view, x)
    del x
    assert storage() is not None and y.sum() == 1000
    del y
    assert storage() is None, "PyTorch's memory was never given back"
    print(f"{count} tensors on {device} went both ways at the same address")


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
