"""Operators that work element by element, with PyTorch's type promotion written out as casts."""

import math
from typing import Any

import torch

from ikun.model.errors import GraphError
from ikun.model.importing.arrays import cast, count, elementwise, operand, reshape
from ikun.model.importing.recording import Size, Value, op, recording
from ikun.model.importing.torch_code.table import rule, scalar_type, template, torch_type
from ikun.model.ir.scalars import BOOL, F32, Scalar

_STREAM_BITS = 48  # of an element's index; the bits above tell one random operator from another


def _in_promoted_type(text: str, operands: list[Any], result: Scalar) -> Value:
    stand_ins = (
        torch.empty([1] * min(each.ndim, 1), dtype=torch_type(each.dtype)) if isinstance(each, Value) else each
        for each in (operands[0], operands[-1])
    )
    return elementwise(text, operands, scalar_type(torch.result_type(*stand_ins)), result)


def _on_bools(text: str, operands: list[Any], result: Scalar) -> Value:
    return elementwise(text, operands, BOOL, result)


def _on_floats(text: str, operands: list[Any], result: Scalar) -> Value:
    return elementwise(text, operands, result) if result.is_float else operands[0]


for _name in "abs exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan sinh cosh tanh erf sigmoid".split():
    template(_name, f"{_name}({{x}})", elementwise)
for _name in ("floor", "ceil", "round", "trunc"):
    template(_name, f"{_name}({{x}})", _on_floats)
for _names, _text in {
    "neg": "-{x}",
    "sign sgn": "sign({x})",
    "reciprocal": "1 / {x}",
    "asin": "arcsin({x})",
    "acos": "arccos({x})",
    "atan": "arctan({x})",
    "asinh": "arcsinh({x})",
    "acosh": "arccosh({x})",
    "copysign": "copysign({x}, {other})",
    "atanh": "arctanh({x})",
    "fmax": "where(isnan({other}) | ({x} > {other}), {x}, {other})",
    "fmin": "where(isnan({other}) | ({x} < {other}), {x}, {other})",
    "atan2": "atan2({x}, {other})",
    "hypot": "hypot({x}, {other})",
    "logaddexp": "logaddexp({x}, {other})",
    "remainder": "{x} % {other}",
    "fmod": "sign({x}) * (abs({x}) % abs({other}))",
    "floor_divide": "{x} // {other}",
    "maximum max": "max({x}, {other})",
    "minimum min": "min({x}, {other})",
    "bitwise_not": "~{x}",
    "bitwise_and __and__": "{x} & {other}",
    "bitwise_or __or__": "{x} | {other}",
    "bitwise_xor __xor__": "{x} ^ {other}",
    "bitwise_left_shift __lshift__": "{x} << {other}",
    "bitwise_right_shift __rshift__": "{x} >> {other}",
    "relu": "relu({x})",
    "silu": "silu({x})",
    "leaky_relu": "where({x} > 0, {x}, {x} * {negative_slope})",
    "hardtanh": "clip({x}, {min_val}, {max_val})",
    "hardsigmoid": "clip({x} + 3, 0, 6) / 6",
    "hardswish": "{x} * clip({x} + 3, 0, 6) / 6",
    "mish": "{x} * tanh(log1p(exp(min({x}, 20))))",  # the tanh is 1 from there on, and the exp would overflow
}.items():
    template(_names, _text, elementwise)
for _name, _sign in {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}.items():
    template(_name, f"{{x}} {_sign} {{other}}", _in_promoted_type)
for _name, _sign in {"logical_and": "&", "logical_or": "|", "logical_xor": "^"}.items():
    template(_name, f"{{x}} {_sign} {{other}}", _on_bools)
template("logical_not", "~{x}", _on_bools)
for _name in ("isnan", "isinf", "isfinite"):
    template(_name, f"{_name}({{x}})", _in_promoted_type)


@rule("mul")
def times(x: Any, other: Any, result: Scalar) -> Any:
    return x if other == 1 else elementwise("{} & {}" if result is BOOL else "{} * {}", [x, other], result)


@rule("pow")
def _pow(x: Any, exponent: Any, result: Scalar) -> Value:
    if exponent in (0.5, -0.5):
        return elementwise("sqrt({})" if exponent > 0 else "rsqrt({})", [x], result)
    is_whole = isinstance(exponent, float) and exponent.is_integer() and abs(exponent) < 100
    return elementwise("{} ** {}", [x, int(exponent) if is_whole else exponent], result)


@rule("add")
def _add(x: Any, other: Any, result: Scalar, alpha: Any = 1) -> Value:
    return elementwise("{} | {}" if result is BOOL else "{} + {}", [x, times(other, alpha, result)], result)


@rule("sub")
def _sub(x: Any, other: Any, result: Scalar, alpha: Any = 1) -> Value:
    return elementwise("{} - {}", [x, times(other, alpha, result)], result)


@rule("div")
def _div(x: Any, other: Any, result: Scalar, rounding_mode: str | None = None) -> Any:
    truncated = "trunc({} / {})" if result.is_float else "div({}, {})"
    text = {None: "{} / {}", "floor": "{} // {}", "trunc": truncated}[rounding_mode]
    return x if other == 1 and not rounding_mode else elementwise(text, [x, other], result)


@rule("clamp clamp_min clamp_max")
def _clamp(x: Value, result: Scalar, min: Any = None, max: Any = None) -> Value:
    text = "clip({}" + ", min={}" * (min is not None) + ", max={}" * (max is not None) + ")"
    return elementwise(text, [each for each in (x, min, max) if each is not None], result)


@rule("gelu")
def _gelu(x: Value, approximate: str) -> Value:
    return op("gelu_tanh({})" if approximate == "tanh" else "gelu({})", x)


@rule("softplus")
def _softplus(x: Value, beta: Any, threshold: Any, result: Scalar) -> Value:
    scaled = times(x, beta, result)
    soft = _div(op("log1p(exp({}))", scaled), beta, result)
    return elementwise("where({} > {}, {}, {})", [scaled, threshold, x, soft], result)


@rule("where")
def _where(x: Value, self: Any, other: Any, result: Scalar) -> Value:
    return op("where({}, {}, {})", x, operand(self, result), operand(other, result), dtype=result)


@rule("masked_fill")
def _masked_fill(x: Value, mask: Value, value: Any, result: Scalar) -> Value:
    return _where(mask, value, x, result)


def _random(function: str, shape: tuple[Size, ...]) -> Value:
    current = recording()
    seed = current.input(current.seed_name, "i64", frame=(), comment="Give each call a new seed.")
    index = reshape(op("arange({})", count(shape)), shape)
    if current.random_streams:
        index = op(f"{{}} + ({{}} << {_STREAM_BITS})", index, current.random_streams)
    current.random_streams += 1
    return op(f"{function}({{}}, {{}})", seed, index, hint="noise")


rule("rand")(lambda size: _random("random", tuple(size)))
rule("randn")(lambda size: _random("random_normal", tuple(size)))
rule("rand_like")(lambda x: _random("random", x.shape))
rule("randn_like")(lambda x: _random("random_normal", x.shape))


rule("prims.uniform")(
    lambda x, low, high, stride: elementwise("{1} + {0} * ({2} - {1})", [_random("random", tuple(x)), low, high], F32)
)
rule("normal_functional")(
    lambda x, mean, std: elementwise("{} * {} + {}", [_random("random_normal", x.shape), std, mean], F32)
)


@rule("bernoulli")
def _bernoulli(x: Value, p: float | None = None) -> Value:
    return elementwise("{} < {}", [_random("random", x.shape), x if p is None else p], F32, BOOL)


@rule("dropout")
def dropout(x: Value, p: Any, train: bool | None) -> Value:
    if train is False or p == 0:
        return x
    if isinstance(p, Value):
        raise GraphError("the probability of dropout must be a number")
    kept = op("{} >= {}", _random("random", x.shape), p, hint="kept")
    return op("{} * {}", times(x, 0 if math.isclose(p, 1) else 1 / (1 - p), x.dtype), cast(kept, x.dtype))


@rule("native_dropout")
def _native_dropout(x: Value, p: Any, train: bool | None) -> list[Value | None]:
    return [dropout(x, p, train), None]
