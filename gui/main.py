"""Starts the editor, and keeps it going when it has a fault of its own."""

import gc
import os
import signal
import sys
import traceback
from functools import partial
from pathlib import Path
from types import TracebackType

from PySide6.QtCore import QMessageLogContext, QTimer, QtMsgType, qInstallMessageHandler
from PySide6.QtWidgets import QApplication

from ikun.gui.shell import files
from ikun.gui.shell.start import EXAMPLES
from ikun.gui.shell.window import Window
from ikun.gui.state import recent_files, settings
from ikun.gui.theme import theme
from ikun.gui.widgets.dialogs import ask
from ikun.model.document.file import SUFFIX

_SCREEN_VARIABLES = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")


def run(path: Path | None) -> int:
    application = QApplication.instance() or _start_qt()
    window = open_window(path)
    if window.height() >= window.screen().availableSize().height():
        window.showMaximized()  # or its frame would push the status bar off the screen
    report_exceptions(window)

    def stop(number: int) -> None:
        """Ctrl+C in the terminal, or a shutdown: unsaved work is offered at the next start."""
        _copy_unsaved_work(window)
        application.exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):  # a handler may run in the middle of an edit, so it only asks
        signal.signal(number, lambda number, _: QTimer.singleShot(0, window, partial(stop, number)))
    heartbeat = QTimer(window, interval=250)  # Python handles signals only while it runs
    heartbeat.timeout.connect(lambda: None)
    heartbeat.start()
    return application.exec()


def _start_qt() -> QApplication:
    """Where it reaches no screen, Qt would abort, and blame its own installation."""
    warnings: list[str] = []

    def hear(kind: QtMsgType, _: QMessageLogContext, text: str) -> None:
        warnings.append(text)
        if kind == QtMsgType.QtFatalMsg:
            given = [f"{name}={os.environ[name]}" for name in _SCREEN_VARIABLES if os.environ.get(name)]
            cause = warnings[0].strip().partition("\n")[0]
            print(f"error: the editor cannot reach a screen with {', '.join(given)}: {cause}", file=sys.stderr)
            os._exit(1)

    qInstallMessageHandler(hear)
    application = QApplication(["ikun"])
    qInstallMessageHandler(None)
    for text in warnings:
        print(text, file=sys.stderr)
    return application


def open_window(path: Path | None) -> Window:
    """With no file, a newcomer gets the softmax example, and anyone else the start page."""
    QApplication.setApplicationName("IKun Studio")
    theme.use(str(settings().value("theme", "system")))
    window = Window()
    # A large graph is very many small objects, and Python's usual collections would pause each edit to walk them all.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    if path is None and not recent_files():
        files.open_path(window.bench, EXAMPLES / f"softmax{SUFFIX}")
    window.show()
    if path is not None:
        files.open_path(window.bench, path)
    QTimer.singleShot(0, window, partial(files.offer_recovery, window.bench))
    return window


def _copy_unsaved_work(window: Window) -> None:
    for page in window.bench.pages:
        page.recovery.write()


def report_exceptions(window: Window) -> None:
    """An exception in a slot or a paint is shown once, after the unsaved work has been copied. The editor goes on."""
    seen: set[str] = set()

    def show(summary: str, report: str) -> None:
        _copy_unsaved_work(window)
        more = f"{summary}\nYour graphs are still open, and can be saved. The details would help to mend it."
        ask(window, "IKun Studio met a fault of its own.", more=more, details=report)

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        report = "".join(traceback.format_exception(kind, error, trace))
        place = "".join(traceback.format_tb(trace))
        if place not in seen:
            seen.add(place)
            print(report, file=sys.stderr)
            summary = f"{kind.__name__}: {error!s:.300}"
            QTimer.singleShot(0, window, partial(show, summary, report))  # not inside a paint

    sys.excepthook = hook
