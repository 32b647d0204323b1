"""What NVIDIA's compiler makes of a CUDA source: PTX, a cubin, and each entry's registers. No GPU is needed."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ikun.emit.host.cuda.nvrtc import NVRTC_WHEELS, NvrtcError, installed_nvrtcs, nvrtc_for
from ikun.runtime.toolchain import CompileError
from ikun.runtime.toolchain.cache import cached, content_of

DEFAULT_ARCHITECTURE = "sm_90"


@dataclass(frozen=True)
class Resources:
    """All but `registers` are in bytes. `stack` is local memory: spills, and arrays that are indexed at run time."""

    registers: int
    shared: int
    stack: int
    spill_stores: int
    spill_loads: int


@dataclass(frozen=True)
class Assembly:
    cubin: bytes
    ptx: str  # with no line directives
    ptx_lines: tuple[int | None, ...]  # for each line of `ptx`, the line of the source that it is for, from 0
    resources: dict[str, Resources]  # by entry point
    warnings: str

    def entry_ptx(self, entry: str) -> str:
        found = re.search(rf"^\.visible \.entry {re.escape(entry)}\(.*?^}}", self.ptx, re.M | re.S)
        if not found:
            raise KeyError(entry)
        return found[0]


def available() -> bool:
    return any(installed_nvrtcs())


def architectures() -> list[str]:
    return [f"sm_{number}" for number in sorted({n for found in installed_nvrtcs() for n in found.architectures})]


@contextlib.contextmanager
def _compile_errors() -> Iterator[None]:
    try:
        yield
    except NvrtcError as error:
        raise CompileError(str(error)) from None


def cubin(source: str, architecture: str, driver_major: int = max(NVRTC_WHEELS), options: Sequence[str] = ()) -> bytes:
    """Through the cache on disk."""
    with _compile_errors():
        compiler = nvrtc_for(architecture, driver_major)
        key = f"{compiler.version} {architecture} {' '.join([*options, source])}"

        def make(path: Path) -> None:
            path.write_bytes(compiler.compile(source, architecture, *options).cubin)

        return content_of(lambda: cached(key, ".cubin", make))


def assemble(source: str, architecture: str = DEFAULT_ARCHITECTURE) -> Assembly:
    """Raises CompileError, with NVRTC's log, if the source is not valid."""
    with _compile_errors():
        binary, ptx, log = nvrtc_for(architecture).compile(source, architecture, "-lineinfo", "--ptxas-options=-v")
    warnings = "\n".join(line for line in log.splitlines() if not re.match(r"ptxas (info|\s)|\s+\d+ bytes stack", line))
    return Assembly(binary, *_without_line_directives(ptx), _resources(log), warnings.strip())


def _resources(log: str) -> dict[str, Resources]:
    def number(unit: str, report: str) -> int:
        found = re.search(rf"(\d+) {unit}", report)
        return int(found[1]) if found else 0

    units = ("registers", "bytes smem", "bytes stack frame", "bytes spill stores", "bytes spill loads")
    reports = (report.partition("'") for report in log.split("Compiling entry function '")[1:])
    return {entry: Resources(*(number(unit, report) for unit in units)) for entry, _, report in reports}


def _without_line_directives(ptx: str) -> tuple[str, tuple[int | None, ...]]:
    own_file = re.search(r'\.file\s+(\d+) "[^"]*kernel\.cu"', ptx)
    kept, lines, current = [], [], None
    for text in re.split(r"\n\s*\.(?:file|section\s+\.debug)", ptx, maxsplit=1)[0].splitlines():
        if text.lstrip().startswith(".loc\t"):
            # A header's function counts for the line that it was inlined at.
            places = re.findall(r"(?:\.loc|inlined_at)\s+(\d+) (\d+)", text)
            own = [int(line) - 1 for file, line in places if own_file and file == own_file[1] and line != "0"]
            current = own[0] if own else current
            continue
        current = None if text.startswith("}") else current
        kept.append(text)
        lines.append(current if text.strip() else None)
    return "\n".join(kept) + "\n", tuple(lines)
