"""Calling a function while a graph is elaborated."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import BuildContext, unfit
from ikun.model.language.values import Function, Value


class Inlinable(Function, ABC):
    """Every function is generic: a call types its body for those arguments, and builds its IR in place."""

    @abstractmethod
    def call(self, ctx: BuildContext, args: Sequence[Value]) -> Deep[Value]: ...


@dataclass(eq=False)
class Derived(Inlinable):
    """A function that is defined by other functions."""

    define: Callable[[BuildContext, Sequence[Value]], Deep[Value]]

    def call(self, ctx: BuildContext, args: Sequence[Value]) -> Deep[Value]:
        ctx.charge(ctx, 1)  # or nested Composes could double the calls at each level, at no cost to the budget
        result: Value = yield self.define(ctx, args)
        return result


def function(value: Value, what: str, port: str | None = None) -> Inlinable:
    if not isinstance(value, Inlinable):
        raise unfit(value, f"{what} must be a function", "Use a Lambda, or an operator with no arguments.", port=port)
    return value
