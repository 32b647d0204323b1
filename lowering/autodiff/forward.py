"""What differentiation needs to know of a forward graph, beyond its array IR."""

from collections.abc import Iterator

from ikun.lowering.autodiff.terms import Opaque
from ikun.model.document import type_variables
from ikun.model.document.graph import Graph
from ikun.model.document.graph import Node as GraphNode
from ikun.model.elaborate import elaborate
from ikun.model.elaborate.generic import elaborate_variants
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.ir.node import Node, nest, subscripts, walk
from ikun.model.ir.program import Argument
from ikun.model.operators.table import OperatorCall

_TIES = {"relu": "relu", "clip": "clamp", "clamp": "clamp", "max_pool": "first", "std": "flat", "vector_norm": "flat"}


class Forward:
    def __init__(self, graph: Graph) -> None:
        self.choices = type_variables.choices(graph)
        self._variants = elaborate_variants(graph) if any(each[1:] for each in self.choices.values()) else []
        # One backward graph serves every choice of types: it works in the widest, and casts its inputs and outputs.
        widest = {name: max(each, key=lambda s: (s.is_float, s.bytes)) for name, each in self.choices.items()}
        elaboration = elaborate(type_variables.narrowed(graph, {name: each.name for name, each in widest.items()}))
        self.graph, self.program = graph, elaboration.checked()
        calls = [note for trace in elaboration.traces for note in trace.notes if isinstance(note, OperatorCall)]
        self.ties = {node: _TIES[call.name] for call in calls if call.name in _TIES for node in _kinks(call)}
        """The rule at each kink for which PyTorch has one of its own."""
        self.convolutions = {call.result: call for call in calls if call.name.startswith("conv")}
        self.certain = set(self._reached(through_loops=True))
        """The nodes that are evaluated whatever the data are, so that their indices are known to be in range."""
        values = {id: traces[0].value for id, traces in elaboration.visits.items() if graph[id].kind != "Export"}
        self.names = {value: id for id, value in values.items() if isinstance(value, Node) and _is_chosen(graph[id])}
        self.tables = {value: id for id, value in values.items() if graph[id].kind == "Meta"}

    def scalar_name(self, argument: Argument, path: tuple[str, ...]) -> str:
        """The scalar type of a field of an input or an output, or the variable that it follows."""
        is_input, found = argument in self.program.inputs, []
        for variant in self._variants:
            side = variant.program.inputs if is_input else variant.program.outputs
            found.append(next(one for one in side if one.name == argument.name).fields[path].dtype.name)
        if len(set(found)) < 2:
            return argument.fields[path].dtype.name
        for name in self._variants[0].types:
            if found == [variant.types[name] for variant in self._variants]:
                return name
        raise GraphError(f"the type of '{argument.name}' varies, but follows no type variable. Cast it to one.")

    def _reached(self, through_loops: bool) -> Iterator[Node]:
        pending, seen = list(self.program.roots), set(self.program.roots)
        while pending:
            yield (node := pending.pop())
            variables = [var for var in node.args[: node.bound] if var.op == "var"]
            if node.op == "if" and "trap" not in (node.args[1].op, node.args[2].op):
                args = node.args[:1]
            elif node.bound and (not through_loops or any(var.extent.free for var in variables)):
                args = ()
            else:
                args = node.args
            pending += (new := set(args) - seen)
            seen |= new

    def checks(self) -> list[Node]:
        """The conditions without which the forward graph would have stopped."""
        nodes = sorted(self._reached(through_loops=False), key=hash)
        checks = [node.args[0] for node in nodes if node.op == "if" and node.args[2].op == "trap"]
        return [cond for cond in checks if not cond.depth and not any(node.shape for node in walk([cond]))]

    def opaque(self, node: Node) -> Opaque:
        """Describes a while loop or a foreign call."""
        if node.op == "foreign":
            id, message = node.attr.node, f"the derivative of the foreign function '{node.attr.function}' is not known"
            mend = "Write it with operators, or put stop_gradient round it."
        else:
            id, message = min(node.origins, default=None), "a Repeat that runs while a condition holds has no gradient"
            mend = "Give it a count, with a Choice that keeps the value once it is done, or put stop_gradient round it."
        title = self.graph[id].title if id in self.graph else None
        can_repeat = node in self.certain and (node.op != "foreign" or title == "CrossLangCall")
        return Opaque(Diagnostic(id, Severity.ERROR, message, mend=mend, title=title), can_repeat)


def _is_chosen(node: GraphNode) -> bool:
    """Whether its id looks like a name that someone chose."""
    return len(node.id) > 1 and node.id.replace("_", "").isalpha() and node.id != node.title.lower()


def _kinks(call: OperatorCall) -> Iterator[Node]:
    """The scalar operations with a kink that an operator made."""
    node, bounds = call.result, sum(value is not None for value in call.args.values()) - 1
    for _ in range(bounds if call.name in ("clip", "clamp") else 1):
        if not isinstance(node, Node):
            return
        body = nest(node)[1]
        while body.op in ("cast", "index"):  # the way to a half type, or to the axes that were kept
            body = nest(body.args[0])[1]
        if body.op in ("min", "max", "reduce", "sqrt"):
            yield body
            node = subscripts(body.args[0])[0]
