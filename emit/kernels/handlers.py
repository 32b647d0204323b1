"""What each kernel op adds to a function's body."""

from dataclasses import replace

from ikun.emit.c import tree
from ikun.emit.c.printer import COLUMNS
from ikun.emit.c.terms import Term
from ikun.emit.c.tree import Assign, Binary, Declare, Evaluate, Literal, Var
from ikun.emit.kernels import warp
from ikun.emit.kernels.body import BRIEF, Body, Handler
from ikun.emit.kernels.control import CONTROL
from ikun.emit.kernels.inlining import Cargo
from ikun.emit.kernels.matrix import MATRIX
from ikun.emit.kernels.memory import pointer_type
from ikun.emit.kernels.primitives import primitive
from ikun.lowering.kernel.builder import element_of, scalar_of
from ikun.lowering.kernel.ir import INDEX, SMALL, Op
from ikun.lowering.kernel.ops import GEOMETRY, SHUFFLES
from ikun.lowering.plan import Record
from ikun.model.ir.node import COMPARISONS, PRIMITIVES, SUMMED
from ikun.model.ir.scalars import BOOL, F32, I32, U8, U32, Scalar

# How much of a line an operator is likely to need beside its operands. Conditions break well over lines.
_BESIDE = {"and": -30, "or": -30} | dict.fromkeys(["add", "sub", "mul", "truediv", "select", "cast"], 30)
_EAGER = {"and": "&", "or": "|"}
_STATIC = frozenset({"add", "sub", "mul", "quotient", "remainder", "shr", "bit_and", "copy"})


def _const(body: Body, op: Op) -> None:
    body.values.known[op.results[0]] = body.terms.literal(op.attr, scalar_of(op.results[0]))
    body.values.static.add(op.results[0])


def _constant(body: Body, op: Op) -> None:
    body.constants.add(op.attr)
    body.values.known[op.results[0]] = Term(Var(op.attr), I32)
    body.values.static.add(op.results[0])


def _primitive(body: Body, op: Op) -> None:
    result, values = op.results[0], body.values
    if op.name == "select" or (result.type is BOOL and op.name not in COMPARISONS):
        for operand in op.operands[1:]:  # C would skip it
            if (cargo := values.cargo(operand)) and cargo.ordered:
                values.declare(operand)
    is_float = scalar_of(result).is_float
    # On a CPU, only a plain `+` lets a loop's sum be vectorised.
    accumulates = op.name == "mul_add" and op.attr == SUMMED and not body.terms.dialect.warp
    if is_float and (accumulates or op.name in ("add", "sub")):
        for operand in op.operands[-1 if accumulates else 0 :]:
            if _is_product(values.peek(operand)):  # C would contract it
                values.declare(operand)
    unsigned = any(operand in body.unsigned and values.cargo(operand) for operand in op.operands)
    last = values.cargo(op.operands[-1])
    reads_an_array = last and not last.reads <= body.accesses.variables
    args, cargo = body.take(op, _BESIDE.get(op.name, 42))
    if op.name == "copy":
        term = args[0]
    elif accumulates:
        term = Term(Binary("+", args[2].expr, Binary("*", args[0].expr, args[1].expr)), scalar_of(result))
    elif op.name == "mul" and is_float and result in body.reaching_sums:
        term = body.terms.call("rounded_mul", scalar_of(result), *args)
    elif op.name in _EAGER and reads_an_array:  # compilers keep the branch of a && or || that guards a load
        term = Term(Binary(_EAGER[op.name], args[0].expr, args[1].expr), I32)
    else:
        term = primitive(body.terms, op.name, args, [scalar_of(operand) for operand in op.operands], scalar_of(result))
    if op.name in _STATIC and result.type is SMALL and values.static.issuperset(op.operands):
        values.static.add(result)
        if len(body.terms.show(term.expr)) <= BRIEF and not result.name:
            values.known[result] = term
            return
    if type(term.expr) in (Var, Literal) and not cargo.reads:
        values.known[result] = term
    elif unsigned and not isinstance(term.expr, tree.Cast) and result.type in (INDEX, SMALL):
        _define_unsigned(body, op, term, cargo)
    else:
        body.define(op, term, cargo, not (cargo.reads or cargo.ordered) and _is_evident(body, op, term))


def _is_product(expr: tree.Expr) -> bool:
    while isinstance(expr, tree.Unary):
        expr = expr.operand
    return isinstance(expr, Binary) and expr.operator == "*"


def _is_evident(body: Body, op: Op, term: Term) -> bool:
    """Brief arithmetic on offsets says more, wherever it is used, than any name that we could make up."""
    result = op.results[0]
    if result.name or any(operand.type not in (INDEX, SMALL) for operand in op.operands):
        return False
    text = body.terms.show(term.expr)
    if len(text) > BRIEF or "/" in text or "%" in text:
        return False
    return result.type is not INDEX or body.uses[result] == 1 or (text.count(" ") <= 2 and "," not in text)


def _copy(body: Body, op: Op) -> None:
    source, result = op.operands[0], op.results[0]
    if isinstance(source.type, Scalar):
        _primitive(body, op)
    else:
        body.values.known[result] = body.values.known[source]
        if source in body.accesses.variables:
            body.accesses.variables.add(result)


def _geometry(body: Body, op: Op) -> None:
    body.geometry.add(op.name)
    value, expr = op.results[0], tree.Geometry(op.name, op.attr)
    if not body.terms.dialect.warp:
        body.values.known[value] = Term(expr, I32)
        return
    _define_unsigned(body, op, Term(expr, U32), Cargo(op.origins))


def _define_unsigned(body: Body, op: Op, term: Term, cargo: Cargo) -> None:
    """A GPU's positions are unsigned, and make an `int` expression so. That does no harm to sums and products of
    offsets, which wrap alike, so long as a variable takes the result."""
    value = op.results[0]
    user = body.users.get(value)
    harmless = user and (
        (user.name == "cast" and not op.operands) or (user.name in ("add", "mul") and user.results[0].type is INDEX)
    )
    body.unsigned.add(value)
    body.define(op, term, cargo, declared=not harmless)


def _load_info(body: Body, op: Op) -> None:
    info = body.kernel.info
    assert info is not None
    member = tree.Member(Var("info"), body.accesses.structs.field(info, op.attr))
    body.define(op, Term(member, dict(info.fields)[op.attr]), Cargo(op.origins), declared=True)


def _foreign(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    _ordered(body, op, body.unit.foreign.call(body.terms, op, args), cargo)


def _call(body: Body, op: Op) -> None:
    function, record = _routine(body, op)
    args, cargo = body.take(op, -COLUMNS)
    call, structs = tree.Call(function, tuple(arg.expr for arg in args)), body.unit.structs
    if len(op.results) == 1:
        body.define(op, Term(call, scalar_of(op.results[0])), cargo)
        return
    body.values.declare_before()
    whole = body.scope.declare("result")
    body.add(Declare(cargo.origins, f"const {structs.name(record)}", whole, call))
    for value, (field, dtype) in zip(op.results, record.fields):
        body.values.known[value] = Term(tree.Member(Var(whole), structs.field(record, field)), dtype)


def _routine(caller: Body, op: Op) -> tuple[str, Record]:
    """Defines the function of a `call`. Gives its name, and the struct in which it returns several results."""
    region, unit, terms, origins = op.regions[0], caller.unit, caller.terms, op.origins or caller.origins
    body, cargo = Body(replace(caller.kernel, body=region, origins=origins), terms, unit.scope(), unit), Cargo(origins)
    block, types = body.translate(HANDLERS), list(map(scalar_of, op.results))
    given = body.values.take(region.yields, cargo, COLUMNS - 30)
    first, *more = (terms.exact(term, dtype).expr for term, dtype in zip(given, types))
    block.append(tree.Jump(cargo.origins, "return", tree.Braces("", (first, *more)) if more else first))
    record = Record(f"{op.attr} result", tuple(zip(body.arguments, types)))
    head = f"{unit.dialect.inline} {unit.structs.name(record) if more else terms.spell(types[0])}"
    parameters = [f"{terms.spell(scalar_of(value))} {name}" for value, name in zip(region.arguments, body.arguments)]
    function = unit.routines.name(op.attr, lambda name: tree.Function(origins, [f"{head} {name}"], parameters, block))
    return function, record


def _ordered(body: Body, op: Op, term: Term, cargo: Cargo) -> None:
    body.settle(op)
    cargo.ordered = True
    if op.results:
        body.define(op, term, cargo)
    else:
        body.add(Evaluate(cargo.origins, term.expr))


def _shuffle(body: Body, op: Op) -> None:
    (term, lane), cargo = body.take(op, 60)
    _ordered(body, op, warp.shuffle(body.terms, op.name, term, lane, scalar_of(op.results[0])), cargo)


def _fold(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    body.geometry.update(["thread_index"] * (op.name == "fold_block"))
    _ordered(body, op, warp.fold(body.terms, op.attr, args, scalar_of(op.results[0])), cargo)


def _vote(body: Body, op: Op) -> None:
    args, cargo = body.take(op, 60)
    expr = tree.WarpPrimitive(op.attr or op.name, tuple(arg.expr for arg in args))
    _ordered(body, op, Term(expr, scalar_of(op.results[0])), cargo)


def _variable(body: Body, op: Op) -> None:
    (initial,), cargo = body.take(op)
    body.values.declare_before()
    value = op.results[0]
    body.accesses.variables.add(value)
    spelt = body.accesses.element(pointer_type(value))
    body.add(Declare(cargo.origins, spelt, body.bind(value, body.hints.of(op)), initial.expr))


def _local(body: Body, op: Op) -> None:
    (count,), cargo = body.take(op)
    spelt = body.accesses.element(pointer_type(op.results[0]))
    body.add(Declare(cargo.origins, spelt, body.bind(op.results[0], body.hints.of(op)), count=count.expr))


def _view(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    spelt = body.accesses.spell(pointer_type(op.results[0]))
    body.add(Declare(cargo.origins, spelt, body.bind(op.results[0], body.hints.of(op)), body.accesses.view(op, args)))


def _load(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    pointer, value = op.operands[0], op.results[0]
    local = pointer_type(pointer).space == "local"
    if pointer_type(pointer).writable and not local:
        body.values.declare_before()
    cargo.reads.add(body.memory.root(pointer))
    place, element = body.accesses.place(op, *args), pointer_type(pointer).element
    held = element if isinstance(element, Scalar) else dict(element.fields)[op.attr]
    brief = local and not (value.name or cargo.ordered) and len(body.terms.show(place)) <= BRIEF + 10
    body.define(op, Term(place, body.terms.c_type(held)), cargo, brief or pointer in body.accesses.variables)


def _store(body: Body, op: Op) -> None:
    args, cargo = body.take(op, 6)
    body.settle(op)
    body.add(Assign(cargo.origins, body.accesses.place(op, *args[:-1]), args[-1].expr))


def _pack(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    body.settle(op)
    body.add(Evaluate(cargo.origins, body.accesses.pack(op, args)))


def _store_kept(body: Body, op: Op) -> None:
    (array, flags, pointer, offset, width), cargo = body.take(op)
    body.settle(op)
    arguments = body.accesses.address(pointer, offset), array.expr, flags.expr
    body.add(Evaluate(cargo.origins, tree.Call(body.accesses.of_width(op.name, U8, width), arguments)))


def _starts_line(body: Body, op: Op) -> None:
    (pointer,), cargo = body.take(op)
    body.define(op, Term(tree.Call(op.name, (pointer.expr,)), BOOL), cargo)


def _prefetch(body: Body, op: Op) -> None:
    (pointer, offset, width), cargo = body.take(op)
    function = body.accesses.of_width(op.name, U8, width)
    body.add(Evaluate(cargo.origins, tree.Call(function, (body.accesses.address(pointer, offset),))))


def _convert_pack(body: Body, op: Op) -> None:
    (*arrays, width), cargo = body.take(op)
    body.settle(op)
    target, source = (element_of(array) for array in op.operands[:2])
    name = f"floats_to_{target}" if target.is_fp8 else f"{source}_to_floats"
    function = body.accesses.of_width(name, source, width)
    body.add(Evaluate(cargo.origins, tree.Call(function, tuple(array.expr for array in arrays))))


def _unpack_field(body: Body, op: Op) -> None:
    operands, cargo = body.take(op)
    function = body.terms.call("unpack_field", F32).expr
    assert isinstance(function, tree.Call)
    body.define(op, Term(tree.Call(function.function, tuple(each.expr for each in operands)), F32), cargo)


def _divide_by(body: Body, op: Op) -> None:
    (*operands, reciprocal), cargo = body.take(op)
    call = body.terms.call("divide_by", INDEX, *operands)
    assert isinstance(call.expr, tree.Call)
    body.define(op, Term(tree.Call(call.expr.function, (*call.expr.arguments, reciprocal.expr)), call.held), cargo)


def _udot(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    cargo.reads |= body.memory.effects(op).reads
    body.define(op, body.accesses.udot(args), cargo)


def _atomic(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    _ordered(body, op, body.accesses.atomic(op, args), cargo)
    if isinstance(statement := body.block[-1], Evaluate):
        statement.remark = body.unit.errors.get((op.operands[0].name, args[-1].number), "")


HANDLERS: dict[str, Handler] = {
    **CONTROL,
    **MATRIX,
    **dict.fromkeys(PRIMITIVES, _primitive),
    **dict.fromkeys(GEOMETRY, _geometry),
    **dict.fromkeys(SHUFFLES, _shuffle),
    **dict.fromkeys(["fold_lanes", "fold_block"], _fold),
    **dict.fromkeys(["vote", "ballot", "active_mask"], _vote),
    **dict.fromkeys(["load_pack", "store_pack", "store_streaming"], _pack),
    **dict.fromkeys(["atomic", "atomic_load", "atomic_store"], _atomic),
    "const": _const,
    "constant": _constant,
    "copy": _copy,
    "load_info": _load_info,
    "foreign": _foreign,
    "call": _call,
    "variable": _variable,
    "local": _local,
    "view": _view,
    "load": _load,
    "store": _store,
    "store_kept": _store_kept,
    "starts_line": _starts_line,
    "prefetch": _prefetch,
    "convert_pack": _convert_pack,
    "divide_by": _divide_by,
    "unpack_field": _unpack_field,
    "udot": _udot,
    "shared": lambda body, op: None,  # declared at the top
}
