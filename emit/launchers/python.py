"""Prints a launch plan as Python: the one executor, which every device runs and every Python bundle ships.

`bind_sizes` checks the inputs' shapes and gives the variables; `run_plan` takes a host, those and the input buffers,
and gives each output's buffers and shapes; `call` does both for arrays that are already on a device.
`base.Host` says what a host must do for `run_plan`, and `torch.arrays.TorchArrays` shows what `call` needs besides.
"""

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ikun.emit.host import checks
from ikun.emit.launchers.interface import (
    DEFINED,
    Names,
    describe_size,
    field_name,
    fixed_scalars,
    keys_at,
    storage,
    swapped_buffers,
    type_text,
    unfit_for_device_arrays,
    variables,
)
from ikun.lowering import plan as steps
from ikun.lowering.plan import Buffer, Plan
from ikun.model.errors import Diagnostic, GraphError, RunError, Severity
from ikun.model.ir import size_expr
from ikun.model.ir.scalars import BF16, Scalar
from ikun.model.ir.signature import Field, Parameter, Signature, variable

STRUCT_CODES = {
    "bool": "?",
    "i8": "b",
    "u8": "B",
    "i16": "h",
    "u16": "H",
    "i32": "i",
    "u32": "I",
    "i64": "q",
    "u64": "Q",
    "f8e4m3": "B",
    "f8e5m2": "B",
    "f16": "e",
    "bf16": "H",
    "f32": "f",
    "f64": "d",
}
_MOST_LOOPS, _MOST_LEVELS = 20, 90


def define(source: str) -> dict[str, Any]:
    """Runs text that a `PlanPrinter` gave, and returns what it defines."""
    code = compile(source, "<launch plan>", "exec")
    namespace = {**vars(checks), "RunError": RunError}
    exec(code, namespace)
    return namespace


def _check_nesting(some: Sequence[steps.Step], loops: int = 0, levels: int = 0) -> None:
    """Python's own compiler has these limits."""
    for step in some:
        inner = loops + isinstance(step, steps.While | steps.Fork)
        if steps.bodies(step) and (inner > _MOST_LOOPS or levels == _MOST_LEVELS):
            launches = (each for each in steps.flatten([step]) if isinstance(each, steps.Launch))
            node = min((origin for launch in launches for origin in launch.origins), default=None)
            message = (
                f"This is inside more than {_MOST_LOOPS} Repeats, or {_MOST_LEVELS} Repeats and Choices, of arrays"
            )
            raise GraphError(Diagnostic(node, Severity.ERROR, message, mend="Join two Repeats into one."))
        for body in steps.bodies(step).values():
            _check_nesting(body, inner, levels + 1)


def as_tuple(items: Iterable[str]) -> str:
    items = list(items)
    return f"({', '.join(items)}{',' if len(items) == 1 else ''})"


def _indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" for line in lines] or ["    pass"]


def _function(name: str, parameters: Iterable[str], body: Iterable[str]) -> str:
    return "\n".join([f"def {name}({', '.join(parameters)}):", *_indented(body), ""])


class SignaturePrinter:
    """`prefix` goes before the name of each thing that is defined."""

    def __init__(self, signature: Signature, prefix: str = "") -> None:
        self.signature, self.prefix = signature, prefix
        self.names = Names([f"{prefix.upper()}FAULTS", *(prefix + name for name in DEFINED)])
        self.variables = [self.variable(one) for one in variables(signature)]

    def variable(self, one: size_expr.Variable) -> str:
        return self.names(one, one.name)

    def buffer(self, name: str) -> str:
        return self.names(("buffer", name), name)

    def expression(self, expr: size_expr.Expr) -> str:
        def leaf(one: size_expr.Variable | size_expr.Aligned) -> str:
            return (
                self.variable(one)
                if isinstance(one, size_expr.Variable)
                else f"host.aligned({self.buffer(one.buffer)})"
            )

        text = size_expr.as_python(expr, leaf)
        return ast.unparse(ast.parse(text)) if "(" in text else text  # which drops needless parentheses

    def shape(self, sizes: Sequence[size_expr.Expr]) -> str:
        return as_tuple(map(self.expression, sizes))

    def fact(self, parameter: Parameter, field: Field) -> str:
        """What `bind_sizes` takes for a field: its shape, or if it has no axes its value."""
        if not field.shape:
            return self.variable(variable(parameter.name, field.path))
        return self.names(("shape", parameter.name, field.path), f"{field_name(parameter, field)} shape")

    def bind_sizes(self) -> str:
        fields = [(parameter, field) for parameter in self.signature.inputs for field in parameter.fields]
        arrays = [(self.fact(*pair), field_name(*pair), pair[1]) for pair in fields if pair[1].shape]
        by_name = {parameter.name: parameter for parameter in self.signature.inputs}
        body, sources, plainly_bound = [], {}, set()
        fixed = ", ".join(f"{name} = {size}" for name, size in self.signature.fixed)
        for one, value in fixed_scalars(self.signature):
            problem = f"input {one.name!r} must be {value}, since the kernel is built for that value"
            body += [f"if {self.variable(one)} != {value}:", f"    raise RunError({problem!r})"]
        for shape, name, field in arrays:
            body += [
                f"if len({shape}) != {len(field.shape)}:",
                f"    raise wrong_shape({name!r}, {shape}, {type_text(field.shape)!r})",
            ]
        for binding in self.signature.bindings:
            parameter = by_name[binding.parameter]
            field, size = parameter.fields[binding.field], self.variable(binding.size)
            shape, sources[binding.size] = self.fact(parameter, field), f" (from {parameter.name!r})"
            body.append(f"{size} = {shape}[{binding.axis}]")
            solved = size_expr.call("floordiv", size_expr.call("sub", binding.size, binding.offset), binding.scale)
            if solved == binding.size:
                plainly_bound.add((shape, binding.axis))
            else:
                problem = f"[{describe_size(field.shape[binding.axis])}] on axis {binding.axis}"
                problem += f", and the size {binding.size.name} cannot be negative"
                body += [f"{size} = {self.expression(solved)}", f"if {size} < 0:"]
                body.append(f"    raise wrong_shape({parameter.name!r}, {shape}, {problem!r})")
        for shape, name, field in arrays:
            if all((shape, axis) in plainly_bound for axis in range(len(field.shape))):
                continue
            used = dict.fromkeys(leaf for size in field.shape for leaf in size_expr.leaves(size))
            known = [one for one in used if isinstance(one, size_expr.Variable)]
            since = ", ".join(
                " is %d".join(text.replace("%", "%%") for text in (one.name, sources.get(one, ""))) for one in known
            )
            wanted = self.shape(field.shape)
            details = f", {wanted}, {since!r} % {as_tuple(map(self.variable, known))}" if known else ""
            details += f", fixed={fixed!r}" * bool(fixed)
            body += [
                f"if {shape} != {wanted}:",
                f"    raise wrong_shape({name!r}, {shape}, {type_text(field.shape)!r}{details})",
            ]
        return _function(
            f"{self.prefix}bind_sizes",
            (self.fact(*pair) for pair in fields),
            [*body, f"return {as_tuple(self.variables)}"],
        )


class PlanPrinter(SignaturePrinter):
    def __init__(self, plan: Plan, prefix: str = "") -> None:
        super().__init__(plan.signature, prefix)
        self.plan = plan
        self._swapped = swapped_buffers(plan)
        self.input_buffers = [
            name for parameter in plan.signature.inputs for name in plan.inputs.get(parameter.name, ())
        ]

    def module(self) -> str:
        """`bind_sizes`, `run_plan` and, where the arguments allow it, `call`."""
        faults = "".join(f"    ({fault.message!r}, {fault.node!r}),\n" for fault in self.plan.faults)
        parts = [f"{self.prefix.upper()}FAULTS = (\n{faults})\n"] if faults else []
        parts += [self.bind_sizes(), self.run_plan()]
        return "\n\n".join(parts if unfit_for_device_arrays(self.plan) else [*parts, self.call()])

    def run_plan(self) -> str:
        _check_nesting(self.plan.steps)
        parameters = ["host", *self.variables, *map(self.buffer, self.input_buffers)]
        tables = [
            f"{self.buffer(name)} = {self._host(table)}.table({name!r}, {table.data!r}, {storage(table.element)[0]!r})"
            for name, table in self.plan.buffers.items()
            if table.role == "table"
        ]
        first = [f"host.require_architecture({self.plan.arch})"] if self.plan.arch else []
        results = (
            as_tuple(
                [as_tuple(map(self.buffer, buffers)), as_tuple(self.shape(field.shape) for field in output.fields)]
            )
            for output, buffers in self.plan.outputs
        )
        return _function(
            f"{self.prefix}run_plan",
            parameters,
            [*first, *tables, *self._steps(self.plan.steps), f"return {as_tuple(results)}"],
        )

    def _host(self, placed: Buffer | steps.Launch | str) -> str:
        place = self.plan.buffers[placed].place if isinstance(placed, str) else placed.place
        return "host" if place == "device" else "host.cpu"

    def _steps(self, some: Sequence[steps.Step]) -> list[str]:
        return [line for step in some for line in self._step(step)]

    def _step(self, step: steps.Step) -> Iterator[str]:
        match step:
            case steps.Let():
                yield f"{self.variable(step.variable)} = {self.expression(step.value)}"
            case steps.Require():
                yield f"if {self.expression(size_expr.Call('not', (step.condition,)))}:"
                yield f"    raise RunError({step.fault.message!r}, {step.fault.node!r})"
            case steps.Allocate():
                dtype, each = storage(self.plan.buffers[step.buffer].element)
                count = self.expression(size_expr.call("mul", step.count, each))
                method = "allocate("
                if step.counter or (
                    self.plan.buffers[step.buffer].role == "scratch" and step.buffer not in self._swapped
                ):
                    method = f"{'counter' if step.counter else 'scratch'}({step.buffer!r}, "
                yield f"{self.buffer(step.buffer)} = {self._host(step.buffer)}.{method}{count}, {dtype!r})"
            case steps.Release():
                yield f"{self.buffer(step.buffer)} = None"
            case steps.Zero():
                yield f"{self._host(step.buffer)}.zero({self.buffer(step.buffer)})"
            case steps.Copy():
                target, source = self._host(step.target), self._host(step.source)
                method = f"{target}.copy" if target == source else f"host.copy_{'in' if target == 'host' else 'out'}"
                amounts = ", ".join(map(self.expression, (step.bytes, step.target_offset, step.source_offset)))
                yield f"{method}({self.buffer(step.target)}, {self.buffer(step.source)}, {amounts})"
            case steps.Swap():
                first, second = self.buffer(step.first), self.buffer(step.second)
                yield f"{first}, {second} = {second}, {first}"
            case steps.Read():
                yield f"{self.variable(step.variable)} = {self._read(step.buffer)}"
            case steps.Report():
                yield f"{self._host(step.buffer)}.report({self.buffer(step.buffer)}, {self.prefix.upper()}FAULTS)"
            case steps.Launch():
                yield from self._launch(step)
            case steps.Branch():
                yield from [f"if {self._test(step.condition, step)}:", *_indented(self._steps(step.then))]
                yield from ["else:", *_indented(self._steps(step.otherwise))] if step.otherwise else []
            case steps.While() if not step.test:
                yield from [f"while {self.expression(step.condition)}:", *_indented(self._steps(step.body))]
            case steps.While():
                leave = [f"if {self.expression(size_expr.Call('not', (step.condition,)))}:", "    break"]
                yield from ["while True:", *_indented([*self._steps(step.test), *leave, *self._steps(step.body)])]
            case steps.Fork():
                yield from [f"with host.fork({step.stream!r}):", *_indented(self._steps(step.steps))]
            case steps.Join():
                yield f"host.join({step.stream!r})"

    def _read(self, name: str) -> str:
        element = self.plan.buffers[name].element
        assert isinstance(element, Scalar)
        return f"{self._host(name)}.read({self.buffer(name)}, {STRUCT_CODES[element.name]!r})"

    def _test(self, condition: size_expr.Expr, choice: steps.Variant | steps.Branch) -> str:
        if not steps.depends_on_gpu(choice):
            return self.expression(condition)
        supports = f"host.supports({choice.arch}, {choice.shared})"
        return supports if condition == 1 else f"{supports} and ({self.expression(condition)})"

    def _launch(self, launch: steps.Launch) -> Iterator[str]:
        shared = ", shared" * any(variant.shared for variant in launch.variants)
        choices = [
            f"entry, grid, block{shared} = {one.entry!r}, {self.shape(one.grid)}, {self.shape(one.block)}"
            + f", {one.shared}" * bool(shared)
            for one in launch.variants
        ]
        if len(choices) == 1:
            yield choices[0]
        else:
            for number, (variant, choice) in enumerate(zip(launch.variants[:-1], choices)):
                yield from [f"{'elif' if number else 'if'} {self._test(variant.when, variant)}:", f"    {choice}"]
            yield from ["else:", f"    {choices[-1]}"]
        buffers = as_tuple(map(self.buffer, launch.buffers))
        yield "if all(grid):"
        yield f"    {self._host(launch)}.launch(entry, grid, block, {buffers}, {self._info(launch)}{shared})"

    def _info(self, launch: steps.Launch) -> str:
        if not launch.info:
            return 'b""'
        layout, values, end = "<", [], 0
        for (_, dtype), offset, value in zip(launch.info.fields, launch.info.offsets, launch.values):
            layout += "x" * (offset - end) + STRUCT_CODES[dtype.name]
            text = self.expression(value)
            text = f"float8_bits({text}, {dtype.numpy_name!r})" if dtype.is_fp8 else text
            values.append(f"bfloat16_bits({text})" if dtype is BF16 else text)
            end = offset + dtype.bytes
        return f"struct.pack({layout + 'x' * (launch.info.bytes - end)!r}, {', '.join(values)})"

    def given(self, parameter: Parameter) -> str:
        return self.names(("given", parameter.name), f"{parameter.name} given")

    def call(self) -> str:
        body, facts, arrays = [], [], {}
        for parameter in self.signature.inputs:
            first, count = parameter.fields[0], len(parameter.fields)
            if not first.shape:
                facts += [self._scalar(parameter, field) for field in parameter.fields]
                continue
            array = arrays[parameter.name] = self.names(("array", parameter.name), f"{parameter.name} array")
            body.append(
                f"{array} = host.array({parameter.name!r}, {self.given(parameter)}, {first.dtype.numpy_name!r})"
            )
            facts += [
                f"without_field_axis({parameter.name!r}, {array}.shape, {count})" if first.path else f"{array}.shape"
            ] * count
        owned = [parameter.name for parameter in self.signature.inputs if parameter.owned and parameter.name in arrays]
        if owned:
            given = (
                f"{one.name!r}: host.extent({self.given(one)})" for one in self.signature.inputs if one.name in owned
            )
            body.append(f"host.check_owned({{{', '.join(given)}}})")
        for name in owned:
            body += [
                f"{array} = host.apart({array}, {arrays[name]})" for other, array in arrays.items() if other != name
            ]
        body.append(f"{as_tuple(self.variables)} = {self.prefix}bind_sizes({', '.join(facts)})")
        buffers = []
        for name, array in arrays.items():
            count = len(self.plan.inputs[name])
            buffers += [array] if count == 1 else [f"host.part({array}, {index})" for index in range(count)]
        results = [self.names(("result", result.parameter.name), result.parameter.name) for result in self.plan.outputs]
        body.append(f"{as_tuple(results)} = {self.prefix}run_plan({', '.join(['host', *self.variables, *buffers])})")
        entries = (f"{r.parameter.name!r}: {self._result(r, name)}" for r, name in zip(self.plan.outputs, results))
        return _function(
            f"{self.prefix}call",
            ["host", *map(self.given, self.signature.inputs)],
            [*body, f"return {{{', '.join(entries)}}}"],
        )

    def _scalar(self, parameter: Parameter, field: Field) -> str:
        value = self.member(parameter, field, self.given(parameter))
        return f"number({field_name(parameter, field)!r}, {value}, {field.dtype.numpy_name!r})"

    def member(self, parameter: Parameter, field: Field, value: str) -> str:
        for depth, key in enumerate(field.path):
            value = f"member({parameter.name!r}, {value}, {key!r}, {keys_at(parameter, field.path[:depth])!r})"
        return value

    def _result(self, result: steps.Result, name: str) -> str:
        fields = result.parameter.fields
        if len(result.buffers) > 1:
            value = f"host.stacked([host.shaped(*pair) for pair in zip(*{name})])"
        else:
            value = f"host.shaped({name}[0][0], {name}[1][0]{f' + ({len(fields)},)' if fields[0].path else ''})"
        if self.plan.buffers[result.buffers[0]].role != "input":
            return value
        return f"host.store({self.given(result.parameter)}, {value})"
