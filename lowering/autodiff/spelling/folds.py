"""Writes folds, products, scans, sorts and scatters."""

from collections.abc import Sequence
from string import ascii_letters

from ikun.lowering.autodiff.convolution import Convolution, operand
from ikun.lowering.autodiff.indices import axes_of
from ikun.lowering.autodiff.spelling.arrays import Speller, Written, holes
from ikun.lowering.autodiff.terms import Axes, Spread, body_of
from ikun.model.authoring import Operand
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Node
from ikun.model.ir.scalars import BOOL

_FOLDS = {"add": "sum", "mul": "prod", "and": "all", "or": "any", "argmax": "argmax", "argmin": "argmin"}
_IN_NUMPY = {"min": "minimum", "max": "maximum"} | {f"bit_{op}": f"bitwise_{op}" for op in ("and", "or", "xor")}
_ON_BOOLS = {"and": "min", "or": "max"}


def _axis(order: Sequence[Node], axis: Node) -> int:
    return -1 if axis is order[-1] and len(order) > 1 else order.index(axis)


def total(speller: Speller, monoid: str, summed: Axes, term: Node, formals: Axes, name: str | None = None) -> Written:
    terms, order = speller.terms, speller.order_of(term, (*formals, *summed))
    value, kept = speller.whole(term, order), tuple(axis for axis in order if axis not in summed)
    filled = all(terms.indices.decide(terms.b.prim("lt", terms.b.zero, axis.extent)) for axis in summed)
    name = name or _FOLDS.get(monoid) or (f"a{monoid}" if monoid in ("min", "max") and filled else None)
    if name is None:  # `amax` would stop at an empty axis
        value, start = speller.permuted(Written(value, order), (*summed, *kept)), neutral_value(monoid, term.dtype)
        for _ in summed:
            value = speller.formula(f"reduce(np.{_IN_NUMPY[monoid]}, {{}}, {{}})", start, value)
        return Written(value, kept)
    places = [_axis(order, axis) for axis in order if axis in summed]
    if len(order) == 1:
        result = speller.formula(f"{name}({{}})", value)
    else:
        axes = places[0] if len(places) == 1 else tuple(place % len(order) for place in places) if kept else None
        result = speller.formula(f"{name}({{}}, {{}})", value, axes)
    is_widened = monoid in ("add", "mul") and term.dtype.bytes < 4
    return Written(speller.formula(f"{term.dtype}({{}})", result) if is_widened else result, kept)


def mean(speller: Speller, quotient: Node, formals: Axes) -> Written | None:
    """A sum that is divided by its number of elements."""
    terms, (above, below) = speller.terms, quotient.args
    if body_of(above).op != "total" or body_of(above).attr != "add":
        return None
    summed, (term,) = terms.opened(above)
    is_mean = below is terms.cast(terms.count(summed), below.dtype)
    return total(speller, "add", tuple(summed), term, formals, "mean") if is_mean else None


def dot(speller: Speller, body: Node, formals: Axes) -> Written:
    summed, pair = body.args[: body.bound], body.args[body.bound :]
    if formals[-1] not in pair[1].free:
        pair = pair[::-1]
    first, second = (Written(speller.whole(t, own := speller.order_of(t, axes_of(t))), own) for t in pair)
    if len(summed) == 1 and formals[-2] not in second.axes and formals[-1] not in first.axes:
        orders = (*formals[:-1], *summed), (*formals[:-2], *summed, formals[-1])
        # Leading axes may be lacking, and the last two may be swapped.
        fits = [order[-len(side.axes) :] for side, order in zip((first, second), orders)]
        if all(set(side.axes) == set(fit) and side.axes[:-2] == fit[:-2] for side, fit in zip((first, second), fits)):
            operands = (speller.permuted(side, fit) for side, fit in zip((first, second), fits))
            return Written(speller.formula("{} @ {}", *operands), formals)
    letters: dict[Node, str] = {}
    for axis in (*first.axes, *second.axes):
        initial = axis.extent.attr[0] if axis.extent.op == "size" and axis.extent.attr else "i"
        free = (
            c for c in initial + ascii_letters[8:] + ascii_letters if c in ascii_letters and c not in letters.values()
        )
        letters[axis] = letters.get(axis) or next(free)
    left, right, result = ("".join(letters[axis] for axis in axes) for axes in (first.axes, second.axes, formals))
    return Written(
        speller.formula("einsum({}, {}, {})", f"{left},{right}->{result}", first.value, second.value), formals
    )


def conv(speller: Speller, body: Node, formals: Axes) -> Written:
    how: Convolution = body.attr
    windows, operands = how.windows, [speller.whole(t, axes) for axes, t in (operand(body, 0), operand(body, 1))]
    options = {"stride": (windows.stride, 1), "padding": (windows.padding, 0), "dilation": (windows.dilation, 1)}
    options |= {"output_padding": (how.output_padding, 0)} if windows.is_transposed else {}
    given: dict[str, Operand] = {
        name: each[0] if len(set(each)) == 1 else each
        for name, (each, usual) in options.items()
        if set(each) != {usual}
    }
    given |= {} if windows.groups is speller.terms.b.one else {"groups": speller.array(windows.groups).value}
    text = f"conv{'_transpose' * windows.is_transposed}({', '.join([holes(2), *(name + '={}' for name in given)])})"
    value: Operand = speller.formula(text, *operands, *given.values())
    if how.is_cropped:
        value = speller.subscripted(value, [":", ":", *[":{}"] * len(formals[2:])], *speller.sizes(formals[2:]))
    return Written(value, formals)


def running(speller: Speller, body: Node, formals: Axes) -> Written:
    axis, term = body.args
    order = speller.order_of(term, formals)
    text = "flip(cumsum(flip({0}, {1}), {1}), {1})" if body.attr else "cumsum({0}, {1})"
    result = speller.formula(text, speller.whole(term, order), _axis(order, axis))
    return Written(speller.formula(f"{term.dtype}({{}})", result) if term.dtype.bytes < 4 else result, order)


def positions(speller: Speller, body: Node, formals: Axes) -> Written:
    """An `order` or a `kept`."""
    source, axis, term = body.args
    value, (count,) = speller.whole(term, (*formals[:-1], source)), speller.sizes([axis])
    if body.op == "kept" and len(formals) == 1:
        text = f"filter(lambda {speller.letters(1)[0]}: {{}}[{speller.letters(1)[0]}], iota({{}}))"
        return Written(speller.formula(text, value, *speller.sizes([source])), formals)
    if body.attr:
        return Written(speller.formula("top_k({}, {})[1]", value, count), formals)
    result: Operand = speller.formula("argsort(~{})" if body.op == "kept" else "argsort({})", value)
    return Written(result if axis.extent is source.extent else speller.formula("{}[..., :{}]", result, count), formals)


def spread(speller: Speller, body: Node, formals: Axes) -> Written:
    how: Spread = body.attr
    summed, (value, *rest) = body.args[: body.bound], body.args[body.bound :]
    targets, indices = rest[: how.rank], rest[how.rank :]
    batch = [axis for axis in formals if axis not in targets and any(axis in index.free for index in indices)]
    rows = [axis for axis in formals if axis not in targets and axis not in batch]
    order, updates = (*batch, *targets, *rows), (*batch, *summed)
    sizes, chosen = speller.sizes(order), [speller.aligned(index, updates) for index in (*batch, *indices)]
    if not how.inside:  # what is out of range goes to one more element, which is then cut off
        for place in range(len(batch), len(chosen)):
            chosen[place] = speller.formula("where((0 <= {0}) & ({0} < {1}), {0}, {1})", chosen[place], sizes[place])
            sizes[place] = speller.phrase("{} + 1", sizes[place])
    start = speller.typed(neutral_value(how.monoid, value.dtype), value.dtype)
    base = speller.wired(speller.phrase("full({}, {})", tuple(sizes), start), "start")
    target = speller.node("Extension", {"name": "get_index"}, "places", args=[base, *chosen])
    combine = _ON_BOOLS[how.monoid] if value.dtype is BOOL else how.monoid
    values = speller.typed(speller.aligned(value, (*updates, *rows)), value.dtype)
    update = speller.node("StateUpdate", {"combine": combine}, "scatter", target=target, value=values)
    atomic = speller.node("AtomicConstraint", {}, "atomic")
    result: Operand = speller.node("WithConstraint", {}, "scattered", body=update, constraint=atomic)
    if not how.inside:
        items = [":{}" if axis in targets else ":" for axis in order]
        result = speller.subscripted(result, items, *speller.sizes(targets))
    return Written(result, order)
