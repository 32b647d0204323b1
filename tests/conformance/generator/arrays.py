"""Rules for maps, views, gathers, scatters and records, and for sizes that are computed."""

from tests.conformance.generator.core import SIZE_RULES, formula, rule
from tests.conformance.generator.terms import EXACT, SMALL, Size, Struct, Term, Type
from tests.model.graphs import node, op, put, text, under, when

MAPS = {
    "TiledMap": {"size": [32, 96, 256, 7]},
    "UnrolledMap": {"factor": [2, 3, 8]},
    "VectorizedMap": {"width": [1, 2, 4, 8]},
    "GpuMap": {},
    "CpuMap": {},
}


def _is_array(type):
    return bool(type.shape)


@rule(14, _is_array)
def each(g, type, depth, scope):
    arrays = []
    for _ in range(g.pick([1, 1, 2])):
        inner = g.pick([type.shape[1:], type.shape[1:], (), (g.size(-1, scope),)])
        arrays.append(g.minor(Type(g.element(), (type.shape[0], *inner)), depth, scope))
    rows = [g.parameter(array.type.row, array.bound) for array in arrays]
    body = g.value(type.row, max(depth, 1), scope.inner(*rows))
    kind = g.pick(list(MAPS)) if g.chance(0.08) else "Map"
    settings = {name: g.pick(values) for name, values in MAPS.get(kind, {}).items()}
    return Term(node(kind, g.function(rows, body), *(array.draft for array in arrays), **settings), type, body.bound)


@rule(5, _is_array)
def tabulate(g, type, depth, scope):
    sizes = type.shape[: g.pick([1, 2, 3])]
    indices = [g.parameter(Type("i64"), below=size) for size in sizes]
    body = g.value(Type(type.element, type.shape[len(sizes) :]), max(depth, 1), scope.inner(*indices))
    return Term(op("tabulate", g.function(indices, body), *(size.draft for size in sizes)), type, body.bound)


@rule(1, _is_array)
def filled(g, type, depth, scope):
    size = type.shape[0]
    if size.literal and size.literal <= 5:
        items = [g.minor(type.row, depth, scope) for _ in range(size.literal)]
        return Term(op("array", *(item.draft for item in items)), type, max(item.bound for item in items))
    item = g.value(type.row, depth, scope)
    return Term(op("full", size.draft, item.draft), type, item.bound)


@rule(1, lambda type: len(type.shape) == 1 and type.is_number)
def iota(g, type, depth, scope):
    return g.converted(Term(op("iota", type.shape[0].draft), type.of("i64")), type.element)


@rule(25, lambda type: type.shape and type.shape[0].make)
def as_its_size_was_made(g, type, depth, scope):
    return type.shape[0].make(type.row, depth, scope)


@rule(4, lambda type: len(type.shape) > 1)
def permuted(g, type, depth, scope):
    order = g.pick([(1, 0)] if len(type.shape) == 2 else [(1, 0, 2), (2, 0, 1), (0, 2, 1), (1, 2, 0)])
    order += tuple(range(len(order), len(type.shape)))
    shape = tuple(type.shape[order.index(axis)] for axis in range(len(order)))
    a = g.value(Type(type.element, shape), depth, scope)
    if g.chance(0.2):
        return Term(op("reshape", a.draft, *(size.draft for size in type.shape)), type, a.bound)
    return Term(op("transpose", a.draft) if order[:2] == (1, 0) else op("permute", a.draft, *order), type, a.bound)


@rule(3, _is_array)
def moved(g, type, depth, scope):
    a = g.value(type, depth, scope)
    by = g.minor(Type(g.integer()), depth, scope).draft if g.chance(0.2) else g.pick([1, -1, 2, -3, 40])
    return Term(op(g.pick(["shift", "roll"]), a.draft, by, g.random.randrange(len(type.shape))), type, a.bound)


@rule(3, lambda type: type.shape and type.is_number)
def stencil(g, type, depth, scope):
    a = g.value(type, depth, scope, SMALL)
    move, axes = g.pick(["shift", "shift", "roll"]), range(len(type.shape))
    taps = [f"{move}(a, {g.pick([1, -1, 2, -2])}, {g.pick(axes)})" for _ in range(g.pick([1, 2, 4]))]
    return formula(" + ".join(["a", *taps]), type, SMALL * (len(taps) + 1), a=a)


def in_range(g, size, shape, depth, scope):
    """Indices of that shape, which are in range unless the size is 0."""
    known = [term for term in scope.bound if term.below is size]
    if known and not shape and g.chance(0.8):
        source = g.pick(["i", "i", "n - 1 - i", "i // 2", "max(i - 1, 0)", "min(i + 1, n - 1)", "(i + 3) % n"])
        return text(source, i=g.pick(known).draft, **({"n": size.draft} if "n" in source else {}))
    any_number = g.minor(Type(g.integer(), shape), depth, scope)
    source = g.pick(["i64(i) % n", "clamp(i64(i), 0, n - 1)", "i32(i64(i) % n)", "u32(i) % u32(n)"])
    return text(source, i=any_number.draft, n=size.draft)


def unless_empty(g, size, term, scope):
    """`term`, which would fail if the size were 0, under a Choice that guards it."""
    if size.literal or any(bound.below is size for bound in scope.bound):
        return term
    otherwise = g.leaf(term.type, scope)
    return Term(when(op("gt", size.draft, 0), term.draft, otherwise.draft), term.type, max(term.bound, otherwise.bound))


@rule(7, lambda type: len(type.shape) < 3)
def gather(g, type, depth, scope):
    split = g.random.randrange(len(type.shape) + 1)
    known = [term.below for term in scope.bound if term.below]
    size = g.pick(known) if known and g.chance(0.7) else g.size(depth, scope)
    if size.literal == 0:
        return None
    a = g.value(Type(type.element, (size, *type.shape[split:])), depth, scope)
    index = in_range(g, size, type.shape[:split], depth, scope)
    return unless_empty(g, size, Term(op("get_index", a.draft, index), type, a.bound), scope)


@rule(2, lambda type: type.is_plain)
def get_or(g, type, depth, scope):
    sizes = tuple(g.size(depth, scope) for _ in range(g.pick([1, 1, 2])))
    a = g.value(Type(type.element, sizes), depth, scope)
    indices = [g.minor(type.of(g.integer()), depth, scope).draft for _ in sizes]
    return Term(op("get_or", a.draft, g.number(type.element), *indices), type, max(a.bound, SMALL))


@rule(5, lambda type: type.shape and type.shape[0].literal != 0)
def scatter(g, type, depth, scope):
    axes = 2 if len(type.shape) > 1 and type.shape[1].literal != 0 and g.chance(0.4) else 1
    updates = g.pick([(), *[(g.size(depth, scope),)] * 3])
    combines = [
        "set",
        *["add", "add", "min", "max"] * type.is_number,
        *["bit_and", "bit_or", "bit_xor"] * type.is_integer,
    ]
    combine = g.pick(combines)
    most = updates[0].most if updates else 1
    bound = SMALL * (most + 1) if combine == "add" else SMALL
    if type.is_float and bound > EXACT[type.element]:
        combine, bound = "max", SMALL
    base = g.value(type, depth, scope, SMALL)
    indices = [in_range(g, size, updates, depth, scope) for size in type.shape[:axes]]
    if combine == "set" and updates and g.chance(0.7):  # updates that collide must agree, as any one may be kept
        values = op("get_index", g.minor(type, depth, scope, SMALL).draft, *indices)
    else:
        shape = (*(updates if combine != "set" and g.chance(0.7) else ()), *type.shape[axes:])
        values = g.minor(Type(type.element, shape), depth, scope, SMALL).draft
    draft = put(op("get_index", base.draft, *indices), values, combine=combine)
    term = Term(under("Atomic", draft) if updates else draft, type, bound)
    for size in type.shape[:axes]:
        term = unless_empty(g, size, term, scope)
    return term


@rule(25, lambda type: not type.is_plain and len(type.shape) < 2)
def struct(g, type, depth, scope):
    if type.shape and type.element.is_record:
        return None
    parts = [g.minor(type.of(scalar), depth + 1, scope) for scalar in type.element.fields]
    bound = max(part.bound for part in parts)
    return (
        Term(op("zip", *(p.draft for p in parts)), type, bound) if type.shape else g.joined(type.element, parts, bound)
    )


@rule(1.5, lambda type: type.is_plain)
def member(g, type, depth, scope):
    place = g.pick([0, 1])
    fields = (type.element, g.scalar()) if place == 0 else (g.scalar(), type.element)
    return g.member(g.value(type.of(Struct(fields, g.chance(0.5))), depth, scope), place)


def _filtered(g, depth, scope):
    source = g.minor(g.some_array(depth - 1, scope), depth, scope)
    row = g.parameter(source.type.row, source.bound)
    holds = g.value(Type("bool"), g.pick([1, 1, 2]), scope.inner(row))
    draft = node("Filter", g.function([row], holds), source.draft)
    size = Size(op("len", draft), source.type.shape[0].most)
    scope.terms.append(kept := Term(draft, source.type.row.rows(size), source.bound))

    def make(row_type, depth, scope):
        if row_type == kept.type.row and g.chance(0.6):
            return kept
        return g.mapped(kept, lambda row: g.value(row_type, depth, scope.inner(row)))

    size.make = make
    return size


def _sliced(g, depth, scope):
    whole = g.size(depth - 1, scope)
    if g.chance(0.5):
        start = text(g.pick(["min(1, n)", "n // 2", "n * 0", "min(n, 4)"]), n=whole.draft)
        stop = text(g.pick(["n", "max(n - 1, start)", "(n + start) // 2"]), n=whole.draft, start=start)
    else:
        a, b = (g.minor(Type(g.integer()), depth, scope).draft for _ in range(2))
        start = text("i64(a) % (n + 1)", a=a, n=whole.draft)
        stop = text(
            g.pick(["start + i64(b) % (n - start + 1)", "min(start + (i64(b) & 7), n)"]),
            start=start,
            b=b,
            n=whole.draft,
        )
    size = Size(op("sub", stop, start), whole.most)

    def make(row, depth, scope):
        a = g.value(row.rows(whole), depth, scope)
        return Term(op("slice", a.draft, start, stop), row.rows(size), a.bound)

    size.make = make
    return size


def _joined(g, depth, scope):
    parts = [g.size(depth - 1, scope), g.size(-1, scope)]
    size = Size(op("add", *(part.draft for part in parts)), sum(part.most for part in parts))
    if all(part.text for part in parts) and any(part.literal for part in parts):  # then the other can be solved for
        size.text = " + ".join(part.text for part in parts)

    def make(row, depth, scope):
        a, b = (g.minor(row.rows(part), depth, scope) for part in parts)
        return Term(op("concat", a.draft, b.draft), row.rows(size), max(a.bound, b.bound))

    size.make = make
    return size


def _flattened(g, depth, scope):
    parts = (g.size(-1, scope), g.size(-1, scope))
    size = Size(op("mul", *(part.draft for part in parts)), parts[0].most * parts[1].most)

    def make(row, depth, scope):
        a = g.value(Type(row.element, (*parts, *row.shape)), depth, scope)
        return Term(op("reshape", a.draft, size.draft, *(inner.draft for inner in row.shape)), row.rows(size), a.bound)

    size.make = make
    return size


def _from_data(g, depth, scope):
    most = g.pick([5, 40, 200])
    return Size(text(f"i64(a) % {most}", a=g.minor(Type(g.integer()), depth, scope).draft), most)


SIZE_RULES += [_filtered, _filtered, _filtered, _sliced, _sliced, _joined, _flattened, _from_data]
