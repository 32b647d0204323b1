"""Loads, stores and atomics of one block. Other blocks do not run, so what they would have done is made up here."""

import math
from collections import Counter, defaultdict
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.errors import NotModelled
from ikun.runtime.profile.interpreter import traffic
from ikun.runtime.profile.interpreter.integers import narrowed
from ikun.runtime.profile.interpreter.registers import Mods, Registers, after, f16, f32, f64, i32, is_predicate, u32
from ikun.runtime.profile.steps import ADDRESS_SHIFT, Buffer, Launch

STACK = 1 << 14  # bytes for each thread
SPACES = {
    **dict.fromkeys(["LDG", "STG", "ATOMG", "REDG"], "global"),
    **dict.fromkeys(["LDS", "STS", "ATOMS", "LDGSTS", "LDSM", "STSM"], "shared"),
    **dict.fromkeys(["LDL", "STL"], "local"),
    **dict.fromkeys(["LD", "ST", "ATOM", "RED"], "generic"),
}
_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "S64": 8, "F64": 8, "F32x2": 8, "128": 16, "F32x4": 16}
_ATOMIC_TYPES = {"F32": f32, "F64": f64, "F16": f16, "S32": i32, "S64": "i8"}
_COMBINES: dict[str, np.ufunc] = {
    "ADD": np.add, "POPC": np.add, "MIN": np.minimum, "MAX": np.maximum,
    "AND": np.bitwise_and, "OR": np.bitwise_or, "XOR": np.bitwise_xor,
}  # fmt: skip
_READY = (2, 3, 0xFFFFFFFF, 0x80000000, 1)  # tried in turn as the flag that a block spins on


class Access(NamedTuple):
    """A memory instruction, taken apart."""

    op: str
    mods: Mods
    kind: int
    width: int  # bytes for each lane
    address: str
    results: tuple[str, ...]  # the first register of each
    values: tuple[str, ...]  # that it stores or combines; for `cp.async`, the address in shared memory

    def registers(self, first: str) -> list[str]:
        return [after(first, word) for word in range(max(self.width // 4, 1))]


@cache
def access_of(op: str, mods: Mods, operands: tuple[str, ...]) -> Access:
    place = max(at for at, text in enumerate(operands) if "[" in text)
    kind = traffic.LOAD if op[:2] == "LD" else traffic.STORE if op[:2] == "ST" else traffic.ATOMIC
    width = next((_WIDTHS[mod] for mod in mods if mod in _WIDTHS), 4)
    before, behind = (
        tuple(x for x in part if not is_predicate(x)) for part in (operands[:place], operands[place + 1 :])
    )
    if op == "LDGSTS":
        return Access(op, mods, kind, width, operands[place], (), before)
    if op in ("LDSM", "STSM"):  # counted, but no values move
        return Access(op, mods, kind, 16, operands[place], (), ())
    return Access(op, mods, kind, width, operands[place], tuple(text for text in before if text != "RZ"), behind)


class Request(NamedTuple):
    buffer: int  # its number, or 0 for shared and local memory
    kind: int
    counts: Array  # a row of `traffic`'s columns for each warp
    repeats_poll: bool


class Memory:
    """`cache_lines` is the block's share of the L1 and of the L2.

    Unless `alone` is false, the block stands for all that ran before it, and draws the ticket that it then would.
    """

    def __init__(self, launch: Launch, r: Registers, block: int, cache_lines: tuple[int, int], alone: bool) -> None:
        self._r, self._buffers, self._cache_lines, self._alone = r, launch.buffers, cache_lines, alone
        self._block, self._blocks, self._threads = block, math.prod(launch.grid), np.arange(r.threads)
        self._shared, self._local = np.zeros(1 << 18, np.uint8), np.zeros(r.threads * STACK, np.uint8)
        self._stamps, self._scratch = traffic.new_stamps(), np.empty((3, 32), np.int64)
        self._polled: dict[int, Array] = {}
        self._bank_counts: dict[tuple[bytes, int, bool], Array] = {}
        self.spins, self.tickets = Counter[int](), Counter[int]()  # by place in the code
        self.atomic_turns: dict[int, float] = defaultdict(float)  # by kilobyte
        self.strays = 0  # requests outside their buffer: a sign that the made-up values misled the kernel

    def run(self, at: int, access: Access, active: Array, moves_values: bool) -> Request:
        addresses = self._r.address(access.address)
        if self._r.mask is not True:
            addresses = np.where(active, addresses, -1)
        highest = 0 if access.op != "LDGSTS" and SPACES[access.op] in ("shared", "local") else int(addresses.max())
        if (number := highest >> ADDRESS_SHIFT) > 0:
            return self._global(at, access, active, addresses, number, highest, moves_values)
        kind, width, counted, data = access.kind, access.width, addresses, self._shared
        if access.op in ("LDSM", "STSM"):
            rows = 8 * int(access.mods[-1]) if access.mods[-1] in "24" else 8
            counted = np.where(self._threads % 32 < rows, addresses, -1)
        elif SPACES[access.op] == "local":
            counted = np.where(active, self._threads * width, -1)
            data, addresses = self._local, addresses % STACK + self._threads * STACK
        if moves_values:
            self._move(at, access, data, addresses, active, False)
        return Request(0, kind, self._banks(counted, width, kind != traffic.ATOMIC or "POPC" in access.mods), False)

    def _new_counts(self) -> Array:
        return np.zeros((self._r.threads // 32, traffic.COLUMNS), f32)

    def _banks(self, addresses: Array, width: int, merging: bool) -> Array:
        key = addresses.tobytes(), width, merging  # a loop over tiles makes the same requests again and again
        if (counts := self._bank_counts.get(key)) is None:
            traffic.shared_request(addresses, width, merging, counts := self._new_counts(), self._scratch)
            if len(self._bank_counts) < 4096:
                self._bank_counts[key] = counts
        return counts

    def _global(
        self, at: int, access: Access, active: Array, addresses: Array, number: int, highest: int, moves_values: bool
    ) -> Request:
        buffer = self._buffers.get(number) or Buffer(0, np.uint8)
        self.strays += highest % (1 << ADDRESS_SHIFT) >= buffer.size
        kind, repeats, counts = access.kind, False, self._new_counts()
        if kind == traffic.LOAD and "STRONG" in access.mods:
            kind, repeats = traffic.UNCACHED_LOAD, self._is_spinning(at, addresses, active)
        traffic.global_request(addresses, access.width, kind, self._stamps, *self._cache_lines, counts, self._scratch)
        if repeats:
            for name in (name for first in access.results for name in access.registers(first)):
                self._r.set(name, _READY[self.spins[at] - 1])
        elif moves_values:
            is_ticket = kind == traffic.ATOMIC and self._alone and access.results and np.count_nonzero(active) == 1
            self._move(at, access, buffer.data, addresses % (1 << ADDRESS_SHIFT), active, bool(is_ticket))
        if kind == traffic.ATOMIC:
            lanes = active.reshape(-1, 32).sum(1)
            shares = (counts[:, traffic.WRITTEN] / np.maximum(lanes, 1)).repeat(32)[active]
            kilobytes, which = np.unique(addresses[active] >> 10, return_inverse=True)
            for kilobyte, turns in zip(kilobytes.tolist(), np.bincount(which, shares).tolist()):
                self.atomic_turns[kilobyte] += turns
        return Request(number, kind, counts, repeats)

    def _is_spinning(self, at: int, addresses: Array, active: Array) -> bool:
        again = at in self._polled and np.array_equal(self._polled[at][active], addresses[active])
        self._polled[at], self.spins[at] = addresses, self.spins[at] + 1 if again else 0
        if self.spins[at] > len(_READY):
            raise NotModelled("a wait for another block that none of the usual flags ends")
        return again

    def _move(self, at: int, access: Access, data: Array, offsets: Array, active: Array, is_ticket: bool) -> None:
        r, part = self._r, min(access.width, 4)
        cells, index = data.view(f"u{part}"), offsets % len(data) // part
        if access.op == "LDGSTS":
            targets = r.address(access.values[0])[active] // 4
            for word in range(access.width // 4):
                self._shared.view(u32).put(targets + word, cells.take(index[active] + word, mode="wrap"), "wrap")
        elif access.kind == traffic.LOAD:
            for word, name in enumerate(access.registers(access.results[0])):
                r.set(name, narrowed(cells.take(index + word, mode="wrap"), access.mods))
        elif access.kind == traffic.STORE:
            for word, name in enumerate(access.registers(access.values[0]) if access.values else ()):
                cells.put(index[active] + word, r.word(name)[active], "wrap")
        elif access.width < 16 and not any("x2" in mod for mod in access.mods):  # vectors are only counted
            self._atomic(at, access, data, offsets % len(data) // access.width, active, is_ticket)

    def _atomic(self, at: int, access: Access, data: Array, index: Array, active: Array, is_ticket: bool) -> None:
        r, mods, is_wide = self._r, access.mods, access.width == 8
        dtype: Any = next((_ATOMIC_TYPES[mod] for mod in mods if mod in _ATOMIC_TYPES), f"u{access.width}")
        values = [(r.wide if is_wide else r.word)(text).view(dtype) for text in access.values]
        values = values or [np.ones(r.threads, dtype)]
        cells, combine = data.view(dtype), next((_COMBINES[mod] for mod in mods if mod in _COMBINES), None)
        old = cells[index]
        if is_ticket and (combine is np.add or "INC" in mods):  # as if the blocks had come in order
            turn = self._block + self.tickets[at] * self._blocks
            old = old + values[0] * turn if combine else (old + turn) % (values[0] + 1)
            self.tickets[at] += 1
        elif combine and not access.results:
            combine.at(cells, index[active], values[0][active])
        else:
            for thread in np.flatnonzero(active):
                was = old[thread] = cells[index[thread]]
                given = values[-1][thread]
                if "CAS" in mods or "CAST" in mods:
                    given = given if was == values[0][thread] else was
                elif "INC" in mods:
                    given = 0 if was >= given else was + 1
                cells[index[thread]] = combine(was, given) if combine else given
        for name in access.results:
            result = old == values[0] if "CAST" in mods else old.view(f"u{access.width}")
            r.set_wide(name, result.astype("u8")) if is_wide else r.set(name, result)
