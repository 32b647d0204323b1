"""Whether an Owned output can be written straight over its input."""

from ikun.lowering.analysis.forms import evaluated, is_loop, needs_memory, unguarded
from ikun.lowering.schedule.codegen.plan_builder import PlanBuilder
from ikun.model.ir.node import Node, Scatter, nest, subscripts, walk
from ikun.model.ir.program import Argument


def can_overwrite(host: PlanBuilder, output: Argument) -> bool:
    """It can if one kernel is the last to read the input, and each thread there reads only what it writes."""

    def is_input(node: Node) -> bool:
        return node.op == "input" and node.attr[0] == output.name

    def reads(*roots: Node) -> bool:
        return any(map(is_input, walk(roots)))

    fields = list(map(unguarded, output.fields.values()))
    others = [
        unguarded(field) for other in host.program.outputs if other is not output for field in other.fields.values()
    ]
    others = list(filter(reads, others))
    if len(fields) == 1 and fields[0].op == "scatter":
        update = Scatter.of(fields[0])
        return not others and is_input(update.base) and not reads(update.valid, update.value, *update.indices)
    everything = walk(host.program.roots)
    if any(arg in fields for node in everything if node.op != "guard" for arg in node.args):
        return False  # another kernel needs it first, so it would be written too early
    # Maps of one shape that do nothing but elementwise work are sure to share a kernel.
    return all(
        field.shape == fields[0].shape
        and _is_elementwise(host, output.name, field, alone=not others and len(fields) == 1)
        for field in fields + others
    )


def _is_elementwise(host: PlanBuilder, name: str, field: Node, alone: bool) -> bool:
    variables, element = nest(field)
    if len(set(variables)) != len(field.shape) or not variables:
        return False

    def is_earlier_kernel(node: Node) -> bool:
        long = node.op != "reduce" or node.args[0].extent.op != "const"
        return not node.free and node.op in ("reduce", "mark") and long and host.placement.safe(node)

    for node in evaluated(host.placement, [element], is_earlier_kernel):
        array, indices = subscripts(node)
        if is_loop(node) or needs_memory(node):
            return False
        if node.op == "index" and array.op == "input" and array.attr[0] == name and indices != variables:
            return False
        if node.op == "index" and not alone and indices != [var for var in variables if var in indices]:
            return False
    return True
