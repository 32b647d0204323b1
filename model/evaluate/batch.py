"""Values for a batch of loop rounds at once.

Each enclosing parallel loop is a leading axis of every value, of length 1 where the value does not depend on it. A
position on those axes is a lane. The value's own axes follow, padded to the longest where lanes differ in size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import numpy as np

from ikun.model.ir.node import Node
from ikun.model.ir.primitives import Array

Demand = Array | None
"""The lanes that need a value, as a mask; None for all of them. Only a lane in demand may stop the run."""


class LaneValues(NamedTuple):
    """A value in every lane. `missing` marks lanes outside `demand` that were skipped, as they may trap or be slow."""

    array: Array
    missing: Array | None = None
    demand: Demand = None


@dataclass(slots=True, eq=False)
class LoopFrame:
    """One round of a sequential loop, or some rounds of a parallel one, which then has an axis."""

    parent: LoopFrame | None
    depth: int  # how many batch axes there are
    variables: frozenset[Node] = frozenset()
    values: dict[int, LaneValues] = field(default_factory=dict)  # by a node's serial
    rounds: range = range(1)

    def inner(self, bound: Sequence[tuple[Node, Array]], rounds: range | None = None) -> LoopFrame:
        values = {variable.serial: LaneValues(array) for variable, array in bound}
        variables = frozenset(variable for variable, _ in bound)
        return LoopFrame(self, self.depth + (rounds is not None), variables, values, rounds or range(1))

    def along(self, var: Node, rounds: range) -> LoopFrame:
        """A frame with a new axis for those rounds."""
        return self.inner([(var, np.arange(rounds.start, rounds.stop).reshape((1,) * self.depth + (-1,)))], rounds)

    def home(self, node: Node) -> LoopFrame:
        """The frame that holds the node's value: the innermost that binds one of its variables."""
        frame = self
        while frame.parent is not None and frame.variables.isdisjoint(node.free):
            frame = frame.parent
        return frame

    def lanes(self, free: frozenset[Node]) -> tuple[int, ...]:
        """The batch axes along which a value that depends on those variables can vary."""
        shape = [1] * self.depth
        for variable in free if self.depth else ():
            home = self.home(variable)
            for axis, length in enumerate(home.values[variable.serial].array.shape[: home.depth]):
                shape[axis] = max(shape[axis], length)
        return tuple(shape)


def try_to_allocate(size: int) -> None:
    """Fails at once where filling the array chunk by chunk would fail late."""
    try:
        np.empty(size, np.uint8)
    except (ValueError, OverflowError):
        raise MemoryError from None


def deepened(array: Array, depth: int, deeper: int) -> Array:
    """A value of a frame with `depth` batch axes, as one of a frame inside it."""
    return (
        array if depth == deeper else array.reshape(array.shape[:depth] + (1,) * (deeper - depth) + array.shape[depth:])
    )


def narrowed(demand: Demand, lanes: tuple[int, ...]) -> Demand:
    """The demand on a value that has only those lanes."""
    if demand is None:
        return None
    axes = tuple(axis for axis, n in enumerate(demand.shape) if n > 1 and (axis >= len(lanes) or lanes[axis] == 1))
    mask = np.asarray(demand.any(axes, keepdims=True))
    return None if mask.all() else mask.reshape(mask.shape[: len(lanes)])


def both(demand: Demand, mask: Array | None) -> Demand:
    return demand if mask is None else mask if demand is None else demand & mask


def either(first: Array | None, second: Array | None) -> Array | None:
    return second if first is None or first is second else first if second is None else first | second


def wanted(demand: Demand, mask: Array | None) -> bool:
    """Whether any lane of `mask` is in demand."""
    return mask is not None and bool((mask if demand is None else demand & mask).any())


def in_any_round(missed: Array | None, active: Array | None) -> Array | None:
    """The lanes that miss a value in a round that they make. The rounds are the last axis."""
    return None if missed is None else np.asarray((missed if active is None else missed & active).any(-1))


def over(mask: Array, array: Array) -> Array:
    """A mask of lanes, to broadcast over the array's own axes."""
    return mask if mask.ndim == array.ndim else mask.reshape(mask.shape + (1,) * (array.ndim - mask.ndim))


def aligned(arrays: Sequence[Array], first_axis: int) -> Sequence[Array]:
    """The arrays, padded so that their axes from `first_axis` on are equal."""
    shapes = {array.shape[first_axis:] for array in arrays}
    if len(shapes) == 1:
        return arrays
    longest = [max(lengths) for lengths in zip(*shapes)]
    pads = ([(0, 0)] * first_axis + [(0, n - own) for n, own in zip(longest, a.shape[first_axis:])] for a in arrays)
    return [np.pad(array, pad) for array, pad in zip(arrays, pads)]


def selected(mask: Array, then: Array, otherwise: Array) -> Array:
    """One value or the other in each lane."""
    if then.ndim == mask.ndim:
        return np.where(mask, then, otherwise)
    return np.where(over(mask, then), *aligned([then, otherwise], mask.ndim))


def joined(arrays: Sequence[Array], axis: int) -> Array:
    """Concatenates along `axis`, which the batch axes come before."""
    if len(arrays) == 1:
        return arrays[0]
    lanes = np.broadcast_shapes(*{array.shape[:axis] for array in arrays})
    padded = aligned(arrays, axis + 1)
    return np.concatenate(
        [a if a.shape[:axis] == lanes else np.broadcast_to(a, lanes + a.shape[axis:]) for a in padded], axis
    )


def with_length(array: Array, axis: int, length: int) -> Array:
    """An array that may not depend on `axis`, at that axis' full length."""
    if array.shape[axis] == length:
        return array
    return np.broadcast_to(array, (*array.shape[:axis], length, *array.shape[axis + 1 :]))


def lane_indices(shape: Sequence[int], depth: int, rank: int) -> list[Array]:
    """For fancy indexing: each batch axis' own positions, as arrays with `rank` axes."""
    return [np.arange(n).reshape((1,) * axis + (n,) + (1,) * (rank - axis - 1)) for axis, n in enumerate(shape[:depth])]


def gathered(array: Array, indices: Sequence[Array], depth: int) -> Array:
    """`array[indices]` in every lane. The indices are in range."""
    axes = [[axis for axis, n in enumerate(index.shape) if n > 1] for index in indices]
    moved = [axis for own in axes for axis in own]
    if any(len(own) > 1 for own in axes) or len(set(moved)) < len(moved) or any(array.shape[a] > 1 for a in moved):
        if prod(array.shape[:depth]) == 1 and len(indices) == 1:
            return np.take(array[(0,) * depth], indices[0], 0)
        gather: Array = array[(*lane_indices(array.shape, depth, depth), *indices)]
        return gather
    # Each index runs along a batch axis of its own, so the array's axis can take that one's place.
    before = (slice(None),) * depth
    for index, own in zip(indices, axes):
        if not own:
            array = array[(*before, index.item(), ...)]
            continue
        line = index.reshape(-1)
        is_run = line[-1] - line[0] == len(line) - 1 and bool((line[1:] > line[:-1]).all())
        picked = array[(*before, slice(line[0], line[-1] + 1))] if is_run else np.take(array, line, depth)
        array = picked.swapaxes(own[0], depth).squeeze(depth)
    return array
