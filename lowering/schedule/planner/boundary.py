"""The schedule pass: gives the inputs and outputs their buffers, and has the planner fill in what lies between."""

from collections.abc import Iterator
from dataclasses import replace

from ikun.lowering.analysis.forms import is_parallel_fold, is_parallel_scan, is_short
from ikun.lowering.kernel.ir import Module
from ikun.lowering.plan import Allocate, Copy, Plan, Record, Result, Role, Step, Zero
from ikun.lowering.schedule.codegen.kernel_writer import Write
from ikun.lowering.schedule.codegen.plan_builder import Names, PlanBuilder, Stored
from ikun.lowering.schedule.host.in_place import can_overwrite
from ikun.lowering.schedule.host.streams import joined
from ikun.lowering.schedule.planner.chains import with_chains
from ikun.lowering.schedule.planner.planner import ProgramPlanner
from ikun.lowering.trace import Log, Lowered, Pass, Rule
from ikun.model.ir import size_expr as h
from ikun.model.ir.node import Loop, walk
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import F64
from ikun.model.ir.signature import Field, Parameter, Signature, signature, variable

_IN_PLACE = Rule("write in place", "An Owned input is overwritten directly, since no thread reads what another writes.")


def schedule(program: Program, log: Log) -> Lowered:
    host, inputs = PlanBuilder(program, log), signature(program)
    for argument in (*program.inputs, *program.outputs):
        if not log.target.doubles and any(field.dtype is F64 for field in argument.fields.values()):
            raise host.refusal(argument.node, f"{log.target.title} has no f64", "Use f32, or choose another target.")
    given = _declare_inputs(host, inputs)
    host.program = with_chains(host)
    try:
        outputs = tuple(_compute_outputs(host, given))
    except RecursionError:
        raise host.refusal(None, "Contexts, choices or loops between whole arrays are nested too deeply") from None
    host.report()
    start: list[Step] = [step for status in host.statuses.values() for step in (Allocate(status, 1), Zero(status))]
    _warn(host)
    buffers = {name: tuple(dict.fromkeys(stored.buffer for stored in fields)) for name, fields in given.items()}
    plan = Plan(program.name, inputs, buffers, outputs, host.buffers, (*start, *joined(host.steps)), tuple(host.faults))
    return Lowered(Module(program.name, host.kernels, tuple(host.foreign)), plan)


def _declare(host: PlanBuilder, argument: Argument, role: Role) -> dict[tuple[str, ...], Stored]:
    """Buffers for the fields of an argument that need one."""
    fields = {path: node for path, node in argument.fields.items() if node.shape or role != "input"}
    if len(fields) > 1 and not argument.split and all(len(node.shape) == argument.rank for node in fields.values()):
        members = tuple((variable(path[0], path[1:]).name, node.dtype) for path, node in fields.items())
        records = (buffer.element for buffer in host.buffers.values() if isinstance(buffer.element, Record))
        record = next((each for each in records if each.fields == members), Record(f"{argument.name}_element", members))
        buffer = host.declare(argument.name, record, role)
        return {path: Stored(buffer, name) for path, (name, _) in zip(fields, members)}
    return {
        path: Stored(host.declare("_".join([argument.name, *path]), node.dtype, role)) for path, node in fields.items()
    }


def _declare_inputs(host: PlanBuilder, inputs: Signature) -> dict[str, list[Stored]]:
    given = {}
    taken = [binding.size.name for binding in inputs.bindings]
    for argument, parameter in zip(host.program.inputs, inputs.inputs):
        stored = _declare(host, argument, "input")
        given[argument.name] = list(stored.values())
        for field in parameter.fields:
            taken.append(variable(argument.name, field.path).name)
            if field.path in stored:
                host.inputs[argument.name, field.path] = stored[field.path]
                host.counts[stored[field.path].buffer] = h.product(*field.shape)
    host.variable_names = Names(taken)
    return given


def _compute_outputs(host: PlanBuilder, given: dict[str, list[Stored]]) -> Iterator[Result]:
    planner, program = ProgramPlanner(host), host.program
    targets, copies, writes = dict[str, list[Stored]](), dict[str, str](), list[Write]()
    for output in program.outputs:
        own = given.get(output.name, []) if output.owned else []
        own = own if len(own) == len(output.fields) else []  # a scalar has no buffer to be stored in
        if own and can_overwrite(host, output):
            host.log.fired(_IN_PLACE, [output.node])
            stored = own
        elif own:
            host.log.remark([output.node], "Computed apart and then copied back: it reads elements that it replaces.")
            split = next(argument.split for argument in program.inputs if argument.name == output.name)
            stored = list(_declare(host, replace(output, split=split), "scratch").values())
            copies |= {theirs.buffer: ours.buffer for theirs, ours in zip(own, stored)}
        else:
            stored = list(_declare(host, output, "output").values())
        targets[output.name] = own or stored
        host.exports |= {where.buffer: output.node for where in stored}
        writes += map(Write, output.fields.values(), stored)
    planner.store(writes)
    if copies:
        host.report()
    host.steps += [Copy(theirs, ours, host.bytes(theirs)) for theirs, ours in copies.items()]
    for output in program.outputs:
        fields = tuple(
            Field(path, node.dtype, tuple(map(planner.size, node.shape))) for path, node in output.fields.items()
        )
        buffers = tuple(dict.fromkeys(stored.buffer for stored in targets[output.name]))
        owned = output.owned and targets[output.name] == given.get(output.name)
        yield Result(Parameter(output.name, output.node, output.rank, fields, owned), buffers)


def _warn(host: PlanBuilder) -> None:
    """Says on their nodes what runs in order, and which hints could not be granted."""
    hints = {mark.node for mark in host.program.hints}
    for node in walk(host.program.roots) if any(root.depth for root in host.program.roots) else ():
        if node.op not in ("fold", "scan") or is_parallel_fold(node) or is_parallel_scan(node) or is_short(node):
            continue
        loop = Loop.of(node)
        if loop.operands:
            why, mend = "it carries large arrays whose elements depend on one another", "Carry at most 16 values."
        elif any(loop.var in step.free for step in loop.steps):
            why, mend = "its function is not known to be associative", 'If it is, set "associative".'
        else:
            continue
        for origin in sorted(node.origins - hints)[:1]:
            host.log.warn(origin, f"This {node.op} runs in order: {why}", mend)
    for mark in host.program.hints:
        if mark not in host.granted:
            how = f"as {mark.setting!r}" if mark.kind == "scheduled" else f"by {mark.setting}"
            message = f"The loop that computes this cannot be {mark.kind} {how}, so the compiler chose for it"
            host.log.warn(mark.node, message, (_MENDS if host.target.gpu else _CPU_MENDS)[mark.kind])


_MENDS = {
    "tiled": "A map takes any tile up to 1,024 threads; a fold takes a power of two that fills whole warps.",
    "unrolled": "Maps, folds and Repeats inside a kernel take factors up to 64.",
    "vectorized": "Maps and folds over adjacent elements take a width of 1, 2, 4, 8 or 16.",
    "scheduled": "The Schedule view lists the candidates for this loop.",
}
_CPU_MENDS = {
    "tiled": "Maps and folds take tiles up to 1,024, and transposes and products up to 256; scans take none.",
    "unrolled": "Loops take factors up to 64; beside a width, only 1, 2, 4, 8 or 16.",
    "vectorized": "Maps and folds take a power of two up to 16.",
}

SCHEDULE = Pass(
    "schedule",
    "Groups the loops into kernels, picks a schedule for each from how it reads memory, and writes the launch plan.",
    schedule,
    optional=False,
)
