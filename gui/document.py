"""An open graph: its undo history, what is selected, and what the compiler last said of it."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from PySide6.QtCore import QObject, Signal
from PySide6.QtGui import QUndoCommand, QUndoStack

from ikun.model.document.graph import Changes, Graph, Node
from ikun.model.editing.arrange import laid_out
from ikun.model.editing.edit import DRAWING_KEYS, Edit, Level, drawn_in, has_box, ids_of_kind, level_of
from ikun.model.editing.faces import without_ids
from ikun.model.editing.wiring import declared_sort, settle
from ikun.model.errors import Diagnostic, Fix, GraphError, Severity
from ikun.model.language.kinds import Sort
from ikun.runtime.worker.jobs import Thumbnail

Made = TypeVar("Made")
_NOT_CODE = DRAWING_KEYS | {"sample", "samples", "preview", "description"}


@dataclass(frozen=True)
class Step:
    """What one edit, undo or redo did. `graph.apply(step.nodes)` and `step.data` repeat it on a copy."""

    nodes: Changes
    nodes_before: Changes
    data: dict[str, Any]
    data_before: dict[str, Any]

    def reversed(self) -> "Step":
        return Step(self.nodes_before, self.nodes, self.data_before, self.data)

    @property
    def is_empty(self) -> bool:
        return self.nodes == self.nodes_before and self.data == self.data_before and not self.alters_meaning

    @cached_property
    def alters_meaning(self) -> bool:
        """False when the step changed only how the graph is drawn."""
        return self._alters_beyond(DRAWING_KEYS)

    @cached_property
    def alters_code(self) -> bool:
        """False when the step changed at most the drawing, the samples and the previews."""
        return self.alters_meaning and self._alters_beyond(_NOT_CODE)

    def _alters_beyond(self, ignored: frozenset[str]) -> bool:
        def essence(data: Mapping[str, Any]) -> str:
            return repr({key: data[key] for key in sorted(data) if key not in ignored})  # repr tells 0.0 from -0.0

        def meaning(node: Node | None) -> object:
            return node and (node.kind, node.inputs, essence(node.data))

        changed = (meaning(node) != meaning(self.nodes_before[id]) for id, node in self.nodes.items())
        return essence(self.data) != essence(self.data_before) or any(changed)


class Document(QObject):
    about_to_change = Signal()  # before an edit, undo or redo, or a change of level
    edited = Signal(Step)  # after every edit, undo and redo
    meaning_changed = Signal()  # after those that did more than move things
    selection_changed = Signal()
    level_changed = Signal()  # a group was entered or left
    analysed = Signal()  # there are new types and diagnostics
    revealed = Signal()  # the selection should be brought into view
    refused = Signal(str)  # why an edit was not made
    saved = Signal()
    value_wanted = Signal(str)  # a node's tooltip is showing
    value_found = Signal(str)  # `value_texts` has that node's value now
    thumbnails_wanted = Signal()  # others are in view
    thumbnail_found = Signal(str)
    layout_wanted = Signal(frozenset)  # of those nodes, or of all: too many to lay out while the user waits
    laid_out = Signal(frozenset)

    def __init__(self, graph: Graph | None = None, parent: QObject | None = None) -> None:
        """A graph with no `path` is unsaved."""
        super().__init__(parent)
        self.graph = laid_out(Graph() if graph is None else graph)
        self.undo_stack = QUndoStack(self)
        self.selection: frozenset[str] = frozenset()
        self.selected_frames: frozenset[int] = frozenset()
        self.trail: tuple[str, ...] = ()  # the Modules of the groups that were entered
        self.types: Mapping[str, str] = {}
        self.sorts: Mapping[str, Sort] = {}
        self.diagnostics: tuple[Diagnostic, ...] = ()
        self._problems: dict[str, list[Diagnostic]] = {}
        self.is_analysis_current = False
        self.locked = ""  # why the graph can only be read, or nothing
        self.value_texts: dict[str, str] = {}  # a previewed value in a few words, for its node's tooltip
        self.thumbnails: dict[str, Thumbnail] = {}  # each stays until its successor arrives
        self.thumbnails_in_view: frozenset[str] = frozenset()

    @property
    def path(self) -> Path | None:
        return self.graph.path

    @property
    def title(self) -> str:
        return self.path.name if self.path else self.graph.name if "name" in self.graph.data else "Untitled"

    @property
    def is_modified(self) -> bool:
        return not self.undo_stack.isClean() and not self.locked

    @property
    def level(self) -> Level:
        return self.trail[-1] if self.trail else None

    @contextmanager
    def edit(self, title: str, merge: Hashable = None) -> Iterator[Edit]:
        """All that is done to the Edit becomes one undo step; steps in a row with one `merge` key become one.

        A GraphError undoes it all, and is announced by `refused` instead of being raised.
        """
        self.about_to_change.emit()
        edit = Edit(self.graph, self.level)
        try:
            yield edit
            if self.locked and Step(edit.after(), edit.before, self.graph.data, edit.data_before).alters_code:
                raise GraphError(self.locked)
            settle(edit)
        except GraphError as error:
            edit.roll_back()
            self.refused.emit(without_ids(self.graph, str(error)))
            return
        except BaseException:
            edit.roll_back()
            raise
        step = Step(edit.after(), edit.before, self.graph.data, edit.data_before)
        if not step.is_empty:
            self.undo_stack.push(_Command(self, title, step, merge))

    def apply(self, title: str, changes: Changes, merge: Hashable = None) -> None:
        with self.edit(title, merge) as edit:
            edit.apply(changes)

    def make(self, title: str, change: Callable[[Edit], Made]) -> Made | None:
        """An edit that has a result. None if it is refused."""
        with self.edit(title) as edit:
            return change(edit)
        return None

    def mend(self, fix: Fix) -> None:
        if self.is_analysis_current:
            self.adopt(fix.title, fix.changes)
        else:
            self.refused.emit("The graph has changed since this mend was offered")

    def adopt(self, title: str, proposed: Changes) -> None:
        """Takes whole nodes as a worker saw them, and keeps the places and samples that they have had since."""
        changes = dict(proposed)
        for id, node in changes.items():
            if node and id in self.graph and not node.data.get("inline"):
                changes[id] = node.with_data(**{key: self.graph[id].data.get(key) for key in _NOT_CODE - {"inline"}})
        self.apply(title, changes)

    def select(self, ids: Iterable[str], frames: Iterable[int] = ()) -> None:
        ids, frames = frozenset(id for id in ids if id in self.graph), frozenset(frames)
        if (ids, frames) != (self.selection, self.selected_frames):
            self.selection, self.selected_frames = ids, frames
            self.selection_changed.emit()

    def reveal(self, ids: Iterable[str]) -> None:
        """Selects nodes and shows them, inside their group if need be. Ids that the graph lacks are passed over."""
        shown = sorted({drawn_in(self.graph, id) for id in ids if id in self.graph})
        levels = [level_of(self.graph, self.graph[id]) for id in shown]
        if shown and self.level not in levels:
            self.go_to(() if None in levels else (str(levels[0]),))
        self.select(id for id, level in zip(shown, levels) if level == self.level)
        self.revealed.emit()

    def go_to(self, trail: tuple[str, ...]) -> None:
        if trail != self.trail:
            self.about_to_change.emit()
            self.select(())
            self.trail = trail
            self.level_changed.emit()

    def set_analysis(
        self, types: Mapping[str, str], sorts: Mapping[str, Sort], diagnostics: Iterable[Diagnostic]
    ) -> None:
        if not ids_of_kind(self.graph, "Export"):  # a graph that has only been begun is not at fault
            diagnostics = (each if each.node else replace(each, severity=Severity.NOTE) for each in diagnostics)
        diagnostics = (replace(each, message=without_ids(self.graph, each.message)) for each in diagnostics)
        self.types, self.sorts, self.diagnostics = types, sorts, tuple(diagnostics)
        self._problems, self.is_analysis_current = {}, True
        for problem in self.diagnostics:
            if problem.node is not None and problem.node in self.graph:
                self._problems.setdefault(drawn_in(self.graph, problem.node), []).append(problem)
        self.analysed.emit()

    def problems_on(self, id: str) -> list[Diagnostic]:
        """Those of a node, and of what is typed into its ports."""
        return self._problems.get(id, [])

    def problems_by_severity(self) -> list[Diagnostic]:
        return sorted(self.diagnostics, key=lambda problem: list(Severity).index(problem.severity))

    def sort_of(self, node: Node) -> Sort:
        return self.sorts.get(node.id) or declared_sort(node)

    def _announce(self, step: Step, trail: tuple[str, ...]) -> None:
        """`trail` is where the step was made: undo and redo go there, so that their effect is seen."""
        old_selection, old_trail = (self.selection, self.selected_frames), self.trail
        # Everything is consistent before the first signal, since any slot may read any of it.
        self.trail = tuple(id for id in trail if id in self.graph and self.graph[id].kind == "Module")
        kept = (id for id in self.selection if id in self.graph and self.trail == old_trail)
        self.selection = frozenset(id for id in kept if has_box(self.graph, self.graph[id]))
        frame_counts = {
            len(frames) if isinstance(frames := d.get("frames"), list) else 0 for d in (step.data, step.data_before)
        }
        if len(frame_counts) > 1 or self.trail != old_trail:
            self.selected_frames = frozenset()
        self.is_analysis_current &= not step.alters_code
        if self.trail != old_trail:
            self.level_changed.emit()
        self.edited.emit(step)
        if step.alters_meaning:
            self.meaning_changed.emit()
        if (self.selection, self.selected_frames) != old_selection:
            self.selection_changed.emit()


class _Command(QUndoCommand):
    def __init__(self, document: Document, title: str, step: Step, merge: Hashable) -> None:
        super().__init__(title)
        self._document, self._step, self._merge, self._trail = document, step, merge, document.trail
        self._is_applied = True

    def redo(self) -> None:
        if not self._is_applied:
            self._write(self._step)
        self._is_applied = True
        self._document._announce(self._step, self._trail)

    def undo(self) -> None:
        self._write(step := self._step.reversed())
        self._is_applied = False
        self._document._announce(step, self._trail)

    def _write(self, step: Step) -> None:
        self._document.about_to_change.emit()
        self._document.graph.apply(step.nodes)
        self._document.graph.data = step.data

    def id(self) -> int:
        return -1 if self._merge is None else 1

    def mergeWith(self, other: QUndoCommand) -> bool:
        if not isinstance(other, _Command) or other._merge != self._merge:
            return False
        first, last = self._step, other._step
        nodes_before = {**last.nodes_before, **first.nodes_before}
        self._step = Step({**first.nodes, **last.nodes}, nodes_before, last.data, first.data_before)
        self.setObsolete(self._step.is_empty)
        return True
