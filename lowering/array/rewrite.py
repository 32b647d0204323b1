"""Rewrites array IR from the leaves up, by named rules."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import NamedTuple

from ikun.lowering.analysis.placement import Placement
from ikun.lowering.trace import Log, Rule
from ikun.model.ir import trampoline
from ikun.model.ir.builder import Builder, credit
from ikun.model.ir.node import Node, bottom_up, walk
from ikun.model.ir.program import Program

Apply = Callable[["Rewriter", Node], Node | None]
_UNBOUND: Mapping[Node, Node] = {}


class Rewrite(NamedTuple):
    rule: Rule
    ops: Iterable[str]
    apply: Apply


class Rules(list[Rewrite]):
    def on(self, ops: str | Iterable[str], name: str) -> Callable[[Apply], Apply]:
        """Adds a rule for nodes of those ops. It returns a better node or None; its docstring is its explanation."""

        def add(apply: Apply) -> Apply:
            explanation = " ".join((apply.__doc__ or "").split())
            self.append(Rewrite(Rule(name, explanation), ops.split() if isinstance(ops, str) else ops, apply))
            return apply

        return add


class Renamer:
    """Rebuilds nodes with variables replaced.

    Each loop's variables get the level above the highest that is free in the loop. That avoids capture, and makes
    loops that differ only in their variables' names one node.
    """

    def __init__(self, b: Builder) -> None:
        self.b = b
        self._done: dict[object, Node] = {}

    def __call__(self, node: Node, bindings: Mapping[Node, Node] = _UNBOUND) -> Node:
        origins = self.b.origins
        result = trampoline.run(self._visit(node, bindings, self._key(node, bindings)))
        self.b.origins = origins
        return result

    def program(self, program: Program) -> Program:
        self.prepare(program)
        return program.with_roots({root: self(root) for root in program.roots})

    def prepare(self, program: Program) -> None:
        """Most passes leave most nodes alone, and a flat sweep finds those at a fraction of a visit's cost."""
        same: set[int] = set()
        for node in walk(program.roots):
            if same.issuperset([arg.serial for arg in node.args]) and _is_numbered(node) and self.leaves(node):
                same.add(node.serial)
                self._done[node.serial] = node

    def keeps(self, node: Node) -> bool:
        """Whether to leave `node`, and all under it, as it is."""
        return False

    def leaves(self, node: Node) -> bool:
        """Whether `node` will stay as it is, given that its arguments do."""
        return True

    def improve(self, node: Node) -> Node | None:
        """What should stand for `node`, whose arguments are already rebuilt."""
        return None

    def finish(self, old: Node, new: Node) -> Node:
        """The last word on what `old` has become, for a pass that analysed the program beforehand."""
        return new

    @staticmethod
    def _key(node: Node, bindings: Mapping[Node, Node]) -> object:
        if bindings and not node.free.isdisjoint(bindings):
            return node.serial, *sorted([(var.serial, bindings[var].serial) for var in node.free if var in bindings])
        return node.serial

    def _visit(self, node: Node, bindings: Mapping[Node, Node], key: object) -> trampoline.Deep[Node]:
        if key in self._done:
            return self._done[key]
        if node.op in ("var", "state"):  # only its loop may change a variable, or the two could come to differ
            return bindings.get(node, node)
        if key == node.serial:
            if self.keeps(node):
                return node
            bindings = _UNBOUND
        args: list[Node] = []
        if node.bound:
            args, bindings = yield from self._bind(node, bindings)
        for arg in node.args[node.bound :]:
            arg_key = self._key(arg, bindings) if bindings else arg.serial
            args.append(self._done.get(arg_key) or (yield self._visit(arg, bindings, arg_key)))
        self.b.origins = node.origins
        new = node if tuple(args) == node.args else self.b.remake(node, args)
        _inherit(new, node)
        if (better := self.improve(new)) is not None and better is not new:
            _inherit(better, new)
            new = yield self._visit(better, _UNBOUND, better.serial)
        self._done[key] = new = self.finish(node, new)
        self._done.setdefault(new.serial, new)
        return new

    def _bind(self, loop: Node, outer: Mapping[Node, Node]) -> trampoline.Deep[tuple[list[Node], Mapping[Node, Node]]]:
        bindings = {var: outer[var] for var in loop.free if var in outer}
        around = [var for free in loop.free for var in bindings.get(free, free).free]
        level = 1 + max((var.level for var in around), default=0)
        variables = []
        for slot, var in enumerate(loop.args[: loop.bound]):
            sizes = []
            for size in var.args:
                sizes.append((yield self._visit(size, bindings, self._key(size, bindings))))
            # The variables of a scatter nest, so each has a level of its own.
            attr = level + slot if var.op == "var" else (level, slot)
            variables.append(self.b.make(var.op, tuple(sizes), attr, var.dtype))
            if variables[-1] is not var:
                bindings[var] = variables[-1]
                _inherit(variables[-1], var)
        return variables, bindings


class Substitution(Renamer):
    """Rebuilds only what uses the variables, so every other node keeps its identity."""

    def keeps(self, node: Node) -> bool:
        return True


def _is_numbered(node: Node) -> bool:
    return not node.bound or node.args[0].level == 1 + max([var.level for var in node.free], default=0)


def _inherit(new: Node, old: Node) -> None:
    if new is not old and new.op not in ("const", "size"):
        if new.op not in ("var", "state"):
            credit(new, old.origins)
        if new.op != "var":
            new.label = new.label or old.label


class Rewriter(Renamer):
    """Applies rules until none applies."""

    def __init__(self, b: Builder, rules: Sequence[Rewrite], log: Log) -> None:
        super().__init__(b)
        self.log = log
        self.placement = Placement()
        self.ranges = self.placement.ranges
        self.substitute = Substitution(b)
        self._rules: dict[str, list[Rewrite]] = {}
        for rewrite in rules:
            for op in rewrite.ops:
                self._rules.setdefault(op, []).append(rewrite)

    def leaves(self, node: Node) -> bool:
        self.b.origins = node.origins
        return all(apply(self, node) in (None, node) for _, _, apply in self._rules.get(node.op, ()))

    def improve(self, node: Node) -> Node | None:
        for rule, _, apply in self._rules.get(node.op, ()):
            if (better := apply(self, node)) is not None and better is not node:
                self.log.fired(rule, node.origins, node, better)
                return better
        return None


def rewriting(*rule_sets: Rules) -> Callable[[Program, Log], Program]:
    """A pass that applies those rules."""
    rules = [rule for rule_set in rule_sets for rule in rule_set]
    return lambda program, log: Rewriter(program.builder, rules, log).program(program)


def replaced(b: Builder, roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """`roots` with those nodes replaced. What was built before all of them is not entered."""
    done, oldest = dict(replacements), min((node.serial for node in replacements), default=len(b))
    outer, origins = frozenset[Node]().union(*(root.free for root in roots)), b.origins

    def needs(node: Node) -> Sequence[Node]:
        if node.serial < oldest or node in outer:  # only its own loop may change a variable
            return ()
        return node.args if outer.isdisjoint(node.args[: node.bound]) else list(node.free - outer)

    def rebuild(node: Node) -> Node:
        if node.serial < oldest or node in outer:
            return node
        if hidden := outer.intersection(node.args[: node.bound]):
            # In a loop that binds one of those variables again, the same node is another value.
            seen = {old: new for old, new in replacements.items() if hidden.isdisjoint(old.free)}
            seen |= {var: done[var] for var in node.free - outer}
            args = [*node.args[: node.bound], *replaced(b, node.args[node.bound :], seen)]
        else:
            args = [done[arg] for arg in node.args]
        if all(map(is_, args, node.args)):
            return node
        b.origins = node.origins
        new = b.remake(node, args)
        new.label = new.label or node.label
        return new

    results = [bottom_up(root, done, needs, rebuild) for root in roots]
    b.origins = origins
    return results
