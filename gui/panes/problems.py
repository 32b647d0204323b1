"""The list of diagnostics. A row jumps to its node, and its mends are one click away."""

from functools import partial

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QRect, QSize, Qt, Signal
from PySide6.QtWidgets import (
    QHeaderView,
    QPushButton,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QTreeWidget,
    QTreeWidgetItem,
)

from ikun.gui.document import Document
from ikun.gui.help import problem_text
from ikun.gui.widgets import activate_on_return, as_html, holding, row, without_mnemonics
from ikun.gui.widgets.icons import icon
from ikun.model.editing.edit import drawn_in
from ikun.model.editing.faces import Faces
from ikun.model.errors import Diagnostic, Fix, Severity

SEVERITY_ICONS = {
    Severity.ERROR: ("circle-alert", "red"),
    Severity.WARNING: ("triangle-alert", "yellow"),
    Severity.NOTE: ("info", "blue"),
}
_MOST_LISTED = 100


def mend_button(document: Document, fix: Fix) -> QPushButton:
    button = QPushButton(icon("wand-sparkles", "accent"), " " + without_mnemonics(fix.title[:40]))
    button.setToolTip(as_html(fix.title))
    button.clicked.connect(partial(document.mend, fix), Qt.ConnectionType.QueuedConnection)
    return button


class _Wrapping(QStyledItemDelegate):
    """Makes a row as tall as its wrapped message."""

    def sizeHint(self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex) -> QSize:
        tree = self.parent()
        assert isinstance(tree, QTreeWidget)
        room = QRect(0, 0, max(60, tree.columnWidth(index.column()) - 14), 0)
        return QSize(
            60, option.fontMetrics.boundingRect(room, Qt.TextFlag.TextWordWrap, index.data() or "").height() + 10
        )


class Problems(QTreeWidget):
    counted = Signal(int, int)  # errors, and the rest

    def __init__(self) -> None:
        super().__init__()
        self._document: Document | None = None
        self._listed: list[Diagnostic] | None = None
        self.setColumnCount(3)
        self.setHeaderHidden(True)
        self.setRootIsDecorated(False)
        self.setWordWrap(True)
        self.setItemDelegateForColumn(1, _Wrapping(self))
        self.setIconSize(QSize(14, 14))
        self.setViewportMargins(6, 2, 0, 0)
        self.setVerticalScrollMode(QTreeWidget.ScrollMode.ScrollPerPixel)
        self.setAccessibleName("Problems")
        self.header().setStretchLastSection(False)
        self.header().setSectionResizeMode(QHeaderView.ResizeMode.ResizeToContents)
        self.header().setSectionResizeMode(1, QHeaderView.ResizeMode.Stretch)
        self.header().setMinimumSectionSize(0)
        self.header().sectionResized.connect(self.scheduleDelayedItemsLayout)
        self.itemClicked.connect(self._jump)
        self.itemActivated.connect(self._jump)
        activate_on_return(self)

    def watch(self, document: Document | None) -> None:
        if self._document:
            self._document.analysed.disconnect(self._fill)
        self._document, self._listed = document, None
        if document:
            document.analysed.connect(self._fill)
        self._fill()

    def _fill(self) -> None:
        document = self._document
        problems = (
            document.problems_by_severity() if document and len(document.graph) else []
        )  # a blank page is no fault
        if problems == self._listed:
            return
        self._listed = problems
        self.clear()
        errors = sum(problem.severity is Severity.ERROR for problem in problems)
        self.counted.emit(errors, len(problems) - errors)
        for problem in problems[:_MOST_LISTED]:
            assert document is not None
            self._add(document, problem)
        if not problems or len(problems) > _MOST_LISTED:
            text = f"and {len(problems) - _MOST_LISTED:,} more" if problems else "No problems"
            QTreeWidgetItem(self, [text]).setIcon(0, icon("info") if problems else icon("circle-check", "green"))

    def _add(self, document: Document, problem: Diagnostic) -> None:
        graph, id = document.graph, problem.node
        title = Faces(graph).of(graph[drawn_in(graph, id)]).title if id is not None and id in graph else "Graph"
        item = QTreeWidgetItem(self, [title[:24] + "  ", problem_text(problem)[:400]])
        item.setIcon(0, icon(*SEVERITY_ICONS[problem.severity]))
        item.setToolTip(1, as_html(problem_text(problem)))
        item.setData(0, Qt.ItemDataRole.UserRole, id)
        if problem.fixes:
            self.setItemWidget(item, 2, holding(row(mend_button(document, problem.fixes[0]), margins=(4, 1))))

    def _jump(self, item: QTreeWidgetItem) -> None:
        if self._document and (id := item.data(0, Qt.ItemDataRole.UserRole)) is not None:
            self._document.reveal([id])
