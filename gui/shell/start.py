"""The start page: a gallery of the examples, and the recent files."""

from functools import cache
from pathlib import Path

from PySide6.QtCore import QModelIndex, QPersistentModelIndex, QRect, QRectF, QSize, Qt, QTimer, Signal
from PySide6.QtGui import QImage, QPainter, QPainterPath, QPen, QShowEvent
from PySide6.QtWidgets import (
    QLabel,
    QLineEdit,
    QListWidget,
    QListWidgetItem,
    QPushButton,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
    QWidget,
)

from ikun.gui.canvas.geometry import Drawing
from ikun.gui.document import Document
from ikun.gui.picture import thumbnail
from ikun.gui.state import recent_files
from ikun.gui.theme import ASSETS, theme, ui_font
from ikun.gui.widgets import activate_on_return, as_html, column, guarded, holding, label, row
from ikun.gui.widgets.icons import application_icon, icon
from ikun.model.document.file import SUFFIX, load
from ikun.model.editing.edit import text_of
from ikun.model.editing.frames import frames_at

EXAMPLES = ASSETS / "examples"
# A good order to read them in.
_FIRST = ("saxpy", "softmax", "dot", "bias_gelu", "add_rmsnorm", "mandelbrot", "blur", "attention", "matmul")
_CARD, _THUMBNAIL = QSize(234, 198), QSize(222, 110)
_PATH, _DESCRIPTION, _IMAGE = (Qt.ItemDataRole.UserRole + offset for offset in range(3))


def example_paths() -> list[Path]:
    first = [EXAMPLES / f"{name}{SUFFIX}" for name in _FIRST]
    return sorted(
        EXAMPLES.glob(f"*{SUFFIX}"), key=lambda path: (first.index(path) if path in first else len(first), path)
    )


@cache
def _words_in(example: Path) -> str:
    graph = load(example)
    said = (f"{node.title} {text_of(node, 'text')} {text_of(node, 'symbol')}" for node in graph.nodes())
    return " ".join([graph.data.get("description", ""), *(frame.text for frame in frames_at(graph, None)), *said])


class _Cards(QStyledItemDelegate):
    def sizeHint(self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex) -> QSize:
        return _CARD

    @guarded
    def paint(
        self, painter: QPainter, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> None:
        colours, card = theme.colours, QRectF(option.rect).adjusted(0.5, 0.5, -11.5, -11.5)
        is_lit = option.state & (QStyle.StateFlag.State_MouseOver | QStyle.StateFlag.State_HasFocus)
        outline = QPainterPath()
        outline.addRoundedRect(card, 8, 8)
        painter.save()
        painter.setRenderHints(QPainter.RenderHint.Antialiasing | QPainter.RenderHint.SmoothPixmapTransform)
        painter.fillPath(outline, colours.raised)
        if isinstance(image := index.data(_IMAGE), QImage):
            painter.setClipPath(outline)
            painter.drawImage(QRect(option.rect.topLeft(), _THUMBNAIL), image)
            painter.setClipping(False)
        painter.strokePath(outline, QPen(colours.accent if is_lit else colours.border, 1))
        text = QRect(option.rect.left() + 10, option.rect.top() + _THUMBNAIL.height() + 7, _THUMBNAIL.width() - 18, 64)
        painter.setFont(ui_font(13, bold=True))
        painter.setPen(colours.text)
        painter.drawText(text, Qt.AlignmentFlag.AlignLeft, index.data())
        painter.setFont(ui_font(11))
        painter.setPen(colours.muted)
        about = painter.fontMetrics().elidedText(
            index.data(_DESCRIPTION) or "", Qt.TextElideMode.ElideRight, 3 * text.width() - 80
        )
        painter.drawText(text.adjusted(0, 20, 0, 0), Qt.TextFlag.TextWordWrap, about)
        painter.restore()


def _heading(text: str, pixels: int = 13) -> QLabel:
    heading = label(text)
    heading.setFont(ui_font(pixels, bold=True))
    return heading


class StartPage(QWidget):
    opened = Signal(Path)
    new_requested = Signal()
    open_requested = Signal()
    import_requested = Signal()
    tutorial_requested = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.recent, self.gallery = QListWidget(), QListWidget()
        self.gallery.setViewMode(QListWidget.ViewMode.IconMode)
        self.gallery.setMovement(QListWidget.Movement.Static)
        self.gallery.setResizeMode(QListWidget.ResizeMode.Adjust)
        self.gallery.setVerticalScrollMode(QListWidget.ScrollMode.ScrollPerPixel)
        self.gallery.setItemDelegate(_Cards(self))
        for listing, name in ((self.recent, "Recent files"), (self.gallery, "Examples")):
            listing.setAccessibleName(name)
            listing.setStyleSheet("QListWidget { background: transparent; }")
            listing.setMouseTracking(True)
            listing.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
            listing.viewport().setCursor(Qt.CursorShape.PointingHandCursor)
            listing.itemClicked.connect(self._open)
            listing.itemActivated.connect(self._open)
            activate_on_return(listing)
        self._none_recent = label("Graphs that you save or open appear here.", muted=True, wrap=True)
        self._undrawn: list[QListWidgetItem] = []
        self._drawer = QTimer(self, interval=0)  # one thumbnail at a time, so that the page responds at once
        self._drawer.timeout.connect(self._draw_next)
        theme.changed.connect(self._forget_thumbnails)
        self._examples = _heading("Examples")
        self.tutorial = QPushButton("Tutorial", toolTip="From an empty canvas to a PyTorch operator")
        self.tutorial.clicked.connect(self.tutorial_requested)
        self.search = QLineEdit(placeholderText="Search by name, subject or node", clearButtonEnabled=True)
        self.search.setFixedWidth(280)
        self.search.textChanged.connect(self._narrow)
        self.search.returnPressed.connect(self._open_first)
        self._lay_out()
        self.setFocusProxy(self.search)

    def _lay_out(self) -> None:
        logo, new, open = QLabel(), QPushButton("New Graph"), QPushButton("Open…")
        logo.setPixmap(application_icon().pixmap(56, 56))
        new.setProperty("primary", True)
        new.clicked.connect(self.new_requested)
        open.clicked.connect(self.open_requested)
        (from_code := QPushButton("From Python Code…")).clicked.connect(self.import_requested)
        motto = label("Wire a kernel, watch it lower, and export CUDA or Metal.", muted=True, wrap=True)
        name, recent = column(logo, _heading("IKun Studio", 22), motto, gap=6), (self._none_recent, self.recent)
        side = holding(
            column(
                name,
                column(new, open, from_code, self.tutorial, gap=6),
                column(_heading("Recent"), *recent, gap=6),
                gap=20,
            )
        )
        side.setFixedWidth(220)
        self.setLayout(
            whole := row(
                side, column(row(self._examples, None, self.search, margins=(0, 0)), self.gallery, gap=10), gap=36
            )
        )
        whole.setContentsMargins(32, 24, 24, 0)

    @guarded
    def showEvent(self, event: QShowEvent) -> None:
        self.recent.clear()
        for path in recent_files():
            item = QListWidgetItem(icon("file-code"), path.name.removesuffix(SUFFIX), self.recent)
            item.setData(_PATH, str(path))
            item.setToolTip(as_html(str(path)))
        self._none_recent.setVisible(not self.recent.count())
        if not self.gallery.count():
            for path in example_paths():
                QListWidgetItem(path.name.removesuffix(SUFFIX), self.gallery).setData(_PATH, str(path))
            self._forget_thumbnails()
        self._narrow(self.search.text())
        self._drawer.start()

    def _narrow(self, query: str) -> None:
        words = query.casefold().split()
        for item in self._items():
            path = Path(item.data(_PATH))
            text = f"{item.text()} {_words_in(path) if words and path.parent == EXAMPLES else ''}".casefold()
            item.setHidden(not all(word in text for word in words))
        count = sum(not self.gallery.item(at).isHidden() for at in range(self.gallery.count()))
        self._examples.setText(f"Examples that match: {count or 'none'}" if words else "Examples")

    def _items(self) -> list[QListWidgetItem]:
        return [listing.item(at) for listing in (self.recent, self.gallery) for at in range(listing.count())]

    def _open_first(self) -> None:
        query, shown = self.search.text().strip().casefold(), [item for item in self._items() if not item.isHidden()]
        if query and shown:
            self._open(min(shown, key=lambda item: query not in item.text().casefold()))

    def _forget_thumbnails(self) -> None:
        self._undrawn = [self.gallery.item(at) for at in range(self.gallery.count())]
        self._drawer.start()

    def _draw_next(self) -> None:
        if not self._undrawn or not self.isVisible():
            self._drawer.stop()
            return
        item = self._undrawn.pop(0)
        document = Document(load(item.data(_PATH)))
        item.setData(_DESCRIPTION, document.graph.data.get("description", ""))
        item.setData(_IMAGE, thumbnail(Drawing(document), _THUMBNAIL * self.devicePixelRatioF()))

    def _open(self, item: QListWidgetItem) -> None:
        if self.isVisible():  # a double click is a click and then an activation
            self.opened.emit(Path(item.data(_PATH)))
