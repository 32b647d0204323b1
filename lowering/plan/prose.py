"""The launch plan in words: for the comment at the head of a source, and below the kernel IR."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ikun.lowering import plan as steps
from ikun.lowering.plan import Launch, Plan, Step, Variant
from ikun.lowering.target import STATIC_SHARED_BYTES
from ikun.model.ir.signature import Field, Parameter, as_declared
from ikun.model.ir.size_expr import Aligned, Call, Expr

_INDENT = "    "


class Sentence(NamedTuple):
    text: str
    origins: frozenset[str] = frozenset()


def plain(text: str) -> str:
    """A user's name on one line, quoted unless it reads as a name."""
    return text if text.replace(".", "_").isidentifier() else json.dumps(text, ensure_ascii=False)


class Prose:
    """`formula` spells an expression. It may also be given names to use for some of its parts."""

    def __init__(self, plan: Plan, formula: Callable[..., str], with_variants: bool = False) -> None:
        self._plan, self._formula, self._with_variants = plan, formula, with_variants

    def interface(self) -> Iterator[Sentence]:
        plan = self._plan
        for role, some in (("Input", plan.signature.inputs), ("Output", [each.parameter for each in plan.outputs])):
            for parameter in some:
                yield Sentence(f"{role} {plain(parameter.name)}: {self._type(parameter)}", frozenset([parameter.node]))
        if plan.signature.fixed:
            yield Sentence(f"Only for {', '.join(f'{plain(name)} = {size}' for name, size in plan.signature.fixed)}.")
        if plan.arch:
            yield Sentence(f"For sm_{plan.arch} or later.")

    def all_steps(self) -> Iterator[Sentence]:
        for table in (buffer for buffer in self._plan.buffers.values() if buffer.role == "table"):
            count = len(table.data) // table.element.bytes
            yield Sentence(f"fill {plain(table.name)}: {table.element.name}[{count}] with the launch plan's constants")
        yield from self._steps(self._plan.steps, "")
        for result in self._plan.outputs:
            if set(result.buffers) != {result.parameter.name}:
                yield Sentence(f"{plain(result.parameter.name)} is in {', '.join(map(plain, result.buffers))}")

    def variants(self, launch: Launch, on_cpu: bool) -> Iterator[tuple[Variant, str, list[str]]]:
        """Each with when it is taken, and its block and grid."""
        for number, variant in enumerate(launch.variants):
            when = "Otherwise:" if number else "Launch with"
            when = f"If {self._condition(variant.when, variant)}:" if number < len(launch.variants) - 1 else when
            yield variant, when, self._sizes(variant, on_cpu or launch.place == "host")

    def _type(self, parameter: Parameter) -> str:
        def axes(shape: Sequence[Expr]) -> str:
            return f"[{', '.join(self._formula(as_declared(size)) for size in shape)}]" if shape else ""

        def inner(field: Field) -> str:
            return f"{field.dtype}{axes(field.shape[parameter.rank :])}"

        first = parameter.fields[0]
        if not first.path:
            return f"{first.dtype}{axes(first.shape)}"
        fields = ", ".join(f"{plain('.'.join(field.path))}: {inner(field)}" for field in parameter.fields)
        return f"{{{fields}}}{axes(first.shape[: parameter.rank])}"

    def _steps(self, block: Sequence[Step], indent: str) -> Iterator[Sentence]:
        def under(title: str, body: Sequence[Step]) -> list[Sentence]:
            return [Sentence(f"{indent}{title}:"), *self._steps(body, indent + _INDENT)] if body else []

        for step in block:
            match step:
                case steps.Branch(Call("not", (Aligned(name),)), (steps.Allocate(), steps.Copy(), steps.Swap(), *_)):
                    yield Sentence(f"{indent}if {plain(name)} is not aligned to 16 bytes, use a copy of it that is")
                case steps.Branch():
                    yield from under(f"if {self._condition(step.condition, step)}", step.then)
                    yield from under(
                        "else" if step.then else f"unless {self._condition(step.condition, step)}", step.otherwise
                    )
                case steps.While():
                    yield from self._steps(step.test, indent)
                    yield from under(f"while {self._formula(step.condition)}", step.body + step.test)
                case steps.Fork():
                    yield from under(f"on the stream {plain(step.stream)}", step.steps)
                case Launch():
                    yield Sentence(indent + self._launch(step), step.origins)
                    for variant, when, sizes in self.variants(step, False) if self._with_variants else ():
                        texts = [f"{when.rstrip(':')}, {variant.entry}:" if step.variants[1:] else f"{variant.entry}:"]
                        texts += (_INDENT + size for size in sizes)
                        yield from (Sentence(indent + _INDENT + text, step.origins) for text in texts)
                case steps.Require():
                    yield Sentence(indent + self._action(step), frozenset([step.fault.node]))
                case _:
                    yield Sentence(indent + self._action(step))

    def _condition(self, condition: Expr, choice: Variant | steps.Branch) -> str:
        needs = [f"sm_{choice.arch} or later"] * bool(choice.arch)
        needs += [f"{choice.shared} bytes of shared memory"] * (choice.shared > STATIC_SHARED_BYTES)
        parts = [f"the GPU has {' and '.join(needs)}"] * bool(needs) + [self._formula(condition)] * (condition != 1)
        return ", and ".join(parts) or "1"

    def _launch(self, launch: Launch) -> str:
        arguments = list(map(plain, launch.buffers))
        if launch.info:
            fields = zip((plain(name) for name, _ in launch.info.fields), map(self._formula, launch.values))
            arguments.append(
                f"{{{', '.join(name if name == value else f'{name}: {value}' for name, value in fields)}}}"
            )
        return f"launch {launch.name}({', '.join(arguments)}){' on the host' * (launch.place == 'host')}"

    def _action(self, step: Step) -> str:
        match step:
            case steps.Let():
                return f"{self._formula(step.variable)} = {self._formula(step.value)}"
            case steps.Require():
                return f"require {self._formula(step.condition)}"
            case steps.Allocate():
                buffer = self._plan.buffers[step.buffer]
                notes = " on the host" * (buffer.place == "host") + ", zeroed" * step.counter
                return (
                    f"allocate {plain(buffer.name)}: {plain(buffer.element.name)}[{self._formula(step.count)}]{notes}"
                )
            case steps.Release() | steps.Zero():
                return f"{type(step).__name__.lower()} {plain(step.buffer)}"
            case steps.Report():
                return f"wait; {plain(step.buffer)} then holds 0, or the number of an error"
            case steps.Copy():
                source, target = (
                    plain(name) + f" + {self._formula(offset)}" * (offset != 0)
                    for name, offset in ((step.source, step.source_offset), (step.target, step.target_offset))
                )
                return f"copy {self._formula(step.bytes)} bytes from {source} to {target}"
            case steps.Swap():
                return f"swap {plain(step.first)} and {plain(step.second)}"
            case steps.Read():
                return f"wait; {self._formula(step.variable)} = {plain(step.buffer)}[0]"
        assert isinstance(step, steps.Join)
        return f"join the stream {plain(step.stream)}"

    def _sizes(self, variant: Variant, on_cpu: bool) -> list[str]:
        if on_cpu:
            return [f"blocks = {self._formula(variant.grid[0])}"]
        named: dict[Expr, str] = {}
        lines = []
        for title, sizes in (("block", variant.block), ("grid", variant.grid)):
            flat = sizes[1:] == (1, 1)
            for axis, size in zip("x" if flat else "xyz", sizes):
                if axis == "x" or size != 1:
                    name = title if flat else f"{title}.{axis}"
                    lines.append(f"{name} = {self._formula(size, named)}")
                    named[size] = name
        return lines + [f"dynamic shared memory = {variant.shared} bytes"] * bool(variant.shared)
