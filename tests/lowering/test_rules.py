"""Each rule fires on a small graph, and no pass changes the answer."""

import pytest

from ikun.lowering.array import batching, checks, folds, fuse, hints, simplify
from ikun.lowering.pipeline import lower
from ikun.model.elaborate import elaborate
from ikun.model.errors import RunError
from ikun.model.evaluate import evaluate
from ikun.model.ir.node import walk
from ikun.model.ir.program import Program
from tests.lowering.kit import graph, inputs_of
from tests.model.graphs import fn, inside, loop, node, op, put, reg, same, sym, text, under

TYPES = {"x": "f32[n]", "k": "i32[n]", "b": "u8[n]", "a": "f32[n, m]", "w": "f32[m, m]", "s": "i32"}
first, second = reg(sym("s")), reg(0)
owned = under("Ownership", sym("x", "f32[n]"), ownership="Owned")
CASES = {
    "check the extremes": "tabulate(lambda j: x[j // 2] + x[(j + i64(s)) // 64 + 4] + x[j % 3], m)",
    "merge folds": "sum(mean(a, 0)) + amax(amax(a))",
    "reorder folds": "tabulate(lambda i: sum(sum(tabulate(lambda p, q: a[i + p, q], 2, 3))), n - 1)",
    "split axes": "z = reshape(a, n, 2, m // 2)\nreshape(z - amax(z, 2)[..., None], n, m) * a",
    "evaluate": "x * (f32(2) + f32(3))",
    "known choice": "x if i32(1) < i32(2) else -x",
    "known element": "x * [f32(s), 2.0][1]",
    "passed check": "tabulate(lambda i: sum(a[i]), n)",
    "check without the array": node("Seq", text("a[u32(s) % u32(n)] if n > 0 else w[0]"), sym("x")),
    "empty fold": "sum(iota(0)) + i64(k)",
    "neutral operand": "k * 1 + 0",
    "absorbing operand": "k * 0 + s",
    "same operands": "max(x, x)",
    "double negation": "map(lambda v: not (v < s), k)",
    "needless choice": "map(lambda v: v if v > 0 else v, x)",
    "rounded already": "f16(-f16(x))",
    "cast of a widening": "f32(i32(b))",
    "exclusive scan": "tabulate(lambda i: cumsum(x)[i - 1] if i > 0 else 7.0, n) + get_or(cumprod(x), 1, iota(n) - 1)",
    "checked already": "logsumexp(x)",
    "known digits": "tabulate(lambda i, j: i32((4 * i + j) // 4) - i32((4 * i + j) % 4), n, 4)",
    "collect terms": "iota(n) + 1 - 1",
    "divide once": "tabulate(lambda i: i32(i // 3 // 5), n)",
    "exact reciprocal": "x / 4",
    "shift and mask": "k // 8 + k % 8",
    "fuse map": "exp(x) + x",
    "fuse choice": "(x if s > 0 else -x) * 2",
    "fuse update": text("y * 2", y=put(text("x[1]"), 5.0, combine="add")),
    "open rows": "a[n - 1 - iota(n)]",
    "open choices": "(x if s > 0 else -x) if s > 2 else x * 2",
    "fuse filter": "sum(filter(lambda v: v > 0, x))",
    "join filters": "filter(lambda v: v < 3, filter(lambda v: v > 0, x))",
    "associative fold": "reduce(lambda t, v: (t[0] + v * v, max(t[1], v)), (0.0, -inf), x)",
    "fold each column": "reduce(lambda acc, row: acc * 0.5 + row, 0.0, a)",
    "unpack small state": "scan(lambda l, r: l[0] * r + l[1] * [0, 1], [1, 0], k[:, None] + [0, 1], associative=True)",
    "dead state": op("get_index", loop(3, put(first, op("mul", first, first)), put(second, op("sub", 1, second))), 0),
    "note hint": node("Vectorized", text("x * 2"), width=2),
    "proved comparison": "tabulate(lambda i: x[n - 1 - i], n)",
    "proved choice": "tabulate(lambda i: x[(i + 1) % n], n)",
    "in range unless empty": "map(lambda r: r[argmax(r)], a)",
    "needless clamp": "tabulate(lambda i: x[min(i, n - 1)], n)",
    "plain division": "iota(n) // 3",
    "join checks": "map(lambda r: amax(r) + sum(w[s * 0][1:]), a)",
    "check first": "map(lambda r: r * sum(map(amax, w)), a)",
    "check once": "map(amax, a)",
    "check on sizes": "map(lambda r: r[0] + r[2], a)",
    "check before the loop": "map(lambda r: reduce(lambda t, v: t * r[1] - v, r[0], r), a)",
    "join scatters": node("Map", fn("r", under("Atomic", put(text("r[abs(k)]"), 1.0, combine="add"))), sym("a")),
    "join loops": "map(lambda r: reduce(lambda t, v: roll(t, 1, 0) * v, r, x[0:2]), a)",
    "fold short axis together": "map(lambda v: sum(exp(x - v)[:, None] * [1, 2, 3]), x)",
    "reciprocal of weights": "softmax(x)",
    "all items": "map(lambda r: np.stack([sum(r[abs(k)]), amax(r[abs(k)] * 2)]), a)",
    "unflatten window": "tabulate(lambda i, j: np.max(a[i : i + 2, j : j + 3]), n - 1, m - 2)",
    "keep the best": "reduce(lambda t, v: v if v > t else t, -inf, x)",
    "store repeated loop": "a[:, :, None] - mean(a) + sum(a, 1)[:, None, None]",
    "store shared loop": {"sums": "sum(a, 1)", "top": "reduce(sub, 0.0, sum(a, 1) * 2) + amax(sum(a, 1))"},
    "store inner loop": "map(lambda r: scan(add, 0.0, r) * sum(r), a)",
    "store inner stage": "map(lambda r: (lambda t: t + roll(t, 1, 0) + roll(t, 2, 0))(map(lambda q: dot(q, r), w)), a)",
    "store costly value": "a * sin(100 ** (f32(iota(m)) / 9))",
    "store elements": "sum(map(lambda r: amax(r) * sum(r), a))",
    "fuse siblings": {"low": "amin(x)", "high": "amax(x)"},
    "fuse into fold": "sqrt(dot(x, x))",
    "fuse into scan": "scan(add, 0, k) - k",
    "fuse row passes": "m = mean(a, 1)[:, None]\nsum((a - m) / mean((a - m) ** 2 + 1, 1)[:, None])",
    "write in place": {"x": text("v * 2", v=owned)},
    "reuse buffer": text(
        "c + 1", c=node("Pipe", op("sin", node("Pipe", op("cos", node("Pipe", text("-x"), "p")), "q")), "r")
    ),
    "release buffer": text("c - amax(c)", c=inside("Gpu", text("x / sum(x * x + 1)"))),
}


def lowered(body):
    subject = graph(body, **TYPES)
    return subject, lower(elaborate(subject).checked(), "cuda", verify=True)


def fired(lowering):
    return {firing.rule.name: firing.rule for stage in lowering.stages for firing in stage.log.firings}


def operations(body):
    *_, last = (stage.state for stage in lowered(body)[1].stages if isinstance(stage.state, Program))
    return [each.op for each in walk(last.roots)]


@pytest.mark.parametrize("rule", CASES)
def test_a_rule_fires_and_keeps_the_answer(rule):
    subject, lowering = lowered(CASES[rule])
    assert fired(lowering)[rule].explanation.endswith(".")
    given = inputs_of(subject, n=19, m=18)
    original, *later = (stage.state for stage in lowering.stages if isinstance(stage.state, Program))
    given = {argument.name: given[argument.name] for argument in original.inputs}
    wanted = evaluate(original, given)
    for program in later:
        for name, got in evaluate(program, given).items():
            same(got, wanted[name], 1e-5)


def test_every_rewrite_has_a_case():
    sets = (simplify.CONSTANTS, simplify.ALGEBRA, simplify.STRENGTH, fuse.FUSION, folds.PARALLEL, hints.HINTS)
    names = {
        rewrite.rule.name for rules in (*sets, checks.RANGES, checks.HOISTING, batching.BATCHING) for rewrite in rules
    }
    assert names <= set(CASES)


@pytest.mark.parametrize(
    ("body", "kept"), [("x * 0", "mul"), ("x + 0", "add"), ("x - x", "sub"), ("x / x", "truediv"), ("x / 3", "truediv")]
)
def test_float_algebra_that_ieee_forbids_is_not_done(body, kept):
    assert kept in operations(body)


def test_a_repeat_keeps_the_order_of_its_float_sums():
    total = reg(text("x[0]"))
    assert "reduce" not in operations(loop(sym("s"), put(total, op("add", total, 0.1))))


@pytest.mark.parametrize(
    "body",
    [
        "reduce(lambda t, v: t - v * v, 0.0, x)",
        "reduce(lambda t, v: t + v if v > 0 else t, 0.0, x)",
        "reduce(lambda t, v: fma(v, v, t) + 1, 0.0, x)",
        "reduce(lambda t, v: t and v > 0, True, x)",
        "reduce(lambda t, v: v if v > t else t, 0, k)",
        "scan(lambda t, v: t ^ (v << 1), 0, k)",
    ],
)
def test_an_associative_function_is_recognised_however_it_is_spelt(body):
    assert not {"fold", "scan"} & set(operations(body))


def test_a_fold_left_in_order_says_so_on_its_node():
    _, lowering = lowered(text("reduce(lambda t, v: t * 10 + v, 0, k)", id="digits"))
    (warning,) = lowering.diagnostics
    assert (warning.node, "not known to be associative" in warning.message) == ("digits", True)


@pytest.mark.parametrize(
    "body",
    [
        "tabulate(lambda i: x[2 * i + 1] - x[2 * i], n // 2)",
        "tabulate(lambda i, j: reshape(a, n * m)[i * m + j], n, m)",
        "tabulate(lambda i: x[clamp(i - 3, 0, n - 1)], n)",
        "full(256, 1.0)[b]",
        "full(7, 1.0)[k % 7]",
        "k // 5",
    ],
)
def test_a_check_that_cannot_fail_is_removed(body):
    assert "trap" not in operations(body)


@pytest.mark.parametrize(
    "body", ["x[k]", "tabulate(lambda i: x[i + 1], n)", "full(255, 1.0)[b]", "x[i32(iota(n))]", "s // k"]
)
def test_a_check_that_can_fail_is_kept(body):
    assert "trap" in operations(body)


def test_a_repeat_of_no_rounds_is_its_start():
    assert "fold" not in operations(loop(0, put(first, op("mul", first, first))))


def test_an_empty_output_with_a_size_that_fails_stops_after_every_pass():
    subject, lowering = lowered("full(m, full(len(filter(lambda r: r[3] > 0, a)), 1.0))")
    for stage in (stage for stage in lowering.stages if isinstance(stage.state, Program)):
        with pytest.raises(RunError, match="out of range"):
            evaluate(stage.state, inputs_of(subject, n=8, m=0))
