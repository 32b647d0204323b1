"""The open documents, a tab for each, and the panes round the one in view. Menu commands act on this."""

from PySide6.QtCore import QSize, Qt, Signal
from PySide6.QtWidgets import QApplication, QStackedWidget, QTabBar

from ikun.gui.canvas import adding
from ikun.gui.shell.docks import Docks
from ikun.gui.shell.page import Page
from ikun.gui.shell.start import StartPage
from ikun.gui.widgets import as_html, without_mnemonics
from ikun.gui.widgets.icons import icon
from ikun.model.document.graph import Graph
from ikun.model.editing.catalogue import Entry

_LONGEST_TAB = 32


class Workbench(QStackedWidget):
    """Shows the start page, or a document's canvas among the panes. The window places `tabs`."""

    page_added = Signal(Page)
    page_changed = Signal()  # another is in view, or a title has changed
    closing = Signal()
    announced = Signal(str)  # for the status bar

    def __init__(self) -> None:
        super().__init__()
        self.pages: list[Page] = []  # in the order of their tabs, which follow the start page's
        self.page: Page | None = None  # the one in view
        self.tabs, self.start, self._canvases = QTabBar(), StartPage(), QStackedWidget()
        self.docks = Docks(self._canvases)
        self.live = self.docks.panes.live
        self.live.open_documents = lambda: [page.document for page in self.pages]
        self.addWidget(self.start)
        self.addWidget(self.docks)
        self.tabs.setExpanding(False)
        self.tabs.setTabsClosable(True)
        self.tabs.setElideMode(Qt.TextElideMode.ElideNone)
        self.tabs.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.tabs.setIconSize(QSize(14, 14))
        self.tabs.addTab(icon("house"), "Start")
        for side in QTabBar.ButtonPosition:
            self.tabs.setTabButton(0, side, None)
        self.tabs.currentChanged.connect(self._follow_tab)
        self.docks.about_to_rearrange.connect(lambda: self.page and self.page.canvas.hold_view())
        self.start.new_requested.connect(self.new_page)
        self.docks.palette_pane.chosen.connect(self._add_from_palette)

    def new_page(self, graph: Graph | None = None) -> Page:
        """Opens a tab with no file yet. A given graph counts as unsaved work, and takes a blank tab's place."""
        old = self.page
        page = self.add_page(Page(Graph() if graph is None else graph, ""))
        if graph is not None:
            page.document.undo_stack.resetClean()
            if old and not (old.document.path or len(old.document.graph.dag) or old.document.undo_stack.count()):
                self.remove_page(old)
        return page

    def add_page(self, page: Page, place: int | None = None) -> Page:
        place = len(self.pages) if place is None else place
        self.pages.insert(place, page)
        self._canvases.addWidget(page)
        page.title_changed.connect(self._show_titles)
        self.page_added.emit(page)
        self.tabs.insertTab(place + 1, "")
        self.show_page(page)
        return page

    def show_page(self, page: Page | None) -> None:
        """None is the start page."""
        self.tabs.setCurrentIndex(self.pages.index(page) + 1 if page else 0)

    def remove_page(self, page: Page) -> None:
        place = self.pages.index(page)
        self.pages.remove(page)
        self.tabs.removeTab(place + 1)
        self._follow_tab()
        self._canvases.removeWidget(page)
        page.retire()

    def replace_page(self, old: Page, new: Page) -> None:
        shown, view = self.page, (old.canvas.centre(), old.canvas.zoom)
        self.add_page(new, self.pages.index(old))
        self.remove_page(old)
        new.canvas.resize(old.canvas.size())
        new.canvas.look_at(*view)
        self.show_page(new if shown is old else shown)

    def step_tab(self, step: int) -> None:
        self.tabs.setCurrentIndex((self.tabs.currentIndex() + step) % self.tabs.count())

    def _follow_tab(self) -> None:
        index = self.tabs.currentIndex()
        page = self.pages[index - 1] if index > 0 else None
        if page is not self.page:
            self.finish_typing()
            self.page = page
            self.docks.watch(page.document if page else None)
        if page:
            self._canvases.setCurrentWidget(page)
            self._canvases.setFocusProxy(page)
        self.setCurrentWidget(self.docks if page else self.start)
        (page or self.start).setFocus()
        self._show_titles()

    def _show_titles(self) -> None:
        for index, document in enumerate((page.document for page in self.pages), 1):
            name = document.title.removesuffix(".json").removesuffix(".ikun")
            name = name if len(name) <= _LONGEST_TAB else f"{name[: _LONGEST_TAB - 1]}…"
            self.tabs.setTabText(index, without_mnemonics(name) + " •" * document.is_modified)
            self.tabs.setTabToolTip(index, as_html(str(document.path or "Not saved yet")))
        self.page_changed.emit()

    def finish_typing(self) -> None:
        """Puts what is being typed into the document, as leaving its field would."""
        focused = QApplication.focusWidget()
        if self.page and focused and focused is not self.page.canvas and self.window().isAncestorOf(focused):
            self.page.canvas.setFocus()
        if self.page:
            self.page.canvas.editors.finish()

    def _add_from_palette(self, entry: Entry) -> None:
        if self.page:
            self.page.canvas.setFocus()
            adding.add(self.page.canvas, entry, adding.Place(self.page.canvas.centre()))
