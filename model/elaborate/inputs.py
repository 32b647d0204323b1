"""The kernel's inputs and size names, as its typed Symbols declare them."""

from collections.abc import Callable, Iterable, Sequence

from ikun.model.elaborate.terms import Term
from ikun.model.ir.builder import Builder, Shape
from ikun.model.ir.node import Node
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import Scalar
from ikun.model.ir.signature import signature
from ikun.model.language.build_context import Refusal
from ikun.model.language.types import Size, Type
from ikun.model.language.values import Struct, Value, describe, paths, shape_of
from ikun.model.operators.sizes import normal, widened


def argument(name: str, node: str, value: Value, split: bool = False, owned: bool = False) -> Argument:
    fields = {path: leaf for path, leaf in paths(value) if isinstance(leaf, Node)}
    return Argument(name, node, len(shape_of(value)), fields, split, owned)


def build_size(b: Builder, size: Size, named: Callable[[str], Node]) -> Node:
    if not isinstance(size, tuple):
        return b.const(size) if isinstance(size, int) else named(size)
    name, first, second = size[0], build_size(b, size[1], named), build_size(b, size[2], named)
    if name != "floordiv":
        return normal(b, b.prim(name, first, second))
    if second is b.zero:
        raise Refusal("a size in the type divides by zero")
    return b.const(first.attr // second.attr) if first.op == second.op == "const" else b.prim(name, first, second)


def build_value(
    b: Builder,
    type: Type,
    named: Callable[[str], Node],
    leaf: Callable[[Scalar, Shape, tuple[str, ...]], Node],
    outer: Shape = (),
    path: tuple[str, ...] = (),
) -> Value:
    """A value of that type, with `leaf` making the node of each field."""
    shape = (*outer, *(build_size(b, size, named) for size in type.sizes))
    if any(length.op == "const" and length.attr < 0 for length in shape):
        raise Refusal(f"a size in {type} is negative")
    fields = type.element
    if isinstance(fields, Scalar):
        return leaf(fields, shape, path)
    items = (build_value(b, item, named, leaf, shape, (*path, name)) for name, item in zip(fields.names, fields.types))
    return Struct(fields.names, tuple(items), fields.is_tuple, len(shape))


class Inputs:
    def __init__(self, b: Builder, symbols: Iterable[Term], wired: set[Term]) -> None:
        """`wired` has the terms that an Export reaches: a stray Symbol never overrules one of those."""
        self.b = b
        self.declarations: dict[str, list[Term]] = {}
        self.givers: dict[str, list[str]] = {}  # for a size name, the inputs whose types have it
        self._wired = wired
        self._values: dict[str, Value] = {}
        self.unreadable: dict[str, Term] = {}  # by name, a Symbol whose type is at fault
        for term in sorted(symbols, key=lambda term: (term.data["name"], term not in wired, term.node.id)):
            if "type" not in term.data:
                self.unreadable[term.data["name"]] = term
            elif term.data["type"] is not None:
                self.declarations.setdefault(term.data["name"], []).append(term)
        for name in self.declarations:
            try:
                self.value(name)
            except Refusal:  # reported where the input is used; meanwhile it gives no size
                continue
            for size in self.type(name).size_names():
                self.givers.setdefault(size, []).append(name)

    def type(self, name: str) -> Type:
        declared: Type = self.declarations[name][0].data["type"]
        return declared

    def node(self, name: str) -> str:
        return self.declarations[name][0].node.id

    def needed(self, used: set[str]) -> set[str]:
        """The inputs among those names, and others that give the sizes among them."""
        needed = used & self.declarations.keys()
        for size in sorted(used - needed):
            if needed.isdisjoint(self.givers[size]):
                needed.add(self._giver(size))
        needed |= {size for name in needed for size in self.type(name).size_names() if size in self.declarations}
        while unbound := signature(Program("", self.b, tuple(map(self.argument, sorted(needed))), ())).unbound:
            giver = next((name for name in map(self._giver, unbound) if name not in needed), None)
            if giver is None:
                break
            needed |= {giver, *(size for size in self.type(giver).size_names() if size in self.declarations)}
        return needed

    def _giver(self, size: str) -> str:
        return min(self.givers[size], key=lambda name: size not in self.type(name).sizes)

    def argument(self, name: str, split: bool = False, owned: bool = False) -> Argument:
        return argument(name, self.node(name), self.value(name), split, owned)

    def value(self, name: str) -> Value:
        if name not in self._values:
            b, outer = self.b, self.b.origins
            b.origins = frozenset(term.node.id for term in self.declarations[name])
            try:
                self._values[name] = build_value(b, self.type(name), self.size, lambda *field: b.input(name, *field))
            finally:
                b.origins = outer
        return self._values[name]

    def size(self, name: str) -> Node:
        """A name in a type."""
        if name not in self.declarations:
            return self.b.size(name)
        type = self.type(name)
        if type.sizes or not isinstance(type.element, Scalar) or not type.element.is_integer:
            raise Refusal(f"'{name}' is used as a size, but it is an input of type {type}", "Rename one of them.")
        value = self.value(name)
        assert isinstance(value, Node)
        return widened(self.b, value)

    def check_agreement(self, name: str, terms: Sequence[Term] | None = None) -> None:
        """Refuses any of `terms` whose type differs from the input's. By default, checks the unwired declarations."""
        first, *others = self.declarations[name]
        for term in terms or ([] if first in self._wired else others):
            type = term.data["type"]
            if type != self.type(name) and not self._same(type, self.type(name)):
                message = (
                    f"the input '{name}' is declared as {type}, and as {self.type(name)} by node '{first.node.id}'"
                )
                raise Refusal(message, "Two inputs of one name are one: make their types agree, or rename one.")

    def _same(self, *types: Type) -> bool:
        """Whether they differ only in how their sizes are spelt."""
        b = self.b
        return len({describe(build_value(b, t, self.size, lambda *field: b.input("", *field))) for t in types}) == 1
