"""Sums of products, through NumPy's matmul."""

from math import prod
from typing import NamedTuple

import numpy as np

from ikun.model.evaluate.broadcasts import Broadcasts, Element
from ikun.model.ir.node import Node
from ikun.model.ir.primitives import Array

_EXACT_IN_F64 = 1 << 53


class ProductTerm(NamedTuple):
    """A term that is the product of `factors`, inside those reads of broadcasts."""

    through: list[Element]
    factors: tuple[Node, ...]

    def variables(self, factor: Node) -> frozenset[Node]:
        """Those of the term that `factor` depends on."""
        free = factor.free
        for _, variables, indices, _ in reversed(self.through):
            used = (index.free for var, index in zip(variables, indices) if var in free)
            free = free.difference(variables).union(*used)
        return free


def product_of(broadcasts: Broadcasts, term: Node) -> ProductTerm | None:
    through = []
    while element := broadcasts.elements.get(term):
        through.append(element)
        term = element.body
    return ProductTerm(through, term.args) if term.op == "mul" else None


def contracted(a: Array, b: Array) -> Array:
    """The sum of `a * b` along the last axis, in f64 for floats. The other axes broadcast."""
    if a.dtype.kind == "f":
        # BLAS may skip a zero, and so miss that it meets an infinity.
        is_exact = bool(np.isfinite(a).all() and np.isfinite(b).all())
    else:
        is_exact = prod(max(int(x.max()), -int(x.min())) for x in (a, b)) * a.shape[-1] < _EXACT_IN_F64
    if not is_exact:
        # einsum takes a repeated factor out of the sum, so infinities of both signs would not meet.
        a, b = (x if x.strides[-1] else x.copy() for x in (a, b))
        return np.asarray(np.einsum("...k,...k->...", a, b, dtype=np.float64 if a.dtype.kind == "f" else a.dtype))
    total = _matmul(a.astype(np.float64), b.astype(np.float64))
    return total if a.dtype.kind == "f" else total.astype(np.int64).astype(a.dtype)


def _matmul(a: Array, b: Array) -> Array:
    axes, shape = range(a.ndim - 1), np.broadcast_shapes(a.shape[:-1], b.shape[:-1])
    batch = [axis for axis in axes if a.shape[axis] == b.shape[axis]]
    rows, columns = ([axis for axis in axes if x.shape[axis] > y.shape[axis]] for x, y in ((a, b), (b, a)))
    order, count = [*batch, *rows, *columns], prod(shape[axis] for axis in batch)
    left, right = (x.transpose(*order, -1).reshape(count, -1, x.shape[-1]) for x in (a, b))
    result: Array = (left @ right.mT).reshape([shape[axis] for axis in order]).transpose(np.argsort(order))
    return result
