"""The shapes of tile that one kernel is compiled for, of which the host picks one at each call."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.kernel.ir import Pointer, Value
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.tile_masks import Side
from ikun.lowering.target import Target, most_shared_bytes
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import U8

_MOST_SPLITS = 256
BAND = 8  # rows of tiles that run together, so that their operands stay in the L2 cache


def shared_limit(target: Target) -> int:
    """On CUDA, what the oldest GPU with matrix instructions has, or an older one that the source is for."""
    return min(map(most_shared_bytes, (75, target.arch or 75))) if target.name == "cuda" else target.shared_bytes


def in_bands(k: KernelWriter, tile: Value, down: Value, across: Value) -> tuple[Value, Value]:
    """The row and the column of that tile, if tiles are numbered down a band of rows and then across it."""
    in_band, rows = k.mul(across, BAND), k.number(down)
    band = k.mul(k.prim("quotient", tile, in_band), BAND, name="band")
    place = k.prim("remainder", tile, in_band, name="place")
    height = BAND if rows and rows % BAND == 0 else k.prim("min", k.prim("sub", down, band), BAND, name="band_height")
    return k.add(band, k.prim("remainder", place, height)), k.prim("quotient", place, height)


class Tiling(NamedTuple):
    suffix: str
    when: h.Expr
    constants: Mapping[str, int]  # with THREADS and WIDTH
    shared: int  # bytes


Measure = Callable[[Tiling], h.Expr]


def most_splits(length: h.Expr, shortest: int) -> h.Expr:
    return h.clamp(h.call("floordiv", length, shortest), 1, _MOST_SPLITS)


class Sharing(NamedTuple):
    """Blocks split a sum of that `length`, if there are too few `tiles` to fill the device."""

    tiles: Measure
    busy_blocks: Measure
    length: h.Expr
    shortest: int

    def splits(self, tiles: h.Expr, busy_blocks: h.Expr) -> h.Expr:
        idle = h.call("floordiv", busy_blocks, h.call("max", tiles, 1))
        return h.clamp(idle, 1, most) if (most := most_splits(self.length, self.shortest)) != 1 else 1


class Tilings:
    """The first that applies is used. The last one is for unaligned data, and the one before it always applies."""

    def __init__(self, tilings: Sequence[Tiling]) -> None:
        *aligned, unaligned = (tiling for tiling in tilings if tiling.when != 0)
        self.reachable = [*aligned[: 1 + [tiling.when for tiling in aligned].index(1)], unaligned]

    def value(self, k: KernelWriter, name: str) -> Value:
        """A number if they all agree on it, and else a template constant."""
        numbers = {tiling.constants[name] for tiling in self.reachable}
        return k.constant(name) if len(numbers) > 1 else k.const(numbers.pop())

    def side(self, k: KernelWriter, var: Node, name: str) -> Side:
        extent, lengths = var.extent, (tiling.constants[name] for tiling in self.reachable)
        return Side(var, self.value(k, name), extent.op == "const" and all(extent.attr % n == 0 for n in lengths))

    def pool(self, k: KernelWriter) -> Value:
        """The bytes that the tiles are cut from. On CUDA each launch asks for its own number."""
        if k.host.target.name == "cuda":
            return k.make("dynamic_shared", Pointer(U8, "shared"), name="shared_memory")
        return k.shared(U8, max(tiling.shared for tiling in self.reachable), "shared_memory")

    def splits(self, host: PlanBuilder, sharing: Sharing) -> h.Expr:
        if most_splits(sharing.length, sharing.shortest) == 1:
            return 1
        tiles = host.let("tiles", self.chosen(sharing.tiles))
        return host.let("splits", sharing.splits(tiles, self.chosen(sharing.busy_blocks)))

    def chosen(self, measure: Measure) -> h.Expr:
        """The measure of the one that aligned data would get."""
        *others, last, _ = self.reachable
        found = measure(last)
        for tiling in reversed(others):
            found = found if measure(tiling) == found else h.call("select", tiling.when, measure(tiling), found)
        return found

    def launch(self, k: KernelWriter, comment: str, blocks: Measure, splits: Measure) -> None:
        configs = []
        for each in self.reachable:
            threads, dynamic = each.constants["THREADS"], each.shared if k.host.target.name == "cuda" else 0
            grid = [blocks(each), splits(each)]
            configs.append(
                LaunchConfig(grid, [threads], threads, each.constants, each.when, each.suffix, shared=dynamic)
            )
        k.launch(comment, configs)
