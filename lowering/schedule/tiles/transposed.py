"""A map that reads along another axis than it writes: a tile in shared memory turns the corner."""

from collections.abc import Callable, Mapping, Sequence

from ikun.lowering.array.distribute import is_short
from ikun.lowering.kernel.ir import Value
from ikun.lowering.placement import Need
from ikun.lowering.schedule.forms import evaluated, is_loop, needs_memory
from ikun.lowering.schedule.frame import Frame, Shape
from ikun.lowering.schedule.maps import THREADS, widths
from ikun.lowering.schedule.sequential import Sequential
from ikun.lowering.schedule.strip import Strip, choose_width
from ikun.lowering.schedule.tiles.axes import WIDTHS, Axes, Output, can_grant, is_load
from ikun.lowering.schedule.tiles.stager import Side, Stager, name_of, runs_along
from ikun.lowering.trace import Rule
from ikun.model.ir import host as h
from ikun.model.ir.node import Node

_TRANSPOSE = Rule("tile transpose", "What is read down columns is read along rows, into a tile in shared memory.")
_TILES = (64, 32, 16)
_NARROWEST = 16
_SHARED_BYTES = 20 << 10  # leaves room for enough blocks on a multiprocessor


def turned_operands(axes: Axes, row: Node) -> list[Node]:
    """The largest parts of the elements that read memory along `row`, and not along the columns."""
    host = axes.host
    needs = evaluated(host.placement, axes.elements, host.has)
    turned, straight = set[Node](), set[Node]()
    for node, need in reversed(needs.items()):
        uses = [arg for arg, _ in host.placement.uses(node)]
        reads = is_load(host, node) and {row, axes.column} <= node.free
        if reads and runs_along(host, node, row) and not runs_along(host, node, axes.column):
            if need is Need.ALWAYS or host.placement.safe(node):
                turned.add(node)
        elif reads or not straight.isdisjoint(uses) or node.op == "part" or is_loop(node):
            straight.add(node)
        elif not turned.isdisjoint(uses):
            (turned if need is Need.ALWAYS or host.placement.safe(node) else straight).add(node)
    found: dict[Node, None] = {}

    def stop(node: Node) -> bool:
        if node in turned and node not in straight:
            found[node] = None
        return node in found or host.has(node)

    evaluated(host.placement, axes.elements, stop)
    return sorted(found, key=hash)


def transposed(axes: Axes, otherwise: Callable[[], None]) -> bool:
    """Schedules the job if it has this shape. `otherwise` plans it for the sizes that tiles do not suit."""
    job, host = axes.job, axes.host
    if any((is_loop(node) and not is_short(node)) or needs_memory(node) for node in axes.nodes):
        return False
    choices = [(row, turned_operands(axes, row)) for row in axes.variables[:-1]]
    row, operands = max(choices, key=lambda choice: len(choice[1]), default=(axes.column, []))
    staged = sum(operand.dtype.working.bytes for operand in operands)
    fitting = [tile for tile in _TILES if tile * (tile + 1) * staged <= host.target.shared_bytes]
    if not operands or not fitting or not can_grant(job, {"tiled": fitting, "vectorized": WIDTHS}):
        return False
    best = next((tile for tile in fitting if tile * tile * staged <= _SHARED_BYTES), fitting[-1])
    wish = job.wish("tiled", fitting)
    suits = h.every(*(h.call("le", _NARROWEST, axes.size(var)) for var in (row, axes.column)))
    host.either(1 if wish else suits, lambda: _write(axes, row, operands, wish or best), otherwise)
    return True


def _write(axes: Axes, row: Node, operands: Sequence[Node], tile: int) -> None:
    job, host, column = axes.job, axes.host, axes.column
    host.log.fired(_TRANSPOSE, job.origins)
    k = Frame(job, "_tiled")
    code = Sequential(k, axes.elements)
    width = choose_width(job, [Strip(code, row, operands)], job.writes)
    threads = min(THREADS, tile * tile // width)
    each = tile * tile // threads
    shared = [k.shared(part.dtype.working, tile * (tile + 1), f"{name_of(host, part)}_tile") for part in operands]

    def put(_: Mapping[Node, Value], place: Mapping[Node, Value], values: list[Value]) -> None:
        for pointer, value in zip(shared, values):
            k.store(pointer, k.add(k.mul(place[column], tile + 1), place[row]), value)

    with axes.tile(code, row, tile, tile) as (top, left):
        stager = Stager(code, operands, Side(row, tile), Side(column, tile), width, threads, each)
        stager.fetch({row: top, column: left})
        k.comment("A spare element in each line keeps a column of the tile out of a single bank.")
        stager.commit({row: top, column: left}, put)
        k.do("barrier")
        output = Output(code, axes, axes.elements, width, operands)
        lanes = output.strip.lanes_count
        with k.loop("slot", 0, each, lanes, unroll="full") as slot:
            at = k.add(k.mul(slot, threads), k.mul(k.place("thread_index"), lanes), name="at")
            r, c = k.prim("quotient", at, tile, name="r"), k.prim("remainder", at, tile, name="c")
            line, first = k.add(top, r, name="row"), k.add(left, c, name="column")
            inside = (k.prim("lt", index, code.index(var.extent)) for var, index in ((row, line), (column, first)))

            def bind(lane: Value) -> None:
                for operand, pointer in zip(operands, shared):
                    code.define(operand, k.load(pointer, k.add(k.mul(k.add(c, lane), tile + 1), r)))

            with code.when(k.prim("and", *inside)), code.scope({row: line}):
                output.write(first, bind)
    blocks = h.product(axes.bands(row, tile), h.ceil_div(axes.size(column), tile))
    comment = f"Computes {job.targets}: each block turns a {tile} by {tile} tile in shared memory."
    k.launch(comment, [Shape([blocks], [threads], threads, {"WIDTH": w}) for w in widths(width)])
