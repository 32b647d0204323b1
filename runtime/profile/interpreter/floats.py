"""What the floating-point instructions compute: well enough to steer branches, not to the last bit."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.interpreter.integers import COMBINE, COMPARE, narrowed, set_flags
from ikun.runtime.profile.interpreter.registers import (
    Meaning,
    Mods,
    Registers,
    f16,
    f32,
    f64,
    i32,
    i64,
    is_number,
    means,
    number,
    u32,
    u64,
)

_NARROW = {"E4M3": ml_dtypes.float8_e4m3fn, "E5M2": ml_dtypes.float8_e5m2}
_LARGEST = {"E4M3": 448, "E5M2": 57344}
WHOLE: dict[str, np.ufunc] = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
SPECIAL: dict[str, Callable[[Array], Array]] = {
    "RCP": np.reciprocal, "RSQ": lambda x: 1 / np.sqrt(x), "SQRT": np.sqrt, "EX2": np.exp2, "LG2": np.log2,
    "TANH": np.tanh, "SIN": lambda x: np.sin(2 * np.pi * x), "COS": lambda x: np.cos(2 * np.pi * x),
}  # fmt: skip


def rounded(exact: Array, mods: Mods) -> Array:
    if not mods:
        return exact
    near = exact.astype(f32)
    for mode, wrong, towards in (("RM", np.greater, -np.inf), ("RP", np.less, np.inf), ("RZ", None, 0)):
        if mode in mods:
            off = wrong(near, exact) if wrong else abs(near) > abs(exact)
            near = np.where(off, np.nextafter(near, f32(towards)), near)
    return np.nan_to_num(near).clip(0, 1) if "SAT" in mods else near


@means("FFMA")
def FFMA(r: Registers, mods: Mods, d: str, a: str, b: str, c: str) -> None:
    r.set_real(d, rounded(np.multiply(r.real(a), r.real(b), dtype=f64) + r.real(c), mods))


@means("FADD")
def FADD(r: Registers, mods: Mods, d: str, a: str, b: str) -> None:
    r.set_real(d, rounded(np.add(r.real(a), r.real(b), dtype=f64), mods))


@means("FMUL")
def FMUL(r: Registers, mods: Mods, d: str, a: str, b: str) -> None:
    product = r.real(a) * r.real(b)
    for m in mods:
        product *= {"M2": 2, "M4": 4, "M8": 8, "D2": 0.5, "D4": 0.25, "D8": 0.125}.get(m, 1)
    r.set_real(d, rounded(product, mods))


def compare(mods: Mods, a: Array, b: Array) -> Array:
    test = next(m for m in mods if m[:2] in COMPARE or m in ("NAN", "NUM", "MIN", "MAX"))
    test, unordered = {"MIN": "LT", "MAX": "GT"}.get(test, test), np.isnan(a) | np.isnan(b)
    if test in ("NAN", "NUM"):
        return np.asarray(unordered == (test == "NAN"))
    return np.where(unordered, test.endswith("U"), COMPARE[test[:2]](a, b))


@means("FSETP")
def FSETP(r: Registers, mods: Mods, p: str, q: str, a: str, b: str, other: str) -> None:
    set_flags(r, mods, p, q, compare(mods, r.real(a), r.real(b)), other)


@means("FSET")
def FSET(r: Registers, mods: Mods, d: str, a: str, b: str, other: str) -> None:
    r.set_real(d, COMBINE[mods[-1]](compare(mods, r.real(a), r.real(b)), r.flag(other)))


def extreme(mods: Mods, a: Array, b: Array, least: Array) -> Array:
    return (
        np.where(least, np.minimum(a, b), np.maximum(a, b))
        if "NAN" in mods
        else np.where(least, np.fmin(a, b), np.fmax(a, b))
    )


@means("MUFU")
def MUFU(r: Registers, mods: Mods, d: str, a: str) -> None:
    if mods[0].endswith("64H"):
        return r.set(d, SPECIAL[mods[0][:3]]((r.word(a).astype(u64) << 32).view(f64)).view(u64) >> 32)
    return r.set_real(d, SPECIAL[mods[0]](r.real(a)))


def to_half(value: Array, mods: Mods) -> Array:
    if any(m.startswith("BF16") for m in mods):
        bits = value.astype(f32).view(u32)
        return bits + 0x7FFF + (bits >> 16 & 1) >> 16
    return value.astype(f16).view(np.uint16).astype(u32)


def from_half(bits: Array, mods: Mods) -> Array:
    if any(m.startswith("BF16") for m in mods):
        return (bits << 16).view(f32)
    return bits.astype(np.uint16).view(f16).astype(f32)


def set_as(r: Registers, kind: str, d: str, value: Array) -> None:
    return r.set(d, to_half(value, (kind,))) if "16" in kind else r.set_real(d, value, kind == "F64")


def get_as(r: Registers, kind: str, a: str) -> Array:
    return from_half(r.word(a), (kind,)) if "16" in kind else r.real(a, kind == "F64")


def float_kind(mods: Mods) -> str:
    return next((m for m in mods if m in ("F16", "BF16", "F64")), "F32")


@means("I2F", "I2FP")
def I2F(r: Registers, mods: Mods, d: str, a: str) -> None:
    if "U64" in mods or "S64" in mods:
        value = r.wide(a).view(u64 if "U64" in mods else i64)
    else:
        value = narrowed(r.word(a).view(u32 if "U32" in mods else i32), mods)
    set_as(r, float_kind(mods), d, value.astype(f64) if "F64" in mods else rounded(value.astype(f64), mods))


def whole(r: Registers, mods: Mods, a: str) -> Array:
    return np.asarray(next((WHOLE[m] for m in mods if m in WHOLE), np.rint)(get_as(r, float_kind(mods), a)))


@means("F2I", "F2IP")
def F2I(r: Registers, mods: Mods, d: str, a: str, *_: str) -> None:
    kind = next((m for m in mods if m[0] in "US" and m[1:].isdigit()), "S32")
    limits = np.iinfo(f"{'u' * (kind[0] == 'U')}int{kind[1:]}")
    value = np.nan_to_num(whole(r, mods, a).astype(f64)).clip(limits.min, limits.max).astype(limits.dtype)
    return r.set_wide(d, value) if limits.bits == 64 else r.set(d, value)


@means("F2F")
def F2F(r: Registers, mods: Mods, d: str, a: str) -> None:
    target, source = [m for m in mods if m[-2:].isdigit()]
    set_as(r, target, d, get_as(r, source, a))


def pair(r: Registers, mods: Mods, text: str) -> Array:
    if text[0] in "-|":
        return -pair(r, mods, text[1:]) if text[0] == "-" else abs(pair(r, mods, text.replace("|", "")))
    name, _, order = text.partition(".")
    if order == "F32":
        return np.stack([r.real(name)] * 2)
    return np.stack([from_half(r.word(name) >> 16 * int(half), mods) for half in (order or "H0_H1")[1::3]])


def pairs(r: Registers, mods: Mods, operands: Sequence[str]) -> Iterator[Array]:
    """Each operand's (low, high) halves. An immediate is written as two numbers, the high one first."""
    rest = iter(operands)
    for text in rest:
        yield np.array([[number(next(rest))], [number(text)]], f32) if is_number(text) else pair(r, mods, text)


def set_pair(r: Registers, mods: Mods, d: str, value: Array) -> None:
    return (
        r.set_real(d, value[0]) if "F32" in mods else r.set(d, to_half(value[0], mods) | to_half(value[1], mods) << 16)
    )


def on_pairs(f: Callable[..., Any]) -> Meaning:
    return lambda r, mods, d, *operands: set_pair(r, mods, d, f(*pairs(r, mods, operands)))


@means("HSETP2")
def HSETP2(r: Registers, mods: Mods, p: str, q: str, *rest: str) -> None:
    holds = compare(mods, *pairs(r, mods, rest[:-1])) & r.flag(rest[-1])
    r.set_flag(p, holds[0])
    r.set_flag(q, holds[1])


@means("HMNMX2")
def HMNMX2(r: Registers, mods: Mods, d: str, *rest: str) -> None:
    a, b = pairs(r, mods, rest[:-1])
    set_pair(r, mods, d, extreme(mods, a, b, r.flag(rest[-1])))


@means("FSEL")
def FSEL(r: Registers, mods: Mods, d: str, a: str, b: str, p: str) -> None:
    r.set_real(d, np.where(r.flag(p), r.real(a), r.real(b)))


@means("FMNMX")
def FMNMX(r: Registers, mods: Mods, d: str, a: str, b: str, p: str) -> None:
    r.set_real(d, extreme(mods, r.real(a), r.real(b), r.flag(p)))


@means("FRND")
def FRND(r: Registers, mods: Mods, d: str, a: str) -> None:
    set_as(r, float_kind(mods), d, whole(r, mods, a))


@means("FCHK")
def FCHK(r: Registers, mods: Mods, p: str, a: str, b: str) -> None:
    """A division always takes its fast path."""
    r.set_flag(p, False)


@means("F2FP")
def F2FP(r: Registers, mods: Mods, d: str, *sources: str) -> None:
    """Packs floats into a narrower type, or unpacks a pair of 8-bit ones."""
    target, source = [mod for mod in mods if mod in _NARROW or mod in ("F16", "BF16", "TF32", "F32")]
    if target == "TF32":
        return r.set(d, r.real(sources[-1]).view(u32) + 0x1000 & 0xFFFFE000)
    merges = mods[-1].endswith("MERGE_C")
    values: Any
    if source in _NARROW:
        values = [(r.word(sources[0]) >> shift).astype("u1").view(_NARROW[source]).astype(f32) for shift in (0, 8)]
    else:
        values = [r.real(text) for text in sources[: len(sources) - merges][::-1]] if source == "F32" else None
        values = values or pair(r, (), sources[0])
    packed = r.word(sources[-1]) << 16 if merges else r.word("RZ")
    for place, value in enumerate(values):
        value = np.maximum(value, 0) if "RELU" in mods else value
        if target in _NARROW:
            largest = _LARGEST[target]
            packed = packed | value.clip(-largest, largest).astype(_NARROW[target]).view("u1").astype(u32) << 8 * place
        else:
            packed = packed | to_half(value, (target,)) << 16 * place
    return r.set(d, packed)


@means("HSET2")
def HSET2(r: Registers, mods: Mods, d: str, *rest: str) -> None:
    a, b = pairs(r, mods, rest[:-1])
    holds = COMBINE[mods[-1]](compare(mods, a, b), r.flag(rest[-1]))
    return set_pair(r, mods, d, holds) if "BF" in mods else r.set(d, holds[0] * 0xFFFF + holds[1] * 0xFFFF0000)


@means("DSETP")
def DSETP(r: Registers, mods: Mods, p: str, q: str, a: str, b: str, other: str) -> None:
    set_flags(r, mods, p, q, compare(mods, r.real(a, True), r.real(b, True)), other)


def on_doubles(f: Callable[..., Any]) -> Meaning:
    return lambda r, mods, d, *operands: r.set_real(d, f(*(r.real(text, True) for text in operands)), True)


def multiply_add(a: Array, b: Array, c: Array) -> Any:
    return a * b + c


for suffix, operation in ("ADD", np.add), ("MUL", np.multiply), ("FMA", multiply_add):
    means(f"H{suffix}2")(on_pairs(operation))
    means(f"D{suffix}")(on_doubles(operation))
