"""What the language promises of errors, sizes, ownership and names, where no random graph goes."""

import numpy as np

from tests.conformance.cases import Cases, Stops, added, normal, over
from tests.model.graphs import (
    f16,
    f32,
    fn,
    i8,
    i32,
    i64,
    inside,
    loop,
    node,
    op,
    put,
    reg,
    sym,
    text,
    u8,
    u64,
    under,
    when,
)  # fmt: skip

PROMISES = Cases()
k, table, v = sym("k", "i32[n]"), sym("table", "i32[m]"), sym("v")
RANGE = Stops("range")


def on_integers(name, body, *runs):
    """Each run is the values of `k`, then of `table` if the graph has it, and the answer."""
    named = [(dict(zip(("k", "table"), map(i32, given))), want) for *given, want in runs]
    PROMISES.add(name, body, *((given, want if isinstance(want, Stops) else i32(want)) for given, want in named))


def for_each(body):
    return node("Map", fn("v", body), k)


# After an error loops still end, and the kernel stays usable
at = reg(v)
root = loop(text("k[at] != at", k=k, at=at), put(at, text("k[at]", k=k, at=at)))
on_integers("while_in_a_thread_fails", for_each(root), ([1, 9, 1, 2], RANGE), ([0, 0, 1], [0, 0, 0]))
at = reg(k)
walked = loop(text("any(at != 2)", at=at), put(at, text("table[at]", table=table, at=at)))
on_integers("while_over_arrays_fails", walked, ([0, 1], [1, 7], RANGE), ([0, 1], [1, 2, 2], [2, 2]))
count = reg(0)
endless = loop(True, put(count, when(op("gt", count, v), node("Trap", 'it\'s "over" \\ %s {x}'), op("add", count, 1))))
on_integers("only_a_trap_ends_the_loop", for_each(endless), ([4, 9], Stops(r'it\'s "over" \\ %s \{x}')), ([], []))
stepped = when(op("gt", count, v), node("Trap", "over"), text("count * 3 + 1", count=count))
on_integers(
    "trap_ends_a_long_repeat",
    for_each(loop(text("i64(v) << 40"), put(count, stepped))),
    ([4], Stops("over")),
    ([0], [0]),
)
for context in ("Cpu", "Async", "Spatial"):
    on_integers(
        f"error_in_{context.lower()}_context",
        op("add", inside(context, text("k[k]", k=k)), 1),
        ([0, 5], RANGE),
        ([1, 0], [1, 2]),
    )

# No error comes from code that would not have run
total = reg(0)
summed = loop(v, put(total, text("total + table[3]", total=total, table=table)))
on_integers("loop_of_no_rounds", for_each(summed), ([0, -1], [], [0, 0]), ([0, 1], [], RANGE), ([2], [0, 0, 0, 4], [8]))
rare = text("map(lambda v: sum(table[k]) if v > 1 else 0, k)", k=k, table=table)
on_integers("fold_in_a_rare_arm", rare, ([1, 1], [], [0, 0]), ([0, 2], [1], RANGE), ([0, 2], [1, 2, 4], [0, 5]))
on_integers(
    "filter_guards",
    text("sum(12 // filter(lambda v: 12 // v > 1, filter(lambda v: v != 0, k)))", k=k),
    ([0, 3, 12, 4], 7),
)
on_integers("array_choice_guards_nothing", text("12 // k if k != 0 else 0", k=k), ([1, 0], Stops("zero")))

# Sizes and indices
halves = "filter(lambda u: u > v, k) + filter(lambda u: u < v, k)"
matched = text(f"map(lambda v: sum({halves}), table)", k=k, table=table)
on_integers("sizes_compared_in_a_map", matched, ([3, -1], [0, 5], Stops("size")), ([3, -1], [0], [2]))
on_integers("negative_size", text("map(lambda v: i32(sum(iota(v))), k)", k=k), ([3, -1], Stops("negative")), ([3], [3]))
PROMISES.add(
    "indices_past_32_bits",
    over("k[i]", k=k, i="u64[m]"),
    *(({"k": i32([5, 6]), "i": u64([index])}, RANGE) for index in (2**32, 2**63 + 1)),
    ({"k": i32([5, 6]), "i": u64([1])}, i32([6])),
)
PROMISES.add(
    "narrow_input_as_a_size",
    over("sum(reshape(x, w, n // i64(w)), 1)", x="f32[n]", w="i8"),
    *(
        ({"x": np.ones(6, f32), "w": i8(w)}, want)
        for w, want in [(-3, Stops("negative")), (4, Stops("size")), (2, f32([3, 3]))]
    ),
)


@PROMISES.at([3000], text("iota(n) * 2654435761 % 1000003 + iota(n) ** 3 // 7 + i64(k[iota(n) * 2654435761 % n])", k=k))
def index_arithmetic_past_32_bits(rng, n):
    k, i = rng.integers(9, size=n, dtype=i32), np.arange(n)
    return {"k": k}, i * 2654435761 % 1000003 + i**3 // 7 + k[i * 2654435761 % n]


# A long chain of checks or of choices is not a deep nest
followed, branches = k, v
for step in range(70):
    followed = text("k[(at + 1) % 3]", k=k, at=followed)
    branches = when(op("eq", v, step), text(f"k[{step % 3}] + {step}", k=k), branches)
on_integers("chain_of_gathers", followed, ([0, 1, 2], [1, 2, 0]), ([0, 1], RANGE))
on_integers("chain_of_choices", for_each(branches), ([0, 67, 99], [0, 134, 99]), ([0, 2], RANGE))

_ROOT = node("CrossLangCall", sym("x", "f16[n]"), language="c", module_path="", function_name="sqrtf", type="f32")
PROMISES.add("foreign_call_on_halves", _ROOT, ({"x": f16([4, 9])}, f32([2, 3])))

# An Owned output has the value that it would have had anyway
a, b = (under("Ownership", sym(name, "f32[n]"), ownership="Owned") for name in "ab")


@PROMISES.at([3000], {"a": text("a + roll(b, 1, 0)", a=a, b=b), "b": a, "c": text("b - a", a=a, b=b)})
def owned_inputs_cross(rng, n):
    a, b = normal(rng, 2, n)
    return {"a": a, "b": b}, {"a": a + np.roll(b, 1), "b": a, "c": b - a}


@PROMISES.at([3000], {"a": added(a, k, a)})
def owned_scatter_of_itself(rng, n):
    a, k = f32(rng.integers(9, size=n)), rng.integers(n, size=n, dtype=i32)
    return {"a": a, "k": k}, {"a": f32(a + np.bincount(k, a, n))}


# Records may nest, hold arrays and mix widths
NESTED = np.dtype([("a", u8), ("p", f32, (3,)), ("inner", [("keep", bool), ("h", f16), ("w", i64)])])


@PROMISES.at(
    [70, 0], over("filter(lambda r: r.inner.keep, s)", s="{a: u8, p: f32[3], inner: {keep: bool, h: f16, w: i64}}[n]")
)
def nested_records(rng, n):
    s = np.zeros(n, NESTED)
    s["a"], s["p"] = rng.integers(256, size=n), normal(rng, n, 3)
    s["inner"]["keep"], s["inner"]["h"], s["inner"]["w"] = (
        rng.random(n) < 0.5,
        normal(rng, n),
        rng.integers(2**60, size=n),
    )
    return {"s": s}, s[s["inner"]["keep"]]


_SET = added(text("full(3, full(70, 0))"), op("mod", k, 3), text("map(lambda i: full(70, i32(i)), iota(n))"), "set")
on_integers(
    "colliding_rows_do_not_mix", text("sum(map(lambda row: all(row == row[0]), rows))", rows=_SET), (range(300), 3)
)


_TIMES = "lambda l, r: map(lambda p: map(lambda q: dot(p, q), transpose(r)), l)"


@PROMISES.at([3000], over(f"scan({_TIMES}, [[1, 0], [0, 1]], m, associative=True)", m="i32[n, 2, 2]"))
def running_product_of_matrices(rng, n):
    shears, products = i32([[[1, 1], [0, 1]], [[1, 0], [1, 1]]])[rng.integers(2, size=n)], [np.eye(2, dtype=i32)]
    for shear in shears:
        products.append(products[-1] @ shear)
    return {"m": shears}, np.array(products[1:])


# Names are the user's, whatever C or the Python of the launch plan makes of them
_NAMES = ["self", "np", "host", "lambda", "min", "status", "x.y", "0"]


@PROMISES.at([5], {name: text("int = a[k]\nint * int", a=sym(name, "f32[WIDTH]"), k=k) for name in _NAMES})
def names_of_the_launch_plan(rng, n):
    given, k = dict(zip(_NAMES, normal(rng, len(_NAMES), n))), rng.integers(n, size=3, dtype=i32)
    return given | {"k": k}, {name: values[k] ** 2 for name, values in given.items()}
