"""What the generator knows of a value: its type, and how large its floats can be.

In the exact mode, every float is a whole number, an infinity or NaN, and is kept small enough that sums and products
are exact. So no order of a fold, no contraction and no wider arithmetic changes a result.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.scalars import SCALARS
from tests.model.graphs import Draft

SIGNED, UNSIGNED = ("i8", "i16", "i32", "i64"), ("u8", "u16", "u32", "u64")
INTEGERS = SIGNED + UNSIGNED
EXACT = {"bf16": 1 << 8, "f16": 1 << 11, "f32": 1 << 24, "f64": 1 << 53}  # every whole number up to this is a value
FP8 = ("f8e4m3", "f8e5m2")
SMALL = 9  # the largest float in an input, a literal or a loop's state
STAND_IN = "stand_in"  # the input whose value takes the place of a failure, in a graph's harmless twin


@dataclass(eq=False)
class Size:
    """`text` is its spelling in an input's type. `make(element, inner shape, depth, scope)` gives an array so long."""

    draft: Draft | int
    most: int
    text: str | None = None
    make: Callable | None = None

    @property
    def literal(self):
        return self.draft if isinstance(self.draft, int) else None


class Struct(NamedTuple):
    fields: tuple[str, ...]
    is_record: bool

    def __str__(self):
        if self.is_record:
            return "{" + ", ".join(f"{name}: {scalar}" for name, scalar in zip("pqr", self.fields)) + "}"
        return f"({', '.join(self.fields)})"

    def part(self, of, place):
        return f"{of}.{'pqr'[place]}" if self.is_record else f"{of}[{place}]"

    def join(self, parts):
        if self.is_record:
            return "{" + ", ".join(f"'{name}': {part}" for name, part in zip("pqr", parts)) + "}"
        return f"({', '.join(parts)})"


class Type(NamedTuple):
    element: str | Struct
    shape: tuple[Size, ...] = ()

    def __str__(self):
        return str(self.element) + (f"[{', '.join(size.text for size in self.shape)}]" if self.shape else "")

    @property
    def row(self):
        return Type(self.element, self.shape[1:])

    def rows(self, size):
        return Type(self.element, (size, *self.shape))

    def of(self, element):
        return Type(element, self.shape)

    @property
    def is_plain(self):
        return isinstance(self.element, str)

    @property
    def is_float(self):
        return self.element in EXACT

    @property
    def is_integer(self):
        return self.element in INTEGERS

    @property
    def is_number(self):
        return self.is_float or self.is_integer

    @property
    def is_declarable(self):
        return all(size.text for size in self.shape)


@dataclass(eq=False)
class Term:
    draft: Draft
    type: Type
    bound: float = SMALL  # of its finite floats
    below: Size | None = None  # it is an index that is in range for that size


@dataclass(eq=False)
class Scope:
    """The terms and sizes that may be used again here. `bound` are the parameters of the enclosing functions."""

    terms: list[Term] = field(default_factory=list)
    sizes: list[Size] = field(default_factory=list)
    bound: tuple[Term, ...] = ()
    parent: "Scope | None" = None

    def inner(self, *bound):
        return Scope([*self.terms, *bound], [*self.sizes], (*self.bound, *bound), self)

    def is_within(self, other):
        return self is other or (self.parent is not None and self.parent.is_within(other))


def dtype_of(element):
    if isinstance(element, str):
        return stored_dtype(SCALARS[element])
    names = "pqr" if element.is_record else ("f0", "f1", "f2")
    return np.dtype([(name, dtype_of(scalar)) for name, scalar in zip(names, element.fields)])


def sample(rng, element, shape, extreme, is_real=False):
    """Small numbers; if `extreme`, among them a few of those at which arithmetic goes wrong."""
    dtype = dtype_of(element)
    if isinstance(element, Struct):
        array = np.zeros(shape, dtype)
        for name, scalar in zip(dtype.names, element.fields):
            array[name] = sample(rng, scalar, shape, extreme, is_real)
        return array
    if element == "bool":
        return np.asarray(rng.random(shape) < rng.choice([0.5, 0.5, 0.02, 0.98]))
    array = np.array(rng.integers(0 if element in UNSIGNED else -SMALL, SMALL + 1, shape)).astype(dtype)
    if is_real and SCALARS[element].is_float:
        array = np.array(rng.standard_normal(shape) + rng.choice([0, 0, 1, 3])).astype(dtype)
    if extreme and SCALARS[element].is_float:
        odd, share = np.array([np.nan, np.inf, -np.inf, -0.0], dtype), min(0.3, 1.5 / max(array.size, 1))
    elif extreme:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        odd, share = np.array([low, low + 1, high, high - 1, high // 2 + 1, high // 3, 8 * dtype.itemsize], dtype), 0.3
    else:
        return array
    return np.where(rng.random(shape) < share, rng.choice(odd, shape), array).astype(dtype)
