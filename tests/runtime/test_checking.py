import numpy as np
import pytest

import ikun
from ikun.emit.coverage import entry_points, find_trials
from ikun.model.elaborate import elaborate
from ikun.model.errors import RunError
from ikun.model.samples.data import Samples
from ikun.runtime import DEVICES
from ikun.runtime.checking.every_entry import Reference, check_all, interpreter
from tests.model.graphs import export, graph_of, sym, text

SIMULATOR = DEVICES["cuda-sim"]
pytestmark = pytest.mark.skipif(bool(SIMULATOR.lacks()), reason="needs the simulator")


def centred():
    return graph_of(export("out", text("x - amax(x, 1)[:, None]", x=sym("x", "f32[r, c]"))))


def checked(graph, reference=None):
    program, compiled = elaborate(graph).checked(), ikun.compile(graph, "cuda")
    *_, check = check_all(graph, program, compiled, SIMULATOR, reference or interpreter(program))
    return check


def test_every_entry_point_is_run_and_the_samples_alone_would_miss_most():
    check = checked(centred())
    assert check.agrees and not check.unchecked and f"all {len(check.entries)} entry points" in check.summary
    assert len(check.calls[0].entries) == 1 < len(check.entries)
    assert {"r=1 c=1", "r=0 c=5", "r=5 c=0"} <= {call.sizes for call in check.calls}


def test_a_difference_at_sizes_that_the_samples_never_have_is_found_and_located():
    def mine(inputs):
        if not inputs["x"].size:
            raise RunError("zero-size array")
        out = np.float64(inputs["x"]) - inputs["x"].max(1, keepdims=True)
        out[:, 5000:5002] += 1
        return {"out": out}

    check = checked(centred(), Reference("mine", mine, False))
    wrong = [call for call in check.calls if call.agrees is False]
    assert check.calls[0].agrees and "Differs from mine" in check.summary
    assert wrong and all("within [:, 5000" in call.message for call in wrong)
    assert all(0 < sum(mask.cells) <= 2 * mask.height for mask in (call.telling.mask for call in wrong))


def test_an_entry_point_that_needs_too_much_work_is_named_with_its_sizes():
    graph = centred()
    plan, samples = ikun.compile(graph, "cuda").plan, Samples(graph)
    found = find_trials(plan, elaborate(graph).checked(), samples.variables, ["r", "c"], most_work=20_000)
    assert set() < found.missed.keys() < set(entry_points(plan))
    assert all("too large to check, such as r=" in why for why in found.missed.values())


def test_indices_are_kept_in_range_at_other_sizes():
    graph = graph_of(export("out", text("x[at]", x=sym("x", "f32[n]"), at=sym("at", "i32[m]"))))
    check = checked(graph)
    assert check.agrees and not check.unchecked
    assert next(call for call in check.calls if call.sizes.startswith("m=1 n=1")).agrees
