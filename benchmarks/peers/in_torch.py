"""PyTorch. Each function runs eagerly and under `torch.compile`, but for those listed."""

from functools import partial

import torch
from torch._higher_order_ops.associative_scan import associative_scan
from torch.nn import functional

from peers import portable

# Eagerly these need gigabytes, or cannot run; compiled, those are the same library call or are compiled already.
ONLY_COMPILED = {"recurrence", "nbody", "nearest_centre", "fir_filter", "city_block"}
ONLY_EAGER = {"histogram", "mandelbrot", "matmul"}

dot, matmul, nearest_centre = torch.dot, torch.matmul, portable.nearest_centre
nbody, particles = partial(portable.nbody, torch.rsqrt), partial(portable.particles, torch)


def saxpy(a, x, y):
    return torch.add(y, x, alpha=a)


def bias_gelu(x, b):
    return functional.gelu(x + b, approximate="tanh")


def softmax(x):
    return torch.softmax(x, 1)


softmax_narrow = softmax


def add_rmsnorm(x, residual, weight):
    total = x + residual
    return total, functional.rms_norm(total, weight.shape, weight, 1e-6)


def column_sum(x):
    return x.sum(0)


def cumsum(x):
    return torch.cumsum(x, 0)


def recurrence(a, b):
    return associative_scan(portable.then, (a, b), 0)[1]


def keep_positive(x):
    return x[x > 0]


def histogram(x):
    return torch.bincount(x, minlength=256)


def pad(x, by):
    return functional.pad(x[None], [by] * 4, mode="replicate")[0]


def blur(x):
    return portable.blur(pad, x)


def heat(u, steps):
    for _ in range(steps):
        u = portable.heat_step(pad, u)
    return u


def transpose(x):
    return x.T.contiguous()


@torch.compile(dynamic=False)
def _sixteen_rounds(state, re, im):
    for _ in range(16):
        state = portable.orbit(torch, state, re, im)
    return state


def mandelbrot(re, im, limit):
    state = tuple(re.new_zeros(len(im), len(re), dtype=dtype) for dtype in (re.dtype, re.dtype, torch.int32))
    for _ in range(limit // 16):
        state = _sixteen_rounds(state, re, im)
    return state[2]


def udot_scores(vectors, query):
    return (vectors.int() * query.int()).sum(1, dtype=torch.int32)


def layer_norm(x, gain, bias):
    return functional.layer_norm(x, gain.shape, gain, bias)


def column_logsumexp(x):
    return torch.logsumexp(x, 0)


def swiglu(x):
    gate, value = x.chunk(2, 1)
    return functional.silu(gate) * value


def variance(x):
    return x.var(correction=0)


def row_cumsum(x):
    return torch.cumsum(x, 1)


def greyscale(picture):
    red, green, blue = picture.float().unbind(2)
    return 0.299 * red + 0.587 * green + 0.114 * blue


def fir_filter(x, taps):
    return (x.unfold(0, len(taps), 1) * taps).sum(1)


def lookup(table, keys, x):
    return table[keys] * x


def segment_sum(keys, x, start):
    return start.index_add(0, keys, x)


def city_block(a, b):
    return (a[:, None] - b).abs().sum(2)


def cross_entropy(x, labels):
    return functional.cross_entropy(x, labels, reduction="none")


def batch_norm(x):
    return functional.batch_norm(x, None, None, training=True)


channel_softmax = softmax


def max_pool(x):
    return functional.max_pool2d(x, 2)


def decode_attention(query, keys, values):
    weights = torch.softmax((keys * query[:, None]).sum(2) * 0.1, 1)
    return (weights[:, :, None] * values).sum(1)


def embedding_bag(table, ids):
    return table[ids].mean(1)


def drawdown(x):
    return (torch.cummax(x, 1).values - x).amax(1)


def quantise_groups(x):
    return torch.round(x * (127 / x.abs().amax(2, keepdim=True))).to(torch.int8)


def sinkhorn(x):
    for _ in range(5):
        x = x / x.sum(1, keepdim=True)
        x = x / x.sum(0)
    return x


def picture_smoothing(x):
    p = functional.pad(x.permute(2, 0, 1)[None], [1] * 4, mode="replicate")[0].permute(1, 2, 0)
    return ((x + p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]) * 0.2).contiguous()


def warm_up(x):
    return x + 1


# The rows of reduced.py. Those of KernelBench are spelt as it spells them.

irregular_8, softmax_23, instance_norm_34 = torch.matmul, softmax, functional.instance_norm
cross_entropy_95, triplet_99 = functional.cross_entropy, functional.triplet_margin_loss
max_pool_42 = partial(functional.max_pool2d, kernel_size=4, stride=1, padding=1)
avg_pool_45 = partial(functional.avg_pool2d, kernel_size=11)


def rms_norm_36(x):
    return x / torch.sqrt((x * x).mean(1, keepdim=True) + 1e-5)


def l1_norm_38(x):
    return x / x.abs().mean(1, keepdim=True)


def sum_47(x):
    return x.sum(1)


def depthwise_82(x, f):
    return functional.conv2d(x, f[:, None], groups=len(f))


def reverse_cumsum_91(x):
    return torch.cumsum(x.flip(1), 1).flip(1)


def gated_halves(x):
    gate, value = x.float().chunk(2, 2)
    return (functional.silu(gate) * value).half()


def paired_lanes(x, t, at):
    return x.unflatten(2, (-1, 2)).flip(3).flatten(2) * t[at][:, None]


def two_bit_weights(w, v):
    fields = w.view(torch.int32)[:, :, None] >> torch.arange(0, 32, 2, dtype=torch.int32) & 3
    return ((fields.flatten(1).float() - 1) * v.float()).sum(1)


def block_quantise(x):
    blocks = x.float().unflatten(1, (-1, 128))
    scale = blocks.abs().amax(2) / 127
    return torch.round(blocks / scale[..., None]).flatten(1).to(torch.int8), scale


def norm_backward_3d(x, dy, w):
    scale = torch.rsqrt((x * x).mean(2, keepdim=True) + 1e-6)
    unit, g = x * scale, dy * w
    return (g - unit * (g * unit).mean(2, keepdim=True)) * scale, (dy * unit).sum((0, 1))


def long_logsumexp(x):
    return torch.logsumexp(x.float(), 1)


def _neighbours(x, axis):
    """Along that axis, with the edges repeated."""
    at, last = torch.arange(x.shape[axis]), x.shape[axis] - 1
    if axis < x.dim() - 1:
        return x.index_select(axis, (at - 1).clamp(min=0)), x.index_select(axis, (at + 1).clamp(max=last))
    return torch.cat([x[..., :1], x[..., :-1]], axis), torch.cat([x[..., 1:], x[..., -1:]], axis)


def edge_pipeline(x):
    def smooth(p, axis):
        return sum(_neighbours(p, axis), 2 * p)

    def thick(p, axis):
        return torch.maximum(torch.maximum(*_neighbours(p, axis)), p)

    soft = smooth(smooth(x, 0), 1)
    gx, gy = (smooth(torch.sub(*_neighbours(soft, axis)), 1 - axis) for axis in (1, 0))
    return thick(thick(torch.sqrt(gx * gx + gy * gy), 0), 1)


def colour_blur(x):
    down = sum(_neighbours(wide := x.to(torch.int16), 0), wide)
    return (sum(_neighbours(down, 1), down) // 9).to(torch.uint8)


def laplace_3d(x):
    return x + 0.1 * sum((side for axis in range(3) for side in _neighbours(x, axis)), -6 * x)


def embedding(table, ids):
    return functional.embedding(ids, table)


def embedding_backward(grad, ids, rows):
    return grad.new_zeros(rows, grad.shape[1]).index_add(0, ids, grad)


def ragged_maxima(x, ends):
    return torch.segment_reduce(x, "max", offsets=ends, unsafe=True, initial=-torch.inf)


def odd_rows(x, g):
    return functional.layer_norm(x, g.shape, g)


def channels_last(x):
    return x.half().permute(0, 2, 3, 1).contiguous()


def attention(q, k, v, is_causal=False):
    """With four axes, or PyTorch would not take its fused kernel."""
    return functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=is_causal)[0]


causal = partial(attention, is_causal=True)
