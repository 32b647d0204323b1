"""Reduce, scan, and the operators that fold an axis."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import MONOIDS, Loop, Node
from ikun.model.ir.scalars import BOOL, I32, I64, U8, U32, U64, Scalar
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import Refusal, Site, unfit
from ikun.model.language.values import Leaf, Literal, Struct, Value, describe, is_data, leaves, shape_of, with_leaves
from ikun.model.operators.arrays import element, function, permuted
from ikun.model.operators.carried import Carried, Start, attempt, broadcast_leaf, carried
from ikun.model.operators.checked import finite, on_type, primitive
from ikun.model.operators.elements import loop_vars, read
from ikun.model.operators.literals import carry, meet, settle, settle_leaf, zip_leaves
from ikun.model.operators.scalar import ANY, BITS, BOOLS, FLOATS, NUMBERS, Domain, check_domain
from ikun.model.operators.sizes import agree, array_shape, axis_number
from ikun.model.operators.structure import spread
from ikun.model.operators.table import operator

_MONOID_DOMAINS = {"add": NUMBERS, "mul": NUMBERS, "min": ANY, "max": ANY, "and": BOOLS, "or": BOOLS}
_UNSIGNED = Domain("unsigned integers", ("unsigned",), "u32")


class Claim(NamedTuple):
    """A note: this loop's function is said to be associative."""

    loop: Loop
    form: Value


def fold(site: Site, f: Value, init: Value, x: Value, op: str, associative: bool, ports: bool = False) -> Deep[Value]:
    """A left fold along the first axis. `op` is "fold", or "scan" to keep every result."""
    b, step = site.b, function(f, "f", "f" if ports else None)
    length = array_shape(x, "x", port="x" if ports else None)[0]
    if not is_data(init):
        raise unfit(init, "init must be a number, an array, a tuple or a record", port="init" if ports else None)
    checks_each_step = site.safe and op == "scan" and step.monoid in ("add", "mul")
    if isinstance(x, Leaf) and isinstance(init, Leaf) and step.monoid and not checks_each_step:
        start, array = meet(site, [init, x], "init and the elements")
        if len(start.shape) < len(array.shape):
            check_domain(step.monoid, _MONOID_DOMAINS.get(step.monoid, BITS), [array])
            if (monoid := on_type(step.monoid, array.dtype)) in MONOIDS:
                return _with_monoid(site, monoid, start, array, op)
    var = b.var(length)
    current = element(b, settle(site, x), var)
    operand = current
    if associative:
        what = "init and the elements of an associative fold"
        init = zip_leaves([_like(site, init, current), current], lambda pair: meet(site, pair, what)[0], what)
        operand = with_leaves(current, [b.state(node.dtype, node.shape) for node in leaves(current)])
        if isinstance(init, Struct):  # the same fields in another order
            init = zip_leaves([current, init], lambda pair: pair[1], what)

    def rounds(site: Site, start: Value) -> Deep[Carried]:
        return carried(site, start, lambda inner, old: step.call(inner, [old, operand]), "the accumulator", var)

    found = None
    if not associative and (shape_of(current) or isinstance(current, Struct)):
        # The accumulator is as `init` says if that works out, and otherwise as an element.
        found = yield from attempt(site, lambda trial: rounds(trial, init))
        found = found or (yield from attempt(site, lambda trial: rounds(trial, _like(trial, init, current))))
    found = found or (yield from rounds(site, init))
    loop = Loop(var, found.states, found.inits, found.steps)
    if associative:
        loop = loop._replace(operands=tuple(leaves(operand)), elements=tuple(leaves(current)))
        site.note(Claim(loop, found.form))
        for pair in zip(loop.operands, loop.elements):
            site.note(Start(*pair))
    return with_leaves(found.form, site.loop(op, loop), int(op == "scan"))


def _like(site: Site, init: Value, model: Value) -> Value:
    """`init` broadcast to an element."""
    what = "init and an element"
    return zip_leaves(
        [spread(init, model), model], lambda pair: broadcast_leaf(site, pair[0], shape_of(pair[1]), what), what
    )


def _with_monoid(site: Site, monoid: str, init: Node, array: Node, op: str) -> Value:
    b, inner = site.b, array.shape[1:]
    init = settle_leaf(site, broadcast_leaf(site, init, inner, "init and an element"))
    *others, var = loop_vars(b, (*inner, array.shape[0]), [init, array])
    start, term = read(b, init, others), read(b, array, [var, *others])
    if op == "fold":
        return b.tabulate(others, _total(site, monoid, var, term, start))
    result = b.tabulate(others, b.prefix(monoid, var, start, term))
    return permuted(site, result, [len(inner), *range(len(inner))]) if inner else result


@operator("folds", "scan f init x", "Every running result of the left fold along the first axis (inclusive).")
def _scan(site: Site, f: Value, init: Value, x: Value, associative: bool = False) -> Deep[Value]:
    return fold(site, f, init, x, "scan", associative)


def _along(site: Site, arrays: Sequence[Node], axis: Value | None, body: Callable[..., Node]) -> Node:
    """`body(var, *elements)` for each position on the other axes, where `var` runs along `axis`."""
    shape = array_shape(arrays[0], "the operand")
    place = axis_number(axis or Literal(0), len(shape))
    *others, var = loop_vars(site.b, (*shape[:place], *shape[place + 1 :], shape[place]), arrays)
    indices = [*others[:place], var, *others[place:]]
    return site.b.tabulate(others, body(var, *(read(site.b, array, indices) for array in arrays)))


def _total(site: Site, monoid: str, var: Node, term: Node, start: Node | None = None) -> Node:
    """A monoid's fold of `term` over `var`; by default, a sum from 0 or a product from 1."""
    b, scalar = site.b, term.dtype
    start = start or b.const(monoid == "mul", scalar)
    total = b.reduce(monoid, var, start, term)
    if not site.safe or monoid not in ("add", "mul"):
        return total
    if scalar.is_float:
        given = b.reduce("and", var, finite(b, start), finite(b, term))
        fine = b.choose(finite(b, total), b.true, b.prim("not", given))
        return site.checked(fine, total, f"{monoid} made a NaN or an infinity from finite operands")
    if monoid == "add" and scalar.bytes < 8:
        wide = b.reduce(monoid, var, b.cast(start, I64), b.cast(term, I64))
        total = b.cast(wide, scalar)
        return site.checked(b.prim("eq", wide, b.cast(total, I64)), total, f"integer overflow in a sum of {scalar}")
    state = b.state(scalar)
    return site.loop("fold", Loop(var, (state,), (start,), (primitive(site, monoid, state, term),)))[0]


def _summed_in(scalar: Scalar) -> Scalar:
    if scalar.is_float or scalar.bytes >= 4:
        return scalar
    return U32 if scalar.family == "unsigned" else I32


def _as(site: Site, value: Node, scalar: Scalar) -> Node:
    return value if value.dtype is scalar else site.b.cast(value, scalar)


def _sum(monoid: str, site: Site, var: Node, item: Node) -> Node:
    return _total(site, monoid, var, _as(site, item, _summed_in(item.dtype)))


def _mean(site: Site, var: Node, item: Node) -> Node:
    b, working = site.b, item.dtype.working
    total = _total(site, "add", var, b.cast(item, working))
    return b.cast(primitive(site, "truediv", total, b.cast(var.extent, working)), item.dtype)


def _extreme(monoid: str, site: Site, var: Node, item: Node) -> Node:
    start = site.b.const(neutral_value(monoid, item.dtype), item.dtype)
    return site.b.reduce(on_type(monoid, item.dtype), var, start, item)


def _position(name: str, site: Site, var: Node, item: Node) -> Node:
    return site.b.reduce(name, var, site.b.zero, site.b.cast(item, U8) if item.dtype is BOOL else item)


def _axis_fold(name: str, domain: Domain, body: Callable[[Site, Node, Node], Node], help: str) -> None:
    @operator("folds", f"{name} x axis?", help)
    def build(site: Site, x: Value, axis: Value | None = None) -> Value:
        shape = array_shape(x, f"the operand of {name}")
        if name[:2] in ("am", "ar"):
            length, b = shape[axis_number(axis or Literal(0), len(shape))], site.b
            filled = b.const(length.attr > 0, BOOL) if length.op == "const" else b.prim("lt", b.zero, length)
            site.require(filled, f"{name} of an empty axis")

        def on_node(site: Site, nodes: list[Node]) -> Node:
            check_domain(name, domain, nodes)
            return _along(site, nodes, axis, partial(body, site))

        what = f"the operands of {name}"
        if name.startswith("arg"):
            return on_node(site, meet(site, [x], what))
        return carry(site, [x], on_node, what, floating=domain is FLOATS)


_WIDENS = "Bools and narrow integers are widened to 32 bits first."
_axis_fold("sum", ANY, partial(_sum, "add"), f"The sum along an axis, by default the first. {_WIDENS}")
_axis_fold("prod", ANY, partial(_sum, "mul"), f"The product along an axis, by default the first. {_WIDENS}")
_axis_fold("mean", FLOATS, _mean, "The mean of floats along an axis, by default the first.")
for _monoid, _word in {"max": "greatest", "min": "least"}.items():
    _axis_fold(f"a{_monoid}", ANY, partial(_extreme, _monoid), f"The {_word} along an axis that is not empty, or NaN.")
for _name, _word in {"argmax": "greatest", "argmin": "least"}.items():
    _axis_fold(_name, ANY, partial(_position, _name), f"The i64 index of the first {_word}, or of the first NaN.")
_axis_fold("any", BOOLS, partial(_extreme, "max"), "Whether any holds along an axis, by default the first.")
_axis_fold("all", BOOLS, partial(_extreme, "min"), "Whether all hold along an axis, by default the first.")


def _inner_product(
    name: str, domain: Domain, wide: Callable[[Scalar], Scalar], site: Site, vectors: list[Node]
) -> Node:
    check_domain(name, domain, vectors)
    for vector in vectors:
        if len(vector.shape) != 1:
            raise Refusal(f"{name} takes vectors, but is given {describe(vector)}", "Map it over the rows of a matrix.")
    length = agree(site, [vector.shape[0] for vector in vectors], "the vectors", vectors)
    (var,), scalar = loop_vars(site.b, (length,), vectors), wide(vectors[0].dtype)
    factors = (_as(site, read(site.b, vector, [var]), scalar) for vector in vectors)
    return _total(site, "add", var, primitive(site, "mul", *factors))


@operator("folds", "dot a b", f"The sum of the products of two vectors. {_WIDENS}")
def _dot(site: Site, a: Value, b: Value) -> Value:
    return carry(site, [a, b], partial(_inner_product, "dot", ANY, _summed_in), "the operands of dot")


@operator("folds", "udot a b", "The dot product of two unsigned vectors, summed in u32 (u64 for u64).")
def _udot(site: Site, a: Value, b: Value) -> Value:
    vectors = meet(site, [a, b], "the operands of udot")
    return _inner_product("udot", _UNSIGNED, lambda scalar: U64 if scalar is U64 else U32, site, vectors)
