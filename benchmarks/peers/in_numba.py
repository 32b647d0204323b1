"""Numba, in parallel and with fast maths. It has no halves, so those are read and written as their bits."""

import numba
import numpy as np
from llvmlite import ir
from numba import prange
from numba.extending import intrinsic

f32 = np.float32
parallel = numba.njit(parallel=True, fastmath=True, error_model="numpy")
inline = numba.njit(inline="always", fastmath=True, error_model="numpy")
PARTS = numba.get_num_threads()


@intrinsic
def widen(context, bits):
    def generate(context, builder, signature, args):
        return builder.fpext(builder.bitcast(args[0], ir.HalfType()), ir.FloatType())

    return numba.float32(numba.uint16), generate


@intrinsic
def narrow(context, value):
    def generate(context, builder, signature, args):
        return builder.bitcast(builder.fptrunc(args[0], ir.HalfType()), ir.IntType(16))

    return numba.uint16(numba.float32), generate


def on_halves(kernel):
    def call(*arrays):
        results = kernel(*(array.view(np.uint16) for array in arrays))
        return tuple(result.view(np.float16) for result in results)

    return call


@inline
def run_of(part, count):
    return np.uint64(part * count // PARTS), np.uint64((part + 1) * count // PARTS)


@parallel
def saxpy(a, x, y):
    return f32(a) * x + y


@on_halves
@parallel
def bias_gelu(x, b):
    out = np.empty_like(x)
    for i in prange(x.shape[0]):
        for j in range(x.shape[1]):
            v = widen(x[i, j]) + widen(b[j])
            out[i, j] = narrow(v / (f32(1) + np.exp(f32(-2 * 0.7978845608) * (v + f32(0.044715) * v * v * v))))
    return (out,)


@parallel
def dot(x, y):
    total = f32(0)
    for i in prange(len(x)):
        total += x[i] * y[i]
    return total


@parallel
def softmax(x):
    out = np.empty_like(x)
    for i in prange(x.shape[0]):
        highest, total = x[i, 0], f32(0)
        for j in range(x.shape[1]):
            highest = max(highest, x[i, j])
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - highest)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] /= total
    return out


softmax_narrow = softmax


@on_halves
@parallel
def add_rmsnorm(x, residual, weight):
    h, out = np.empty_like(x), np.empty_like(x)
    for i in prange(x.shape[0]):
        total = f32(0)
        for j in range(x.shape[1]):
            v = widen(x[i, j]) + widen(residual[i, j])
            h[i, j] = narrow(v)
            total += v * v
        scale = f32(1 / np.sqrt(total / x.shape[1] + 1e-6))
        for j in range(x.shape[1]):
            out[i, j] = narrow(widen(h[i, j]) * scale * widen(weight[j]))
    return h, out


@parallel
def column_sum(x):
    totals = np.zeros((PARTS, x.shape[1]), f32)
    for part in prange(PARTS):
        for i in range(*run_of(part, len(x))):
            for j in range(x.shape[1]):
                totals[part, j] += x[i, j]
    return totals.sum(0)


@parallel
def cumsum(x):
    out, totals = np.empty_like(x), np.zeros(PARTS, f32)
    for part in prange(PARTS):
        total = f32(0)
        for i in range(*run_of(part, len(x))):
            total += x[i]
        totals[part] = total
    for part in prange(PARTS):
        total = f32(0)
        for earlier in range(part):
            total += totals[earlier]
        for i in range(*run_of(part, len(x))):
            total += x[i]
            out[i] = total
    return out


@parallel
def recurrence(a, b):
    out, gains, ends = np.empty_like(b), np.empty(PARTS, f32), np.empty(PARTS, f32)
    for part in prange(PARTS):
        gain, y = f32(1), f32(0)
        for i in range(*run_of(part, len(a))):
            gain, y = gain * a[i], y * a[i] + b[i]
        gains[part], ends[part] = gain, y
    for part in prange(PARTS):
        y = f32(0)
        for earlier in range(part):
            y = y * gains[earlier] + ends[earlier]
        for i in range(*run_of(part, len(a))):
            out[i] = y = y * a[i] + b[i]
    return out


@parallel
def keep_positive(x):
    counts = np.zeros(PARTS + 1, np.int64)
    for part in prange(PARTS):
        count = 0
        for i in range(*run_of(part, len(x))):
            count += x[i] > 0
        counts[part + 1] = count
    starts = np.cumsum(counts)
    out = np.empty(starts[-1], f32)
    for part in prange(PARTS):
        at, end = np.uint64(starts[part]), np.uint64(starts[part + 1])
        for i in range(*run_of(part, len(x))):
            if at < end:
                out[at] = x[i]
            at += np.uint64(x[i] > 0)
    return out


@parallel
def histogram(x):
    bins = np.zeros((PARTS, 256), np.int32)
    for part in prange(PARTS):
        for i in range(*run_of(part, len(x))):
            bins[part, x[i]] += 1
    return bins.sum(0)


@inline
def five_taps(a, b, c, d, e):
    return f32(0.0625) * (a + e) + f32(0.25) * (b + d) + f32(0.375) * c


@parallel
def blur(x):
    h, w = x.shape
    out = np.empty_like(x)
    for part in prange(PARTS):
        line = np.empty(w + 4, f32)
        for i in range(part * h // PARTS, (part + 1) * h // PARTS):
            a, b, c, d, e = x[max(i - 2, 0)], x[max(i - 1, 0)], x[i], x[min(i + 1, h - 1)], x[min(i + 2, h - 1)]
            for j in range(w):
                line[j + 2] = five_taps(a[j], b[j], c[j], d[j], e[j])
            line[0] = line[1] = line[2]
            line[w + 3] = line[w + 2] = line[w + 1]
            for j in range(w):
                out[i, j] = five_taps(line[j], line[j + 1], line[j + 2], line[j + 3], line[j + 4])
    return out


@inline
def diffused(middle, around):
    return middle + f32(0.2) * (around - f32(4) * middle)


@parallel
def heat_step(u, out):
    h, w = u.shape
    for row in prange(h):
        i = np.int64(row)
        up, own, down = u[max(i - 1, 0)], u[i], u[min(i + 1, h - 1)]
        for j in range(w - 2):
            out[i, j + 1] = diffused(own[j + 1], up[j + 1] + down[j + 1] + own[j] + own[j + 2])
        out[i, 0] = diffused(own[0], up[0] + down[0] + own[0] + own[1])
        out[i, -1] = diffused(own[-1], up[-1] + down[-1] + own[-2] + own[-1])


def heat(u, steps):
    buffers = np.empty_like(u), np.empty_like(u)
    for step in range(steps):
        heat_step(u, buffers[step % 2])
        u = buffers[step % 2]
    return u


@parallel
def transpose(x):
    h, w = x.shape
    out = np.empty((w, h), f32)
    for band in prange((w + 31) // 32):
        for top in range(0, h, 32):
            for j in range(band * 32, min(band * 32 + 32, w)):
                for i in range(top, min(top + 32, h)):
                    out[j, i] = x[i, j]
    return out


@parallel
def mandelbrot(re, im, limit):
    out = np.empty((len(im), len(re)), np.int32)
    for i in prange(len(im)):
        for j in range(len(re)):
            x, y, count = f32(0), f32(0), 0
            while count < limit and x * x + y * y <= f32(4):
                x, y, count = x * x - y * y + re[j], f32(2) * x * y + im[i], count + 1
            out[i, j] = count
    return out


@parallel
def nbody(x, y, z, m):
    ax, ay, az = np.empty_like(x), np.empty_like(x), np.empty_like(x)
    for i in prange(len(x)):
        sx, sy, sz = f32(0), f32(0), f32(0)
        for j in range(len(x)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            r = f32(1) / np.sqrt(dx * dx + dy * dy + dz * dz + f32(0.01))
            s = m[j] * r * r * r
            sx, sy, sz = sx + s * dx, sy + s * dy, sz + s * dz
        ax[i], ay[i], az[i] = sx, sy, sz
    return ax, ay, az


@parallel
def udot_scores(vectors, query):
    out = np.empty(len(vectors), np.uint32)
    for i in prange(len(vectors)):
        total = np.uint32(0)
        for j in range(len(query)):
            total = np.uint32(total + np.uint32(vectors[i, j]) * np.uint32(query[j]))
        out[i] = total
    return out


@parallel
def particles(state, dt):
    out, dt = np.empty_like(state), f32(dt)
    for i in prange(len(state)):
        vx, vy, vz = state[i, 3], state[i, 4] - f32(9.81) * dt, state[i, 5]
        out[i, 0], out[i, 1], out[i, 2] = state[i, 0] + vx * dt, state[i, 1] + vy * dt, state[i, 2] + vz * dt
        out[i, 3], out[i, 4], out[i, 5] = vx, vy, vz
    return out


@parallel
def nearest_centre(points, centres):
    out = np.empty(len(points), np.int32)
    for i in prange(len(points)):
        least, nearest = f32(3e38), 0
        for k in range(len(centres)):
            distance = f32(0)
            for d in range(8):
                distance += (points[i, d] - centres[k, d]) ** 2
            if distance < least:
                least, nearest = distance, k
        out[i] = nearest
    return out


@parallel
def matmul(a, b):
    """Loops, since `np.dot` would only call the BLAS that the NumPy column already times."""
    out = np.zeros((len(a), b.shape[1]), f32)
    for i in prange(len(a)):
        for k in range(len(b)):
            for j in range(b.shape[1]):
                out[i, j] += a[i, k] * b[k, j]
    return out


@parallel
def layer_norm(x, gain, bias):
    out = np.empty_like(x)
    for i in prange(len(x)):
        mean, squares = f32(0), f32(0)
        for j in range(len(gain)):
            mean += x[i, j]
        mean /= f32(len(gain))
        for j in range(len(gain)):
            squares += (x[i, j] - mean) ** 2
        scale = f32(1 / np.sqrt(squares / len(gain) + 1e-5))
        for j in range(len(gain)):
            out[i, j] = (x[i, j] - mean) * scale * gain[j] + bias[j]
    return out


@parallel
def column_logsumexp(x):
    highest, totals = x[0].copy(), np.zeros(x.shape[1], f32)
    for part in prange(PARTS):
        for i in range(len(x)):
            for j in range(*run_of(part, x.shape[1])):
                highest[j] = max(highest[j], x[i, j])
        for i in range(len(x)):
            for j in range(*run_of(part, x.shape[1])):
                totals[j] += np.exp(x[i, j] - highest[j])
    return highest + np.log(totals)


@parallel
def swiglu(x):
    half = x.shape[1] // 2
    out = np.empty((len(x), half), f32)
    for i in prange(len(x)):
        for j in range(half):
            out[i, j] = x[i, j] / (f32(1) + np.exp(-x[i, j])) * x[i, half + j]
    return out


@parallel
def variance(x):
    total, squares = 0.0, 0.0
    for i in prange(len(x)):
        total += x[i]
    for i in prange(len(x)):
        squares += (x[i] - total / len(x)) ** 2
    return squares / len(x)


@parallel
def row_cumsum(x):
    out = np.empty_like(x)
    for i in prange(len(x)):
        total = f32(0)
        for j in range(x.shape[1]):
            total += x[i, j]
            out[i, j] = total
    return out


@parallel
def greyscale(picture):
    out = np.empty(picture.shape[:2], f32)
    for i in prange(len(out)):
        line = picture[i].ravel()
        for j in range(out.shape[1]):
            out[i, j] = f32(0.299) * line[3 * j] + f32(0.587) * line[3 * j + 1] + f32(0.114) * line[3 * j + 2]
    return out


@parallel
def fir_filter(x, taps):
    out = np.zeros(len(x) - len(taps) + 1, f32)
    for block in prange((len(out) + 1023) // 1024):
        own = out[block * 1024 :][:1024]
        for k in range(len(taps)):
            window = x[block * 1024 + k :]
            for j in range(len(own)):
                own[j] += taps[k] * window[j]
    return out


@parallel
def lookup(table, keys, x):
    out = np.empty_like(x)
    for i in prange(len(x)):
        out[i] = table[keys[i]] * x[i]
    return out


@parallel
def segment_sum(keys, x, start):
    sums = np.zeros((PARTS, len(start)), f32)
    for part in prange(PARTS):
        for i in range(*run_of(part, len(x))):
            sums[part, keys[i]] += x[i]
    return start + sums.sum(0)


@parallel
def city_block(a, b):
    out = np.empty((len(a), len(b)), f32)
    for i in prange(len(a)):
        for j in range(len(b)):
            total = f32(0)
            for k in range(a.shape[1]):
                total += abs(a[i, k] - b[j, k])
            out[i, j] = total
    return out
