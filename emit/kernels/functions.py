"""A kernel as C functions: its entry points, and with several of them the template that they share."""

import re
from dataclasses import replace
from typing import NamedTuple

from ikun.emit.c.dialect import Dialect
from ikun.emit.c.scope import Structs
from ikun.emit.c.terms import Terms
from ikun.emit.c.tree import Block, Call, Declare, Evaluate, Function, Literal, Var
from ikun.emit.kernels.body import Body, Unit
from ikun.emit.kernels.handlers import HANDLERS
from ikun.emit.kernels.memory import pointer_type
from ikun.lowering.kernel.ir import INDEX, Entry, Kernel, Value
from ikun.model.ir.scalars import I32, I64


class _Parameter(NamedTuple):
    name: str
    inner: str  # its declaration in the template
    outer: str  # and in an entry point; empty if that declares it in its body


def functions(kernel: Kernel, unit: Unit) -> list[tuple[Entry | None, Function]]:
    entries, origins, dialect = kernel.entries, kernel.origins, unit.dialect
    indices = [index for index in (I32, I64) if any(entry.index is index for entry in entries)]
    terms = Terms(dialect, unit.helpers, indices)
    template = f"{kernel.name}_body"
    body = Body(kernel, terms, unit.scope(*entries[0].constants, "info", template), unit)
    statements = body.translate(HANDLERS)

    parameters = _parameters(body, dialect, unit.structs)
    outer = [parameter.outer for parameter in parameters if parameter.outer]
    constants = [name for name in entries[0].constants if name in body.constants]
    varying = [name for name in constants if len({entry.constants[name] for entry in entries}) > 1]
    fixed: Block = [
        Declare(origins, "constexpr int", name, Literal(str(entries[0].constants[name])))
        for name in constants
        if name not in varying
    ]
    shared: Block = [declared for declared, _ in body.shared]

    def entry_point(entry: Entry, block: Block) -> tuple[Entry, Function]:
        blocks = f", {entry.blocks}" if entry.blocks else ""
        head = [part.format(threads=entry.threads, blocks=blocks) for part in dialect.entry]
        return entry, Function(origins, [*head[:-1], head[-1] + entry.name], outer, block)

    if len(entries) == 1:
        return [entry_point(entries[0], [*fixed, *shared, *statements])]

    def calling(entry: Entry) -> Block:
        given = [terms.spell(entry.index)] * (terms.index is INDEX) + [str(entry.constants[name]) for name in varying]
        function = f"{template}<{', '.join(given)}>" if given else template
        call = Call(function, tuple(Var(parameter.name) for parameter in parameters if parameter.inner))
        index = terms.spell(entry.index)
        arrays = [replace(array, type=re.sub(r"\bIndex$", index, array.type)) for array, _ in body.shared]
        return [*(arrays if dialect.slots else []), Evaluate(origins, call)]

    generic = ["typename Index"] * (terms.index is INDEX) + [f"int {name}" for name in varying]
    head = [f"template <{', '.join(generic)}>"] * bool(generic) + [f"{dialect.inline} void {template}"]
    inner = [parameter.inner for parameter in parameters if parameter.inner]
    block = [*fixed, *([] if dialect.slots else shared), *statements]
    return [(None, Function(origins, head, inner, block)), *(entry_point(entry, calling(entry)) for entry in entries)]


def _parameters(body: Body, dialect: Dialect, structs: Structs) -> list[_Parameter]:
    kernel = body.kernel
    parameters = []
    exchanged = _exchanged(body)
    for buffer, name in zip(kernel.body.arguments, body.arguments):
        spelt = f"{body.accesses.spell(pointer_type(buffer))}{dialect.restrict * (buffer not in exchanged)} {name}"
        parameters.append(_Parameter(name, spelt, spelt))
    if kernel.info:
        struct = structs.name(kernel.info)
        inner, outer = (f"{form.format(struct)} info" for form in (dialect.info_reference, dialect.info))
        parameters.append(_Parameter("info", inner, outer))
    if dialect.slots:
        parameters = [each._replace(outer=f"{each.outer} [[buffer({slot})]]") for slot, each in enumerate(parameters)]
        for declared, pointer in body.shared:
            parameters.append(_Parameter(declared.name, f"{body.accesses.spell(pointer)} {declared.name}", ""))
    for kind, declaration in dialect.geometry_parameters.items():
        dtype, name = declaration.split()[:2]
        if kind in body.geometry:
            parameters.append(_Parameter(name, f"{dtype} {name}", declaration))
        elif not dialect.slots:  # the caller gives it all the same
            parameters.append(_Parameter(name, "", f"{dtype} /* {name} */"))
    return parameters


def _exchanged(body: Body) -> set[Value]:
    """The buffers through which threads talk. With `__restrict__`, a compiler could move accesses past a barrier."""
    if any(op.name == "fence" or (op.name.endswith("barrier") and op.attr) for op in body.ops):
        read = {root for op in body.kernel.body.ops for root in body.memory.effects(op).reads}
        return {buffer for buffer in body.kernel.body.arguments if buffer in read and pointer_type(buffer).writable}
    return set()
