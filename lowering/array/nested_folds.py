"""Makes a fold of folds one fold over all their axes, in the order of memory, however the axes were spelt."""

from collections import Counter
from collections.abc import Sequence
from math import isfinite
from typing import NamedTuple

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import is_short, is_window
from ikun.lowering.analysis.offsets import divided, exactly_over, unflatten, volume
from ikun.lowering.analysis.placement import Placement
from ikun.lowering.array.rewrite import Renamer, Substitution, replaced
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import MONOIDS, UNROUNDED, Node, subscripts, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.program import Program

_MERGED = Rule("merge folds", "A fold of folds by one function is one fold over all their axes, so nothing is stored.")
_REORDERED = Rule("reorder folds", "Of the folds over a window, the innermost goes along the rows of memory.")


class _Nest(NamedTuple):
    levels: list[Node]  # outermost first
    steps: list[tuple[Node, Node]]  # what is done to an inner fold's result, with the fold round that
    order: list[Node]  # the variables, as they come in memory
    is_window: bool


def _scales(step: Node) -> bool:
    """Whether `step` only retypes its first operand, or multiplies or divides it by a size or a finite number."""
    if step.op == "cast":
        return step.attr == UNROUNDED or (step.args[0].dtype.is_half and step.dtype is step.args[0].dtype.working)
    if step.op not in ("mul", "truediv") or (factor := step.args[1]).free:
        return False
    is_size = factor.op == "cast" and not factor.args[0].dtype.is_float and not factor.depth and not factor.fallible
    return is_size or (factor.op == "const" and isfinite(factor.attr) and factor.attr != 0)


def _nest_of(b: Builder, placement: Placement, fold: Node) -> _Nest | None:
    levels, steps = [fold], list[tuple[Node, Node]]()
    while fold.op == "reduce" and fold.attr in MONOIDS:
        inner, between = levels[-1].args[2], []
        while fold.attr == "add" and fold.dtype.is_float and _scales(inner):
            between.append((inner, levels[-1]))
            inner = inner.args[0]
        if inner.op != "reduce" or inner.attr != fold.attr or inner.args[1] is not neutral(b, fold.attr, inner.args[1]):
            break
        extent, outer = inner.args[0].extent, [level.args[0] for level in levels]
        if extent.free or extent.fallible or extent.depth or not inner.free.issuperset(outer):
            break
        levels.append(inner)
        steps += between
    if len(levels) < 2 or fold.args[0].extent.free:
        return None
    variables = [level.args[0] for level in levels]
    # A load that lacks a variable is shared, as in a product, and a tile gains more from that.
    loads = [n for n in placement.body(levels[-1]).inside if is_element(n) and levels[-1].free <= n.free]
    loads = [load for load in loads if subscripts(load)[0].free.isdisjoint(variables)]
    if not loads:
        return None
    indices = subscripts(loads[-1])[1]
    order = sorted(variables, key=lambda var: max(at for at, index in enumerate(indices) if var in index.free))
    in_window = all(map(is_window, loads)) or all(map(is_short, levels))
    return None if in_window and order == variables else _Nest(levels, steps, order, in_window)


def innermost_merged(b: Builder, placement: Placement, fold: Node) -> Node:
    """The last of the folds that this pass would make one with `fold`."""
    found = _nest_of(b, placement, fold)
    return found.levels[-1] if found and not found.is_window else fold


def _kind(fold: Node) -> object:
    """The same for two folds that may be one value, read at other indices."""
    below = list(walk(fold.args[2:], lambda node: bool(node.free) and node.op != "var"))
    arrays = frozenset(subscripts(node)[0] for node in below if is_element(node))
    return (
        fold.attr,
        fold.args[0].extent,
        arrays,
        tuple(sorted(n.op for n in below if n.dtype.is_float and not n.shape)),
    )


class _Merger(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log, self._placement, self._substitute = log, Placement(), Substitution(self.b)
        nodes = list(walk(program.roots))
        folds = [node for node in nodes if node.op == "reduce"]
        nests = {fold: found for fold in folds if (found := _nest_of(self.b, self._placement, fold))}
        inner = {level for found in nests.values() for level in found.levels[1:]}
        uses = Counter(arg for node in nodes for arg in node.args if arg in inner) if inner else Counter()
        # An inner fold that is needed by itself too is stored, and the outer one reads that.
        needed = {_kind(fold) for fold in folds if fold.free and (fold not in inner or uses[fold] > 1)} if inner else ()
        self.outermost = {
            fold
            for fold, found in nests.items()
            if fold not in inner and not any(_kind(level) in needed for level in found.levels[1:])
        }

    def leaves(self, node: Node) -> bool:
        return node not in self.outermost

    def finish(self, old: Node, new: Node) -> Node:
        if old not in self.outermost or not (found := _nest_of(self.b, self._placement, new)):
            return new
        b, (_, init, _) = self.b, new.args
        b.origins = frozenset[str]().union(*(level.origins for level in found.levels))
        total = self._folded(found, init if not found.steps else found.levels[-1].args[1])
        for step, around in reversed(found.steps):
            scaled = b.remake(step, [total, *step.args[1:]])
            # The mean of nothing is NaN, but a sum of no such means is not.
            is_empty = b.prim("eq", around.args[0].extent, b.zero)
            total = b.prim("select", is_empty, total, scaled) if step.op == "truediv" else scaled
        if found.steps and init is not neutral(b, new.attr, init):
            total = b.prim(new.attr, init, total)
        total.label = new.label
        self._log.fired(_REORDERED if found.is_window else _MERGED, b.origins, new, total)
        return Renamer(b)(total)

    def _folded(self, found: _Nest, init: Node) -> Node:
        b, last, extents = self.b, found.levels[-1], [var.extent for var in found.order]
        variables: Sequence[Node] = list(map(b.var, extents)) if found.is_window else [b.var(volume(b, extents))]
        indices = variables if found.is_window else unflatten(b, variables[0], extents)
        total = self._substitute(last.args[2], dict(zip(found.order, indices)))
        # An axis that is itself several is taken apart as if they had been given one by one, so equal loads are one.
        sizes = {index: Polynomial.of(extent) for index, extent in zip(indices, extents)}
        splits = (node for node in walk([total]) if node.op == "quotient" and node.args[0] in sizes)
        exact = (node for node in splits if exactly_over(sizes[node.args[0]], Polynomial.of(node.args[1])))
        total = replaced(b, [total], {node: divided(b, *node.args) for node in exact})[0]
        for var in reversed(variables):
            total = b.reduce(last.attr, var, init if var is variables[0] else last.args[1], total)
        return total


def merge_folds(program: Program, log: Log) -> Program:
    """A CPU's task does as well with the loops as they are, and would have to divide to take the axes apart."""
    if not log.target.gpu or all(root.depth < 2 for root in program.roots):
        return program
    merger = _Merger(program, log)
    return merger.program(program) if merger.outermost else program
