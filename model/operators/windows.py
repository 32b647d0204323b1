"""Convolution and pooling over one to three axes, as in torch.nn.functional."""

from collections.abc import Sequence
from functools import partial, reduce
from itertools import chain
from typing import NamedTuple

from ikun.model.ir.builder import Builder, Shape
from ikun.model.ir.monoids import neutral_value
from ikun.model.ir.node import Node
from ikun.model.ir.polynomial import Polynomial
from ikun.model.language.build_context import BuildContext, Refusal
from ikun.model.language.values import Leaf, Literal, Text, Value, describe
from ikun.model.operators.arguments import flag, for_each_axis, is_list, listed, numbers, word
from ikun.model.operators.checked import primitive
from ikun.model.operators.elements import loop_vars, read
from ikun.model.operators.folds import WIDENS, multiplicand, total_over
from ikun.model.operators.joining import bordered
from ikun.model.operators.literals import carry
from ikun.model.operators.products import factors
from ikun.model.operators.reductions import extreme
from ikun.model.operators.scalar import ANY, FLOATS, check_domain
from ikun.model.operators.sizes import agree, at_most, divided, integer, normal
from ikun.model.operators.table import operator

MAX_AXES = 3
_EACH = "is a number, or a tuple with one for each axis"


class SlidingWindow(NamedTuple):
    """How a window slides along one axis."""

    length: Node  # of the axis
    taps: Node
    stride: int
    dilation: int
    before: Polynomial  # the padding
    after: Polynomial

    @property
    def reach(self) -> Polynomial:
        """From the first tap to the last."""
        return (Polynomial.of(self.taps) - 1) * self.dilation

    def places(self, ctx: BuildContext, ceil_mode: bool = False) -> Node:
        """How many times it fits, once it is checked that it does."""
        b, length = ctx.b, Polynomial.of(self.length)
        slack = length + self.before + self.after - self.reach - 1
        if (slack + 1).terms != length.terms:  # a window that keeps the size also fits an empty axis
            fits = at_most(b, b.zero, (slack + (self.stride - 1) * ceil_mode).build(b))
            if fits is b.false:
                raise Refusal("the window is larger than the padded input")
            ctx.require(fits, "the window is larger than the padded input")
        if not ceil_mode:
            return divided(b, slack + self.stride, self.stride)
        # The last window may hang over the padding, but must start before it.
        most = divided(b, slack + 2 * self.stride - 1, self.stride)
        starts = divided(b, length + self.before + self.stride - 1, self.stride)
        return b.const(min(most.attr, starts.attr)) if most.op == starts.op == "const" else b.prim("min", most, starts)

    def start(self, place: Node) -> Polynomial:
        return Polynomial.atom(place) * self.stride - self.before


def _windows(
    ctx: BuildContext, lengths: Shape, taps: Shape, stride: Value, padding: Value | None, dilation: Value | None
) -> list[SlidingWindow]:
    count, none = len(lengths), Polynomial.constant(0)
    strides = for_each_axis(ctx, stride, count, "the stride", 1)
    dilations = for_each_axis(ctx, dilation or Literal(1), count, "the dilation", 1)
    windows = [SlidingWindow(*each, none, none) for each in zip(lengths, taps, strides, dilations)]
    if not isinstance(padding, Text):
        widths = map(Polynomial.constant, for_each_axis(ctx, padding or Literal(0), count, "the padding", 0))
        return [window._replace(before=width, after=width) for window, width in zip(windows, widths)]
    if word(padding, "the padding, if it is not a number,", ("same", "valid")) == "valid":
        return windows
    if max(strides) > 1:
        raise Refusal("the padding 'same' needs a stride of 1", "Give the padding as a number.")
    halves = [Polynomial.of(divided(ctx.b, window.reach, 2)) for window in windows]
    return [window._replace(before=half, after=window.reach - half) for window, half in zip(windows, halves)]


def _tapped(
    ctx: BuildContext, x: Node, leading: Sequence[Node], windows: Sequence[SlidingWindow], places: Sequence[Node],
    taps: Sequence[Node], fill: float, overhangs: bool = False,
) -> Node:  # fmt: skip
    """The element of `x` under those taps of the window at those places."""
    b = ctx.b
    indices = [(w.start(i) + Polynomial.atom(k) * w.dilation).build(b) for w, i, k in zip(windows, places, taps)]
    outside = [(False, False)] * len(leading) + [
        (bool(w.before.terms), bool(w.after.terms) or overhangs) for w in windows
    ]
    return bordered(ctx, x, [*leading, *indices], outside, b.const(fill, x.dtype))


class _Filters(NamedTuple):
    """The shapes of a convolution's operands."""

    batch: Shape  # one size, or none
    channels: Node
    lengths: Shape
    taps: Shape
    groups: Node

    @classmethod
    def of(cls, ctx: BuildContext, name: str, x: Value, weight: Value, groups: Value | None) -> "_Filters":
        b = ctx.b
        shape, filters = numbers(x, f"the input of {name}").shape, numbers(weight, f"the weight of {name}").shape
        count = len(filters) - 2
        if not 1 <= count <= MAX_AXES or len(shape) - count not in (1, 2):
            message = f"{name} cannot take the input {describe(x)} with the weight {describe(weight)}"
            mend = "The input is [batch, channels, ...] or [channels, ...], and the weight has two axes of channels, "
            raise Refusal(message, mend + "each before the same one to three axes.")
        many = normal(b, integer(ctx, groups or Literal(1), "groups"))
        if at_most(b, b.one, many) is b.false:
            raise Refusal("groups must be at least 1")
        ctx.require(at_most(b, b.one, many), "groups must be at least 1")
        return cls(shape[: -count - 1], shape[-count - 1], shape[-count:], filters[2:], many)

    def in_each_group(self, ctx: BuildContext, channels: Node) -> Node:
        b, groups = ctx.b, self.groups
        factor, rest = Polynomial.of(channels).split(groups)
        if groups is b.one or (groups.op != "const" and not rest.terms):
            return channels if groups is b.one else factor.build(b)
        cause = "the number of channels must be a multiple of groups"
        if channels.op == groups.op == "const":
            if channels.attr % groups.attr:
                raise Refusal(f"{cause}: {channels.attr} is not one of {groups.attr}")
            return b.const(channels.attr // groups.attr)
        ctx.require(b.prim("eq", b.prim("mod", channels, groups), b.zero), cause)
        return b.prim("floordiv", channels, groups)

    def source(self, b: Builder, result: Node, results: Node, inner: Node) -> Node:
        """The channel of the input that is at `inner` in the group of a result's channel. A group has `results`."""
        if self.groups is b.one:
            return inner
        group = result if results is b.one else b.prim("quotient", result, results)
        return group if inner.extent is b.one else b.prim("add", b.prim("mul", group, inner.extent), inner)


def _weighted(ctx: BuildContext, inner: Sequence[Node], element: Node, weight: Node) -> Node:
    return total_over(ctx, "add", inner, primitive(ctx, "mul", multiplicand(ctx, element), multiplicand(ctx, weight)))


@operator(
    "folds",
    "conv x weight stride=1 padding=0 dilation=1 groups=1",
    "PyTorch's conv1d, conv2d and conv3d, without the bias. x is [batch, channels, ...] or [channels, ...], and weight "
    f"[results, channels / groups, ...]. Each of stride, padding and dilation {_EACH}; padding may be 'same'. {WIDENS}",
)
def _conv(
    ctx: BuildContext, x: Value, weight: Value, stride: Value | None, padding: Value | None, dilation: Value | None,
    groups: Value | None,
) -> Value:  # fmt: skip
    b, given = ctx.b, _Filters.of(ctx, "conv", x, weight, groups)
    windows = _windows(ctx, given.lengths, given.taps, stride or Literal(1), padding, dilation)

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        (x, weight), (results, inputs) = nodes, nodes[1].shape[:2]
        agree(ctx, [given.channels, normal(b, b.prim("mul", inputs, given.groups))], "the channels", nodes)
        each, uses = given.in_each_group(ctx, results), [*nodes, given.groups]
        outer = loop_vars(b, (*given.batch, results, *(window.places(ctx) for window in windows)), uses)
        channel, *taps = inner = loop_vars(b, (inputs, *given.taps), [*uses, *outer])
        *batch, result = outer[: -len(taps)]
        element = _tapped(
            ctx, x, [*batch, given.source(b, result, each, channel)], windows, outer[-len(taps) :], taps, 0
        )
        return b.tabulate(outer, _weighted(ctx, inner, element, read(b, weight, [result, *inner])))

    return carry(ctx, factors(ctx, [x, weight]), build, "the input and the weight")


class _Phases(NamedTuple):
    """An axis of a transposed convolution's result, as phases that take turns. Each meets only its own taps."""

    window: SlidingWindow
    period: int

    @property
    def _shift(self) -> int:
        return self.window.before.offset % self.period

    def places(self, b: Builder, length: Node) -> Node:
        """How many each phase has."""
        return divided(b, Polynomial.of(length) + self._shift + self.period - 1, self.period)

    def taps(self, b: Builder) -> Node:
        return divided(b, Polynomial.of(self.window.taps) + self.period - 1, self.period)

    def find(self, b: Builder, at: Node) -> tuple[Node, Node]:
        """The phase of that element of the result, and its place there."""
        if self.period == 1:
            return b.zero, at
        shifted, count = (Polynomial.atom(at) + self._shift).build(b), b.const(self.period)
        return b.prim("remainder", shifted, count), b.prim("quotient", shifted, count)

    def meeting(self, b: Builder, place: Node, phase: Node, turn: Node) -> tuple[Node, Node, list[Node]]:
        """The index in the input and the tap that meet in that turn of the sum, and the conditions that they do."""
        window, stride = self.window, b.const(self.window.stride // self.period)
        spread = Polynomial.atom(place) + window.before.offset // self.period - Polynomial.atom(turn) * window.dilation
        index = spread.build(b) if stride is b.one else b.prim("floordiv", spread.build(b), stride)
        tests = [b.prim("le", b.zero, index), b.prim("lt", index, window.length)]
        tests += [] if stride is b.one else [b.prim("eq", b.prim("mod", spread.build(b), stride), b.zero)]
        tap = (Polynomial.atom(turn) * self.period + Polynomial.of(phase)).build(b)
        if self.period == 1 or (window.taps.op == "const" and window.taps.attr % self.period == 0):
            return index, tap, tests
        last = (Polynomial.of(window.taps) - 1).build(b)
        return index, b.prim("min", tap, last), [*tests, b.prim("le", tap, last)]


@operator(
    "folds",
    "conv_transpose x weight stride=1 padding=0 output_padding=0 groups=1 dilation=1",
    "PyTorch's conv_transpose1d, 2d and 3d, without the bias: the gradient of conv for its input. weight is "
    "[channels, results / groups, ...].",
)
def _conv_transpose(
    ctx: BuildContext, x: Value, weight: Value, stride: Value | None, padding: Value | None,
    output_padding: Value | None, groups: Value | None, dilation: Value | None,
) -> Value:  # fmt: skip
    b, given = ctx.b, _Filters.of(ctx, "conv_transpose", x, weight, groups)
    windows = _windows(ctx, given.lengths, given.taps, stride or Literal(1), _in_numbers(padding), dilation)
    extras = for_each_axis(ctx, output_padding or Literal(0), len(windows), "output_padding", 0)
    if any(extra >= max(window.stride, window.dilation) for window, extra in zip(windows, extras)):
        raise Refusal("output_padding must be less than the stride or the dilation")
    sizes = [
        ((Polynomial.of(w.length) - 1) * w.stride + w.reach + 1 + extra - w.before * 2).build(b)
        for w, extra in zip(windows, extras)
    ]
    for length in sizes:
        if at_most(b, b.zero, length) is b.false:
            raise Refusal("the padding is larger than the result")
        ctx.require(at_most(b, b.zero, length), "the padding is larger than the result")

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        (x, weight), (inputs, each) = nodes, nodes[1].shape[:2]
        channels, uses = agree(ctx, [given.channels, inputs], "the channels", nodes), [*nodes, given.groups]
        count, leading = len(windows), (*given.batch, normal(b, b.prim("mul", each, given.groups)))
        axes = [_Phases(window, window.stride if window.dilation == 1 else 1) for window in windows]
        shape = *leading, *(b.const(axis.period) for axis in axes if axis.period > 1)
        outer = loop_vars(b, (*shape, *(axis.places(b, size) for axis, size in zip(axes, sizes))), uses)
        lengths = given.in_each_group(ctx, channels), *(axis.taps(b) for axis in axes)
        channel, *rounds = inner = loop_vars(b, lengths, [*uses, *outer])
        (*batch, result), phases = outer[: len(leading)], iter(outer[len(leading) :])
        meetings = (
            axis.meeting(b, place, next(phases) if axis.period > 1 else b.zero, turn)
            for axis, place, turn in zip(axes, outer[-count:], rounds)
        )
        source, (indices, taps, tests) = given.source(b, result, each, channel), zip(*meetings)
        element = b.choose(ctx.all(*chain(*tests)), read(b, x, [*batch, source, *indices]), b.const(0, x.dtype))
        own = result if given.groups is b.one else b.prim("remainder", result, each)
        in_phases = b.tabulate(outer, _weighted(ctx, inner, element, read(b, weight, [source, own, *taps])))
        if len(shape) == len(leading):
            return in_phases
        outer = loop_vars(b, (*leading, *sizes), [in_phases])
        found = [axis.find(b, place) for axis, place in zip(axes, outer[-count:])]
        at = *(phase for axis, (phase, _) in zip(axes, found) if axis.period > 1), *(place for _, place in found)
        return b.tabulate(outer, read(b, in_phases, [*outer[:-count], *at]))

    return carry(ctx, factors(ctx, [x, weight]), build, "the input and the weight")


def _in_numbers(padding: Value | None) -> Value | None:
    if isinstance(padding, Text):
        raise Refusal(f"only conv takes the padding '{padding.value:.20}'", "Give the padding as a number.")
    return padding


class _Pool(NamedTuple):
    windows: list[SlidingWindow]
    shape: Shape  # of the result
    overhangs: bool

    @classmethod
    def of(
        cls, ctx: BuildContext, x: Leaf, size: Value, stride: Value | None, padding: Value | None,
        dilation: Value | None, ceil_mode: Value | None,
    ) -> "_Pool":  # fmt: skip
        b, overhangs = ctx.b, flag(ceil_mode, "ceil_mode")
        count = len(listed(ctx, size, "the size")) if is_list(size) else max(len(x.shape) - 2, 1)
        if not count <= min(MAX_AXES, len(x.shape)):
            mend = "With one size, x is [batch, channels, ...]. A tuple of sizes pools that many of the last axes."
            raise Refusal(f"cannot pool {count} axes of {describe(x)}", mend)
        taps = tuple(map(b.const, for_each_axis(ctx, size, count, "the size", 1)))
        windows = _windows(ctx, x.shape[-count:], taps, stride or size, _in_numbers(padding), dilation)
        if any(2 * window.before.offset > window.taps.attr for window in windows):
            raise Refusal("the padding may be at most half the size of the window")
        return cls(windows, (*x.shape[:-count], *(window.places(ctx, overhangs) for window in windows)), overhangs)

    def loops(self, ctx: BuildContext, x: Node, fill: float) -> tuple[list[Node], list[Node], Node]:
        """The indices of the result, those within a window, and the element there."""
        outer, count = loop_vars(ctx.b, self.shape, [x]), len(self.windows)
        taps = loop_vars(ctx.b, tuple(window.taps for window in self.windows), [x, *outer])
        return outer, taps, _tapped(ctx, x, outer[:-count], self.windows, outer[-count:], taps, fill, self.overhangs)


@operator(
    "folds",
    "max_pool x size stride? padding=0 dilation=1 ceil_mode=False",
    "PyTorch's max_pool1d, 2d and 3d: the greatest in each window. With one size, x is [batch, channels, ...]; a tuple "
    "of sizes pools that many of the last axes. The stride is the size unless it is given.",
)
def _max_pool(ctx: BuildContext, x: Value, size: Value, *options: Value | None) -> Value:
    pool = _Pool.of(ctx, numbers(x, "the input of max_pool"), size, *options)

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        check_domain("max_pool", ANY, nodes)
        outer, taps, element = pool.loops(ctx, nodes[0], neutral_value("max", nodes[0].dtype))
        return ctx.b.tabulate(outer, extreme(ctx, "max", taps, element))

    return carry(ctx, [x], build)


@operator(
    "folds",
    "avg_pool x size stride? padding=0 ceil_mode=False count_include_pad=True",
    "PyTorch's avg_pool1d, 2d and 3d: the mean of each window, which is given as for max_pool. The padding counts as "
    "zeros, unless count_include_pad is False.",
)
def _avg_pool(
    ctx: BuildContext, x: Value, size: Value, stride: Value | None, padding: Value | None, ceil_mode: Value | None,
    count_include_pad: Value | None,
) -> Value:  # fmt: skip
    b, pool = ctx.b, _Pool.of(ctx, numbers(x, "the input of avg_pool"), size, stride, padding, None, ceil_mode)
    counts_padding = flag(count_include_pad, "count_include_pad")

    def counted(window: SlidingWindow, place: Node) -> Node:
        if not pool.overhangs and (counts_padding or not window.before.terms):
            return window.taps
        start, end = window.start(place), Polynomial.of(window.length) + window.after * counts_padding
        stop = b.prim("min", (start + window.reach + 1).build(b), end.build(b))
        return b.prim("sub", stop, start.build(b) if counts_padding else b.prim("max", start.build(b), b.zero))

    def build(ctx: BuildContext, nodes: list[Node]) -> Node:
        check_domain("avg_pool", FLOATS, nodes)
        scalar, (outer, taps, element) = nodes[0].dtype, pool.loops(ctx, nodes[0], 0)
        count = reduce(partial(b.prim, "mul"), map(counted, pool.windows, outer[-len(taps) :]))
        total = total_over(ctx, "add", taps, b.cast(element, scalar.working))
        return b.tabulate(outer, b.unrounded(primitive(ctx, "truediv", total, b.cast(count, total.dtype)), scalar))

    return carry(ctx, [x], build, floating=True)
