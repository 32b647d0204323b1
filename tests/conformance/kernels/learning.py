"""Machine learning."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tests.conformance.cases import Cases, added, fields, normal, over
from tests.model.graphs import bf16, f16, f32, f64, i8, i32, sym, text, u8, under

LEARNING = Cases()


def _softmax(x):
    weights = np.exp(f64(x) - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


_ATTENTION = """
attend = lambda query, i: map(lambda key, j: dot(query, key) * rsqrt(f32(d)) if j <= i else -inf, k, iota(t))
softmax = lambda s: exp(s - amax(s)) / sum(exp(s - amax(s)))
map(lambda query, i: sum(softmax(attend(query, i))[:, None] * v), q, iota(t))"""


@LEARNING.at(
    [(37, 16), (1, 1), (130, 8)], over(_ATTENTION, q="f32[t, d]", k="f32[t, d]", v="f32[t, d]"), tolerance=1e-4
)
def causal_attention(rng, t, d):
    q, k, v = normal(rng, 3, t, d)
    scores = np.where(np.tri(t), f64(q) @ k.T / d**0.5, -np.inf)
    return {"q": q, "k": k, "v": v}, f32(_softmax(scores) @ v)


_LOSS = """
loss = lambda row, label: amax(row) + log(sum(exp(row - amax(row)))) - row[label] if label >= 0 else 0.0
sum(map(loss, logits, labels)) / f32(sum(labels >= 0))"""
_LOSS_GRADIENT = """
chances = lambda row: exp(row - amax(row)) / sum(exp(row - amax(row)))
map(lambda row, label: (chances(row) - f32(iota(c) == i64(label))) * f32(label >= 0), logits, labels)"""
_CLASSES = {"logits": sym("logits", "f32[r, c]"), "labels": sym("labels", "i32[r]")}


@LEARNING.at(
    [(33, 10), (3, 5003)],
    {"loss": over(_LOSS, **_CLASSES), "gradient": over(_LOSS_GRADIENT, **_CLASSES)},
    tolerance=1e-4,
)
def cross_entropy(rng, r, c):
    logits, labels = 3 * normal(rng, r, c), rng.integers(c, size=r, dtype=i32)
    labels[1] = -100
    chances, counted = _softmax(logits), labels >= 0
    loss = -np.log(chances[counted, labels[counted]]).mean()
    gradient = (chances - (np.arange(c) == labels[:, None])) * counted[:, None]
    return {"logits": logits, "labels": labels}, {"loss": f32(loss), "gradient": f32(gradient)}


_NORM_BACKWARD = """
centred = x - mean(x, 1)[:, None]
scale = rsqrt(mean(centred * centred, 1) + 1e-5)[:, None]
normed = centred * scale
g = dy * weight
dx = scale * (g - mean(g, 1)[:, None] - normed * mean(g * normed, 1)[:, None])
(dx, sum(dy * normed), sum(dy))"""
_NORM = over(_NORM_BACKWARD, x="f32[r, c]", dy="f32[r, c]", weight="f32[c]")


@LEARNING.at([(37, 130), (2, 4096), (300, 8)], fields(_NORM, "dx dweight dbias"), tolerance=1e-4)
def layer_norm_backward(rng, r, c):
    (x, dy), weight = normal(rng, 2, r, c), normal(rng, c)
    deviation = np.sqrt(f64(x).var(1, keepdims=True) + 1e-5)
    normed, g = (x - f64(x).mean(1, keepdims=True)) / deviation, f64(dy) * weight
    dx = (g - g.mean(1, keepdims=True) - normed * (g * normed).mean(1, keepdims=True)) / deviation
    want = {"dx": dx, "dweight": (dy * normed).sum(0), "dbias": f64(dy).sum(0)}
    return {"x": x, "dy": dy, "weight": weight}, {name: f32(value) for name, value in want.items()}


_ROPE = """
half = d // 2
angle = f32(positions)[:, None] * 10000.0 ** (-f32(iota(half)) / f32(half))
turn = lambda head, a: concat(head[:half] * cos(a) - head[half:] * sin(a), head[half:] * cos(a) + head[:half] * sin(a))
bf16(map(lambda token, a: map(lambda head: turn(f32(head), a), token), x, angle))"""


@LEARNING.at([(19, 3, 64), (2, 1, 6)], over(_ROPE, x="bf16[t, heads, d]", positions="i32[t]"), tolerance=1e-2)
def rotary_embedding(rng, t, heads, d):
    x, positions = normal(rng, t, heads, d, dtype=bf16), rng.integers(100, size=t, dtype=i32)
    pairs = x[..., : d // 2].astype(f64) + 1j * x[..., d // 2 :].astype(f64)
    turned = pairs * np.exp(1j * positions[:, None, None] * 1e4 ** (-np.arange(d // 2) / (d // 2)))
    return {"x": x, "positions": positions}, np.concatenate([turned.real, turned.imag], -1).astype(bf16)


_LOOKUP = over("table[tokens] + places[:t]", table="f16[words, d]", places="f16[longest, d]", tokens="i32[b, t]")


@LEARNING.at([(3, 17, 64), (1, 0, 5), (2, 20, 7)], _LOOKUP)
def embedding(rng, b, t, d):
    table, places = normal(rng, 50, d, dtype=f16), normal(rng, 20, d, dtype=f16)
    tokens = rng.integers(50, size=(b, t), dtype=i32)
    return {"table": table, "places": places, "tokens": tokens}, table[tokens] + places[:t]


_ROWS = added(over("full(words, full(d, 0.0))", words="i32"), sym("tokens", "i32[t]"), sym("dy", "f32[t, d]"))


@LEARNING.at([(200, 33, 11), (0, 4, 3), (50, 128, 300)], _ROWS, tolerance=1e-5)
def embedding_backward(rng, t, d, words):
    tokens, dy, want = rng.integers(words, size=t, dtype=i32), normal(rng, t, d), np.zeros((words, d))
    np.add.at(want, tokens, dy)
    return {"tokens": tokens, "dy": dy, "words": i32(words)}, f32(want)


_ROUTE = """
expert = argmax(logits, 1)
gate = 1 / sum(exp(logits - amax(logits, 1)[:, None]), 1)
queued = scan(add, 0, i32(expert[:, None] == iota(e)))
slot = map(lambda row, chosen: row[chosen] - 1, queued, expert)
(i32(expert), gate if slot < capacity else 0.0, slot)"""


@LEARNING.at(
    [(1500, 8), (3, 1), (70, 64)],
    fields(over(_ROUTE, logits="f32[t, e]", capacity="i32"), "expert gate slot"),
    tolerance=1e-5,
)
def top1_routing(rng, t, e):
    logits, capacity = normal(rng, t, e), t // e
    expert = logits.argmax(1)
    slot = np.array([np.count_nonzero(expert[:token] == expert[token]) for token in range(t)])
    want = {"expert": i32(expert), "gate": f32(_softmax(logits).max(1) * (slot < capacity)), "slot": i32(slot)}
    return {"logits": logits, "capacity": i32(capacity)}, want


_CONVOLUTION = """
patch = lambda y, x: tabulate(lambda c, i, j: get_or(picture, 0.0, c, y + i - 1, x + j - 1), channels, 3, 3)
map(lambda f, b: tabulate(lambda y, x: max(sum(sum(sum(patch(y, x) * f))) + b, 0), h, w), filters, bias)"""
_LAYER = over(_CONVOLUTION, picture="f32[channels, h, w]", filters="f32[count, channels, 3, 3]", bias="f32[count]")


@LEARNING.at([(3, 17, 22), (1, 1, 1), (16, 5, 36)], _LAYER, tolerance=1e-4)
def convolution_relu(rng, channels, h, w):
    picture, filters, bias = normal(rng, channels, h, w), normal(rng, 4, channels, 3, 3), normal(rng, 4)
    windows = sliding_window_view(np.pad(f64(picture), [(0, 0), (1, 1), (1, 1)]), (3, 3), (1, 2))
    want = np.einsum("chwij,fcij->fhw", windows, filters) + bias[:, None, None]
    return {"picture": picture, "filters": filters, "bias": bias}, f32(want.clip(0))


@LEARNING.at([(3, 18, 44), (1, 2, 2)], over("amax(amax(reshape(x, c, h // 2, 2, w // 2, 2), 4), 2)", x="f16[c, h, w]"))
def max_pool(rng, c, h, w):
    x = normal(rng, c, h, w, dtype=f16)
    return {"x": x}, np.max([x[:, i::2, j::2] for i in (0, 1) for j in (0, 1)], 0)


def _adam():
    state = {name: under("Ownership", sym(name, "f32[n]"), ownership="Owned") for name in ("weights", "m", "v")}
    g = over("gradient * min(1, rsqrt(sum(gradient * gradient)))", gradient="f32[n]")
    m, v = text("0.9 * m + 0.1 * g", m=state["m"], g=g), text("0.999 * v + 0.001 * g * g", v=state["v"], g=g)
    change = "(m / (1 - 0.9 ** f32(step))) / (sqrt(v / (1 - 0.999 ** f32(step))) + 1e-8) + 0.01 * weights"
    return {
        "weights": over(f"weights - rate * ({change})", weights=state["weights"], m=m, v=v, step="i32", rate="f32"),
        "m": m,
        "v": v,
    }


@LEARNING.at([5003, 1], _adam(), tolerance=1e-4)
def clipped_adam(rng, n):
    weights, m, v, gradient = *normal(rng, 2, n), rng.random(n, f32), normal(rng, n)
    given = {"weights": weights, "m": m, "v": v, "gradient": gradient, "step": i32(7), "rate": f32(0.01)}
    g = gradient / max(1, np.linalg.norm(f64(gradient)))
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    change = m / (1 - 0.9**7) / (np.sqrt(v / (1 - 0.999**7)) + 1e-8) + 0.01 * weights
    return given, {"weights": f32(weights - 0.01 * change), "m": f32(m), "v": f32(v)}


_QUANTISE = """
scale = max(amax(abs(f32(x)), 1), 1e-8) / 127
(i8(round(f32(x) / scale[:, None])), scale)"""


@LEARNING.at([(9, 1030), (40, 64)], fields(over(_QUANTISE, x="f16[r, c]"), "quantised scale"))
def quantise_rows(rng, r, c):
    x = normal(rng, r, c, dtype=f16)
    scale = f32(abs(x)).max(1) / f32(127)
    return {"x": x}, {"quantised": i8(np.rint(f32(x) / scale[:, None])), "scale": scale}


_FOUR_BITS = """
weight = lambda row, scales, j: (f32(row[j // 2] >> u8(j % 2 * 4) & 15) - 8) * f32(scales[j // 32])
map(lambda row, scales: sum(tabulate(lambda j: weight(row, scales, j) * f32(x[j]), 32 * groups)), packed, scale)"""
_PRODUCT = over(_FOUR_BITS, packed="u8[r, 16 * groups]", scale="f16[r, groups]", x="f16[32 * groups]")


@LEARNING.at([(21, 4), (2, 33)], _PRODUCT, tolerance=1e-4)
def four_bit_matvec(rng, r, groups):
    weights = rng.integers(16, size=(r, 32 * groups), dtype=u8)
    scale, x = normal(rng, r, groups, dtype=f16), normal(rng, 32 * groups, dtype=f16)
    given = {"packed": weights[:, ::2] | weights[:, 1::2] << 4, "scale": scale, "x": x}
    return given, f32((weights - 8.0) * scale.repeat(32, 1) @ x)


_RETURNS = """
backwards = steps - 1 - iota(steps)
follow = lambda later, step: step[0] + (0.0 if step[1] else gamma * later)
map(lambda reward, done: scan(follow, 0.0, zip(reward, done)[backwards])[backwards], rewards, ends)"""


@LEARNING.at(
    [(35, 50), (1, 700)],
    over(_RETURNS, rewards="f32[games, steps]", ends="bool[games, steps]", gamma="f32"),
    tolerance=1e-4,
)
def discounted_returns(rng, games, steps):
    rewards, ends, want = normal(rng, games, steps), rng.random((games, steps)) < 0.1, np.zeros((games, steps + 1))
    for step in reversed(range(steps)):
        want[:, step] = rewards[:, step] + 0.9 * ~ends[:, step] * want[:, step + 1]
    return {"rewards": rewards, "ends": ends, "gamma": f32(0.9)}, f32(want[:, :-1])


def _k_means():
    points, centres = sym("points", "f32[n, d]"), sym("centres", "f32[k, d]")
    nearest = text(
        "map(lambda p: argmin(map(lambda c: sum((p - c) ** 2), centres)), points)", points=points, centres=centres
    )
    totals, counts = added(text("full(k, full(d, 0.0))"), nearest, points), added(text("full(k, 0)"), nearest, 1)
    moved = "map(lambda total, count, old: total / f32(count) if count > 0 else old, totals, counts, centres)"
    return text(moved, totals=totals, counts=counts, centres=centres)


@LEARNING.at([(700, 3, 9), (2, 16, 5)], _k_means(), tolerance=1e-5)
def k_means_step(rng, n, d, k):
    points, centres = (f32(rng.integers(-9, 10, (count, d))) for count in (n, k))
    nearest = np.square(points[:, None] - centres).sum(2).argmin(1)
    want = [points[nearest == at].mean(0) if at in nearest else centres[at] for at in range(k)]
    return {"points": points, "centres": centres}, f32(want)
