"""`cpu`: the C++ target, optimised for this processor and spread over its cores."""

import ctypes
import functools
import os
import struct
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ikun.lowering.plan import Launch
from ikun.runtime import toolchain
from ikun.runtime.arguments import Array
from ikun.runtime.devices.host import MemoryHost
from ikun.runtime.kernel import PlanKernel

if TYPE_CHECKING:
    from ikun.emit import Compiled

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
BYTES_WORTH_A_THREAD = 1 << 20

# Each thread takes blocks from the task's counter until none are left.
_TASKS = """
namespace on_host {}
using namespace on_host;
#ifdef _WIN32
#define IKUN_EXPORT extern "C" __declspec(dllexport)
#else
#define IKUN_EXPORT extern "C" __attribute__((visibility("default")))
#endif
struct IkunPointer { void* to; template <typename T> operator T*() const { return (T*)to; } };
struct IkunReference { void* to; template <typename T> operator const T&() const { return *(T*)to; } };
struct IkunTask { int next, blocks; void* buffers[]; };
#define IKUN_TASK(entry, ...) IKUN_EXPORT void ikun_task_##entry(IkunTask* task) { \\
    for (int block; (block = __atomic_fetch_add(&task->next, 1, __ATOMIC_RELAXED)) < task->blocks;) \\
        entry(__VA_ARGS__ block, task->blocks); }
"""


def load(compiled: "Compiled") -> PlanKernel:
    host = CpuHost(Library(compiled.source, compiled.plan.launches))
    return PlanKernel(compiled.plan, lambda: host)


def _task(entry: str, launch: Launch) -> str:
    count = len(launch.buffers)
    arguments = [f"IkunPointer{{task->buffers[{index}]}}," for index in range(count)]
    info = f"IkunReference{{task->buffers + {count}}}," if launch.info else ""
    return f"IKUN_TASK({entry}, {' '.join(arguments)} {info})\n"


@functools.cache
def _native_flags() -> tuple[tuple[str, ...], str]:
    """The flags for this processor, and a text that tells it from others that may share the cache."""
    triple = toolchain.host_triple()
    flags = ("-x", "c++", "-mcpu=native" if triple.startswith("aarch64") else "-march=native")
    return flags, toolchain.clang(*flags, "-E", "-dM", text="", triple=triple)


def build_library(source: str) -> Path:
    """C++ with no headers, as an optimised library for this machine."""
    (native, processor), triple = _native_flags(), toolchain.host_triple()
    flags = (*native, "-std=c++17", "-O3", "-fno-math-errno", "-fno-trapping-math", "-fno-exceptions", "-fno-rtti")
    flags += ("-fno-strict-aliasing", "-fno-threadsafe-statics", "-fvisibility=hidden", "-w")

    def make(library: Path) -> None:
        toolchain.clang(*flags, "-c", "-o", library.with_suffix(".o"), text=source, triple=triple)
        toolchain.link(library.with_suffix(".o"), library, triple)

    return toolchain.cached(f"{processor}{flags}{source}", ".so", make)


class Library:
    def __init__(self, source: str, launches: Sequence[Launch]) -> None:
        self.tasks: dict[str, Any] = {}
        tasks = {variant.entry: _task(variant.entry, launch) for launch in launches for variant in launch.variants}
        if tasks:
            loaded = toolchain.load(build_library(source + _TASKS + "".join(tasks.values())), self)
            self.tasks = {entry: loaded[f"ikun_task_{entry}"] for entry in tasks}

    @classmethod
    def of_host_kernels(cls, compiled: "Compiled") -> "Library":
        launches = [launch for launch in compiled.plan.launches if launch.place == "host"]
        return cls(compiled.host_source if launches else "", launches)


class _Crew:
    """The threads that help with a task. `crew.cpp` has the other half."""

    def __init__(self) -> None:
        self.native = toolchain.load(build_library(Path(__file__).with_name("crew.cpp").read_text("utf-8")), self)
        self._board = (ctypes.c_uint64 * 8)()
        self._threads = ThreadPoolExecutor(max(CORES - 1, 1), "ikun-cpu")
        self._in_use = threading.Lock()

    def share(self, run: Any, task: Any, threads: int) -> None:
        if not self._in_use.acquire(blocking=False):  # another caller is keeping the cores busy
            run(task)
            return
        try:
            for _ in range(self.native.offer(self._board, run, task, threads - 1)):
                self._threads.submit(self.native.serve, self._board)
        finally:  # even on an interrupt: the helpers must be done with the buffers before those are freed
            try:
                self.native.finish(self._board)
            finally:
                self._in_use.release()


@functools.cache
def _crew(process: int) -> _Crew:
    """By process, since a fork's child has none of its parent's threads."""
    return _Crew()


class CpuHost(MemoryHost):
    def __init__(self, library: Library) -> None:
        self.library = library

    @property
    def cpu(self) -> MemoryHost:  # type: ignore[override]
        return self

    def launch(
        self, entry: str, grid: Sequence[int], block: Sequence[int], buffers: Sequence[Any], info: bytes
    ) -> None:
        run = self.library.tasks[entry]
        packed = struct.pack(f"ii{len(buffers)}P", 0, grid[0], *[buffer.ctypes.data for buffer in buffers]) + info
        task, threads = ctypes.create_string_buffer(packed), min(grid[0], CORES)
        if threads > 1:
            _crew(os.getpid()).share(run, task, threads)
        else:
            run(task)

    def copy(self, target: Array, source: Array, size: int, target_offset: int, source_offset: int) -> None:
        threads = min(size // BYTES_WORTH_A_THREAD, CORES)
        if threads < 2 or not self.library.tasks:  # with no kernels, there may be no compiler
            super().copy(target, source, size, target_offset, source_offset)
            return
        addresses = target.ctypes.data + target_offset, source.ctypes.data + source_offset
        crew = _crew(os.getpid())
        crew.share(
            crew.native.copy, ctypes.create_string_buffer(struct.pack("iiPPQ", 0, threads, *addresses, size)), threads
        )
