"""The panes round the canvas: their docks, the workspace that arranges them, and maximising one."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QByteArray, QSize, Qt, Signal
from PySide6.QtGui import QAction, QMouseEvent, QShowEvent
from PySide6.QtWidgets import (
    QApplication,
    QDockWidget,
    QMainWindow,
    QTabBar,
    QTabWidget,
    QToolButton,
    QWidget,
)

from ikun.gui.document import Document
from ikun.gui.panes.inspector import Inspector
from ikun.gui.panes.palette import Palette
from ikun.gui.panes.panes import Panes
from ikun.gui.panes.problems import Problems
from ikun.gui.shell.workspaces import WORKSPACES
from ikun.gui.state import settings
from ikun.gui.widgets import guarded, label, row, tool_button
from ikun.gui.widgets.icons import icon

_LEFT, _BOTTOM = Qt.DockWidgetArea.LeftDockWidgetArea, Qt.DockWidgetArea.BottomDockWidgetArea
_SIDE_WIDTH, _BARS = 216, 90  # the second is the height of the menus, tabs and status bar
_MAXIMISE, _CANVAS = "Maximise or restore this pane", "Canvas"
_LAYOUT_VERSION = 2  # raise it when the docks change, so that an old saved layout is passed over


def _small_button(symbol: str, title: str, slot: Callable[[], object]) -> QToolButton:
    made = tool_button(symbol, title, slot)
    made.setIconSize(QSize(12, 12))
    made.setFocusPolicy(Qt.FocusPolicy.NoFocus)
    return made


class _TitleBar(QWidget):
    def __init__(self, dock: QDockWidget, maximise: Callable[[], object]) -> None:
        super().__init__(dock)
        title, self._maximise = label(dock.windowTitle(), muted=True), maximise
        self.maximise_button = _small_button("maximize-2", _MAXIMISE, maximise)
        self.close_button = _small_button("x", "Close this pane", dock.close)
        dock.windowTitleChanged.connect(title.setText)
        self.setLayout(line := row(title, None, self.maximise_button, self.close_button, gap=0))
        line.setContentsMargins(10, 0, 4, 0)
        self.set_shown(True)

    def mouseDoubleClickEvent(self, event: QMouseEvent) -> None:
        self._maximise()

    def set_shown(self, shown: bool) -> None:
        self.setFixedHeight(26 if shown else 0)

    def sizeHint(self) -> QSize:
        return QSize(60, self.maximumHeight())

    def minimumSizeHint(self) -> QSize:
        return self.sizeHint()


class Docks(QMainWindow):
    """Its central widget is the canvas in view."""

    about_to_rearrange = Signal()
    rearranged = Signal()  # for another workspace, or a pane was maximised or restored

    def __init__(self, canvases: QWidget) -> None:
        super().__init__()
        self.setWindowFlags(Qt.WindowType.Widget)
        self.setCentralWidget(canvases)
        options = QMainWindow.DockOption
        self.setDockOptions(options.AllowNestedDocks | options.AllowTabbedDocks | options.GroupedDragging)
        self.setTabPosition(Qt.DockWidgetArea.AllDockWidgetAreas, QTabWidget.TabPosition.North)
        self.setCorner(Qt.Corner.BottomLeftCorner, _LEFT)
        self.palette_pane, self.inspector, self.problems = Palette(), Inspector(), Problems()
        self.docks: dict[str, QDockWidget] = {}
        self._titles: dict[QDockWidget, _TitleBar] = {}
        self._is_arranged = False
        self._layouts = {name: settings().value(f"workspaces/{name}") for name in WORKSPACES}  # as the user left each
        self.workspace = next(iter(WORKSPACES))
        self.maximised: str | None = None  # the title of the pane that has all the room
        for title, pane in (("Palette", self.palette_pane), ("Inspector", self.inspector), ("Problems", self.problems)):
            self.add(title, pane)
        self.panes = Panes(self, self.bring_up)
        for title, each in self.panes.by_title.items():
            self.add(title, each)
        self._extras: dict[str, list[QAction]] = {}  # what each workspace shows beside the source
        self.panes.code.room_wanted.connect(self._give_the_code_room)
        self._arrange()

    def add(self, title: str, pane: QWidget) -> None:
        dock = self.docks[title] = QDockWidget(title, self, objectName=title)
        dock.setWidget(pane)
        self._titles[dock] = _TitleBar(dock, partial(self.toggle_maximised, title))
        dock.setTitleBarWidget(self._titles[dock])
        self.addDockWidget(_BOTTOM, dock)
        for signal in (dock.dockLocationChanged, dock.topLevelChanged, dock.visibilityChanged):
            signal.connect(self._dress_titles, Qt.ConnectionType.QueuedConnection)

    def _dress_titles(self) -> None:
        """A pane that has a tab needs no title bar as well: the row of tabs gets its button."""
        for title, dock in self.docks.items():
            has_tab = not dock.isFloating() and any(not other.isHidden() for other in self.tabifiedDockWidgets(dock))
            bar = self._titles[dock]
            bar.set_shown(not has_tab)
            bar.maximise_button.setIcon(icon("minimize-2" if title == self.maximised else "maximize-2"))
            bar.close_button.setVisible(title != self.maximised)
        for tabs in self.findChildren(QTabBar, options=Qt.FindChildOption.FindDirectChildrenOnly):
            if tabs.layout() is None:
                maximise = partial(self._maximise_front, tabs)
                tabs.setLayout(row(None, _small_button("maximize-2", _MAXIMISE, maximise), margins=(4, 0)))
                tabs.tabBarDoubleClicked.connect(maximise, Qt.ConnectionType.QueuedConnection)

    def _maximise_front(self, tabs: QTabBar, _: int = 0) -> None:
        shown = tabs.tabText(tabs.currentIndex())
        self.toggle_maximised(next(title for title, dock in self.docks.items() if dock.windowTitle() == shown))

    def watch(self, document: Document | None) -> None:
        """The document in view has changed."""
        for pane in (self.palette_pane, self.inspector, self.problems):
            pane.watch(document)
        self.panes.live.watch(document)

    def shut_down(self) -> None:
        """The window is closing."""
        self._note_layout()
        for name, layout in self._layouts.items():
            settings().setValue(f"workspaces/{name}", layout)
        self.panes.live.close()

    def switch_to(self, workspace: str) -> None:
        self._note_layout()
        extras = self.panes.code.extras
        self._extras[self.workspace] = [each for each in extras if each.isChecked()]
        self.workspace, self.maximised = workspace, None
        self._arrange()
        for each in extras:
            each.setChecked(each in self._extras.get(workspace, ()))

    def _give_the_code_room(self) -> None:
        """The Code workspace takes over what this one has no room for."""
        left = self.workspace
        self.switch_to("Code")
        for each in self._extras.pop(left):
            each.setChecked(True)
        self.bring_up("Code")

    def reset(self) -> None:
        """Forgets what the user has changed in this workspace."""
        self._layouts[self.workspace], self.maximised = None, None
        self._arrange()

    def toggle_maximised(self, title: str | None = None) -> None:
        """By default, the pane that has the focus, or else the canvas."""
        if self.maximised:
            self.switch_to(self.workspace)
            return
        self._note_layout()
        self.about_to_rearrange.emit()
        self.maximised = title or self._focused() or _CANVAS
        for each, dock in self.docks.items():
            dock.setVisible(each == self.maximised)
        if dock_shown := self.docks.get(self.maximised):
            dock_shown.setFloating(False)
            self.centralWidget().hide()
            self.bring_up(self.maximised)
        self._dress_titles()
        self.rearranged.emit()

    def _note_layout(self) -> None:
        if self._is_arranged and not self.maximised:
            self._layouts[self.workspace] = self.saveState(_LAYOUT_VERSION)

    def _arrange(self) -> None:
        """It counts only once the panes are shown: until then there is no size to share out."""
        self.about_to_rearrange.emit()
        self._is_arranged = self.isVisible()
        self.centralWidget().show()
        layout = self._layouts[self.workspace]
        if not (self._is_arranged and isinstance(layout, QByteArray) and self.restoreState(layout, _LAYOUT_VERSION)):
            self._arrange_afresh()
        self._dress_titles()
        self.rearranged.emit()

    def _arrange_afresh(self) -> None:
        workspace = WORKSPACES[self.workspace]
        side = [self.docks[title] for title in workspace.side]
        stacks = [[self.docks[title] for title in stack if title in self.docks] for stack in workspace.below]
        fronts, shown = [stack[0] for stack in stacks], [*side, *(dock for stack in stacks for dock in stack)]
        closed_at_side = [self.docks[title] for title in ("Palette", "Inspector") if title not in workspace.side]
        stacks[0] += (dock for dock in self.docks.values() if dock not in shown + closed_at_side)
        for dock in self.docks.values():
            dock.setFloating(False)
            self.removeDockWidget(dock)
        for dock in side + closed_at_side + fronts:
            self.addDockWidget(_BOTTOM if dock in fronts else _LEFT, dock)
        for stack in stacks:
            for dock in stack[1:]:
                self.tabifyDockWidget(stack[0], dock)
        for dock in self.docks.values():
            dock.setVisible(dock in shown)
        for dock in fronts:
            dock.raise_()
        width, height = self.window().width() - _SIDE_WIDTH * bool(side), self.window().height() - _BARS
        self.resizeDocks(fronts, [width // len(fronts)] * len(fronts), Qt.Orientation.Horizontal)
        self.resizeDocks(fronts, [round(height * workspace.share)] * len(fronts), Qt.Orientation.Vertical)
        if side:
            self.resizeDocks(side, [_SIDE_WIDTH] * len(side), Qt.Orientation.Horizontal)
            self.resizeDocks(side, [height * (2 + n) // 5 for n in range(len(side))], Qt.Orientation.Vertical)

    @guarded
    def showEvent(self, event: QShowEvent) -> None:
        if not self._is_arranged:
            self._arrange()

    def bring_up(self, title: str) -> None:
        if self.maximised not in (None, title):
            self.toggle_maximised()
        dock = self.docks[title]
        dock.show()
        dock.raise_()
        if pane := dock.widget():
            pane.setFocus()

    def _focused(self) -> str | None:
        focused = QApplication.focusWidget()
        return next((title for title, dock in self.docks.items() if focused and dock.isAncestorOf(focused)), None)

    def focus_next(self) -> None:
        """From the canvas through the open panes, and back."""
        titles = [title for title, dock in self.docks.items() if not dock.isHidden()]
        place = titles.index(focused) + 1 if (focused := self._focused()) in titles else 0
        if place < len(titles):
            self.bring_up(titles[place])
        else:
            self.centralWidget().setFocus()
