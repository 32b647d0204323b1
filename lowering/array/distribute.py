"""Gives a kernel of its own to an inner loop that fusion would repeat, or that needs another schedule."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.placement import Need, Placement
from ikun.lowering.trace import Log, Rule
from ikun.model.ir.node import Mark, Node, walk
from ikun.model.ir.program import Program

_REPEATED = Rule(
    "store repeated loop", "A loop that gives the same result in many rounds of another runs once, before it."
)
_SHARED = Rule("store shared loop", "A loop whose results several others need runs once, before them.")
_NESTED = Rule("store inner loop", "A fold that needs other threads than the kernel round it gets a kernel of its own.")
_STAGED = Rule("store inner stage", "An array that each round would store for itself is stored for all rounds at once.")
SHORT_LOOP = 16


class _Site(NamedTuple):
    """A place where a node is evaluated."""

    loops: tuple[Node, ...]  # outermost first
    sure: bool


def is_short(loop: Node) -> bool:
    """Whether the loop is brief enough to be just an expression."""
    extent = loop.args[0].extent if loop.op in ("reduce", "fold") else None
    return extent is not None and extent.op == "const" and extent.attr <= SHORT_LOOP


def _sites(program: Program, placement: Placement) -> dict[Node, list[_Site]]:
    sites: dict[Node, list[_Site]] = defaultdict(list)
    loops = [node for node in walk(program.roots) if node.bound]
    inner = {loop.args[1] for loop in loops if loop.op == "tabulate"}
    pending = [
        (loop, _Site((), True)) for loop in loops if not loop.free and not (loop.op == "tabulate" and loop in inner)
    ]
    seen = set(pending)
    while pending:
        loop, around = pending.pop()
        for node, need in placement.body(loop).inside.items():
            site = _Site((*around.loops, loop), around.sure and need > Need.MAYBE)
            if _is_candidate(node):
                sites[node].append(site)
            if node.bound and (node, site) not in seen:
                seen.add((node, site))
                pending.append((node, site))
    return sites


def _is_candidate(node: Node) -> bool:
    if (
        not node.free
        or not all(var.op == "var" and not var.extent.free for var in node.free)
        or any(size.free for size in node.shape)
    ):
        return False
    if node.op == "mark":
        return bool(node.attr.kind == "stored")
    loop = node.args[0] if node.op == "part" else node
    return node.op in ("reduce", "part", "prefix", "scatter") and not is_short(loop)


class _Distributor(Renamer):
    def __init__(self, program: Program, log: Log) -> None:
        super().__init__(program.builder)
        self._log = log
        self._canonical = Renamer(self.b)
        self._lifted = dict(self._choose(program))

    def _choose(self, program: Program) -> Iterator[tuple[Node, Rule]]:
        placement, roots = Placement(), set(program.roots)
        roots |= {root.args[1] for root in roots if root.op == "guard"}
        alike: dict[Node, dict[Node, list[_Site]]] = defaultdict(dict)
        for node, found in _sites(program, placement).items():
            alike[self._closed(node)][node] = found
        for nodes in alike.values():
            sites = [(node, site) for node, found in nodes.items() for site in found]
            if not all(site.sure or placement.safe(node) for node, site in sites):
                continue
            # Outputs over one range become one kernel, so they count as one user.
            users = {(loop.args[0] if loop in roots else loop, *rest) for _, ((loop, *rest), _) in sites}
            first = next(iter(nodes))
            if any(_is_repeated(node, site) for node, site in sites):
                rule = _REPEATED
            elif first.op == "mark":
                rule = _STAGED
            elif len(users) > 1 and not first.shape:
                rule = _SHARED
            elif first.op == "reduce" and any(_needs_own_schedule(site, placement) for _, site in sites):
                rule = _NESTED
            else:
                continue
            yield from ((node, rule) for node in nodes)

    def _closed(self, node: Node) -> Node:
        self.b.origins = node.origins
        return self._canonical(self.b.tabulate(_ordered(node), node.args[0] if node.op == "mark" else node))

    def leaves(self, node: Node) -> bool:
        return node not in self._lifted

    def finish(self, old: Node, new: Node) -> Node:
        if not (rule := self._lifted.get(old)):
            return new
        stored = self.b.mark(Mark("stored", ""), self._closed(new))
        element = self.b.index(stored, *_ordered(new))
        stored.label = stored.label or new.label
        self._log.fired(rule, old.origins, new, element)
        return element


def _ordered(node: Node) -> list[Node]:
    return sorted(node.free, key=lambda var: var.level)


def _is_repeated(node: Node, site: _Site) -> bool:
    variables = [var for loop in site.loops for var in loop.args[: loop.bound]]
    return len([var for var in variables if var.op == "var"]) > len(node.free)


def _needs_own_schedule(site: _Site, placement: Placement) -> bool:
    """Whether the threads of the kernel round this site are shared out for the sake of another fold."""
    if len(site.loops) == 1 and site.loops[0].op != "tabulate":
        return True
    if any(loop.op != "tabulate" for loop in site.loops):
        return False
    inner = site.loops[-1].args[1]
    while inner.op == "tabulate":
        if any(node.op == "reduce" and not is_short(node) for node in placement.body(inner).inside):
            return True
        inner = inner.args[1]
    return False


def distribute(program: Program, log: Log) -> Program:
    return _Distributor(program, log).program(program) if any(root.depth for root in program.roots) else program
