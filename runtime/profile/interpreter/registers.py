"""The registers of a block's threads, as NumPy vectors that are read and written by an operand's text."""

import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.errors import NotModelled

u32, i32, u64, i64, f16, f32, f64 = np.uint32, np.int32, np.uint64, np.int64, np.float16, np.float32, np.float64
WORDS = [*(f"R{i}" for i in range(255)), *(f"UR{i}" for i in range(63))]
FLAGS = [f"{kind}{i}" for kind in ("P", "UP") for i in range(7)]

Mods = tuple[str, ...]
Meaning = Callable[..., None]
"""What an instruction computes. It takes the registers, its modifiers and its operands."""


@cache
def is_predicate(text: str) -> bool:
    return bool(re.fullmatch(r"!?U?P[\dT]", text))


@cache
def is_number(text: str) -> bool:
    return bool(re.fullmatch(r"[-+]?([\d.]+(e[-+]\d+)?|INF|[QS]NAN)", text))


@cache
def after(name: str, count: int = 1) -> str:
    """The register or constant that lies `count` words on."""
    if name.endswith("Z"):
        return name
    if name[0] == "c":
        return re.sub(r"(0x\w+|U?R\w+)\]$", lambda at: f"{at[1]}+{4 * count:#x}]", name)
    return re.sub(r"\d+", lambda number: str(int(number[0]) + count), name)


@cache
def terms(address: str) -> list[str]:
    return address[address.rindex("[") + 1 : -1].split("+")


def number(text: str) -> float:
    return float(re.sub("[QS]", "", text))


class Registers:
    def __init__(self, threads: int, banks: Mapping[int, Array]) -> None:
        self.threads, self.banks = threads, banks
        names = [*WORDS, "RZ", "URZ", "SRZ"]
        file = np.zeros((len(names), threads), u32)
        self.words: dict[str, Array] = dict(zip(names, file))
        self.floats: dict[str, Array] = dict(zip(names, file.view(f32)))
        self.flags: dict[str, Array] = {name: np.full(threads, name[-1] == "T") for name in (*FLAGS, "PT", "UPT")}
        self.mask: Any = True  # the threads that a write reaches

    def word(self, text: str) -> Array:
        if (known := self.words.get(text)) is not None:
            return known
        if "0x" in text[:3]:
            return self.words.setdefault(text, np.full(self.threads, int(text, 16) % 2**32, u32))
        if text[0] in "-~":
            return -self.word(text[1:]) if text[0] == "-" else ~self.word(text[1:])
        if text[0] == "c":
            bank, at = self.banks.get(int(text[2:5], 16), np.zeros(1, u32)), self.address(text)
            value = bank[at // 4 % len(bank)] >> (at % 4 * 8).astype(u32)
            return value if "R" in text else self.words.setdefault(text, value)
        if text[-3:-1] in (".B", ".H"):
            return self.word(text[:-3]) >> int(text[-1]) * (8 if text[-2] == "B" else 16)
        if text.startswith("SR"):
            return self.words["RZ"]
        raise NotModelled(f"the operand {text}")

    def wide(self, text: str) -> Array:
        if "0x" in text[:3]:
            return self.word(text).view(i32).astype(u64)
        if text[0] in "-~":
            return -self.wide(text[1:]) if text[0] == "-" else ~self.wide(text[1:])
        return self.word(text).astype(u64) | self.word(after(text)).astype(u64) << 32

    def real(self, text: str, double: bool = False) -> Array:
        if not double and (known := self.floats.get(text)) is not None:
            return known
        if is_number(text):
            if double:
                return np.full(self.threads, number(text), f64)
            return self.floats.setdefault(text, np.full(self.threads, number(text), f32))
        if text[0] in "-|":
            return -self.real(text[1:], double) if text[0] == "-" else abs(self.real(text[1:-1], double))
        return self.wide(text).view(f64) if double else self.word(text).view(f32)

    def flag(self, text: str) -> Array:
        return ~self.flags[text[1:]] if text[0] == "!" else self.flags[text]

    def address(self, text: str) -> Array:
        total: Any = 0
        for term in terms(text):
            name, _, suffix = term.partition(".")
            if "0x" in term:
                total = total + int(term, 16)
            elif suffix == "64" or (name[0] == "U" and ".U32" in text):
                total = total + self.wide(name).view(i64)
            else:
                total = total + self.word(name).view(i32).astype(i64) * (int(suffix[1:]) if suffix[:1] == "X" else 1)
        return total if np.ndim(total) else np.full(self.threads, total)

    def set(self, name: str, value: Any) -> None:
        if name[-1] != "Z":
            np.copyto(self.words[name], value, "unsafe", self.mask)

    def set_wide(self, name: str, value: Array) -> None:
        self.set(name, value)
        self.set(after(name), value >> 32)

    def set_real(self, name: str, value: Array, double: bool = False) -> None:
        if double:
            self.set_wide(name, value.astype(f64).view(u64))
        elif name[-1] != "Z":
            np.copyto(self.floats[name], value, "unsafe", self.mask)

    def set_flag(self, name: str, value: Any) -> None:
        if name[-1] != "T":
            np.copyto(self.flags[name], value, "unsafe", self.mask)


MEANINGS: dict[str, Meaning] = {}


def means(*mnemonics: str) -> Callable[[Meaning], Meaning]:
    """Each is also an instruction of the uniform datapath, with a U before its name."""

    def register(meaning: Meaning) -> Meaning:
        MEANINGS.update({prefix + name: meaning for name in mnemonics for prefix in ("", "U")})
        return meaning

    return register
