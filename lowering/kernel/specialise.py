"""Keeps only what can run, given the sizes, the architecture and the kind of checks that the caller has fixed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ikun.lowering.kernel.ir import Kernel, Module, Op, Pointer, Region
from ikun.lowering.kernel.launch_bounds import with_launch
from ikun.lowering.kernel.rewrite import each_step
from ikun.lowering.options import DEFAULTS
from ikun.lowering.plan import (
    Allocate,
    Branch,
    Buffer,
    Copy,
    Launch,
    Let,
    Plan,
    Record,
    Report,
    Step,
    Swap,
    Variant,
    flatten,
)
from ikun.lowering.plan.buffer_use import written
from ikun.lowering.trace import Log, Lowered, Pass, Rule
from ikun.model.ir import size_expr
from ikun.model.ir.size_expr import Aligned, Call, Expr, Variable

_NEVER_TAKEN = Rule("never taken", "An entry point that these sizes and this architecture never launch is dropped.")
_REALIGN = Rule("copy if unaligned", "An unaligned input is copied first, so one entry point serves every address.")
_ASSERT = Rule("assert", "A check that fails is a device-side assertion, so the host does not wait for it.")


def specialise(lowered: Lowered, log: Log) -> Lowered:
    module, plan = lowered
    records = _records_in_wide_accesses(module) if log.target.gpu else set()
    if log.options == DEFAULTS:
        return Lowered(module, _realigning(plan, records, log)) if records else lowered
    chooser = _Chooser(log, log.options.sizes is not None and not plan.signature.bindings)
    plan = replace(plan, steps=each_step(plan.steps, chooser.step), arch=log.target.arch)
    module, plan = _without_idle_entries(module, _realigning(plan, chooser.aligned | records, log), log)
    if log.options.sizes is not None and log.target.gpu:
        module = replace(module, kernels=[_for_its_launch(kernel, plan, log) for kernel in module.kernels])
    if log.options.checks == "assert" and log.target.name == "cuda":
        module = replace(module, kernels=[_asserting(kernel, plan, log) for kernel in module.kernels])
    return Lowered(module, plan)


class _Chooser:
    """Makes now each choice of the host's that is already settled."""

    def __init__(self, log: Log, all_fixed: bool) -> None:
        self._target, self._all_fixed, self._realigns = log.target, all_fixed, log.options.realigns
        self.aligned: set[str] = set()  # the buffers that what is left takes to be aligned

    def step(self, step: Step) -> Sequence[Step]:
        match step:
            case Launch():
                return [replace(step, variants=tuple(self._variants(step.variants)))]
            case Let():
                return [replace(step, value=self._settled(step.value))]
            case Branch():
                supported = self._target.supports(step.arch, step.shared)
                condition = 0 if supported is False else self._settled(step.condition)
                if condition == 0 or (supported and isinstance(condition, int)):
                    return step.then if condition else step.otherwise
                return [replace(step, condition=condition)]
        return [step]

    def _variants(self, variants: Sequence[Variant]) -> Iterator[Variant]:
        for variant in variants[:-1]:
            supported = self._target.supports(variant.arch, variant.shared)
            # With every size fixed, a choice by the data goes to the entry point that is right for any.
            by_data = self._all_fixed and any(isinstance(leaf, Variable) for leaf in size_expr.leaves(variant.when))
            if supported is not False and not by_data and (when := self._settled(variant.when)) != 0:
                yield replace(variant, when=when)
                if supported and when == 1:
                    return
        yield variants[-1]

    def _settled(self, expr: Expr) -> Expr:
        if isinstance(expr, Aligned) and self._all_fixed:
            self.aligned.update([expr.buffer] * self._realigns)
            return int(self._realigns)
        return size_expr.call(expr.operation, *map(self._settled, expr.args)) if isinstance(expr, Call) else expr


def _records_in_wide_accesses(module: Module) -> set[str]:
    """Every entry point moves such a record in one access, but a caller's may be aligned only for its fields."""
    found = set()
    for kernel in module.kernels:
        records = {
            pointer
            for pointer in kernel.body.arguments
            if isinstance(pointer.type, Pointer) and isinstance(pointer.type.element, Record)
        }
        for op in kernel.body.walk() if records and kernel.place == "device" else ():
            found |= {pointer.name for pointer in records.intersection(op.operands) if op.name.endswith("_pack")}
    return found


def _realigning(plan: Plan, names: set[str], log: Log) -> Plan:
    """An unaligned input changes places with an aligned copy. If the kernels write to it, that is undone at the end."""
    buffers, before, after = dict(plan.buffers), list[Step](), list[Step]()
    changed = set[str]().union(*map(written, plan.steps))
    for parameter in plan.signature.inputs:
        arrays = [field for field in parameter.fields if field.shape]
        for name, field in zip(plan.inputs.get(parameter.name, ()), arrays):
            if name not in names:
                continue
            log.fired(_REALIGN, [parameter.node], name)
            copy, element, count = f"{name}_copy", buffers[name].element, size_expr.product(*field.shape)
            while copy in buffers:
                copy += "_"
            buffers[copy], size = Buffer(copy, element, "scratch"), size_expr.product(count, element.bytes)
            unaligned = size_expr.call("not", Aligned(name))
            if name in changed:
                before += [Let(was_unaligned := Variable(f"{name}. is unaligned"), unaligned)]
                before += [Allocate(copy, size_expr.product(count, was_unaligned))]
                before += [Branch(was_unaligned, (Copy(copy, name, size), Swap(name, copy)))]
                after += [Branch(was_unaligned, (Swap(name, copy), Copy(name, copy, size)))]
            else:
                before += [Branch(unaligned, (Allocate(copy, count), Copy(copy, name, size), Swap(name, copy)))]
    return replace(plan, buffers=buffers, steps=(*before, *plan.steps, *after))


def _without_idle_entries(module: Module, plan: Plan, log: Log) -> tuple[Module, Plan]:
    """An entry point that is left alone takes its kernel's plain name."""
    launched = {variant.entry for launch in plan.launches for variant in launch.variants}
    taken = launched | {kernel.name for kernel in module.kernels}
    kernels, names = [], {}
    for kernel in module.kernels:
        entries = [entry for entry in kernel.entries if entry.name in launched]
        for entry in kernel.entries:
            if entry.name not in launched:
                log.fired(_NEVER_TAKEN, kernel.origins, entry.name)
        if len(entries) == 1 and (name := f"{kernel.name}_kernel") not in taken:
            names[entries[0].name] = name
            entries = [replace(entries[0], name=name)]
        kernels += [replace(kernel, entries=entries)] if entries else []

    def renamed(step: Step) -> Sequence[Step]:
        if not isinstance(step, Launch):
            return [step]
        return [replace(step, variants=tuple(replace(v, entry=names.get(v.entry, v.entry)) for v in step.variants))]

    return replace(module, kernels=kernels), replace(plan, steps=each_step(plan.steps, renamed))


def _for_its_launch(kernel: Kernel, plan: Plan, log: Log) -> Kernel:
    names = {entry.name for entry in kernel.entries}
    shapes = {(*one.grid, *one.block) for launch in plan.launches for one in launch.variants if one.entry in names}
    sizes = [size for shape in shapes for size in shape if isinstance(size, int) and size > 0]
    is_known = len(names) == len(shapes) == 1 and len(sizes) == 6 and kernel.place == "device"
    return with_launch(kernel, sizes[:3], sizes[3:], log) if is_known else kernel


def _asserting(kernel: Kernel, plan: Plan, log: Log) -> Kernel:
    """Each store of a fault's number becomes an assertion. Later passes drop the status buffer and the waits."""
    statuses = {step.buffer for step in flatten(plan.steps) if isinstance(step, Report)}
    pointers = {pointer for pointer in kernel.body.arguments if pointer.name in statuses}
    numbers = {op.results[0]: op.attr for op in kernel.body.walk() if op.name == "const"}

    def rewritten(op: Op) -> Op:
        if op.name == "atomic_store" and op.operands[0] in pointers:
            failure = Op("fail", attr=plan.faults[numbers[op.operands[-1]] - 1].message, origins=op.origins)
            log.fired(_ASSERT, op.origins, op, failure)
            return failure
        return replace(op, regions=tuple(map(region, op.regions))) if op.regions else op

    def region(inner: Region) -> Region:
        return replace(inner, ops=list(map(rewritten, inner.ops)))

    return replace(kernel, body=region(kernel.body)) if pointers and kernel.place == "device" else kernel


SPECIALISE = Pass(
    "specialise",
    "Keeps only what the fixed sizes, architecture and kind of checks can run.",
    specialise,
    optional=False,
)
