"""Says what to install where Qt cannot start. Qt itself would abort, with a message about plugins."""

import importlib.util
import os
import sys
from pathlib import Path

from ikun.model.errors import RunError
from ikun.start import QT_LIBRARIES, X11_LIBRARIES, loads

NO_SCREEN = "the editor needs a screen, and neither DISPLAY nor WAYLAND_DISPLAY is set"


def _uses_x11() -> bool:
    chosen = os.environ.get("QT_QPA_PLATFORM", "")
    return sys.platform == "linux" and (chosen.startswith("xcb") or not (chosen or os.environ.get("WAYLAND_DISPLAY")))


def has_screen() -> bool:
    return not _uses_x11() or bool(os.environ.get("DISPLAY"))


def require_qt(window: bool) -> None:
    with_x11 = window and _uses_x11()
    if sys.platform == "linux" and not _qt_loads(with_x11):
        needed = QT_LIBRARIES | (X11_LIBRARIES if with_x11 else {})
        missing = {name: package for name, package in needed.items() if not loads(name)}
        raise RunError(
            f"Qt cannot start{': it needs ' if missing else ''}{', '.join(missing)}. On Debian or Ubuntu:\n"
            f"    sudo apt install {' '.join((missing or needed).values())}"
        )


def _qt_loads(with_x11: bool) -> bool:
    """A system's own build of PySide6 has none of these files, and its package brings what it needs."""
    spec = importlib.util.find_spec("PySide6")
    names = ["lib/libQt6Widgets.so.6", *(["plugins/platforms/libqxcb.so"] if with_x11 else [])]
    paths = [Path(spec.origin).with_name("Qt") / name for name in names] if spec and spec.origin else []
    return all(loads(str(path)) for path in paths if path.exists())
