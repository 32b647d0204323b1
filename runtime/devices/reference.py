"""`reference`: the interpreter, behind the same calling convention as every other device."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ikun.emit import compile_program
from ikun.emit.launchers.python import SignaturePrinter, define
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.evaluate import evaluate
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Foreign, walk
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import SCALARS, Scalar
from ikun.model.ir.signature import signature
from ikun.model.ir.structured import field_of
from ikun.runtime.calling import arguments
from ikun.runtime.calling.arguments import Array
from ikun.runtime.calling.kernel import Fields, Kernel
from ikun.runtime.devices.loading import load_here
from ikun.runtime.devices.pickling import FlatProgram


class ReferenceKernel(Kernel):
    def __init__(self, program: Program) -> None:
        described = signature(program)
        super().__init__(described, define(SignaturePrinter(described).bind_sizes())["bind_sizes"])
        self.program = program
        self.build_again = functools.partial(_from_flat, FlatProgram(program))
        for node in walk(program.roots):
            if node.op == "foreign" and node.attr.language != "c":
                problem = f"the interpreter cannot call {node.attr.language} code"
                mend = f"Run the graph on {node.attr.language} or {node.attr.language}-sim."
                raise GraphError(Diagnostic(node.attr.node, Severity.ERROR, problem, mend=mend))

    def _run(self, inputs: Mapping[str, Any], fields: Fields, values: tuple[Any, ...]) -> dict[str, Any]:
        given = {}
        for one in self.signature.inputs:
            arrays = [np.asarray(value, field.dtype.numpy_name) for field, value in zip(one.fields, fields[one.name])]
            given[one.name] = arguments.assemble(one, list(map(arguments.canonical, arrays)))
        outputs = evaluate(self.program, given, call_foreign)
        for output in self.program.outputs:
            if output.owned and all(type(field) is np.ndarray for field in fields[output.name]):
                arguments.store(fields[output.name], [field_of(outputs[output.name], path) for path in output.fields])
                outputs[output.name] = inputs[output.name]
        return outputs


def _from_flat(flat: FlatProgram) -> ReferenceKernel:
    return ReferenceKernel(flat.program)


def call_foreign(call: Foreign, result: Scalar, operands: Sequence[Array]) -> Array:
    """The user's C function on each element of the operands, through the `cpu` device."""
    by_name = {scalar.numpy_name: scalar for scalar in SCALARS.values()}
    kernel = _elementwise(call, result, tuple(by_name[operand.dtype.name] for operand in operands))
    return kernel(**{f"x{number}": operand for number, operand in enumerate(operands)})["y"]  # type: ignore[no-any-return]


@functools.lru_cache(64)
def _elementwise(call: Foreign, result: Scalar, operands: tuple[Scalar, ...]) -> Kernel:
    b = Builder()
    b.origins = frozenset({call.node})
    length = b.size("n") if operands else b.one
    arrays = [b.input(f"x{number}", dtype, (length,)) for number, dtype in enumerate(operands)]
    index = b.var(length)
    body = b.tabulate([index], b.foreign(call, [b.index(array, index) for array in arrays], result))
    inputs = tuple(Argument(array.attr[0], call.node, 1, {(): array}) for array in arrays)
    program = Program("foreign", b, inputs, (Argument("y", call.node, 1, {(): body}),))
    return load_here(compile_program(program, "cpu"), "cpu")
