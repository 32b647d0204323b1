"""Automatic layout of boxes and arrows, in columns from left to right.

Columns come from the longest path, the order in each from barycentre sweeps, and heights from pulling each box level
with its neighbours. A cluster is laid out alone and then placed as one box, so that no stranger lands inside it.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

Point = tuple[float, float]
Edge = tuple[str, str]

COLUMN_GAP, ROW_GAP, LANE_GAP = 44.0, 22.0, 12.0
CLUSTER_MARGIN, CLUSTER_TITLE = 14.0, 16.0
_LANE_BUDGET = 4000  # beyond this many cells, long arrows get no lane of their own
_LANE_ANCHOR = 34.0  # a lane runs level with the point this far below a box's top


@dataclass(frozen=True)
class Cluster:
    members: Collection[str]
    title_height: float = CLUSTER_TITLE
    least_width: float = 0.0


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
    is_lane: bool = False
    anchor: float = 0.0  # from its top to the level that it shares with its neighbours
    column: int = 0
    rank: float = 0.0
    x: float = 0.0
    y: float = 0.0
    before: list[tuple["_Cell", float]] = field(default_factory=list)  # with the port's place, 0 to 1
    after: list[tuple["_Cell", float]] = field(default_factory=list)


def layout(
    sizes: Mapping[str, tuple[float, float]],
    edges: Iterable[Edge],
    clusters: Iterable[Cluster] = (),
    column_gap: float = COLUMN_GAP,
) -> Layout:
    """Place the boxes of `sizes`. List the `edges` (source, target) into one box in the order of its ports."""
    cells = {name: _Cell(width, height) for name, (width, height) in sizes.items()}
    groups = _nest(cells, clusters)
    arrows: dict[_Cell | None, list[tuple[_Cell, _Cell, Edge]]] = defaultdict(list)
    for source, target in dict.fromkeys(edges):
        if source != target:
            start, end = _siblings(cells[source], cells[target])
            arrows[start.parent].append((start, end, (source, target)))

    lanes: dict[Edge, list[_Cell]] = {}
    for group, cluster in groups.items():
        width, height = _arrange(group.children, arrows[group], lanes, column_gap)
        for child in group.children:
            child.x += CLUSTER_MARGIN
            child.y += CLUSTER_MARGIN + cluster.title_height
        group.width = max(width + 2 * CLUSTER_MARGIN, cluster.least_width)
        group.height = height + 2 * CLUSTER_MARGIN + cluster.title_height
        last = max(group.children, key=lambda child: child.x)
        group.anchor = last.y + last.anchor
    top = [cell for cell in (*cells.values(), *groups) if cell.parent is None]
    _arrange(top, arrows[None], lanes, column_gap)
    for group in reversed(groups):
        for child in group.children:
            child.x += group.x
            child.y += group.y
    return Layout(
        {name: (round(cell.x), round(cell.y)) for name, cell in cells.items()},
        {edge: [(round(x), round(c.y)) for c in lane for x in (c.x, c.x + c.width)] for edge, lane in lanes.items()},
    )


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
        for name in sorted(cluster.members):
            counts[_ancestry(cells[name])[-1]] += 1
        children = [cell for cell, count in counts.items() if count == weight.get(cell, 1)]
        if children:
            group = _Cell(0, 0, children=children)
            groups[group], weight[group] = cluster, sum(counts[child] for child in children)
            for child in children:
                child.parent = group
    return groups


def _siblings(first: _Cell, second: _Cell) -> tuple[_Cell, _Cell]:
    """The two cells, or the clusters that hold them, at the depth where they part."""
    if first.parent is second.parent:
        return first, second
    return next(pair for pair in zip(_ancestry(first)[::-1], _ancestry(second)[::-1]) if pair[0] is not pair[1])


def _arrange(
    cells: list[_Cell], arrows: list[tuple[_Cell, _Cell, Edge]], lanes: dict[Edge, list[_Cell]], column_gap: float
) -> tuple[float, float]:
    """Place sibling cells, each connected part below the last; lane cells join `cells`. Returns the extent."""
    sources: dict[_Cell, list[_Cell]] = {cell: [] for cell in cells}
    targets: dict[_Cell, list[_Cell]] = {cell: [] for cell in cells}
    for start, end, _ in arrows:
        sources[end].append(start)
        targets[start].append(end)
    _assign_columns(cells, sources, targets)
    cells += _link(arrows, sources, lanes)

    width = top = 0.0
    for part in _connected_parts(cells):
        columns = _ordered_columns(part)
        _assign_heights(columns)
        shift, x = top - min(cell.y for cell in part), 0.0
        for column in columns:
            column_width = max(cell.width for cell in column)
            for cell in column:
                if cell.is_lane:
                    cell.width = column_width
                # Boxes that start a chain stand close to their users.
                cell.x = x + (0 if cell.before else column_width - cell.width)
                cell.y += shift
            x += column_width + column_gap
        width, top = max(width, x - column_gap), max(cell.y + cell.height for cell in part) + 2 * ROW_GAP
    return width, top - 2 * ROW_GAP


def _assign_columns(cells: list[_Cell], sources: dict[_Cell, list[_Cell]], targets: dict[_Cell, list[_Cell]]) -> None:
    """Each cell stands as far right as its users allow."""
    waiting = {cell: len(targets[cell]) for cell in cells}
    ready = [cell for cell in cells if not waiting[cell]]
    order = []
    while waiting:
        cell = ready.pop() if ready else next(iter(waiting))  # clusters can close a cycle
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


def _link(
    arrows: list[tuple[_Cell, _Cell, Edge]], sources: dict[_Cell, list[_Cell]], lanes: dict[Edge, list[_Cell]]
) -> list[_Cell]:
    """Fill in each cell's neighbours. The long arrows from one cell share a lane, whose cells are returned."""

    def join(start: _Cell, end: _Cell, place: float) -> None:
        start.after.append((end, place))
        end.before.append((start, place))

    use_lanes = sum(end.column - start.column - 1 for start, end, _ in arrows) <= _LANE_BUDGET
    lane_from: dict[str, list[_Cell]] = defaultdict(list)
    for start, end, edge in arrows:
        skipped, last = end.column - start.column - 1, start
        if use_lanes and skipped > 0:
            lane = lane_from[edge[0]]
            while len(lane) < skipped:
                previous = lane[-1] if lane else start
                lane.append(_Cell(0, 0, is_lane=True, anchor=-_LANE_ANCHOR, column=previous.column + 1))
                join(previous, lane[-1], 0.5)
            lanes[edge], last = lane[:skipped], lane[skipped - 1]
        join(last, end, (len(end.before) + 0.5) / len(sources[end]))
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
                for neighbour, _ in cell.before + cell.after:
                    if neighbour not in part_of:
                        part_of[neighbour] = len(parts)
                        stack.append(neighbour)
            parts.append([])
    stack = [*cells, *(cell for cell in reversed(cells) if not cell.after)]
    while stack:
        cell = stack.pop()
        if cell in part_of:
            parts[part_of.pop(cell)].append(cell)
            stack += [source for source, _ in reversed(cell.before)]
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
        sweep(columns, lambda cell: [source.rank for source, _ in cell.before])
        sweep(reversed(columns), lambda cell: [target.rank + place - 0.5 for target, place in cell.after])
    return columns


def _assign_heights(columns: list[list[_Cell]]) -> None:
    def level_with(column: list[_Cell], neighbours: Callable[[_Cell], list[tuple[_Cell, float]]]) -> None:
        wished = []
        for cell in column:
            levels = sorted(other.y + other.anchor for other, _ in neighbours(cell))
            wished.append(levels[len(levels) // 2] - cell.anchor if levels else cell.y)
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
