"""Finds the taps that stand behind a test of their own indices, as in `x[i - 1] if i > 0 else 0`.

They read the array with a padding. A window of that takes one test for each cell, and none for each tap.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.analysis.forms import evaluated
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.analysis.taps import Neighbourhood, Read
from ikun.model.ir.node import COMPARISONS, PRIMITIVES, Node, subscripts
from ikun.model.ir.polynomial import Polynomial


class Padding(NamedTuple):
    group: Neighbourhood
    item: Node  # stands for an element of the array
    inside: Node  # what a cell is, in terms of that
    outside: Node
    plane_tests: tuple[Node, ...]  # those of the indices that are no axis of the tile


Paddings = Mapping[Padding, Mapping[Node, Read]]
"""For each: the choices that read it, and where."""


def paddings_of(nest: Nest, groups: Sequence[Neighbourhood]) -> Paddings:
    host, found = nest.host, defaultdict[Padding, dict[Node, Read]](dict)
    reads = {read.load: (group, read) for group in groups for read in group.reads}
    items = {group: host.b.state(group.array.dtype) for group in groups}
    inner = {node.args[1] for node in nest.nodes if node.op == "if" and _continues(node.args[1], node)}
    for choice in (node for node in nest.nodes if node.op == "if" and node not in inner and not node.fallible):
        tests, value, outside = list(_conjuncts(choice.args[0])), choice.args[1], choice.args[2]
        while _continues(value, choice):
            tests, value = [*tests, *_conjuncts(value.args[0])], value.args[1]
        nodes = evaluated(host.placement, [value], lambda node: node in reads or host.has(node) or node.op == "const")
        loads = reads.keys() & {value, *(arg for node in nodes for arg in node.args)}
        if len(loads) != 1 or not all(node.op in PRIMITIVES for node in nodes):
            continue
        group, read = reads[loads.pop()]
        is_fixed = not outside.free and (outside.op == "const" or host.has(outside))
        if is_fixed and not host.where(group.array).field and (planes := _plane_tests(nest, tests, read)) is not None:
            inside = replaced(host.b, [value], {read.load: items[group]})[0]
            if all(var is items[group] or host.has(var) for var in inside.free):
                found[Padding(group, items[group], inside, outside, planes)][choice] = read
    return found


def _continues(inner: Node, outer: Node) -> bool:
    return inner.op == "if" and inner.args[2] is outer.args[2]


def _conjuncts(cond: Node) -> Iterator[Node]:
    pending = [cond]
    while pending:
        if (each := pending.pop()).op == "and":
            pending += each.args
        else:
            yield each


def _plane_tests(nest: Nest, tests: Sequence[Node], read: Read) -> tuple[Node, ...] | None:
    """None unless each of `tests` says just that an index of the load is within one end of its axis."""
    ranges, (array, indices) = nest.host.placement.ranges, subscripts(read.load)
    if any(tap.border for tap in read.taps):
        return None
    ends: list[Polynomial] = []
    for index, length in zip(map(ranges.form, indices), map(ranges.form, array.shape)):
        ends += [index, length - index - 1]
    for test in tests:
        claims = list(ranges.implied(test, True, ())) if test.op in COMPARISONS - {"eq", "ne"} else []
        if len(claims) != 1 or claims[0] not in ends or not nest.host.placement.safe(test):
            return None
    return tuple(sorted((test for test in tests if test.free.isdisjoint(nest.variables[-2:])), key=hash))
