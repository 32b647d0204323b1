"""Small pieces that several parts of the editor share. In all of them, a user's text stays text."""

import sys
from collections.abc import Callable
from functools import wraps
from html import escape
from typing import ParamSpec, TypeVar, cast

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QAction, QIcon, QKeySequence, QPainter, QPaintEvent, QShortcut
from PySide6.QtWidgets import (
    QAbstractItemView,
    QBoxLayout,
    QHBoxLayout,
    QHeaderView,
    QLabel,
    QLayout,
    QSizePolicy,
    QToolButton,
    QTreeWidget,
    QTreeWidgetItem,
    QVBoxLayout,
    QWidget,
)

from ikun.gui.theme import theme
from ikun.gui.widgets.icons import icon

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def guarded(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a paint or event method: an exception is reported at once. Left to unwind through Qt, it can crash it."""

    @wraps(method)
    def guard(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return cast(_Result, True)  # for an event filter: handled

    return guard


def label(text: str = "", muted: bool = False, wrap: bool = False) -> QLabel:
    made = QLabel(textFormat=Qt.TextFormat.PlainText, wordWrap=wrap)
    made.setText(text)
    made.setProperty("muted", muted)
    return made


def as_html(text: str) -> str:
    """For tooltips, which would otherwise guess whether text is markup."""
    return "<span>" + escape(text).replace("\n", "<br>") + "</span>" if text else ""


def without_mnemonics(text: str) -> str:
    return text.replace("&", "&&")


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


def activate_on_return(view: QAbstractItemView) -> None:
    """Qt does so itself everywhere but on macOS."""

    def activate() -> None:
        if view.currentIndex().isValid():
            view.activated.emit(view.currentIndex())

    for key in "Return", "Enter":
        QShortcut(QKeySequence(key), view, activate).setContext(Qt.ShortcutContext.WidgetShortcut)


def button(of: QAction) -> QToolButton:
    made = QToolButton(iconSize=QSize(15, 15))
    made.setDefaultAction(of)
    made.setFocusPolicy(Qt.FocusPolicy.TabFocus)
    return made


def tool_button(symbol: str, title: str, slot: Callable[[], object]) -> QToolButton:
    """For a command that is in no menu."""
    made = QToolButton(icon=icon(symbol), iconSize=QSize(15, 15), toolTip=title, accessibleName=title)
    made.clicked.connect(lambda: slot())
    return made


class Elided(QWidget):
    """One line of text that gives way when there is no room, and then shows whole as a tooltip."""

    def __init__(self, colour: str = "muted") -> None:
        super().__init__()
        self.text, self._colour = "", colour
        self.setSizePolicy(QSizePolicy.Policy.Expanding, QSizePolicy.Policy.Fixed)

    def set_text(self, text: str, colour: str | None = None) -> None:
        self.text, self._colour = text, colour or self._colour
        self.setToolTip(as_html(text))
        self.update()

    def sizeHint(self) -> QSize:
        return QSize(40, self.fontMetrics().height() + 2)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        with QPainter(self) as painter:
            painter.setPen(theme.colours.named(self._colour))
            text = self.fontMetrics().elidedText(self.text, Qt.TextElideMode.ElideRight, self.width())
            painter.drawText(self.rect(), Qt.AlignmentFlag.AlignVCenter, text)


class Table(QTreeWidget):
    """A few plain rows, and no taller than they are. The column `wide` takes the spare room."""

    def __init__(self, titles: list[str], most_rows: int, wide: int = 0) -> None:
        super().__init__()
        self._most_rows = most_rows
        activate_on_return(self)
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
            item.setToolTip(number, as_html(text))
        self.updateGeometry()
        return item

    def sizeHint(self) -> QSize:
        rows = min(self.topLevelItemCount(), self._most_rows)
        return QSize(200, self.header().sizeHint().height() + rows * max(self.sizeHintForRow(0), 0) + 4)

    def minimumSizeHint(self) -> QSize:
        return QSize(80, min(self.sizeHint().height(), 44))
