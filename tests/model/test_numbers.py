"""What operators make of numbers: literals, wrapping, rounding, casts and the maths functions."""

import math

import numpy as np
import pytest

from ikun.model.operators import OPERATORS
from tests.model.formulas import LITERALS, VALUES
from tests.model.graphs import (
    bf16,
    f16,
    f32,
    f64,
    gives,
    i8,
    i16,
    i32,
    i64,
    u8,
    u16,
    u32,
    u64,
)

inf, nan = math.inf, math.nan


@pytest.mark.parametrize("formula", LITERALS)
def test_a_literal_takes_the_type_that_it_meets(formula):
    gives(formula, LITERALS[formula], **VALUES)


def wrapped(number, dtype):
    info = np.iinfo(dtype)
    return (number - info.min) % (1 << info.bits) + info.min


INTEGER_MEANINGS = {
    "add": lambda a, b, bits: a + b,
    "sub": lambda a, b, bits: a - b,
    "mul": lambda a, b, bits: a * b,
    "floordiv": lambda a, b, bits: a // b,
    "mod": lambda a, b, bits: a % b,
    "div": lambda a, b, bits: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "pow": lambda a, b, bits: pow(a, b, 1 << bits) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0,
    "shl": lambda a, b, bits: a << b if 0 <= b < bits else 0,
    "shr": lambda a, b, bits: a >> (b if 0 <= b < bits else bits),
    "mulhi": lambda a, b, bits: a * b >> bits,
}


def edge_pairs(dtype):
    info = np.iinfo(dtype)
    edges = {
        wrapped(n, dtype) for n in (0, 1, 2, 3, -1, -2, -7, info.bits - 1, info.bits, info.min, info.max, info.max // 3)
    }
    return [(a, b) for a in sorted(edges) for b in sorted(edges) if b]


@pytest.mark.parametrize("dtype", [i8, u8, i16, u16, i32, u32, i64, u64])
def test_integers_wrap_at_their_own_width(dtype):
    bits, operands = np.iinfo(dtype).bits, edge_pairs(dtype)
    a, b = (np.array(side, dtype) for side in zip(*operands))
    want = [[wrapped(exact(*pair, bits), dtype) for pair in operands] for exact in INTEGER_MEANINGS.values()]
    want += [
        [wrapped(exact(x), dtype) for x, _ in operands] for exact in (abs, lambda x: (x % (1 << bits)).bit_count())
    ]
    gives(
        f"[{', '.join(f'{name}(a, b)' for name in INTEGER_MEANINGS)}, abs(a), popcount(a)]",
        np.array(want, dtype),
        a=a,
        b=b,
    )


@pytest.mark.parametrize("dtype", [f32, f64])
@pytest.mark.parametrize("name", [name for name, known in OPERATORS.items() if known.group == "maths"])
def test_maths(name, dtype):
    a = dtype([0.25, 1.5, 2.5, 7])
    special = {"rsqrt": lambda x: x**-0.5, "sigmoid": lambda x: 1 / (1 + math.exp(-x)), "round": round}
    exact = special.get(name) or getattr(math, name, None) or getattr(np, name)
    a, args = (
        a + 1 if name == "arccosh" else a / 8 if name.startswith("arc") else a,
        (-2,) * (OPERATORS[name].required - 1),
    )
    gives(f"{name}({', '.join(['a', *map(str, args)])})", dtype([exact(x, *args) for x in a.tolist()]), 1e-6, a=a)


@pytest.mark.parametrize(
    ("formula", "a", "want"),
    [
        ("clamp(a, 0, 1)", f32([-1, 0.5, 2, nan]), f32([0, 0.5, 1, nan])),
        ("a % -2 + div(a, 2)", f32([3]), f32([0.5])),
        ("a ** 3 + a ** -2 + a ** 0", f32([-2]), f32([-6.75])),
        ("fma(a, a, -1)", f32([1 + 2**-12]), f32([2**-11 + 2**-24])),
        ("fma(a, a, -1)", f64([1 + 2**-30, inf]), f64([2**-29 + 2**-60, inf])),
        ("fma(a, a, 1) + floor(a)", u8([16]), u8([17])),
        ("u8(a)", f32([-3, 255.9, 1e9, nan]), u8([0, 255, 255, 0])),
        ("i64(a)", f32([-inf, 2**63, -2.9]), i64([-(2**63), 2**63 - 1, -2])),
        ("u64(a)", f64([2.0**64, 2.0**63]), u64([2**64 - 1, 2**63])),
        ("i8(a)", i32([200, -129]), i8([-56, 127])),
        ("f32(bool(a))", f32([0, nan, -0.0, 2]), f32([0, 1, 0, 1])),
        ("bf16(a)", f64([1.00390625 + 2**-40]), np.array([1.0078125], bf16)),
        ('bitcast(a, "i16")', f16([1]), i16([0x3C00])),
        ('bitcast(a, "bf16")', u16([0x3F80]), np.array([1], bf16)),
        ("(a < roll(a, 1)) | min(a, True)", np.array([False, True]), np.array([True, True])),
    ],
)
def test_numbers(formula, a, want):
    gives(formula, want, a=a)
