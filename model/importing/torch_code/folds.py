"""Reductions, scans and sorting."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from ikun.model.importing.arrays import along, cast, fold, moved
from ikun.model.importing.recording import Value, op
from ikun.model.importing.torch_code.table import rule
from ikun.model.ir.scalars import BOOL, Scalar

Axes = int | Sequence[int] | None


def _fold(name: str, x: Value, dim: Axes = None, keepdim: bool = False, more: str = "") -> Value:
    """For PyTorch, no axes are all axes."""
    return fold(name, x, None if dim in ((), []) else dim, keepdim, more)


def _in_result_type(name: str, x: Value, result: Scalar, dim: Axes = None, keepdim: bool = False) -> Value:
    return _fold(name, cast(x, result), dim, keepdim)


def _in_own_type(name: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return _fold(name, x, dim, keepdim)


def _extreme_and_index(name: str, x: Value, dim: int, keepdim: bool) -> list[Value]:
    return [fold(f"a{name}", x, dim, keepdim), fold(f"arg{name}", x, dim, keepdim)]


def _of_bools(name: str, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return fold(name, cast(x, BOOL), dim, keepdim)


def _spread(
    name: str, x: Value, dim: Axes = None, keepdim: bool = False, correction: int | None = None, unbiased: bool = True
) -> Value:
    ddof = int(unbiased) if correction is None else correction
    return _fold(name, x, dim, keepdim, f", ddof={int(ddof) if ddof == int(ddof) else ddof}" if ddof else "")


def _running(name: str, x: Value, dim: int, result: Scalar) -> Value:
    return op(f"{name}({{}}, axis={{}})", cast(x, result), dim) if x.ndim else x


for _name in ("sum", "prod", "mean"):
    rule(_name)(partial(_in_result_type, _name))
for _name in ("amax", "amin", "argmax", "argmin"):
    rule(_name)(partial(_in_own_type, _name))
for _name in ("max", "min"):
    rule(_name)(partial(_extreme_and_index, _name))
    rule(_name)(partial(_in_own_type, f"a{_name}"))
for _name in ("any", "all"):
    rule(_name)(partial(_of_bools, _name))
for _name in ("var", "std"):
    rule(_name)(partial(_spread, _name))
for _name in ("cumsum", "cumprod"):
    rule(_name)(partial(_running, _name))


@rule("var_mean")
def _var_mean(
    x: Value, dim: Axes = None, keepdim: bool = False, correction: int | None = None, unbiased: bool = True
) -> list[Value]:
    return [_spread("var", x, dim, keepdim, correction, unbiased), _fold("mean", x, dim, keepdim)]


@rule("linalg_vector_norm")
def _vector_norm(x: Value, ord: float, dim: Axes, keepdim: bool, result: Scalar) -> Value:
    x = cast(x, result)
    if math.isinf(ord):
        return _fold("amax" if ord > 0 else "amin", op("abs({})", x), dim, keepdim)
    if ord in (0, 1):
        return _fold("sum", op("abs({})" if ord else "{} != 0", x, dtype=result), dim, keepdim)
    if ord == 2:
        return _fold("vector_norm", x, dim, keepdim)
    return op("{} ** (1 / {})", _fold("sum", op("abs({}) ** {}", x, ord), dim, keepdim), ord)


def _along_last(text: str, x: Value, dim: int, *others: Any) -> Value:
    """For the functions of the language that work along the last axis."""
    if not x.ndim:
        return op("{}[0]", op(text, op("{}[None]", x), *others))
    return moved(op(text, moved(x, dim, -1), *others), -1, dim)


def _softmax(name: str, x: Value, dim: int, result: Scalar) -> Value:
    if not x.ndim:
        return op(f"{name}({{}}[None])[0]", cast(x, result))
    text = f"{name}({{}})" if dim % x.ndim == x.ndim - 1 else f"{name}({{}}, axis={{}})"
    return op(text, cast(x, result), dim, hint="weights" if name == "softmax" else "log_weights")


for _name in ("softmax", "log_softmax"):
    rule(f"{_name} _{_name}")(partial(_softmax, _name))


@rule("logsumexp")
def _logsumexp(x: Value, dim: Sequence[int], keepdim: bool, result: Scalar) -> Value:
    x = cast(x, result)
    axes = sorted({axis % x.ndim for axis in dim or range(x.ndim)}) if x.ndim else []
    for axis in reversed(axes):
        x = op("logsumexp({})", moved(x, axis, -1))
    return op("expand_dims({}, {})", x, axes[0] if len(axes) == 1 else tuple(axes)) if keepdim and axes else x


@rule("logcumsumexp _logcumsumexp")
def _logcumsumexp(x: Value, dim: int) -> Value:
    return moved(op("scan(logaddexp, -inf, {}, associative=True)", moved(x, dim, 0)), 0, dim) if x.ndim else x


@rule("sort")
def _sort(x: Value, dim: int, descending: bool) -> list[Value]:
    if not descending:
        return [_along_last(f"{name}({{}})", x, dim) for name in ("sort", "argsort")]
    return _topk(x, x.shape[dim] if x.ndim else 1, dim, True)


@rule("kthvalue")
def _kthvalue(x: Value, k: int, dim: int, keepdim: bool) -> list[Value]:
    return [
        along(part, dim, slice(k - 1, k) if keepdim else k - 1) if x.ndim else part for part in _sort(x, dim, False)
    ]


@rule("topk")
def _topk(x: Value, k: Any, dim: int, largest: bool) -> list[Value]:
    texts = ("top_k({}, {})[0]", "top_k({}, {})[1]") if largest else ("sort({})[..., :{}]", "argsort({})[..., :{}]")
    return [_along_last(text, x, dim, k) for text in texts]
