"""Saving, closing, recovery, files that change on disk, and faults of the editor itself."""

import os
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from PySide6.QtWidgets import QFileDialog

from ikun.gui import main
from ikun.gui.shell import files, recovery
from ikun.gui.shell.start import EXAMPLES
from ikun.gui.state import recent_files
from ikun.model.document.file import dumps, load, save
from tests.gui.driver import chain


@pytest.fixture
def path(user, tmp_path):
    """A saved graph, open, with one edit that is not saved."""
    save(chain(), path := tmp_path / "mine.ikun.json")
    files.open_path(user.window.bench, path)
    user.document.select(["neg"])
    user.keys("Del")
    return path


def save_dialog_gives(monkeypatch, path):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(path), ""))


def changed_elsewhere(path):
    graph = chain()
    graph.data["name"] = "theirs"
    save(graph, path)


@pytest.mark.parametrize(
    ("answer", "is_open", "is_saved"), [("Save", 0, True), ("Discard", 0, False), ("Cancel", 1, False)]
)
def test_closing_asks_about_unsaved_work(user, path, answer, is_open, is_saved):
    user.answers.append(answer)
    user.keys("Ctrl+W")
    assert (len(user.window.bench.pages), "neg" not in load(path)) == (is_open, is_saved)


def test_quitting_asks_too_and_can_be_cancelled(user, path):
    user.answers.append("Cancel")
    assert not user.window.close() and user.window.isVisible() and user.document.is_modified


def test_saving_takes_in_what_is_being_typed(user, path):
    user.document.reveal(["x"])
    user.keys("F2")
    user.write("signal")
    user.keys("Ctrl+S")
    assert load(path)["x"].data["name"] == "signal" and not user.document.is_modified


def test_an_example_is_saved_as_a_copy(user, tmp_path, monkeypatch):
    before = (EXAMPLES / "dot.ikun.json").read_bytes()
    user.open_example("dot")
    save_dialog_gives(monkeypatch, tmp_path / "my dot")
    user.keys("Ctrl+A", "Alt+Down", "Ctrl+S")
    assert (EXAMPLES / "dot.ikun.json").read_bytes() == before
    assert recent_files() == [tmp_path / "my dot.ikun.json"] and dumps(load(recent_files()[0])) == user.text


def test_a_name_that_gains_its_suffix_replaces_nothing_unasked(user, path, tmp_path, monkeypatch):
    (other := tmp_path / "other.ikun.json").write_text("precious")
    save_dialog_gives(monkeypatch, tmp_path / "other")
    user.answers.append("Cancel")
    user.keys("Ctrl+Shift+S")
    assert other.read_text() == "precious"


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_that_runs_out_of_room_leaves_the_old_file_and_the_work(user, path):
    before = path.read_bytes()
    user.answers += ["Save", "Cancel"]
    with files_limited_to(300):
        user.keys("Ctrl+W")
    assert "too large" in user.asked[1] and path.read_bytes() == before and user.document.is_modified
    assert not list(path.parent.glob(".*"))


def test_work_with_no_recovery_copy_is_flagged_until_it_has_one(user, path):
    page = user.window.bench.page
    with files_limited_to(300):
        page.recovery.write()
    user.keys("Ctrl+A", "M")
    assert page.recovery_banner.isVisible()
    user.wait_until(page.recovery_banner.isHidden)
    assert dumps(load(page.recovery.slots[0].copy)) == user.text


def test_work_is_recovered_though_the_editors_own_folder_cannot_be_written(user, path):
    own, spare = recovery.folders()
    own.write_text("in the way")
    page, text = user.window.bench.page, user.text
    page.recovery.write()
    assert page.recovery_banner.isHidden() and spare.stat().st_mode & 0o077 == 0
    page.recovery.slots.pop().lock.unlock()  # as if the editor had died
    user.window.bench.remove_page(page)
    user.answers.append("Recover")
    files.offer_recovery(user.window.bench)
    assert user.text == text and user.document.path == path
    own.unlink()
    user.window.bench.page.recovery.write()
    assert not list(spare.iterdir()) and dumps(load(*own.glob("*.json"))) == text


def test_the_recovery_copy_has_what_is_still_being_typed(user, path):
    user.keys("Ctrl+S", "C")
    user.keys("Return", "Ctrl+S", "F2")
    user.write("Half a thought")
    copy = user.window.bench.page.recovery.slots[0].copy
    user.wait_until(copy.exists)
    assert load(copy).data["frames"][0]["text"] == "Half a thought" and not user.document.is_modified
    user.keys("Esc")
    user.wait_until(lambda: not copy.exists())


def test_saving_keeps_a_link_and_the_permissions(user, tmp_path):
    save(chain(), real := tmp_path / "real.ikun.json")
    real.chmod(0o640)
    (link := tmp_path / "link.ikun.json").symlink_to(real)
    files.open_path(user.window.bench, link)
    user.keys("Ctrl+A", "Del", "Ctrl+S")
    assert link.is_symlink() and not len(load(real)) and real.stat().st_mode & 0o777 == 0o640


def test_a_change_on_disk_is_loaded_when_nothing_would_be_lost(user, tmp_path):
    save(chain(), path := tmp_path / "mine.ikun.json")
    files.open_path(user.window.bench, path)
    changed_elsewhere(path)
    user.wait_until(lambda: user.graph.name == "theirs")
    assert len(user.window.bench.pages) == 1


def test_a_change_on_disk_never_replaces_edits_or_is_overwritten_unasked(user, path):
    changed_elsewhere(path)
    user.wait_until(user.window.bench.page.banner.isVisible)
    user.answers.append("Cancel")
    user.keys("Ctrl+S")
    assert "neg" not in user.graph and load(path).name == "theirs"
    user.answers.append("Reload")
    user.click_on(user.window.bench.page.banner.button)
    assert user.graph.name == "theirs" and not user.document.is_modified


def test_a_file_that_vanishes_counts_as_unsaved(user, path):
    user.keys("Ctrl+S")
    path.unlink()
    user.wait_until(lambda: user.document.is_modified)
    user.keys("Ctrl+S")
    assert "neg" not in load(path)


def test_a_file_that_comes_back_is_noticed(user, path):
    banner = user.window.bench.page.banner
    path.unlink()
    user.wait_until(lambda: "no longer" in banner.label.text())
    changed_elsewhere(path)
    user.wait_until(lambda: "was changed" in banner.label.text())


def test_the_recovery_copy_goes_with_a_save_and_is_not_offered_while_its_editor_runs(user, path):
    copy = user.window.bench.page.recovery
    copy.write()
    assert dumps(load(copy.slots[0].copy)) == user.text and not list(recovery.abandoned())
    user.keys("Ctrl+S")
    assert not list(copy.slots[0].copy.parent.iterdir())


def test_an_editor_killed_in_mid_edit_gives_the_work_back(user, tmp_path):
    save(chain(), path := tmp_path / "mine.ikun.json")
    before = path.read_bytes()
    script = f"""
import itertools, os
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication
from ikun.gui import main
application = QApplication([])
window = main.open_window(main.Path({str(path)!r}))
document, count = window.bench.page.document, itertools.count()
def edit():
    if window.bench.page.recovery.slots[0].copy.exists():
        os.kill(os.getpid(), 9)
    document.apply("Label", {{"x": document.graph["x"].with_data(label=f"edit {{next(count)}}")}})
timer = QTimer(interval=100, timeout=edit)
timer.start()
application.exec()
"""
    assert subprocess.run([sys.executable, "-P", "-c", script], timeout=100, capture_output=True).returncode == -9
    user.answers += ["Not Now", "Recover"]
    files.offer_recovery(user.window.bench)
    files.offer_recovery(user.window.bench)
    assert user.graph["x"].data["label"].startswith("edit") and user.document.path == path
    assert user.document.is_modified and path.read_bytes() == before
    user.keys("Ctrl+S")
    assert "label" in load(path)["x"].data and not list(recovery.abandoned())


@pytest.mark.parametrize(("moment", "is_saved"), [("fsync", False), ("replace", True)])
def test_an_editor_killed_in_mid_save_leaves_a_whole_file_and_the_work(user, tmp_path, moment, is_saved):
    save(chain(), path := tmp_path / "mine.ikun.json")
    script = f"""
import os
from PySide6.QtWidgets import QApplication
from ikun.gui import main
from ikun.gui.shell import files
application = QApplication([])
window = main.open_window(main.Path({str(path)!r}))
window.bench.page.document.apply("Delete", {{"neg": None}})
window.bench.page.recovery.write()
os.{moment} = lambda *arguments, real=os.{moment}: (real(*arguments), os.kill(os.getpid(), 9))
files.save_page(window.bench, window.bench.page)
"""
    assert subprocess.run([sys.executable, "-P", "-c", script], timeout=100, capture_output=True).returncode == -9
    assert len(load(path)) == len(chain()) - is_saved
    user.answers.append("Recover")
    files.offer_recovery(user.window.bench)
    assert "neg" not in user.graph and user.document.path == path


def test_an_unexpected_exception_shows_a_report_and_keeps_the_document(user, path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    main.report_exceptions(user.window)
    before = user.text

    def half_a_deletion(edit, *_):
        edit.apply({"exp": None})
        raise KeyError("<planted>")

    monkeypatch.setattr("ikun.model.editing.wiring.delete", half_a_deletion)
    user.keys("Ctrl+A", "Del", "Del")
    user.wait_until(lambda: user.asked)
    assert len(user.asked) == 1 and "&lt;planted&gt;" in user.asked[0] and "Traceback" in capsys.readouterr().err
    assert user.text == before == dumps(load(user.window.bench.page.recovery.slots[0].copy))


def test_an_editor_that_is_told_to_stop_ends_without_a_traceback(tmp_path):
    script = """
import os, signal, sys
from PySide6.QtCore import QTimer
from PySide6.QtWidgets import QApplication
from ikun.gui import main
application = QApplication([])
QTimer.singleShot(50, lambda: os.kill(os.getpid(), signal.SIGTERM))
sys.exit(main.run(None))
"""
    environment = os.environ | {"IKUN_STATE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-P", "-c", script], env=environment, capture_output=True, timeout=60)
    assert done.returncode == 128 + signal.SIGTERM and b"Traceback" not in done.stderr
