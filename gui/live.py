"""Keeps the types, diagnostics and code of the document in view up to date."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from PySide6.QtCore import QObject, Qt, QTimer, Signal
from PySide6.QtGui import QGuiApplication

from ikun.gui.document import Document, Step
from ikun.gui.worker import Worker
from ikun.model.document.graph import Changes, Node
from ikun.model.editing.edit import preview_of
from ikun.model.errors import Diagnostic, Severity
from ikun.model.importing.source import Source
from ikun.model.ir.node import Foreign
from ikun.runtime.worker.jobs import Analysis, Build, Code, Compile, Describe, LayOut, Selection, Thumbnail, Thumbnails
from ikun.runtime.worker.wire import Failure

_THUMBNAILS_AT_ONCE = 12
_THUMBNAIL_MS = 60  # after an edit, so that its code comes first
_SAMPLE_KEYS = frozenset({"sample", "samples"})


@dataclass
class Results:
    """What is known of one document. It outlives the worker that found it."""

    codes: dict[str, Code] = field(default_factory=dict)  # the last good code, by target
    failures: dict[str, Failure] = field(default_factory=dict)  # why that is stale, or missing
    current: set[str] = field(default_factory=set)  # the targets that were compiled since the last edit
    skip: frozenset[str] = frozenset()
    trusted: frozenset[Foreign] = frozenset()
    against: Source | None = None  # the Python function that runs are compared with, with the user's consent


def saved_selection(node: Node) -> Selection:
    saved = preview_of(node)
    return Selection(str(saved.get("view", "auto")), colours=str(saved.get("colours", "auto")))


class Live(QObject):
    """One for each window. `watch` the document in view: its `set_analysis` is then called after each edit."""

    document_changed = Signal()
    selection_changed = Signal()
    compiled = Signal()  # `results` has news
    edited = Signal()  # in a way that changes the code
    values_changed = Signal()  # by such an edit, by one of the samples, or by new trust
    files_reread = Signal()  # values may have changed
    settings_changed = Signal()  # the target in view, the passes that are off, the sizes, or pausing

    def __init__(self, parent: QObject | None = None) -> None:
        super().__init__(parent)
        self.compiler = Worker(self, patience=3.0, stays=True)
        self.assembler = Worker(self, patience=5.0)
        self.previewer = Worker(self, patience=2.0)
        self.runner = Worker(self, patience=0.0)
        self.checker = Worker(self, patience=0.0)
        self.profiler = Worker(self, patience=15.0)
        # Those that need the graph.
        self._mirrors = (self.compiler, self.previewer, self.runner, self.checker, self.profiler)
        self.open_documents: Callable[[], list[Document]] = list  # in the order of their tabs
        self.target = "cuda"
        self.is_paused = False
        self.fixes_sizes = True  # the code is only for the samples' sizes
        self._no_document = self.document = Document(parent=self)
        self._also_shown: tuple[str, ...] = ()
        self._results: WeakKeyDictionary[Document, Results] = WeakKeyDictionary()
        self._compiled_path = self.document.path
        self._fresh: dict[str, Selection] = {}  # the thumbnails that were made since the values last changed
        self._thumbnail_timer = QTimer(self, singleShot=True, interval=_THUMBNAIL_MS)
        self._thumbnail_timer.timeout.connect(self._ask_for_thumbnails)
        for signal in (self.values_changed, self.files_reread, self.document_changed):
            signal.connect(self._outdate_thumbnails)
        self._connect(True)
        self.compiler.start()
        application = QGuiApplication.instance()
        assert isinstance(application, QGuiApplication)
        application.aboutToQuit.connect(self.close)
        application.applicationStateChanged.connect(self._reread)

    @property
    def results(self) -> Results:
        return self._results.setdefault(self.document, Results())

    @property
    def build(self) -> Build:
        return Build(self.target, self.results.skip, self.fixes_sizes)

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys([self.target, *self._also_shown]))

    def watch(self, document: Document | None) -> None:
        """Call it before the document that was watched is deleted."""
        self._connect(False)
        self.document = document or self._no_document
        self._connect(True)
        for worker in self._mirrors:
            worker.follow(self.document.graph)
        self.assembler.cancel()
        self._recompile(even_if_paused=True)
        self.document_changed.emit()
        self.selection_changed.emit()

    def close(self) -> None:
        for worker in (*self._mirrors, self.assembler):
            worker.stop()

    def show_targets(self, target: str, also: Iterable[str] = ()) -> None:
        """Only these are lowered."""
        self.target, self._also_shown = target, tuple(also)
        self._compile()
        self.settings_changed.emit()

    def set_pass_enabled(self, name: str, enabled: bool) -> None:
        self.set_skipped(self.results.skip - {name} if enabled else self.results.skip | {name})

    def set_skipped(self, names: Iterable[str]) -> None:
        self.results.skip = frozenset(names)
        self._recompile()
        self.settings_changed.emit()

    def set_fixes_sizes(self, fixes: bool) -> None:
        self.fixes_sizes = fixes
        self._recompile(even_if_paused=True)
        self.settings_changed.emit()

    def set_paused(self, paused: bool) -> None:
        """While paused the graph is still checked, and the code and the previews stay as they are."""
        self.is_paused = paused
        self._compile()
        self.settings_changed.emit()
        if not paused:
            self.values_changed.emit()

    def trust(self, calls: frozenset[Foreign]) -> None:
        """Lets those very calls run, in this document, until it is closed."""
        self.results.trusted |= calls
        self.values_changed.emit()

    def _describe(self, node: str) -> None:
        """Puts a node's value, in a few words, into the document's `value_texts`, if that is quick to compute."""
        document = self.document

        def found(text: str) -> None:
            document.value_texts[node] = text
            document.value_found.emit(node)

        if node not in document.value_texts and not self.is_paused:
            self.previewer.ask(Describe(node, self.results.trusted), found, lambda _: None)

    def _outdate_thumbnails(self) -> None:
        self._fresh = {}
        self._thumbnails_soon()

    def _thumbnails_soon(self) -> None:
        if self.document.thumbnails_in_view and not self._thumbnail_timer.isActive():
            self._thumbnail_timer.start()

    def _ask_for_thumbnails(self) -> None:
        """A few at a time, so that a preview never waits long. An edit lets a batch end, as a slider needs."""
        document, fresh = self.document, self._fresh
        shown = {
            id: saved_selection(document.graph[id])
            for id in sorted(document.thumbnails_in_view)
            if id in document.graph
        }
        stale = sorted((id for id in shown if fresh.get(id) != shown[id]), key=document.thumbnails.__contains__)
        if not stale or self.is_paused or self.previewer.has(Thumbnails):
            return

        def found(answer: tuple[str, Thumbnail]) -> None:
            document.thumbnails[answer[0]] = answer[1]
            document.thumbnail_found.emit(answer[0])

        def ended(_: object) -> None:
            fresh.update(batch)
            self._ask_for_thumbnails()

        batch = {id: shown[id] for id in stale[:_THUMBNAILS_AT_ONCE]}
        self.previewer.ask(Thumbnails(batch, self.results.trusted), ended, ended, found)

    def _lay_out(self, ids: frozenset[str]) -> None:
        document = self.document
        before = document.level, document.graph.data, document.graph.nodes()

        def done(answer: tuple[Changes, dict[str, Any]]) -> None:
            if before != (document.level, document.graph.data, document.graph.nodes()):
                document.refused.emit("The graph was edited while it was being laid out. Press L again")
                return
            with document.edit("Lay Out") as edit:
                edit.apply(answer[0])
                edit.set_data(**answer[1])
            document.laid_out.emit(ids)

        self.compiler.ask(LayOut(document.level, ids), done, lambda failure: document.refused.emit(failure.message))

    def _connect(self, connected: bool) -> None:
        document = self.document
        links: list[tuple[Any, Any]] = [
            (document.edited, self._edited),
            (document.saved, self._saved),
            (document.thumbnails_wanted, self._thumbnails_soon),
            (document.layout_wanted, self._lay_out),
            (document.value_wanted, self._describe),
            (document.selection_changed, self.selection_changed),
        ]
        for signal, slot in links:
            (signal.connect if connected else signal.disconnect)(slot)

    def _edited(self, step: Step) -> None:
        alters_values = step.alters_code or (step.alters_meaning and _alters_samples(step))
        for worker in self._mirrors:
            worker.note(step.nodes, step.alters_code, alters_values)
        if step.alters_code or (alters_values and self.fixes_sizes and _may_alter_sizes(step)):
            self._recompile()
            self.edited.emit()
        if alters_values:
            self.document.value_texts.clear()
            self.previewer.cancel(Describe)
            self.values_changed.emit()
        self._thumbnails_soon()  # the colours may be others

    def _saved(self) -> None:
        """Imports and sample files are looked for beside the graph."""
        if self.document.path != self._compiled_path:
            self._recompile()
            if self._reads_files:
                self.values_changed.emit()

    @property
    def _reads_files(self) -> bool:
        return any(_names_a_file(stored) for _, stored in self.document.graph.dag.nodes(data=True))

    def _reread(self, state: Qt.ApplicationState) -> None:
        """The user is back from another program, and may have changed an import, a foreign source or a sample file."""
        if state == Qt.ApplicationState.ApplicationActive and self._reads_files:
            for worker in self._mirrors:
                worker.note({}, alters_code=True, alters_values=True)
            self.document.value_texts.clear()
            self._recompile()
            self.files_reread.emit()

    def _recompile(self, even_if_paused: bool = False) -> None:
        self.results.current.clear()
        self._compiled_path = self.document.path
        self._compile(even_if_paused)

    def _compile(self, even_if_paused: bool = False) -> None:
        if self.document is self._no_document:
            return
        codes = self.results.codes
        targets = [each for each in self.targets if even_if_paused or not self.is_paused or each not in codes]
        job = Compile(
            {each: codes[each].source.lines if each in codes else () for each in targets},
            self.results.skip,
            self.fixes_sizes,
        )

        def failed(failure: Failure) -> None:
            found = Diagnostic(failure.node, Severity.ERROR, failure.message)
            self._arrived(Analysis({}, {}, [found], dict.fromkeys(targets, failure)))

        self.compiler.ask(job, self._arrived, failed, first=True)

    def _arrived(self, analysis: Analysis) -> None:
        results = self.results
        for target, code in analysis.codes.items():
            results.current.add(target)
            if isinstance(code, Failure):
                results.failures[target] = code
            else:
                results.codes[target] = code
                results.failures.pop(target, None)
        self.compiled.emit()
        self.document.set_analysis(analysis.types, analysis.sorts, analysis.diagnostics)


def _names_a_file(stored: Mapping[str, Any]) -> bool:
    return stored["kind"] in ("Import", "CrossLangCall") or "'path':" in repr(stored["data"].get("sample"))


def _may_alter_sizes(step: Step) -> bool:
    """Sizes come from the graph's `samples`, from files and listed values, and from inputs that are whole numbers."""
    nodes = [node.data for node in (*step.nodes.values(), *step.nodes_before.values()) if node]
    return step.data.get("samples") != step.data_before.get("samples") or any(
        re.search("'(path|values)':", repr(data.get("sample"))) or re.fullmatch(r"[iu]\d+", str(data.get("type")))
        for data in nodes
    )


def _alters_samples(step: Step) -> bool:
    pairs: list[tuple[Mapping[str, Any], Mapping[str, Any]]] = [(step.data, step.data_before)]
    pairs += [(node.data, old.data) for id, node in step.nodes.items() if node and (old := step.nodes_before[id])]
    return any(new.get(key) != old.get(key) for new, old in pairs for key in _SAMPLE_KEYS)
