"""Interleaved records and short rows: a block moves its own through shared memory, in wide and adjacent accesses."""

from collections.abc import Sequence
from math import gcd, prod

from ikun.lowering.analysis.forms import SHORT_LOOP, is_loop, is_short, needs_memory
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.kernel.ir import INDEX, Pointer, Value
from ikun.lowering.plan import Record
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_interleaved, is_load, is_surely_stored
from ikun.lowering.schedule.analysis.traffic import once_through
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.schedule.codegen.scalar_codegen import View
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.gpu.threads import widths
from ikun.lowering.target import VECTOR_BYTES, WARP, fits_locally
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, nest, subscripts
from ikun.model.ir.scalars import U8, U32, Scalar

_RECORDS = Rule("stage records", "A block moves its records through shared memory, so that its accesses are adjacent.")
_SHARED_FOR_A_THREAD = 112  # bytes: with more, a multiprocessor holds fewer threads than it could
_LARGEST_ITEM = 128

Items = dict[str, int]
"""For each buffer, how many of its elements belong to one thread's index."""


def _is_small(shape: Sequence[Node]) -> bool:
    return fits_locally(shape) and all(0 < size.attr <= SHORT_LOOP for size in shape)


def _leading_axes(array: Node) -> int:
    return next(rank for rank in range(1, len(array.shape) + 1) if _is_small(array.shape[rank:]))


def _own_items(job: Job, domain: Domain, nodes: Sequence[Node]) -> Items:
    """The buffers of which each thread reads only its own item, at places that are known once loops are unrolled."""
    host, items, others = job.host, Items(), set[str]()
    for node in nodes:
        array, indices = subscripts(node)
        if node.op != "index":
            others |= {stored.buffer for arg in node.args if arg.shape and (stored := host.stored(arg))}
        elif stored := host.stored(array):
            own = indices[: domain.rank] == domain.indices and array.shape[: domain.rank] == domain.extents
            fixed = all(domain.var not in at.free and (at.free or at.op == "const") for at in indices[domain.rank :])
            if own and fixed and _is_small(array.shape[domain.rank :]) and is_surely_stored(job, node):
                items[stored.buffer] = prod(size.attr for size in array.shape[domain.rank :])
            else:
                others.add(stored.buffer)
    return {buffer: count for buffer, count in items.items() if buffer not in others}


def records(subject: Nest) -> list[Candidate] | str:
    """`out[i] = f(x[i])`, where an item is a record or a short row: a block copies its items as plain words."""
    job, no_items = subject.job, "its threads have no records or short rows of their own"
    host, rank = job.host, _leading_axes(job.writes[0].node)
    extents = job.writes[0].node.shape[:rank]
    if not all(node.shape[:rank] == extents and _is_small(node.shape[rank:]) for node, _ in job.writes):
        return no_items
    if not all(len(nest(node)[0]) >= rank for node, _ in job.writes):
        return no_items
    domain = Domain(job, rank)
    nodes = all_nodes(host, domain.elements)
    if not all(map(_is_brief, nodes)):
        return no_items
    written = {target.buffer: prod(size.attr for size in node.shape[rank:]) for node, target in job.writes}
    if sum(_fields(host, buffer) for buffer in written) != len(job.writes):
        return no_items
    read = _own_items(job, domain, nodes)
    if _reads_other_rows(host, domain, nodes, read):
        return no_items
    read, staged = (
        {buffer: count for buffer, count in items.items() if count * _fields(host, buffer) > 1}
        for items in (read, written)
    )
    sizes = [count * host.buffers[buffer].element.bytes for buffer, count in [*read.items(), *staged.items()]]
    pays = any(count > 1 or is_interleaved(host, buffer) for buffer, count in (read | staged).items())
    if not pays or max(sizes) > _LARGEST_ITEM:
        return "its items are too large" if pays else no_items
    each = max(VECTOR_BYTES // gcd(size, VECTOR_BYTES) for size in sizes)
    threads = 4 * WARP if each * sum(sizes) <= _SHARED_FOR_A_THREAD else 2 * WARP
    if threads * each * sum(sizes) > host.target.shared_bytes:
        return "its items do not fit shared memory"
    word = U8 if any(size % U32.bytes for size in sizes) else U32
    layout = Layout(
        (Axis.of("item", domain.count, (Level.THREAD_X, threads), (Level.REGISTER, each), rest=Level.BLOCK_X),)
    )

    def write() -> None:
        host.log.fired(_RECORDS, job.origins)
        _Records(job, domain, each, threads, word).write(read, written, staged)

    says = f"a block moves {each * threads} items through shared memory, so its accesses are wide and adjacent"
    work = once_through(job, [write.node for write in job.writes])
    return [Candidate("records", lambda _: says, [layout], work, write, takes_hints=job.allows())]


def _reads_other_rows(host: PlanBuilder, domain: Domain, nodes: Sequence[Node], read: Items) -> bool:
    """Whether it is a map along rows that are not the thread's own, which neighbouring threads read better."""
    if any(map(is_short, nodes)):
        return False
    inner = {node.args[0] for node in nodes if node.op == "tabulate"}
    loads = (subscripts(node) for node in nodes if is_load(host, node) and domain.var in node.free)
    return any(host.where(array).buffer not in read and not inner.isdisjoint(at[-1].free) for array, at in loads)


def _is_brief(node: Node) -> bool:
    if node.op in ("tabulate", "stack"):
        return _is_small(node.shape)
    return not needs_memory(node) and (not is_loop(node) or is_short(node))


def _fields(host: PlanBuilder, buffer: str) -> int:
    element = host.buffers[buffer].element
    return len(element.fields) if isinstance(element, Record) else 1


class _OwnItems(ThreadCodegen):
    """Reads and writes a thread's items in its registers."""

    def __init__(self, frame: KernelWriter, domain: Domain) -> None:
        super().__init__(frame, domain.elements)
        self._rank = domain.rank
        self.items: dict[tuple[str, bool], Value] = {}  # by buffer, and whether it is written

    def stored(self, where: Stored, shape: Sequence[Node], write: bool = False) -> View:
        view = super().stored(where, shape, write)
        return view._replace(pointer=self.items.get((where.buffer, write), view.pointer))

    def offset(self, array: Node, indices: Sequence[Node]) -> Value:
        if (stored := self.host.stored(array)) and (stored.buffer, False) in self.items:
            if len(indices) == self._rank:
                return self.k.const(0)
            array, indices = self.host.b.index(array, *indices[: self._rank]), indices[self._rank :]
        return super().offset(array, indices)


class _Records:
    def __init__(self, job: Job, domain: Domain, each: int, threads: int, word: Scalar) -> None:
        """A thread takes `each` items: the fewest that come to whole 16-byte accesses."""
        self.job, self.host, self.domain = job, job.host, domain
        self.each, self.threads, self.word = each, threads, word
        self.k = k = KernelWriter(job)
        self.code = _OwnItems(k, domain)
        self.lanes, self.thread = k.constant("WIDTH"), k.place("thread_index")
        self.first = k.mul(k.cast(k.place("block_index"), INDEX), each * threads, name="first")
        left = k.prim("sub", self.code.index(domain.var.extent), self.first)
        self.count = k.prim("min", left, each * threads, name="count")

    def write(self, read: Items, written: Items, staged: Items) -> None:
        code, k, buffers, span = self.code, self.k, self.host.buffers, self.each * self.threads
        sources = {name: k.shared(buffers[name].element, span * count, f"{name}_block") for name, count in read.items()}
        targets = {
            name: k.shared(buffers[name].element, span * count, f"{name}_block") for name, count in staged.items()
        }
        for buffer, shared in sources.items():
            self._move(buffer, read[buffer], shared, inwards=True)
        if sources:
            k.do("barrier")
        with k.loop("round", 0, self.each, unroll="full") as turn:
            at = k.add(k.mul(turn, self.threads), self.thread, name="at")
            index = k.add(self.first, at, name="i")
            with code.when(k.prim("lt", at, self.count)), code.scope({self.domain.var: index}):
                for buffer, count in read.items():
                    code.items[buffer, False] = item = k.local(buffers[buffer].element, count, f"{buffer}_item")
                    k.do("load_pack", item, 0, sources[buffer], k.mul(at, count), count)
                for buffer, count in written.items():
                    code.items[buffer, True] = k.local(buffers[buffer].element, count, f"{buffer}_result")
                code.write_all(self.job.writes, self.domain.elements, 0)
                for buffer, count in written.items():
                    item = code.items[buffer, True]
                    if buffer in staged:
                        k.do("store_pack", item, 0, targets[buffer], k.mul(at, count), count)
                    else:
                        k.store(k.pointer(buffer, write=True), index, k.load(item, 0))
        if targets:
            k.do("barrier")
        for buffer, shared in targets.items():
            self._move(buffer, staged[buffer], shared, inwards=False)
        k.filled |= {buffer for buffer in written if buffers[buffer].role != "input"}
        grid = [h.ceil_div(self.domain.count, span)]
        shapes = [
            LaunchConfig(grid, [self.threads], self.threads, {"WIDTH": w})
            for w in widths(VECTOR_BYTES // self.word.bytes)
        ]
        k.launch(
            f"Computes {self.job.targets}: a block moves {span} items through shared memory, WIDTH words at a time.",
            shapes,
        )

    def _move(self, buffer: str, count: int, shared: Value, inwards: bool) -> None:
        """Copies the block's items of `buffer`, as words."""
        k, lanes = self.k, self.lanes
        words = count * self.host.buffers[buffer].element.bytes // self.word.bytes
        k.needs_alignment(buffer)
        k.narrowing.counts_to(h.product(self.domain.count, words))
        device = k.pointer(buffer, write=not inwards)
        device = k.make("view", Pointer(self.word, "device", not inwards), device, 0, name=f"{buffer}_words")
        shared = k.make("view", Pointer(self.word, "shared"), shared, 0, name=f"{shared.name}_words")
        held = k.local(self.word, self.each * words, f"{buffer}_pack")
        # On the way in, every load is under way before the first is waited for.
        passes = (
            [[("load_pack", device)], [("store_pack", shared)]]
            if inwards
            else [[("load_pack", shared), ("store_pack", device)]]
        )
        for moves in passes:
            with k.loop("slot", 0, self.each * words, lanes, unroll="full") as slot:
                at = k.add(k.mul(slot, self.threads), k.mul(self.thread, lanes), name="at")
                for op, pointer in moves:
                    if pointer is shared:
                        k.do(op, held, slot, shared, at, lanes)
                    else:
                        left = k.prim("sub", k.mul(self.count, words), at)
                        k.do(op, held, slot, device, k.add(k.mul(self.first, words), at), lanes, left)
