"""Automatic layout of boxes and arrows, in columns from left to right.

Columns come from the longest path, the order in each from barycentre sweeps, and heights from pulling each box level
with its neighbours. A cluster is laid out alone and then placed as one box, so that no stranger lands inside it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

Point = tuple[float, float]
Edge = tuple[str, str]

COLUMN_GAP, ROW_GAP, LANE_GAP = 44.0, 22.0, 12.0
CLUSTER_MARGIN, CLUSTER_TITLE = 14.0, 16.0
_LANE_BUDGET = 4000  # beyond this many cells, long arrows get no lane of their own
_LONGEST_UNWRAPPED = 8000
_LANE_ANCHOR = 34.0  # a lane runs level with the point this far below a box's top


@dataclass(frozen=True)
class Cluster:
    members: Collection[str]
    title_height: float = CLUSTER_TITLE
    least_width: float = 0.0
    first: Collection[str] = ()  # members that stand in its first column, if nothing in it feeds them


@dataclass(frozen=True)
class Layout:
    positions: dict[str, Point]  # the top left corner of each box
    lanes: dict[Edge, list[Point]]  # for an arrow that skips columns, a way between the boxes


@dataclass(eq=False)
class _Cell:
    """A box, a cluster of cells, or the stretch of a lane that crosses one column."""

    width: float
    height: float
    parent: "_Cell | None" = None
    children: list["_Cell"] = field(default_factory=list)
    entrances: dict[str, "_Cell"] = field(default_factory=dict)  # by source: where its arrows come into a cluster
    is_lane: bool = False
    is_first: bool = False
    order: int = 0  # of its first box, as they were given
    column: int = 0
    rank: float = 0.0
    x: float = 0.0
    y: float = 0.0
    before: list["_Link"] = field(default_factory=list)
    after: list["_Link"] = field(default_factory=list)


class _Link(NamedTuple):
    cell: _Cell  # the neighbour
    place: float  # of the arrow among those into its target, from 0 to 1
    drop: float  # how far below the neighbour's top a cell's own must be, for the boxes at the two ends to be level


class _Arrow(NamedTuple):
    edge: Edge
    source: _Cell
    start: _Cell  # the source, or the cluster that holds it and is a sibling of `end`, or an entrance
    end: _Cell  # the target, or a cluster that holds it

    @property
    def end_depth(self) -> float:
        return self.end.entrances[self.edge[0]].y - _LANE_ANCHOR if self.end.children else 0.0


def layout(
    sizes: Mapping[str, tuple[float, float]],
    edges: Iterable[Edge],
    clusters: Iterable[Cluster] = (),
    column_gap: float = COLUMN_GAP,
    wrap: bool = False,
) -> Layout:
    """Place the boxes of `sizes`. List the `edges` (source, target) into one box in the order of its ports.

    With `wrap`, a very long or very tall result is cut into strips that lie side by side, as lines do on a page.
    """
    cells = {name: _Cell(*size, order=order) for order, (name, size) in enumerate(sizes.items())}
    groups = _nest(cells, clusters)
    for name in (name for cluster in groups.values() for name in cluster.first):
        cells[name].is_first = True
    arrows: dict[_Cell | None, list[_Arrow]] = defaultdict(list)
    for source, target in dict.fromkeys(edges):
        if source != target:
            start, end = _siblings(cells[source], cells[target])
            arrows[start.parent].append(_Arrow((source, target), cells[source], start, end))
            inner = cells[target]
            while inner is not end and (group := inner.parent):
                entrance = group.entrances.setdefault(source, _Cell(0, 0, is_lane=True))
                arrows[group].append(_Arrow((source, target), entrance, entrance, inner))
                inner = group

    lanes: dict[Edge, list[_Cell]] = {}

    def place(siblings: list[_Cell], between: list[_Arrow]) -> tuple[float, float]:
        extent = _arrange(siblings, between, lanes, column_gap)
        return _wrap(siblings, *extent) if wrap and max(extent) > max(_LONGEST_UNWRAPPED, 6 * min(extent)) else extent

    for group, cluster in groups.items():
        width, height = place(group.children, arrows[group])
        for child in {*group.children, *group.entrances.values()}:
            child.x += CLUSTER_MARGIN
            child.y += CLUSTER_MARGIN + cluster.title_height
        group.width = max(width + 2 * CLUSTER_MARGIN, cluster.least_width)
        group.height = height + 2 * CLUSTER_MARGIN + cluster.title_height
    top = sorted((cell for cell in (*cells.values(), *groups) if cell.parent is None), key=lambda cell: cell.order)
    place(top, arrows[None])
    for group in reversed(groups):
        for child in group.children:
            child.x += group.x
            child.y += group.y
    return Layout(
        {name: (round(cell.x), round(cell.y)) for name, cell in cells.items()},
        {edge: [(round(x), round(c.y)) for c in lane for x in (c.x, c.x + c.width)] for edge, lane in lanes.items()},
    )


def _wrap(cells: list[_Cell], width: float, height: float) -> tuple[float, float]:
    """Cuts the longer side, only where no cell lies across the cut. Returns the new extent."""
    is_wide = width > height
    pitch = min(width, height) + 4 * COLUMN_GAP
    length = math.sqrt(max(width, height) * pitch * (1.6 if is_wide else 0.6))
    start, reach, strip = 0.0, 0.0, 0
    for cell in sorted(cells, key=lambda cell: cell.x if is_wide else cell.y):
        along, extent = (cell.x, cell.width) if is_wide else (cell.y, cell.height)
        if along >= reach and along - start > length:
            start, strip = along, strip + 1
        reach = max(reach, along + extent)
        cell.x, cell.y = (along - start, cell.y + strip * pitch) if is_wide else (cell.x + strip * pitch, along - start)
    return max(cell.x + cell.width for cell in cells), max(cell.y + cell.height for cell in cells)


def _ancestry(cell: _Cell) -> list[_Cell]:
    chain = [cell]
    while chain[-1].parent is not None:
        chain.append(chain[-1].parent)
    return chain


def _nest(cells: dict[str, _Cell], clusters: Iterable[Cluster]) -> dict[_Cell, Cluster]:
    """The clusters as cells, innermost first. Of two that overlap in part, the smaller keeps the shared boxes."""
    groups: dict[_Cell, Cluster] = {}
    weight: dict[_Cell, int] = {}
    for cluster in sorted(clusters, key=lambda cluster: len(cluster.members)):
        counts: dict[_Cell, int] = defaultdict(int)
        for name in sorted(cluster.members, key=lambda name: cells[name].order):
            counts[_ancestry(cells[name])[-1]] += 1
        children = [cell for cell, count in counts.items() if count == weight.get(cell, 1)]
        if children:
            group = _Cell(0, 0, children=children, order=children[0].order)
            groups[group], weight[group] = cluster, sum(counts[child] for child in children)
            for child in children:
                child.parent = group
    return groups


def _depth(cell: _Cell, holder: _Cell) -> float:
    """How far below the top of a finished cluster a cell inside it is."""
    chain = [cell] if cell is holder else _ancestry(cell)
    return sum(each.y for each in chain[: chain.index(holder)])


def _siblings(first: _Cell, second: _Cell) -> tuple[_Cell, _Cell]:
    """The two cells, or the clusters that hold them, at the depth where they part."""
    if first.parent is second.parent:
        return first, second
    return next(pair for pair in zip(_ancestry(first)[::-1], _ancestry(second)[::-1]) if pair[0] is not pair[1])


def _arrange(
    cells: list[_Cell], arrows: list[_Arrow], lanes: dict[Edge, list[_Cell]], column_gap: float
) -> tuple[float, float]:
    """Place sibling cells, each connected part below the last; lane cells join `cells`. Returns the extent."""
    sources: dict[_Cell, list[_Cell]] = {cell: [] for cell in cells}
    targets: dict[_Cell, list[_Cell]] = {cell: [] for cell in cells}
    for *_, start, end in arrows:
        if not start.is_lane:
            sources[end].append(start)
            targets[start].append(end)
    _assign_columns(cells, sources, targets)
    # An arrow from outside gets a lane from the first column on, unless it ends there.
    first = min((cell.column for cell in cells), default=0)
    for cell in cells:
        if cell.is_first and not sources[cell]:
            cell.column = first
    drawn = [arrow for arrow in arrows if not arrow.start.is_lane or arrow.end.column > first]
    entrances = dict.fromkeys(arrow.start for arrow in drawn if arrow.start.is_lane)
    for entrance in entrances:
        entrance.column = first
    cells += [*entrances, *_link(drawn, lanes)]

    width = top = 0.0
    for part in _connected_parts(cells):
        columns = _ordered_columns(part)
        _assign_heights(columns)
        shift, x = top - min(cell.y for cell in part), 0.0
        for column in columns:
            column_width = max(cell.width for cell in column)
            # Steep arrows need a wider gap to be told apart.
            rise = max((abs(link.cell.y + link.drop - cell.y) for cell in column for link in cell.after), default=0.0)
            for cell in column:
                if cell.is_lane:
                    cell.width = column_width
                # Boxes that start a chain stand close to their users.
                cell.x = x + (0 if cell.before or cell.is_first else column_width - cell.width)
                cell.y += shift
            width = max(width, x + column_width)
            x += column_width + column_gap + min(column_gap, max(0.0, rise - 110) / 4)
        top = max(cell.y + cell.height for cell in part) + 2 * ROW_GAP
    for arrow in arrows:
        if arrow.start.is_lane and arrow.start not in entrances:
            arrow.start.y = arrow.end.y + arrow.end_depth + _LANE_ANCHOR
    return width, top - 2 * ROW_GAP


def _assign_columns(cells: list[_Cell], sources: dict[_Cell, list[_Cell]], targets: dict[_Cell, list[_Cell]]) -> None:
    """Each cell stands as far right as its users allow."""
    waiting = {cell: len(targets[cell]) for cell in cells}
    ready = [cell for cell in cells if not waiting[cell]]
    order = []
    while waiting:
        cell = ready.pop() if ready else min(waiting, key=lambda cell: cell.column)  # clusters can close a cycle
        del waiting[cell]
        order.append(cell)
        for source in sources[cell]:
            if source in waiting:
                source.column = min(source.column, cell.column - 1)
                waiting[source] -= 1
                if not waiting[source]:
                    ready.append(source)
    for cell in order:
        if sources[cell] and not targets[cell]:
            cell.column = max(source.column for source in sources[cell]) + 1


def _link(arrows: list[_Arrow], lanes: dict[Edge, list[_Cell]]) -> list[_Cell]:
    """Fill in each cell's neighbours. The long arrows from one cell share a lane, whose cells are returned."""

    def join(start: _Cell, start_depth: float, end: _Cell, end_depth: float, place: float) -> None:
        start.after.append(_Link(end, place, end_depth - start_depth))
        end.before.append(_Link(start, place, start_depth - end_depth))

    use_lanes = sum(end.column - start.column - 1 for *_, start, end in arrows) <= _LANE_BUDGET
    lane_from: dict[str, list[_Cell]] = defaultdict(list)
    arriving = Counter(arrow.end for arrow in arrows)
    for arrow in arrows:
        edge, source, start, end = arrow
        skipped, last = end.column - start.column - 1, start
        depth = -_LANE_ANCHOR if start.is_lane else _depth(source, start)
        if use_lanes and skipped > 0:
            lane = lane_from[edge[0]]
            while len(lane) < skipped:
                previous = lane[-1] if lane else start
                lane.append(_Cell(0, 0, is_lane=True, column=previous.column + 1))
                join(previous, depth if previous is start else -_LANE_ANCHOR, lane[-1], -_LANE_ANCHOR, 0.5)
            lanes[edge], last, depth = lane[:skipped], lane[skipped - 1], -_LANE_ANCHOR
        place = arrow.end_depth / end.height if end.children else (len(end.before) + 0.5) / arriving[end]
        join(last, depth, end, arrow.end_depth, place)
    return [cell for lane in lane_from.values() for cell in lane]


def _connected_parts(cells: list[_Cell]) -> list[list[_Cell]]:
    """Each part lists its cells depth first from its ends, ports in order: a good first order for the columns."""
    part_of: dict[_Cell, int] = {}
    parts: list[list[_Cell]] = []
    for first in cells:
        if first not in part_of:
            part_of[first], stack = len(parts), [first]
            while stack:
                cell = stack.pop()
                for neighbour, _, _ in cell.before + cell.after:
                    if neighbour not in part_of:
                        part_of[neighbour] = len(parts)
                        stack.append(neighbour)
            parts.append([])
    stack = [*cells, *(cell for cell in reversed(cells) if not cell.after)]
    while stack:
        cell = stack.pop()
        if cell in part_of:
            parts[part_of.pop(cell)].append(cell)
            stack += [link.cell for link in reversed(cell.before)]
    return parts


def _ordered_columns(part: list[_Cell]) -> list[list[_Cell]]:
    by_number: dict[int, list[_Cell]] = defaultdict(list)
    for cell in part:
        by_number[cell.column].append(cell)
    columns = [by_number[number] for number in sorted(by_number)]

    def sweep(columns: Iterable[list[_Cell]], wishes: Callable[[_Cell], list[float]]) -> None:
        for column in columns:
            if len(column) > 1:
                for cell in column:
                    if wished := wishes(cell):
                        cell.rank = sum(wished) / len(wished)
                column.sort(key=lambda cell: cell.rank)
            for rank, cell in enumerate(column):
                cell.rank = rank

    sweep(columns, lambda cell: [])
    for _ in range(2):
        sweep(columns, lambda cell: [link.cell.rank for link in cell.before])
        sweep(reversed(columns), lambda cell: [link.cell.rank + link.place - 0.5 for link in cell.after])
    return columns


def _assign_heights(columns: list[list[_Cell]]) -> None:
    def level_with(column: list[_Cell], neighbours: Callable[[_Cell], list[_Link]]) -> None:
        wished = []
        for cell in column:
            levels = sorted(link.cell.y + link.drop for link in neighbours(cell))
            wished.append(levels[len(levels) // 2] if levels else cell.y)
        _stack(column, wished)

    for _ in range(2):
        for column in reversed(columns):
            level_with(column, lambda cell: cell.after)
        for column in columns:
            level_with(column, lambda cell: cell.before or cell.after)
    for column in reversed(columns):
        level_with(column, lambda cell: [] if cell.before else cell.after)


def _stack(column: Sequence[_Cell], wished: Sequence[float]) -> None:
    """Set each `y` as near its wish as the order allows: runs that collide move as one, to their weighted mean."""
    offsets, runs = [0.0], list[tuple[float, float, int]]()  # runs: total wish, total weight, length
    for upper, lower in pairwise(column):
        offsets.append(offsets[-1] + upper.height + (LANE_GAP if upper.is_lane and lower.is_lane else ROW_GAP))
    for cell, wish, offset in zip(column, wished, offsets):
        # The main line stays straight; lanes and loose ends give way to it.
        weight = 1000.0 if cell.before and not cell.is_lane else 1.0
        total, length = (wish - offset) * weight, 1
        while runs and runs[-1][0] / runs[-1][1] > total / weight:
            above = runs.pop()
            total, weight, length = total + above[0], weight + above[1], length + above[2]
        runs.append((total, weight, length))
    tops = [total / weight for total, weight, length in runs for _ in range(length)]
    for cell, top, offset in zip(column, tops, offsets):
        cell.y = top + offset
