from PySide6.QtWidgets import QApplication

from ikun.gui import state
from ikun.gui.shell.doctor import DoctorDialog


def opened(user, device, *cases):
    user.window.menus.actions["Check a Device…"].trigger()
    dialog = user.window.findChild(DoctorDialog)
    dialog.cases = list(cases)
    dialog.devices.setCurrentText(device)
    dialog.start_button.click()
    return dialog


def test_it_runs_beside_the_editor_and_its_report_is_copied(user):
    state.remember_hosts(["ssh://far/cuda"])
    dialog = opened(user, "reference", "map", "sum")
    assert dialog.is_running and not dialog.isModal() and not dialog.start_button.isEnabled()
    assert dialog.devices.findText("ssh://far/cuda") > 0
    user.wait_until(lambda: not dialog.is_running)
    assert (dialog.bar.value(), dialog.bar.maximum()) == (2, 2)
    assert dialog.status.text.startswith("All is well on reference")
    dialog.copy_button.click()
    assert "Passed 2 of 2 cases" in QApplication.clipboard().text()


def test_stop_keeps_the_report_so_far_and_closing_stops(user):
    dialog = opened(user, "reference")
    user.wait_until(lambda: dialog.bar.value() > 0)
    dialog.stop_button.click()
    assert not dialog.is_running and dialog.status.text == "Stopped."
    assert "Not finished" in dialog.report.toPlainText()
    dialog.start_button.click()
    assert dialog.is_running
    dialog.close()
    assert not dialog.is_running


def test_a_misspelt_device_is_named(user):
    dialog = opened(user, "cdua")
    user.wait_until(lambda: not dialog.is_running)
    assert "There is no device 'cdua'" in dialog.status.text
