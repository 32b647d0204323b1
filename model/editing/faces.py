"""What a node's box shows, and its size. No font is measured, so a graph lies the same on every screen."""

from enum import Enum, auto
from functools import lru_cache
from typing import NamedTuple
from unicodedata import east_asian_width

from ikun.model.document.graph import Graph, Node
from ikun.model.editing.definitions import Definitions, called_import
from ikun.model.editing.edit import Rect, is_inline, position, text_of
from ikun.model.editing.settings import inline_text, setting_text
from ikun.model.language.kinds import KINDS, Family, Form, Port, Setting, Sort

HEADER, ROW, SPARE_ROW, CODE_LINE = 24, 20, 13, 15
LEAST_WIDTH, MOST_WIDTH = 104, 280
CODE_COLUMNS, CODE_LINES = 72, 14
CODE_WIDTH = 6.7  # of a character
WIDEST = 28 + CODE_WIDTH * CODE_COLUMNS
NAMED_BY = {"Symbol": "name", "Export": "name", "Module": "name", "Extension": "name"}  # the setting in the header


class Role(Enum):
    OUTPUT = auto()
    SETTING = auto()
    CODE = auto()
    PORT = auto()
    SPARE = auto()  # where a list port grows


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


class Faces:
    """Makes the faces of a graph's nodes. Make a new one after an edit."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.definitions = Definitions(graph)

    def rect(self, node: Node) -> Rect:
        return self.of(node).rect(*(position(node) or (0, 0)))

    def of(self, node: Node) -> Face:
        kind, call = KINDS.get(node.kind), called_import(self.graph, node)
        title, badge = _heading(node, call)
        rows = self._rows(node, call is not None)
        width = 37 + 1.24 * text_width(title) + (8 + 0.92 * text_width(badge) if badge else 0)
        family = kind.family if kind else None
        if node.data.get("collapsed") is True:
            wired = tuple(row._replace(top=0, height=HEADER) for row in rows if row.source)
            return Face(title, badge, family, _fitted(width), HEADER, wired, HEADER / 2, collapsed=True)
        code_width = 0.0
        for row in rows:
            if row.role is Role.CODE:
                code_width = 28 + CODE_WIDTH * min(CODE_COLUMNS, max(map(len, row.text.split("\n"))))
            elif row.label or row.text:
                field = 0 if row.source else 18 + CODE_WIDTH * max(3, len(row.text))
                width = max(width, 20 + text_width(row.label) + field)
        width = max(_fitted(width), round(code_width), 144 if node.kind == "Lambda" else 0)
        return Face(title, badge, family, width, rows[-1].top + rows[-1].height + 4, tuple(rows), rows[0].middle)

    def _rows(self, node: Node, is_call: bool) -> list[Row]:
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
                    height = 11 + CODE_LINE * min(CODE_LINES, text.count("\n") + 1)
                    rows.append(Row(Role.CODE, top, height, "", text, setting))
                else:
                    label = (
                        ""
                        if setting.name in ("value", "params")
                        else setting.name.rpartition("_name")[0] or setting.name
                    )
                    rows.append(Row(Role.SETTING, top, ROW + 1, label, text, setting))
                top += rows[-1].height
        for port in node.ports:
            if is_call and port.name == "func":
                continue
            sources = node.sources(port.name)
            labels, grows = self.definitions.slots(node, port) if port.many else ((port.name,), False)
            count = max(len(labels), len(sources))
            for place in range(count):
                source, text = sources[place] if place < len(sources) else None, ""
                if source is not None and self.graph.dag.nodes[source]["data"].get("inline"):
                    inside = self.graph[source]
                    source, text = (None, inline_text(inside)) if is_inline(self.graph, inside) else (source, "")
                label = (
                    labels[place] if place < len(labels) else f"{(labels or [port.name])[-1]} {place + 2 - len(labels)}"
                )
                rows.append(Row(Role.PORT, top, ROW, label, text, None, port, place, source))
                top += ROW
            if grows and (not count or (len(sources) == count and sources[-1])):
                rows.append(Row(Role.SPARE, top, SPARE_ROW, "", "", None, port, count))
                top += SPARE_ROW
        return rows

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


def _fitted(width: float) -> int:
    return min(MOST_WIDTH, max(LEAST_WIDTH, -int(-width // 4) * 4))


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
    names = (graph[id].data.get(key) for key in ("label", "name", "text", "value"))
    name = " ".join(str(next((name for name in names if name is not None), Faces(graph).of(graph[id]).title)).split())
    return name if len(name) <= 24 else f"{name[:23]}…"
