"""The shapes of tile that one kernel is compiled for, of which the host picks one at each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.kernel.builder import KernelBuilder
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.codegen.kernel_writer import LaunchConfig
from ikun.lowering.schedule.gpu.products.staging import THREADS
from ikun.lowering.target import Target, most_shared_bytes
from ikun.model.ir import size_expr as h

_OLDEST = 75


def shared_limit(target: Target) -> int:
    """On CUDA, what the oldest GPU with matrix instructions has. It also lets three blocks share an H100's."""
    return most_shared_bytes(_OLDEST) if target.name == "cuda" else target.shared_bytes


class Tiling(NamedTuple):
    suffix: str
    when: h.Expr
    constants: Mapping[str, int]
    shared: int  # bytes

    def config(self, grid: Sequence[h.Expr], target: Target) -> LaunchConfig:
        dynamic = self.shared if target.name == "cuda" else 0
        return LaunchConfig(grid, [THREADS], THREADS, self.constants, self.when, self.suffix, shared=dynamic)


class Tilings:
    """The first that applies is used. The last one is for unaligned data, and the one before it always applies."""

    def __init__(self, tilings: Sequence[Tiling]) -> None:
        *aligned, unaligned = (tiling for tiling in tilings if tiling.when != 0)
        self.reachable = [*aligned[: 1 + [tiling.when for tiling in aligned].index(1)], unaligned]
        self.most_shared = max(tiling.shared for tiling in self.reachable)

    def value(self, k: KernelBuilder, name: str) -> Value:
        """A number if they all agree on it, and else a template constant."""
        numbers = {tiling.constants[name] for tiling in self.reachable}
        return k.constant(name) if len(numbers) > 1 else k.const(numbers.pop())

    def chosen(self, measure: Callable[[Tiling], h.Expr]) -> h.Expr:
        """The measure of the one that aligned data would get."""
        *others, last, _ = self.reachable
        found = measure(last)
        for tiling in reversed(others):
            found = h.call("select", tiling.when, measure(tiling), found)
        return found
