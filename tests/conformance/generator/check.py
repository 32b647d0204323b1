"""Compares the program after each pass, and each device, with the interpreter."""

import math
import re
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial

import numpy as np

from ikun.emit import compile_program
from ikun.lowering.options import Options
from ikun.lowering.pipeline import PASSES
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import OutOfBudget, evaluate
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import SCALARS
from ikun.runtime import DEVICES
from ikun.runtime.building import load
from ikun.runtime.calling.compare import parts
from ikun.runtime.simulator import SimulatorFault
from tests.accuracy import ErrorBound
from tests.conformance.generator.terms import STAND_IN, Struct, sample

COMPILED = ("cpu", "cuda-sim", "metal-sim")
OPTIONAL = [step.name for step in PASSES if step.optional]
BUDGET, MOST_ELEMENTS = 4_000_000, 70_000
REAL_FACTOR = 4  # with real floats, sums need not stay exact, so arrays may be this much larger


class Difference(AssertionError):
    """`place` is a device, a pass or the elaborator. `kind` is the same for faults that are likely one."""

    def __init__(self, place, kind, details=""):
        super().__init__(f"{place}: {kind}\n{details}")
        self.place, self.kind = place, kind


@contextmanager
def blaming(place, details=""):
    try:
        yield
    except Difference:
        raise
    except Exception as error:
        cause = error.__cause__ or error
        frame = traceback.extract_tb(cause.__traceback__)[-1]
        words = "".join(c for c in str(error).split(": ", 1)[-1].split("\n")[0] if not c.isdigit())[:50]
        kind = words if isinstance(error, GraphError | RunError) else f"in {frame.name}"
        report = f"{details}\n{traceback.format_exc(-3, chain=False)}"
        raise Difference(place, f"{type(error).__name__} {kind}", report) from error


def first_difference(got, want):
    for output in want:
        for (name, wanted), (_, have) in zip(parts(output, want[output]), parts(output, got[output]), strict=True):
            if (have.dtype, have.shape) != (wanted.dtype, wanted.shape):
                return f"{name} is {have.dtype}{list(have.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            wrong = np.flatnonzero((have != wanted) & ((have == have) | (wanted == wanted)))
            if wrong.size:
                at = wrong[0]
                return (
                    f"{wrong.size} of {name}{list(have.shape)} differ; [{at}] is {have.flat[at]}, not {wanted.flat[at]}"
                )
    return None


def inputs_for(graph, sizes, seed, is_real=False):
    """Values for all typed Symbols, or None if they would be too large. Every third seed has extreme values."""
    given = {}
    for symbol in graph.nodes():
        if symbol.kind == "Symbol" and "type" in symbol.data:
            name, (element, _, axes) = symbol.data["name"], symbol.data["type"].rstrip("]").partition("[")
            terms = [axis.split(" + ") for axis in axes.split(", ") if axis]
            shape = tuple(sum(int(sizes.get(term, term)) for term in axis) for axis in terms)
            if math.prod(shape) > MOST_ELEMENTS * (REAL_FACTOR if is_real else 1):
                return None
            if element not in SCALARS:
                element = Struct(tuple(word for word in re.findall(r"\w+", element) if word in SCALARS), "{" in element)
            given[name] = sample(np.random.default_rng([seed, *name.encode()]), element, shape, seed % 3 == 0, is_real)
    return given


class Trial:
    """Inputs that the interpreter can get through, and its answer: the outputs, or None if it stops."""

    def __init__(self, graph, program, twin, sizes, seed, is_real=False):
        types = " ".join(str(each.data.get("type")) for each in graph.nodes())
        self.twin, self.seed = twin, seed
        self.sizes = {name: length for name, length in sizes.items() if re.search(rf"\b{name}\b", types)}
        while True:
            self.all_inputs = inputs_for(graph, self.sizes, seed, is_real)
            if self.all_inputs is not None:
                self.inputs = {argument.name: self.all_inputs[argument.name] for argument in program.inputs}
                try:
                    self.want = evaluate(program, self.inputs, budget=BUDGET * (REAL_FACTOR if is_real else 1))
                    self.bound = ErrorBound(graph, self.inputs) if is_real else None
                    return
                except RunError:
                    if twin is None:
                        raise
                    self.want = None
                    return
                except OutOfBudget:
                    pass
            self._shorten()

    def _shorten(self):
        """Takes from the second longest axis first, so that some trials keep one long axis."""
        names = sorted((name for name, length in self.sizes.items() if length > 1), key=self.sizes.get)
        if not names:
            raise OutOfBudget
        name = names[-2] if len(names) > 1 and self.sizes[names[-2]] > 8 else names[-1]
        self.sizes[name] = self.sizes[name] // 4 + (self.sizes[name] > 8 and self.sizes[name] % 2)

    def must_stop(self):
        """A failure may go unreported if nothing needs its value. It is needed if another value changes an output."""
        twin = elaborate(self.twin).checked()
        given = ({**self.all_inputs, STAND_IN: np.int32(value)} for value in (0, 1))
        try:
            zero, one = (evaluate(twin, inputs, budget=BUDGET) for inputs in given)
        except OutOfBudget:
            return False
        return first_difference(zero, one) is not None

    def judge(self, place, run, details=""):
        details = f"{details} sizes={self.sizes} seed={self.seed}"
        given = {name: value.copy() for name, value in self.inputs.items()}
        with blaming(place, details):
            try:
                got = run(given)
            except RunError as error:
                if self.want is None and not isinstance(error, SimulatorFault):
                    return
                raise
            if self.want is None:
                if self.must_stop():
                    raise Difference(place, "does not stop", details)
            elif difference := self.bound.violation(got) if self.bound else first_difference(got, self.want):
                raise Difference(place, "wrong result", f"{details}\n{difference}")
            borrowed = {name: value for name, value in self.inputs.items() if name not in got}
            if difference := first_difference(given, borrowed):
                raise Difference(place, "writes an input", f"{details}\n{difference}")


def check(
    graph,
    trials,
    *,
    twin=None,
    skip=(),
    target="cuda",
    devices=COMPILED,
    run=True,
    passes=True,
    is_real=False,
    fixed=None,
):
    """Raises a Difference, or counts what was compared. `trials` are pairs of the sizes by name and a seed.

    For `target`, the passes in `skip` are left out, and with `passes` the program is interpreted after each other
    array pass. Without `run`, the devices' code is verified and emitted but not run. Only a graph with a `twin` may
    stop: that is the same graph, with the input `STAND_IN` in place of each value that fails. With `is_real`, the
    inputs are real floats, and results are held within an error bound. `fixed` is a number that picks one trial, and
    the code is then compiled for its sizes.
    """
    counts, ready = Counter(), []
    with blaming("elaborate"):
        program = elaborate(graph).checked()
    for sizes, seed in trials:
        with blaming("reference", f"sizes={sizes} seed={seed}"):
            try:
                ready.append(Trial(graph, program, twin, sizes, seed, is_real))
            except OutOfBudget:
                counts["trials too large"] += 1
    counts.update("trials" if trial.want is not None else "trials that stop" for trial in ready)
    options = Options()
    if fixed is not None and ready:
        ready = [trial := ready[fixed % len(ready)]]
        sizes = dict(list(trial.sizes.items())[fixed % 5 == 0 :])  # sometimes all but one
        options = Options(sizes, checks="wait" if trial.want is None or fixed % 2 else "assert")
    for device in devices:
        is_chosen = DEVICES[device].target == target
        details = f"skip={skip}" if skip and is_chosen else ""
        with blaming(device, details):
            try:
                compiled = compile_program(program, DEVICES[device].target, skip if is_chosen else (), True, options)
            except GraphError as error:
                if "SpatialContext" in str(error) or (device.startswith("metal") and "f64" in str(error)):
                    counts["refused as allowed"] += 1
                    continue
                raise
        for stage in compiled.lowering.stages[1:] if passes and is_chosen else ():
            if stage.changed and isinstance(stage.state, Program):
                counts["passes"] += 1
                for trial in ready[:2]:
                    trial.judge(stage.name, partial(evaluate, stage.state), details)
        if run:
            counts[device] += 1
            with blaming(device, details):
                kernel = load(compiled, device)
            for trial in ready:
                trial.judge(device, lambda given, kernel=kernel: kernel(**given), details)
    for trial in ready if is_real else ():
        counts.update(trial.bound.counts())
    return counts
