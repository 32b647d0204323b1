"""Opens Project Chomsky's `IKunTree` JSON: serde's form of the enum, with children nested in their parents."""

import json
import math
import struct
from collections import Counter
from typing import Any

from ikun.model.document.graph import Graph, Node, Wired
from ikun.model.errors import GraphError
from ikun.model.ir.trampoline import Deep, run
from ikun.model.language.kinds import KINDS, Kind, Sort

_NOT_IN_A_TREE = ("associative", "combine")


def is_tree(document: object) -> bool:
    name = next(iter(document)) if isinstance(document, dict) and len(document) == 1 else document
    return isinstance(name, str) and (name in KINDS or name == "Source")


def from_tree(tree: object, max_nodes: int) -> Graph:
    """Subtrees that look alike become one node: a tree has no other way to say that two Regs are the same."""
    reader = _Reader(max_nodes)
    root = reader.nodes[run(reader.read(tree, frozenset()))]
    if root.kind not in ("Export", "Module") and not any(node.kind == "Export" for node in reader.nodes.values()):
        reader.add("Export", {"name": "out"}, {"body": root.id})
    return Graph(reader.nodes.values(), converted=True)


class _Reader:
    def __init__(self, max_nodes: int) -> None:
        self.nodes: dict[str, Node] = {}
        self._max_nodes = max_nodes
        self._ids: dict[str, str] = {}
        self._counts = Counter[str]()

    def add(self, kind: str, data: dict[str, Any], inputs: dict[str, Wired], bound: bool = False) -> str:
        """`bound` keeps a parameter apart from a free Symbol of its name, to which the user will give a type."""
        key = json.dumps([kind, data, inputs, bound])
        if key not in self._ids:
            if len(self.nodes) == self._max_nodes:
                raise GraphError(f"the tree has more than the limit of {self._max_nodes:,} nodes")
            stem = kind.lower() if kind in KINDS else "unknown"
            self._counts[stem] += 1
            self._ids[key] = id = f"{stem}{self._counts[stem]}"
            self.nodes[id] = Node(id, kind, data, inputs)
        return self._ids[key]

    def read(self, tree: object, params: frozenset[str]) -> Deep[str]:
        match tree:
            case {"Source": [_, inner]}:
                id: str = yield self.read(inner, params)
                return id
            case {"Source": _}:
                raise GraphError("not an IKunTree: Source takes a location and a tree")
            case str():
                name, payload = tree, None
            case dict() if len(tree) == 1:
                ((name, payload),) = tree.items()
            case _:
                raise GraphError(f"not an IKunTree: expected a kind with its operands, found {tree!r:.60}")
        if name not in KINDS or name == "Formula":
            return self.add(name, {} if payload is None else {"operands": payload}, {})
        kind = KINDS[name]
        data, children = _operands(kind, payload)
        if name == "Lambda" and isinstance(data["params"], list):
            params = params.union(map(str, data["params"]))
        inputs: dict[str, Wired] = {}
        for port, child in zip(kind.ports, children):
            ids = []
            for item in child if port.many and isinstance(child, list) else [child]:
                ids.append((yield self.read(item, params)))
            inputs[port.name] = tuple(ids) if port.many else ids[0]
        if name in ("WithConstraint", "WithContext"):
            inputs = self._sorted_out(kind, inputs)
        return self.add(name, data, inputs, name == "Symbol" and str(data["name"]) in params)

    def _sorted_out(self, kind: Kind, inputs: dict[str, Wired]) -> dict[str, Wired]:
        """The body and its constraint or context come in either order."""
        body = KINDS.get(self.nodes[str(inputs["body"])].kind)
        is_swapped = body is not None and body.gives in (Sort.CONSTRAINT, Sort.CONTEXT)
        return dict(zip(inputs, reversed(inputs.values()))) if is_swapped else inputs


def _operands(kind: Kind, payload: Any) -> tuple[dict[str, Any], list[Any]]:
    """A variant's settings, which come first, and its children."""
    names = [setting.name for setting in kind.settings if setting.name not in _NOT_IN_A_TREE]
    if kind.name in ("Symbol", "CrossLangCall"):
        names.remove("type")
    count = len(names) + len(kind.ports)
    operands = [payload] if count == 1 else [] if payload is None else payload
    if kind.name == "CrossLangCall" and isinstance(payload, dict):
        operands = [*map(payload.get, names), payload.get("arguments", [])]
    if not isinstance(operands, list) or len(operands) != count or (count == 1 and payload is None):
        raise GraphError(f"not an IKunTree: {kind.name} takes {count} operands, but has {payload!r:.60}")
    data = dict(zip(names, operands))
    if kind.name == "FloatConstant":
        data["value"] = _from_bits(data["value"])
    return data, operands[len(names) :]


def _from_bits(bits: object) -> float | str:
    if type(bits) is not int or not 0 <= bits < 1 << 64:
        raise GraphError(f"not an IKunTree: a FloatConstant holds the bits of an f64 as an integer, not {bits!r:.40}")
    value: float = struct.unpack("<d", struct.pack("<Q", bits))[0]
    return value if math.isfinite(value) else str(value)
