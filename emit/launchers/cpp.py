"""Prints a launch plan as C++, for the `cmake` bundle's launcher. `templates/launcher.cu.jinja` has its `Host`."""

from collections.abc import Iterator, Sequence

from ikun.emit.host.cuda.assertion import string_literal
from ikun.emit.launchers.interface import Names, fixed_scalars, swapped_buffers, variables
from ikun.lowering import plan as steps
from ikun.lowering.kernel.names import identifier
from ikun.lowering.plan import Plan, Record
from ikun.model.ir import size_expr
from ikun.model.ir.scalars import I64, Scalar
from ikun.model.ir.signature import variable

_TYPES = {"bool": "bool", "f16": "__half", "bf16": "__nv_bfloat16", "f32": "float", "f64": "double"}
_TYPES |= {"f8e4m3": "__nv_fp8_e4m3", "f8e5m2": "__nv_fp8_e5m2"}
_OPERATIONS = {
    "add": "({} + {})",
    "sub": "({} - {})",
    "mul": "({} * {})",
    "floordiv": "floor_div({}, {})",
    "mod": "floor_mod({}, {})",
    "min": "least({}, {})",
    "max": "greatest({}, {})",
    "ceil_pow2": "ceil_pow2({})",
    "eq": "({} == {})",
    "ne": "({} != {})",
    "lt": "({} < {})",
    "le": "({} <= {})",
    "not": "(!{})",
    "and": "({} && {})",
    "or": "({} || {})",
    "select": "({} ? {} : {})",
}
_RESERVED = "inputs outputs info kernels floor_div floor_mod least greatest ceil_pow2 aligned supports rounds faults"


def c_type(dtype: Scalar) -> str:
    return _TYPES.get(dtype.name) or f"{dtype.numpy_name}_t"


def _indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class CppPrinter:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names = Names(_RESERVED.split(), identifier)
        self.given = variables(plan.signature)
        self.dtypes = dict.fromkeys(self.given, I64) | {
            variable(one.name, field.path): field.dtype
            for one in plan.signature.inputs
            for field in one.fields
            if not field.shape
        }
        self._members = Names((), identifier)  # of the Outputs struct
        every = list(steps.flatten(plan.steps))
        self._swapped = swapped_buffers(plan)
        entries = (launch.variants[-1].entry for launch in plan.launches if launch.place == "device")
        self._any_kernel = next((f"(const void*)kernels::{entry}" for entry in entries), "")
        self._streams = list(dict.fromkeys(step.stream for step in every if isinstance(step, steps.Fork | steps.Join)))
        for step in every:
            if isinstance(step, steps.Let | steps.Read) and step.variable not in self.dtypes:
                copied = step.value if isinstance(step, steps.Let) else None
                self.dtypes[step.variable] = (
                    self.dtypes.get(copied, I64) if isinstance(copied, size_expr.Variable) else I64
                )

    def variable(self, one: size_expr.Variable) -> str:
        return self.names(one, one.name)

    def buffer(self, name: str) -> str:
        return self.names(("buffer", name), name)

    def output(self, name: str) -> str:
        """The member of `Outputs` for that buffer."""
        owner = next(one for one, buffers in self.plan.outputs if name in buffers)
        return self._members(name, name if len(owner.fields) > 1 else owner.name)

    def element(self, name: str) -> str:
        element = self.plan.buffers[name].element
        return self.record(element) if isinstance(element, Record) else c_type(element)

    def record(self, record: Record) -> str:
        return self.names(record, f"{record.name} record")

    def members(self, record: Record) -> str:
        names = Names((), identifier)
        return " ".join(f"{c_type(dtype)} {names(slot, name)};" for slot, (name, dtype) in enumerate(record.fields))

    def expression(self, expr: size_expr.Expr) -> str:
        text = self._operand(expr)
        return text[1:-1] if text.startswith("(") else text

    def _operand(self, expr: size_expr.Expr) -> str:
        if isinstance(expr, size_expr.Call):
            form = _OPERATIONS[expr.operation]
            return form.format(*map(self._operand if form.startswith("(") else self.expression, expr.args))
        if isinstance(expr, int):
            return "INT64_MIN" if expr == I64.lowest else f"{int(expr)}{'u' * (expr > I64.highest)}"
        return self.variable(expr) if isinstance(expr, size_expr.Variable) else f"aligned({self.buffer(expr.buffer)})"

    def body(self) -> list[str]:
        lines = []
        for one, dtype in self.dtypes.items():
            type_, name = c_type(dtype.working if dtype.is_float else I64), self.variable(one)
            lines.append(
                f"[[maybe_unused]] {type_} {name} = {f'{type_}(inputs.{name})' if one in self.given else '{}'};"
            )
        if self.plan.arch and self._any_kernel:
            problem = (
                f"the kernels are for sm_{self.plan.arch} or later, and the GPU or the build is for an earlier one"
            )
            lines.append(f'host.require(supports({self._any_kernel}, {self.plan.arch}, 0), "{problem}");')
        for one, size in fixed_scalars(self.plan.signature):
            lines.append(
                f"host.require({self.variable(one)} == {size}, {string_literal(f'{one.name} must be {size}')});"
            )
        for binding in self.plan.signature.bindings:
            problem = string_literal(f"the size {binding.size.name} is negative")
            lines.append(f"host.require({self.variable(binding.size)} >= 0, {problem});")
        for parameter in self.plan.signature.inputs:
            arrays = [field for field in parameter.fields if field.shape]
            for name, field in zip(self.plan.inputs.get(parameter.name, ()), arrays):
                shape, problem = (
                    ", ".join(map(self.expression, field.shape)),
                    f"input {name!r} is null, or has a negative size",
                )
                local = self.buffer(name)
                lines.append(f"Buffer {local} = host.input(inputs.{local}, {{{shape}}}, {string_literal(problem)});")
        for name, buffer in self.plan.buffers.items():
            on_host = "true" if buffer.place == "host" else "false"
            if buffer.role == "table":
                data = f"{self.buffer(name)}_data"
                lines.append(f"static const unsigned char {data}[] = {{{', '.join(map(str, buffer.data or b'0'))}}};")
                lines.append(f"Buffer {self.buffer(name)} = host.table({data}, {len(buffer.data)}, {on_host});")
            elif buffer.role != "input":
                lines.append(
                    f"[[maybe_unused]] Buffer {self.buffer(name)}{'{true}' if buffer.place == 'host' else ''};"
                )
        lines += self._steps(self.plan.steps)
        for output, buffers in self.plan.outputs:
            for name, field in zip(buffers, output.fields):
                if self.plan.buffers[name].role != "input":
                    shape = ", ".join(map(self.expression, field.shape))
                    lines.append(f"host.deliver(outputs.{self.output(name)}, {self.buffer(name)}, {{{shape}}});")
        return lines

    def _steps(self, some: Sequence[steps.Step]) -> list[str]:
        return [line for step in some for line in self._step(step)]

    def _step(self, step: steps.Step) -> Iterator[str]:
        match step:
            case steps.Let():
                yield f"{self.variable(step.variable)} = {self.expression(step.value)};"
            case steps.Require():
                yield f"host.require({self.expression(step.condition)}, {string_literal(step.fault.message)});"
            case steps.Allocate():
                buffer, count = self.plan.buffers[step.buffer], self.expression(step.count)
                # An output that changes places ends in scratch as often as not, so it starts there too.
                is_direct = buffer.role == "output" and step.buffer not in self._swapped
                place = f"outputs.{self.output(step.buffer)}" if is_direct else buffer.element.bytes
                yield f"host.allocate({self.buffer(step.buffer)}, {count}, {place});"
                yield from [f"host.zero({self.buffer(step.buffer)});"] if step.counter else []
            case steps.Release():
                yield f"host.release({self.buffer(step.buffer)});"
            case steps.Zero():
                yield f"host.zero({self.buffer(step.buffer)});"
            case steps.Copy():
                amounts = ", ".join(map(self.expression, (step.bytes, step.target_offset, step.source_offset)))
                yield f"host.copy({self.buffer(step.target)}, {self.buffer(step.source)}, {amounts});"
            case steps.Swap():
                yield f"std::swap({self.buffer(step.first)}, {self.buffer(step.second)});"
            case steps.Read():
                read = f"host.read<{self.element(step.buffer)}>({self.buffer(step.buffer)})"
                yield f"{self.variable(step.variable)} = {read};"
            case steps.Report():
                yield f"host.report({self.buffer(step.buffer)}, faults);"
            case steps.Launch(place="host"):  # nvcc's pass for the device does not see the host's kernels
                yield from ["#ifndef __CUDA_ARCH__", "{", *_indented(list(self._launch(step))), "}", "#endif"]
            case steps.Launch():
                yield from ["{", *_indented(list(self._launch(step))), "}"]
            case steps.Branch():
                yield from [f"if ({self._test(step.condition, step)}) {{", *_indented(self._steps(step.then))]
                yield from ["} else {", *_indented(self._steps(step.otherwise)), "}"] if step.otherwise else ["}"]
            case steps.While():
                leave = f"if (!({self.expression(step.condition)}) || host.has_measured(rounds)) break;"
                inside = [*self._steps(step.test), leave, *self._steps(step.body)]
                yield from ["for (int64_t rounds = 0;; rounds++) {", *_indented(inside), "}"]
            case steps.Fork():
                number = self._streams.index(step.stream)
                yield from [f"host.fork({number});", *self._steps(step.steps), "host.end_fork();"]
            case steps.Join():
                yield f"host.join({self._streams.index(step.stream)});"

    def _test(self, condition: size_expr.Expr, choice: steps.Variant | steps.Branch) -> str:
        if not steps.depends_on_gpu(choice):
            return self.expression(condition)
        supports = f"supports({self._any_kernel}, {choice.arch}, {choice.shared})"
        return supports if condition == 1 else f"{self._operand(condition)} && {supports}"

    def _launch(self, launch: steps.Launch) -> Iterator[str]:
        arguments = [self.buffer(name) for name in launch.buffers]
        if launch.info:
            values = (
                f"{c_type(dtype)}({self.expression(value)})"
                for (_, dtype), value in zip(launch.info.fields, launch.values)
            )
            yield f"struct {{ {self.members(launch.info)} }} info = {{{', '.join(values)}}};"
        for number, variant in enumerate(launch.variants):
            if number < len(launch.variants) - 1:
                yield f"{'else ' * bool(number)}if ({self._test(variant.when, variant)})"
            elif number:
                yield "else"
            if launch.place == "host":
                passed = [*(f"Pointer{{{name}.data}}" for name in arguments), *["Reference{&info}"] * bool(launch.info)]
                run = f"kernels::on_host::{variant.entry}({', '.join([*passed, 'block', 'blocks_'])})"
                call = f"host.on_cpu({self.expression(variant.grid[0])}, [&](int block, int blocks_) {{ {run}; }});"
            else:
                grid, block = (", ".join(map(self.expression, sizes)) for sizes in (variant.grid, variant.block))
                pointers = ", ".join([*(f"&{name}.data" for name in arguments), *["&info"] * bool(launch.info)])
                given = f"{{{grid}}}, {{{block}}}, {{{pointers}}}" + f", {variant.shared}" * bool(variant.shared)
                call = f"host.launch((const void*)kernels::{variant.entry}, {given});"
            yield f"    {call}" if len(launch.variants) > 1 else call
