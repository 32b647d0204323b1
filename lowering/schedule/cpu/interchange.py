"""Maps whose elements have long loops that read memory across them, or not at all: the loops go outside the lanes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ikun.lowering.analysis.forms import is_loop, needs_memory, within
from ikun.lowering.analysis.offsets import stride
from ikun.lowering.array.rewrite import Renamer, replaced
from ikun.lowering.kernel.ir import INDEX
from ikun.lowering.schedule.analysis.nest import all_nodes, is_load
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.cpu.grid import Grid
from ikun.lowering.schedule.cpu.lanes import CACHED, Lanes
from ikun.lowering.schedule.cpu.panels import packed
from ikun.lowering.schedule.cpu.task import Span, Task
from ikun.lowering.schedule.cpu.work import host_size, is_brief
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import MONOIDS, Node
from ikun.model.ir.scalars import BOOL, I64

_INTERCHANGE = Rule("interchange", "Neighbouring elements run their loops in step, so that each is a lane of a vector.")
_STREAMING, _IN_REGISTERS = 1024, 64  # lanes, for long runs of memory and for no loads; CACHED is for windows
_NARROWEST, _SHORTEST_PART = 8, 64
_LONGEST_TURNED = 128  # a longer row fills the lanes by itself
_EDGES = ("min", "max", "mod", "remainder", "if")  # an index with one of these has its loop split at the edges
_STACK_BYTES = 256 << 10


class _Unroller(Renamer):
    """Writes out short folds, so that what their rounds load can be held like any other value."""

    def __init__(self, host: PlanBuilder) -> None:
        super().__init__(host.b)
        self._host = host

    def keeps(self, node: Node) -> bool:
        return not node.free or self._host.has(node)

    def improve(self, node: Node) -> Node | None:
        if node.op != "reduce" or node.attr not in MONOIDS or not is_brief(self._host, node):
            return None
        var, total, element = node.args
        for at in range(var.extent.attr):
            total = self.b.prim(node.attr, total, self._host.substitute(element, {var: self.b.const(at)}))
        return total


class _Access(NamedTuple):
    """A load that moves with both a loop's variable and the column, and how far with each, if that is fixed."""

    load: Node
    var: Node
    along: int | None
    across: int | None
    is_repeated: bool  # it is the same in every round of a loop further out


def _accesses(host: PlanBuilder, loops: Sequence[Node], column: Node) -> Iterator[_Access]:
    placement = host.placement
    for loop in within(placement, loops):
        if loop.op in ("reduce", "fold") and not is_brief(host, loop):
            var, own = loop.args[0], {column, *(free for outer in loops for free in outer.free)}
            for load in within(placement, [loop]):
                if is_load(host, load) and {var, column} <= load.free:
                    along, across = (stride(host.b, load, each) for each in (var, column))
                    yield _Access(load, var, along, across, loop not in loops and load.free <= own | {var})


def interchanged(grid: Grid, otherwise: Callable[[], None]) -> None:
    """`otherwise` plans other shapes, and the sizes that lanes do not suit."""
    host, job, column = grid.host, grid.job, grid.column
    if any(map(needs_memory, grid.nodes)) or all(is_brief(host, node) for node in grid.nodes if is_loop(node)):
        return otherwise()
    elements = list(map(_Unroller(host), grid.elements))
    code = Task(job, elements)
    loops = Lanes(code, code.span(column)).loops(elements)
    accesses = list(_accesses(host, loops, column))
    turned = [each for each in accesses if each.across is None or abs(each.across) > len(grid.cells)]
    streams = not turned and any(each.along not in (1, -1) for each in accesses)
    narrow = column.extent.op == "const" and column.extent.attr < _NARROWEST
    lengths = [host_size(host, each.var.extent) for each in turned]
    can_turn = all(each.is_repeated and host.placement.safe(each.load) for each in turned) and None not in lengths
    if not loops or not can_turn or (narrow and not streams):
        return otherwise()
    padded = len(turned) == len(accesses) and not any(node.op == "foreign" for node in all_nodes(host, elements))
    usual = _STREAMING if streams else _IN_REGISTERS if padded else CACHED
    room = _STACK_BYTES // max(_LONGEST_TURNED * sum(each.load.dtype.working.bytes for each in turned), 1)
    if room < usual:
        return otherwise()
    carried = sum(node.bound for node in all_nodes(host, elements))  # about how many arrays the lanes have
    room = min(room, max(_STACK_BYTES // 8 >> carried.bit_length(), _NARROWEST))
    usual = min(usual, room)
    width = job.hint("tiled", range(1, min(room, _STREAMING) + 1)) or usual
    rounds = host_size(host, loops[0].args[0].extent) if all(loop.op == "reduce" for loop in loops) else None
    alike = len({(loop.args[0].extent, loop.depth) for loop in loops if loop.op == "reduce"}) == 1

    def write() -> None:
        host.log.fired(_INTERCHANGE, job.origins)
        parts: h.Expr = 1
        if streams and alike and rounds is not None:
            idle = h.call("floordiv", grid.tasks, h.largest(grid.tile_count({column: width}), 1))
            parts = host.let("parts", h.largest(h.call("min", idle, h.call("floordiv", rounds, _SHORTEST_PART)), 1))
        if parts == 1:
            _whole_loops(grid, code, elements, turned, width, padded)
        else:
            _split_folds(grid, code, elements, loops, width, parts)

    return host.either(h.every(*(h.call("le", length or 0, _LONGEST_TURNED) for length in lengths)), write, otherwise)


def _whole_loops(
    grid: Grid, code: Task, elements: Sequence[Node], turned: Sequence[_Access], width: int, padded: bool
) -> None:
    """The rows that `turned` reads are first copied, on their sides, to where the lanes are adjacent."""
    k, b, column = code.k, grid.host.b, grid.column
    slot, loads = b.prim("remainder", column, b.const(width)), {each.load: each.var for each in turned}
    arrays = {load: b.state(load.dtype, (var.extent, b.const(width))) for load, var in loads.items()}
    elements = replaced(b, elements, {load: b.index(arrays[load], var, slot) for load, var in loads.items()})

    def strip(span: Span) -> None:
        lanes = Lanes(code, span, padded)
        copies = {
            load: packed(code, load, code.span(var, _LONGEST_TURNED), span, padded) for load, var in loads.items()
        }
        with code.scope({arrays[load]: View(copy, k.const(0)) for load, copy in copies.items()}):
            if loads:
                lanes.hold(slot, lambda lane: lane)
            lanes.each(elements, lambda _, nodes: grid.store(code, nodes), is_final=True)

    with grid.each_tile(code, {column: width}) as spans:
        span = spans[column]
        # In a whole strip the loops have a fixed length, so what the lanes carry stays in registers.
        is_plain = not any(node.op in _EDGES and node.dtype is I64 and column in node.free for node in grid.nodes)
        if is_plain and width == CACHED and not padded:
            code.either(
                k.prim("eq", span.length, width),
                lambda: strip(span._replace(length=k.const(width))),
                lambda: strip(span),
            )
        else:
            strip(span)
    comment = f"Computes {grid.job.targets}: each task takes strips of {width} elements, whose loops run in step."
    code.launch(comment, h.call("min", grid.tasks, grid.tile_count({column: width})))


def _split_folds(
    grid: Grid, code: Task, elements: Sequence[Node], nodes: Sequence[Node], width: int, parts: h.Expr
) -> None:
    """Where strips are too few to go round, each is folded in parts, and the last to finish folds those in order."""
    k, column = code.k, grid.column
    strips, count = grid.tile_count({column: width}), k.info(parts)
    shared = h.call("select", h.call("lt", 1, parts), strips, 0)
    with k.loop("item", *code.run(k.mul(k.info(strips, hint="strips"), count))) as item:
        strip = k.prim("quotient", item, count, name="strip")
        with grid.tile_at(code, strip, {column: width}) as spans:
            lanes = Lanes(code, spans[column])
            folds = lanes.together(nodes)
            part = k.prim("remainder", item, count, name="part")
            totals = lanes.fold(folds, *code.run(k.cast(code.length(folds.var), INDEX), part, count))
            finishes = k.variable(k.prim("eq", count, 1), "finishes")
            with code.when(k.prim("gt", count, 1)):
                partials = folds.pointers(folds.scratch(h.product(shared, parts, width), "partial_{}"), write=True)
                with k.loop("v", 0, lanes.count) as slot:
                    folds.store(partials, k.add(k.mul(item, width), slot), folds.load(totals, slot))
                with code.when_last(count, shared, strip):
                    k.store(finishes, None, k.const(True, BOOL))
                    lanes.clear(folds, totals)
                    with (
                        k.loop("other", k.mul(strip, count), k.mul(k.add(strip, 1), count)) as other,
                        k.loop("v", 0, lanes.count) as slot,
                    ):
                        folds.accumulate(totals, folds.load(partials, k.add(k.mul(other, width), slot)), slot)
            with code.when(k.load(finishes)):
                lanes.hold_folds(folds, totals)
                lanes.each(elements, lambda _, roots: grid.store(code, roots))
    comment = f"Computes {grid.job.targets}: each task folds some rounds for a strip of {width} elements."
    code.launch(comment, h.call("min", grid.tasks, h.product(strips, parts)))
