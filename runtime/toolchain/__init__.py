"""Clang and its linker, from the `ziglang` wheel, and the loading of the libraries that they build."""

import _ctypes
import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable
from pathlib import Path

from ikun.model.fork_gate import delaying_forks
from ikun.runtime.toolchain.cache import cache_folder, content_of

_COPY = "ikun-loaded-"
SLOW_LINK = 3.0  # seconds


class CompileError(Exception):
    """A compiler refused a source. The message is the compiler's own."""


def host_triple() -> str:
    machine = platform.machine().lower()
    system = {"darwin": "apple-macos11", "win32": "windows-gnu"}.get(sys.platform, "linux-gnu")
    return f"{ {'arm64': 'aarch64', 'amd64': 'x86_64'}.get(machine, machine) }-{system}"


@functools.cache
def zig_path() -> Path | None:
    spec = importlib.util.find_spec("ziglang")
    return Path(spec.origin).with_name("zig") if spec and spec.origin else None


@delaying_forks()
def zig(*arguments: str | Path, text: str = "", note_if_slow: str = "") -> str:
    """Runs one of Zig's tools with `text` as its input, and returns its output."""
    command, pipe = [str(part) for part in (zig_path(), *arguments)], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, encoding="utf-8", errors="replace") as tool:
        try:
            try:
                output, log = tool.communicate(text, SLOW_LINK if note_if_slow else None)
            except subprocess.TimeoutExpired:
                logging.getLogger("ikun").warning(note_if_slow)
                output, log = tool.communicate()
        finally:
            tool.kill()  # after an interrupt
    if tool.returncode:
        raise CompileError(log.strip() or f"the compiler ended with status {tool.returncode}")
    return output


def system_headers(triple: str) -> list[str]:
    """The flags with which `clang` finds the C library's headers, as Zig ships them."""
    machine = triple.partition("-")[0]
    if "macos" in triple:
        folders = ["any-darwin-any"]
    elif "windows" in triple:
        folders = ["any-windows-any"]
    else:
        family = machine.removesuffix("_64")
        folders = [f"{family}-linux-gnu", "generic-glibc", f"{family}-linux-any", "any-linux-any"]
    home = Path(str(zig_path())).with_name("lib")
    return [f"-isystem{folder}" for folder in (home / "include", *(home / "libc/include" / name for name in folders))]


def clang(*arguments: str | Path, text: str, triple: str) -> str:
    """Compiles `text`, with none of this machine's headers."""
    flags = (
        "-target",
        triple,
        "-nostdinc",
        "-fPIC",
        "-fno-stack-protector",
        "-ferror-limit=5",
        "-fno-caret-diagnostics",
    )
    try:
        return zig("clang", *flags, *arguments, "-", text=text)
    except CompileError as error:
        raise CompileError(_own_errors(str(error), text)) from None


def _own_errors(log: str, source: str) -> str:
    """The compiler's errors, and its notes on the source but not on the headers, each with its line."""
    text, kept = source.split("\n"), []
    for message in log.splitlines():
        if own := re.fullmatch(r"<stdin>:(\d+):\d+: ((?:fatal )?error|note)(.*)", message):
            kept += [f"line {own[1]}: {own[2]}{own[3]}", *(f"    {s.strip()}" for s in text[int(own[1]) - 1 :][:1])]
        elif "error: " in message:
            kept.append(message)
    return "\n".join(kept) or log


def link(object_file: Path, library: Path, triple: str) -> None:
    """Links a shared library that takes its undefined symbols (libm's, say) from the process that loads it."""
    if "macos" in triple:
        target = f"{triple.partition('-')[0]}-macos"
        zig("cc", "-target", target, "-shared", "-nostdlib", "-undefined", "dynamic_lookup", object_file, "-o", library)
    elif "windows" in triple:  # where nothing may stay undefined: Zig brings a C library
        note = "ikun: compiling the C library for Windows. This takes about a minute, and only the first time."
        zig("cc", "-target", triple, "-shared", object_file, "-o", library, note_if_slow=note)
    else:
        zig("ld.lld", "-shared", "-Bsymbolic", "--threads=1", object_file, "-o", library)


@delaying_forks()
def load(build: Callable[[], Path], owner: object = None, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    """Loads the library that `build` gets from the cache, for as long as `owner` lives, or with none for good.

    What is loaded is a copy, since a change to the file of a loaded library would kill the process.
    """
    content, name = content_of(build), f"{_COPY}{os.urandom(8).hex()}.so"
    try:
        copy, loaded = _load_copy(content, cache_folder() / name, mode)
    except OSError:  # the folder is gone or full, or nothing in it may be run
        try:
            copy, loaded = _load_copy(content, Path(tempfile.gettempdir(), name), mode)
        except OSError as error:
            if error.errno:
                raise
            # A function that is declared and defined nowhere.
            raise CompileError(str(error).rpartition(f"{name}: ")[2]) from None
    if owner is not None:
        weakref.finalize(owner, _unload, loaded._handle, copy).atexit = False
    return loaded


def _load_copy(content: bytes, copy: Path, mode: int) -> tuple[Path, ctypes.CDLL]:
    if sys.platform == "win32":  # where a copy cannot be removed while it is loaded, so those of ended processes stay
        for old in copy.parent.glob(f"{_COPY}*"):
            with contextlib.suppress(OSError):
                if time.time() - old.stat().st_mtime > 60:
                    old.unlink()
    try:
        with copy.open("xb") as file:
            file.write(content)
        return copy, ctypes.CDLL(str(copy), mode)
    finally:
        with contextlib.suppress(OSError):
            copy.unlink()


def _unload(handle: int, copy: Path) -> None:
    getattr(_ctypes, "FreeLibrary" if sys.platform == "win32" else "dlclose")(handle)
    with contextlib.suppress(OSError):
        copy.unlink()
