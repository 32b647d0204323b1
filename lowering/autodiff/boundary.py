"""Where differentiation starts and ends: the terms for the forward graph's inputs and outputs, and their gradients."""

from ikun.lowering.autodiff.activity import operands
from ikun.lowering.autodiff.flatten import Flattener
from ikun.lowering.autodiff.forward import Forward
from ikun.lowering.autodiff.loops import Seed
from ikun.lowering.autodiff.products import Product
from ikun.lowering.autodiff.terms import Array, Terms, array_of, body_of, wide
from ikun.lowering.autodiff.ties import PREFIX, has_floats
from ikun.model.authoring.grouping import Names
from ikun.model.errors import GraphError
from ikun.model.ir.node import Node, bottom_up, nest, walk
from ikun.model.ir.size_expr import LEADING
from ikun.model.language.values import size_text
from ikun.model.operators import OPERATORS


class Boundary:
    def __init__(self, forward: Forward, terms: Terms) -> None:
        self.forward, self.terms, program = forward, terms, forward.program
        self.inputs = {argument.name: argument for argument in program.inputs}
        self.outputs = [output for output in program.outputs if has_floats(output)]
        self.gradients = gradients = {PREFIX + output.name: output for output in self.outputs}
        self.readable = {output.name: output for output in program.outputs} | self.inputs
        if clashes := sorted(gradients.keys() & self.readable.keys()):
            raise GraphError(f"'{clashes[0]}' would be the name of a gradient too. Rename that input or output.")
        self.readable |= gradients
        fields = [node for argument in program.inputs for node in argument.fields.values()]
        sizes = (node.attr for node in walk(fields) if node.op == "size")
        self.names = Names([*self.readable, *sizes, *OPERATORS, *forward.choices])
        self.renamed: dict[Node, Node] = {}
        """A size that no type can spell is known to the backward graph as that of the gradient which it is given."""
        for output in self.outputs:
            for place, size in (pair for node in output.fields.values() for pair in enumerate(node.shape)):
                text = size_text(size, depth=32)
                if text == LEADING and place:
                    raise GraphError(f"the output '{output.name}' must have `...` as its first size to have a gradient")
                if ("?" in text or (LEADING in text and text != LEADING)) and size not in self.renamed:
                    self.renamed[size] = terms.b.size(self.names.fresh(f"{output.name}_size"))
        self.flatten = Flattener(terms, forward, {size: Array((), name) for size, name in self.renamed.items()})
        for check in forward.checks():
            terms.indices.assume(self.flatten(check).term)

    def seeds(self) -> list[Seed]:
        found = []
        for output in self.outputs:
            for path, node in output.fields.items():
                if node.dtype.is_float:
                    value, self.terms.b.origins = self.flatten(node), frozenset([output.node])
                    found.append((value, Product.of(self._read(PREFIX + output.name, path, node, value))))
        return found

    def _read(self, name: str, path: tuple[str, ...], node: Node, like: Array) -> Node:
        b = self.terms.b
        array = b.input(name, node.dtype, tuple(axis.extent for axis in like.axes), path)
        return self.terms.cast(b.index(array, *like.axes), wide(node.dtype))

    def source(self, node: Node) -> Node:
        """A reference to a field of an input, before it is widened."""
        term = self.flatten(node).term
        return term if term.dtype is node.dtype else self.terms.opened(term)[1][0]

    def given(self) -> dict[Node, Node]:
        """The arrays that are better read from an output of the forward graph than computed again."""
        found: dict[Node, Node] = {}
        reads: dict[Node, frozenset[Node]] = {}
        nodes = [node for output in self.outputs for node in output.fields.values() if node.dtype.is_float]
        for output in (output for output in self.outputs if output.name not in self.inputs):
            for path, node in output.fields.items():
                axes, term = value = self.flatten(node)
                terms = [term]
                # A result that is rounded only at the end can stand for itself, unless others need all its digits.
                if self.terms.precision(term) is node.dtype and all(other.dtype.is_half for other in nodes):
                    while body_of(terms[-1]).op == "cast" and body_of(terms[-1]).args[0].dtype.is_float:
                        terms.append(self.terms.opened(terms[-1])[1][0])
                for array, own in map(array_of, terms):
                    is_whole = set(own) == set(axes) and array.dtype is wide(node.dtype) and node.dtype.is_float
                    if is_whole and not node.dtype.is_fp8 and _is_worth_reading(array, reads):
                        formals = dict(zip(own, self.terms.formals(array)))
                        found[array] = self.terms.at(self._read(output.name, path, node, value), formals)
        return found


def _is_worth_reading(array: Node, reads: dict[Node, frozenset[Node]]) -> bool:
    """Whether computing it would take a fold, or two arrays. An extreme is never read: it must equal an element."""

    def sources(node: Node) -> frozenset[Node]:
        body = nest(node)[1]
        if node.op == "input" or body.bound or body.op in ("conv", "running"):
            return frozenset(
                [node] if node.op == "input" and node.shape else [] if node.op == "input" else [node, body]
            )
        return frozenset(sorted(frozenset[Node]().union(*(reads[each] for each in operands(node))), key=hash)[:2])

    body = nest(array)[1]
    monoid = body.attr if body.op == "total" else body.attr.monoid if body.op == "spread" else None
    if body.op in ("read", "input", "cast") or monoid in ("min", "max"):
        return False
    return len(bottom_up(array, reads, operands, sources)) > 1
