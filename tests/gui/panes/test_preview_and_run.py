import re
from functools import partial

import numpy as np
import pytest
from PySide6.QtCore import QPoint, Qt
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QFileDialog

from ikun.emit.host.base import DeviceLost
from ikun.gui import state as remembered
from ikun.gui.panes.device_picker import ANOTHER_MACHINE, DevicePicker
from ikun.model.document.file import loads
from ikun.model.errors import RunError
from ikun.model.samples.data import Samples
from ikun.runtime.tune import Choice, changes
from ikun.runtime.worker import present
from ikun.runtime.worker.jobs import ListDevices, Tuned
from ikun.runtime.worker.session import failure_of
from tests.examples import example
from tests.model.graphs import export, f32, fn, graph_of, loop, node, op, program_graph, put, reg, sym, text
from tests.runtime import ssh_server

sshd = ssh_server.sshd


def sampled(body, **inputs):
    symbols = (sym(name, type, id=name, sample=sample) for name, (type, sample) in inputs.items())
    return graph_of(export("out", text(body, id="formula") if isinstance(body, str) else body, id="out"), *symbols)


def listed(*values):
    return {"fill": "values", "values": list(values)}


def endless():
    state = reg(sym("a"))
    return sampled(loop(text("s > 0", s=state), put(state, text("s + 1", s=state)), id="loop"), a=("f32", {}))


def choose(studio, box, title):
    box.setCurrentText(title)
    box.activated.emit(box.currentIndex())
    studio.settle()


def run_on(studio, device):
    pane = studio.panes.run
    studio.docks.bring_up("Run")
    studio.settle()
    choose(studio, pane.devices.box, device)
    studio.user.keys("Ctrl+Return")
    return pane


@pytest.mark.parametrize(
    ("type", "view"),
    [("f32", "number"), ("i32[4]", "table"), ("f16[n]", "line"), ("bool[h, w]", "picture"), ("u8[h, w, 3]", "picture")],
)
def test_the_view_suits_the_shape(studio, type, view):
    studio.open(sampled("x", x=(type, {})), "Preview")
    shown = studio.panes.preview.shown
    assert (shown.node, shown.view, list(shown.axes)) == ("out", view, [])


def test_any_node_can_be_previewed_and_inside_a_lambda_the_element_is_picked(studio):
    body = node("Map", fn("v", op("neg", sym("v"), id="neg"), id="lambda"), sym("x"))
    studio.open(sampled(body, x=("i32[n]", listed(5, 6, 7))), "Preview")
    pane = studio.panes.preview
    studio.document.select(["neg"])
    studio.settle()
    assert (pane.number.text(), pane.element.boxes[0].maximum()) == ("-5", 2)
    studio.type_into(pane.element.boxes[0], "2")
    assert pane.number.text() == "-7"
    studio.press(pane.pin)
    studio.document.select(["lambda"])
    studio.settle()
    assert pane.shown.node == "neg"
    studio.press(pane.pin)
    assert pane.shown is None and "function" in pane.message.text()


def test_hovering_gives_a_value_and_gives_up_on_an_endless_one(studio):
    studio.open(sampled("{'twice': 2 * x, 'log': log(x)}", x=("f32[n]", listed(-1, 1, 1, 1, 1))))
    studio.document.value_wanted.emit("formula")
    studio.settle()
    assert studio.document.value_texts == {"formula": "twice: -2 to 2, mean 1.2\nlog: 0 to 0, mean 0; 1 NaN"}
    studio.open(endless())
    studio.document.value_wanted.emit("loop")
    studio.settle()
    assert studio.document.value_texts == {"loop": ""}


def test_nan_and_infinity_are_marked_and_the_view_is_saved(studio):
    studio.open(sampled("log(x)", x=("f32[n]", listed(-1, 0, 1, -2))), "Preview")
    pane = studio.panes.preview
    cells = pane.table.model()
    assert pane.flaws.text() == "2 NaNs, 1 infinity"
    assert [cells.index(row, 0).data(Qt.ItemDataRole.BackgroundRole) is None for row in range(3)] == [
        False,
        False,
        True,
    ]
    choose(studio, pane.views, "Line")
    assert (pane.shown.data["nan"].tolist(), pane.shown.data["inf"].tolist()) == ([0, 3], [1])
    assert loads(studio.user.text)["out"].data["preview"] == {"view": "line"}


def test_a_flaw_or_a_spike_survives_thinning():
    values = np.zeros((2100, 2100), f32)
    values[1, 1], values[2000, 7] = np.nan, 9
    assert np.isnan(present.present("picture", values)["pixels"]).sum() == 1
    line = present.present("line", values.ravel())
    assert len(line["y"]) <= 4002 and np.nanmax(line["y"]) == 9 and line["nan"].tolist() == [2101]


EXTREMES = [
    [0, 0], [np.nan, np.nan], [np.inf, -np.inf], [1.7e308, -1.7e308], [1.7e308, 1.7e308], [5e-324, 0], [1, 1 + 2e-16],
    [1e30, 1e30], [np.nan, 1], [1e-300, 2e-300],
]  # fmt: skip


@pytest.mark.parametrize("view", ["line", "histogram", "picture"])
def test_the_plots_draw_any_numbers(studio, view):
    studio.open(pane="Preview")
    plot = studio.panes.preview.plot
    arrays = [np.array(pair, float) for pair in EXTREMES] + [np.uint64([2**64 - 1] * 2), f32([3e38, -3e38]), f32([1])]
    for number, values in enumerate(arrays):
        getattr(plot, f"show_{view}")(number, present.present(view, values[None] if view == "picture" else values))
        assert not plot.grab().isNull()
        assert np.isfinite(plot.plotItem.viewRange()).all()


def test_dragging_a_slider_is_one_undo_step_and_the_preview_follows(studio):
    studio.open(sampled("a * 2", a=("f32", {"value": 0, "low": 0, "high": 10})), "Preview")
    pane = studio.panes.preview
    slider = pane.samples.controls["a", "slider"]
    places = [QPoint(x, slider.height() // 2) for x in (6, slider.width() // 2, slider.width() - 1)]
    QTest.mousePress(slider, Qt.MouseButton.LeftButton, pos=places[0])
    seen = []
    for place in places[1:]:
        QTest.mouseMove(slider, place)
        studio.settle()
        seen.append(float(pane.number.text()))
    QTest.mouseRelease(slider, Qt.MouseButton.LeftButton, pos=places[-1])
    assert 8 < seen[0] < 12 and seen[1] == 20 and studio.user.steps == 1
    studio.document.undo_stack.undo()
    studio.settle()
    assert (pane.number.text(), slider.value()) == ("0", 0)


def test_sizes_and_fills_are_saved_with_the_graph(studio):
    studio.open(pane="Preview")
    panel = studio.panes.preview.samples
    studio.type_into(panel.controls["n", "size"], "3")
    choose(studio, panel.controls["x", "fill"], "Ramp")
    studio.type_into(panel.controls["x", "high"], "4")
    assert Samples(loads(studio.user.text)).field("x").tolist() == [0, 2, 4]
    for junk in ("-1", "1.5", "nan", "many"):
        studio.type_into(panel.controls["n", "size"], junk)
        assert panel.controls["n", "size"].property("invalid") and studio.user.steps == 3


def test_a_file_is_a_sample_and_fixes_its_sizes(studio, tmp_path, monkeypatch):
    np.save(path := tmp_path / "data.npy", f32([1, 2, 3]))
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
    studio.open(sampled("sum(x)", x=("f32[n]", {})), "Preview")
    pane = studio.panes.preview
    choose(studio, pane.samples.controls["x", "fill"], "File")
    size = pane.samples.controls["n", "size"]
    assert (pane.number.text(), size.text(), size.isEnabled()) == ("6", "3", False)
    studio.type_into(pane.samples.controls["x", "path"], "gone.npy")
    assert "gone.npy" in pane.banner.label.text()


def test_an_endless_preview_can_be_stopped_and_gives_way_to_an_edit(studio, request):
    for timer in studio.panes.preview._slow, studio.live.previewer._patience:
        request.addfinalizer(partial(timer.setInterval, timer.interval()))
        timer.setInterval(200)
    studio.user.open(endless())
    studio.docks.bring_up("Preview")
    pane = studio.panes.preview
    studio.user.wait_until(studio.panes.stop.isEnabled)
    studio.user.keys("Escape")
    assert not studio.live.previewer.is_busy and "stopped" in pane.banner.label.text()
    studio.user.click_on(pane.banner.button)
    studio.change("a", sample={"value": -3})
    assert pane.number.text() == "-3"


def test_a_run_compares_with_the_interpreter_and_a_simulator_shows_no_time(studio):
    studio.open()
    pane = run_on(studio, "metal-sim")
    studio.settle()
    assert [(each.name, each.agrees) for each in pane.report.outcomes] == [("out", True)]
    assert (
        re.fullmatch(r"Agrees with the interpreter on \S+ · 1 of \d entry points ran", pane.status.text)
        and pane.report.speed is None
        and pane.times.isHidden()
    )
    studio.change("sin", name="cos")
    assert "changed since" in pane.status.text


def test_a_run_on_the_cpu_times_each_kernel(studio):
    studio.open(program_graph(op("sin", node("Pipe", op("exp", sym("x")), "first")), x="f32[n]"))
    pane = run_on(studio, "cpu")
    studio.settle()
    speed = pane.report.speed
    assert [(kernel.seconds > 0, kernel.cost.bytes) for kernel in speed.kernels] == [(True, 8000)] * 2
    assert pane.times.topLevelItem(0).text(0) == "first"
    assert speed.bytes_per_second > 0


def test_tuning_shows_its_progress_and_needs_a_real_device(studio):
    studio.open(pane="Run")
    pane = studio.panes.run
    choose(studio, pane.devices.box, "cuda-sim")
    assert not pane.tune_button.isEnabled()
    choose(studio, pane.devices.box, "cpu")
    studio.user.click_on(pane.tune_button)
    studio.user.wait_until(lambda: pane.tuning.bar.value() > 0)
    studio.user.keys("Escape")
    assert pane.tuning.tuned.untuned > 0 and not pane.tuning.banner.isHidden() and not pane.is_running
    studio.change("sin", name="cos")
    assert pane.tuning.banner.isHidden() and "tune again" in pane.status.text


def test_a_tuned_schedule_is_applied_as_one_step_that_keeps_later_moves(studio):
    studio.open(pane="Run")
    view, choices = studio.panes.run.tuning, [Choice("add", "Unrolled", 4)]
    view.advance(
        Tuned(1, 3, 2e-3, 1e-3, choices, changes(studio.document.graph, choices), "the interpreter", "cpu", "", "")
    )
    view.conclude()
    assert view.banner.label.text().startswith("Unrolled 4 on add: 2.00 times as fast")
    studio.change("out", pos=[900, 500])
    studio.user.click_on(view.banner.button)
    studio.settle()
    (added,) = studio.document.selection
    graph = studio.document.graph
    assert (graph[added].kind, graph["out"].inputs["body"], graph["out"].data["pos"]) == ("Unrolled", added, [900, 500])
    assert studio.user.steps == 2 and not studio.live.results.failures


def test_a_device_that_is_missing_says_what_it_needs(studio):
    studio.open(pane="Run")
    pane = studio.panes.run
    missing = next(device for device in pane.devices._local if device.lacks)  # no machine has both CUDA and Metal
    run_on(studio, missing.name)
    assert missing.lacks in pane.banner.label.text() and not pane.is_running and not pane.button.isEnabled()


def name_a_machine(studio, address):
    picker = studio.panes.run.devices
    choose(studio, picker.box, ANOTHER_MACHINE)
    studio.type_into(picker.address, address)


def test_a_host_is_named_run_on_stopped_remembered_and_forgotten(studio, sshd):
    studio.live.runner.stop()  # the next one finds the server's ssh on its PATH
    studio.open(endless(), "Run")
    pane, on = studio.panes.run, sshd.address()
    name_a_machine(studio, "-far")
    assert "the host must start" in pane.banner.label.text() and not remembered.hosts()
    studio.user.click_on(pane.button)
    assert not pane.is_running and pane.report is None
    studio.user.click_on(pane.devices.address)
    studio.user.keys("Escape")
    assert pane.devices.box.isVisible() and not pane.device.name.startswith("ssh:")
    name_a_machine(studio, on.removeprefix("ssh://"))
    assert remembered.hosts() == [on] == [pane.device.name] and not sshd.processes()
    studio.user.click_on(pane.button)
    studio.user.wait_until(lambda: pane.status.text == "Running on far…" and sshd.is_computing())
    studio.user.click_on(pane.button)
    studio.user.wait_until(lambda: not sshd.processes())
    studio.change("a", sample={"value": -3})
    studio.user.click_on(pane.button)
    studio.settle()
    assert (pane.report.device, pane.report.outcomes[0].agrees) == (on, True)
    (later := DevicePicker()).offer([], "")
    assert later.box.itemData(0) == on
    studio.user.click_on(pane.devices.forget)
    assert not remembered.hosts() and pane.devices.box.findData(on) == -1 and not pane.devices.is_chosen
    studio.live.runner.stop()


def test_until_a_device_is_chosen_the_graph_gets_one_that_can_run_it(studio):
    call = node("CrossLangCall", sym("x", "f32"), language="metal", module_path="", function_name="sin", type="f32")
    pane = studio.panes.run
    pane.devices.is_chosen = False
    studio.open(graph_of(export("y", call)), "Run")
    for button in (pane.button, pane.banner.button):
        studio.user.click_on(button)
        studio.settle()
    assert pane.report.device == pane.device.name in ("metal", "metal-sim")
    assert ("Passed over cpu" in pane.banner.label.text()) == (pane.device.name == "metal-sim")


def test_a_lost_device_gets_a_new_worker_and_another_error_does_not(studio, monkeypatch):
    studio.open(pane="Run")
    runner = studio.live.runner
    for error, is_replaced in ((RunError("out of range"), False), (DeviceLost("CUDA_ERROR_LAUNCH_TIMEOUT"), True)):
        process, failures = runner.start(), []
        monkeypatch.setattr(process, "write", lambda _: None)  # this test answers in the worker's place
        runner.ask(ListDevices(), failures.append, failures.append)
        runner._deliver(failure_of(error))
        assert [each.message for each in failures] == [error.message]
        assert (runner.start() is not process) == is_replaced


def test_a_run_error_selects_its_node(studio):
    studio.open(sampled("x[i]", x=("f32[3]", {}), i=("i32", {"value": 3})))
    pane = run_on(studio, "cuda-sim")
    studio.settle()
    assert "out of range" in pane.banner.label.text() and studio.document.selection == {"formula"}


def test_an_allocation_too_large_is_a_message(studio):
    studio.open(sampled("full(k, 1.0)", k=("i64", {"value": 2**47})))
    pane = run_on(studio, "cpu")
    studio.settle()
    assert "memory" in pane.banner.label.text() and not pane.is_running


@pytest.mark.parametrize("ending", ["stop", "crash"])
def test_an_endless_run_ends_with_the_document_untouched(studio, ending):
    studio.open(endless())
    before, pane = studio.user.text, run_on(studio, "cpu")
    studio.user.wait_until(lambda: pane.status.text.startswith("Running"))
    studio.user.keys("Escape") if ending == "stop" else studio.live.runner.process.kill()
    studio.settle()
    assert pane.status.text == {"stop": "Stopped", "crash": "Failed"}[ending] and studio.user.text == before
    assert studio.live.runner.process is None
    studio.change("a", sample={"value": -3})
    run_on(studio, "reference")
    studio.settle()
    assert pane.report.outcomes[0].message == "-3"


def test_foreign_code_runs_nothing_until_it_is_trusted_and_other_code_asks_again(studio):
    studio.open(example("foreign_call"), "Preview")
    preview, lowering = studio.panes.preview, studio.panes.lowering
    assert studio.source and preview.shown is None and "trust" in preview.banner.label.text()
    studio.document.select(["x"])
    studio.settle()
    assert preview.shown is None
    lowering.check.trigger()
    studio.settle()
    assert not lowering.passes.verdicts and "trust" in lowering.banner.label.text()
    pane = run_on(studio, "reference")
    studio.settle()
    assert pane.report is None
    studio.user.click_on(pane.banner.button)
    studio.settle()
    assert pane.report is not None
    studio.docks.bring_up("Preview")
    studio.settle()
    assert preview.shown.node == "x"
    call = next(each for each in studio.document.graph.nodes() if each.kind == "CrossLangCall")
    studio.change(call.id, function_name="asinh")
    assert preview.shown is None and "asinh" in preview.banner.label.text()


def test_a_repeat_is_scrubbed_and_played_round_by_round(studio, monkeypatch):
    state = reg(sym("a"))
    halving = loop(text("s > 1", s=state), put(state, text("s / 2", s=state, id="half")), id="loop")
    studio.open(sampled(halving, a=("f32", {"value": 8})), "Preview")
    pane, rounds = studio.panes.preview, studio.panes.preview.rounds
    for id, first, second in (
        ("half", ("4", "round 1 of 3"), ("2", "round 2 of 3")),
        ("loop", ("1", "after 3 of 3"), ("4", "after 1 of 3")),
    ):
        studio.document.select([id])
        studio.settle()
        assert (pane.number.text(), rounds.caption.text()) == first
        rounds.slider.setFocus()
        studio.user.keys("Home", "Right")
        studio.settle()
        assert (pane.number.text(), rounds.caption.text()) == second
    seen, show = dict.fromkeys([pane.number.text()]), pane.number.setText
    monkeypatch.setattr(pane.number, "setText", lambda shown: (seen.setdefault(shown), show(shown)))
    studio.user.click_on(rounds.play)
    studio.user.wait_until(lambda: "1" in seen and not rounds.is_playing)
    assert list(seen) == ["4", "2", "1"]


def test_check_all_runs_every_entry_point_for_all_sizes(studio):
    studio.open(pane="Run")
    pane = studio.panes.run
    pane.devices.is_chosen = False  # an earlier test may have chosen one
    studio.user.click_on(pane.check_button)
    studio.user.wait_until(lambda: pane.check)
    launched = {entry for call in pane.check.calls for entry in call.entries}
    assert pane.check.device.startswith("cuda") and launched == set(pane.check.entries) and len(launched) > 1
    assert [call.agrees for call in pane.check.calls if "just their sizes" in call.sizes] == [True]  # the code in view
    studio.press(studio.panes.code.all_sizes)
    assert all(f"{entry}(" in studio.source for entry in launched)
    assert pane.status.text == pane.check.summary and pane.calls.topLevelItemCount() == len(pane.check.calls)
