"""The panes round the canvas: which there are, and where they stand at first."""

from PySide6.QtCore import QByteArray, Qt
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QApplication, QDockWidget, QMainWindow, QTabWidget, QWidget

from ikun.gui.document import Document
from ikun.gui.inspector import Inspector
from ikun.gui.live import Live
from ikun.gui.palette import Palette
from ikun.gui.panes.panes import Panes
from ikun.gui.problems import Problems

_LEFT, _BOTTOM = Qt.DockWidgetArea.LeftDockWidgetArea, Qt.DockWidgetArea.BottomDockWidgetArea
_LAYOUT_VERSION = 1  # raise it when the docks change, so that an old saved layout is passed over


class Docks(QMainWindow):
    """Its central widget is the canvas in view."""

    def __init__(self, canvases: QWidget) -> None:
        super().__init__()
        self.setWindowFlags(Qt.WindowType.Widget)
        self.setCentralWidget(canvases)
        self.setDockNestingEnabled(True)
        self.setTabPosition(Qt.DockWidgetArea.AllDockWidgetAreas, QTabWidget.TabPosition.North)
        self.setCorner(Qt.Corner.BottomLeftCorner, _LEFT)
        self.palette_pane, self.inspector, self.problems = Palette(), Inspector(), Problems()
        self.live = Live(self)
        self.docks: dict[str, QDockWidget] = {}
        self.menus: dict[str, list[QAction]] = {}  # the panes' commands, by the title of the menu that they go in
        self._hidden_layout: QByteArray | None = None
        for title, pane in (("Palette", self.palette_pane), ("Inspector", self.inspector), ("Problems", self.problems)):
            self.add(title, pane)
        self.panes = Panes(self, self.bring_up)
        self.menus["&Compile"] = self.panes.commands
        for title, each in self.panes.by_title.items():
            self.add(title, each)

    def add(self, title: str, pane: QWidget) -> None:
        dock = self.docks[title] = QDockWidget(title, self, objectName=title)
        dock.setWidget(pane)
        dock.setFeatures(
            QDockWidget.DockWidgetFeature.DockWidgetClosable | QDockWidget.DockWidgetFeature.DockWidgetMovable
        )

    def watch(self, document: Document | None) -> None:
        """The document in view has changed."""
        for pane in (self.palette_pane, self.inspector, self.problems):
            pane.watch(document)
        self.live.watch(document)
        self.panes.live.watch(document)

    def shut_down(self) -> None:
        """The window is closing."""
        self.live.close()
        self.panes.live.close()

    def reset(self) -> None:
        """The palette over the inspector at the left; under the canvas, two stacks of tabs side by side."""
        stacks = [["Lowering", "Problems", "Preview", "Run"], ["Code"]]
        stacks = [[self.docks[title] for title in stack if title in self.docks] for stack in stacks]
        side, fronts = [self.docks["Palette"], self.docks["Inspector"]], [stack[0] for stack in stacks if stack]
        for dock in self.docks.values():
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
        self.resizeDocks(side, [220, 220], Qt.Orientation.Horizontal)
        self.resizeDocks(side, [size.height() // 2] * 2, Qt.Orientation.Vertical)
        self.resizeDocks(fronts, [size.width() // 2] * len(fronts), Qt.Orientation.Horizontal)
        self.resizeDocks(fronts, [round(size.height() * 0.42)] * len(fronts), Qt.Orientation.Vertical)

    def layout_state(self) -> QByteArray:
        return self._hidden_layout or self.saveState(_LAYOUT_VERSION)

    def restore(self, state: object) -> None:
        self.reset()
        if isinstance(state, QByteArray):
            self.restoreState(state, _LAYOUT_VERSION)

    def toggle_all(self) -> None:
        if self._hidden_layout:
            self.restore(self._hidden_layout)
        else:
            self._hidden_layout = self.layout_state()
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
