"""Each parallel shape gets its schedule, is right at awkward sizes, and compiles to the intended machine code."""

from dataclasses import replace

import pytest

import ikun
from ikun.lowering.plan import Allocate
from ikun.model.ir import size_expr
from ikun.runtime import load
from tests.lowering.kit import Ptx, agrees, chosen, graph, inputs_of, schedules, trace
from tests.model.graphs import put, same, text, under

TYPES = {"x": "f32[n]", "y": "f32[n]", "k": "i32[n]", "b": "u8[n]", "a": "f32[r, c]", "h": "f16[r, c]", "g": "f16[c]"}
TYPES |= {"bytes": "u8[r, c]", "query": "u8[c]"}
LARGE = {"n": 1 << 26, "r": 16384, "c": 4096}
SOFTMAX = "map(lambda row: exp(row - amax(row)) / sum(exp(row - amax(row))), a)"
LAST = "lambda l, r: r if r != 0 else l"
PRODUCT = "lambda l, r: sum(l[:, :, None] * r, 1)"
HISTOGRAM = under("Atomic", put(text("full(256, 0)[b]"), 1, combine="add"))
TUNED = {
    "map": "2.5 * x + y",
    "broadcast": "f16(tanh(f32(h) + f32(g)))",
    "whole fold": "dot(x, y)",
    "map beside a fold": {"scaled": "x * 2", "total": "sum(x * 2)"},
    "rows": SOFTMAX,
    "rows with two outputs": {"twice": "h + h", "out": "map(lambda v: v * rsqrt(mean(v * v) + 1) * g, h + h)"},
    "row sums": "map(lambda row: udot(row, query), bytes)",
    "row scans": "map(lambda row: scan(add, 0.0, row), a)",
    "scan": "scan(add, 0.0, x) * y",
    "filter": "filter(lambda v: v > 0, x)",
    "bins": HISTOGRAM,
}


def subject(body):
    return graph(body, **TYPES)


@pytest.mark.parametrize("shape", TUNED)
@pytest.mark.sweep
def test_one_launch_with_wide_loads_and_no_spills(shape):
    tuned = subject(TUNED[shape])
    assert len(trace(tuned, **LARGE)) == 1
    assert not ikun.compile(tuned, "cuda").plan.faults or shape == "rows"
    ptx = Ptx(tuned, **LARGE)
    assert ptx.wide("ld.global") > 0
    assert (ptx.resources.stack, ptx.resources.spill_stores, ptx.count(r"(div|rem)\.[su]64")) == (0, 0, 0)


@pytest.mark.parametrize("shape", ["map", "broadcast", "whole fold", "rows", "scan"])
def test_unaligned_data_takes_another_variant(shape):
    tuned = subject(TUNED[shape])
    assert trace(tuned, aligned=False, **LARGE)[0].endswith("_x1")
    assert not trace(tuned, **LARGE)[0].endswith("_x1")


@pytest.mark.parametrize("shape", TUNED)
def test_past_two_to_the_31_elements_offsets_are_64_bits(shape):
    assert trace(subject(TUNED[shape]), n=1 << 31, r=1 << 19, c=4096)[0].endswith("_i64")


def test_a_row_is_read_once_and_folded_by_shuffles():
    ptx = Ptx(subject(SOFTMAX), **LARGE)
    assert ptx.count("ld.global") == ptx.wide("ld.global") == ptx.wide("st.global") == 4
    assert (ptx.count("ex2"), ptx.count("shfl") > 0) == (16, True)


@pytest.mark.parametrize(("length", "lanes"), [(48, 8), (512, 32), (4096, 256), (16384, 256)])
def test_a_row_has_as_many_lanes_as_it_needs(length, lanes):
    ((name, layout),) = chosen(subject(SOFTMAX), r=9, c=length)
    assert (name, layout.block[0]) == ("row in registers", lanes)


def test_a_scan_stores_only_the_parts_that_are_read():
    step = "lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1])"
    second = subject(f"unzip(scan({step}, (1.0, 0.0), zip(x, y), associative=True))[1]")
    allocated = [step for step in ikun.compile(second, "cuda").plan.steps if isinstance(step, Allocate)]
    assert [step.buffer for step in allocated if step.count == size_expr.Variable("n")] == ["out"]


def test_rows_and_columns_are_folded_in_one_pass():
    both = subject({"across": "sum(a, 1)", "down": "sum(a)"})
    assert ["finish" in entry for entry in trace(both, **LARGE)] == [False, True]
    assert Ptx(both, **LARGE).wide("ld.global") == 4


def test_the_64_bit_variants_are_right(monkeypatch):
    monkeypatch.setattr("ikun.lowering.schedule.codegen.index_narrowing._LIMIT", 0)
    wide = subject({"softmax": SOFTMAX, "down": "argmax(a)", "kept": "filter(lambda v: v > 0, x)", "bins": HISTOGRAM})
    assert all(entry.endswith("_i64") for entry in trace(wide, n=5000, r=40, c=50))
    agrees(wide, {"n": 5000, "r": 40, "c": 50})


@pytest.mark.parametrize("fold", ["sum(x + {})", "sum(a + {})"])
def test_more_folds_than_shared_memory_has_room_for(fold):
    many = subject(
        "\n".join([*(f"t{k} = {fold.format(k)}" for k in range(140)), " + ".join(f"t{k}" for k in range(140))])
    )
    agrees(many, {"n": 70, "r": 40, "c": 3}, devices=["metal-sim"])


def test_a_row_too_long_for_registers_is_streamed():
    assert schedules(subject(SOFTMAX), r=9, c=100_000) == ["streamed row, one pass"]


@pytest.mark.parametrize(
    ("body", "few", "many"), [("sum(a, 1)", (4, 1 << 22), (9999, 4096)), ("sum(a)", (1 << 16, 1024), (9, 1 << 22))]
)
def test_blocks_split_a_fold_only_when_results_are_few(body, few, many):
    assert [chosen(subject(body), r=r, c=c)[0][1].grid[1] > 1 for r, c in (few, many)] == [True, False]


@pytest.mark.parametrize(
    "body",
    [
        {
            "total": "sum(x * y)",
            "twice": "x * 2",
            "where": "argmax(x)",
            "last": f"reduce({LAST}, 9.0, x, associative=True)",
        },
        {"running": f"scan({LAST}, 9, k, associative=True)"},
        {"chain": f"scan({PRODUCT}, [[1, 0], [2, 1]], k[:, None, None] + [[0, 1], [1, 0]], associative=True)"},
        {"kept": "f16(filter(lambda v: v > 1, k))", "sums": "scan(max, 0, k) - k"},
        {"counts": HISTOGRAM, "narrow": under("Atomic", put(text("full(n + 5, u8(250))[b]"), 3, combine="add"))},
    ],
)
def test_whole_array_schedules_at_awkward_sizes(body):
    agrees(subject(body), *({"n": n, "r": 0, "c": 0} for n in (1, 1027, 41001)))


@pytest.mark.parametrize(
    "body",
    [
        {"softmax": SOFTMAX, "top": "argmax(a, 1)"},
        {"rows": f"map(lambda row: reduce({LAST}, 9.0, row, associative=True), a)"},
        {"halves": f"map(lambda row: reduce({LAST}, f16(9), row, associative=True), h)"},
        {"sums": "sum(a)", "where": "argmin(a)", "centred": "a - amax(a)"},
        {"down": "scan(add, 0.0, a)", "along": "map(lambda row: scan(max, 0.0, row) + row, a)"},
        {"across": "sum(a, 1)", "down": "sum(a)"},
        {"across": "amax(a, 1)", "down": "mean(a * a)", "halves": "sum(h)"},
        {"scaled": "a / (sum(a * a, 1) + 1)[:, None]", "down": "sum(a / (sum(a * a, 1) + 1)[:, None])"},
        {"decayed": "scan(lambda s, row: s * 0.5 + row, 0.0, a)"},
        {"ragged": "map(lambda row: sum(row[i64(abs(row[0])) % c:]), a)"},
    ],
)
@pytest.mark.sweep
def test_matrix_schedules_at_awkward_sizes(body):
    agrees(subject(body), *({"n": 0, "r": r, "c": c} for r, c in ((1, 1), (37, 48), (37, 31), (600, 3), (1, 33000))))


def test_a_scan_looks_back_past_tiles_that_have_only_their_own_total():
    """The simulator runs blocks in turn, so each would find its neighbour finished: here only every 41st says so."""
    then = "lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1])"
    states = subject(f"map(lambda s: s[1], scan({then}, (3, 5), zip(k * 2 + 1, k), associative=True))")
    compiled = ikun.compile(states, "cuda")
    finished = "relaxed_store(&tile_states[tile], 2u);"
    assert compiled.source.count(finished) == 1
    slow = replace(compiled, source=compiled.source.replace(finished, f"if (tile % 41 == 0) {finished}"))
    given = inputs_of(states, n=350_001, r=0, c=0)
    same(load(slow, "cuda-sim")(k=given["k"])["out"], ikun.build(states, on="reference")(k=given["k"])["out"])


@pytest.mark.parametrize("row", [2, 3, 4, 6])
@pytest.mark.parametrize("bad", range(4))
def test_every_row_that_a_strip_touches_is_checked(row, bad):
    lookup = graph("table[at]", table=f"f32[m, {row}]", at="i32[r, c]")
    given = inputs_of(lookup, m=5, r=2, c=4)
    given["at"][...] = 0
    given["at"][0, bad] = 1 << 20
    with pytest.raises(ikun.RunError, match="an index is out of range"):
        ikun.build(lookup, on="cuda-sim")(**given)
