"""Collects inputs, expressions and outputs, and makes a laid-out graph of them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

from ikun.model.authoring.grouping import Group, Names, formula_text, groups
from ikun.model.authoring.steps import FramePath, Operand, Step, spelt
from ikun.model.document.graph import Graph, Node, Wired
from ikun.model.editing import frames
from ikun.model.editing.arrange import lay_out
from ikun.model.editing.edit import Edit, Rect

_LITERALS = {bool: "BooleanConstant", int: "Constant", float: "FloatConstant", str: "StringConstant"}
_FRAME_COLOURS = ("grey", "blue", "teal", "violet")  # by depth


class GraphWriter:
    """`data` holds the file's own keys. With `origins_key`, each node keeps its steps' origins under that key."""

    def __init__(self, name: str, *, origins_key: str | None = None, **data: Any) -> None:
        self.data = {"name": name, **data}
        self.steps: list[Step] = []
        self.origins: dict[str, set[str]] = {}  # by node id, once the graph is made
        self._origins_key = origins_key
        self._roots: list[Step] = []
        self._known: dict[object, Step] = {}

    def input(self, name: str, type: str, *, keep: bool = False, frame: FramePath | None = None, **keys: Any) -> Step:
        """With `keep`, the graph has it even if no output needs it."""
        if name not in self._known:
            self._known[name] = self._add(Step("Symbol", {"name": name, "type": type, **keys}, hint=name, frame=frame))
        if keep:
            self._roots.append(self._known[name])
        return self._known[name]

    def formula(
        self, text: str, *operands: Operand, name: str | None = None, hint: str | None = None,
        frame: FramePath | None = (), origins: Iterable[str] = (),
    ) -> Step:  # fmt: skip
        """One expression, with `str.format`'s holes for the operands. Equal expressions are one step."""
        read: list[Step] = []
        text = text.format(*(spelt(operand, read) for operand in operands))
        used = tuple(step for place, step in enumerate(read) if f"\0{place}\0" in text)
        if len(used) < len(read):
            holes = [spelt(step, list(used)) if step in used else "" for step in read]
            text = "".join(holes[int(part)] if at % 2 else part for at, part in enumerate(text.split("\0")))
        if (text, used) not in self._known:
            self._known[text, used] = self._add(Step("Formula", text=text, operands=used, frame=frame))
        step = self._known[text, used]
        step.name, step.hint = step.name or name, step.hint or hint
        step.origins.update(origins)
        return step

    def node(
        self, kind: str, data: Mapping[str, Any] | None = None, inputs: Mapping[str, Operand] | None = None, *,
        name: str | None = None, hint: str | None = None, frame: FramePath | None = (), origins: Iterable[str] = (),
    ) -> Step:  # fmt: skip
        """A node of any kind. A list in `inputs` is for a port that takes several wires."""
        wired = {
            port: tuple(self._wired(item, frame) for item in on) if isinstance(on, list) else self._wired(on, frame)
            for port, on in (inputs or {}).items()
        }
        return self._add(Step(kind, dict(data or {}), wired, name=name, hint=hint, frame=frame, origins=set(origins)))

    def output(self, name: str, value: Operand, **keys: Any) -> Step:
        self._roots.append(self.node("Export", {"name": name, **keys}, {"body": value}, hint=name))
        return self._roots[-1]

    def _add(self, step: Step) -> Step:
        self.steps.append(step)
        return step

    def _wired(self, operand: Operand, frame: FramePath | None) -> Step:
        if isinstance(operand, Step):
            return operand
        if type(operand) not in _LITERALS:
            return self.formula("{}", operand, frame=frame)
        value = str(operand) if isinstance(operand, float) and not math.isfinite(operand) else operand
        return self._add(Step(_LITERALS[type(operand)], {"value": value, "inline": True}))

    def graph(self) -> Graph:
        made, names = groups(self.steps, self._roots), Names()
        roots = [group.members[0] for group in made]
        # The inputs and outputs choose first, so that their ids are their names.
        ranked = sorted(roots, key=lambda step: (step.kind not in ("Symbol", "Export"), not step.name))
        ids = {step: names.fresh(step.data["name"] if step.kind == "Symbol" else step.called()) for step in ranked}
        self.origins = {ids[root]: set().union(*(s.origins for s in group.members)) for root, group in zip(roots, made)}
        nodes = [self._node(group, ids) for group in made]
        graph = Graph(nodes, self.data)
        _arrange(graph, _frame_paths(graph, {ids[root]: root.frame for root in roots}))
        return graph

    def _node(self, group: Group, ids: Mapping[Step, str]) -> Node:
        root, data = group.members[0], dict(group.members[0].data)
        wired: Mapping[str, Step | tuple[Step, ...]] = root.inputs
        if root.text:
            data["text"], wired = formula_text(group)
        if label := root.name or (root.text and root.hint):
            data["label"] = label
        if self._origins_key and self.origins[ids[root]]:
            data[self._origins_key] = sorted(self.origins[ids[root]])
        inputs: dict[str, Wired] = {
            port: tuple(ids[each] for each in on) if isinstance(on, tuple) else ids[on] for port, on in wired.items()
        }
        return Node(ids[root], root.kind, data, inputs)


def _frame_paths(graph: Graph, wishes: Mapping[str, FramePath | None]) -> dict[str, FramePath]:
    """For each node that has a box. `wishes` has sources first."""
    paths: dict[str, FramePath] = {}
    for id, wish in reversed(list(wishes.items())):
        if not graph[id].data.get("inline"):
            users = [paths[user] for user in graph.dag.successors(id)]
            shared = takewhile(lambda titles: len(set(titles)) == 1, zip(*users))
            paths[id] = tuple(titles[0] for titles in shared) if wish is None else wish
    return paths


def _arrange(graph: Graph, paths: Mapping[str, FramePath]) -> None:
    members: dict[FramePath, set[str]] = defaultdict(set)
    for id in graph:
        for depth in range(len(paths.get(id, ()))):
            members[paths[id][: depth + 1]].add(id)
    edit, framed = Edit(graph), []
    for index, (path, inside) in enumerate(members.items()):
        colour = _FRAME_COLOURS[(len(path) - 1) % len(_FRAME_COLOURS)]
        framed.append((frames.Frame(index, path[-1], Rect(0, 0, 1000, 0), colour), inside))
        frames.add_frame(edit, framed[-1][0], None)
    lay_out(edit, paths, framed[::-1])  # of two frames round the same nodes, the first is the inner
