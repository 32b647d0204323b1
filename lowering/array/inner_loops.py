"""Finds the inner loops that fusion would repeat, or that need other threads than the loop round them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from ikun.lowering.analysis.cost import Cost, cost_of, is_element, operations
from ikun.lowering.analysis.demand import demand, is_needed_alike
from ikun.lowering.analysis.forms import (
    SHORT_LOOP,
    Known,
    carries_much,
    folds_a_scan,
    is_for_host,
    is_short,
    is_small_sort,
    passed_axis,
    same_sort,
    within,
)
from ikun.lowering.analysis.placement import Need, Placement
from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.target import Target
from ikun.lowering.trace import Rule
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import MATHS, Node, nest, subscripts, walk, whole_of

_REPEATED = Rule("store repeated loop", "A loop that is the same in many rounds of another runs once, before it.")
_SHARED = Rule("store shared loop", "A loop whose results several others need runs once, before them.")
_NESTED = Rule("store inner loop", "A fold or scan that needs other threads than the loop round it has its own kernel.")
_STAGED = Rule("store inner stage", "An array that each round would store for itself is stored for all rounds at once.")
_COSTLY = Rule("store costly value", "Slow maths that is the same along an axis of a map is computed once, as a table.")
SHORT_AXIS = Rule("fold short axis together", "The folds along a tiny axis of a map run side by side, and share work.")
_IN_AN_ARM = Rule(
    "store checked fold", "A row's fold that may fail, and that only some elements use, runs before them."
)
_MASKED = (_REPEATED, _IN_AN_ARM)
_BY_ELEMENT = ("prefix", "scan", "sort")
_MOST_SIDE_BY_SIDE = 4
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
    return _is_long_fold(node) or node.op in ("prefix", "scan", "positions", "scatter", "sort") or carries_arrays


def _is_window(load: Node) -> bool:
    """Whether one index of `load` adds up several variables, so that neighbours read the same elements."""
    for index in (index for index in subscripts(load)[1] if len(index.free) > 1):
        parts = list(walk([index], lambda node: len(node.free) > 0 and node.op != "index"))
        scaled = any(node.op == "mul" and "const" not in (node.args[0].op, node.args[1].op) for node in parts)
        if sum(node.op == "var" for node in parts) > 1 and not scaled:
            return True
    return False


class InnerLoops:
    """The variables that are free in `roots` are those of loops round them. To a kernel they are like inputs."""

    def __init__(self, b: Builder, roots: Sequence[Node], target: Target, known: Known, is_final: bool) -> None:
        """`known` nodes are left as they are. Unless `is_final`, so are loops that a schedule may fuse after all."""
        self.b, self._target, self._is_final = b, target, is_final
        self._given = frozenset[Node]().union(*(root.free for root in roots))
        self.placement, self.canonical = Placement(), Renamer(b)
        self._roots = {root.args[1] if root.op == "guard" else root for root in roots}
        loops = [node for node in walk(roots, lambda node: not known(node)) if node.bound and not known(node)]
        self.rows = {loop.args[1] for loop in loops if loop.op == "tabulate" and loop.args[1].op == "tabulate"}
        self._outermost = [loop for loop in loops if not self.own(loop) and loop not in self.rows]
        self.over_arrays = set(filter(self._has_own_rounds, loops))
        self.split = set(filter(self.has_folds_for_elements, self._outermost))
        sorts = [loop for loop in loops if loop.op == "sort" and not is_small_sort(loop)]
        self._in_keys = set(walk([sort.args[2] for sort in sorts], lambda node: bool(self.own(node))))
        self.masks: dict[Node, Node] = {}  # for a lifted fold: where it must be computed, if not everywhere
        self.lifted = dict(self._choose()) | {node: _COSTLY for loop in self._outermost for node in self._costly(loop)}

    def _has_own_rounds(self, loop: Node) -> bool:
        """Whether the host runs `loop`, or a thread does with large arrays; but not inside another such loop."""
        if any(var.op == "state" for var in self.own(loop)) or not is_for_host(self.placement, loop):
            return False
        return not self.own(loop) or carries_much(loop)

    def own(self, node: Node) -> frozenset[Node]:
        """The variables of `node` that differ within a kernel."""
        return node.free - self._given

    def _scan_under(self, node: Node) -> Node | None:
        """The scan or sort, if `node` reads an element of one that depends on a loop variable."""
        if not is_element(node) or (scan := whole_of(node.args[0])).op not in _BY_ELEMENT or not self.own(scan):
            return None
        if scan.op == "sort":  # a thread sorts a short array itself, such as the window of a median
            length = scan.args[0].extent
            is_own = is_small_sort(scan) and (length.attr <= SHORT_LOOP or node.args[1].op == "const")
            return scan if self._target.gpu and not is_own else None
        return scan if self._target.gpu or self._is_in_step(node) else None

    def _is_in_step(self, read: Node) -> bool:
        """Whether a scan is read at the variable of a loop that goes over it."""
        array, at = read.args
        return at.op == "var" and at not in array.free | self._given and at.extent is array.shape[0]

    def regular(self, node: Node) -> Node:
        """For any read of a scan, one that is in step with it."""
        if not self._scan_under(node) or self._is_in_step(node):
            return node
        array = node.args[0]
        return self.b.index(array, self.b.var(array.shape[0], 1 + max(var.level for var in array.free)))

    def _is_candidate(self, node: Node) -> bool:
        own = self.own(self.regular(node))
        if not own or any(var.op != "var" or self.own(var.extent) for var in own) or any(map(self.own, node.shape)):
            return False
        if node.op == "mark":
            return bool(node.attr.kind == "stored")
        if node.shape:
            return node.op in ("part", "prefix", "scatter")
        if node.op == "part":
            return any(_is_long_fold(each) or each.op == "while" for each in within(self.placement, node.args))
        return (node.op == "reduce" and not is_short(node)) or bool(self._scan_under(node))

    def has_folds_for_elements(self, loop: Node) -> bool:
        collective = loop.op in ("reduce", "prefix", "positions")
        return collective and any(map(_is_long_loop, self.placement.body(loop).inside))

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
                if self.own(arg) < set(variables) and work.time > arg.dtype.working.bytes and self._is_tabular(arg):
                    yield arg

    def _is_tabular(self, node: Node) -> bool:
        return bool(self.own(node)) and self.placement.safe(node)

    def _sites(self) -> dict[Node, list[_Site]]:
        sites: dict[Node, list[_Site]] = defaultdict(list)
        pending = [(loop, _Site((), True)) for loop in self._outermost]
        seen = set(pending)
        while pending:
            loop, around = pending.pop()
            # The elements of a loop that will be split become a map.
            stand_in = self.elements(loop) if loop in self.split else loop
            for node, need in self.placement.body(stand_in).inside.items():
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
            regular = self.regular(node)
            if (sort := self._scan_under(node)) and sort.op == "sort":  # its two results are judged together
                regular = self.b.index(self.b.sort(sort.attr._replace(positions=True), *sort.args), regular.args[1])
            alike[self.closed(regular, self.axes(regular))][node] = found
        for nodes in alike.values():
            sites = [(node, site) for node, found in nodes.items() for site in found]
            if not (rule := self._why(sites)):
                continue
            if all(self._can_lift(node, site) for node, site in sites) or (rule in _MASKED and self._mask(sites)):
                yield from ((node, rule) for node in nodes)

    def _can_lift(self, node: Node, site: _Site) -> bool:
        """Whether computing `node` for all values of its variables cannot fail where the program would not."""
        if site.sure or self.placement.safe(self.regular(node)):
            return True
        return is_needed_alike(self.b, self.placement, site.loops[0], node, self.own(node))

    def _mask(self, sites: Sequence[tuple[Node, _Site]]) -> bool:
        """Notes where a fold that may fail is needed, if that can be told beforehand."""
        (fold, site), places = sites[0], {(node, site.loops[0]) for node, site in sites}
        if len(places) > 1 or fold.op != "reduce":
            return False
        if needed := demand(self.b, self.placement, site.loops[0], fold, self.own(fold)):
            self.masks[fold] = needed
        return bool(needed)

    def _why(self, sites: Sequence[tuple[Node, _Site]]) -> Rule | None:
        first = sites[0][0]
        # Outputs over one range become one kernel, so they count as one user.
        users = {(loop.args[0] if loop in self._roots else loop, *rest) for _, ((loop, *rest), _) in sites}
        if not self._is_final and self._is_left_to_schedule({site.loops[0] for _, site in sites}):
            return None
        if any(self._is_repeated(node, site) for node, site in sites):
            return _REPEATED
        if self._target.gpu and first in self._in_keys:
            return _NESTED
        if first.op == "mark":
            return _STAGED
        if self.short_axis(first) and all(site.is_in_maps for _, site in sites):
            return SHORT_AXIS
        if len(users) > 1 and not first.shape:
            return _SHARED
        if self._scan_under(first):
            fits = (self._is_only_loop(node, site) or self._stays_in_cache(node, site) for node, site in sites)
            return None if all(fits) else _NESTED
        if first.op == "reduce" and any(self._is_left_to_elements(node, site) for node, site in sites):
            return _IN_AN_ARM
        nested = first.op == "reduce" and any(self._needs_own_schedule(node, site) for node, site in sites)
        return _NESTED if nested else None

    def _is_left_to_elements(self, fold: Node, site: _Site) -> bool:
        """Whether each GPU thread of a row would run `fold` alone, when its first element turns out to need it."""
        in_rows = site.is_in_maps and site.loops[-1].args[1].op == "tabulate"
        return self._target.gpu and in_rows and not site.sure and not self.placement.safe(fold)

    def _is_left_to_schedule(self, maps: set[Node]) -> bool:
        """Whether it depends on the sizes if the loops in `maps` are better stored."""
        if len(maps) == 1 and passed_axis(self.placement, next(iter(maps))) is not None:
            return True
        alike = len(maps) == 1 or (maps <= self._roots and len({each.shape for each in maps}) == 1)
        return self._target.gpu and alike and all(folds_a_scan(self.placement, each) for each in maps)

    def short_axis(self, fold: Node) -> Node | None:
        """A variable of `fold` that has few values, all of which do most of a round's work alike."""
        own = self.own(fold)
        for var in own if fold.op == "reduce" and len(own) > 1 else ():
            if var.extent.op == "const" and 1 < var.extent.attr <= _MOST_SIDE_BY_SIDE:
                nodes = list(within(self.placement, [fold]))
                alike = cost_of((node for node in nodes if var not in node.free), fold.args[0])
                if alike.operations > cost_of(nodes, fold.args[0]).operations / 2:
                    return var
        return None

    def _stays_in_cache(self, read: Node, site: _Site) -> bool:
        """Whether a CPU's task scans along a row of its own, and so can keep the result at hand."""
        scan = whole_of(read.args[0])
        loads = [load for load in self.placement.body(scan).inside if is_element(load)]
        rows = {loop.args[0] for loop in takewhile(lambda loop: loop.op == "tabulate", site.loops)}
        along = all(scan.args[0] in load.args[1].free for load in loads)
        return not self._target.gpu and along and self.own(scan) <= rows

    def _is_only_loop(self, read: Node, site: _Site) -> bool:
        """Whether the maps round a scan's element can be computed by the scan's own kernel."""
        inside = [node for loop in site.loops for node in self.placement.body(loop).inside]
        others = [node for node in inside if node.bound and node.op not in ("tabulate", "reduce")]
        innermost, own = site.is_in_maps and site.loops[-1].args[1].op != "tabulate", self._scan_under(read)
        assert own
        return innermost and self._is_in_step(read) and all(each is own or same_sort(each, own) for each in others)

    def _needs_own_schedule(self, fold: Node, site: _Site) -> bool:
        """Whether the threads of the kernel round this site are shared out in a way that does not suit `fold`."""
        body, var = self.placement.body, fold.args[0]
        loads = [load for load in body(fold).inside if is_element(load) and self.own(fold) | {var} <= load.free]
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
        # Threads split folds that do not run along rows only if they can all run side by side.
        others = (node for node in body(levels[0]).inside if node.op == "reduce" and _is_long_fold(node))
        along = any(var in load.args[1].free for load in own)
        return not along and any(_rank(node) > _rank(fold) for node in others)

    def _is_repeated(self, node: Node, site: _Site) -> bool:
        return sum(var.op == "var" for loop in site.loops for var in loop.args[: loop.bound]) > len(self.own(node))

    def axes(self, node: Node) -> list[Node]:
        """The variables of `node` in the order to store it in: that of an array that it reads, if there is one."""
        variables = sorted(self.own(node), key=lambda var: var.level)
        if scan := self._scan_under(node):
            for load in self.placement.body(scan).inside:
                indices = [node.args[1] if at is scan.args[0] else at for at in subscripts(load)[1]]
                if load.op == "index" and sorted(indices, key=hash) == sorted(variables, key=hash):
                    return indices
        return variables

    def closed(self, node: Node, axes: Sequence[Node]) -> Node:
        self.b.origins = node.origins
        return self.canonical(self.b.tabulate(axes, node.args[0] if node.op == "mark" else node))

    def elements(self, loop: Node) -> Node:
        """The map of the loop's elements. A filter and its count differ by a cast, and so share this."""
        element = loop.args[1 if loop.op == "positions" else 2]
        while element.op == "cast":
            element = element.args[0]
        self.b.origins = element.origins
        return self.b.tabulate(loop.args[:1], element)


def _rank(fold: Node) -> tuple[int, int]:
    """Equal for folds that can share their rounds, and greater for one that needs another."""
    return fold.depth, fold.args[0].extent.serial
