"""A job's arrays as a batch of matrices, whatever their axes: each group of axes becomes one variable."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from ikun.lowering.analysis.narrow_values import Factor
from ikun.lowering.analysis.offsets import unflatten, volume
from ikun.lowering.kernel.ir import Value
from ikun.lowering.kernel.matrix_units import MatrixUnit
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen
from ikun.model.ir import size_expr as h
from ikun.model.ir.builder import Builder
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial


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


class Matrices(NamedTuple):
    nest: Nest  # its elements are in terms of the three variables
    batch: Node
    row: Node
    column: Node
    indices: Sequence[Node]  # along each axis of the arrays
    stand_in: Node  # an array of their shape, with its extents as `indices` have them
    has_rows_in_memory: bool  # whether the arrays' last axis is the last of those of `column`

    @classmethod
    def of(cls, nest: Nest, rows: Collection[Node], columns: Collection[Node]) -> "Matrices":
        """The variables that are in neither group count the batch."""
        b, flat, at = nest.host.b, [], dict[Node, Node]()
        extents = dict(zip(nest.variables, nest.shape))
        for group in ({*nest.variables} - {*rows, *columns}, rows, columns):
            variables = [var for var in nest.variables if var in group]
            extents |= {var: _whole(b, var.extent) for var in variables if len(variables) > 1}
            flat.append(b.var(volume(b, [extents[var] for var in variables])))
            at |= zip(variables, unflatten(b, flat[-1], [extents[var] for var in variables]))
        elements = [nest.host.substitute(element, at) for element in nest.elements]
        indices, stand_in = [at[var] for var in nest.variables], b.state(elements[0].dtype, tuple(extents.values()))
        return cls(nest.of(elements), flat[0], flat[1], flat[2], indices, stand_in, nest.column in columns)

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
