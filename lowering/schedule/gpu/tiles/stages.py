"""The stages of a SpatialContext: a block keeps its tile of each in shared memory, with the halo that is read."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ikun.lowering.analysis.forms import evaluated
from ikun.lowering.analysis.placement import Need
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Level
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_load
from ikun.lowering.schedule.analysis.taps import Border, Neighbourhood, Reach, Taps, widest
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.schedule.gpu.threads import THREADS
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile, measure, tiled
from ikun.lowering.schedule.gpu.tiles.stencil import is_unrolled
from ikun.lowering.schedule.gpu.tiles.windows import Tapping, Window, bounded, moved
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.host.ranking import choose
from ikun.lowering.target import VECTOR_BYTES
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, subscripts
from ikun.model.ir.scalars import Scalar

_STAGES = Rule("stage on chip", "A block keeps its tile of a stage, and the halo round it, in shared memory.")
_TILES = ((32, 64), (16, 64), (16, 32), (8, 32))
_LINES = ((1, 2048), (1, 512), (1, 256))


@dataclass
class _Stage:
    """A Pipe, or the output."""

    name: str
    dtype: Scalar
    variables: Sequence[Node]
    element: Node
    reads: list[Neighbourhood] = field(default_factory=list)  # of earlier stages
    rows: Reach = field(default_factory=Reach)  # how far round the output's tile it is needed
    columns: Reach = field(default_factory=Reach)

    def cells(self, height: int, width: int) -> int:
        return (height + self.rows.halo) * (width + self.columns.halo)


def stages_on_chip(planner: Planner, write: Write) -> bool:
    """Plans one launch for a map and the stages under it, if each is read only at its users' neighbours, and fits."""
    host, node = planner.host, write.node
    if not host.target.gpu or not node.shape:
        return False
    while node.op == "mark" or (node.op == "guard" and not node.args[0].depth):
        if node.op == "guard":
            planner.assure(node.args[0])
        node = node.args[-1]
    if not (marks := _stages_under(planner, node)):
        return False
    with planner.job([planner.allocated(Write(node, write.target))], []) as job:
        # Their reads then count as loads. No such buffer comes to be: each read is replaced by one of a tile.
        host.scopes[-1].stored |= {mark: Stored(host.buffer_names.fresh("stage")) for mark in marks}
        axes = Nest(job._replace(origins=node.origins.union(*(mark.origins for mark in marks))))
        output = _Stage("", node.dtype, axes.variables, axes.elements[0])
        stages = {mark: _opened(axes, mark) for mark in marks}
        if job.hints or not _find_halos(host, stages, output):
            return False
        for height, width in _TILES if len(node.shape) > 1 else _LINES:
            sizes = (stage.cells(height, width) * stage.dtype.bytes + VECTOR_BYTES for stage in stages.values())
            if sum(sizes) <= host.target.shared_bytes:
                host.log.fired(_STAGES, axes.job.origins)
                row, lanes = axes.variables[-2] if len(node.shape) > 1 else None, min(width, THREADS)
                down = (Level.THREAD_X, THREADS // lanes), (Level.LOOP, height * lanes // THREADS)
                layout = tiled(axes, row, down, [(Level.THREAD_X, lanes), (Level.LOOP, width // lanes)])
                says = "a block keeps its tile of each stage, and the halo round it, in shared memory"
                work, writer = (
                    once_through(job, [each.args[0] for each in marks][:1]),
                    partial(_write, axes, stages, output, height, width),
                )
                choose(job, [Candidate("stages on chip", lambda _: says, [layout], work, writer)])  # noqa: B023
                return True
    return False


def _stages_under(planner: Planner, node: Node) -> list[Node]:
    """In order, if one is a Pipe, all are maps of the rank of `node`, and there is no other work."""
    host, work = planner.host, planner.pending([node])
    marks = sorted((each for each in work if each.op == "mark" and each.attr.kind in ("stage", "stored")), key=hash)
    maps = [node, *(mark.args[0] for mark in marks)]
    if not any(mark.attr.kind == "stage" for mark in marks) or set(work) != {*marks, *maps}:
        return []
    needs = evaluated(host.placement, [node], host.is_settled)
    needed = all(needs[mark] > Need.MAYBE or host.placement.safe(mark) for mark in marks)
    ranks = {rank for each in maps for rank in (len(each.shape), len(nest(each)[0]))}
    return marks if needed and len(ranks) == len({each.shape[:-2] for each in maps}) == 1 else []


def _opened(axes: Nest, mark: Node) -> _Stage:
    variables = [*axes.variables[:-2], *map(axes.host.b.var, mark.shape[-2:])]
    is_pipe = mark.attr.kind == "stage"
    name, dtype = (str(mark.attr.setting), mark.dtype) if is_pipe else (mark.label or "stage", mark.dtype.working)
    return _Stage(name, dtype, variables, opened(axes.host, mark.args[0], variables))


def _find_halos(host: PlanBuilder, stages: dict[Node, _Stage], output: _Stage) -> bool:
    """Fills in what each stage reads, and how far it is needed. False if a read is not of a neighbour."""
    own = (*output.variables[:-2], None) if len(output.variables) > 1 else ()
    for user in [output, *reversed(stages.values())]:
        nodes = all_nodes(host, [user.element])
        loads = [node for node in nodes if is_load(host, node) and subscripts(node)[0] in stages]
        user.reads = Taps(host, user.variables).neighbourhoods(loads)
        tapped = sum(len(group.reads) for group in user.reads if group.indices == own and group.is_plain)
        if not is_unrolled(nodes) or tapped < len(loads):
            return False
        for group in user.reads:
            stage = stages[group.array]
            stage.rows = stage.rows.join(user.rows.then(group.rows))
            stage.columns = stage.columns.join(user.columns.then(group.columns))
    groups = [group for user in [output, *stages.values()] for group in user.reads]
    rows, columns = widest(group.rows for group in groups), widest(group.columns for group in groups)
    if not rows or not columns:
        return False
    for stage in stages.values():
        stage.rows = stage.rows._replace(border=rows.border)
        stage.columns = stage.columns._replace(border=columns.border)
        for reach, var, other in zip((columns, rows), stage.variables[::-1], output.variables[::-1]):
            if reach.border is Border.WRAPPED and var.extent is not other.extent:
                return False
    return True


def _write(axes: Nest, stages: dict[Node, _Stage], output: _Stage, height: int, width: int) -> None:
    k = KernelWriter(axes.job)
    code = Tapping(k, [output.element, *(stage.element for stage in stages.values())])
    row = axes.variables[-2] if len(axes.shape) > 1 else None
    tiles: dict[Node, Value] = {}

    def tapped(user: _Stage) -> Node:
        taps: dict[Node, Node] = {}
        for group in user.reads:
            stage = stages[group.array]
            whole = replace(group, rows=stage.rows, columns=stage.columns)
            taps |= code.taps(Window(whole, tiles[group.array], k.const(width + stage.columns.halo)))
        return replaced(axes.host.b, [user.element], taps)[0]

    with block_tile(axes, code, row, height, width) as (top, left):
        for mark, stage in stages.items():
            k.origins = mark.origins
            measure(code, stage.variables)
            tiles[mark] = k.shared(stage.dtype, stage.cells(height, width), stage.name)
            k.comment(f"Stage {stage.name}: the tile, and the halo that is read of it.")
            element, span = tapped(stage), width + stage.columns.halo
            with k.loop("at", k.place("thread_index"), stage.cells(height, width), THREADS) as at:
                c = k.prim("remainder", at, span) if row else at
                place = _place(code, code.column, stage.variables[-1], left, c, stage.columns, "column")
                if row:
                    r = k.prim("quotient", at, span)
                    place |= _place(code, code.row, stage.variables[-2], top, r, stage.rows, "row")
                with code.scope(place):
                    k.store(tiles[mark], at, code.value(element))
            k.do("barrier")
        k.origins = axes.job.origins
        results = Output(code, axes, [tapped(output)], 1)
        with k.loop("at", k.place("thread_index"), height * width, THREADS) as at:
            c = k.prim("remainder", at, width, name="c") if row else at
            place = {code.column: c, axes.column: k.add(left, c, name="column")}
            if row:
                place[code.row] = k.prim("quotient", at, width, name="r")
                place[row] = k.add(top, place[code.row], name="row")
            inside = [k.prim("lt", place[var], code.index(var.extent)) for var in axes.variables[-2:]]
            with code.when(k.prim("and", *inside) if row else inside[0]), code.scope(place):
                results.write(place[axes.column], lambda _: None)
    blocks = h.product(axes.bands(row, height), h.ceil_div(axes.size(axes.column), width))
    tile = f"{height} by {width}" if row else width
    comment = f"Computes {axes.job.targets}: each block takes {tile} elements, with its stages in shared memory."
    k.launch(comment, [LaunchConfig([blocks], [THREADS], THREADS)])


def _place(code: Tapping, cell: Node, var: Node, start: Value, at: Value, reach: Reach, name: str) -> dict[Node, Value]:
    """Along one axis, for the cell number `at`: the element that it holds, and where that is from the tile's start."""
    k = code.k
    offset = moved(k, at, -reach.before)
    index = bounded(k, k.add(start, offset), code.index(var.extent), reach.border, reach.before > 0, name)
    # A wrapped element has the same neighbours as the cell that stands for it; a clamped one is in the tile itself.
    return {var: index, cell: offset if reach.border is Border.WRAPPED else k.prim("sub", index, start)}
