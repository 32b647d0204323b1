"""Which thread holds which element: each axis of a loop nest, split over blocks, threads, registers and time."""

from collections.abc import Callable, Mapping
from enum import Enum
from math import prod
from typing import NamedTuple

from ikun.lowering.target import WARP
from ikun.model.ir import size_expr as h

Evaluate = Callable[[h.Expr], int]
"""Gives an expression's value at some sizes."""


class Level(Enum):
    VECTOR = "vector"  # neighbouring elements, which move in one access
    REGISTER = "register"
    THREAD_X = "thread.x"
    THREAD_Y = "thread.y"
    BLOCK_X = "block.x"
    BLOCK_Y = "block.y"
    LOOP = "loop"


class Split(NamedTuple):
    level: Level
    parts: h.Expr


class Axis(NamedTuple):
    """An index is a number whose digits are its splits, the fastest first. One level may give several digits."""

    name: str
    extent: h.Expr
    splits: tuple[Split, ...]

    @classmethod
    def of(cls, name: str, extent: h.Expr, *splits: tuple[Level, h.Expr], rest: Level) -> "Axis":
        """What `splits` do not cover goes to `rest`."""
        covered = h.product(*(parts for _, parts in splits))
        last = Split(rest, h.ceil_div(extent, h.largest(covered, 1) if rest is Level.LOOP else covered))
        return cls(name, extent, (*(Split(*each) for each in splits), last))

    def parts(self, *levels: Level) -> h.Expr:
        return h.product(*(split.parts for split in self.splits if split.level in levels))

    def has(self, level: Level) -> bool:
        return any(split.level is level for split in self.splits)


class Owner(NamedTuple):
    """Where an element is computed. `register` counts a thread's vectors, and `slot` the elements of one."""

    block: int
    thread: int
    register: int
    slot: int
    step: int

    @property
    def warp(self) -> int:
        return self.thread // WARP

    @property
    def lane(self) -> int:
        return self.thread % WARP


class Layout(NamedTuple):
    """Where several axes have splits at one level, those of the last axis are the fastest."""

    axes: tuple[Axis, ...]
    when: h.Expr = 1  # of a kernel's layouts, the first that applies is launched

    def parts(self, *levels: Level) -> h.Expr:
        return h.product(*(axis.parts(*levels) for axis in self.axes))

    @property
    def block(self) -> tuple[h.Expr, h.Expr]:
        return self.parts(Level.THREAD_X), self.parts(Level.THREAD_Y)

    @property
    def grid(self) -> tuple[h.Expr, h.Expr]:
        return self.parts(Level.BLOCK_X), self.parts(Level.BLOCK_Y)

    def mapped(self, change: Callable[[h.Expr], h.Expr]) -> "Layout":
        """With `change` applied to every expression. An `Evaluate` gives the layout at those sizes."""
        axes = (
            Axis(name, change(extent), tuple(Split(level, change(parts)) for level, parts in splits))
            for name, extent, splits in self.axes
        )
        return Layout(tuple(axes), change(self.when))

    def owner(self, index: Mapping[str, int], value: Evaluate) -> Owner:
        """Of the element that has that index along each axis."""
        numbers, scales = dict.fromkeys(Level, 0), dict.fromkeys(Level, 1)
        for axis in reversed(self.axes):
            rest = index[axis.name]
            for level, parts in axis.splits:
                rest, digit = divmod(rest, count := max(value(parts), 1))
                numbers[level] += digit * scales[level]
                scales[level] *= count
        block = numbers[Level.BLOCK_X] + numbers[Level.BLOCK_Y] * scales[Level.BLOCK_X]
        thread = numbers[Level.THREAD_X] + numbers[Level.THREAD_Y] * scales[Level.THREAD_X]
        return Owner(block, thread, numbers[Level.REGISTER], numbers[Level.VECTOR], numbers[Level.LOOP])

    def lanes(self, value: Evaluate) -> list[tuple[int, int, int]]:
        """How a warp is spread, fastest first: an axis's position, how many lanes, and how far apart along it."""
        found, left = [], WARP
        for wanted in (Level.THREAD_X, Level.THREAD_Y):
            for at, axis in reversed(list(enumerate(self.axes))):
                for digit, (level, parts) in enumerate(axis.splits):
                    if level is wanted and (count := min(value(parts), left)) > 1:
                        found.append((at, count, prod(value(split.parts) for split in axis.splits[:digit])))
                        left //= count
        return found

    def __str__(self) -> str:
        def digits(axis: Axis) -> str:
            splits = (split for split in reversed(axis.splits) if split.parts != 1)
            return " × ".join(f"{h.describe(parts, 7)} {level.value}" for level, parts in splits) or "1"

        return "; ".join(f"{axis.name} = {digits(axis)}" for axis in self.axes if axis.extent != 1)
