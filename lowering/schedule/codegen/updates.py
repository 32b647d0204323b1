"""A round that changes a few elements of an array: they are all found first, and then written over the old ones."""

from collections.abc import Callable
from typing import NamedTuple

from ikun.lowering.kernel.builder import scalar_of
from ikun.lowering.kernel.ir import INDEX, Region, Value
from ikun.lowering.schedule.codegen.scalar_codegen import ScalarCodegen, View
from ikun.model.ir.node import Node, Scatter
from ikun.model.ir.scalars import BOOL


class _Update(NamedTuple):
    made: Value | None  # None: always
    at: Value
    value: Value
    combine: str


class Updates:
    """Evaluates the updates that turn `state` into `step`, for which `updates_in_place` holds."""

    def __init__(self, code: ScalarCodegen, state: Node, step: Node) -> None:
        self._code, self._k, self._state = code, code.k, state
        self._commons: dict[Node, Node] = {}
        self._updates = self._between(state, step)

    def commit(self, home: View) -> None:
        for made, at, value, combine in self._updates:
            with self._k.when(made):
                self._code.combine_into(home, at, value, combine)

    def _bases(self, node: Node) -> list[Node]:
        """`node`, and the arrays that it is made from whichever arms are taken, back to the state."""
        chain = [node]
        while (node := chain[-1]) is not self._state:
            chain.append(self._common(node) if node.op == "if" else node.args[node.op == "guard"])
        return chain

    def _common(self, choice: Node) -> Node:
        if choice not in self._commons:
            others = self._bases(choice.args[2])
            self._commons[choice] = next(node for node in self._bases(choice.args[1]) if node in others)
        return self._commons[choice]

    def _between(self, base: Node, node: Node) -> list[_Update]:
        if node is base:
            return []
        if node.op == "scatter":
            update = Scatter.of(node)
            found = self._between(base, update.base)
            return found + self._if(update.valid, True, lambda: self._one(update))
        if node.op == "guard":
            return self._if(node.args[0], True, lambda: self._between(base, node.args[1]))
        common = self._common(node)
        found = self._between(base, common)
        found += self._if(node.args[0], True, lambda: self._between(common, node.args[1]))
        return found + self._if(node.args[0], False, lambda: self._between(common, node.args[2]))

    def _one(self, update: Scatter) -> list[_Update]:
        code = self._code
        code.evaluate([update.value, *update.indices])
        at = self._k.cast(code.offset(update.base, update.indices), INDEX)
        return [_Update(None, at, code.value(update.value), update.combine)]

    def _if(self, cond: Node, holds: bool, find: Callable[[], list[_Update]]) -> list[_Update]:
        """The updates of an arm, as values that are there after it."""
        k, test, arm = self._k, self._code.value(cond), Region()
        if (known := k.number(test)) is not None:
            return find() if known == holds else []
        with self._code.arm(arm, cond, holds):
            inner = find()
            arm.yields = [part for each in inner for part in (each.made or k.const(True, BOOL), each.at, each.value)]
        if not arm.ops and not inner:
            return []
        other = Region(yields=[k.const(0, scalar_of(value)) for value in arm.yields])
        results = k.branch(test, *((arm, other) if holds else (other, arm)), ["changes", "at", "update"] * len(inner))
        return [
            _Update(*found, each.combine) for found, each in zip(zip(results[::3], results[1::3], results[2::3]), inner)
        ]
