"""Questions that the passes and the schedules ask of a fused form."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise
from math import inf

from ikun.lowering.analysis.cost import is_element
from ikun.lowering.analysis.placement import Need, Placement, Sweep
from ikun.lowering.target import fits_locally
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Loop, Node, subscripts, walk, whole_of
from ikun.model.ir.polynomial import Polynomial

Known = Callable[[Node], bool]
_MOVES = ("index", "tabulate", "stack", "guard", "if", "select", "mark", "neg", "abs", "min", "max", "sort")
SHORT_LOOP, _MOST_UNROLLED, _MOST_UPDATES = 16, 64, 32


def is_short(loop: Node) -> bool:
    """Whether the loop is brief enough to be just an expression."""
    extent = loop.args[0].extent if loop.op in ("reduce", "fold") else None
    return extent is not None and extent.op == "const" and extent.attr <= SHORT_LOOP


def is_parallel_fold(node: Node) -> bool:
    return node.op == "reduce" or (node.op == "fold" and _is_associative(node))


def is_parallel_scan(node: Node) -> bool:
    return node.op == "prefix" or (node.op == "scan" and _is_associative(node))


def _is_associative(node: Node) -> bool:
    loop = Loop.of(node)
    return bool(loop.operands) and not any(state.shape for state in loop.states)


def is_long_fold(node: Node) -> bool:
    return is_parallel_fold(node) and not is_short(node)


def is_small_sort(sort: Node) -> bool:
    """Whether one thread can sort it in registers."""
    return fits_locally([sort.args[0].extent])


def same_sort(first: Node, second: Node) -> bool:
    """Whether two nodes are the values or the positions of one sort, which are computed together."""
    return first.op == second.op == "sort" and (first.args, first.attr[0]) == (second.args, second.attr[0])


def is_straight(placement: Placement, loop: Node) -> bool:
    """Whether `loop`, with the loops in it, is little enough to unroll in full."""

    def rounds(outer: Node) -> float:
        inner = (rounds(node) for node in placement.body(outer).inside if is_loop(node))
        extent = outer.args[0].extent if outer.op not in ("while", "scatter", "sort") else None
        return extent.attr * max(inner, default=1) if extent and extent.op == "const" else inf

    return rounds(loop) <= _MOST_UNROLLED


def is_loop(node: Node) -> bool:
    return node.bound > 0 or node.op == "scatter"


def needs_memory(node: Node) -> bool:
    """Whether computing `node` takes an array of its own."""
    if node.op in ("fold", "while"):
        return any(state.shape for state in Loop.of(node).states)
    return node.op == "scan" or (bool(node.shape) and node.op not in ("index", "state", "part", "input", "table"))


def is_long(node: Node) -> bool:
    """Whether `node` is more than an expression."""
    return needs_memory(node) or (is_loop(node) and not is_short(node))


def carries_much(loop: Node) -> bool:
    """Whether a state of `loop` is too large for one thread to hold."""
    return not all(fits_locally(state.shape) for state in Loop.of(loop).states)


def is_work(node: Node) -> bool:
    """Whether `node` takes a kernel of its own. Other scalars are computed again by each kernel that uses them."""
    return node.op == "mark" or is_long(node)


def updates_in_place(state: Node, step: Node) -> set[Node]:
    """If `step` is `state` with a few single elements changed: the scatters, and the checks and choices round them."""
    found, pending = set[Node](), [step]
    while pending:
        if (node := pending.pop()) is state or node in found:
            continue
        if node.op not in ("scatter", "guard", "if") or node.bound or not node.shape or len(found) == _MOST_UPDATES:
            return set()
        found.add(node)
        pending += node.args[:1] if node.op == "scatter" else node.args[1:]
    return found


def is_for_host(placement: Placement, node: Node) -> bool:
    """Whether a round has enough parallel work to be worth a launch; if not, one thread runs the whole loop."""
    if node.op not in ("fold", "scan", "while"):
        return False
    loop = Loop.of(node)
    updates = [updates_in_place(state, step) for state, step in zip(loop.states, loop.steps)]
    inside, in_place = [each for each in within(placement, [node]) if each is not node], set[Node]().union(*updates)
    made = [each for each in inside if each.op not in ("index", "state") and each not in in_place]
    replaced = [state for state, step, few in zip(loop.states, loop.steps, updates) if step is not state and not few]
    large = not all(fits_locally(array.shape) for array in made + replaced)
    return large or any(is_long_fold(each) or each.op == "mark" for each in inside)


def unguarded(node: Node) -> Node:
    while node.op == "guard":
        node = node.args[1]
    return node


def is_rounded(node: Node) -> bool:
    """Whether storing `node` in its own type loses nothing. A half that is computed is held with more bits."""
    pending, seen = [node], set[Node]()
    while pending and node.dtype.is_half:
        if (each := pending.pop()) in seen or each.op in ("input", "table", "trap", "bitcast"):
            continue
        seen.add(each)
        if each.op in _MOVES:
            pending += (arg for arg in each.args if arg.dtype is node.dtype)
        elif each.op == "const" and each.attr in (0, 1, inf, -inf):
            continue
        elif each.op != "cast" or each.attr is not None:
            return False
    return True


def results_of(b: Builder, node: Node) -> list[Node]:
    return [b.part(node, which) for which in range(node.attr)] if node.op in ("fold", "scan", "while") else [node]


def inputs_of(placement: Placement, loops: Iterable[Node]) -> set[Node]:
    """The arrays from outside that `loops` read."""
    return {node for loop in loops for node in placement.body(loop).captured if node.shape}


def evaluated(placement: Placement, roots: Iterable[Node], known: Known) -> dict[Node, Need]:
    """What evaluating `roots` takes in their own scope, users first, and how surely. Loops are not entered."""
    found, sweep = {}, Sweep[Need]()
    for root in roots:
        sweep.add(root, Need.ALWAYS)
    for node, needs in sweep:
        if node.op != "const" and not known(node):
            found[node] = need = max(needs)
            for arg, arg_need in placement.uses(node):
                # The schedules see to it that nothing is evaluated for an empty map.
                skipped = node.bound and node.op != "tabulate" and placement.may_skip(node, arg)
                sweep.add(arg, Need.MAYBE if skipped else min(need, arg_need))
    return found


def within(placement: Placement, nodes: Iterable[Node]) -> Iterator[Node]:
    """`nodes`, and all that their loops evaluate, at any depth."""
    pending = list(nodes)
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        if is_loop(node):
            inner = [inner for inner in placement.body(node).inside if inner not in seen]
            seen.update(inner)
            pending += inner


def reads_scan_from_end(node: Node, var: Node) -> bool:
    """Whether `node` is `scan[n - 1 - var]`, for a scan as long as the range of `var`."""
    if not is_element(node) or whole_of(node.args[0]).op not in ("prefix", "scan") or var in node.args[0].free:
        return False
    is_as_long = node.args[0].shape[0] is var.extent
    return is_as_long and Polynomial.of(node.args[1]) == Polynomial.of(var.extent) - Polynomial.atom(var) - 1


def streamed_scan(
    placement: Placement, elements: Sequence[Node], var: Node, known: Known, is_safe: bool = False
) -> tuple[Node, dict[Node, int]] | None:
    """If `elements` read one scan, and only at `var`: that scan, and which of its results each read takes."""
    nodes = evaluated(placement, elements, lambda node: known(node) or var not in node.free)
    reads = {
        node: node.args[0]
        for node in nodes
        if is_element(node) and node.args[1] is var and not known(node.args[0])
        if whole_of(node.args[0]).op in ("prefix", "scan")
    }
    scans = set(map(whole_of, reads.values()))
    if len(scans) != 1 or (scan := scans.pop()).args[0].extent is not var.extent:
        return None
    others = evaluated(
        placement, [*elements, *(arg for arg, _ in placement.uses(scan))], lambda node: known(node) or node in reads
    )
    inside = within(placement, [*others, *placement.body(scan).inside])
    if scan in others or var in scan.free or any(map(needs_memory, inside)):
        return None
    if not any(nodes[read] is Need.ALWAYS for read in reads) and not (is_safe or placement.safe(scan)):
        return None
    return scan, {read: array.attr if array.op == "part" else 0 for read, array in reads.items()}


def takes_scratch(node: Node) -> bool:
    """Whether a thread that computes `node` needs more than a small array of its own."""
    if not needs_memory(node):
        return False
    if node.op in ("fold", "while", "scan"):
        rounds = [node.args[0].extent] if node.op == "scan" else []
        return not all(fits_locally([*rounds, *state.shape]) for state in Loop.of(node).states)
    return not fits_locally(node.shape)


def is_window(load: Node) -> bool:
    """Whether one index of `load` adds up several variables, so that neighbours read the same elements."""
    for index in (index for index in subscripts(load)[1] if len(index.free) > 1):
        parts = list(walk([index], lambda node: len(node.free) > 0 and node.op != "index"))
        scaled = any(node.op == "mul" and "const" not in (node.args[0].op, node.args[1].op) for node in parts)
        if sum(node.op == "var" for node in parts) > 1 and not scaled and not _is_tiling(Polynomial.of(index)):
            return True
    return False


def _is_tiling(index: Polynomial) -> bool:
    """Whether each variable steps past all that those after it cover, as where an axis is split."""
    terms = sorted(((abs(times), atoms[0]) for atoms, times in index.terms.items() if atoms), key=lambda term: term[0])
    return len(terms) > 1 and all(
        inner.op == "var" and inner.extent.op == "const" and step * inner.extent.attr <= further
        for (step, inner), (further, _) in pairwise(terms)
    )
