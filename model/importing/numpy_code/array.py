"""The symbolic array that a traced function is given, and NumPy's rules for the types of what it meets."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from ikun.model.errors import GraphError
from ikun.model.importing import arrays
from ikun.model.importing.places import Stack
from ikun.model.importing.recording import Size, Value, op, recording
from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.scalars import BOOL, F64, I64, Scalar
from ikun.model.language.spellings import METHODS, instead
from ikun.model.language.types import scalar_named
from ikun.model.language.values import describe

FUNCTIONS: dict[str, Callable[..., Any]] = {}
"""By NumPy's name, such as `sum`, `linalg.norm` or `add.at`. They take and give Arrays."""

_LOOPS = "Use whole arrays, give the size as a number, or write the loop with ikun.formula."


class Position:
    """Tells the recording where the user's code is. Each call of a helper function gets a frame."""

    def __init__(self) -> None:
        self._stack, self._titles, self._counts = Stack(), dict[int, str](), Counter[str]()

    def note(self) -> None:
        current = recording()
        current.place = self._stack.place()
        helpers = [call for call in current.place[1:] if call.function.isidentifier()]
        for run, name, *_ in helpers:
            if run not in self._titles:
                self._counts[name] += 1
                self._titles[run] = name + (f" (call {self._counts[name]})" if self._counts[name] > 1 else "")
        current.frame = tuple(self._titles[call.run] for call in helpers)


POSITION = ContextVar[Position]("position")


def note_position() -> None:
    recording()
    POSITION.get().note()


def apply(name: str, *args: Any, **kwargs: Any) -> Any:
    note_position()
    if name not in FUNCTIONS:
        raise GraphError(f"np.{name} cannot be traced. {instead(name) or 'Write it with ikun.formula.'}")
    out = kwargs.pop("out", None)
    (out,) = out if isinstance(out, tuple) else (out,)
    result = FUNCTIONS[name](*args, **kwargs)
    if out is None:
        return result
    if not isinstance(out, Array):
        raise GraphError("a traced value cannot be stored in a NumPy array. Write a = a + b, or start from np.zeros.")
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise GraphError(f"{result.dtype} cannot be stored in an array of {out.dtype}")
    out.store(arrays.broadcast(arrays.cast(result.value, out.value.dtype), out.value.shape))
    return out


class Array(NDArrayOperatorsMixin):
    """`weak`: it was computed from sizes, so like a Python number it takes the type of what it meets."""

    def __init__(self, value: Value, weak: bool = False) -> None:
        self._value: Value | None = value  # None: unknown, since a view that we cannot follow was written to
        self.weak = weak
        self._base: Array | None = None  # what it is a view of
        self._seen: Value | None = None  # the base's value when this was last read from it
        self._items: list[Any] | None = None  # its subscript, if that is how it views the base

    def view(self, value: Value, items: list[Any] | None = None) -> Array:
        made = Array(value)
        if value.ndim:
            made._base, made._seen, made._items = self, self.value, items
        return made

    @property
    def value(self) -> Value:
        if self._base is not None and self._base._current() is not self._seen:
            self._seen = self._base._current()
            self._value = arrays.subscript(self._seen, self._items) if self._seen and self._items else None
        if self._value is None:
            raise GraphError("this array shares memory with one that was changed in place. Make one of them a .copy().")
        return self._value

    def _current(self) -> Value | None:
        return None if self._value is None else self.value

    def store(self, value: Value | None) -> None:
        """Changes it in place, and so also what it is a view of."""
        if (base := self._base) is not None:
            whole, items = base._current(), self._items
            if value and whole and items and None not in items:
                base.store(arrays.updated(whole, items, value))
            else:
                base.store(None)
            self._seen = base._value
        self._value = value

    @property
    def shape(self) -> tuple[int | Array, ...]:
        return tuple(map(from_size, self.value.shape))

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def size(self) -> Any:
        return from_size(arrays.count(self.value.shape))

    @property
    def dtype(self) -> np.dtype[Any]:
        return stored_dtype(self.value.dtype)

    @property
    def T(self) -> Any:
        return apply("transpose", self)

    @property
    def mT(self) -> Any:
        return apply("swapaxes", self, -1, -2)

    def reshape(self, *shape: Any) -> Any:
        return apply("reshape", self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Any:
        return apply("transpose", self, axes[0] if len(axes) == 1 else axes or None)

    def flatten(self) -> Any:
        return apply("ravel", self).copy()

    def sort(self, *args: Any, **kwargs: Any) -> None:
        apply("sort", self, *args, **kwargs, out=self)

    def fill(self, value: Any) -> None:
        self[...] = value

    def __getattr__(self, name: str) -> Any:
        if name in METHODS or name in ("diagonal", "trace", "nonzero"):
            return lambda *args, **kwargs: apply(name, self, *args, **kwargs)
        if name in ("item", "tolist"):
            self._refuse_number()
        raise AttributeError(f"a traced array has no attribute '{name}'")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        if "out" in kwargs and kwargs["out"][0] is args[0] and isinstance(args[0], Array) and not args[0].ndim:
            del kwargs["out"]  # `total += x` gives a scalar a new value
        return apply(ufunc.__name__ + ("" if method == "__call__" else f".{method}"), *args, **kwargs)

    def __array_function__(self, function: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        package = function.__module__.removeprefix("numpy").lstrip(".")
        return apply(f"{package}.{function.__name__}".lstrip("."), *args, **kwargs)

    def items_of(self, key: Any) -> list[Any]:
        """With no `...`, and with slices cut off at the ends of their axes."""
        items = [_index(item) for item in (key if isinstance(key, tuple) else [key])]
        spans = [0 if item is None or item is ... else item.ndim if _is_mask(item) else 1 for item in items]
        if sum(spans) > self.ndim:
            raise GraphError(f"too many indices for {describe(self.value.typed)}")
        whole, shape = [], self.value.shape
        for item, span in zip(items, spans):
            if item is ...:
                whole += [slice(None)] * (span := self.ndim - sum(spans))
            else:
                whole.append(arrays.clamped(item, shape[0]) if isinstance(item, slice) else item)
            shape = shape[span:]
        return whole

    def __getitem__(self, key: Any) -> Array:
        note_position()
        if isinstance(key, str):
            return Array(op("member({}, {})", self.value, key))
        items = self.items_of(key)
        if any(isinstance(item, Value) and item.ndim for item in items):
            return Array(arrays.subscript(self.value, arrays.plain_indices(self.value, items)))
        leading = next((at for at, item in enumerate(items) if item != slice(None)), 0)
        short = [..., *items[leading:]] if leading > 1 and len(items) - items.count(None) == self.ndim else items
        return self.view(arrays.subscript(self.value, short), items or [slice(None)])

    def __setitem__(self, key: Any, new: Any) -> None:
        note_position()
        items = self.items_of(key)
        # `x[1:] += 1` has already written through the view that it then assigns.
        if not (isinstance(new, Array) and new._base is self and new._items == items):
            self.store(arrays.updated(self.value, items, arrays.cast(unwrapped(new), self.value.dtype)))

    def __len__(self) -> int:
        if not self.ndim:
            raise TypeError("len() of a scalar")
        if isinstance(length := self.shape[0], Array):
            raise GraphError(f"Python needs a number for the first size of {describe(self.value.typed)}. {_LOOPS}")
        return length

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def __bool__(self) -> NoReturn:
        if self.weak:
            raise GraphError("Python cannot branch on a size that has a name. Give it as a number, or use np.where.")
        raise GraphError(
            "Python cannot branch on an array's data while it is traced. Write np.where(condition, a, b) in place of "
            "`if`, & | ~ in place of and, or and not, and np.maximum in place of max."
        )

    def _refuse_number(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self.weak:
            raise GraphError(f"Python needs a number here, but is given a size that has a name. {_LOOPS}")
        raise GraphError("an array has no data while it is traced. Use NumPy's functions on it, or ikun.formula.")

    __index__ = __float__ = __array__ = _refuse_number

    def __abs__(self) -> Any:
        return apply("absolute", self)

    def __repr__(self) -> str:
        return f"<traced {describe(self._value.typed) if self._value else 'array'}>"


def from_size(size: Size) -> Any:
    return size if isinstance(size, int) else Array(size, weak=True)


def _is_mask(item: Any) -> bool:
    return isinstance(item, Value) and item.dtype is BOOL


def _index(item: Any) -> Any:
    if isinstance(item, slice):
        return slice(*map(unwrapped, (item.start, item.stop, item.step)))
    return item if item is ... else as_value(item) if isinstance(item, list | tuple) else unwrapped(item)


def scalar_for(dtype: Any) -> Scalar:
    """A dtype that the code asks for."""
    if (found := scalar_named(np.dtype(dtype).name)) is None:
        raise GraphError(f"a graph has no type for {np.dtype(dtype)}")
    return found


def unwrapped(x: Any) -> Any:
    """As an operand of `op`."""
    if isinstance(x, Array):
        return x.value
    if isinstance(x, np.generic) or (isinstance(x, np.ndarray) and not x.ndim):
        return x.item()
    if isinstance(x, list | tuple | range):
        return (list if isinstance(x, list) else tuple)(map(unwrapped, x))
    return as_value(x) if isinstance(x, np.ndarray) else x


def as_value(x: Any) -> Value:
    """An array, a number, or nested lists of those. NumPy's `float64` constants take the graph's float type."""
    if isinstance(x, Array):
        return x.value
    if isinstance(x, list | tuple) and has_traced(x):
        return op("stack({})", tuple(as_values(x)))
    if (array := np.asarray(x)).size > arrays.MOST_LISTED:
        raise GraphError(f"a constant of {array.size:,} elements is too large to write out. Make it a parameter.")
    dtype = recording().float if array.dtype == np.float64 else scalar_for(array.dtype)
    if not array.size or (array == array.flat[0]).all():
        return arrays.full(array.shape, array.flat[0].item() if array.size else 0, dtype)
    if array.ndim == 1 and array.dtype.kind == "i" and (array == np.arange(array.size)).all():
        return op("arange({})", array.size, dtype=dtype)
    return arrays.cast(array.tolist(), dtype)


def has_traced(x: Any) -> bool:
    return isinstance(x, Array) or (isinstance(x, list | tuple) and any(map(has_traced, x)))


def is_weak(x: Any) -> bool:
    return x.weak if isinstance(x, Array) else isinstance(x, bool | int | float)  # np.float64 is a float


def common_type(operands: Sequence[Any], floating: bool = False) -> Scalar:
    """NumPy's, but that `f64` never comes from operands that have none: Metal lacks it, and other GPUs are slow."""
    strong = [
        scalar_for(x.dtype) if isinstance(x, np.generic) else as_value(x).dtype for x in operands if not is_weak(x)
    ]
    weak = [x.dtype.kind if isinstance(x, Array) else np.asarray(x).dtype.kind for x in operands if is_weak(x)]
    floats = [dtype for dtype in strong if dtype.is_float]
    if len(set(floats)) > 1 and all(dtype.bytes < 4 for dtype in floats):
        return floats[0].working
    if floats and len(floats) == len(strong):
        return max(floats, key=lambda dtype: dtype.bytes)
    if floats or floating or "f" in weak:
        return F64 if F64 in floats else recording().float
    if set(strong) <= {BOOL} and set(weak) - {"b"}:
        return I64
    return scalar_for(np.result_type(*map(stored_dtype, strong or [BOOL])))


def as_values(operands: Sequence[Any]) -> list[Value]:
    """In the type that they have together."""
    dtype = common_type(operands)
    return [arrays.cast(arrays.operand(as_operand(x), dtype), dtype) for x in operands]


def as_operand(x: Any) -> Any:
    """A number stays a literal."""
    return as_value(x) if isinstance(x, list | tuple) else unwrapped(x)
