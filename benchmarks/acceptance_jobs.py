"""The checks of acceptance.py that call the device from Python. They run in processes that it starts."""

import functools
import importlib
import math
import pkgutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import source_tree

import ikun
from ikun.emit.bundles import render_bundle, write_bundle
from ikun.runtime import DEVICES
from ikun.runtime.doctor import checks
from ikun.runtime.doctor.case import INPUTS, Case
from ikun.runtime.doctor.cases import CASES, scatter
from ikun.runtime.doctor.child import Answer, serve

sys.path.append(str(source_tree.ROOT))  # for `tests`

_ROW, _MOST_SANITIZED = 4096, 1 << 20


def _counts(octets: Any) -> Any:
    return sum(np.bincount(run, minlength=256) for run in np.array_split(octets, 256)).astype(np.int32)


# On bytes, so that 2^31 elements fit any GPU.
LARGE = {
    case.name: case
    for case in (
        Case("map", "octets + 1", lambda octets: octets + 1),
        Case("folds", ["sum(u64(octets))", "argmax(octets)"], lambda octets: (octets.sum(), octets.argmax())),
        Case("scan", "scan(add, 0, octets)", lambda octets: octets.cumsum(dtype=np.uint8)),
        Case("filter", "filter(lambda v: v > 0, octets)", lambda octets: octets[octets > 0]),
        Case("histogram", scatter("full(256, 0)[octets]", "1"), _counts),
        Case("row-sums", "sum(codes, 1)", lambda codes: codes.sum(1, np.uint32)),
        Case("column-sums", "sum(codes)", lambda codes: codes.sum(0, np.uint32)),
        Case(
            "stencil",
            "roll(codes, 1, 0) + roll(codes, 1, 1)",
            lambda codes: np.roll(codes, 1, 0) + np.roll(codes, 1, 1),
        ),
        Case("transpose", "transpose(codes)", lambda codes: codes.T),
    )
}


@functools.cache
def _conformance_cases() -> dict[str, Any]:
    import tests.conformance
    from tests.conformance.cases import Cases

    names = [found.name for found in pkgutil.iter_modules(tests.conformance.__path__)]
    modules = [importlib.import_module(f"tests.conformance.{name}") for name in names if "test" not in name]
    tables = [value for module in modules for value in vars(module).values() if isinstance(value, Cases)]
    return {case.name: case for table in tables for case in table}


def names(part: str) -> Answer:
    return {"names": list({"conformance": _conformance_cases, "large": LARGE.keys}[part]())}


def _compiled(graph: Any, on: str) -> Any:
    try:
        compiled = ikun.compile(graph, DEVICES[on].target)
    except ikun.GraphError as error:
        if DEVICES[on].target == "metal" and "f64" in str(error):
            raise checks.CannotRun("Metal has no f64") from None
        raise
    checks.require_host_compiler(compiled, DEVICES[on])
    return compiled


def conformance(on: str, name: str) -> None:
    case = _conformance_cases()[name]
    with tempfile.TemporaryDirectory() as folder:
        graph = case.graph(Path(folder))
        _compiled(graph, on)
        case.verify(ikun.build(graph, on, trusted=True))


def random(on: str, seed: int) -> None:
    from tests.conformance.generator.example import Example

    example = Example(Random(seed))
    try:
        counts = example.check(devices=[on], passes=False)
    except AssertionError as difference:
        if (reason := DEVICES["cpu"].lacks()) and reason in str(difference):
            raise checks.CannotRun(f"it has kernels for the CPU, and {reason}") from None
        again = f"python -m tests.conformance.generator {seed} --on {on}"
        raise ikun.RunError(f"{difference}\nTo shrink it: {again}") from None
    if not counts[on]:
        raise checks.CannotRun("the target refuses this graph, as the language allows")


def large(on: str, name: str, elements: int) -> None:
    """The data repeats with a prime period, so that an offset that wraps round reads another value."""
    case, rows = LARGE[name], elements // _ROW + 3
    (argument,) = case.input_names
    try:
        data = np.resize(np.tile(np.arange(251, dtype=np.uint8), 4096), rows * _ROW)
        data[-5] = 255
        inputs = {argument: data.reshape(rows, _ROW) if len(INPUTS[argument].axes) == 2 else data}
        outputs = ikun.build(case.graph(), on)(**inputs)
        wrong = [output for output, want in case.answers(inputs).items() if not np.array_equal(outputs[output], want)]
    except (MemoryError, ikun.RunError) as error:
        if isinstance(error, MemoryError) or "out of memory" in str(error):
            raise checks.CannotRun("there is not enough memory") from None
        raise
    if wrong:
        raise ikun.RunError(f"wrong values in {', '.join(wrong)}, for {data.size:,} elements")


def export(example: str, kind: str, folder: str) -> None:
    write_bundle(render_bundle(ikun.load(source_tree.ROOT / f"assets/examples/{example}.ikun.json"), kind), folder)


def sanitized(on: str) -> None:
    """What compute-sanitizer watches: the doctor's cases, without their largest sizes."""
    for case in CASES.values():
        runs = [sizes for sizes in case.runs() if math.prod(sorted(sizes.values())[-2:]) <= _MOST_SANITIZED]
        compiled = ikun.compile(case.graph(), DEVICES[on].target)
        if not compiled.host_source:
            checks.check_entry_points(case, compiled, DEVICES[on], runs or case.runs())


def _answering(check: Callable[..., None]) -> Callable[..., Answer]:
    def job(*arguments: Any) -> Answer:
        try:
            check(*arguments)
        except checks.CannotRun as reason:
            return {"not_run": str(reason)}
        return {}

    return job


if __name__ == "__main__":
    if sys.argv[1:]:
        sanitized(sys.argv[1])
    else:
        serve({"names": names} | {check.__name__: _answering(check) for check in (conformance, random, large, export)})
