"""Links a built `cmake` bundle's example against `cudart.cpp`, and runs it."""

import ctypes
import os
import re
import subprocess
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path

from tests.runtime.stand_ins import memory
from tests.runtime.stand_ins.libcuda import Driver


def run_example(folder, objects, compiled):
    """The example's exit status, with memory pools and without, and how many allocations did not fit the workspace."""
    library = folder / "example.so"
    command = [
        "nvcc",
        "-shared",
        "-cudart",
        "none",
        "-nodlink",
        "-Xcompiler",
        "-fPIC",
        "-Xlinker",
        "-Bsymbolic",
        "-o",
        library,
    ]
    subprocess.run([*command, Path(__file__).with_suffix(".cpp"), *objects], check=True)
    loaded, driver, kept = ctypes.CDLL(None, handle=_open_lazily(library)), Driver(), []
    driver.knows(compiled)

    @ctypes.CFUNCTYPE(c_void_p, c_size_t)
    def allocate(size):
        kept.append(memory.allocate(size))
        return memory.address_of(kept[-1])

    @ctypes.CFUNCTYPE(c_int, c_char_p, POINTER(c_uint), POINTER(c_uint), c_size_t, POINTER(c_void_p))
    def launch(mangled, grid, block, shared, parameters):
        try:
            length, rest = re.search(r"7kernels(\d+)(.*)", mangled.decode()).groups()
            driver.launch(rest[: int(length)], grid[:3], block[:3], shared, parameters)
        except Exception as error:
            driver.errors.append(error)
        return len(driver.errors)

    for name, hook in ("allocate_hook", allocate), ("launch_hook", launch):
        c_void_p.in_dll(loaded, name).value = ctypes.cast(hook, c_void_p).value
    status = loaded.main()
    c_int.in_dll(loaded, "has_pools").value = 0
    status = status or loaded.main()
    assert not driver.errors, driver.errors
    return status, c_int.in_dll(loaded, "pool_allocations").value


def _open_lazily(library):
    """nvcc's stubs for `<<< >>>` refer to more of the runtime, and are never called."""
    dlopen = ctypes.CDLL(None).dlopen
    dlopen.restype = c_void_p
    handle = dlopen(bytes(library), os.RTLD_LAZY)
    assert handle
    return handle
