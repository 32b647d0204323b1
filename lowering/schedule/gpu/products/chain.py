"""A product, then maps and folds along its rows, and perhaps a second product: one kernel that stores none of it.

    for batch, row, column:
        score(key) = sum(left(batch, row, d) * right(batch, key, d) for d)
        out = epilogue(fold(f(score(key)) for key), ..., sum(g(score(key)) * value(batch, key, column) for key))

Attention and a two-layer perceptron have this shape. Folds that read other folds are first put in one pass. This file
finds the shape and picks the tiles; `chain_block` writes the kernel.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ikun.lowering.analysis.forms import evaluated, is_long, is_loop, needs_memory, within
from ikun.lowering.analysis.narrow_values import SHORTEST_SUM, Factor, narrowed
from ikun.lowering.analysis.placement import Need
from ikun.lowering.array.one_pass import OnePass, RunningMaximum
from ikun.lowering.array.rewrite import replace
from ikun.lowering.kernel.matrix_units import SIMDGROUP
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.gpu.products.matmul import Product
from ikun.lowering.schedule.gpu.products.matrices import Matrices
from ikun.lowering.schedule.gpu.products.staging import is_copied
from ikun.lowering.schedule.gpu.products.tilings import Tiling, shared_limit
from ikun.lowering.target import VECTOR_BYTES, WARP
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import F32

WARPS = 4
_DEEPEST, _WIDEST = 256, 256  # past these, storing the middle costs less than keeping or repeating it
_MOST_COLUMNS, _MOST_ROW_FOLDS = 128, 6


class Chain(NamedTuple):
    matrices: Matrices
    one_pass: OnePass
    first: Product
    maximum: RunningMaximum | None
    row_folds: Sequence[Node]  # other than the maximum
    second: Product | None

    @classmethod
    def of(cls, nest: Nest) -> "Chain | str":
        """Or else why not."""
        host, folds = nest.host, _outer_folds(nest.host, nest.elements)
        if not any(_first_product(host, fold) for fold in folds):
            return "it has no folds of one length along the rows of a product"
        rows, columns = _groups(nest, folds)
        if not all(any(var in fold.free for fold in folds) for var in nest.variables):
            return "its folds are the same along an axis"
        matrices = Matrices.of(nest, rows, columns)
        folds = _outer_folds(host, matrices.nest.elements)
        if not folds or not (one_pass := OnePass.of(host.b, host.placement, folds)) or len(one_pass.maxima) > 1:
            return "its folds read one another in a way that has no repair term"
        elements = replace(host.b, matrices.nest.elements, one_pass.results)
        matrices, folds = matrices._replace(nest=matrices.nest.of(elements)), _outer_folds(host, elements)
        maximum = next(iter(one_pass.maxima), None)
        if len(firsts := {loop for fold in folds for loop in _inner_loops(host, fold)}) != 1:
            return "its folds have other loops in them than one product"
        first = _product(host, (fold := firsts.pop()), host.b.var(fold.args[0].extent), one_pass.var)
        if not first or matrices.row in first.right.value.free or matrices.column in fold.free:
            return "the inner product is not one for matrix units"
        if not host.placement.safe(fold) and Need.ALWAYS not in (
            host.placement.body(x).inside.get(fold) for x in folds
        ):
            return "the inner product may fail where a choice would have spared it"
        wide = [fold for fold in folds if matrices.column in fold.free]
        row_folds = [fold for fold in folds if fold not in wide and not (maximum and fold is maximum.fold)]
        second = _product(host, wide[0], one_pass.var, matrices.column) if len(wide) == 1 else None
        if wide and not (second and _takes_scores(host, second, matrices)):
            return "the second product is not one of halves"
        if len(row_folds) > _MOST_ROW_FOLDS or (maximum and maximum.fold.dtype is not F32):
            return "a lane has no room for its folds"
        chain = cls(matrices, one_pass, first, maximum, row_folds, second)
        return chain if chain.when != 0 else "the products are too wide to keep in registers"

    @property
    def key(self) -> Node:
        return self.one_pass.var

    @property
    def when(self) -> h.Expr:
        """The sizes that it is for."""
        size, depths = self.matrices.nest.size, [depth for depth in self._depths() if self._tile(depth, False)]
        depth, columns = size(self.first.var), size(self.matrices.column)
        fits = h.call("le", depth, max(depths, default=0)), h.call("le", columns, _WIDEST)
        return h.every(h.call("lt", 0, depth), *fits)

    def _depths(self) -> list[int]:
        """The lengths of the first product's sum that tiles are made for."""
        extent, step = self.first.var.extent, 4 * VECTOR_BYTES // self.first.left.dtype.bytes
        if extent.op != "const":
            return [_DEEPEST // 4, _DEEPEST // 2, _DEEPEST]
        return [-(-extent.attr // step) * step] if extent.attr <= _DEEPEST else []

    def _tile(self, depth: int, is_tall: bool) -> Tiling | None:
        """The largest tile that fits, with one matrix instruction's rows for each warp, or two if `is_tall`."""
        extent, target = self.matrices.column.extent, self.matrices.nest.host.target
        rows = WARPS * self.first.unit.m * (1 + is_tall)
        columns = min(-(-extent.attr // 32) * 32 if extent.op == "const" else max(depth, 64), _MOST_COLUMNS)
        size, value_size = self.first.left.dtype.bytes, self.second.right.dtype.bytes if self.second else 0
        for keys in (64, 32)[self.first.unit is SIMDGROUP : 2 - is_tall]:
            if (shared := (rows + keys) * depth * size + keys * columns * value_size) <= shared_limit(target):
                constants = {"TILE_M": rows, "TILE_N": columns, "KEYS": keys, "DEPTH": depth, "THREADS": WARPS * WARP}
                return Tiling("", 1, constants | {"WIDTH": VECTOR_BYTES // size}, shared)
        return None

    def tilings(self) -> Iterator[Tiling]:
        size, target = self.matrices.nest.size, self.matrices.nest.host.target
        # Operands that pass through registers leave no room there for tall tiles.
        operands = [(self.first.right, self.key, self.first.var)]
        operands += [(self.second.right, self.matrices.column, self.key)] if self.second else []
        has_room = target.name != "cuda" or all(is_copied(self.matrices.nest.host, *each) for each in operands)
        short = [tiling for depth in self._depths() if (tiling := self._tile(depth, False))]
        for tiling in short:
            depth = tiling.constants["DEPTH"]
            name, fits = (
                f"_{depth}" * (len(short) > 1),
                1 if tiling is short[-1] else h.call("le", size(self.first.var), depth),
            )
            if not (has_room and (tall := self._tile(depth, True))):
                yield tiling._replace(suffix=name, when=fits)
                continue
            rows = tall.constants["TILE_M"]
            blocks = self.matrices.tiles(rows, tall.constants["TILE_N"])
            is_busy = h.every(
                h.call("lt", rows // 2, size(self.matrices.row)), h.call("le", target.resident_blocks // 8, blocks)
            )
            yield tiling._replace(suffix=f"{name}_short", when=h.every(fits, h.call("not", is_busy)))
            yield tall._replace(suffix=f"{name}_tall", when=fits)
        yield short[-1]._replace(suffix="_unaligned", constants={**short[-1].constants, "WIDTH": 1})


def _outer_folds(host: PlanBuilder, elements: Sequence[Node]) -> list[Node]:
    """The long loops of `elements`, if they are built-in folds of one length that may all be run; else none."""
    needs = evaluated(host.placement, elements, host.has)
    loops = sorted(filter(is_long, needs), key=hash)
    sure = {loop for loop in loops if needs[loop] is Need.ALWAYS or host.placement.safe(loop)}
    for loop in reversed(loops):  # where one has no rounds, and so needs nothing, neither have the others
        parts = host.placement.body(loop).captured if loop in sure and is_loop(loop) else {}
        inner = evaluated(host.placement, [part for part in parts if parts[part] is Need.ALWAYS], host.has)
        sure.update(node for node in inner if inner[node] is Need.ALWAYS)
    is_sure = sure.issuperset(loops)
    if not is_sure or any(loop.op != "reduce" for loop in loops) or len({x.args[0].extent for x in loops}) != 1:
        return []
    return loops if host.knows(loops[0].args[0].extent) else []


def _inner_loops(host: PlanBuilder, fold: Node) -> list[Node]:
    return [
        node for node in within(host.placement, host.placement.body(fold).inside) if is_loop(node) or needs_memory(node)
    ]


def _first_product(host: PlanBuilder, fold: Node) -> Node | None:
    loops = _inner_loops(host, fold)
    return loops[0] if len(loops) == 1 and _is_sum_of_products(loops[0]) else None


def _is_sum_of_products(fold: Node) -> bool:
    return fold.op == "reduce" and fold.attr == "add" and fold.args[2].op == "mul"


def _groups(nest: Nest, folds: Sequence[Node]) -> tuple[set[Node], set[Node]]:
    """The variables of the rows and those of the columns."""
    rows, columns = set(nest.variables), set[Node]()
    for fold in folds:
        if not (first := _first_product(nest.host, fold)):
            continue
        rows.difference_update(*(each.free for each in first.args[2].args if fold.args[0] in each.free))
        rows &= first.free
        if _is_sum_of_products(fold):
            value, weight = sorted(fold.args[2].args, key=lambda factor: factor.depth)
            if own := value.free.intersection(nest.variables) - weight.free:
                rows, columns = rows - value.free, columns | own
    return rows, columns


def _product(host: PlanBuilder, fold: Node, var: Node, of_right: Node) -> Product | None:
    """`fold` over `var`, if its terms are for matrix units, and only their right factors have that variable."""
    extent = fold.args[0].extent
    if not _is_sum_of_products(fold) or not host.knows(extent) or (extent.op == "const" and extent.attr < SHORTEST_SUM):
        return None
    term = host.rebound(fold, var).args[2]
    term = host.b.remake(term, sorted(term.args, key=lambda factor: of_right in factor.free))
    found = narrowed(host.target, host.placement.ranges, [term])
    return Product(fold, var, *found[0]) if found and of_right not in term.args[0].free else None


def _takes_scores(host: PlanBuilder, second: Product, matrices: Matrices) -> bool:
    """Whether the first product's results, as lanes hold them, are the left fragments of `second`."""
    value: Factor = second.right
    is_plain = not any(map(is_loop, evaluated(host.placement, [value.value], host.has)))
    return is_plain and matrices.row not in value.value.free and (second.unit is SIMDGROUP or value.dtype.is_half)
