"""Help > Check a Device: `ikun doctor` in a window. The editor can be used while it runs."""

import json
import sys

from PySide6.QtCore import QProcess
from PySide6.QtWidgets import QApplication, QComboBox, QDialog, QPlainTextEdit, QProgressBar, QPushButton, QWidget

from ikun.gui import state
from ikun.gui.theme import code_font
from ikun.gui.widgets import Elided, column, label, row
from ikun.runtime.devices import DEVICES

_BEST = "The best device here"
_ABOUT = (
    "Runs graphs with known answers, which between them reach every schedule, and times a few. It takes up to a "
    "minute. For a GPU on another machine, type its address: ssh://user@host/cuda"
)


class DoctorDialog(QDialog):
    def __init__(self, parent: QWidget) -> None:
        super().__init__(parent, windowTitle="Check a Device")
        self.cases: list[str] = []  # all, unless some are named
        self.devices = QComboBox(editable=True, accessibleName="Device", insertPolicy=QComboBox.InsertPolicy.NoInsert)
        self.start_button, self.stop_button = QPushButton("Check"), QPushButton("Stop", autoDefault=False)
        self.copy_button = QPushButton("Copy Report", autoDefault=False, enabled=False)
        self.bar, self.status = QProgressBar(textVisible=False, value=0, maximumHeight=6), Elided()
        self.report = QPlainTextEdit(readOnly=True, accessibleName="Report")
        self.report.setFont(code_font())
        self.report.setProperty("field", True)
        self._process, self._is_stopped, self._has_verdict = QProcess(self), False, False

        choice = row(self.devices, self.start_button, self.stop_button, margins=(0, 0), gap=8)
        choice.setStretchFactor(self.devices, 1)
        foot = row(self.status, self.copy_button, margins=(0, 0), gap=8)
        self.setLayout(column(label(_ABOUT, True, True), choice, self.bar, self.report, foot, margins=(14, 14), gap=10))
        self.resize(820, 620)
        self.start_button.setDefault(True)
        self.start_button.clicked.connect(self.start)
        self.stop_button.clicked.connect(self.stop)
        self.finished.connect(self.stop)
        self.copy_button.clicked.connect(lambda: QApplication.clipboard().setText(self.report.toPlainText()))
        self._process.readyReadStandardOutput.connect(self._read)
        self._process.stateChanged.connect(self._show_state)
        self._process.finished.connect(self._end)
        self._process.errorOccurred.connect(self._end)
        self._show_state()

    @property
    def is_running(self) -> bool:
        return self._process.state() != QProcess.ProcessState.NotRunning

    def open_with_hosts(self) -> None:
        chosen = self.devices.currentText()
        self.devices.clear()
        self.devices.addItems([_BEST, *DEVICES, *state.hosts()])
        self.devices.setCurrentText(chosen or _BEST)
        self.show()
        self.raise_()
        self.activateWindow()

    def start(self) -> None:
        chosen = self.devices.currentText().strip()
        self._is_stopped = self._has_verdict = False
        self.report.clear()
        self.copy_button.setEnabled(False)
        self.bar.setRange(0, 0)
        self.status.set_text("Starting…", "muted")
        on = "" if chosen == _BEST else chosen
        self._process.start(sys.executable, ["-P", "-m", "ikun.runtime.doctor.stream", on, *self.cases])

    def stop(self) -> None:
        """The process that it has started sees its input close, and ends too."""
        if self.is_running:
            self._is_stopped = True
            self._process.kill()
            self._process.waitForFinished(2000)

    def _read(self) -> None:
        while self._process.canReadLine():
            step = json.loads(bytes(self._process.readLine().data()))
            self._has_verdict = not step["doing"]
            self.bar.setRange(0, step["total"])
            self.bar.setValue(step["done"])
            self.status.set_text(step["verdict"] if self._has_verdict else f"Running: {step['doing']}")
            scrolled = self.report.verticalScrollBar().value()
            self.report.setPlainText(step["text"])
            self.report.verticalScrollBar().setValue(scrolled)
            self.copy_button.setEnabled(True)

    def _show_state(self) -> None:
        self.stop_button.setEnabled(self.is_running)
        for widget in self.devices, self.start_button:
            widget.setEnabled(not self.is_running)

    def _end(self) -> None:
        self.bar.setMaximum(max(self.bar.maximum(), 1))
        if self._is_stopped:
            self.status.set_text("Stopped.", "muted")
        elif self._has_verdict:
            self.status.set_text(self.status.text, "red" if self._process.exitCode() else "green")
        else:
            self.report.appendPlainText(bytes(self._process.readAllStandardError().data()).decode(errors="replace"))
            self.status.set_text(f"The check itself failed: {self._process.errorString()}", "red")
            self.copy_button.setEnabled(True)


def show_doctor(parent: QWidget) -> None:
    (parent.findChild(DoctorDialog) or DoctorDialog(parent)).open_with_hosts()
