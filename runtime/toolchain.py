"""Clang and its linker, from the `ziglang` wheel, and the cache of the libraries that they build."""

import _ctypes
import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import platform
import re
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable
from pathlib import Path

CACHED_FILES = 2000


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


def zig(*arguments: str | Path, text: str = "") -> str:
    """Runs one of Zig's tools with `text` as its input, and returns its output."""
    command = [str(part) for part in (zig_path(), *arguments)]
    done = subprocess.run(command, input=text, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise CompileError(done.stderr.strip() or f"the compiler ended with status {done.returncode}")
    return done.stdout


def clang(*arguments: str | Path, text: str, triple: str) -> str:
    """Compiles `text`, with none of the system's headers."""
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
        zig("cc", "-target", triple, "-shared", object_file, "-o", library)
    else:
        zig("ld.lld", "-shared", "-Bsymbolic", "--threads=1", object_file, "-o", library)


def cache_folder() -> Path:
    """The user's or, where that cannot be written, one that lasts as long as this process."""
    folder = Path(os.environ.get("IKUN_CACHE") or _users_cache(), "kernels")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    return folder.absolute() if os.access(folder, os.W_OK) else Path(_temporary_cache().name)


def _users_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("ikun-studio", appauthor=False)


@functools.cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="ikun-", ignore_cleanup_errors=True)


def cached(key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """The cache's file for `key`. If there is none, `make` writes it, in a folder of its own that is then removed."""
    folder = cache_folder()
    path = folder / (hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32] + suffix)
    try:
        os.utime(path)
    except FileNotFoundError:
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            make(Path(scratch, path.name))
            with Path(scratch, path.name).open("r+b") as made:
                os.fsync(made.fileno())  # or a power cut could leave half a library under a good name
            Path(scratch, path.name).replace(path)
        if path.name.startswith("00"):  # one build in 256 pays for the listing
            _drop_least_used(folder)
    return path


def _drop_least_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be doing the same
        files = sorted((path for path in folder.iterdir() if path.is_file()), key=os.path.getmtime)
        for path in files[:-CACHED_FILES]:
            path.unlink()


def load(library: Path, owner: object) -> ctypes.CDLL:
    """Loads a library for as long as `owner` lives."""
    try:
        loaded = ctypes.CDLL(str(library))
    except OSError as error:  # a function that is declared and defined nowhere
        raise CompileError(str(error).removeprefix(f"{library}: ")) from None
    unload = getattr(_ctypes, "FreeLibrary" if sys.platform == "win32" else "dlclose")
    weakref.finalize(owner, unload, loaded._handle).atexit = False
    return loaded
