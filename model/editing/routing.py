"""The curve of a wire, and reroutes that take it round what is in its way."""

from collections.abc import Sequence
from itertools import pairwise

from ikun.model.editing.edit import Rect, around
from ikun.model.editing.layout import Point

_CLEARANCE, _LANE = 9.0, 9.0
_MOST_TRIED = 8


def handle_length(start: Point, end: Point) -> float:
    """How far a wire runs level before it turns: the reach of its Bézier handles."""
    run, rise = end[0] - start[0], abs(end[1] - start[1])
    return max(run / 2, min(rise / 3, 28.0)) if run >= 0 else min(40 - run / 3, 130.0)


def curve_points(points: Sequence[Point], steps: int = 24) -> list[Point]:
    found = []
    for (x0, y0), (x1, y1) in pairwise(points):
        reach = handle_length((x0, y0), (x1, y1))
        for step in range(steps + 1):
            t, s = step / steps, 1 - step / steps
            share = t * t * (3 - 2 * t)
            found.append((x0 + (x1 - x0) * share + 3 * reach * s * t * (s - t), y0 + (y1 - y0) * share))
    return found


def _crossed(points: Sequence[Point], obstacles: Sequence[Rect]) -> list[Rect]:
    curve = curve_points(points)
    span = around(Rect(x, y, x, y) for x, y in curve).grown(1)
    near = (rect for rect in obstacles if rect.meets(span))
    return [r for r in near if any(r.left < x < r.right and r.top < y < r.bottom for x, y in curve)]


class Router:
    """Routes wires one after another. Those from one source may share a lane; others keep apart."""

    def __init__(self, obstacles: Sequence[Rect]) -> None:
        self._obstacles = [Rect(rect.left + 2, rect.top - 3, rect.right - 2, rect.bottom + 3) for rect in obstacles]
        self._lanes: list[tuple[Point, Rect]] = []

    def route(self, start: Point, end: Point) -> list[Point]:
        """No points if the plain curve is clear, or else one level stretch above or below the obstacles."""
        between = [rect for rect in self._obstacles if rect.right > start[0] + 4 and rect.left < end[0] - 4]
        crossed = _crossed([start, end], between)
        if not crossed:
            return []
        inner = [rect for rect in between if rect.left > start[0] and rect.right < end[0]] or crossed
        block = around(inner)
        left, right = max(block.left, start[0] + 30), min(block.right, end[0] - 30)

        def is_clear(y: float) -> bool:
            lane = Rect(left, y - 1, right, y + 1)
            taken = (rect for source, rect in self._lanes if source != start)
            return not any(lane.meets(rect) for rect in (*between, *taken))

        def detour(y: float) -> float:
            is_shared = any(source == start and rect.top < y < rect.bottom for source, rect in self._lanes)
            return abs(y - start[1]) + abs(y - end[1]) + 0.1 * min(abs(y - start[1]), abs(y - end[1])) - 60 * is_shared

        steps = [_CLEARANCE + _LANE * number for number in range(3)]
        levels = {
            start[1],
            end[1],
            *(y for rect in between for step in steps for y in (rect.top - step + 3, rect.bottom + step - 3)),
        }

        def cost(points: list[Point]) -> float:
            way = [start, *points, end]
            steepness = sum((b[1] - a[1]) ** 2 / max(b[0] - a[0], 10) for a, b in pairwise(way))
            length = detour(points[0][1]) if points else 0
            return 2000 * len(_crossed(way, between)) + length + 25 * len(points) + steepness / 4

        tried = sorted(filter(is_clear, sorted(levels)), key=detour)[:_MOST_TRIED] if left < right else []
        ways = (way for y in tried for way in ([(left, y)], [(right, y)], [(left, y), (right, y)]))
        best = min([[], *ways], key=cost)
        if best:
            self._lanes.append((start, Rect(left, best[0][1] - _LANE + 2, right, best[0][1] + _LANE - 2)))
        return best
