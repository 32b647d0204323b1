"""Gives a kernel of its own to an inner loop that fusion would repeat, or that needs another schedule."""

from collections.abc import Sequence

from ikun.lowering.analysis.forms import Known
from ikun.lowering.array.fuse import pick
from ikun.lowering.array.inner_loops import SHORT_AXIS, InnerLoops
from ikun.lowering.array.rewrite import Renamer, Substitution
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import MONOIDS, Mark, Node, nest, subscripts
from ikun.model.ir.program import Program

_ELEMENTS = Rule("store elements", "Where each element of a whole-array fold is a loop, the elements come first.")
_NEEDED = Rule("store mask", "It says for which rows a fold that may fail is needed.")
_STORED = ("mark", "part", "scatter")


class _Distributor(Renamer):
    def __init__(
        self,
        b: Builder,
        roots: Sequence[Node],
        log: Log,
        known: Known = lambda node: False,
        apart: bool = False,
        in_thread: bool = False,
    ) -> None:
        super().__init__(b)
        self._log, self._known, self._in_thread, self._substitute = log, known, in_thread, Substitution(b)
        self._orders: dict[Node, list[int]] = {}
        self._reasons: dict[Node, str] = {}
        self._loops = InnerLoops(b, roots, log.target, known, apart, in_thread)

    def keeps(self, node: Node) -> bool:
        return self._known(node)

    def leaves(self, node: Node) -> bool:
        if node.op == "tabulate" and subscripts(nest(node)[1])[0].op in _STORED:
            return False
        return node not in self._loops.lifted and node not in self._loops.split and node not in self._loops.over_arrays

    def finish(self, old: Node, new: Node) -> Node:
        if old in self._loops.split:
            return self._on_stored_elements(new)
        if old in self._loops.over_arrays:
            return self._within_rounds(new)
        if rule := self._loops.lifted.get(old):
            if (needed := self._loops.masks.get(old)) and new.free != old.free:
                return new  # its variables are numbered anew, and those of the mask are not
            element = self._lift(self._masked(new, needed) if needed else new, rule)
            self._log.fired(rule, old.origins, new, element)
            return element
        variables, element = nest(new)
        array, indices = subscripts(element)
        is_identity = variables and indices == variables and not self._loops.own(array) and array.shape == new.shape
        is_whole = is_identity and old not in self._loops.rows and len(set(variables)) == len(variables)
        # An empty map reads nothing, so it must not become a loop that can fail.
        is_same = is_whole and array.op in _STORED and (array.op == "mark" or self._loops.placement.safe(array))
        return array if is_same else new

    def _masked(self, fold: Node, needed: Node) -> Node:
        """`fold` where it is `needed`. If it can, it elsewhere skips its elements, so that all threads run it alike."""
        b, (own, init, element) = self.b, fold.args
        needed = self._stored(needed, self._loops.axes(needed), _NEEDED) if needed.depth else needed
        var, b.origins = b.var(own.extent), fold.origins
        if fold.attr not in MONOIDS or init.fallible or own.extent.fallible or self._loops.own(own.extent):
            return b.choose(needed, fold, b.const(0, fold.dtype))
        taken = b.choose(needed, self._substitute(element, {own: var}), neutral(b, fold.attr, init))
        return b.reduce(fold.attr, var, init, taken)

    def _lift(self, node: Node, rule: Rule) -> Node:
        b, regular = self.b, self._loops.regular(node)
        if rule is SHORT_AXIS and (var := self._loops.short_axis(node)):
            folds = (self._substitute(node, {var: b.const(at)}) for at in range(var.extent.attr))
            return pick(b, var, [self._side_by_side(fold) for fold in folds], eager=True)
        value, indices, split, in_use = self._loops.value_of(regular)
        # Whichever site comes first sets the order of the axes.
        axes = [in_use[at] for at in self._orders.setdefault(value, [in_use.index(var) for var in indices])]
        element = self._substitute(
            self._stored(split, axes, rule), {var: at for var, at in indices.items() if var is not at}
        )
        return element if regular is node else self._substitute(element, {regular.args[1]: node.args[1]})

    def _side_by_side(self, fold: Node) -> Node:
        if self._loops.short_axis(fold):
            return self._lift(fold, SHORT_AXIS)
        return self._stored(fold, axes, SHORT_AXIS) if (axes := self._loops.axes(fold)) else fold

    def _within_rounds(self, loop: Node) -> Node:
        """A round of `loop` works on whole arrays, so it is distributed like a program of its own."""
        b, fresh = self.b, dict[Node, Node]()
        for var in loop.args[: loop.bound]:  # other loops may bind the same variables
            fresh[var] = b.var(var.extent) if var.op == "var" else b.state(var.dtype, var.shape)
            fresh[var].label = var.label
        parts = [self._substitute(arg, fresh) for arg in loop.args[loop.bound :]]
        in_thread = self._in_thread or bool(self._loops.own(loop))
        inner = _Distributor(b, parts, self._log, lambda node: not node.free or self._known(node), in_thread=in_thread)
        parts = list(map(inner, parts))
        b.origins = loop.origins
        return self._loops.canonical(b.remake(loop, [*fresh.values(), *parts]))

    def _stored(self, node: Node, axes: Sequence[Node], rule: Rule) -> Node:
        why = node.attr.setting if node.op == "mark" else rule.explanation[0].lower() + rule.explanation[1:-1]
        array = self._loops.closed(node, axes)
        stored = self.b.mark(Mark("stored", "", self._reasons.setdefault(array, why)), array)
        stored.args[0].label = stored.args[0].label or node.label
        return self.b.index(stored, *axes)

    def _on_stored_elements(self, loop: Node) -> Node:
        if not self._loops.has_folds_for_elements(loop):
            return loop
        at, element = 1 if loop.op == "positions" else 2, self._loops.elements(loop).args[1]
        casts = [loop.args[at]]
        while casts[-1] is not element:
            casts.append(casts[-1].args[0])
        stored = self._stored(element, loop.args[:1], _ELEMENTS)
        self.b.origins = loop.origins
        for cast in casts[-2::-1]:
            stored = self.b.remake(cast, [stored])
        split = self.b.remake(loop, [*loop.args[:at], stored, *loop.args[at + 1 :]])
        self._log.fired(_ELEMENTS, loop.origins, loop, split)
        return split


def distributed(b: Builder, roots: Sequence[Node], log: Log, known: Known) -> list[Node]:
    """With the loops that were left to the scheduler stored too."""
    return list(map(_Distributor(b, roots, log, known, apart=True), roots))


def distribute(program: Program, log: Log) -> Program:
    flat = all(not root.depth and len(root.shape) < 2 for root in program.roots)
    if flat:
        return program
    distributor = _Distributor(program.builder, program.roots, log)
    distributor.prepare(program)
    # An output that is stored for others too should be stored in its own order.
    return program.with_roots(
        {root: distributor(root) for root in sorted(program.roots, key=lambda root: -len(root.shape))}
    )
