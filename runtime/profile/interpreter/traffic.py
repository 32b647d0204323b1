"""What a warp's memory request costs: passes through the L1's banks, and sectors beyond it."""

from typing import Any

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.jit import jit

# The columns of a request's counts. A sector is 32 bytes, and a line is 128. FIRST counts the sectors that are new to
# the block, and WRITTEN those that a store writes or the turns that an atomic takes.
PASSES, CONFLICTS, LINES, SECTORS, BYTES, FIRST, FROM_L2, FROM_DRAM, WRITTEN, PARTIAL, COLUMNS = range(11)
LOAD, UNCACHED_LOAD, STORE, ATOMIC = range(4)
_CLOCK = -1


@jit
def _distinct(lanes: Array, start: int, stop: int, shift: int, seen: Array) -> int:
    """Puts the different values of `address >> shift` at the start of `seen`, and counts them."""
    count, highest = 0, -1
    for lane in range(start, stop):
        if lanes[lane] >= 0:
            value = lanes[lane] >> shift
            at = -1 if value > highest else count - 1
            while at >= 0 and seen[at] != value:
                at -= 1
            if at < 0:
                seen[count], highest = value, max(highest, value)
                count += 1
    return count


@jit
def _bank_passes(lanes: Array, start: int, width: int, merging: bool, seen: Array, banks: Array) -> tuple[int, int]:
    """The passes that a warp takes, and the fewest that its bytes need. `merging`: lanes at one word share a pass.

    Wide accesses go a half or a quarter of a warp at a time.
    """
    passes, fewest, step = 0, 0, 128 // max(width, 4)
    if step < 32 and _distinct(lanes, start, start + 32, 0, seen) <= 16:
        step *= 2
    for first in range(start, start + 32, step):
        words = deepest = 0
        if merging:
            words = _distinct(lanes, first, first + step, 2, seen)
        else:
            for lane in range(first, first + step):
                if lanes[lane] >= 0:
                    seen[words] = lanes[lane] >> 2
                    words += 1
        for bank in range(32):
            banks[bank] = 0
        for word in range(words):
            banks[seen[word] & 31] += 1
            deepest = max(deepest, banks[seen[word] & 31])
        passes += deepest
        fewest += (words * max(width, 4) + 127) // 128
    return passes, fewest


@jit
def shared_request(addresses: Array, width: int, merging: bool, counts: Array, scratch: Array) -> None:
    """`addresses` has one for each thread, or -1. Fills a row of `counts` for each warp."""
    for warp in range(len(counts)):
        passes, fewest = _bank_passes(addresses, 32 * warp, width, merging, scratch[0], scratch[1])
        counts[warp, PASSES], counts[warp, CONFLICTS] = passes, max(passes - fewest, 0)


@jit
def new_stamps() -> Any:
    return {_CLOCK: 0}


@jit
def global_request(
    addresses: Array, width: int, kind: int, stamps: Any, l1_lines: int, l2_lines: int, counts: Array, scratch: Array
) -> None:
    """The clock counts the lines that the block has fetched, and `stamps` has the last use of each sector and line.

    A sector is still in a cache if fewer lines have been fetched since than the block's share of that cache holds.
    """
    seen, banks, places, now = scratch[0], scratch[1], scratch[2], stamps[_CLOCK]
    for warp in range(len(counts)):
        start, stop, row = 32 * warp, 32 * warp + 32, counts[warp]
        lines = _distinct(addresses, start, stop, 7, seen)
        for line in range(lines):
            if -seen[line] not in stamps or now - stamps[-seen[line]] > l1_lines:
                now += 1
            stamps[-seen[line]] = now
        passes, _ = _bank_passes(addresses, start, width, True, seen, banks)
        touched, sectors = _distinct(addresses, start, stop, 0, places), _distinct(addresses, start, stop, 5, seen)
        row[PASSES] = max(passes, lines / 4)  # four tags are looked up at a time
        row[LINES], row[SECTORS], row[BYTES] = lines, sectors, touched * width
        for number in range(sectors):
            sector = seen[number]
            age = now - stamps[sector] if sector in stamps else -1
            if age < 0:
                row[FIRST] += 1
            elif age > l1_lines or kind == UNCACHED_LOAD:
                row[FROM_DRAM if age > l2_lines else FROM_L2] += 1
            stamps[sector] = now
            if kind < STORE:
                continue
            filled, turns = 0, 1
            for place in range(touched):
                if places[place] >> 5 == sector:
                    filled, same = filled + width, 0
                    for lane in range(start, stop if kind == ATOMIC else start):  # lanes at one address take turns
                        same += addresses[lane] == places[place]
                    turns = max(turns, same)
            row[WRITTEN] += turns
            if kind == STORE and age < 0 and filled < 32:
                row[PARTIAL] += 1
    stamps[_CLOCK] = now
