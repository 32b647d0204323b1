"""Whether an Owned output can be written straight over its input."""

from ikun.lowering.schedule.forms import evaluated, is_loop, needs_memory
from ikun.lowering.schedule.host import Host
from ikun.model.ir.node import Node, Scatter, nest, subscripts, walk
from ikun.model.ir.program import Argument


def can_overwrite(host: Host, output: Argument) -> bool:
    """It can if nothing else reads the input afterwards, and each thread reads only the element that it writes."""

    def reads(roots: list[Node]) -> bool:
        return any(node.op == "input" and node.attr[0] == output.name for node in walk(roots))

    others = [field for other in host.program.outputs if other is not output for field in other.fields.values()]
    fields = list(map(_unguarded, output.fields.values()))
    if reads(others):
        return False
    if len(fields) == 1 and fields[0].op == "scatter":
        update = Scatter.of(fields[0])
        operands = [update.valid, update.value, *update.indices]
        return update.base.op == "input" and update.base.attr[0] == output.name and not reads(operands)
    return all(_reads_own_element(host, output.name, field) for field in fields)


def _unguarded(node: Node) -> Node:
    while node.op == "guard":
        node = node.args[1]
    return node


def _reads_own_element(host: Host, name: str, field: Node) -> bool:
    variables, element = nest(field)
    if len(set(variables)) != len(field.shape):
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
    return True
