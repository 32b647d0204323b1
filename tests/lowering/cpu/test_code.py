"""What makes the C++ fast, held without a clock: its loops vectorise, and its tasks suit the work."""

import re

import pytest

from ikun import compile
from ikun.lowering import plan
from ikun.model.ir import size_expr
from ikun.runtime import toolchain
from tests.lowering.cpu.forms import FORMS
from tests.lowering.kit import agrees, graph, trace, warnings
from tests.model.graphs import node, text


def tasks(subject, **sizes):
    """The number of tasks of each launch that has any."""
    values, found = {size_expr.Variable(name): size for name, size in sizes.items()}, []
    for step in compile(subject, "cpu").plan.steps:
        if isinstance(step, plan.Let):
            values[step.variable] = size_expr.evaluate(step.value, values)
        elif isinstance(step, plan.Launch):
            found.append(size_expr.evaluate(step.variants[0].grid[0], values))
    return [count for count in found if count]


@pytest.mark.parametrize("name", [name for name, form in FORMS.items() if form.vectorises])
@pytest.mark.sweep
def test_the_loop_that_does_the_work_vectorises(name):
    """Clang's output has packed instructions from the source's most deeply nested line that reads memory."""
    source = compile(FORMS[name].graph, "cpu").source
    flags = ("-x", "c++", "-march=x86-64-v4", "-O3", "-fno-math-errno", "-fno-trapping-math", "-gline-tables-only")
    assembly = toolchain.clang(*flags, "-S", "-o", "-", text=source, triple="x86_64-linux-gnu")
    packed, line = set(), 0
    for instruction in assembly.splitlines():
        if found := re.match(r"\s*\.loc\s+\d+ (\d+)", instruction):
            line = int(found[1])
        elif re.search(r"%[yz]mm", instruction):
            packed.add(line)
    # Edges, partial results and the second half of a scan are meant to be scalar.
    meant = re.sub(
        r"(?ms)^( +)#pragma clang loop vectorize\(disable\).*?^\1}", lambda m: "\n" * m[0].count("\n"), source
    )
    reads = {at: text for at, text in enumerate(meant.splitlines(), 1) if re.search(r"[=+(].*\w\[.*\]", text)}
    reads = {at: text for at, text in reads.items() if "partial_" not in text}
    depth = {at: len(text) - len(text.lstrip()) for at, text in reads.items()}
    assert any(depth[at] >= max(depth.values()) - 4 for at in packed & reads.keys())


@pytest.mark.parametrize(
    "name", ["flat", "whole folds", "row passes", "column folds", "scan", "claimed scan", "filter"]
)
def test_small_inputs_take_one_task_and_large_ones_many(name):
    assert tasks(FORMS[name].graph, n=1000, h=30, w=30) == [1]
    assert min(tasks(FORMS[name].graph, n=1 << 24, h=4096, w=4096)) >= 32


def test_costly_elements_are_shared_out_sooner():
    cheap, costly = (graph(body, x="f32[n]") for body in ("x + 1", "map(lambda v: sum(sin(x * v)), x)"))
    assert tasks(cheap, n=2000) == [1]
    assert tasks(costly, n=2000)[0] > 8


def test_small_rounds_of_a_repeat_take_no_launches():
    subject = FORMS["array repeat"].graph
    assert len(trace(subject, target="cpu", h=20, w=20, limit=50)) < 5
    assert len(trace(subject, target="cpu", h=2000, w=2000, limit=50)) > 50


def test_no_shape_starves_the_threads():
    for name, h, w in (("clamped", 1, 1 << 24), ("clamped", 1 << 24, 1), ("column folds", 1 << 22, 3)):
        assert min(tasks(FORMS[name].graph, h=h, w=w)) >= 32


def test_an_interior_has_no_clamp_and_no_division():
    source = compile(FORMS["wrapped"].graph, "cpu").source
    interior = re.search(r"(?s)for \(i64 (\w+) = inner_start;.*?}", source)
    assert not re.search(rf"(%|min|max|mod)[^\n;]*\b{interior[1]}\b ?[-+,)]|\b{interior[1]} [-+] \d+\) %", interior[0])
    assert "floor" in source.partition(interior[0])[2]


def test_outputs_of_the_same_rows_share_a_kernel_and_its_folds():
    outputs = {"plain": "x + 1", "highest": "amax(x, 1, True)", "scaled": "x / amax(x, 1)[:, None]"}
    subject = graph(outputs, x="f32[h, w]")
    source = compile(subject, "cpu").source
    assert source.count('extern "C"') == source.count("Floats are compared") == 1
    agrees(subject, {"h": 5, "w": 70}, devices=["cpu"])


@pytest.mark.parametrize(
    "outputs",
    [{"plain": "x + 1", "scaled": "x - amax(x, 1, True)"}, "sum(x[..., None] ** f32(arange(3)), 2) - amax(x, 1, True)"],
)
def test_no_two_tasks_fold_the_same_row(outputs):
    assert tasks(graph(outputs, x="f32[h, w]"), h=2, w=1 << 22) == [2]


def test_a_filter_stores_no_positions():
    scratch = [b.name for b in compile(FORMS["filter"].graph, "cpu").plan.buffers.values() if b.role == "scratch"]
    assert sorted(scratch) == ["kept", "run_count"]


WISHES = [
    ("x + 1", "Vectorized", {"width": 8}, r"vectorize_width\(8\)"),
    ("x + 1", "Unrolled", {"factor": 2}, r"interleave_count\(2\)"),
    ("x + 1", "Unrolled", {"factor": 3}, r"unroll 3"),
    ("x + 1", "Tiled", {"size": 24}, r"\+= 24"),
    ("sum(x, 1)", "Tiled", {"size": 24}, r"\+= 24"),
    ("argmax(x, 1)", "Tiled", {"size": 24}, r"keys\[24\]"),
    ("sum(x, 1)", "Vectorized", {"width": 4}, r"vectorize_width\(4\)"),
    ("sum(x)", "Tiled", {"size": 24}, r"\[24\]"),
    ("transpose(x)", "Tiled", {"size": 24}, r"\[576\]"),
    ("sum(x[:, None] * x, 2)", "Tiled", {"size": 24}, r"tiles of 24 by"),
]


@pytest.mark.parametrize(("body", "kind", "setting", "shown"), WISHES)
def test_a_hint_shows_in_the_code(body, kind, setting, shown):
    subject = graph(node(kind, text(body), **setting), x="f32[h, w]")
    assert re.search(shown, compile(subject, "cpu").source)
    assert not warnings(subject, "cpu")
    agrees(subject, {"h": 53, "w": 101}, devices=["cpu"])


def test_a_hint_that_cannot_be_granted_is_warned_of():
    subject = graph(node("Vectorized", text("scan(add, 0, x)"), width=3), x="i32[n]")
    assert "cannot be vectorized by 3" in warnings(subject, "cpu")[0]
