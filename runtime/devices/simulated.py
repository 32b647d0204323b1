"""`cuda-sim` and `metal-sim`: the emitted text and its plan, on a simulator."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ikun.emit.host.base import Dim3
from ikun.lowering.target import most_shared_bytes
from ikun.runtime import simulator
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.host import MemoryHost, within_reach
from ikun.runtime.calling.kernel import PlanKernel
from ikun.runtime.devices.cpu import CpuHost, Library

if TYPE_CHECKING:
    from ikun.emit import Compiled

SIMULATED_ARCHITECTURE = 90  # unless the source is for another


def load(compiled: "Compiled") -> PlanKernel:
    program = simulator.Program(compiled.source, compiled.target)
    cpu = CpuHost(Library.of_host_kernels(compiled))
    return PlanKernel(compiled.plan, lambda: SimulatedHost(program, compiled, cpu))


class SimulatedHost(MemoryHost):
    """New memory is poison, and a forked stream does nothing until it is joined: a plan's faults show too."""

    def __init__(self, program: simulator.Program, compiled: "Compiled", cpu: MemoryHost) -> None:
        self.program, self.compiled, self.cpu = program, compiled, cpu
        if compiled.target == "cuda":
            self.architecture = compiled.plan.arch or SIMULATED_ARCHITECTURE
            self.most_shared = most_shared_bytes(self.architecture)
        self._counters: dict[str, Array] = {}
        self._forked: dict[str, list[Callable[[], None]]] = {}
        self._queue: list[Callable[[], None]] | None = None

    def allocate(self, count: int, dtype: str) -> Array:
        return simulator.allocate(within_reach(count) * np.dtype(dtype).itemsize).view(dtype)

    def upload(self, array: Array) -> Array:
        # An array that is off its alignment stays so, and gets the variant that it would get on a GPU.
        buffer = simulator.allocate(array.nbytes, array.ctypes.data % 16).view(array.dtype)
        buffer[:] = array
        return buffer

    def download(self, buffer: Array) -> Array:
        return buffer.copy()

    def counter(self, key: str, count: int, dtype: str) -> Any:
        self._check_counter(key)
        return self._counters.setdefault(key, super().counter(key, count, dtype))

    def _check_counter(self, key: str) -> None:
        if key in self._counters and self._counters.pop(key).any():
            raise simulator.SimulatorFault(f"the kernels did not leave the counter {key!r} at zero")

    def finish(self) -> None:
        if self._forked:
            raise simulator.SimulatorFault(f"the plan never joins the stream {min(self._forked)!r}")
        for key in list(self._counters):
            self._check_counter(key)

    def _submit(self, work: Callable[[], None]) -> None:
        if self._queue is None:
            work()
        else:
            self._queue.append(work)

    def zero(self, buffer: Array) -> None:
        self._submit(partial(super().zero, buffer))

    def copy(self, target: Array, source: Array, size: int, target_offset: int, source_offset: int) -> None:
        self._submit(partial(super().copy, target, source, size, target_offset, source_offset))

    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        self.require_shared(entry, shared)
        self._submit(partial(self._launch, entry, grid, block, [*buffers, info] if info else buffers, shared))

    def _launch(self, entry: str, grid: Dim3, block: Dim3, arguments: Sequence[Any], shared: int) -> None:
        try:
            self.program.launch(entry, grid, block, arguments, shared)
        except simulator.SimulatorFault as fault:
            # A helper's line comes from no node: then the kernel's own are the nearest.
            known = [nodes for line in fault.lines for nodes in self.compiled.origins[line - 1 : line]]
            known += [one.origins for one in self.compiled.plan.launches if any(v.entry == entry for v in one.variants)]
            fault.node = next((min(nodes) for nodes in known if nodes), None)
            raise

    @contextlib.contextmanager
    def fork(self, stream: str) -> Iterator[None]:
        outer, self._queue = self._queue, self._forked.setdefault(stream, [])
        yield
        self._queue = outer

    def join(self, stream: str) -> None:
        for work in self._forked.pop(stream, ()):
            work()
