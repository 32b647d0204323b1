"""A device that runs every block of a launch in the profiler's interpreter, so that its answers can be checked."""

import math

import numpy as np

import ikun
from ikun.runtime import nvrtc
from ikun.runtime.calling.host import MemoryHost
from ikun.runtime.calling.kernel import PlanKernel
from ikun.runtime.profile.interpreter.block import Interpreter
from ikun.runtime.profile.sass import disassemble
from ikun.runtime.profile.steps import Buffer, Launch
from ikun.runtime.profile.timing import h100


class InterpretedHost(MemoryHost):
    architecture, most_shared = h100.CAPABILITY, h100.MOST_SHARED

    def __init__(self, compiled):
        self.compiled = compiled

    def launch(self, entry, grid, block, arrays, info, shared=0):
        cubin = nvrtc.cubin(self.compiled.only(entry), h100.ARCHITECTURE, options=["-lineinfo"])
        buffers = {id(array): Buffer(len(array), array.dtype, lambda _, array=array: array) for array in arrays}
        arguments = [buffers[id(array)] for array in arrays]
        step = next(each for each in self.compiled.plan.launches if any(v.entry == entry for v in each.variants))
        arguments += [(info, max(dtype.bytes for _, dtype in step.info.fields))] if info else []
        launch = Launch(entry, grid, block, arguments, shared, feeds_indices=True)
        interpreter = Interpreter(disassemble(cubin)[entry], launch, (0, 0), alone=False)
        for number in range(math.prod(grid)):
            interpreter.run(number)
        for name, array in zip(step.buffers, arrays):
            if name in step.written:
                array.view(np.uint8)[:] = buffers[id(array)].data[: array.nbytes]


def interpreted(graph):
    compiled = ikun.compile(graph, "cuda")
    return PlanKernel(compiled.plan, lambda: InterpretedHost(compiled))
