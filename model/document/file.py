"""Reads and writes `*.ikun.json`: one node a line, in a stable order, with all that is not understood kept."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from ikun.model.document import drafts
from ikun.model.document.chomsky import from_tree, is_tree
from ikun.model.document.graph import Graph, Node, Wired
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.gc_pause import paused_collector
from ikun.model.language.kinds import KINDS, Form

FORMAT, VERSION = "ikun-graph", 1
SUFFIX = ".ikun.json"
MAX_BYTES = 64 << 20
MAX_NODES = 100_000
MAX_NESTING = 64
MAX_WIRES = 1_000_000
MAX_MARKS = 4_000_000  # of `[`, `{` and `:`. Each takes far more memory to parse than its one byte

_encode = json.JSONEncoder(ensure_ascii=False).encode


def load(path: str | os.PathLike[str]) -> Graph:
    """Opens a graph file. Only a file that holds no graph is a GraphError: an unfinished graph loads."""
    path = Path(path)
    try:
        with path.open("rb") as file:
            graph = loads(file.read(MAX_BYTES + 1))
    except (OSError, ValueError) as error:
        raise GraphError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    except GraphError as error:
        raise GraphError(
            replace(fault, message=f"{fault.message} (in {path})") for fault in error.diagnostics
        ) from None
    graph.path = path.absolute()
    return graph


@paused_collector()
def loads(text: str | bytes) -> Graph:
    """The graph in a file's or the clipboard's text."""
    _check_size(text)
    try:
        members = partial(_object, count(1))
        return from_json(json.loads(text, parse_float=_float, parse_constant=_float, object_pairs_hook=members))
    except json.JSONDecodeError as error:
        raise GraphError(f"not valid JSON at line {error.lineno}, column {error.colno}: {_cause(error)}") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise GraphError(f"line {line} is not {error.encoding.upper()} text. Save the file as UTF-8") from None
    except RecursionError:
        raise GraphError("the JSON is nested too deeply") from None
    except ValueError as error:
        raise GraphError(f"not valid JSON text: {error}") from None


def _check_size(text: str | bytes) -> None:
    if len(text) > MAX_BYTES:
        raise GraphError(f"the file is larger than the limit of {MAX_BYTES >> 20} MB")
    if sum(map(text.count, "[{:") if isinstance(text, str) else map(text.count, b"[{:")) > MAX_MARKS:
        raise GraphError(f"the file has more than the limit of {MAX_MARKS:,} lists, objects and keys")


def _float(text: str) -> float | str:
    """What JSON lacks is kept as a file spells it, so that `NaN` or `1e999` is saved back as valid JSON."""
    number = float(text)
    return number if math.isfinite(number) else str(number)


def _object(nodes: Iterator[int], pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if "kind" in members and "id" in members:
        _check_count(next(nodes))  # now, since the rest of a large file would take seconds to parse
    if len(members) < len(pairs):  # a merge can leave both values, and JSON readers silently keep the last
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        id = members.get("id")
        message = f"an object has the key {_encode(key[:60])} twice"
        raise _fault(id, message) if isinstance(id, str) else GraphError(message)
    return members


def _cause(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :].lstrip()
    if not after:
        return "it ends too early" if before else "it is empty"
    if after.startswith("<<<<<<<"):
        return "a merge conflict is not resolved"
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if before.endswith(",") and after[0] in "]}":
        return f"the comma before this {after[0]} must go"
    return error.msg.removesuffix(" at")


def from_json(document: object) -> Graph:
    if is_tree(document):
        graph = from_tree(document, MAX_NODES)
        _check_nesting({"nodes": [dict(node.data) for node in graph.nodes()]})
        return graph
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise GraphError(f'not an IKun graph: it lacks "format": "{FORMAT}"')
    version, entries = document.get("version"), document.get("nodes")
    if isinstance(version, bool) or not isinstance(version, int | float) or version < VERSION:
        raise GraphError(f'"version" must be {VERSION}, as a number')
    if version > VERSION:
        raise GraphError(f"the file has format version {version}; this IKun Studio reads version {VERSION}: update it")
    if not isinstance(entries, list):
        raise GraphError('"nodes" must be a list')
    _check_count(len(entries))
    _check_wires(entry.get("inputs") for entry in entries if isinstance(entry, dict))
    _check_nesting(document)
    nodes: dict[str, Node] = {}
    for number, entry in enumerate(entries):
        node = _read_node(entry, number)
        if nodes.setdefault(node.id, node) is not node:
            first = list(nodes).index(node.id)
            raise _fault(node.id, f"duplicate id: nodes[{first}] and nodes[{number}] both have it")
    return Graph(nodes.values(), {k: v for k, v in document.items() if k not in ("format", "version", "nodes")})


def _check_count(nodes: int) -> None:
    if nodes > MAX_NODES:
        raise GraphError(f"the graph has more than the limit of {MAX_NODES:,} nodes")


def _check_wires(inputs: Iterable[object]) -> None:
    ports = (wired for each in inputs if isinstance(each, Mapping) for wired in each.values())
    if sum(len(wired) if isinstance(wired, list | tuple) else 1 for wired in ports) > MAX_WIRES:
        raise GraphError(f"the graph has more than the limit of {MAX_WIRES:,} wires")


def _check_nesting(document: dict[str, Any]) -> None:
    """What is kept without being understood must still be shallow enough to print, save and pickle."""
    level: list[Any] = [document]
    for _ in range(MAX_NESTING):
        items = chain.from_iterable(each.values() if type(each) is dict else each for each in level)
        level = [item for item in items if type(item) in (dict, list)]
    if level:
        raise GraphError(f"the JSON is nested too deeply: the limit is {MAX_NESTING} levels")


def _fault(id: str, message: str) -> GraphError:
    return GraphError(Diagnostic(id, Severity.ERROR, message))


def _read_node(entry: object, number: int) -> Node:
    if not isinstance(entry, dict) or not isinstance(id := entry.get("id"), str):
        raise GraphError(f'nodes[{number}] must be an object with a string "id"')
    name, given = entry.get("kind"), entry.get("inputs")
    if not isinstance(name, str):
        raise _fault(id, '"kind" must be a string')
    if not isinstance(given, dict | None):
        raise _fault(id, '"inputs" must be an object from port names to node ids')
    kind = KINDS.get(name)
    data = {key: value for key, value in entry.items() if key not in ("id", "kind", "inputs")}
    for setting in kind.settings if kind else ():
        value = data.get(setting.name)
        if setting.form in (Form.INTEGER, Form.COUNT) and isinstance(value, float) and value.is_integer():
            data[setting.name] = int(value)
    inputs: dict[str, Wired] = {}
    for port, wired in (given or {}).items():
        sources = wired if isinstance(wired, list) else [wired]
        if not all(source is None or isinstance(source, str) for source in sources):
            raise _fault(id, f"port '{port}' must hold a node's id, a list of ids, or null")
        known = kind.port(port) if kind else None
        as_list = known.many if known and len(sources) == 1 and wired is not None else isinstance(wired, list)
        inputs[port] = tuple(sources) if as_list else sources[0]
    return Node(id, name, data, inputs)


def node_to_json(node: Node) -> dict[str, Any]:
    """Keys come in one order, however the node came to be: id, kind, settings, inputs, then the rest by name."""
    kind = KINDS.get(node.kind)
    entry: dict[str, Any] = {"id": node.id, "kind": node.kind}
    entry |= {s.name: node.data[s.name] for s in (kind.settings if kind else ()) if s.name in node.data}
    if node.inputs:
        places = {port.name: place for place, port in enumerate(kind.ports if kind else ())}
        ports = sorted(node.inputs, key=lambda port: (places.get(port, len(places)), port))
        entry["inputs"] = {port: node.inputs[port] for port in ports}
    return entry | {key: node.data[key] for key in sorted(node.data) if key not in entry}


@paused_collector()
def dumps(graph: Graph, only: Iterable[str] | None = None) -> str:
    """The file's text. With `only`, just those nodes and the wires among them, for the clipboard."""
    nodes, data = graph.nodes(), graph.data
    if only is not None:
        kept = set(only)
        nodes, data = [node for node in nodes if node.id in kept], {}
        nodes = [node.with_sources({w.source: None for w in node.wires() if w.source not in kept}) for node in nodes]
    head: Mapping[str, Any] = {"format": FORMAT, "version": VERSION}
    head = {**head, **{key: data[key] for key in sorted(data, key=lambda key: (key != "name", key))}}
    lines = [_member(key, value) for key, value in head.items()]
    lines.append(_member("nodes", [node_to_json(node) for node in nodes]))
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _member(key: str, value: object) -> str:
    if value and isinstance(value, list) and all(isinstance(item, dict) for item in value):
        return f"  {_encode(key)}: [\n" + ",\n".join(f"    {_encode(item)}" for item in value) + "\n  ]"
    return f"  {_encode(key)}: {_encode(value)}"


def require_graph(value: object, function: str) -> None:
    """For the public functions, to which a path or a Python function is easily given."""
    if not isinstance(value, Graph):
        given = "ikun.load(path)" if isinstance(value, str | os.PathLike) else "one that ikun.load read from its file"
        raise GraphError(f"ikun.{function} takes a graph, not a {type(value).__name__}. Give it {given}.")


def save(graph: Graph, path: str | os.PathLike[str]) -> None:
    """Writes a graph file. Whatever happens, the old file stays whole until the new one is."""
    require_graph(graph, "save")
    # A lone surrogate, which JSON allows and UTF-8 does not, becomes its JSON escape.
    content = dumps(graph).encode("utf-8", "backslashreplace")
    try:
        _check_count(len(graph))
        _check_wires(node.inputs for node in graph.nodes())
        _check_size(content)
        write_atomically(path, content)
    except GraphError as error:
        raise GraphError(f"cannot save {os.fspath(path)}: {error}, so it would not open again") from None
    except OSError as error:
        raise GraphError(f"cannot save {os.fspath(path)}: {error.strerror or error}") from None


def write_file(path: Path, content: bytes) -> None:
    try:
        write_atomically(path, content)
    except OSError as error:
        raise GraphError(f"cannot write {path}: {error.strerror or error}") from None


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Replaces a file in one step, keeping its permissions, its group, and the links of both kinds to it."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():  # a pipe or a terminal is written to, not replaced
        target.write_bytes(content)
        return
    if target.exists():
        target.open("ab").close()  # renaming alone would get round a read-only file
    drafts.remove_abandoned(target.parent)
    if drafts.has_other_names(target):
        drafts.replace_under_all_names(target, content)
    else:
        drafts.replace(target, content)
