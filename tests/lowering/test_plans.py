"""What stages, contexts, constraints and schedule nodes do to the plan and the code."""

import numpy as np
import pytest

import ikun
from ikun.lowering import plan
from ikun.lowering.pipeline import PASSES, lower
from ikun.lowering.trace import Pass
from ikun.lowering.verify import MalformedError
from ikun.model.elaborate import elaborate
from tests.lowering.kit import agrees, graph, trace, warnings
from tests.model.graphs import inside, loop, node, op, put, reg, sym, text, under, when

X, MATRIX = {"x": "f32[n]"}, {"a": "f32[r, c]"}
POINTS = "{x: f32, y: f32}[n]"


def plan_of(body, target="cuda", **types):
    return ikun.compile(graph(body, **types), target).plan


def steps(body, **types):
    """The kinds of step, but for the bookkeeping."""
    every = plan.flatten(plan_of(body, **types).steps)
    return [type(step).__name__ for step in every if not isinstance(step, plan.Let | plan.Allocate | plan.Release)]


def scratch(made):
    return [buffer.name for buffer in made.buffers.values() if buffer.role == "scratch"]


def test_a_pipe_is_a_kernel_of_its_name():
    assert len(plan_of("sin(x + 1)", **X).launches) == 1
    made = plan_of(op("sin", node("Pipe", text("x + 1"), "lifted")), **X)
    assert (made.launches[0].name, len(made.launches), scratch(made)) == ("lifted", 2, ["lifted"])


def test_the_fields_of_one_pipe_share_its_kernel():
    pairs = node("Pipe", text("zip(x + 1, x * 2)"), "pairs")
    assert len(plan_of(text("map(lambda p: p[0] * p[1], pairs)", pairs=pairs), **X).launches) == 2


def test_a_pipe_in_a_map_is_shared_memory_where_it_fits():
    body = text("t + roll(t, 1, 0)", t=node("Pipe", text("exp(row)"), "warm"))
    subject = graph(node("Map", node("Lambda", body, params=["row"]), sym("a")), **MATRIX)
    assert "__shared__ float warm[" in ikun.compile(subject, "cuda").source
    assert ["staged" in entry for c in (100, 9000) for entry in trace(subject, r=2, c=c)] == [True, False]
    agrees(subject, {"r": 3, "c": 100}, {"r": 1, "c": 5001})


def test_a_chain_of_stages_needs_two_buffers():
    body = sym("x")
    for number in range(9):
        body = node("Pipe", op("sin", body), f"stage{number}")
    assert len(scratch(plan_of(op("cos", body), **X))) == 2


def test_a_resource_context_releases_its_scratch_at_its_end():
    def staged(body):
        return op("sin", node("Pipe", op("cos", body), "stage"))

    def reuses(wrap):
        made = plan_of(staged(node("Pipe", wrap(staged(sym("x"))), "between")), **X)
        return not any(isinstance(step, plan.Release) and step.buffer == "stage" for step in made.steps)

    assert reuses(lambda body: body)
    assert not reuses(lambda body: inside("Resource", body))


def test_a_clone_copies_nothing_and_a_dropped_buffer_is_used_again():
    first = node("Pipe", text("x * 2"), "first")
    scoped = node("LifeCycle", first, node("ResourceDrop", first))
    second = node("Pipe", op("add", scoped, node("ResourceClone", scoped)), "second")
    made = plan_of(op("sin", node("Pipe", op("cos", second), "third")), **X)
    assert (scratch(made), len(made.launches)) == (["first", "second"], 4)
    assert not any(isinstance(step, plan.Copy) for step in made.steps)


def test_a_pipe_of_one_value_in_a_map_names_it():
    body = node("Lambda", op("sin", node("Pipe", text("v * 2"), "doubled")), params=["v"])
    assert "float doubled" in ikun.compile(graph(node("Map", body, sym("x")), **X), "cuda").source


def test_a_cpu_context_runs_on_the_host_between_copies():
    body = op("sin", inside("Cpu", op("cos", inside("Gpu", text("x * 2")))))
    assert [launch.place for launch in plan_of(body, **X).launches] == ["device", "host", "device"]
    assert steps(body, **X) == ["Launch", "Copy", "Launch", "Copy", "Launch"]


def test_an_async_context_is_joined_at_its_first_use():
    body = op("add", inside("Async", text("sin(x)")), node("Pipe", text("scan(add, 0.0, x)"), "meanwhile"))
    assert steps(body, **X) == ["Fork", "Launch", "Zero", "Launch", "Join", "Launch"]


@pytest.mark.parametrize("target", ["cuda", "metal"])
def test_a_spatial_context_is_one_launch_or_an_error(target):
    assert len(plan_of("x - mean(x)", target, **X).launches) > 1
    assert len(trace(graph(inside("Spatial", text("x - mean(x)")), **X), target=target, n=1 << 20)) == 1
    with pytest.raises(ikun.GraphError, match="cannot be one launch"):
        plan_of(inside("Spatial", text("roll(scan(add, 0.0, x), 1, 0)")), target, **X)


@pytest.mark.parametrize("formula", ["sum(a)", "sum(a, 1)", "scan(add, 0.0, a[0])", "a - mean(a)"])
def test_a_spatial_context_splits_no_fold_among_launches(formula):
    subject = graph(inside("Spatial", text(formula)), **MATRIX)
    assert {len(trace(subject, target="metal", r=r, c=c)) for r, c in ((2, 1 << 20), (1 << 20, 2))} == {1}
    agrees(subject, {"r": 70, "c": 301})


def test_a_safe_context_adds_checks():
    assert not plan_of("k * k", k="i32[n]").faults
    assert "overflow" in plan_of(inside("Safe", text("k * k")), k="i32[n]").faults[0].message


@pytest.mark.parametrize(
    ("formula", "wanted"),
    [("v * 2", ["Launch"]), ("v / sum(v)", ["Launch"] * 2), ("roll(v, 1, 0)", ["Launch", "Copy"])],
)
def test_an_owned_input_is_overwritten_only_when_that_is_safe(formula, wanted):
    outputs = {"x": text(formula, v=under("Ownership", sym("x", "f32[n]"), ownership="Owned"))}
    assert steps(outputs) == wanted
    assert plan_of(outputs).outputs[0].buffers == ("x",)


def test_one_update_of_an_owned_input_copies_nothing():
    cache = under("Ownership", sym("x", "f32[n]"), ownership="Owned")
    assert "Copy" not in steps({"x": put(op("get_index", cache, sym("at", "i32")), 1.0)})


def test_a_layout_changes_the_signature():
    assert plan_of("map(lambda p: p.x + p.y, ps)", ps=POINTS).inputs == {"ps": ("ps",)}
    split = node("SoALayout", sym("ps", POINTS))
    assert plan_of(text("map(lambda p: p.x + p.y, q)", q=split)).inputs == {"ps": ("ps_x", "ps_y")}


@pytest.mark.parametrize("body", ["x * 2", "sum(x)", "map(sum, a)"])
@pytest.mark.parametrize(
    ("kind", "setting"), [("Tiled", {"size": 512}), ("Unrolled", {"factor": 3}), ("Vectorized", {"width": 2})]
)
def test_a_schedule_node_shows_in_the_code(body, kind, setting):
    plain, hinted = (graph(each, **X, **MATRIX) for each in (body, node(kind, text(body), **setting)))
    assert ikun.compile(plain, "cuda").source != ikun.compile(hinted, "cuda").source
    assert not warnings(hinted)
    agrees(hinted, {"n": 2001, "r": 3, "c": 1030}, devices=["cuda-sim"])


def test_a_hint_that_cannot_be_granted_says_so():
    (warning,) = warnings(graph(node("Vectorized", text("x * 2"), width=3), **X))
    assert "cannot be vectorized by 3" in warning


def test_a_check_on_sizes_does_not_wait_for_the_device():
    assert set(steps("map(amax, a[1:])", **MATRIX)) == {"Require", "Launch"}
    assert steps("x[k]", k="i32[m]", **X) == ["Zero", "Launch", "Report"]


def test_only_a_size_from_data_is_read_back():
    assert steps("mean(filter(lambda v: v > 0, x))", **X) == ["Launch"]
    assert steps("filter(lambda v: v > 0, x) * 2", **X) == ["Zero", "Launch", "Read"]
    assert "Read" not in steps("x if sum(x) > 0 else -x", **X)


def test_the_host_launches_only_the_chosen_arm():
    subject = graph(when(sym("running", "bool"), text("scan(add, 0.0, x)"), sym("x")), **X)
    assert trace(subject, n=9, running=False) == ["copy"]


def test_an_array_that_may_fail_is_computed_only_if_some_element_needs_it():
    formula = "sums = scan(add, 0, 12 // k)\nmap(lambda at: sums[at] if at >= 0 else -1, picks)"
    kernel = ikun.build(graph(formula, k="i32[n]", picks="i32[m]"), on="cuda-sim")
    assert kernel(k=np.int32([1, 0]), picks=np.int32([-1]))["out"].tolist() == [-1]
    assert kernel(k=np.int32([1, 4]), picks=np.int32([-1, 1]))["out"].tolist() == [-1, 15]
    with pytest.raises(ikun.RunError, match="zero"):
        kernel(k=np.int32([1, 0]), picks=np.int32([1]))


def test_a_failing_array_that_a_condition_reads_is_not_computed_by_every_thread():
    picked = "(lambda v: sums[0] if v > 20 else v)(sums[at] if at >= 0 else -1)"
    subject = graph(f"sums = scan(add, 0, 12 // k)\nmap(lambda at: {picked}, picks)", k="i32[n]", picks="i32[m]")
    assert "takes rows in turn" not in ikun.compile(subject, "cuda").source
    kernel = ikun.build(subject, on="cuda-sim")
    assert kernel(k=np.int32([1, 0]), picks=np.int32([-1]))["out"].tolist() == [-1]
    assert kernel(k=np.int32([1, 4, 1]), picks=np.int32([-1, 1, 2]))["out"].tolist() == [-1, 15, 12]


def test_the_host_may_know_a_loops_extent_and_not_its_factors():
    body = (
        "inner = filter(lambda u: y[-1] > 0 if m > 0 else u > 0, x)\n"
        "kept = filter(lambda v: all(full(len(inner), True), 0), z)\n"
        "dot(concat(kept, map(lambda v: 2, kept)), concat(kept, kept))"
    )
    agrees(graph(body, x="i32[n]", y="i32[m]", z="i32[n]"), {"n": 5, "m": 3}, devices=["cpu"])


def test_a_thread_that_lacks_room_has_the_launch_redone():
    subject = graph("map(lambda v: sum(roll(scan(add, 0, iota(v * v * 40)), 1, 0) % 3), k)", k="i32[n]")
    agrees(subject, {"n": 9})


@pytest.mark.parametrize(
    "row",
    [
        "scan(add, 0, row[k % 5]) if row[0] >= 0 else f32(k)",
        "map(lambda i: get_or(filter(lambda v: v > 0, row[k % 5]), 0, i), iota(n))",
    ],
)
def test_a_loop_that_may_fail_runs_on_its_first_need_and_not_again(row):
    subject = graph(f"map(lambda row: {row}, a)", k="i32[n]", **MATRIX)
    assert "if (pending)" in ikun.compile(subject, "cuda").source
    agrees(subject, {"r": 9, "c": 70, "n": 70}, devices=["cuda-sim", "cpu"])


def test_a_while_loop_ends_after_a_fault():
    at = reg(1)
    body = loop(op("ne", at, 7), put(at, op("get_index", sym("k"), at)))
    with pytest.raises(ikun.RunError, match="range"):
        ikun.build(graph(body, k="i32[n]"), on="cuda-sim")(k=np.int32([0, 5]))


def test_metal_runs_64_bit_atomics_in_order_and_says_so():
    counts = under("Atomic", put(text("full(4, i64(0))[k % 4]"), 1, combine="add"))
    subject = graph(counts, k="i32[n]")
    assert (warnings(subject), "in order" in warnings(subject, "metal")[0]) == ([], True)
    agrees(subject, {"n": 700})


@pytest.mark.parametrize(
    "step", ["v * 0.5 + sin(v)", "shift(v, 1, 0) + shift(v, -1, 0)", "v + transpose(v)", "sum(v[:, :, None] * v, 1)"]
)
def test_code_grows_in_step_with_a_chain_of_diamonds(step):
    def lines(depth):
        body = sym("a", "f32[n, n]")
        for _ in range(depth):
            body = text(step, v=body)
        return ikun.compile(graph(body), "cuda").source.count("\n")

    assert lines(30) < 4 * lines(10) + 400


def test_a_chain_deeper_than_the_stack_is_one_kernel():
    body = sym("x")
    for number in range(1500):
        body = op("add" if number % 2 else "mul", body, sym("x"))
    assert len(plan_of(body, **X).launches) == 1


def test_the_verifier_names_the_pass_that_broke_the_program(monkeypatch):
    def strip_loop(program, log):
        return program.with_roots({root: root.args[1] for root in program.roots})

    monkeypatch.setattr("ikun.lowering.pipeline.PASSES", [Pass("careless", "", strip_loop), *PASSES])
    with pytest.raises(MalformedError, match=r"careless.*outside its loop"):
        lower(elaborate(graph("x * 2", **X)).checked(), "cuda", verify=True)


def test_owned_inputs_that_read_one_another_are_overwritten_together():
    speed, place = (under("Ownership", sym(name, "f32[n]"), ownership="Owned") for name in ("speed", "place"))
    faster = text("v - 0.1 * p", v=speed, p=place)
    assert steps({"speed": faster, "place": op("add", place, faster)}) == ["Launch"]
    agrees(graph({"speed": faster, "place": op("add", place, faster)}), {"n": 1031})


def test_the_host_keeps_a_counter_for_itself():
    values, count = reg(sym("x")), reg(0)
    body = loop(
        text("i * i < n", i=op("i64", count)),
        put(values, text("roll(v, 1, 0) + f32(i)", v=values, i=count)),
        put(count, op("add", count, 1)),
    )
    assert "Read" not in steps(op("get_index", body, 0), **X)
    agrees(graph(op("get_index", body, 0), **X), {"n": 50})


def test_a_state_that_takes_anothers_value_takes_its_buffer():
    now, before = reg(sym("x")), reg(text("x * 0"))
    body = op(
        "get_index",
        loop(sym("rounds", "i32"), put(now, text("roll(a, 1, 0) - b", a=now, b=before)), put(before, now)),
        0,
    )
    assert trace(graph(body, **X), n=1 << 20, rounds=50).count("copy") <= 1
    agrees(graph(body, **X), {"n": 99, "rounds": 5})


@pytest.mark.parametrize("device", ["reference", "cuda-sim"])
def test_a_size_that_divides_by_zero_is_zero_on_the_host_too(device):
    kernel = ikun.build(graph("sum(x) + f32(n + m)", x="f32[n // m]", n="i64", m="i64"), on=device)
    with pytest.raises(ikun.RunError, match=r"must have shape \[n // m\], which is \(0,\)"):
        kernel(x=np.ones(3, np.float32), n=3, m=0)


def test_a_kernel_does_not_name_the_nodes_of_every_repeat_in_a_row():
    last = sym("x", "f32[n]")
    for step in range(150):
        state = reg(last)
        last = loop(3, put(state, text(f"u + {step + 2} * shift(u, 1, 0)", u=state)))
    assert max(len(launch.origins) for launch in plan_of(last).launches) < 100
