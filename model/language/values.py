"""What a wire carries while a graph is elaborated. Typed scalars and arrays are plain IR nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, TypeAlias

from ikun.model.ir.builder import Shape
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, F32, I32, I64, U64, Number, Scalar
from ikun.model.language.types import fields_text


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    """A number that has no type yet."""

    value: Number
    shape: Shape = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and repr(self.value) == repr(other.value)

    def __hash__(self) -> int:
        return hash(repr(self.value))

    @property
    def default(self) -> Scalar:
        """Its type if it meets no other."""
        if isinstance(self.value, bool | float):
            return BOOL if isinstance(self.value, bool) else F32
        return I32 if I32.lowest <= self.value <= I32.highest else I64 if self.value <= I64.highest else U64


@dataclass(slots=True, eq=False)
class Untyped:
    """A value made of literals that is not one number: a Choice or an array of them, or an operator on those."""

    default: Scalar
    shape: Shape
    operands: tuple[Literal | Untyped, ...]
    build: Callable[[Scalar, list[Node]], Node]  # from the operands, once they have that type
    integral: bool = False  # it must be computed in integers, even to meet a float
    cond: Node | None = None  # set for a small tree of Choices of numbers, over which operators distribute
    arms: int = 0
    made: dict[Scalar, Node] = field(default_factory=dict)


@dataclass(frozen=True, slots=True, eq=False)
class Struct:
    """A tuple or a record, or an array of them with `rank` axes, which every item then starts with."""

    names: tuple[str, ...]
    items: tuple[Value, ...]
    is_tuple: bool
    rank: int = 0


@dataclass(frozen=True, slots=True)
class Text:
    value: str


class Function:
    """A function as a value on a wire. `functions.Inlinable` says how to call one."""

    name = ""  # set on a bare operator
    monoid: str | None = None  # set on a bare operator that is one


@dataclass(frozen=True, slots=True, eq=False)
class Exit:
    """Where `cond` holds the enclosing Lambda returns `value`; elsewhere this is `rest`."""

    cond: Node
    value: Value
    rest: Value


@dataclass(frozen=True, slots=True, eq=False)
class Modifier:
    """A context or a constraint."""

    kind: str
    setting: Any = None


class Absent(Enum):
    POISON = "?"  # downstream of a fault that has been reported
    NEVER = "stops"  # after a Trap: fits any type
    NOTHING = "nothing"  # an empty Seq, a ResourceDrop
    NONE = "None"  # Python's, as an optional argument


POISON, NEVER, NOTHING, NONE = Absent.POISON, Absent.NEVER, Absent.NOTHING, Absent.NONE

Leaf: TypeAlias = Node | Literal | Untyped
Value: TypeAlias = Leaf | Struct | Text | Function | Exit | Modifier | Absent


def paths(value: Value, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Value]]:
    """All that is not a Struct inside `value`, each with the field names that lead to it."""
    if isinstance(value, Struct):
        for name, item in zip(value.names, value.items):
            yield from paths(item, (*path, name))
    else:
        yield path, value


def leaves(value: Value) -> list[Any]:
    return [leaf for _, leaf in paths(value)]


def map_leaves(value: Value, change: Callable[[Any], Value], axes: int = 0) -> Value:
    """`value` with each leaf changed, by a function that adds that many leading axes."""
    if not isinstance(value, Struct):
        return change(value)
    items = tuple(map_leaves(item, change, axes) for item in value.items)
    return Struct(value.names, items, value.is_tuple, value.rank + axes)


def with_leaves(value: Value, new: Sequence[Value], axes: int = 0) -> Value:
    supply = iter(new)
    return map_leaves(value, lambda _: next(supply), axes)


def is_data(value: Value) -> bool:
    return all(isinstance(leaf, Leaf) or leaf is NEVER for leaf in leaves(value))


def shape_of(value: Value) -> Shape:
    """Its own axes, without those inside a tuple or a record."""
    if isinstance(value, Struct):
        return shape_of(value.items[0])[: value.rank] if value.rank else ()
    return value.shape if isinstance(value, Leaf) else ()


def scalar_of(leaf: Leaf) -> Scalar:
    return leaf.dtype if isinstance(leaf, Node) else leaf.default


_SIGNS = {"add": (1, "+"), "sub": (1, "-"), "mul": (2, "*"), "floordiv": (2, "//")}


def size_text(size: Node, tightness: int = 0, depth: int = 6) -> str:
    """A size as a type spells it; `?` where it depends on data."""
    if size.op in ("const", "size"):
        return str(size.attr)
    if size.op == "input" and not size.shape:
        return ".".join([size.attr[0], *size.attr[1]])
    if size.op == "cast":
        return size_text(size.args[0], tightness, depth - 1) if depth else "?"
    if size.op not in _SIGNS or not depth:
        return "?"
    own, sign = _SIGNS[size.op]
    text = f"{size_text(size.args[0], own, depth - 1)} {sign} {size_text(size.args[1], own + 1, depth - 1)}"
    return "?" if "?" in text else f"({text})" if own < tightness else text


def describe(value: Value, outer: int = 0) -> str:
    """Its type as text, without its first `outer` axes."""
    sizes = shape_of(value)[outer:]
    axes = f"[{', '.join(map(size_text, sizes))}]" if sizes else ""
    if isinstance(value, Leaf):
        return f"{scalar_of(value)}{axes}"
    if isinstance(value, Struct):
        return fields_text(value.names, [describe(item, value.rank) for item in value.items], value.is_tuple) + axes
    if isinstance(value, Exit):
        return describe(value.value)
    if isinstance(value, Modifier):
        return "context" if value.kind.endswith("Context") else "constraint"
    return value.value if isinstance(value, Absent) else "string" if isinstance(value, Text) else "function"


def mention(value: Value) -> str:
    """The value in a sentence."""
    if isinstance(value, Literal):
        return f"the literal {value.value!r:.40}"
    if value is NOTHING:
        return "no value"
    return describe(value) if isinstance(value, Leaf | Struct) or value is NONE else f"a {describe(value)}"
