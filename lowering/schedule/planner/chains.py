"""Finds the maps that are chains of products, and plans each as one kernel in place of the maps stored before it.

The stored maps stay in the program, under a "chained" mark: the sizes that the kernel is not for still use them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.narrow_values import matrix_term
from ikun.lowering.schedule.analysis.domain import opened
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.schedule.gpu.products.chain import Chain
from ikun.lowering.schedule.gpu.products.chain_block import write_chain
from ikun.lowering.schedule.host.planner import Planner
from ikun.model.ir.node import Mark, Node, bottom_up, nest, subscripts, walk
from ikun.model.ir.program import Program

_MOST_STORED = 5  # maps between a chain's first product and its result


class _Found(NamedTuple):
    inlined: Node  # the map, with the stored maps between it and its first product computed in place
    scores: Node  # the mark of that product, or the map if it has that in itself
    has_maximum: bool


def with_chains(host: PlanBuilder) -> Program:
    """The program with a mark round each map that is a chain, unless its first product must be stored anyway."""
    program, b = host.program, host.b
    if not host.target.gpu or all(root.depth < 2 for root in program.roots):
        return program
    nodes = list(walk(program.roots))
    if not any(matrix_term(host.target, host.placement.ranges, node) for node in nodes):
        return program
    maps = (node for node in reversed(nodes) if node.op == "tabulate" and not node.free and node.depth > 1)
    found = {array: each for array in maps if (each := _find(host, array))}
    # A product that a softmax leads to is not the start of another chain.
    weighted = {array for array, each in found.items() if each.has_maximum}
    found = {array: each for array, each in found.items() if array in weighted or each.scores.args[0] not in weighted}
    while True:
        live = _live(program, found)
        if not (wasted := [array for array in live if array in found and found[array].scores in live - {array}]):
            break
        for array in wasted:
            del found[array]
    done: dict[Node, Node] = {}

    def rebuilt(node: Node) -> Node:
        b.origins, args = node.origins, [done[arg] for arg in node.args]
        new = node if tuple(args) == node.args else b.remake(node, args)
        new.label = new.label or node.label
        if node in found and node in live:
            new = b.mark(Mark("chained", min(node.origins, default="")), new)
            new.label = node.label
        return new

    return program.with_roots({root: bottom_up(root, done, lambda node: node.args, rebuilt) for root in program.roots})


def _live(program: Program, found: dict[Node, _Found]) -> set[Node]:
    live, pending = set(program.roots), list(program.roots)
    while pending:
        node = pending.pop()
        fresh = set(found[node].inlined.args if node in found else node.args) - live
        live |= fresh
        pending += fresh
    return live


def plan_chain(planner: Planner, write: Write) -> None:
    host = planner.host

    def apart() -> None:
        planner.store([write])

    if not host.target.gpu or not (found := _find(host, write.node)):
        apart()
        return
    planner.allocated(write)
    with planner.job([Write(found.inlined, write.target)], [found.inlined]) as job:
        if isinstance(chain := Chain.of(Nest(job)), str):
            apart()
        else:
            host.either(chain.when, lambda: write_chain(chain), apart)


def _find(host: PlanBuilder, array: Node) -> _Found | None:
    if len(nest(array)[0]) != len(array.shape):
        return None
    found = []
    for scores, between in _products_under(host, array):
        inlined = _inlined(host, array, between)
        with _as_if_stored(host, inlined):
            chain = Chain.of(Nest(Job(host, "", [Write(inlined, Stored(""))], {}, array.origins)))
        if not isinstance(chain, str) and (chain.maximum or not chain.second or chain.when == 1):
            found.append(_Found(inlined, scores, chain.maximum is not None))
    return max(found, key=lambda each: each.has_maximum, default=None)


def _stored_reads(array: Node) -> list[Node]:
    """The compiler's own stored maps, whose elements `array` reads."""
    marks = (subscripts(node)[0] for node in walk([array], lambda node: bool(node.free)) if is_element(node))
    stored = (mark for mark in marks if mark.op == "mark" and mark.attr.kind == "stored" and not mark.free)
    return [mark for mark in dict.fromkeys(stored) if len(nest(mark.args[0])[0]) == len(mark.shape)]


def _products_under(host: PlanBuilder, array: Node) -> Iterator[tuple[Node, set[Node]]]:
    """Each stored product near `array`, and the stored maps on the way to it."""
    reads, frontier = {array: _stored_reads(array)}, [array]
    for _ in range(_MOST_STORED - 1):
        frontier = list(dict.fromkeys(mark for each in frontier for mark in reads[each] if mark not in reads))
        reads |= {mark: _stored_reads(mark.args[0]) for mark in frontier}
    for scores in reads:
        own = walk([array if scores is array else scores.args[0]], lambda node: bool(node.free))
        if any(matrix_term(host.target, host.placement.ranges, node) for node in own):
            between = {scores} - {array}
            for mark in sorted(reads.keys() - {array}, key=hash):
                between |= {mark} if not between.isdisjoint(reads[mark]) else set()
            if len(between) <= _MOST_STORED:
                yield scores, between


def _inlined(host: PlanBuilder, array: Node, marks: set[Node]) -> Node:
    b, done = host.b, dict[Node, Node]()
    maps: dict[Node, Node] = {}

    def rebuilt(node: Node) -> Node:
        if not needs(node):
            return node
        b.origins = node.origins
        new = b.remake(node, [*node.args[: node.bound], *map(done.__getitem__, needs(node))])
        new.label = new.label or node.label
        source, indices = subscripts(new)
        return opened(host, maps[source], indices) if source in maps and not new.shape else new

    def needs(node: Node) -> tuple[Node, ...]:
        return node.args[node.bound :] if (node.free and node.op != "var") or node in wholes else ()

    wholes = {array, *(mark.args[0] for mark in marks)}
    for mark in sorted(marks, key=hash):
        maps[mark] = bottom_up(mark.args[0], done, needs, rebuilt)
    return bottom_up(array, done, needs, rebuilt)


@contextmanager
def _as_if_stored(host: PlanBuilder, array: Node) -> Iterator[None]:
    """What `array` reads will have been computed by the time that it is planned."""
    with host.scope() as scope:
        captured = host.placement.body(array).captured
        scope.stored |= {node: Stored("") for node in captured if node.depth and not host.has(node)}
        yield
