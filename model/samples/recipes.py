"""Sample inputs as a file describes them: sizes in the graph's `samples`, and a recipe in each input's `sample`."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ikun.model.document.type_variables import picked
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.ir.scalars import BOOL, I64, Number, Scalar
from ikun.model.language.types import Size, Type, parse_type

if TYPE_CHECKING:  # samples are also made on another machine, which need not have networkx
    from ikun.model.document.graph import Graph

Path = tuple[str, ...]
_DEFAULT_SIZES = {1: 1000, 2: 64, 3: 16}  # by the most axes of any input that has the size
_SMALL_SIZE = 6


class Fill(NamedTuple):
    title: str
    settings: tuple[str, ...]


FILLS = {
    "normal": Fill("Normal", ("mean", "deviation", "seed")),
    "uniform": Fill("Uniform", ("low", "high", "seed")),
    "sorted": Fill("Sorted", ("low", "high", "seed")),
    "ramp": Fill("Ramp", ("low", "high")),
    "constant": Fill("Constant", ("value",)),
    "picture": Fill("Test picture", ("low", "high")),
    "values": Fill("Listed values", ("values",)),
    "file": Fill("File", ("path", "key")),
}


@dataclass(frozen=True)
class Recipe:
    """How one field of an input is made. Unless given, a scalar is its `value`, on a slider from `low` to `high`.

    An array's `high` may name a size: it is then the last index below that size.
    """

    fill: str
    low: Number
    high: Number | str
    value: Number
    mean: float = 0.0
    deviation: float = 1.0
    seed: int = 0
    values: Any = ()
    path: str = ""
    key: str = ""

    @property
    def is_given(self) -> bool:
        """Whether the data is the user's own."""
        return self.fill in ("file", "values")


class Field(NamedTuple):
    path: Path
    dtype: Scalar
    sizes: tuple[Size, ...]


@dataclass(frozen=True)
class Input:
    name: str
    node: str
    type: Type
    sample: Mapping[str, Any]

    @property
    def fields(self) -> list[Field]:
        return list(_fields(self.type, (), ()))

    def recipe(self, field: Field, size: int | None = None) -> Recipe:
        """A field's own settings, over its input's, over defaults. `size` is its value as a size. Raises GraphError."""
        settings = dict(self.sample)
        for name in field.path:
            inner = settings.pop("fields", None)
            settings |= _mapping(_mapping(inner).get(name))
        given = {each.name: settings[each.name] for each in fields(Recipe) if settings.get(each.name) is not None}
        for key, value in given.items():
            if wanted := _wanted(key, value):
                raise self.fault(f"its sample's {key!r} must be {wanted}, not {value!r:.40}")
        return replace(
            _default(field, given.get("fill"), given.get("value"), _SMALL_SIZE if size is None else size), **given
        )

    def with_settings(self, path: Path, /, **settings: Any) -> dict[str, Any]:
        """The node's `sample` with settings of one field changed. None removes one."""
        whole = level = dict(self.sample)
        for name in path:
            level["fields"] = inner = dict(_mapping(level.get("fields")))
            inner[name] = dict(_mapping(inner.get(name)))
            level = inner[name]
        level.update(settings)
        for key in [key for key, value in settings.items() if value is None]:
            del level[key]
        return whole

    def fault(self, message: str) -> GraphError:
        return GraphError(Diagnostic(self.node, Severity.ERROR, message, title="input"))


def inputs_of(graph: "Graph") -> dict[str, Input]:
    """The Symbols whose types can be read, by name. Of two with one name, that with a sample counts."""
    found: dict[str, Input] = {}
    variables = picked(graph)
    for id, stored in graph.dag.nodes(data=True):
        data = stored["data"]
        name, written = data.get("name"), data.get("type")
        if stored["kind"] == "Symbol" and isinstance(name, str) and isinstance(written, str):
            try:
                each = Input(name, id, parse_type(written, variables), _mapping(data.get("sample")))
            except GraphError:
                continue
            if name not in found or (not each.sample, id) < (not found[name].sample, found[name].node):
                found[name] = each
    return dict(sorted(found.items()))


def sizes_of(graph: "Graph", inputs: Mapping[str, Input]) -> dict[str, int]:
    """The sample value of each size name in `inputs`. An input that is itself a size gives its own."""
    ranks: dict[str, int] = {}
    for each in inputs.values():
        for name in each.type.size_names():
            ranks[name] = max(ranks.get(name, 0), *(len(field.sizes) for field in each.fields))
    chosen, sizes = chosen_sizes(graph), {}
    for name, rank in ranks.items():
        size = chosen.get(name)
        valid = isinstance(size, int | float) and 0 <= size <= I64.highest
        sizes[name] = int(chosen[name]) if valid else _DEFAULT_SIZES.get(rank, _SMALL_SIZE)
        if name in inputs:
            value = inputs[name].recipe(inputs[name].fields[0], sizes[name]).value
            sizes[name] = int(value)
    return sizes


def chosen_sizes(graph: "Graph") -> Mapping[str, Any]:
    return _mapping(_mapping(graph.data.get("samples")).get("sizes"))


def with_size(graph: "Graph", name: str, size: int) -> dict[str, Any]:
    """The graph's `samples` with one size changed."""
    return {**_mapping(graph.data.get("samples")), "sizes": {**chosen_sizes(graph), name: size}}


def _fields(type: Type, path: Path, outer: tuple[Size, ...]) -> Iterator[Field]:
    if isinstance(type.element, Scalar):
        yield Field(path, type.element, outer + type.sizes)
    else:
        for name, inner in zip(type.element.names, type.element.types):
            yield from _fields(inner, (*path, name), outer + type.sizes)


def _default(field: Field, fill: str | None, value: Number | None, whole: int) -> Recipe:
    dtype = field.dtype
    if dtype is BOOL:
        return Recipe("uniform", 0, 1, True)
    if not field.sizes:
        value = (1.0 if dtype.is_float else whole) if value is None else value
        return Recipe("constant", min(2 * value, 0), max(2 * value, 0) or 1, value)
    if dtype.is_float:
        return Recipe("normal", 0.0, 1.0, 1.0)
    return Recipe("uniform", 0, min(255, dtype.highest) if fill == "picture" or dtype.bytes == 1 else 9, 1)


def _wanted(key: str, value: Any) -> str | None:
    """What the setting should have been, if it is not that."""
    is_number = isinstance(value, int | float) and abs(value) < 1e300 and math.isfinite(value)
    match key:
        case "fill":
            return None if isinstance(value, str) and value in FILLS else f"one of {', '.join(FILLS)}"
        case "path" | "key":
            return None if isinstance(value, str) else "text"
        case "values":
            return None if isinstance(value, list) else "a list"
        case "seed" | "deviation":
            return None if is_number and value >= 0 else "a number from 0 up"
    return None if is_number or (key == "high" and isinstance(value, str)) else "a finite number"


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
