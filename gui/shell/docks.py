"""The panes round the canvas: which there are, and where they stand at first."""

from PySide6.QtCore import QByteArray, QSize, Qt
from PySide6.QtGui import QShowEvent
from PySide6.QtWidgets import QApplication, QDockWidget, QHBoxLayout, QMainWindow, QTabWidget, QWidget

from ikun.gui.document import Document
from ikun.gui.panes.inspector import Inspector
from ikun.gui.panes.palette import Palette
from ikun.gui.panes.panes import Panes
from ikun.gui.panes.problems import Problems
from ikun.gui.widgets import guarded, label, tool_button

_LEFT, _BOTTOM = Qt.DockWidgetArea.LeftDockWidgetArea, Qt.DockWidgetArea.BottomDockWidgetArea
_SIDE_WIDTH = 216
_LAYOUT_VERSION = 1  # raise it when the docks change, so that an old saved layout is passed over


class _TitleBar(QWidget):
    def __init__(self, dock: QDockWidget) -> None:
        super().__init__(dock)
        title, close = label(dock.windowTitle(), muted=True), tool_button("x", "Close this pane", dock.close)
        close.setIconSize(QSize(12, 12))
        close.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        dock.windowTitleChanged.connect(title.setText)
        row = QHBoxLayout(self)
        row.setContentsMargins(10, 0, 4, 0)
        row.addWidget(title, 1)
        row.addWidget(close)
        self.set_shown(True)

    def set_shown(self, shown: bool) -> None:
        self.setFixedHeight(26 if shown else 0)

    def sizeHint(self) -> QSize:
        return QSize(60, self.maximumHeight())

    def minimumSizeHint(self) -> QSize:
        return self.sizeHint()


class Docks(QMainWindow):
    """Its central widget is the canvas in view."""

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
        self._stored_layout: object = None
        self._hidden_layout: QByteArray | None = None
        for title, pane in (("Palette", self.palette_pane), ("Inspector", self.inspector), ("Problems", self.problems)):
            self.add(title, pane)
        self.panes = Panes(self, self.bring_up)
        for title, each in self.panes.by_title.items():
            self.add(title, each)
        self.reset()

    def add(self, title: str, pane: QWidget) -> None:
        dock = self.docks[title] = QDockWidget(title, self, objectName=title)
        dock.setWidget(pane)
        self._titles[dock] = _TitleBar(dock)
        dock.setTitleBarWidget(self._titles[dock])
        self.addDockWidget(_BOTTOM, dock)
        for signal in (dock.dockLocationChanged, dock.topLevelChanged, dock.visibilityChanged):
            signal.connect(self._drop_double_titles, Qt.ConnectionType.QueuedConnection)

    def _drop_double_titles(self) -> None:
        """A pane that has a tab needs no title bar as well."""
        for dock in self.docks.values():
            has_tab = not dock.isFloating() and any(not other.isHidden() for other in self.tabifiedDockWidgets(dock))
            self._titles[dock].set_shown(not has_tab)

    def watch(self, document: Document | None) -> None:
        """The document in view has changed."""
        for pane in (self.palette_pane, self.inspector, self.problems):
            pane.watch(document)
        self.panes.live.watch(document)

    def shut_down(self) -> None:
        """The window is closing."""
        self.panes.live.close()

    def reset(self) -> None:
        """The palette over the inspector at the left; under the canvas, two stacks of tabs side by side."""
        tabbed = dict.fromkeys(["Lowering", "Problems", *(title for title in self.panes.by_title if title != "Code")])
        stacks = [[self.docks[title] for title in stack] for stack in (tabbed, ["Code"])]
        side, fronts = [self.docks["Palette"], self.docks["Inspector"]], [stack[0] for stack in stacks]
        for dock in self.docks.values():
            dock.setFloating(False)
            self.removeDockWidget(dock)
        for dock in side + fronts:
            self.addDockWidget(_LEFT if dock in side else _BOTTOM, dock)
        for stack in stacks:
            for dock in stack[1:]:
                self.tabifyDockWidget(stack[0], dock)
        for dock in self.docks.values():
            dock.show()
        for dock in fronts:
            dock.raise_()
        size, self._hidden_layout = self.window().size(), None
        self.resizeDocks(fronts, [(size.width() - _SIDE_WIDTH) // 2] * len(fronts), Qt.Orientation.Horizontal)
        self.resizeDocks(side, [_SIDE_WIDTH] * 2, Qt.Orientation.Horizontal)
        self.resizeDocks(side, [size.height() // 2] * 2, Qt.Orientation.Vertical)
        self.resizeDocks(fronts, [round(size.height() * 0.42)] * len(fronts), Qt.Orientation.Vertical)

    def layout_state(self) -> object:
        return self._hidden_layout or self.saveState(_LAYOUT_VERSION) if self._is_arranged else self._stored_layout

    def restore(self, state: object) -> None:
        """Takes effect once the panes are shown: until then there is no size to share out."""
        self._stored_layout, self._is_arranged = state, self.isVisible()
        if self._is_arranged:
            self.reset()
            if isinstance(state, QByteArray):
                self.restoreState(state, _LAYOUT_VERSION)
            self._drop_double_titles()

    @guarded
    def showEvent(self, event: QShowEvent) -> None:
        if not self._is_arranged:
            self.restore(self._stored_layout)

    def toggle_all(self) -> None:
        if self._hidden_layout:
            self.restore(self._hidden_layout)
        else:
            self._hidden_layout = self.saveState(_LAYOUT_VERSION)
            for dock in self.docks.values():
                dock.hide()

    def bring_up(self, title: str) -> None:
        dock = self.docks[title]
        dock.show()
        dock.raise_()
        if pane := dock.widget():
            pane.setFocus()

    def focus_next(self) -> None:
        """From the canvas through the open panes, and back."""
        titles, focused = (
            [title for title, dock in self.docks.items() if not dock.isHidden()],
            QApplication.focusWidget(),
        )
        current = next((n for n, title in enumerate(titles) if focused and self.docks[title].isAncestorOf(focused)), -1)
        if current + 1 < len(titles):
            self.bring_up(titles[current + 1])
        else:
            self.centralWidget().setFocus()
