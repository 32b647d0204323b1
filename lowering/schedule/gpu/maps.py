"""Schedules in which threads do not cooperate: each computes some elements by itself."""

from collections.abc import Sequence
from math import gcd

from ikun.lowering.analysis.forms import evaluated, is_loop, is_straight, unguarded
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import Domain
from ikun.lowering.schedule.codegen.kernel_writer import Job, KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.thread_scratch import ThreadScratch
from ikun.lowering.schedule.codegen.vector_access import Sink, Strip, choose_width
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

THREADS = 256
_WORKER_THREADS = 64


def widths(width: int) -> list[int]:
    """The widths to make variants for: the best, and one that any data allows."""
    return list(dict.fromkeys((width, 1)))


def elementwise(job: Job) -> None:
    """A strip for each thread, in a grid that covers the arrays."""
    k, domain = KernelWriter(job), Domain(job)
    code, elements = ThreadCodegen(k, domain.elements), domain.elements
    strip = Strip(code, domain.var, elements)
    bare = Strip(code, domain.var, list(map(unguarded, elements)))
    loops = filter(is_loop, evaluated(code.placement, elements, code.has))
    serial = not all(is_straight(code.placement, loop) for loop in loops)
    width = 1 if serial and "vectorized" not in job.hints else choose_width(job, [bare], job.writes)
    tile, rounds = job.hint("tiled", range(1, 1024 * width + 1)), None if serial else job.hint("unrolled", range(1, 65))
    width = gcd(width, tile or width)
    threads = min(tile // width, 1024) if tile else THREADS
    ok = elements[0].args[0] if elements[0].op == "guard" else None
    if ok and all(each.op == "guard" and each.args[0] is ok for each in elements) and strip.is_same_across(ok, width):
        # One check for a whole row, as in a lookup of rows, lets the row be read in wide accesses.
        elements = [element.args[1] for element in elements]
        strip = Strip(code, domain.var, [ok, *elements])
    else:
        ok = None
    strip.widen(width)
    if ok and not strip.is_whole:
        strip.require_whole()
    if rounds:
        block = k.mul(k.cast(k.place("block_index"), INDEX), rounds)
        with k.loop("round", 0, rounds, unroll="full") as turn:
            thread = k.add(k.mul(k.add(block, turn), k.place("block_size")), k.place("thread_index"))
            _strip_of(job, strip, thread, elements, ok)
    else:
        _strip_of(job, strip, k.global_thread(), elements, ok)
    each = threads * (rounds or 1)
    shapes = [
        LaunchConfig([h.ceil_div(domain.count, each * w)], [threads], threads, {"WIDTH": w}) for w in widths(width)
    ]
    per_thread = "WIDTH consecutive elements" if width > 1 else "one element"
    k.launch(f"Computes {job.targets}: {per_thread} for each thread.", shapes)


def _strip_of(job: Job, strip: Strip, thread: Value, elements: Sequence[Node], ok: Node | None) -> None:
    k, code = strip.k, strip.code
    first = k.mul(thread, strip.lanes_count)
    first.name = "i"
    total = code.index(strip.var.extent)
    k.leave_if(k.prim("ge", first, total))
    count = None if ok or strip.is_whole else k.prim("sub", total, first, name="left")
    sink = Sink(strip, job.writes)
    with code.scope({strip.var: first}):
        passed = code.value(ok) if ok else None

    def compute() -> None:
        packs = strip.fetch(first, count=count)
        with strip.lanes(first, packs, checked=bool(count) and not (strip.reads_only_packs and sink.is_packed)) as lane:
            code.evaluate(elements)
            sink.put(first, lane, [code.raw(element) for element in elements])

    def clear() -> None:
        with strip.lanes(first, {}) as lane:
            sink.put(first, lane, [k.const(0, element.dtype.working) for element in elements])

    code.either(passed, compute, clear)
    sink.flush(first, count)


def one_by_one(job: Job, rank: int) -> None:
    """A thread for each index of the first `rank` axes, which does all the rest in order. This takes any form."""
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
    most = h.call("min", domain.count, max(host.target.resident_blocks * THREADS, 64))
    scratch.launch(most, lambda: k.launch(f"Computes {job.targets}: {who}.", [shape]))
