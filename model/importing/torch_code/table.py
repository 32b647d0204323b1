"""The table of PyTorch's operators that are translated. PyTorch decomposes all others into these."""

import inspect
import string
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from ikun.model.errors import GraphError
from ikun.model.ir.scalars import SCALARS, Scalar

_SCALARS = {f"torch.{scalar.numpy_name}": scalar for scalar in SCALARS.values()}
# These change nothing that a graph shows. Each result is cast to the type that PyTorch gives it, which covers `dtype`.
_WITHOUT_EFFECT = frozenset(
    "dtype layout device pin_memory memory_format non_blocking implicit cudnn_enable cudnn_enabled sparse_grad sparse "
    "half_to_float stable sorted path requires_grad".split()
)

Translate = Callable[..., Any]
AnyTranslate = TypeVar("AnyTranslate", bound=Translate)


class Rule(NamedTuple):
    """`translate` names its parameters as the operator's schema does, with `x` for the first.

    It may also ask for `result`, the scalar type of the first result.
    """

    translate: Translate
    parameters: frozenset[str]
    required: frozenset[str]


class Match(NamedTuple):
    rule: Rule
    arguments: dict[str, Any]


RULES: dict[str, list[Rule]] = defaultdict(list)


def rule(names: str) -> Callable[[AnyTranslate], AnyTranslate]:
    def register(translate: AnyTranslate) -> AnyTranslate:
        parameters = inspect.signature(translate).parameters
        required = (name for name, each in parameters.items() if each.default is each.empty and name != "result")
        for name in names.split():
            RULES[name].append(Rule(translate, frozenset(parameters), frozenset(required)))
        return translate

    return register


def template(names: str, text: str, write: Callable[[str, list[Any], Scalar], Any]) -> None:
    """A rule that is one expression, with a hole for each parameter. `write` gets it with plain holes."""
    holes = list(dict.fromkeys(hole for _, hole, _, _ in string.Formatter().parse(text) if hole))
    plain = text.format(**{hole: f"{{{place}}}" for place, hole in enumerate(holes)})

    def translate(result: Scalar, **arguments: Any) -> Any:
        return write(plain, [arguments[hole] for hole in holes], result)

    for name in names.split():
        RULES[name].append(Rule(translate, frozenset([*holes, "result"]), frozenset(holes)))


def operator_name(target: Any) -> str:
    """Such as `add` for any overload of `aten.add`, and `prims.add` outside `aten`."""
    return str(target._schema.name).removeprefix("aten::").replace("::", ".")


def match(target: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Match | None:
    """The first rule that takes every argument which is not at its default."""
    given, needed = {}, set()
    for place, argument in enumerate(target._schema.arguments):
        name = argument.name if place or argument.name in ("size", "start", "end", "tensors") else "x"
        value = args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
        given[name] = value
        if value is not None and value != argument.default_value and name not in _WITHOUT_EFFECT:
            needed.add(name)
    for each in RULES.get(operator_name(target), ()):
        if needed <= each.parameters and each.required <= given.keys():
            return Match(each, {name: value for name, value in given.items() if name in each.parameters})
    return None


def scalar_type(dtype: torch.dtype) -> Scalar:
    if str(dtype) not in _SCALARS:
        raise GraphError(f"a graph has no type for {dtype}")
    return _SCALARS[str(dtype)]


def torch_type(scalar: Scalar) -> torch.dtype:
    return getattr(torch, scalar.numpy_name)
