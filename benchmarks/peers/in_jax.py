"""JAX. Each function runs under `jax.jit`, with its whole numbers as constants."""

from functools import partial

import jax
from jax import lax
from jax import numpy as jnp

from peers import portable
from peers.in_numpy import column_sum, saxpy

__all__ = ["column_sum", "saxpy"]

dot, cumsum, transpose, nearest_centre = jnp.dot, jnp.cumsum, jnp.transpose, portable.nearest_centre
softmax = softmax_narrow = jax.nn.softmax
nbody, particles = partial(portable.nbody, lax.rsqrt), partial(portable.particles, jnp)
matmul = partial(jnp.matmul, precision="highest")
histogram = partial(jnp.bincount, length=256)


def bias_gelu(x, b):
    return jax.nn.gelu(x + b)


def add_rmsnorm(x, residual, weight):
    total = x + residual
    wide = total.astype(jnp.float32)
    return total, (wide * lax.rsqrt(jnp.mean(wide * wide, 1, keepdims=True) + 1e-6) * weight).astype(x.dtype)


def recurrence(a, b):
    return lax.associative_scan(portable.then, (a, b))[1]


def pad(x, by):
    return jnp.pad(x, by, "edge")


def blur(x):
    return portable.blur(pad, x)


def heat(u, steps):
    return lax.fori_loop(0, steps, lambda _, state: portable.heat_step(pad, state), u, unroll=2)


def mandelbrot(re, im, limit):
    zeros = jnp.zeros((len(im), len(re)))
    start = zeros, zeros, zeros.astype(jnp.int32)
    return lax.fori_loop(0, limit, lambda _, state: portable.orbit(jnp, state, re, im), start, unroll=32)[2]


def udot_scores(vectors, query):
    return jnp.sum(vectors.astype(jnp.uint32) * query.astype(jnp.uint32), 1)
