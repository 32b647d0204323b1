"""`cpu`: the C++ target, optimised for this processor and spread over its cores."""

import ctypes
import functools
import os
import re
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ikun.emit.host.base import Dim3
from ikun.lowering.plan import Launch
from ikun.runtime import toolchain
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.direct import DirectKernel, is_plain
from ikun.runtime.calling.host import MemoryHost
from ikun.runtime.calling.kernel import PlanKernel
from ikun.runtime.toolchain.cache import cached

if TYPE_CHECKING:
    from ikun.emit import Compiled

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BYTES_WORTH_A_THREAD = 1 << 20
_LONG_RUN = 400  # statements, as in an unrolled sorting network

# What the thread pool calls: one block of a launch. It may stop a thread between the two addresses of IKUN_CODE.
_TASKS = """
namespace on_host {}
using namespace on_host;
#ifdef _WIN32
#define IKUN_EXPORT extern "C" __declspec(dllexport)
#define IKUN_CODE nullptr, nullptr
#else
#define IKUN_EXPORT extern "C" __attribute__((visibility("default")))
#define IKUN_CODE ikun_code_start, ikun_code_end
#endif
#ifdef __APPLE__
extern const char ikun_code_start[] __asm("section$start$__TEXT$__text");
extern const char ikun_code_end[] __asm("section$end$__TEXT$__text");
#else
extern const char ikun_code_start[] __asm("__ehdr_start") __attribute__((visibility("hidden")));
extern const char ikun_code_end[] __asm("_etext") __attribute__((visibility("hidden")));
#endif
struct IkunPointer { void* to; template <typename T> operator T*() const { return (T*)to; } };
struct IkunReference { void* to; template <typename T> operator const T&() const { return *(T*)to; } };
struct IkunEntry { void (*run)(void**, int, int); const char *code_start, *code_end; };
#define IKUN_TASK(entry, ...) \\
    static void ikun_block_##entry(void** buffers, int block, int blocks) { entry(__VA_ARGS__ block, blocks); } \\
    IKUN_EXPORT const IkunEntry ikun_task_##entry = {ikun_block_##entry, IKUN_CODE};
"""


def load(compiled: "Compiled") -> PlanKernel:
    host = CpuHost(Library(compiled.source, compiled.plan.launches))
    return DirectKernel(compiled.plan, host) if is_plain(compiled.plan) else PlanKernel(compiled.plan, lambda: host)


def _task(entry: str, launch: Launch) -> str:
    count = len(launch.buffers)
    arguments = [f"IkunPointer{{buffers[{index}]}}," for index in range(count)]
    info = f"IkunReference{{buffers + {count}}}," if launch.info else ""
    return f"IKUN_TASK({entry}, {' '.join(arguments)} {info})\n"


@functools.cache
def _native_flags() -> tuple[tuple[str, ...], str]:
    """The flags for this processor, and a text that tells it from others that may share the cache."""
    triple = toolchain.host_triple()
    flags = ("-x", "c++", "-mcpu=native" if triple.startswith("aarch64") else "-march=native")
    return flags, toolchain.clang(*flags, "-E", "-dM", text="", triple=triple)


def _longest_run(source: str) -> int:
    """The most statements that stand in a row, with no loop or branch between them."""
    return max(run.count(";") for run in re.split("[{}]", source))


def build_library(source: str) -> Path:
    """C++ with no headers, as an optimised library for this machine."""
    (native, processor), triple = _native_flags(), toolchain.host_triple()
    flags = (*native, "-std=c++17", "-O3", "-fno-math-errno", "-fno-trapping-math", "-fno-exceptions", "-fno-rtti")
    flags += ("-fno-strict-aliasing", "-fno-threadsafe-statics", "-fvisibility=hidden", "-w")
    flags += ("-fno-finite-loops",)  # C++ may assume that a loop ends, and make up the result of one that does not
    # Narrow types fill whole vectors, and the fields of wide records are shuffled apart, not gathered.
    flags += ("-mllvm", "-vectorizer-maximize-bandwidth", "-mllvm", "-max-interleave-group-factor=16")
    flags += ("-mllvm", "-disable-loop-idiom-memcpy")  # for a row of a tile, the call costs more than the copy
    if _longest_run(source) > _LONG_RUN:  # these two passes take quadratic time or worse there, and gain little
        flags += ("-fno-slp-vectorize", "-mllvm", "-disable-lsr")

    def make(library: Path) -> None:
        toolchain.clang(*flags, "-c", "-o", library.with_suffix(".o"), text=source, triple=triple)
        toolchain.link(library.with_suffix(".o"), library, triple)

    return cached(f"{processor}{flags}{source}", ".so", make)


def build_thread_pool(triple: str) -> Path:
    source = Path(__file__).with_name("thread_pool.cpp").read_text("utf-8")

    def make(library: Path) -> None:
        flags = ("-x", "c++", "-std=c++17", "-O1", "-fno-exceptions", "-fvisibility=hidden")
        object_file = library.with_suffix(".o")
        toolchain.clang(*flags, *toolchain.system_headers(triple), "-c", "-o", object_file, text=source, triple=triple)
        toolchain.link(object_file, library, triple)

    return cached(triple + source, ".so", make)


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))


def _data(array: Array) -> int:
    """NumPy's PyArray_DATA, the first field after the object's header. `array.ctypes.data` takes five times as long."""
    return ctypes.c_size_t.from_address(id(array) + object.__basicsize__).value


class Library:
    def __init__(self, source: str, launches: Sequence[Launch]) -> None:
        self.tasks: dict[str, int] = {}  # the address of each IkunEntry
        tasks = {variant.entry: _task(variant.entry, launch) for launch in launches for variant in launch.variants}
        if tasks:
            _thread_pool()
            loaded = toolchain.load(lambda: build_library(source + _TASKS + "".join(tasks.values())), self)
            self.tasks = {entry: _address(loaded, f"ikun_task_{entry}") for entry in tasks}

    @classmethod
    def of_host_kernels(cls, compiled: "Compiled") -> "Library":
        launches = [launch for launch in compiled.plan.launches if launch.place == "host"]
        return cls(compiled.host_source if launches else "", launches)


class _ThreadPool:
    """`thread_pool.cpp`, which stays loaded since its threads live in it."""

    def __init__(self) -> None:
        native = toolchain.load(lambda: build_thread_pool(toolchain.host_triple()))
        # Called with the GIL, which it lets go of itself, so that it can raise what a signal's handler raised.
        self.run = ctypes.PYFUNCTYPE(None, ctypes.c_char_p)(("run", native))
        self.copy = _address(native, "copy")
        python = ctypes.pythonapi
        main_thread = ctypes.c_size_t(threading.main_thread().ident or 0)
        native.set_up(main_thread, python.PyEval_SaveThread, python.PyEval_RestoreThread, python.PyErr_CheckSignals)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=native.forget_threads)


_thread_pool = functools.cache(_ThreadPool)


class CpuHost(MemoryHost):
    def __init__(self, library: Library) -> None:
        self.library = library

    @property
    def cpu(self) -> MemoryHost:  # type: ignore[override]
        return self

    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        addresses, blocks = map(_data, buffers), grid[0]
        task = struct.pack(f"Pii{len(buffers)}P", self.library.tasks[entry], blocks, min(blocks, CORES), *addresses)
        _thread_pool().run(task + info)

    def copy(self, target: Array, source: Array, size: int, target_offset: int, source_offset: int) -> None:
        threads = min(size // BYTES_WORTH_A_THREAD, CORES)
        if threads < 2 or not self.library.tasks:  # with no kernels, there may be no compiler
            super().copy(target, source, size, target_offset, source_offset)
            return
        addresses = target.ctypes.data + target_offset, source.ctypes.data + source_offset
        _thread_pool().run(struct.pack("PiiPPN", _thread_pool().copy, threads, threads, *addresses, size))
