"""A job's arrays as a batch of matrices, whatever their axes: each group of axes becomes one variable."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from ikun.lowering.analysis.narrow_values import Factor, in_floats, narrowed
from ikun.lowering.analysis.offsets import unflatten, volume
from ikun.lowering.kernel.ir import Value
from ikun.lowering.kernel.matrix_units import PLAIN, MatrixUnit
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.products import operands_in, terms_of
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.model.ir import size_expr as h
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I32


class Product(NamedTuple):
    fold: Node
    var: Node
    unit: MatrixUnit
    left: Factor
    right: Factor

    def define(self, code: ScalarCodegen, total: Value) -> None:
        """Gives the fold the sum of its terms."""
        k, start = code.k, self.fold.args[1]
        total = k.cast(total, self.fold.dtype.working)
        code.define(
            self.fold, total if start is neutral(code.host.b, "add", start) else k.prim("add", code.value(start), total)
        )


class Contraction(NamedTuple):
    """Folds over one variable, whose terms are made of operands of the rows and operands of the columns."""

    var: Node
    folds: Sequence[Node]
    lefts: Sequence[Factor]
    rights: Sequence[Factor]
    products: Sequence[Product]  # one for each fold, if all are sums of products that a unit takes

    @classmethod
    def of(cls, host: PlanBuilder, folds: Sequence[Node], row: Node, column: Node) -> "Contraction | None":
        var = host.b.var(folds[0].args[0].extent)
        terms = [term for fold in folds for term in terms_of(host.rebound(fold, var))]
        if all(fold.op == "reduce" and fold.attr == "add" and fold.args[2].op == "mul" for fold in folds):
            pairs = [host.b.remake(term, sorted(term.args, key=lambda each: column in each.free)) for term in terms]
            found = narrowed(host.target, host.placement.ranges, pairs) or in_floats(host.target, pairs)
            if found and not any(column in pair.args[0].free or row in pair.args[1].free for pair in pairs):
                _, lefts, rights = (list(dict.fromkeys(each)) for each in zip(*found))
                return cls(var, folds, lefts, rights, [Product(fold, var, *each) for fold, each in zip(folds, found)])
        if not (operands := operands_in(host, terms, var, row, column)):
            return None
        lefts, rights = (
            [Factor(part, part.dtype.working if part.dtype.working.bytes >= 4 else I32) for part in side]
            for side in operands[1:]
        )
        return cls(var, folds, lefts, rights, [])

    @property
    def unit(self) -> MatrixUnit:
        return self.products[0].unit if self.products else PLAIN

    @property
    def operands(self) -> list[Factor]:
        return [*self.lefts, *self.rights]

    @property
    def element_bytes(self) -> int:
        """Of its narrowest operand, in shared memory."""
        return min(factor.dtype.bytes for factor in self.operands)


class Matrices(NamedTuple):
    nest: Nest  # its elements are in terms of the three variables
    batch: Node
    row: Node
    column: Node
    indices: Sequence[Node]  # along each axis of the arrays
    stand_in: Node  # an array of their shape, with its extents as `indices` have them
    run: Node  # how many columns lie side by side in the arrays

    @classmethod
    def of(cls, nest: Nest, rows: Sequence[Node], columns: Sequence[Node]) -> "Matrices":
        """The variables that are in neither group count the batch. In each group, the last changes fastest."""
        b, flat, at = nest.host.b, [], dict[Node, Node]()
        extents = dict(zip(nest.variables, nest.shape))
        for variables in ([var for var in nest.variables if var not in (*rows, *columns)], rows, columns):
            extents |= {var: _whole(b, var.extent) for var in variables if len(variables) > 1}
            flat.append(b.var(volume(b, [extents[var] for var in variables])))
            at |= zip(variables, unflatten(b, flat[-1], [extents[var] for var in variables]))
        elements = [nest.host.substitute(element, at) for element in nest.elements]
        indices, stand_in = [at[var] for var in nest.variables], b.state(elements[0].dtype, tuple(extents.values()))
        run = volume(b, [extents[var] for var in takewhile(columns.__contains__, nest.variables[::-1])])
        return cls(nest.of(elements), flat[0], flat[1], flat[2], indices, stand_in, run)

    def offset(self, code: ScalarCodegen) -> Value:
        """Of the current element, in each array."""
        return code.offset(self.stand_in, self.indices)

    @property
    def variables(self) -> tuple[Node, Node, Node]:
        return self.batch, self.row, self.column

    def tiles(self, rows: h.Expr, columns: h.Expr) -> h.Expr:
        """How many tiles of that shape cover them."""
        batch, height, width = map(self.nest.size, self.variables)
        return h.product(batch, h.ceil_div(height, rows), h.ceil_div(width, columns))


def _whole(b: Builder, extent: Node) -> Node:
    """The same extent, in a form that products do not multiply out: that gives long offsets, with loose bounds."""
    return b.prim("max", extent, b.zero) if len(Polynomial.of(extent).terms) > 1 else extent
