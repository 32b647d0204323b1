import ctypes

import numpy as np
import pytest

from ikun.emit.kernels.source import source
from ikun.lowering.kernel.parse import parse
from ikun.lowering.kernel.verify import verify_module
from ikun.runtime.devices.cpu import build_library
from ikun.runtime.simulator import Program, allocate


class Bench:
    """Emits kernel IR for one target, and runs it: under that simulator, or on the CPU."""

    def __init__(self, target):
        self.target = target

    def emit(self, module):
        module = parse(module) if isinstance(module, str) else module
        verify_module(module)
        return "".join(f"{line.text}\n" for line in source(module, None, self.target).lines)

    def load(self, module):
        text = self.emit(module)
        if self.target != "cpu":
            self.program = Program(text, self.target)
        else:
            self.program = ctypes.CDLL(
                str(build_library(text.replace('"C" void', '"C" [[gnu::visibility("default")]] void')))
            )
        return text

    def run(self, entry, *arguments, blocks=1, threads=1):
        """Arrays are changed in place."""
        if self.target == "cpu":
            pointers = [each if isinstance(each, bytes) else ctypes.c_void_p(each.ctypes.data) for each in arguments]
            for block in range(blocks):
                self.program[entry](*pointers, block, blocks)
            return
        copies = [each if isinstance(each, bytes) else allocate(each.nbytes) for each in arguments]
        arrays = [(each.reshape(-1).view(np.uint8), copy) for each, copy in zip(arguments, copies) if each is not copy]
        for array, copy in arrays:
            copy[:] = array
        self.program.launch(entry, [blocks], [threads], copies)
        for array, copy in arrays:
            array[:] = copy


@pytest.fixture(params=["cuda", "metal", "cpu"])
def bench(request):
    return Bench(request.param)


@pytest.fixture(params=["cuda", "metal"])
def gpu(request):
    return Bench(request.param)


@pytest.fixture
def cuda():
    return Bench("cuda")


@pytest.fixture
def cpu():
    return Bench("cpu")
