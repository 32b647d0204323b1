"""Maps in which much of an element's work is the same all along an outer axis, as in resampling many planes."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from ikun.lowering.analysis.cost import operations
from ikun.lowering.analysis.forms import is_loop, is_straight
from ikun.lowering.analysis.placement import Need
from ikun.lowering.choice.decision import Candidate
from ikun.lowering.choice.layout import Axis, Layout, Level
from ikun.lowering.kernel.ir import INDEX, Value
from ikun.lowering.schedule.analysis.domain import flat_indices, opened
from ikun.lowering.schedule.analysis.nest import Nest, runs_along
from ikun.lowering.schedule.analysis.traffic import Traffic
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter, LaunchConfig
from ikun.lowering.schedule.codegen.spans import Spans
from ikun.lowering.schedule.codegen.thread_codegen import ThreadCodegen
from ikun.lowering.schedule.codegen.vector_access import Sink, Strip
from ikun.lowering.schedule.gpu.threads import THREADS
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node

_RUN = 8
_LEAST_SHARED = 24  # operations. Fewer cost less than the divisions that find a thread's place


def coarsened(nest: Nest) -> list[Candidate] | str:
    """`out[p, j] = f(g(j), p, j)`, where `g` is costly. A thread computes `g` once for a run of values of `p`."""
    host = nest.host
    if not all(is_straight(host.placement, loop) for loop in filter(is_loop, nest.nodes)):
        return "its loops are too long to unroll"
    if not (axes := _shared_axes(nest)):
        return "little of an element's work is the same along an outer axis"
    own = (load for load in nest.loads if nest.variables[axes.start] in load.free)
    if any(load.dtype.bytes < 4 and runs_along(host, load, nest.column) for load in own):
        return "it has narrow elements that are better read in vectors"
    shared, others = nest.shape[axes.start : axes.stop], nest.shape[: axes.start] + nest.shape[axes.stop :]
    (plane, planes), (place, indices) = flat_indices(host, shared), flat_indices(host, others)
    indices[axes.start : axes.start] = planes
    elements = [opened(host, write.node, indices) for write in nest.job.writes]
    run = min(plane.extent.attr, _RUN) if plane.extent.op == "const" else _RUN
    layout = Layout(
        (
            Axis.of("plane", host.count(shared), (Level.REGISTER, run), rest=Level.BLOCK_X),
            Axis.of("element", host.count(others), (Level.THREAD_X, THREADS), rest=Level.BLOCK_X),
        )
    )
    traffic = Traffic(host, [plane], [place])
    traffic.own = h.clamp(host.count(shared), 1, run)
    traffic.sharing = host.count(others)
    work = traffic.add([plane, place], elements, [(write, indices) for write in nest.job.writes]).work()
    says = f"a thread takes one place in {run} planes, and computes once what is the same in all of them"
    write = partial(_write, nest, layout, run, plane, place, indices, elements)
    return [Candidate("coarsened map", lambda _: says, [layout], work, write, takes_hints=nest.job.allows())]


def _shared_axes(nest: Nest) -> range:
    """The neighbouring outer axes along which the most of an element's work stays the same."""
    varying = [node for node in nest.nodes if node.free and not node.shape]
    shared = [
        sum(operations(node) for node in varying if var not in node.free)
        * (var.extent.op != "const" or var.extent.attr > 1)
        for var in nest.variables[:-1]
    ]
    if (most := max(shared, default=0)) < _LEAST_SHARED:
        return range(0)
    start = stop = shared.index(most)
    while stop < len(shared) and shared[stop] == most:
        stop += 1
    return range(start, stop)


def _write(
    nest: Nest, layout: Layout, run: int, plane: Node, place: Node, indices: Sequence[Node], elements: Sequence[Node]
) -> None:
    job, host = nest.job, nest.host
    code = ThreadCodegen(k := KernelWriter(job), elements)
    planes, places = code.index(plane.extent), code.index(place.extent)
    block, across = k.cast(k.place("block_index"), INDEX), k.ceil_div(places, THREADS, name="blocks_across")
    top = k.const(0)
    if layout.axes[0].parts(Level.BLOCK_X) != 1:
        top, block = (
            k.mul(k.prim("quotient", block, across), run, name="first_plane"),
            k.prim("remainder", block, across),
        )
    at = k.add(k.mul(block, THREADS), k.place("thread_index"), name="i")
    k.leave_if(k.prim("ge", at, places))

    @contextmanager
    def each_plane() -> Iterator[tuple[Value, Value]]:
        with k.loop("r", 0, run, unroll="full") as r:
            own = k.add(top, r, name="plane")
            with k.until_past(r, k.prim("lt", own, planes)), code.scope():
                yield own, r

    with code.scope({place: at}):
        bodies = (host.placement.body(host.b.tabulate([plane], element)) for element in elements)
        shared = (each for body in bodies for each in reversed(body.captured.items()))
        code.evaluate(node for node, need in shared if need is Need.ALWAYS or host.placement.safe(node))
        strip = Strip(code, plane, elements)
        strip.use(Spans(host, plane, elements, host.has, 1, dense=False))
        packs = strip.prefetch(run, each_plane)
        with each_plane() as (own, slot), strip.lanes(own, packs, slot):
            code.evaluate(elements)
            start = code.offset(job.writes[0].node, indices)
            Sink(strip, job.writes).put(start, strip.lane, [code.raw(element) for element in elements])
    config = LaunchConfig(layout.grid, layout.block, THREADS)
    k.launch(f"Computes {job.targets}: each thread takes one place in {run} planes.", [config])
