"""Turns the table of commands into actions and menus."""

import sys
from functools import partial

from PySide6.QtCore import QObject, QPoint, Qt
from PySide6.QtGui import QAction, QKeySequence
from PySide6.QtWidgets import QApplication, QMenu, QMenuBar, QWidget
from shiboken6 import isValid

from ikun.gui.canvas.canvas import Canvas
from ikun.gui.shell import files
from ikun.gui.shell.command_search import keys_of
from ikun.gui.shell.commands import CONTEXT_MENU, MENUS, Command, Menu, Scope
from ikun.gui.shell.page import Page
from ikun.gui.shell.workbench import Workbench
from ikun.gui.state import recent_files
from ikun.gui.widgets import without_mnemonics
from ikun.gui.widgets.icons import icon


def key_sequences(keys: str) -> list[QKeySequence]:
    """On macOS, Qt's Ctrl is Cmd, and Cmd+Tab belongs to the system. There, Meta is the key marked control."""
    on_mac = sys.platform == "darwin"
    return [QKeySequence(one.replace("Ctrl", "Meta") if on_mac and "Tab" in one else one) for one in keys.split()]


class Menus(QObject):
    def __init__(self, bar: QMenuBar, bench: Workbench) -> None:
        super().__init__(bar)
        self._bar, self._bench = bar, bench
        self.actions: dict[str, QAction] = {}  # by the table's titles
        self.menus: dict[str, QMenu] = {}
        self._commands: dict[QAction, Command] = {}
        self._is_withheld = False
        for menu in MENUS:
            bar.addMenu(self._build(menu))
        self.menus["Compile"].addActions(bench.docks.panes.commands)
        self.menus["Panes"].addActions([dock.toggleViewAction() for dock in bench.docks.docks.values()])
        self.menus["Open Recent"].aboutToShow.connect(self._list_recent)
        bench.page_added.connect(self._follow_page)
        bench.page_changed.connect(self.update)
        bench.docks.rearranged.connect(self.update)
        self.update()
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.focusChanged.connect(self._follow_focus)

    def _follow_focus(self, _: QWidget | None, focused: QWidget | None) -> None:
        """A native menu bar ignores a shortcut's context, so the canvas's keys would act in every pane."""
        # A window that is destroyed while it is open loses its menu bar before the focus.
        if not isValid(self._bar):  # type: ignore[no-untyped-call]
            return
        is_withheld = self._bar.isNativeMenuBar() and not isinstance(focused, Canvas)
        if is_withheld != self._is_withheld:
            self._is_withheld = is_withheld
            for action, command in self._commands.items():
                if command.scope is Scope.CANVAS:
                    action.setShortcuts([] if is_withheld else key_sequences(command.keys))

    def _build(self, menu: Menu) -> QMenu:
        built = self.menus[menu.title.replace("&", "")] = QMenu(menu.title, self._bar, objectName="commands")
        for item in menu.items:
            if item is None:
                built.addSeparator()
            elif isinstance(item, Menu):
                built.addMenu(self._build(item))
            else:
                built.addAction(self._action(item))
        return built

    def _action(self, command: Command) -> QAction:
        action = self.actions[command.title] = QAction(command.title, self, checkable=bool(command.is_checked))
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
        bench, page = self._bench, self._bench.page
        if command.scope is Scope.WORKBENCH:
            command.run(bench)
        elif page and command.scope is Scope.PAGE:
            command.run(bench, page)
        elif page:
            page.canvas.setFocus()
            command.run(page.canvas)
        if command.is_checked:
            self.update()

    def _follow_page(self, page: Page) -> None:
        canvas = page.canvas
        canvas.addActions([action for action, command in self._commands.items() if command.scope is Scope.CANVAS])
        canvas.document.level_changed.connect(self.update)
        canvas.menu_requested.connect(self._show_context_menu)
        canvas.document.selection_changed.connect(self.update)
        canvas.document.undo_stack.indexChanged.connect(self.update)

    def update(self) -> None:
        document = self._bench.page.document if self._bench.page else None
        for action, command in self._commands.items():
            action.setEnabled(
                command.scope is Scope.WORKBENCH or (document is not None and bool(command.when(document)))
            )
            if command.is_checked:
                action.setChecked(command.is_checked(self._bench))
        if document:
            stack = document.undo_stack
            for name, is_possible, what in (
                ("Undo", stack.canUndo(), stack.undoText()),
                ("Redo", stack.canRedo(), stack.redoText()),
            ):
                self.actions[name].setEnabled(is_possible)
                self.actions[name].setText(without_mnemonics(f"{name} {what[:40]}".strip()))

    def _show_context_menu(self, point: QPoint) -> None:
        menu = QMenu(self._bench)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        for title in CONTEXT_MENU:
            if not title:
                menu.addSeparator()
            elif self.actions[title].isEnabled():
                menu.addAction(self.actions[title])
        menu.popup(point)

    def _list_recent(self) -> None:
        menu = self.menus["Open Recent"]
        menu.clear()
        for path in recent_files():
            menu.addAction(without_mnemonics(str(path)), partial(files.open_path, self._bench, path))
        if menu.isEmpty():
            menu.addAction("No Recent Files").setEnabled(False)
