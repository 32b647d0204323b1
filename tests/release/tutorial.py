"""Follows docs/tutorial.md in the real window. To make its pictures: python -m tests.release.tutorial"""

import os
import tempfile
from pathlib import Path
from unittest.mock import patch

from PySide6.QtCore import QPoint, QRect
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QFileDialog, QPushButton

from ikun.gui.shell.window import Window
from ikun.gui.theme import theme
from tests.gui.driver import User

DOCS = Path(__file__).parents[2] / "docs"
PAGE = (DOCS / "tutorial.md").read_text("utf-8")


def follow(user, folder):
    """Leaves the saved graph and its bundle in `folder`. Pauses at each picture, with its name and its widgets."""
    docks, panes = user.window.docks, user.window.docks.panes

    def press_and_type(key, text):
        assert f"`{text}`" in PAGE
        user.keys(key)
        user.enter(text)

    def lay_out():
        user.keys("L")
        QTest.qWait(300)  # the view glides
        user.wait_for_compiler()

    user.keys("Ctrl+N")
    press_and_type("Tab", "x: f32[n, d]")
    press_and_type("A", "Map")
    press_and_type("A", "out =")
    lay_out()
    yield "map", [user.canvas]

    user.click(user.header(user.only("v")))
    press_and_type("I", "v * rsqrt(mean(v * v) + 1e-6)")
    press_and_type("I", "mul")
    press_and_type("Tab", "weight: f16[d]")
    lay_out()
    user.drag(user.output(user.only("weight")), user.port(user.only("mul"), "b"))
    lay_out()
    docks.bring_up("Problems")
    user.wait_until(lambda: docks.problems.topLevelItemCount())
    yield "problem", [user.canvas, docks.docks["Problems"], docks.docks["Code"]]

    mend = docks.problems.itemWidget(docks.problems.topLevelItem(0), 2).findChild(QPushButton)
    assert f"**{mend.text().strip()}**" in PAGE
    user.click_on(mend)
    user.keys("Ctrl+1")
    lay_out()
    assert not user.document.diagnostics
    with patch.object(QFileDialog, "getSaveFileName", return_value=(str(folder / "rms_norm"), "")):
        user.keys("Ctrl+S")
    docks.bring_up("Lowering")
    user.wait_until(lambda: panes.lowering.steps)
    while panes.lowering.steps[panes.lowering.position].name != "fuse":
        user.keys("F8")
    user.click(user.header(user.only("mul")))
    yield "passes", [user.window]

    user.keys("Ctrl+Return")
    user.wait_until(lambda: panes.run.report)
    assert [outcome.agrees for outcome in panes.run.report.outcomes] == [True]

    with patch.object(QFileDialog, "getExistingDirectory", return_value=str(folder)):
        press_and_type("Ctrl+E", "torch")


def make_pictures(folder):
    theme.use("dark")
    window = Window()
    window.resize(1400, 840)
    window.show()
    QTest.qWaitForWindowActive(window)
    for name, widgets in follow(user := User(window), folder):
        user.wait_for_compiler()
        QTest.qWait(1500)  # for what glides and flashes
        window.statusBar().clearMessage()
        QApplication.processEvents()
        area = QRect()
        for widget in widgets:
            area |= QRect(widget.mapTo(window, QPoint()), widget.size())
        window.grab(area).save(str(DOCS / "images" / f"tutorial-{name}.png"))
    window.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(IKUN_STATE=scratch, QT_QPA_PLATFORM="offscreen")
        application = QApplication([])
        make_pictures(Path(scratch))
