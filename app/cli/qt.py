"""Says what to install where Qt cannot start. Qt itself would abort, with a message about plugins."""

import ctypes
import importlib.util
import os
import sys
from pathlib import Path

from ikun.model.errors import RunError

# Each library that Qt's wheel takes from the system, and the Debian or Ubuntu package that has it.
ALWAYS = {
    "libGL.so.1": "libgl1",
    "libEGL.so.1": "libegl1",
    "libglib-2.0.so.0": "libglib2.0-0",
    "libfontconfig.so.1": "libfontconfig1",
    "libdbus-1.so.3": "libdbus-1-3",
    "libxkbcommon.so.0": "libxkbcommon0",
}
FOR_X11 = {
    "libX11-xcb.so.1": "libx11-xcb1",
    "libxcb-cursor.so.0": "libxcb-cursor0",
    "libxcb-icccm.so.4": "libxcb-icccm4",
    "libxcb-image.so.0": "libxcb-image0",
    "libxcb-keysyms.so.1": "libxcb-keysyms1",
    "libxcb-randr.so.0": "libxcb-randr0",
    "libxcb-render-util.so.0": "libxcb-render-util0",
    "libxcb-shape.so.0": "libxcb-shape0",
    "libxcb-sync.so.1": "libxcb-sync1",
    "libxcb-xfixes.so.0": "libxcb-xfixes0",
    "libxcb-xkb.so.1": "libxcb-xkb1",
    "libxkbcommon-x11.so.0": "libxkbcommon-x11-0",
}


def require_qt(window: bool) -> None:
    if sys.platform != "linux":
        return
    chosen = os.environ.get("QT_QPA_PLATFORM", "")
    uses_x11 = window and (chosen.startswith("xcb") or not (chosen or os.environ.get("WAYLAND_DISPLAY")))
    if not _qt_loads(uses_x11):
        missing = {
            name: package for name, package in (ALWAYS | (FOR_X11 if uses_x11 else {})).items() if not _loads(name)
        }
        raise RunError(
            f"Qt cannot start{': it needs ' if missing else ''}{', '.join(missing)}. On Debian or Ubuntu:\n"
            f"    sudo apt install {' '.join((missing or ALWAYS | FOR_X11).values())}"
        )
    if uses_x11 and not os.environ.get("DISPLAY"):
        raise RunError("the editor needs a screen, and neither DISPLAY nor WAYLAND_DISPLAY is set. See ikun --help")


def _qt_loads(with_x11: bool) -> bool:
    """A system's own build of PySide6 has none of these files, and its package brings what it needs."""
    spec = importlib.util.find_spec("PySide6")
    names = ["lib/libQt6Widgets.so.6", *(["plugins/platforms/libqxcb.so"] if with_x11 else [])]
    paths = [Path(spec.origin).with_name("Qt") / name for name in names] if spec and spec.origin else []
    return all(_loads(str(path)) for path in paths if path.exists())


def _loads(library: str) -> bool:
    try:
        ctypes.CDLL(library)
    except OSError:
        return False
    return True
