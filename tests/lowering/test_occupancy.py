"""No shape of an array leaves most of the device idle, or has a loop run again for each element that reads it."""

import re

import pytest

import ikun
from ikun.emit.bundles import render_bundle
from ikun.model.ir.size_expr import Variable
from tests.lowering.kit import DEVICES, Ptx, agrees, graph, launches, trace
from tests.lowering.work import work_of
from tests.model.graphs import fn, loop, node, put, reg, text, under

TYPES = {"a": "f32[r, c]", "k": "i32[r, c]", "b": "u8[r, c]", "square": "f32[c, c]", "v": "f32[c]"}
LAST = "lambda l, r: r if r != 0 else l"


def subject(body):
    return graph(body, **TYPES)


def for_each_row(rows, target, value=1, combine="add"):
    return node("Map", fn("row", under("Atomic", put(text(target), value, combine=combine))), text(rows))


def repeated(count, start, step):
    state = reg(text(start))
    return loop(count, put(state, text(step, u=state)))


SHAPES = {
    "softmax": "e = exp(a - amax(a, 1)[:, None])\ne / sum(e, 1)[:, None]",
    "three passes": {
        "where": "argmax(abs(k - amin(k, 1)[:, None]), 1)",
        "count": "sum(k * sum(k - amax(k, 1)[:, None], 1)[:, None], 1)",
    },
    "row folds in order": f"map(lambda row: row - reduce({LAST}, 9, row, associative=True), k)",
    "column passes": {"centred": "k - amax(k)", "out": "(k - amin(k)) * sum(k - amin(k)) + i32(argmax(k))"},
    "column variance": "mean((a - mean(a)) ** 2)",
    "row scans": "map(lambda row: scan(add, row[0], row) - row, k)",
    "row scans in order": f"map(lambda row: scan({LAST}, 9, row, associative=True), k)",
    "folds of row scans": {
        "drop": "map(lambda row: amax(scan(max, -9, row) - row) * 2, k)",
        "at": "map(lambda row: argmin(abs(scan(max, -9, row) * row)), k)",
    },
    "folds of two scans": {
        "first": "map(lambda row: sum(scan(add, 0, row)), k)",
        "second": f"map(lambda row: sum(scan({LAST}, 9, row, associative=True)), k)",
    },
    "fold of a scan in order": f"map(lambda row: sum(scan({LAST}, 9, row, associative=True) * row) + row[0], k)",
    "shifted row scans": "map(lambda row: (lambda s: s - roll(s, 3, 0))(scan(add, 0, row)), k)",
    "shifted column scans": "s = scan(max, 0, k)\ns + shift(s, -1, 0)",
    "column scans": "scan(add, 1, k) * k",
    "column scans in order": f"transpose(map(lambda column: scan({LAST}, 9, column, associative=True), transpose(k)))",
    "row histograms": for_each_row("b", "full(256, 0)[row]"),
}


@pytest.mark.parametrize(("r", "c"), [(1 << 14, 1 << 12), (4, 1 << 24), (1 << 24, 4), (1 << 20, 64), (64, 1 << 20)])
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("target", ["cuda", "metal"])
@pytest.mark.sweep
def test_large_arrays_of_any_shape_fill_the_device(target, shape, r, c):
    found = launches(subject(SHAPES[shape]), target=target, r=r, c=c)
    reading = [
        each for each in found if {"a", "k", "b"} & set(each.buffers) and not re.search("offsets|finish", each.entry)
    ]
    assert min(each.threads for each in reading) >= 1 << 16


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.sweep
def test_few_long_rows_and_few_long_columns(shape):
    sizes = [{"r": 3, "c": 150_004}, {"r": 2, "c": 140_001}, {"r": 40_001, "c": 3}, {"r": 300, "c": 12}]
    agrees(subject(SHAPES[shape]), *sizes, {"r": 1, "c": 1}, {"r": 33, "c": 70})


def test_a_split_row_takes_a_launch_for_its_folds_and_one_to_write():
    assert len(trace(subject(SHAPES["softmax"]), r=3, c=150_004)) == 2
    assert len(trace(subject(SHAPES["softmax"]), r=3000, c=150_004)) == 1


@pytest.mark.parametrize("element", ["f32", "f16"])
def test_short_columns_are_read_once(element):
    channels = graph("e = exp(x - amax(x, 1)[:, None])\ne / sum(e, 1)[:, None]", x=f"{element}[b, c, n]")
    assert [len(trace(channels, b=16, c=c, n=1 << 16)) for c in (21, 768, 5000)] == [1, 1, 1]
    ptx = Ptx(channels, b=16, c=21, n=1 << 16)
    assert ptx.resources.stack == 0
    assert ptx.text.rindex("ld.global") < ptx.text.index("max.")
    sizes = [{"b": 2, "c": c, "n": n} for c, n in ((21, 50), (1, 16), (700, 17), (1100, 16), (40, 3))]
    agrees(channels, *sizes, devices=[*DEVICES, "cpu"])


def test_a_row_scan_that_is_only_folded_is_not_stored():
    (only,) = launches(subject(SHAPES["folds of row scans"]), r=1 << 16, c=192)
    assert set(only.buffers) == {"k", "drop", "at"}


def test_a_group_of_lanes_scans_a_short_row():
    (only,) = launches(subject(SHAPES["row scans"]), r=1 << 20, c=8)
    assert only.threads == 2 << 20


@pytest.mark.parametrize(
    "body",
    [
        for_each_row("k", "row[abs(row) % i32(c)]", text("row"), "max"),
        node("Map", fn("row", put(text("row[c - 1]"), text("sum(row)"))), text("k")),
        node("Map", fn("plane", for_each_row("plane", "full(5, i16(1))[abs(row)]")), text("k[:, None] * [[1], [-1]]")),
    ],
)
def test_a_scatter_for_each_row_is_one_scatter(body):
    assert render_bundle(subject(body), "mlx")
    assert "takes rows in turn" not in ikun.compile(subject(body), "cuda").source
    agrees(subject(body), {"r": 5, "c": 3000}, {"r": 70, "c": 3}, {"r": 0, "c": 3})


@pytest.mark.parametrize(
    "body",
    [
        repeated(3, "a", "w = u - amax(u, 1)[:, None]\nw - amin(w)"),
        repeated(2, "v", "w = map(lambda row: dot(row, u), square)\nw - amax(w)"),
        "reduce(lambda u, row: (lambda w: w - amax(w))(sum(square * min(u, row), 1)), v, a[0:2])",
        repeated(2, "a", "map(lambda row: scan(max, 0.0, row), u) - amin(u)"),
    ],
)
def test_a_round_of_a_loop_runs_each_inner_loop_once(body):
    size, rounds = 2048, subject(body)
    for target in ("cuda", "cpu"):
        lowered = ikun.compile(rounds, target).lowering.result
        cost = work_of(lowered, {Variable("r"): size, Variable("c"): size})
        assert cost.operations < 200 * size * size
    assert max(each.threads for each in launches(rounds, r=size, c=size)) >= 1 << 16
    agrees(rounds, {"r": 9, "c": 40}, {"r": 2, "c": 1}, devices=[*DEVICES, "cpu"])


def until_small(start):
    state = reg(text(start))
    return loop(text("amax(u) > 1", u=state), put(state, text("roll(u, 1, 0) / 2", u=state)))


@pytest.mark.parametrize(
    "each_row",
    [
        repeated(3, "row", "(shift(u, 1, 0) + u + shift(u, -1, 0)) / 4"),
        repeated(2, "row", "w = map(lambda line: dot(line, u), square)\nw - amax(w)"),
        until_small("abs(row)"),
        text("scan(lambda u, e: roll(u, 1, 0) * e, row, v[0:2])"),
        text("sum(reduce(lambda u, e: u - amin(u) * e, row, v[0:2]))"),
    ],
)
def test_a_loop_over_arrays_for_each_row_is_one_loop(each_row):
    rows = subject(node("Map", fn("row", each_row), text("a")))
    assert "takes rows in turn" not in ikun.compile(rows, "cuda").source
    agrees(rows, {"r": 9, "c": 40}, {"r": 1, "c": 2}, {"r": 0, "c": 3}, devices=[*DEVICES, "cpu"])


def test_a_task_runs_the_inner_loops_of_its_own_rounds_once():
    step = "w = u - amax(u, 1)[:, None]\nw - amin(w)"
    planes = graph(node("Map", fn("plane", repeated(2, "plane", step)), text("x")), x="f32[b, r, c]")
    sizes = {Variable("b"): 8, Variable("r"): 512, Variable("c"): 512}
    assert work_of(ikun.compile(planes, "cpu").lowering.result, sizes).operations < 200 * 8 * 512 * 512
    agrees(planes, {"b": 3, "r": 9, "c": 20}, devices=[*DEVICES, "cpu"])


@pytest.mark.parametrize("fold", ["sum", "argmin"])
def test_folds_of_a_product_with_few_rows_are_split(fold):
    nearest = graph(f"map(lambda p: {fold}(sum((q - p) ** 2, 1)), k)", k="i32[r, c]", q="i32[m, c]")
    assert launches(nearest, r=64, m=1 << 20, c=64)[0].threads >= 1 << 15
    agrees(nearest, {"r": 70, "m": 333, "c": 12}, {"r": 17, "m": 20, "c": 3})


def test_a_column_fold_that_is_repeated_as_rows_is_a_plain_map():
    assert launches(subject("full(r, sum(a))"), r=4, c=1 << 22)[-1].threads >= 1 << 16


def test_sizes_that_are_quotients_keep_offsets_in_32_bits():
    groups = subject("y = reshape(a, r, c // 64, 64)\ny - amax(y, 2)[:, :, None]")
    assert not trace(groups, r=1 << 14, c=1 << 12)[0].endswith("i64")
    assert trace(groups, r=1 << 19, c=1 << 12)[0].endswith("i64")


def threshold():
    level = reg(text("f32(-5)"))
    return text("max(row - t, 0.0)", t=loop(3, put(level, text("t + f32(sum(row > t) > 1)", t=level))))


@pytest.mark.parametrize(
    "body",
    [
        node("Map", fn("row", threshold()), text("a")),
        "map(lambda row: map(lambda v: v / amax(row[k[0] % 5]) if v > 0 else 0.0, row), a)",
        "map(lambda row, at: row - dot(row, a[at[0]]) if at[0] >= 0 and at[1] > 0 else row, a, k)",
        "map(lambda row, at: map(lambda e: e - amax(row[0:at[0]]) if at[0] > 0 and e > 0 else e, row), a, k)",
        "y = a[abs(k[:, 0]) % i32(r)]\ntabulate(lambda i: y[i] - sum(y) if k[i, 0] > 0 else y[i], r)",
        "tabulate(lambda i, j: a[i, j] - sum(a[k[j, 0]]) if k[j, 0] >= 0 and k[i, 0] > 1 else 0.0, r, min(r, c))",
    ],
)
@pytest.mark.sweep
def test_a_fold_that_many_elements_use_is_not_run_for_each(body):
    cost = work_of(ikun.compile(subject(body), "cuda").lowering.result, {Variable(n): 2048 for n in "rc"})
    assert cost.operations < 200 * 2048 * 2048
    agrees(subject(body), {"r": 9, "c": 40}, {"r": 70, "c": 33}, devices=[*DEVICES, "cpu"])


def test_a_product_over_two_axes_is_tiled():
    pairs = graph("sum(sum(x[:, None] * x, 3), 2)", x="i32[n, p, q]")
    assert "tiled" in trace(pairs, n=1024, p=32, q=33)[0]
    agrees(pairs, {"n": 20, "p": 5, "q": 7}, {"n": 17, "p": 3, "q": 0}, {"n": 16, "p": 40, "q": 12})


def test_a_product_with_few_results_splits_its_fold():
    gram = subject("1 + sum(k[:, :, None] * k[:, None, :])")
    tiled, _ = launches(gram, r=1 << 20, c=64)
    assert "tiled" in tiled.entry and tiled.threads >= 1 << 15
    assert len(trace(gram, r=3001, c=17)) == 2
    agrees(gram, {"r": 3001, "c": 17}, {"r": 1000, "c": 68}, {"r": 3, "c": 20})


def test_a_window_of_any_size_stores_nothing_between_its_folds():
    window = "tabulate(lambda i, j: sum(sum(tabulate(lambda p, q: a[i + p, j + q], n, n))), r - n + 1, c - n + 1)"
    sums = graph(window, a="f32[r, c]", n="i64")
    assert len(trace(sums, r=4096, c=4096, n=5)) == 1
    agrees(sums, {"r": 30, "c": 21, "n": 5})


def test_tiny_ragged_rows_have_a_thread_each():
    ragged = graph("tabulate(lambda i: sum(x[i * n // m:(i + 1) * n // m]), m)", x="i32[n]", m="i64")
    threads = [launches(ragged, n=1 << 24, m=m)[0].threads // m for m in (1 << 22, 1 << 16)]
    assert threads == [1, 32]
    agrees(ragged, {"n": 500, "m": 130}, {"n": 5000, "m": 13})


@pytest.mark.parametrize("shape", ["three passes", "column passes", "row scans", "column scans", "row histograms"])
def test_the_64_bit_variants_of_split_schedules_are_right(monkeypatch, shape):
    monkeypatch.setattr("ikun.lowering.schedule.codegen.index_narrowing._LIMIT", 0)
    wide = subject(SHAPES[shape])
    assert all(entry.endswith("_i64") for entry in trace(wide, r=2, c=140_001))
    agrees(wide, {"r": 2, "c": 140_001}, {"r": 40_001, "c": 3}, devices=["cuda-sim"])
