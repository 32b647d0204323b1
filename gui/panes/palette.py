"""The palette: everything that can be added, to drag onto the canvas or add with Enter."""

from collections.abc import Iterable

from PySide6.QtCore import QMimeData, QSize, Qt, Signal
from PySide6.QtWidgets import QLineEdit, QMenu, QTreeWidget, QTreeWidgetItem, QWidget

from ikun.gui.canvas.adding import drag_data
from ikun.gui.canvas.style import entry_style
from ikun.gui.document import Document, Step
from ikun.gui.widgets import activate_on_return, as_html, column, row
from ikun.gui.widgets.icons import icon
from ikun.gui.widgets.picker import closeness
from ikun.model.editing import catalogue, wiring
from ikun.model.editing.catalogue import Entry
from ikun.model.editing.definitions import Definitions

_OPEN_AT_FIRST = ("Inputs and outputs", "Arrays", "Groups")


class _Tree(QTreeWidget):
    def __init__(self) -> None:
        super().__init__()
        self.entries: dict[QTreeWidgetItem, Entry] = {}
        self.setHeaderHidden(True)
        self.setIndentation(16)
        self.setIconSize(QSize(14, 14))
        self.setDragEnabled(True)
        self.setExpandsOnDoubleClick(False)
        self.setAccessibleName("Palette")

    def mimeData(self, items: Iterable[QTreeWidgetItem]) -> QMimeData:
        return drag_data(self.entries[next(iter(items))])


class Palette(QWidget):
    chosen = Signal(Entry)

    def __init__(self) -> None:
        super().__init__()
        self._document: Document | None = None
        self._entries: list[Entry] = []
        self.filter, self.tree = QLineEdit(placeholderText="Filter", clearButtonEnabled=True), _Tree()
        self.filter.textChanged.connect(self._narrow)
        self.filter.returnPressed.connect(self._choose_current)
        self.tree.itemActivated.connect(self._choose_current)
        activate_on_return(self.tree)
        self.tree.itemClicked.connect(lambda item: item.setExpanded(not item.isExpanded()))
        self.tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        self.tree.customContextMenuRequested.connect(self._offer_group_menu)
        self.setLayout(column(row(self.filter, margins=(8, 0)), self.tree, gap=6))
        self.setFocusProxy(self.filter)

    def watch(self, document: Document | None) -> None:
        if self._document:
            self._document.edited.disconnect(self._follow)
            self._document.saved.disconnect(self._fill)
        self._document = document
        if document:
            document.edited.connect(self._follow)
            document.saved.connect(self._fill)
            self._fill()

    def _follow(self, step: Step) -> None:
        nodes = (*step.nodes.values(), *step.nodes_before.values())
        if step.alters_meaning and any(node and node.kind in ("Module", "Export", "Lambda") for node in nodes):
            self._fill()

    def _fill(self) -> None:
        entries = [entry for entry in catalogue.entries(self._document.graph) if entry.listed] if self._document else []
        if entries == self._entries:
            return
        opened = (
            {s.text(0) for s in self._sections() if s.isExpanded()} | {"Groups"} if self._entries else _OPEN_AT_FIRST
        )
        self._entries, self.tree.entries, sections = entries, {}, dict[str, QTreeWidgetItem]()
        self.tree.clear()
        for entry in sorted(entries, key=lambda entry: entry.section != "Groups"):
            if entry.section not in sections:
                section = sections[entry.section] = QTreeWidgetItem(self.tree, [str(entry.section)])
                section.setFlags(Qt.ItemFlag.ItemIsEnabled | Qt.ItemFlag.ItemIsSelectable)
                section.setExpanded(entry.section in opened)
            item, (colour, name) = QTreeWidgetItem(sections[entry.section], [entry.title]), entry_style(entry)
            item.setIcon(0, icon(name, colour))
            item.setToolTip(0, as_html(entry.help))
            self.tree.entries[item] = entry
        if self.filter.text():
            self._narrow(self.filter.text())

    def _sections(self) -> list[QTreeWidgetItem]:
        return list(filter(None, map(self.tree.topLevelItem, range(self.tree.topLevelItemCount()))))

    def _narrow(self, query: str) -> None:
        scores = {item: closeness(query, e.title, e.keywords) for item, e in self.tree.entries.items()}
        matching = {item: score for item, score in scores.items() if score}
        for item in scores:
            item.setHidden(item not in matching)
        shown = {self.tree.entries[item].section for item in matching}
        for section in self._sections():
            section.setHidden(section.text(0) not in shown)
            section.setExpanded(bool(query) or section.text(0) in _OPEN_AT_FIRST)
        if matching and query:
            self.tree.setCurrentItem(min(matching, key=matching.__getitem__))

    def _choose_current(self) -> None:
        item = self.tree.currentItem()
        if item in self.tree.entries and not item.isHidden():
            self.chosen.emit(self.tree.entries[item])

    def _offer_group_menu(self) -> None:
        entry, document = self.tree.entries.get(self.tree.currentItem()), self._document
        if entry and document and entry.is_call and (module := Definitions(document.graph).group_of(entry.nodes[0])):

            def delete() -> None:
                with document.edit("Delete Group") as edit:
                    wiring.delete(edit, [module])

            menu = QMenu(self)
            menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
            menu.addAction("Edit Group", lambda: document.go_to((module,)))
            menu.addAction("Delete Group", delete)
            menu.popup(self.tree.mapToGlobal(self.tree.visualItemRect(self.tree.currentItem()).bottomLeft()))
