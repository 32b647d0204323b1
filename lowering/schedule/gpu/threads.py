"""Turns a layout into code: a thread's indices, its loops, and the launch."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

from ikun.lowering.choice.layout import Layout, Level, Split
from ikun.lowering.kernel.builder import Operand, Unroll, scalar_of
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.lowering.schedule.codegen.vector_access import Strip
from ikun.model.ir import size_expr as h

THREADS = 256
_PLACES = {
    Level.THREAD_X: ("thread_index", "block_size", 0),
    Level.THREAD_Y: ("thread_index", "block_size", 1),
    Level.BLOCK_X: ("block_index", "grid_size", 0),
    Level.BLOCK_Y: ("block_index", "grid_size", 1),
}


def widths(width: int) -> list[int]:
    """The widths to make entry points for: the best, and one that any data allows."""
    return list(dict.fromkeys((width, 1)))


class Threads:
    """For the layouts of one kernel's entry points, which differ only in their numbers."""

    def __init__(self, k: KernelWriter, layouts: Sequence[Layout], names: Mapping[Level, str] | None = None) -> None:
        """The host keeps the counts at the levels in `names` under those names."""
        self.k, self._variables = k, dict[h.Expr, h.Expr]()
        for level, name in (names or {}).items():
            for parts in dict.fromkeys(layout.parts(level) for layout in layouts):
                self._variables[parts] = k.host.let(name, self._short(parts))
        self.layouts = layouts
        self._launches = [[tuple(map(self._short, sizes)) for sizes in (each.grid, each.block)] for each in layouts]

    def _short(self, expr: h.Expr) -> h.Expr:
        if not isinstance(expr, h.Call):
            return expr
        return self._variables.get(expr) or h.call(expr.operation, *map(self._short, expr.args))

    def count(self, level: Level) -> h.Expr:
        return self._short(self.layouts[0].parts(level))

    def parts(self, axis: int, level: Level) -> Value:
        counts, splits = {layout.axes[axis].parts(level) for layout in self.layouts}, self.layouts[0].axes[axis].splits
        if level not in _PLACES and counts != {1}:
            return self.k.constant(_constant(splits, [split.level for split in splits].index(level)))
        if len(counts) == 1 and isinstance(count := counts.pop(), int):
            return self.k.const(count)
        return self.k.place(*_PLACES[level][1:])

    def digit(self, axis: int, level: Level) -> Value:
        """Which of the parts is this thread's."""
        k = self.k
        place = k.const(0) if k.number(self.parts(axis, level)) == 1 else k.place(*_PLACES[level][::2])
        return k.cast(place, INDEX) if level is Level.BLOCK_X and k.number(place) is None else place

    def first(self, axis: int, chunk: Operand = 0, name: str = "") -> Value:
        """The index of the first element of this thread's vector number `chunk`, in the first round of any loop."""
        k, index, splits = self.k, self.k.const(0), self.layouts[0].axes[axis].splits
        for at, (level, _) in reversed(list(enumerate(splits))):
            if level is Level.LOOP:
                continue
            constant, parts = _constant(splits, at), self.parts(axis, level)
            digit = self.digit(axis, level) if level in _PLACES else chunk if constant == "CHUNKS" else 0
            if constant == "RUN":
                digit, parts = k.prim("remainder", digit, k.constant("RUN")), k.constant("RUN")
            elif any(split.level is level for split in splits[:at]):
                digit = k.prim("quotient", digit, k.constant("RUN"))
            index = k.add(k.mul(index, parts), digit)
        index.name = index.name or (name if k.number(index) is None else "")
        return index

    def step(self, axis: int) -> Value:
        """How far a round of the loop goes along the axis."""
        levels = (level for level, _ in reversed(self.layouts[0].axes[axis].splits) if level is not Level.LOOP)
        return self.k.mul(*(self.parts(axis, level) for level in levels))

    @contextmanager
    def chunks(
        self, code: ScalarCodegen, axis: int, name: str, end: Value, start: Operand = 0, is_long: bool = False
    ) -> Iterator[tuple[Value, Value]]:
        """Unrolls over this thread's vectors before `end`. Yields each one's first index, and its first register.

        If the axis `is_long`, few are past the end, and tests that do not end the loop cost less.
        """
        k, chunks = self.k, self.parts(axis, Level.REGISTER)
        with nullcontext(k.const(0)) if k.number(chunks) else k.loop("chunk", 0, chunks, unroll="full") as chunk:
            first = k.add(start, self.first(axis, chunk, name * (k.number(start) == 0)), name=name)
            inside = k.prim("lt", first, end)
            with k.when(inside) if is_long else k.until_past(chunk, inside), code.scope():
                yield first, k.mul(chunk, k.constant("WIDTH") if self.width > 1 else 1)

    @property
    def width(self) -> int:
        width = self.layouts[0].parts(Level.VECTOR)
        assert isinstance(width, int)
        return width

    def configs(self, most_threads: int, has_work: h.Expr = 1, blocks: int = 0) -> list[LaunchConfig]:
        found: list[LaunchConfig] = []
        for layout, (grid, block) in zip(self.layouts, self._launches):
            numbers = ((_constant(axis.splits, at), n) for axis in layout.axes for at, (_, n) in enumerate(axis.splits))
            constants = {name: number for name, number in numbers if name and isinstance(number, int)}
            suffix = "_long" * any(each.width == constants.get("WIDTH", 1) for each in found)
            threads = count if isinstance(count := h.product(*block), int) else most_threads
            grid = h.call("select", has_work, grid[0], 0), grid[1]
            found.append(LaunchConfig(grid, block, threads, constants, layout.when, suffix, blocks))
        return found


def _constant(splits: Sequence[Split], at: int) -> str:
    """The template constant for that split, if it has one.

    Registers that hold neighbours are ROWS. A RUN of threads takes its CHUNKS side by side, before the next run.
    """
    level = splits[at].level
    if level in (Level.VECTOR, Level.REGISTER):
        return "WIDTH" if level is Level.VECTOR else "CHUNKS" if at else "ROWS"
    return "RUN" if any(split.level is level for split in splits[at + 1 :]) else ""


@contextmanager
def strided(
    k: KernelWriter,
    name: str,
    count: Value,
    worker: Value,
    workers: Operand,
    width: Operand = 1,
    *,
    in_order: bool,
    unroll: Unroll = None,
) -> Iterator[Value]:
    """Loops over one worker's part of `count` elements, `width` at a time.

    Workers take turns, so that their reads are adjacent; but `in_order`, each has a run of its own.
    """
    if not in_order:
        start, stop, step = k.mul(worker, width), count, k.mul(workers, width)
    else:
        run = k.mul(k.ceil_div(count, k.mul(workers, width)), width, name="run")
        start = k.mul(worker, run, name="start")
        stop, step = k.prim("min", k.add(start, run), count, name="stop"), k.mul(width)
    with k.loop(name, start, stop, step, unroll) as at:
        yield at


@contextmanager
def between_ends(
    strip: Strip, worker: Value, workers: Value, in_order: bool, each_left: Callable[[Value], None]
) -> Iterator[tuple[Value, Value]]:
    """Yields where a variable's aligned strips start, and how many elements they have.

    The few elements that fill no such strip are then shared among the workers, one at a time.
    """
    k, code, width, extent = strip.k, strip.code, strip.lanes_count, strip.var.extent
    count, head = code.index(extent) if k.narrowing.extent_fits(extent) else code.value(extent), k.const(0)
    whole, has_head = count, bool(strip.spans.phase.terms)
    if has_head:
        # A mask, since the offset of a row that is skipped may be anything.
        past = k.prim("bit_and", code.index(strip.spans.phase.build(code.host.b)), k.prim("sub", width, 1))
        head = k.prim("min", k.prim("remainder", k.prim("sub", width, past), width), count, name="head")
        whole = k.prim("sub", count, head)
    if has_ends := has_head or not strip.is_whole:
        whole = k.prim("sub", whole, k.prim("remainder", whole, width), name="whole")
    yield head, whole
    if not has_ends:
        return
    k.comment("The elements at the ends, which fill no vector.")
    left = k.prim("sub", count, whole)
    is_last = k.prim("eq", worker, k.prim("sub", workers, 1)) if in_order else None
    with k.when(is_last), k.loop("end", 0 if in_order else worker, left, 1 if in_order else workers, 1) as end:
        at = k.add(end, k.prim("select", k.prim("lt", end, head), 0, whole) if has_head else whole, name="j")
        with code.scope({strip.var: at}):
            each_left(at)


def stride_over(
    strip: Strip,
    worker: Value,
    workers: Value,
    in_order: bool,
    unroll: Unroll,
    each_strip: Callable[[Value], None],
    each_left: Callable[[Value], None],
) -> None:
    """Shares a variable's strips among workers."""
    k = strip.k
    with between_ends(strip, worker, workers, in_order, each_left) as (head, whole):
        own = k.cast(worker, scalar_of(whole))
        with strided(k, "j", whole, own, workers, strip.lanes_count, in_order=in_order, unroll=unroll) as at:
            each_strip(k.add(head, at))
