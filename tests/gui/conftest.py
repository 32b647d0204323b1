import pytest
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QDialog

from ikun.gui.shell import recovery
from ikun.gui.shell.window import Window
from ikun.gui.shell.workspaces import WORKSPACES
from ikun.gui.theme import theme
from tests.gui.driver import User, assert_canvas_matches_model, chain


@pytest.fixture(scope="session")
def shared_window(qapp):
    """One for all, since it and its workers take over a second to start."""
    if theme.mode != "dark":
        theme.use("dark")
    window = Window()
    window.resize(1500, 1000)
    window.show()
    yield window
    window.close()
    window.deleteLater()


@pytest.fixture
def user(shared_window, qtbot, qtlog, tmp_path, monkeypatch):
    """pytest-qt fails the test on an exception in a slot or a paint."""
    monkeypatch.setenv("IKUN_STATE", str(tmp_path / "state"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # recovery copies may go there
    monkeypatch.setattr(recovery, "DELAY_MS", 100)
    shared_window.activateWindow()
    assert QTest.qWaitForWindowActive(shared_window)
    user = User(shared_window)
    yield user
    QApplication.processEvents()
    while popup := QApplication.activePopupWidget():
        popup.close()
    if user.picker:
        user.picker.dismiss()
    for dialog in shared_window.findChildren(QDialog):
        dialog.close()
    shared_window.bench.show_page(None)
    for page in list(shared_window.bench.pages):
        shared_window.bench.remove_page(page)
    user.leave()
    for name in reversed(WORKSPACES) if shared_window.docks.workspace != "Build" else ["Build"]:
        shared_window.docks.switch_to(name)
        shared_window.docks.reset()
    assert not user.answers, "a question that the test expected was never asked"
    assert not [record.message for record in qtlog.records if "QPainter" in record.message]


@pytest.fixture
def open_chain(user):
    """A small graph is open. Afterwards, whatever the test did must undo and redo exactly."""
    user.open(chain())
    page, before = user.window.bench.page, user.text
    yield
    user.window.bench.show_page(page)
    assert_canvas_matches_model(user.canvas)
    after, steps = user.text, user.steps
    user.document.undo_stack.setIndex(0)
    assert user.text == before
    assert_canvas_matches_model(user.canvas)
    user.document.undo_stack.setIndex(steps)
    assert user.text == after
