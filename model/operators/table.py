"""The record of an operator."""

from ast import literal_eval
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import GeneratorType
from typing import Any, NamedTuple, TypeVar

from ikun.model.ir.scalars import Number
from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import Abandoned, BuildContext, Refusal
from ikun.model.language.values import NONE, POISON, Literal, Text, Value

Build = TypeVar("Build", bound=Callable[..., Any])

# Gradients need more of these than their IR says: who wins a tie, or the settings of a convolution.
_NOTED = frozenset({"relu", "clip", "clamp", "std", "vector_norm", "max_pool", "conv", "conv_transpose"})


class OperatorCall(NamedTuple):
    """A note: that operator made `result` from `args`, which are by parameter."""

    name: str
    args: Mapping[str, Value | None]
    result: Value


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    group: str
    params: tuple[str, ...]
    required: int
    variadic: bool  # the last parameter repeats
    defaults: Mapping[str, Number | str]  # an optional parameter that is not here defaults to None
    help: str
    build: Callable[..., Any]  # (ctx, *args) -> the value; a generator if it calls functions. It checks the types.
    meaning: str  # its own name, or that of the operator for which it is another name

    @property
    def signature(self) -> str:
        params = [
            name if place < self.required else f"{name}={self.defaults.get(name)!r}"
            for place, name in enumerate(self.params)
        ]
        return f"{self.name}({', '.join([*params[:-1], f'{self.params[-1]}...'] if self.variadic else params)})"

    def is_optional(self, place: int) -> bool:
        return self.required <= place < len(self.params)

    def completed(self, args: Sequence[Value | None]) -> list[Value | None]:
        """What `build` is given. None in `args` is a gap, which takes the default; in the result it is Python's."""
        if len(args) < self.required or (len(args) > len(self.params) and not self.variadic):
            fold = f" a{self.name}(x) is the extreme of an array." if self.name in ("min", "max") else ""
            message = f"{self.name} is given {len(args)} argument{'s' * (len(args) != 1)}"
            raise Refusal(message, f"It is written {self.signature}.{fold}")
        given = [*args, *[None] * (len(self.params) - len(args))]
        for place in range(self.required, len(self.params)):
            if given[place] is None:
                given[place] = _as_value(self.defaults.get(self.params[place]))
            elif given[place] is NONE:
                given[place] = None
        return given

    def apply(self, ctx: BuildContext, args: Sequence[Value | None], **settings: Any) -> Deep[Value]:
        given = self.completed(args)
        if POISON in args:
            raise Abandoned(POISON)
        result = self.build(ctx, *given, **settings)
        value: Value = (yield from result) if isinstance(result, GeneratorType) else result
        if self.name in _NOTED:
            ctx.note(OperatorCall(self.name, dict(zip(self.params, given)), value))
        return value


OPERATORS: dict[str, Operator] = {}


def _as_value(given: Value | Number | str | None) -> Value | None:
    return Text(given) if isinstance(given, str) else Literal(given) if isinstance(given, int | float) else given


def operator(group: str, signature: str, help: str) -> Callable[[Build], Build]:
    """Registers the function that builds an operator. `signature` is like "sum x axis=0 out?" or "tuple a..."."""
    name, *words = signature.split()

    def register(build: Build) -> Build:
        pairs = [word.rstrip("?.").partition("=") for word in words]
        params = tuple(param for param, _, _ in pairs)
        defaults = {param: literal_eval(default) for param, _, default in pairs if default}
        required = sum("?" not in word for word in words) - len(defaults)
        variadic = words[-1].endswith("...")
        OPERATORS[name] = Operator(name, group, params, required, variadic, defaults, help, build, name)
        return build

    return register


def alias(name: str, meaning: str) -> None:
    """Registers NumPy's name for an operator."""
    OPERATORS[name] = replace(
        OPERATORS[meaning], name=name, help=f"NumPy's name for {meaning}. {OPERATORS[meaning].help}"
    )


def call(ctx: BuildContext, name: str, *args: Value | Number | str) -> Value:
    """An operator that calls no function, as a step in building another."""
    known = OPERATORS[name]
    value: Value = known.build(ctx, *known.completed([_as_value(arg) for arg in args]))
    return value
