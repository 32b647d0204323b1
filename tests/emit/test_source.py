"""How emitted code reads."""

import textwrap

import numpy as np
import pytest

from ikun.emit.c.printer import COLUMNS, comment
from ikun.emit.c.terms import float_digits
from ikun.model.ir.scalars import F32

FRAME = """module "m"
record "Info" {"n": i64, "a": f32}
kernel k device info "Info" "" {
  entry k_x4 i32 32 {"WIDTH": 4} ""
  entry k_i64 i64 32 {"WIDTH": 1} ""
  (%x: device const f32*, %y: device f32*, %ints: device i32*) {
    %i: small = thread_index [0]
    %0: small = const [0]
    %1: small = const [1]
    %n: index = load_info ["n"]
    %a: f32 = load_info ["a"]
BODY
  }
}"""


def body(bench, ops):
    text = bench.emit(FRAME.replace("BODY", ops.replace("; ", "\n")))
    statements = text.split("const int i = threadIdx.x;\n")[1].split("\n}")[0]
    return [line for line in textwrap.dedent(statements).split("\n") if line]


@pytest.mark.parametrize(
    ("ops", "code"),
    [
        (
            """%2: f32 = load %x, %i; %3: f32 = mul %a, %2; %4: f32 = load %y, %i; %5: f32 = add %4, %3
            store %y, %i, %5""",
            ["y[i] += __fmul_rn(a, x[i]);"],
        ),
        (
            "%2: f32 = load %y, %0; %3: f32 = load %y, %1; store %y, %0, %3; store %y, %1, %2",
            ["const float y_item = y[0];", "y[0] = y[1];", "y[1] = y_item;"],
        ),
        (
            "%2: f32 = sub %a, %a; %3: f32 = add %a, %a; %4: f32 = sub %2, %3; %5: f32 = neg %4; store %y, %i, %5",
            ["y[i] = -(a - a - (a + a));"],
        ),
        (
            """%2: bool = lt %i, %n; %no: bool = const [false]
            %3: bool = if %2 {; %4: f32 = load %x, %i; %5: bool = lt %4, %a; yield %5; } {; yield %no; }
            %6: f32 = if %3 {; %7: f32 = exp %a; yield %7; } {; yield %a; }; store %y, %i, %6""",
            ["y[i] = i < n && x[i] < a ? expf(a) : a;"],
        ),
        (
            """%2: bool = lt %i, %n; %3: f32 = load %x, %0; %4: bool = lt %3, %a
            %5: bool = or %2, %4; if %5 {; return; } {; }""",
            ["if ((i < n) | (x[0] < a)) return;"],
        ),
        ("%2: bool = lt %i, %n; %3: bool = not %2; if %3 {; return; } {; }", ["if (i >= n) return;"]),
        ("%2: bool = lt %a, %a; %3: bool = not %2; if %3 {; return; } {; }", ["if (!(a < a)) return;"]),
        (
            "%2: f32 = shuffle %a, %1; %3: bool = lt %i, %1; %4: f32 = select %3, %2, %a; store %y, %i, %4",
            ["const float other_a = __shfl_sync(ALL_LANES, a, 1);", "y[i] = i < 1 ? other_a : a;"],
        ),
        (
            """%2: i32 = load %ints, %0; %3: i32 = const [100]; %4: i32 = mul %2, %3; %5: i32 = load %ints, %1
            %6: i32 = add %4, %5; store %ints, %i, %6""",
            ["ints[i] = int(unsigned(ints[0]) * 100 + ints[1]);"],
        ),
        (
            '%w: small = constant ["WIDTH"]; %2: index = cast %i; %3: index = mul %2, %w; store %y, %3, %a',
            ["y[Index(i) * WIDTH] = a;"],
        ),
        (
            '%sum: local f32* = variable %a; for ["simd 8 x2"] %0, %n, %1 (%4: index) {; store %sum, %a; }',
            [
                "float sum = a;",
                "#pragma clang loop vectorize(enable) vectorize_width(8) interleave_count(2)",
                "for (Index j = 0; j < n; ++j) {",
                "    sum = a;",
                "}",
            ],
        ),
    ],
)
def test_statements(cuda, ops, code):
    assert body(cuda, ops) == code


def test_a_long_chain_is_cut_into_lines_with_names(cuda):
    chain = "; ".join(f"%{at + 1}: f32 = {('mul', 'add', 'atan2')[at % 3]} %{at}, %a" for at in range(2, 3000))
    lines = body(cuda, f"%2: f32 = neg %a; {chain}; store %y, %i, %3000")
    assert 100 < len(lines) < 700 and max(map(len, lines)) <= COLUMNS - 4


def test_only_what_is_used_is_defined(gpu):
    plain = gpu.emit(FRAME.replace("BODY", "store %y, %i, %a"))
    assert not any(word in plain for word in ("max_nan", "Pack", "WIDTH", "fp16", "INFINITY", "group_in_grid"))
    assert gpu.emit(FRAME.replace("BODY", "%2: f32 = max %a, %a\nstore %y, %i, %2")).count("max_nan(") == 2


def test_float_literals_are_short_and_exact():
    assert [float_digits(number, F32) for number in (0.1, 2.0, 1e-6)] == ["0.1f", "2.0f", "1e-6f"]
    numbers = np.random.default_rng(0).integers(0, 0x7F800000, 2000, np.uint32).view(np.float32)
    for number in [*numbers, np.finfo(np.float32).max]:
        assert np.float32(float_digits(float(number), F32)[:-1]) == number


@pytest.mark.parametrize(
    "text", ["a\\", "a\\ ", "a??/", "a */ b /* c", "a\rb\x0bc\u2028d", "a\u202eb", "\ud800", "x" * 300 + "\\"]
)
def test_a_comment_cannot_be_escaped(text):
    for line, _ in comment(text):
        assert line.startswith("// ") and line.isprintable() and len(line) <= COLUMNS + 1
        assert not line.endswith(("\\", "??/")) and "*/" not in line and "/*" not in line
