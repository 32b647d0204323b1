"""Compiles a source against the engine, and launches its kernels."""

import ctypes
import functools
import math
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ikun.model.errors import RunError
from ikun.model.fork_gate import delaying_forks
from ikun.runtime import toolchain
from ikun.runtime.simulator.dialects import DIALECTS, Entry
from ikun.runtime.simulator.instrument import DEVICE, READ_ONLY, instrument
from ikun.runtime.toolchain.cache import cached

FOLDER = Path(__file__).parent
POISON = 0x7FFB  # the engine's: a NaN in every float type, and far out of range as an index
RED_ZONE = 4096
ENGINE_STACK = 1 << 16
_SANITIZERS = "array-bounds,signed-integer-overflow,shift-exponent,integer-divide-by-zero,float-cast-overflow,return"

_LOOP_END = re.compile(r"^(?=  br .*!llvm\.loop )", re.M)


class SimulatorFault(RunError):
    """A kernel did what is undefined on a GPU. `lines` are those of the source, the faulting one first."""

    lines: tuple[int, ...] = ()


class _Span(ctypes.Structure):
    _fields_ = (
        ("base", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("name", ctypes.c_char_p),
        ("space", ctypes.c_uint32),
        ("alignment", ctypes.c_uint32),
    )


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_uint64)),
        ("argument_count", ctypes.c_uint64),
        ("buffers", ctypes.POINTER(_Span)),
        ("statics", ctypes.c_void_p),
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("stack_size", ctypes.c_uint64),
        ("shared_limit", ctypes.c_uint32),
        ("dynamic_shared", ctypes.c_uint32),
        ("resident_blocks", ctypes.c_uint32),
        ("line", ctypes.c_uint32),
        ("other_line", ctypes.c_uint32),
        ("message", ctypes.c_char * 600),
    )


def allocate(size: int, misalignment: int = 0) -> NDArray[np.uint8]:
    """Poisoned bytes with no other buffer near, `misalignment` past a multiple of 256."""
    words = np.full((size + 2 * RED_ZONE) // 2 + 256, POISON, np.uint16)
    start = RED_ZONE + (misalignment - words.ctypes.data) % 256
    return words.view(np.uint8)[start : start + size]


@functools.cache
def _own_text() -> str:
    """All that a library depends on besides its source. It is part of the key in the cache."""
    paths = sorted(path for path in FOLDER.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return "".join(path.read_text(encoding="utf-8") for path in paths)


def build_engine(triple: str) -> Path:
    def make(library: Path) -> None:
        flags = ("-x", "c++", "-std=c++20", "-O2", "-fno-exceptions", "-fno-omit-frame-pointer", "-fvisibility=hidden")
        object_file = library.with_suffix(".o")
        toolchain.clang(
            *flags, "-I", FOLDER, "-c", "-o", object_file, text='#include "engine/engine.cpp"', triple=triple
        )
        toolchain.link(object_file, library, triple)

    return cached(triple + _own_text(), ".so", make)


class _Engine:
    """A process has one, whose symbols all kernels share. It runs one launch at a time."""

    _native: ctypes.CDLL

    def __init__(self) -> None:
        self.renew_locks()

    def renew_locks(self) -> None:
        self._loading, self._running = threading.Lock(), threading.Lock()

    @delaying_forks()
    def load(self) -> None:
        with self._loading:
            if not hasattr(self, "_native"):
                self._native = toolchain.load(lambda: build_engine(toolchain.host_triple()), mode=ctypes.RTLD_GLOBAL)

    def run(self, launch: _Launch) -> None:
        """In slices, between which Python handles signals and may fork."""
        with self._running:
            try:
                with delaying_forks():
                    is_paused = self._native.ikun_sim_launch(ctypes.byref(launch))
                while is_paused:
                    with delaying_forks():
                        is_paused = self._native.ikun_sim_resume()
            except BaseException:
                with delaying_forks():
                    self._native.ikun_sim_cancel()
                raise


_engine = _Engine()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_engine.renew_locks)


def build_library(source: str, target: str, triple: str) -> Path:
    """The source's kernels, instrumented, as a library for the CPU that `triple` names."""
    dialect = DIALECTS[target]

    def make(library: Path) -> None:
        wrappers = "\n".join(entry.wrapper() for entry in dialect.entries(source))
        module = toolchain.clang(
            *dialect.flags,
            *("-I", FOLDER / target, "-include", FOLDER / target / "prelude.h"),
            *(
                "-O0",
                "-fsigned-char",
                dialect.contraction_flag(source),
                "-fno-math-errno",
                "-ftrivial-auto-var-init=pattern",
            ),
            *(f"-fsanitize={_SANITIZERS}", "-fsanitize-trap=all", "-fno-sanitize-debug-trap-reasons"),
            *("-fno-omit-frame-pointer", "-fno-asynchronous-unwind-tables", "-Werror=return-type"),
            *("-gline-tables-only", "-Xclang", "-disable-llvm-passes", "-S", "-emit-llvm", "-o", "-"),
            text=f"{dialect.translated(source)}\n{wrappers}\n",
            triple=triple,
        )
        object_file = library.with_suffix(".o")
        text = instrument(_LOOP_END.sub("  call void @ikun_sim_tick()\n", module)) + "declare void @ikun_sim_tick()\n"
        text += f"@ikun_sim_stack = constant i64 {_stack_bound(module)}\n"
        toolchain.clang("-x", "ir", "-O0", "-w", "-c", "-o", object_file, text=text, triple=triple)
        toolchain.link(object_file, library, triple)

    return cached("\0".join((target, triple, source, _own_text())), ".so", make)


def _stack_bound(module: str) -> str:
    """An LLVM constant: the size of all variables of all functions together, and of a spill for each value."""
    variables = ", ".join(re.findall(r"= alloca (ptr|.*?(?=, align))", module))
    variables = re.sub(r" addrspace\(\d\)", "", variables)
    spills = f"[{4 * module.count(' = ')} x i64]"
    return f"ptrtoint (ptr getelementptr ({{{spills}, {variables or 'i8'}}}, ptr null, i32 1) to i64)"


def _three(sizes: Sequence[int]) -> tuple[int, ...]:
    return (*sizes, 1, 1)[:3]


class Program:
    """A compiled source. Raises CompileError if the text is not valid in its language, `cuda` or `metal`."""

    def __init__(self, source: str, target: str) -> None:
        self.source = source
        self._dialect = DIALECTS[target]
        self.entries = {entry.name: entry for entry in self._dialect.entries(source)}
        _engine.load()
        self._library = toolchain.load(lambda: build_library(source, target, toolchain.host_triple()), self)
        needed = ctypes.c_uint64.in_dll(self._library, "ikun_sim_stack").value + ENGINE_STACK
        self._stack_size = 1 << max(18, needed.bit_length())  # of few sizes, so that the engine can keep its stacks

    def launch(
        self,
        name: str,
        grid: Sequence[int],
        block: Sequence[int],
        arguments: Sequence[NDArray[Any] | bytes],
        shared: int = 0,
    ) -> None:
        """Runs `grid` blocks. An argument is a contiguous array for a buffer, or the bytes of a struct or scalar."""
        entry = self.entries[name]
        grid, block = _three(grid), _three(block)
        self._check_launch(entry, grid, block, len(arguments))
        arrays = [np.frombuffer(value, np.uint8).copy() if isinstance(value, bytes) else value for value in arguments]
        spans = _spans(entry, arrays)
        launch = _Launch(
            entry=ctypes.cast(self._library[f"ikun_sim_entry_{name}"], ctypes.c_void_p),
            arguments=(ctypes.c_uint64 * len(arrays))(*(array.ctypes.data for array in arrays)),
            argument_count=len(arrays),
            buffers=(_Span * (len(spans) + 1))(*spans),
            statics=ctypes.cast(self._library["ikun_sim_statics"], ctypes.c_void_p),
            grid=grid,
            block=block,
            stack_size=self._stack_size,
            shared_limit=shared or self._dialect.shared_bytes,
            dynamic_shared=shared,
            resident_blocks=self._dialect.resident_blocks,
        )
        _engine.run(launch)
        if launch.message:
            raise self._fault(name, launch.message.decode(errors="replace"), (launch.line, launch.other_line))

    def _check_launch(self, entry: Entry, grid: Sequence[int], block: Sequence[int], count: int) -> None:
        slots = max((parameter.slot + 1 for parameter in entry.parameters), default=0)
        if count != slots:
            raise self._fault(entry.name, f"it takes {slots} arguments, and was given {count}")
        if min(block) < 1 or math.prod(block) > min(entry.max_threads, 1024):
            raise self._fault(entry.name, f"a block of {block} threads; it may have 1 to {entry.max_threads}")
        if not all(1 <= size <= limit for size, limit in zip(grid, self._dialect.max_grid)):
            raise self._fault(entry.name, f"a grid of {grid} blocks; it may be from 1 to {self._dialect.max_grid}")

    def _fault(self, name: str, message: str, lines: Sequence[int] = ()) -> SimulatorFault:
        text = self.source.split("\n")
        known = tuple(dict.fromkeys(line for line in lines if 0 < line <= len(text)))
        fault = SimulatorFault(
            "".join([f"{name}: {message}", *(f"\n  line {n}: {text[n - 1].strip()}" for n in known)])
        )
        fault.lines = known
        return fault


def _spans(entry: Entry, arrays: Sequence[NDArray[Any]]) -> list[_Span]:
    """One for each buffer. A buffer that is bound twice is writable if either binding is."""
    spans: dict[tuple[int, int], _Span] = {}
    for parameter in sorted(entry.parameters, key=lambda parameter: parameter.read_only):
        array = arrays[parameter.slot]
        if not array.flags.c_contiguous:
            raise ValueError(f"`{parameter.name}` is not contiguous")
        place = array.ctypes.data, array.nbytes
        spans.setdefault(place, _Span(*place, parameter.name.encode(), READ_ONLY if parameter.read_only else DEVICE))
    return list(spans.values())
