"""Every kind of node at work, and the graphs that must be refused."""

import numpy as np

from ikun.model.document.file import dumps
from tests.conformance.cases import Case, Cases, Stops, normal, over
from tests.conformance.workloads import binomial, blur, particle_state, particle_step, particles, picture
from tests.model.graphs import (
    export,
    f32,
    f64,
    fn,
    graph_of,
    i32,
    i64,
    inside,
    loop,
    node,
    op,
    put,
    reg,
    seq,
    sym,
    text,
    under,
    when,
)  # fmt: skip

KINDS = Cases()
x, k, v = sym("x", "f32[n]"), sym("k", "i32[n]"), sym("v")
twice, positive = text("lambda v: v * 2"), text("lambda v: v > 0")
doubled = node("Map", twice, x)


def on_floats(name, body, answer, *others, **options):
    def runs(rng):
        return [({"x": (x := normal(rng, n))}, answer(x)) for n in (0, 1, 33, 5003)]

    KINDS.append(Case(name, [export("out", body), *others], runs, 1e-5, **options))


def on_integers(name, body, *pairs):
    KINDS.add(name, body, *(({"k": i32(k)}, want if isinstance(want, Stops) else i32(want)) for k, want in pairs))


def on_each(name, f, answer, *others, **options):
    on_floats(name, node("Map", f, x), answer, *others, **options)


def times(factor):
    return lambda x: x * factor


# Functions
on_each("compose", node("Compose", twice, text("lambda v: v + 1")), lambda x: 2 * (x + 1))
on_each("closure", node("Closure", text("lambda a, v: a - v"), 3.0), lambda x: 3 - x)
on_each("function_of_function", node("Apply", text("lambda f: lambda v: f(f(v))"), twice), times(4))
on_floats(
    "generic_function", op("add", doubled, op("f32", node("Apply", twice, op("len", x)))), lambda x: 2 * x + 2 * len(x)
)
tripled = node("Apply", fn("v", op("mul", v, 3)), op("add", v, 1))
on_each("shadowing", fn("v", op("sub", tripled, v)), lambda x: 3 * (x + 1) - x)
on_each("port_is_not_captured", fn("v", text("(lambda v: v - outer)(1.0)", outer=v)), lambda x: 1 - x)
root = seq(when(op("lt", v, 0), node("Return", -1.0), seq()), op("sqrt", v))
on_each("return", fn("v", root), lambda x: np.where(x < 0, -1, abs(x) ** 0.5))
on_floats("constant_choice", when(True, x, op("neg", x)), times(1))
on_floats("array_choice", when(op("gt", x, 0), x, 0.0), lambda x: x.clip(0))
on_each("unfinished_corner", twice, times(2), node("Map", None, x))

# Modules and foreign code
definition = export("double", twice)
on_each("module", node("Import", module="mine", symbol="double"), times(2), node("Module", definition, name="mine"))
helpers = {"helpers.ikun.json": dumps(graph_of(definition))}
on_each("import_of_file", node("Import", module="helpers", symbol="double"), times(2), files=helpers)
cube = node("CrossLangCall", v, language="c", module_path="cube.h", function_name="cube", type="f32")
on_each("foreign", fn("v", cube), lambda x: x**3, files={"cube.h": "float cube(float v) { return v * v * v; }\n"})

# Schedules, stages and contexts change no value
magnitude = node("Reduce", op("add"), 0.0, op("abs", x))
for kind, setting in {"Tiled": {"size": 96}, "Unrolled": {"factor": 3}, "Vectorized": {"width": 2}}.items():
    on_floats(kind.lower(), node(kind, doubled, **setting), times(2))
    on_floats(f"{kind.lower()}_map", node(f"{kind}Map", twice, x, **setting), times(2))
    on_floats(f"{kind.lower()}_reduce", node(kind, magnitude, **setting), lambda x: f32(f64(abs(x)).sum()))
on_floats("gpu_and_cpu_maps", node("GpuMap", twice, node("CpuMap", twice, node("GpuMap", twice, x))), times(8))
first = node("Pipe", op("add", x, 1), "first")
on_floats("pipe", node("Map", twice, first), lambda x: 2 * (x + 1), cuda_shows=r"void\s[^;{]*first")
for context in ("Gpu", "Cpu", "Async", "Spatial", "Resource", "Safe"):
    on_floats(f"{context.lower()}_context", op("add", inside(context, doubled), x), times(3))


@KINDS.at(
    [(2, 7), (67, 130)], inside("Spatial", binomial(node("Pipe", binomial(picture, 1), "across"), 0)), tolerance=1e-5
)
def spatial_stages(rng, h, w):
    return blur(rng, h, w)


@KINDS.at([301], node("AoSLayout", node("Map", particle_step, node("SoALayout", particle_state))), tolerance=1e-5)
def soa_to_aos(rng, n):
    return particles(rng, n)


@KINDS.at([301], node("SoAMap", particle_step, particle_state), tolerance=1e-5)
def soa_map(rng, n):
    return particles(rng, n)


squares = text("i32(iota(8) * iota(8))")
on_integers("meta", op("get_index", node("Meta", squares), k), ([0, 7, 3], [0, 49, 9]))
on_integers("comptime_context", op("add", k, inside("Comptime", op("sum", squares))), ([1], [141]))
on_integers("safe_overflow", inside("Safe", op("mul", k, k)), ([65536], Stops("overflow")), ([9], [81]))

# Constraints and resources
on_floats("type_constraint", op("mul", x, under("Type", 2, type="f32")), times(2))
on_floats("pure", under("Effect", doubled, effect="Pure"), times(2))
on_floats("copy", op("copy", op("copy", x)), times(1))
linear = under("Ownership", x, ownership="Linear")
on_floats("linear", node("Map", twice, linear), times(2))
scratch = node("Pipe", doubled, "scratch")
scoped = node("LifeCycle", scratch, node("ResourceDrop", scratch))
on_floats("life_cycle", op("add", scoped, node("ResourceClone", scoped)), times(4))


@KINDS.at([70001], {"x": text("a[n - 1 - iota(n)]", a=under("Ownership", x, ownership="Owned"))})
def owned_reversed_in_place(rng, n):
    x = normal(rng, n)
    return {"x": x}, {"x": x[::-1]}


# Loops
a, b = reg(0), reg(1)
fibonacci = op("get_index", loop(v, put(a, b), put(b, op("add", a, b))), 0)
on_integers("updates_commit_together", node("Map", fn("v", fibonacci), k), ([-3, 0, 1, 2, 10], [0, 0, 1, 1, 55]))
outer = reg(1)
inner = reg(outer)
power_of_three = loop(v, put(outer, loop(2, put(inner, op("add", inner, outer)))))
on_integers("nested_loops", node("Map", fn("v", power_of_three), k), ([0, 1, 4], [1, 3, 81]))
halved = reg(k)
until_small = loop(op("gt", op("amax", halved), 9), put(halved, op("floordiv", halved, 2)))
on_integers("while_over_array", until_small, ([100, 7, 40], [6, 0, 2]), ([3], [3]))

# Folds, filters, scatters and traps
on_integers("ordered_fold", node("Reduce", text("lambda acc, d: acc * 10 + d"), 0, k), ([4, 0, 9, 6], 4096), ([], 0))
on_integers("ordered_scan", op("scan", op("sub"), 10, k), ([1, 2, 3], [9, 7, 4]))
natural = fn("v", when(op("lt", v, 0), node("Trap", "must not be negative"), v))
on_integers("trap", node("Map", natural, k), ([1, -1], Stops("must not be negative")), ([2], [2]))
asserted = seq(when(op("any", op("lt", k, 0)), node("Trap", "negative count"), seq()), k)
on_integers("assertion", asserted, ([1, -1], Stops("negative count")), ([2], [2]))
fractions = node("Filter", positive, node("Filter", text("lambda v: v < 1"), x))
on_floats("filter_then_map", node("Map", twice, fractions), lambda x: 2 * x[(x > 0) & (x < 1)])
on_floats("filter_then_reduce", op("sum", node("Filter", positive, x)), lambda x: f32(f64(x[x > 0]).sum()))
on_floats("filter_length", op("len", node("Filter", positive, x)), lambda x: i64(np.count_nonzero(x > 0)))
on_floats("reduce_then_map", op("sub", x, node("Reduce", op("max"), 0.0, x)), lambda x: x - x.max(initial=0))
on_floats("concat_and_slice", text("slice(concat(x, -x), n, 2 * n)", x=x), times(-1))
least = put(op("get_index", op("full", 3, 99), op("mod", k, 3)), k, combine="min")
on_integers("scatter_min", under("Atomic", least), ([9, 4, 3, 7], [3, 4, 99]), ([], [99, 99, 99]))
cleared = put(op("get_index", k, 1), 0)
on_integers("scatter_one", op("sub", cleared, k), ([5, 6, 7], [0, -6, 0]), ([5], Stops("range|bound")))

# Sizes and shapes
for name, formula, *pairs in [
    ("computed_size", "map(sum, reshape(k, n // 2, 2))", ([1, 2, 3, 5], [3, 8]), ([1, 2, 3], Stops("size|shape"))),
    ("slice_checks", "k[1:3]", ([4, 5, 6, 7], [5, 6]), ([4, 5], Stops("range|bound"))),
    ("ragged_inside", "map(lambda v: i32(sum(iota(v))) + sum(filter(lambda u: u > v, k)), k)", ([0, 4, 2], [6, 6, 5])),
    ("axes", "sum(k[:, None] * k, axis=1) + amax(permute(expand(k, 0), 1, 0), -1)", ([1, 2, 3], [7, 14, 21])),
    ("borders", "tabulate(lambda i: get_or(k, 9, i - 1), n) * 10 + roll(k, 1, 0)", ([1, 2, 3], [93, 11, 22])),
    ("unpacking", "low, high = unzip(map(lambda v: (v % 10, v // 10), k))\nlow - high", ([47, 3], [3, 3])),
    ("names_are_wires", "sixth = k[5]\nsixth if n > 5 else 0", ([1], 0), ([1, 2, 3, 4, 5, 6], 6)),
]:
    on_integers(name, text(formula, k=k), *pairs)
segments = over("tabulate(lambda i: sum(k[ends[i]:ends[i + 1]]), m)", k=k, ends="i32[m + 1]")
KINDS.add("size_expression", segments, ({"k": i32([1, 2, 4]), "ends": i32([0, 2, 2, 3])}, i32([3, 0, 4])))

REFUSED = {
    "ragged_result": (text("map(iota, k)", k=k), "size|ragged|regular"),
    "types_differ": (op("add", x, k), "f32.*i32|i32.*f32"),
    "sizes_differ": (op("add", x, sym("y", "f32[m]")), r"\bn\b.*\bm\b|\bm\b.*\bn\b"),
    "literal_too_big": (op("add", sym("b", "u8[n]"), 300), "300"),
    "integer_slash": (text("k / 2", k=k), "//"),
    "unwired_port": (node("Map", None, x), r"\bf\b"),
    "unknown_name": (text("x * gian", x=x), "gian"),
    "unknown_operator": (op("sqroot", x), "sqroot"),
    "arity": (node("Map", text("lambda a, b: a + b"), x), "parameter|argument"),
    "python_is_not_run": (text("__import__('os')._exit(7)"), "."),
    "endless_function": (text("(lambda f: f(f))(lambda f: f(f))"), "recurs|itself|infinite"),
    "wrong_type_constraint": (under("Type", x, type="i32[n]"), "i32"),
    "not_pure": (under("Effect", node("Map", natural, x), effect="Pure"), "pure"),
    "colliding_scatter": (put(op("get_index", op("full", 4, 0), k), 1, combine="add"), "atomic"),
    "meta_needs_input": (node("Meta", op("sum", x)), r"\bx\b"),
    "linear_used_twice": (op("add", op("exp", linear), op("neg", linear)), "linear"),
    "drop_borrowed": (seq(node("ResourceDrop", x), op("len", k)), "borrowed"),
    "missing_import": (node("Map", node("Import", module="nowhere", symbol="f"), x), "nowhere"),
}
"""The body of a graph's output, and what its error must say."""
