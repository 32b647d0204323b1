"""Folds, scans and counted Repeats with the user's own function, as terms. In a Map, all elements share the loop.

| op | args | attr | value |
| --- | --- | --- | --- |
| recurrence | *variables, *arrays | `Traced` | |
| final | recurrence, *axes | which state | that state after the last round |
| after | recurrence, round's axis, *axes | which state | that state after each round |
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ikun.lowering.autodiff.indices import axes_of
from ikun.lowering.autodiff.terms import Array, Opaque, Terms
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import F32


@dataclass(frozen=True)
class Recurrence:
    """The functions build terms. A round may be a number, or an axis, for all rounds at once."""

    count: Node
    inits: Sequence[Array]
    step: Callable[[Node, Sequence[Node]], Sequence[Node]]  # from the round and the states, the next states
    # For an associative loop, whose step is `combine(states, elements(round))`.
    combine: Callable[[Sequence[Node], Sequence[Node]], Sequence[Node]] | None = None
    elements: Callable[[Node], Sequence[Node]] | None = None
    is_pointwise: bool = False  # no element of a state reads another


@dataclass(frozen=True, eq=False)
class Traced:
    """A recurrence with its functions called on variables, which is how it is written out."""

    loop: Recurrence
    counter: Node
    states: Sequence[Node]
    operands: Sequence[Node]
    inits: Sequence[Node]
    steps: Sequence[Node]
    elements: Sequence[Node]
    condition: Node | None = None  # of a while loop, which has no count
    opaque: Opaque | None = None


def traced(
    terms: Terms, loop: Recurrence, condition: tuple[Callable[[Sequence[Node]], Node], Opaque] | None = None
) -> Node:
    b, (counter, number) = terms.b, terms.indices.counter(loop.count)

    def variables() -> tuple[list[Node], list[Node]]:
        arrays = [b.state(term.dtype, tuple(axis.extent for axis in axes)) for axes, term in loop.inits]
        return arrays, [b.index(array, *init.axes) for array, init in zip(arrays, loop.inits)]

    def views(values: Sequence[Node], *leading: Node) -> list[Node]:
        return [terms.view((*leading, *init.axes), value) for init, value in zip(loop.inits, values)]

    (states, current), operands, elements = variables(), list[Node](), list[Node]()
    if loop.combine and loop.elements:
        (operands, others), rounds = variables(), b.var(loop.count)
        steps, elements = views(loop.combine(current, others)), views(loop.elements(rounds), rounds)
    else:
        steps = views(loop.step(number, current))
    inits, bound = views([init.term for init in loop.inits]), (counter, *states, *operands)
    attr, limit = Traced(loop, counter, states, operands, inits, steps, elements), loop.count
    if condition:
        limit = terms.total("or", axes_of(holds := condition[0](current)), holds)
        attr = replace(attr, condition=limit, opaque=condition[1])
    return b.make("recurrence", (*bound, limit, *inits, *steps, *elements), attr, F32, len(bound))


def final(terms: Terms, whole: Node, which: int) -> Node:
    axes, init = whole.attr.loop.inits[which]
    return terms.define("final", (whole, *axes), init.dtype, which, order=axes)


def after(terms: Terms, whole: Node, which: int, round: Node) -> Node:
    (axes, init), rounds = whole.attr.loop.inits[which], terms.b.var(whole.attr.loop.count)
    every = terms.define("after", (whole, rounds, *axes), init.dtype, which, order=(rounds, *axes))
    return terms.at(every, {rounds: round})


def before(terms: Terms, whole: Node, which: int, round: Node) -> Node:
    previous = after(terms, whole, which, terms.apply("sub", round, terms.b.one))
    return terms.select(terms.apply("le", terms.b.one, round), previous, whole.attr.loop.inits[which].term)
