"""The doctor's cases pass, and reach every schedule. A new schedule fails here until it has a line in their table."""

import ast
import importlib
import pkgutil
import pprint
import sys
from pathlib import Path

import pytest

import ikun
from ikun.emit.coverage import entry_points
from ikun.lowering import plan, schedule
from ikun.lowering.schedule.codegen.kernel_writer import KernelWriter
from ikun.lowering.trace import Rule
from ikun.runtime import DEVICES
from ikun.runtime.doctor.cases import CASES
from ikun.runtime.doctor.checks import check_entry_points

MODULES = [
    importlib.import_module(found.name) for found in pkgutil.walk_packages(schedule.__path__, f"{schedule.__name__}.")
]


def launch_sites():
    """Each call of a `launch` method in the schedules, as its file and its lines. Most schedules log no rule."""
    for module in MODULES:
        for node in ast.walk(ast.parse(Path(module.__file__).read_bytes())):
            if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "launch":
                yield module.__file__, range(node.lineno, node.end_lineno + 1)


@pytest.mark.slow
def test_the_cases_pass_and_reach_every_rule_schedule_and_entry_point(monkeypatch):
    if reason := DEVICES["cuda-sim"].lacks():
        pytest.skip(reason)
    callers, launch = {}, KernelWriter.launch

    def recording(frame, *arguments):
        launch(frame, *arguments)
        lines, caller = set(), sys._getframe()
        while caller := caller.f_back:
            lines.add((caller.f_code.co_filename, caller.f_lineno))
        step = next(step for step in reversed(frame.host.steps) if isinstance(step, plan.Launch))
        callers.update((variant.entry, lines) for variant in step.variants)

    monkeypatch.setattr(KernelWriter, "launch", recording)
    fired, reached, unlaunched = set(), set(), {}
    for device in (DEVICES[name] for name in ("cpu", "cuda-sim", "metal-sim")):
        for case in CASES.values():
            compiled = ikun.compile(case.graph(), device.target)
            launched = check_entry_points(case, compiled, device, case.runs())
            fired.update(firing.rule for stage in compiled.lowering.stages for firing in stage.log.firings)
            reached.update(*(callers[entry] for entry in launched))
            if missed := set(entry_points(compiled.plan)) - launched:
                unlaunched[case.name, device.name] = sorted(missed)

    rules = {value for module in MODULES for value in vars(module).values() if isinstance(value, Rule)}
    sites = list(launch_sites())
    assert len(rules) > 15 and len(sites) > 30, "this test no longer finds the schedules"
    lacking = {
        "rules that no case fires": sorted(rule.name for rule in rules - fired),
        "schedules that no case launches": [
            f"{file}:{lines[0]}" for file, lines in sites if not any((file, line) in reached for line in lines)
        ],
        "entry points that need other sizes": unlaunched,
    }
    if any(lacking.values()):
        pytest.fail(f"runtime/doctor/cases.py needs more, for\n{pprint.pformat(lacking)}")
