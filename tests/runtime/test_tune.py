"""The search, with a clock that says what each schedule takes."""

import numpy as np
import pytest

import ikun
from ikun.cli import main
from ikun.model.document.file import dumps
from ikun.runtime import building
from ikun.runtime import tune as tuner
from ikun.runtime.measuring.timing import Timing
from ikun.runtime.tune import Choice, changes, tune
from tests.model.graphs import export, graph_of, node, sym, text

FAST = "vectorize_width(4)"


def scale(body=None):
    return graph_of(export("y", body or text("2 * x + 1", id="f")), sym("x", "f32[n]"))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Only a width of 4 is faster, and tiles of 48 add too little to count."""
    load = building.load

    def remembering(compiled, on):
        kernel = load(compiled, on)
        kernel.source = compiled.source
        return kernel

    def time_kernel(kernel, inputs, budget):
        seconds = (0.5 if FAST in kernel.source else 1.0) * (0.99 if "+= 48" in kernel.source else 1)
        return Timing(seconds, {launch.name: (1, seconds) for launch in kernel.plan.launches})

    monkeypatch.setattr(tuner, "SETTINGS", {"Vectorized": (8, 4, 3), "Unrolled": (), "Tiled": (48,)})
    for module in (tuner, building):
        monkeypatch.setattr(module, "load", remembering)
    monkeypatch.setattr(tuner, "time_kernel", time_kernel)


def test_the_winner_comes_as_nodes_that_give_the_timed_code():
    graph, shares = scale(), []
    before = dumps(graph)
    tuning = tune(graph, "cpu", progress=lambda state: shares.append(state.done))
    assert (tuning.best.choices, tuning.speedup) == ((Choice("f", "Vectorized", 4),), 2)
    assert len(tuning.trials) == 3  # a width of 3 is not granted
    assert tuning.checked == "the interpreter"
    assert shares == sorted(shares) and shares[-1] == 1 and dumps(graph) == before
    graph.apply(changes(graph, tuning.best.choices))
    assert FAST in ikun.compile(graph, "cpu").source
    assert not tune(graph, "cpu").best.choices


def test_a_schedule_node_that_is_there_gets_the_new_setting():
    graph = scale(node("Vectorized", text("2 * x + 1", id="f"), width=2, id="mine"))
    changed = changes(graph, tune(graph, "cpu").best.choices)
    assert {id: each.data["width"] for id, each in changed.items()} == {"mine": 4}


def test_a_fast_schedule_with_a_wrong_result_does_not_win(monkeypatch):
    fault = tuner.difference
    monkeypatch.setattr(
        tuner,
        "difference",
        lambda kernel, given, want: fault(kernel, given, {"y": want["y"] + (FAST in kernel.source)}),
    )
    tuning = tune(scale(), "cpu")
    assert not tuning.best.choices
    assert [trial.choices[0].setting for trial in tuning.trials if "differ" in trial.fault] == [4]


def test_large_inputs_are_checked_at_small_sizes_too(monkeypatch):
    monkeypatch.setattr(tuner, "_INTERPRETED_A_SECOND", 4000)
    tuning = tune(scale(), "cpu", {"x": np.ones(100_000, np.float32)})
    assert "small sizes" in tuning.checked and tuning.best.choices


def test_no_trial_starts_after_the_budget():
    assert not tune(scale(), "cpu", budget=1e-9).trials


def test_an_owned_input_is_left_as_it_was():
    owned = node("WithConstraint", sym("x", "f32[n]"), node("OwnershipConstraint", ownership="Owned"))
    x = np.ones(100, np.float32)
    assert tune(graph_of(export("x", text("x + 1", x=owned))), "cpu", {"x": x}).best.choices
    assert (x == 1).all()


def test_a_simulator_is_refused():
    with pytest.raises(ikun.RunError, match="tune on cpu"):
        tune(scale(), "cuda-sim")


@pytest.mark.parametrize(
    ("options", "status", "written"),
    [("", 0, None), ("-o new.json", 0, "new.json"), ("--in-place", 0, "g.json"), ("-o g.json", 1, None)],
)
def test_the_command_writes_only_where_it_is_told(tmp_path, monkeypatch, capsys, options, status, written):
    monkeypatch.chdir(tmp_path)
    ikun.save(scale(), "g.json")
    before = (tmp_path / "g.json").read_text()
    with pytest.raises(SystemExit) as ended:
        main(f"tune g.json --on cpu --size n=77 {options}".split())
    assert ended.value.code == status and ("Vectorized 4 on f" in capsys.readouterr().out) == (status == 0)
    changed = {path.name: path.read_text() for path in tmp_path.iterdir() if path.read_text() != before}
    assert list(changed) == ([written] if written else [])
    assert all("Vectorized" in content and "77" not in content for content in changed.values())
