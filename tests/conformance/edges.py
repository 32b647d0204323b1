"""Small inputs of the sorts that kernel compilers get wrong."""

import math

import numpy as np

from tests.conformance.cases import Case, Cases, Stops, over
from tests.model.graphs import bf16, export, f16, f32, f64, i8, i32, i64, op, sym, type_of, u8, u32

EDGES = Cases()
inf, nan, LEAST = math.inf, math.nan, -(2**31)
RANGE = Stops("range|bound")


def edge(name, formula, want, tolerance=0.0, **given):
    def type(name, value):
        return type_of(value.dtype, (), {}) + ("[m]" if name == "table" else ["", "[n]", "[r, c]"][value.ndim])

    EDGES.add(
        name, over(formula, **{name: type(name, v) for name, v in given.items()}), (given, want), tolerance=tolerance
    )


# Integers
signs = {"a": i32([7, -7, -7, LEAST]), "b": i32([-2, 2, -2, -1])}
edge("floor_division", "a // b", i32([-4, -4, 3, LEAST]), **signs)
edge("modulo", "a % b", i32([-1, 1, -1, 0]), **signs)
edge("division_by_four", "div(a, 4) * 100 + a // 4 * 10 + a % 4", i32([-119, 113]), a=i32([-7, 7]))
edge("division_by_zero", "a // b", Stops("zero"), a=i32([1, 1]), b=i32([1, 0]))
edge("wide_shifts", "(a >> b) + (a << b)", i64([0, -1, 2500]), a=i64([1000, -1000, 1000]), b=i64([64, 70, 1]))
edge("no_promotion", "(-a < 4) or ((a + 250) // 2 > 100)", np.bool([0, 1]), a=u8([6, 0]))
edge("signed_wrap", "a + 1 > a", np.bool([0, 1]), a=i32([2**31 - 1, 0]))
edge("large_literal", f"a + {2**53 + 1}", i64([2**53 + 2]), a=i64([1]))
edge("narrow_sums_widen", "i32(sum(a)) + sum(a > 0)", i32(402), a=u8([200, 200, 0]))
edge("bits_of_floats", 'mulhi(bitcast(a, "u32"), 4) + popcount(bitcast(a, "u32"))', u32([7, 5]), a=f32([1, -2]))
edge("udot_widens", "udot(a, a)", u32(4 * 255**2), a=np.full(4, 255, u8))
edge("udot_narrowed", "u8(udot(a, a))", u8(4), a=np.full(4, 255, u8))

# Floats
edge("times_zero", "a * 0", f32([0, nan, nan, 0]), a=f32([0, inf, nan, 2]))
edge("over_itself", "a / a + (a - a)", f32([nan, nan, nan, 1]), a=f32([0, inf, nan, 2]))
edge("negative_zero", "1 / (a + 0.0) - 1 / a", f32([inf]), a=f32([-0.0]))
edge("no_reassociation", "(a + 1e8) - 1e8", f32([0]), a=f32([1]))
edge("float_floor_division", "a // b", f32([9, 4, -4]), a=f32([1, 148, -7]), b=f32([0.1, 37, 2]))
edge("literal_digits", "a * (1 / 3)", f32([1 / 3]), a=f32([1]))
edge(
    "odd_literals", "map(lambda v: v if v > 0 else (nan if v < 0 else -inf), a)", f32([1, nan, -inf]), a=f32([1, -1, 0])
)
edge("max_keeps_nan", "max(a, b)", f32([nan, nan, 2]), a=f32([1, nan, 2]), b=f32([nan, 1, 1]))
edge("tanh_saturates", "tanh(a)", f32([1, -1, 1]), 1e-6, a=f32([50, -90, inf]))
edge("tiny_arguments", "(expm1(a) + log1p(a) + erf(a)) / a", f32([2 + 2 * math.pi**-0.5]), 1e-5, a=f32([1e-10]))
edge("sigmoid_saturates", "sigmoid(a)", f32([0, 0.5, 1]), 1e-6, a=f32([-200, 0, 200]))
edge("round_to_even", "round(a)", f32([0, 2, 2, -2]), a=f32([0.5, 1.5, 2.5, -2.5]))
edge("negative_base", "a ** 2 + a ** b", f32([-4]), 1e-5, a=f32([-2]), b=f32([3]))
edge("double", "a + 0.1", f64([1.1]), a=f64([1]))

# Casts
edge("casts_round", "f32(bf16(a)) + f32(f16(a * 2049))", f32([2053]), a=f32([1.001]))
edge("casts_truncate", "f32(i32(a))", f32([1, -1]), a=f32([1.7, -1.7]))
edge("casts_saturate", "i8(a)", i8([127, -128, 0, 127]), a=f32([300, -300, nan, inf]))
edge("bf16_in_and_out", "a * 3", np.arange(-60, 61, 3).astype(bf16), a=np.arange(-20, 21).astype(bf16))

# Folds
holed = np.arange(3000, dtype=f32)
holed[[1200, 2900]] = nan
ones, rising = np.ones(70000, i32), np.arange(70000, dtype=i32)
last = "reduce(lambda l, r: r, -1, {}, associative=True)"
edge("argmax_first_nan", "argmax(a)", i64(1200), a=holed)
edge("argmin_first_tie", "argmin(a)", i64(6), a=-f32(rising[:9000] % 7))
edge("running_max_keeps_nan", "scan(max, -inf, a)", np.maximum.accumulate(holed), a=holed)
edge("halves_add_up_wide", "sum(a)", f16(20000), a=f16(ones[:20000]))
edge("init_counts_once", "reduce(add, 100, a)", i32(70100), a=ones)
edge("scan_init_counts_once", "scan(add, 100, a)", rising + 101, a=ones)
edge("keep_last", last.format("a"), i32(69999), a=rising)
edge("keep_last_by_row", f"map(lambda row: {last.format('row')}, a)", i32([299, 599]), a=rising[:600].reshape(2, -1))
edge("sum_of_48", "map(sum, a)", i32([1176]), a=rising[None, 1:49])
edge("variance_far_from_zero", "d = a - mean(a)\nmean(d * d)", f32(2 / 3), 1e-5, a=f32([10000, 10001, 10002]))
softmax = "map(lambda r: exp(r - amax(r)) / sum(exp(r - amax(r))), a)"
edge("masked_softmax", softmax, f32([[0, 1], [nan, nan]]), 1e-6, a=f32([[-inf, 0], [-inf, -inf]]))
edge("no_rows", "map(amax, a)", f32([]), a=np.empty((0, 2), f32))
edge("empty_rows", "map(amax, a)", Stops("empty"), a=np.empty((2, 0), f32))

# Memory
edge("guarded_load", "map(lambda i: 0 if i == 0 else a[i - 1], iota(n))", i32([0, 5]), a=i32([5, 7]))
edge("guarded_division", "map(lambda v: v != 0 and 12 // v > 3, a)", np.bool([0, 1, 0]), a=i32([0, 2, 6]))
edge("gather_past_end", "table[a]", RANGE, table=f32([1, 2]), a=i32([0, 2]))
edge("gather_negative", "table[a]", RANGE, table=f32([1, 2]), a=i32([-1]))
rows = f32(rising[: 3 * 1185]).reshape(3, -1)
edge("odd_row_stride", "map(lambda row: row + amax(row), a)", rows + rows.max(1, keepdims=True), a=rows)
edge("offset_slice", "slice(a, 1, n) * 2", f32(2 * rising[1:67]), a=f32(rising[:67]))


def sum_of_inputs(case, names, output):
    terms = [sym(name, "f32[n]") for name in names]
    while len(terms) > 1:
        terms.append(op("add", terms.pop(0), terms.pop(0)))
    given = {name: f32([1, place**2]) for place, name in enumerate(names)}
    EDGES.append(Case(case, [export(output, terms[0])], lambda _: [(given, {output: sum(given.values())})]))


# Names, and the number of inputs, are the user's choice. Metal binds at most 31 buffers.
reserved = ["kernel", "device", "half", "float", "threadIdx", "info", "NAN", "T", "größe", "a b", "a_b", "*/ x\\"]
sum_of_inputs("reserved_names", reserved, "main")
sum_of_inputs("forty_inputs", [f"x{place}" for place in range(40)], "out")
EDGES.add(
    "wrong_inputs",
    op("add", sym("a", "f32[n]"), sym("b", "f32[n]")),
    ({"a": f32([1, 2]), "b": f32([1])}, Stops(r"\bn\b")),
    ({"a": f32([1]), "b": i32([1])}, Stops("f32|float32")),
    ({"a": f32([1])}, Stops(r"\bb\b")),
    ({"a": f32([1]), "b": f32([2])}, f32([3])),
)
