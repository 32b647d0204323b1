"""Convolutions stay whole, so that their gradients are written as convolutions.

| op | args | attr | value |
| --- | --- | --- | --- |
| conv | x, weight, *axes | `Convolution` | `conv` or `conv_transpose` of a batch, cut to those axes |
"""

from collections.abc import Sequence
from typing import NamedTuple

from ikun.lowering.autodiff.terms import Array, Axes, Terms
from ikun.model.ir.node import Node, nest
from ikun.model.language.values import Literal, Text, leaves
from ikun.model.operators.table import OperatorCall


class Windows(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: Node
    is_transposed: bool


def described(terms: Terms, call: OperatorCall) -> tuple[Windows, Node, Node] | None:
    """The settings, the input and the weight. None if it is in a loop, or has settings that are not plain numbers."""
    x, weight, groups = call.args["x"], call.args["weight"], call.args["groups"] or Literal(1)
    if not (isinstance(x, Node) and isinstance(weight, Node)) or x.free or weight.free:
        return None
    groups = terms.b.const(int(groups.value)) if isinstance(groups, Literal) else groups
    taps, found = weight.shape[2:], dict[str, tuple[int, ...]]()
    for name, usual in (("stride", 1), ("dilation", 1), ("padding", 0)):
        given = leaves(call.args[name] or Literal(usual))
        if given == [Text("same")] and all(size.op == "const" and size.attr % 2 for size in taps):
            given = [Literal(size.attr // 2 * apart) for size, apart in zip(taps, found["dilation"])]
        if not all(isinstance(each, Literal) for each in given):
            return None
        found[name] = tuple(int(each.value) for each in given) * (len(taps) // len(given))
    if not isinstance(groups, Node) or groups.op not in ("const", "size"):
        return None
    return Windows(found["stride"], found["padding"], found["dilation"], groups, call.name != "conv"), x, weight


class Convolution(NamedTuple):
    windows: Windows
    output_padding: tuple[int, ...]
    is_cropped: bool


def convolved(terms: Terms, windows: Windows, x: Array, weight: Array, axes: Axes) -> Node:
    """`axes` are those of the result. They may stop short of the last windows."""
    polynomial, extras, is_cropped = terms.indices.polynomial, [], False
    for place, (stride, padding, dilation) in enumerate(zip(windows.stride, windows.padding, windows.dilation), 2):
        given, taps, wanted = (polynomial(each[place].extent) for each in (x.axes, weight.axes, axes))
        places, length = (given, wanted) if windows.is_transposed else (wanted, given)
        spare = (length + 2 * padding - (places - 1) * stride - (taps - 1) * dilation - 1).value
        limit = max(stride, dilation) if windows.is_transposed else stride
        is_exact = spare is not None and 0 <= spare < limit
        extras.append(spare if spare is not None and is_exact else limit - 1)
        is_cropped |= not is_exact
    how = Convolution(windows, tuple(extras), is_cropped)
    return terms.define("conv", (terms.view(*x), terms.view(*weight), *axes), x.term.dtype, how, order=axes)


def operand(conv: Node, which: int) -> Array:
    axes, term = nest(conv.args[which])
    return Array(tuple(axes), term)


def operand_gradient(terms: Terms, conv: Node, sides: Sequence[Array], gradient: Node, which: int) -> Node:
    """The gradient of the input (0) or the weight (1), over that operand's axes."""
    windows: Windows = conv.attr.windows
    (x, weight), result = sides, Array(conv.args[2:], gradient)
    if which == 0:
        return convolved(terms, windows._replace(is_transposed=not windows.is_transposed), result, weight, x.axes)
    big, small = (result, x) if windows.is_transposed else (x, result)
    if windows.groups is not terms.b.one:
        return _grouped_weight_gradient(terms, windows, big, small, weight.axes)

    def swapped(axes: Sequence[Node]) -> Axes:
        return (axes[1], axes[0], *axes[2:])

    # The batch takes the place of the channels, and the smaller array slides over the larger one.
    turned = windows._replace(stride=windows.dilation, dilation=windows.stride, is_transposed=False)
    big, small = (array._replace(axes=swapped(array.axes)) for array in (big, small))
    return convolved(terms, turned, big, small, swapped(weight.axes))


def _grouped_weight_gradient(terms: Terms, windows: Windows, big: Array, small: Array, axes: Axes) -> Node:
    b, apply = terms.b, terms.apply

    def affine(*pairs: tuple[Node, Node]) -> Node:
        total = b.zero
        for axis, step in pairs:
            total = (
                total if axis.op == "var" and axis.extent is b.one else apply("add", total, apply("mul", axis, step))
            )
        return total

    each = apply("floordiv", axes[0].extent, windows.groups)
    batch, group, result = b.var(big.axes[0].extent), b.var(windows.groups), b.var(each)
    places, (channel, *taps) = (list(terms.fresh(own).values()) for own in (small.axes[2:], axes[1:]))
    under = [
        affine((place, b.const(stride)), (tap, b.const(dilation)), (b.const(-padding), b.one))
        for place, tap, stride, dilation, padding in zip(
            places, taps, windows.stride, windows.dilation, windows.padding
        )
    ]
    patches = terms.at(
        big.term, dict(zip(big.axes, [batch, affine((group, channel.extent), (channel, b.one)), *under]))
    )
    patches = terms.masked(terms.in_range(under, [axis.extent for axis in big.axes[2:]]), patches)
    weights = terms.at(small.term, dict(zip(small.axes, [batch, affine((group, each), (result, b.one)), *places])))
    total = terms.total("add", [batch, *places], apply("mul", weights, patches))
    split = {group: apply("quotient", axes[0], each), result: apply("remainder", axes[0], each)}
    return terms.at(total, split | dict(zip([channel, *taps], axes[1:])))
