"""Where the editor keeps what it remembers between runs. IKUN_STATE names another folder for it."""

import os
from collections.abc import Iterable
from pathlib import Path

import platformdirs
from PySide6.QtCore import QSettings

_MOST_RECENT = 10


def state_folder() -> Path:
    return Path(os.environ.get("IKUN_STATE") or platformdirs.user_state_dir("ikun-studio", appauthor=False))


def settings() -> QSettings:
    return QSettings(str(state_folder() / "editor.ini"), QSettings.Format.IniFormat)


def recent_files() -> list[Path]:
    names = settings().value("recent", [], list)
    return [Path(name) for name in names if os.path.isfile(name)] if isinstance(names, list) else []


def remember_file(path: Path) -> None:
    settings().setValue("recent", [str(each) for each in dict.fromkeys([path, *recent_files()])][:_MOST_RECENT])


def hosts() -> list[str]:
    """The addresses of the devices on other machines that the user has named, the latest first."""
    names = settings().value("hosts", [], list)
    return list(map(str, names)) if isinstance(names, list) else []


def remember_hosts(names: Iterable[str]) -> None:
    settings().setValue("hosts", list(dict.fromkeys(names)))


def shows_minimap() -> bool:
    return bool(settings().value("minimap", True, bool))
