"""The command palette and the page of shortcuts, which both list what the menus hold."""

from collections.abc import Iterator

from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QMenu, QWidget

from ikun.gui import help
from ikun.gui.shell.workbench import Workbench
from ikun.gui.widgets.picker import Choice, Picker

_POINTER_GESTURES = [
    (
        "Double-click",
        "On the canvas: add a node. On a title: rename. On a call: look inside. On a wire: add a reroute",
    ),
    ("Drag from a socket", "Make a wire. Dropped on the canvas, it offers what fits"),
    ("Drag a wire off its port", "Move it, reorder a list, or drop it to disconnect"),
    ("Drop a node on a wire", "Insert it"),
    ("Drop a picture or a .npy file", "Make an input of it, or give it to the input that it lands on"),
    ("Click a field or an empty port", "Type a number, a name or an expression"),
    ("Drag on the canvas", "Select with a box; Shift adds"),
    ("Middle or right drag, Space+drag", "Pan; two fingers do too"),
    ("Wheel, pinch", "Zoom at the pointer"),
    ("Ctrl+right drag, Alt+click", "Cut wires"),
    ("Drag the title of a zone or frame", "Move it with all that it holds"),
]


def keys_of(action: QAction) -> str:
    """Its shortcut, even while that is off because the canvas lacks the focus."""
    keys = QKeySequence(action.property("keys") or action.shortcut())
    return keys.toString(QKeySequence.SequenceFormat.NativeText)


def _title(action: QAction) -> str:
    return action.text().rstrip("…").replace("&&", "&")


def menu_actions(window: QWidget) -> Iterator[tuple[str, QAction]]:
    """Every action in the window's menus, with the title of its menu."""
    menus = [menu for menu in window.findChildren(QMenu) if menu.objectName() == "commands"]
    submenus = {menu.menuAction() for menu in menus}
    for menu in menus:
        menu.aboutToShow.emit()  # the recent files are listed only then
        title = menu.title().replace("&", "")
        yield from ((title, action) for action in menu.actions() if action.text() and action not in submenus)


def pick_command(bench: Workbench) -> None:
    choices = [
        Choice("Show or Hide " * (menu == "Panes") + _title(action), action.trigger, keys_of(action), keywords=menu)
        for menu, action in menu_actions(bench.window())
        if action.isEnabled()
    ]
    Picker(bench.page or bench.start, "Run a command", choices)


def show_shortcuts(bench: Workbench) -> None:
    keyed = [(keys_of(action), _title(action)) for _, action in menu_actions(bench.window()) if keys_of(action)]
    page = f"<h3>Pointer</h3>{help.table(_POINTER_GESTURES)}<h3>Keys</h3>{help.table(keyed)}"
    help.show_page(bench, "Gestures and Shortcuts", page)
