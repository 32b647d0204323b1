"""Physics, finance and numerical methods."""

import math

import numpy as np

from tests.conformance.cases import Cases, added, fields, normal, over
from tests.model.graphs import f32, f64, fn, i32, loop, node, op, put, reg, sym, text, u8, u32

SIMULATION = Cases()


def _life():
    cells = reg(sym("cells", "u8[h, w]"))
    step = (
        "three = lambda a, axis: roll(a, -1, axis) + a + roll(a, 1, axis)\naround = three(three(cells, 0), 1) - cells"
    )
    return loop(
        sym("steps", "i32"), put(cells, text(f"{step}\nu8((around == 3) | (around + cells == 3))", cells=cells))
    )


@SIMULATION.at([(37, 70, 5), (1, 1, 1), (16, 256, 8)], _life())
def game_of_life(rng, h, w, steps):
    cells = start = rng.integers(2, size=(h, w), dtype=u8)
    for _ in range(steps):
        around = sum(np.roll(cells, (y, x), (0, 1)) for y in (-1, 0, 1) for x in (-1, 0, 1) if y or x)
        cells = u8((around == 3) | ((around == 2) & (cells == 1)))
    return {"cells": start, "steps": i32(steps)}, cells


_OPTIONS = """
chance = lambda d: 0.5 + 0.5 * erf(d * 0.7071067811865476)
spread = volatility * sqrt(years)
d = (log(price / strike) + rate * years) / spread + spread / 2
owed = strike * exp(-rate * years)
call = price * chance(d) - owed * chance(d - spread)
(call, call - price + owed)"""
_PRICES = over(_OPTIONS, price="f32[n]", strike="f32[n]", years="f32[n]", rate="f32", volatility="f32")


@SIMULATION.at([1027, 1], fields(_PRICES, "call put"), tolerance=1e-4)
def black_scholes(rng, n):
    price, strike, years = f32(rng.uniform([[20], [20], [0.25]], [[30], [30], [5]], (3, n)))
    chance = np.vectorize(lambda d: math.erfc(-d / 2**0.5) / 2)
    d1, d2 = ((np.log(f64(price) / strike) + (0.02 + half) * years) / (0.3 * years**0.5) for half in (0.045, -0.045))
    owed = strike * np.exp(-0.02 * f64(years))
    given = {"price": price, "strike": strike, "years": years, "rate": f32(0.02), "volatility": f32(0.3)}
    return given, {
        "call": f32(price * chance(d1) - owed * chance(d2)),
        "put": f32(owed * chance(-d2) - price * chance(-d1)),
    }


def _wave():
    now, before = reg(sym("now", "f32[d, h, w]")), reg(sym("before", "f32[d, h, w]"))
    around = " + ".join(f"shift(now, {by}, {axis})" for axis in range(3) for by in (-1, 1))
    after = over(f"2 * now - before + speed * ({around} - 6 * now)", now=now, before=before, speed="f32[d, h, w]")
    return fields(loop(sym("steps", "i32"), put(now, after), put(before, now)), "now before")


@SIMULATION.at([(5, 9, 36, 4), (2, 1, 3, 3)], _wave(), tolerance=1e-4)
def wave_3d(rng, d, h, w, steps):
    (now, before), speed = normal(rng, 2, d, h, w), rng.random((d, h, w), f32) / 4
    given = {"now": now, "before": before, "speed": speed, "steps": i32(steps)}
    for _ in range(steps):
        padded = np.pad(f64(now), 1, "edge")
        around = sum(np.roll(padded, by, axis)[1:-1, 1:-1, 1:-1] for axis in range(3) for by in (-1, 1))
        now, before = 2 * now - before + speed * (around - 6 * now), now
    return given, {"now": f32(now), "before": f32(before)}


def _conjugate_gradient():
    a, b = sym("a", "f32[n, n]"), sym("b", "f32[n]")
    x, r, p, rounds = reg(text("full(n, 0.0)")), reg(b), reg(b), reg(0)
    ap = text("map(lambda row: dot(row, p), a)", a=a, p=p)
    alpha = text("dot(r, r) / dot(p, ap)", r=r, p=p, ap=ap)
    rest = text("r - alpha * ap", r=r, alpha=alpha, ap=ap)
    solved = loop(
        text("rounds < 100 and dot(r, r) > 1e-10", rounds=rounds, r=r),
        put(x, text("x + alpha * p", x=x, alpha=alpha, p=p)),
        put(r, rest),
        put(p, text("rest + dot(rest, rest) / dot(r, r) * p", rest=rest, r=r, p=p)),
        put(rounds, 1, combine="add"),
    )
    return op("get_index", solved, 0)


@SIMULATION.at([40, 1], _conjugate_gradient(), tolerance=1e-3)
def conjugate_gradient(rng, n):
    root, b = normal(rng, n, n), normal(rng, n)
    a = f32(root @ root.T / n + 4 * np.eye(n))
    return {"a": a, "b": b}, f32(np.linalg.solve(f64(a), b))


_THOMAS = """
back = n - 1 - iota(n)
forward = lambda s, e: (e[2] / (e[1] - e[0] * s[0]), (e[3] - e[0] * s[1]) / (e[1] - e[0] * s[0]))
solve = lambda a, b, c, d: scan(lambda x, s: s[1] - s[0] * x, 0.0, scan(forward, (0.0, 0.0), zip(a, b, c, d))[back])
map(lambda a, b, c, d: solve(a, b, c, d)[back], lower, middle, upper, right)"""
_BANDS = ("lower", "middle", "upper", "right")


@SIMULATION.at([(35, 50), (1, 1)], over(_THOMAS, **dict.fromkeys(_BANDS, "f32[systems, n]")), tolerance=1e-4)
def tridiagonal_solve(rng, systems, n):
    lower, middle, upper, right = bands = rng.random((4, systems, n), f32)
    middle += 3
    matrices = sum(band[:, :, None] * np.eye(n, k=k) for k, band in ((-1, lower), (0, middle), (1, upper)))
    return dict(zip(_BANDS, bands)), f32(np.linalg.solve(matrices, right[..., None])[..., 0])


def _random_walks():
    state, place = reg(text("seed")), reg(0)
    drawn = text("state * 1664525 + 1013904223", state=state)
    walk = loop(
        sym("steps", "i32"),
        put(state, drawn),
        put(place, text("place + (1 if drawn >> 31 == 1 else -1)", place=place, drawn=drawn)),
    )
    ends = node("Map", fn("seed", op("get_index", walk, 1)), sym("seeds", "u32[n]"))
    return text("mean(f32(ends) ** 2)", ends=ends)


@SIMULATION.at([(3000, 20), (1, 0)], _random_walks(), tolerance=1e-5)
def random_walks(rng, n, steps):
    state = seeds = rng.integers(1 << 32, size=n, dtype=u32)
    places = np.zeros(n)
    for _ in range(steps):
        state = state * u32(1664525) + u32(1013904223)
        places += 2.0 * (state >> 31) - 1
    return {"seeds": seeds, "steps": i32(steps)}, f32(np.mean(places**2))


def _deposit():
    particles = sym("particles", "{place: f32, charge: f32}[n]")
    cells = text(
        "map(lambda p: [i32(p.place), (i32(p.place) + 1) % cells], particles)",
        particles=particles,
        cells=sym("cells", "i32"),
    )
    shares = text("map(lambda p: p.charge * [1 - p.place % 1, p.place % 1], particles)", particles=particles)
    return added(text("full(cells, 0.0)"), cells, shares)


@SIMULATION.at([(2000, 33), (0, 2), (300, 20000)], _deposit(), tolerance=1e-4)
def particle_in_cell(rng, n, cells):
    particles, want = np.zeros(n, [("place", f32), ("charge", f32)]), np.zeros(cells)
    particles["place"], particles["charge"] = rng.uniform(0, cells - 0.01, n), normal(rng, n)
    for place, charge in particles.tolist():
        want[int(place)] += charge * (1 - place % 1)
        want[(int(place) + 1) % cells] += charge * (place % 1)
    return {"particles": particles, "cells": i32(cells)}, f32(want)


def _fourier():
    z, span = reg(over("zip(re, im)", re="f32[n]", im="f32[n]")), reg(text("i64(1)"))
    butterfly = """
k = i % span
a = z[i // (2 * span) * span + k]
b = z[i // (2 * span) * span + k + n // 2]
angle = -3.141592653589793 * f32(i % (2 * span)) / f32(span)
(a[0] + b[0] * cos(angle) - b[1] * sin(angle), a[1] + b[0] * sin(angle) + b[1] * cos(angle))"""
    stage = op("tabulate", fn("i", over(butterfly, z=z, span=span)), sym("n"))
    stages = loop(text("span < n", span=span), put(z, stage), put(span, op("mul", span, 2)))
    return fields(text("unzip(stages[0])", stages=stages), "re im")


@SIMULATION.at([512, 1, 2], _fourier(), tolerance=1e-4)
def fourier_transform(rng, n):
    re, im = normal(rng, 2, n)
    want = np.fft.fft(f64(re) + 1j * im)
    return {"re": re, "im": im}, {"re": f32(want.real), "im": f32(want.imag)}


def _shortest_paths():
    distance, via = reg(sym("lengths", "i32[n, n]")), reg(0)
    shorter = text("min(d, transpose(d)[via][:, None] + d[via])", d=distance, via=via)
    return op("get_index", loop(sym("n"), put(distance, shorter), put(via, op("add", via, 1))), 0)


@SIMULATION.at([19, 1, 0], _shortest_paths())
def shortest_paths(rng, n):
    want = lengths = rng.integers(1, 99, (n, n), i32)
    for _ in range(n):
        want = np.minimum(want, (want[:, :, None] + want).min(1))
    return {"lengths": lengths}, want
