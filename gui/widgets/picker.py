"""A pop-up list with fuzzy search: for adding nodes, finding them, and running commands."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from PySide6.QtCore import QEvent, QModelIndex, QObject, QPersistentModelIndex, QPoint, QSize, Qt, Signal
from PySide6.QtGui import QColor, QFocusEvent, QKeyEvent, QMouseEvent, QPainter
from PySide6.QtWidgets import (
    QFrame,
    QGraphicsDropShadowEffect,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QVBoxLayout,
    QWidget,
)

from ikun.gui.theme import theme, ui_font
from ikun.gui.widgets import guarded, label
from ikun.gui.widgets.icons import icon

_MOST_SHOWN, _ROW_HEIGHT, _ROWS_IN_VIEW = 200, 24, 10
_STEPS: dict[int, int] = {Qt.Key.Key_Down: 1, Qt.Key.Key_Up: -1, Qt.Key.Key_PageDown: 8, Qt.Key.Key_PageUp: -8}


class Choice(NamedTuple):
    title: str
    run: Callable[[], object]
    detail: str = ""  # at the right of the row
    style: tuple[str, str] = ("muted", "chevron-right")  # the names of its colour and icon
    help: str = ""
    keywords: str = ""


def closeness(query: str, title: str, keywords: str = "", help: str = "") -> tuple[int, int] | None:
    """How well a typed query names something: lower is better, None is not at all."""
    wanted, name = query.strip().casefold(), title.casefold()
    if name.startswith(wanted):
        return (0 if title == query.strip() else 1 if name == wanted else 3), len(name)
    if wanted in keywords.casefold().split():
        return 2, len(name)
    if wanted in name:
        return 4, name.index(wanted)
    words = wanted.split()
    if all(word in f"{name} {keywords.casefold()}" for word in words):
        return 5, len(name)
    letters = iter(name)
    if all(letter in letters for letter in "".join(words)):
        return 6, len(name)
    return (7, len(name)) if len(wanted) > 2 and all(word in help.casefold() for word in words) else None


class _WithDetail(QStyledItemDelegate):
    @guarded
    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        area, detail = option.rect.adjusted(0, 0, -8, 0), index.data(Qt.ItemDataRole.UserRole)
        super().paint(painter, option, index)
        painter.save()
        painter.setFont(ui_font(11))
        painter.setPen(theme.colours.muted)
        painter.drawText(area, Qt.AlignmentFlag.AlignRight | Qt.AlignmentFlag.AlignVCenter, detail)
        painter.restore()


class Picker(QFrame):
    """`typed` makes a choice of the query itself, or says why it is none.

    That choice comes first, unless the query reads as the name of another.
    """

    dismissed = Signal()

    def __init__(
        self,
        owner: QWidget,
        prompt: str,
        choices: Sequence[Choice],
        pixel: QPoint | None = None,
        typed: Callable[[str], Choice | str] = lambda _: "",
    ) -> None:
        super().__init__(window := owner.window())
        self._owner, self._choices, self._typed = owner, choices, typed
        self.shown: list[Choice] = []
        self.field, self.list, self._help = (
            QLineEdit(placeholderText=prompt),
            QListWidget(),
            label(muted=True, wrap=True),
        )
        self.list.setItemDelegate(_WithDetail(self.list))
        self.list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setUniformItemSizes(True)
        self.list.setIconSize(QSize(15, 15))
        self._help.setFixedHeight(42)
        self._help.setAlignment(Qt.AlignmentFlag.AlignTop)
        self._help.setFont(ui_font(11))
        column = QVBoxLayout(self)
        column.setContentsMargins(8, 8, 8, 6)
        for widget in (self.field, self.list, self._help):
            column.addWidget(widget)
        self._has_help = any(choice.help for choice in choices)
        column.setSizeConstraint(QVBoxLayout.SizeConstraint.SetNoConstraint)
        self.setObjectName("popup")
        self.setGraphicsEffect(
            QGraphicsDropShadowEffect(self, blurRadius=28, xOffset=0, yOffset=5, color=QColor(0, 0, 0, 90))
        )
        self.setFocusPolicy(Qt.FocusPolicy.ClickFocus)
        self.setFocusProxy(self.field)
        self.resize(390, min(340, window.height()))
        corner = QPoint((window.width() - self.width()) // 2, 70) if pixel is None else owner.mapTo(window, pixel)
        self.move(
            max(0, min(corner.x(), window.width() - self.width() - 4)),
            max(0, min(corner.y(), window.height() - self.height() - 4)),
        )
        self.field.installEventFilter(self)
        window.windowHandle().installEventFilter(self)  # it sees every click
        self.field.textChanged.connect(self._filter)
        self.list.currentRowChanged.connect(self._explain)
        self.list.itemClicked.connect(self._accept)
        self._filter("")
        self.show()
        self.field.setFocus()

    def _filter(self, query: str) -> None:
        self.shown, self._why_none = list(self._choices), ""
        if query.strip():
            scored = ((closeness(query, c.title, c.keywords, c.help), number) for number, c in enumerate(self._choices))
            ranked = sorted((score, number) for score, number in scored if score)
            self.shown = [self._choices[number] for _, number in ranked]
            if isinstance(own := self._typed(query), str):
                self._why_none = own
            else:
                is_words = all(word.isidentifier() for word in query.split())
                is_letter = len(query.strip()) == 1  # more likely a variable than the start of a name
                self.shown.insert(sum(score[0] < 7 for score, _ in ranked) if is_words and not is_letter else 0, own)
        del self.shown[_MOST_SHOWN:]
        self.list.clear()
        for choice in self.shown:
            room = self.width() - 70 - self.fontMetrics().horizontalAdvance(choice.detail)
            title = self.fontMetrics().elidedText(
                choice.title[:200].replace("\n", " "), Qt.TextElideMode.ElideRight, room
            )
            item = QListWidgetItem(icon(choice.style[1], choice.style[0]), title, self.list)
            item.setData(Qt.ItemDataRole.UserRole, choice.detail)
            item.setSizeHint(QSize(0, _ROW_HEIGHT))
        self._help.setVisible(self._has_help or not self.shown)
        self.list.setFixedHeight(_ROW_HEIGHT * min(_ROWS_IN_VIEW, len(self.shown)))
        self.resize(self.width(), self.minimumSizeHint().height())
        self.list.setCurrentRow(0)
        self._explain(self.list.currentRow())

    def _explain(self, row: int) -> None:
        self._help.setText(self.shown[row].help if 0 <= row < len(self.shown) else f"Nothing matches. {self._why_none}")

    def _accept(self) -> None:
        if self.shown:
            choice = self.shown[self.list.currentRow()]
            self.dismiss()
            choice.run()

    def dismiss(self) -> None:
        self.field.removeEventFilter(self)
        self.window().windowHandle().removeEventFilter(self)
        if self.field.hasFocus():
            self._owner.setFocus()
        self.hide()
        self.dismissed.emit()
        self.deleteLater()

    @guarded
    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if watched is not self.field:
            if (
                isinstance(event, QMouseEvent)
                and event.isBeginEvent()
                and not self.geometry().contains(event.position().toPoint())
            ):
                self.dismiss()
        elif isinstance(event, QFocusEvent) and event.lostFocus():
            if event.reason() not in (Qt.FocusReason.ActiveWindowFocusReason, Qt.FocusReason.PopupFocusReason):
                self.dismiss()
        elif event.type() == QEvent.Type.ShortcutOverride:
            event.accept()  # the choices were made for the document as it is
            return True
        elif isinstance(event, QKeyEvent) and event.type() == QEvent.Type.KeyPress:
            if event.key() in _STEPS:
                self.list.setCurrentRow(max(0, min(len(self.shown) - 1, self.list.currentRow() + _STEPS[event.key()])))
            elif event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter):
                self._accept()
            elif event.key() in (Qt.Key.Key_Escape, Qt.Key.Key_Tab):
                self.dismiss()
            else:
                return False
            return True
        return False
