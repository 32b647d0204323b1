"""Gives a kernel of its own to an inner loop that fusion would repeat, or that needs another schedule."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ikun.lowering.array.fuse import FUSION
from ikun.lowering.array.rewrite import Renamer, Rewriter, Substitution
from ikun.lowering.cost import Cost, is_element, operations
from ikun.lowering.forms import is_for_host, is_short
from ikun.lowering.placement import Need, Placement
from ikun.lowering.target import fits_locally
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import MATHS, Mark, Node, Scatter, nest, subscripts, walk, whole_of
from ikun.model.ir.program import Program

_REPEATED = Rule("store repeated loop", "A loop that is the same in many rounds of another runs once, before it.")
_SHARED = Rule("store shared loop", "A loop whose results several others need runs once, before them.")
_NESTED = Rule("store inner loop", "A fold or scan that needs other threads than the loop round it has its own kernel.")
_STAGED = Rule("store inner stage", "An array that each round would store for itself is stored for all rounds at once.")
_ELEMENTS = Rule("store elements", "Where each element of a whole-array fold is a loop, the elements come first.")
_COSTLY = Rule("store costly value", "Slow maths that is the same along an axis of a map is computed once, as a table.")
_BATCHED = Rule("join scatters", "A scatter for each element of a map is one scatter, into all their arrays.")
_MANY_CALLS = 4


class _Site(NamedTuple):
    """A place where a node is evaluated."""

    loops: tuple[Node, ...]  # outermost first
    sure: bool

    @property
    def is_in_maps(self) -> bool:
        return all(loop.op == "tabulate" for loop in self.loops)


def _is_long_fold(node: Node) -> bool:
    return node.op in ("reduce", "fold") and not is_short(node)


def _is_long_loop(node: Node) -> bool:
    carries_arrays = node.op == "while" and any(state.shape for state in node.args[: node.bound])
    return _is_long_fold(node) or node.op in ("prefix", "scan", "positions", "scatter") or carries_arrays


def _is_window(load: Node) -> bool:
    """Whether one index of `load` adds up several variables, so that neighbours read the same elements."""
    for index in (index for index in subscripts(load)[1] if len(index.free) > 1):
        parts = list(walk([index], lambda node: len(node.free) > 0 and node.op != "index"))
        scaled = any(node.op == "mul" and "const" not in (node.args[0].op, node.args[1].op) for node in parts)
        if sum(node.op == "var" for node in parts) > 1 and not scaled:
            return True
    return False


class _Distributor(Renamer):
    def __init__(self, b: Builder, roots: Sequence[Node], log: Log, given: frozenset[Node] = frozenset()) -> None:
        """`given` are the variables of the loops that the host runs round `roots`: to a kernel they are inputs."""
        super().__init__(b)
        self._log, self._given, self._placement, self._canonical = log, given, Placement(), Renamer(b)
        self._roots = {root.args[1] if root.op == "guard" else root for root in roots}
        loops = [node for node in walk(roots, lambda node: not self.keeps(node)) if node.bound and not self.keeps(node)]
        inner = {loop.args[1] for loop in loops if loop.op == "tabulate"}
        self._outermost = [
            loop for loop in loops if not self._own(loop) and not (loop.op == "tabulate" and loop in inner)
        ]
        self._launched = {loop for loop in self._outermost if is_for_host(self._placement, loop)}
        self._split = set(filter(self._has_folds_for_elements, self._outermost))
        self._lifted = dict(self._choose()) | {node: _COSTLY for loop in self._outermost for node in self._costly(loop)}

    def keeps(self, node: Node) -> bool:
        return bool(self._given) and not node.free

    def _own(self, node: Node) -> frozenset[Node]:
        """The variables of `node` that differ within a kernel."""
        return node.free - self._given

    def _scan_under(self, node: Node) -> Node | None:
        """The scan, if `node` reads one that depends on a loop variable, at the variable of another."""
        if not is_element(node) or node.args[1].op != "var" or node.args[1] in node.args[0].free | self._given:
            return None
        array = whole_of(node.args[0])
        is_scan = array.op in ("prefix", "scan") and array.args[0].extent is node.args[1].extent
        return array if is_scan and self._own(array) else None

    def _is_candidate(self, node: Node) -> bool:
        own = self._own(node)
        if not own or any(var.op != "var" or self._own(var.extent) for var in own) or any(map(self._own, node.shape)):
            return False
        if node.op == "mark":
            return node.attr.kind == "stored"
        if node.shape:
            return node.op in ("part", "prefix", "scatter")
        return (_is_long_fold(whole_of(node)) and node.op != "fold") or bool(self._scan_under(node))

    def _has_folds_for_elements(self, loop: Node) -> bool:
        collective = loop.op in ("reduce", "prefix", "positions")
        return collective and any(map(_is_long_loop, self._placement.body(loop).inside))

    def _costly(self, array: Node) -> Iterator[Node]:
        """The largest parts of a map's element that lack one of its variables, and take long to compute."""
        variables, element = nest(array)
        if len(set(variables)) < 2 or any(var.extent.op == "const" and var.extent.attr < 4 for var in variables):
            return
        slow: dict[Node, frozenset[Node]] = {}
        for node in walk([element], lambda node: bool(node.free) and not node.bound):
            slow[node] = frozenset([node] if node.op in MATHS or node.op == "pow" else []).union(
                *(slow.get(a, ()) for a in node.args)
            )
            if len(slow[node]) > _MANY_CALLS:
                slow[node] = frozenset(sorted(slow[node], key=hash)[:_MANY_CALLS])
            for arg in node.args if node.free >= set(variables) else ():
                work = Cost(operations=sum(map(operations, slow.get(arg, ()))))
                if self._own(arg) < set(variables) and work.time > arg.dtype.working.bytes and self._is_tabular(arg):
                    yield arg

    def _is_tabular(self, node: Node) -> bool:
        return bool(self._own(node)) and self._placement.safe(node)

    def _sites(self) -> dict[Node, list[_Site]]:
        sites: dict[Node, list[_Site]] = defaultdict(list)
        pending = [(loop, _Site((), True)) for loop in self._outermost]
        seen = set(pending)
        while pending:
            loop, around = pending.pop()
            # The elements of a loop that will be split become a map.
            stand_in = self._elements(loop) if loop in self._split else loop
            for node, need in self._placement.body(stand_in).inside.items():
                site = _Site((*around.loops, stand_in), around.sure and need > Need.MAYBE)
                if self._is_candidate(node):
                    sites[node].append(site)
                if node.bound and (node, site) not in seen:
                    seen.add((node, site))
                    pending.append((node, site))
        # A scan that is read element by element is judged by those reads.
        for read in [node for node in sites if self._scan_under(node)]:
            sites.pop(read.args[0], None)
        return sites

    def _choose(self) -> Iterator[tuple[Node, Rule]]:
        alike: dict[Node, dict[Node, list[_Site]]] = defaultdict(dict)
        for node, found in self._sites().items():
            alike[self._closed(node, self._axes(node))][node] = found
        for nodes in alike.values():
            sites = [(node, site) for node, found in nodes.items() for site in found]
            if all(site.sure or self._placement.safe(node) for node, site in sites) and (rule := self._why(sites)):
                yield from ((node, rule) for node in nodes)

    def _why(self, sites: Sequence[tuple[Node, _Site]]) -> Rule | None:
        first = sites[0][0]
        # Outputs over one range become one kernel, so they count as one user.
        users = {(loop.args[0] if loop in self._roots else loop, *rest) for _, ((loop, *rest), _) in sites}
        if any(self._is_repeated(node, site) for node, site in sites):
            return _REPEATED
        if first.op == "mark":
            return _STAGED
        if self._can_batch(first):
            return _BATCHED
        if len(users) > 1 and not first.shape:
            return _SHARED
        if self._scan_under(first):
            return None if all(self._is_only_loop(node, site) for node, site in sites) else _NESTED
        nested = first.op == "reduce" and any(self._needs_own_schedule(node, site) for node, site in sites)
        return _NESTED if nested else None

    def _can_batch(self, node: Node) -> bool:
        """Whether `node` is a scatter that is too much for one GPU thread, and all threads could share."""
        target = self._log.target
        if node.op != "scatter" or not target.gpu:
            return False
        update = Scatter.of(node)
        extents = [var.extent for var in update.vars]
        in_order = update.atomic and node.dtype.bytes == 8 and not target.wide_atomics
        small = fits_locally(node.shape) and fits_locally(extents)
        return not (small or in_order or any(map(self._own, extents)))

    def _is_only_loop(self, read: Node, site: _Site) -> bool:
        """Whether the maps round a scan's element can be computed by the scan's own kernel."""
        inside = [node for loop in site.loops for node in self._placement.body(loop).inside]
        others = [node for node in inside if node.bound and node.op not in ("tabulate", "reduce")]
        return site.is_in_maps and site.loops[-1].args[1].op != "tabulate" and others == [self._scan_under(read)]

    def _needs_own_schedule(self, fold: Node, site: _Site) -> bool:
        """Whether the threads of the kernel round this site are shared out in a way that does not suit `fold`."""
        body, var = self._placement.body, fold.args[0]
        loads = [load for load in body(fold).inside if is_element(load) and self._own(fold) | {var} <= load.free]
        own = [load for load in loads if not _is_window(load)]  # each fold reads other memory
        if not site.is_in_maps:
            return len(site.loops) == 1 or (bool(own) and all(loop.op != "while" for loop in site.loops))
        levels = [site.loops[-1]]
        while levels[-1].args[1].op == "tabulate":
            levels.append(levels[-1].args[1])
        if any(map(self._scan_under, body(levels[-1]).inside)):
            return True
        across = bool(own) and all(var not in load.args[1].free for load in own)
        if len(levels) > 1:
            return across or any(_is_long_fold(node) for level in levels[1:] for node in body(level).inside)
        # Threads split folds down columns only if they can all run side by side.
        others = (node for node in body(levels[0]).inside if node.op == "reduce" and _is_long_fold(node))
        return across and any(_rank(node) > _rank(fold) for node in others)

    def _is_repeated(self, node: Node, site: _Site) -> bool:
        return sum(var.op == "var" for loop in site.loops for var in loop.args[: loop.bound]) > len(self._own(node))

    def _axes(self, node: Node) -> list[Node]:
        """The variables of `node` in the order to store it in: that of an array that it reads, if there is one."""
        variables = sorted(self._own(node), key=lambda var: var.level)
        if scan := self._scan_under(node):
            for load in self._placement.body(scan).inside:
                indices = [node.args[1] if at is scan.args[0] else at for at in subscripts(load)[1]]
                if load.op == "index" and sorted(indices, key=hash) == sorted(variables, key=hash):
                    return indices
        return variables

    def _closed(self, node: Node, axes: Sequence[Node]) -> Node:
        self.b.origins = node.origins
        return self._canonical(self.b.tabulate(axes, node.args[0] if node.op == "mark" else node))

    def _elements(self, loop: Node) -> Node:
        """The map of the loop's elements. A filter and its count differ by a cast, and so share this."""
        element = loop.args[1 if loop.op == "positions" else 2]
        while element.op == "cast":
            element = element.args[0]
        self.b.origins = element.origins
        return self.b.tabulate(loop.args[:1], element)

    def leaves(self, node: Node) -> bool:
        return node not in self._lifted and node not in self._split and node not in self._launched

    def finish(self, old: Node, new: Node) -> Node:
        if old in self._split:
            return self._on_stored_elements(new)
        if old in self._launched:
            return self._within_rounds(new)
        if rule := self._lifted.get(old):
            element = self._stored(new, self._axes(new))
            self._log.fired(rule, old.origins, new, element)
            return element
        variables, element = nest(new)
        array, indices = subscripts(element)
        is_identity = variables and indices == variables and not self._own(array) and array.shape == new.shape
        return array if is_identity and array.op == "mark" and len(set(variables)) == len(variables) else new

    def _within_rounds(self, loop: Node) -> Node:
        """Each round of `loop` is launches, so it is distributed like a program of its own."""
        b, substitute, fresh = self.b, Substitution(self.b), dict[Node, Node]()
        for var in loop.args[: loop.bound]:  # other loops may bind the same variables
            fresh[var] = b.var(var.extent) if var.op == "var" else b.state(var.dtype, var.shape)
            fresh[var].label = var.label
        parts = [substitute(arg, fresh) for arg in loop.args[loop.bound :]]
        inner = _Distributor(b, parts, self._log, self._given.union(fresh.values()))
        parts = list(map(inner, parts))
        b.origins = loop.origins
        return self._canonical(b.remake(loop, [*fresh.values(), *parts]))

    def _stored(self, node: Node, axes: Sequence[Node]) -> Node:
        array = self._batched(node, axes) if self._can_batch(node) else self._closed(node, axes)
        stored = self.b.mark(Mark("stored", ""), array)
        stored.args[0].label = stored.args[0].label or node.label
        return self.b.index(stored, *axes)

    def _batched(self, node: Node, axes: Sequence[Node]) -> Node:
        b, update, substitute = self.b, Scatter.of(node), Substitution(self.b)
        b.origins = node.origins
        fresh = {var: b.var(var.extent) for var in (*axes, *update.vars)}
        valid, value, *indices = (substitute(arg, fresh) for arg in node.args[node.bound + 1 :])
        inner = [b.var(size) for size in node.shape]
        base = Rewriter(b, FUSION, Log(self._log.target))(b.tabulate([*axes, *inner], b.index(update.base, *inner)))
        b.origins, variables = node.origins, tuple(fresh.values())
        indices = [*variables[: len(axes)], *indices]
        atomic = update.atomic and bool(update.vars)
        return self._canonical(
            b.scatter(Scatter(variables, base, valid, value, tuple(indices), update.combine, atomic))
        )

    def _on_stored_elements(self, loop: Node) -> Node:
        if not self._has_folds_for_elements(loop):
            return loop
        at, element = 1 if loop.op == "positions" else 2, self._elements(loop).args[1]
        casts = [loop.args[at]]
        while casts[-1] is not element:
            casts.append(casts[-1].args[0])
        stored = self._stored(element, loop.args[:1])
        self.b.origins = loop.origins
        for cast in casts[-2::-1]:
            stored = self.b.remake(cast, [stored])
        split = self.b.remake(loop, [*loop.args[:at], stored, *loop.args[at + 1 :]])
        self._log.fired(_ELEMENTS, loop.origins, loop, split)
        return split


def _rank(fold: Node) -> tuple[int, int]:
    """Equal for folds that can share their rounds, and greater for one that needs another."""
    return fold.depth, fold.args[0].extent.serial


def distribute(program: Program, log: Log) -> Program:
    flat = all(not root.depth and len(root.shape) < 2 for root in program.roots)
    return program if flat else _Distributor(program.builder, program.roots, log).program(program)
