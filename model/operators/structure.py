"""Tuples, records, array literals and indexing."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial

from ikun.model.errors import did_you_mean
from ikun.model.ir.builder import Shape
from ikun.model.ir.node import Node
from ikun.model.language.build_context import READS, Refusal, Respell, Site, unfit
from ikun.model.language.types import MAX_NESTING, MAX_RANK, tuple_names
from ikun.model.language.values import NOTHING, Exit, Struct, Text, Value, describe, map_leaves, paths, shape_of
from ikun.model.operators.elements import loop_vars, read, resized, stretched
from ikun.model.operators.literals import carry, integers, whole_number, zip_leaves
from ikun.model.operators.sizes import array_shape, broadcast, broadcast_to, in_range, same_shape, widened
from ikun.model.operators.table import OPERATORS, operator

MAX_FIELDS = 4096
OUT_OF_RANGE = "an index is out of range"
NOT_FROM_THE_END = "Positions run from 0, and never from the end: the last is len(x) - 1."


def rearranged(site: Site, value: Value, build: Callable[[Site, Node], Node], axes: int = 0) -> Value:
    """`build` on the array of each field; it adds that many axes. Literals stay literals."""
    return map_leaves(value, lambda leaf: carry(site, [leaf], lambda site, nodes: build(site, nodes[0])), axes)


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
def _tuple(site: Site, *items: Value) -> Value:
    return struct(items)


@operator("structure", "record name value...", 'A record: record("x", a, "y", b).')
def _record(site: Site, *args: Value) -> Value:
    if len(args) % 2:
        raise Refusal("record is given a name with no value", 'It is written record("x", a, "y", b).')
    names = [_field_name(name) for name in args[::2]]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise Refusal(f"two fields are named '{repeated[0]}'")
    return struct(args[1::2], names)


def _field_name(name: Value) -> str:
    if not isinstance(name, Text) or not name.value:
        raise unfit(name, "a field's name must be a string that is not empty")
    return name.value


@operator("structure", "member record name", "A field of a record, or that field of every record in an array.")
def _member(site: Site, record: Value, name: Value) -> Value:
    field = _field_name(name)
    if not isinstance(record, Struct):
        meant = {"T": "transpose", "shape": "len", "size": "len", "max": "amax", "min": "amin"}.get(field, field)
        mend = f"Use {meant}(x)." if meant in OPERATORS else None
        raise unfit(record, f"to have a field '{field}' this must be a record", mend)
    if field not in record.names:
        near = did_you_mean(field, record.names)
        remedies = [Respell("value", field, near)] if near else []
        raise Refusal(f"{describe(record)} has no field '{field}'", near and f"Did you mean '{near}'?", *remedies)
    return record.items[record.names.index(field)]


@operator("structure", "array item...", "An array of those values, which have one type.")
def _array(site: Site, *items: Value) -> Value:
    def stack(site: Site, nodes: list[Node]) -> Node:
        shape = same_shape(site, nodes, "the items")
        if len(shape) >= MAX_RANK:
            raise Refusal(f"an array would have more than {MAX_RANK} axes")
        return site.b.stack([resized(site.b, node, shape) for node in nodes])

    return zip_leaves(items, lambda parts: carry(site, parts, stack, "the items"), "the items", 1)


@operator("structure", "len x", "The length of the first axis, as i64.")
def _len(site: Site, x: Value) -> Value:
    if isinstance(x, Struct) and not x.rank:
        return site.b.const(len(x.items))
    return array_shape(x, "the operand of len")[0]


def _part(whole: Struct, index: Value) -> Value:
    place = whole_number(index, f"the index into {describe(whole)}")
    if not 0 <= place < len(whole.items):
        raise Refusal(f"index {place} is out of range for {describe(whole)}", f"Use 0 to {len(whole.items) - 1}.")
    return whole.items[place]


def index_arrays(site: Site, x: Value, indices: Sequence[Value]) -> list[Node]:
    rank = len(array_shape(x, "what is indexed"))
    if len(indices) > rank:
        raise Refusal(f"{describe(x)} is given {len(indices)} indices, but has {rank} ax{'i' if rank == 1 else 'e'}s")
    return [integers(site, index, "an index") for index in indices]


def places(site: Site, shape: Shape, indices: Sequence[Node], at: Sequence[Node]) -> tuple[list[Node], Node]:
    """The elements of the index arrays at a position, and whether they are all in range for `shape`."""
    found = [widened(site.b, stretched(site.b, index, at)) for index in indices]
    return found, site.all(*map(partial(in_range, site), found, shape))


@operator(
    "structure", "get_index x index...", "x[i, j]: an element, a row, or a tuple's part. Arrays of indices gather."
)
def _get_index(site: Site, x: Value, *indices: Value, unpacks: int | None = None) -> Value:
    if unpacks is not None:
        count = _len(site, x) if isinstance(x, Struct) or shape_of(x) else None
        if not isinstance(count, Node) or (count.op == "const" and count.attr != unpacks):
            raise unfit(x, f"to be unpacked into {unpacks} names this must have {unpacks} parts")
        if count.op != "const":
            site.require(site.b.prim("eq", count, site.b.const(unpacks)), f"the size to unpack is not {unpacks}")
    inner = 0  # leading axes that earlier indices brought
    while indices:
        rank = len(shape_of(x))
        if isinstance(indices[0], Text):
            x, indices = _member(site, x, indices[0]), indices[1:]
        elif isinstance(x, Struct) and rank == inner:
            x, indices = _part(x, indices[0]), indices[1:]
        elif inner:
            raise Refusal("too many indices after an array of indices", "Index in two steps.")
        else:
            taken = rank if isinstance(x, Struct) else len(indices)
            nodes, indices = index_arrays(site, x, indices[:taken]), indices[taken:]
            site.does(READS, "indexes an array")
            inner = len(broadcast(site, nodes, "the indices"))
            x = rearranged(site, x, partial(_gather, nodes), inner - len(nodes))
    return x


def _gather(indices: list[Node], site: Site, array: Node) -> Node:
    b = site.b
    at = loop_vars(b, broadcast(site, indices, "the indices"), [array, *indices])
    found, valid = places(site, array.shape, indices, at)
    element = b.index(array, *found)
    if not element.shape:
        return b.tabulate(at, site.checked(valid, element, OUT_OF_RANGE, NOT_FROM_THE_END))
    inner = site.branch() if at else site
    inner.require(valid, OUT_OF_RANGE, NOT_FROM_THE_END)
    return b.tabulate(at, b.guard(inner.ok, element)) if at else element


@operator("structure", "get_or x default index...", "x[i, j], or the default where an index is out of range.")
def _get_or(site: Site, x: Value, default: Value, *indices: Value) -> Value:
    nodes = index_arrays(site, x, indices)
    outer = broadcast(site, nodes, "the indices")
    site.does(READS, "indexes an array")
    what = "the array and the default"

    def build(site: Site, parts: list[Node]) -> Node:
        b, (array, otherwise) = site.b, parts
        inner = array.shape[len(nodes) :]
        each = len(otherwise.shape) > len(inner)  # a default for each index
        otherwise = broadcast_to(site, otherwise, (*outer, *inner) if each else inner, what)
        at = loop_vars(b, outer, [array, otherwise, *nodes])
        found, valid = places(site, array.shape, nodes, at)
        return b.tabulate(at, b.choose(valid, b.index(array, *found), read(b, otherwise, at if each else ())))

    return zip_leaves(
        [x, spread(default, x)], lambda parts: carry(site, parts, build, what), what, len(outer) - len(nodes)
    )


def spread(value: Value, like: Value) -> Value:
    """One number as every field of a tuple or a record."""
    if not isinstance(like, Struct) or isinstance(value, Struct):
        return value
    return Struct(like.names, tuple(spread(value, item) for item in like.items), like.is_tuple)
