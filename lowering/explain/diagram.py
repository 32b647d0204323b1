"""Boxes, arrows and groups, laid out and ready to draw."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from ikun.lowering.explain.listing import NO_ORIGINS, Origins
from ikun.model.editing.layout import Cluster, Point, layout

Kind = Literal["input", "output", "array", "loop", "operation", "check", "mark", "kernel"]
Mark = Literal["", "added", "removed", "merged", "rewritten"]

LETTER_WIDTH, PADDING, LINE_HEIGHT = 6.7, 6.0, 13.0
GROUP_MARGIN, GROUP_TITLE = 9.0, 15.0
MOST_BOXES = 300
_LONGEST_TEXT = 26


@dataclass
class Box:
    key: str  # the same in the diagram of the next step, if the box lives on
    kind: Kind
    title: str
    detail: str = ""
    origins: Origins = NO_ORIGINS
    sources: list[str] = field(default_factory=list)
    group: str = ""
    mark: Mark = ""
    x: float = 0.0
    y: float = 0.0

    @cached_property
    def lines(self) -> list[str]:
        texts = (self.title, self.detail) if self.detail else (self.title,)
        return [text if len(text) <= _LONGEST_TEXT else f"{text[: _LONGEST_TEXT - 1]}…" for text in texts]

    @cached_property
    def size(self) -> tuple[float, float]:
        lines = self.lines
        return max(2, *map(len, lines)) * LETTER_WIDTH + 2 * PADDING, len(lines) * LINE_HEIGHT + PADDING


@dataclass(frozen=True)
class Diagram:
    boxes: Sequence[Box] = ()
    groups: dict[str, str] = field(default_factory=dict)  # the title of each
    lanes: dict[tuple[str, str], list[Point]] = field(default_factory=dict)  # the way of an arrow that skips columns
    note: str = ""  # what was left out
    unfolded: "Diagram | None" = None  # the same with those parts, which a click on the note shows


def laid_out(boxes: Sequence[Box], groups: dict[str, str], note: str = "") -> Diagram:
    keys = {box.key for box in boxes}
    members: dict[str, list[str]] = {}
    for box in boxes:
        box.sources = [source for source in box.sources if source in keys]
        members.setdefault(box.group, []).append(box.key)
    groups = {key: title for key, title in groups.items() if key in members}
    clusters = [Cluster(members[key], GROUP_TITLE, len(title) * LETTER_WIDTH + 26) for key, title in groups.items()]
    arrows = [(source, box.key) for box in boxes for source in box.sources]
    # Every box is given the tallest's room, so that a chain runs through their middles.
    tallest = max((box.size[1] for box in boxes), default=0)
    placed = layout({box.key: (box.size[0], tallest) for box in boxes}, arrows, clusters, column_gap=16)
    for box in boxes:
        box.x, top = placed.positions[box.key]
        box.y = top + (tallest - box.size[1]) / 2
    return Diagram(boxes, groups, placed.lanes, note)
