"""What range analysis claims holds for every value of the variables."""

import operator
from itertools import product

from hypothesis import given, settings
from hypothesis import strategies as st

from ikun.lowering.analysis.ranges import Ranges
from ikun.model.ir.builder import Builder
from ikun.model.ir.scalars import I64

MEANINGS = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
}
expressions = st.recursive(
    st.sampled_from(["i", "j", "n", "m", "data"]) | st.integers(-2, 4),
    lambda inner: st.tuples(st.sampled_from(sorted(MEANINGS)), inner, inner),
    max_leaves=5,
)
POINTS = [
    {"n": n, "m": m, "i": i, "j": j, "data": data}
    for n, m, data in product((1, 2, 5), (1, 4), (-(1 << 63), -1, 3, (1 << 63) - 1))
    for i, j in product({0, n // 2, n - 1}, {0, m - 1})
]


def built(b, expression):
    if isinstance(expression, tuple):
        return b.prim(expression[0], *(built(b, operand) for operand in expression[1:]))
    if isinstance(expression, int):
        return b.const(expression)
    loops = {"i": b.var(b.size("n"), 1), "j": b.var(b.size("m"), 2), "data": b.input("data", I64)}
    return loops.get(expression) or b.size(expression)


def value(expression, point):
    if not isinstance(expression, tuple):
        return point.get(expression, expression)
    exact = MEANINGS[expression[0]](*(value(operand, point) for operand in expression[1:]))
    return (exact + (1 << 63)) % (1 << 64) - (1 << 63)


@settings(max_examples=500, derandomize=True, deadline=None)
@given(st.sampled_from(["lt", "le", "eq", "ne"]), expressions, expressions)
def test_a_verdict_is_never_wrong(comparison, left, right):
    b, ranges = Builder(), Ranges()
    verdict = ranges.decide(b.prim(comparison, built(b, left), built(b, right)))
    low, high, *_ = ranges.interval(built(b, left))
    for point in POINTS:
        assert low <= value(left, point) <= high
        assert verdict in (None, getattr(operator, comparison)(value(left, point), value(right, point)))


def test_a_flat_index_is_within_the_product():
    b = Builder()
    flat, size = built(b, ("add", ("mul", "i", "m"), "j")), built(b, ("mul", "n", "m"))
    assert Ranges().in_range(flat, size)
    assert not Ranges().in_range(b.prim("add", flat, b.one), size)
