"""What the kinds of node mean."""

import math

import numpy as np
import pytest

from ikun.model.document.file import save
from ikun.model.elaborate import elaborate
from ikun.model.ir.node import walk
from tests.model.graphs import (
    export,
    f16,
    f32,
    f64,
    fn,
    gives,
    graph_of,
    i8,
    i32,
    i64,
    inside,
    loop,
    node,
    op,
    program_graph,
    put,
    reg,
    run,
    run_graph,
    same,
    seq,
    stops,
    sym,
    text,
    u8,
    u32,
    under,
    when,
)

V, K = f32([0.5, -1.5, 2.25]), i32([4, 0, 7])
M = np.arange(12, dtype=i32).reshape(3, 4)
POINTS = np.array([(1, 2), (3, 4), (5, 6)], [("x", f32), ("y", i32)])
e, v, j = sym("e"), sym("v"), sym("j")
double = text("lambda e: e * 2")


def each(body, array=j):
    return node("Map", fn("e", body), array)


def back(value):
    return node("Return", value)


def trap(message):
    return node("Trap", message)


def unless(test, step):
    return when(text(test), step, seq())


def atomic(target, value, **settings):
    return under("Atomic", put(text(target), text(value), **settings))


def marks(body, **types):
    program = elaborate(program_graph(body, **types)).checked()
    return [(part.attr.kind, part.attr.setting) for part in walk(program.roots) if part.op == "mark"]


class TestNames:
    def test_a_parameter_hides_an_input_and_a_typed_symbol_is_the_input(self):
        gives(node("Apply", fn("j", op("sub", j, sym("j", "i32[n]"))), 10), 10 - K, j=K)

    def test_an_input_hides_an_operator_and_a_symbol_can_name_one(self):
        gives(node("Map", sym("neg"), sym("sum")), -K, sum=K)

    def test_a_node_under_two_lambdas_has_two_types(self):
        shared = op("add", e, e, id="shared")
        body = op("add", each(shared, v), op("f32", each(shared)))
        gives(body, 2 * V + f32(2 * K), v=V, j=K)
        assert elaborate(program_graph(body, v=V, j=K)).types["shared"] == "f32 | i32"

    def test_scope_is_lexical(self):
        adder = node("Apply", fn("e", fn("d", text("d + e"))), 100)
        gives(each(node("Apply", adder, e)), K + 100, j=K)

    def test_an_integer_input_serves_as_a_size(self):
        graph = program_graph("x + f32(iota(count * 2))", x="f32[2 * count]", count="u8")
        same(run_graph(graph, x=f32([1, 1]), count=u8(1))["out"], f32([1, 2]))

    def test_only_the_inputs_that_an_output_needs_are_asked_for(self):
        stray = op("add", sym("unused", "f32[q]"), sym("x", "i8"))
        program = elaborate(program_graph(op("add", sym("x", "i64"), sym("m")), stray, y="f32[m]", z="u8")).checked()
        assert [argument.name for argument in program.inputs] == ["x", "y"]

    def test_an_input_may_be_needed_for_its_size_alone(self):
        graph = program_graph("reshape(x, n, m)", x="f32[n * m]", y="f32[m]")
        same(run_graph(graph, x=V, y=V[:1])["out"], V[:, None])

    def test_signatures_go_by_name_unless_ordered(self):
        total = text("a + b + c", a=sym("a", "f32"), b=sym("b", "f32"), c=sym("c", "f32", order=0))
        program = elaborate(graph_of(export("y", total), export("z", total, order=1), export("a", total))).checked()
        assert [argument.name for argument in (*program.inputs, *program.outputs)] == list("cabzay")

    def test_types_may_be_spelt_as_in_numpy(self):
        gives(op("add", sym("x", " F32[ n ] "), sym("x", "float32[n]")), 2 * V, x=V)

    def test_a_bypassed_node_hands_on_its_main_input(self):
        gives(node("Map", double, op("neg", v, bypass=True), bypass=True), V, v=V)


class TestFunctions:
    def test_closure_and_compose_take_operators(self):
        gives(node("Map", node("Compose", op("neg"), node("Closure", op("sub"), 10)), j), K - 10, j=K)

    def test_the_inner_function_of_a_compose_may_take_several(self):
        gives(node("Reduce", node("Compose", op("abs"), op("sub")), 0, j), i32(3), j=K)

    def test_a_function_may_be_inside_a_call_of_itself_without_recursing(self):
        gives("twice = lambda f: lambda e: f(f(e))\ntwice(twice)(twice(lambda e: e + 1))(j)", K + 8, j=K)

    @pytest.mark.parametrize(
        ("body", "want"),
        [
            (back(text("e + 1")), [5, 1, 8]),
            (when(text("e > 0"), back(1), 2), [1, 2, 1]),
            (seq(back(3), trap("unreachable")), [3, 3, 3]),
            (seq(unless("e == 0", back(-1)), text("28 // e")), [7, -1, 4]),
            (seq(unless("e == 0", back(-1)), unless("28 // e == 7", back(-2)), back(e)), [-2, -1, 7]),
            (seq(when(text("e > 0"), seq(), back(9)), unless("e == 0", trap("zero")), e), [4, 9, 7]),
            (seq(unless("e > 0", seq(unless("e > 5", back(1)), unless("e < 0", trap("no")))), 2), [2, 2, 1]),
            (seq(when(text("e > 0"), back(1), back(2)), text("1 // 0")), [1, 2, 1]),
            (op("add", node("Apply", fn("", back(e))), 1), [5, 1, 8]),
        ],
    )
    def test_return(self, body, want):
        gives(each(body), i32(want), j=K)

    def test_arguments_are_evaluated_first(self):
        stops("(lambda a: a if n > 5 else 0)(j[5])", "range", j=K)

    def test_an_argument_that_is_needed_anyway_is_not_evaluated_twice(self):
        program = elaborate(program_graph("(lambda a: a + 1 if n > 5 else -a)(j[j])", j=K)).checked()
        assert "force" not in {part.op for part in walk(program.roots)}

    def test_a_step_that_does_not_return_is_still_evaluated(self):
        stops(each(seq(when(text("e > 0"), back(1), text("1 // e")), 2)), "zero", j=K)

    def test_a_function_may_return_arrays_early(self):
        body = fn("r", seq(unless("r[0] > 0", back(sym("r"))), text("-r")))
        gives(node("Map", body, sym("a")), M * i32([[-1], [1], [1]]), a=M)


class TestControl:
    def test_a_seq_evaluates_every_item(self):
        stops(seq(text("map(lambda e: 1 // e, j)"), j), "zero", j=K)

    def test_a_trap_fits_any_type(self):
        gives(when(text("n > 9"), trap("long"), sym("p")), POINTS, p=POINTS)
        gives(each(op("add", e, trap("never")), text("j[:0]")), K[:0], j=K)
        assert stops(op("sum", node("Trap", "it's {0} %s", id="t")), r"it's \{0\} %s").node == "t"

    def test_an_assertion_holds_even_when_only_a_length_is_used(self):
        stops(op("len", seq(unless("any(j == 0)", trap("has a zero")), j)), "has a zero", j=K)

    def test_a_trap_guards_what_follows_it(self):
        stops(each(seq(unless("e == 0", trap("first")), text("1 // e"))), "first", j=K)


class TestLoops:
    def test_a_literal_start_takes_the_type_that_it_meets(self):
        i, total = reg(0), reg(0)
        body = loop(text("i < n", i=i), put(i, op("add", i, 1)), put(total, text("t + d[i]", t=total, i=i)))
        gives(body, np.array((3, 1.25), [("f0", i64), ("f1", f64)]), d=f64(V))

    def test_one_reg_may_take_its_type_from_another(self):
        a, b, c = reg(0), reg(0), reg(1)
        body = loop(3, put(a, op("add", a, b)), put(b, op("add", b, c)), put(c, op("mul", c, sym("h"))))
        gives(op("get_index", body, 0), f16(4), h=f16(2))

    def test_a_count_is_read_once_before_the_loop(self):
        r = reg(3)
        gives(loop(r, put(r, op("add", r, 1))), i32(6))
        gives(loop(sym("c"), put(r, op("add", r, 1))), i32(203), c=u8(200))

    def test_an_update_may_combine(self):
        r = reg(j)
        gives(loop(2, put(r, 3, combine="add")), K + 6, j=K)

    def test_a_reg_outside_its_loop_is_its_start(self):
        r = reg(j)
        gives(op("sub", loop(2, put(r, op("mul", r, 2))), r), 3 * K, j=K)

    def test_a_reg_may_start_from_another_of_the_same_loop(self):
        a = reg(5)
        b = reg(a)
        gives(op("get_index", loop(2, put(a, op("add", a, 1)), put(b, op("add", b, a))), 1), i32(16))

    def test_a_function_with_a_loop_may_be_called_from_inside_that_loop(self):
        r = reg(sym("start"))
        thrice = fn("step start", loop(3, put(r, text("step(r)", r=r))))
        gives(text("thrice(lambda a: thrice(lambda b: b + 1, a), j)", thrice=thrice), K + 9, j=K)

    def test_regs_that_look_alike_are_two(self):
        a, b = reg(1), reg(1)
        gives(loop(2, put(a, op("add", a, b))), i32(3))

    def test_a_reg_may_hold_records_and_be_read_in_a_map(self):
        r = reg(sym("p"))
        step = text("map(lambda q: {'x': q.x + r[0].x, 'y': q.y}, r)", r=r)
        gives(op("member", loop(2, put(r, step)), "x"), f32([4, 6, 8]), p=POINTS)

    def test_a_loop_may_scatter_into_its_reg(self):
        i, out = reg(0), reg(text("full(n, 0)"))
        write = put(op("get_index", out, i), text("v[n - 1 - i]", i=i))
        gives(op("get_index", loop(sym("n"), put(out, write), put(i, op("add", i, 1))), 0), V[::-1], v=V)

    def test_a_loop_that_is_not_chosen_does_not_run(self):
        x, steps = reg(e), reg(0)
        collatz = loop(
            op("ne", x, 1), put(x, text("x // 2 if x % 2 == 0 else 3 * x + 1", x=x)), put(steps, 1, combine="add")
        )
        gives(each(when(text("e > 0"), op("get_index", collatz, 1), -1)), i32([2, -1, 16]), j=K)

    def test_a_finished_lane_stops_nothing(self):
        i = reg(op("i64", e))
        gives(each(loop(text("i < n and v[i] < 2", i=i), put(i, op("add", i, 1)))), i64([4, 2, 7]), j=K, v=V)

    def test_the_body_of_a_loop_of_no_rounds_does_not_run(self):
        r = reg(1)
        gives(loop(text("j[1]"), put(r, text("r + j[9]", r=r))), i32(1), j=K)

    def test_a_loop_in_a_map_may_hold_an_array_of_any_size(self):
        r = reg(text("iota(e)"))
        gives(each(op("sum", loop(e, put(r, text("roll(r, 1) + 1", r=r))))), i64([22, 0, 70]), j=K)


class TestScatters:
    def test_one_element_row_or_record(self):
        gives(put(text("a[1, 2]"), 9, combine="add"), i32(M + 9 * (M == 6)), a=M)
        gives(put(text("a[1]"), 0), M * i32([[1], [0], [1]]), a=M)
        gives(put(text("p[1]"), text("p[0]")), POINTS[[0, 0, 2]], p=POINTS)

    @pytest.mark.parametrize(
        ("combine", "ufunc"),
        [("add", np.add), ("min", np.minimum), ("max", np.maximum), ("bit_and", np.bitwise_and),
         ("bit_or", np.bitwise_or), ("bit_xor", np.bitwise_xor)],
    )  # fmt: skip
    def test_rows_combine(self, combine, ufunc):
        want = M.copy()
        ufunc.at(want, K % 3, 11 - M)
        gives(atomic("a[j % 3]", "11 - a", combine=combine), want, a=M, j=K)

    def test_indices_broadcast_and_a_literal_array_takes_the_values_type(self):
        want = np.zeros((2, 4), f32)
        np.add.at(want, ((K % 2)[:, None], M % 4), V[:, None])
        gives(atomic("full(2, full(4, 0))[(j % 2)[:, None], a % 4]", "v[:, None]", combine="add"), want, a=M, j=K, v=V)

    def test_colliding_rows_keep_one_whole_row(self):
        got = run(atomic("(a * 0)[j % 3]", "a"), a=M, j=K)
        assert got.tolist() in ([M[1].tolist(), M[row].tolist(), [0] * 4] for row in (0, 2))

    def test_bools(self):
        gives(atomic("full(2, False)[j % 2]", "True", combine="bit_xor"), np.array([False, True]), j=K)

    def test_inside_a_map(self):
        body = under("Atomic", node("Map", fn("r", put(text("full(3, 0)[r % 3]"), 1, combine="add")), sym("a")))
        gives(body, np.eye(3, dtype=i32) + 1, a=M)

    @pytest.mark.parametrize("body", [atomic("j[j]", "1"), atomic("a[j]", "1"), put(text("a[0, -9]"), 1)])
    def test_an_index_out_of_range_stops_the_run(self, body):
        stops(body, "range", j=K, a=M)


class TestSafeContext:
    @pytest.mark.parametrize(
        ("formula", "fine", "bad"),
        [
            ("a + 100", i8(27), i8(28)),
            ("a + -100", i8(-28), i8(-29)),
            ("a - 100", i8(-28), i8(-29)),
            ("0 - a", i8(-127), i8(-128)),
            ("a + 100", u8(155), u8(156)),
            ("a - 1", u8(1), u8(0)),
            ("a * a", i64(3037000499), i64(3037000500)),
            ("a * -2", i8(64), i8(65)),
            ("a * a", u32(65535), u32(65536)),
            ("-a", i8(-127), i8(-128)),
            ("-a", u8(0), u8(1)),
            ("abs(a)", i8(-127), i8(-128)),
            ("a // -1", i8(-127), i8(-128)),
            ("a ** 3", i8(5), i8(6)),
            ("2 ** a", i32(30), i32(31)),
            ("(-2) ** a", i64(63), i64(64)),
            ("3 ** a", u8(5), u8(6)),
            ("u8(a)", i32(255), i32(256)),
            ("u32(a)", i8(0), i8(-1)),
            ("i8(a)", f32(-128.9), f32(-129)),
            ("i32(a)", f32(-(2**31)), f32(2**31)),
            ("i32(a)", f32(0), f32(math.nan)),
            ("f16(a)", f32(math.inf), f32(1e6)),
            ("f16(a)", i32(65504), i32(70000)),
            ("a * 2", f16(30000), f16(40000)),
            ("1 / a", f32(math.nan), f32(0)),
            ("log(a)", f32(1), f32(-1)),
            ("sum(full(3, a))", i32(1 << 29), i32(1 << 30)),
            ("sum(full(3, a))", i64(1 << 61), i64(1 << 62)),
            ("sum(full(3, a))", f16(math.inf), f16(30000)),
            ("reduce(mul, 1, full(3, a))", f32(1e12), f32(1e13)),
            ("scan(add, 0, full(3, a))", u8(85), u8(86)),
            ("map(lambda e: e + e, [a])", i8(63), i8(64)),
        ],
    )
    def test_checks(self, formula, fine, bad):
        body = inside("Safe", text(formula, id="checked"))
        same(run(body, a=fine), run(formula, a=fine), 1e-6)
        stops(body, "'checked'.*(overflow|NaN)", a=bad)

    def test_it_reaches_upstream_as_far_as_another_context(self):
        gives(inside("Safe", op("neg", inside("Gpu", text("a + a")))), i8(56), a=i8(100))

    @pytest.mark.parametrize(
        "function",
        [op("neg"), text("lambda e: -e"), node("Closure", op("sub"), 0), node("Compose", op("neg"), op("copy"))],
    )
    def test_a_function_is_checked_as_its_own_context_says_wherever_it_is_called(self, function):
        stops(node("Map", inside("Safe", function), sym("a")), "overflow", a=u8([0, 1]))
        gives(inside("Safe", node("Map", inside("Gpu", function), sym("a"))), u8([0, 255]), a=u8([0, 1]))

    def test_a_node_inside_and_outside_is_checked_only_inside(self):
        twice = text("a + a")
        gives(when(text("a > 63"), twice, inside("Safe", twice)), i8(-56), a=i8(100))

    def test_a_scatter_that_adds(self):
        body = inside("Safe", atomic("full(2, u8(0))[j % 2]", "a", combine="add"))
        gives(body, u8([254, 127]), j=K, a=u8(127))
        stops(body, "overflow", j=K, a=u8(128))


class TestCompileTime:
    def test_meta_leaves_only_a_table(self):
        r = reg(text("iota(4)"))
        body = node("Meta", text("filter(lambda e: e > 0, r)", r=loop(3, put(r, op("add", r, r)))))
        gives(body, i64([8, 16, 24]))
        assert [root.op for root in elaborate(program_graph(body)).checked().roots] == ["table"]

    def test_its_result_serves_as_a_size_an_axis_and_a_literal(self):
        gives(op("sum", sym("a"), node("Meta", text("sum(iota(2))"))), M.sum(1, dtype=i32), a=M)
        gives(op("mul", sym("d"), node("Meta", text("[0.1, 0.2][1]"))), f64(0.2), d=f64(1))

    def test_inside_a_function_it_may_use_constant_arguments(self):
        gives(node("Apply", fn("e", node("Meta", text("sum(f16(iota(e)))"))), 4), f16(6))


class TestWishes:
    def test_each_leaves_its_mark(self):
        assert marks(node("Pipe", node("Tiled", reg(text("v * 2")), size=8), "first"), v=V) == [
            ("register", None),
            ("tiled", 8),
            ("stage", "first"),
        ]
        assert marks(node("Map", inside("Cpu", double), v), v=V) == [("cpu", None)]

    def test_a_layout_next_to_an_input_or_an_output_is_part_of_the_signature(self):
        inner = node("Map", text("lambda p: p"), node("SoALayout", under("Ownership", sym("p"), ownership="Shared")))
        program = elaborate(
            program_graph(node("SoAMap", text("lambda p: p"), node("AoSLayout", inner)), p=POINTS)
        ).checked()
        assert [argument.split for argument in (*program.inputs, *program.outputs)] == [True, True]
        assert {part.attr.kind for part in walk(program.roots) if part.op == "mark"} == {"aos"}

    @pytest.mark.parametrize(
        ("output", "ownership", "owned"),
        [("x", "Owned", True), ("x", "Linear", True), ("y", "Owned", False), ("x", "Shared", False)],
    )
    def test_an_owned_input_holds_the_output_of_its_name(self, output, ownership, owned):
        x = under("Ownership", sym("x", "f32[n]"), ownership=ownership)
        program = elaborate(graph_of(export(output, text("a * a", a=x)))).checked()
        assert [argument.owned for argument in (*program.inputs, *program.outputs)] == [owned, owned]

    def test_an_output_that_may_not_fit_its_owned_input_gets_its_own_memory(self):
        x = under("Ownership", sym("x", "f32[n]"), ownership="Owned")
        graph = graph_of(export("x", text("filter(lambda e: e > 0, a)", a=x)))
        assert ["memory of its own" in found.message for found in elaborate(graph).diagnostics] == [True]
        same(run_graph(graph, x=V)["x"], V[V > 0])

    def test_a_literal_takes_a_constraints_type(self):
        gives(under("Type", text("(1, 2)"), type="(u8, f16)"), np.array((1, 2), [("f0", u8), ("f1", f16)]))
        gives(under("Type", 7, type="u8[n]"), u8([7, 7, 7]), j=K)

    def test_a_constraints_sizes_are_compared_at_run_time_if_need_be(self):
        body = under("Type", text("filter(lambda e: e > 0, j)"), type="i32[n - 1]")
        gives(body, i32([4, 7]), j=K)
        stops(body, "size", j=K + 1)

    @pytest.mark.parametrize(
        ("effect", "body"),
        [
            ("Pure", text("sum(shift(j, 1, 0) // 2) + (1, 2)[0]")),
            ("ReadOnly", text("j[0]")),
            ("WriteOnly", put(text("j[0]"), 1)),
            ("ReadWrite", put(text("j[0]"), 1, combine="add")),
            ("Panic", when(text("n > 0"), text("j[0]"), trap("empty"))),
            ("Diverge", loop(False, put(reg(0), 1))),
        ],
    )
    def test_the_least_effect_that_a_body_passes(self, effect, body):
        order = ["Pure", "ReadOnly", "WriteOnly", "ReadWrite", "Panic", "Diverge"]
        passes = [name for name in order if elaborate(program_graph(under("Effect", body, effect=name), j=K)).program]
        assert passes == [name for name in order[order.index(effect) :] if (effect, name) != ("ReadOnly", "WriteOnly")]

    def test_references_may_be_dropped_as_often_as_they_are_held(self):
        first, second = text("v * 2"), text("v * 2")
        owned = under("Ownership", v, ownership="Owned")
        either = when(text("n > 1"), node("ResourceDrop", second), node("ResourceDrop", second))
        drops = (
            node("ResourceDrop", target)
            for target in (first, node("ResourceClone", first), owned, node("ResourceClone", j))
        )
        gives(seq(*drops, either, sym("n")), i64(3), v=V, j=K)

    def test_a_cleanup_is_evaluated(self):
        stops(node("LifeCycle", j, unless("j[0] > 0", trap("cleaning"))), "cleaning", j=K)


class TestImports:
    def test_a_module_comes_before_a_file_and_a_file_before_the_library(self, tmp_path):
        def value(*others):
            graph = graph_of(
                export("out", node("Import", module="std", symbol="gelu")), *others, path=tmp_path / "main"
            )
            return run_graph(graph)["out"]

        save(graph_of(export("gelu", 2)), tmp_path / "std.ikun.json")
        assert (value(node("Module", export("gelu", 1), name="std")), value()) == (1, 2)

    def test_it_captures_no_parameter(self):
        module = node("Module", export("f", text("lambda d: d + e")), name="m")
        same(run(each(node("Apply", node("Import", module="m", symbol="f"), e)), module, j=K, e=i32(100)), K + 100)

    def test_files_import_from_files(self, tmp_path):
        save(graph_of(node("Module", export("f", double), name="inner")), tmp_path / "b.ikun.json")
        quadruple = node("Compose", *[node("Import", module="b", symbol="f")] * 2)
        save(graph_of(export("g", quadruple), export("demo", sym("unused", "f32"))), tmp_path / "a.ikun.json")
        body = node("Map", node("Import", module="a", symbol="g", id="import"), sym("j", "i32[n]"))
        graph = graph_of(export("out", body), path=tmp_path / "main")
        same(run_graph(graph, j=K)["out"], 4 * K)
        assert all("import" in part.origins for part in walk(elaborate(graph).program.roots) if part.op == "mul")
