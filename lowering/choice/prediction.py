"""Predicts a kernel's time from its layout and its accesses. It ranks schedules; the profiler is far closer.

The rates are an H100's. They serve for every GPU, since only their ratios matter.
"""

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

from ikun.lowering.analysis.cost import OPERATIONS_FOR_A_BYTE, SECTOR_BYTES
from ikun.lowering.choice.layout import Evaluate, Layout, Level
from ikun.lowering.target import VECTOR_BYTES, WARP
from ikun.model.ir import size_expr as h

LINE_BYTES = 128  # a multiprocessor's cache serves one line a cycle
_DRAM, _L2, _LINES = 3e6, 7e6, 2.6e5  # bytes, bytes and lines in a microsecond
_LAUNCH, _LATENCY = 3.0, 0.45  # microseconds
_MULTIPROCESSORS, _RESIDENT_THREADS, _BUSY_THREADS = 132, 132 * 2048, 132 * 512
_RESIDENT_BLOCKS = 132 * 32
_L1_BYTES, _L2_BYTES = 48 << 10, 25 << 20  # what one array may count on keeping there
_IN_FLIGHT = 4  # loads of one thread, in an unrolled loop


class Access(NamedTuple):
    """A load or a store of device memory."""

    buffer: str
    element_bytes: float  # less than its type's, if several elements share one
    length: h.Expr  # of the array
    times: h.Expr  # how many elements it moves, if threads share and keep none
    strides: tuple[h.Expr | None, ...]  # in elements, along each axis of the layout; None if it is not regular
    run: int = 1  # the neighbouring elements that an unrolled loop reads
    is_wide: bool = True  # False if it is known not to make aligned vectors
    sweep: int = 0  # which pass over the nest makes it: another pass brings the array again
    is_store: bool = False
    reuse: float = 0  # if set, threads make it together, coalesced, and use each element that often


class Work(NamedTuple):
    accesses: Sequence[Access]
    operations: h.Expr
    serial: h.Expr = 1  # the rounds of the loops that each element runs by itself
    launches: h.Expr = 1
    efficiency: float = 0  # if set, the layout is no more than a shape, and this share of the limits is reached
    shared: Sequence[Access] = ()  # the reads of tiles in shared memory. They are only shown


class Prediction(NamedTuple):
    microseconds: float
    limit: str
    bytes: float  # to and from device memory


class Request(NamedTuple):
    """What one instruction of a warp moves."""

    elements: int  # for each lane
    sectors: int
    lines: int


def _vector(layout: Layout, access: Access, value: Evaluate) -> int:
    """How many neighbouring elements a thread takes."""
    along = (axis for axis, stride in zip(layout.axes, access.strides) if stride and abs(value(stride)) == 1)
    return prod(value(axis.parts(Level.VECTOR)) for axis in along)


def request(layout: Layout, access: Access, value: Evaluate) -> Request:
    strides = [None if stride is None else abs(value(stride)) for stride in access.strides]
    width = max(_vector(layout, access, value), access.run if value(layout.parts(Level.VECTOR)) > 1 else 1)
    width = min(width, max(int(VECTOR_BYTES / access.element_bytes), 1)) if access.is_wide else 1
    run, runs = width * access.element_bytes, 1
    for at, lanes, apart in layout.lanes(value):
        stride = strides[at]
        gap = None if stride is None else stride * apart * access.element_bytes
        if gap is not None and gap <= max(run, SECTOR_BYTES):
            run += gap * (lanes - 1)
        else:
            runs *= lanes if gap is None else min(lanes, ceil(lanes * gap / SECTOR_BYTES))
    return Request(width, runs * ceil(run / SECTOR_BYTES), runs * ceil(run / LINE_BYTES))


def predict(layout: Layout, work: Work, value: Evaluate) -> Prediction:
    """Memory, the caches, arithmetic and waiting all go on at once, so the slowest sets the time."""
    blocks, block = prod(map(value, layout.grid)), prod(map(value, layout.block))
    threads, launches = max(blocks * block, 1), value(work.launches)
    idle = prod(max(value(axis.parts(*Level)) / max(value(axis.extent), 1), 1) for axis in layout.axes)
    arrays: dict[tuple[str, int, bool], float] = {}
    cached, lines, scattered = dict[tuple[str, int, bool], float](), 0.0, 0.0
    for access in work.accesses:
        times, size = float(value(access.times)), value(access.length) * access.element_bytes
        key = access.buffer, access.sweep, access.is_store
        arrays[key] = min(arrays.get(key, 0) + times * access.element_bytes, size)
        if access.reuse:
            moved = times * access.element_bytes / access.reuse
            lines, cached[key] = lines + 2 * moved / LINE_BYTES, cached.get(key, 0) + moved
            continue
        unmoved = [axis for axis, stride in zip(layout.axes, access.strides) if stride == 0]
        times /= prod(value(axis.parts(Level.VECTOR, Level.REGISTER)) for axis in unmoved)
        each = request(layout, access, value)
        requests = times / (WARP * each.elements)
        lines += requests * each.lines
        looped = (stride for axis, stride in zip(layout.axes, access.strides) if axis.has(Level.LOOP))
        is_walked = value(work.serial) > 1 or any(stride is not None and abs(value(stride)) <= 1 for stride in looped)
        if size > _L1_BYTES and is_walked and not access.is_store and value(work.serial) == 1:
            # The L1 keeps a sector for the next round, and for the block's other threads, but not for other blocks.
            sharing = prod(value(axis.parts(Level.THREAD_X, Level.THREAD_Y)) for axis in unmoved)
            cached[key] = max(cached.get(key, 0), times * access.element_bytes / sharing)
        elif size > _L1_BYTES and (access.is_store or not is_walked):
            # The L1 keeps a sector for the other wide loads of a thread's vector.
            parts = _vector(layout, access, value) // each.elements if access.is_wide else 1
            repeats = 1 if access.is_store else max(access.run, parts)
            fetched = requests * each.sectors * SECTOR_BYTES / repeats
            cached[key] = max(cached.get(key, 0), fetched)
            if (
                each.lines > WARP // 4 and each.sectors == each.lines and size > _L2_BYTES
            ):  # memory is slow to give scattered sectors
                scattered += times * access.element_bytes
    moved = _from_memory(arrays, min(_RESIDENT_THREADS / threads, 1) if launches == 1 else 1) + scattered
    busy = min(threads / _BUSY_THREADS, blocks / _MULTIPROCESSORS, 1) or 1
    idle, busy = (1, 1) if work.efficiency else (idle, busy)
    sweeps = len({access.sweep for access in work.accesses})
    trips = sweeps * ceil(value(layout.parts(Level.LOOP)) * value(work.serial) / _IN_FLIGHT)
    times_by_limit = {
        "memory": moved / _DRAM / min(2 * busy, 1),
        "the L2 cache": sum(cached.values()) / _L2,
        "the L1 cache": lines / _LINES / busy,
        "arithmetic": value(work.operations) * idle / (_DRAM * OPERATIONS_FOR_A_BYTE) / busy,
        "latency": ceil(threads / min(_RESIDENT_THREADS, _RESIDENT_BLOCKS * max(block, 1)))
        * trips
        * _LATENCY
        * (not work.efficiency),
    }
    limit = max(times_by_limit, key=times_by_limit.__getitem__)
    # A little of the others counts too, so that of two schedules at one limit the leaner wins.
    total = (0.9 * times_by_limit[limit] + 0.1 * sum(times_by_limit.values())) / (work.efficiency or 1)
    return Prediction(total + launches * _LAUNCH, limit if total > launches * _LAUNCH else "launches", moved)


def _from_memory(arrays: dict[tuple[str, int, bool], float], share_in_flight: float) -> float:
    """A later pass finds an array in the cache if the blocks that run at once read little enough of it."""
    once: dict[tuple[str, bool], float] = {}
    for (buffer, _, is_store), size in arrays.items():
        once[buffer, is_store] = max(size, once.get((buffer, is_store), 0))
    return sum((once if sum(once.values()) * share_in_flight <= _L2_BYTES else arrays).values())
