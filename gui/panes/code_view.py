"""Read-only code whose lines are linked to graph nodes, with line numbers, folding and marks for changes."""

import re
from collections.abc import Collection, Iterator
from functools import lru_cache

from PySide6.QtCore import QEvent, QObject, QPointF, QRect, QRectF, Qt, QVariantAnimation, Signal
from PySide6.QtGui import (
    QColor,
    QKeyEvent,
    QMouseEvent,
    QPainter,
    QPaintEvent,
    QResizeEvent,
    QTextBlock,
    QTextCharFormat,
    QTextLayout,
)
from PySide6.QtWidgets import QPlainTextEdit, QWidget

from ikun.gui.panes.lexers import lexer_for
from ikun.gui.theme import code_font, theme, translucent
from ikun.gui.widgets import guarded
from ikun.gui.widgets.icons import draw_icon
from ikun.gui.widgets.syntax import qt_length, token_colour
from ikun.lowering.explain.listing import Listing
from ikun.runtime.worker.jobs import Runs

_LONGEST_COLOURED = 2000
_FOLD_WIDTH = 16
_FLASH_MS = 1100
_OTHER_LINE_BREAKS = re.compile("[\r\u2028\u2029\ufdd0\ufdd1]")  # Qt would start a line at each
_PRESSES = (QEvent.Type.MouseButtonPress, QEvent.Type.MouseButtonDblClick)


@lru_cache(maxsize=512)
def coloured_words(language: str, line: str, dark: bool) -> list[tuple[int, int, QColor]]:
    """The start, length and colour of each word that is not plain. `dark` only keeps the themes apart in the cache."""
    words = lexer_for(language).get_tokens_unprocessed(line[:_LONGEST_COLOURED] + "\n")
    found = ((start, len(word), token_colour(token)) for start, token, word in words if not word.isspace())
    return [each for each in found if each[2] is not theme.colours.text]


@lru_cache(maxsize=512)
def _formats(language: str, line: str, in_comment: bool, dark: bool) -> list[QTextLayout.FormatRange]:
    opening, ranges = "/*" if in_comment else "", []
    for start, length, colour in coloured_words(language, opening + line, dark):
        start, end = max(start - len(opening), 0), start + length - len(opening)
        span, style = QTextLayout.FormatRange(), QTextCharFormat()
        style.setForeground(colour)
        span.start, span.length, span.format = qt_length(line[:start]), qt_length(line[start:end]), style
        ranges.append(span)
    return ranges


class CodeView(QPlainTextEdit):
    line_picked = Signal(int)

    def __init__(self, language: str) -> None:
        super().__init__(readOnly=True)
        self.language = language
        self.listing = Listing()
        self.lit: Collection[int] = ()  # the lines of the selected nodes
        self.faintly_lit: Collection[int] = ()
        self.flashing: set[int] = set()
        self.folds: dict[int, int] = {}  # the first and last line of each function
        self.is_stale = False
        self._folded: set[str] = set()  # by first line, so that a fold outlives an edit
        self._in_comment: set[int] = set()
        self._generation = 0  # a block that was coloured in this one has it as its state
        self._flash = QVariantAnimation(self, startValue=1.0, endValue=0.0, duration=_FLASH_MS)
        self._flash.valueChanged.connect(self._repaint_flashing)
        self._gutter = QWidget(self)
        self._gutter.installEventFilter(self)
        self.setFont(code_font(11 if language in ("ir", "ptx") else 12))
        self.setLineWrapMode(QPlainTextEdit.LineWrapMode.NoWrap)
        self.setTextInteractionFlags(self.textInteractionFlags() | Qt.TextInteractionFlag.TextSelectableByKeyboard)
        self.setTabStopDistance(self.fontMetrics().horizontalAdvance("    "))
        self.setUndoRedoEnabled(False)
        self.setCornerWidget(QWidget())
        self.setMinimumSize(80, 40)
        self.updateRequest.connect(lambda *_: self._gutter.update())
        theme.changed.connect(self._recolour)

    @property
    def top_line(self) -> int:
        return self.firstVisibleBlock().blockNumber()

    def show_listing(self, listing: Listing, runs: Runs | None = None) -> None:
        """With `runs` from the text that is shown, the same lines stay in view and the new ones flash."""
        old, top, left = self.listing, self.top_line, self.horizontalScrollBar().value()
        self.listing = listing
        if listing.lines != old.lines:
            self.setPlainText(_OTHER_LINE_BREAKS.sub("\ufffd", "\n".join(listing.lines)))
            self.folds, self._in_comment = _structure(listing, self.language)
            self._hide_folded()
            self.flashing = {line for _, new, same in runs or () if not same for line in new} if old.lines else set()
            if self.flashing:
                self._flash.stop()
                self._flash.start()
            for was, now, _ in runs or ():
                if top in was:
                    top = min(now.start + top - was.start, max(now.start, now.stop - 1))
                    break
            self.scroll_to(top if top or runs is None else 0)
            self.horizontalScrollBar().setValue(left)
        self._fit_gutter()
        self._repaint()

    def scroll_to(self, line: int) -> None:
        block = self.document().findBlockByNumber(max(min(line, self.blockCount() - 1), 0))
        self.verticalScrollBar().setValue(block.firstLineNumber())

    def centre_on(self, line: int) -> None:
        self.scroll_to(line - self.viewport().height() // self.fontMetrics().lineSpacing() // 2)

    def light_nodes(self, nodes: Collection[str], reveal: bool = False) -> None:
        """Lights their own lines, and faintly the scaffolding that they share with most of their kernel."""
        lines, origins = self.listing.lines, self.listing.origins
        related = [line for line, each in enumerate(origins) if not each.isdisjoint(nodes)] if nodes else []
        sharers = {line: len(origins[line].difference(nodes)) for line in related if lines[line].lstrip()[:2] != "//"}
        fewest, most = min(sharers.values(), default=0), max(sharers.values(), default=0)
        self.light([line for line, count in sharers.items() if 3 * (count - fewest) <= most - fewest])
        self.faintly_lit = set(related)
        if reveal:
            self.reveal({line for line, count in sharers.items() if count == fewest})

    def light(self, lines: Collection[int], reveal: bool = False) -> None:
        self.lit, self.faintly_lit = set(lines), ()
        if reveal:
            self.reveal(self.lit)
        self._repaint()

    def reveal(self, lines: Collection[int]) -> None:
        """Scrolls to the first of the lines, unless one of them is in view."""
        if lines and not any(block.blockNumber() in lines for block, _ in self.blocks_in_view()):
            self.unfold_at(min(lines))
            self.scroll_to(min(lines) - 2)

    def set_stale(self, stale: bool) -> None:
        self.is_stale = stale
        self._repaint()

    def set_folded(self, starts: Collection[int], folded: bool) -> None:
        titles = {self.listing.lines[start] for start in starts}
        self._folded = self._folded | titles if folded else self._folded - titles
        self._hide_folded(starts)

    def forget_folds(self) -> None:
        self.set_folded([start for start in self.folds if self.is_folded(start)], False)
        self._folded.clear()

    def is_folded(self, start: int) -> bool:
        return start in self.folds and self.listing.lines[start] in self._folded

    def unfold_at(self, line: int) -> None:
        self.set_folded(
            [start for start, end in self.folds.items() if start < line <= end and self.is_folded(start)], False
        )

    def blocks_in_view(self) -> Iterator[tuple[QTextBlock, QRectF]]:
        block, height = self.firstVisibleBlock(), self.viewport().height()
        top = self.blockBoundingGeometry(block).translated(self.contentOffset()).top()
        while block.isValid() and top < height and self.listing.lines:
            if block.isVisible():
                line_height = self.blockBoundingRect(block).height()
                yield block, QRectF(0, top, self.viewport().width(), line_height)
                top += line_height
            number = block.blockNumber()
            block = (
                self.document().findBlockByNumber(self.folds[number] + 1) if self.is_folded(number) else block.next()
            )

    def _hide_folded(self, also: Collection[int] = ()) -> None:
        document = self.document()
        for start, end in self.folds.items():
            if self.is_folded(start) or start in also:
                visible, first = not self.is_folded(start), document.findBlockByNumber(start)
                block = first
                for _ in range(end - start):
                    block = block.next()
                    block.setVisible(visible)
                document.markContentsDirty(first.position(), block.position() + block.length() - first.position())
        self._repaint()

    def _repaint(self) -> None:
        self.viewport().update()
        self._gutter.update()

    def _repaint_flashing(self) -> None:
        for block, area in self.blocks_in_view():
            if block.blockNumber() in self.flashing:
                self.viewport().update(area.toAlignedRect())
                self._gutter.update(0, round(area.top()), self._gutter.width(), round(area.height()))

    def _recolour(self) -> None:
        self._generation += 1
        self._repaint()

    def _tints(self, line: int) -> Iterator[QColor]:
        colours, marks = theme.colours, self.listing.marks
        if marks and marks[line] != " ":
            yield translucent(colours.green if marks[line] == "+" else colours.red, 0.15)
        if line in self.lit:
            yield translucent(colours.accent, 0.24 if colours.dark else 0.16)
        elif line in self.faintly_lit:
            yield translucent(colours.accent, 0.035)
        if line in self.flashing and self._flash.state() == QVariantAnimation.State.Running:
            yield translucent(colours.yellow, 0.3 * self._flash.currentValue())

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours, shown = theme.colours, list(self.blocks_in_view())
        with QPainter(self.viewport()) as painter:
            for block, area in shown:
                line = block.blockNumber()
                if block.userState() != self._generation:
                    block.setUserState(self._generation)
                    text = self.listing.lines[line]
                    block.layout().setFormats(_formats(self.language, text, line in self._in_comment, colours.dark))
                for tint in self._tints(line):
                    painter.fillRect(area, tint)
        super().paintEvent(event)
        with QPainter(self.viewport()) as painter:
            painter.setPen(colours.muted)
            for block, area in shown:
                if self.is_folded(line := block.blockNumber()):
                    end = self.contentOffset().x() + block.layout().lineAt(0).naturalTextWidth() + 12
                    painter.drawText(area.adjusted(end, 0, 200, 0), f"… {self.folds[line] - line} lines")
            if self.is_stale:
                painter.fillRect(event.rect(), translucent(colours.panel, 0.45))

    @guarded
    def _paint_gutter(self) -> None:
        colours, marks, width = theme.colours, self.listing.marks, self._gutter.width()
        with QPainter(self._gutter) as painter:
            painter.fillRect(self._gutter.rect(), colours.panel)
            for block, area in self.blocks_in_view():
                line, cell = block.blockNumber(), QRectF(0, area.top(), width, area.height())
                for tint in self._tints(line):
                    painter.fillRect(cell, tint)
                if line in self.lit:
                    painter.fillRect(QRectF(0, cell.top(), 2, cell.height()), colours.accent)
                mark = marks[line] if marks else ""
                plain = colours.text if line in self.lit else translucent(colours.muted, 0.8)
                painter.setPen({"+": colours.green, "-": colours.red}.get(mark, plain))
                painter.drawText(
                    cell.adjusted(0, 0, -_FOLD_WIDTH, 0), Qt.AlignmentFlag.AlignRight, mark or str(line + 1)
                )
                if line in self.folds:
                    symbol = "chevron-right" if self.is_folded(line) else "chevron-down"
                    draw_icon(painter, symbol, QRectF(width - 13, cell.top() + 1, 12, 12), colours.muted)

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if watched is self._gutter and event.type() == QEvent.Type.Paint:
            self._paint_gutter()
        elif watched is self._gutter and isinstance(event, QMouseEvent) and event.type() in _PRESSES:
            line = self._line_at(event.position())
            if line in self.folds:
                self.set_folded([line], not self.is_folded(line))
            elif line >= 0:
                self.line_picked.emit(line)
            return True
        return super().eventFilter(watched, event)

    def _line_at(self, point: QPointF) -> int:
        under = (
            block.blockNumber() for block, area in self.blocks_in_view() if area.top() <= point.y() < area.bottom()
        )
        return next(under, -1)

    def mouseReleaseEvent(self, event: QMouseEvent) -> None:
        super().mouseReleaseEvent(event)
        line = self._line_at(event.position())
        if event.button() == Qt.MouseButton.LeftButton and line >= 0 and not self.textCursor().hasSelection():
            self.line_picked.emit(line)

    def keyPressEvent(self, event: QKeyEvent) -> None:
        line = self.textCursor().blockNumber()
        start = next((start for start, end in self.folds.items() if start <= line <= end), None)
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter) and self.listing.lines:
            self.line_picked.emit(line)
        elif event.text() in ("-", "+") and start is not None:
            self.set_folded([start], event.text() == "-")
        else:
            super().keyPressEvent(event)

    def resizeEvent(self, event: QResizeEvent) -> None:
        super().resizeEvent(event)
        self._fit_gutter()

    def _fit_gutter(self) -> None:
        digits = 1 if self.listing.marks else max(len(str(self.blockCount())), 2)
        width = self.fontMetrics().horizontalAdvance("0" * digits) + _FOLD_WIDTH + 8
        if width != self.viewportMargins().left():
            self.setViewportMargins(width, 0, 0, 0)
        self._gutter.setGeometry(QRect(0, 0, width, self.height()))


def _structure(listing: Listing, language: str) -> tuple[dict[int, int], set[int]]:
    """The extent of the opening comment and of each top-level block, and the lines that start inside a comment."""
    header = next((number for number, line in enumerate(listing.lines) if not line.startswith("//")), 0)
    folds, commented = {0: header - 1} if header > 2 else {}, set()
    start, is_open = 0, False
    for number, line in enumerate(listing.lines):
        if is_open:
            commented.add(number)
        if "*/" in line or "/*" in line:
            code = line if is_open else line.partition("//")[0]
            is_open = language != "ir" and (code.rfind("/*") > code.rfind("*/") or (is_open and "*/" not in code))
        if line[:1] == "}":
            if number > start + 1:
                folds[start] = number
            start = number
        elif "(" in line[1:] or line.endswith(" {"):
            start = number if line[0] not in " \t#/$)" else start
    return folds, commented
