"""The hidden files through which a file is replaced. A process that is killed leaves none, or none for long."""

import contextlib
import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

if sys.platform != "win32":
    import fcntl

_PATTERN = f".ikun-{'[0-9a-f]' * 12}.tmp"
_LONGEST_SAVE = 600  # seconds


@contextlib.contextmanager
def _spare_name(target: Path) -> Iterator[Path]:
    name = target.with_name(f".ikun-{os.urandom(6).hex()}.tmp")
    try:
        yield name
    finally:
        name.unlink(missing_ok=True)


@contextlib.contextmanager
def _locked(file: BinaryIO) -> Iterator[BinaryIO]:
    """The lock dies with the process, which is how `remove_abandoned` knows."""
    with file:
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # not every file system has locks
                fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file
        finally:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # closing would leave it to a child that was forked meanwhile
                    fcntl.flock(file, fcntl.LOCK_UN)


def remove_abandoned(folder: Path) -> None:
    """Removes the drafts of processes that were killed."""
    for path in folder.glob(_PATTERN):
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                if time.time() - path.stat().st_mtime > _LONGEST_SAVE:
                    path.unlink()
            elif path.is_file():
                with path.open("rb") as file:
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    path.unlink()


def replace(target: Path, content: bytes) -> None:
    """Puts a new file in the target's place, in one step."""
    with _spare_name(target) as draft:
        nameless = _nameless_file(target.parent)
        with _locked(nameless or draft.open("xb", 0)) as file:
            written = Path(f"/proc/self/fd/{file.fileno()}") if nameless else draft
            if target.exists():
                _copy_access(target, written)
            _overwrite(file, content)
            if nameless:  # only with a descriptor, which an absolute path ignores, does Python follow the link
                os.link(written, draft, src_dir_fd=file.fileno())
            if sys.platform == "win32":  # where an open file cannot be renamed
                file.close()
            draft.replace(target)


def _aside(target: Path) -> Path:
    """Where a file with hard links waits while it is overwritten. After a kill, the next save finds it there."""
    return target.with_name(f".ikun-{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:12]}.link")


def _is_waiting(aside: Path) -> bool:
    return aside.is_file() and not aside.is_symlink()


def has_other_names(target: Path) -> bool:
    return target.exists() and (target.stat().st_nlink > 1 or _is_waiting(_aside(target)))


def replace_under_all_names(target: Path, content: bytes) -> None:
    """For a file with hard links, which can only be overwritten. Meanwhile a whole copy stands in as the target."""
    aside = _aside(target)
    with _locked((aside if _is_waiting(aside) else target).open("r+b", 0)) as file:
        old = target.read_bytes()
        if not _is_waiting(aside):
            os.link(target, aside)
        if sys.platform == "win32":  # where an open file cannot be replaced
            file.close()
        try:
            replace(target, content)
            with aside.open("r+b", 0) as shared:
                try:
                    _overwrite(shared, content)
                except BaseException:
                    _overwrite(shared, old)
                    raise
        finally:
            if aside.read_bytes() in (old, content):
                aside.replace(target)
            aside.unlink(missing_ok=True)


def _nameless_file(folder: Path) -> BinaryIO | None:
    """Linux has files that vanish with their process until they are given a name."""
    if sys.platform == "linux" and os.path.isdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # not on every file system
            return open(os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb", 0)
    return None


def _overwrite(file: BinaryIO, content: bytes) -> None:
    file.seek(0)
    rest = memoryview(content)
    while rest:
        rest = rest[file.write(rest) :]
    file.truncate()
    os.fsync(file.fileno())


def _copy_access(old: Path, new: Path) -> None:
    status = old.stat()
    for owner in (-1, status.st_uid) if hasattr(os, "chown") else ():
        with contextlib.suppress(OSError):  # a member of the group may keep the group, and only root the owner
            os.chown(new, owner, status.st_gid)
    shutil.copymode(old, new)
