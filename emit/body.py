"""A kernel's ops as C statements."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile

from ikun.emit import tree, warp
from ikun.emit.foreign import ForeignCode
from ikun.emit.hints import hint
from ikun.emit.inlining import Cargo, Values
from ikun.emit.memory import Accesses, pointer_type
from ikun.emit.primitives import primitive
from ikun.emit.printer import COLUMNS, INDENT
from ikun.emit.scope import Scope, Structs
from ikun.emit.terms import Term, Terms
from ikun.emit.tree import Assign, Binary, Block, Declare, Evaluate, Literal, Statement, Var
from ikun.lowering.kernel.effects import Memory
from ikun.lowering.kernel.ir import INDEX, SMALL, Kernel, Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import GEOMETRY, OPS, PURE, SHUFFLES
from ikun.model.ir.node import COMPARISONS, PRIMITIVES
from ikun.model.ir.scalars import BOOL, I32, U8, U32, Scalar

_BRIEF = 22  # an expression this short may be written out at each use
# How much of a line an operator is likely to need beside its operands. Conditions break well over lines.
_BESIDE = {"and": -30, "or": -30} | dict.fromkeys(["add", "sub", "mul", "truediv", "select", "cast"], 30)
_STATIC = frozenset({"add", "sub", "mul", "quotient", "remainder", "shr", "bit_and", "copy"})
_PLAIN_USES = frozenset({"store", "variable", "if", "atomic", "atomic_store"})  # these say what a value is for


def _scalar(value: Value) -> Scalar:
    assert isinstance(value.type, Scalar)
    return value.type


class Body:
    """Translates one kernel. Afterwards `shared`, `geometry` and `constants` say what its function must be given."""

    def __init__(self, kernel: Kernel, terms: Terms, structs: Structs, scope: Scope, foreign: ForeignCode) -> None:
        self.kernel, self.terms, self.scope, self.foreign = kernel, terms, scope, foreign
        self.values, self.accesses, self.memory = Values(terms, scope), Accesses(terms, structs), Memory(kernel.body)
        self.shared: list[tuple[Declare, Pointer]] = []
        self.geometry: set[str] = set()
        self.constants: set[str] = set()
        self.ops = list(kernel.body.walk())
        self._uses = Counter(operand for op in self.ops for operand in op.operands)
        self._uses.update(value for op in self.ops for region in op.regions for value in region.yields)
        self._users = {operand: op for op in self.ops for operand in op.operands}
        self._definitions = {result: op for op in self.ops for result in op.results}
        self._repeatable: set[Value] = set()
        self._unsigned: set[Value] = set()
        self._block: Block = []
        self._origins = kernel.origins
        self._indent = len(INDENT)
        self._names = {value.name for op in self.ops for value in op.results}
        self._buffer_names = {buffer.name for buffer in kernel.body.arguments}
        self.buffers = [self._bind(buffer, buffer.name or "buffer") for buffer in kernel.body.arguments]

    def translate(self) -> Block:
        wide = {self.memory.root(op.operands[2]) for op in self.ops if op.name in ("load_pack", "store_pack")}
        wide |= {self.memory.root(op.operands[0]) for op in self.ops if op.name == "view"}
        for op in self.ops:
            if op.name == "shared":
                array, dialect = op.results[0], self.terms.dialect
                form = dialect.shared_aligned if array in wide else dialect.shared
                spelt = form.format(self.accesses.element(pointer_type(array)))
                declared = Declare(op.origins or self._origins, spelt, self._bind(array, self._hint(op)))
                declared.count = Literal(str(op.attr))
                self.shared.append((declared, pointer_type(array)))
        ops = self.kernel.body.ops
        leaves = list(takewhile(lambda op: op.name in PURE and not op.operands, ops))
        leaves.sort(key=lambda op: (GEOMETRY.index(op.name), op.attr) if op.name in GEOMETRY else (-1, 0))
        self._run(Region(ops=leaves + ops[len(leaves) :]))
        return self._block

    def _run(self, region: Region) -> None:
        for op in region.ops:
            _HANDLERS[op.name](self, op)

    @contextmanager
    def _inside(self, op: Op) -> Iterator[Block]:
        outer = self._block, self._origins
        self._block, self._origins = [], op.origins or self._origins
        self._indent += len(INDENT)
        with self.scope.block():
            yield self._block
        self._indent -= len(INDENT)
        self._block, self._origins = outer

    def _hint(self, op: Op, value: Value | None = None) -> str:
        value = value or op.results[0]
        found = hint(op, value, self._definitions, self._users.get(value))
        return f"{found}_value" if found in self._buffer_names else found

    def _counter_hint(self, counter: Value) -> str:
        """A letter gives way to a value of that name, which may be the user's."""
        if len(counter.name) > 1:
            return counter.name
        letters = (each for each in counter.name + "jkltuwpq" if each not in self._names and self.scope.is_free(each))
        return next(letters, counter.name or "j")

    def _bind(self, value: Value, name_hint: str) -> str:
        name = self.scope.declare(name_hint)
        self.values.known[value] = Term(
            Var(name), self.terms.c_type(value.type) if isinstance(value.type, Scalar) else U8
        )
        return name

    def _take(self, op: Op, beside: int = 30) -> tuple[list[Term], Cargo]:
        """`beside` is how many columns the rest of the line is likely to need."""
        cargo = Cargo(op.origins)
        return self.values.take(op.operands, cargo, max(COLUMNS - self._indent - beside, 40)), cargo

    def _add(self, statement: Statement) -> None:
        statement.origins = statement.origins or self._origins
        self._block.append(statement)

    def _settle(self, op: Op) -> None:
        """Declares the waiting values that must be computed before `op`."""
        self.values.declare_before(self.memory.effects(op).may_change)

    def _define(self, op: Op, term: Term, cargo: Cargo, repeatable: bool = False, declared: bool = False) -> None:
        value = op.results[0]
        uses = self._uses[value]
        if not uses and cargo.ordered:
            self._add(Evaluate(cargo.origins, term.expr))
            return
        if repeatable and uses:
            self._repeatable.add(value)
        elif value.name and op.name != "load" and type(term.expr) is not Var:
            user = self._users.get(value)
            declared |= user is not None and not (user.name in _PLAIN_USES and user.operands[-1] is value)
        self.values.wait(value, term, cargo, self._hint(op), uses, self._block, self._origins)
        if value not in self._repeatable and (uses != 1 or declared):
            self.values.declare(value)

    # Values

    def _const(self, op: Op) -> None:
        self.values.known[op.results[0]] = self.terms.literal(op.attr, _scalar(op.results[0]))
        self.values.static.add(op.results[0])

    def _constant(self, op: Op) -> None:
        self.constants.add(op.attr)
        self.values.known[op.results[0]] = Term(Var(op.attr), I32)
        self.values.static.add(op.results[0])

    def _primitive(self, op: Op) -> None:
        result, values = op.results[0], self.values
        if op.name == "select" or (result.type is BOOL and op.name not in COMPARISONS):
            for operand in op.operands[1:]:  # C would skip it
                if (cargo := values.cargo(operand)) and cargo.ordered:
                    values.declare(operand)
        unsigned = any(operand in self._unsigned and values.cargo(operand) for operand in op.operands)
        args, cargo = self._take(op, _BESIDE.get(op.name, 42))
        if op.name == "copy":
            term = args[0]
        else:
            term = primitive(self.terms, op.name, args, [_scalar(operand) for operand in op.operands], _scalar(result))
        if op.name in _STATIC and result.type is SMALL and values.static.issuperset(op.operands):
            values.static.add(result)
            if len(self.terms.show(term.expr)) <= _BRIEF and not result.name:
                values.known[result] = term
                return
        if type(term.expr) in (Var, Literal) and not cargo.reads:
            values.known[result] = term
        elif unsigned and not isinstance(term.expr, tree.Cast) and result.type in (INDEX, SMALL):
            self._define_unsigned(op, term, cargo)
        else:
            self._define(op, term, cargo, not (cargo.reads or cargo.ordered) and self._is_evident(op, term))

    def _is_evident(self, op: Op, term: Term) -> bool:
        """Brief arithmetic on offsets says more, wherever it is used, than any name that we could make up."""
        result = op.results[0]
        if result.name or any(operand.type not in (INDEX, SMALL) for operand in op.operands):
            return False
        text = self.terms.show(term.expr)
        if len(text) > _BRIEF or "/" in text or "%" in text:
            return False
        return result.type is not INDEX or self._uses[result] == 1 or (text.count(" ") <= 2 and "," not in text)

    def _copy(self, op: Op) -> None:
        source, result = op.operands[0], op.results[0]
        if isinstance(source.type, Scalar):
            self._primitive(op)
        else:
            self.values.known[result] = self.values.known[source]
            if source in self.accesses.variables:
                self.accesses.variables.add(result)

    def _geometry(self, op: Op) -> None:
        self.geometry.add(op.name)
        value, expr = op.results[0], tree.Geometry(op.name, op.attr)
        if not self.terms.dialect.warp:
            self.values.known[value] = Term(expr, I32)
            return
        self._define_unsigned(op, Term(expr, U32), Cargo(op.origins))

    def _define_unsigned(self, op: Op, term: Term, cargo: Cargo) -> None:
        """A GPU's positions are unsigned, and make an `int` expression so. That does no harm to sums and products of
        offsets, which wrap alike, so long as a variable takes the result."""
        value = op.results[0]
        user = self._users.get(value)
        harmless = user and (
            (user.name == "cast" and not op.operands) or (user.name in ("add", "mul") and user.results[0].type is INDEX)
        )
        self._unsigned.add(value)
        self._define(op, term, cargo, declared=not harmless)

    def _load_info(self, op: Op) -> None:
        info = self.kernel.info
        assert info is not None
        member = tree.Member(Var("info"), self.accesses.structs.field(info, op.attr))
        self._define(op, Term(member, dict(info.fields)[op.attr]), Cargo(op.origins), declared=True)

    def _foreign(self, op: Op) -> None:
        args, cargo = self._take(op)
        self._ordered(op, self.foreign.call(self.terms, op, args), cargo)

    def _ordered(self, op: Op, term: Term, cargo: Cargo) -> None:
        self._settle(op)
        cargo.ordered = True
        if op.results:
            self._define(op, term, cargo)
        else:
            self._add(Evaluate(cargo.origins, term.expr))

    def _shuffle(self, op: Op) -> None:
        (term, lane), cargo = self._take(op, 60)
        self._ordered(op, warp.shuffle(self.terms, op.name, term, lane, _scalar(op.results[0])), cargo)

    def _fold(self, op: Op) -> None:
        args, cargo = self._take(op)
        self.geometry.update(["thread_index"] * (op.name == "fold_block"))
        self._ordered(op, warp.fold(self.terms, op.attr, args, _scalar(op.results[0])), cargo)

    def _vote(self, op: Op) -> None:
        args, cargo = self._take(op, 60)
        expr = tree.WarpPrimitive(op.attr or op.name, tuple(arg.expr for arg in args))
        self._ordered(op, Term(expr, _scalar(op.results[0])), cargo)

    # Memory

    def _variable(self, op: Op) -> None:
        (initial,), cargo = self._take(op)
        self.values.declare_before()
        value = op.results[0]
        self.accesses.variables.add(value)
        spelt = self.accesses.element(pointer_type(value))
        self._add(Declare(cargo.origins, spelt, self._bind(value, self._hint(op)), initial.expr))

    def _local(self, op: Op) -> None:
        (count,), cargo = self._take(op)
        spelt = self.accesses.element(pointer_type(op.results[0]))
        self._add(Declare(cargo.origins, spelt, self._bind(op.results[0], self._hint(op)), count=count.expr))

    def _view(self, op: Op) -> None:
        args, cargo = self._take(op)
        spelt = self.accesses.spell(pointer_type(op.results[0]))
        self._add(
            Declare(cargo.origins, spelt, self._bind(op.results[0], self._hint(op)), self.accesses.view(op, args))
        )

    def _load(self, op: Op) -> None:
        args, cargo = self._take(op)
        pointer, value = op.operands[0], op.results[0]
        local = pointer_type(pointer).space == "local"
        if pointer_type(pointer).writable and not local:
            self.values.declare_before()
        cargo.reads.add(self.memory.root(pointer))
        place, element = self.accesses.place(op, *args), pointer_type(pointer).element
        held = element if isinstance(element, Scalar) else dict(element.fields)[op.attr]
        brief = local and not (value.name or cargo.ordered) and len(self.terms.show(place)) <= _BRIEF + 10
        self._define(op, Term(place, self.terms.c_type(held)), cargo, brief or pointer in self.accesses.variables)

    def _store(self, op: Op) -> None:
        args, cargo = self._take(op, 6)
        self._settle(op)
        self._add(Assign(cargo.origins, self.accesses.place(op, *args[:-1]), args[-1].expr))

    def _pack(self, op: Op) -> None:
        args, cargo = self._take(op)
        self._settle(op)
        self._add(Evaluate(cargo.origins, self.accesses.pack(op, args)))

    def _udot(self, op: Op) -> None:
        args, cargo = self._take(op)
        cargo.reads |= self.memory.effects(op).reads
        self._define(op, self.accesses.udot(args), cargo)

    def _atomic(self, op: Op) -> None:
        args, cargo = self._take(op)
        self._ordered(op, self.accesses.atomic(op, args), cargo)

    # Control

    def _declare_before(self, op: Op, but: tuple[Value, ...] = ()) -> None:
        """Nothing waits across a loop, a barrier or a block of statements, but what is only a name for memory."""
        self.values.declare_all(lambda value: value in but or value in self._repeatable)
        if op.name != "if":  # an arm runs once, so its own stores come soon enough to declare the rest
            self.values.declare_before(self.memory.effects(op).may_change, but)

    def _barrier(self, op: Op) -> None:
        self._declare_before(op)
        self._add(Evaluate(op.origins, Var(self.terms.dialect.barriers[op.name + ".device" * bool(op.attr)])))

    def _return(self, op: Op) -> None:
        self.values.declare_before()
        self._add(tree.Jump(op.origins, "return"))

    def _comment(self, op: Op) -> None:
        self._add(tree.Comment(op.origins, op.attr))

    def _if(self, op: Op) -> None:
        (condition,), cargo = self._take(op)
        effects = self.memory.effects(op)
        if len(op.results) != 1 or effects.writes or effects.side_effects:
            self._declare_before(op)
        self.values.declare_before()
        results = op.results
        # The names come first, so that the arms cannot take them.
        names = [self.scope.declare(self._hint(op, value)) for value in results]
        arms: list[tuple[Block, list[Term], Cargo]] = []
        for region in op.regions:
            with self._inside(op) as block:
                self._run(region)
                brought = Cargo(op.origins)
                arms.append((block, self.values.take(region.yields, brought, COLUMNS - self._indent - 30), brought))
                self.values.declare_before()
        if len(results) == 1 and not any(any(block) for block, _, _ in arms):
            term = self.terms.choice(condition, arms[0][1][0], arms[1][1][0], _scalar(results[0]))
            for _, _, brought in arms:
                cargo.add(brought)
            self.scope.release(names[0])
            self._define(op, term, cargo)
            return
        # An `else` that only gives constants becomes the starting values.
        preset = not any(arms[1][0]) and all(term.number is not None for term in arms[1][1])
        for value, name, start in zip(results, names, arms[1][1]):
            self._add(Declare(op.origins, self.terms.spell(_scalar(value)), name, start.expr if preset else None))
            self.values.known[value] = Term(Var(name), self.terms.c_type(_scalar(value)))
        for block, terms, brought in arms[: 1 if preset else 2]:
            block += [
                Assign(brought.origins or self._origins, Var(name), term.expr) for name, term in zip(names, terms)
            ]
        then, otherwise = arms[0][0], arms[1][0]
        if not any(then):
            condition, then, otherwise = self.terms.negation(condition), otherwise, then
        inner = [statement for statement in then if statement]
        if not any(otherwise) and len(inner) == 1 and isinstance(inner[0], tree.If) and not any(inner[0].otherwise):
            condition, then = Term(Binary("&&", condition.expr, inner[0].condition), BOOL), inner[0].then
            cargo.origins |= inner[0].origins
        self._add(tree.If(cargo.origins, condition.expr, then, otherwise))

    def _counted(self, op: Op) -> None:
        values = self.values
        for bound in op.operands[1:]:  # C evaluates it in every round
            cargo = values.cargo(bound)
            if (
                cargo
                and bound not in self._repeatable
                and (cargo.reads or cargo.ordered or values.width(bound) > _BRIEF)
            ):
                values.declare(bound)
        self._declare_before(op, but=tuple(bound for bound in op.operands if bound not in self._repeatable))
        (start, stop, *step), cargo = self._take(op)
        region = op.regions[0]
        counter = region.arguments[0]
        with self._inside(op) as block:
            name = self._bind(counter, self._counter_hint(counter))
            self._run(region)
        origins = cargo.origins
        advanced = Binary("+", Var(name), step[0].expr) if step else Binary("*", Var(name), Literal("2"))
        first = Declare(origins, self.terms.spell(_scalar(counter)), name, start.expr)
        self._add(
            tree.For(
                origins, first, Binary("<", Var(name), stop.expr), Assign(origins, Var(name), advanced), block, op.attr
            )
        )

    def _while(self, op: Op) -> None:
        self._declare_before(op)
        test, body = op.regions
        cargo = Cargo(op.origins)
        with self._inside(op) as block:
            self._run(test)
            (holds,) = self.values.take(test.yields, cargo, 2 * COLUMNS)
            self.values.declare_before()
            if any(block):
                leave: Block = [tree.Jump(self._origins, "break")]
                self._add(tree.If(cargo.origins, self.terms.negation(holds).expr, leave, []))
                holds = self.terms.literal(True, BOOL)
            self._run(body)
        self._add(tree.While(cargo.origins, holds.expr, block, op.attr))


_HANDLERS: dict[str, Callable[[Body, Op], None]] = {
    **dict.fromkeys(PRIMITIVES, Body._primitive),
    **dict.fromkeys(GEOMETRY, Body._geometry),
    **dict.fromkeys(SHUFFLES, Body._shuffle),
    **dict.fromkeys(["fold_lanes", "fold_block"], Body._fold),
    **dict.fromkeys(["vote", "ballot", "active_mask"], Body._vote),
    **dict.fromkeys(["load_pack", "store_pack"], Body._pack),
    **dict.fromkeys(["atomic", "atomic_load", "atomic_store"], Body._atomic),
    **dict.fromkeys(["barrier", "warp_barrier", "fence"], Body._barrier),
    **dict.fromkeys(["for", "doubling"], Body._counted),
    "shared": lambda body, op: None,
}
_HANDLERS |= {name: getattr(Body, f"_{name}") for name in OPS.keys() - _HANDLERS.keys()}
