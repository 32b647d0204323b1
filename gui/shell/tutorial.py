"""The manual's tutorial, beside the canvas on which one follows it."""

import re

from PySide6.QtCore import Qt
from PySide6.QtGui import QTextBlockFormat, QTextCursor
from PySide6.QtWidgets import QDockWidget, QMainWindow, QTextBrowser

from ikun.gui.shell.workbench import Workbench
from ikun.gui.theme import ASSETS

_WIDTH = 330


def show(bench: Workbench) -> None:
    window = bench.window()
    assert isinstance(window, QMainWindow)
    if (dock := window.findChild(QDockWidget, "tutorial")) is None:
        text = (ASSETS / "tutorial.txt").read_text(encoding="utf-8")
        text = re.sub(r"^!\[.*\n", "", text, flags=re.MULTILINE)  # the window itself is the picture
        text = re.sub(r"\[([^][\n]+)\]\(\S+\.md[^)]*\)", r"\1", text)  # the other pages are not installed
        dock, browser = QDockWidget("Tutorial", window, objectName="tutorial"), QTextBrowser()
        browser.document().setDocumentMargin(12)
        browser.setMarkdown(text.replace("\n## ", "\n### ").replace("# Tutorial: from", "## From", 1))
        cursor, spaced = QTextCursor(browser.document()), QTextBlockFormat()
        spaced.setTopMargin(9)
        while cursor.movePosition(QTextCursor.MoveOperation.NextBlock):
            if not cursor.currentTable() and not cursor.blockFormat().nonBreakableLines():
                cursor.mergeBlockFormat(spaced)
        browser.setFocusPolicy(Qt.FocusPolicy.NoFocus)  # the keys that it names are for the canvas
        dock.setWidget(browser)
        dock.setFeatures(QDockWidget.DockWidgetFeature.DockWidgetClosable)
        window.addDockWidget(Qt.DockWidgetArea.RightDockWidgetArea, dock)
        window.resizeDocks([dock], [_WIDTH], Qt.Orientation.Horizontal)
    dock.show()
    if bench.page is None:
        bench.new_page()
