"""Runs the doctor's cases one after another, and gathers the report."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Sequence

from ikun.model.errors import GraphError
from ikun.runtime.devices import device_named
from ikun.runtime.doctor.child import Answer, Child, Stopped
from ikun.runtime.doctor.report import Report, Result, Speed

COMMAND = (sys.executable, "-P", "-m", "ikun.runtime.doctor")
PATIENCE = 150.0  # seconds for one case. The first build for `cpu` takes a minute on Windows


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
    child = Child(COMMAND, stop)

    def ask(doing: str, *request: object) -> Answer:
        progress(report, doing)
        return child.ask(request, PATIENCE)

    with contextlib.closing(child), contextlib.suppress(Stopped):
        found = ask("looking for the device", "describe", on, list(cases))
        if "refusal" in found:
            raise GraphError(found["refusal"])
        report = Report(report.device, found["failure"]) if "failure" in found else Report(**found)
        for name in report.cases:
            report.results.append(Result(name, **ask(name, "check", report.device, name)))
        report.timed = {name: sizes for name, sizes in report.timed.items() if name not in report.failures}
        for name, sizes in report.timed.items():
            report.speeds.append(Speed(name, sizes, **ask(f"timing {name}", "time", report.device, name)))
    report.seconds = time.monotonic() - start
    return report
