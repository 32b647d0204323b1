"""The cache of what compilers build. Its files may be damaged or removed at any time."""

import atexit
import contextlib
import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

CACHED_FILES = 2000
_DIGEST = ".sha256"  # beside each file: of its name and its content


def cache_folder() -> Path:
    """The user's or, where that cannot be written, one that lasts as long as this process."""
    folder = Path(os.environ.get("IKUN_CACHE") or _users_cache(), "kernels")
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    return folder.absolute() if folder.is_dir() and os.access(folder, os.W_OK | os.X_OK) else _temporary_cache()


def _users_cache() -> Path:
    import platformdirs

    return platformdirs.user_cache_path("ikun-studio", appauthor=False)


@functools.cache
def _temporary_cache() -> Path:
    folder, maker = tempfile.mkdtemp(prefix="ikun-"), os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == maker:  # a fork's child leaves it to its parent
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def cached(key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """The cache's file for `key`. Unless it is there and whole, `make` writes it, in a folder that is then removed."""
    path = cache_folder() / (hashlib.sha256(key.encode(errors="replace")).hexdigest()[:32] + suffix)
    if _is_whole(path):
        with contextlib.suppress(OSError):
            os.utime(path)
        return path
    with tempfile.TemporaryDirectory(prefix="ikun-") as scratch:
        make(Path(scratch, path.name))
        content = Path(scratch, path.name).read_bytes()
    try:
        _store(path, content)
    except OSError:  # the disk is full, or the folder has just been removed
        _store(path := _temporary_cache() / path.name, content)
    if path.name.startswith("00"):  # one build in 256 pays for the listing
        _drop_least_used(path.parent)
    return path


def content_of(build: Callable[[], Path]) -> bytes:
    """Reads the file that `build` gets from `cached`, which another process may remove at that very moment."""
    for _ in range(5):
        with contextlib.suppress(FileNotFoundError):
            return build().read_bytes()
    return build().read_bytes()


def _digest_file(path: Path) -> Path:
    return path.with_name(path.name + _DIGEST)


def _digest(path: Path, content: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + content).hexdigest().encode()


def _is_whole(path: Path) -> bool:
    try:
        are_files = path.is_file() and _digest_file(path).is_file()  # reading a pipe would never end
        return are_files and _digest_file(path).read_bytes() == _digest(path, path.read_bytes())
    except OSError:
        return False


def _store(path: Path, content: bytes) -> None:
    for target, data in (path, content), (_digest_file(path), _digest(path, content)):
        shutil.rmtree(target, ignore_errors=True)  # only a folder cannot be replaced
        draft = target.with_name(f"draft-{os.urandom(8).hex()}")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _drop_least_used(folder: Path) -> None:
    with contextlib.suppress(OSError):  # another process may be doing the same
        files = [path for path in folder.iterdir() if path.is_file() and path.suffix != _DIGEST]
        for path in sorted(files, key=os.path.getmtime)[:-CACHED_FILES]:
            _digest_file(path).unlink(missing_ok=True)
            path.unlink()
