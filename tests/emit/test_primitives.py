"""Every primitive on every type, on edge values, against the interpreter's meanings."""

import itertools
import math
import random
from functools import cache

import numpy as np
import pytest

from ikun.lowering.kernel.builder import KernelBuilder
from ikun.lowering.kernel.ir import Entry, Kernel, Module, Pointer, Value
from ikun.model.ir.node import COMPARISONS, MATHS
from ikun.model.ir.primitives import meaning, store, stored_dtype, working_dtype
from ikun.model.ir.scalars import BOOL, F16, F32, F64, I32, SCALARS
from ikun.runtime import nvrtc

UNARY = (MATHS - {"atan2"}) | {"neg", "abs", "not", "isnan", "bit_not", "popcount"}
ARITHMETIC = {"add", "sub", "mul", "div", "floordiv", "mod", "neg", "abs", "min", "max", "pow", "fma"} | COMPARISONS
BITS = {"bit_and", "bit_or", "bit_xor", "bit_not", "shl", "shr", "popcount", "mulhi"}
INEXACT = (MATHS - {"floor", "ceil", "round", "sqrt"}) | {"pow"}


def operators(dtype):
    if dtype is BOOL:
        return sorted({"and", "or", "not", "min", "max"} | COMPARISONS)
    return sorted(ARITHMETIC | (MATHS | {"truediv", "isnan"} if dtype.is_float else BITS))


@cache
def edges(dtype):
    if dtype is BOOL:
        return np.array([False, True])
    if dtype.is_float:
        sizes = [0, 1e-10, 0.1, 0.5, 1, 1.5, 2, 2.5, 3, 7, 50, 127.5, 300, 65519, 65520, 2**31, 2**32, 2**63, 1e30]
        # Ties of f16 and bf16 that only the last digits of a double break
        ties = [1 + 2**-11 + 2**-40, 1 + 3 * 2**-11 - 2**-40, 1 + 2**-8 + 2**-40, 1 + 3 * 2**-8 - 2**-40, 3e-8, 1e300]
        with np.errstate(all="ignore"):
            numbers = np.array([*sizes, *ties, math.inf])
            return np.array([*numbers, *-numbers, math.nan]).astype(stored_dtype(dtype))
    sizes = [0, 1, 2, 3, 7, dtype.bits - 1, dtype.bits, 100, 255, 2049, 2**30 + 2**22 + 1, 2**52 + 2**44 + 1]
    numbers = {*sizes, *(-size for size in sizes), dtype.lowest, dtype.lowest + 1, dtype.highest, dtype.highest // 3}
    return np.array(sorted(n for n in numbers if dtype.lowest <= n <= dtype.highest), stored_dtype(dtype))


def cases(dtype):
    """Expressions as nested (name, result, *operands), over the inputs "a" and "b" and plain numbers."""
    found = [("cast", target, "a") for target in SCALARS.values()]
    alike = [each for each in SCALARS.values() if each.bytes == dtype.bytes and BOOL not in (each, dtype)]
    found += [("bitcast", target, "a") for target in alike]
    if dtype.is_half or dtype.is_fp8:
        return found
    numbers = edges(dtype).tolist()
    literals = [numbers[0], numbers[-1], *(n for n in (0, 3, -1, -math.inf) if n in numbers)]
    for name in operators(dtype):
        result = BOOL if name in COMPARISONS or name == "isnan" else dtype
        found.append((name, result, *("a" if name in UNARY else "aba" if name == "fma" else "ab")))
        if name not in UNARY and name != "fma":
            found += [(name, result, "a", number) for number in literals] + [(name, result, literals[2], "b")]
    found.append(("select", dtype, ("lt", BOOL, "a", "b"), "a", literals[2]))
    found.append(("not", BOOL, ("lt", BOOL, "a", "b")))
    if dtype.is_integer:
        found += [nested(dtype, random.Random(seed), 3) for seed in range(60)]
    return found


def nested(dtype, rng, depth):
    """Runs of integer operations, where C would promote or overflow in between."""
    if depth == 0:
        return rng.choice(["a", "b", "a", "b", rng.choice(edges(dtype).tolist())])
    name = rng.choice(["add", "sub", "mul", "neg", "cast", "cast", *operators(dtype)])
    operands = [nested(dtype, rng, rng.randrange(depth)) for _ in range(1 if name in UNARY | {"cast"} else 2)]
    if name == "cast":
        between = rng.choice([each for each in SCALARS.values() if each.is_integer])
        widened = ("cast", between, operands[0])
        return ("cast", dtype, rng.choice([widened, ("mul", between, widened, widened)]))
    if name in COMPARISONS:
        return ("cast", dtype, (name, BOOL, *operands))
    return (name, dtype, *operands, *["a"] * (name == "fma"))


def result_types(case):
    return {case[1], *(each for operand in case[2:] if isinstance(operand, tuple) for each in result_types(operand))}


def supported(dtype, target):
    return [case for case in cases(dtype) if target != "metal" or F64 not in result_types(case)]


def kernel(dtype, chosen):
    """Takes a, b, and a table of results for each type, with a row for each case."""
    b = KernelBuilder()
    results = sorted({case[1] for case in chosen}, key=str)
    inputs = {name: Value(Pointer(dtype, "device", False), name) for name in "ab"}
    tables = {result: Value(Pointer(result, "device"), f"to_{result}") for result in results}
    b.body.arguments = [*inputs.values(), *tables.values()]
    at = b.place("block_index")
    loaded = {name: b.make("load", dtype, pointer, at) for name, pointer in inputs.items()}

    def build(case):
        if not isinstance(case, tuple):
            return loaded[case] if isinstance(case, str) else b.const(case, dtype)
        return b.make(case[0], case[1], *map(build, case[2:]))

    for row, case in enumerate(chosen):
        b.do("store", tables[case[1]], b.add(b.mul(row, b.place("grid_size")), at), build(case))
    return Kernel(f"on_{dtype}", "", b.body, None, [Entry(f"on_{dtype}", I32, {}, 1, "")])


def expected(case, dtype, inputs):
    """The value in its working type, and its type."""
    if not isinstance(case, tuple):
        value = inputs[case] if isinstance(case, str) else np.full(len(inputs["a"]), case, stored_dtype(dtype))
        return value.astype(working_dtype(dtype)), dtype
    name, result = case[:2]
    values, types = zip(*(expected(operand, dtype, inputs) for operand in case[2:]))
    if name in INEXACT and dtype is F32:
        values = [value.astype(np.float64) for value in values]
    return np.asarray(meaning(name, types[0], result)(*values)).astype(working_dtype(result)), result


def module(target):
    types = [dtype for dtype in SCALARS.values() if target != "metal" or dtype is not F64]
    return types, Module("primitives", [kernel(dtype, supported(dtype, target)) for dtype in types])


def wrong(case, got, want, inputs):
    if not case[1].is_float:
        nan_bits = np.isnan(inputs["a"].astype(float)) & (case[0] == "bitcast")
        return (got != want) & ~nan_bits
    got, want = got.astype(np.float64), want.astype(np.float64)
    same = (got == want) & ((np.signbit(got) == np.signbit(want)) | (case[0] in ("min", "max")))
    if case[0] in INEXACT | {"fma"}:
        limits = np.finfo(stored_dtype(case[1]))
        same |= (want != 0) & np.isfinite(want) & (abs(got - want) <= 4 * limits.eps * abs(want))
        same |= (abs(want) < limits.tiny) & (abs(got) < limits.tiny) & (got != want)
    return ~(same | (np.isnan(got) & np.isnan(want)))


def test_every_primitive_means_what_the_interpreter_says(bench):
    types, everything = module(bench.target)
    bench.load(everything)
    faults = []
    for dtype in types:
        chosen = supported(dtype, bench.target)
        a, b = (np.array(column) for column in zip(*itertools.product(edges(dtype), repeat=2)))
        results = sorted({case[1] for case in chosen}, key=str)
        tables = {result: np.zeros((len(chosen), len(a)), stored_dtype(result)) for result in results}
        bench.run(f"on_{dtype}", a, b, *tables.values(), blocks=len(a))
        for row, case in enumerate(chosen):
            with np.errstate(all="ignore"):
                got, want = tables[case[1]][row], store(expected(case, dtype, {"a": a, "b": b})[0], case[1])
                bad = np.flatnonzero(wrong(case, got, want, {"a": a}))
            faults += [f"{dtype} {case}, a={a[at]} b={b[at]}: {got[at]}, not {want[at]}" for at in bad[:1]]
    assert not faults, "\n".join(faults[:40])


@pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
def test_every_primitive_compiles_with_nvrtc(cuda):
    assert nvrtc.cubin(cuda.emit(module("cuda")[1]), "sm_80")


@pytest.mark.parametrize(
    ("target", "dtype", "names"),
    [
        ("cpu", F32, [*sorted(INEXACT), "mod", "floordiv"]),
        ("cpu", F64, ["exp", "log"]),
        ("metal", F32, ["erf", "expm1", "log1p"]),
    ],
)
def test_our_own_maths_is_within_3_ulp(target, dtype, names, cpu):
    bench, numbers = type(cpu)(target), stored_dtype(dtype)
    chosen = [(name, dtype, *("a" if name in UNARY else "ab")) for name in names]
    bench.load(Module("maths", [kernel(dtype, chosen)]))
    rng, count = np.random.default_rng(0), 10_000
    any_bits = np.frombuffer(rng.bytes(count * dtype.bytes), numbers)
    scales = [rng.uniform(-scale, scale, count) for scale in (1, 5, 110, 750)]
    a = np.concatenate([any_bits, *scales, np.arange(count) * (math.pi / 2)], dtype=numbers, casting="unsafe")
    b = np.where(rng.random(len(a)) < 0.5, rng.permutation(a), rng.integers(-20, 20, len(a)).astype(numbers))
    table = np.zeros((len(chosen), len(a)), numbers)
    bench.run(f"on_{dtype}", a, b, table, blocks=len(a))
    for case, got in zip(chosen, table):
        with np.errstate(all="ignore"):
            want = expected(case, dtype, {"a": a, "b": b})[0]
            ulps = abs(got.astype(float) - want) / np.spacing(abs(want))
        negligible = (abs(want) < np.finfo(numbers).tiny) & (abs(got) < np.finfo(numbers).tiny)
        exact = (got == want) | (np.isnan(got) & np.isnan(want)) | negligible
        worst = np.argmax(np.where(exact, 0, np.nan_to_num(ulps, nan=np.inf)))
        allowed = 3 if case[0] in INEXACT else 0
        assert exact[worst] or ulps[worst] <= allowed, f"{case[0]}({a[worst]!r}, {b[worst]!r}): {ulps[worst]} ulp"


def test_half_conversions_with_no_hardware_for_them(cpu, monkeypatch):
    """What GCC and older processors compile."""
    emit = cpu.emit
    monkeypatch.setattr(cpu, "emit", lambda module: emit(module).replace("#if defined(__clang__)", "#if 0"))
    cpu.load(Module("halves", [kernel(F16, [("cast", F32, "a")]), kernel(F32, [("cast", F16, "a")])]))
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    floats = np.zeros(len(halves), np.float32)
    cpu.run("on_f16", halves, halves, floats, blocks=len(halves))
    np.testing.assert_array_equal(floats, halves)
    with np.errstate(all="ignore"):
        between = np.concatenate([(floats[1:] + floats[:-1]) / 2, floats * np.float32(1.0003)])
        rounded = np.zeros(len(between), np.float16)
        cpu.run("on_f32", between, between, rounded, blocks=len(between))
        np.testing.assert_array_equal(rounded, between.astype(np.float16))
