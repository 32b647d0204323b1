"""Settings as the text that a user reads and types, and what follows from changing one."""

import json
import math
import re
from typing import Any

from ikun.model.document import type_variables
from ikun.model.document.graph import Graph, Node
from ikun.model.editing.edit import Edit, parameters, text_of
from ikun.model.editing.zones import Scopes, names_read
from ikun.model.errors import GraphError
from ikun.model.formula import FormulaError, free_names, parse, port_names
from ikun.model.language.kinds import KINDS, Form, Setting
from ikun.model.language.types import is_like_a_variable

LITERALS = ("Constant", "FloatConstant", "BooleanConstant", "StringConstant")


def setting_text(node: Node, setting: Setting) -> str:
    value = node.data.get(setting.name, setting.default if setting.optional else None)
    if setting.form == Form.NAMES and isinstance(value, list):
        return ", ".join(map(str, value))
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def read_setting(setting: Setting, text: str) -> Any:
    """The value to store for typed text; None leaves an optional setting out."""
    if setting.form == Form.TEXT:
        return text
    text = text.strip()
    value: Any = text
    if setting.form in (Form.INTEGER, Form.COUNT):
        value = _number(text)
        if not isinstance(value, int) or (setting.form == Form.COUNT and value < 1):
            least = " of at least 1" if setting.form == Form.COUNT else ""
            raise GraphError(f"{setting.name} must be a whole number{least}, not '{text}'")
    elif setting.form == Form.FLOAT:
        try:
            value = _stored(float(text))
        except ValueError:
            raise GraphError(f"{setting.name} must be a number, not '{text}'") from None
    elif setting.form == Form.BOOLEAN:
        value = text.lower() == "true"
    elif setting.form == Form.NAMES:
        value = text.replace(",", " ").split()
    elif not text:
        if not setting.optional:
            raise GraphError(f"{setting.name} cannot be empty")
        value = None
    return None if setting.optional and value == setting.default else value


def _number(text: str) -> int | float | None:
    for read in (int, lambda digits: int(digits, 0), float):
        try:
            return read(text)
        except ValueError:
            continue
    return None


def _stored(value: float) -> float | str:
    return value if math.isfinite(value) else str(value)


def literal(text: str) -> Node | None:
    """The constant that the text spells, if it spells one."""
    number = _number(text)
    if isinstance(number, int):
        return Node("constant", "Constant", {"value": number})
    if number is not None:
        return Node("constant", "FloatConstant", {"value": _stored(number)})
    if text.lower() in ("true", "false"):
        return Node("constant", "BooleanConstant", {"value": text.lower() == "true"})
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return Node("constant", "StringConstant", {"value": text[1:-1]})
    return None


def inline_text(node: Node) -> str:
    """What a port shows for the node inside it. Typing that text there gives the node again."""
    if node.kind in LITERALS:
        value = node.data.get("value")
        if node.kind == "FloatConstant":
            return f"{value}.0" if isinstance(value, int) else str(value)
        return f'"{value}"' if node.kind == "StringConstant" else json.dumps(value)
    if node.kind == "Import":
        return f"{text_of(node, 'module')}.{text_of(node, 'symbol')}"
    return text_of(node, "text") or text_of(node, "name") or node.kind


def syntax_fault(text: str) -> FormulaError | None:
    try:
        parse(text)
    except FormulaError as error:
        return error
    return None


def type_setting(edit: Edit, id: str, name: str, text: str) -> None:
    setting = KINDS[edit.graph[id].kind].setting(name)
    assert setting is not None
    set_setting(edit, id, name, read_setting(setting, text))


def set_setting(edit: Edit, id: str, name: str, value: Any) -> None:
    """Changes one key of a node, and whatever refers to the old value by name."""
    old = edit.graph[id]
    node = old.with_data(**{name: value})
    if old.data.get(name) == value:
        pass
    elif (node.kind, name) == ("Formula", "text"):
        node = follow_text(old, node)
    elif (node.kind, name) == ("Lambda", "params"):
        _rename_parameters(edit, old, value)
    elif (node.kind, name) == ("Symbol", "name") and (owner := _binder(edit.graph, old)):
        if value not in parameters(owner):  # else the user means to read that other parameter
            names = [value if each == old.data["name"] else each for each in parameters(owner)]
            set_setting(edit, owner.id, "params", names)
    elif node.kind in ("Module", "Export") and name == "name":
        _rename_imports(edit, old, value)
    edit.put(node)


def declare_type_variables(edit: Edit) -> None:
    """Typing or pasting `T[n]` makes T a variable. Its choices are edited beside the samples."""
    known, new = edit.graph.data.get(type_variables.KEY, {}), list[str]()
    for id, old in edit.before.items():
        written = text_of(edit.graph[id], "type")[:1000] if id in edit.graph else ""
        if written and (old is None or text_of(old, "type") != written):
            scalars = re.sub(r"\[[^\]]*\]|\b\w+\s*:", " ", written)  # without the sizes and the fields' names
            new += filter(is_like_a_variable, re.findall(r"\w+", scalars))
    if isinstance(known, dict) and set(new) - known.keys():
        edit.set_data(types=known | {name: ["f32", "bf16", "f16"] for name in new if name not in known})


def follow_text(old: Node, node: Node) -> Node:
    """A renamed port keeps its wire, and a port that is gone loses it. Text that does not parse keeps them all."""
    text = text_of(node, "text")
    if syntax_fault(text):
        return node
    names = port_names(text)
    lost = [port for port in old.inputs if port not in free_names(text)]
    gained = [name for name in names if name not in {port.name for port in old.ports}]
    if len(lost) == len(gained) == 1:
        node = node.with_input(gained[0], old.inputs[lost[0]])
    for port in lost:
        node = node.with_input(port, None)
    return node


def _scopes(graph: Graph) -> Scopes:
    return Scopes({node.id: node for node in graph.nodes()})


def _readers(scopes: Scopes, owner: str, name: str) -> list[Node]:
    """The nodes that read a Lambda's parameter."""
    body = scopes.upstream(owner, lambda id: name in scopes.free[id])
    if sum(name in names for names in scopes.binds.values()) == 1:  # then a Symbol that is not wired yet means it too
        used = {source for sources in scopes.sources.values() for source in sources}
        body |= {id for id, node in scopes.nodes.items() if node.kind == "Symbol" and id not in used}
    return [scopes.nodes[id] for id in sorted(body) if name in names_read(scopes.nodes[id])]


def _binder(graph: Graph, symbol: Node) -> Node | None:
    """The one Lambda whose parameter the Symbol reads."""
    if symbol.data.get("type"):
        return None
    scopes, name = _scopes(graph), text_of(symbol, "name")
    owners = [id for id, names in scopes.binds.items() if name in names and symbol in _readers(scopes, id, name)]
    return graph[owners[0]] if len(owners) == 1 else None


def _rename_parameters(edit: Edit, owner: Node, names: list[str]) -> None:
    old_names, scopes = parameters(owner), _scopes(edit.graph)
    if len(old_names) != len(names):
        return
    for old, new in zip(old_names, names):
        if old not in names and new not in old_names:
            readers = _readers(scopes, owner.id, old)
            symbols = [node.with_data(name=new) for node in readers if node.kind == "Symbol"]
            edit.put(*symbols)
            for formula in (node for node in readers if node.kind == "Formula"):
                # The text is the user's, and stays: its port reads the parameter by the new name.
                data = {"name": new, "inline": True}
                symbol = Node(edit.graph.fresh_id(new), "Symbol", data)
                edit.put(symbol, edit.graph[formula.id].with_input(old, symbol.id))


def _rename_imports(edit: Edit, old: Node, name: str) -> None:
    graph = edit.graph
    if old.kind == "Module":
        if any(node.kind == "Module" and node.data.get("name") == name for node in graph.nodes()):
            raise GraphError(f"there is a Module named '{name}' already")
        wanted, key = [{"module": old.data.get("name")}], "module"
    else:
        modules = (graph[wire.target] for wire in graph.uses(old.id) if graph[wire.target].kind == "Module")
        wanted, key = [{"module": each.data.get("name"), "symbol": old.data.get("name")} for each in modules], "symbol"
    imports = [node for node in graph.nodes() if node.kind == "Import"] if wanted else []
    matching = (n for n in imports if any(all(n.data.get(k) == v for k, v in keys.items()) for keys in wanted))
    edit.put(*(node.with_data(**{key: name}) for node in matching))
