"""What the panes have in common."""

from collections.abc import Callable

from PySide6.QtCore import Qt, QTimer
from PySide6.QtGui import QAction, QKeySequence, QShortcut, QShowEvent
from PySide6.QtWidgets import QDockWidget, QWidget

from ikun.gui.live import Live


class Pane(QWidget):
    """Does its work only while it can be seen."""

    def __init__(self, live: Live) -> None:
        super().__init__()
        self.live = live
        self.commands: list[QAction] = []  # for the Compile menu; each brings this pane up
        self._is_outdated = True
        self._dock: QDockWidget | None = None

    def claim(self, keys: str, slot: Callable[[], object]) -> None:
        """Those keys do that while the focus is in this pane."""
        QShortcut(QKeySequence(keys), self, slot).setContext(Qt.ShortcutContext.WidgetWithChildrenShortcut)

    @property
    def is_in_view(self) -> bool:
        # A dock behind another's tab still counts as visible, but stands outside its window.
        return self.isVisible() and (
            self._dock is None or self._dock.isFloating() or self._dock.geometry().right() >= 0
        )

    def refresh(self) -> None:
        raise NotImplementedError

    def outdate(self) -> None:
        self._is_outdated = True
        self._catch_up()

    def _catch_up(self) -> None:
        if self._is_outdated and self.is_in_view:
            self._is_outdated = False
            self.refresh()
        elif not self.is_in_view:
            self.rest()

    def rest(self) -> None:
        """The pane is out of view, so any work that it has begun can stop."""

    def _catch_up_soon(self) -> None:
        QTimer.singleShot(0, self, self._catch_up)

    def showEvent(self, event: QShowEvent) -> None:
        parent = self.parentWidget()
        while parent is not None and not isinstance(parent, QDockWidget):
            parent = parent.parentWidget()
        if parent is not None and parent is not self._dock:
            self._dock = parent
            parent.visibilityChanged.connect(self._catch_up_soon)
        self._catch_up_soon()
