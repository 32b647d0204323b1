"""Pointers, and the ops that go through them."""

from ikun.emit.c.helpers import unsigned
from ikun.emit.c.scope import Structs
from ikun.emit.c.terms import Term, Terms
from ikun.emit.c.tree import Call, Expr, Index, Literal, Member, Unary, Var
from ikun.emit.kernels.primitives import primitive
from ikun.lowering.kernel.ir import Op, Pointer, Value
from ikun.lowering.plan import Record
from ikun.model.ir.scalars import U8, U32, Scalar


def pointer_type(value: Value) -> Pointer:
    assert isinstance(value.type, Pointer)
    return value.type


class Accesses:
    """Each method takes an op and the terms of its operands."""

    def __init__(self, terms: Terms, structs: Structs) -> None:
        self.terms, self.structs = terms, structs
        self.variables: set[Value] = set()  # a scalar stands for the pointer to it

    def element(self, pointer: Pointer) -> str:
        element = pointer.element
        return self.structs.name(element) if isinstance(element, Record) else self.terms.spell(element)

    def spell(self, pointer: Pointer) -> str:
        return f"{'const ' * (not pointer.writable)}{self.terms.dialect.spaces[pointer.space]}{self.element(pointer)}*"

    def place(self, op: Op, pointer: Term, offset: Term | None = None) -> Expr:
        """The element or field that a load or a store means."""
        place = pointer.expr
        if op.operands[0] not in self.variables:
            place = Index(place, offset.expr if offset else Literal("0"))
        element = pointer_type(op.operands[0]).element
        return (
            Member(place, self.structs.field(element, op.attr))
            if isinstance(element, Record) and op.attr is not None
            else place
        )

    @staticmethod
    def address(pointer: Term, offset: Term) -> Expr:
        return pointer.expr if offset.number == 0 else Unary("&", Index(pointer.expr, offset.expr))

    def view(self, op: Op, args: list[Term]) -> Expr:
        base = pointer_type(op.operands[0])
        if base.element is not U8 and args[1].number != 0:
            as_bytes = f"reinterpret_cast<{self.spell(base._replace(element=U8))}>"
            args = [Term(Call(as_bytes, (args[0].expr,)), U8), args[1]]
        return Call(f"reinterpret_cast<{self.spell(pointer_type(op.results[0]))}>", (self.address(*args),))

    def pack(self, op: Op, args: list[Term]) -> Expr:
        array, at, pointer, offset, width, *count = args
        space = self._space(op.operands[2])
        helpers = self.terms.helpers
        function = helpers.function(op.name, U32 if helpers.packs_words else U8, **space)
        if count:
            function = helpers.function(f"{op.name}_partly", U8, **space)
        ends = [self.address(array, at), self.address(pointer, offset)]
        arguments = (*(ends if op.name == "load_pack" else reversed(ends)), *(term.expr for term in count))
        return Call(f"{function}<{self.terms.show(width.expr)}>", arguments)

    def udot(self, args: list[Term]) -> Term:
        a, at_a, b, at_b, width, total = args
        function = f"{self.terms.helpers.function('udot', U8)}<{self.terms.show(width.expr)}>"
        return Term(Call(function, (self.address(a, at_a), self.address(b, at_b), total.expr)), U32)

    def atomic(self, op: Op, args: list[Term]) -> Term:
        terms, dtype = self.terms, pointer_type(op.operands[0]).element
        assert isinstance(dtype, Scalar)
        dtype = terms.c_type(dtype)
        given = self._space(op.operands[0])
        if op.name == "atomic":
            function = self._update(op.attr, dtype, pointer_type(op.operands[0]).space, given)
        else:
            function = terms.helpers.function(op.name.replace("atomic", "relaxed"), dtype, **given)
        values = (terms.exact(term, dtype).expr for term in args[2:])
        return Term(Call(function, (self.address(args[0], args[1]), *values)), dtype)

    def _update(self, combine: str, dtype: Scalar, space: str, given: dict[str, str]) -> str:
        terms, name = self.terms, f"atomic_{combine}"
        helpers = terms.helpers
        if built_in := helpers.built_in(name, dtype):
            return built_in
        for special in (f"{name}_in_{space}", name):
            if helpers.defines(special, dtype):
                return helpers.function(special, dtype, NAME=name)
        if dtype.is_integer and (native := terms.dialect.atomics.get(combine)):
            return helpers.function("native_atomic", dtype, NAME=name, NATIVE=native, **given)
        bits = unsigned(dtype)
        old, value = Term(Var("old"), dtype), Term(Var("value"), dtype)
        combined = value if combine == "set" else primitive(terms, combine, [old, value], [dtype, dtype], dtype)
        given["OLD"] = terms.show(terms.bitcast(Term(Var("seen"), bits), bits, dtype).expr)
        given["WANTED"] = terms.show(terms.bitcast(combined, dtype, bits).expr)
        return helpers.function("compare_and_swap_loop", dtype, NAME=name, **given)

    def _space(self, pointer: Value) -> dict[str, str]:
        return {"SPACE": self.terms.dialect.spaces[pointer_type(pointer).space].strip()}
