"""Finds the maps that are chains of products, and plans each as one kernel in place of the maps stored before it.

Such a map is put under a "chained" mark, with those maps computed in place. The host keeps it as it was too, for the
sizes that the kernel is not for.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import combinations
from typing import NamedTuple

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.forms import evaluated, is_long_fold
from ikun.lowering.analysis.narrow_values import is_matrix_product, narrowed
from ikun.lowering.schedule.analysis.chains import DEEPEST, MOST_FIRSTS, Chain
from ikun.lowering.schedule.analysis.nest import Nest
from ikun.lowering.schedule.codegen.kernel_writer import Write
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
    found, weighted = dict[Node, _Found](), set[Node]()
    for array in (node for node in nodes if node.op == "tabulate" and not node.free and node.depth > 1):
        if each := _find(host, array, weighted):
            found[array] = each
            weighted.update([array] if each.has_maximum else [])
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


def _find(host: PlanBuilder, array: Node, weighted: set[Node]) -> _Found | None:
    """`weighted` has the products that a softmax leads to, which do not start another chain."""
    if len(nest(array)[0]) != len(array.shape) or is_element(nest(array)[1]):
        return None

    def folds(between: set[Node]) -> list[Node]:
        return [node for each in (array, *between) for node in _own_nodes(_map_of(each)) if node.op == "reduce"]

    def has_extreme(between: set[Node]) -> bool:
        return any(fold.attr in ("max", "min") for fold in folds(between))

    # Putting the maps together is slow, so the best is tried first, and only if it may be worthwhile.
    tried = sorted(_products_under(host, array, weighted), key=lambda each: (not has_extreme(each[1]), -len(each[0])))
    for scores, between in tried:
        if not has_extreme(between) and not any(_is_fixed_or_narrow(host, fold) for fold in folds(between)):
            continue
        inlined = _inlined(host, array, between)
        with _as_if_stored(host, inlined):
            chain = Chain.of(Nest.unplanned(host, [inlined]))
        # On a GPU, a recipe finds the folds along a product that is in the map itself.
        if isinstance(chain, str) or (host.target.gpu and not scores and not chain.second):
            continue
        if _is_worthwhile(host, chain):
            return _Found(inlined, scores, chain.maximum is not None)
    return None


def _is_fixed_or_narrow(host: PlanBuilder, fold: Node) -> bool:
    if not host.target.gpu or not is_matrix_product(fold):
        return False
    return fold.args[0].extent.op == "const" or bool(narrowed(host.target, host.placement.ranges, fold.args[2:]))


def _is_worthwhile(host: PlanBuilder, chain: Chain) -> bool:
    """A chain that is only for some sizes adds kernels to the source, so it must be likely to be used."""
    if _suited_sizes(host, chain) == 0 or not (host.target.gpu or chain.maximum):
        return False
    is_narrow = bool(narrowed(host.target, host.placement.ranges, [first.fold.args[2] for first in chain.firsts]))
    if chain.second:
        return chain.maximum is not None or chain.fits == 1 or is_narrow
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


def _products_under(host: PlanBuilder, array: Node, weighted: set[Node]) -> Iterator[tuple[frozenset[Node], set[Node]]]:
    """The stored products near `array` that may be first, with the stored maps to compute in place.

    Those are first all that lies between, and then that less the folds along the rows.
    """
    reads, frontier = {array: _stored_reads(array)}, [array]
    for _ in range(_MOST_STORED - 1):
        frontier = list(dict.fromkeys(mark for each in frontier for mark in reads[each] if mark not in reads))
        reads |= {mark: _stored_reads(_map_of(mark)) for mark in frontier}
    marks = sorted(reads.keys() - {array}, key=hash)
    if any(_may_be_first(node) and node.depth < array.depth for node in _own_nodes(array)):
        yield frozenset(), set()
    products = [mark for mark in marks if _map_of(mark) not in weighted and _has_first(host, mark, array)]
    for scores in (each for count in range(MOST_FIRSTS) for each in combinations(products, count + 1)):
        between = set(scores)
        for mark in marks:
            between |= {mark} if not between.isdisjoint(reads[mark]) else set()
        if len(between) < _MOST_STORED + len(scores) and len({frozenset(mark.shape) for mark in scores}) == 1:
            whole = {mark for mark in between if len(mark.shape) >= len(scores[0].shape)}
            for maps in [between, whole][: 1 + (whole != between)]:
                if _go_along(host, scores[0], {array, *maps} - {*scores}):
                    yield frozenset(scores), maps


def _go_along(host: PlanBuilder, scores: Node, maps: set[Node]) -> bool:
    """Whether the long folds of `maps` have one length, which is that of an axis of `scores`."""
    nodes = evaluated(host.placement, [nest(_map_of(each))[1] for each in maps], lambda node: not node.free)
    lengths = {node.args[0].extent for node in nodes if is_long_fold(node)}
    return len(lengths) == 1 and lengths <= {*scores.shape}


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
