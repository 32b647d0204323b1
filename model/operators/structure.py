"""Tuples, records, array literals and indexing."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ikun.model.errors import did_you_mean
from ikun.model.ir.builder import Shape
from ikun.model.ir.node import Node, walk
from ikun.model.ir.scalars import BOOL
from ikun.model.language.build_context import READS, BuildContext, Refusal, Respell, unfit
from ikun.model.language.spellings import ATTRIBUTES, METHODS, instead, is_foreign
from ikun.model.language.standard import standard_functions
from ikun.model.language.types import MAX_NESTING, MAX_RANK, tuple_names
from ikun.model.language.values import (
    NOTHING,
    Exit,
    Leaf,
    Literal,
    Struct,
    Text,
    Value,
    describe,
    map_leaves,
    paths,
    scalar_of,
    shape_of,
)
from ikun.model.operators.elements import loop_vars, read, resized, stretched
from ikun.model.operators.literals import carry, integers, whole_number, zip_leaves
from ikun.model.operators.sizes import array_shape, broadcast, broadcast_to, in_range, normal, same_shape, widened
from ikun.model.operators.table import OPERATORS, call, operator

MAX_FIELDS = 4096
OUT_OF_RANGE = "an index is out of range"
ONLY_LITERALS_WRAP = "Positions run from 0 to len(x) - 1. Only a negative literal counts from the end."


def rearranged(ctx: BuildContext, value: Value, build: Callable[[BuildContext, Node], Node], axes: int = 0) -> Value:
    """`build` on the array of each field; it adds that many axes. Literals stay literals."""
    return map_leaves(value, lambda leaf: carry(ctx, [leaf], lambda ctx, nodes: build(ctx, nodes[0])), axes)


def struct(items: Sequence[Value], names: Sequence[str] | None = None, rank: int = 0) -> Struct:
    for item in items:
        if isinstance(item, Exit) or item is NOTHING:
            raise unfit(item, "each part must be a value")
    result = Struct(tuple(names or tuple_names(len(items))), tuple(items), names is None, rank)
    for count, (path, _) in enumerate(paths(result)):
        if count >= MAX_FIELDS or len(path) > MAX_NESTING:
            raise Refusal(f"a tuple or record may have up to {MAX_FIELDS} parts, nested up to {MAX_NESTING} deep")
    return result


@operator("structure", "tuple item...", "A tuple of those values.")
def _tuple(ctx: BuildContext, *items: Value) -> Value:
    return struct(items)


@operator("structure", "record name value...", 'A record: record("x", a, "y", b).')
def _record(ctx: BuildContext, *args: Value) -> Value:
    if len(args) % 2:
        raise Refusal("record is given a name with no value", 'It is written record("x", a, "y", b).')
    names = [_field_name(name) for name in args[::2]]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Refusal(f"two fields are named '{repeated[0]}'")
    return struct(args[1::2], names)


def has_field(value: Value, name: str) -> bool:
    return isinstance(value, Struct) and name in value.names


def _field_name(name: Value) -> str:
    if not isinstance(name, Text) or not name.value:
        raise unfit(name, "a field's name must be a string that is not empty")
    return name.value


def _attribute(ctx: BuildContext, x: Value, name: str) -> Value | None:
    """What NumPy's arrays have under that name, if they do."""
    shape = shape_of(x)
    match name:
        case "T":
            return call(ctx, "permute", x)
        case "mT":
            array_shape(x, "the operand of .mT", 2)
            return call(ctx, "swapaxes", x, -1, -2)
        case "shape":
            return struct(array_shape(x, "what has a shape"))
        case "ndim":
            return Literal(len(shape))
        case "size":
            return call(ctx, "len", call(ctx, "ravel", x))
        case "dtype" if isinstance(x, Leaf):
            return Text(scalar_of(x).name)
    return None


@operator(
    "structure",
    "member record name",
    "x.name: a field of a record, or of every record in an array. Arrays have T, mT, shape, ndim, size and dtype.",
)
def _member(ctx: BuildContext, record: Value, name: Value) -> Value:
    field = _field_name(name)
    is_array = isinstance(record, Leaf) or bool(shape_of(record))
    if is_array and not has_field(record, field) and (found := _attribute(ctx, record, field)):
        return found
    if not isinstance(record, Struct):
        mend = f"It is a method: write x.{field}(...)." if field in METHODS else instead(field)
        if isinstance(record, Leaf) and (field in OPERATORS or field in standard_functions()):
            mend = mend or f"Write {field}(x, ...)."
        near = None if mend or is_foreign(field) else did_you_mean(field, [*ATTRIBUTES, *METHODS])
        remedies = [Respell("value", field, near)] if near else []
        mend = f"Did you mean '{near}'?" if near else mend
        if isinstance(record, Leaf):
            raise Refusal(f"{describe(record)} is not a record, and has no method or field '{field}'", mend, *remedies)
        raise unfit(record, f"to have a field '{field}' this must be a record", mend, *remedies)
    if field not in record.names:
        near = did_you_mean(field, record.names)
        remedies = [Respell("value", field, near)] if near else []
        mend = "Unpack it, as in a, b = t, or write t[0]." if record.is_tuple else near and f"Did you mean '{near}'?"
        raise Refusal(f"{describe(record)} has no field '{field}'", mend, *remedies)
    return record.items[record.names.index(field)]


@operator("structure", "array item...", "An array of those values, which have one type.")
def _array(ctx: BuildContext, *items: Value) -> Value:
    def stack(ctx: BuildContext, nodes: list[Node]) -> Node:
        shape = same_shape(ctx, nodes, "the items")
        if len(shape) >= MAX_RANK:
            raise Refusal(f"an array would have more than {MAX_RANK} axes")
        return ctx.b.stack([resized(ctx.b, node, shape) for node in nodes])

    return zip_leaves(items, lambda parts: carry(ctx, parts, stack, "the items"), "the items", 1)


@operator("structure", "len x", "The length of the first axis, as i64.")
def _len(ctx: BuildContext, x: Value) -> Value:
    if isinstance(x, Struct) and not x.rank:
        return ctx.b.const(len(x.items))
    return array_shape(x, "the operand of len")[0]


def tuple_part(ctx: BuildContext, whole: Struct, index: Value) -> Value:
    if isinstance(index, Text):
        return _member(ctx, whole, index)
    place = whole_number(index, f"the index into {describe(whole)}")
    if not -len(whole.items) <= place < len(whole.items):
        raise Refusal(f"index {place} is out of range for {describe(whole)}", f"Use 0 to {len(whole.items) - 1}.")
    return whole.items[place]


def too_many_indices(x: Value, count: int) -> Exception:
    rank = len(array_shape(x, "what is indexed"))
    return Refusal(f"{describe(x)} is given {count} indices, but has {rank} ax{'i' if rank == 1 else 'e'}s")


def position(ctx: BuildContext, index: Value, length: Node, what: str) -> Node:
    """An index or a bound, of any integer type. A negative literal, alone or in a list, counts from the end."""
    b, node = ctx.b, integers(ctx, index, what)

    def is_written(node: Node) -> bool:
        return node.op == "const" or (node.op == "stack" and all(map(is_written, node.args)))

    def wrapped(node: Node) -> Node:
        if node.op == "stack":
            return b.stack([wrapped(item) for item in node.args])
        return normal(b, b.prim("add", length, b.const(node.attr))) if node.attr < 0 else b.const(node.attr)

    if isinstance(index, Node) or not is_written(node):
        return node
    return wrapped(node) if any(part.op == "const" and part.attr < 0 for part in walk([node])) else node


def index_arrays(ctx: BuildContext, x: Value, indices: Sequence[Value], from_end: bool = True) -> list[Node]:
    shape = array_shape(x, "what is indexed")
    if len(indices) > len(shape):
        raise too_many_indices(x, len(indices))
    if not from_end:
        return [integers(ctx, index, "an index") for index in indices]
    return [position(ctx, index, length, "an index") for index, length in zip(indices, shape)]


def places(ctx: BuildContext, shape: Shape, indices: Sequence[Node], at: Sequence[Node]) -> tuple[list[Node], Node]:
    """The elements of the index arrays at a position, and whether they are all in range for `shape`."""
    found = [widened(ctx.b, stretched(ctx.b, index, at)) for index in indices]
    return found, ctx.all(*map(partial(in_range, ctx), found, shape))


@operator(
    "structure", "get_index x index...", "x[i, j]: an element, a row, or a tuple's part. Arrays of indices gather."
)
def _get_index(ctx: BuildContext, x: Value, *indices: Value, unpacks: int | None = None) -> Value:
    if unpacks is not None:
        count = _len(ctx, x) if isinstance(x, Struct) or shape_of(x) else None
        if not isinstance(count, Node) or (count.op == "const" and count.attr != unpacks):
            raise unfit(x, f"to be unpacked into {unpacks} names this must have {unpacks} parts")
        if count.op != "const":
            ctx.require(ctx.b.prim("eq", count, ctx.b.const(unpacks)), f"the size to unpack is not {unpacks}")
    inner = 0  # leading axes that earlier indices brought
    while indices:
        rank = len(shape_of(x))
        if isinstance(indices[0], Text):
            x, indices = _member(ctx, x, indices[0]), indices[1:]
        elif isinstance(x, Struct) and rank == inner:
            x, indices = tuple_part(ctx, x, indices[0]), indices[1:]
        elif inner:
            raise Refusal("too many indices after an array of indices", "Index in two steps.")
        else:
            taken = rank if isinstance(x, Struct) else len(indices)
            nodes, indices = index_arrays(ctx, x, indices[:taken]), indices[taken:]
            x = gathered(ctx, x, nodes)
            inner = len(shape_of(x)) - rank + len(nodes)
    return x


def gathered(ctx: BuildContext, x: Value, indices: Sequence[Node], axis: int = 0) -> Value:
    """`x` indexed along neighbouring axes, from `axis` on. The indices' own axes take their place."""
    ctx.does(READS, "indexes an array")
    shape = broadcast(ctx, indices, "the indices")
    return rearranged(ctx, x, partial(_gather, indices, shape, axis), len(shape) - len(indices))


def _gather(indices: Sequence[Node], shape: Shape, axis: int, ctx: BuildContext, array: Node) -> Node:
    b = ctx.b
    outer = loop_vars(b, (*array.shape[:axis], *shape), [array, *indices])
    before, at = outer[:axis], outer[axis:]
    found, valid = places(ctx, array.shape[axis:], indices, at)
    element = b.index(array, *before, *found)
    if not element.shape and not before:
        return b.tabulate(at, ctx.checked(valid, element, OUT_OF_RANGE, ONLY_LITERALS_WRAP))
    # A single index is checked before the loops, so that an empty result cannot hide it.
    inner = ctx.branch() if at else ctx
    inner.require(valid, OUT_OF_RANGE, ONLY_LITERALS_WRAP)
    return b.tabulate(outer, b.guard(inner.ok, element) if at else element)


@operator(
    "structure", "get_or x default index...", "x[i, j], or the default where an index is out of range or negative."
)
def _get_or(ctx: BuildContext, x: Value, default: Value, *indices: Value) -> Value:
    nodes = index_arrays(ctx, x, indices, from_end=False)
    outer = broadcast(ctx, nodes, "the indices")
    ctx.does(READS, "indexes an array")
    what = "the array and the default"

    def build(ctx: BuildContext, parts: list[Node]) -> Node:
        b, (array, otherwise) = ctx.b, parts
        inner = array.shape[len(nodes) :]
        each = len(otherwise.shape) > len(inner)  # a default for each index
        otherwise = broadcast_to(ctx, otherwise, (*outer, *inner) if each else inner, what)
        at = loop_vars(b, outer, [array, otherwise, *nodes])
        found, valid = places(ctx, array.shape, nodes, at)
        return b.tabulate(at, b.choose(valid, b.index(array, *found), read(b, otherwise, at if each else ())))

    return zip_leaves(
        [x, spread(default, x)], lambda parts: carry(ctx, parts, build, what), what, len(outer) - len(nodes)
    )


def zero_like(leaf: Value) -> Literal:
    return Literal(False if isinstance(leaf, Leaf) and scalar_of(leaf) is BOOL else 0)


def spread(value: Value, like: Value) -> Value:
    """One number as every field of a tuple or a record."""
    if not isinstance(like, Struct) or isinstance(value, Struct):
        return value
    return Struct(like.names, tuple(spread(value, item) for item in like.items), like.is_tuple)
