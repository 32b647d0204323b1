"""Edits for thousands of gestures in the real window, and shows whether memory grows.

    python benchmarks/endurance.py [--check] [--laps N]

One document stays open throughout, and in each lap a dozen examples are opened, edited, run and closed beside it. The
gestures are random key and mouse events, offscreen, and each waits for the compiler. After a lap the undo history is
cleared, and each process's own memory is read from /proc (Linux only). The first laps fill caches, so growth is
counted over the second half.
"""

import argparse
import gc
import os
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from PySide6.QtCore import QObject, qInstallMessageHandler
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication

from ikun.gui.main import open_window
from ikun.gui.shell import files
from ikun.gui.shell.start import EXAMPLES, example_paths

sys.path.append(str(Path(__file__).parents[1]))
from tests.gui.driver import User

GESTURES_A_LAP, FILES_A_LAP = 1000, 12
MOST_GROWTH = 1.0  # MB for a thousand gestures, in any one process
WORKERS = ("compiler", "previewer", "runner", "checker", "assembler")


def megabytes(pid: int | str = "self") -> float:
    """Without the pages of libraries, which the system drops and reads again as it likes."""
    _, resident, shared, *_ = map(int, Path(f"/proc/{pid}/statm").read_text().split())
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE") / 2**20


class Sitting:
    def __init__(self, folder: Path) -> None:
        self.window, self.random = open_window(None), random.Random(1)
        self.window.resize(1500, 1000)
        self.window.activateWindow()
        QTest.qWaitForWindowActive(self.window)
        self.user, self.panes = User(self.window), self.window.docks.panes
        self.workers = {name: getattr(self.panes.live, name) for name in WORKERS}
        (kept := folder / "kept.ikun.json").write_bytes((EXAMPLES / "add_rmsnorm.ikun.json").read_bytes())
        files.open_path(self.window.bench, kept)
        self.kept = self.window.bench.pages[-1]

    def rest(self) -> None:
        QTest.qWait(1)
        self.user.wait_until(lambda: not any(worker.is_busy for worker in self.workers.values()))

    def pick(self) -> str:
        """Clicks a node."""
        id = self.random.choice(sorted(self.user.canvas.drawing.boxes))
        self.user.canvas.look_at(self.user.header(id), self.random.uniform(0.6, 1.0))
        self.user.click(self.user.header(id))
        return id

    def add(self) -> None:
        self.pick()
        self.user.keys(self.random.choice("AII"))
        self.user.enter(self.random.choice(["tanh", "abs", "Map", f"a * {self.random.random():.6f}"]))

    def wire(self) -> None:
        source, target = self.pick(), self.pick()
        self.user.canvas.frame_all()
        if self.user.canvas.zoom > 0.1:
            self.user.drag(self.user.output(source), self.user.header(target))
            self.rest()
            self.user.keys("Ctrl+Z")

    def move(self) -> None:
        x, y = self.user.header(self.pick())
        self.user.drag((x, y), (x + self.random.randint(-30, 30), y + self.random.randint(-30, 30)))

    def change_and_undo(self) -> None:
        self.pick()
        steps = self.user.steps
        self.user.keys(self.random.choice(["Del", "Ctrl+Del", "M", "H", "Ctrl+D", "Ctrl+G", "Shift+E", "E", "L"]))
        self.rest()
        self.user.keys(*["Ctrl+Z", "Ctrl+Y", "Ctrl+Z"] * (self.user.steps > steps))

    def step_passes(self) -> None:
        self.window.docks.bring_up("Lowering")
        self.panes.lowering.tabs.setCurrentIndex(self.random.randrange(4))
        self.panes.lowering.scrubber.setValue(self.random.randrange(20))
        self.user.keys("F8", "F7")

    def switch_target(self) -> None:
        self.window.docks.bring_up("Code")
        tabs = self.panes.code.tabs
        self.user.click_on(tabs, tabs.tabRect(self.random.randrange(tabs.count())).center())

    def toggle_pane(self) -> None:
        title = self.random.choice(sorted(self.window.docks.docks))
        self.user.command(f"Show or Hide {self.window.docks.docks[title].windowTitle()}")
        self.rest()
        self.window.docks.bring_up(title)

    def preview(self) -> None:
        self.window.docks.bring_up("Preview")
        self.pick()

    def edit(self, gestures: int) -> None:
        deeds: list[Callable[[], object]] = [self.add, self.wire, self.move, self.change_and_undo, self.step_passes]
        deeds += [self.add, self.change_and_undo, self.switch_target, self.toggle_pane, self.preview]
        end = self.user.gestures + gestures
        while self.user.gestures < end:
            self.user.canvas.setFocus()
            self.random.choice(deeds)()
            self.rest()
            self.user.keys(*["Esc"] * (self.user.picker is not None))

    def run(self) -> None:
        self.user.keys("Ctrl+Return")
        self.user.wait_until(lambda: not self.panes.run.is_running)

    def lap(self) -> None:
        share = GESTURES_A_LAP // FILES_A_LAP // 2
        for path in example_paths()[:FILES_A_LAP]:
            files.open_path(self.window.bench, path)
            self.run()
            self.edit(share)
            self.run()
            self.user.answers[:] = ["Discard"]
            self.user.keys("Ctrl+W")
            self.window.bench.show_page(self.kept)
            self.edit(share)
            self.kept.document.undo_stack.setIndex(0)
            self.user.keys("Ctrl+S")
        self.user.command("Check Each Step")
        self.rest()
        self.user.command("PTX and Registers")
        self.rest()
        self.user.command("PTX and Registers")
        self.kept.document.undo_stack.clear()

    def measure(self) -> dict[str, float]:
        self.rest()
        gc.collect()
        sizes = {
            name: megabytes(each.process.processId()) if each.process else 0 for name, each in self.workers.items()
        }
        return {"window": megabytes(), **sizes}


def main(folder: Path) -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="exit 1 if a process grows")
    parser.add_argument("--laps", type=int, default=10, help=f"each is about {GESTURES_A_LAP:,} gestures")
    options = parser.parse_args()
    application, sitting, laps = QApplication([]), Sitting(folder), []
    print("".join(f"{title:>11}" for title in ("gestures", "Qt objects", "window", *WORKERS)))
    for _ in range(max(options.laps, 2)):
        sitting.lap()
        sizes, gestures = sitting.measure(), sitting.user.gestures
        laps.append((gestures, sizes))
        counts = gestures, len(sitting.window.findChildren(QObject))
        print(
            "".join([*(f"{count:>11,}" for count in counts), *(f"{mb:>8.1f} MB" for mb in sizes.values())]), flush=True
        )
    (start, before), (end, after) = laps[len(laps) // 2 - 1], laps[-1]
    growth = [(after[name] - before[name]) / (end - start) * 1000 for name in after]
    print(f"{'a thousand gestures':>22}" + "".join(f"{mb:>+8.1f} MB" for mb in growth))
    sitting.panes.live.close()
    application.quit()
    return max(growth) <= MOST_GROWTH or not options.check


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ.update(IKUN_STATE=state, IKUN_CACHE=f"{state}/cache", QT_QPA_PLATFORM="offscreen")
        qInstallMessageHandler(lambda *_: None)  # offscreen, Qt remarks on every dialog
        sys.exit(not main(Path(state)))
