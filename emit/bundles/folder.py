"""Writes a bundle into a folder: all of it or nothing, and over nobody's work."""

import contextlib
import hashlib
import json
import os
import secrets
from pathlib import Path
from typing import Any, NamedTuple

from ikun.model.errors import GraphError

MANIFEST = ".ikun-export.json"  # for each file as it was exported: its digest, and the graph's file


class Bundle(NamedTuple):
    files: dict[str, str]  # by name; there are no subfolders
    notes: list[str]  # what was left out, and why
    origin: str | None = None  # the graph's file
    inputs: tuple[str, ...] = ()  # every file that the graphs name
    # Files that are the same for every graph, each with a note for a user who has their own.
    shared: tuple[tuple[str, str], ...] = ()


class WouldOverwrite(GraphError):
    """`paths` exist, and an export of this graph did not write them, or they were changed since."""

    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths
        names = ", ".join(path.name for path in paths)
        super().__init__(f"Exporting to {paths[0].parent} would replace files that hold other work: {names}")

    def __reduce__(self) -> tuple[type, tuple[list[Path]]]:
        return WouldOverwrite, (self.paths,)


def write_bundle(bundle: Bundle, folder: str | os.PathLike[str], force: bool = False) -> list[Path]:
    """If the folder has a shared file of the user's own, it stays, and the bundle gains a note."""
    from ikun.model.elaborate.overwriting import protect_inputs

    folder = Path(folder)
    contents = {name: text.encode(errors="replace") for name, text in bundle.files.items()}
    try:
        exported, origin = _manifest(folder), bundle.origin and _seen_from(folder, bundle.origin)
        shared, notes = dict(bundle.shared), []
        for name, note in shared.items():
            if _differs(folder / name, contents[name]) and not _is_as_exported(folder / name, exported):
                del contents[name]
                notes.append(note)
        protect_inputs((folder / name for name in [*contents, MANIFEST]), *map(Path, bundle.inputs))
        taken = [
            folder / name
            for name, data in contents.items()
            if _differs(folder / name, data) and (name in shared or not _is_ours(folder / name, exported, origin))
        ]
        if taken and not force:
            raise WouldOverwrite(taken)
        exported |= {name: {"sha256": _digest(data), "graph": origin} for name, data in contents.items()}
        _replace_all(folder, contents | {MANIFEST: json.dumps(exported, indent=1, sort_keys=True).encode()})
    except OSError as error:
        raise GraphError(f"cannot export to {folder}: {error.strerror or error}") from None
    bundle.notes.extend(notes)
    return [folder / name for name in contents]


def _seen_from(folder: Path, file: str) -> str:
    try:
        return Path(os.path.relpath(os.path.realpath(file), folder.resolve())).as_posix()
    except ValueError:  # it is on another drive
        return file


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _manifest(folder: Path) -> dict[str, dict[str, Any]]:
    try:
        entries = dict(json.loads((folder / MANIFEST).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}
    return {name: entry if isinstance(entry, dict) else {"sha256": entry} for name, entry in entries.items()}


def _differs(path: Path, data: bytes) -> bool:
    """Whether writing `data` would lose something."""
    if path.is_dir() and not path.is_symlink():
        raise IsADirectoryError(f"{path.name} is a folder")
    return os.path.lexists(path) and (path.is_symlink() or not path.is_file() or path.read_bytes() != data)


def _is_as_exported(path: Path, exported: dict[str, dict[str, Any]]) -> bool:
    digest = exported.get(path.name, {}).get("sha256")
    return path.is_file() and not path.is_symlink() and _digest(path.read_bytes()) == digest


def _is_ours(path: Path, exported: dict[str, dict[str, Any]], origin: str | None) -> bool:
    """Two graphs may have one name. If the earlier one's file has gone, it is taken to have been renamed."""
    earlier = exported.get(path.name, {}).get("graph")
    is_another = isinstance(earlier, str) and origin not in (None, earlier) and os.path.exists(path.parent / earlier)
    return _is_as_exported(path, exported) and not is_another


def _replace_all(folder: Path, contents: dict[str, bytes]) -> None:
    """Writes every file aside first, so that what is left to fail is renaming, which can be undone.

    They are made in the folder itself: on Windows a file keeps the permissions of the folder that it was made in.
    """
    token = secrets.token_hex(4)
    aside = {name: folder / f".ikun-{token}-{number}.new" for number, name in enumerate(contents)}
    with contextlib.ExitStack() as undo:
        for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
            missing.mkdir()
            undo.callback(missing.rmdir)
        for name, new in aside.items():
            undo.callback(new.unlink, missing_ok=True)
            new.write_bytes(contents[name])
        for name, new in aside.items():
            path, old = folder / name, new.with_suffix(".old")
            if os.path.lexists(path):
                path.replace(old)
                undo.callback(old.replace, path)
            new.replace(path)
            undo.callback(path.unlink)
        undo.pop_all()
    for new in aside.values():
        new.with_suffix(".old").unlink(missing_ok=True)
