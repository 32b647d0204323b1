"""What the integer, logic and warp instructions compute."""

from collections.abc import Sequence
from functools import cache, reduce
from typing import Any

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.interpreter.registers import Mods, Registers, after, i32, i64, is_predicate, means, u32, u64

COMPARE: dict[str, np.ufunc] = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": np.not_equal,
}
COMBINE: dict[str, np.ufunc] = {"AND": np.logical_and, "OR": np.logical_or, "XOR": np.logical_xor}


@cache
def split(operands: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """Into the predicates that lead, the values, and the predicates that trail."""
    at = [i for i, text in enumerate(operands) if not is_predicate(text)]
    return operands[: at[0]], operands[at[0] : at[-1] + 1], operands[at[-1] + 1 :]


def typed(r: Registers, mods: Mods, text: str) -> Array:
    return r.word(text) if "U32" in mods else r.word(text).view(i32)


def addend(text: str, value: Array) -> Array:
    """As the adder sees it: negation is inversion plus one, which may carry."""
    return (~value).astype(u64) + (text[0] == "-") if text[0] in "-~" else value.astype(u64)


def plain(r: Registers, text: str) -> Array:
    return r.word(text) if "0x" in text[:3] else r.word(text.lstrip("-~"))


def add(r: Registers, d: str, carries_out: Sequence[str], total: Any, carries_in: Sequence[str]) -> None:
    for carry in carries_in:
        total = total + r.flag(carry)
    for i, carry in enumerate(carries_out):
        r.set_flag(carry, total >> 32 > i)
    r.set(d, total)


def term(r: Registers, text: str) -> Array:
    return r.word(text).astype(u64) if "0x" in text[:3] else addend(text, plain(r, text))


@means("IADD3", "VIADD")
def IADD3(r: Registers, mods: Mods, d: str, *rest: str) -> None:
    carries_out, values, carries_in = split(rest)
    add(r, d, carries_out, reduce(np.add, (term(r, v) if carries_out else r.word(v) for v in values)), carries_in)


@means("LEA")
def LEA(r: Registers, mods: Mods, d: str, *rest: str) -> None:
    carries_out, (a, b, *high, shift), carries_in = split(rest)
    if not mods and not carries_out:
        return r.set(d, (r.word(a) << int(shift, 16)) + r.word(b))
    value: Array = plain(r, a).view(i32).astype(u64) if "SX32" in mods else plain(r, a).astype(u64)
    if high:
        value |= plain(r, high[0]).astype(u64) << 32
    value = value << int(shift, 16) >> 32 * ("HI" in mods)
    return add(r, d, carries_out, addend(a, value.astype(u32)) + term(r, b), carries_in)


@means("IMAD")
def IMAD(r: Registers, mods: Mods, d: str, *rest: str) -> None:
    carries_out, (a, b, c), carries_in = split(rest)
    if "MOV" in mods:
        return r.set(d, r.word(c))
    if "WIDE" not in mods and "HI" not in mods:
        return add(r, d, (), r.word(a) * r.word(b) + r.word(c), carries_in)
    start = r.wide(c)
    total = typed(r, mods, a).astype(u64) * typed(r, mods, b).astype(u64) + start
    for carry in carries_in:
        total += r.flag(carry)
    for carry in carries_out:
        r.set_flag(carry, total < start)
    return r.set_wide(d, total) if "WIDE" in mods else r.set(d, total >> 32)


def set_flags(r: Registers, mods: Mods, p: str, q: str, holds: Array, other: str) -> None:
    combine, joined = next(COMBINE[m] for m in mods if m in COMBINE), r.flag(other)
    first = combine(holds, joined)
    if q[-1] != "T":
        r.set_flag(q, combine(~holds, joined))
    r.set_flag(p, first)


@means("ISETP")
def ISETP(r: Registers, mods: Mods, p: str, q: str, a: str, b: str, other: str, low: str | None = None) -> None:
    left, right = typed(r, mods, a), typed(r, mods, b)
    holds = COMPARE[mods[0]](left, right)
    set_flags(r, mods, p, q, np.where(left == right, r.flag(low), holds) if low else holds, other)


def look_up(table: str, a: Array, b: Array, c: Array) -> Array:
    result = a ^ a
    for i in range(8):
        if int(table, 16) >> i & 1:
            result |= (a if i & 4 else ~a) & (b if i & 2 else ~b) & (c if i & 1 else ~c)
    return result


@means("LOP3")
def LOP3(r: Registers, mods: Mods, *operands: str) -> None:
    flags, (d, *values, table), (other,) = split(operands)
    result = look_up(table, *map(r.word, values))
    for flag in flags:
        r.set_flag(flag, (result != 0) | r.flag(other))
    r.set(d, result)


@means("PLOP3")
def PLOP3(r: Registers, mods: Mods, p: str, q: str, a: str, b: str, c: str, *tables: str) -> None:
    for flag, value in [(flag, look_up(t, r.flag(a), r.flag(b), r.flag(c))) for flag, t in zip((p, q), tables)]:
        r.set_flag(flag, value)


@means("SHF")
def SHF(r: Registers, mods: Mods, d: str, low: str, count: str, high: str) -> None:
    bits = 64 if "U64" in mods or "S64" in mods else 32
    by = r.word(count) % bits if "W" in mods else np.minimum(r.word(count), bits)
    value = r.word(low).astype(u64) | r.word(high).astype(u64) << 32
    value = value.view(i64) if "S32" in mods or "S64" in mods else value
    r.set(d, (value << by if "L" in mods else value >> by) >> 32 * ("HI" in mods))


@means("PRMT")
def PRMT(r: Registers, mods: Mods, d: str, a: str, choice: str, b: str) -> None:
    pool = r.word(a).astype(u64) | r.word(b).astype(u64) << 32
    result = np.zeros_like(pool)
    for i in range(4):
        pick = r.word(choice) >> 4 * i
        byte = pool >> (pick & 7) * 8 & 255
        result |= np.where(pick & 8, (byte >> 7) * 255, byte) << 8 * i
    r.set(d, result)


def set_extreme(r: Registers, mods: Mods, d: str, least: str, values: Sequence[Array]) -> None:
    result = np.where(r.flag(least), reduce(np.minimum, values), reduce(np.maximum, values))
    r.set(d, np.maximum(result, 0) if "RELU" in mods else result)


@means("VIMNMX", "VIMNMX3", "IMNMX")
def VIMNMX(r: Registers, mods: Mods, d: str, *rest: str) -> None:
    set_extreme(r, mods, d, rest[-1], [typed(r, mods, text) for text in rest[:-1]])


@means("VIADDMNMX")
def VIADDMNMX(r: Registers, mods: Mods, d: str, a: str, b: str, c: str, least: str) -> None:
    set_extreme(r, mods, d, least, [typed(r, mods, a) + typed(r, mods, b), typed(r, mods, c)])


@means("IDP")
def IDP(r: Registers, mods: Mods, d: str, a: str, b: str, c: str) -> None:
    kinds = {"U8": "u1", "S8": "i1", "U16": "u2", "S16": "i2"}
    left, right = (r.word(v).view(kinds[m]).reshape(r.threads, -1).astype(i64) for v, m in zip((a, b), mods[-2:]))
    right = right[:, 2:] if "HI" in mods else right[:, : left.shape[1]]
    r.set(d, (left * right).sum(1) + r.word(c))


@means("FLO")
def FLO(r: Registers, mods: Mods, d: str, *rest: str) -> None:
    place = np.frexp(r.word(rest[-1]).astype(float))[1] - 1
    r.set(d, np.where(place < 0, -1, 31 - place) if "SH" in mods else place)


@means("SGXT")
def SGXT(r: Registers, mods: Mods, d: str, a: str, bits: str) -> None:
    spare = (32 - np.minimum(r.word(bits), 32)).astype(typed(r, mods, a).dtype)
    r.set(d, typed(r, mods, a) << spare >> spare)


@means("P2R", "P2UR")
def P2R(r: Registers, mods: Mods, d: str, bank: str, a: str, mask: str) -> None:
    shift = 8 * int(mods[0][1]) if mods else 0
    bits = sum(r.flag(f"{bank[:-1]}{i}").astype(u32) << i for i in range(7)) << shift
    chosen = r.word(mask) << shift
    r.set(d, r.word(a) & ~chosen | bits & chosen)


@means("R2P")
def R2P(r: Registers, mods: Mods, bank: str, a: str, mask: str = "0xff") -> None:
    for i in range(7):
        if int(mask, 16) >> i & 1:
            r.set_flag(f"{bank[:-1]}{i}", r.word(a) >> i & 1)


def narrowed(value: Array, mods: Mods) -> Array:
    for name, kind in (("U8", "u1"), ("S8", "i1"), ("U16", "u2"), ("S16", "i2")):
        if name in mods:
            return value.astype(kind)
    return value


@means("LDC")
def LDC(r: Registers, mods: Mods, d: str, a: str) -> None:
    return r.set_wide(d, r.wide(a)) if "64" in mods else r.set(d, narrowed(r.word(a), mods))


@means("SHFL")
def SHFL(r: Registers, mods: Mods, p: str, d: str, a: str, b: str, c: str) -> None:
    thread = np.arange(r.threads)
    lane, by, limits = thread % 32, r.word(b).astype(i64) % 32, r.word(c).astype(i64)
    fixed = limits >> 8 & 31
    bound = lane & fixed | limits & 31 & ~fixed
    source = {"UP": lane - by, "DOWN": lane + by, "BFLY": lane ^ by, "IDX": lane & fixed | by & ~fixed}[mods[0]]
    valid = source >= bound if mods[0] == "UP" else source <= bound
    r.set(d, r.word(a)[np.where(valid, thread - lane + source, thread)])
    r.set_flag(p, valid)


def ballot(flags: Array) -> Array:
    return np.packbits(flags, bitorder="little").view(u32)


@means("VOTE", "VOTEU")
def VOTE(r: Registers, mods: Mods, *operands: str) -> None:
    *d, p, source = operands
    votes, voters = ballot(r.flag(source) & r.mask), ballot(r.flag("PT") & r.mask)
    r.set_flag(
        p, {"ANY": votes != 0, "ALL": votes == voters, "EQ": (votes == 0) | (votes == voters)}[mods[0]].repeat(32)
    )
    for name in d:
        r.set(name, votes.repeat(32))


@means("MATCH")
def MATCH(r: Registers, mods: Mods, d: str, a: str) -> None:
    value, active = r.word(a).reshape(-1, 32), (r.flag("PT") & r.mask).reshape(-1, 1, 32)
    r.set(d, ballot((value[:, :, None] == value[:, None, :]) & active))


@means("REDUX")
def REDUX(r: Registers, mods: Mods, d: str, a: str) -> None:
    folds: dict[str, tuple[np.ufunc, int]] = {
        "SUM": (np.add, 0),
        "MIN": (np.minimum, 2**32),
        "MAX": (np.maximum, -(2**31)),
        "OR": (np.bitwise_or, 0),
    }
    fold, start = {**folds, "XOR": (np.bitwise_xor, 0)}.get(mods[0] if mods else "", (np.bitwise_and, -1))
    value = (r.word(a).view(i32) if "S32" in mods else r.word(a)).astype(i64)
    r.set(d, fold.reduce(np.where(r.mask, value, start).reshape(-1, 32), 1).repeat(32))


@means("MOV", "S2R", "S2UR", "R2UR")
def MOV(r: Registers, mods: Mods, *operands: str) -> None:
    d, a, *_ = split(operands)[1]
    r.set(d, r.word(a))


@means("CS2R")
def CS2R(r: Registers, mods: Mods, d: str, a: str) -> None:
    for name in [d] if "32" in mods else [d, after(d)]:
        r.set(name, 0)


@means("SEL")
def SEL(r: Registers, mods: Mods, d: str, a: str, b: str, p: str) -> None:
    r.set(d, np.where(r.flag(p), r.word(a), r.word(b)))


@means("IABS")
def IABS(r: Registers, mods: Mods, d: str, a: str) -> None:
    r.set(d, abs(r.word(a).view(i32)))


@means("POPC")
def POPC(r: Registers, mods: Mods, d: str, a: str) -> None:
    r.set(d, np.bitwise_count(r.word(a)))


@means("BREV")
def BREV(r: Registers, mods: Mods, d: str, a: str) -> None:
    r.set(d, ballot(np.unpackbits(r.word(a).byteswap().view("u1"))))


@means("BMSK")
def BMSK(r: Registers, mods: Mods, d: str, at: str, bits: str) -> None:
    r.set(d, (u32(1) << r.word(bits)) - 1 << r.word(at))
