"""Finds the maps that are chains of products, and plans each as one kernel in place of the maps stored before it.

Such a map is put under a "chained" mark, with those maps computed in place. The host keeps it as it was too, for the
sizes that the kernel is not for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import NamedTuple

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.narrow_values import is_matrix_product, narrowed
from ikun.lowering.schedule.analysis.chains import DEEPEST, MOST_FIRSTS, Chain
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder, Stored
from ikun.lowering.schedule.codegen.unstage import unstaged
from ikun.lowering.schedule.cpu import chains as on_cpu
from ikun.lowering.schedule.gpu.products import chain_block as on_gpu
from ikun.lowering.schedule.host.planner import Planner
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Mark, Node, bottom_up, nest, subscripts, walk
from ikun.model.ir.program import Program

_MOST_STORED = 5  # maps between a chain's first product and its result


class _Found(NamedTuple):
    inlined: Node  # the map, with the stored maps between it and its first product computed in place
    scores: frozenset[Node]  # the marks of its first products, unless it has those in itself
    has_maximum: bool


def with_chains(host: PlanBuilder) -> Program:
    """The program with a mark round each map that is a chain, unless its first product must be stored anyway."""
    program, b = host.program, host.b
    if all(root.depth < 2 for root in program.roots):
        return program
    nodes = list(walk(program.roots))
    if not any(map(is_matrix_product, nodes)):
        return program
    maps = (node for node in reversed(nodes) if node.op == "tabulate" and not node.free and node.depth > 1)
    found = {array: each for array in maps if (each := _find(host, array))}
    # A product that a softmax leads to is not the start of another chain.
    weighted = {array for array, each in found.items() if each.has_maximum}
    found = {
        array: each
        for array, each in found.items()
        if array in weighted or all(_map_of(mark) not in weighted for mark in each.scores)
    }
    while True:
        live = _live(program, found)
        if not (wasted := [array for array in live if array in found and found[array].scores & live]):
            break
        for array in wasted:
            del found[array]
    done: dict[Node, Node] = {}

    def needs(node: Node) -> tuple[Node, ...]:
        return (*node.args, *(found[node].inlined.args if node in found and node in live else ()))

    def remade(node: Node) -> Node:
        b.origins, args = node.origins, [done[arg] for arg in node.args]
        new = node if tuple(args) == node.args else b.remake(node, args)
        new.label = new.label or node.label
        return new

    def rebuilt(node: Node) -> Node:
        if node not in found or node not in live:
            return remade(node)
        mark = Mark("chained", min(node.origins, default=""), node.serial)
        host.unchained[mark] = remade(node)
        new = b.mark(mark, remade(found[node].inlined))
        new.label = node.label
        return new

    return program.with_roots({root: bottom_up(root, done, needs, rebuilt) for root in program.roots})


def _live(program: Program, found: dict[Node, _Found]) -> set[Node]:
    live, pending = set(program.roots), list(program.roots)
    while pending:
        node = pending.pop()
        fresh = set(found[node].inlined.args if node in found else node.args) - live
        live |= fresh
        pending += fresh
    return live


def plan_chain(planner: Planner, mark: Mark, write: Write) -> None:
    host = planner.host

    def apart() -> None:
        planner.store([Write(host.unchained[mark], write.target)])

    with planner.job([planner.allocated(write)], [write.node]) as job:
        if isinstance(chain := Chain.of(Nest(job)), str):
            apart()
        else:
            host.either(_suited_sizes(host, chain), lambda: _write(host, chain), apart)


def _suited_sizes(host: PlanBuilder, chain: Chain) -> h.Expr:
    return (on_gpu.suited_sizes if host.target.gpu else on_cpu.suited_sizes)(chain)


def _write(host: PlanBuilder, chain: Chain) -> None:
    if host.target.gpu:
        on_gpu.write_chain(chain)
    else:
        chain.report()
        on_cpu.write_chain(chain)


def _find(host: PlanBuilder, array: Node) -> _Found | None:
    if len(nest(array)[0]) != len(array.shape):
        return None
    found = []
    for scores, choices in _products_under(host, array):
        for between in (each for each in choices if _may_be_worthwhile(host, [array, *map(_map_of, each)])):
            inlined = _inlined(host, array, between)
            with _as_if_stored(host, inlined):
                chain = Chain.of(Nest(Job(host, "", [Write(inlined, Stored(""))], {}, array.origins)))
            # On a GPU, a recipe finds the folds along a product that is in the map itself.
            if isinstance(chain, str) or (host.target.gpu and not scores and not chain.second):
                continue
            if _is_worthwhile(host, chain):
                found.append(_Found(inlined, scores, chain.maximum is not None))
                break
    return max(found, key=lambda each: (each.has_maximum, len(each.scores)), default=None)


def _may_be_worthwhile(host: PlanBuilder, maps: list[Node]) -> bool:
    """What can be told of that before the maps are put together, which is slow."""
    folds = [node for each in maps for node in _own_nodes(each) if node.op == "reduce"]
    if any(fold.attr in ("max", "min") for fold in folds):
        return True
    return host.target.gpu and any(
        fold.args[0].extent.op == "const" or narrowed(host.target, host.placement.ranges, fold.args[2:])
        for fold in filter(is_matrix_product, folds)
    )


def _is_worthwhile(host: PlanBuilder, chain: Chain) -> bool:
    """A chain that is only for some sizes adds kernels to the source, so it must be likely to be used."""
    if _suited_sizes(host, chain) == 0 or not (host.target.gpu or chain.maximum):
        return False
    is_narrow = bool(narrowed(host.target, host.placement.ranges, [first.fold.args[2] for first in chain.firsts]))
    if chain.second:
        return chain.maximum is not None or chain.fits == 1
    return is_narrow or (chain.maximum is not None and chain.fits == 1)


def _stored_reads(array: Node) -> list[Node]:
    """The compiler's own stored maps, whose elements `array` reads."""
    marks = (subscripts(node)[0] for node in walk([array], lambda node: bool(node.free)) if is_element(node))
    return [
        mark
        for mark in dict.fromkeys(marks)
        if not mark.free and len(nest(_map_of(mark))[0]) == len(mark.shape) and _map_of(mark) is not mark
    ]


def _map_of(mark: Node) -> Node:
    while mark.op == "mark" and mark.attr.kind == "stored":
        mark = mark.args[0]
    return mark


def _products_under(host: PlanBuilder, array: Node) -> Iterator[tuple[frozenset[Node], list[set[Node]]]]:
    """The stored products near `array` that may be first, each with sets of stored maps to compute in place.

    The first set is all that lies between. The second leaves the folds along the rows stored.
    """
    reads, frontier = {array: _stored_reads(array)}, [array]
    for _ in range(_MOST_STORED - 1):
        frontier = list(dict.fromkeys(mark for each in frontier for mark in reads[each] if mark not in reads))
        reads |= {mark: _stored_reads(_map_of(mark)) for mark in frontier}
    marks = sorted(reads.keys() - {array}, key=hash)
    if any(_may_be_first(node) and node.depth < array.depth for node in _own_nodes(array)):
        yield frozenset(), [set()]
    products = [mark for mark in marks if _has_first(host, mark, array)]
    for scores in (each for count in range(MOST_FIRSTS) for each in combinations(products, count + 1)):
        between = set(scores)
        for mark in marks:
            between |= {mark} if not between.isdisjoint(reads[mark]) else set()
        if len(between) < _MOST_STORED + len(scores) and len({frozenset(mark.shape) for mark in scores}) == 1:
            whole = {mark for mark in between if len(mark.shape) >= len(scores[0].shape)}
            yield frozenset(scores), [between, whole][: 1 + (whole != between)]


def _own_nodes(array: Node) -> Iterator[Node]:
    return walk([nest(array)[1]], lambda node: bool(node.free))


def _may_be_first(node: Node) -> bool:
    return is_matrix_product(node) and (node.args[0].extent.op != "const" or node.args[0].extent.attr <= DEEPEST)


def _has_first(host: PlanBuilder, mark: Node, array: Node) -> bool:
    """On a GPU, a product that is only folded along its rows may have a sum of any length."""
    is_folded = host.target.gpu and len(array.shape) < len(mark.shape)
    return any(map(is_matrix_product if is_folded else _may_be_first, _own_nodes(_map_of(mark))))


def _inlined(host: PlanBuilder, array: Node, marks: set[Node]) -> Node:
    maps: dict[Node, Node] = {}
    for mark in sorted(marks, key=hash):
        maps[mark] = unstaged(host, _map_of(mark), only=maps)
    return unstaged(host, array, only=maps)


@contextmanager
def _as_if_stored(host: PlanBuilder, array: Node) -> Iterator[None]:
    """What `array` reads will have been computed by the time that it is planned."""
    with host.scope() as scope:
        captured = host.placement.body(array).captured
        scope.stored |= {node: Stored("") for node in captured if node.depth and not host.has(node)}
        yield
