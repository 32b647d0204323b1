"""Finds the stencils that a stencil reads, which fusion has written out again at each tap.

    a = x[max(i - 1, 0)] + x[i]
    out = a[min(i + 1, n - 1)] - a[i]        # fused, this reads x[max(min(i + 1, n - 1) - 1, 0)], which is no tap

A part of an element is a stage if all its use of the row goes through one clamped or wrapped index, and so does all its
use of the column. It is then the value of one map at those two indices, however it was spelt.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ikun.lowering.array.rewrite import replaced
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_load, is_surely_stored
from ikun.lowering.schedule.analysis.taps import COLUMNS, ROWS, Border, Neighbourhood, Reach, Read, Taps
from ikun.lowering.schedule.codegen.plan_builder import Names, Stored
from ikun.model.ir.node import Node, bottom_up, subscripts, walk, whole_of
from ikun.model.ir.scalars import I64

_BORDERS = ("min", "max", "mod", "remainder", "bit_and")
_DIVISIONS = ("quotient", "remainder")

Place = tuple[Node | None, ...]
"""For each axis of a tile: the index through which a node uses it, if it does."""


@dataclass
class Stage:
    element: Node
    # Whether cells beyond a border must be copied from those on it. If not, they come out right by themselves.
    repeats_rows: bool
    repeats_columns: bool


@dataclass
class Pipeline:
    nest: Nest  # its elements read the stages as arrays, and its nodes are those of the stages too
    groups: list[Neighbourhood]  # each after those that it is computed from
    stages: dict[Neighbourhood, Stage]


def pipeline_of(nest: Nest) -> Pipeline | None:
    """None if there are no stages, or if a thread could not compute them for a whole window."""
    host, finder = nest.host, _Finder(nest)
    if not finder.forms:
        return None
    staged = nest.of(finder.rewritten(nest.elements))
    nodes = {array: set(all_nodes(host, [element])) for array, element in finder.elements.items()}
    staged.nodes = all_nodes(host, [*staged.elements, *finder.elements.values()])
    loads = (load for load in staged.loads if is_surely_stored(nest.job, load))
    order = {array: at for at, array in enumerate(finder.elements)}
    groups = sorted(Taps(host, nest.variables).neighbourhoods(loads), key=lambda group: order.get(group.array, -1))
    groups = [group for group in groups if group.is_plain]
    tapped, stages = {read.load for group in groups for read in group.reads}, dict[Neighbourhood, Stage]()
    if any(subscripts(load)[0] in order and load not in tapped for load in staged.loads):
        return None
    for array, own in nodes.items():
        risky = (node for node in own if node not in tapped and (is_load(host, node) or node.op in _DIVISIONS))
        if finder.elements[array].fallible or not all(map(host.placement.safe, risky)):
            return None
    for group in reversed([group for group in groups if group.array in order]):
        inputs = [(other, read) for other in groups for read in other.reads if read.load in nodes[group.array]]
        rows, columns = (_widen_inputs(group, axis, inputs) for axis in (ROWS, COLUMNS))
        if rows is None or columns is None:
            return None
        stages[group] = Stage(finder.elements[group.array], rows, columns)
    return Pipeline(staged, groups, stages)


def _widen_inputs(window: Neighbourhood, axis: int, inputs: Sequence[tuple[Neighbourhood, Read]]) -> bool | None:
    """Makes the windows that a stage reads reach along that axis as far as all of its own window needs.

    Says whether its cells beyond a border must be copied from those on it; None if nothing would make them right.
    """
    own = window.reach(axis)
    if not own.halo:
        return False
    taps = [(group, tap) for group, read in inputs if (tap := read.tap(axis))]
    # Neighbours of a wrapped cell are wrapped alike. A clamped cell is right only if it has no neighbours.
    inherits = own.border is Border.WRAPPED or all(tap.low == tap.high == 0 for _, tap in taps)
    inherits &= all(own.agrees(group.reach(axis)) and group.length(axis) is window.length(axis) for group, _ in taps)
    if own.border is Border.WRAPPED and not inherits:
        return None
    for group, tap in taps:
        group.widen(axis, own.then(Reach().including(tap))._replace(border=own.border if inherits else None))
    return own.border is Border.CLAMPED and not inherits


class _Finder:
    def __init__(self, nest: Nest) -> None:
        self._host, self._variables, self._home = nest.host, set(nest.variables), tuple(nest.variables[-2:])
        self._anchors: list[dict[Node, tuple[Node, ...]]] = [{var: (var,)} for var in self._home]
        self._reads: dict[Node, frozenset[Place]] = {}
        self.forms: dict[Node, Node] = {}  # for each use of a stage: the stage's element, in the nest's variables
        self.elements: dict[Node, Node] = {}  # for the array that stands for each stage, inputs first
        self._arrays, self._names = dict[Node, Node](), Names()
        pending = list(nest.elements)

        def enters(node: Node) -> bool:
            return self._varies(node) and not self._adopt(node, pending)

        while pending:
            walk(filter(enters, [pending.pop()]), enters)

    def rewritten(self, roots: Sequence[Node], own: Node | None = None) -> list[Node]:
        """`roots`, reading the stages as arrays. `own` is the stage that they are."""
        b, uses = self._host.b, dict[Node, Node]()

        def enters(node: Node) -> bool:
            if node in self.forms and node is not own:
                array, b.origins = self._array(self.forms[node]), node.origins
                uses[node] = b.index(array, *filter(None, self._place(node)))
            return node not in uses and self._varies(node)

        walk(filter(enters, roots), enters)
        return replaced(b, roots, uses)

    def _array(self, form: Node) -> Node:
        if form not in self._arrays:
            host, element = self._host, self.rewritten([form], form)[0]
            self._arrays[form] = array = host.b.state(form.dtype, tuple(var.extent for var in self._home))
            array.label, self.elements[array] = self._names.fresh(form.label or "stage"), element
            host.scopes[-1].stored[array] = Stored(f"stage {array.serial}")
        return self._arrays[form]

    def _adopt(self, node: Node, pending: list[Node]) -> bool:
        """Notes `node` if it is a stencil at another place than the element's own, and says whether it is."""
        host, place = self._host, self._place(node)
        if node in self.forms:
            return self.forms[node] is not node
        # A tap's weight, or its cast, belongs to the stencil that reads the stage.
        is_wrapper = sum(map(self._varies, node.args)) == 1 and not whole_of(node).bound and not node.label
        if node.shape or node.op in ("fold", "while") or place == self._home or None in place or is_wrapper:
            return False
        if self._places_read(node) <= {place} or is_load(host, node):
            return False
        form = replaced(host.b, [node], {at: var for at, var in zip(place, self._home) if at and at is not var})[0]
        if not all(var in self._variables or host.has(var) for var in form.free):
            return False
        pending += [form] * (form not in self.forms)
        self.forms |= {node: form, form: form}
        return True

    def _varies(self, node: Node) -> bool:
        return not node.free.isdisjoint(self._home)

    def _place(self, node: Node) -> Place:
        return tuple(self._chain(node, axis)[-1] if var in node.free else None for axis, var in enumerate(self._home))

    def _chain(self, root: Node, axis: int) -> tuple[Node, ...]:
        """The indices in range that lie on every path from `root` to the axis's variable, starting with that."""
        var, chains = self._home[axis], self._anchors[axis]

        def operands(node: Node) -> list[Node]:
            return [arg for arg in node.args if var in arg.free]

        def compute(node: Node) -> tuple[Node, ...]:
            steps = takewhile(lambda step: len(set(step)) == 1, zip(*map(chains.__getitem__, operands(node))))
            chain = tuple(takewhile(lambda index: index.free <= node.free, (step[0] for step in steps)))
            is_index = node.op in _BORDERS and node.dtype is I64
            return (*chain, node) if is_index and self._host.placement.ranges.in_range(node, var.extent) else chain

        return bottom_up(root, chains, operands, compute)

    def _places_read(self, root: Node) -> frozenset[Place]:
        """Those of the loads under `root` that move along both axes."""

        def operands(node: Node) -> list[Node]:
            return [] if is_load(self._host, node) else [arg for arg in node.args if arg.free.issuperset(self._home)]

        def compute(node: Node) -> frozenset[Place]:
            own = [self._place(node)] if is_load(self._host, node) else []
            return frozenset(own).union(*map(self._reads.__getitem__, operands(node)))

        return bottom_up(root, self._reads, operands, compute)
