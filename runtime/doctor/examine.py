"""Runs the cases in a process of their own, so that a crash, a hang or a poisoned CUDA context costs only one."""

import contextlib
import json
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from ikun.model.errors import GraphError
from ikun.runtime.devices import device_named
from ikun.runtime.doctor.report import Report, Result, Speed

COMMAND = (sys.executable, "-P", "-m", "ikun.runtime.doctor")
PATIENCE = 150.0  # seconds for one case. The first build for `cpu` takes a minute on Windows
_LAST_LINES = 12


class _Stopped(Exception):
    pass


class _Child:
    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115  (`end` closes it)
        self._process = subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log)
        self._answers = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._answers.put(line)
        self._answers.put(b"")

    def ask(self, request: Sequence[object], stop: threading.Event) -> dict[str, Any]:
        assert self._process.stdin
        with contextlib.suppress(OSError):  # if it has died, its output says so
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
        deadline = time.monotonic() + PATIENCE
        while not stop.is_set():
            with contextlib.suppress(queue.Empty):
                line = self._answers.get(timeout=0.05)
                return json.loads(line) if line.endswith(b"\n") else {"failure": self._cause_of_death()}
            if time.monotonic() > deadline:
                return {"failure": f"it did not end within {PATIENCE:g} s"}
        raise _Stopped

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        self._log.seek(0)
        said = self._log.read().decode(errors="replace").rpartition("Fatal Python error: ")
        lines = said[2].splitlines()[:_LAST_LINES] if said[1] else said[2].splitlines()[-_LAST_LINES:]
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        return "\n".join([f"the process crashed: {how}", *filter(None, lines)])

    def end(self) -> None:
        assert self._process.stdin
        self._process.kill()
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver may never go
            self._process.wait(5)
        self._log.close()


def examine(
    on: str | None = None,
    cases: Sequence[str] = (),
    progress: Callable[[Report, str], object] = lambda report, doing: None,
    stop: threading.Event | None = None,
) -> Report:
    """Checks the device `on`, by default the best here, with all cases or those that match one of `cases`.

    `progress` is called before each step. Once `stop` is set, the report so far comes back.
    """
    report, start = Report(device_named(on).name if on else ""), time.monotonic()
    child: _Child | None = None

    def ask(doing: str, *request: object) -> dict[str, Any]:
        nonlocal child
        progress(report, doing)
        child = child or _Child()
        answer = child.ask(request, stop or threading.Event())
        if "failure" in answer:  # which may have left the device, or the process's memory, in any state
            child.end()
            child = None
        return answer

    try:
        found = ask("looking for the device", "describe", on, list(cases))
        if "refusal" in found:
            raise GraphError(found["refusal"])
        report = Report(report.device, found["failure"]) if "failure" in found else Report(**found)
        for name in report.cases:
            report.results.append(Result(name, **ask(name, "check", report.device, name)))
        report.timed = {name: sizes for name, sizes in report.timed.items() if name not in report.failures}
        for name, sizes in report.timed.items():
            report.speeds.append(Speed(name, sizes, **ask(f"timing {name}", "time", report.device, name)))
    except _Stopped:
        pass
    finally:
        if child:
            child.end()
    report.seconds = time.monotonic() - start
    return report
