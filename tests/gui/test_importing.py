"""Pasting a function, dropping a file and File > Import. Nothing runs before the user agrees, or in the editor."""

import os
from unittest.mock import patch

import numpy as np
from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent
from PySide6.QtWidgets import QApplication, QFileDialog

from ikun.gui.shell.importing import ImportDialog
from tests.gui.driver import LEFT, PLAIN, chain, value_of

PASTED = """
    def scale(x, weight, shift=1.0):
        top = np.max(x, axis=-1, keepdims=True)
        return x / top * weight + shift
"""


def dialog_of(user):
    (dialog,) = (each for each in user.window.findChildren(ImportDialog) if each.isVisible())
    return dialog


def test_a_pasted_function_opens_as_a_graph_after_a_wrong_type_is_mended(user):
    user.open(chain())
    QApplication.clipboard().setText(PASTED)
    user.keys("Ctrl+V")
    dialog = dialog_of(user)
    assert {name: field.text() for name, field in dialog.fields.items()} == {
        "x": "f32[n, d]",
        "weight": "f32[d]",
        "shift": "",
    }
    QApplication.processEvents()
    assert dialog.focusWidget() is dialog.fields["x"]
    dialog.fields["weight"].setText("f32[e]")
    dialog.run_button.click()
    user.wait_until(dialog.fault.isVisible)
    assert dialog.fault.text().startswith("Line 4, in `return x / top") and len(user.window.bench.pages) == 1

    dialog.fields["weight"].setText("f32[d]")
    dialog.run_button.click()
    user.wait_until(lambda: len(user.window.bench.pages) == 2)
    assert user.document.is_modified and "top" in user.canvas.drawing.boxes
    assert user.graph.data["source"]["code"].startswith("\ndef scale")
    assert value_of(user.graph, x=np.float32([[1, 2]]), weight=np.float32([4, 3]))["out"].tolist() == [[3, 4]]


def test_a_file_runs_only_after_consent_in_a_worker_that_cancel_ends(user, tmp_path):
    path, mark = tmp_path / "code.py", tmp_path / "ran"
    path.write_text(
        f"import os\ndef f(x): return x\nopen({str(mark)!r}, 'w').write(str(os.getpid()))\nwhile True: pass"
    )
    (mime := QMimeData()).setUrls([QUrl.fromLocalFile(path)])
    user.window.dropEvent(QDropEvent(QPointF(9, 9), Qt.DropAction.CopyAction, mime, LEFT, PLAIN))
    dialog = dialog_of(user)
    assert dialog.code.toPlainText() == path.read_text() and dialog.worker.process is None
    dialog.reject()

    with patch.object(QFileDialog, "getOpenFileName", return_value=(str(path), "")):
        user.window.menus.actions["Import Python File…"].trigger()
    dialog = dialog_of(user)
    assert not mark.exists()
    dialog.run_button.click()
    user.wait_until(lambda: mark.exists() and mark.read_text())
    assert int(mark.read_text()) == dialog.worker.process.processId() != os.getpid()
    dialog.reject()
    assert dialog.worker.process is None and not user.window.bench.pages
