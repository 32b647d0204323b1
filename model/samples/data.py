"""Makes the sample inputs that a graph describes. The same graph gives the same numbers everywhere."""

import hashlib
import math
import pathlib
import zlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from ikun.model.ir import size_expr
from ikun.model.ir.fitting import fitted
from ikun.model.ir.primitives import Array, stored_dtype
from ikun.model.ir.scalars import BOOL, Number, Scalar
from ikun.model.ir.signature import variable
from ikun.model.ir.size_expr import LEADING
from ikun.model.ir.structured import field_of
from ikun.model.language.types import Size, Type
from ikun.model.samples.images import read_image
from ikun.model.samples.recipes import Field, Input, Path, Recipe, inputs_of, sizes_of

if TYPE_CHECKING:  # samples are also made on another machine, which need not have networkx
    from ikun.model.document.graph import Graph

MOST_ELEMENTS, _MOST_KEPT = 1 << 28, 1 << 22


class Samples:
    """A graph's sample inputs. Files and listed values give their own sizes. Faults are GraphErrors."""

    def __init__(self, graph: "Graph") -> None:
        self.inputs = inputs_of(graph)
        self.sizes = sizes_of(graph, self.inputs)
        self.fixed_by: dict[str, str] = {}  # the input whose data gives a size
        self._folder = graph.path.parent if graph.path else pathlib.Path()
        self._given: dict[tuple[str, Path], Array] = {}
        for each in self.inputs.values():
            for field in each.fields:
                if (recipe := each.recipe(field)).is_given:
                    data = self._given[each.name, field.path] = self._read(each, field, recipe)
                    for size, length in zip(field.sizes, data.shape):
                        self._bind(size, length, each.name)
                    if each.name in self.sizes and not data.ndim:  # the input is itself a size
                        self.sizes[each.name], self.fixed_by[each.name] = int(data), each.name

    @property
    def variables(self) -> dict[size_expr.Variable, Any]:
        """The sizes and the scalar inputs, as a launch plan names them."""
        found: dict[size_expr.Variable, Any] = {variable(name): size for name, size in self.sizes.items()}
        for each in self.inputs.values():
            for field in each.fields:
                if not field.sizes:
                    found[variable(each.name, field.path)] = self.field(each.name, field.path).item()
        return found

    def arguments(self, names: Iterable[str]) -> dict[str, Array]:
        """Those inputs as a built kernel takes them. They are fresh, so it may write to them."""
        made = {}
        for each in map(self.inputs.__getitem__, names):
            parts = {field.path: self.field(each.name, field.path) for field in each.fields}
            made[each.name] = np.zeros(self._shape(each, each.type.sizes), self._dtype(each, each.type))
            for path, values in parts.items():
                field_of(made[each.name], path)[...] = values
        return made

    def field(self, name: str, path: Path = (), most: int | None = None) -> Array:
        """Read-only, and shared between calls. With `most`, a larger sample may be a flat one that can be repeated."""
        each = self.inputs[name]
        field = next(field for field in each.fields if field.path == path)
        recipe, shape = each.recipe(field), self._shape(each, field.sizes)
        if not shape and not recipe.is_given:
            _held(each, field, "value", recipe.value)
            return _held(each, field, "value", self.sizes.get(name, recipe.value))
        if (data := self._given.get((name, path))) is not None:
            if data.shape != shape:
                raise each.fault(f"its sample has shape {data.shape}, but {each.type} needs {shape} here")
            return data
        if most is not None and math.prod(shape) > most and recipe.fill in ("normal", "uniform", "constant"):
            shape = (most,)
        elif most is not None and recipe.fill == "picture":
            shape = tuple(min(length, 1024) for length in shape[-3:])
        if math.prod(length or 1 for length in shape) > MOST_ELEMENTS:
            raise each.fault(f"a sample of shape {shape} is over the limit of {MOST_ELEMENTS:,} elements")
        high = recipe.high
        if isinstance(high, str):
            if high not in self.sizes:
                raise each.fault(f"its sample's 'high' is {high!r}, which is neither a number nor a size")
            high = self.sizes[high] - 1
        if recipe.fill == "constant":
            return np.broadcast_to(_held(each, field, "value", recipe.value), shape)
        span = (recipe.mean, recipe.deviation) if recipe.fill == "normal" else (recipe.low, high)
        for setting, bound in zip(("mean",) if recipe.fill == "normal" else ("low", "high"), span):
            _held(each, field, setting, bound if field.dtype.is_float else round(bound))
        seed = (int(recipe.seed), zlib.crc32(repr((name, path)).encode(errors="replace")))
        generate = _generate if math.prod(shape) <= _MOST_KEPT else _generate.__wrapped__
        return generate(recipe.fill, field.dtype, shape, seed, *span)

    def _shape(self, each: Input, sizes: tuple[Size, ...]) -> tuple[int, ...]:
        try:
            shape = tuple(_length(size, self.sizes) for size in sizes)
        except ZeroDivisionError:
            raise each.fault(f"the sample sizes make {each.type} divide by 0") from None
        if min(shape, default=0) < 0:
            raise each.fault(f"the sample sizes give {each.type} the shape {shape}")
        return shape

    def _dtype(self, each: Input, type: Type) -> np.dtype[Any]:
        if isinstance(type.element, Scalar):
            return stored_dtype(type.element)
        pairs = zip(type.element.names, type.element.types)
        return np.dtype([(name, self._dtype(each, inner), self._shape(each, inner.sizes)) for name, inner in pairs])

    def bind(self, name: str, shape: tuple[int, ...]) -> None:
        """Takes sizes from the shape of an array that stands in for that input's sample."""
        if len(sizes := self.inputs[name].type.sizes) == len(shape):
            for size, length in zip(sizes, shape):
                self._bind(size, length, name)

    def _bind(self, size: Size, length: int, source: str) -> None:
        match size:
            case str() if size not in self.fixed_by:
                self.sizes[size], self.fixed_by[size] = length, source
            case ("add", inner, int(number)) | ("add", int(number), inner):
                self._bind(inner, length - number, source)
            case ("sub", inner, int(number)):
                self._bind(inner, length + number, source)
            case ("mul", inner, int(number)) | ("mul", int(number), inner) if number:
                self._bind(inner, length // number, source)

    def _read(self, each: Input, field: Field, recipe: Recipe) -> Array:
        source = "its listed values" if recipe.fill == "values" else f"its sample file {recipe.path!r}"
        if recipe.fill == "file" and not recipe.path:
            raise each.fault("no sample file is chosen")
        try:
            if recipe.fill == "values":
                data = _listed(recipe.values, field.dtype)
            elif not (file := self._folder / recipe.path).is_file():
                raise FileNotFoundError("there is no such file")
            else:
                data = _load(file, _digest(file), recipe.key, each.name, field)
        except Exception as error:  # each reader has exceptions of its own
            raise each.fault(f"{source} cannot be read: {error}") from None
        if not field.sizes and data.size == 1:
            return data.reshape(())
        if field.sizes[:1] == (LEADING,) and data.ndim >= len(field.sizes) - 1:
            leading = data.ndim - len(field.sizes) + 1
            return data.reshape(math.prod(data.shape[:leading]), *data.shape[leading:])
        if data.ndim != len(field.sizes):
            raise each.fault(f"the shape {data.shape} of {source} does not fit {each.type}")
        return data


def _held(each: Input, field: Field, setting: str, value: Number) -> Array:
    try:
        return fitted(np.array([value], object), field.dtype).reshape(())
    except ValueError as error:
        raise each.fault(f"its sample {setting} {error}") from None


def _length(size: Size, sizes: Mapping[str, int]) -> int:
    if isinstance(size, tuple):
        return int(size_expr.OPERATIONS[size[0]].meaning(_length(size[1], sizes), _length(size[2], sizes)))
    return sizes[size] if isinstance(size, str) else size


def _listed(values: Any, dtype: Scalar) -> Array:
    """As objects, so that a long integer keeps its last digits. A file spells infinities and NaN as text."""
    items = np.array(values, object)
    numbers = [float(item) if isinstance(item, str) else item for item in items.flat]
    if wrong := [item for item in numbers if not isinstance(item, int | float)]:
        raise ValueError(f"{wrong[0]!r:.40} is not a number")
    return fitted(np.array(numbers, object).reshape(items.shape), dtype)


def _digest(file: pathlib.Path) -> bytes:
    """A file can change and keep its size and its time."""
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").digest()


@lru_cache(maxsize=8)
def _load(file: pathlib.Path, _version: bytes, key: str, name: str, field: Field) -> Array:
    is_array = file.suffix.lower() in (".npy", ".npz")
    converted = fitted(_read_array(file, key, name, field) if is_array else read_image(file, field), field.dtype)
    converted.flags.writeable = False
    return converted


def _read_array(file: pathlib.Path, key: str, name: str, field: Field) -> Array:
    data = np.load(file, allow_pickle=False)
    if isinstance(data, np.lib.npyio.NpzFile):
        with data as archive:
            key = key or (archive.files[0] if len(archive.files) == 1 else name)
            if key not in archive.files:
                raise ValueError(f"it has no array {key!r}, only {', '.join(map(repr, archive.files))}")
            data = archive[key]
    data = field_of(data, field.path) if data.dtype.names else data
    if field.dtype.needs_ml_dtypes and data.dtype == f"V{field.dtype.bytes}":  # a file has these as plain bytes
        data = data.view(stored_dtype(field.dtype))
    return np.asarray(data)


@lru_cache(maxsize=16)
def _generate(
    fill: str, dtype: Scalar, shape: tuple[int, ...], seed: tuple[int, int], first: Any, second: Any
) -> Array:
    """`first` and `second` are the fill's two numbers: its low and high, or its mean and deviation."""
    random, count = np.random.default_rng(seed), math.prod(shape)
    match fill:
        case "normal":
            return _finish(first + second * random.standard_normal(shape), dtype)
        case "ramp":
            return _finish(np.linspace(float(first), float(second), count).reshape(shape), dtype)
        case "picture":
            return _finish(first + (second - first) * _test_picture(shape), dtype)
    shares = random.random(count)
    if fill == "sorted":
        shares.sort()
        if not dtype.is_float and count > 1:  # offsets into another array must span all of it
            shares[0], shares[-1] = 0, np.nextafter(1, 0)
    values = first + (second - first) * shares if dtype.is_float else first + np.floor((second + 1 - first) * shares)
    return _finish(values.reshape(shape), dtype)


def _finish(values: Array, dtype: Scalar) -> Array:
    """The tails of a normal distribution end where the type does."""
    if dtype.format:
        values = np.clip(values, -dtype.format.largest, dtype.format.largest)
    else:
        highest = 1 if dtype is BOOL else np.nextafter(float(dtype.highest + 1), 0)
        values = np.clip(np.rint(values), dtype.lowest, highest)
    result = np.ascontiguousarray(values.astype(stored_dtype(dtype)))
    result.flags.writeable = False
    return result


def _test_picture(shape: tuple[int, ...]) -> Array:
    """Edges, rings, ramps and fine checks, from 0 to 1: each shows what another kind of filter does."""
    coloured = len(shape) > 2 and shape[-1] <= 4
    rows, columns = (1, *shape)[-3:-1] if coloured else (1, *shape)[-2:]
    y, x = np.ix_((np.arange(rows) + 0.5) / max(rows, 1), (np.arange(columns) + 0.5) / max(columns, 1))

    def plane(tint: float) -> Array:
        radius = np.hypot(x - 0.36, y - 0.44)
        picture = 0.12 + 0.35 * (x * tint + y * (1 - tint))
        picture = np.where(radius < 0.29, 0.5 + 0.5 * np.cos(420 * radius**2 + 2 * tint), picture)
        checks = (np.floor(x * 25) + np.floor(y * 25)) % 2
        picture = np.where((abs(x - 0.82) < 0.1) & (abs(y - 0.28) < 0.16), checks, picture)
        picture = np.where(abs(x - 0.82) + abs(y - 0.63) < 0.12, 1 - 0.8 * tint, picture)
        return np.where(y > 0.85, abs(tint * (tint > 0.7) - np.floor(x * 8) / 7), picture)

    if coloured:
        return np.broadcast_to(
            np.dstack([*map(plane, (0.0, 0.5, 1.0)), np.ones((rows, columns))])[..., : shape[-1]], shape
        )
    return np.broadcast_to(plane(0.0).reshape(shape[-2:]), shape)
