"""Stencils: a thread keeps a few columns by several rows in registers, so that neighbours share their loads."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ikun.lowering.analysis.forms import is_loop, needs_memory
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Level
from ikun.lowering.choice.prediction import Work
from ikun.lowering.kernel.ir import Value
from ikun.lowering.schedule.analysis.core import Core, core_of
from ikun.lowering.schedule.analysis.nest import Nest, is_surely_stored
from ikun.lowering.schedule.analysis.taps import Neighbourhood, Taps, is_unrollable, unrolled_work
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.spans import WIDTHS
from ikun.lowering.schedule.gpu.threads import widths
from ikun.lowering.schedule.gpu.tiles.frame import Frame
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile, tile_work, tiled
from ikun.lowering.schedule.gpu.tiles.windows import Registers, Tapping, cell_words
from ikun.lowering.target import VECTOR_BYTES, WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_STENCIL = Rule("tile stencil", "A thread keeps a few columns and rows in registers, so neighbours share their loads.")
THREADS = 128
NARROWEST = 16  # rows that are known to be shorter than this leave most of a warp's accesses unused
_THIN_FRAME = 256  # rows and columns, of which the frame is then under a tenth
_MOST_WORDS, _MOST_WORK = 104, 4096  # for each thread: registers for cells, and unrolled operations


def is_unrolled(nodes: Sequence[Node]) -> bool:
    """Whether `nodes` come to straight code."""
    loops = filter(is_loop, nodes)
    return not any(map(needs_memory, nodes)) and all(loop.bound and is_unrollable(loop.args[0]) for loop in loops)


def is_narrow(axes: Nest) -> bool:
    return len(axes.shape) > 1 and axes.shape[-1].op == "const" and axes.shape[-1].attr < NARROWEST


def best_width(axes: Nest, groups: Sequence[Neighbourhood]) -> int:
    arrays = [group.array for group in groups] + [write.node for write in axes.job.writes]
    return VECTOR_BYTES // max(2, *(array.dtype.bytes for array in arrays))


def _patch(axes: Nest, groups: Sequence[Neighbourhood]) -> tuple[int, int] | None:
    """The rows and columns for each thread: as many as its registers and a modest amount of code allow."""
    asked, work = axes.job.asked("vectorized", WIDTHS), unrolled_work(axes.nodes, axes.variables)
    best = asked or best_width(axes, groups)
    # Rows that share nothing still pay for the division that finds the tile.
    heights = (8, 4, 2, 1) if any(group.rows.halo for group in groups) else (2, 1) if len(axes.shape) > 1 else (1,)
    for width in [best] if asked else [each for each in (best, best // 2) if each > 1]:
        for height in heights:
            words = sum(cell_words(group, height, width) for group in groups)
            if words <= _MOST_WORDS and work * height * width <= _MOST_WORK:
                return height, width
    return None


class _Match(NamedTuple):
    nest: Nest
    taps: Taps
    groups: Sequence[Neighbourhood]
    share: float  # of its loads, that are taps
    core: Core | None


def _match(nest: Nest, core: Core | None = None) -> _Match:
    taps, loads = Taps(nest.host, nest.variables), [load for load in nest.loads if nest.column in load.free]
    groups = [] if is_narrow(nest) else taps.neighbourhoods(each for each in loads if is_surely_stored(nest.job, each))
    found = sum(len(group.reads) for group in groups) * any(group.has_halo for group in groups)
    return _Match(nest, taps, groups, found / max(len(loads), 1), core)


def stencil(nest: Nest) -> list[Candidate] | str:
    """`out[i, j] = f(x[i + p, j + q], ...)`, for small shifts. A window follows a plain clamp, wrap or guard itself.

    With any other border, and with pixels of a few channels, it is for the core alone.
    """
    if not is_unrolled(nest.nodes):
        return "its loops are too long to unroll"
    direct = _match(nest)
    has_guards = any(node.op in ("if", "select") for node in nest.nodes)
    if (direct.share == 1 and not has_guards) or not (core := core_of(nest, is_narrow(nest))):
        return _candidates(direct)
    inner = _match(core.nest, core)
    if inner.share > direct.share:
        return _candidates(inner)
    # The core's threads make no tests. That pays only while its frame is thin.
    is_large = h.every(*(h.call("le", _THIN_FRAME, nest.size(var)) for var in nest.variables[-2:]))
    found, plain = _candidates(inner, is_large), _candidates(direct)
    return plain if isinstance(found, str) or isinstance(plain, str) else [*plain, *found]


def _candidates(match: _Match, when: h.Expr = 1) -> list[Candidate] | str:
    (nest, taps, groups, share, core), job = match, match.nest.job
    if share < 0.5:
        return "most of its loads are not of an element's neighbours"
    if not (patch := _patch(nest, groups)):
        return "its window does not fit a thread's registers"
    height, width = patch
    across = (
        h.call("min", h.call("ceil_pow2", h.ceil_div(nest.size(nest.column), width)), WARP) if taps.row else THREADS
    )
    tall = h.call("floordiv", THREADS, across)
    bands = h.clamp(h.ceil_div(nest.size(taps.row), height), 1, tall) if taps.row else 1
    down, stacked = [(Level.REGISTER, height), (Level.THREAD_Y, bands)], h.call("floordiv", tall, bands)
    layout = tiled(nest, taps.row, down, [(Level.VECTOR, width), (Level.THREAD_X, across)], stacked=stacked)

    def work() -> Work:
        reuse = dict[Node, float]()
        for group in groups:
            uses = sum(unrolled_work([read.load], nest.variables) for read in group.reads) * height * width
            # The cells beside a thread's own are its neighbours', and so are in the L1 cache.
            cells = (height + group.rows.halo if group.has_rows else 1) * width
            reuse |= dict.fromkeys((read.load for read in group.reads), max(uses / cells, 1))
        return tile_work(nest, taps.row, reuse)

    says = f"a thread loads the cells round {height} rows by {width} columns once, so neighbours share their loads"
    says += "; other blocks take the frame round them, where borders matter" * bool(core)
    write = partial(_write, match, height, width)
    name = "stencil with a frame" if core else "stencil"
    return [Candidate(name, lambda _: says, [layout], work(), write, when, job.allows(vectorized=WIDTHS))]


def _write(match: _Match, height: int, width: int) -> None:
    axes, taps, groups, _, core = match
    job, host = axes.job, axes.host
    job.hint("vectorized", WIDTHS)
    host.log.fired(_STENCIL, job.origins)
    k = KernelWriter(job, "_framed" if core else "")
    if frame := core and Frame(core, height, width, THREADS):
        frame.write(k)
    code = Tapping(k, axes.elements)
    lanes = k.constant("WIDTH") if width > 1 else k.const(1)
    # A block is narrower than a warp only where one tile covers the rows.
    with block_tile(axes, code, taps.row, height, k.mul(WARP if taps.row else THREADS, lanes), bool(taps.row)) as (
        top,
        left,
    ):
        first = k.add(left, k.mul(k.place("thread_index"), lanes), name="column")
        if frame:
            frame.leave_outside_core(k, top, first)
        else:
            k.leave_if(k.prim("ge", first, code.index(axes.column.extent)))
        reads: dict[Node, Node] = {}
        for group in groups:
            window = Registers(code, group, height, lanes, width, wide_halo=True)
            window.load(top, first)
            reads |= code.taps(window)
        output = Output(code, axes, replaced(host.b, axes.elements, reads), width, windows=code.windows)

        def bind(lane: Value) -> None:
            code.define(code.column, lane)

        if not taps.row:
            output.write(first, bind)
        else:
            with (
                k.loop("r", 0, height, unroll="full") as r,
                output.row(taps.row, k.add(top, r)) as inside,
                code.scope({code.row: r}),
            ):
                output.write(first, bind, inside)
    columns = "WIDTH columns" if width > 1 else "one column"
    what = f"{height} rows of {columns}" if height > 1 else columns
    comment = f"Computes {job.targets}: each thread loads the cells round {what} once, into registers."
    k.launch(comment, _shapes(axes, taps.row, height, width, frame.blocks if frame else 0))


def _shapes(axes: Nest, row: Node | None, height: int, width: int, more: h.Expr) -> list[LaunchConfig]:
    columns = axes.size(axes.column)
    if not row:
        return [
            LaunchConfig([h.ceil_div(columns, THREADS * w)], [THREADS], THREADS, {"WIDTH": w}) for w in widths(width)
        ]
    shapes = []
    for each in widths(width):
        across = h.call("min", h.call("ceil_pow2", h.ceil_div(columns, each)), WARP)
        block = [across, h.call("floordiv", THREADS, across)]
        blocks = h.product(h.ceil_div(columns, WARP * each), h.ceil_div(axes.bands(row, height), block[1]))
        shapes.append(LaunchConfig([h.call("add", blocks, more)], block, THREADS, {"WIDTH": each}))
    return shapes
