"""What the kernel passes share. They keep the ops and values that they do not change, so steps can be compared."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ikun.lowering.kernel.ir import Kernel, Op, Region, Value
from ikun.lowering.kernel.ops import OPS
from ikun.lowering.plan import Launch, Step, bodies
from ikun.lowering.trace import Log, Lowered

LaunchEdit = Callable[[Launch], Launch]


def each_body(transform: Callable[[Kernel, Log], Region]) -> Callable[[Lowered, Log], Lowered]:
    def run(lowered: Lowered, log: Log) -> Lowered:
        kernels = [replace(kernel, body=transform(kernel, log)) for kernel in lowered.module.kernels]
        return Lowered(replace(lowered.module, kernels=kernels), lowered.plan)

    return run


def each_kernel(transform: Callable[[Kernel, Log], tuple[Kernel, LaunchEdit]]) -> Callable[[Lowered, Log], Lowered]:
    """For a pass that changes what a kernel takes, and so its launches too."""

    def run(lowered: Lowered, log: Log) -> Lowered:
        done = [transform(kernel, log) for kernel in lowered.module.kernels]
        edits = {entry.name: edit for kernel, edit in done for entry in kernel.entries}
        steps = each_step(
            lowered.plan.steps, lambda step: [edits[step.variants[0].entry](step) if isinstance(step, Launch) else step]
        )
        module = replace(lowered.module, kernels=[kernel for kernel, _ in done])
        return Lowered(module, replace(lowered.plan, steps=steps))

    return run


def each_step(steps: Sequence[Step], change: Callable[[Step], Sequence[Step]]) -> tuple[Step, ...]:
    """`steps` with each replaced by what `change` gives, inner ones first."""
    changed: list[Step] = []
    for step in steps:
        inner = {name: each_step(body, change) for name, body in bodies(step).items()}
        changed += change(replace(step, **inner) if inner else step)  # type: ignore[arg-type]
    return tuple(changed)


def substituted(op: Op, replacements: Mapping[Value, Value], regions: Sequence[Region] | None = None) -> Op:
    if regions is None and replacements.keys().isdisjoint(op.operands):
        return op
    return OPS[op.name].rebuild(op, [replacements.get(operand, operand) for operand in op.operands], regions)


def with_ops(region: Region, ops: list[Op], replacements: Mapping[Value, Value]) -> Region:
    return Region(region.arguments, ops, [replacements.get(value, value) for value in region.yields])
