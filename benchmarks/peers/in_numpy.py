"""NumPy. It computes halves in `f32` and works in blocks where a temporary would be huge, as both are faster."""

import numpy as np

from peers import portable

f16, f32 = np.float16, np.float32


def saxpy(a, x, y):
    return a * x + y


def bias_gelu(x, b):
    v = x.astype(f32) + b.astype(f32)
    return (0.5 * v * (1 + np.tanh(0.7978845608 * (v + 0.044715 * v * v * v)))).astype(f16)


dot, cumsum, matmul = np.dot, np.cumsum, np.matmul


def linear(a, b):
    return a @ b.T


def softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    weights /= weights.sum(1, keepdims=True)
    return weights


softmax_narrow = softmax


def add_rmsnorm(x, residual, weight):
    v = x.astype(f32) + residual.astype(f32)
    return v.astype(f16), (v / np.sqrt((v * v).mean(1, keepdims=True) + 1e-6) * weight.astype(f32)).astype(f16)


def column_sum(x):
    return x.sum(0)


def recurrence(a, b):
    """Runs of 1,024 go in step, and are then joined."""
    gain, y = (np.ascontiguousarray(each.reshape(-1, 1024).T) for each in (a, b))
    for at in range(1, 1024):
        y[at] += gain[at] * y[at - 1]
        gain[at] *= gain[at - 1]
    carried = np.zeros(y.shape[1], f32)
    for run in range(1, len(carried)):
        carried[run] = gain[-1, run - 1] * carried[run - 1] + y[-1, run - 1]
    return (y + gain * carried).T.ravel()


def keep_positive(x):
    return np.compress(x > 0, x)


def histogram(x):
    return np.bincount(x, minlength=256)


def pad(x, by):
    return np.pad(x, by, "edge")


def blur(x):
    return portable.blur(pad, x)


def heat(u, steps):
    for _ in range(steps):
        u = portable.heat_step(pad, u)
    return u


def transpose(x):
    return np.ascontiguousarray(x.T)


def mandelbrot(re, im, limit):
    """Points are dropped as they escape."""
    c = (re + 1j * im[:, None]).ravel()
    z, live, counts = np.zeros_like(c), np.arange(c.size), np.full(c.size, limit, np.int32)
    for count in range(limit):
        inside = z.real * z.real + z.imag * z.imag <= 4
        counts[live[~inside]] = count
        z, c, live = z[inside], c[inside], live[inside]
        z = z * z + c
    return counts.reshape(len(im), len(re))


def nbody(x, y, z, m):
    pulls = np.empty((3, len(x)), f32)
    for first in range(0, len(x), 8):
        gaps = [axis - axis[first : first + 8, None] for axis in (x, y, z)]
        r = 1 / np.sqrt(sum(gap * gap for gap in gaps) + 0.01)
        strength = m * r * r * r
        pulls[:, first : first + 8] = [np.vecdot(strength, gap) for gap in gaps]
    return tuple(pulls)


def udot_scores(vectors, query):
    return np.einsum("md,d->m", vectors, query, dtype=np.uint32)


def particles(state, dt):
    moved = state.copy()
    moved[:, 4] -= 9.81 * dt
    for axis in range(3):
        moved[:, axis] += moved[:, axis + 3] * dt
    return moved


def nearest_centre(points, centres):
    blocks = np.array_split(points, max(len(points) // 512, 1))
    gaps = (block[:, None] - centres for block in blocks)
    return np.concatenate([np.einsum("nkd,nkd->nk", gap, gap).argmin(1) for gap in gaps])


def layer_norm(x, gain, bias):
    centred = x - x.mean(1, keepdims=True)
    centred /= np.sqrt(np.vecdot(centred, centred)[:, None] / x.shape[1] + 1e-5)
    return centred * gain + bias


def column_logsumexp(x):
    highest = x.max(0)
    return highest + np.log(np.exp(x - highest).sum(0))


def swiglu(x):
    gate, value = np.split(x, 2, 1)
    return gate / (1 + np.exp(-gate)) * value


variance, fir_filter = np.var, np.correlate


def row_cumsum(x):
    return x.cumsum(1)


def greyscale(picture):
    return picture.astype(f32) @ f32([0.299, 0.587, 0.114])


def lookup(table, keys, x):
    return table.take(keys) * x


def segment_sum(keys, x, start):
    sums = start.copy()
    np.add.at(sums, keys, x)
    return sums


def city_block(a, b):
    return np.array([abs(row - b).sum(1) for row in a])
