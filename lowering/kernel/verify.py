"""Checks the form of kernel IR."""

import re

from ikun.lowering.kernel.ir import INDEX, Kernel, Module, Op, Pointer, Region, Value
from ikun.lowering.kernel.ops import OPS
from ikun.model.ir.scalars import I32, I64, Scalar

_STATIC = frozenset({"const", "constant", "copy", "add", "sub", "mul", "quotient", "remainder", "shr", "bit_and"})
_STATIC_OPERAND = {
    "local": 0,
    "load_pack": 4,
    "store_pack": 4,
    "store_streaming": 4,
    "store_kept": 4,
    "prefetch": 2,
    "udot": 4,
    "copy_async": 4,
    "await_copies": 0,
    "swizzle": 2,
}


class MalformedKernel(AssertionError):
    """A fault of the compiler, never of a graph."""


def verify_module(module: Module) -> None:
    names = [entry.name for kernel in module.kernels for entry in kernel.entries]
    for name in names:
        if not re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) or names.count(name) > 1:
            raise MalformedKernel(f"the entry name {name!r} is not a unique identifier")
    for kernel in module.kernels:
        _Verifier(kernel).run()


class _Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.defined: set[Value] = set()
        self.visible: set[Value] = set()
        self.static: set[Value] = set()

    def run(self) -> None:
        kernel = self.kernel
        if not kernel.entries or any(entry.index not in (I32, I64) for entry in kernel.entries):
            raise MalformedKernel(f"kernel {kernel.name} needs entry points, with i32 or i64 indices")
        if not all(isinstance(buffer.type, Pointer) for buffer in kernel.body.arguments):
            raise MalformedKernel(f"kernel {kernel.name} has an argument that is not a buffer")
        self.region(kernel.body, None)

    def fail(self, op: Op | None, problem: str) -> MalformedKernel:
        where = ""
        if op:
            operands, results = ([value.type for value in values] for values in (op.operands, op.results))
            where = f", {op.name} {'' if op.attr is None else f'{op.attr!r:.60} '}{operands} -> {results}"
        return MalformedKernel(f"kernel {self.kernel.name}{where}: {problem}")

    def region(self, region: Region, parent: Op | None) -> None:
        own = self.define(parent, region.arguments)
        for op in region.ops:
            self.op(op)
            own += self.define(op, list(op.results))
        if not self.visible.issuperset(region.yields):
            raise self.fail(parent, "yields a value that is not visible there")
        self.visible.difference_update(own)

    def define(self, op: Op | None, values: list[Value]) -> list[Value]:
        if not self.defined.isdisjoint(values):
            raise self.fail(op, "defines a value twice")
        self.defined.update(values)
        self.visible.update(values)
        return list(values)

    def op(self, op: Op) -> None:
        if problem := self.problem(op):
            raise self.fail(op, problem)
        if op.name in _STATIC and self.static.issuperset(op.operands):
            self.static.update(op.results)
        outer, self.visible = self.visible, set() if OPS[op.name].isolated else self.visible
        for region in op.regions:
            self.region(region, op)
        self.visible = outer

    def problem(self, op: Op) -> str | None:
        definition = OPS.get(op.name)
        if definition is None:
            return "there is no such op"
        if not definition.takes(len(op.operands)):
            return f"takes ({definition.operands})"
        if definition.results not in (None, len(op.results)) or definition.regions != len(op.regions):
            return "has the wrong number of results or regions"
        if not self.visible.issuperset(op.operands):
            return "uses a value that is not visible here"
        if not definition.verify(op):
            return "has the wrong types or attribute"
        for written in (op.operands[position].type for position in definition.writes):
            if isinstance(written, Pointer) and not written.writable:
                return "writes to read-only memory"
        if op.name in _STATIC_OPERAND and op.operands[_STATIC_OPERAND[op.name]] not in self.static:
            return "needs a width or count that is known when compiling"
        if op.name == "constant" and any(op.attr not in entry.constants for entry in self.kernel.entries):
            return "is not given by every entry point"
        if op.name == "load_info":
            field = dict(self.kernel.info.fields).get(op.attr) if self.kernel.info else None
            result = op.results[0].type
            if not isinstance(field, Scalar) or not (result is field or (result is INDEX and field.is_integer)):
                return "is no such field of the info struct"
        return None
