"""NumPy's functions on symbolic arrays. Most are spelt the same in a Formula, and need only their casts."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from ikun.model.errors import GraphError
from ikun.model.importing import arrays
from ikun.model.importing.arrays import cast, elementwise, fold
from ikun.model.importing.numpy_code.array import (
    FUNCTIONS,
    Array,
    as_operand,
    as_value,
    as_values,
    common_type,
    from_size,
    is_weak,
    scalar_for,
    unwrapped,
)
from ikun.model.importing.recording import Size, Value, op, recording, size
from ikun.model.ir.scalars import BOOL, I64, U64, Scalar

Function = TypeVar("Function", bound=Callable[..., Any])


def function(names: str) -> Callable[[Function], Function]:
    def register(define: Function) -> Function:
        signature = inspect.signature(define)

        def checked(name: str, *args: Any, **kwargs: Any) -> Any:
            try:
                signature.bind(*args, **kwargs)
            except TypeError as error:
                raise GraphError(f"np.{name} cannot be traced with these arguments: {error}") from None
            result = define(*args, **kwargs)
            return Array(result) if isinstance(result, Value) else result

        FUNCTIONS.update({name: partial(checked, name) for name in names.split()})
        return define

    return register


def _ufunc(text: str, kind: str, *args: Any, dtype: Any = None) -> Any:
    """`kind` is what it computes in: the operands' `own` type, or `float`; a `test` or `logic` gives bools."""
    common = scalar_for(dtype) if dtype else BOOL if kind == "logic" else common_type(args, kind == "float")
    operands, weak = [as_operand(x) for x in args], all(map(is_weak, args))
    if weak and common is I64 and kind == "own":
        return from_size(size(text, *(arrays.operand(each, I64) for each in operands)))
    if kind == "rounding" and not common.is_float:
        return as_value(args[0])
    text = {"{} + {}": "{} | {}", "{} * {}": "{} & {}"}.get(text, text) if common is BOOL else text
    return Array(elementwise(text, operands, common, BOOL if kind == "test" else None), weak)


def _outer(text: str, kind: str, a: Any, b: Any) -> Any:
    return _ufunc(text, kind, Array(arrays.subscript(as_value(a), [..., *[None] * np.ndim(b)])), b)


_UFUNCS = {
    "own": {
        "add": "{} + {}", "subtract": "{} - {}", "multiply": "{} * {}", "floor_divide": "{} // {}",
        "remainder": "{} % {}", "power": "{} ** {}", "negative": "-{}", "positive": "copy({})", "absolute": "abs({})",
        "bitwise_and": "{} & {}", "bitwise_or": "{} | {}", "bitwise_xor": "{} ^ {}", "invert": "~{}",
        "left_shift": "{} << {}", "right_shift": "{} >> {}", "fmod": "sign({0}) * (abs({0}) % abs({1}))",
        "fmax": "where(isnan({1}) | ({0} > {1}), {0}, {1})", "fmin": "where(isnan({1}) | ({0} < {1}), {0}, {1})",
        "maximum": "maximum({}, {})", "minimum": "minimum({}, {})", "sign": "sign({})", "square": "square({})",
    },
    "float": {
        "divide": "{} / {}", "fabs": "abs({})", "expit": "sigmoid({})", "arctan2": "atan2({}, {})",
        "hypot": "hypot({}, {})", "copysign": "copysign({}, {})", "logaddexp": "logaddexp({}, {})", "rint": "round({})",
        "deg2rad radians": "{} * (np.pi / 180)", "rad2deg degrees": "{} * (180 / np.pi)",
    } | {
        name: f"{name}({{}})" for name in
        "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arctanh erf "
        "reciprocal arcsinh arccosh".split()
    },
    "rounding": {"floor": "floor({})", "ceil": "ceil({})", "trunc fix": "trunc({})"},
    "test": {
        "equal": "{} == {}", "not_equal": "{} != {}", "less": "{} < {}", "less_equal": "{} <= {}",
        "greater": "{} > {}", "greater_equal": "{} >= {}", "isnan": "isnan({})", "isinf": "isinf({})",
        "isfinite": "isfinite({})",
    },
    "logic": {"logical_and": "{} & {}", "logical_or": "{} | {}", "logical_xor": "{} ^ {}", "logical_not": "~{}"},
}  # fmt: skip
for _kind, _texts in _UFUNCS.items():
    for _names, _text in _texts.items():
        function(_names)(partial(_ufunc, _text, _kind))
        function(f"{_names.split()[0]}.outer")(partial(_outer, _text, _kind))


@function("where")
def _where(condition: Any, *arms: Any) -> Any:
    if not arms:
        return _nonzero(condition)
    dtype = common_type(arms)
    first, second = (arrays.operand(as_operand(arm), dtype) for arm in arms)
    return op("where({}, {}, {})", cast(as_value(condition), BOOL), first, second, dtype=dtype)


@function("clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    bounds = [min if a_min is None else a_min, max if a_max is None else a_max]
    holes = ", ".join("None" if bound is None else "{}" for bound in bounds)
    return _ufunc(f"clip({{}}, {holes})", "own", a, *(bound for bound in bounds if bound is not None))


@function("astype")
def _astype(x: Any, dtype: Any, copy: bool = True) -> Any:
    return x if not copy and x.dtype == dtype else cast(as_value(x), scalar_for(dtype))


@function("array copy")
def _array(x: Any, dtype: Any = None) -> Value:
    return cast(as_value(x), scalar_for(dtype)) if dtype else as_value(x)


@function("asarray asanyarray ascontiguousarray")
def _asarray(x: Any, dtype: Any = None) -> Any:
    return x if isinstance(x, Array) and (dtype is None or x.dtype == dtype) else _array(x, dtype)


def _summed_type(x: Value, dtype: Any) -> Scalar:
    """NumPy sums integers in 64 bits."""
    return scalar_for(dtype) if dtype else x.dtype if x.dtype.is_float else U64 if x.dtype.family == "unsigned" else I64


def _sum(name: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Value:
    wanted = _summed_type(x := as_value(a), dtype)
    return cast(fold(name, cast(x, wanted), unwrapped(axis), keepdims), wanted)


def _running(name: str, a: Any, axis: Any = None, dtype: Any = None) -> Value:
    wanted = _summed_type(x := as_value(a), dtype)
    return op(f"{name}({{}}, axis={{}})", cast(x, wanted), unwrapped(axis), dtype=wanted)


def _moment(name: str, a: Any, axis: Any = None, dtype: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Value:
    x = cast(as_value(a), scalar_for(dtype) if dtype else common_type([a], floating=True))
    return fold(name, x, unwrapped(axis), keepdims, f", ddof={int(ddof)}" if ddof else "")


def _extreme(name: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    return fold(name, cast(as_value(a), BOOL) if name in ("any", "all") else as_value(a), unwrapped(axis), keepdims)


def _along_first_axis(fold: Callable[..., Any], a: Any, axis: Any = 0, **options: Any) -> Any:
    return fold(a, axis, **options)


def _accumulate(name: str, a: Any, axis: int = 0) -> Any:
    if name in ("add", "multiply"):
        return _running("cumsum" if name == "add" else "cumprod", a, axis)
    return arrays.moved(op(f"scan({name}, {{0}}[0], {{0}})", arrays.moved(as_value(a), axis, 0)), 0, axis)


for _define, _folds in {_sum: "sum prod", _running: "cumsum cumprod", _moment: "mean var std"}.items():
    for _name in _folds.split():
        function(_name)(partial(_define, _name))
for _names in ("amax max", "amin min", "argmax", "argmin", "any", "all"):
    function(_names)(partial(_extreme, _names.split()[0]))
for _name, _folded in {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}.items():
    function(f"{_name}.reduce")(partial(_along_first_axis, FUNCTIONS[_folded]))
for _name in ("add", "multiply", "maximum", "minimum"):
    function(f"{_name}.accumulate")(partial(_accumulate, _name))


@function("count_nonzero")
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Value:
    return _sum("sum", Array(cast(as_value(a), BOOL)), axis, keepdims=keepdims)


@function("linalg.norm")
def _norm(x: Any, *args: Any, **kwargs: Any) -> Any:
    return _as_spelt("linalg.norm", False, _array_of(x, floating=True), *args, **kwargs)


def _array_of(x: Any, floating: bool) -> Any:
    return Array(cast(as_value(x), common_type([x], floating)))


def _product(text: str, *operands: Any) -> Value:
    values = as_values(operands)
    return op(text, *values, hint="product", dtype=None if values[0].dtype.is_fp8 else values[0].dtype)


function("matmul")(lambda a, b: _product("{} @ {}", a, b))
function("dot")(lambda a, b: _product("dot({}, {})", a, b))
function("outer")(lambda a, b: _product("outer({}, {})", a, b))
function("inner")(lambda a, b: np.tensordot(a, b, ([-1], [-1])))
function("vdot")(lambda a, b: _product("dot(ravel({}), ravel({}))", a, b))


@function("einsum")
def _einsum(subscripts: str, *operands: Any, optimize: Any = None) -> Value:
    quoted = repr(subscripts).replace("{", "{{").replace("}", "}}")
    return _product(f"einsum({quoted}{', {}' * len(operands)})", *operands)


@function("tensordot")
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Value:
    pairs = zip(range(-axes, 0), range(axes)) if isinstance(axes, int) else zip(*map(np.atleast_1d, axes))
    first, second = list("abcdefghijklm"[: np.ndim(a)]), list("nopqrstuvwxyz"[: np.ndim(b)])
    for left, right in pairs:
        second[right] = first[left]
    kept = (letter for letter in first + second if (letter in first) != (letter in second))
    return _einsum(f"{''.join(first)},{''.join(second)}->{''.join(kept)}", a, b)


def _as_spelt(name: str, is_view: bool, x: Any, *args: Any, **kwargs: Any) -> Any:
    """A Formula reads this call as NumPy does."""
    holes = "".join([*(", {}" for _ in args), *(f", {key}={{}}" for key in kwargs)])
    value = op(f"np.{name}({{}}{holes})", as_value(x), *map(unwrapped, (*args, *kwargs.values())))
    return x.view(value) if is_view and isinstance(x, Array) else value


for _name in "swapaxes moveaxis expand_dims squeeze broadcast_to ravel flip".split():
    function(_name)(partial(_as_spelt, _name, True))
for _name in "roll pad tril triu take take_along_axis sort argsort repeat round around nan_to_num".split():
    function(_name)(partial(_as_spelt, _name, False))


def _shape(shape: Any) -> list[Size]:
    return list(unwrapped(tuple(shape) if isinstance(shape, Sequence | np.ndarray) else (shape,)))


function("shape")(lambda a: a.shape)
function("ndim")(lambda a: a.ndim)
function("size")(lambda a, axis=None: a.size if axis is None else a.shape[axis])
function("result_type")(
    lambda *parts: np.result_type(*(getattr(x, "dtype", x) if isinstance(x, Array) else x for x in parts))
)
function("reshape")(lambda a, shape: a.view(arrays.reshape(a.value, _shape(shape))))
function("transpose")(lambda a, axes=None: a.view(arrays.permute(a.value, axes or range(a.ndim)[::-1])))
function("tile")(lambda A, reps: arrays.tiled(as_value(A), _shape(reps)))
function("diagonal")(lambda a, offset=0, axis1=0, axis2=1: arrays.diagonal(a.value, offset, axis1, axis2))
function("trace")(lambda a, offset=0, axis1=0, axis2=1: np.diagonal(a, offset, axis1, axis2).sum(-1))
function("concatenate")(lambda parts, axis=0: op("concatenate({}, {})", tuple(as_values(list(parts))), axis))
function("stack")(lambda parts, axis=0: op("stack({}, {})", tuple(as_values(list(parts))), axis))
function("hstack")(lambda parts: FUNCTIONS["concatenate"](parts, int(np.ndim(parts[0]) > 1)))
function("vstack")(lambda parts: FUNCTIONS["concatenate"]([x if np.ndim(x) > 1 else x[None] for x in parts]))


@function("split")
def _split(ary: Any, indices_or_sections: Any, axis: int = 0) -> list[Array]:
    parts = _as_spelt("split", False, ary, indices_or_sections, axis)
    return [ary.view(op("{}[{}]", parts, at)) for at in range(len(parts.typed.items))]


@function("lib.stride_tricks.sliding_window_view")
def _sliding_windows(x: Any, window_shape: Any, axis: Any = None) -> Any:
    value = as_value(x)
    for along, taps in zip(range(x.ndim) if axis is None else np.atleast_1d(axis), _shape(window_shape), strict=True):
        value = arrays.windows(value, int(along) % x.ndim, taps)
    return x.view(value)


@function("diff")
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    for _ in range(n):
        a = np.subtract(*(a[(*[slice(None)] * (axis % a.ndim), part)] for part in (slice(1, None), slice(-1))))
    return a


@function("nonzero")
def _nonzero(a: Any) -> tuple[Array, ...]:
    return tuple(map(Array, arrays.positions(cast(as_value(a), BOOL))))


function("flatnonzero")(lambda a: _nonzero(a.ravel())[0])


def _update_at(combine: str, a: Any, indices: Any, b: Any) -> None:
    if not isinstance(a, Array):
        raise GraphError("a traced value cannot be stored in a NumPy array. Start from np.zeros.")
    a.store(arrays.updated(a.value, a.items_of(indices), cast(as_operand(b), a.value.dtype), combine))


for _name, _combine in {"add": "add", "maximum": "max", "minimum": "min"}.items():
    function(f"{_name}.at")(partial(_update_at, _combine))


@function("bincount")
def _bincount(x: Any, weights: Any = None, minlength: Any = 0) -> Value:
    length = op("max(amax(concatenate(([-1], i64({})))) + 1, {})", as_value(x), unwrapped(minlength))
    added = cast(1, I64) if weights is None else _array_of(weights, floating=True).value
    return arrays.scattered(arrays.full([length], 0, added.dtype), [as_value(x)], added, "add")


def _float_or(dtype: Any) -> Scalar:
    return recording().float if dtype is None else scalar_for(dtype)


@function("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Value:
    return arrays.full(_shape(shape), as_operand(fill_value), scalar_for(dtype) if dtype else common_type([fill_value]))


@function("full_like")
def _full_like(a: Any, fill_value: Any, dtype: Any = None, *, shape: Any = None) -> Value:
    return _full(a.shape if shape is None else shape, fill_value, dtype or a.dtype)


for _names, _fill in {"zeros empty": 0, "ones": 1}.items():
    function(_names)(partial(lambda fill, shape, dtype=None: arrays.full(_shape(shape), fill, _float_or(dtype)), _fill))
    function(_names.replace(" ", "_like ") + "_like")(
        partial(lambda fill, a, dtype=None, *, shape=None: _full_like(a, fill, dtype, shape=shape), _fill)
    )


@function("arange")
def _arange(*bounds: Any, dtype: Any = None) -> Value:
    return op(
        "arange(" + "{}, " * len(bounds) + ")", *map(unwrapped, bounds), dtype=scalar_for(dtype) if dtype else None
    )


def _against_diagonal(test: str, N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Value:
    rows, columns = (op("arange({})", unwrapped(n)) for n in (N, N if M is None else M))
    return op(f"{{}} - {{}}[:, None] {test} {{}}", columns, rows, unwrapped(k), dtype=_float_or(dtype))


function("eye")(partial(_against_diagonal, "=="))
function("tri")(partial(_against_diagonal, "<="))
function("identity")(lambda n, dtype=None: _against_diagonal("==", n, dtype=dtype))


@function("linspace")
def _linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, *, dtype: Any = None) -> Any:
    steps = np.maximum(num - int(endpoint), 1)
    return _asarray(start + Array(_arange(num)) * ((stop - start) / steps), dtype)
