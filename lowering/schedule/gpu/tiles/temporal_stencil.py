"""A Repeat of a stencil: a warp keeps a tile and its halo in registers, and does several rounds for each launch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

from ikun.lowering.analysis.cost import Cost
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Level
from ikun.lowering.kernel.builder import Operand, element_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.nest import Nest, is_surely_stored, tolerates
from ikun.lowering.schedule.analysis.taps import ROWS, Border, Neighbourhood, Reach, Taps, unrolled_work, widest
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig, Write
from ikun.lowering.schedule.codegen.unstage import as_map
from ikun.lowering.schedule.gpu.threads import widths
from ikun.lowering.schedule.gpu.tiles.grid import block_tile, tiled
from ikun.lowering.schedule.gpu.tiles.registers import Loaded, Registers, cell_words
from ikun.lowering.schedule.gpu.tiles.stencil import THREADS, best_width, is_narrow, is_unrolled
from ikun.lowering.schedule.gpu.tiles.windows import Tapping, bounded, moved
from ikun.lowering.schedule.host.planner import Planner
from ikun.lowering.schedule.host.ranking import choose
from ikun.lowering.target import WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, subscripts

_ROUNDS = Rule("several rounds", "A warp keeps a tile and its halo in registers, for several rounds of the stencil.")
_WIDTHS = (1, 2, 4)
_MOST_WORDS = 160


class _Patch(NamedTuple):
    rounds: int
    height: int
    width: int


class _Fields(NamedTuple):
    """The arrays that are read as taps: one for each state, and those that do not change."""

    states: list[Neighbourhood]
    constants: list[Neighbourhood]
    rows: Reach  # of the states, in one round
    columns: Reach


def several_rounds(planner: Planner, loop: Node, steps: Mapping[Node, Write], left: h.Expr) -> int | None:
    """Plans one launch for some of the rounds that are `left`, if `steps` of the states are stencils.

    Returns the most that it does.
    """
    host, shapes = planner.host, {state.shape for state in steps}
    if not host.target.gpu or len(shapes) != 1 or () in shapes:
        return None
    writes = [Write(node if node.op == "tabulate" else as_map(host, node), target) for node, target in steps.values()]
    maps = [write.node for write in writes]
    if any(len(nest(node)[0]) != len(node.shape) for node in maps) or not set(planner.pending(maps)) <= set(maps):
        return None
    with planner.job(writes, maps) as job:
        hints = {mark.kind: mark for mark in host.program.hints if mark.node in loop.origins}
        axes = Nest(job._replace(hints={**job.hints, **hints}, origins=job.origins | loop.origins))
        suits = is_unrolled(axes.nodes) and not is_narrow(axes) and tolerates(axes.nodes, steps)
        fields = _fields(axes, list(steps)) if suits else None
        if not fields or not (patch := _patch(axes, fields)):
            return None
        host.log.fired(_ROUNDS, axes.job.origins)
        row, write = axes.variables[-2] if len(axes.shape) > 1 else None, _Rounds(axes, fields, patch).write
        down = (Level.REGISTER, patch.height), (Level.THREAD_Y, THREADS // WARP)
        layout = tiled(axes, row, down, [(Level.VECTOR, patch.width), (Level.THREAD_X, WARP)])
        says = f"a warp keeps a tile and its halo in registers, and does up to {patch.rounds} rounds for each launch"
        work, rounds = once_through(job, maps), h.call("min", left, patch.rounds)
        choose(axes.job, [Candidate("several rounds", lambda _: says, [layout], work, partial(write, rounds))])
    return patch.rounds


def _fields(axes: Nest, states: Sequence[Node]) -> _Fields | None:
    host, taps = axes.host, Taps(axes.host, axes.variables)
    own = (*axes.variables[:-2], None) if taps.row else ()
    loads = [load for load in axes.loads if is_surely_stored(axes.job, load)]
    groups = taps.neighbourhoods(dict.fromkeys([*(host.b.index(state, *axes.variables) for state in states), *loads]))
    groups = [group for group in groups if group.is_plain]
    changing = [group for group in groups if group.array in states]
    tapped = {read.load for group in changing for read in group.reads}
    if len(changing) != len(states) or any(group.indices != own for group in changing):
        return None
    if any(subscripts(load)[0] in states and load not in tapped for load in axes.loads):
        return None
    rows, columns = widest(group.rows for group in changing), widest(group.columns for group in changing)
    if not rows or not columns or not (rows.halo or columns.halo):
        return None
    constants = []
    for group in groups:
        length = group.length(ROWS) if group.has_rows else None
        if group.array in states:
            group.rows = rows
        elif group.array.shape[-1] is axes.shape[-1] and (not length or length is axes.shape[-2]):
            # A row past the end stands for a row of the array, so its neighbours must be found by the same rule.
            wraps = rows.border is Border.WRAPPED
            if group.rows.border in (None, Border.WRAPPED if wraps else Border.CLAMPED):
                group.rows = group.rows._replace(border=rows.border)
                constants.append(group)
    return _Fields(changing, constants, rows, columns)


def _patch(axes: Nest, fields: _Fields) -> _Patch | None:
    job, groups = axes.job, [*fields.states, *fields.constants]
    work = unrolled_work(axes.nodes, axes.variables)
    traffic = sum(max(group.array.dtype.bytes, 4) for group in [*groups, *fields.states])
    hint, vector = job.hints.get("unrolled"), job.hints.get("vectorized")
    if not job.allows(unrolled=range(2, WARP // 2 + 1), vectorized=_WIDTHS):
        return None
    width = int(vector.setting or 1) if vector else min(best_width(axes, groups), _WIDTHS[-1])
    # More rounds gain nothing once the arithmetic takes longer than the memory.
    choices = (4, 2) if fields.rows.halo else (8, 4, 2)
    worthwhile = [rounds for rounds in choices if Cost(traffic, work * rounds // 2).time == traffic]
    for rounds in [int(hint.setting or 1)] if hint else worthwhile:
        for height in (12, 8) if fields.rows.halo else (min(len(axes.shape), 2),):
            computed = height + (rounds - 1) * fields.rows.halo
            words = sum(cell_words(group, computed, width) for group in groups)
            # At least half of the tile must be of use, even where a lane has one column.
            lean = rounds * fields.columns.halo <= WARP // 2 and (hint or rounds * fields.rows.halo <= height)
            if lean and words <= _MOST_WORDS:
                job.hint("unrolled", [rounds])
                job.hint("vectorized", [width])
                return _Patch(rounds, height, width)
    return None


class _Rounds:
    """Each round spoils the cells at the tile's edges, as far as the taps reach. Only the others are stored."""

    def __init__(self, axes: Nest, fields: _Fields, patch: _Patch) -> None:
        self.axes, self.fields, self.patch = axes, fields, patch
        self.k = k = KernelWriter(axes.job)
        self.code = Tapping(k, axes.elements)
        self.row = axes.variables[-2] if len(axes.shape) > 1 else None
        self.lanes = k.constant("WIDTH") if patch.width > 1 else k.const(1)
        self.computed = patch.height + (patch.rounds - 1) * fields.rows.halo
        self.lead = (patch.rounds - 1) * fields.rows.before  # computed rows above those that are stored

    def _margins(self, width: int) -> list[int]:
        """The columns at each side of a warp's tile that are not stored."""
        return [-(-self.patch.rounds * reach // width) * width for reach in self.fields.columns[:2]]

    def write(self, rounds: h.Expr) -> None:
        axes, code, k, patch, fields = self.axes, self.code, self.k, self.patch, self.fields
        margin, useful = k.constant("MARGIN"), k.constant("COLUMNS")
        length = code.index(axes.column.extent)
        k.aligned.append(h.divides(patch.width, axes.size(axes.column)))
        with block_tile(axes, code, self.row, patch.height, useful, stacked=True) as (top, left):
            if not self.row:
                k.leave_if(k.prim("ge", left, length))
            own = k.add(left, k.mul(k.place("thread_index"), self.lanes))
            self.column = k.prim("sub", own, margin, name="column")
            if fields.columns.border is Border.WRAPPED:
                self.first = bounded(k, self.column, length, Border.WRAPPED, name="first")
            else:
                last = k.prim("sub", length, self.lanes)
                self.first = k.prim("min", k.prim("max", self.column, 0), last, name="first")
            self.top = moved(k, top, -self.lead, name="start")
            windows, taps = [], dict[Node, Node]()
            for group in [*fields.states, *fields.constants]:
                windows.append(window := Loaded(code, group, self.computed, self.lanes, patch.width, in_warp=True))
                window.load(self.top, self.first, low=self.lead > 0, sides=group not in fields.states)
                taps |= code.taps(window)
            states = windows[: len(fields.states)]
            with k.loop("round", 0, k.info(rounds, hint="rounds")):
                self._round(states, replaced(axes.host.b, axes.elements, taps))
            end = k.prim("min", k.add(left, useful), length)
            k.leave_if(k.prim("or", k.prim("lt", self.column, left), k.prim("ge", self.column, end)))
            self._store(states, top)
        comment = (
            f"Does up to {patch.rounds} rounds, into {axes.job.targets}: a warp keeps a tile in registers, "
            "and stores the COLUMNS in its middle, which the rounds leave right."
        )
        k.launch(comment, list(map(self._shape, widths(patch.width))))

    def _shape(self, width: int) -> LaunchConfig:
        before, after = self._margins(width)
        axes, useful, warps = self.axes, WARP * width - before - after, THREADS // WARP
        across = h.ceil_div(axes.size(axes.column), useful)
        down = h.ceil_div(axes.bands(self.row, self.patch.height), warps)
        blocks = h.product(across, down) if self.row else h.ceil_div(across, warps)
        return LaunchConfig([blocks], [WARP, warps], THREADS, {"WIDTH": width, "MARGIN": before, "COLUMNS": useful})

    def _round(self, states: Sequence[Registers], elements: Sequence[Node]) -> None:
        code, k, rows = self.code, self.k, self.fields.rows
        count = k.mul(self.computed, self.lanes)
        nexts = [k.local(element_of(state.pointer), count, f"{state.name}_next") for state in states]
        if self.fields.columns.halo:
            k.comment("The cells beside a lane's own come from its neighbours.")
            with k.loop("r", 0, self.computed + rows.halo, unroll="full") as r:
                for state in states:
                    self._exchange(state, r)
        with k.loop("r", 0, self.computed, unroll="full") as r, k.loop("v", 0, self.lanes, unroll="full") as v:
            place = {code.row: r, code.column: v, self.axes.column: k.add(self.first, v)}
            if self.row:
                place[self.row] = bounded(k, k.add(self.top, r), code.index(self.row.extent), rows.border, name="row")
            with code.scope(place):
                code.evaluate(elements)
                for pointer, element in zip(nexts, elements):
                    k.store(pointer, k.add(k.mul(r, self.lanes), v), code.raw(element))
        with k.loop("r", 0, self.computed, unroll="full") as r, k.loop("v", 0, self.lanes, unroll="full") as v:
            for state, pointer in zip(states, nexts):
                state.copy(state.cell(k.add(r, rows.before), v), pointer, k.add(k.mul(r, self.lanes), v))
        if rows.border is Border.CLAMPED and self.row:
            self._repeat_border_rows(states, code.index(self.row.extent))

    def _exchange(self, state: Registers, r: Value) -> None:
        k, lanes, reach = self.k, self.lanes, state.reads.columns
        clamps, line = self.fields.columns.border is Border.CLAMPED, state.cell(r, name="cell")

        def fill(op: str, cell: Value, nearer: Value, apart: Operand, source: Operand, inside: Value) -> None:
            own, side = k.load(state.pointer, k.add(line, source)), "left" if op == "shuffle_up" else "right"
            value = k.make(op, element_of(state.pointer).working, own, apart, name=f"from_{side}")
            if clamps:
                value = k.prim("select", inside, value, k.load(state.pointer, nearer))
            k.store(state.pointer, cell, value)

        for far in range(1, reach.before + 1):
            apart = k.prim("quotient", k.add(lanes, far - 1), lanes) if far > 1 else k.const(1)
            source = k.prim("sub", k.mul(apart, lanes), far)
            cell, nearer = (moved(k, line, by) for by in (-far, 1 - far))
            fill("shuffle_up", cell, nearer, apart, source, k.prim("ge", self.column, far))
        for far in range(reach.after):
            apart = k.add(k.prim("quotient", far, lanes), 1) if far else k.const(1)
            inside = k.prim("lt", k.add(self.column, lanes, far), self.code.index(self.axes.column.extent))
            cell, nearer = (moved(k, k.add(line, lanes), by) for by in (far, far - 1))
            fill("shuffle_down", cell, nearer, apart, k.prim("remainder", far, lanes) if far else 0, inside)

    def _repeat_border_rows(self, states: Sequence[Registers], length: Value) -> None:
        k, rows = self.k, self.fields.rows
        k.comment("A row past the border repeats the last one inside.")
        highest = moved(k, self.top, -rows.before, name="highest")
        with k.when(k.prim("or", k.prim("lt", highest, 0), k.prim("gt", k.add(highest, states[0].height), length))):
            for state in states:
                state.repeat_rows(highest, length, self.lead + rows.before)

    def _store(self, states: Sequence[Registers], top: Value) -> None:
        code, k, axes = self.code, self.k, self.axes
        with k.loop("r", 0, self.patch.height, unroll="full") as r:
            place = {axes.column: k.cast(self.column, INDEX)}
            if self.row:
                place[self.row] = k.add(top, r, name="row")
                k.leave_if(k.prim("ge", place[self.row], code.index(self.row.extent)))
            with code.scope(place):
                for state, (node, target) in zip(states, axes.job.writes):
                    cell = state.cell(k.add(r, self.lead + self.fields.rows.before))
                    pointer = code.stored(target, node.shape, write=True).pointer
                    k.do("store_pack", state.pointer, cell, pointer, code.offset(node, axes.variables), self.lanes)
                    k.filled.add(target.buffer)
