"""The core of a nest: the rows and columns in which no border matters, so that every neighbour is a plain shift."""

from copy import copy
from typing import NamedTuple

from ikun.lowering.analysis.offsets import unflatten, volume
from ikun.lowering.array.rewrite import replaced
from ikun.lowering.schedule.analysis.interior import interior_of
from ikun.lowering.schedule.analysis.nest import Nest, all_nodes, is_surely_stored
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Node, subscripts
from ikun.model.ir.polynomial import Polynomial

Range = tuple[h.Expr, h.Expr]


class Core(NamedTuple):
    nest: Nest  # its elements are right only within those ranges
    rows: Range
    columns: Range


def core_of(nest: Nest, has_channels: bool) -> Core | None:
    """If it `has_channels`, the last two axes become one, along which a neighbour is a whole pixel away."""
    host, elements, ranges = nest.host, nest.elements, list[Range]()
    if len(axes := nest.variables[: -1 if has_channels else None][-2:]) < 2:
        return None
    for var in axes:
        found = interior_of(host, host.has, var, elements, nest.variables, ())
        starts, stops, elements = (found.starts, found.stops, found.roots) if found else ([], [], elements)
        if found and not (found.is_most and all(map(host.knows, [*starts, *stops]))):
            return None
        ranges.append((h.largest(0, *map(host.size, starts)), h.joined("min", *map(host.size, [var.extent, *stops]))))
    if elements == nest.elements and not has_channels:
        return None
    inner, b = nest.of(elements), host.b
    loads = {load: subscripts(load) for load in inner.loads if is_surely_stored(nest.job, load)}
    plain = {
        load: b.index(array, *(Polynomial.of(each).build(b) for each in at)) for load, (array, at) in loads.items()
    }
    inner = nest.of(replaced(b, elements, plain))
    if not has_channels:
        return Core(inner, *ranges)
    start, stop = (h.product(end, nest.size(nest.column)) for end in ranges[1])
    return Core(_with_flat_pixels(inner), ranges[0], (start, stop))


def _with_flat_pixels(nest: Nest) -> Nest:
    host, b, (*outer, pixel, channel) = nest.host, nest.host.b, nest.variables
    column, views, reads = b.var(volume(b, nest.shape[-2:])), dict[Node, Node](), dict[Node, Node]()
    for load in filter(lambda load: is_surely_stored(nest.job, load), nest.loads):
        array, at = subscripts(load)
        if len(at) < 2 or at[-1] is not channel or array.shape[-1] is not channel.extent:
            continue
        shift = Polynomial.of(at[-2]) - Polynomial.atom(pixel)
        if all(atom.free.isdisjoint(nest.variables) for atom in shift.atoms):
            if array not in views:
                views[array] = b.state(array.dtype, (*array.shape[:-2], volume(b, array.shape[-2:])))
                host.scopes[-1].stored[views[array]] = host.where(array)
            b.origins = load.origins
            reads[load] = b.index(
                views[array], *at[:-2], (Polynomial.atom(column) + shift * channel.extent.attr).build(b)
            )
    flat, parts = copy(nest), unflatten(b, column, nest.shape[-2:])
    flat.elements = [
        host.substitute(each, dict(zip((pixel, channel), parts))) for each in replaced(b, nest.elements, reads)
    ]
    flat.variables, flat.column, flat.shape = [*outer, column], column, (*nest.shape[:-2], column.extent)
    flat.indices, flat.nodes = [*outer, *parts], all_nodes(host, flat.elements)
    return flat
