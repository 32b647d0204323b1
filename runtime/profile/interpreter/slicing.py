"""Which instructions must really be computed: those that a branch or an address depends on.

The others are only counted, which spares most of the arithmetic of most kernels.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.errors import NotModelled
from ikun.runtime.profile.interpreter import floats, integers, traffic  # noqa: F401 (the first two fill MEANINGS)
from ikun.runtime.profile.interpreter.memory import SPACES, access_of
from ikun.runtime.profile.interpreter.registers import FLAGS, MEANINGS, WORDS, Mods, Registers
from ikun.runtime.profile.sass import Instruction

CONTROL = {"BRA", "BRX", "CALL", "RET", "EXIT", "BPT", "BSSY", "BREAK", "BSYNC", "WARPSYNC", "BAR", "B2R"}
ONLY_COUNTED = {
    "NOP", "YIELD", "MEMBAR", "ERRBAR", "CGAERRBAR", "CCTL", "FENCE", "NANOSLEEP", "ENDCOLLECTIVE", "DEPBAR",
    "LDGDEPBAR", "HMMA", "IMMA", "QMMA", "DMMA", "MOVM",
}  # fmt: skip

# A set of registers and memories is an integer. The atomics of global memory count as a memory of their own.
_BITS = {name: 1 << at for at, name in enumerate([*WORDS, *FLAGS, "shared", "local", "global", "atomics"])}
_BITS["generic"] = _BITS["shared"] | _BITS["local"] | _BITS["global"] | _BITS["atomics"]
_MEMORIES = _BITS["generic"]


class _Probe(Registers):
    """Notes what an instruction reads and writes, so that no second table has to say it."""

    reads = writes = 0

    def word(self, text: str) -> Array:
        self.reads |= _BITS.get(text, 0)
        return super().word(text)

    def real(self, text: str, double: bool = False) -> Array:
        self.reads |= _BITS.get(text, 0)
        return super().real(text, double)

    def flag(self, text: str) -> Array:
        self.reads |= _BITS.get(text.lstrip("!"), 0)
        return super().flag(text)

    def set(self, name: str, value: Any) -> None:
        self.writes |= _BITS.get(name, 0)

    def set_real(self, name: str, value: Array, double: bool = False) -> None:
        super().set_real(name, value, True) if double else self.set(name, value)

    set_flag = set


def _all(names: Sequence[str]) -> int:
    return sum({_BITS.get(name.lstrip("!"), 0) for name in names})


def _effects(probe: _Probe, op: str, mods: Mods, operands: tuple[str, ...]) -> tuple[int, int, int]:
    """What an instruction always needs, what it writes, and what it needs for that."""
    probe.reads = probe.writes = 0
    if op in MEANINGS:
        MEANINGS[op](probe, mods, *operands)
        return 0, probe.writes, probe.reads
    if op not in SPACES:
        return _all([text.split()[0] for text in operands]) * (op in CONTROL and op != "B2R"), 0, 0
    access, memory = access_of(op, mods, operands), _BITS[SPACES[op]]
    probe.address(access.address)
    always, results = probe.reads, _all([name for first in access.results for name in access.registers(first)])
    if op == "LDGSTS":
        probe.address(access.values[0])
        return always, memory, probe.reads
    values = _all([name for first in access.values for name in access.registers(first)])
    if access.kind == traffic.LOAD:
        return always, results, 0 if "CONSTANT" in mods else memory
    if access.kind == traffic.STORE:
        return always, memory, values
    own = _BITS["atomics"] if SPACES[op] == "global" else memory
    return always, results | memory | own, values | own


def _successors(code: Sequence[Instruction], at: int) -> list[int]:
    instruction = code[at]
    following = [at + 1] if at + 1 < len(code) else []
    if instruction.op == "RET":
        return following + [place + 1 for place, each in enumerate(code) if each.op == "CALL"]
    if instruction.op == "BRX":
        return list(range(len(code)))
    return following + [instruction.target] * (instruction.op in ("BRA", "CALL") and instruction.target >= 0)


@lru_cache(16)
def computed(code: tuple[Instruction, ...], keeps_stores: bool) -> list[bool]:
    """For each instruction, whether its values matter. With `keeps_stores`, all that goes to global memory does."""
    probe, effects, needed = _Probe(32, {}), [], []
    with np.errstate(all="ignore"):
        for each in code:
            try:
                always, writes, reads = _effects(probe, each.op, each.mods, each.operands)
                is_known = any(each.op in known for known in (MEANINGS, SPACES, CONTROL, ONLY_COUNTED))
            except (KeyError, TypeError, ValueError, StopIteration, NotModelled):
                always, writes, reads, is_known = 0, 0, 0, False
            guard = _all([each.guard or ""])
            steers = each.op in CONTROL or each.op in SPACES
            effects.append((always | guard * steers, writes, reads | guard, 0 if guard else writes & ~_MEMORIES))
            needed.append(not is_known)  # so that it is refused if it ever runs
    successors = [_successors(code, at) for at in range(len(code))]
    # A memory that matters anywhere matters everywhere, since other threads are elsewhere in the code.
    live, memories, changed = [0] * len(code), _BITS["global"] * keeps_stores, True
    while changed:
        changed = False
        for at in reversed(range(len(code))):
            (always, writes, reads, kills), later = effects[at], memories
            for successor in successors[at]:
                later |= live[successor]
            before = later & ~kills | always
            if later & writes:
                needed[at], before = True, before | reads
            if before != live[at]:
                live[at], memories, changed = before, memories | before & _MEMORIES, True
    return needed
