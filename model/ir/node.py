"""The forms of array IR.

A node is a scalar or a regular array of one scalar type. Tuples and records do not exist here: an array of them is
one node for each field. Sizes and indices are `i64` scalars. Evaluation is by need: a node that nothing needs is not
evaluated, and only `if` and `guard` can leave an argument unneeded. A loop of no rounds does not need its body.

`f16` and `bf16` nodes hold `f32` values. They are rounded by `cast`, before `bitcast`, and when stored.

| op | args | attr | value |
| --- | --- | --- | --- |
| const | | the number | |
| table | | `Table` | a constant array |
| size | | its name | a size bound from the inputs; never negative |
| input | *shape | (name, path) | one field of an input |
| var | extent | level | a loop's index, in `[0, extent)` |
| state | *shape | (level, slot) | a value that a loop carries, or an operand of its combining function |
| a primitive | *scalars | | see `PRIMITIVES` |
| foreign | *scalars | `Foreign` | the result of the user's C function |
| index | array, i | | one step along the first axis; `i` must be in range wherever this is evaluated |
| stack | *items | | the array of those items |
| tabulate | var, body | | `body` for each `var`; its shape does not depend on `var` |
| reduce | var, init, element | a name in `MONOIDS` | scalars folded in any order; `init` counts once |
| | | `argmax`, `argmin` | the first extreme or NaN, as `i64`; `init` is 0, the result when there is none |
| prefix | var, init, element | a name in `MONOIDS` | the inclusive running `reduce` |
| fold, scan, while | see `Loop` | the number of states | several results, read by `part` |
| part | loop | which | a final state; of a `scan`, the array of that state after each round |
| positions | var, keep, count | | the `count` values of `var` for which `keep` holds, ascending |
| sort | var, count, key | `Order` | the first `count` of the scalars `key` in that order, or their values of `var` |
| scatter | see `Scatter` | (combine, atomic) | a copy of an array with some elements updated |
| if | cond, then, else | | the chosen arm; `cond` is a scalar, and the arms have one shape |
| trap | *shape | `Fault` | stops the run. A GPU thread cannot stop, so it goes on with zeros (false) |
| guard | ok, value | | `value` if `ok`, else zeros; `ok` can be false only after a trap |
| force | value | | true, once all of `value` has been evaluated |
| mark | value | `Mark` | `value`, with the user's hint for how it is computed |

A loop's variables are its first `bound` arguments. They never occur free in the loop as a whole, but a loop may bind
the very variable that an enclosing loop binds, if it does not use the outer one. So the value of a node belongs to
the innermost bindings of its `free` variables.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from ikun.model.ir.scalars import Scalar

T = TypeVar("T")

COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
MATHS = frozenset(
    {"exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "sigmoid", "erf"}
    | {"atan2", "floor", "ceil", "round"}
)
PRIMITIVES = (
    frozenset({"add", "sub", "mul", "truediv", "div", "floordiv", "mod", "neg", "abs", "min", "max", "pow", "fma"})
    | {"and", "or", "not", "isnan", "bit_and", "bit_or", "bit_xor", "bit_not", "shl", "shr", "popcount", "mulhi"}
    | {"cast", "bitcast", "select", "quotient", "remainder", "tf32", "mul_add"}
    | COMPARISONS
    | MATHS
)
"""Scalar operations with the language's meaning, on operands of one type. None can fail.

- `div`, `floordiv` and `mod` give 0 for an integer divisor of 0, so the elaborator adds the check.
- `quotient` and `remainder` are for operands known to be at least 0 and at least 1 wherever they are evaluated.
- `and`, `or` and `select(cond, a, b)` evaluate every operand.
- Integer `pow` wraps; a negative exponent truncates as division would: 0, unless the base is 1 or -1.
- `tf32` rounds an `f32` to 10 bits of fraction, ties away from zero.
- `mul_add` is an `a * b + c` that the compiler contracted. It is `fma`, except on a processor that has none.
- A float `mul` is rounded, unless its attr is `SUMMED`: the folds that add it up may then take it unrounded.
- The bit operators are for integers: on bools the elaborator uses `and`, `or`, `ne` and `not`.
"""

UNROUNDED = "unrounded"
"""The attribute of a `cast` from `f32` to a half type that changes only the type."""

OPERAND = "operand"
"""The attribute of a `cast` of a half to its own type that changes nothing, but lets a matrix unit round it."""

SUMMED = "summed"

MONOIDS = frozenset({"add", "mul", "min", "max", "and", "or", "bit_and", "bit_or", "bit_xor"})
"""The primitives that are associative and commutative, and have a neutral element."""

LOOPS = frozenset({"tabulate", "reduce", "prefix", "fold", "scan", "while", "positions", "scatter", "sort"})


class Fault(NamedTuple):
    """Why a run stops. `message` is all that the user reads, so it names the graph node."""

    node: str
    message: str


class Table(NamedTuple):
    """A constant array's shape, and its elements in row-major order in their stored form."""

    shape: tuple[int, ...]
    data: bytes


class Order(NamedTuple):
    """How a `sort` goes. It is stable, NaN is the greatest, and the two zeros are equal."""

    descending: bool
    positions: bool  # it gives where each key was, in place of the key


class Foreign(NamedTuple):
    """A CrossLangCall. `source` is the text of its file, or empty for a built-in."""

    node: str
    language: str
    function: str
    source: str


MarkKind = Literal[
    "stage", "stored", "register", "copy", "tiled", "unrolled", "vectorized", "scheduled", "soa", "aos",
    "gpu", "cpu", "async", "spatial", "resource", "release", "chained",
]  # fmt: skip

CONTEXTS = frozenset({"gpu", "cpu", "async", "spatial", "resource", "chained"})
BARRIERS = CONTEXTS | {"stage", "stored"}
"""The marks that nothing fuses across."""


class Mark(NamedTuple):
    """What the graph node `node` asks. `setting` is a stage's name, or a schedule's number.

    A "stored" mark is the compiler's own: a stage that is cheaper to store than to compute at each use.
    So is a "chained" one: a map whose kernel takes in the stored products and folds before it.
    """

    kind: MarkKind
    node: str
    setting: str | int | None = None


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """Made only by a `Builder`, which gives equal nodes one identity."""

    op: str
    args: tuple["Node", ...]
    attr: Any
    dtype: Scalar  # of a loop with several results: that of the first
    shape: tuple["Node", ...]
    bound: int
    free: frozenset["Node"]  # with a variable come those of its extent
    fallible: bool  # evaluating it may trap, never end or call foreign code
    depth: int  # the most folds, scans, filters, scatters and stages on any path through it
    serial: int  # greater than that of any argument
    origins: frozenset[str]  # ids of the graph nodes that it came from; grows when an equal node is built
    label: str  # the user's name for the value, if any: a hint for emitted code

    def __hash__(self) -> int:
        # Sets of nodes then iterate in the same order on every run, so emitted code is the same too.
        return self.serial

    def __repr__(self) -> str:
        return f"<{self.op} {self.serial}{'' if self.attr is None else f' {self.attr!r:.40}'}: {self.dtype}>"

    @property
    def extent(self) -> "Node":
        """How many rounds a `var` has."""
        return self.args[0]

    @property
    def level(self) -> int:
        """Of a variable: greater than that of every variable that is free in its loop."""
        return int(self.attr if self.op == "var" else self.attr[0])


class Loop(NamedTuple):
    """The arguments of a `fold`, a `scan` or a `while`. States may be arrays; each keeps its shape.

    A round computes every step from the old states. A `while` has a `condition` and no `var`. A fold or scan that is
    claimed to be associative has `operands`, a second set of `state` variables: its steps use only the states and
    those, and a round binds the operands to `elements`. In any other loop the steps use `var` themselves.
    """

    var: Node | None
    states: tuple[Node, ...]
    inits: tuple[Node, ...]
    steps: tuple[Node, ...]
    operands: tuple[Node, ...] = ()
    elements: tuple[Node, ...] = ()
    condition: Node | None = None

    @classmethod
    def of(cls, node: Node) -> "Loop":
        count, first = node.attr, int(node.op != "while")
        variables, rest = node.args[first : node.bound], node.args[node.bound :]
        states, inits, steps = variables[:count], rest[:count], rest[count : 2 * count]
        if node.op == "while":
            return cls(None, states, inits, steps, condition=rest[-1])
        return cls(node.args[0], states, inits, steps, variables[count:], rest[2 * count :])


class Scatter(NamedTuple):
    """The arguments of a `scatter`: for all `vars`, if `valid`, the scalar `base[indices]` is combined with `value`.

    There is an index for every axis of `base`. With no `vars` there is one update. `combine` is `set` or a monoid.
    Unless it is `atomic`, no two updates have the same indices.
    """

    vars: tuple[Node, ...]
    base: Node
    valid: Node
    value: Node
    indices: tuple[Node, ...]
    combine: str
    atomic: bool

    @classmethod
    def of(cls, node: Node) -> "Scatter":
        base, valid, value, *indices = node.args[node.bound :]
        return cls(node.args[: node.bound], base, valid, value, tuple(indices), *node.attr)


def walk(roots: Iterable[Node], through: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    """Every node that `roots` reach, or reach by nodes that pass `through`, once, each after its arguments."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        for arg in pending.pop().args:
            if arg not in seen and (through is None or through(arg)):
                seen.add(arg)
                pending.append(arg)
    return iter(sorted(seen, key=hash))


def bottom_up(
    root: Node, results: dict[Node, T], needs: Callable[[Node], Iterable[Node]], compute: Callable[[Node], T]
) -> T:
    """`compute(root)`, once `results` has that of every node that it `needs`."""
    pending = [root]
    while pending:
        node = pending[-1]
        if node in results:
            pending.pop()
        elif missing := [needed for needed in needs(node) if needed not in results]:
            pending += missing
        else:
            results[pending.pop()] = compute(node)
    return results[root]


def cast_target(node: Node) -> Scalar:
    """The type that a primitive's result is rounded to."""
    return node.dtype.working if node.attr in (UNROUNDED, OPERAND) else node.dtype


def subscripts(node: Node) -> tuple[Node, list[Node]]:
    """The array under a run of `index` nodes, and their indices from the first axis on."""
    indices = []
    while node.op == "index":
        node, index = node.args
        indices.append(index)
    return node, indices[::-1]


def nest(node: Node) -> tuple[list[Node], Node]:
    """The variables of a run of `tabulate` nodes, and what is inside them."""
    variables = []
    while node.op == "tabulate":
        var, node = node.args
        variables.append(var)
    return variables, node


def whole_of(node: Node) -> Node:
    """The loop of which `node` is a `part`; any other node is its own whole."""
    return node.args[0] if node.op == "part" else node
