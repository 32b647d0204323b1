"""Kernels that nobody tuned for are within an error bound on real floats, and move little more than their arrays."""

import numpy as np
import pytest

import ikun
from ikun.lowering.plan import Read, Release, flatten
from ikun.model.ir.size_expr import Variable
from tests.accuracy import assert_accurate, random_inputs
from tests.lowering.kit import DEVICES, Ptx, agrees, graph, launches, schedules
from tests.lowering.work import work_of
from tests.model.graphs import node, text

TYPES = {"x": "f32[b, s, c]", "dy": "f32[b, s, c]", "g": "f32[c]", "a": "f32[s, c]", "v": "f32[s]", "h": "f16[s, c]"}
TYPES |= {"keep": "bool[c]", "w": "f32[c, s]", "at": "i32[s]"}
NORMED = "z = x - mean(x, 2, keepdims=True)\nr = rsqrt(mean(z * z, 2, keepdims=True) + 1e-5)\n"
KERNELS = {
    "middle axis": {"soft": "softmax(x, 1)", "unit": "x / sum(abs(x), 1, keepdims=True)"},
    "two axes": {"out": "(x - mean(x, (1, 2), keepdims=True)) / std(x, (1, 2), keepdims=True)"},
    "folds of folds": {"lse": "log(sum(exp(a - amax(a, 1, keepdims=True)), 1)) + amax(a, 1)", "spread": "var(a, 1)"},
    "masked": {"out": "softmax(where(keep, a, -1e4), 1)"},
    "blocks": {"out": "z = reshape(a, s, c // 4, 4)\nreshape(z / amax(abs(z), 2, keepdims=True), s, c)"},
    "turned after a norm": {"out": "u = a / sum(abs(a), 1, keepdims=True)\nu * g + flip(u, 1) - roll(u, 2, 1)"},
    "halves": {"out": "h[:, : c // 2] * tanh(h[:, c // 2 :])"},
    "pairs": {"out": "tabulate(lambda i, j: a[i, j ^ 1] * g[j] + a[i, j], s, c)"},
    "windows": {"out": "tabulate(lambda i, j: amax(a[2 * i : 2 * i + 3, 2 * j : 2 * j + 3]), s // 2 - 1, c // 2 - 1)"},
    "reversed scan": {"out": "flip(cumsum(flip(a, 1), 1), 1) * g", "whole": "flip(cumsum(flip(v))) + v"},
    "norm backward": {
        "dx": NORMED + "t = dy * g\nr * (t - mean(t, 2, keepdims=True) - z * r * r * mean(t * z, 2, keepdims=True))",
        "dg": NORMED + "sum(dy * z * r, (0, 1))",
    },
}
OF_BATCHES = ("middle axis", "two axes", "norm backward")
LARGE = {"b": 64, "s": 512, "c": 1024}


def subject(outputs):
    return graph(outputs, **TYPES)


def work(outputs):
    lowered = ikun.compile(subject(outputs), "cuda").lowering.result
    return work_of(lowered, {Variable(name): size for name, size in LARGE.items()})


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.sweep
def test_real_floats_are_within_the_bound(kernel):
    sizes = [{"b": 2, "s": 7, "c": 12}, {"b": 1, "s": 38, "c": 132}]
    assert_accurate(subject(KERNELS[kernel]), *sizes, devices=DEVICES)


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_plan_moves_each_array_about_once_with_few_operations(kernel):
    cost, given = work(KERNELS[kernel]), 4 * LARGE["s"] * LARGE["c"] * (LARGE["b"] if kernel in OF_BATCHES else 1)
    assert given / 2 <= cost.bytes <= (4.1 if kernel == "two axes" else 3.2) * given
    assert given / 4 <= cost.operations + cost.addressing <= 20 * given


def test_a_row_too_long_for_registers_is_folded_in_one_pass():
    folds = subject(KERNELS["folds of folds"])
    assert schedules(folds, s=3, c=1 << 22) == ["streamed row, one pass"]
    a = np.random.default_rng(0).standard_normal((2, 70_003)).astype("f4") + np.float32([[300], [-2]])
    a[1, :40_000] = -np.inf
    assert_accurate(subject({"lse": KERNELS["folds of folds"]["lse"]}), {"s": 2, "c": 70_003, "a": a}, devices=DEVICES)
    assert_accurate(subject({"spread": "var(a, 1)"}), {"s": 1, "c": 70_003, "a": a[:1]}, devices=DEVICES)


def test_more_leading_axes_cost_no_more_launches():
    flat = {
        name: body.replace(", 2, keep", ", 1, keep").replace("(0, 1)", "0")
        for name, body in KERNELS["norm backward"].items()
    }
    two = graph(flat, x="f32[s, c]", dy="f32[s, c]", g="f32[c]")
    assert len(launches(subject(KERNELS["norm backward"]), **LARGE)) == len(launches(two, **LARGE)) == 2


def test_a_bias_gradient_goes_with_the_norms_own():
    both = subject(KERNELS["norm backward"] | {"db": "sum(dy, (0, 1))"})
    assert len(launches(both, **LARGE)) == 2
    assert_accurate(both, {"b": 2, "s": 19, "c": 36}, devices=["cuda-sim"])


def test_an_exclusive_scan_is_not_stored():
    shifted = subject({"out": "map(lambda row: concat(full(1, 0.0), cumsum(row)[:-1]), a)"})
    assert len(launches(shifted, **LARGE)) == 1
    agrees(shifted, {"s": 3, "c": 1}, {"s": 2, "c": 133})


def test_updates_of_one_element_that_follow_one_another_are_one_atomic():
    update = node("StateUpdate", text("g[at]"), text("v"), combine="add")
    segments = subject({"out": node("WithConstraint", update, node("AtomicConstraint"))})
    assert schedules(segments, s=1 << 20, c=1 << 20) == ["joined updates"]
    for count in (5, 4099):
        at = np.sort(np.random.default_rng(0).integers(0, 20_000, count, np.int32)) // 50 * 50
        assert_accurate(segments, {"s": count, "c": 20_000, "at": at}, devices=DEVICES)


def test_ragged_bags_of_rows_are_read_in_vectors():
    bags = graph("tabulate(lambda i: sum(f32(h[at[ends[i] : ends[i + 1]]])), b - 1)", ends="i32[b]", **TYPES)
    assert Ptx(bags, b=1 << 16, s=1 << 20, c=128).wide("ld.global") > 0
    ends = np.int32([0, 0, 3, 4, 9])
    assert_accurate(bags, *({"b": 5, "s": 9, "c": c, "ends": ends} for c in (16, 5)), devices=DEVICES)
    with pytest.raises(ikun.RunError, match="out of range"):
        ikun.build(bags, on="cuda-sim")(**random_inputs(bags, b=5, s=9, c=16, ends=ends[::-1]))


def test_the_host_divides_a_size_by_a_number_that_the_caller_gives():
    pooled = graph("tabulate(lambda i: x[i], n // k)", x="f32[n]", k="i64")
    assert not any(isinstance(step, Read) for step in flatten(ikun.compile(pooled, "cuda").plan.steps))
    agrees(pooled, {"n": 9, "k": 2}, {"n": 0, "k": -3})
    for k, message in ((0, "zero"), (-2, "negative")):
        with pytest.raises(ikun.RunError, match=message):
            ikun.build(pooled, on="cuda-sim")(x=np.ones(9, "f4"), k=k)


def test_a_short_row_skips_the_registers_that_it_does_not_fill():
    source = ikun.compile(subject({"out": "softmax(a)"}), "cuda", sizes={"s": 4096, "c": 197}).source
    assert source.count("if (j >= 197) break;") == 4


def test_a_product_that_is_an_output_and_summed_is_computed_once():
    assert work({"product": "a @ w", "total": "sum(a @ w, 1)"}).operations < 1.2 * work({"product": "a @ w"}).operations


def test_a_hint_does_not_cost_a_product_its_tiles():
    hinted = subject({"out": node("Unrolled", text("sum(a @ w, 1)"), factor=4)})
    assert schedules(hinted, **LARGE) == ["folded product"]


@pytest.mark.parametrize("divisor", [1, 2, 3, 7, 641, 4096])
def test_indices_are_divided_exactly(divisor):
    places = graph("tabulate(lambda i: i32(i // c) * 10000 + i32(i % c) + at[0], s) + i32(len(g))", **TYPES)
    agrees(places, {"s": 9001, "c": divisor})


@pytest.mark.parametrize(
    "body",
    [
        "kept = filter(lambda i: reduce(lambda p, q: p * q + 1, sum(v[i64(i) : i64(i) + 2]), g) > 0, at)\n"
        "sum(kept) * i32(len(kept))",
        "tabulate(lambda i: sum(v[i64(at[i]) : i64(at[i]) + i64(at[0])]), s)",
    ],
)
def test_a_loop_behind_a_check_never_runs_before_it(body):
    checked = subject({"out": body})
    given = random_inputs(checked, s=5, c=3, at=np.int32([2, 0, 1, 4, 0]))
    with pytest.raises(ikun.RunError, match="out of range"):
        ikun.build(checked, on="cuda-sim")(**given)


def test_a_row_that_is_skipped_may_be_at_any_index():
    picked = "map(lambda k: sum(f32(h[k])) if 0 <= k < s else 0.0, i64(at)) * f32(iota(4))[:, None]"
    agrees(subject({"out": picked}), {"s": 9, "c": 259}, devices=["metal-sim"])


def test_bit_fields_become_the_right_floats():
    field = "(words[i, j // {0}] >> {1}(j % {0} * {2}) & {3})".format
    fields = {
        "ternary": f"f32{field(16, 'u32', 2, 3)} - 1",
        "nibbles": f"f32(i32{field(8, 'u32', 4, 15)} - 8)",
        "signed": f"f32{field(4, 'i32', 8, 255).replace('words', 'i32(words)')} + 3",
        "wrapping": f"f32({field(8, 'u32', 4, 15)} - 8)",
    }
    unpacked = graph({name: f"tabulate(lambda i, j: {f}, s, 4 * c)" for name, f in fields.items()}, words="u32[s, c]")
    assert ikun.compile(unpacked, "cuda").source.count("unpack_field(words") >= 2
    words = np.random.default_rng(0).integers(0, 1 << 32, (9, 16), np.uint32)
    wanted = ikun.build(unpacked, on="reference")(words=words)
    for device in DEVICES:
        got = ikun.build(unpacked, on=device)(words=words)
        assert all(np.array_equal(got[name], wanted[name]) for name in fields)


def test_a_shift_that_the_caller_gives_may_be_negative():
    shifted = graph("tabulate(lambda j: x[j + 8 + k], n - 8)", x="f32[n]", k="i64")
    agrees(shifted, *({"n": 64, "k": k} for k in (-3, -4, 0)))


def test_a_load_in_both_arms_is_made_in_both():
    alike = graph("a if at[i64(u32(0) % u32(s))] > 9 else a", a="f32[c, c]", at="i32[s]")
    agrees(alike, {"s": 3, "c": 8})


def test_two_outputs_may_be_one_map_of_a_sort():
    ordered = text("v[argsort(v)]")
    agrees(subject({"first": ordered, "second": ordered}), {"s": 7}, devices=["cuda-sim", "cpu"])


def test_a_size_may_be_the_remainder_of_a_sum_that_wraps():
    for device in DEVICES:
        kernel = ikun.build(graph("iota((k + 7) % 40)", k="i64"), on=device)
        assert len(kernel(k=2**63 - 1)["out"]) == (6 - 2**63) % 40


def test_nested_resource_contexts_release_a_buffer_once():
    def scoped(body):
        return node("WithContext", node("ResourceContext"), body)

    nested = subject(scoped(scoped(text("v * total", total=scoped(text("sum(v)"))))))
    releases = [step.buffer for step in ikun.compile(nested, "cuda").plan.steps if isinstance(step, Release)]
    assert releases and len(releases) == len(set(releases))


def test_folds_of_scans_and_of_repeated_rows():
    repeated = "reshape(tabulate(lambda i: a > 0, b), b * s, c)"
    outputs = {"least": "cumsum(a, 0).min(axis=(0, 1))", "all": f"all(tabulate(lambda i: {repeated}, 3), 2)"}
    agrees(subject(outputs), {"b": 2, "s": 5, "c": 40}, devices=["cuda-sim"])


BESIDE = {
    "columns": {"y": "a * g", "total": "sum(a * g, 0)"},
    "two leading axes": {"y": "f16(x * dy)", "total": "sum(x * dy, (0, 1))"},
    "the middle axis": {"y": "x + 1", "total": "sum(x, 1)"},
    "both outer axes": {"y": "x * dy", "total": "sum(x, (0, 2))"},
    "rows": {"y": "a * 2", "place": "argmax(a, 1)"},
}


@pytest.mark.parametrize("kernel", BESIDE)
@pytest.mark.sweep
def test_a_map_is_written_in_the_pass_of_a_fold_that_reads_the_same(kernel):
    assert len(schedules(subject(BESIDE[kernel]), b=64, s=4096, c=1024)) == 1
    agrees(subject(BESIDE[kernel]), {"b": 2, "s": 301, "c": 12}, {"b": 3, "s": 5, "c": 133}, {"b": 0, "s": 0, "c": 3})


@pytest.mark.parametrize("text", ["log_softmax(a)[arange(s), at]", "take_along_axis(softmax(a), at[:, None], 1)"])
def test_one_element_of_each_row_is_taken_without_storing_the_rows(text):
    assert work({"out": text}).bytes < 1.1 * 4 * LARGE["s"] * LARGE["c"]
    assert_accurate(subject({"out": text}), {"s": 3, "c": 70, "at": np.int32([69, 0, 7])}, devices=DEVICES)


def test_a_softmax_divides_once_for_each_row_and_other_quotients_stay_exact():
    assert "normaliser = 1.0f /" in ikun.compile(subject({"out": "softmax(a)"}), "cuda").source
    assert "1.0f /" not in ikun.compile(subject({"out": "exp(a) / sum(exp(a - 1), 1, keepdims=True)"}), "cuda").source


def test_gathered_vectors_of_three_are_folded_with_no_wait_before_the_last():
    springs = "d = p[near] - p[:, None]\n(d / sqrt(1 + (d * d).sum(-1, keepdims=True))).sum(1)"
    springs = graph(springs, p="f32[s, 3]", near="i32[s, c]")
    assert not any(isinstance(step, Read) for step in flatten(ikun.compile(springs, "cuda").lowering.result.plan.steps))
    near = np.arange(9 * 20, dtype=np.int32).reshape(9, 20) % 9
    assert_accurate(springs, {"s": 9, "c": 20, "near": near}, devices=DEVICES)


def test_a_few_results_for_each_row_leave_it_in_registers():
    blend = graph("(softmax(a)[..., None] * colours).sum(1)", colours="f32[s, c, 3]", **TYPES)
    assert schedules(blend, s=1 << 18, c=96) == ["row in registers"]
    assert_accurate(blend, {"s": 5, "c": 96}, {"s": 3, "c": 7}, {"s": 1, "c": 40_000}, devices=DEVICES)


def test_ragged_folds_of_folds_share_their_rows_among_lanes():
    ragged = graph("tabulate(lambda i: logsumexp(v[ends[i] : ends[i + 1]]), b - 1)", ends="i32[b]", **TYPES)
    assert schedules(ragged, b=1 << 18, s=1 << 25) == ["streamed row"]
    ends = np.int32([0, 1, 140, 143, 200])
    assert_accurate(ragged, {"b": 5, "s": 200, "ends": ends}, devices=DEVICES)
    for wrong in ([0, 1, 1, 2, 3], [0, 1, 2, 3, 201]):
        with pytest.raises(ikun.RunError):
            ikun.build(ragged, on="cuda-sim")(**random_inputs(ragged, b=5, s=200, ends=np.int32(wrong)))


def test_moments_over_three_axes_take_one_pass():
    groups = graph("d = u - u.mean((1, 2, 4), keepdims=True)\n(d * d).mean((1, 2, 4))", u="f32[b, s, t, k, c]")
    assert schedules(groups, b=64, s=64, t=64, k=32, c=40) == ["streamed row, one pass"]
    assert_accurate(groups, {"b": 1, "s": 11, "t": 10, "k": 2, "c": 12}, devices=DEVICES)


@pytest.mark.parametrize("fold", ["np.max(a)", "sum(a, 0)"])
def test_a_transpose_keeps_its_tile_beside_a_fold(fold):
    assert "transpose" in schedules(subject({"turned": "a.T", "folded": fold}), s=4096, c=4096)


ADDED = "t = x + dy\nd = t - t.mean(-1, keepdims=True)\nr = rsqrt((d * d).mean(-1, keepdims=True) + 1)\n"
SOFT = "p = softmax(x.reshape(b, s * c)).reshape(b, s, c)\n"
ONE_KERNEL = {
    "a norm, its sum and its scale": {"y": ADDED + "d * r", "t": ADDED + "t", "r": ADDED + "r[..., 0]"},
    "folds of a reshaped softmax": {"out": SOFT + "np.stack([(p * g).sum((1, 2)), (p * v[:, None]).sum((1, 2))], -1)"},
    "listed folds that may fail": {"out": "np.stack([x[:, at].sum(2), x[:, at].max(2)], -1)"},
    "a column scan from the end": {"out": "flip(cumsum(flip(x, 1), 1), 1) * dy"},
}


@pytest.mark.parametrize("kernel", ONE_KERNEL)
@pytest.mark.sweep
def test_it_is_one_kernel(kernel):
    assert len(schedules(subject(ONE_KERNEL[kernel]), b=4096, s=32, c=256)) == 1
    sizes = {"b": 2, "s": 3, "c": 44, "at": np.int32([2, 0, 0])}
    assert_accurate(subject(ONE_KERNEL[kernel]), sizes, devices=DEVICES)


def test_inner_folds_that_may_fail_share_a_kernel():
    pairs = graph("u = a[near]\n(u.sum(1) ** 2 - (u * u).sum(1)).sum(1)", near="i32[b, k]", **TYPES)
    assert len(schedules(pairs, b=1 << 16, k=40, s=1 << 20, c=64)) == 2
    far = np.full((2, 3), 5, np.int32)
    assert_accurate(pairs, {"b": 2, "k": 3, "s": 6, "c": 20, "near": far}, devices=DEVICES)
    # With no column nothing is read, and so no index is out of range.
    assert not ikun.build(pairs, on="cuda-sim")(**random_inputs(pairs, b=2, k=3, s=1, c=0, near=far))["out"].any()


def test_column_folds_of_unlike_lengths_are_not_read_along_rows():
    scales = graph("amax(abs(x), (0, 1)) / amax(abs(u), 0)", u="f32[t, c]", **TYPES)
    assert "streamed row" not in schedules(scales, b=16, s=1024, t=9000, c=4096)


@pytest.mark.parametrize(
    "text",
    ["p - p.mean(1, keepdims=True)", "(p[0] * v[:, None]).sum(0)", "p.var(1)", "d = p[0] - p[0].mean(0)\nd.T @ d"],
)
@pytest.mark.sweep
def test_the_fields_of_a_short_row_are_folded_side_by_side(text):
    points = graph(text, p="f32[b, s, 3]", **TYPES)
    stages = ikun.compile(points, "cuda").lowering.stages
    assert "fold short axis together" in {firing.rule.name for stage in stages for firing in stage.log.firings}
    assert_accurate(points, {"b": 2, "s": 36}, {"b": 1, "s": 1031}, devices=DEVICES)


BEST = {
    "value": "map(lambda r: reduce(lambda m, e: e if e > m else m, r[0] - 1, r), a)",
    "place": "map(lambda r: reduce(lambda m, p: p if m[0] > p[0] else m, (inf, i64(-1)), zip(r, iota(c)))[1], a)",
    "running": "map(lambda r: scan(lambda m, e: where(e < m, e, m), inf, r), a)",
}


@pytest.mark.parametrize("name", BEST)
@pytest.mark.parametrize("on", [*DEVICES, "cpu"])
@pytest.mark.sweep
def test_a_best_that_is_kept_by_a_choice_is_parallel_and_has_the_bits_of_one_in_order(name, on):
    best = subject({"out": BEST[name]})
    assert schedules(best, s=2048, c=8192)[0] in ("streamed row", "scan in tiles")
    values = np.float32([np.nan, np.nan, 0.0, -0.0, np.inf, -np.inf, 1, -1])
    a = np.stack([np.random.default_rng(seed).choice(values[: 2 + seed % 7], 700) for seed in range(28)])
    got, wanted = (ikun.build(best, on=device)(a=a)["out"] for device in (on, "reference"))
    np.testing.assert_array_equal(got, wanted)
    assert (np.signbit(got) == np.signbit(wanted))[wanted == 0].all()


@pytest.mark.parametrize("text", ["a[:, picks].sum(1)", "softmax(a[:, picks])"])
def test_a_gather_waits_for_the_indices_that_all_rows_share(text):
    picked = graph(text, picks="i32[k]", **TYPES)
    sizes = ({"s": 5, "c": 9, "k": k, "picks": np.arange(k, dtype=np.int32) % 9} for k in (3, 64))
    assert_accurate(picked, *sizes, devices=DEVICES)
