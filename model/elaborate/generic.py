"""A graph that serves many kinds of call: one program for each choice of its types, and leading axes as one size."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

from ikun.model.document.graph import Graph
from ikun.model.document.type_variables import spelt, variants
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.size_expr import LEADING


class TypeVariant(NamedTuple):
    types: dict[str, str]  # empty if the graph leaves no choice
    graph: Graph
    program: Program


@contextmanager
def naming_types(types: dict[str, str]) -> Iterator[None]:
    """Says in each GraphError which choice of types it is for."""
    try:
        yield
    except GraphError as error:
        if not types:
            raise
        named = (replace(found, message=f"with {spelt(types)}: {found.message}") for found in error.diagnostics)
        raise GraphError(named) from None


def elaborate_variants(graph: Graph) -> list[TypeVariant]:
    """Raises GraphError if any choice of types is at fault."""
    found = []
    for types, narrowed in variants(graph):
        with naming_types(types):
            found.append(TypeVariant(types, narrowed, elaborate(narrowed).checked()))
    return found


@dataclass(frozen=True)
class Convention:
    """How a call's arrays choose a variant, and which of their axes `...` stands for."""

    deciding: list[tuple[str, tuple[str, ...]]]  # the input arrays whose type varies, each with the path to a field
    dtypes: list[tuple[str, ...]]  # for each variant, NumPy's names of their types
    leading: dict[str, int]  # for each input with `...`, how many axes follow it
    records: frozenset[str]  # the inputs that are arrays of records
    restored: dict[str, tuple[int, ...]]  # for each output with `...`, the axes where it is
    owned: frozenset[str]  # the outputs that are stored in an input

    @property
    def is_generic(self) -> bool:
        return bool(self.deciding or self.leading)

    @classmethod
    def of(cls, programs: list[Program]) -> "Convention":
        arrays = [
            {(one.name, path): node.dtype for one in each.inputs for path, node in one.fields.items() if node.shape}
            for each in programs
        ]
        deciding = [key for key, dtype in arrays[0].items() if any(other[key] is not dtype for other in arrays)]
        inputs, outputs = programs[0].inputs, programs[0].outputs
        return cls(
            deciding,
            [tuple(each[key].numpy_name for key in deciding) for each in arrays],
            {one.name: one.rank - 1 for one in inputs if one.name in _leading_axes(inputs)},
            frozenset(one.name for one in inputs if one.rank and () not in one.fields),
            _leading_axes(outputs),
            frozenset(one.name for one in outputs if one.owned),
        )


def _leading_axes(arguments: Iterable[Argument]) -> dict[str, tuple[int, ...]]:
    shapes = {one.name: next(iter(one.fields.values())).shape[: one.rank] for one in arguments}
    axes = {
        name: tuple(axis for axis, size in enumerate(shape) if size.op == "size" and size.attr == LEADING)
        for name, shape in shapes.items()
    }
    return {name: found for name, found in axes.items() if found}
