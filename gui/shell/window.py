"""The main window: a tab for each document, and one for the start page."""

from functools import partial
from importlib import metadata
from pathlib import Path

from PySide6.QtCore import QByteArray, QEvent, QSize, Qt
from PySide6.QtGui import QActionGroup, QCloseEvent, QDragEnterEvent, QDropEvent
from PySide6.QtWidgets import (
    QApplication,
    QHBoxLayout,
    QMainWindow,
    QStackedWidget,
    QTabBar,
    QToolBar,
    QToolButton,
    QWidget,
)

from ikun.gui import help
from ikun.gui.canvas import adding
from ikun.gui.shell import files
from ikun.gui.shell.commands import POINTER_GESTURES
from ikun.gui.shell.docks import Docks
from ikun.gui.shell.doctor import DoctorDialog
from ikun.gui.shell.menus import Menus, keys_of
from ikun.gui.shell.page import Page
from ikun.gui.shell.start import StartPage
from ikun.gui.shell.state import recent_files, settings
from ikun.gui.theme import MODES, theme
from ikun.gui.widgets import Elided, as_html, column, guarded, holding, label, row, without_mnemonics
from ikun.gui.widgets.dialogs import ask
from ikun.gui.widgets.icons import application_icon, icon
from ikun.gui.widgets.picker import Choice, Picker
from ikun.lowering.explain.units import counted_if_any, joined
from ikun.model.document.graph import Graph
from ikun.model.editing.catalogue import Entry

_TOOLS = ("Undo", "Redo", "", "Add…", "Lay Out", "Frame All", "", "Command Palette…", "Save")
_HINTS = (  # with no node selected, with one, and with more
    ("Add…", "Lay Out", "Frame All", "Find…", "Command Palette…", "Gestures and Shortcuts"),
    ("Add After…", "Insert After…", "Connect To…", "Rename", "Bypass", "Help on This Node"),
    ("Group", "Collapse to Formula", "Add Comment Frame", "Lay Out", "Duplicate"),
)


class Window(QMainWindow):
    def __init__(self) -> None:
        super().__init__()
        self.pages: list[Page] = []  # in the order of their tabs, which follow the start page's
        self.page: Page | None = None  # the one in view
        self.doctor: DoctorDialog | None = None
        self.tabs, self.start = QTabBar(), StartPage()
        self._canvases, self._body = QStackedWidget(), QStackedWidget()
        self.docks, self.menus = Docks(self._canvases), Menus(self)
        self._problem_count, self._zoom = QToolButton(), label(muted=True)
        self._hint = Elided()
        self.setWindowIcon(application_icon())
        self.setAcceptDrops(True)
        self._lay_out()
        self._finish_menus()
        self.tabs.currentChanged.connect(self._follow_tab)
        self.tabs.tabCloseRequested.connect(lambda index: self.close_page(self.pages[index - 1]))
        self.start.opened.connect(partial(files.open_path, self))
        self.start.new_requested.connect(self.new_page)
        self.start.open_requested.connect(partial(files.open_chosen, self))
        self.docks.palette_pane.chosen.connect(self._add_from_palette)
        self.docks.problems.counted.connect(self._count_problems)
        self._problem_count.clicked.connect(lambda: self.docks.bring_up("Problems"))

        stored = settings()
        self.resize(QSize(1600, 1000).boundedTo(self.screen().availableSize()))
        if isinstance(geometry := stored.value("geometry"), QByteArray):
            self.restoreGeometry(geometry)
        self.docks.restore(stored.value("docks"))
        self._follow_tab()

    def _lay_out(self) -> None:
        self.tabs.setExpanding(False)
        self.tabs.setTabsClosable(True)
        self.tabs.setElideMode(Qt.TextElideMode.ElideMiddle)
        self.tabs.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.tabs.setIconSize(QSize(14, 14))
        self.tabs.addTab(icon("house"), "Start")
        for side in QTabBar.ButtonPosition:
            self.tabs.setTabButton(0, side, None)
        tools, export = QToolBar(iconSize=QSize(16, 16)), QToolButton(text=" Export", icon=icon("download", "accent"))
        for title in _TOOLS:
            tools.addAction(self.menus.actions[title]) if title else tools.addSeparator()
        export.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        export.setPopupMode(QToolButton.ToolButtonPopupMode.InstantPopup)
        export.setMenu(self.menus.menus["Export"])
        tools.addWidget(export)
        top = QHBoxLayout(strip := QWidget(objectName="strip"))
        top.setContentsMargins(4, 0, 4, 1)
        top.addWidget(self.tabs, 1, Qt.AlignmentFlag.AlignBottom)
        top.addWidget(tools)
        self._body.addWidget(self.docks)
        self._body.addWidget(self.start)
        self.setCentralWidget(holding(whole := column(strip, self._body)))
        whole.setStretchFactor(self._body, 1)

        status = self.statusBar()
        self._zoom.setFixedWidth(44)
        self._problem_count.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextBesideIcon)
        self._problem_count.setIconSize(QSize(13, 13))
        self._problem_count.setStyleSheet("padding: 0 4px;")
        status.setSizeGripEnabled(False)
        status.addWidget(holding(row(self._hint, margins=(8, 0))), 1)
        status.addPermanentWidget(self._problem_count)
        status.addPermanentWidget(self._zoom)

    def _finish_menus(self) -> None:
        menus, actions, themes = self.menus, self.menus.actions, QActionGroup(self)
        for title, commands in self.docks.menus.items():
            menus.add_menu(title, commands)
        menus.menus["Panes"].addActions([dock.toggleViewAction() for dock in self.docks.docks.values()])
        menus.menus["Open Recent"].aboutToShow.connect(self._list_recent)
        for mode in MODES:
            action = themes.addAction(actions[f"{mode.capitalize()} Theme"])
            action.setCheckable(True)
            action.setChecked(mode == theme.mode)
        actions["Minimap"].setCheckable(True)
        actions["Minimap"].setChecked(bool(settings().value("minimap", True, bool)))

    # Tabs

    def new_page(self) -> Page:
        return self.add_page(Page(Graph(), ""))

    def add_page(self, page: Page, place: int | None = None) -> Page:
        place = len(self.pages) if place is None else place
        self.pages.insert(place, page)
        self._canvases.addWidget(page)
        self.menus.adopt(page.canvas)
        page.canvas.minimap.is_wanted = self.menus.actions["Minimap"].isChecked()
        page.canvas.view_changed.connect(self._show_zoom)
        page.document.selection_changed.connect(self._show_hint)
        page.title_changed.connect(self._show_titles)
        page.reload_requested.connect(partial(files.reload, self, page))
        self.tabs.insertTab(place + 1, "")
        self.show_page(page)
        return page

    def show_page(self, page: Page | None) -> None:
        """None is the start page."""
        self.tabs.setCurrentIndex(self.pages.index(page) + 1 if page else 0)

    def close_page(self, page: Page) -> None:
        if files.may_close(self, page):
            self.remove_page(page)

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
        self._body.setCurrentWidget(self.docks if page else self.start)
        self._problem_count.setVisible(page is not None)
        (page or self.start).setFocus()
        self.menus.update()
        self._show_hint()
        self._show_titles()
        self._show_zoom()

    def _show_titles(self) -> None:
        for index, document in enumerate((page.document for page in self.pages), 1):
            self.tabs.setTabText(index, without_mnemonics(document.title[:60]) + " •" * document.is_modified)
            self.tabs.setTabToolTip(index, as_html(str(document.path or "Not saved yet")))
        shown = self.page.document if self.page else None
        self.setWindowTitle(f"{shown.title}{' •' * shown.is_modified} – IKun Studio" if shown else "IKun Studio")

    def _show_hint(self) -> None:
        """The keys that are most useful now."""
        if self.page:
            titles = _HINTS[min(2, len(self.page.document.selection))]
            self._hint.set_text("  ·  ".join(f"{t.rstrip('…')}: {keys_of(self.menus.actions[t])}" for t in titles))
        else:
            self._hint.set_text("")

    def _show_zoom(self) -> None:
        self._zoom.setText(f"{self.page.canvas.zoom:.0%}" if self.page else "")

    def _count_problems(self, errors: int, others: int) -> None:
        counts = joined(", ", counted_if_any(errors, "error"), counted_if_any(others, "remark"))
        look = (
            ("circle-alert", "red") if errors else ("triangle-alert", "yellow") if others else ("circle-check", "green")
        )
        self._problem_count.setText(" " + (counts or "No problems"))
        self._problem_count.setIcon(icon(*look))
        self.docks.docks["Problems"].setWindowTitle(f"Problems ({errors + others:,})" if counts else "Problems")

    # Commands that concern the whole window

    def finish_typing(self) -> None:
        """Puts what is being typed into the document, as leaving its field would."""
        focused = QApplication.focusWidget()
        if self.page and focused and focused is not self.page.canvas and self.isAncestorOf(focused):
            self.page.canvas.setFocus()
        if self.page:
            self.page.canvas.editors.finish()

    def _add_from_palette(self, entry: Entry) -> None:
        if self.page:
            self.page.canvas.setFocus()
            adding.add(self.page.canvas, entry, adding.Place(self.page.canvas.centre()))

    def _list_recent(self) -> None:
        menu = self.menus.menus["Open Recent"]
        menu.clear()
        for path in recent_files():
            menu.addAction(without_mnemonics(str(path)), partial(files.open_path, self, path))
        if menu.isEmpty():
            menu.addAction("No Recent Files").setEnabled(False)

    def pick_command(self) -> None:
        self._list_recent()
        choices = [
            Choice(
                ("Show or Hide " * (menu == "Panes")) + action.iconText(),
                action.trigger,
                keys_of(action),
                keywords=menu,
            )
            for menu, action in self.menus.listed()
            if action.isEnabled()
        ]
        Picker(self.page or self.start, "Run a command", choices)

    def use_theme(self, mode: str) -> None:
        settings().setValue("theme", mode)
        theme.use(mode)

    def toggle_minimap(self) -> None:
        is_wanted = self.menus.actions["Minimap"].isChecked()
        settings().setValue("minimap", is_wanted)
        for page in self.pages:
            page.canvas.minimap.is_wanted = is_wanted
            page.canvas.minimap.follow(page.canvas.visible_rect())

    def show_shortcuts(self) -> None:
        keyed = [(keys_of(action), action.iconText()) for _, action in self.menus.listed() if keys_of(action)]
        help.show_page(
            self,
            "Gestures and Shortcuts",
            f"<h3>Pointer</h3>{help.table(POINTER_GESTURES)}<h3>Keys</h3>{help.table(keyed)}",
        )

    def show_doctor(self) -> None:
        self.doctor = self.doctor or DoctorDialog(self)
        self.doctor.open_with_hosts()

    def show_about(self) -> None:
        version = next((found.version for found in metadata.distributions(name="ikun-studio")), "")
        ask(
            self,
            f"IKun Studio {version}",
            more="Design GPU kernels as node graphs.\nBuilt on Qt, with icons from Lucide.",
        )

    # The window system

    def changeEvent(self, event: QEvent) -> None:
        if event.type() == QEvent.Type.ActivationChange and self.isActiveWindow():
            for page in self.pages:
                page.check_soon()  # not every file system reports changes
        super().changeEvent(event)

    @guarded
    def dragEnterEvent(self, event: QDragEnterEvent) -> None:
        event.setAccepted(any(url.isLocalFile() for url in event.mimeData().urls()))

    @guarded
    def dropEvent(self, event: QDropEvent) -> None:
        for url in event.mimeData().urls():
            if url.isLocalFile():
                files.open_path(self, Path(url.toLocalFile()))

    @guarded
    def closeEvent(self, event: QCloseEvent) -> None:
        event.ignore()  # until every question has been answered
        if not all(files.may_close(self, page) for page in list(self.pages)):
            return
        stored = settings()
        stored.setValue("geometry", self.saveGeometry())
        stored.setValue("docks", self.docks.layout_state())
        self.show_page(None)
        for page in list(self.pages):
            self.remove_page(page)
        self.docks.shut_down()
        if self.doctor:
            self.doctor.close()
        event.accept()
