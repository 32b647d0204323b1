"""The small parts that every pane is made of."""

from collections.abc import Callable

from PySide6.QtCore import QSize, Qt, QTimer
from PySide6.QtGui import QAction, QIcon, QKeySequence, QPainter, QPaintEvent, QShortcut, QShowEvent
from PySide6.QtWidgets import (
    QBoxLayout,
    QDockWidget,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QLayout,
    QPushButton,
    QSizePolicy,
    QToolButton,
    QTreeWidget,
    QTreeWidgetItem,
    QVBoxLayout,
    QWidget,
)

from ikun.gui.icons import icon
from ikun.gui.live import Live
from ikun.gui.theme import mix, theme
from ikun.gui.widgets import as_html, guarded, plain_label
from ikun.model.graph import Graph
from ikun.runtime.worker.wire import Failure

_TONE_ICONS = {"red": "circle-alert", "yellow": "triangle-alert", "blue": "info", "green": "circle-check"}


class Pane(QWidget):
    """Does its work only while it can be seen."""

    def __init__(self, live: Live) -> None:
        super().__init__()
        self.live = live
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


def _filled(box: QBoxLayout, items: tuple[QWidget | QLayout | None, ...], margins: tuple[int, int], gap: int) -> None:
    box.setContentsMargins(*margins, *margins)
    box.setSpacing(gap)
    for item in items:
        if item is None:
            box.addStretch(1)
        elif isinstance(item, QWidget):
            box.addWidget(item)
        else:
            box.addLayout(item)


def row(*items: QWidget | QLayout | None, margins: tuple[int, int] = (4, 2), gap: int = 2) -> QHBoxLayout:
    """None is a stretch."""
    _filled(box := QHBoxLayout(), items, margins, gap)
    return box


def column(*items: QWidget | QLayout | None, margins: tuple[int, int] = (0, 0), gap: int = 0) -> QVBoxLayout:
    _filled(box := QVBoxLayout(), items, margins, gap)
    return box


def holding(layout: QLayout) -> QWidget:
    widget = QWidget()
    widget.setLayout(layout)
    return widget


def action(
    parent: QWidget, title: str, symbol: str, slot: Callable[[], object], keys: str = "", checkable: bool = False
) -> QAction:
    made = QAction(icon(symbol) if symbol else QIcon(), title, parent, checkable=checkable)
    made.setShortcut(keys)
    shown_keys = made.shortcut().toString(made.shortcut().SequenceFormat.NativeText)
    made.setToolTip(f"{title} ({shown_keys})" if keys else title)
    (made.toggled if checkable else made.triggered).connect(lambda _=False: slot())
    return made


def button(of: QAction) -> QToolButton:
    made = QToolButton(iconSize=QSize(15, 15))
    made.setDefaultAction(of)
    made.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    return made


def label(text: str = "", muted: bool = False, wrap: bool = False) -> QLabel:
    made = plain_label(text, muted)
    made.setWordWrap(wrap)
    return made


def tooltip(text: str) -> str:
    return as_html(text) if text else ""


def node_title(graph: Graph, id: str) -> str:
    """What the user would call a node."""
    if id not in graph:
        return id
    node = graph[id]
    names = (node.data.get(key) for key in ("label", "name", "text", "value"))
    name = " ".join(str(next((name for name in names if name is not None), node.kind)).split())
    return name if len(name) <= 24 else f"{name[:23]}…"


class Elided(QWidget):
    """One line of text that gives way when there is no room, and then shows whole as a tooltip."""

    def __init__(self, colour: str = "muted") -> None:
        super().__init__()
        self.text, self._colour = "", colour
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)

    def set_text(self, text: str, colour: str | None = None) -> None:
        self.text, self._colour = text, colour or self._colour
        self.setToolTip(tooltip(text))
        self.update()

    def sizeHint(self) -> QSize:
        return QSize(40, self.fontMetrics().height() + 2)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setPen(theme.colours.named(self._colour))
            text = self.fontMetrics().elidedText(self.text, Qt.TextElideMode.ElideRight, self.width())
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, text)


class Banner(QWidget):
    """A tinted notice, with at most one button. It is hidden while it has nothing to say."""

    _LONGEST = 260

    def __init__(self) -> None:
        super().__init__()
        self.label, self.button = label(wrap=True), QPushButton()
        self.label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self._tone = "blue"
        self._slot: Callable[[], object] = lambda: None
        self.button.clicked.connect(lambda: self._slot())
        self.setLayout(layout := row(self.label, self.button, gap=8))
        layout.setContentsMargins(29, 4, 6, 4)
        layout.setStretch(0, 1)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.hide()

    def say(self, text: str, tone: str = "blue", offer: tuple[str, Callable[[], object]] | None = None) -> None:
        first = text.partition("\n")[0][: self._LONGEST]
        self.label.setText(first if first == text else f"{first} …")
        self.setToolTip("" if first == text else tooltip(text[:4000]))
        self._tone = tone
        if offer:
            self.button.setText(offer[0])
            self._slot = offer[1]
        self.button.setVisible(offer is not None)
        self.setVisible(bool(text))
        self.update()

    def report(self, live: Live, failure: Failure, lead: str = "", then: Callable[[], object] | None = None) -> None:
        """Offers the way on from a failure: to trust the graph's foreign code, and `then`; or to see its node."""
        node, text = failure.node, f"{lead}{failure.message}\n\n{failure.detail}".rstrip()

        def trust() -> None:
            self.say("")
            live.trust(failure.untrusted)
            if then:
                then()

        if failure.untrusted:
            self.say(failure.message, "yellow", ("Trust and run", trust))
            sources = dict.fromkeys(call.source for call in failure.untrusted if call.source)
            self.setToolTip(tooltip("\n\n".join(sources)[:4000]))
        else:
            self.say(text, "red", ("Show node", lambda: live.document.reveal([node])) if node else None)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours = theme.colours
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), mix(colours.panel, colours.named(self._tone), 0.16))
            icon(_TONE_ICONS[self._tone], self._tone).paint(painter, 8, (self.height() - 14) // 2, 14, 14)


class Table(QTreeWidget):
    """A few plain rows, and no taller than they are. The column `wide` takes the spare room."""

    def __init__(self, titles: list[str], most_rows: int, wide: int = 0) -> None:
        super().__init__()
        self._most_rows = most_rows
        self.setHeaderLabels(titles)
        self.setRootIsDecorated(False)
        self.setStyleSheet("QTreeView::item { padding: 2px 4px; }")
        self.setUniformRowHeights(True)
        self.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.header().setStretchLastSection(False)
        self.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.header().setSectionResizeMode(wide, QHeaderView.ResizeMode.Stretch)

    def add_row(self, texts: list[str]) -> QTreeWidgetItem:
        item = QTreeWidgetItem(self, texts)
        for number, text in enumerate(texts):
            item.setToolTip(number, tooltip(text))
        self.updateGeometry()
        return item

    def sizeHint(self) -> QSize:
        rows = min(self.topLevelItemCount(), self._most_rows)
        return QSize(200, self.header().sizeHint().height() + rows * max(self.sizeHintForRow(0), 0) + 4)

    def minimumSizeHint(self) -> QSize:
        return QSize(80, min(self.sizeHint().height(), 44))
