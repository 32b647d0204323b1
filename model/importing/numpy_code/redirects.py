"""Functions that offer NumPy's hooks no way in, such as `np.zeros(n)`, `math.sqrt(d)` and `len(x)`.

While a trace runs they are replaced among the traced code's globals. For other threads they do what they did.
"""

import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, reduce
from types import CellType, CodeType
from typing import Any

import numpy as np

from ikun.model.importing.numpy_code.array import Array, apply, has_traced
from ikun.model.importing.places import is_users
from ikun.model.importing.recording import is_recording, recording
from ikun.model.ir.primitives import stored_dtype

_WRITTEN_TO = ("zeros", "ones", "empty", "full")  # symbolic even at fixed sizes, since code stores traced values there
_FROM_SIZES = ("arange", "linspace", "eye", "identity", "tri", "array", "asarray", "asanyarray", "ascontiguousarray")
_MATHS = {"pow": "power", "fabs": "fabs"} | {name: name for name in "sqrt exp log log2 sin cos tanh erf".split()}
_LOCK = threading.RLock()


def _redirected(original: Callable[..., Any], traced: Callable[..., Any], always: bool = False) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_recording() and (always or has_traced([*args, *kwargs.values()])):
            return traced(*args, **kwargs)
        return original(*args, **kwargs)

    return call


class _Conversion(type):
    """Stands for a scalar type, as in `np.float32(x)` and `float(n)`, and is that type for all else."""

    original: Any

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if not has_traced(args):
            return cls.original(*args, **kwargs)
        is_python = cls.original in (int, float)
        converted = apply("array", *args, stored_dtype(recording().float) if cls.original is float else cls.original)
        return Array(converted.value, weak=is_python)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, cls.original)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, cls.original)

    def __getattr__(cls, name: str) -> Any:
        return np.dtype(cls.original) if name == "dtype" else getattr(cls.original, name)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is cls.original

    def __hash__(cls) -> int:
        return hash(cls.original)


def _conversion(original: type) -> type:
    return _Conversion(original.__name__, (), {"original": original})


class _Module:
    """A module with some of its names replaced."""

    def __init__(self, module: Any, replaced: dict[str, Any]) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _extreme(name: str, *args: Any) -> Any:
    items = args[0] if len(args) == 1 else args
    return apply(name[:3], items, 0) if isinstance(items, Array) else reduce(partial(apply, name), items)


_NUMPY = {
    name: _redirected(getattr(np, name), partial(apply, name), name in _WRITTEN_TO)
    for name in _WRITTEN_TO + _FROM_SIZES
}
_MATH = {name: _redirected(getattr(math, name), partial(apply, ours)) for name, ours in _MATHS.items()}
_BUILT_IN = {
    "len": _redirected(len, lambda x: x.shape[0] if isinstance(x, Array) and x.ndim else len(x)),
    "max": _redirected(max, partial(_extreme, "maximum")),
    "min": _redirected(min, partial(_extreme, "minimum")),
    "float": _conversion(float),
    "int": _conversion(int),
}
_TYPES = {
    name: _conversion(getattr(np, name))
    for name in "float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64".split()
}
_REPLACEMENTS = {
    id(np): _Module(np, _NUMPY | _TYPES),
    id(math): _Module(math, _MATH),
    **{id(getattr(np, name)): ours for name, ours in (_NUMPY | _TYPES).items()},
    **{id(getattr(math, name)): ours for name, ours in _MATH.items()},
}


@contextmanager
def redirected(function: Any) -> Iterator[None]:
    """Replaces them in the globals and closures of the function, and of the user's functions that those lead to."""
    with _LOCK, ExitStack() as undo:
        for each in _users_functions(function):
            names = each.__globals__
            for name in _BUILT_IN.keys() - names.keys():
                undo.callback(names.pop, name)
                names[name] = _BUILT_IN[name]
            for name, value in list(names.items()):
                if id(value) in _REPLACEMENTS:
                    undo.callback(names.__setitem__, name, value)
                    names[name] = _REPLACEMENTS[id(value)]
            for cell in each.__closure__ or ():
                if id(value := _contents(cell)) in _REPLACEMENTS:
                    undo.callback(setattr, cell, "cell_contents", value)
                    cell.cell_contents = _REPLACEMENTS[id(value)]
        yield


def _contents(cell: CellType) -> Any:
    with suppress(ValueError):  # its variable is not yet assigned
        return cell.cell_contents


def _users_functions(function: Any) -> set[Any]:
    start: Any = function.func if isinstance(function, partial) else function
    pending, found = [start if hasattr(start, "__globals__") else start.__call__], set[Any]()
    while pending:
        each = pending.pop()
        if each not in found and hasattr(each, "__globals__") and is_users(each.__globals__):
            found.add(each)
            words = set(_words(each.__code__))
            used = [*map(each.__globals__.get, words), *map(_contents, each.__closure__ or ())]
            used += [vars(module).get(word) for module in used if inspect.ismodule(module) for word in words]
            pending += filter(inspect.isfunction, used)
    return found


def _words(code: CodeType) -> Iterator[str]:
    """The globals and attributes that it names, in its inner functions too."""
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _words(inner)
