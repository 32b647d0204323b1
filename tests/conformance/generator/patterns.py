"""Rules for the shapes that have schedules of their own, and for near misses of them.

The other rules would all but never make a matrix product, or a row that is folded and then read again.
"""

from tests.conformance.generator.core import formula, rule
from tests.conformance.generator.terms import EXACT, SMALL, Struct, Term, Type
from tests.model.graphs import inside, loop, node, op, put, reg, text, under

PATTERNS = []


def pattern(*ranks):
    def register(make):
        PATTERNS.append(make)
        return rule(1, lambda type: type.is_number and len(type.shape) in ranks)(make)

    return register


def mixed(g, scalar, *terms):
    """Some arithmetic that needs every one of the terms. The first has the shape of the result."""
    result, *others = (g.converted(term, scalar) for term in terms)
    for other in others:
        a, b = g.tamed(result, 15), g.tamed(other, 15)
        source = g.pick(["a + b", "a * b", "a * b", "b - a", "max(a, b)", "a + 1 if a > b else b", "abs(a - b)"])
        result = formula(source, result.type, a.bound * b.bound + a.bound + b.bound, a=a, b=b)
    return result


def some(g, *makers):
    """The results of a few of them, or of none."""
    return [make() for make in makers if g.chance(0.25)]


def source(g, shape, depth, scope, scalar):
    type = Type(scalar if g.chance(0.75) else g.scalar(), tuple(shape))
    return g.value(type, depth if g.chance(0.15) else 0, scope)


def element(g, indices, depth, scope, scalar):
    """An array's element at those index parameters, which its axes may take in any order."""
    indices = indices[:: g.pick([1, 1, -1])]
    array = source(g, [index.below for index in indices], depth, scope, scalar)
    return Term(
        op("get_index", array.draft, *(index.draft for index in indices)), Type(array.type.element), array.bound
    )


def folded(g, vector):
    """Any fold along the first axis that is safe when that is empty."""
    type, most = vector.type.row, vector.type.shape[0].most
    sums = ["sum(a)"] * 4 if SMALL * most < EXACT["f32"] else []
    others = ["reduce(max, 0, a)", "reduce(lambda l, r: l if r == 0 else r, 0, a, associative=True)"]
    if not type.shape:
        others += ["argmin(a) if len(a) > 0 else 0", "sum(a > 1)", "sum(filter(lambda v: v > 0, a) * 0 + 1)"]
    call = g.pick(sums + others)
    a = g.tamed(vector, max(EXACT["f32"] / (most + 1), 1))
    return formula(f"{type.element}({call})", type, max(a.bound, 1) * most * 1.01 + SMALL, a=a)


def tabulated(g, indices, body):
    shape = tuple(index.below for index in indices)
    draft = op("tabulate", g.function(indices, body), *(size.draft for size in shape))
    return Term(draft, Type(body.type.element, (*shape, *body.type.shape)), body.bound)


def _indices(g, shape):
    return [g.parameter(Type("i64"), below=size) for size in shape]


@pattern(1, 2, 3)
def product(g, type, depth, scope):
    scalar, at = type.element, _indices(g, type.shape)
    *batch, i, j = at if len(at) > 1 else at * 2
    (k,) = _indices(g, [g.size(-1, scope)])

    def read(*indices):
        return element(g, indices, depth, scope, scalar)

    left, right = read(*batch, i, k), read(*batch[: g.pick([0, 1])], k, j) if i is not j else read(k)
    extra = some(g, lambda: read(k), lambda: g.pick([i, j, k, read(i)]))
    folds = [mixed(g, scalar, left, right, *extra), *some(g, lambda: mixed(g, scalar, right, left))]
    totals = [folded(g, tabulated(g, [k], term)) for term in folds]
    return tabulated(g, at, mixed(g, scalar, *totals, *some(g, lambda: read(j), lambda: read(*at))))


@pattern(1, 2, 3)
def row_statistics(g, type, depth, scope):
    scalar, keeps_rows = type.element, len(type.shape) == 3 or (len(type.shape) == 2 and g.chance(0.8))
    shape = type.shape if keeps_rows else (*type.shape, g.size(-1, scope))
    array = source(g, shape, depth, scope, scalar)

    def of_row(row):
        if len(row.type.shape) > 1:
            return g.mapped(row, of_row)
        row = mixed(g, scalar, row, *some(g, lambda: source(g, shape[-1:], 0, scope, scalar)))
        held = g.pick(["a", "a", "a", "shift(a, 1, 0)", "scan(max, 0, a)", "a[len(a) - 1 - iota(len(a))]"])
        draft = g.pick([row.draft, row.draft, reg(row.draft), node("Pipe", row.draft, "row")])
        row, other = Term(draft, row.type, row.bound), formula(held, row.type, row.bound, a=draft)
        folds = [folded(g, row)]
        folds += [folded(g, mixed(g, scalar, other, folds[0]))] * g.chance(0.6)
        return mixed(g, scalar, *[g.pick([row, other])] * keeps_rows, *folds)

    return g.mapped(array, of_row)


@pattern(1)
def all_pairs(g, type, depth, scope):
    scalar, inner = type.element, g.pick([(), (g.literal_size(g.pick([3, 4, 8])),), (g.size(-1, scope),)])
    points, others = (source(g, (size, *inner), depth, scope, scalar) for size in (*type.shape, g.size(-1, scope)))

    def of_point(point):
        pairs = g.mapped(others, lambda other: (folded if inner else lambda _, a: a)(g, mixed(g, scalar, other, point)))
        return mixed(g, scalar, *(folded(g, pairs) for _ in range(g.pick([1, 1, 3]))))

    return g.mapped(points, of_point)


def _tap(g, array, at, offsets, border):
    """The element near `at`, with one of the usual ways to handle the border."""
    ports = {"a": array} | {f"i{axis}": index for axis, index in enumerate(at)}
    ports |= {f"n{axis}": index.below for axis, index in enumerate(at) if border != "zero"}
    ports |= {f"d{axis}": offset for axis, offset in enumerate(offsets)}
    spelling = {"clamp": "clamp(i# + d#, 0, n# - 1)", "wrap": "(i# + d#) % n#"}.get(border, "i# + d#")
    places = ", ".join(spelling.replace("#", str(axis)) for axis in range(len(at)))
    within = " and ".join(f"0 <= i{axis} + d{axis} < n{axis}" for axis in range(len(at)))
    written = {"zero": f"get_or(a, 1, {places})", "guard": f"a[{places}] if {within} else 2"}.get(
        border, f"a[{places}]"
    )
    return formula(written, Type(array.type.element), max(array.bound, 2), **ports)


def _neighbourhood(g, array, scope):
    """A stencil on `array`: of shifts, of indices, or a fold over a window."""
    type, borders = array.type, ["clamp", "clamp", "wrap", "zero", "guard"]
    style, border, at = g.pick(["shifts", "shifts", "taps", "window"]), g.pick(borders), _indices(g, type.shape)
    steps = [0, 0, 1, -1, 1, -1, *g.pick([[], [], [2, -2], [5, -9]])]
    if style == "shifts":
        taps, moves = [array], g.pick([["shift"], ["shift"], ["roll"], ["shift", "roll"]])
        for _ in range(g.pick([1, 2, 4, 5])):
            written = f"{g.pick(moves)}(a, {g.pick(steps[2:])}, {g.pick([-1, 0, len(at) // 2])})"
            taps.append(formula(written, type, array.bound, a=g.pick([array, array, taps[-1]])))
        return mixed(
            g, type.element, *taps, *some(g, lambda: source(g, type.shape[g.pick([0, 1]) :], 0, scope, type.element))
        )
    if style == "taps":
        taps = [_tap(g, array, at, [g.pick(steps) for _ in at], border) for _ in range(g.pick([2, 3, 5]))]
        return tabulated(g, at, mixed(g, type.element, *taps, *some(g, lambda: g.pick(at))))
    width = g.pick([3, 3, 2, 5, 7, 19])
    window = _indices(g, [g.literal_size(width)] * min(len(at), g.pick([1, 2]) if width < 9 else 1))
    offsets = [0] * (len(at) - len(window)) + [op("sub", index.draft, width // 2) for index in window]
    tap = _tap(g, array, at, offsets[:: g.pick([1, 1, -1])], border)
    total = tabulated(g, window, mixed(g, type.element, tap, element(g, window, 0, scope, type.element)))
    while total.type.shape:
        total = folded(g, total)
    return tabulated(g, at, total)


@pattern(1, 2, 3)
def stencil(g, type, depth, scope):
    array = g.converted(source(g, type.shape, depth, scope, type.element), type.element)
    result = _neighbourhood(g, array, scope)
    if g.chance(0.6):
        return result
    staged = Term(node("Pipe", result.draft, "pass"), type, result.bound) if (is_staged := g.chance(0.5)) else result
    result = _neighbourhood(g, g.tamed(staged, EXACT["bf16"]), scope)
    return Term(inside("Spatial", result.draft), type, result.bound) if is_staged and g.chance(0.5) else result


@pattern(1, 2, 3)
def repeated_stencil(g, type, depth, scope):
    now, before = (Term(reg(g.value(type, depth * g.chance(0.2), scope, SMALL).draft), type) for _ in range(2))
    is_wave = g.chance(0.25)
    after = mixed(g, type.element, _neighbourhood(g, now, scope), *[before] * is_wave)
    after = formula(g.wrapped("a"), type, a=after) if type.is_float else after
    rounds = g.pick([text("a % 11", a=g.leaf(Type("i32"), scope).draft), g.pick([1, 2, 3, 4, 5, 8, 9])])
    draft = loop(rounds, put(now.draft, after.draft), *[put(before.draft, now.draft)] * is_wave)
    return Term(op("get_index", draft, g.pick([0, 1])) if is_wave else draft, type)


@pattern(2, 3)
def across_the_grain(g, type, depth, scope):
    at = _indices(g, type.shape)
    orders = [at[::-1], [*at[:-2], at[-1], at[-2]], at, at[-1:], at[:1]]
    reads = [
        element(g, order, depth, scope, type.element)
        for order in [orders[g.pick([0, 1])], *some(g, *[lambda: g.pick(orders)] * 4)]
    ]
    return tabulated(g, at, mixed(g, type.element, *reads))


@pattern(1, 2)
def bins(g, type, depth, scope):
    count, updates = (
        g.literal_size(g.pick([2, 7, 64, 256, 5000])),
        [g.size(-1, scope) for _ in range(g.pick([1, 1, 2]))],
    )
    combine = g.pick(["add", "add", "min", "max"]) if EXACT.get(type.element, 1 << 24) >= 1 << 24 else "max"
    where = text(f"i32(a) % {count.literal}", a=source(g, updates, depth, scope, g.integer()).draft)
    values = g.pick([1, g.value(Type(type.element, tuple(updates)), 0, scope, SMALL).draft])
    base = g.value(Type(type.element, (count,)), 0, scope, SMALL)
    filled = under("Atomic", put(op("get_index", base.draft, where), values, combine=combine))
    index = g.leaf(type.of("i32"), scope)
    return formula(f"a[i % {count.literal}]", type, EXACT["f32"], a=filled, i=index)


@rule(1, lambda type: len(type.shape) == 1 and not type.is_plain)
def records(g, type, depth, scope):
    fields = type.element.fields
    array = g.minor(type.of(g.pick([type.element, Struct((fields[0],) * 3, True)])), depth, scope)

    def of_record(record):
        parts = [g.converted(record, s) if s == "bool" else mixed(g, s, record, record) for s in fields]
        return g.joined(type.element, parts, max(part.bound for part in parts))

    return g.mapped(array, of_record)


PATTERNS.append(records)


@pattern(2, 3)
def column_statistics(g, type, depth, scope):
    scalar = type.element

    def of_plane(plane):
        if len(plane.type.shape) > 2 and g.chance(0.7):
            return g.mapped(plane, of_plane)
        plane = g.converted(plane, scalar)
        folds = [folded(g, plane)]
        folds += [folded(g, mixed(g, scalar, plane, folds[0]))] * g.chance(0.6)
        return mixed(g, scalar, plane, *folds)

    return of_plane(source(g, type.shape, depth, scope, scalar))


def _for_each_row(g, array, make):
    """`make` on the whole of `array`, or in a Map over it."""
    if len(array.type.shape) > 1 and g.chance(0.7):
        return g.mapped(array, lambda row: _for_each_row(g, row, make))
    return make(array)


@pattern(1, 2, 3)
def repeated_folds(g, type, depth, scope):
    def rounds(start):
        now = Term(reg(g.tamed(start, SMALL).draft), start.type)
        after = _for_each_row(g, now, lambda part: mixed(g, type.element, part, folded(g, part)))
        after = formula(g.wrapped("a") if start.type.is_float else "a % 7", start.type, a=after)
        counter = reg(0)
        count = g.pick([2, 3, text("i < 3 and (i < 1 or len(a) == 0 or any(a[0] > 2))", i=counter, a=now.draft)])
        count = count if len(start.type.shape) == 2 or isinstance(count, int) else text("i < 2", i=counter)
        draft = loop(count, put(now.draft, after.draft), put(counter, op("add", counter, 1)))
        return Term(op("get_index", draft, 0), start.type)

    return _for_each_row(g, g.converted(source(g, type.shape, depth, scope, type.element), type.element), rounds)


@pattern(1, 2, 3)
def updates_in_turn(g, type, depth, scope):
    def rounds(start):
        now, counter = reg(g.tamed(start, SMALL).draft), reg(text("i64(0)"))

        def at(array):
            return text(f"a[(i * {g.pick([1, 3])} + {g.pick([0, 1, 2])}) % len(a)]", a=array, i=counter)

        def step(array, left):
            new = text("(a * 2 + b) % 7", a=at(g.pick([array, now])), b=at(now))
            changed = put(at(array), new, combine=g.pick(["set", "set", "max"]))
            changed = step(changed, left - 1) if left and g.chance(0.5) else changed
            if left and g.chance(0.4):
                other = g.pick([array, step(array, 0)])
                return node("Choice", text(f"i % 3 == {g.pick([0, 1])}", i=counter), changed, other)
            return changed

        draft = loop(text("min(len(a), 5)", a=start.draft), put(now, step(now, 2)), put(counter, op("add", counter, 1)))
        return Term(op("get_index", draft, 0), start.type)

    return _for_each_row(g, g.converted(source(g, type.shape, depth, scope, type.element), type.element), rounds)


@pattern(2, 3)
def checked_folds(g, type, depth, scope):
    """A fold that would fail for some rows or columns, in an arm that they do not take."""
    scalar, at = type.element, _indices(g, type.shape)
    table = source(g, [g.size(-1, scope) for _ in range(2)], depth, scope, scalar)
    key = element(g, g.pick([at[:1], at[-1:], at[:-1]]), 0, scope, "i32")
    key = g.converted(key, "i64")
    row = formula("t[k]", table.type.row, table.bound, t=table, k=key)
    total = folded(g, mixed(g, scalar, row, *some(g, lambda: element(g, at[:1], 0, scope, scalar))))
    own = g.converted(element(g, at, 0, scope, scalar), scalar)
    taken = mixed(g, scalar, own, total)
    written = f"a if 0 <= k < len(t){g.pick(['', ' and e > 1', ' and e != 0'])} else e"
    return tabulated(g, at, formula(written, own.type, max(taken.bound, own.bound), a=taken, k=key, t=table, e=own))
