"""The editor's end of a worker process."""

import contextlib
import os
import pickle
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from PySide6.QtCore import QObject, QProcess, QTimer, Signal

from ikun.model.document.graph import Changes, Graph
from ikun.runtime.worker.wire import HEADER, Failure, Job, Progress, Result, Update, frame

_IDLE_MS = 300_000


@dataclass
class _Request:
    job: Job[Any]
    done: Callable[[Any], object]
    failed: Callable[[Failure], object]
    progress: Callable[[Any], object] | None
    retries: int
    wanted: bool = True


class Worker(QObject):
    """Runs one job at a time, on its own copy of the graph. A job replaces any earlier one of its type.

    The process starts with the first job, and again if it dies. It is killed when it has spent `patience` seconds on a
    job that was replaced. One that `stays` tries a job again if the process dies under it; any other gives its memory
    and its device back when it has been idle for a while.
    """

    busy_changed = Signal()

    def __init__(self, parent: QObject, patience: float, stays: bool = False) -> None:
        super().__init__(parent)
        self.process: QProcess | None = None
        self._stays = stays
        self._graph = Graph()
        self._update = Update()
        self._waiting: dict[type, _Request] = {}
        self._running: _Request | None = None
        self._is_warm = False
        self._inbox = bytearray()
        self._patience = QTimer(self, singleShot=True, interval=round(patience * 1000))
        self._patience.timeout.connect(self._drop_overdue)
        self._idle = QTimer(self, singleShot=True, interval=_IDLE_MS)
        self._idle.timeout.connect(self._retire)

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._running)

    def has(self, kind: type) -> bool:
        """Whether a job of that type is yet to answer."""
        return kind in self._waiting or bool(self._running and self._running.wanted and type(self._running.job) is kind)

    def follow(self, graph: Graph) -> None:
        """Turns to another graph, and forgets every job."""
        self._graph, self._update = graph, Update(graph)
        self.cancel()

    def note(self, nodes: Changes, alters_code: bool, alters_values: bool) -> None:
        """The graph was edited. The worker hears of it with its next job."""
        self._update.nodes.update(nodes)
        self._update.alters_code |= alters_code
        self._update.alters_values |= alters_values

    def ask(
        self,
        job: Job[Result],
        done: Callable[[Result], object],
        failed: Callable[[Failure], object],
        progress: Callable[[Any], object] | None = None,
        *,
        first: bool = False,
        keep_stale: bool = False,
    ) -> None:
        """With `keep_stale`, the job that this replaces still answers if it is running: a slider needs that."""
        request = _Request(job, done, failed, progress, int(self._stays))
        self._waiting = ({type(job): request} if first else {}) | self._waiting | {type(job): request}
        if self._running and type(self._running.job) is type(job):
            self._running.wanted &= keep_stale
            self._drop_overdue()
        self._send_next()
        self.busy_changed.emit()

    def cancel(self, kind: type | None = None) -> None:
        """Forgets the jobs of one type, or all."""
        self._waiting = {each: request for each, request in self._waiting.items() if kind and each is not kind}
        if self._running and kind in (None, type(self._running.job)):
            self._running.wanted = False
            self._drop_overdue()
        self.busy_changed.emit()

    def stop(self) -> None:
        """Forgets every job and ends the process."""
        self._waiting.clear()
        self._end_process()
        self.busy_changed.emit()

    def start(self) -> QProcess:
        if self.process is None:
            self.process = process = QProcess(self)
            self._update, self._is_warm = Update(self._graph), False
            process.setProcessChannelMode(QProcess.ProcessChannelMode.ForwardedErrorChannel)
            process.readyReadStandardOutput.connect(self._read)
            process.finished.connect(self._died)
            process.errorOccurred.connect(self._could_not_start)
            # -P: a user's own `numpy.py` or `model.py` in the working folder is not ours to import.
            process.start(sys.executable, ["-P", "-m", "ikun.runtime.worker"])
        return self.process

    def _send_next(self) -> None:
        if self._running is None and self._waiting:
            self._running = request = self._waiting.pop(next(iter(self._waiting)))
            process = self.start()
            update, self._update = self._update, Update()
            update.data, update.path = self._graph.data, self._graph.path
            process.write(frame((update, request.job)))
            self._patience.start()
            if process.state() == QProcess.ProcessState.Running:
                process.waitForBytesWritten(0)  # so that it works while the canvas repaints

    def _read(self) -> None:
        if self.process is not None:
            self._inbox += self.process.readAllStandardOutput().data()
        while len(self._inbox) >= HEADER.size:
            end = HEADER.size + HEADER.unpack_from(self._inbox)[0]
            if len(self._inbox) < end:
                return
            message = pickle.loads(self._inbox[HEADER.size : end])
            del self._inbox[:end]
            self._deliver(message)

    def _deliver(self, message: Any) -> None:
        request, self._is_warm = self._running, True
        assert request is not None
        if isinstance(message, Progress):
            if request.wanted and request.progress:
                request.progress(message.value)
            return
        self._running = None
        self._idle.start()
        if isinstance(message, Failure) and message.needs_restart:
            self._end_process()
        self._send_next()
        if request.wanted:
            (request.failed if isinstance(message, Failure) else request.done)(message)
        self.busy_changed.emit()

    def _drop_overdue(self) -> None:
        running = self._running
        if running and not self._patience.isActive() and (not running.wanted or type(running.job) in self._waiting):
            self._end_process()
            self._send_next()
            self.busy_changed.emit()

    def _retire(self) -> None:
        if not self._stays and not self.is_busy:
            self._end_process()

    def _end_process(self) -> None:
        process, self.process, self._running = self.process, None, None
        self._inbox.clear()
        if process is not None:
            process.blockSignals(True)
            if sys.platform != "win32" and (leader := process.processId()):
                with contextlib.suppress(OSError):  # it has no group of its own yet
                    os.killpg(leader, signal.SIGKILL)
            process.kill()
            process.waitForFinished(1000)
            process.deleteLater()

    def _could_not_start(self, error: QProcess.ProcessError) -> None:
        if error == QProcess.ProcessError.FailedToStart:
            QTimer.singleShot(0, self, self._died)

    def _died(self) -> None:
        request, was_warm = self._running, self._is_warm
        self._end_process()
        if request and request.wanted and request.retries:
            request.retries -= 1
            self._waiting = {type(request.job): request} | self._waiting
        elif request and request.wanted:
            request.failed(
                Failure("The worker process ended: it crashed, or ran out of memory. The graph is untouched.")
            )
        if was_warm and self._stays:
            self.start()
        self._send_next()
        self.busy_changed.emit()
