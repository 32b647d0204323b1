"""Gives a kernel of its own to an inner loop that fusion would repeat, or that needs another schedule."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.placement import Need, Placement
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.node import Mark, Node, nest, subscripts, walk, whole_of
from ikun.model.ir.program import Program

_REPEATED = Rule("store repeated loop", "A loop that is the same in many rounds of another runs once, before it.")
_SHARED = Rule("store shared loop", "A loop whose results several others need runs once, before them.")
_NESTED = Rule("store inner loop", "A fold or scan that needs other threads than the loop round it has its own kernel.")
_STAGED = Rule("store inner stage", "An array that each round would store for itself is stored for all rounds at once.")
_ELEMENTS = Rule("store elements", "Where each element of a whole-array fold is a loop, the elements come first.")
_COSTLY = Rule("store costly value", "Slow maths that is the same along an axis of a map is computed once, as a table.")
SHORT_LOOP = 16
# Roughly what each function costs. A thread has time for about 80 instructions while it waits for an element.
_INSTRUCTIONS = {"pow": 60, "tan": 40, "atan2": 40, "sin": 30, "cos": 30}
_INSTRUCTIONS |= dict.fromkeys(("exp", "expm1", "log", "log2", "log1p", "tanh", "erf", "sigmoid"), 15)
_WORTH_STORING, _MANY_CALLS = 45, 4


class _Site(NamedTuple):
    """A place where a node is evaluated."""

    loops: tuple[Node, ...]  # outermost first
    sure: bool

    @property
    def is_in_maps(self) -> bool:
        return all(loop.op == "tabulate" for loop in self.loops)


def is_short(loop: Node) -> bool:
    """Whether the loop is brief enough to be just an expression."""
    extent = loop.args[0].extent if loop.op in ("reduce", "fold") else None
    return extent is not None and extent.op == "const" and extent.attr <= SHORT_LOOP


def _is_long_fold(node: Node) -> bool:
    return node.op in ("reduce", "fold") and not is_short(node)


def _is_long_loop(node: Node) -> bool:
    carries_arrays = node.op == "while" and any(state.shape for state in node.args[: node.bound])
    return _is_long_fold(node) or node.op in ("prefix", "scan", "positions", "scatter") or carries_arrays


def _scan_under(node: Node) -> Node | None:
    """The scan, if `node` reads one that depends on a loop variable, at the variable of another."""
    if node.op != "index" or node.shape or node.args[1].op != "var" or node.args[1] in node.args[0].free:
        return None
    array = whole_of(node.args[0])
    is_scan = array.op in ("prefix", "scan") and array.args[0].extent is node.args[1].extent
    return array if is_scan and array.free else None


def _is_candidate(node: Node) -> bool:
    if not node.free or any(var.op != "var" or var.extent.free for var in node.free):
        return False
    if node.op == "mark":
        return node.attr.kind == "stored" and not any(size.free for size in node.shape)
    if node.shape:
        return node.op in ("part", "prefix", "scatter") and not any(size.free for size in node.shape)
    return (_is_long_fold(whole_of(node)) and node.op != "fold") or bool(_scan_under(node))


class _Distributor(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log, self._placement, self._canonical = log, Placement(), Renamer(self.b)
        self._roots = {root.args[1] if root.op == "guard" else root for root in program.roots}
        loops = [node for node in walk(program.roots) if node.bound]
        inner = {loop.args[1] for loop in loops if loop.op == "tabulate"}
        self._outermost = [loop for loop in loops if not loop.free and not (loop.op == "tabulate" and loop in inner)]
        self._split = set(filter(self._has_folds_for_elements, self._outermost))
        self._lifted = dict(self._choose()) | {node: _COSTLY for loop in self._outermost for node in self._costly(loop)}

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
            slow[node] = frozenset([node] if node.op in _INSTRUCTIONS else []).union(
                *(slow.get(a, ()) for a in node.args)
            )
            if len(slow[node]) > _MANY_CALLS:
                slow[node] = frozenset(sorted(slow[node], key=hash)[:_MANY_CALLS])
            for arg in node.args if node.free >= set(variables) else ():
                cost = sum(_INSTRUCTIONS[each.op] for each in slow.get(arg, ()))
                if arg.free < set(variables) and cost >= _WORTH_STORING and self._placement.safe(arg):
                    yield arg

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
                if _is_candidate(node):
                    sites[node].append(site)
                if node.bound and (node, site) not in seen:
                    seen.add((node, site))
                    pending.append((node, site))
        # A scan that is read element by element is judged by those reads.
        for read in [node for node in sites if _scan_under(node)]:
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
        if any(_is_repeated(node, site) for node, site in sites):
            return _REPEATED
        if first.op == "mark":
            return _STAGED
        if len(users) > 1 and not first.shape:
            return _SHARED
        if _scan_under(first):
            return None if all(self._is_only_loop(node, site) for node, site in sites) else _NESTED
        nested = first.op == "reduce" and any(self._needs_own_schedule(node, site) for node, site in sites)
        return _NESTED if nested else None

    def _is_only_loop(self, read: Node, site: _Site) -> bool:
        """Whether the maps round a scan's element can be computed by the scan's own kernel."""
        inside = [node for loop in site.loops for node in self._placement.body(loop).inside]
        others = [node for node in inside if node.bound and node.op not in ("tabulate", "reduce")]
        return site.is_in_maps and site.loops[-1].args[1].op != "tabulate" and others == [_scan_under(read)]

    def _needs_own_schedule(self, fold: Node, site: _Site) -> bool:
        """Whether the threads of the kernel round this site are shared out in a way that does not suit `fold`."""
        body, var = self._placement.body, fold.args[0]
        loads = [load for load in body(fold).inside if load.op == "index" and not load.shape]
        own = [load for load in loads if fold.free | {var} <= load.free]  # each fold reads other memory
        if not site.is_in_maps:
            return len(site.loops) == 1 or (bool(own) and all(loop.op != "while" for loop in site.loops))
        levels = [site.loops[-1]]
        while levels[-1].args[1].op == "tabulate":
            levels.append(levels[-1].args[1])
        if any(map(_scan_under, body(levels[-1]).inside)):
            return True
        across = bool(own) and all(var not in load.args[1].free for load in own)
        return len(levels) > 1 and (across or any(_is_long_fold(n) for level in levels[1:] for n in body(level).inside))

    def _axes(self, node: Node) -> list[Node]:
        """The variables of `node` in the order to store it in: that of an array that it reads, if there is one."""
        variables = sorted(node.free, key=lambda var: var.level)
        if scan := _scan_under(node):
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
        return node not in self._lifted and node not in self._split

    def finish(self, old: Node, new: Node) -> Node:
        if old in self._split:
            return self._on_stored_elements(new)
        if rule := self._lifted.get(old):
            element = self._stored(new, self._axes(new))
            self._log.fired(rule, old.origins, new, element)
            return element
        variables, element = nest(new)
        array, indices = subscripts(element)
        is_identity = variables and indices == variables and not array.free and array.shape == new.shape
        return array if is_identity and array.op == "mark" and len(set(variables)) == len(variables) else new

    def _stored(self, node: Node, axes: Sequence[Node]) -> Node:
        stored = self.b.mark(Mark("stored", ""), self._closed(node, axes))
        stored.args[0].label = stored.args[0].label or node.label
        return self.b.index(stored, *axes)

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


def _is_repeated(node: Node, site: _Site) -> bool:
    return sum(var.op == "var" for loop in site.loops for var in loop.args[: loop.bound]) > len(node.free)


def distribute(program: Program, log: Log) -> Program:
    flat = all(not root.depth and len(root.shape) < 2 for root in program.roots)
    return program if flat else _Distributor(program, log).program(program)
