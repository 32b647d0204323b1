"""Comment frames: titled rectangles behind the nodes, kept in the file's "frames" list."""

import textwrap
from dataclasses import dataclass
from typing import Any

from ikun.model.document.graph import Graph
from ikun.model.editing.edit import Edit, Level, Rect, numbers
from ikun.model.editing.layout import CLUSTER_MARGIN

COLOURS = ("grey", "blue", "teal", "green", "yellow", "orange", "red", "pink", "violet")
TITLE_HEIGHT, LINE_HEIGHT = 26.0, 16.0
_CHARACTER_WIDTH = 6.7


@dataclass(frozen=True)
class Frame:
    index: int  # its place in the file's list
    text: str  # the first line is the title
    rect: Rect
    colour: str = "grey"


def heading_height(text: str, width: float) -> float:
    """The room that a frame's title and wrapped comment take."""
    columns = max(8, int((width - 2 * CLUSTER_MARGIN) / _CHARACTER_WIDTH))
    return TITLE_HEIGHT + LINE_HEIGHT * sum(len(textwrap.wrap(line, columns)) or 1 for line in text.splitlines()[1:])


def text_area(frame: Frame) -> Rect:
    left, top, right, _ = frame.rect
    longest = _CHARACTER_WIDTH * max(map(len, frame.text.split("\n")))
    return Rect(left + 8, top + 6, min(right, left + 30 + longest), top + heading_height(frame.text, right - left) + 2)


def frame_around(text: str, contents: Rect, least_width: float = 0.0) -> Rect:
    rect = contents.grown(CLUSTER_MARGIN)
    rect = rect._replace(right=max(rect.right, rect.left + least_width))
    return rect.grown(0, heading_height(text, rect.right - rect.left))


def entries(graph: Graph) -> list[Any]:
    given = graph.data.get("frames")
    return list(given) if isinstance(given, list) else []


def frames_at(graph: Graph, level: Level) -> list[Frame]:
    frames = []
    for index, entry in enumerate(entries(graph)):
        if isinstance(entry, dict) and entry.get("group") == level and (sides := numbers(entry.get("rect"), 4)):
            x, y, width, height = sides
            colour = entry["colour"] if entry.get("colour") in COLOURS else "grey"
            frames.append(Frame(index, str(entry.get("text", "")), Rect(x, y, x + width, y + height), colour))
    return frames


def _fields(frame: Frame) -> dict[str, Any]:
    left, top, right, bottom = map(round, frame.rect)
    return {"text": frame.text, "rect": [left, top, right - left, bottom - top], "colour": frame.colour}


def add_frame(edit: Edit, frame: Frame, level: Level) -> int:
    """Appends the frame, whatever its index was, and returns its new one."""
    frames = [*entries(edit.graph), _fields(frame) | ({} if level is None else {"group": level})]
    edit.set_data(frames=frames)
    return len(frames) - 1


def put_frame(edit: Edit, frame: Frame) -> None:
    frames = entries(edit.graph)
    frames[frame.index] = frames[frame.index] | _fields(frame)
    edit.set_data(frames=frames)


def remove_frames(edit: Edit, indices: frozenset[int]) -> None:
    if indices:
        edit.set_data(frames=[entry for index, entry in enumerate(entries(edit.graph)) if index not in indices] or None)
