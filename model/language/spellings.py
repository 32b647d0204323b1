"""How NumPy's names and keywords map to the operators, and what to write in place of those that do not."""

import builtins
import math
from collections.abc import Mapping

from ikun.model.errors import did_you_mean


def _pairs(text: str) -> dict[str, str]:
    """From words that are `name`, or `name:meaning`."""
    return {name: meaning or name for name, _, meaning in (word.partition(":") for word in text.split())}


FOLDS = _pairs("sum prod mean var std max:amax min:amin amax amin argmax argmin any all")
"""After `np.` and as methods these fold every axis unless they are given one, whatever the bare operator does."""

NUMPY = FOLDS | _pairs("""
    add subtract:sub multiply:mul divide:truediv true_divide:truediv floor_divide:floordiv mod remainder:mod
    negative:neg abs absolute:abs fabs:abs power:pow pow minimum:min maximum:max clip sign square reciprocal
    equal:eq not_equal:ne less:lt less_equal:le greater:gt greater_equal:ge isnan isinf isfinite
    logical_and:and logical_or:or logical_xor:bit_xor logical_not:not where
    bitwise_and:bit_and bitwise_or:bit_or bitwise_xor:bit_xor bitwise_not:bit_not invert:bit_not left_shift:shl
    right_shift:shr
    exp exp2 expm1 log log2 log10 log1p logaddexp sqrt hypot sin cos tan sinh cosh tanh arcsin asin:arcsin arccos
    acos:arccos arctan atan:arctan arctan2:atan2 atan2 arctanh atanh:arctanh floor ceil trunc round:around
    arcsinh asinh:arcsinh arccosh acosh:arccosh copysign nan_to_num finfo:limits iinfo:limits linalg.norm:vector_norm
    split repeat:repeat_elements ascontiguousarray:copy around rint:round cumsum cumprod matmul einsum dot outer
    transpose:permute permute_dims:permute swapaxes moveaxis reshape ravel expand_dims squeeze broadcast_to concatenate
    concat:concatenate stack flip roll pad tril triu take take_along_axis sort argsort
    arange full zeros ones zeros_like ones_like full_like array:copy asarray:copy copy astype
    bool bool_:bool int8:i8 int16:i16 int32:i32 int64:i64 uint8:u8 uint16:u16 uint32:u32 uint64:u64 float16:f16
    bfloat16:bf16 float32:f32 float64:f64
""")
"""The operator that `np.NAME` stands for."""

METHODS = {
    name: NUMPY[name]
    for name in _pairs("""
        sum prod mean var std max min argmax argmin any all cumsum cumprod dot clip round transpose swapaxes reshape
        ravel squeeze take argsort copy astype repeat
    """)
} | {"flatten": "ravel"}
"""The operator that `x.NAME(...)` stands for. NumPy's `x.sort()` gives no value, so it is not here."""

ATTRIBUTES = ("T", "mT", "shape", "ndim", "size", "dtype")
CONSTANTS: Mapping[str, float | None] = {"pi": math.pi, "e": math.e, "inf": math.inf, "nan": math.nan, "newaxis": None}

KEYWORDS = _pairs("""
    a:x m:x array:x arr:x a_min:min a_max:max shift:by axes:axis newshape:shape shape:n fill_value:value dtype:type
    correction:ddof kernel_size:size input:x eps:epsilon indices_or_sections:sections ary:x
""")
"""Other libraries' names for a parameter, for the operators that have no parameter of that name."""

WITHOUT_EFFECT = {
    "sort": ("kind", "stable"),
    "argsort": ("kind", "stable"),
    "einsum": ("optimize",),
    "astype": ("copy",),
}
"""Keywords that choose only how NumPy gets its result."""

CAST_FIRST = frozenset(
    {"sum", "prod", "mean", "var", "std", "cumsum", "cumprod", "zeros_like", "ones_like", "full_like"}
)
TAKE_DTYPE = CAST_FIRST | {"arange", "full", "zeros", "ones", "copy"}
"""`dtype=` casts the result of these, and of some the operand too."""

DTYPE_IS_NEXT = frozenset({"full", "zeros", "ones", "copy", "zeros_like", "ones_like", "full_like"})
"""An argument after their last is the `dtype`."""

ALONG_LAST_AXIS = frozenset({"softmax", "log_softmax", "logsumexp", "variance"})
"""Functions of `std` that work along the last axis. A Formula may give them another."""

TAKE_SEQUENCE = frozenset({"concatenate", "stack"})
"""Their first argument may be a list of arrays whose shapes differ."""

RENAMED = _pairs("""
    +:add -:sub *:mul /:truediv //:floordiv %:mod **:pow ==:eq !=:ne <:lt <=:le >:gt >=:ge &:bit_and |:bit_or ^:bit_xor
    <<:shl >>:shr @:matmul ln:log range:arange float:f32 int:i32 half:f16 double:f64 cat:concatenate topk:top_k
    unsqueeze:expand_dims mm:matmul bmm:matmul conv1d:conv conv2d:conv conv3d:conv
    conv_transpose1d:conv_transpose conv_transpose2d:conv_transpose conv_transpose3d:conv_transpose max_pool1d:max_pool
    max_pool2d:max_pool max_pool3d:max_pool avg_pool1d:avg_pool avg_pool2d:avg_pool avg_pool3d:avg_pool
    detach:stop_gradient swish:silu expit:sigmoid sorted:sort empty:zeros empty_like:zeros_like
    take_along_dim:take_along_axis layernorm:layer_norm rmsnorm:rms_norm flatten:ravel
""") | {name: meaning for name, meaning in NUMPY.items() if name != meaning}
"""What people who know NumPy, PyTorch or C would call a function. Only for suggestions."""

LIBRARIES = ("numpy", "jnp", "math", "torch", "tl", "F", "nn", "jax", "cp", "mx")

_PHRASES = {
    " ".join(LIBRARIES): "Call an operator by its name alone, as in exp(x), or after np.",
    "view": 'Write x.reshape(...) for other sizes, or bitcast(x, "u32") for another type.',
    "accumulate": "Write scan(f, init, x), or cumsum(x).",
    "reduce": "Write reduce(f, init, x), or a fold such as sum(x, axis).",
    "one_hot": "Write f32(i[..., None] == arange(n)).",
    "softplus": "Write logaddexp(x, 0).",
    "leaky_relu": "Write where(x > 0, x, slope * x).",
    "approximate": "Write gelu_tanh(x).",
    "descending": "Write flip(sort(x), -1), or top_k(x, k).",
    "searchsorted digitize": "Write sum(edges < x[..., None], -1).",
    "fliplr flipud rot90": "Use flip(x, axis).",
    "tri": "Write tril(ones((n, n))).",
    "meshgrid": "Broadcast, as in a[:, None] + b.",
    "average": "Write mean(x, axis), or sum(w * x) / sum(w).",
    "isclose allclose": "Write abs(a - b) <= tolerance.",
    "shape size ndim": "Write x.shape, x.size or x.ndim.",
    "pi": "Write np.pi.",
    "to": "Write x.astype(f16).",
    "sort": "Write sort(x): nothing changes in place.",
    "median": "Sort, and take the middle: sort(x)[n // 2].",
    "partition argpartition": "Use top_k(x, k), or sort(x).",
    "linalg norm": "There is np.linalg.norm(x, axis=-1), and a product is a @ b.",
    "random": "Use random(seed, index), random_normal(seed, index) or philox(seed, counter).",
    "linspace": "Write start + step * f32(arange(n)).",
    "eye identity": "Write f32(arange(n)[:, None] == arange(n)).",
    "diag diagonal trace tensordot inner vdot vecdot kron": "Use einsum, as in einsum('ii->i', x).",
    "vstack hstack dstack column_stack append": "Write concatenate((a, b), axis) or stack((a, b), axis).",
    "tile": "Use broadcast_to, and then reshape.",
    "array_split chunk": "Write split(x, sections, axis).",
    "diff": "Write x[1:] - x[:-1].",
    "nonzero argwhere flatnonzero compress": "Use filter(f, x), or filter(f, arange(n)) for the positions.",
    "count_nonzero": "Write np.sum(x != 0).",
    "bincount": "Use histogram(x, bins).",
    "convolve correlate": "Use conv(x, weight).",
    "masked_fill nansum nanmean nanmax nanmin fmax fmin": "Use where(condition, a, b).",
    "gather": "Use take_along_axis(x, indices, axis).",
    "fmod": "Write a % b, which has the sign of b.",
    "dim": "Write axis=.",
    "keepdim": "Write keepdims=.",
    "out": "Nothing is written in place: use the result.",
    "bias": "Add the bias to the result, as in conv(x, weight) + bias[:, None, None].",
}
_INSTEAD = {name: phrase for names, phrase in _PHRASES.items() for name in names.split()}


def instead(name: str) -> str | None:
    """What to write in place of another library's name or keyword."""
    return _INSTEAD.get(name) or (f"Write {RENAMED[name]}(...)." if name in RENAMED else None)


def unsupported(name: str, is_built_in: bool) -> tuple[str, str]:
    """The message and the advice for an `np.NAME` that there is not."""
    mend = instead(name) or (f"Write {name}(...), without np." if is_built_in else None)
    near = None if mend or is_foreign(name) else did_you_mean(name, [*NUMPY, *CONSTANTS])
    mend = f"Did you mean 'np.{near}'?" if near else mend or "The page on the operators lists those that are."
    return f"np.{name:.60} is not supported", mend


def is_foreign(name: str) -> bool:
    """Whether the name means something in Python or NumPy, and so is hardly a slip for another."""
    import numpy as np

    return name in _INSTEAD or any(name in dir(library) for library in (builtins, math, np, np.ndarray))
