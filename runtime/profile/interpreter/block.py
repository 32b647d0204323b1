"""Runs one block, with its threads as a vector, and records what each warp issues."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field

import numpy as np

from ikun.model.ir.primitives import Array
from ikun.runtime.profile.errors import NotModelled
from ikun.runtime.profile.interpreter.memory import SPACES, STACK, Memory, Request, access_of
from ikun.runtime.profile.interpreter.registers import MEANINGS, Registers, is_predicate, u32
from ikun.runtime.profile.interpreter.slicing import CONTROL, computed
from ikun.runtime.profile.sass import Function, Instruction
from ikun.runtime.profile.steps import Launch

LONGEST = 8_000_000  # instructions in a block
_PARAMETERS = 0x210  # where they start in constant bank 0


@dataclass
class Trace:
    memory: Memory
    length: int = 0  # in steps: instructions, each run by any number of warps
    runs: list[tuple[int, int, int]] = field(default_factory=list)  # a place, a length, and a mask of the warps
    requests: dict[int, Request] = field(default_factory=dict)  # by step

    def issued(self) -> int:
        return sum(length * warps.bit_count() for _, length, warps in self.runs)

    def steps(self) -> tuple[Array, Array]:
        """The place of each step in the code, and the mask of the warps that ran it."""
        places, lengths, warps = np.array(self.runs).T
        return np.arange(self.length) + (places - lengths.cumsum() + lengths).repeat(lengths), warps.repeat(lengths)


class Interpreter:
    """Runs blocks of one launch. See `Memory` for `cache_lines` and `alone`."""

    def __init__(self, function: Function, launch: Launch, cache_lines: tuple[int, int], alone: bool = True) -> None:
        self.code, self.launch, self.cache_lines, self.alone = function.code, launch, cache_lines, alone
        self.computed = computed(tuple(self.code), launch.feeds_indices)
        self.visited = [at for at, each in enumerate(self.code) if self.computed[at] or each.op in SPACES]
        self.controls = [at for at, each in enumerate(self.code) if each.op in CONTROL]
        # Bank 0 begins with the block's and the grid's sizes, and has the top of the stack at 0x28.
        header = np.array([*launch.block, *launch.grid, 0, 0, 0, 0, STACK], u32).tobytes()
        banks = {**function.constants, 0: header.ljust(_PARAMETERS, b"\0") + launch.parameters()}
        self._banks = {bank: np.frombuffer(data + bytes(4 - len(data) % 4), u32) for bank, data in banks.items()}

    def run(self, block: int) -> Trace:
        with np.errstate(all="ignore"):
            return _Block(self, block).run()

    def registers(self, block: int) -> Registers:
        shape, grid = tuple(self.launch.block), tuple(self.launch.grid)
        r = Registers(-(-math.prod(shape) // 32) * 32, self._banks)
        thread = np.arange(r.threads, dtype=u32)
        within, among = np.unravel_index(thread % math.prod(shape), shape, "F"), np.unravel_index(block, grid, "F")
        for axis, thread_index, block_index in zip("XYZ", within, among):
            r.words[f"SR_TID.{axis}"] = thread_index.astype(u32)
            r.words[f"SR_CTAID.{axis}"] = np.full(r.threads, block_index, u32)
        bit = u32(1) << thread % 32
        r.words |= {"SR_LANEID": thread % 32, "SR_EQMASK": bit, "SR_LTMASK": bit - 1, "SR_LEMASK": 2 * bit - 1}
        r.words |= {"SR_GEMASK": ~(bit - 1), "SR_GTMASK": ~(2 * bit - 1)}
        return r


def _whole_warps(threads: Array) -> Array:
    return np.repeat(threads.reshape(-1, 32).any(1), 32)


def _send(groups: dict[int, Array], at: int, threads: Array) -> None:
    if np.count_nonzero(threads):
        groups[at] = groups[at] | threads if at in groups else threads


class _Block:
    """Threads at one place run together, the earliest place first. They wait for each other where the code says."""

    def __init__(self, interpreter: Interpreter, number: int) -> None:
        self.interpreter, self.code, self.r = interpreter, interpreter.code, interpreter.registers(number)
        self.trace = Trace(Memory(interpreter.launch, self.r, number, interpreter.cache_lines, interpreter.alone))
        self.live: Array = np.arange(self.r.threads) < math.prod(interpreter.launch.block)
        self.ready: dict[int, Array] = {0: self.live}  # the threads at each place
        self.waiting: dict[int, Array] = {}
        self.members: dict[str, Array] = {}  # of each convergence barrier
        self.votes = 0  # of the last barrier that counts

    def run(self) -> Trace:
        while self.ready or self.waiting:
            if not self.ready:
                self._release()
            at = min(self.ready)
            self._straight(at, self.ready.pop(at))
            if self.trace.length > LONGEST:
                raise NotModelled(f"a block that runs more than {LONGEST:,} instructions")
        return self.trace

    def _straight(self, start: int, threads: Array) -> None:
        """Runs through the next instruction that may part the threads, or up to where others are."""
        r, trace, code = self.r, self.trace, self.code
        visited, controls, is_computed = self.interpreter.visited, self.interpreter.controls, self.interpreter.computed
        control = controls[bisect_left(controls, start)]
        stop = min([control + 1, *self.ready])
        unguarded = True if np.count_nonzero(threads) == r.threads else threads
        warps = np.packbits(threads).view(u32) != 0
        for at in visited[bisect_left(visited, start) : bisect_left(visited, stop)]:
            instruction = code[at]
            _, guard, op, mods, operands = instruction[:5]
            active = threads & r.flag(guard) if guard else threads
            r.mask = active if guard else unguarded
            try:
                if op in MEANINGS:
                    MEANINGS[op](r, mods, *operands)
                elif op not in SPACES:
                    raise NotModelled(f"the instruction {op}")
                elif not guard or np.count_nonzero(active):
                    request = trace.memory.run(at, access_of(op, mods, operands), active, is_computed[at])
                    trace.requests[trace.length + at - start] = request
            except (KeyError, TypeError, ValueError, StopIteration) as error:
                raise NotModelled(f"the instruction {instruction.text}") from error
        trace.runs.append((start, stop - start, int.from_bytes(np.packbits(warps, bitorder="little"), "little")))
        trace.length += stop - start
        if stop > control:
            self._control(control, code[control], threads)
        else:
            _send(self.ready, stop, threads)

    def _control(self, at: int, instruction: Instruction, threads: Array) -> None:
        op, operands, r = instruction.op, instruction.operands, self.r
        active = threads & r.flag(instruction.guard) if instruction.guard else threads
        if op in ("BRA", "EXIT", "BREAK") and operands and is_predicate(operands[0]):
            active = active & r.flag(operands[0])
        if op in ("BRA", "CALL") and "DIV" not in instruction.mods:  # here a warp is never found diverged
            if instruction.target < 0 and active.any():
                raise NotModelled(f"the instruction {instruction.text}")
            _send(self.ready, instruction.target, active)
        elif op in ("RET", "BRX"):
            register, *offset = operands[0].split()
            places = r.word(register).astype(np.int64) // 16
            if op == "BRX":
                places += at + 1 + int(offset[0], 16) // 16
            for place in np.unique(places[active]):
                _send(self.ready, int(place), active & (places == place))
        elif op in ("EXIT", "BPT"):
            self.live = self.live & ~active
        elif op in ("BSYNC", "WARPSYNC", "BAR"):
            _send(self.waiting, at, active)
        else:
            if op == "BSSY":
                self.members[operands[0]] = active | self.members.get(operands[0], active) & ~_whole_warps(active)
            elif op == "BREAK":
                self.members[operands[-1]] = self.members[operands[-1]] & ~active
            elif op == "B2R":
                r.mask = active
                r.set(operands[0], self.votes)
                r.set_flag((*operands, "PT")[1], self.votes)
            return _send(self.ready, at + 1, threads)
        if active is not threads:
            _send(self.ready, at + 1, threads & ~active)
        return None

    def _release(self) -> None:
        """Lets go the warps whose lanes have all met; failing that, the earliest, and a block's barrier last."""
        in_warp = sorted(at for at in self.waiting if self.code[at].op != "BAR")
        for at in in_warp:
            here, instruction = self.waiting[at], self.code[at]
            wanted = self.members.get(instruction.operands[0], here) if instruction.op == "BSYNC" else self.live
            met = here & ~_whole_warps(wanted & self.live & ~here)
            if met.any():
                _send(self.waiting, at, self.waiting.pop(at) & ~met)
                _send(self.ready, at + 1, met)
                return
        for at in in_warp[:1] or list(self.waiting):
            here, instruction = self.waiting.pop(at), self.code[at]
            if "RED" in instruction.mods:
                ayes = int(np.count_nonzero(self.r.flag(instruction.operands[-1])[here]))
                self.votes = {"OR": ayes > 0, "AND": ayes == here.sum(), "POPC": ayes}[instruction.mods[1]]
            _send(self.ready, at + 1, here)
