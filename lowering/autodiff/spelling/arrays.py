"""Arrays as they are written, and how one is lined up with another's axes."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ikun.lowering.autodiff.indices import DIVISIONS, axes_of, has_axes
from ikun.lowering.autodiff.terms import Axes, Terms, array_of
from ikun.model.authoring import GraphWriter, Operand, Step
from ikun.model.authoring.grouping import Names
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL, F32, I64, Scalar

_MARK = re.compile("\1([0-9]+)\1")
_LONGEST_PHRASE = 56
_TEMPLATES = {
    "add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "truediv": "{} / {}", "floordiv": "{} // {}",
    "quotient": "{} // {}", "mod": "{} % {}", "remainder": "{} % {}", "pow": "{} ** {}", "neg": "-{}",
    "eq": "{} == {}", "ne": "{} != {}", "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}",
    "and": "{} & {}", "or": "{} | {}", "not": "~{}", "bit_and": "{} & {}", "bit_or": "{} | {}", "bit_xor": "{} ^ {}",
    "bit_not": "~{}", "shl": "{} << {}", "shr": "{} >> {}", "select": "where({}, {}, {})", "mul_add": "fma({}, {}, {})",
}  # fmt: skip


class Written(NamedTuple):
    """An operand, and the axis of a term that each of its own axes stands for."""

    value: Operand
    axes: Axes = ()


@dataclass(eq=False, repr=False)
class _Phrase(Step):
    """An expression so slight that it is written out at each use, such as `x.T` or `iota(n)`."""

    marked: str = ""  # its text, with the number of each operand between two marks
    parts: tuple[Operand, ...] = ()


def _spliced(text: str, operands: Sequence[Operand]) -> _Phrase:
    parts: list[Operand] = []

    def marked(operand: Operand) -> str:
        if isinstance(operand, _Phrase):
            return f"({_MARK.sub(lambda mark: marked(operand.parts[int(mark[1])]), operand.marked)})"
        if isinstance(operand, tuple):
            return f"({''.join(marked(item) + ', ' for item in operand)})"
        parts.append(operand)
        return f"\1{len(parts) - 1}\1"

    return _Phrase("Formula", marked=text.format(*map(marked, operands)), parts=tuple(parts))


def literal(number: bool | int | float, dtype: Scalar) -> bool | int | float:
    """The shortest number that is the same in that type."""
    if not isinstance(number, float):
        return number
    if number.is_integer() and abs(number) < 1 << 24 and repr(number) != "-0.0":
        return int(number)
    return float(str(np.float32(number))) if dtype is F32 else number


def holes(count: int) -> str:
    return ", ".join(["{}"] * count)


class Speller(ABC):
    """`names` hands out the parameters of functions."""

    def __init__(self, terms: Terms, writer: GraphWriter, names: Names) -> None:
        self.terms, self.writer, self.names = terms, writer, names
        self.origins: frozenset[str] = frozenset()
        self._letters: list[str] = []

    @abstractmethod
    def array(self, array: Node) -> Written:
        """A node with no axes, over its formals."""

    def formula(self, text: str, *operands: Operand) -> Step:
        whole = _spliced(text, operands)
        text = _MARK.sub(r"{\1}", whole.marked.replace("{", "{{").replace("}", "}}"))
        return self.writer.formula(text, *whole.parts, origins=self.origins)

    def phrase(self, text: str, *operands: Operand, hint: str = "view") -> Step:
        """As `formula`, but it takes no name of its own while it is short."""
        whole = _spliced(text, operands)
        if len(re.sub("[()]", "", whole.marked)) <= _LONGEST_PHRASE:
            return whole
        step = self.formula("{}", whole)
        step.hint = step.hint or hint
        return step

    def wired(self, operand: Operand, hint: str) -> Operand:
        """The operand as a node, for a port."""
        step = self.formula("{}", operand) if isinstance(operand, _Phrase) else operand
        if isinstance(step, Step) and step.text:
            step.hint = step.hint or hint
        return step

    def node(self, kind: str, data: Mapping[str, object], hint: str, **wires: Operand) -> Step:
        inputs = {
            port: [self.wired(item, "indices") for item in on] if isinstance(on, list) else self.wired(on, "result")
            for port, on in wires.items()
        }
        return self.writer.node(kind, data, inputs, hint=hint, origins=self.origins)

    def letters(self, count: int) -> list[str]:
        """Names for the indices of a `tabulate`."""
        while len(self._letters) < count:
            self._letters.append(self.names.fresh("ijklpqrs"[len(self._letters) % 8]))
        return self._letters[:count]

    def sizes(self, axes: Iterable[Node]) -> list[Operand]:
        return [self.array(axis.extent).value for axis in axes]

    def typed(self, value: Operand, dtype: Scalar) -> Operand:
        return value if isinstance(value, Step) else self.phrase(f"{dtype}({{}})", value)

    def term(self, term: Node, order: Sequence[Node] = ()) -> Written:
        """What is computed from indices is written with its axes in that order."""
        if term.op == "var":
            return Written(self.phrase("iota({})", *self.sizes([term])), (term,))
        if term.op == "index" or not has_axes(term):
            array, axes = array_of(term)
            value, formals = self.array(array)
            names = dict(zip(self.terms.formals(array), axes))
            return Written(value, tuple(names[axis] for axis in formals))
        own = tuple(dict.fromkeys([*(axis for axis in order if axis in term.free), *axes_of(term)]))
        return Written(self.primitive(term, [self.aligned(arg, own) for arg in term.args]), own)

    def primitive(self, node: Node, operands: list[Operand]) -> Step:
        first = int(node.op == "select")
        if not any(isinstance(operand, Step) for operand in operands[first:]):
            operands[first] = self.typed(operands[first], node.args[first].dtype)
        if self.may_divide_by_zero(node):
            operands[1] = self.phrase("where({0} == 0, 1, {0})", self.typed(operands[1], node.dtype))
        if node.args[-1].dtype is I64 or node.args[-1].dtype is BOOL:
            return self.phrase(template(node), *operands, hint="inside" if node.dtype is BOOL else "index")
        return self.formula(template(node), *operands)

    def may_divide_by_zero(self, node: Node) -> bool:
        """The backward graph computes whole arrays, also where the forward graph's Choices would have skipped them."""
        if (node.op not in DIVISIONS and node.op != "div") or node.dtype.is_float:
            return False
        divisor, indices = node.args[1], self.terms.indices
        if divisor.op == "const":
            return not divisor.attr
        return not indices.decide(self.terms.b.prim("le", self.terms.b.one, divisor), within=[node])

    def permuted(self, written: Written, order: Sequence[Node]) -> Operand:
        """`order` has the same axes."""
        moves = [written.axes.index(axis) for axis in order]
        moved = [place for place, source in enumerate(moves) if place != source]
        if not moved:
            return written.value
        if moved == [len(moves) - 2, len(moves) - 1]:
            return self.phrase("{}.T" if len(moves) == 2 else "{}.mT", written.value)
        if len(moved) == 2:
            return self.phrase("swapaxes({}, {}, {})", written.value, *moved)
        return self.phrase(f"permute({{}}, {holes(len(moves))})", written.value, *moves)

    def stretched(self, written: Written, order: Sequence[Node], is_whole: bool = False) -> Operand:
        """So that it broadcasts over `order`; if `is_whole`, with an axis for each of those."""
        present = [axis for axis in order if axis in written.axes]
        if not present:
            return written.value
        items = [":" if axis in present else "None" for axis in order[0 if is_whole else order.index(present[0]) :]]
        return self.subscripted(self.permuted(written, present), items)

    def subscripted(self, value: Operand, items: Sequence[str], *operands: Operand) -> Operand:
        used = [place for place, item in enumerate(items) if item != ":"]
        if not used:
            return value
        kept = ["...", *items[used[0] :]] if used[0] > 1 and used[-1] == len(items) - 1 else items[: used[-1] + 1]
        return self.phrase(f"{{}}[{', '.join(kept)}]", value, *operands)

    def aligned(self, term: Node, order: Sequence[Node]) -> Operand:
        return self.stretched(self.term(term, order), order)

    def filled(self, written: Written, order: Sequence[Node], dtype: Scalar) -> Operand:
        """With a type, and with just those axes at their full lengths."""
        value, lacking = self.typed(written.value, dtype), [axis for axis in order if axis not in written.axes]
        if not written.axes:
            return self.phrase("full({}, {})", tuple(self.sizes(order)), value) if order else value
        if all(axis.extent is self.terms.b.one for axis in lacking):
            return self.stretched(written, order, is_whole=True)
        return self.phrase("broadcast_to({}, {})", self.stretched(written, order), tuple(self.sizes(order)))

    def whole(self, term: Node, order: Sequence[Node]) -> Operand:
        return self.filled(self.term(term, order), order, term.dtype)

    def order_of(self, term: Node, axes: Sequence[Node]) -> Axes:
        """Those axes, with the ones that the term has in the order in which it is written."""
        present = self.term(term, axes).axes
        own = iter(present)
        return tuple(next(own) if axis in present else axis for axis in axes)


def template(node: Node) -> str:
    if node.op == "max" and node.attr == "relu":
        return "relu({})"
    if node.attr == "clamp":
        return "clip({}, {}, None)" if node.op == "max" else "clip({}, None, {})"
    return _TEMPLATES.get(node.op) or f"{node.op}({holes(len(node.args))})"
