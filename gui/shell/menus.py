"""Turns the table of commands into actions and menus."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from PySide6.QtCore import QObject, QPoint, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QApplication, QMenu, QWidget

from ikun.gui.canvas.canvas import Canvas
from ikun.gui.shell.commands import CONTEXT_MENU, MENUS, Command, Menu, Scope
from ikun.gui.widgets import without_mnemonics
from ikun.gui.widgets.icons import icon

if TYPE_CHECKING:
    from ikun.gui.shell.window import Window


def keys_of(action: QAction) -> str:
    """Also while they are withheld from it."""
    keys = QKeySequence(action.property("keys") or action.shortcut())
    return keys.toString(QKeySequence.SequenceFormat.NativeText)


def key_sequences(keys: str) -> list[QKeySequence]:
    """On macOS, Qt's Ctrl is Cmd, and Cmd+Tab belongs to the system. There, Meta is the key marked control."""
    on_mac = sys.platform == "darwin"
    return [QKeySequence(one.replace("Ctrl", "Meta") if on_mac and "Tab" in one else one) for one in keys.split()]


class Menus(QObject):
    def __init__(self, window: Window) -> None:
        super().__init__(window)
        self._window = window
        self.actions: dict[str, QAction] = {}  # by the table's titles
        self.menus: dict[str, QMenu] = {}
        self._commands: dict[QAction, Command] = {}
        self._is_withheld = False
        for menu in MENUS:
            window.menuBar().addMenu(self._build(menu))
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.focusChanged.connect(self._follow_focus)

    def _follow_focus(self, _: QWidget | None, focused: QWidget | None) -> None:
        """A native menu bar ignores a shortcut's context, so the canvas's keys would act in every pane."""
        is_withheld = self._window.menuBar().isNativeMenuBar() and not isinstance(focused, Canvas)
        if is_withheld != self._is_withheld:
            self._is_withheld = is_withheld
            for action, command in self._commands.items():
                if command.scope is Scope.CANVAS:
                    action.setShortcuts([] if is_withheld else key_sequences(command.keys))

    def _build(self, menu: Menu) -> QMenu:
        built = self.menus[menu.title.replace("&", "")] = QMenu(menu.title, self._window)
        for item in menu.items:
            if item is None:
                built.addSeparator()
            elif isinstance(item, Menu):
                built.addMenu(self._build(item))
            else:
                built.addAction(self._action(item))
        return built

    def add_menu(self, title: str, actions: list[QAction]) -> None:
        """A further menu, before Help."""
        menu = self.menus[title.replace("&", "")] = QMenu(title, self._window)
        menu.addActions(actions)
        self._window.menuBar().insertMenu(self.menus["Help"].menuAction(), menu)

    def _action(self, command: Command) -> QAction:
        action = self.actions[command.title] = QAction(command.title, self._window)
        action.setShortcuts(key_sequences(command.keys))
        action.setProperty("keys", action.shortcut())
        action.setShortcutVisibleInContextMenu(True)
        if command.icon:
            action.setIcon(icon(command.icon))
        if command.scope is Scope.CANVAS:
            action.setShortcutContext(Qt.ShortcutContext.WidgetShortcut)
        keys = keys_of(action)
        action.setToolTip(command.title.rstrip("…") + (f"  ({keys})" if keys else ""))
        action.triggered.connect(partial(self._run, command))
        self._commands[action] = command
        return action

    def _run(self, command: Command) -> None:
        window, page = self._window, self._window.page
        if command.scope is Scope.WINDOW:
            command.run(window)
        elif page and command.scope is Scope.PAGE:
            command.run(window, page)
        elif page:
            page.canvas.setFocus()
            command.run(page.canvas)

    def adopt(self, canvas: Canvas) -> None:
        canvas.addActions([action for action, command in self._commands.items() if command.scope is Scope.CANVAS])
        canvas.document.level_changed.connect(self.update)
        canvas.menu_requested.connect(self._show_context_menu)
        canvas.document.selection_changed.connect(self.update)
        canvas.document.undo_stack.indexChanged.connect(self.update)

    def update(self) -> None:
        document = self._window.page.document if self._window.page else None
        for action, command in self._commands.items():
            action.setEnabled(command.scope is Scope.WINDOW or (document is not None and bool(command.when(document))))
        if document:
            stack = document.undo_stack
            for name, is_possible, what in (
                ("Undo", stack.canUndo(), stack.undoText()),
                ("Redo", stack.canRedo(), stack.redoText()),
            ):
                self.actions[name].setEnabled(is_possible)
                self.actions[name].setText(without_mnemonics(f"{name} {what[:40]}".strip()))

    def _show_context_menu(self, point: QPoint) -> None:
        menu = QMenu(self._window)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for title in CONTEXT_MENU:
            if not title:
                menu.addSeparator()
            elif self.actions[title].isEnabled():
                menu.addAction(self.actions[title])
        menu.popup(point)

    def listed(self) -> Iterator[tuple[str, QAction]]:
        """Every action in the menus, with the title of its menu."""
        for title, menu in self.menus.items():
            submenus = {each.menuAction() for each in self.menus.values()}
            yield from ((title, action) for action in menu.actions() if action.text() and action not in submenus)
