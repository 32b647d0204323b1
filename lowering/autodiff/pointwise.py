"""The derivative of each primitive. Where there is none, these do what PyTorch does."""

import math
from collections.abc import Callable, Sequence

from ikun.lowering.autodiff.products import Product, Products
from ikun.lowering.autodiff.terms import wide
from ikun.model.ir.node import Node

STEPS = frozenset({"floor", "ceil", "round", "floordiv", "sign", "bitcast"})
"""The primitives whose derivative is 0."""


def operand_gradient(
    products: Products, op: str, attr: object, args: Sequence[Node], y: Node, g: Product, which: int
) -> Product:
    """The gradient of operand number `which` of `y = op(*args)`, before any sum over axes that it lacks."""
    terms, x, apply = products.terms, args[which], products.terms.apply

    def number(value: float) -> Node:
        return terms.number(value, y.dtype)

    def changed(change: Callable[[Node], Node]) -> Product:
        return Product.of(change(products.unmasked(g)), g.mask)

    def unless(cond: Node, term: Node) -> Node:
        return terms.select(cond, number(0), term)

    match op, which:
        case ("add" | "tf32", _) | ("sub" | "mod", 0) | ("fma" | "mul_add", 2):
            return g
        case "sub" | "neg", _:
            return g.times(-1)
        case "mul" | "fma" | "mul_add", _:
            return g.times(args[1 - which])
        case "truediv", 0:
            return g.over(args[1])
        case "truediv", _:
            return g.times(-1, y).over(x)
        case "mod", _:
            return g.times(-1, apply("floordiv", *args))
        case "cast", _:
            return g if wide(x.dtype) is g.dtype else changed(lambda value: terms.cast(value, wide(x.dtype)))
        case "select", _:
            return g.where(args[0] if which == 1 else apply("not", args[0]))
        case "max", _ if attr == "relu":
            # The result is tested, and not the operand, as it may be at hand where the operand is not.
            return changed(lambda value: unless(apply("le", y, number(0)), value))
        case "max" | "min", _:
            other, beats = args[1 - which], "gt" if op == "max" else "lt"
            if attr == "clamp":
                test = apply(beats, x, other) if which else apply(beats[0] + "e", x, other)
                return changed(lambda value: terms.masked([test], value))
            tie = terms.select(apply("eq", x, other), number(0.5), number(1))
            return changed(lambda value: unless(apply(beats, other, x), apply("mul", value, tie)))
        case "abs", _:
            return g.times(terms.define("sign", (x,), x.dtype))
        case "pow", 0:
            slope = apply("pow", x, apply("sub", args[1], number(1)))
            return g.times(args[1], unless(apply("eq", args[1], number(0)), slope))
        case "pow", _:
            is_flat = apply("and", apply("eq", args[0], number(0)), apply("ge", x, number(0)))
            return g.times(unless(is_flat, apply("mul", y, apply("log", args[0]))))
        case "atan2", _:
            square = apply("add", *(apply("mul", arg, arg) for arg in args))
            return g.times(args[1 - which], -1 if which else 1).over(square)
        case "exp", _:
            return g.times(y)
        case "exp2", _:
            return g.times(y, math.log(2))
        case "expm1", _:
            return g.times(apply("add", y, number(1)))
        case "log" | "log2", _:
            return g.over(x).times(1 if op == "log" else 1 / math.log(2))
        case "log1p", _:
            return g.over(apply("add", x, number(1)))
        case "sqrt", _:
            return g.over(y).times(0.5).where(apply("ne", y, number(0)) if attr == "flat" else terms.b.true)
        case "rsqrt", _:
            return g.times(-0.5, apply("pow", y, number(3)))
        case "sin", _:
            return g.times(apply("cos", x))
        case "cos", _:
            return g.times(-1, apply("sin", x))
        case "tan" | "tanh", _:
            return g.times(apply("add" if op == "tan" else "sub", number(1), apply("mul", y, y)))
        case "sigmoid", _:
            return g.times(y, apply("sub", number(1), y))
        case "erf", _:
            return g.times(2 / math.sqrt(math.pi), apply("exp", apply("neg", apply("mul", x, x))))
    raise AssertionError(f"{op} has no derivative")


def fold_gradient(products: Products, total: Node, y: Node, g: Product, first_wins: bool) -> Product:
    """The gradient of each element of `y`, which is the sum, product or extreme `total`."""
    terms, apply, axes, x = products.terms, products.terms.apply, total.args[:-1], total.args[-1]
    if total.attr == "add":
        return g
    if total.attr == "mul":
        is_zero = apply("eq", x, terms.number(0, x.dtype))
        nonzero = terms.select(is_zero, terms.number(1, x.dtype), x)
        zeros = terms.cast(is_zero, x.dtype)
        others = apply("truediv", terms.total("mul", axes, nonzero), nonzero)
        return g.times(terms.masked([apply("eq", terms.total("add", axes, zeros), zeros)], others))
    wins = apply("or", apply("eq", x, y), apply("isnan", x))
    if first_wins:
        number = terms.b.zero
        for axis in axes:
            number = apply("add", apply("mul", number, axis.extent), axis)
        wins = apply("eq", number, terms.total("min", axes, terms.select(wins, number, terms.count(axes))))
    else:
        g = g.over(terms.total("add", axes, terms.cast(wins, x.dtype)))
    return Product.of(terms.masked([wins], products.unmasked(g)), g.mask)
