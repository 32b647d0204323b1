"""What the menus' commands do to the canvas's selection."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import networkx as nx
from PySide6.QtGui import QGuiApplication

from ikun.gui import help
from ikun.gui.canvas import adding
from ikun.gui.canvas.boxes import Box
from ikun.gui.canvas.canvas import Canvas
from ikun.gui.canvas.editors import is_editable
from ikun.gui.canvas.geometry import FEW_NODES
from ikun.model.document.file import dumps, loads
from ikun.model.editing import arrange, clipboard, formulas, frames, groups, library, loop_edits, wiring
from ikun.model.editing.edit import Edit, Rect, around, drawn_in, with_preview
from ikun.model.editing.faces import shows_thumbnail
from ikun.model.editing.layout import COLUMN_GAP
from ikun.model.errors import GraphError
from ikun.model.importing.source import is_importable
from ikun.model.language.kinds import Sort

_NUDGE = 12


def only_box(canvas: Canvas) -> Box | None:
    boxes = canvas.drawing.selected_boxes()
    if len(boxes) != 1:
        canvas.say("Select one node first")
    return boxes[0] if len(boxes) == 1 else None


def add_node(canvas: Canvas) -> None:
    adding.search(canvas, adding.Place(canvas.pointer()))


def add_after(canvas: Canvas, inserting: bool) -> None:
    """The new node takes the selected one's value; when `inserting`, it also takes over that node's wires."""
    if box := only_box(canvas):
        cables = list(box.cables_out) if inserting else []
        wanted: Sort | None = cables[0].row.port.accepts if cables and cables[0].row.port else None
        point = box.rect.right + COLUMN_GAP, box.rect.top + adding.SOCKET_DEPTH
        adding.search(canvas, adding.Place(point, box.id, tuple(sorted(cable.wire for cable in cables)), wanted))


def delete(canvas: Canvas, reconnect: bool = False, title: str = "Delete") -> None:
    document = canvas.document
    with document.edit(title) as edit:
        frames.remove_frames(edit, document.selected_frames)
        wiring.delete(edit, document.selection, reconnect)


def clear(canvas: Canvas) -> None:
    with canvas.document.edit("Clear") as edit:
        edit.apply(dict.fromkeys(edit.graph))
        edit.set_data(frames=None)


def copy(canvas: Canvas) -> None:
    ids, held = canvas.drawing.carried()
    if ids or held:
        fragment = clipboard.copy(canvas.document.graph, ids, canvas.document.level, [frame.index for frame in held])
        QGuiApplication.clipboard().setText(dumps(fragment))


def cut(canvas: Canvas) -> None:
    ids, held = canvas.drawing.carried()
    copy(canvas)
    canvas.document.select(ids - {canvas.document.level}, (frame.index for frame in held))
    delete(canvas, title="Cut")


def paste(canvas: Canvas) -> None:
    document = canvas.document
    try:
        fragment = loads(text := QGuiApplication.clipboard().text())
    except GraphError as error:
        if is_importable(text):
            canvas.code_pasted.emit()
        else:
            canvas.say(f"The clipboard holds no nodes, and no Python function: {error}")
        return
    if pasted := document.make("Paste", lambda edit: clipboard.paste(edit, fragment, canvas.pointer())):
        renamed, added = pasted
        document.select(filter(canvas.drawing.boxes.__contains__, renamed.values()), added)
        canvas.reveal_selection()


def duplicate(canvas: Canvas) -> None:
    ids, held = canvas.drawing.carried()
    if rects := [canvas.drawing.boxes[id].rect for id in ids] + [frame.rect for frame in held]:
        area = around(rects)
        drop = arrange.free_shift([area], [area, *(box.rect for box in canvas.drawing.boxes.values())])
        indices, corner = [frame.index for frame in held], (area.left, area.top + drop)
        if copies := canvas.document.make("Duplicate", lambda edit: clipboard.duplicate(edit, ids, indices, corner)):
            canvas.document.select(*copies)
            canvas.reveal_selection()


def select_all(canvas: Canvas) -> None:
    canvas.document.select(canvas.drawing.boxes, (frame.index for frame in canvas.drawing.frames))


def select_linked(canvas: Canvas, upstream: bool) -> None:
    dag = canvas.document.graph.dag
    layers = nx.bfs_layers(dag.reverse(copy=False) if upstream else dag, list(canvas.document.selection))
    canvas.document.select(id for layer in layers for id in layer if id in canvas.drawing.boxes)


def walk(canvas: Canvas, dx: int, dy: int, extending: bool = False) -> None:
    """Selects the nearest node in a direction; sideways, a wired neighbour comes first."""
    selected, boxes = canvas.drawing.selected_boxes(), list(canvas.drawing.boxes.values())
    if selected:
        start = max(selected, key=lambda box: box.rect.left * dx + box.rect.top * dy)
        wired = [c.source for c in start.cables_in] if dx < 0 else [c.target for c in start.cables_out] if dx else []
        (x, y), slant = start.rect[:2], 3
        boxes = wired or [box for box in boxes if (box.rect.left - x) * dx + (box.rect.top - y) * dy > 1]
    else:
        (x, y), slant = canvas.centre(), 1

    def distance(box: Box) -> tuple[float, str]:
        return math.hypot((box.rect.left - x) * (slant if dy else 1), (box.rect.top - y) * (slant if dx else 1)), box.id

    if boxes:
        canvas.document.reveal([min(boxes, key=distance).id, *(canvas.document.selection if extending else ())])


def nudge(canvas: Canvas, dx: int, dy: int) -> None:
    ids, held = canvas.drawing.carried()
    with canvas.document.edit("Move", merge=("nudge", frozenset(ids))) as edit:
        arrange.move(edit, ids, dx * _NUDGE, dy * _NUDGE)
        for frame in held:
            frames.put_frame(edit, replace(frame, rect=frame.rect.moved(dx * _NUDGE, dy * _NUDGE)))


def lay_out(canvas: Canvas) -> None:
    document, carried = canvas.document, canvas.drawing.carried()[0]
    ids = frozenset(carried if len(carried) > 1 else ())
    if len(ids or canvas.drawing.boxes) > FEW_NODES:
        canvas.say("Laying out…")
        document.layout_wanted.emit(ids)
        return
    with document.edit("Lay Out") as edit:
        arrange.tidy(edit, ids)
    document.laid_out.emit(ids)


def toggle_thumbnails(canvas: Canvas) -> None:
    nodes = [box.node for box in canvas.drawing.selected_boxes()]
    is_wanted = None if all(map(shows_thumbnail, nodes)) else True
    with canvas.document.edit("Toggle Thumbnails") as edit:
        edit.put(*(with_preview(node, thumbnail=is_wanted) for node in nodes))
        for node in nodes if is_wanted and len(nodes) <= FEW_NODES else ():
            arrange.give_way(edit, node.id)
    canvas.reveal_selection()


def add_frame(canvas: Canvas) -> None:
    document, (x, y) = canvas.document, canvas.pointer()
    parts = [box.rect for box in canvas.drawing.selected_boxes()] + [
        frame.rect for frame in canvas.drawing.selected_frames()
    ]
    parts += [rect for zone, rect in canvas.drawing.zones() if zone.members <= document.selection]
    rect = frames.frame_around("Comment", around(parts)) if parts else Rect(x, y, x + 300, y + 160)
    with document.edit("Add Frame") as edit:
        index = frames.add_frame(edit, frames.Frame(0, "Comment", rect), document.level)
    document.select((), [index])
    canvas.editors.edit_frame(canvas.drawing.frames[-1])


def toggle(canvas: Canvas, key: str) -> None:
    nodes = [box.node for box in canvas.drawing.selected_boxes()]
    value = None if all(node.data.get(key) is True for node in nodes) else True
    canvas.document.apply(f"Toggle {key}", {node.id: node.with_data(**{key: value}) for node in nodes})


def rename(canvas: Canvas) -> None:
    if not canvas.document.selection and canvas.drawing.selected_frames():
        canvas.editors.edit_frame(canvas.drawing.selected_frames()[0])
    elif box := only_box(canvas):
        canvas.editors.edit_title(box)


def edit_or_enter(canvas: Canvas) -> None:
    if not canvas.document.selection and canvas.drawing.selected_frames():
        rename(canvas)
    elif box := only_box(canvas):
        has_field = library.called_function(canvas.document.graph, box.node) and any(map(is_editable, box.face.rows))
        if has_field or not canvas.open_box(box):
            canvas.editors.edit_first(box)


def leave_group(canvas: Canvas) -> None:
    if len(canvas.document.trail) > bool(canvas.document.locked):  # a library's function is all that its tab shows
        canvas.document.go_to(canvas.document.trail[:-1])


def open_function(canvas: Canvas) -> None:
    if box := only_box(canvas):
        canvas.function_requested.emit(box.id)


def copy_function_in(canvas: Canvas) -> None:
    document = canvas.document
    if (box := only_box(canvas)) and (module := document.make("Copy In", partial(library.copy_in, id=box.id))):
        document.go_to((*document.trail, module))


def toggle_loop_nodes(canvas: Canvas) -> None:
    _transform(
        canvas, "Show or Hide a Loop's Nodes", lambda edit: loop_edits.toggle_parts(edit, canvas.document.selection)
    )


def add_reg(canvas: Canvas) -> None:
    if box := only_box(canvas):
        _transform(canvas, "Carry Another Value", lambda edit: [loop_edits.add_reg(edit, box.id)])


def _transform(canvas: Canvas, title: str, change: Callable[[Edit], list[str]]) -> None:
    """Makes an edit, and selects the nodes that it returns."""
    if made := canvas.document.make(title, change):
        canvas.document.reveal(made)


def group(canvas: Canvas) -> None:
    _transform(canvas, "Group", lambda edit: [groups.group(edit, canvas.document.selection)])


def ungroup(canvas: Canvas) -> None:
    if box := only_box(canvas):
        _transform(canvas, "Ungroup", lambda edit: groups.ungroup(edit, box.id))


def expand_formula(canvas: Canvas) -> None:
    if box := only_box(canvas):
        _transform(canvas, "Expand to Nodes", lambda edit: formulas.expand(edit, box.id))


def collapse_to_formula(canvas: Canvas) -> None:
    _transform(canvas, "Collapse to Formula", lambda edit: formulas.collapse(edit, canvas.document.selection))


def next_problem(canvas: Canvas) -> None:
    document = canvas.document
    nodes = (problem.node for problem in document.problems_by_severity())
    ids = list(dict.fromkeys(drawn_in(document.graph, id) for id in nodes if id is not None and id in document.graph))
    if ids:
        current = next((number for number, id in enumerate(ids) if id in document.selection), -1)
        document.reveal([id := ids[(current + 1) % len(ids)]])
        canvas.say("\n".join(map(help.problem_text, document.problems_on(id)[:3])))


def show_help(canvas: Canvas) -> None:
    if box := only_box(canvas):
        help.show_page(canvas, box.face.title, help.node_page(canvas.document.graph, box.node))
