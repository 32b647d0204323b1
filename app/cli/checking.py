"""`ikun check --run`."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from ikun.cli.importing import source_named
from ikun.cli.terminal import say, table
from ikun.emit import compile_program
from ikun.lowering.target import TARGETS
from ikun.model.document.file import load
from ikun.model.document.type_variables import spelt
from ikun.model.elaborate.generic import elaborate_variants
from ikun.model.errors import GraphError, RunError
from ikun.runtime.building import refuse_foreign_code
from ikun.runtime.checking.every_entry import check_all, device_for, interpreter, python_function
from ikun.runtime.checking.results import Check
from ikun.runtime.devices import device_named

_VERDICTS = {True: "agrees", False: "DIFFERS", None: "not compared"}


def run(file: Path, target: str | None, on: str | None, against: str | None, trust: bool) -> None:
    """With no target or device named, a target that refuses the graph or cannot run here is passed over."""
    devices = [device_named(on)] if on else list(map(device_for, [target] if target else TARGETS))
    source, checks = source_named(against) if against else None, list[Check]()
    for types, graph, program in elaborate_variants(load(file)):
        if not trust:
            refuse_foreign_code(program)
        for device in devices:
            if device.target is None or target not in (None, device.target):
                raise GraphError(f"{device.name} does not run the {target or 'compiled'} source")
            heading = device.name + f", with {spelt(types)}" * bool(types)
            try:
                compiled = compile_program(program, device.usable().target or "")
            except (GraphError, RunError) as error:
                if len(devices) == 1:
                    raise
                say(["", f"{heading}: passed over: {error}"])
                continue
            with contextlib.redirect_stdout(sys.stderr):  # what the user's function prints is no part of the report
                reference = python_function(source, graph) if source else interpreter(program)
                *_, check = check_all(graph, program, compiled, device, reference)
            say(["", f"{heading}:", *(f"  {line}" for line in _report(check)), check.summary])
            checks.append(check)
    if wrong := [check for check in checks if not check.agrees]:
        raise RunError(wrong[0].summary)
    if not checks:
        raise RunError("no device here can run the graph")


def _report(check: Check) -> Iterator[str]:
    yield from table([(_VERDICTS[call.agrees], call.sizes, " ".join(call.entries) or "-") for call in check.calls])
    yield from (f"{call.sizes}: {call.message}" for call in check.calls if call.agrees is False)
    yield from (f"not checked: {entry}: {why}" for entry, why in check.unchecked.items())
