"""What a program costs at given sizes, estimated without running it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from ikun.lowering.analysis.ranges import counted
from ikun.lowering.explain.nest import Nest, Placed, Scope
from ikun.model.ir import size_expr
from ikun.model.ir.node import PRIMITIVES, Loop, Node
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import BOOL, I64
from ikun.model.ir.signature import variable

Sizes = Mapping[size_expr.Variable, Any]
"""The value of each size and each scalar input."""

_AS_HOST = {"quotient": "floordiv", "div": "floordiv", "remainder": "mod", "if": "select"}
_SWAPPED = {"gt": "lt", "ge": "le"}
_VIEWS = ("mark", "guard")


@dataclass
class Cost:
    launches: int = 0
    bytes: int = 0  # each array counts once for each launch that touches it
    operations: int = 0  # on the user's values. Only array IR has these two: the profiler counts those of kernels
    addressing: int = 0  # operations on indices, and their tests
    scratch: int = 0  # bytes
    guessed: bool = False  # a trip count or a size depends on the data


def integer_result(name: str, operands: Sequence[int | None]) -> int | None:
    """The value of a primitive on integers, if it is known."""
    known = [operand for operand in operands if operand is not None]
    if not known or len(known) < len(operands):
        return None
    name = _AS_HOST.get(name, name)
    match name:
        case "cast" | "copy" | "mark" | "guard":
            return known[-1]
        case "floordiv" | "mod" if known[1] == 0:
            return None
        case "gt" | "ge":
            return integer_result(_SWAPPED[name], known[::-1])
        case "shl" | "shr" if 0 <= known[1] < 64:
            return known[0] << known[1] if name == "shl" else known[0] >> known[1]
        case "bit_and":
            return known[0] & known[1]
    result = int(size_expr.OPERATIONS[name].meaning(*known)) if name in size_expr.OPERATIONS else None
    return result if result is not None and result.bit_length() < 64 else None


def launches_of(nest: Nest) -> dict[Scope, Placed | None]:
    """The outermost parallel loop that each scope is part of. None: the host runs that scope.

    Before scheduling, each such loop counts as a launch, and a loop that carries arrays is the host's.
    """
    owners: dict[Scope, Placed | None] = {nest.top: None}
    for scope in nest.scopes[1:]:
        assert scope.parent is not None and scope.loop is not None
        node = scope.loop.node
        carries_arrays = node.op in ("fold", "scan", "while") and any(state.shape for state in Loop.of(node).states)
        owners[scope] = owners[scope.parent] or (None if carries_arrays else scope.loop)
    return owners


def is_element(placed: Placed) -> bool:
    """Whether an inner array is just a row of the array that its loop builds."""
    loop = placed.scope.loop
    return loop is not None and loop.node.op == "tabulate" and loop.args[-1] is placed


def program_cost(program: Program, sizes: Sizes) -> Cost:
    """As if each outermost loop were a launch, and each array were stored."""
    nest, cost = Nest(program.roots), Cost()
    values = _integers(nest, sizes, cost)

    def count(lengths: Sequence[Node]) -> int:
        known = [length.attr if length.op == "const" else values.get(length) for length in lengths]
        cost.guessed |= None in known
        return prod(max(length, 0) for length in known if length is not None)

    def size(node: Node) -> int:
        if node.op in ("fold", "scan", "while"):
            rounds = count(node.args[0].args) if node.op == "scan" else 1
            return rounds * sum(map(size, Loop.of(node).states))
        return count(node.shape) * node.dtype.bytes

    owners, trips = launches_of(nest), {nest.top: 1}
    for scope in nest.scopes[1:]:
        assert scope.parent is not None and scope.loop is not None
        trips[scope] = trips[scope.parent] * count([var.extent for var in scope.variables if var.op == "var"])
        cost.guessed |= scope.loop.node.op == "while"

    outputs = {_stored(root) for root in nest.roots}
    reads: set[tuple[Placed, Placed]] = set()
    for placed in nest.order:
        node, times, launch = placed.node, trips[placed.scope], owners[placed.scope]
        if node.op in PRIMITIVES or node.op == "foreign":
            if node.args and all(arg.dtype in (I64, BOOL) for arg in node.args):
                cost.addressing += times
            else:
                cost.operations += times * (2 if node.op in ("fma", "mul_add") else 1)
        elif placed.inner is not None:
            if node.op in ("reduce", "prefix", "scatter"):
                cost.operations += trips[placed.inner]
            elif node.op == "sort":
                cost.operations += trips[placed.inner] * count(node.shape).bit_length()
            if owners[placed.inner] is placed:
                launch = placed
                cost.launches += times
                cost.bytes += times * size(node)
                cost.scratch += 0 if placed in outputs else size(node)
            elif launch is not None and node.shape and not is_element(placed):
                cost.bytes += 2 * times * size(node)
                cost.scratch += size(node) * times // max(trips[launch.scope], 1)
        if launch is not None:
            reads.update((launch, arg) for arg in placed.args if arg.node.shape and owners[arg.scope] is None)
    cost.bytes += sum(trips[launch.scope] * size(array.node) for launch, array in reads)
    return cost


def _stored(placed: Placed) -> Placed:
    while placed.node.op in (*_VIEWS, "part"):
        placed = placed.args[-1]
    return placed


def _integers(nest: Nest, sizes: Sizes, cost: Cost) -> dict[Node, int | None]:
    """A loop index stands at the middle of its range, and a Filter keeps everything."""
    values: dict[Node, int | None] = {}
    for placed in nest.order:
        node = placed.node
        if node.dtype.is_float or node.shape:
            continue
        if node.op == "const":
            values[node] = int(node.attr)
        elif node.op in ("size", "input"):
            given = sizes.get(variable(node.attr) if node.op == "size" else variable(*node.attr))
            values[node] = None if given is None else int(given)
        elif node.op == "var":
            values[node] = integer_result("floordiv", [values.get(node.extent), 2])
        elif node.op == "reduce" and node.attr == "add" and (rounds := counted(node)) is not None:
            values[node], cost.guessed = values.get(rounds.extent), True
        else:
            operands = node.args[-1:] if node.op in _VIEWS else node.args
            values[node] = integer_result(node.op, [values.get(arg) for arg in operands])
    return values
