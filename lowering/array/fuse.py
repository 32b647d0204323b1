"""Fusion: an element of a map is computed where it is used, unless storing the map is cheaper."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from math import inf

from ikun.lowering.analysis.cost import Cost, is_element, operations
from ikun.lowering.analysis.forms import SHORT_LOOP, is_rounded, is_short, unguarded, updates_in_place
from ikun.lowering.array.nested_folds import innermost_merged
from ikun.lowering.array.rewrite import Renamer, Rewriter, Rules, replaced
from ikun.lowering.array.simplify import CONSTANTS
from ikun.lowering.trace import Log
from ikun.model.ir.builder import Builder, credit
from ikun.model.ir.monoids import neutral
from ikun.model.ir.node import MONOIDS, Loop, Mark, Node, Scatter, nest, subscripts, walk
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import I64

FUSION = Rules()
_MOST_OPERATIONS = 400  # written out for one element, at all its uses together
_NEIGHBOURS = 5  # about how many elements of a thread share what each computes again
_MOST_PASSES, _MOST_CHOICES = 12, 32
_LONGEST_CONDITION = 64  # each Filter that joins those before it copies their conditions
_DEEPEST_VIEW, _LARGEST_VIEW = 16, 12  # axes of maps, and nodes of each
LONGEST_CHOICE = 8


@FUSION.on("index", "fuse map")
def _fuse_map(rw: Rewriter, node: Node) -> Node | None:
    """An element of a map is its function applied there: the array between the two is never stored."""
    array, at = node.args
    if array.op != "tabulate":
        return None
    element = rw.substitute(array.args[1], {} if at is array.args[0] else {array.args[0]: at})
    credit(element, array.origins)
    element.label = element.label or array.label
    return element


@FUSION.on("index", "fuse choice")
def _fuse_choice(rw: Rewriter, node: Node) -> Node | None:
    """An element of a checked, chosen or listed array is a check or a choice of elements."""
    b, (array, at) = rw.b, node.args
    if array.op == "trap":
        return b.trap(array.attr, array.dtype, array.shape[1:])
    if array.op == "guard":
        return b.guard(array.args[0], b.index(array.args[1], at))
    # The host does better with a choice between whole passes over memory: it launches only one.
    if array.op == "if" and (array.free or max(arm.depth for arm in array.args[1:]) <= array.args[0].depth):
        return b.choose(array.args[0], *(b.index(arm, at) for arm in array.args[1:]))
    is_literal = array.op == "stack" and all(item.op == "const" for item in array.args)
    if array.op == "stack" and at.op != "const" and len(array.args) <= (SHORT_LOOP if is_literal else LONGEST_CHOICE):
        return pick(b, at, array.args)
    return None


@FUSION.on("index", "fuse update")
def _fuse_update(rw: Rewriter, node: Node) -> Node | None:
    """An element of an array with one element changed is the new value or the old, so nothing is copied."""
    b, (array, indices) = rw.b, subscripts(node)
    bases = [array]
    while bases[-1].op == "scatter" and not bases[-1].bound and len(bases) <= LONGEST_CHOICE + 1:
        bases.append(bases[-1].args[0])
    if node.shape or not 0 < len(bases) - 1 <= LONGEST_CHOICE:
        return None
    update = Scatter.of(array)
    old = b.index(update.base, *indices)
    new = update.value if update.combine == "set" else b.prim(update.combine, old, update.value)
    hit = reduce(partial(b.prim, "and"), map(partial(b.prim, "eq"), indices, update.indices))
    return b.choose(update.valid, b.prim("select", hit, new, old), old)


def pick(b: Builder, at: Node, items: Sequence[Node], eager: bool = False) -> Node:
    """Item number `at`, as a chain of choices. If `eager`, all are evaluated."""
    chosen = items[-1]
    for position, item in reversed(list(enumerate(items[:-1]))):
        is_it = b.prim("eq", at, b.const(position))
        chosen = b.prim("select", is_it, item, chosen) if eager else b.choose(is_it, item, chosen)
    return chosen


@FUSION.on("tabulate", "open rows")
def _open_rows(rw: Rewriter, node: Node) -> Node | None:
    """A map that gives rows becomes a loop over their elements."""
    var, body = node.args
    if not body.shape or body.op == "tabulate":
        return None
    column = rw.b.var(body.shape[0])
    return rw.b.tabulate([var, column], rw.b.index(body, column))


@FUSION.on("if", "open choices")
def _open_choices(rw: Rewriter, node: Node) -> Node | None:
    """Choices between choices between maps are one map, and not a kernel for every outcome."""
    cond, *arms = node.args
    if not node.shape or node.fallible or all(arm.op != "if" for arm in arms) or node.depth > cond.depth:
        return None
    if any(updates_in_place(state, node) for state in node.free if state.op == "state"):
        return None
    row = rw.b.var(node.shape[0])
    return rw.b.tabulate([row], rw.b.choose(cond, *(rw.b.index(arm, row) for arm in arms)))


def unfiltered(
    substitute: Renamer, var: Node, roots: Sequence[Node], most: float = inf
) -> tuple[Node, Node, list[Node]] | None:
    """If `var` runs over a Filter's result: a variable over its source, the condition, and `roots` in those terms.

    A condition of more than `most` operations is left alone.
    """
    if var.extent.op != "reduce" or len(varying(var.extent.args[2])) > most:
        return None
    slot = substitute.b.var(var.extent)
    roots = [substitute(root, {var: slot}) for root in roots]
    uses = [node for node in walk(roots, lambda node: slot in node.free) if slot in node.args]
    if len(uses) != 1 or slot in roots or uses[0].op != "index" or uses[0].args[0].op != "positions":
        return None
    old, keep, count = uses[0].args[0].args
    if count is not var.extent:
        return None
    source = substitute.b.var(old.extent)
    return source, substitute(keep, {old: source}), replaced(substitute.b, roots, {uses[0]: source})


@FUSION.on("reduce part scatter", "fuse filter")
def _fuse_filter(rw: Rewriter, node: Node) -> Node | None:
    """A fold or scatter of a Filter skips what is not kept, and nothing is compacted."""
    b = rw.b
    if (
        node.op == "reduce"
        and node.attr in MONOIDS
        and (found := unfiltered(rw.substitute, node.args[0], node.args[2:], _LONGEST_CONDITION))
    ):
        var, keep, (element,) = found
        init = node.args[1]
        return b.reduce(node.attr, var, init, b.choose(keep, element, neutral(b, node.attr, init)))
    if node.op == "part" and node.args[0].op == "fold":
        loop = Loop.of(node.args[0])
        assert loop.var
        if not loop.operands and (found := unfiltered(rw.substitute, loop.var, loop.steps)):
            var, keep, steps = found
            kept = tuple(b.choose(keep, step, state) for step, state in zip(steps, loop.states))
            b.origins = node.args[0].origins
            return b.loop("fold", loop._replace(var=var, steps=kept))[int(node.attr)]
    if node.op == "scatter" and node.bound == 1 and (found := unfiltered(rw.substitute, node.args[0], node.args[2:])):
        var, keep, (valid, value, *indices) = found
        return b.remake(node, [var, node.args[1], b.choose(keep, valid, b.false), value, *indices])
    return None


@FUSION.on("index", "join filters")
def _join_filters(rw: Rewriter, node: Node) -> Node | None:
    """A Filter of a Filter is one Filter with both conditions."""
    first, picked = node.args
    if first.op != "positions" or picked.op != "index" or picked.args[0].op != "positions":
        return None
    second, at = picked.args
    if second.args[0].extent is not first.args[2] or not (
        found := unfiltered(rw.substitute, second.args[0], second.args[1:2], _LONGEST_CONDITION)
    ):
        return None
    var, keep, (also,) = found
    return rw.b.index(rw.b.remake(second, [var, rw.b.choose(keep, also, rw.b.false), second.args[2]]), at)


class _Fuser(Rewriter):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder, [*FUSION, *CONSTANTS], log)
        self._read, self._gathered = set[Node](), set[Node]()  # maps that are read at all, or at an index from data
        self._folded = Counter[Node]()  # how often each is folded as it is: the two folds may then merge
        self._shifted = Counter[Node]()  # how often each is read at a computed index
        self._shifted_axes = defaultdict[Node, set[int]](set)
        self._interleaved = dict[Node, list[tuple[int, int]]]()  # pairs of axes that are read at `i // n` and `i % n`
        self._moved, self._uses = set[Node](), Counter[Node]()  # maps whose rows another map only puts in a new order
        for node in walk(program.roots):
            if node.op == "index":
                self._note_use(node)
            elif node.op == "tabulate" and node.depth > 1 and not node.free and log.target.gpu:
                self._moved.update(_reordered(node))
            elif node.op == "reduce" and log.target.gpu and is_element(node.args[2]):
                self._folded[subscripts(node.args[2])[0]] += 1
            elif node.op == "mark":
                barrier = "Pipe" if node.attr.kind == "stage" else "context"
                log.remark([node.attr.node], f"Not fused across this {barrier}: its value is stored.")

    def _note_use(self, node: Node) -> None:
        (array, indices), at = subscripts(node), self._behind_views(node.args[1])
        while array.op == "guard":
            array, outer = subscripts(array.args[1])
            indices += outer
        self._read.add(array)
        self._uses[array] += not node.shape
        digits = {(each.op, each.args): axis for axis, each in enumerate(indices)}
        phases = ((digits.get(("quotient", args)), axis) for (op, args), axis in digits.items() if op == "remainder")
        if pairs := [(place, phase) for place, phase in phases if place is not None]:
            self._interleaved[array] = pairs
        if at.op != "const" and not (at.op == "var" and at.extent is node.args[0].shape[0]):
            self._shifted[array] += 1
            self._shifted_axes[array].add(len(indices) - 1)
            if any(part.op == "index" for part in varying(at)):
                self._gathered.add(array)

    def _behind_views(self, at: Node) -> Node:
        """An index as it will be once fused, if it is read from a small map: `arange(n)[i]` is no gather."""
        for _ in range(_DEEPEST_VIEW):
            array, indices = subscripts(at)
            if not indices or array.op != "tabulate" or len(varying(array.args[1])) > _LARGEST_VIEW:
                break
            at = self.b.index(self.substitute(array.args[1], {array.args[0]: indices[0]}), *indices[1:])
        return at

    def leaves(self, node: Node) -> bool:
        return (node.op == "input" or node not in self._read) and super().leaves(node)

    def finish(self, old: Node, new: Node) -> Node:
        array = new.args[1] if new.op == "guard" else new
        if array.op != "tabulate" or not (why := self._why_store(old, array)):
            return new
        self.log.remark(old.origins, f"Stored, not fused: {why}.")
        stored = self.b.mark(Mark("stored", min(old.origins, default=""), why), array)
        return self.b.guard(new.args[0], stored) if new.op == "guard" else stored

    def _why_store(self, old: Node, array: Node) -> str | None:
        if (
            array.depth > 1
            and not array.free
            and old in self._read
            and self._folded[old] != 1
            and not (old in self._moved and self._uses[old] == 1)
            and self._has_nested_folds(array)
        ):
            return "each element is a fold of folds, which are best kept apart from those that read it"
        if array.depth >= _MOST_PASSES and not array.free and old in self._read and _passes(array) >= _MOST_PASSES:
            return "many passes have each added to it, and every later one would do all that again"
        if not (uses := self._shifted[old]):
            return None
        variables, element = nest(array)
        nodes, axes = varying(element), self._shifted_axes[old]
        if any(_has_phases(nodes, variables, *pair) for pair in self._interleaved.get(old, ())):
            return "it is a matrix product only while its axes are apart"
        if moved := variables[min(axes) :]:  # what all of a row shares is computed once, wherever the row is read
            nodes = [node for node in nodes if not node.free.isdisjoint(moved)]
        if any(node.bound and node.op != "tabulate" for node in nodes) and (uses > 1 or old in self._gathered):
            return "each element is a loop, which every reader would run again"
        if sum(node.op == "if" for node in varying(array)) > _MOST_CHOICES:
            return "its choices are already nested deeply"
        if uses * len(nodes) > _MOST_OPERATIONS or (uses > 1 and _is_cheaper_stored(array, nodes, uses)):
            return "each element is much work, which every neighbour would do again"
        return None

    def _has_nested_folds(self, array: Node) -> bool:
        def long_folds(loop: Node) -> list[Node]:
            return [node for node in self.placement.body(loop).inside if node.op == "reduce" and not is_short(node)]

        while array.args[1].op == "tabulate":
            array = array.args[1]
        folds = long_folds(array)
        if self.log.target.gpu:
            folds = [innermost_merged(self.b, self.placement, fold) for fold in folds]
        return any(map(long_folds, folds))


def varying(root: Node) -> list[Node]:
    """The nodes under `root` that vary with a variable, as far as it takes to know that they are too many."""
    found, seen = [root], {root}
    for node in found:
        if len(found) > _MOST_OPERATIONS:
            break
        for arg in node.args if node.op != "mark" else ():
            if arg.free and arg not in seen:
                seen.add(arg)
                found.append(arg)
    return found


def _reordered(array: Node) -> list[Node]:
    """The array, if there is one, of which `array` is a transposition that leaves the last axis in place."""
    variables, element = nest(array)
    source, indices = subscripts(element)
    is_whole = len(indices) == len(source.shape) == len(variables) and {*indices} == {*variables}
    return [unguarded(source)] if is_whole and indices[-1] is variables[-1] else []


def _has_phases(element: Sequence[Node], variables: Sequence[Node], place: int, phase: int) -> bool:
    """Whether a factor of a long sum differs along the axis `phase` but not along `place`, as the other does."""
    sums = [node for node in element if node.op == "reduce" and node.attr == "add"]
    if max(place, phase) >= len(variables) or all(map(is_short, sums)):
        return False
    terms = (fold.args[2] for fold in sums if fold.args[2].op == "mul" and variables[place] in fold.free)
    return any(variables[phase] in x.free and variables[place] not in x.free for term in terms for x in term.args)


def _passes(array: Node) -> int:
    """How many folds, scans and stages, one after another, an element takes something from."""
    return len({arg.depth for node in varying(array) for arg in node.args if arg.depth})


def _is_cheaper_stored(array: Node, element: Sequence[Node], uses: int) -> bool:
    """Whether writing an element and reading it back beats computing it for each of its `uses`."""
    work = sum(operations(node) for node in element if is_element(node) or node.dtype is not I64)
    return Cost(bytes=2 * max(array.dtype.bytes, 4)).time < Cost(operations=uses * work / _NEIGHBOURS).time


def _with_own_roundings(program: Program) -> Program:
    """A half output that other values use is rounded apart from them, so that none reads it back from its buffer."""
    b, rounded = program.builder, {root: root for root in program.roots}
    halves = [root for root in program.roots if not is_rounded(root)]
    used = {arg for node in walk(map(unguarded, program.roots)) for arg in node.args} if halves else ()
    for root in (root for root in halves if unguarded(root) in used):
        b.origins, variables = root.origins, [b.var(size) for size in root.shape]
        rounded[root] = b.tabulate(variables, b.cast(b.index(root, *variables), root.dtype))
    return program.with_roots(rounded)


def fuse(program: Program, log: Log) -> Program:
    program = _with_own_roundings(program)
    return dataclasses.replace(_Fuser(program, log).program(program), fused=True)
