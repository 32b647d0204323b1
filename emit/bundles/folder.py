"""Writes a bundle into a folder: all of it or nothing, and over nobody's work."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from ikun.model.errors import GraphError

MANIFEST = ".ikun-export.json"  # the digest of each file as it was exported


class Bundle(NamedTuple):
    files: dict[str, str]  # by name; there are no subfolders
    notes: list[str]  # what was left out, and why


class WouldOverwrite(GraphError):
    """`paths` exist, and an export did not write them, or they were changed since."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        names = ", ".join(path.name for path in paths)
        super().__init__(f"Exporting to {paths[0].parent} would replace files that hold other work: {names}")

    def __reduce__(self) -> tuple[type, tuple[list[Path]]]:
        return WouldOverwrite, (self.paths,)


def write_bundle(bundle: Bundle, folder: str | os.PathLike[str], force: bool = False) -> list[Path]:
    folder = Path(folder)
    contents = {name: text.encode(errors="replace") for name, text in bundle.files.items()}
    try:
        exported = _manifest(folder)
        taken = [folder / name for name, data in contents.items() if _is_other_work(folder / name, data, exported)]
        if taken and not force:
            raise WouldOverwrite(taken)
        digests = exported | {name: _digest(data) for name, data in contents.items()}
        _replace_all(folder, contents | {MANIFEST: json.dumps(digests, indent=1, sort_keys=True).encode()})
    except OSError as error:
        raise GraphError(f"cannot export to {folder}: {error.strerror or error}") from None
    return [folder / name for name in contents]


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _manifest(folder: Path) -> dict[str, str]:
    try:
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _is_other_work(path: Path, data: bytes, exported: dict[str, str]) -> bool:
    if path.is_dir() and not path.is_symlink():
        raise IsADirectoryError(f"{path.name} is a folder")
    if path.is_symlink() or not path.is_file():
        return os.path.lexists(path)
    return _digest(path.read_bytes()) not in (_digest(data), exported.get(path.name))


def _replace_all(folder: Path, contents: dict[str, bytes]) -> None:
    """Writes every file aside first, so that what is left to fail is renaming, which can be undone."""
    with contextlib.ExitStack() as undo_folders:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            missing.mkdir()
            undo_folders.callback(missing.rmdir)
        with tempfile.TemporaryDirectory(prefix=".ikun-", dir=folder) as aside, contextlib.ExitStack() as undo:
            for name, data in contents.items():
                Path(aside, name).write_bytes(data)
            for name in contents:
                path, old = folder / name, Path(aside, f"{name}.old")
                if os.path.lexists(path):
                    path.replace(old)
                    undo.callback(old.replace, path)
                Path(aside, name).replace(path)
                undo.callback(path.unlink)
            undo.pop_all()
        undo_folders.pop_all()
