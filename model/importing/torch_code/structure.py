"""Operators that make, view, join, gather and scatter."""

from collections.abc import Sequence
from typing import Any

from ikun.model.errors import GraphError
from ikun.model.importing import arrays
from ikun.model.importing.arrays import along, broadcast, cast, clamped, count, full, operand, permute, subscript
from ikun.model.importing.recording import Size, Value, op, same_size
from ikun.model.importing.recording import size as size_of
from ikun.model.importing.torch_code.table import rule, scalar_type
from ikun.model.ir.scalars import BOOL, I64, Scalar

_NO_END = 1 << 62  # PyTorch spells an open slice with the largest integer

rule("alias clone contiguous detach lift_fresh_copy _to_copy item _local_scalar_dense")(lambda x: x)
rule("prims.convert_element_type")(lambda x: x)
rule("sym_size")(lambda x, dim: x.shape[dim])
rule("sym_numel")(lambda x: count(x.shape))
rule("copy")(lambda x, src: broadcast(src, x.shape))
rule("permute")(lambda x, dims: permute(x, dims))
rule("unsqueeze")(lambda x, dim: op("expand_dims({}, {})", x, dim))
rule("flip")(
    lambda x, dims: op("flip({}, {})", x, dims[0] if len(dims) == 1 else tuple(dims)) if x.ndim and dims else x
)
rule("roll")(
    lambda x, shifts, dims: (
        op("roll({}, {}, {})", x, *(n[0] if len(n) == 1 else tuple(n) or None for n in (shifts, dims))) if x.ndim else x
    )
)
rule("tril")(lambda x, diagonal: op("tril({}, {})" if diagonal else "tril({})", x, diagonal))
rule("triu")(lambda x, diagonal: op("triu({}, {})" if diagonal else "triu({})", x, diagonal))
rule("select")(lambda x, dim, index: along(x, dim, index))
rule("select_scatter")(lambda x, src, dim, index: arrays.with_index(x, dim, index, cast(src, x.dtype)))
rule("index_select")(
    lambda x, dim, index: along(x, dim, index if index.ndim else op("{}[None]", index)) if x.ndim else x
)

rule("full")(lambda size, fill_value, result: full(size, fill_value, result))
rule("full_like")(lambda x, fill_value, result: full(x.shape, fill_value, result))
rule("fill")(lambda x, value, result: full(x.shape, value, result))
rule("empty empty_strided empty_permuted")(lambda size, result, stride=(), physical_layout=(): full(size, 0, result))
rule("scalar_tensor")(lambda x, result: full((), x, result))


@rule("arange")
def _arange(end: Any, result: Scalar, start: Any = 0, step: Any = 1) -> Value:
    if any(isinstance(bound, float) for bound in (start, end, step)):
        return op("arange({}, {}, {})", start, end, step, dtype=result)
    bounds = (start, end, step) if step != 1 else (start, end) if start != 0 else (end,)
    return op("arange(" + "{}, " * len(bounds) + ")", *bounds)


@rule("view reshape _unsafe_view")
def _view(x: Value, size: Sequence[Size] = (), shape: Sequence[Size] = (), dtype: Any = None) -> Value:
    return op("bitcast({}, {})", x, str(scalar_type(dtype))) if dtype else arrays.reshape(x, size or shape)


@rule("transpose")
def _transpose(x: Value, dim0: int, dim1: int) -> Value:
    axes = list(range(x.ndim))
    if axes:
        axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return permute(x, axes)


@rule("squeeze")
def _squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Value:
    asked = range(x.ndim) if dim is None or not x.ndim else [dim] if isinstance(dim, int) else dim
    axes = tuple(axis for axis in asked if x.shape[axis] == 1)
    return op("squeeze({}, {})", x, axes[0] if len(axes) == 1 else axes) if axes else x


@rule("expand")
def _expand(x: Value, size: Sequence[Size]) -> Value:
    return broadcast(x, [x.shape[axis] if n == -1 else n for axis, n in enumerate(size, -len(size))])


@rule("repeat")
def _repeat(x: Value, repeats: Sequence[Size]) -> Value:
    return arrays.tiled(x, repeats)


@rule("unfold")
def _unfold(x: Value, dimension: int, size: int, step: int) -> Value:
    if not x.ndim:
        return op("{}[None][:{}]", x, size)
    return arrays.windows(x, dimension, size, step)


@rule("diagonal")
def _diagonal(x: Value, offset: int, dim1: int, dim2: int) -> Value:
    return arrays.diagonal(x, offset, dim1, dim2)


def _slice_of(length: Size, start: Any, end: Any, step: int) -> slice:
    return clamped(slice(start, None if isinstance(end, int) and end >= _NO_END else end, step), length)


@rule("slice")
def _slice(x: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    return along(x, dim, _slice_of(x.shape[dim], start, end, step))


@rule("slice_scatter")
def _slice_scatter(x: Value, src: Value, dim: int, start: Any, end: Any, step: int) -> Value:
    return arrays.with_slice(x, dim, _slice_of(x.shape[dim], start, end, step), cast(src, x.dtype))


@rule("split_with_sizes")
def _split(x: Value, split_sizes: Sequence[Size], dim: int) -> list[Value]:
    parts, start = [], size_of("0")
    for length in split_sizes:
        stop = size_of("{} + {}", start, length)
        parts.append(_slice(x, dim, start, stop, 1))
        start = stop
    return parts


@rule("cat")
def _cat(tensors: Sequence[Value], dim: int, result: Scalar) -> Value:
    parts = tuple(cast(each, result) for each in tensors if each.shape != (0,))  # that shape fits any other
    return op("concatenate({}, {})", parts, dim) if len(parts) > 1 else (*parts, *tensors)[0]


@rule("stack")
def _stack(tensors: Sequence[Value], dim: int, result: Scalar) -> Value:
    return op("stack({}, {})", tuple(cast(each, result) for each in tensors), dim)


@rule("pad constant_pad_nd")
def _pad(x: Value, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Value:
    widths = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2]))[::-1]
    cut = [[-min(n, 0) if isinstance(n, int) else 0 for n in pair] for pair in widths]  # a negative width crops
    added = tuple(tuple(0 if less else n for n, less in zip(*pairs)) for pairs in zip(widths, cut))
    kept = [slice(before or None, -after or None) for before, after in cut]
    if mode == "circular":
        return op("pad({}, {}, 'wrap')", subscript(x, kept), added)
    if mode != "constant":
        x = op("pad({}, {}, {})", x, added, "edge" if mode == "replicate" else mode)
    elif x.ndim:
        x = op("pad({}, {}, constant_values={})" if value else "pad({}, {})", x, added, operand(value, x.dtype))
    return subscript(x, kept)


def _items(indices: Sequence[Value | None]) -> list[Any]:
    return [slice(None) if index is None else index for index in indices]


@rule("index _unsafe_index")
def _index(x: Value, indices: Sequence[Value | None]) -> Value:
    return subscript(x, arrays.plain_indices(x, _items(indices)))


@rule("index_put _unsafe_index_put")
def _index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool) -> Value:
    return arrays.updated(x, _items(indices), values, "add" if accumulate else "set")


@rule("masked_select")
def _masked_select(x: Value, mask: Value) -> Value:
    shape = op("where({0}, {1}, {1})", mask, x).shape
    return _index(op("ravel({})", broadcast(x, shape)), [op("ravel({})", broadcast(mask, shape))])


@rule("nonzero")
def _nonzero(x: Value) -> Value:
    return op("stack({}, 1)", tuple(arrays.positions(cast(x, BOOL))))


def _as_large_as(x: Value, model: Value, but: int | None = None) -> Value:
    """PyTorch lets the indices of a gather or a scatter cover only a corner of the other tensors."""
    sizes = enumerate(zip(x.shape, model.shape))
    return subscript(x, [slice(None if axis == but or same_size(*pair) else pair[1]) for axis, pair in sizes])


@rule("gather")
def _gather(x: Value, dim: int, index: Value) -> Value:
    if not x.ndim or not index.ndim:
        return op("ravel({})[{}]", x, index)
    return op("take_along_axis({}, {}, {})", _as_large_as(x, index, dim % x.ndim), index, dim)


def _scattered(x: Value, dim: int, index: Value, new: Any, combine: str) -> Value:
    if not x.ndim or not index.ndim:
        return arrays.reshape(_scattered(op("ravel({})", x), 0, op("ravel({})", index), new, combine), x.shape)
    counters = (subscript(op("arange({})", n), [..., *[None] * (x.ndim - 1 - a)]) for a, n in enumerate(index.shape))
    indices = [cast(index, I64) if axis == dim % x.ndim else counter for axis, counter in enumerate(counters)]
    return arrays.scattered(x, indices, _as_large_as(cast(new, x.dtype), index), combine)


rule("scatter_add")(lambda x, dim, index, src: _scattered(x, dim, index, src, "add"))
rule("scatter")(lambda x, dim, index, src: _scattered(x, dim, index, src, "set"))
rule("scatter")(lambda x, dim, index, value: _scattered(x, dim, index, operand(value, x.dtype), "set"))


@rule("scatter_reduce")
def _scatter_reduce(x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool) -> Value:
    if (combine := {"sum": "add", "amax": "max", "amin": "min"}.get(reduce)) is None:
        raise GraphError(f"a scatter can add, or take the least or the greatest, but has no '{reduce}'")
    if not include_self:
        x = _scattered(x, dim, index, 0 if combine == "add" else op("stop_gradient({})", src), "set")
    return _scattered(x, dim, index, src, combine)
