"""What Qt does differently on macOS, imitated."""

import pytest
from PySide6.QtCore import QEvent, QMetaMethod, QObject, Qt
from PySide6.QtGui import QKeyEvent, QKeySequence, QShortcut
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QListWidget, QTreeWidget

from ikun.gui.panes.code_view import CodeView
from ikun.gui.shell import menus
from ikun.gui.shell.command_search import keys_of, menu_actions
from ikun.gui.shell.commands import MENUS, Menu


def native_press(window, keys):
    """Cocoa fires any enabled item with those keys, whatever their context, unless the focused widget claims them."""
    combination = QKeySequence(keys)[0]
    claim = QKeyEvent(QEvent.Type.ShortcutOverride, combination.key(), combination.keyboardModifiers())
    claim.ignore()
    QApplication.sendEvent(QApplication.focusWidget(), claim)
    for _, action in menu_actions(window):
        if not claim.isAccepted() and action.isEnabled() and action.shortcut() == QKeySequence(keys):
            action.trigger()


def test_the_keys_of_the_canvas_act_only_there_under_a_native_menu_bar(user, open_chain, monkeypatch):
    monkeypatch.setattr(user.window.menuBar(), "isNativeMenuBar", lambda: True)
    user.document.select(["neg"])
    before, clipboard = user.text, QApplication.clipboard()
    clipboard.setText("mine")
    user.window.docks.bring_up("Code")
    next(view for view in user.window.findChildren(CodeView) if view.isVisible()).setFocus()
    for keys in "Ctrl+C", "Ctrl+X", "Del", "L", "M":
        native_press(user.window, keys)
    assert (user.text, clipboard.text()) == (before, "mine")
    copy = user.window.menus.actions["Copy"]
    assert copy.isEnabled() and keys_of(copy).endswith("C")  # for the menus and the hints
    user.canvas.setFocus()
    native_press(user.window, "Del")
    assert "neg" not in user.graph


def commands(items):
    for item in filter(None, items):
        yield from commands(item.items) if isinstance(item, Menu) else [item]


def test_no_command_has_keys_that_macos_keeps_for_itself(qapp, monkeypatch):
    monkeypatch.setattr(menus.sys, "platform", "darwin")
    keys = {one.toString(): each.title for each in commands(MENUS) for one in menus.key_sequences(each.keys)}
    assert keys.keys().isdisjoint({"Ctrl+Tab", "Ctrl+Shift+Tab", "Ctrl+Space", "Ctrl+H", "Ctrl+M", "Ctrl+`"})
    assert (keys["Meta+Tab"], keys["Ctrl+S"]) == ("Next Tab", "Save")


class IgnoresKeys(QObject):
    def eventFilter(self, _, event):
        return event.type() == QEvent.Type.KeyPress


@pytest.mark.parametrize("key", [Qt.Key.Key_Return, Qt.Key.Key_Enter])
def test_return_activates_an_item_where_qt_would_not(user, open_chain, key):
    views = [view for kind in (QListWidget, QTreeWidget) for view in user.window.findChildren(kind)]
    views = [view for view in views if view.isSignalConnected(QMetaMethod.fromSignal(view.itemActivated))]
    assert len(views) >= 5
    for view in views:
        assert QKeySequence(key) in [shortcut.key() for shortcut in view.findChildren(QShortcut)], view
    user.window.docks.bring_up("Palette")
    palette, count = user.window.docks.palette_pane, len(user.graph.nodes())
    palette.filter.setText("tanh")
    palette.tree.setFocus()
    palette.tree.installEventFilter(ignoring := IgnoresKeys())
    QTest.keyClick(user.window.windowHandle(), key)
    palette.tree.removeEventFilter(ignoring)
    palette.filter.clear()
    assert len(user.graph.nodes()) == count + 1
