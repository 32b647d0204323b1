"""The C syntax tree, for all three languages."""

from dataclasses import dataclass, field

Origins = frozenset[str]


@dataclass(slots=True, eq=False)
class Expr:
    shown: str | None = field(default=None, init=False)  # kept by the printer, which measures often


@dataclass(slots=True, eq=False)
class Literal(Expr):
    text: str


@dataclass(slots=True, eq=False)
class Var(Expr):
    name: str


@dataclass(slots=True, eq=False)
class Unary(Expr):
    operator: str
    operand: Expr


@dataclass(slots=True, eq=False)
class Binary(Expr):
    operator: str
    left: Expr
    right: Expr


@dataclass(slots=True, eq=False)
class Conditional(Expr):
    condition: Expr
    then: Expr
    otherwise: Expr


@dataclass(slots=True, eq=False)
class Call(Expr):
    function: str
    arguments: tuple[Expr, ...] = ()


@dataclass(slots=True, eq=False)
class Braces(Call):
    """The fields of a struct, in order. `function` is its type, or empty."""


@dataclass(slots=True, eq=False)
class Index(Expr):
    base: Expr
    offset: Expr


@dataclass(slots=True, eq=False)
class Member(Expr):
    base: Expr
    name: str


@dataclass(slots=True, eq=False)
class Cast(Expr):
    type: str
    operand: Expr


@dataclass(slots=True, eq=False)
class Geometry(Expr):
    """ThreadIdx, BlockIdx, BlockDim or GridDim, by the name of its kernel op."""

    kind: str
    axis: int


@dataclass(slots=True, eq=False)
class WarpPrimitive(Expr):
    kind: str  # shuffle, shuffle_xor, shuffle_up, shuffle_down, any, all, ballot or active_mask
    arguments: tuple[Expr, ...] = ()


@dataclass(slots=True, eq=False)
class Statement:
    origins: Origins


Block = list[Statement | None]
"""None holds the place of a declaration that proved needless."""


@dataclass(slots=True, eq=False)
class Declare(Statement):
    type: str
    name: str
    value: Expr | None = None
    count: Expr | None = None  # of an array


@dataclass(slots=True, eq=False)
class Assign(Statement):
    target: Expr
    value: Expr


@dataclass(slots=True, eq=False)
class Evaluate(Statement):
    value: Expr
    remark: str = ""  # any text, shown as far as the line has room


@dataclass(slots=True, eq=False)
class Jump(Statement):
    keyword: str
    value: Expr | None = None


@dataclass(slots=True, eq=False)
class Comment(Statement):
    text: str


@dataclass(slots=True, eq=False)
class If(Statement):
    condition: Expr
    then: Block
    otherwise: Block


@dataclass(slots=True, eq=False)
class For(Statement):
    counter: Declare
    condition: Expr
    step: Assign
    body: Block
    unroll: str | int | None


@dataclass(slots=True, eq=False)
class While(Statement):
    condition: Expr
    body: Block
    unroll: str | int | None


@dataclass(slots=True, eq=False)
class Function(Statement):
    head: list[str]  # whole lines, and last all that precedes the opening parenthesis
    parameters: list[str]
    body: Block
