"""Sees maps as rows: the axes that their long loops depend on pick a row, and each row is gone over in passes.

    for row:                                   # any of the axes, as one
        top = max(x[row, j] for j)             # a pass for each level of folds
        total = sum(exp(x[row, j] - top) for j)
        out[row, j] = ... for j                # and one for the outputs that have other axes
        down[j] += ... for j                   # with which go the folds down the columns

A fold of a whole array is one row. Nothing here says whether threads lie along the rows or across them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property
from itertools import chain, combinations
from typing import NamedTuple

from ikun.lowering.analysis.cost import access_bytes, is_element, operations
from ikun.lowering.analysis.forms import (
    SHORT_LOOP,
    Known,
    evaluated,
    is_long,
    is_long_fold,
    is_loop,
    needs_memory,
    takes_scratch,
    unguarded,
    within,
)
from ikun.lowering.analysis.offsets import flat_offset, stride, unflatten, volume
from ikun.lowering.analysis.placement import Need, Placement
from ikun.lowering.array.demand import demand
from ikun.lowering.array.one_pass import Merge, OnePass
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.schedule.analysis.domain import Domain, flat_indices, opened
from ikun.lowering.schedule.codegen.kernel_writer import Job, Write
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.lowering.schedule.codegen.register_cache import worth_keeping
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import MONOIDS, PRIMITIVES, Loop, Node, nest, subscripts, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.scalars import I64

_FEW_RESULTS = 4


class Loops:
    """Those in an element of one map."""

    def __init__(self, host: PlanBuilder, array: Node) -> None:
        self.host, self.array, placement = host, array, host.placement
        self.variables = [host.b.var(var.extent) for var in nest(array)[0]]
        is_plain = len(self.variables) == len(array.shape) and not _has_loops(host, array)  # as most are
        self.element = array if is_plain else opened(host, array, self.variables)
        self.nodes = {} if is_plain else evaluated(placement, [self.element], host.has)
        self.outermost = [node for node in self.nodes if is_loop(node) or needs_memory(node)]
        inside = list(within(placement, self.outermost))
        self.scratch, self.folds = list(filter(takes_scratch, inside)), list(filter(is_long_fold, inside))
        self.long = [node for node in self.outermost if any(map(is_long, within(placement, [node])))]
        self.row_axes = self._axes_of(self.long or self.outermost)
        self.has_rows = bool(self.folds) or len(self.row_axes) < len(self.variables)

    def _axes_of(self, loops: Sequence[Node]) -> tuple[int, ...]:
        """A loop that depends on none is left to the threads, since only they can tell whether it is needed."""
        every = range(len(self.variables))
        own = ([at for at in every if self.variables[at] in loop.free] or every for loop in loops)
        return tuple(sorted(set[int]().union(*own) or every))

    def is_sure(self, loop: Node) -> bool:
        """Whether `loop` is in no other, and may be run for every element."""
        return loop in self.nodes and (self.nodes[loop] is Need.ALWAYS or self.host.placement.safe(loop))

    @property
    def rank(self) -> int:
        """How many leading axes it takes to fix every loop."""
        return 1 + max(self._axes_of(self.outermost), default=-1)

    @property
    def row_shape(self) -> tuple[Node, ...]:
        return tuple(self.array.shape[at] for at in self.row_axes)

    @property
    def leads(self) -> bool:
        """Whether the axes that pick a row come first."""
        return self.row_axes == tuple(range(len(self.row_axes)))

    def axes_beside(self, shape: Sequence[Node]) -> tuple[int, ...]:
        """Those that pick a row in a map of `shape`, if it has an element for each round of a fold."""
        lengths, b = {fold.args[0].extent for fold in self.folds}, self.host.b
        orders = list(combinations(range(len(shape)), len(self.row_axes))) if lengths else []
        for axes in orders if not orders or self.runs_along else orders[::-1]:
            others = [size for at, size in enumerate(shape) if at not in axes]
            if tuple(shape[at] for at in axes) == self.row_shape and others and volume(b, others) in lengths:
                return axes
        return ()

    @cached_property
    def runs_along(self) -> bool:
        """Whether the folds read nearer elements from one round to the next than from one row to the next."""
        moved, last = [0, 0], self.variables[self.row_axes[-1]]
        for fold in self.folds:
            for load in filter(is_element, within(self.host.placement, [fold])):
                if {fold.args[0], last} <= load.free:
                    for side, var in enumerate((fold.args[0], last)):
                        moved[side] += access_bytes(load, stride(self.host.b, load, var))
        return moved[0] < moved[1]


def _has_loops(host: PlanBuilder, array: Node) -> bool:
    found: list[Node] = []
    while array.op == "tabulate":
        body, array = host.placement.body(array), array.args[1]
        found += [node for node in body.inside if node is not array or node.op != "tabulate"]
        found += evaluated(host.placement, body.captured, host.has)
    return any(node.bound or (node.shape and node.op != "index") for node in found)


def crosses(rows: Loops, columns: Loops) -> bool:
    """Whether `columns` folds down the columns of what `rows` folds along, by built-in functions."""
    b, folds = rows.host.b, [node for node in columns.long if node.op == "reduce" and node.attr in MONOIDS]
    if not rows.folds or not folds or folds != columns.long or rows.scratch or columns.scratch:
        return False
    if not all(map(is_long_fold, folds)):  # a few rows are just an expression, however long what is inside it
        return False
    lengths = {fold.args[0].extent for fold in folds}, {fold.args[0].extent for fold in rows.folds}
    is_turned = lengths == ({volume(b, rows.row_shape)}, {volume(b, columns.array.shape)})
    is_level = len({fold.depth for fold in folds}) == 1 and all(map(columns.is_sure, folds))
    is_across = rows.runs_along and not columns.runs_along and columns.row_shape == columns.array.shape
    return is_turned and is_level and is_across and _has_only_rows_folds(columns)


class Output(NamedTuple):
    write: Write
    indices: tuple[Node, ...]
    element: Node


class Pass(NamedTuple):
    var: Node
    roots: Sequence[Node]
    folds: Sequence[Node] = ()
    outputs: Sequence[Output] = ()


class Rows(Domain):
    """`elements` are those of `scalars`: the outputs that have one value for a row."""

    def __init__(
        self, job: Job, loops: Sequence[Loops], whole: Sequence[Node] = (), short_axis: int | None = None
    ) -> None:
        """`loops` are those of the job's writes, or none if there is one row; then `whole` are its folds.

        With a `short_axis`, all the others pick a row, whatever the loops.
        """
        self.host = host = job.host
        leader = max(loops, key=lambda each: (bool(each.long), bool(each.outermost)), default=None)
        leader = leader if leader and leader.outermost else None
        self.extents, axes = (), [tuple[int, ...]()] * len(job.writes)
        if leader:
            self.extents = leader.row_shape
            # Short loops are just expressions, and go with any rows.
            has_own = (
                each.long or (each.outermost and not leader.long and each.row_shape == self.extents) for each in loops
            )
            axes = [
                each.row_axes if own else leader.axes_beside(each.array.shape) or leader.row_axes
                for each, own in zip(loops, has_own)
            ]
        if short_axis is not None:
            shape = job.writes[0].node.shape
            axes = [tuple(at for at in range(len(shape)) if at != short_axis)] * len(loops)
            self.extents = shape[:short_axis] + shape[short_axis + 1 :]
        self.job, host.b.origins = job, job.origins
        self.var, self.indices = flat_indices(host, self.extents)
        self.count = host.count(self.extents)
        self.var.extent.label = self.var.extent.label or "rows" * (
            len(self.extents) > 1 and self.var.extent.op == "mul"
        )
        self._columns: dict[Node, Node] = {}
        self.scalars: list[Output] = []
        self.vectors: dict[Node, list[Output]] = defaultdict(list)  # by their column's variable
        down = [write for write, own in zip(job.writes, loops) if leader and crosses(leader, own)]
        for write, row_axes in zip(job.writes, axes):
            if write not in down:
                self._place(write, row_axes)
        self.down = Domain(job._replace(writes=down)) if down else None
        self.crossed: list[Node] = []  # what each fold down the columns takes from a row
        if self.down:
            column = {self.down.var: self.column(self.down.var.extent)}
            self.crossed = [host.substitute(f.args[2], {f.args[0]: self.var, **column}) for f in self.down.folds]
        self._forced = list(whole)
        self.one_pass: OnePass | None = None
        self.lengths: dict[Node, Node] = {}  # for a variable that stands for a ragged length: that length
        self.merges: Mapping[Node, Merge] = {}  # for the folds that `in_one_pass` made
        self._find_folds()
        self._skip_unneeded_rounds()

    def _place(self, write: Write, row_axes: Sequence[int]) -> None:
        shape, b = write.node.shape[: len(nest(write.node)[0])], self.host.b
        others = [size for at, size in enumerate(shape) if at not in row_axes]
        var = self.column(volume(b, others)) if others else None
        rows, columns = iter(self.indices), iter(unflatten(b, var, others) if var else ())
        indices = tuple(next(rows if at in row_axes else columns) for at in range(len(shape)))
        output = Output(write, indices, opened(self.host, write.node, indices))
        (self.vectors[var] if var else self.scalars).append(output)

    def column(self, extent: Node) -> Node:
        """One variable for all passes over that extent, so that they share their nodes."""
        extent.label = extent.label or "length" * (extent.op == "mul")
        return self._columns.get(extent) or self._columns.setdefault(extent, self.host.b.var(extent))

    def _find_folds(self) -> None:
        host, vectors = self.host, [each.element for outputs in self.vectors.values() for each in outputs]
        self.elements = [each.element for each in self.scalars]
        self.roots = [*self.elements, *vectors, *self.crossed]
        needs = evaluated(host.placement, [*self.roots, *self._forced], host.has)
        self.nodes = {node: need for node, need in needs.items() if node.free.isdisjoint(self._columns.values())}
        self.folds = sorted(filter(is_long_fold, self.nodes), key=lambda node: (node.depth, node.serial))

    def _skip_unneeded_rounds(self) -> None:
        """A ragged fold behind a condition gets no rounds where that fails, so that every thread reaches it."""
        if not self.vectors and not self.down:
            for level in range(len({fold.depth for fold in self.folds})):
                depths = sorted({fold.depth for fold in self.folds})[level : level + 1]
                self._skip_rounds([fold for fold in self.folds if fold.depth in depths])

    def _skip_rounds(self, folds: Sequence[Node]) -> None:
        b, placement = self.host.b, self.host.placement
        changed, everything = dict[Node, Node](), b.stack(self.elements)
        for fold in (each for each in folds if each.op == "reduce" and not self.is_sure(each)):
            own, init, element = fold.args
            if (
                self.length(own) is None
                and placement.safe(init)
                and (needed := demand(b, placement, everything, fold, exact=True))
            ):
                var, b.origins = b.var(self._bounded(fold, b.choose(needed, own.extent, b.zero))), fold.origins
                changed[fold] = b.reduce(fold.attr, var, init, self.host.substitute(element, {own: var}))
        if changed:
            self.rewrite(changed)

    def _bounded(self, fold: Node, rounds: Node) -> Node:
        """A fold that goes along an array unchecked is no longer than that. Saying so lets it count in 32 bits."""
        b, own = self.host.b, fold.args[0]
        for load, need in self.host.placement.body(fold).inside.items():
            if is_element(load) and need is Need.ALWAYS and self.host.knows(length := load.args[0].shape[0]):
                step, rest = Polynomial.of(load.args[1]).split(own)
                if step.value == 1 and all(own not in atom.free for atom in rest.atoms):
                    rounds = b.prim("min", b.prim("max", rounds, b.zero), length)
                    rounds.label = "length"
                    break
        return rounds

    def rewrite(self, replacements: Mapping[Node, Node]) -> None:
        """Puts other expressions in place of folds. The folds in those are then always run."""
        b = self.host.b

        def rewritten(outputs: Sequence[Output]) -> list[Output]:
            elements = replaced(b, [each.element for each in outputs], replacements)
            return [each._replace(element=element) for each, element in zip(outputs, elements)]

        self.scalars, self.vectors = (
            rewritten(self.scalars),
            {var: rewritten(each) for var, each in self.vectors.items()},
        )
        self._forced = [*(fold for fold in self._forced if fold not in replacements), *replacements.values()]
        self._find_folds()

    def in_one_pass(self) -> "Rows | None":
        """These rows, with the folds that read earlier ones made to run beside them, if that can be."""
        b, extents = self.host.b, {fold.args[0].extent for fold in self.folds}
        if self.down or len(extents) != 1 or self.folds[0].depth == self.folds[-1].depth or not self.is_regular:
            return None
        if not (found := OnePass.of(b, self.host.placement, self.folds)):
            return None
        other = copy(self)
        other.one_pass = found
        other.rewrite(found.merged())
        other.merges = found.merges
        return other

    @cached_property
    def has_ragged_planes(self) -> bool:
        """Whether a row is one level of folds, whose length comes from data but is the same along the last axis."""
        if len(self.extents) < 2 or len(self.passes) > 1 or not self.folds or not self.is_uniform:
            return False
        length, others = self.folds[0].args[0].extent, [node for node in self.nodes if node not in self.folds]
        reached = walk([length], lambda node: self.var in node.free and node not in self.indices[:-1])
        is_plain = all(fold.op == "reduce" for fold in self.folds) and self.length(self.folds[0].args[0]) is None
        return is_plain and self.var not in reached and not any(map(is_long, within(self.host.placement, others)))

    def in_ragged_planes(self) -> "Rows | None":
        """These rows, if they have such planes, with a length that a vector of them can share."""
        if not self.has_ragged_planes:
            return None
        b, other, stand_in = self.host.b, copy(self), self.host.b.state(I64)
        var, other.lengths = b.var(stand_in), {stand_in: self.folds[0].args[0].extent}
        other.rewrite({fold: self.host.rebound(fold, var) for fold in self.folds})
        return other

    def is_brief(self, var: Node) -> bool:
        """Whether a pass over `var` is a few values of a short axis, with no long fold to wait for."""
        return not self.folds and var.extent.op == "const" and var.extent.attr <= SHORT_LOOP

    def is_tiny(self, each: Pass) -> bool:
        """Whether a pass only writes a few results of the folds, and so has no say in the layout."""
        is_few = each.var.extent.op == "const" and each.var.extent.attr <= _FEW_RESULTS
        return is_few and bool(self.folds) and not each.folds and not self.down

    def is_in_vectors(self, each: Pass) -> bool:
        """Whether threads that lie along the row may take several elements at once."""
        return self.length(each.var) is not None and not self.is_tiny(each)

    def commutes(self, each: Pass) -> bool:
        """Whether its folds may take their elements in any order."""
        return all(fold.op == "reduce" or fold in self.merges for fold in each.folds)

    def is_sure(self, node: Node) -> bool:
        return self.nodes[node] is Need.ALWAYS or self.host.placement.safe(node)

    def length(self, var: Node) -> h.Expr | None:
        return self.host.size(var.extent) if self.host.knows(var.extent) else None

    @property
    def is_uniform(self) -> bool:
        """Whether every row reaches each fold just once: only then may rows share a warp or a barrier."""
        others = [node for node in self.nodes if is_loop(node) and not is_long_fold(node)]
        return all(map(self.is_sure, self.folds)) and not any(map(is_long_fold, within(self.host.placement, others)))

    @property
    def is_regular(self) -> bool:
        """Whether a row is nothing but those folds, of lengths that the host knows, and short expressions."""
        others = within(self.host.placement, [node for node in self.nodes if node not in self.folds])
        known = all(self.length(each.var) is not None for each in self.passes)
        return self.is_uniform and known and not any(map(is_long, others))

    @property
    def passes(self) -> list[Pass]:
        levels: dict[tuple[int, Node], list[Node]] = defaultdict(list)
        for fold in self.folds:
            levels[fold.depth, fold.args[0].extent].append(fold)
        found = [self.folding(folds) for folds in levels.values()]
        vectors = {self.column(self.down.var.extent): [], **self.vectors} if self.down else self.vectors
        for var, outputs in vectors.items():
            crossed = self.crossed if self.down and var.extent is self.down.var.extent else []
            if not outputs or outputs is not self.beside:
                found.append(Pass(var, [*(each.element for each in outputs), *crossed], (), outputs))
        return found

    @property
    def beside(self) -> Sequence[Output]:
        """The maps that need no fold, if the first pass writes them. With many rows, it must be the only one."""
        outputs = self.vectors.get(self.column(self.folds[0].args[0].extent), ()) if self.folds else ()
        if not outputs or any(
            map(is_long, evaluated(self.host.placement, [each.element for each in outputs], self.host.has))
        ):
            return ()
        is_one_pass = len({(fold.depth, fold.args[0].extent) for fold in self.folds}) == len(self.vectors) == 1
        return outputs if not self.extents or (is_one_pass and self.is_uniform and not self.down) else ()

    def folding(self, folds: Sequence[Node]) -> Pass:
        var = self.column(folds[0].args[0].extent)
        renamed = (self.host.rebound(fold, var) for fold in folds)
        elements = (fold.args[2:] if fold.op == "reduce" else Loop.of(fold).elements for fold in renamed)
        outputs = self.beside if self.folds and self.folds[0] in folds else ()
        return Pass(var, [*chain(*elements), *(each.element for each in outputs)], folds, outputs)

    def registers(self) -> int:
        """How many values for each element would stay in registers between the passes."""
        placement, passes = self.host.placement, self.passes
        var, kept, most = passes[0].var, list[Node](), 0

        def is_at_hand(node: Node) -> bool:
            return var not in node.free or node in kept

        for at, now in enumerate(passes):
            later = [root for each in passes[at + 1 :] for root in each.roots]
            kept += worth_keeping(placement, var, now.roots, later, kept)
            live = evaluated(placement, later, is_at_hand)
            most = max(most, sum(node in later or any(node in user.args for user in live) for node in kept))
        return most + len(self.crossed)

    def is_far(self, each: Pass, load: Node) -> bool:
        """Whether a pass waits long for `load`. What many rows read is in the cache."""
        is_shared = self.extents and self.length(each.var) is not None
        return not is_shared or stride(self.host.b, unguarded(load), self.var) != 0

    def phase(self, each: Pass) -> Polynomial | None:
        """If a pass only goes through arrays in order, and all from one offset: that offset."""
        b, nodes = self.host.b, evaluated(self.host.placement, each.roots, lambda node: each.var not in node.free)
        places = [subscripts(node) for node in nodes if is_element(node)]
        places += [(output.write.node, list(output.indices)) for output in each.outputs]
        starts = [flat_offset(b, *place) - Polynomial.atom(each.var) for place in places]
        alike = bool(starts) and all(start == starts[0] for start in starts) and not any(map(is_loop, nodes))
        return starts[0] if alike and all(each.var not in atom.free for atom in starts[0].atoms) else None


def row_values(placement: Placement, each: Pass, known: Known, with_indices: bool) -> list[Node]:
    """The largest parts of a pass that are the same for all its elements, take some work, and cannot fail."""
    nodes = evaluated(placement, each.roots, known)
    harmless, costly = set[Node](), set[Node]()
    for node in (node for node in reversed(nodes) if each.var not in node.free):
        is_pure = node.op in PRIMITIVES and node.op not in ("quotient", "remainder")
        if (is_pure and all(arg in harmless or arg not in nodes for arg in node.args)) or placement.safe(node):
            harmless.add(node)
        if (
            operations(node) > 1
            or node.op in ("quotient", "remainder", "truediv")
            or is_loop(node)
            or not costly.isdisjoint(node.args)
        ):
            costly.add(node)
    found: dict[Node, None] = {}

    def stop(node: Node) -> bool:
        is_value = node.dtype is not I64 and not is_loop(node)
        if node in harmless and node in costly and not node.shape and (is_value or (with_indices and not node.bound)):
            found[node] = None
        return node in found or known(node)

    evaluated(placement, each.roots, stop)
    return sorted(found, key=hash)


def _has_only_rows_folds(columns: Loops) -> bool:
    """Whether the folds inside those down the columns are the same for all columns, and always needed."""
    body = columns.host.placement.body
    inner = {fold: need for outer in columns.long for fold, need in body(outer).inside.items() if is_long(fold)}
    is_level = set(columns.folds) <= {*columns.long, *inner}
    return is_level and all(
        need is Need.ALWAYS and fold.free.isdisjoint(columns.variables) for fold, need in inner.items()
    )
