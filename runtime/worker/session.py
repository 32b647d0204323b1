"""What a worker keeps between jobs: its copy of the graph, and what it has made of that."""

import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from ikun.emit import Compiled, render
from ikun.emit.host.base import DeviceLost
from ikun.lowering.options import Options, sample_sizes
from ikun.lowering.pipeline import Lowering, lower
from ikun.model.document.graph import Graph
from ikun.model.elaborate import Elaboration, elaborate
from ikun.model.errors import GraphError, RunError
from ikun.model.ir.node import Foreign, Node, walk
from ikun.model.language.values import leaves
from ikun.runtime.worker.jobs import Build
from ikun.runtime.worker.wire import Failure, Update


class Built(NamedTuple):
    lowering: Lowering
    compiled: Compiled


class Untrusted(Exception):
    """The user has not agreed to run the foreign calls in `args[0]`."""


class Session:
    def __init__(self, report: Callable[[object], None]) -> None:
        self.graph = Graph()
        self.report = report  # sends progress
        self.last_preview: dict[object, Any] = {}  # so that another view of one value computes nothing
        self._elaboration: Elaboration | None = None
        self._was_lowered = False
        self._current: dict[Build, Built] = {}
        self._last_good: dict[str, Built] = {}

    def update(self, update: Update) -> None:
        is_new = update.graph is not None or update.path != self.graph.path
        if is_new or update.alters_code:
            self._elaboration, self._current = None, {}
        if is_new or update.alters_values:
            self.last_preview = {}
            self._current = {build: built for build, built in self._current.items() if not build.fixes_sizes}
        if update.graph is not None:
            self.graph, self._last_good = update.graph, {}
        else:
            self.graph.apply(update.nodes)
        self.graph.data, self.graph.path = update.data, update.path

    @property
    def elaboration(self) -> Elaboration:
        if self._elaboration is None:
            self._elaboration, self._was_lowered = elaborate(self.graph), False
        return self._elaboration

    def build(self, build: Build) -> Built:
        """Of the graph as it is now."""
        if build not in self._current:
            # Passes leave traces in the nodes that they start from, and the code must not depend on what ran before.
            program = self.elaboration.checked()
            program, self._was_lowered = elaborate(self.graph).checked() if self._was_lowered else program, True
            options = Options(sample_sizes(self.graph) if build.fixes_sizes else None)
            lowering = lower(program, build.target, build.skip, options=options)
            self._current[build] = Built(lowering, render(*lowering.result, build.target))
        self._last_good[build.target] = self._current[build]
        return self._current[build]

    def shown(self, build: Build) -> Built:
        """That which the editor shows, though the graph may have changed since."""
        return self._last_good.get(build.target) or self.build(build)

    def foreign_calls(self) -> frozenset[Foreign]:
        """Those anywhere in the graph, wired to an output or not."""
        elaboration = self.elaboration
        values = [leaf for trace in elaboration.traces for leaf in (*leaves(trace.value), trace.ok)]
        values += elaboration.program.roots if elaboration.program else ()
        nodes = walk(value for value in values if isinstance(value, Node) and value.fallible)
        return frozenset(node.attr for node in nodes if node.op == "foreign")

    def require_trust(self, trusted: frozenset[Foreign]) -> None:
        """One call that is not trusted keeps all of the graph from running."""
        if calls := self.foreign_calls() - trusted:
            raise Untrusted(calls)


def failure_of(error: Exception) -> Failure:
    match error:
        case GraphError():
            return Failure(str(error), next((found.node for found in error.diagnostics if found.node), None))
        case RunError():
            names_itself = error.node is None or f"'{error.node}'" in error.message
            return Failure(
                error.message if names_itself else str(error), error.node, needs_restart=isinstance(error, DeviceLost)
            )
        case MemoryError():
            return Failure("There is not enough memory for that. Try smaller sample sizes.")
        case Untrusted():
            names = ", ".join(sorted({call.function for call in error.args[0]}))
            message = f"This graph brings code of its own ({names}). Nothing runs until you say that you trust it."
            return Failure(message, untrusted=error.args[0])
    cause = "".join(traceback.format_exception_only(error)).strip()
    return Failure(f"IKun Studio failed here, through no fault of the graph: {cause}", None, traceback.format_exc())
