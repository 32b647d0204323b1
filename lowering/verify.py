"""Checks that a pass has left a well-formed program. A failure here is a fault of the compiler."""

from collections.abc import Sequence

from ikun.lowering.kernel.verify import verify_module
from ikun.lowering.plan import Allocate, Launch, Plan, Release, Step, bodies
from ikun.lowering.plan.buffer_use import touched
from ikun.lowering.trace import Lowered, Stage
from ikun.model.ir.node import PRIMITIVES, Loop, Node, walk
from ikun.model.ir.program import Program
from ikun.model.ir.scalars import BOOL, I64


class MalformedError(Exception):
    """Names the pass that broke the program, and how."""


def verify_stage(stage: Stage) -> None:
    try:
        if isinstance(stage.state, Program):
            _verify_program(stage.state)
        else:
            _verify_lowered(stage.state)
    except (MalformedError, AssertionError) as error:
        raise MalformedError(f"after the pass '{stage.name}': {error}") from error


def _verify_program(program: Program) -> None:
    for root in program.roots:
        if root.free:
            raise MalformedError(f"the output {root} uses {set(root.free)} outside its loop")
    for node in walk(program.roots):
        if problem := _problem(node):
            raise MalformedError(f"{node} {problem}")


def _problem(node: Node) -> str | None:
    args = node.args
    if any(size.dtype is not I64 or size.shape for size in node.shape):
        return "has a size that is not an i64 scalar"
    if node.op in PRIMITIVES:
        operands = args[1:] if node.op == "select" else args
        if any(arg.shape for arg in args) or len({arg.dtype for arg in operands}) > 1:
            return "has operands that are not scalars of one type"
    if node.op in ("if", "guard", "select") and (args[0].dtype is not BOOL or args[0].shape):
        return "has a condition that is not a bool"
    if node.op == "if" and not _alike(args[1], args[2]):
        return "has arms of different types"
    if node.op == "index" and (not args[0].shape or args[1].dtype is not I64 or args[1].shape):
        return "does not index an array with an i64"
    if node.op == "tabulate" and any(args[0] in size.free for size in args[1].shape):
        return "is ragged"
    if node.op in ("fold", "scan", "while"):
        loop = Loop.of(node)
        if not all(
            _alike(state, init) and _alike(state, step)
            for state, init, step in zip(loop.states, loop.inits, loop.steps)
        ):
            return "changes the type of a state"
    return None


def _alike(first: Node, second: Node) -> bool:
    return first.dtype is second.dtype and len(first.shape) == len(second.shape)


def _verify_lowered(lowered: Lowered) -> None:
    verify_module(lowered.module)
    plan = lowered.plan
    kernels = {entry.name: kernel for kernel in lowered.module.kernels for entry in kernel.entries}
    for launch in plan.launches:
        for variant in launch.variants:
            kernel = kernels.get(variant.entry)
            if not kernel or len(kernel.body.arguments) != len(launch.buffers) or kernel.info != launch.info:
                raise MalformedError(f"the launch of {variant.entry} does not fit its kernel")
    _verify_steps(
        plan, plan.steps, {name for name, buffer in plan.buffers.items() if buffer.role in ("input", "table")}
    )


def _verify_steps(plan: Plan, steps: Sequence[Step], live: set[str]) -> None:
    for step in steps:
        if isinstance(step, Allocate):
            live.add(step.buffer)
        elif bodies(step):
            shared = set(live)
            for field, body in bodies(step).items():
                _verify_steps(plan, body, shared if field in ("test", "body") else set(live))
        elif missing := touched(step) - live:
            raise MalformedError(
                f"{step.name if isinstance(step, Launch) else step} uses {missing}, which is not allocated"
            )
        elif isinstance(step, Release):
            live.remove(step.buffer)
