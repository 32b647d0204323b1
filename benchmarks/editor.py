"""Times the real editor beside NodeGraphQt, on one graph of 1,000 nodes and one of 5,000.

    pip install NodeGraphQt
    python benchmarks/editor.py [--check] [--clock cpu]

Each editor and size has a process of its own and a 1600x1000 canvas, offscreen. Pans and drags are mouse events. The
graph is a well-typed DAG of operators with 1.5 wires a node, and a thumbnail on one in five of ours. Memory is the
process's resident size at the end, read from /proc (Linux only); the compiler's worker process is listed apart.
"""

import argparse
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

SIZES, WIDTH, HEIGHT, PITCH = (1000, 5000), 1600, 1000, (240, 130)
THUMBNAIL_EVERY = 5  # of our nodes, one in so many shows its value
# For each figure: how many times better than the peer's it must be, and its limit at 5,000 nodes.
TARGETS = {"open": (20, 1000), "repaint": (50, 16), "pan": (8, 16), "drag 100": (8, 16), "memory": (3, None)}
LIMITS = {"select all": 500, "paste 1,000": 500, "delete 1,000": 500, "undo": 500, "start": 1500}
Figures = dict[str, float]


def make_graph(count: int) -> list[tuple[int, int, list[int]]]:
    """The place and the sources of each node."""
    rng, rows, nodes = random.Random(1), math.ceil(math.sqrt(count)), []
    for number in range(count):
        column, row = divmod(number, rows)
        wires = range(0 if column == 0 else 2 if rng.random() < 0.55 else 1)
        sources = [
            max(0, column - rng.choice((1, 1, 1, 2, 3))) * rows + min(rows - 1, max(0, row + rng.randint(-3, 3)))
            for _ in wires
        ]
        nodes.append((column * PITCH[0], row * PITCH[1], sources))
    return nodes


def write_ours(count: int, path: Path) -> None:
    entries: list[dict[str, Any]] = []
    for number, (x, y, sources) in enumerate(make_graph(count)):
        name = (("exp", "tanh", "abs"), ("add", "mul", "max"))[len(sources) - 1][number % 3]
        wired = {"kind": "Extension", "name": name, "inputs": {"args": [f"n{each}" for each in sources]}}
        given = {"kind": "Symbol", "name": f"x{number % 8}", "type": "f32[n]"}
        entries.append({"id": f"n{number}", **(wired if sources else given), "pos": [x, y]})
        entries[-1] |= {"preview": {"thumbnail": True}} if number % THUMBNAIL_EVERY == 0 else {}
    entries[-1] = {"id": "out", "kind": "Export", "name": "out", "inputs": {"body": f"n{count - 2}"}, "pos": [x, y]}
    path.write_text(json.dumps({"format": "ikun-graph", "version": 1, "nodes": entries}))


def megabytes(pid: int | str = "self") -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Bench:
    def __init__(self, count: int, clock: str) -> None:
        from PySide6.QtWidgets import QApplication

        self.application = QApplication([])
        self.count, self.nodes, self.figures = count, make_graph(count), Figures()
        self.clock = time.process_time if clock == "cpu" else time.perf_counter
        self.centre = (self.nodes[-1][0] / 2, max(y for _, y, _ in self.nodes) / 2)
        self.block = sorted(range(count), key=lambda number: math.dist(self.nodes[number][:2], self.centre))[:100]

    def settle(self) -> None:
        """Delivers the scene's deferred update, and then the paint that it asks for."""
        for _ in range(3):
            self.application.processEvents()

    def time(self, name: str, step: Callable[[], object], runs: int = 1) -> None:
        """The median, of as many runs as fit in a few seconds."""
        times: list[float] = []
        while len(times) < runs and sum(times) < 4:
            start = self.clock()
            step()
            self.settle()
            times.append(self.clock() - start)
        self.figures[name] = statistics.median(times) * 1000

    def time_drag(self, name: str, view: Any, pixel: tuple[float, float], button: str, stride: float) -> None:
        from PySide6.QtCore import QEvent, QPointF, Qt
        from PySide6.QtGui import QMouseEvent

        place, held, none = QPointF(*pixel), getattr(Qt.MouseButton, button), Qt.MouseButton.NoButton

        def send(kind: QEvent.Type, changed: Qt.MouseButton, down: Qt.MouseButton) -> None:
            event = QMouseEvent(kind, place, view.viewport().mapToGlobal(place), changed, down, Qt.KeyboardModifier(0))
            self.application.sendEvent(view.viewport(), event)

        def move() -> None:
            place.setX(place.x() + stride)
            send(QEvent.Type.MouseMove, none, held)

        send(QEvent.Type.MouseButtonPress, held, held)
        self.settle()
        self.time(name, move, 30)
        send(QEvent.Type.MouseButtonRelease, held, none)
        self.settle()

    def time_view(self, view: Any, look_at: Callable[[float], object], select: Callable[[], object]) -> None:
        """`look_at(zoom)` centres the graph, and `select` selects the hundred nodes in its middle."""
        assert view.viewport().size().toTuple() == (WIDTH, HEIGHT), view.viewport().size()
        zoom = 0.97 * min(WIDTH / (2 * self.centre[0] + 200), HEIGHT / (2 * self.centre[1] + 200))
        look_at(zoom)
        self.settle()
        self.time("repaint", view.viewport().repaint, 15)
        look_at(1.0)
        self.settle()
        before = view.mapToScene(0, 0)
        x, y, _ = self.nodes[self.block[0]]
        self.time_drag("pan", view, view.mapFromScene(x + 200, y + 110).toTuple(), "MiddleButton", -20)
        assert view.mapToScene(0, 0) != before
        look_at(1.0)
        select()
        self.settle()
        self.time_drag("drag 100", view, view.mapFromScene(x + 70, y + 10).toTuple(), "LeftButton", 5)
        self.figures["memory"] = megabytes()


def measure_peer(bench: Bench, folder: Path) -> None:
    import NodeGraphQt

    class Op(NodeGraphQt.BaseNode):  # type: ignore[misc]
        __identifier__ = "peer"

        def __init__(self) -> None:
            super().__init__()
            self.add_input("in0")
            self.add_input("in1")
            self.add_output("out")

    nodes = {str(n): {"type_": "peer.Op", "name": f"op {n}", "pos": [x, y]} for n, (x, y, _) in enumerate(bench.nodes)}
    ends = ((source, n, port) for n, (*_, sources) in enumerate(bench.nodes) for port, source in enumerate(sources))
    wires = [{"out": [str(source), "out"], "in": [str(n), f"in{port}"]} for source, n, port in ends]
    (path := folder / "peer.json").write_text(json.dumps({"nodes": nodes, "connections": wires}))
    graph = NodeGraphQt.NodeGraph()
    graph.register_node(Op)
    view = graph.viewer()
    view.setFrameShape(view.Shape.NoFrame)
    view.resize(WIDTH, HEIGHT)
    view.show()
    bench.settle()
    bench.figures["memory when empty"] = megabytes()
    bench.time("open", lambda: graph.load_session(str(path)))
    items = [node.view for node in graph.all_nodes()]

    def look_at(zoom: float) -> None:
        x, y = bench.centre[0] + 100, bench.centre[1] + 100
        view.set_scene_rect([x - WIDTH / zoom / 2, y - HEIGHT / zoom / 2, WIDTH / zoom, HEIGHT / zoom])

    bench.time_view(view, look_at, lambda: [items[number].setSelected(True) for number in bench.block])
    assert all(items[number].pos().x() != bench.nodes[number][0] for number in bench.block)


def measure_ours(bench: Bench, folder: Path) -> None:
    from ikun.gui import main
    from ikun.gui.canvas import operations
    from ikun.gui.shell import files

    window = main.open_window(None)
    compiler = window.docks.panes.live.compiler

    def rest() -> None:
        """Until the workers have answered, so that the timings are of a canvas that shows types and thumbnails."""
        bench.settle()
        document = window.bench.live.document
        while compiler.is_busy or not document.thumbnails_in_view <= document.thumbnails.keys():
            time.sleep(0.02)
            bench.settle()

    for _ in range(3):
        assert window.bench.page is not None
        window.resize(window.size().grownBy(_lacking(window.bench.page.canvas)))
        rest()
    bench.figures["memory when empty"] = megabytes()
    write_ours(bench.count, path := folder / "big.ikun.json")
    bench.time("open", lambda: files.open_path(window.bench, path))
    assert window.bench.page is not None
    canvas, document = window.bench.page.canvas, window.bench.page.document
    rest()
    assert len(canvas.drawing.boxes) == bench.count and len(document.types) >= bench.count - 1

    middle, ids = (bench.centre[0] + 100, bench.centre[1] + 100), [f"n{number}" for number in bench.block]

    def look_at(zoom: float) -> None:
        canvas.look_at(middle, zoom)
        rest()

    bench.time_view(canvas, look_at, lambda: document.select(ids))
    assert all(document.graph[f"n{number}"].data["pos"][0] != bench.nodes[number][0] for number in bench.block)
    bench.figures["memory of the worker"] = megabytes(compiler.process.processId()) if compiler.process else 0

    document.select(list(canvas.drawing.boxes)[-1000:])
    operations.copy(canvas)
    edits: dict[str, Callable[[], object]] = {
        "select all": lambda: operations.select_all(canvas),
        "paste 1,000": lambda: operations.paste(canvas),
        "delete 1,000": lambda: operations.delete(canvas),
        "undo": document.undo_stack.undo,
    }
    for name, edit in edits.items():
        bench.time(name, edit)
        rest()
    assert len(document.graph) == bench.count + 1000
    document.undo_stack.setClean()
    window.close()


def _lacking(canvas: Any) -> Any:
    from PySide6.QtCore import QMargins

    return QMargins(0, 0, WIDTH - canvas.width(), HEIGHT - canvas.height())


_START = """
import os, time
from PySide6.QtWidgets import QApplication
import ikun.cli.commands
from ikun.gui import main
application = QApplication([])
window = main.open_window(None)
application.processEvents()
assert window.bench.page.canvas.scene_items.nodes
print(time.time(), time.process_time(), flush=True)
window.close()
"""


def in_process(*arguments: str) -> str:
    with tempfile.TemporaryDirectory() as state:
        environment = os.environ | {"QT_QPA_PLATFORM": "offscreen", "IKUN_STATE": state, "PYTHONDONTWRITEBYTECODE": ""}
        done = subprocess.run([sys.executable, "-P", *arguments], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def time_start(clock: str) -> float:
    """From a new process to the first frame of the softmax example."""
    began = time.time()
    shown, cpu = map(float, in_process("-c", _START).split())
    return 1000 * (cpu if clock == "cpu" else shown - began)


def report(clock: str) -> bool:
    """Prints the tables, and returns whether every target is met."""
    from rich.console import Console
    from rich.table import Table

    table, verdicts = Table("figure", "nodes", "IKun Studio", "NodeGraphQt", "ratio", "target", ""), []

    def row(name: str, count: object, ours: float, peer: float | None, target: str, is_met: bool) -> None:
        verdicts.append(is_met)
        unit = "MB" if name.startswith("memory") else "ms"
        theirs = (f"{peer:,.1f} {unit}", f"{peer / ours:.1f}x") if peer else ("", "")
        table.add_row(name, str(count), f"{ours:,.1f} {unit}", *theirs, target, "" if is_met else "MISSED")

    for who in ("ours", "peer"):  # so that both have their bytecode, as after an install
        in_process(__file__, "--measure", who, "1000")
    for count in SIZES:
        ours, peer = (
            json.loads(in_process(__file__, "--clock", clock, "--measure", who, str(count))) for who in ("ours", "peer")
        )
        for name, value in ours.items():
            if name in TARGETS and (name != "memory" or count == SIZES[-1]):  # in a small graph, it is mostly Qt's own
                ratio, limit = TARGETS[name][0], TARGETS[name][1] if count == SIZES[-1] else None
                target = f"{ratio}x" + (f", {limit} ms" if limit else "")
                row(
                    name, count, value, peer[name], target, peer[name] / value >= ratio and value <= (limit or math.inf)
                )
            else:
                limit = LIMITS.get(name)
                row(name, count, value, peer.get(name), f"{limit} ms" if limit else "", value <= (limit or math.inf))
    start = statistics.median(time_start(clock) for _ in range(3))
    row("start", "", start, None, f"{LIMITS['start']} ms", start <= LIMITS["start"])
    Console(width=110).print(table)
    return all(verdicts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="exit 1 if a target is missed")
    parser.add_argument("--clock", choices=("wall", "cpu"), default="wall", help="cpu suits a busy machine")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        bench = Bench(int(options.measure[1]), options.clock)
        with tempfile.TemporaryDirectory() as folder:
            {"ours": measure_ours, "peer": measure_peer}[options.measure[0]](bench, Path(folder))
        print(json.dumps(bench.figures), flush=True)
        os._exit(0)  # tearing down thousands of the peer's items takes long
    with tempfile.TemporaryDirectory() as bytecode:
        os.environ["PYTHONPYCACHEPREFIX"] = bytecode
        if not report(options.clock) and options.check:
            sys.exit(1)


if __name__ == "__main__":
    main()
