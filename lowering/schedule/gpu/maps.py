"""Schedules in which threads do not cooperate: each computes some elements by itself."""

from collections.abc import Sequence
from functools import partial
from math import gcd

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated, is_loop, is_straight
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.choice.prediction import Work
from ikun.lowering.kernel.builder import Operand
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import Domain, opened
from ikun.lowering.schedule.analysis.nest import all_nodes
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.spans import WIDTHS, Spans
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.thread_scratch import ThreadScratch
from ikun.lowering.schedule.codegen.vector_access import Packs, Sink, Strip, natural_width
from ikun.lowering.schedule.gpu.threads import THREADS, Threads, widths
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import nest
from ikun.model.ir.polynomial import Polynomial

_WORKER_THREADS = 64
_MOST_CHUNKS = 8


def elementwise(job: Job) -> Candidate:
    """`for i: out[i] = f(i)`, over all the axes as one. A thread takes a vector, and the grid covers the array.

    Where sizes allow no vectors, a thread takes as many elements a block apart, so as many bytes are in flight.
    """
    host, domain = job.host, Domain(job)
    loops = filter(is_loop, evaluated(host.placement, domain.elements, host.has))
    is_serial = not all(is_straight(host.placement, loop) for loop in loops)
    width = job.asked("vectorized", WIDTHS) or (
        1 if is_serial else natural_width(host, [(domain.var, domain.elements)], job.writes)
    )
    tiles, unrolls = range(1, 1024 * width + 1), () if is_serial else range(1, 65)
    tile, unroll = job.asked("tiled", tiles), job.asked("unrolled", unrolls)
    width = gcd(width, tile or width)
    threads = min(tile // width, 1024) if tile else THREADS
    spans = Spans(
        host, domain.var, [] if is_serial and width == 1 else domain.elements, host.has, width, dense=width > 1
    )
    if unroll or any(span.extents or span.guards or span.rounds for span in spans.found) or spans.conditions:
        is_whole = spans.rely([(Polynomial.of(domain.var.extent), width)])
    else:
        is_whole = True
    is_chunked = not is_serial and not tile and (bool(spans.conditions) or not is_whole)
    chunks = {width: 1} | {1: min(max(width, 4), _MOST_CHUNKS) if is_chunked else 1}
    layouts = []
    for each in widths(width) if is_whole else [1]:
        splits = (Level.VECTOR, each), (Level.THREAD_X, threads), (Level.REGISTER, unroll or chunks[each])
        layouts.append(Layout((Axis.of("element", domain.count, *splits, rest=Level.BLOCK_X),)))

    def write() -> None:
        job.hint("vectorized", WIDTHS), job.hint("tiled", tiles), job.hint("unrolled", unrolls)
        _write_map(domain, spans if is_whole else Spans(host, domain.var, domain.elements, host.has, 1, False), layouts)

    def work() -> Work:
        traffic, wide = Traffic(host, [domain.var]), {load for span in spans.found for load in span.picks}
        traffic.narrow = {node for node in all_nodes(host, domain.elements) if is_element(node)} - wide
        traffic.add([domain.var], domain.elements, [(each, domain.indices) for each in job.writes])
        return traffic.work()

    def says(layout: Layout) -> str:
        if (count := layout.parts(Level.VECTOR)) != 1:
            return f"a thread takes {count} consecutive elements, in wide accesses"
        count = layout.parts(Level.REGISTER)
        return (
            "a thread takes one element"
            if count == 1
            else f"a thread takes {count} elements a block apart, and loads them all first"
        )

    shown = [layouts[0]._replace(when=h.every(*spans.conditions)), *layouts[1:]]
    return Candidate(
        "map", says, shown, work(), write, takes_hints=job.allows(vectorized=WIDTHS, tiled=tiles, unrolled=range(1, 65))
    )


def _write_map(domain: Domain, spans: Spans, layouts: Sequence[Layout]) -> None:
    job, elements = domain.job, domain.elements
    k = KernelWriter(job)
    code, threads = ThreadCodegen(k, elements), Threads(k, layouts)
    strip, total = Strip(code, domain.var, elements), code.index(domain.var.extent)
    strip.use(spans)

    def compute(first: Value, packs: Packs, slot: Operand = 0, count: Value | None = None) -> None:
        sink = Sink(strip, job.writes)
        with strip.lanes(first, packs, slot, checked=bool(count) and not (strip.reads_only_packs and sink.is_packed)):
            code.evaluate(elements)
            sink.put(first, strip.lane, [code.raw(element) for element in elements])
        sink.flush(first, count)

    if k.number(chunks := threads.parts(0, Level.REGISTER)):
        k.leave_if(k.prim("ge", first := threads.first(0, name="i"), total))
        count = None if strip.is_whole else k.prim("sub", total, first, name="left")
        compute(first, strip.fetch(first, count=count), count=count)
        each = "WIDTH consecutive elements" if strip.width > 1 else "one element"
    else:
        each_strip = partial(threads.chunks, code, 0, "i", total)
        packs = strip.prefetch(chunks, each_strip)
        with each_strip() as (first, slot):
            compute(first, packs, slot)
        each = "CHUNKS vectors of WIDTH elements" if strip.width > 1 else "CHUNKS elements"
    k.launch(f"Computes {job.targets}: {each} for each thread.", threads.configs(THREADS))


def thread_per_row(job: Job, rank: int) -> Candidate:
    """A thread for each index of the first `rank` axes does all the rest in order. This takes any nest."""
    host = job.host
    count = host.count(job.writes[0].node.shape[:rank])
    threads = _WORKER_THREADS if rank else 1
    blocks = h.ceil_div(_most_workers(host, count), threads)
    layout = Layout((Axis.of("row", count, (Level.THREAD_X, threads), (Level.BLOCK_X, blocks), rest=Level.LOOP),))

    def work() -> Work:
        domain = Domain(job, rank)
        traffic = Traffic(host, [domain.var])
        for write, row in zip(job.writes, domain.elements):
            inner = [host.b.var(var.extent) for var in nest(row)[0]]
            traffic.add(
                [domain.var],
                [opened(host, row, inner)],
                [(write, [*domain.indices, *inner])] * (len(inner) == len(row.shape)),
            )
        return traffic.work()

    says = "a thread computes each row by itself" if rank else "one thread does it all, in order"
    return Candidate(
        "thread per row",
        lambda _: says,
        [layout],
        work(),
        partial(one_by_one, job, rank),
        takes_hints=job.allows(unrolled=range(1, 65)),
    )


def _most_workers(host: PlanBuilder, rows: h.Expr) -> h.Expr:
    return h.call("min", rows, max(host.target.resident_blocks * THREADS, 64))


def one_by_one(job: Job, rank: int) -> None:
    host = job.host
    k, domain = KernelWriter(job), Domain(job, rank)
    code = ThreadCodegen(k, domain.elements)
    gpu = host.target.gpu
    worker = k.global_thread("worker") if gpu else k.cast(k.place("block_index"), INDEX)
    code.scratch = scratch = ThreadScratch(host, worker if rank else k.const(0))
    if not rank:
        code.write_all(job.writes, domain.elements, 0)
    else:
        workers = k.info(scratch.workers)
        k.leave_if(k.prim("ge", worker, workers))
        with code.rounds(domain.var, worker, workers) as at:
            code.write_all(job.writes, domain.elements, at)
    threads = _WORKER_THREADS if gpu and rank else 1
    shape = LaunchConfig([h.ceil_div(scratch.workers, threads)], [threads], threads)
    who = "each thread takes rows in turn" if rank else "one thread does it all"
    scratch.launch(_most_workers(host, domain.count), lambda: k.launch(f"Computes {job.targets}: {who}.", [shape]))
