"""Stencils: a thread keeps a few columns by several rows in registers, so that neighbours share their loads."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import product
from math import gcd, inf, prod
from typing import NamedTuple

from ikun.lowering.analysis.forms import is_loop, needs_memory
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Level
from ikun.lowering.schedule.analysis.core import Core, core_of
from ikun.lowering.schedule.analysis.nest import Nest, is_surely_stored
from ikun.lowering.schedule.analysis.padded_taps import Padding, paddings_of
from ikun.lowering.schedule.analysis.stencil_stages import Stage, pipeline_of
from ikun.lowering.schedule.analysis.taps import Neighbourhood, Read, Taps, is_unrollable, unrolled_work
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.spans import WIDTHS
from ikun.lowering.schedule.gpu.threads import widths
from ikun.lowering.schedule.gpu.tiles.frame import Frame
from ikun.lowering.schedule.gpu.tiles.grid import Output, block_tile, tile_work, tiled
from ikun.lowering.schedule.gpu.tiles.registers import Computed, Loaded, Padded, Registers, cell_words, lines
from ikun.lowering.schedule.gpu.tiles.windows import Tapping
from ikun.lowering.target import VECTOR_BYTES, WARP
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts, walk

_STENCIL = Rule("tile stencil", "A thread keeps a few columns and rows in registers, so neighbours share their loads.")
THREADS = 128
NARROWEST = 16  # rows that are known to be shorter than this leave most of a warp's accesses unused
_THIN_FRAME = 256  # rows and columns, of which the frame is then under a tenth
_MOST_WORDS, _MOST_WORK = 128, 4096  # for each thread: registers for cells, and unrolled operations
_MOST_IN_STAGES, _LEAN_PATCH = 200, 16  # cells of the largest window; elements for each thread
_LEAST_SHARE = 0.5
_BLOCKS = 3  # on a multiprocessor. Left alone, the compiler keeps either too few loads in flight or too many


def is_unrolled(nodes: Sequence[Node]) -> bool:
    """Whether `nodes` come to straight code."""
    loops = filter(is_loop, nodes)
    return not any(map(needs_memory, nodes)) and all(loop.bound and is_unrollable(loop.args[0]) for loop in loops)


def is_narrow(axes: Nest) -> bool:
    return len(axes.shape) > 1 and axes.shape[-1].op == "const" and axes.shape[-1].attr < NARROWEST


def best_width(axes: Nest, groups: Sequence[Neighbourhood]) -> int:
    arrays = [group.array for group in groups] + [write.node for write in axes.job.writes]
    return VECTOR_BYTES // max(2, *(array.dtype.bytes for array in arrays))


class _Match(NamedTuple):
    nest: Nest
    groups: Sequence[Neighbourhood]
    stages: Mapping[Neighbourhood, Stage] = {}
    core: Core | None = None
    paddings: Mapping[Padding, Mapping[Node, Read]] = {}
    positive: Sequence[Node] = ()  # lengths of arrays, which may be empty although the result is not

    @property
    def row(self) -> Node | None:
        return self.nest.variables[-2] if len(self.nest.shape) > 1 else None

    @property
    def has_guards(self) -> bool:
        padded = {choice for reads in self.paddings.values() for choice in reads}
        rest = walk(self.nest.elements, lambda node: node not in padded and bool(node.free))
        return any(node.op in ("if", "select") and node not in padded for node in rest)

    @property
    def share(self) -> float:
        """Of its loads, that are taps."""
        loads = sum(self.nest.column in load.free for load in self.nest.loads)
        found = sum(len(group.reads) for group in self.groups) * any(group.has_halo for group in self.groups)
        return found / max(loads, 1)


def _match(nest: Nest, core: Core | None = None, positive: Sequence[Node] = ()) -> _Match:
    host, loads = nest.host, [load for load in nest.loads if nest.column in load.free]
    loads = [load for load in loads if is_surely_stored(nest.job, load)]
    groups = [] if is_narrow(nest) else Taps(host, nest.variables, positive).neighbourhoods(loads)
    found = _Match(nest, groups, core=core, paddings=paddings_of(nest, groups), positive=positive)
    if found.share < _LEAST_SHARE and not positive and not core:
        lengths = {length for load in loads for length in subscripts(load)[0].shape if host.knows(length)}
        if open_ended := sorted((length for length in lengths - set(nest.shape) if length.op != "const"), key=hash):
            return _match(nest, core, open_ended)
    return found


def _in_stages(nest: Nest) -> _Match | None:
    found = None if is_narrow(nest) else pipeline_of(nest)
    return _Match(found.nest, found.groups, found.stages) if found else None


def takes_in_stages(nest: Nest) -> bool:
    """Whether a thread can keep the stencils that this one reads in its registers, with few cells computed twice."""
    match = _in_stages(nest) if is_unrolled(nest.nodes) else None
    return bool(match and match.share == 1 and (patch := _patch(match)) and patch[0] * patch[1] >= _LEAN_PATCH)


def stencil(nest: Nest) -> list[Candidate] | str:
    """`out[i, j] = f(x[s * i + p, s * j + q], ...)`, for small shifts, where `x` may be such a stencil too.

    A window follows a plain clamp, wrap or padding itself. With any other border, and with pixels of a few channels, it
    is for the core alone.
    """
    if not is_unrolled(nest.nodes):
        return "its loops are too long to unroll"
    staged = _in_stages(nest)
    direct = staged if staged and staged.share == 1 and _patch(staged) else _match(nest)
    if (direct.share == 1 and not direct.has_guards) or not (core := core_of(nest, is_narrow(nest))):
        return _candidates(direct)
    inner = _match(core.nest, core)
    if inner.share > direct.share:
        return _candidates(inner)
    # The core's threads make no tests. That pays only while its frame is thin.
    is_large = h.every(*(h.call("le", _THIN_FRAME, nest.size(var)) for var in nest.variables[-2:]))
    found, plain = _candidates(inner, is_large), _candidates(direct)
    return plain if isinstance(found, str) or isinstance(plain, str) else [*plain, *found]


def _patch(match: _Match) -> tuple[int, int] | None:
    """The rows and columns for each thread: as many as its registers and a modest amount of code allow."""
    nest, groups = match.nest, match.groups
    asked, work = nest.job.asked("vectorized", WIDTHS), unrolled_work(nest.nodes, nest.variables)
    best = asked or best_width(nest, groups)
    if match.row and not asked:  # the rows of all arrays must be able to be whole vectors at once
        own = nest.host.placement.ranges.form(nest.column.extent)
        gaps = (nest.host.placement.ranges.form(each.array.shape[-1]) - own * each.strides[1] for each in groups)
        best = gcd(best, own.value or 0, *(gap.value or 0 for gap in gaps))
    # Rows that share nothing still pay for the division that finds the tile.
    heights = (8, 4, 2, 1) if any(group.rows.halo for group in groups) else (4, 2, 1)[best > 1 :] if match.row else (1,)
    sizes = product(heights, [best] if asked else [best, *[best // 2] * (best > 2)])

    def fits(height: int, width: int) -> bool:
        words = [cell_words(group, height, width) for group in groups]
        # A stage's rows take the place of those that it has read.
        is_held = (
            max(words) <= _MOST_IN_STAGES and sum(words) <= 4 * _MOST_WORDS
            if match.stages
            else sum(words) <= _MOST_WORDS
        )
        return is_held and work * height * width <= _MOST_WORK

    def cells_for_each(size: tuple[int, int]) -> float:
        return sum(cell_words(group, *size) for group in groups) / prod(size)

    return min((size for size in sizes if fits(*size)), key=cells_for_each, default=None)


def _candidates(match: _Match, when: h.Expr = 1) -> list[Candidate] | str:
    nest, groups, stages, core, _, positive = match
    if match.share < _LEAST_SHARE:
        return "most of its loads are not of an element's neighbours"
    if not (patch := _patch(match)):
        return "its window does not fit a thread's registers"
    (height, width), row, reuse = patch, match.row, dict[Node, float]()
    for group in groups:
        uses = sum(unrolled_work([read.load], nest.variables) for read in group.reads) * height * width
        # The cells beside a thread's own are its neighbours', and so are in the L1 cache.
        cells = group.copies * lines(group, height) * width * group.strides[1]
        reuse |= dict.fromkeys((read.load for read in group.reads), inf if group in stages else max(uses / cells, 1))
    across, tall = _block(nest, width)
    bands = h.clamp(h.ceil_div(nest.size(row), height), 1, tall) if row else 1
    down, stacked = [(Level.REGISTER, height), (Level.THREAD_Y, bands)], h.call("floordiv", tall, bands)
    layout = tiled(nest, row, down, [(Level.VECTOR, width), (Level.THREAD_X, across)], stacked=stacked)
    work = tile_work(nest.of([*nest.elements, *(stage.element for stage in stages.values())]), row, reuse)
    says = f"a thread loads the cells round {height} rows by {width} columns once, so neighbours share their loads"
    says += "; it keeps the stencils that this one reads in registers too" * bool(stages)
    says += "; other blocks take the frame round them, where borders matter" * bool(core)
    name, write = "stencil with a frame" if core else "stencil", partial(_write, match, height, width)
    when = h.every(when, *(h.call("le", 1, nest.host.size(length)) for length in positive))
    return [Candidate(name, lambda _: says, [layout], work, write, when, nest.job.allows(vectorized=WIDTHS))]


def _block(nest: Nest, width: int) -> tuple[h.Expr, h.Expr]:
    """Threads across and down. The tiles of a row share its strips evenly, so that few lanes are idle."""
    strips = h.largest(h.ceil_div(nest.size(nest.column), width), 1)
    across = h.ceil_div(strips, h.ceil_div(strips, WARP)) if len(nest.shape) > 1 else THREADS
    return across, h.call("floordiv", THREADS, across)


def _write(match: _Match, height: int, width: int) -> None:
    (nest, groups, stages, core, paddings, _), row = match, match.row
    job, host = nest.job, nest.host
    job.hint("vectorized", WIDTHS)
    host.log.fired(_STENCIL, job.origins)
    k = KernelWriter(job, "_framed" if core else "")
    if frame := core and Frame(core, height, width):
        frame.write(k)
    code = Tapping(k, nest.elements)
    lanes, most = k.constant("WIDTH") if width > 1 else k.const(1), WARP if row else THREADS
    narrowed = k.mul(k.place("block_size"), lanes)
    with block_tile(nest, code, row, height, k.mul(most, lanes), bool(row), narrowed) as (top, left):
        first = k.add(left, k.mul(k.place("thread_index"), lanes), name="column")
        if frame:
            frame.leave_outside_core(k, top, first)
        else:
            k.leave_if(k.prim("ge", first, code.index(nest.column.extent)))
        reads = dict[Node, Node]()
        window: Registers
        for group in groups:
            if stage := stages.get(group):
                window = Computed(code, group, height, lanes)
                window.compute(stage, replaced(host.b, [stage.element], reads)[0], nest.variables[-2:], top, first)
            else:
                is_sure = all(not read.column.border and host.placement.safe(read.load) for read in group.reads)
                window = loaded = Loaded(code, group, height, lanes, width)
                loaded.load(top, first, is_inside=is_sure and not stages and (bool(row) or width == 1))
            reads |= code.taps(window)
            for padding in (each for each in paddings if each.group is group):
                (padded := Padded(code, padding, paddings[padding], height, lanes)).fill(loaded, top, first)
                taps = code.taps(padded)
                reads |= {choice: taps[load] for choice, load in padded.loads.items()}
        output = Output(code, nest, replaced(host.b, nest.elements, reads), width, windows=code.windows)
        with (
            k.loop("r", 0, height, unroll="full") as r,
            output.row(row, k.add(top, r)) if row else nullcontext() as inside,
            code.scope({code.row: r}),
        ):
            output.write(first, partial(code.define, code.column), inside)
    configs = []
    for each in widths(width):
        block = _block(nest, each)
        tiles = (
            h.ceil_div(nest.size(nest.column), most * each),
            h.ceil_div(nest.bands(row, height), block[1]),
        )
        blocks = h.call("add", h.product(*tiles), h.ceil_div(frame.count, h.product(*block)) if frame else 0)
        configs.append(LaunchConfig([blocks], block, THREADS, {"WIDTH": each}, blocks=_BLOCKS))
    columns = "WIDTH columns" if width > 1 else "one column"
    what = f"{height} rows of {columns}" if height > 1 else columns
    k.launch(f"Computes {job.targets}: each thread loads the cells round {what} once, into registers.", configs)
