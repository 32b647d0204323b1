"""How quickly the editor's panes follow the user, in the real window with its worker processes.

    python benchmarks/compiler.py [--check]

Every time is wall time, from the edit or the key to the end of the repaint that shows its result.
"""

import argparse
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import perf_counter, sleep
from typing import NamedTuple

from ikun.model.editing.edit import nodes_at, with_preview

os.environ.setdefault("QT_QPA_PLATFORM", "offscreen")

from PySide6.QtWidgets import QApplication, QWidget

from ikun.gui.document import Document
from ikun.gui.main import open_window
from ikun.gui.shell import files
from ikun.gui.shell.start import EXAMPLES
from ikun.model.document.file import save
from ikun.model.document.graph import Graph, Node
from ikun.model.samples.recipes import with_size

ROUNDS, THUMBNAILS = 5, 12
_PATIENCE, _POLL_SECONDS = 60, 0.0005


class Figure(NamedTuple):
    title: str
    milliseconds: float
    limit: float
    where: str = ""


class Bench:
    def __init__(self) -> None:
        self.window = open_window(None)
        self.window.resize(1366, 768)
        self.panes = self.window.docks.panes
        self.live = self.panes.live
        self.holds: list[float] = []  # how long each turn of the event loop took

    def turn(self) -> None:
        start = perf_counter()
        QApplication.processEvents()
        self.holds.append(1000 * (perf_counter() - start))

    def wait(self, is_done: Callable[[], bool]) -> None:
        """Polls, so that a turn's time is all work and no waiting."""
        deadline = perf_counter() + _PATIENCE
        while not is_done():
            if perf_counter() > deadline:
                raise TimeoutError(self.live.results.failures)
            sleep(_POLL_SECONDS)
            self.turn()
        self.turn()  # the repaint

    def settle(self, seconds: float = 0.05) -> None:
        until = perf_counter() + seconds
        self.wait(lambda: perf_counter() > until and not self.live.compiler.is_busy and not self.live.previewer.is_busy)

    def open(self, path: Path) -> Document:
        for page in list(self.window.bench.pages):
            self.window.bench.remove_page(page)
        files.open_path(self.window.bench, path)
        self.settle()
        return self.live.document

    def timed(self, act: Callable[[], object], shown: Callable[[], object], view: QWidget) -> float:
        """From `act` until `shown` gives another object."""
        before, start = shown(), perf_counter()
        act()
        self.wait(lambda: shown() is not before)
        assert view.isVisible()
        return 1000 * (perf_counter() - start)

    def edits(self, path: Path) -> tuple[float, float]:
        """The median time of an edit, and of the longest hold of the UI thread after one.

        An edit renames an output. Nothing is kept from one compile to the next, so any edit costs as much. Some
        nodes show thumbnails, and the Preview pane is open.
        """
        self.window.docks.bring_up("Preview")
        document, view = self.open(path), self.panes.code.source.view
        output = next(
            node for node in document.graph.nodes() if node.kind == "Export" and not document.graph.uses(node.id)
        )
        shown = nodes_at(document.graph, None)[-THUMBNAILS:]
        document.apply("Show", {node.id: with_preview(node, thumbnail=True) for node in shown})
        output = document.graph[output.id]
        self.settle(0.2)
        times, holds = [], []
        for number in range(ROUNDS):
            renamed = {output.id: output.with_data(name=f"renamed{number}")}
            self.holds.clear()
            times.append(self.timed(lambda edit=renamed: document.apply("Rename", edit), lambda: view.listing, view))
            self.settle(0.1)
            holds.append(max(self.holds))
        return statistics.median(times), statistics.median(holds)

    def steps(self) -> Iterator[tuple[float, str]]:
        """The median time of each step that changed something, in each of its views."""
        self.window.docks.bring_up("Lowering")
        self.settle()
        pane = self.panes.lowering
        views = {
            "graph": (pane.graph, lambda: pane.graph.diagram),
            "diff": (pane.text, lambda: pane.text.listing),
            "rules": (pane.rules, lambda: pane.rules.examples),
        }
        changed = [position for position, step in enumerate(pane.steps) if step.changed]
        for tab, (name, (view, shown)) in enumerate(views.items()):
            pane.tabs.setCurrentIndex(tab)
            pane.scrubber.setValue(changed[-1])
            self.settle()
            times = [self.timed(lambda at=at: pane.scrubber.setValue(at), shown, view) for at in changed * 3]
            for number, position in enumerate(changed):
                yield statistics.median(times[number :: len(changed)]), f"{pane.steps[position].name}, {name}"
        pane.tabs.setCurrentIndex(0)

    def previews(self, example: str, scalar: str, values: list[float], **sizes: int) -> float:
        """The median time for the output's picture to follow a scalar input."""
        document, pane = self.open(EXAMPLES / f"{example}.ikun.json"), self.panes.preview
        with document.edit("Resize") as edit:
            for name, size in sizes.items():
                edit.set_data(samples=with_size(edit.graph, name, size))
        self.window.docks.bring_up("Preview")
        self.wait(lambda: pane.shown is not None)
        self.settle()
        edits = ({scalar: document.graph[scalar].with_data(sample={"value": value})} for value in values)
        return statistics.median(
            self.timed(lambda edit=edit: document.apply("Slide", edit), lambda: pane.shown, pane) for edit in edits
        )


def chain(length: int) -> Graph:
    """Elementwise operators in a row, each of every three with a constant of its own."""
    nodes, last = [Node("x", "Symbol", {"name": "x", "type": "f32[n]"})], "x"
    while len(nodes) < length - 1:
        number = len(nodes)
        name = ("mul", "add", "tanh", "sub", "max")[number % 5]
        if name == "mul":
            nodes.append(Node(f"c{number}", "FloatConstant", {"value": 1 + number / 4096}))
        operands = {"mul": (last, f"c{number}"), "tanh": (last,)}.get(name, (last, "x"))
        nodes.append(Node(last := f"n{number}", "Extension", {"name": name}, {"args": operands}))
    return Graph([*nodes, Node("y", "Export", {"name": "y"}, {"body": last})])


def measure(bench: Bench, folder: Path) -> Iterator[Figure]:
    edits, holds, steps = [], [], []
    examples = sorted(EXAMPLES.glob("*.ikun.json"))
    bench.open(examples[0])
    bench.settle(2)
    for path in examples:
        name = path.name.partition(".")[0]
        edit, hold = bench.edits(path)
        edits.append((edit, name))
        holds.append((hold, name))
        steps += ((time, f"{name}: {where}") for time, where in bench.steps())
    yield Figure(f"edit to source, median of {len(edits)} examples", statistics.median(time for time, _ in edits), 50)
    yield Figure("edit to source, worst example", max(edits)[0], 150, max(edits)[1])
    yield Figure("a step, median", statistics.median(time for time, _ in steps), 33)
    yield Figure("a step, worst", max(steps)[0], 33, max(steps)[1])
    yield Figure("UI thread held, worst example", max(holds)[0], 16, max(holds)[1])

    save(chain(1000), large := folder / "chain.ikun.json")
    edit, hold = bench.edits(large)
    yield Figure("edit to source, 1,000 nodes", edit, 500)
    yield Figure("UI thread held, 1,000 nodes", hold, 16)

    yield Figure(
        "Mandelbrot preview, 512x512",
        bench.previews("mandelbrot", "limit", [196, 197, 198, 199, 200], h=512, w=512),
        1000,
    )
    yield Figure(
        "blur preview, 512x512, one frame",
        bench.previews("blur", "strength", [0.1, 0.15, 0.2, 0.25, 0.3], h=512, w=512),
        100,
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a limit is missed")
    arguments = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        os.environ["IKUN_STATE"] = folder
        application = QApplication([])
        bench = Bench()
        print(f"{'':42}{'ms':>8}{'limit':>8}")
        for title, milliseconds, limit, where in measure(bench, Path(folder)):
            missed |= milliseconds > limit
            verdict = "MISSED  " if milliseconds > limit else ""
            print(f"{title:42}{milliseconds:8.1f}{limit:8}  {verdict}{where}".rstrip())
        for page in list(bench.window.bench.pages):
            bench.window.bench.remove_page(page)
        bench.window.close()
        application.quit()
    if hasattr(os, "getloadavg"):
        print(f"{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    return int(missed and arguments.check)


if __name__ == "__main__":
    sys.exit(main())
