"""Decides which products join the sums that use them, before fusion copies any.

A C compiler would decide afresh for each copy, so that `v - amax(v)` need not be 0 at the maximum. Here a product is
contracted at all its uses or at none, and the emitter keeps C compilers from contracting any other.
"""

import math
from collections.abc import Hashable, Iterator

from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import SUMMED, Loop, Node, walk
from ikun.model.ir.program import Program

CONTRACTED = Rule("multiply and add", "A product that is only ever added to something is added unrounded.")
_LARGEST_EXPONENT = 14  # of a power of two whose reciprocal every float type holds


def contract(program: Program, log: Log) -> Program:
    return _Contractor(program, log).program(program)


class _Contractor(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log = log
        self._sides: dict[Node, int] = {}  # which operand of a sum is the product that it takes
        nodes = list(walk(program.roots))
        products = _products(nodes)
        uses: dict[int, list[tuple[Node, int]]] = {product: [] for product in products.values()}
        for node in nodes:
            for side, arg in enumerate(node.args):
                if arg in products and side != _passed_on(node):
                    uses[products[arg]].append((node, side))
        outputs = {products.get(root) for root in program.roots}
        folded = set()
        for product, users in reversed(uses.items()):  # so `a * b + c * d` takes the second, as a longer sum does
            sums = [(user, side) for user, side in users if side not in _terms_of_fold(user)]
            takers = {user for user, _ in sums if user.op in ("add", "sub") and user not in self._sides}
            if product not in outputs and len(takers) == len(sums):
                self._sides.update(sums)
                if len(sums) < len(users):
                    folded.add(product)
        self._summed = {node for node, product in products.items() if product in folded and _is_product(node)}

    def leaves(self, node: Node) -> bool:
        return node not in self._sides and node not in self._summed

    def finish(self, old: Node, new: Node) -> Node:
        b = self.b
        if old in self._summed:
            made = b.make("mul", _factors(b, new), SUMMED, new.dtype)
        elif old in self._sides:
            side = self._sides[old]
            (left, right), addend = _factors(b, new.args[side]), new.args[1 - side]
            if new.op == "sub":
                left, addend = (_negated(b, left), addend) if side else (left, _negated(b, addend))
            made = b.prim("mul_add", left, right, addend)
        else:
            return new
        made.label = made.label or new.label
        self._log.fired(CONTRACTED, made.origins, new, made)
        return made


def _is_product(node: Node) -> bool:
    if node.op == "truediv" and node.args[1].op == "const":
        digits, exponent = math.frexp(node.args[1].attr)
        return bool(abs(digits) == 0.5 and abs(exponent - 1) <= _LARGEST_EXPONENT)
    return node.op == "mul" and node.dtype.is_float


def _passed_on(node: Node) -> int | None:
    """The position of the argument whose elements are those of `node`, but for their sign."""
    if node.op in ("index", "neg"):
        return 0
    return 1 if node.op == "tabulate" or (node.op == "guard" and node.shape) else None


def _terms_of_fold(node: Node) -> Iterator[int]:
    """The positions of the arguments that `node` adds up in any order."""
    if node.op in ("reduce", "prefix") and node.attr == "add":
        yield 2
    elif node.op in ("fold", "scan"):
        loop = Loop.of(node)
        for slot, (state, operand, step) in enumerate(zip(loop.states, loop.operands, loop.steps)):
            unshared = sum(operand in each.free for each in loop.steps) == 1
            if step.op == "add" and set(step.args) == {state, operand} and unshared:
                yield len(node.args) - len(loop.elements) + slot


def _products(nodes: list[Node]) -> dict[Node, int]:
    """A number for each product, and for each node that passes one on.

    Products that differ only in their loops' variables have one number: a function that is called in two loops gives
    the same values in both.
    """
    numbers: dict[Hashable, int] = {}
    forms: dict[Node, int] = {}
    products: dict[Node, int] = {}
    for node in nodes:
        side = _passed_on(node)
        if side is not None and node.op != "neg" and (node.op != "index" or _takes_every_element(node)):
            forms[node] = forms[node.args[side]]
        else:
            args = [] if node.op == "var" else [forms[arg] for arg in node.args]
            attr = None if node.op == "var" else node if node.op == "const" else node.attr
            key = node.op, attr, node.dtype, *(sorted(args) if node.op in ("add", "mul") else args)
            forms[node] = numbers.setdefault(key, len(numbers))
        if _is_product(node):
            products[node] = forms[node]
        elif side is not None and node.args[side] in products:
            products[node] = products[node.args[side]]
    return products


def _takes_every_element(index: Node) -> bool:
    length = index.args[0].shape[0]
    return index.args[1].op == "var" or (length.op == "const" and length.attr == 1)


def _factors(b: Builder, node: Node) -> tuple[Node, Node]:
    """Two nodes whose product is `node`. The product's origins join those of the nodes that are made next."""
    origins, links = b.origins, []
    while not _is_product(node):
        links.append(node)
        node = node.args[_passed_on(node) or 0]
    left, right = node.args
    if node.op == "truediv":
        right = b.const(1 / right.attr, right.dtype)
    factors = [left, right]
    # A constant or a scalar input is the same for every element. One factor must still bring the checks along.
    varying = [at for at, factor in enumerate(factors) if factor.op not in ("const", "input")] or [0]
    for link in reversed(links):
        b.origins, side = link.origins, _passed_on(link) or 0
        for at in varying:
            if link.op != "neg":
                factors[at] = b.remake(link, [*link.args[:side], factors[at], *link.args[side + 1 :]])
    b.origins = origins.union(node.origins, *(link.origins for link in links))
    is_negated = sum(link.op == "neg" for link in links) % 2
    return _negated(b, factors[0]) if is_negated else factors[0], factors[1]


def _negated(b: Builder, node: Node) -> Node:
    return b.const(-node.attr, node.dtype) if node.op == "const" else b.prim("neg", node)
