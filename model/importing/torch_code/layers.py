"""The layers of `torch.nn`: products, convolutions, pools, norms and attention."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from ikun.model.errors import GraphError
from ikun.model.importing.arrays import (
    along,
    cast,
    count,
    elementwise,
    fold,
    operand,
    permute,
    reshape,
    subscript,
    widened,
)
from ikun.model.importing.recording import Size, Value, op, size
from ikun.model.importing.torch_code.pointwise import dropout, times
from ikun.model.importing.torch_code.table import rule
from ikun.model.ir.scalars import BOOL, Scalar

Numbers = Sequence[int]


def _keywords(**options: tuple[Any, Any]) -> str:
    """Each of `name=(value, default)` that differs from its default. Numbers that are all equal are written once."""
    text = ""
    for name, (value, default) in options.items():
        if isinstance(value, list | tuple):
            if not all(isinstance(number, int) for number in value):
                raise GraphError(f"the {name} must be a number, and cannot follow a size")
            value = value[0] if len(set(value)) == 1 else tuple(value)
        text += "" if value in (default, ()) else f", {name}={value!r}"
    return text


def _for_channels(vector: Value, axes_after: int) -> Value:
    return subscript(vector, [slice(None), *[None] * axes_after])


def _plus(x: Value, bias: Value | None, axes_after: int = 0) -> Value:
    return (
        x
        if bias is None
        else elementwise("{} + {}", [x, _for_channels(bias, axes_after) if axes_after else bias], x.dtype)
    )


@rule("matmul mm bmm mv dot")
def _matmul(x: Value, other: Any = None, mat2: Any = None, vec: Any = None, tensor: Any = None) -> Value:
    return op("{} @ {}", x, other or mat2 or vec or tensor, hint="product")


@rule("linear")
def _linear(x: Value, weight: Value, bias: Value | None) -> Value:
    return _plus(op("{} @ {}", x, permute(weight, range(weight.ndim)[::-1])), bias)


@rule("bilinear")
def _bilinear(x: Value, input2: Value, weight: Value, bias: Value | None) -> Value:
    return _plus(op("einsum('...i,oij,...j->...o', {}, {}, {})", x, weight, input2), bias)


@rule("einsum")
def _einsum(x: str, tensors: Sequence[Value], result: Scalar) -> Value:
    return op("einsum({}" + ", {}" * len(tensors) + ")", x, *(cast(each, result) for each in tensors), hint="product")


def _conv(
    name: str, x: Value, weight: Value, bias: Value | None, stride: Numbers, padding: Numbers | str, dilation: Numbers,
    groups: int, output_padding: Numbers = (0,), transposed: bool = False,
) -> Value:  # fmt: skip
    name = "conv_transpose" if transposed else name
    options = _keywords(
        stride=(stride, 1),
        padding=(padding, 0),
        output_padding=(output_padding if name == "conv_transpose" else 0, 0),
        dilation=(dilation, 1),
        groups=(groups, 1),
    )
    return _plus(op(f"{name}({{}}, {{}}{options})", x, weight), bias, weight.ndim - 2)


rule("conv1d conv2d conv3d convolution")(partial(_conv, "conv"))
rule("conv_transpose1d conv_transpose2d conv_transpose3d")(partial(_conv, "conv_transpose"))


def _window(x: Value, axes: int, kernel_size: Numbers) -> int | tuple[int, ...]:
    sizes = tuple(kernel_size) * (axes // len(kernel_size))
    return sizes[0] if len(set(sizes)) == 1 and x.ndim == axes + 2 else sizes


def _max_pool(
    axes: int, x: Value, kernel_size: Numbers, stride: Numbers, padding: Numbers, dilation: Numbers, ceil_mode: bool
) -> Value:
    options = _keywords(
        stride=(() if stride == kernel_size else stride, None),
        padding=(padding, 0),
        dilation=(dilation, 1),
        ceil_mode=(ceil_mode, False),
    )
    return op(f"max_pool({{}}, {{}}{options})", x, _window(x, axes, kernel_size), hint="pooled")


def _avg_pool(
    axes: int, x: Value, kernel_size: Numbers, stride: Numbers, padding: Numbers, ceil_mode: bool,
    count_include_pad: bool,
) -> Value:  # fmt: skip
    options = _keywords(
        stride=(() if stride == kernel_size else stride, None),
        padding=(padding, 0),
        ceil_mode=(ceil_mode, False),
        count_include_pad=(count_include_pad, True),
    )
    return op(f"avg_pool({{}}, {{}}{options})", x, _window(x, axes, kernel_size), hint="pooled")


def _adaptive_pool(is_max: bool, axes: int, x: Value, output_size: Sequence[Size]) -> Any:
    counts = dict(enumerate(tuple(output_size) * (axes // len(output_size)), -axes))
    if whole := [axis for axis, places in counts.items() if places == 1]:
        x = fold("amax" if is_max else "mean", x, whole, True)
    for axis, places in counts.items():
        x = x if places == 1 else _adaptive_axis(is_max, x, axis, places)
    return [x, None] if is_max else x


def _adaptive_axis(is_max: bool, x: Value, axis: int, places: Size) -> Value:
    """Window `i` runs from `i * length / places` to `(i + 1) * length / places`, each rounded outwards."""
    length, after = x.shape[axis], [None] * (-1 - axis)
    if size("{} - {}", length, places) == 0:
        return x
    if isinstance(length, int) and isinstance(places, int) and length % places == 0:
        windows = reshape(x, [*x.shape[:axis], places, length // places, *x.shape[x.ndim + axis + 1 :]])
        return fold("amax" if is_max else "mean", windows, axis)
    start = op("arange({0}) * {1} // {0}", places, length, hint="start")
    stop = op("((arange({0}) + 1) * {1} - 1) // {0} + 1", places, length, hint="stop")
    taps = op("{}[:, None] + arange({})", start, size("{} // {} + 2", length, places), hint="taps")
    inside = subscript(op("{} < {}[:, None]", taps, stop, hint="inside"), [..., *after])
    windows = along(x, axis, op("min({}, {} - 1)", taps, length))
    if is_max:
        return fold("amax", op("where({}, {}, -inf)", inside, windows), axis)
    total = fold("sum", op("where({}, {}, 0)", inside, windows), axis)
    return op("{} / {}", total, cast(subscript(op("{} - {}", stop, start), [..., *after]), x.dtype), hint="pooled")


for _axes in (1, 2, 3):
    rule(f"max_pool{_axes}d")(partial(_max_pool, _axes))
    rule(f"avg_pool{_axes}d")(partial(_avg_pool, _axes))
    rule(f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d")(partial(_adaptive_pool, False, _axes))
    rule(f"adaptive_max_pool{_axes}d")(partial(_adaptive_pool, True, _axes))


def _rows(x: Value | None, axes: int, default: int = 0) -> Any:
    """With its last `axes` axes as one. A missing weight or bias is `default`."""
    if x is None:
        return default
    return x if axes == 1 else reshape(x, [*x.shape[: x.ndim - axes], count(x.shape[x.ndim - axes :])])


@rule("layer_norm")
def _layer_norm(x: Value, normalized_shape: Numbers, weight: Value | None, bias: Value | None, eps: Any) -> Value:
    axes = len(normalized_shape)
    scale, shift = (operand(_rows(each, axes, default), x.dtype) for each, default in ((weight, 1), (bias, 0)))
    return reshape(op("layer_norm({}, {}, {}, {})", _rows(x, axes), scale, shift, eps, hint="normed"), x.shape)


@rule("rms_norm")
def _rms_norm(x: Value, normalized_shape: Numbers, weight: Value | None, eps: Any) -> Value:
    axes, working = len(normalized_shape), x.dtype.working.format
    assert working
    scale, eps = operand(_rows(weight, axes, 1), x.dtype), 2.0**-working.fraction_bits if eps is None else eps
    return reshape(op("rms_norm({}, {}, {})", _rows(x, axes), scale, eps, hint="normed"), x.shape)


def _affine(x: Value, weight: Value | None, bias: Value | None) -> Value:
    if weight is not None:
        x = elementwise("{} * {}", [x, _for_channels(weight, x.ndim - 2)], x.dtype)
    return _plus(x, bias, x.ndim - 2)


def _normed_from_third_axis(x: Value, eps: Any) -> Value:
    """Several axes are not flattened for `layer_norm`, since finding their indices again takes divisions."""
    if x.ndim == 3:
        return op("layer_norm({}, 1, 0, {})", x, eps, hint="normed")
    x, axes = widened(x), range(2, x.ndim)
    deviation = op("{} - {}", x, fold("mean", x, axes, True), hint="deviation")
    variance = fold("mean", op("{0} * {0}", deviation), axes, True)
    variance.step.hint = "variance"
    return op("{} * rsqrt({} + {})", deviation, variance, operand(eps, x.dtype), hint="normed")


@rule("group_norm")
def _group_norm(x: Value, num_groups: int, weight: Value | None, bias: Value | None, eps: Any) -> Value:
    groups = reshape(x, [x.shape[0], num_groups, size("{} // {}", x.shape[1], num_groups), *x.shape[2:]])
    groups.step.hint = "groups"
    return _affine(reshape(_normed_from_third_axis(groups, eps), x.shape), weight, bias)


@rule("instance_norm")
def _instance_norm(
    x: Value, weight: Value | None, bias: Value | None, use_input_stats: bool, momentum: float, eps: Any
) -> Value:
    """With running statistics, PyTorch decomposes it into a batch norm."""
    return _affine(_normed_from_third_axis(x, eps), weight, bias)


@rule("_native_batch_norm_legit _native_batch_norm_legit_functional _native_batch_norm_legit_no_training")
def _batch_norm(
    x: Value, weight: Value | None, bias: Value | None, momentum: Any, eps: Any, training: bool = False,
    running_mean: Any = None, running_var: Any = None,
) -> list[Value | None]:  # fmt: skip
    x, axes, kept = widened(x), (0, *range(2, x.ndim)), [running_mean, running_var]
    if training:
        mean, variance = fold("mean", x, axes), fold("var", x, axes)
        if running_mean is not None:
            number = cast(count([x.shape[axis] for axis in axes]), x.dtype)
            unbiased = op("{0} * {1} / ({1} - 1)", variance, number, hint="unbiased")
            number.step.hint = "count"
            steps = (elementwise("{} * ({} - {})", [momentum, *pair], x.dtype) for pair in zip((mean, unbiased), kept))
            text = "stop_gradient({} + where({} > 0, {}, 0))"  # an empty batch changes nothing
            kept = [elementwise(text, [old, number, step], x.dtype) for old, step in zip(kept, steps)]
    else:
        mean, variance = (op("stop_gradient({})", cast(each, x.dtype)) for each in kept)
    mean.step.hint, variance.step.hint = "average", "variance"
    scale = elementwise("rsqrt({} + {})", [variance, eps], x.dtype)
    scale = scale if weight is None else elementwise("{} * {}", [scale, weight], x.dtype)
    scale.step.hint = "scale"
    normed = op("({} - {}) * {}", x, *(_for_channels(each, x.ndim - 2) for each in (mean, scale)))
    return [_plus(normed, bias, x.ndim - 2), None, None, *kept]


@rule("embedding")
def _embedding(x: Value, indices: Value, padding_idx: int) -> Value:
    rows = op("{}[{}]", x, indices)
    if padding_idx < 0:
        return rows
    return op("where(({0} == {1})[..., None], stop_gradient({2}), {2})", indices, padding_idx, rows)


@rule("scaled_dot_product_attention")
def _attention(
    x: Value, key: Value, value: Value, attn_mask: Value | None, dropout_p: float, is_causal: bool, scale: Any,
    enable_gqa: bool,
) -> Value:  # fmt: skip
    if enable_gqa:
        shared = (op("arange({0}) // ({0} // {1})", x.shape[-3], each.shape[-3]) for each in (key, value))
        key, value = (along(each, -3, heads) for each, heads in zip((key, value), shared))
    scores = widened(op("{} @ {}.mT", x, key))
    scale = op("rsqrt({})", cast(x.shape[-1], scores.dtype)) if scale is None else scale
    scores, attends = times(scores, scale, scores.dtype), None
    scores.step.hint = "scores"
    if is_causal:
        past = op("arange({}) <= arange({})[:, None]", key.shape[-2], x.shape[-2], hint="past")
        scores = op("where({}, {}, -inf)", past, scores, hint="masked")
    if attn_mask is not None:
        # A query that may see no key gives zeros. Lifting its mask keeps NaN out of the softmax and its gradient.
        is_bool = attn_mask.dtype is BOOL
        attends = fold("any", attn_mask if is_bool else op("{} != -inf", attn_mask), -1, True)
        attends.step.hint = "attends"
        text = "where({0} | ~{1}, {2}, -inf)" if is_bool else "{2} + where({1}, {0}, 0)"
        scores = op(text, attn_mask if is_bool else cast(attn_mask, scores.dtype), attends, scores, hint="masked")
    weights = cast(dropout(op("softmax({})", scores, hint="weights"), dropout_p, True), x.dtype)
    mixed = op("{} @ {}", weights, value, hint="mixed")
    return mixed if attends is None else op("where({}, {}, 0)", attends, mixed)
