"""Finds the inner loops that fusion would repeat, or that need other threads than the loop round them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

from ikun.lowering.analysis.cost import Cost, cost_of, is_element, operations
from ikun.lowering.analysis.forms import (
    SHORT_LOOP,
    Known,
    carries_much,
    evaluated,
    is_for_host,
    is_parallel_scan,
    is_short,
    is_small_sort,
    is_window,
    reads_scan_from_end,
    same_sort,
    within,
)
from ikun.lowering.analysis.narrow_values import is_matrix_product, narrowed
from ikun.lowering.analysis.offsets import digits_of, stride
from ikun.lowering.analysis.placement import Need, Placement
from ikun.lowering.array.demand import demand, is_needed_alike
from ikun.lowering.array.rewrite import Renamer, replaced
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


class Value(NamedTuple):
    """What a loop computes, apart from the loops that are round it."""

    array: Node  # the same wherever it is computed
    indices: dict[Node, Node]  # for each of its variables, outermost first: the index that is read here
    element: Node  # in those variables
    in_use: list[Node]  # those variables, in the order of the axes of `array`


def _is_long_fold(node: Node) -> bool:
    return node.op in ("reduce", "fold") and not is_short(node)


def _is_long_loop(node: Node) -> bool:
    carries_arrays = node.op == "while" and any(state.shape for state in node.args[: node.bound])
    return _is_long_fold(node) or node.op in ("prefix", "scan", "positions", "scatter", "sort") or carries_arrays


class InnerLoops:
    """The variables that are free in `roots` are those of loops round them. To a kernel they are like inputs."""

    def __init__(
        self, b: Builder, roots: Sequence[Node], target: Target, known: Known, apart: bool, in_thread: bool
    ) -> None:
        """`known` nodes are left as they are. So are the folds of a map's rows, which the scheduler may fuse, unless it
        has asked for them `apart`, or one thread will run the map.
        """
        self.b, self._target, self._apart, self._in_thread = b, target, apart, in_thread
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
        self._of_maps: dict[Node, tuple[list[Node], list[Node]]] = {}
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
                is_sure = need is Need.ALWAYS or (need > Need.MAYBE and self.placement.checks_itself(node))
                site = _Site((*around.loops, stand_in), around.sure and is_sure)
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
            alike[self.value_of(regular).array][node] = found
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
        if needed := demand(self.b, self.placement, site.loops[0], fold, self.own(fold), exact=True):
            self.masks[fold] = needed
        return bool(needed)

    def _why(self, sites: Sequence[tuple[Node, _Site]]) -> Rule | None:
        first = sites[0][0]
        # Outputs over one range become one kernel, so they count as one user.
        users = {(loop.args[0] if loop in self._roots else loop, *rest) for _, ((loop, *rest), _) in sites}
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
            if all(self._is_only_loop(node, site) and self._is_mirrored(node, site) for node, site in sites):
                return None
            fits = (
                (self._is_only_loop(node, site) and self._is_in_step(node)) or self._stays_in_cache(node, site)
                for node, site in sites
            )
            return None if all(fits) else _NESTED
        if first.op == "reduce" and any(self._is_left_to_elements(node, site) for node, site in sites):
            return _IN_AN_ARM
        nested = first.op == "reduce" and any(self._needs_own_kernel(node, site) for node, site in sites)
        return _NESTED if nested else None

    def _is_left_to_elements(self, fold: Node, site: _Site) -> bool:
        """Whether each GPU thread of a row would run `fold` alone, when its first element turns out to need it."""
        in_rows = site.is_in_maps and site.loops[-1].args[1].op == "tabulate"
        return self._target.gpu and in_rows and not site.sure and not self.placement.safe(fold)

    def short_axis(self, fold: Node) -> Node | None:
        """A variable of `fold` that has few values, which do most of a round's work alike or read one record."""
        own = self.own(fold)
        if is_matrix_product(fold):  # it is better as a batch of products, or with more rows
            if narrowed(self._target, self.placement.ranges, fold.args[2:]):
                return None
            left, right = (factor.free for factor in fold.args[2].args)
            own = own.intersection(var for side in (left - right, right - left) if len(side) == 1 for var in side)
        for var in sorted(own, key=hash) if fold.op == "reduce" else ():
            if var.extent.op == "const" and 1 < var.extent.attr <= _MOST_SIDE_BY_SIDE:
                nodes = list(within(self.placement, [fold]))
                alike = cost_of((node for node in nodes if var not in node.free), fold.args[0])
                if len(self.own(fold)) > 1 and alike.operations > cost_of(nodes, fold.args[0]).operations / 2:
                    return var
                loads = (node for node in nodes if is_element(node) and node.args[1] is var and self._target.gpu)
                if any(stride(self.b, load, fold.args[0]) == var.extent.attr for load in loads):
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
        return innermost and all(each is own or same_sort(each, own) for each in others)

    def _is_mirrored(self, read: Node, site: _Site) -> bool:
        """Whether a parallel scan along an axis of a map is read backwards, so that its kernel can write backwards."""
        is_parallel = self._target.gpu and is_parallel_scan(whole_of(read.args[0]))
        return is_parallel and any(reads_scan_from_end(read, loop.args[0]) for loop in site.loops)

    def _needs_own_kernel(self, fold: Node, site: _Site) -> bool:
        if site.is_in_maps:
            variables, loops = self._long_loops(site.loops[0])
            loops = [each for each in loops if each.op != "scan" and each.op != "prefix"]
            is_last = len(self.own(fold)) == len(variables) and all(each.op == "reduce" for each in loops)
            return self._apart and not (is_last and _rank(fold) == max(map(_rank, loops), default=None))
        # Inside another loop a thread would run it alone. If it reads memory of its own, storing it costs little.
        own = self.own(fold) | {fold.args[0]}
        loads = (load for load in self.placement.body(fold).inside if is_element(load) and own <= load.free)
        is_streamed = not all(map(is_window, loads)) and all(loop.op != "while" for loop in site.loops)
        return len(site.loops) == 1 or is_streamed

    def _long_loops(self, array: Node) -> tuple[list[Node], list[Node]]:
        """The variables of a map, and the long loops that its element runs."""
        if array not in self._of_maps:
            variables, element = nest(array)
            nodes = evaluated(self.placement, [element], lambda node: not self.own(node))
            self._of_maps[array] = variables, list(filter(_is_long_loop, nodes))
        return self._of_maps[array]

    def _is_repeated(self, node: Node, site: _Site) -> bool:
        """The folds of a map's rows are not, whichever of its axes pick a row."""
        own = self.own(node)
        if node.op == "reduce" and site.is_in_maps:
            loops = self._long_loops(site.loops[0])[1]
            if any(not self.own(each) <= own for each in loops):
                return True
            is_sure = site.sure or self.placement.safe(node)
            if is_sure and not self._in_thread and all(each.op == "reduce" for each in loops):
                return False
        return sum(var.op == "var" for loop in site.loops for var in loop.args[: loop.bound]) > len(own)

    def axes(self, node: Node) -> list[Node]:
        """The variables of `node` in the order to store it in: that of an array that it reads, if there is one."""
        variables = sorted(self.own(node), key=lambda var: var.level)
        if scan := self._scan_under(node):
            for load in self.placement.body(scan).inside:
                indices = [node.args[1] if at.free == {scan.args[0]} else at for at in subscripts(load)[1]]
                if load.op == "index" and sorted(indices, key=hash) == sorted(variables, key=hash):
                    return indices
        return variables

    def value_of(self, node: Node) -> Value:
        if self._scan_under(node) or node.op == "mark":
            axes = self.axes(node)
            return Value(self.closed(node, axes), dict(zip(axes, axes)), node, axes)
        indices = dict[Node, Node]()
        for var in sorted(self.own(node), key=lambda var: var.level):
            digits = digits_of(self.b, node, var)
            split = replaced(self.b, [node], {index: own for own, index in digits.items()})[0]
            used = {own: index for own, index in digits.items() if own in split.free}
            node, indices = (node, indices | {var: var}) if var in split.free else (split, indices | used)
        in_use = _in_order_of_use(node, indices)
        return Value(self.closed(node, in_use), indices, node, in_use)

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


def _in_order_of_use(node: Node, variables: Collection[Node]) -> list[Node]:
    found, pending = dict[Node, None](), [node]
    while pending:
        if (each := pending.pop()) not in found and not each.free.isdisjoint(variables):
            found[each] = None
            pending += reversed(each.args)
    return [each for each in found if each in variables]
