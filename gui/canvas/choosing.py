"""Commands that pick from a list: what the pointer does with wires and nodes, for the keyboard."""

from functools import partial

import networkx as nx

from ikun.gui.canvas.boxes import Cable
from ikun.gui.canvas.canvas import Canvas
from ikun.gui.canvas.operations import only_box
from ikun.gui.canvas.style import node_style
from ikun.gui.help import problem_text
from ikun.gui.widgets.picker import Choice, Picker
from ikun.model.document.graph import Wire
from ikun.model.editing import wiring
from ikun.model.editing.edit import drawn_in, has_box, level_of, text_of
from ikun.model.editing.faces import Faces
from ikun.model.editing.routing import curve_points


def _pick(canvas: Canvas, prompt: str, choices: list[Choice], when_none: str) -> None:
    if choices:
        Picker(canvas, prompt, choices)
    else:
        canvas.say(when_none)


def find(canvas: Canvas) -> None:
    """Searches titles, kinds, ids, settings and comments, in groups too, and the frames in view."""
    document, graph, faces, choices = canvas.document, canvas.document.graph, Faces(canvas.document.graph), []
    for node in sorted(graph.nodes(), key=lambda node: node.id not in canvas.drawing.boxes):
        if has_box(graph, node):
            face = canvas.drawing.boxes[node.id].face if node.id in canvas.drawing.boxes else faces.of(node)
            texts = " ".join(filter(None, [*(row.text for row in face.rows), text_of(node, "comment")]))
            group = level_of(graph, node)
            detail = f"in {text_of(graph[group], 'name')}" if group else document.types.get(node.id, "")
            reveal = partial(document.reveal, [node.id])
            choices.append(
                Choice(face.title, reveal, detail[:28], node_style(node), texts, f"{node.id} {node.kind} {texts}")
            )
    for frame in canvas.drawing.frames:
        title, _, comment = frame.text.partition("\n")
        choices.append(
            Choice(title, partial(_show_frame, canvas, frame.index), "frame", (frame.colour, "frame"), comment)
        )
    _pick(canvas, "Find a node", choices, "The graph is empty")


def _show_frame(canvas: Canvas, index: int) -> None:
    canvas.document.select((), [index])
    canvas.frame_selection()


def connect(canvas: Canvas) -> None:
    """Offers every port that the selected node's value fits: the free ones first, and the nearest first."""
    if (source := only_box(canvas)) is None:
        return
    document = canvas.document
    sort, upstream = document.sort_of(source.node), nx.ancestors(document.graph.dag, source.id) | {source.id}

    def wire_up(wire: Wire) -> None:
        with document.edit("Connect") as edit:
            wiring.connect(edit, wire)

    ranked = []
    for box in canvas.drawing.boxes.values():
        for row in box.face.rows:
            if (
                row.port
                and row.owner not in upstream
                and box is not source
                and row.port.accepts & sort
                and row.source != source.id
            ):
                title = f"{box.face.title} {row.label or f'{row.port.name} (another)'}"
                run = partial(wire_up, row.wire_from(source.id))
                distance = abs(box.rect.left - source.rect.right) + abs(box.rect.top - source.rect.top)
                detail = "in use" if row.source or row.text else document.types.get(box.id, "")[:28]
                ranked.append(
                    (
                        (bool(row.source or row.text), distance),
                        Choice(title, run, detail, node_style(box.node), "", box.id),
                    )
                )
    ranked.sort(key=lambda pair: pair[0])
    _pick(canvas, f"Connect {source.face.title} to", [choice for _, choice in ranked], "No port takes this value")


def pick_wire(canvas: Canvas, rerouting: bool) -> None:
    """Offers the selection's wires: to cut one, or to give it a reroute or take its reroutes away."""

    def act(cable: Cable) -> None:
        with canvas.document.edit("Reroute" if rerouting else "Disconnect") as edit:
            if rerouting:
                curve = curve_points(cable.points)
                wiring.set_reroutes(edit, cable.wire, [] if cable.bends else [curve[len(curve) // 2]])
            else:
                wiring.disconnect(edit, [cable.wire])

    boxes = canvas.drawing.selected_boxes()
    cables = dict.fromkeys(c for box in boxes for c in (*box.cables_in, *sorted(box.cables_out, key=lambda c: c.wire)))
    titles = {cable: f"{cable.source.face.title} → {cable.target.face.title} {cable.row.label}" for cable in cables}
    choices = [Choice(title, partial(act, cable), "", node_style(cable.source.node)) for cable, title in titles.items()]
    _pick(canvas, "Add or remove a reroute on" if rerouting else "Disconnect", choices, "Select a node that has wires")


def mend(canvas: Canvas) -> None:
    document, graph = canvas.document, canvas.document.graph

    def is_elsewhere(id: str | None) -> bool:
        return id is None or id not in graph or drawn_in(graph, id) not in document.selection

    choices = [
        Choice(
            fix.title,
            partial(document.mend, fix),
            problem.title or "",
            ("accent", "wand-sparkles"),
            problem_text(problem),
        )
        for problem in sorted(document.problems_by_severity(), key=lambda problem: is_elsewhere(problem.node))
        for fix in problem.fixes
    ]
    _pick(canvas, "Mend", choices, "No problem has a mend to offer")
