"""Puts numbers in place of the sizes that the caller has fixed, so that every later pass sees them."""

from collections.abc import Mapping
from dataclasses import replace

from ikun.lowering.array.rewrite import Renamer
from ikun.lowering.trace import Log, Pass, Rule
from ikun.model.errors import GraphError
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, walk
from ikun.model.ir.program import Program
from ikun.model.ir.signature import signature, variable

_FIXED = Rule("fixed size", "A size that the caller has fixed is a constant.")


def _name_of(node: Node) -> str:
    """Of a size, or of a scalar input, which may be one. Other nodes have none."""
    if node.op == "input" and not node.shape and not node.attr[1]:
        return str(node.attr[0])
    return str(node.attr) if node.op == "size" else ""


class _Fixer(Renamer):
    def __init__(self, b: Builder, sizes: Mapping[str, int]) -> None:
        super().__init__(b)
        self._sizes = sizes

    def leaves(self, node: Node) -> bool:
        return _name_of(node) not in self._sizes

    def improve(self, node: Node) -> Node | None:
        name = _name_of(node)
        return self.b.const(self._sizes[name], node.dtype) if name in self._sizes else None


def with_fixed_sizes(program: Program, sizes: Mapping[str, int] | None) -> Program:
    """Names that the program does not have are left out: they belong to inputs that no output needs."""
    if not sizes:
        return program
    fix, fields = _Fixer(program.builder, sizes), [node for one in program.inputs for node in one.fields.values()]
    names = [_name_of(node) for field in fields for size in (*field.shape, field) for node in walk([size])]
    # A scalar input stays one, and a call must give it that value.
    inputs = tuple(
        replace(one, fields={path: fix(node) if node.shape else node for path, node in one.fields.items()})
        for one in program.inputs
    )
    fixed = replace(fix.program(program), inputs=inputs, sizes={name: sizes[name] for name in names if name in sizes})
    if 0 in sizes.values():
        bound = {binding.size for binding in signature(fixed).bindings}
        for node in walk(fixed.roots):
            if node.op == "size" and variable(node.attr) not in bound:
                raise GraphError(f"With those sizes at 0, no input gives the size {node.attr}. Fix that too.")
    return fixed


def _fix_sizes(program: Program, log: Log) -> Program:
    fixed = with_fixed_sizes(program, log.options.sizes)
    for name, size in fixed.sizes.items():
        log.fired(_FIXED, (), name, str(size))
    return fixed


FIX_SIZES = Pass("fix-sizes", "Puts numbers in place of the sizes that are fixed.", _fix_sizes, optional=False)
