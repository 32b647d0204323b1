"""The sectors and the banks that one warp touches, for a layout and an access at given sizes."""

from collections import Counter
from math import ceil
from operator import mul
from typing import NamedTuple

from ikun.lowering.analysis.cost import SECTOR_BYTES
from ikun.lowering.choice.decision import evaluator
from ikun.lowering.choice.layout import Layout, Level, Owner
from ikun.lowering.choice.prediction import LINE_BYTES, Access, request
from ikun.lowering.explain.listing import plain
from ikun.lowering.explain.units import counted
from ikun.lowering.target import WARP

BANKS, _WORD = 32, 4
number = evaluator({})
"""The value of an expression that has no variables left."""


class Touched(NamedTuple):
    """By one instruction."""

    lane_bytes: int
    sectors: dict[int, int]  # the bytes that are used of each, by its number
    banks: list[int]  # how many different words each gives
    conflicts: int  # passes through the banks, beyond the fewest that the bytes need


def element_of(layout: Layout, owner: Owner) -> list[int] | None:
    """The inverse of `Layout.owner`. Nothing if that thread is past the end of an axis."""
    thread_y, thread_x = divmod(owner.thread, max(number(layout.block[0]), 1))
    block_y, block_x = divmod(owner.block, max(number(layout.grid[0]), 1))
    left = {
        Level.VECTOR: owner.slot, Level.REGISTER: owner.register, Level.LOOP: owner.step,
        Level.THREAD_X: thread_x, Level.THREAD_Y: thread_y, Level.BLOCK_X: block_x, Level.BLOCK_Y: block_y,
    }  # fmt: skip
    index = []
    for axis in reversed(layout.axes):
        place, scale = 0, 1
        for level, parts in axis.splits:
            left[level], digit = divmod(left[level], count := max(number(parts), 1))
            place, scale = place + digit * scale, scale * count
        if place >= number(axis.extent):
            return None
        index.append(place)
    return None if any(left.values()) else index[::-1]


def touched(layout: Layout, access: Access, owner: Owner) -> Touched | None:
    """By the warp of `owner`, in the instruction that moves its element. Nothing if the layout does not tell."""
    inner = layout.axes[len(access.strides) :]  # a product's result has no stride along the axis that is folded
    if access.reuse or None in access.strides or any(axis.has(Level.THREAD_X) for axis in inner):
        return None
    access = access._replace(strides=access.strides + (0,) * len(inner))
    width = request(layout, access, number).elements
    size, first = ceil(width * access.element_bytes), owner._replace(slot=owner.slot - owner.slot % width)
    indices = (element_of(layout, first._replace(thread=owner.warp * WARP + lane)) for lane in range(WARP))
    strides = [number(stride or 0) * access.element_bytes for stride in access.strides]
    starts = [int(sum(map(mul, index, strides))) for index in indices if index is not None]
    starts = [start - start % size for start in starts] if width > 1 else starts
    used = {start + byte for start in starts for byte in range(size)}
    # Wide accesses go a half or a quarter of a warp at a time, or twice that if lanes share their addresses.
    together, conflicts = LINE_BYTES // max(size, _WORD) * (2 if len(set(starts)) <= WARP // 2 else 1), 0
    for at in range(0, len(starts), together):
        words = {(start + byte) // _WORD for start in starts[at : at + together] for byte in range(0, size, _WORD)}
        conflicts += max(Counter(word % BANKS for word in words).values()) + len(words) // -BANKS
    banks = Counter(word % BANKS for word in {byte // _WORD for byte in used})
    sectors = Counter(byte // SECTOR_BYTES for byte in sorted(used))
    return Touched(size, sectors, [banks[bank] for bank in range(BANKS)], conflicts)


def in_words(access: Access, found: Touched | None, is_shared: bool) -> str:
    title = f"{'Store' if access.is_store else 'Load'} {plain(access.buffer)}"
    if access.reuse:
        uses = f", and uses each element {access.reuse:,.0f} times" * (access.reuse >= 2)
        return f"{title}: the block does it together, coalesced{uses}"
    if found is None:
        return f"{title}: its addresses do not follow from the layout, so only the profiler can count them"
    conflicts = counted(found.conflicts, "bank conflict") if found.conflicts else "no bank conflict"
    if is_shared:
        return f"{title} from shared memory: {found.lane_bytes} B a lane, {conflicts}"
    share = sum(found.sectors.values()) / max(len(found.sectors) * SECTOR_BYTES, 1)
    return (
        f"{title}: {found.lane_bytes} B a lane, {counted(len(found.sectors), 'sector')}, {share:.0%} used, {conflicts}"
    )
