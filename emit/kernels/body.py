"""A function's body as it is being written, op by op."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import takewhile
from typing import NamedTuple

from ikun.emit.c.dialect import Dialect
from ikun.emit.c.helpers import Helpers, vocabulary
from ikun.emit.c.printer import COLUMNS, INDENT
from ikun.emit.c.scope import Scope, Structs
from ikun.emit.c.terms import Term, Terms
from ikun.emit.c.tree import Block, Declare, Evaluate, Literal, Statement, Var
from ikun.emit.kernels.contract import Errors
from ikun.emit.kernels.foreign import ForeignCode
from ikun.emit.kernels.inlining import Cargo, Values
from ikun.emit.kernels.memory import Accesses, pointer_type
from ikun.emit.kernels.rounding import reaching_sums
from ikun.emit.kernels.routines import Routines
from ikun.emit.kernels.value_names import Hints
from ikun.lowering.kernel.effects import Memory
from ikun.lowering.kernel.ir import Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import GEOMETRY, PURE
from ikun.model.ir.scalars import U8, Scalar

BRIEF = 22  # an expression this short may be written out at each use
_PLAIN_USES = frozenset({"store", "variable", "if", "atomic", "atomic_store"})  # these say what a value is for

Handler = Callable[["Body", Op], None]


class Unit(NamedTuple):
    """What the functions of one source share."""

    dialect: Dialect
    helpers: Helpers
    structs: Structs
    foreign: ForeignCode
    routines: Routines
    errors: Errors

    def scope(self, *reserved: str) -> Scope:
        return Scope({*vocabulary(self.dialect), *self.foreign.names, *self.routines.names, *reserved})


class Body:
    """After `translate`, `shared`, `geometry` and `constants` say what the kernel's function must be given."""

    def __init__(self, kernel: Kernel, terms: Terms, scope: Scope, unit: Unit) -> None:
        self.kernel, self.terms, self.scope, self.unit = kernel, terms, scope, unit
        self.values, self.accesses, self.memory = (
            Values(terms, scope),
            Accesses(terms, unit.structs, kernel.entries[0].constants),
            Memory(kernel.body),
        )
        self.shared: list[tuple[Declare, Pointer]] = []
        self.geometry: set[str] = set()
        self.constants: set[str] = set()
        self.ops = list(kernel.body.walk())
        self.uses = Counter(operand for op in self.ops for operand in op.operands)
        self.uses.update(value for op in self.ops for region in op.regions for value in region.yields)
        self.uses.update(kernel.body.yields)
        self.makers = {result: op for op in self.ops for result in op.results}
        self.users = {operand: op for op in self.ops for operand in op.operands}
        self.reaching_sums = set() if terms.dialect.contracts_in_statement else reaching_sums(kernel.body, self.memory)
        self.hints = Hints(self.ops, kernel.body.arguments, self.users, self.uses)
        self._handlers: Mapping[str, Handler] = {}
        self.repeatable: set[Value] = set()  # written out at each use
        self.unsigned: set[Value] = set()  # made unsigned by a GPU's positions
        self.destinations: dict[Value, str] = {}  # the variable of the `if` that yields it
        self.block: Block = []
        self.origins = kernel.origins
        self.indent = len(INDENT)
        self.arguments = [self.bind(argument, argument.name or "buffer") for argument in kernel.body.arguments]

    def translate(self, handlers: Mapping[str, Handler]) -> Block:
        self._handlers = handlers
        wide = {self.memory.root(op.operands[2]) for op in self.ops if op.name in ("load_pack", "store_pack")}
        wide |= {self.memory.root(op.operands[0]) for op in self.ops if op.name == "view"}
        for op in self.ops:
            if op.name == "shared":
                array, dialect = op.results[0], self.terms.dialect
                form = dialect.shared_aligned if array in wide else dialect.shared
                spelt = form.format(self.accesses.element(pointer_type(array)))
                declared = Declare(op.origins or self.origins, spelt, self.bind(array, self.hints.of(op)))
                declared.count = Literal(str(op.attr))
                self.shared.append((declared, pointer_type(array)))
        ops = self.kernel.body.ops
        leaves = list(takewhile(lambda op: op.name in PURE and not op.operands, ops))
        leaves.sort(key=lambda op: (GEOMETRY.index(op.name), op.attr) if op.name in GEOMETRY else (-1, 0))
        self.run(Region(ops=leaves + ops[len(leaves) :]))
        return self.block

    def run(self, region: Region) -> None:
        for op in region.ops:
            self._handlers[op.name](self, op)

    @contextmanager
    def inside(self, op: Op) -> Iterator[Block]:
        outer = self.block, self.origins
        self.block, self.origins = [], op.origins or self.origins
        self.indent += len(INDENT)
        with self.scope.block():
            yield self.block
        self.indent -= len(INDENT)
        self.block, self.origins = outer

    def bind(self, value: Value, name_hint: str) -> str:
        name = self.scope.declare(name_hint)
        held = self.terms.c_type(value.type) if isinstance(value.type, Scalar) else U8  # never asked of a pointer
        self.values.known[value] = Term(Var(name), held)
        return name

    def take(self, op: Op, beside: int = 30) -> tuple[list[Term], Cargo]:
        """`beside` is how many columns the rest of the line is likely to need."""
        cargo = Cargo(op.origins)
        return self.values.take(op.operands, cargo, max(COLUMNS - self.indent - beside, 40)), cargo

    def add(self, statement: Statement) -> None:
        statement.origins = statement.origins or self.origins
        self.block.append(statement)

    def settle(self, op: Op) -> None:
        """Declares the waiting values that must be computed before `op`."""
        self.values.declare_before(self.memory.effects(op).may_change)

    def define(self, op: Op, term: Term, cargo: Cargo, repeatable: bool = False, declared: bool = False) -> None:
        value = op.results[0]
        uses = self.uses[value]
        if not uses and cargo.ordered:
            self.add(Evaluate(cargo.origins, term.expr))
            return
        if repeatable and uses:
            self.repeatable.add(value)
        elif value.name and op.name != "load" and type(term.expr) is not Var:
            user = self.users.get(value)
            declared |= user is not None and not (user.name in _PLAIN_USES and user.operands[-1] is value)
        self.values.wait(value, term, cargo, self.hints.of(op), uses, self.block, self.origins)
        if value not in self.repeatable and (uses != 1 or declared):
            self.values.declare(value)
