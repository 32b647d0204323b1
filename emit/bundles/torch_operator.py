"""A plan as a `torch.library` operator: its schema, the shapes that the compiler is told, and its gradient."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ikun.emit.bundles.subject import Subject
from ikun.emit.launchers.interface import field_name, keys_at, variables
from ikun.emit.launchers.python import PlanPrinter, as_tuple
from ikun.lowering.plan import Let, Plan, Read, flatten
from ikun.model.ir import size_expr
from ikun.model.ir.signature import Field, Parameter

# `self` and `out` mean something in a schema.
_RESERVED = ("self", "out", "outputs", "context", "gradients", "ctx", "dynamic", "host")
CHECKS = ("without_tangent", "without_gradient", "scalar_tensor", "need_gradient")  # of `emit.host.torch_autograd`


WITH_SCALARS = "scalars_"
"""The prefix of a second pair of operators, for calls that need the gradient of a scalar."""


class Argument(NamedTuple):
    """An array, or one field of a scalar input."""

    name: str
    annotation: str
    parameter: Parameter
    field: Field

    @property
    def is_array(self) -> bool:
        return bool(self.field.shape)


class Operator:
    """`versions` has a plan and a source for each target. Owned outputs are not among an operator's results.

    A scalar is a Python number, but a float whose name is `differentiable` is a tensor, so that autograd follows it.
    """

    def __init__(
        self, name: str, prefix: str, versions: Sequence[dict[str, Any]], differentiable: Collection[str] = ()
    ) -> None:
        self.name, self.prefix, self.versions = name, prefix, versions
        self.plan: Plan = versions[0]["plan"]
        self._printer = PlanPrinter(self.plan)
        ends = ("bind_sizes", "run_plan", "call", "host", "module")
        self.defined = [f"{prefix}{end}" for end in ("operator", "fake", "keep_for_backward", "differentiate")]
        self.defined += [version["prefix"] + end for version in versions for end in ends]
        self._printer.names.taken.update([*self.defined, *_RESERVED, "TorchCudaHost", "TorchCpuHost"])
        self.arguments = [
            Argument(
                self._printer.names((one.name, field.path), text),
                _annotation(field, one.name in differentiable),
                one,
                field,
            )
            for one in self.plan.signature.inputs
            for field in (one.fields[:1] if one.fields[0].shape else one.fields)
            for text in [one.name if field.shape else field_name(one, field)]
        ]
        self.tensors = [argument.name for argument in self.arguments if argument.is_array]
        self.scalar_tensors = [
            one.name for one in self.arguments if one.annotation == "torch.Tensor" and not one.is_array
        ]
        in_place = {one.name for one, buffers in self.plan.outputs if self.plan.buffers[buffers[0]].role == "input"}
        self.mutated = [argument.name for argument in self.arguments if argument.parameter.name in in_place]
        self.results = [one for one, _ in self.plan.outputs if one.name not in in_place]

    @property
    def waits(self) -> bool:
        """Whether a call reads a value back from the GPU, which a CUDA graph cannot capture."""
        reads = any(isinstance(step, Read) for step in flatten(self.plan.steps))
        return reads or bool(self.scalar_tensors)

    @property
    def parameters(self) -> str:
        declared = [f"{argument.name}: {argument.annotation}" for argument in self.arguments]
        return ", ".join(declared if self.tensors else [*declared, "device: torch.device"])

    @property
    def returns(self) -> str:
        types = ["torch.Tensor"] * len(self.results)
        return f"tuple[{', '.join(types)}]" if len(types) > 1 else "".join(types) or "None"

    @property
    def inputs(self) -> list[str]:
        """What `call` takes, from the operator's arguments."""

        def nested(parameter: Parameter, path: tuple[str, ...]) -> str:
            for argument in self.arguments:
                if argument.parameter is parameter and (argument.is_array or argument.field.path == path):
                    return argument.name
            return as_tuple(nested(parameter, (*path, key)) for key in keys_at(parameter, path))

        return [nested(parameter, ()) for parameter in self.plan.signature.inputs]

    def passed(self, names: Sequence[str]) -> list[str]:
        """The operator's arguments, from the public function's parameters."""
        given = dict(zip((one.name for one in self.plan.signature.inputs), names))
        passed = []
        for name, _, one, field in self.arguments:
            value = given[one.name] if field.shape else self._printer.member(one, field, given[one.name])
            if name in self.scalar_tensors:
                passed.append(f"scalar_tensor({one.name!r}, {value}, torch.{field.dtype.numpy_name})")
            elif not field.dtype.is_float:
                passed.append(value)
            elif self.mutated or not field.shape:
                why = (
                    "an update in place has no gradient" if self.mutated else f"no backward graph gives grad_{one.name}"
                )
                passed.append(f"without_gradient({one.name!r}, {value}, {why!r})")
            else:
                passed.append(f"without_tangent({one.name!r}, {value})")
        return passed

    def learnt_scalars(self, names: Sequence[str]) -> list[str]:
        """Those of the public function's parameters."""
        given = dict(zip((one.name for one in self.plan.signature.inputs), names))
        return [given[one.parameter.name] for one in self.arguments if one.name in self.scalar_tensors]

    def returned(self, names: Sequence[str]) -> list[str]:
        """The public function's outputs, from its parameters and the operator's `outputs`."""
        values = dict(zip((one.name for one in self.plan.signature.inputs), names))
        many = len(self.results) > 1
        values |= {one.name: f"outputs[{index}]" if many else "outputs" for index, one in enumerate(self.results)}
        return [values[one.name] for one, _ in self.plan.outputs]

    def fake(self) -> list[str]:
        """A body that makes empty results of the right shapes. An axis that the data decides is a new symbol."""
        printer, facts = self._printer, []
        for name, _, parameter, field in self.arguments:
            shape = f"{name}.shape[:-1]" if field.path else f"{name}.shape"
            facts += [shape] * len(parameter.fields) if field.shape else [name]
        lines = [f"{as_tuple(printer.variables)} = {self.versions[0]['prefix']}bind_sizes({', '.join(facts)})"]
        settled, dynamic, tensors = _settled_variables(self.plan), {}, []
        for output in self.results:
            field, axes = output.fields[0], []
            for size in field.shape:
                if (known := _substituted(size, settled)) is not None:
                    axes.append(printer.expression(known))
                    continue
                if size not in dynamic:
                    dynamic[size] = printer.names(("dynamic", size), "length")
                    lines.append(f"{dynamic[size]} = torch.library.get_ctx().new_dynamic_size()")
                axes.append(dynamic[size])
            shape = as_tuple([*axes, str(len(output.fields))] if field.path else axes)
            device = f"{self.tensors[0]}.device" if self.tensors else "device"
            tensors.append(f"torch.empty({shape}, dtype=torch.{field.dtype.numpy_name}, device={device})")
        return [*lines, f"return {', '.join(tensors) or None}"]


def _annotation(field: Field, is_differentiable: bool) -> str:
    if field.shape or (is_differentiable and field.dtype.is_float):
        return "torch.Tensor"
    return {"float": "float", "bool": "bool"}.get(field.dtype.family, "int")


def _settled_variables(plan: Plan) -> dict[size_expr.Expr, size_expr.Expr]:
    """The variables that the arguments decide, each in terms of those."""
    settings = Counter(step.variable for step in flatten(plan.steps) if isinstance(step, Let | Read))
    settled: dict[size_expr.Expr, size_expr.Expr] = {one: one for one in variables(plan.signature)}
    for step in plan.steps:
        if isinstance(step, Let) and settings[step.variable] == 1:
            value = _substituted(step.value, settled)
            settled |= {} if value is None else {step.variable: value}
    return settled


def _substituted(expr: size_expr.Expr, values: dict[size_expr.Expr, size_expr.Expr]) -> size_expr.Expr | None:
    if not isinstance(expr, size_expr.Call):
        return expr if isinstance(expr, int) else values.get(expr)
    args = [arg for arg in (_substituted(arg, values) for arg in expr.args) if arg is not None]
    return size_expr.Call(expr.operation, tuple(args)) if len(args) == len(expr.args) else None


class Gradient(NamedTuple):
    """Python expressions, over `inputs`, `outputs`, `gradients` and the backward operator's `results`."""

    prefix: str
    saved: list[str]
    numbers: list[str]
    arguments: list[str]
    returned: list[str]
    read: list[int]  # the outputs whose gradients the backward graph takes, by number
    unread: list[tuple[int, str]]  # the other outputs that are floats, with their names


def with_gradient(
    subject: Subject, prefix: str, versions: Sequence[dict[str, Any]], backward_versions: Sequence[dict[str, Any]]
) -> tuple[Operator, Operator, Gradient]:
    """The forward and the backward operator, and what ties them."""
    plan, gives = versions[0]["plan"], {one.name for one, _ in backward_versions[0]["plan"].outputs}
    learnt = {one.name for one in plan.signature.inputs if f"grad_{one.name}" in gives and not one.fields[0].path}
    outputs = {f"{prefix}{one.name}" for one, _ in plan.outputs for prefix in ("", "grad_")}
    numbers = {one.name for one in plan.signature.inputs} - learnt
    forward = Operator(subject.name, prefix, versions, learnt)
    backward = Operator(
        f"{subject.name}_backward", f"{prefix}backward_", backward_versions, (learnt | outputs) - numbers
    )
    return forward, backward, _gradient(subject, forward, backward)


def _gradient(subject: Subject, forward: Operator, backward: Operator) -> Gradient:
    """The backward graph takes `grad_OUTPUT`s, and inputs and outputs by their names; it gives `grad_INPUT`s."""
    if forward.mutated or backward.mutated:
        raise subject.refusal("PyTorch cannot differentiate an operator that updates an Owned input")
    outputs = {one.name: (index, one) for index, one in enumerate(forward.results)}
    inputs = {(one.parameter.name, one.field.path): (index, one) for index, one in enumerate(forward.arguments)}
    made = Gradient(forward.prefix, [], [], [], [], [], [])
    for _, annotation, parameter, field in backward.arguments:
        name, is_tensor = parameter.name, annotation == "torch.Tensor"
        if (name, field.path) in inputs:
            index, (_, _, like, _) = inputs[name, field.path]
            kept, place = (made.saved, "saved_tensors") if is_tensor else (made.numbers, "numbers")
            kept.append(f"inputs[{index}]")
            value = f"context.{place}[{len(kept) - 1}]"
        elif name in outputs or (name.startswith("grad_") and name[5:] in outputs):
            index, like = outputs.get(name) or outputs[name[5:]]
            if name in outputs:
                made.saved.append(f"outputs[{index}]")
            elif index not in made.read:
                made.read.append(index)
            value = f"context.saved_tensors[{len(made.saved) - 1}]" if name in outputs else f"gradients[{index}]"
            value += f"[{parameter.fields.index(field)}]" if field.path and not field.shape else ""
            value += "" if is_tensor else ".item()"
        else:
            known = [*(key for key, _ in inputs), *outputs, *(f"grad_{key}" for key in outputs)]
            raise subject.refusal(f"the backward graph's input {name!r} must be one of {', '.join(map(repr, known))}")
        _require_alike(subject, parameter, like)
        made.arguments.append(value)
    floats = ((index, one.name) for index, one in outputs.values() if one.fields[0].dtype.is_float)
    made.unread.extend(pair for pair in floats if pair[0] not in made.read)
    results = {one.name: (index, one) for index, one in enumerate(backward.results)}
    for argument in forward.arguments:
        is_tensor = argument.annotation == "torch.Tensor"
        found = results.pop(f"grad_{argument.parameter.name}", None) if is_tensor else None
        made.returned.append(f"results[{found[0]}]" if found else "None")
        if found:
            _require_alike(subject, found[1], argument.parameter)
    if results or not backward.tensors:
        problem = (
            f"output {min(results)!r} must be named grad_ and the name of an input array or float"
            if results
            else "inputs hold no array"
        )
        raise subject.refusal(f"the backward graph's {problem}")
    return made


def _require_alike(subject: Subject, parameter: Parameter, like: Parameter) -> None:
    def form(one: Parameter) -> list[object]:
        return [(field.path, field.dtype, len(field.shape)) for field in one.fields]

    if form(parameter) != form(like):
        raise subject.refusal(f"the backward graph's {parameter.name!r} must have the type of {like.name!r}")
