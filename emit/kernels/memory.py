"""Pointers, and the ops that go through them."""

from collections.abc import Mapping

from ikun.emit.c.helpers import unsigned
from ikun.emit.c.scope import Structs
from ikun.emit.c.terms import Term, Terms
from ikun.emit.c.tree import Call, Expr, Index, Literal, Member, Unary, Var
from ikun.emit.kernels.primitives import primitive
from ikun.lowering.kernel.ir import INDEX, Op, Pointer, Value
from ikun.lowering.plan import Record
from ikun.model.ir.scalars import U8, U32, Scalar


def pointer_type(value: Value) -> Pointer:
    assert isinstance(value.type, Pointer)
    return value.type


class Accesses:
    """Each method takes an op and the terms of its operands."""

    def __init__(self, terms: Terms, structs: Structs, constants: Mapping[str, int]) -> None:
        self._constants = constants  # of the first entry point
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
        ends = [self.address(array, at), self.address(pointer, offset)]
        arguments = (*(ends if op.name == "load_pack" else reversed(ends)), *(term.expr for term in count))
        if helpers.avoids_templates and (plain := self._plain_pack(op, width, bool(count))):
            return Call(plain, arguments)
        function = helpers.function(op.name, U32 if helpers.packs_words else U8, **space)
        if count:
            function = helpers.function(f"{op.name}_partly", U8, **space)
        return Call(f"{function}<{self.terms.show(width.expr)}>", arguments)

    def of_width(self, name: str, dtype: Scalar, width: Term) -> str:
        """What to call for a helper that is a template on its width."""
        helpers = self.terms.helpers
        if helpers.avoids_templates and (count := self.count(width)):
            return helpers.instance(name, dtype, count)
        return f"{helpers.function(name, dtype)}<{self.terms.show(width.expr)}>"

    def count(self, width: Term) -> int:
        return int(width.number or self._constants.get(self.terms.show(width.expr), 0))

    def _plain_pack(self, op: Op, width: Term, is_partial: bool) -> str | None:
        """A function such as `load_x4`, for a pack of whole words."""
        terms, pointer = self.terms, pointer_type(op.operands[2])
        count = self.count(width)
        size, verb = (
            count * terms.c_type(pointer.element).bytes if isinstance(pointer.element, Scalar) else 0,
            op.name.removesuffix("_pack"),
        )
        if not size or size % 4:
            return None
        is_fp8 = (
            isinstance(pointer.element, Scalar) and pointer.element.is_fp8
        )  # to C a byte, with no overload of its own
        spaces, element = terms.dialect.spaces, terms.spell(U8) if is_fp8 else self.element(pointer)
        given = {"N": str(count), "ELEMENT": element, "WORDS": str(size // 4), "ALIGN": str(min(size & -size, 16))}
        given |= {"SPACE": spaces[pointer.space], "LOCAL": spaces["local"], "VECTOR": "Vector"}
        whole = terms.helpers.function(f"{verb}_vector", U8, NAME=f"{verb}_x{count}", **given)
        if not is_partial:
            return whole
        given |= {"WHOLE": whole, "COUNT": terms.spell(INDEX)}
        return terms.helpers.function(f"{verb}_vector_partly", U8, NAME=f"{whole}_partly", **given)

    def udot(self, args: list[Term]) -> Term:
        a, at_a, b, at_b, width, total = args
        function = self.of_width("udot", U8, width)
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
