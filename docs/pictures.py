"""Makes the manual's pictures from the real window: python docs/pictures.py"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

IMAGES = Path(__file__).parent / "images"


def main() -> None:
    from PySide6.QtCore import QPoint, QRect
    from PySide6.QtTest import QTest
    from PySide6.QtWidgets import QApplication, QWidget

    from ikun.gui.canvas import operations
    from ikun.gui.main import open_window
    from ikun.gui.shell import files
    from ikun.gui.shell.start import EXAMPLES
    from ikun.gui.theme import theme
    from ikun.gui.widgets.picker import Picker
    from ikun.gui.worker import Worker

    application = QApplication([])
    window = open_window(None)

    def settle() -> None:
        QTest.qWait(400)
        deadline = time.monotonic() + 60
        while any(worker.is_busy for worker in window.findChildren(Worker)) and time.monotonic() < deadline:
            QTest.qWait(50)

    def shoot(name: str, area: QRect | None = None, widget: QWidget = window) -> None:
        settle()
        QTest.qWait(1200)  # for what glides and flashes
        widget.grab(area or widget.rect()).save(str(IMAGES / f"{name}.png"))

    def open_example(name: str) -> None:
        files.open_path(window.bench, EXAMPLES / f"{name}.ikun.json")
        application.processEvents()

    window.resize(1500, 900)
    theme.use("dark")
    window.docks.reset()
    lowering = window.docks.panes.lowering
    while not lowering.steps:
        QTest.qWait(50)
    lowering.scrubber.setValue([step.name for step in lowering.steps].index("fuse"))
    assert window.bench.page is not None
    window.bench.page.document.select(["total"])
    shoot("editor")

    open_example("mandelbrot")
    window.docks.bring_up("Preview")
    shoot("preview")

    def shoot_pane(name: str, title: str, height: int, then: Callable[[], None] = lambda: None) -> None:
        dock = window.docks.docks[title]
        window.docks.bring_up(title)
        dock.setFloating(True)
        dock.resize(1150, height)
        settle()
        then()
        shoot(name, widget=dock)
        window.docks.reset()

    open_example("edge_detector")
    shoot_pane("profile", "Profile", 600)

    open_example("matmul")
    lowering.tabs.setCurrentIndex(lowering.tabs.count() - 1)
    lowering.schedule.sizes.setText("m=4096 k=4096 n=4096")
    lowering.schedule.sizes.editingFinished.emit()
    shoot_pane("schedule", "Lowering", 700, lambda: lowering.schedule.picture.point_at(5, 22))

    theme.use("light")
    open_example("heat")
    canvas = window.bench.page.canvas
    canvas.document.select(["u"])
    operations.add_after(canvas, inserting=False)
    picker = window.findChild(Picker)
    assert picker is not None
    picker.field.setText("u - mean(u)")
    picker.move(picker.x(), picker.y() + 110)
    shoot("search", QRect(canvas.mapTo(window, QPoint()), canvas.size()))
    picker.dismiss()

    window.bench.show_page(None)
    window.resize(1366, 700)
    shoot("start")
    window.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ.update(IKUN_STATE=state, QT_QPA_PLATFORM="offscreen", QT_SCALE_FACTOR="1.5")
        main()
