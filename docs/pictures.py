"""Makes the manual's pictures from the real window: python docs/pictures.py"""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

IMAGES = Path(__file__).parent / "images"
SHOWN = ("x", "row", "exp", "out")  # the nodes of softmax that get thumbnails
FLAWED = """
import numpy as np

def my_softmax(x):
    weights = np.exp(x - x.max(1, keepdims=True))
    out = weights / weights.sum(1, keepdims=True)
    out[1::2, 16384:] = 0
    return out
"""


def main() -> None:
    from PySide6.QtCore import QPoint, QPointF, QRect, Qt
    from PySide6.QtTest import QTest
    from PySide6.QtWidgets import QApplication, QWidget

    from ikun.gui.canvas import operations
    from ikun.gui.main import open_window
    from ikun.gui.shell import files
    from ikun.gui.shell.page import Page
    from ikun.gui.shell.start import EXAMPLES
    from ikun.gui.theme import theme
    from ikun.gui.widgets.picker import Picker
    from ikun.gui.worker import Worker
    from ikun.model.importing.source import Source

    application = QApplication([])
    window = open_window(None)

    def settle() -> None:
        QTest.qWait(400)
        deadline = time.monotonic() + 60
        while any(worker.is_busy for worker in window.findChildren(Worker)) and time.monotonic() < deadline:
            QTest.qWait(50)

    def shoot(name: str, widget: QWidget = window) -> None:
        settle()
        QTest.qWait(1200)  # for what glides and flashes
        top = widget.window()
        top.grab(QRect(widget.mapTo(top, QPoint()), widget.size())).save(str(IMAGES / f"{name}.png"))

    def open_example(name: str) -> None:
        files.open_path(window.bench, EXAMPLES / f"{name}.ikun.json")
        application.processEvents()

    def add(key: str, text: str) -> None:
        QTest.keyClick(window.windowHandle(), key)
        QTest.keyClicks(QApplication.focusWidget() or window, text)
        QTest.keyClick(window.windowHandle(), Qt.Key.Key_Return)

    def page() -> Page:
        assert window.bench.page is not None
        return window.bench.page

    docks, panes = window.docks, window.docks.panes
    window.resize(1440, 860)
    window.activateWindow()
    theme.use("dark")
    docks.reset()
    docks.bring_up("Lowering")
    while not panes.lowering.steps:
        QTest.qWait(50)
    panes.lowering.scrubber.setValue([step.name for step in panes.lowering.steps].index("fuse"))
    page().document.select(box.id for box in page().canvas.drawing.boxes.values() if box.face.title in SHOWN)
    operations.toggle_thumbnails(page().canvas)
    page().document.select(())
    operations.lay_out(page().canvas)
    page().document.select(["total"])
    page().document.undo_stack.setClean()
    shoot("editor")

    (mine := Path(os.environ["IKUN_STATE"], "mine.py")).write_text(FLAWED)
    window.bench.live.results.against = Source("my_softmax", mine)
    window.bench.live.document_changed.emit()
    docks.toggle_maximised("Run")
    window.resize(1280, 520)
    panes.run.check_all.trigger()
    shoot("check", docks)
    window.resize(1280, 800)
    docks.reset()

    open_example("heat")
    page().document.select(id for id, box in page().canvas.drawing.boxes.items() if box.node.kind == "Repeat")
    settle()
    panes.preview.rounds.slider.setValue(2)
    shoot("preview")

    def shoot_pane(name: str, title: str, height: int, then: Callable[[], None] = lambda: None) -> None:
        docks.toggle_maximised(title)
        window.resize(1150, height)
        settle()
        then()
        shoot(name, docks)
        window.resize(1280, 800)
        docks.reset()

    open_example("edge_detector")
    shoot_pane("profile", "Profile", 660)

    open_example("matmul")
    lowering = panes.lowering
    lowering.tabs.setCurrentIndex(lowering.tabs.count() - 1)
    lowering.schedule.sizes.setText("m=4096 k=4096 n=4096")
    lowering.schedule.sizes.editingFinished.emit()
    shoot_pane("schedule", "Lowering", 760, lambda: lowering.schedule.picture.point_at(5, 22))

    theme.use("light")
    window.bench.new_page()
    for text in ("q: f16[b, t, d]", "k: f16[b, t, d]", "window: i64", "scores := f32(q @ k.mT) * rsqrt(f32(d))"):
        add("\t", text)
    add("\t", "gap := arange(t)[:, None] - arange(t)")
    add("a", "mask := (gap >= 0) & (gap < window)")
    operations.toggle_thumbnails(page().canvas)
    operations.lay_out(page().canvas)
    page().canvas.pan(QPointF(-200, 0))
    operations.add_after(page().canvas, inserting=False)
    picker = window.findChildren(Picker)[-1]
    picker.field.setText("softmax(where(mask, scores, -inf))")
    shoot("search", page().canvas)
    picker.dismiss()
    page().document.undo_stack.setClean()

    window.bench.show_page(None)
    window.resize(1366, 700)
    shoot("start")
    window.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as state:
        os.environ.update(IKUN_STATE=state, QT_QPA_PLATFORM="offscreen", QT_SCALE_FACTOR="1.5")
        main()
