"""What a node's box shows, and its size. No font is measured, so a graph lies the same on every screen."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from functools import cached_property, lru_cache
from typing import NamedTuple
from unicodedata import east_asian_width

from ikun.model.document.graph import Graph, Node, Wire
from ikun.model.document.type_variables import choices
from ikun.model.editing.definitions import Definitions, called_import
from ikun.model.editing.edit import Rect, drawn_in, is_inline, parameters, position, preview_of, text_of
from ikun.model.editing.loop_parts import LOOP_KINDS, PART_PORTS, argument_ports, function_port
from ikun.model.editing.loops import Loop, find_loops
from ikun.model.editing.settings import inline_text, setting_text
from ikun.model.language.kinds import KINDS, Family, Form, Port, Setting, Sort
from ikun.model.samples.recipes import inputs_of

HEADER, ROW, SPARE_ROW, CODE_LINE = 24, 20, 13, 15
LEAST_WIDTH, MOST_WIDTH = 104, 280
CODE_COLUMNS, CODE_LINES = 60, 24
THUMBNAIL_WIDTH, THUMBNAIL_HEIGHT = 148, 112
CODE_WIDTH = 6.7  # of a character
WIDEST = 28 + CODE_WIDTH * CODE_COLUMNS
_IN_LOOPS = frozenset({*LOOP_KINDS, *PART_PORTS, "Symbol", "Reg"})
_WORD = re.compile(r"[^ ,(]+[,(]? *|[,(] *| +")
NAMED_BY = {"Symbol": "name", "Export": "name", "Module": "name", "Extension": "name"}  # the setting in the header


class Role(Enum):
    OUTPUT = auto()
    SETTING = auto()
    CODE = auto()
    PORT = auto()
    SPARE = auto()  # where a list port grows
    THUMBNAIL = auto()


class Row(NamedTuple):
    role: Role
    top: int
    height: int
    label: str = ""
    text: str = ""  # a setting's value, or what is typed into a port
    setting: Setting | None = None
    port: Port | None = None
    position: int = 0
    source: str | None = None  # of the wire that ends here; None if `text` stands for it
    owner: str = ""  # the node whose port this is: in a loop, not always the one whose box shows it

    def wire_from(self, source: str) -> Wire:
        assert self.port is not None
        return Wire(source, self.owner, self.port.name, self.position)

    @property
    def middle(self) -> float:
        return self.top + self.height / 2


class Face(NamedTuple):
    title: str
    badge: str
    family: Family | None  # None: a kind that this release does not know
    width: int
    height: int
    rows: tuple[Row, ...]
    output: float  # how far down the output socket is
    collapsed: bool = False

    def rect(self, x: float, y: float) -> Rect:
        return Rect(x, y, x + self.width, y + self.height)


class _Socket(NamedTuple):
    node: Node
    port: Port
    place: int
    label: str  # none: where a list grows


class Faces:
    """Makes the faces of a graph's nodes. Make a new one after an edit."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.definitions = Definitions(graph)

    @cached_property
    def loops(self) -> dict[str, Loop]:
        return find_loops(self.graph)

    @cached_property
    def sizes(self) -> frozenset[str]:
        """The names of the sizes and of the type variables. A Formula reads those without a port."""
        inputs = inputs_of(self.graph)
        sizes = (name for each in inputs.values() for name in each.type.size_names())
        return frozenset([*sizes, *choices(self.graph)]).difference(inputs)

    def loop(self, node: Node) -> Loop | None:
        """The loop that the node begins, ends or is hidden in."""
        is_plain = node.kind == "Extension" and not function_port(node)
        return None if is_plain or node.kind not in _IN_LOOPS or node.data.get("type") else self.loops.get(node.id)

    def box_of(self, wire: Wire) -> str:
        """The node on whose box the wire ends."""
        if (loop := self.loop(self.graph[wire.target])) is None or wire.target in loop.entries:
            return wire.target
        return loop.moved.get((wire.port, wire.position), loop.node.id) if wire.target == loop.node.id else loop.node.id

    def inlet(self, id: str) -> Node:
        """The node whose box takes the data that runs through this one: for a loop, an entry."""
        loop = self.loop(self.graph[id])
        if loop is None or loop.node.id != id or not loop.entries:
            return self.graph[id]
        return self.graph[loop.entries[-1 if loop.node.title in ("Reduce", "scan") else 0]]

    def sources(self, id: str) -> list[str]:
        """The boxes that are wired to that box. `users` goes the other way."""
        return [row.source for row in self.of(self.graph[id]).rows if row.source]

    def users(self, id: str) -> list[str]:
        return [box for wire in self.graph.uses(id) if (box := self.box_of(wire)) != id]

    def rect(self, node: Node) -> Rect:
        return self.of(node).rect(*(position(node) or (0, 0)))

    def of(self, node: Node) -> Face:
        kind, call, loop = KINDS.get(node.kind), called_import(self.graph, node), self.loop(node)
        title, badge = _heading(node, call)
        if loop and title == "Reg" and len(loop.entries) > 1:
            title = _reg_name(loop, node)
        rows = self._rows(node, call is not None, loop)
        if shows_thumbnail(node):
            rows.append(Row(Role.THUMBNAIL, rows[-1].top + rows[-1].height + 2, THUMBNAIL_HEIGHT))
        width = 37 + 1.24 * text_width(title) + (8 + 0.92 * text_width(badge) if badge else 0)
        family = kind.family if kind else None
        if node.data.get("collapsed") is True:
            wired = tuple(row._replace(top=0, height=HEADER) for row in rows if row.source)
            return Face(title, badge, family, _fitted(width), HEADER, wired, HEADER / 2, collapsed=True)
        code_width = 0.0
        for row in rows:
            if row.role is Role.CODE:
                code_width = 28 + CODE_WIDTH * max(len(line) for _, line in wrapped(row.text))
            elif row.role is Role.THUMBNAIL:
                width = max(width, THUMBNAIL_WIDTH)
            elif row.label or row.text:
                field = 0 if row.source else 18 + CODE_WIDTH * max(3, len(row.text))
                width = max(width, 20 + text_width(row.label) + field)
        width = max(_fitted(width), round(code_width), 144 if node.kind == "Lambda" else 0)
        return Face(title, badge, family, width, rows[-1].top + rows[-1].height + 4, tuple(rows), rows[0].middle)

    def _rows(self, node: Node, is_call: bool, loop: Loop | None) -> list[Row]:
        kind, top = KINDS.get(node.kind), HEADER + 3
        if kind and node.kind == "Symbol" and node.data.get("type"):  # an input's type is its output row
            setting = kind.settings[1]
            return [Row(Role.SETTING, top, ROW + 2, "", setting_text(node, setting), setting)]
        rows = [Row(Role.OUTPUT, top, ROW - 3)]
        top += ROW - 3
        for setting in kind.settings if kind else ():
            if self._shows(node, setting):
                text = setting_text(node, setting)
                if setting.form == Form.FORMULA:
                    height = 11 + CODE_LINE * len(wrapped(text))
                    rows.append(Row(Role.CODE, top, height, "", text, setting))
                else:
                    label = (
                        ""
                        if setting.name in ("value", "params")
                        else setting.name.rpartition("_name")[0] or setting.name
                    )
                    rows.append(Row(Role.SETTING, top, ROW + 1, label, text, setting))
                top += rows[-1].height
        for owner, port, place, label in self._sockets_in(loop, node) if loop else self._sockets(node, is_call):
            sources = owner.sources(port.name)
            source, text = sources[place] if place < len(sources) else None, ""
            if source is not None and (inside := self.graph[source]).data.get("inline"):
                source, text = (None, inline_text(inside)) if is_inline(self.graph, inside) else (source, "")
            role, height = (Role.PORT, ROW) if label else (Role.SPARE, SPARE_ROW)
            rows.append(Row(role, top, height, label, text, None, port, place, source, owner.id))
            top += height
        return rows

    def _sockets(self, node: Node, is_call: bool = False) -> Iterator[_Socket]:
        for port in node.ports:
            sources = node.sources(port.name)
            if (is_call and port.name == "func") or (
                node.kind == "Formula" and not sources and port.name in self.sizes
            ):
                continue
            labels, grows = self.definitions.slots(node, port) if port.many else ((port.name,), False)
            count = max(len(labels), len(sources))
            for place in range(count):
                numbered = f"{(labels or [port.name])[-1]} {place + 2 - len(labels)}"
                yield _Socket(node, port, place, labels[place] if place < len(labels) else numbered)
            if grows and (not count or (len(sources) == count and sources[-1])):
                yield _Socket(node, port, count, "")

    def _sockets_in(self, loop: Loop, node: Node) -> Iterator[_Socket]:
        """An entry has the ports that feed it. The loop's own box has the body's results."""
        is_end, first = node.id == loop.node.id, loop.parts[0]
        if not is_end:
            yield from self._sockets(node)
        for part in loop.parts if is_end else ():
            if part.kind == "Lambda":
                labels = {"Filter": "keep if"} | dict.fromkeys(("Reduce", "scan"), "next")
                yield _Socket(part, part.ports[0], 0, labels.get(node.title, "result"))
            elif part.kind == "StateUpdate":
                how, reg = text_of(part, "combine"), self.graph[str(part.sources("target")[0])]
                name = text_of(reg, "label") or _reg_name(loop, reg) * (len(loop.entries) > 1)
                yield _Socket(part, part.ports[1], 0, f"{'next' if how in ('', 'set') else how} {name}".strip())
        hidden = function_port(loop.node) or "body", 0
        unseen = dict(zip(argument_ports(loop.node, len(parameters(first))), parameters(first)))
        for socket in self._sockets(loop.node):
            key = socket.port.name, socket.place
            box = loop.moved.get(key if socket.label else (key[0], key[1] - 1), loop.node.id)
            if key != hidden and box == node.id:
                if is_end and key == ("count", 0) and loop.entries:
                    socket = socket._replace(label="while")
                elif is_end and key in unseen:  # no Symbol shows that parameter's name
                    socket = socket._replace(label=f"{socket.label} as {unseen[key]}")
                yield socket

    def _shows(self, node: Node, setting: Setting) -> bool:
        if NAMED_BY.get(node.kind) == setting.name:
            return False
        if not setting.optional or node.data.get(setting.name) is not None:
            return True
        if setting.name == "combine":
            return all(self.graph[id].kind != "Reg" for id in node.sources("target") if id)
        if setting.name == "associative" and node.title in ("Reduce", "scan"):
            functions = node.sources("f") or node.sources("args")[:1]
            return all(self.graph[id].kind != "Extension" for id in functions if id)  # the compiler knows its operators
        return False


@lru_cache(maxsize=4096)
def text_width(text: str) -> float:
    """A generous guess at the width of 11-pixel text, in any common sans-serif font."""

    def width(letter: str) -> float:
        if letter in "mwMW@%" or east_asian_width(letter) in "WF":
            return 11.0
        return 4.3 if letter in "fijlrt .,:()[]" else 7.8 if letter.isupper() else 6.9

    return sum(map(width, text[:60]))


@lru_cache(maxsize=1024)
def wrapped(text: str) -> tuple[tuple[int, str], ...]:
    """A Formula's lines as its box shows them, each with the offset in the text at which it would start."""
    lines, offset = list[tuple[int, str]](), 0
    for whole in text[: CODE_COLUMNS * (CODE_LINES + 1)].split("\n"):
        start, line = offset, ""
        for word in _WORD.findall(whole):
            for at in range(0, len(word), CODE_COLUMNS - 4):
                piece = word[at : at + CODE_COLUMNS - 4]
                if len(line) + len(piece.rstrip()) > CODE_COLUMNS:
                    lines.append((start, line.rstrip()))
                    start, line = offset - 4, "    "
                line, offset = line + piece, offset + len(piece)
        lines.append((start, line.rstrip()))
        offset += 1
    if len(lines) > CODE_LINES or offset <= len(text):
        start, line = lines[:CODE_LINES][-1]
        lines = [*lines[:CODE_LINES][:-1], (start, f"{line[: CODE_COLUMNS - 1]}…")]
    return tuple(lines)


def unshrunk(node: Node) -> Node:
    return node.with_data(collapsed=None) if node.data.get("collapsed") is True else node


def shows_thumbnail(node: Node) -> bool:
    return preview_of(node).get("thumbnail") is True


def _fitted(width: float) -> int:
    return min(MOST_WIDTH, max(LEAST_WIDTH, -int(-width // 4) * 4))


def _reg_name(loop: Loop, reg: Node) -> str:
    return f"Reg {[*loop.entries, reg.id].index(reg.id) + 1}"


def _heading(node: Node, call: Node | None) -> tuple[str, str]:
    """The title, and the small word beside it."""
    title, badge = node.title, ""
    if call:
        title = text_of(call, "symbol")
        badge = "group" if call.data.get("module") == title else text_of(call, "module")
    elif node.kind in ("Symbol", "Export", "Module"):
        title = text_of(node, "name")
        badge = {"Export": "output", "Module": "module"}.get(node.kind, "input" if node.data.get("type") else "")
    label = text_of(node, "label")
    return (label, title) if label else (title, badge)


def takes_text(row: Row) -> bool:
    """Whether a value can be typed into this row's port."""
    return row.role is Role.PORT and row.source is None and row.port is not None and bool(row.port.accepts & Sort.VALUE)


def node_title(graph: Graph, id: str) -> str:
    """What the user would call a node: the canvas shows no ids."""
    if id not in graph:
        return id
    node = graph[id] if is_inline(graph, graph[id]) else graph[drawn_in(graph, id)]
    names = (node.data.get(key) for key in ("label", "name", "text", "value"))
    name = next((name for name in names if name is not None), _heading(node, called_import(graph, node))[0])
    name = " ".join(str(name).split())
    return name if len(name) <= 24 else f"{name[:23]}…"


def without_ids(graph: Graph, message: str) -> str:
    """Messages name a node as `Map 'map1'` or `node 'map1'`, for the command line. The canvas shows only its title."""

    def titled(found: re.Match[str]) -> str:
        word, id = found[1] or "", found[2]
        is_place = found.start() == 0 and message[found.end() :].startswith(": ")
        if id not in graph or not (is_place or word.strip() in ("node", graph[id].title)):
            return found[0]
        title = node_title(graph, id)
        return found[0] if title == id else f"“{title}”"

    return re.sub(r"(?:\b(\w+ )|^)'([^'\n]{1,200})'", titled, message, flags=re.MULTILINE)
