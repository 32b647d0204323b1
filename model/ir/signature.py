"""What a caller must know of a program's inputs, on any device: their types, and how they give the sizes."""

from dataclasses import dataclass
from typing import NamedTuple

from ikun.model.ir import size_expr
from ikun.model.ir.node import Node, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import Scalar


class Field(NamedTuple):
    path: tuple[str, ...]
    dtype: Scalar
    shape: tuple[size_expr.Expr, ...]  # the parameter's own axes, then any that are inside an element


@dataclass(frozen=True)
class Parameter:
    """An `Argument`, with its sizes as host expressions."""

    name: str
    node: str
    rank: int
    fields: tuple[Field, ...]
    owned: bool


class Binding(NamedTuple):
    """`size = (length - offset) // scale`, where `length` is that of an axis of a field of an input."""

    size: size_expr.Variable
    parameter: str
    field: int
    axis: int
    offset: size_expr.Expr
    scale: size_expr.Expr


@dataclass(frozen=True)
class Signature:
    """To call: set each scalar field's `variable`, apply `bindings` in order, then compare every shape."""

    inputs: tuple[Parameter, ...]
    bindings: tuple[Binding, ...]
    unbound: tuple[str, ...]  # sizes that no input gives, such as the `n` of `f32[n // 2]`: a fault of the graph
    fixed: tuple[tuple[str, int], ...] = ()  # sizes that the code is compiled for. A scalar input among them must match


def variable(name: str, path: tuple[str, ...] = ()) -> size_expr.Variable:
    """The host's name for a size, or for a field of an input."""
    if name == size_expr.LEADING and not path:
        return size_expr.Variable(name)
    return size_expr.Variable(".".join([name.replace(".", ".."), *(part.replace(".", "..") for part in path)]))


def signature(program: Program) -> Signature:
    axes = [
        (argument.name, number, axis, Polynomial.of(length))
        for argument in program.inputs
        for number, field in enumerate(argument.fields.values())
        for axis, length in enumerate(field.shape)
    ]
    # An axis that is a bare name gives that size most plainly.
    axes.sort(key=lambda axis: (len(axis[3].terms), sum(map(len, axis[3].terms)), sum(axis[3].terms.values())))
    unknown = {node for *_, length in axes for node in walk(length.atoms) if node.op == "size"}
    bindings: list[Binding] = []
    solved = -1
    while solved < len(bindings):
        solved = len(bindings)
        for axis in axes:
            if found := _solve(program, unknown, *axis):
                bindings.append(found[1])
                unknown.remove(found[0])
    unbound = tuple(sorted(size.attr for size in unknown))
    return Signature(tuple(map(_parameter, program.inputs)), tuple(bindings), unbound, tuple(program.sizes.items()))


def _solve(
    program: Program, unknown: set[Node], name: str, field: int, axis: int, length: Polynomial
) -> tuple[Node, Binding] | None:
    for size in length.atoms & unknown:
        factor, rest = length.split(size)
        if unknown.isdisjoint(walk(factor.atoms | rest.atoms)):
            offset, scale = (_size(part.build(program.builder)) for part in (rest, factor))
            return size, Binding(variable(size.attr), name, field, axis, offset, _nonzero(scale))
    return None


def _parameter(argument: Argument) -> Parameter:
    fields = (Field(path, node.dtype, tuple(map(_size, node.shape))) for path, node in argument.fields.items())
    return Parameter(argument.name, argument.node, argument.rank, tuple(fields), argument.owned)


def as_declared(size: size_expr.Expr) -> size_expr.Expr:
    """`size` as its type spells it, without the tests that keep the host from dividing by zero."""
    match size:
        case size_expr.Call("select", (_, _, plain)):
            return as_declared(plain)
        case size_expr.Call(operation, args):
            return size_expr.Call(operation, tuple(map(as_declared, args)))
    return size


def _nonzero(divisor: size_expr.Expr) -> size_expr.Expr:
    return size_expr.call("select", size_expr.call("eq", divisor, 0), 1, divisor)


def _size(node: Node) -> size_expr.Expr:
    """A size as a type spells it: numbers, names and scalar inputs under `+ - * //`."""
    match node.op:
        case "const":
            return int(node.attr)
        case "size":
            return variable(node.attr)
        case "input":
            return variable(*node.attr)
        case "cast":
            return _size(node.args[0])
        case "neg":
            return size_expr.call("sub", 0, _size(node.args[0]))
        case "floordiv" | "quotient":
            dividend, divisor = map(_size, node.args)
            by_zero = size_expr.call("eq", divisor, 0)
            return size_expr.call("select", by_zero, 0, size_expr.call("floordiv", dividend, _nonzero(divisor)))
    return size_expr.call(node.op, *map(_size, node.args))
