"""The record of an operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import GeneratorType
from typing import Any, TypeVar

from ikun.model.ir.trampoline import Deep
from ikun.model.language.build_context import Abandoned, Refusal, Site
from ikun.model.language.values import POISON, Value

Build = TypeVar("Build", bound=Callable[..., Any])


@dataclass(frozen=True, slots=True)
class Operator:
    name: str
    group: str
    params: tuple[str, ...]
    required: int
    variadic: bool  # the last parameter repeats
    help: str
    build: Callable[..., Any]  # (site, *args) -> the value; a generator if it calls functions. It checks the types.

    @property
    def signature(self) -> str:
        params = [name if place < self.required else f"[{name}]" for place, name in enumerate(self.params)]
        return f"{self.name}({', '.join(params)}{'...' * self.variadic})"

    def takes(self, count: int) -> bool:
        return count >= self.required and (self.variadic or count <= len(self.params))

    def apply(self, site: Site, args: Sequence[Value], **settings: Any) -> Deep[Value]:
        if not self.takes(len(args)):
            fold = f" a{self.name}(x) is the extreme of an array." if self.name in ("min", "max") else ""
            message = f"{self.name} is given {len(args)} argument{'s' * (len(args) != 1)}"
            raise Refusal(message, f"It is written {self.signature}.{fold}")
        if POISON in args:
            raise Abandoned(POISON)
        result = self.build(site, *args, **settings)
        value: Value = (yield from result) if isinstance(result, GeneratorType) else result
        return value


OPERATORS: dict[str, Operator] = {}


def operator(group: str, signature: str, help: str) -> Callable[[Build], Build]:
    """Registers the function that builds an operator. `signature` is like "sum x axis?" or "tuple a..."."""
    name, *words = signature.split()

    def register(build: Build) -> Build:
        params = tuple(word.rstrip("?.") for word in words)
        required = sum(not word.endswith("?") for word in words)
        OPERATORS[name] = Operator(name, group, params, required, words[-1].endswith("..."), help, build)
        return build

    return register
