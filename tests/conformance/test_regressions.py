"""Generated graphs that the compiler once got wrong or crashed on, shrunk. Each is compared with the interpreter."""

from pathlib import Path

import pytest

import ikun
from ikun.runtime import DEVICES
from tests.conformance.generator.check import COMPILED, check, inputs_for

FOLDER = Path(__file__).with_name("regressions")
STOPS = {
    "failing_scan_beside_another_output": ({"m": 32}, 35272, "an index is out of range"),
    "remainder_that_is_always_zero": ({"m": 3}, 59460, "division by zero"),
}
NAMES = sorted({path.name.partition(".")[0] for path in FOLDER.glob("*.ikun.json")} - set(STOPS))
TRIALS = [({"n": 5, "m": 4, "k": 2}, 53685), ({"n": 64, "m": 33, "k": 4}, 8978), ({"n": 0, "m": 2, "k": 1}, 51167)]
# What some faults need in order to show.
OPTIONS = {
    "check_under_a_chained_comparison": {"trials": TRIALS[:1]},
    "column_folds_in_an_arm": {"trials": [({"n": 2, "m": 32}, 50761)]},
    "column_folds_of_two_lengths": {"trials": [({"n": 8}, 39314)]},
    "map_of_one_filter_reads_another": {"trials": [({"n": 1023, "m": 31}, 24317)]},
    "fold_over_a_count_that_may_fail": {"trials": [({"n": 4}, 34459)]},
    "fold_in_a_repeat_of_no_rounds": {"trials": [({"n": 33, "m": 31}, 4787)]},
    "scatter_in_an_arm_in_a_repeat": {"trials": [({"m": 0}, 57200)]},
    "ragged_rows_of_an_array_made_on_demand": {"trials": [({"n": 0, "m": 4}, 16212)]},
    "sum_of_joined_flattened_arrays": {"trials": [({"n": 4, "k": 2}, 47608)]},
    "unfused_fold_of_planes": {"target": "metal", "skip": ["batch", "fuse", "hoist-checks"]},
    "filter_under_two_repeats": {
        "trials": [({"n": 48, "m": 2, "k": 132}, 3855)],
        "target": "metal",
        "skip": ["distribute", "parallelise", "plan-memory", "prove-ranges", "select-instructions"],
    },
}


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.sweep
def test_agrees_with_the_interpreter(name):
    devices = [device for device in (*COMPILED, "cuda", "metal") if not DEVICES[device].lacks()]
    options = {"trials": TRIALS, "devices": devices} | OPTIONS.get(name, {})
    assert check(ikun.load(FOLDER / f"{name}.ikun.json"), **options)["trials"]


@pytest.mark.parametrize("name", STOPS)
def test_reports_a_failure_that_an_output_needs(device, name):
    graph, (sizes, seed, message) = ikun.load(FOLDER / f"{name}.ikun.json"), STOPS[name]
    with pytest.raises(ikun.RunError, match=message):
        ikun.build(graph, on=device)(**inputs_for(graph, sizes, seed))
