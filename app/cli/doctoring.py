"""`ikun doctor`."""

import signal
import threading
from collections.abc import Sequence
from pathlib import Path

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from ikun.cli.arguments import check_output
from ikun.cli.terminal import say
from ikun.model.document.file import SUFFIX, write_file
from ikun.model.errors import GraphError
from ikun.runtime.doctor.examine import examine
from ikun.runtime.doctor.report import Report


def run(on: str | None, json: Path | None, cases: Sequence[str]) -> None:
    check_output(json)
    if json and json.resolve().name.endswith(SUFFIX):
        raise GraphError(f"{json} is the name of a graph, so the report is not written there")
    console, stop = Console(stderr=True), threading.Event()
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # Someone who gives up on a hang still gets the report so far.
    before = signal.signal(signal.SIGINT, lambda *_: stop.set())
    try:
        with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("", total=None)

            def show(report: Report, doing: str) -> None:
                failed = f"  ({len(report.failures)} failed)" * bool(report.failures)
                bar.update(task, completed=report.done, total=report.total or None, description=doing + failed)

            report = examine(on, cases, show, stop)
    finally:
        signal.signal(signal.SIGINT, before)
    say(report.as_text().splitlines())
    if json:
        write_file(json, report.as_json().encode())
    raise typer.Exit(130 if stop.is_set() else 0 if report.passed else 1)
