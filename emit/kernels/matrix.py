"""The ops of matrix units, and of the copies that feed them, as calls of helpers."""

from collections.abc import Callable

from ikun.emit.c.helpers import Helpers
from ikun.emit.c.terms import Term
from ikun.emit.c.tree import Call, Declare, Evaluate, Expr, Literal
from ikun.emit.kernels.body import Body, Handler
from ikun.emit.kernels.memory import Accesses
from ikun.lowering.kernel.builder import element_of
from ikun.lowering.kernel.ir import Op
from ikun.lowering.kernel.matrix_units import PTX_TYPES, UNITS, MatrixUnit
from ikun.model.ir.scalars import F32, I32, U8, Scalar

_OF_BYTES = {
    "left_bytes": {"WHAT": "a left fragment", "FIRST": "2 * k", "SECOND": "2 * k + 1"},
    "right_bytes": {"WHAT": "two right fragments", "FIRST": "k", "SECOND": "k + 2"},
}


def _statement(call: Callable[[Body, Op, list[Term]], Expr]) -> Handler:
    def handle(body: Body, op: Op) -> None:
        args, cargo = body.take(op)
        body.settle(op)
        body.add(Evaluate(cargo.origins, call(body, op, args)))

    return handle


def _addresses(args: list[Term]) -> tuple[Expr, ...]:
    return tuple(map(Accesses.address, args[::2], args[1::2]))


def _widen_pair(helpers: Helpers, dtype: Scalar) -> str:
    given = {"FORMAT": PTX_TYPES[dtype].upper(), "WIDEN": helpers.function(f"{dtype}_to_float", dtype)}
    return helpers.function("widen_pair", dtype, NAME=f"widen_{dtype}", **given)


def mma_function(helpers: Helpers, unit: MatrixUnit) -> str:
    a, b = unit.operands
    given = {"A": PTX_TYPES[a], "B": PTX_TYPES[b], "K": str(unit.k), "RIGHT": helpers.dialect.types[b.name]}
    if a.is_fp8:
        given |= {f"WIDEN_{side}": _widen_pair(helpers, dtype) for side, dtype in zip("AB", (a, b))}
        given["HALVES"] = mma_function(helpers, UNITS["mma_f16"])
    return helpers.function("mma", a, NAME=unit.name, **given)


def _mma(body: Body, op: Op, args: list[Term]) -> Expr:
    return Call(mma_function(body.terms.helpers, UNITS[op.attr]), _addresses(args))


def _load_matrices(body: Body, op: Op, args: list[Term]) -> Expr:
    given = {"NAME": "load_transposed", "TRANS": ".trans", "WHICH": ", transposed"}
    given = given if op.attr else {"NAME": op.name, "TRANS": "", "WHICH": ""}
    function = body.terms.helpers.function(op.name, U8, **given)
    if op.attr in _OF_BYTES:
        given = {"NAME": f"load_{op.attr}", "LOAD": function, **_OF_BYTES[op.attr]}
        function = body.terms.helpers.function("load_transposed_bytes", U8, **given)
    return Call(function, _addresses(args))


def _trade_pairs(body: Body, op: Op, args: list[Term]) -> Expr:
    return Call(body.terms.helpers.function(op.name, U8), _addresses(args))


def _copy_async(body: Body, op: Op, args: list[Term]) -> Expr:
    helpers, width = body.terms.helpers, args[4]
    if helpers.avoids_templates and body.accesses.count(width) * element_of(op.operands[0]).bytes == 16:
        function = helpers.function("copy_16_bytes", U8)
    else:
        function = f"{helpers.function(op.name, U8)}<{body.terms.show(width.expr)}>"
    return Call(function, (*_addresses(args[:4]), *(valid.expr for valid in args[5:])))


def _group_of_copies(body: Body, op: Op, args: list[Term]) -> Expr:
    helpers = body.terms.helpers
    if args and helpers.avoids_templates and args[0].number is not None:
        return Call(helpers.instance(op.name, U8, int(args[0].number)))
    return Call(helpers.function(op.name, U8) + "".join(f"<{body.terms.show(n.expr)}>" for n in args))


def _swizzle(body: Body, op: Op) -> None:
    args, cargo = body.take(op)
    call = Call(body.terms.helpers.function(op.name, I32), (*(each.expr for each in args), Literal(str(op.attr))))
    body.define(op, Term(call, I32), cargo)


def _fast_exp2(body: Body, op: Op) -> None:
    args, cargo = body.take(op, 42)
    body.define(op, body.terms.call(op.name, F32, *args), cargo)


def _dynamic_shared(body: Body, op: Op) -> None:
    spelt = "extern " + body.terms.dialect.shared_aligned.format("unsigned char")
    body.add(Declare(op.origins, spelt, body.bind(op.results[0], body.hints.of(op)), count=Literal("")))


MATRIX: dict[str, Handler] = {
    "mma": _statement(_mma),
    "load_matrices": _statement(_load_matrices),
    "trade_pairs": _statement(_trade_pairs),
    "copy_async": _statement(_copy_async),
    "commit_copies": _statement(_group_of_copies),
    "await_copies": _statement(_group_of_copies),
    "swizzle": _swizzle,
    "fast_exp2": _fast_exp2,
    "dynamic_shared": _dynamic_shared,
}
