"""A file's `"types"`: the scalar types that each variable may be, as in `{"T": ["bf16", "f32"]}`.

A graph is always elaborated with the first choice of each. To compile another, narrow the graph to it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from ikun.model.errors import GraphError, did_you_mean
from ikun.model.ir.scalars import SCALARS, Scalar
from ikun.model.language.types import TypeBindings, scalar_named

if TYPE_CHECKING:  # samples are also made on another machine, which need not have networkx
    from ikun.model.document.graph import Graph

KEY = "types"
MOST_VARIANTS = 64


def read_choices(written: object) -> dict[str, tuple[Scalar, ...]]:
    """Raises GraphError."""
    if not isinstance(written, Mapping):
        raise GraphError(f'"{KEY}" must give a list of scalar types for each name, as in {{"T": ["bf16", "f32"]}}')
    found = {}
    for name, listed in written.items():
        if not (isinstance(name, str) and name.isidentifier() and name.isascii()) or scalar_named(name):
            raise GraphError(f"{name!r:.40} cannot name a type variable. Use a name such as T")
        if not isinstance(listed, list | tuple) or not listed:
            raise GraphError(f'the type variable {name} needs a list of scalar types, such as ["bf16", "f32"]')
        scalars = [scalar_named(each) if isinstance(each, str) else None for each in listed]
        if None in scalars:
            wrong = listed[scalars.index(None)]
            raise GraphError(f"{name} cannot be {wrong!r:.40}: the scalar types are {' '.join(SCALARS)}")
        found[name] = tuple(dict.fromkeys(filter(None, scalars)))
    if math.prod(map(len, found.values())) > MOST_VARIANTS:
        raise GraphError(f"the type variables have more than the limit of {MOST_VARIANTS} combinations")
    return found


def choices(graph: Graph) -> dict[str, tuple[Scalar, ...]]:
    """None at all if they cannot be read. The elaborator says why."""
    try:
        return read_choices(graph.data.get(KEY, {}))
    except GraphError:
        return {}


def picked(graph: Graph) -> TypeBindings:
    return tuple((name, scalars[0]) for name, scalars in choices(graph).items())


def narrowed(graph: Graph, types: Mapping[str, str] | None) -> Graph:
    """The graph with just those choices, which are a user's. Raises GraphError."""
    if types is not None and not isinstance(types, Mapping):
        raise GraphError(f"types must be a dict, such as {{'T': 'f32'}}, not {types!r:.60}.")
    if not types:
        return graph
    left = choices(graph)
    for name, wanted in types.items():
        if name not in left:
            likely = did_you_mean(str(name), left)
            listed = f"The variables are {', '.join(left)}." if left else "This graph has none."
            raise GraphError(f"There is no type variable {name!r}. {f'Did you mean {likely!r}?' if likely else listed}")
        scalar = scalar_named(str(wanted))
        if scalar is None or scalar not in left[name]:
            raise GraphError(f"{name} cannot be {wanted!r:.40}. The graph lists {', '.join(map(str, left[name]))}.")
        left[name] = (scalar,)
    written = {name: [scalar.name for scalar in scalars] for name, scalars in left.items()}
    return type(graph)(graph.nodes(), graph.data | {KEY: written}, graph.path, graph.converted)


def variants(graph: Graph) -> Iterator[tuple[dict[str, str], Graph]]:
    """Each combination of the variables that have several choices, with its graph. The picked one comes first."""
    open_choices = {name: scalars for name, scalars in choices(graph).items() if len(scalars) > 1}
    for combination in itertools.product(*open_choices.values()):
        types = {name: scalar.name for name, scalar in zip(open_choices, combination)}
        yield types, narrowed(graph, types)


def spelt(types: Mapping[str, str]) -> str:
    return ", ".join(f"{name} = {scalar}" for name, scalar in types.items())
