"""Adding nodes: by search, from the palette, at the end of a wire or in the middle of one."""

from functools import partial
from pathlib import Path
from typing import NamedTuple

from PySide6.QtCore import QMimeData

from ikun.gui.canvas.style import entry_style
from ikun.gui.canvas.view import GraphView
from ikun.gui.widgets.picker import Choice, Picker
from ikun.model.document.graph import Graph, Wire
from ikun.model.editing import catalogue, sample_inputs, wiring
from ikun.model.editing.arrange import keep_clear, make_room, move
from ikun.model.editing.catalogue import Entry
from ikun.model.editing.edit import position
from ikun.model.editing.faces import Faces
from ikun.model.editing.layout import CLUSTER_MARGIN, CLUSTER_TITLE, COLUMN_GAP, Point
from ikun.model.editing.settings import syntax_fault
from ikun.model.language.kinds import Sort

_MIME_TYPE = "application/x-ikun-entry"
SOCKET_DEPTH = 36  # of a typical first socket, so that a node lands with it near the pointer


class Place(NamedTuple):
    """Where a new node goes, and how it is wired."""

    point: Point
    source: str | None = None  # feeds it
    into: tuple[Wire, ...] = ()  # the ports that it feeds
    wanted: Sort | None = None  # what those take


def _key(entry: Entry) -> bytes:
    return ascii((entry.title, str(entry.section), entry.keywords)).encode()


def drag_data(entry: Entry) -> QMimeData:
    data = QMimeData()
    data.setData(_MIME_TYPE, _key(entry))
    return data


def dragged_entry(graph: Graph, data: QMimeData) -> Entry | None:
    key = data.data(_MIME_TYPE).data()
    return next((entry for entry in catalogue.entries(graph) if _key(entry) == key), None) if key else None


def fits(view: GraphView, entry: Entry, place: Place) -> bool:
    document = view.document
    if place.source and not entry.takes(document.sort_of(document.graph[place.source])):
        return False
    return place.wanted is None or entry.gives(place.wanted)


def search(view: GraphView, place: Place) -> Picker:
    def choice(entry: Entry) -> Choice:
        return Choice(
            entry.title,
            partial(add, view, entry, place),
            entry.section,
            entry_style(entry),
            entry.help,
            entry.keywords,
        )

    def typed(text: str) -> Choice | str:
        if entry := catalogue.from_text(text):
            return choice(entry) if fits(view, entry, place) else f"This {entry.section} cannot be wired here."
        return f"As an expression: {str(syntax_fault(text.strip())).removeprefix('line 1: ')}"

    choices = [choice(entry) for entry in catalogue.entries(view.document.graph) if fits(view, entry, place)]
    return Picker(view, "Search, or type an expression", choices, view.to_pixel(place.point).toPoint(), typed)


def _room_for_wires(graph: Graph, id: str, new: list[str]) -> float:
    """How far right a node must go to leave the column of the Symbols that it names."""
    faces = Faces(graph)
    rect, sources = faces.rect(graph[id]), (graph[each] for each in faces.sources(id) if each not in new)
    rects = [faces.rect(source) for source in sources if position(source)]
    ends = [each.right + COLUMN_GAP for each in rects if each.left < rect.right and rect.left < each.right]
    return max(ends, default=rect.left) - rect.left


def add(view: GraphView, entry: Entry, place: Place) -> None:
    document, graph, added, new = view.document, view.document.graph, "", list[str]()
    showed_all = view.shows_all()
    with document.edit(f"Add {entry.section if entry.section in ('Formula', 'Output') else entry.title}") as edit:
        point = place.point[0], place.point[1] - (SOCKET_DEPTH if place.source or place.into else 0)
        added, enters = catalogue.add(edit, entry, point, place.wanted or Sort.VALUE)
        new = [id for id, old in edit.before.items() if old is None and position(graph[id])]
        catalogue.import_calls(edit, enters)
        if place.source:
            catalogue.feed(edit, enters, place.source, document.sort_of(graph[place.source]))
        catalogue.wire_names(edit, enters)
        for wire in place.into:
            wiring.connect(edit, wire._replace(source=added))
        if place.source and place.into:
            make_room(edit, added, still=[id for id in new if id != added])
        else:
            if place.into:
                move(edit, new, point[0] - Faces(graph).rect(graph[added]).right, 0)
            else:
                move(edit, new, _room_for_wires(graph, enters, new), 0)
            keep_clear(edit, new, margin=CLUSTER_MARGIN + CLUSTER_TITLE if Faces(graph).loop(graph[added]) else 0)
    document.reveal(new)
    document.select([added])
    view.show_all_if_it_fits(may_shrink=showed_all)


def add_sample(view: GraphView, file: Path, point: Point) -> None:
    """A file that is dropped on an input becomes its sample. Anywhere else, it makes a new input."""
    box = view.drawing.hit(point, view.zoom).box
    if box and box.node.kind == "Symbol" and box.node.data.get("type"):
        made = view.document.make("Change a sample input", partial(sample_inputs.set_sample, id=box.id, file=file))
    else:
        made = view.document.make("Add Input", partial(sample_inputs.add_input, file=file, point=point))
    view.document.reveal([made] if made else view.document.selection)
