"""A product, then maps and folds along its rows, and perhaps a second product, which can be one kernel.

    for batch, row, column:
        score(key) = sum(left(batch, row, d) * right(batch, key, d) for d)              one or two of these
        out = epilogue(fold(f(score(key)) for key), ..., sum(g(score(key)) * value(batch, key, column) for key))

Attention and a two-layer perceptron have this shape. Folds that read other folds are first put in one pass.
"""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from ikun.lowering.analysis.forms import evaluated, is_long, is_long_fold, is_loop, needs_memory, within
from ikun.lowering.analysis.masks import Mask, masks_of
from ikun.lowering.analysis.narrow_values import Factor, in_floats, is_matrix_product, is_sum_of_products, narrowed
from ikun.lowering.analysis.placement import Need
from ikun.lowering.array.one_pass import OnePass, RunningMaximum
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.kernel.matrix_units import HELD_TF32, UNITS
from ikun.lowering.schedule.analysis.matrices import Contraction, Matrices, Product
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_load
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.trace import Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts, walk
from ikun.model.ir.scalars import F16, F32

_CHAINED = Rule(
    "chain products", "A product's results stay on chip, where they are folded along its rows or multiplied again."
)
DEEPEST, WIDEST = 256, 256  # past these, storing the middle costs less than keeping or repeating it
MOST_FIRSTS = 2
_MOST_ROW_FOLDS, _MOST_HEADS = 6, 64


class Chain(NamedTuple):
    matrices: Matrices
    one_pass: OnePass
    first: Contraction
    maximum: RunningMaximum | None
    row_folds: Sequence[Node]  # other than the maximum
    second: Product | None

    @classmethod
    def of(cls, nest: Nest, any_fold: bool = False) -> "Chain | str":
        """Or else why not. With `any_fold` it has no second product, and the first need not be a sum of products."""
        host, folds = nest.host, _outer_folds(nest.host, nest.elements)
        inner = _inner_loops(host, folds)
        if not inner or not all(map(is_long_fold if any_fold else is_sum_of_products, inner)):
            return "it has no folds of one length along the rows of a product"
        if not all(any(var in fold.free for fold in folds) or var.extent is host.b.one for var in nest.variables):
            return "its folds are the same along an axis"
        matrices = Matrices.of(nest, *_groups(nest, folds))
        folds = _outer_folds(host, matrices.nest.elements)
        if not folds or not (one_pass := OnePass.of(host.b, host.placement, folds)) or len(one_pass.maxima) > 1:
            return "its folds read one another in a way that has no repair term"
        elements = replaced(host.b, matrices.nest.elements, one_pass.results)
        matrices, folds = matrices._replace(nest=matrices.nest.of(elements)), _outer_folds(host, elements)
        if not (first := _first_products(matrices, folds, one_pass.var)) or not (first.products or any_fold):
            return "the loops in its folds are not one or two products of rows and keys"
        maximum, wide = next(iter(one_pass.maxima), None), [fold for fold in folds if matrices.column in fold.free]
        row_folds = [fold for fold in folds if fold not in wide and not (maximum and fold is maximum.fold)]
        second = _second_product(matrices, wide[0], one_pass.var) if len(wide) == 1 and not any_fold else None
        if wide and not second:
            return "what differs along its columns is not one product"
        if len(row_folds) > _MOST_ROW_FOLDS or (maximum and maximum.fold.dtype is not F32):
            return "a lane has no room for its folds"
        return cls(matrices, one_pass, first, maximum, row_folds, second)

    def report(self) -> None:
        self.one_pass.report(log := self.matrices.nest.host.log)
        log.fired(_CHAINED, self.matrices.nest.job.origins)

    @property
    def key(self) -> Node:
        return self.one_pass.var

    @property
    def depth(self) -> Node:
        """The variable of the first products' sums."""
        return self.first.var

    @property
    def firsts(self) -> Sequence[Product]:
        return self.first.products

    @property
    def lefts(self) -> Sequence[Factor]:
        return self.first.lefts

    @property
    def rights(self) -> Sequence[Factor]:
        return self.first.rights

    @property
    def fits(self) -> h.Expr:
        """The sizes at which the middle is worth keeping on chip."""
        depth, columns = map(self.matrices.nest.size, (self.depth, self.matrices.column))
        return h.every(h.call("lt", 0, depth), h.call("le", depth, DEEPEST), h.call("le", columns, WIDEST))

    @property
    def is_score_plain(self) -> bool:
        """Whether a score needs only the first products, and masks that read nothing along the keys."""
        if not self.maximum:
            return not self.second
        host, conditions = self.matrices.nest.host, [mask.condition for mask in self.masks]
        reads = (node for node in all_nodes(host, conditions) if is_load(host, node) and self.key in node.free)
        given = {*self.first.folds, *conditions}
        return not any(reads) and self.key not in walk([self.maximum.score], lambda node: node not in given)

    @property
    def masks(self) -> list[Mask]:
        """Those outside which no fold gets anything."""
        if any(node.op in ("trap", "foreign") for node in self.matrices.nest.nodes):
            return []  # a skipped tile would skip its checks
        maximum, terms = self.maximum, {fold: fold.args[2] for fold in self.row_folds}
        terms |= {self.second.fold: self.second.left.value} if self.second else {}
        if maximum:
            terms = {maximum.fold: maximum.score} | {fold: terms[fold] for fold in terms if fold not in maximum.sums}
        nothing = {"add": 0, "max": -inf, "min": inf}
        first, *rest = (masks_of(terms[fold], nothing[fold.attr]) if fold.attr in nothing else [] for fold in terms)
        return [mask for mask in first if all(mask in others for others in rest)]


def is_safe_here(host: PlanBuilder, node: Node) -> bool:
    """Whether a thread may evaluate `node` where it is not needed. The arrays that it reads are there already."""
    arrays = {subscripts(each)[0] for each in all_nodes(host, [node]) if is_load(host, each)}
    given = {array: host.b.state(array.dtype, array.shape) for array in arrays if not host.placement.safe(array)}
    return host.placement.safe(replaced(host.b, [node], given)[0])


def _outer_folds(host: PlanBuilder, elements: Sequence[Node]) -> list[Node]:
    """The long loops of `elements`, if they are built-in folds of one length that may all be run; else none."""
    needs = evaluated(host.placement, elements, host.has)
    loops = sorted(filter(is_long, needs), key=hash)
    if any(loop.op != "reduce" for loop in loops) or len({loop.args[0].extent for loop in loops}) != 1:
        return []
    sure = {loop for loop in loops if needs[loop] is Need.ALWAYS or host.placement.safe(loop)}
    for loop in reversed(loops):  # where one has no rounds, and so needs nothing, neither have the others
        parts = host.placement.body(loop).captured if loop in sure else {}
        inner = evaluated(host.placement, [part for part in parts if parts[part] is Need.ALWAYS], host.has)
        sure.update(node for node in inner if inner[node] is Need.ALWAYS)
    return loops if sure.issuperset(loops) and host.knows(loops[0].args[0].extent) else []


def _inner_loops(host: PlanBuilder, folds: Sequence[Node]) -> list[Node]:
    inside = within(host.placement, {node for fold in folds for node in host.placement.body(fold).inside})
    return sorted((node for node in inside if is_loop(node) or needs_memory(node)), key=hash)


def _groups(nest: Nest, folds: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The variables of the rows and those of the columns."""
    rows, columns = set(nest.variables), set[Node]()
    for fold in folds:
        for first in _inner_loops(nest.host, [fold]):
            loads = (node for node in all_nodes(nest.host, [first]) if is_load(nest.host, node))
            operands = first.args[2].args if is_matrix_product(first) else loads
            rows.difference_update(*(each.free for each in operands if fold.args[0] in each.free))
            rows &= first.free
        if is_sum_of_products(fold):
            value, weight = sorted(fold.args[2].args, key=lambda factor: factor.depth)
            if own := value.free.intersection(nest.variables) - weight.free:
                rows, columns = rows - value.free, columns | own
    down = [var for var in nest.variables if var in rows]
    if columns and nest.host.target.gpu:  # heads that share keys go side by side, so a tile's rows are alike to a mask
        down.sort(key=lambda var: var.extent.op == "const" and var.extent.attr <= _MOST_HEADS)
    return down, [var for var in nest.variables if var in columns]


def _first_products(matrices: Matrices, folds: Sequence[Node], key: Node) -> Contraction | None:
    host = matrices.nest.host
    loops, bodies = _inner_loops(host, folds), [host.placement.body(fold).inside for fold in folds]
    if not 0 < len(loops) <= MOST_FIRSTS or len({loop.args[0].extent for loop in loops}) > 1:
        return None
    # Staging computes the operands everywhere, so no choice may be what keeps them from failing.
    are_sure = all(is_safe_here(host, loop) or any(body.get(loop) is Need.ALWAYS for body in bodies) for loop in loops)
    if not are_sure or not host.knows(loops[0].args[0].extent) or _inner_loops(host, loops):
        return None
    # Past the end of an axis a tile has the results of other rows or keys, which could fail a check.
    checked = (node.args[0] for body in bodies for node in body if node.op == "if" and node.fallible)
    if any(matrices.column in loop.free for loop in loops) or {*loops}.intersection(
        walk(checked, lambda n: bool(n.free))
    ):
        return None
    return Contraction.of(host, loops, matrices.row, key)


def _second_product(matrices: Matrices, fold: Node, key: Node) -> Product | None:
    host = matrices.nest.host
    if not is_sum_of_products(fold):
        return None
    weight, value = sorted((term := host.rebound(fold, key).args[2]).args, key=lambda x: matrices.column in x.free)
    term = host.b.remake(term, [weight, value])
    if (
        matrices.column in weight.free
        or matrices.row in value.free
        or any(map(is_loop, evaluated(host.placement, [value], host.has)))
    ):
        return None
    found = narrowed(host.target, host.placement.ranges, [term])
    if not (found := found if found and term.dtype.is_float else in_floats(host.target, [term])):
        return None
    unit, left, right = found[0]
    if left.dtype.is_fp8:  # that unit's left fragments are not where lanes hold the results of the first product
        unit, left, right = UNITS["mma_f16"], Factor(left.value, F16), Factor(right.value, F16)
    return Product(fold, key, HELD_TF32 if unit.name == HELD_TF32.name else unit, left, right)
