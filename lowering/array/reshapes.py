"""Splits a map's axes where a reshape does, so that it fuses with the rows that it reads through that reshape."""

from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.offsets import exactly_over, flat_offset, is_reshape, unflatten, volume
from ikun.lowering.analysis.placement import checks
from ikun.lowering.array.rewrite import Rewriter, Rules, replaced
from ikun.lowering.trace import Log
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, nest, subscripts, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.program import Program

RESHAPES = Rules()


class _Splitter(Rewriter):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder, RESHAPES, log)
        marks = Counter(arg for node in walk(program.roots) for arg in node.args if arg.op == "mark" and not arg.free)
        self.read_once = {
            mark.attr for mark, uses in marks.items() if uses == 1 and mark.attr.kind == "stored" and mark.depth > 1
        } - {mark.attr for mark, uses in marks.items() if uses > 1 or mark in program.roots}


@RESHAPES.on("guard tabulate", "split axes")
def _split_axes(rw: Rewriter, node: Node) -> Node | None:
    """A map over a reshaped array of folds takes that array's axes, and so computes it in place of reading it."""
    assert isinstance(rw, _Splitter)
    b, (ok, array) = rw.b, node.args if node.op == "guard" else (rw.b.true, node)
    variables, element = nest(array)
    if array.free or len(set(variables)) != len(array.shape) or not variables or element.depth < 2:
        return None
    below = list(walk([element], lambda each: bool(each.free)))
    for load in filter(is_element, below) if not any(each.bound for each in below) else ():
        stored = subscripts(load)[0]
        if stored.op != "mark" or stored.attr not in rw.read_once or stored.shape == array.shape:
            continue
        inner, value = nest(stored.args[0])
        if len(inner) == len(stored.shape) and _reads_in_order(b, array, load) and _has_as_many(rw, ok, array, stored):
            own, stand_in = [b.var(size) for size in stored.shape], b.state(load.dtype)
            bindings = dict(zip(variables, _regrouped(b, own, array.shape)))
            bindings[stand_in] = rw.substitute(value, dict(zip(inner, own)))
            joined = b.tabulate(own, rw.substitute(replaced(b, [element], {load: stand_in})[0], bindings))
            # The planner stores a map straight in an output that reads it at its own offset.
            place = unflatten(b, flat_offset(b, array, variables).build(b), stored.shape)
            return b.guard(ok, b.tabulate(variables, b.index(b.mark(stored.attr._replace(node=""), joined), *place)))
    return None


def _reads_in_order(b: Builder, array: Node, load: Node) -> bool:
    """Whether `load` is at the element's own offset, given that both arrays have as many elements.

    That settles one length, so the offset may use another spelling of it.
    """
    offset, variables = flat_offset(b, *subscripts(load)), nest(array)[0]
    strides = [Polynomial.of(volume(b, subscripts(load)[0].shape)), *(offset.split(var)[0] for var in variables)]
    lengths = [exactly_over(outer, inner) for outer, inner in pairwise(strides)]
    is_linear = offset == sum(
        (step * Polynomial.atom(var) for step, var in zip(strides[1:], variables)), Polynomial({})
    )
    others = sum(length != Polynomial.of(size) for length, size in zip(lengths, array.shape))
    return is_reshape(b, array, load) or (is_linear and strides[-1].value == 1 and None not in lengths and others <= 1)


def _regrouped(b: Builder, variables: Sequence[Node], shape: Sequence[Node]) -> list[Node]:
    """The indices, in an array of that shape, of the element that has those in another. Like axes need no division."""
    if len(shape) > 1 and len(variables) > 1 and variables[0].extent is shape[0]:
        return [variables[0], *_regrouped(b, variables[1:], shape[1:])]
    if len(shape) > 1 and len(variables) > 1 and variables[-1].extent is shape[-1]:
        return [*_regrouped(b, variables[:-1], shape[:-1]), variables[-1]]
    return unflatten(b, flat_offset(b, b.tabulate(variables, b.zero), variables).build(b), shape)


def _has_as_many(rw: Rewriter, ok: Node, first: Node, second: Node) -> bool:
    """Whether the arrays have as many elements, once `ok` has passed."""
    gap = Polynomial.of(volume(rw.b, first.shape)) - Polynomial.of(volume(rw.b, second.shape))
    conditions = (check.args[0] for check in checks(ok) if check.op == "if" and check.args[2].op == "trap")
    gaps = [Polynomial.of(cond.args[0]) - Polynomial.of(cond.args[1]) for cond in conditions if cond.op == "eq"]
    return not gap.terms or gap in gaps or gap * -1 in gaps


def split_axes(program: Program, log: Log) -> Program:
    if all(root.depth < 2 for root in program.roots):
        return program
    splitter = _Splitter(program, log)
    return splitter.program(program) if splitter.read_once else program
