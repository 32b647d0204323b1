"""Goes through an exported program and applies the rule for each operator."""

import math
import operator
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ikun.model.authoring.steps import FramePath
from ikun.model.errors import GraphError
from ikun.model.importing.arrays import cast, elementwise
from ikun.model.importing.places import fault_at
from ikun.model.importing.recording import Size, Value, op, recording, size
from ikun.model.importing.torch_code import folds, layers, pointwise, structure
from ikun.model.importing.torch_code.exporting import ROOT, Exported
from ikun.model.importing.torch_code.table import match, operator_name, scalar_type
from ikun.model.ir.scalars import BOOL, I64

__all__ = ["folds", "layers", "pointwise", "structure", "translate"]  # importing the first four fills the table

# Python's own arithmetic, on sizes and on numbers read from tensors.
_ON_NUMBERS = {
    operator.add: "{} + {}", operator.sub: "{} - {}", operator.mul: "{} * {}", operator.floordiv: "{} // {}",
    operator.mod: "{} % {}", operator.truediv: "{} / {}", operator.pow: "{} ** {}", operator.neg: "-{}",
    operator.eq: "{} == {}", operator.ne: "{} != {}", operator.lt: "{} < {}", operator.le: "{} <= {}",
    operator.gt: "{} > {}", operator.ge: "{} >= {}", operator.and_: "{} & {}", operator.or_: "{} | {}",
    torch.sym_max: "max({}, {})", torch.sym_min: "min({}, {})", torch.sym_not: "~{}", torch.sym_float: "{}",
    torch.sym_int: "{}", torch._sym_sqrt: "sqrt({})", math.floor: "floor({})", math.ceil: "ceil({})",
    math.trunc: "trunc({})",
}  # fmt: skip


def translate(
    exported: Exported, module: torch.fx.GraphModule, inputs: Mapping[torch.fx.Node, Any], changed: int = 0
) -> list[Any]:
    """The values of the graph's outputs, of which the first `changed` are inputs that the code writes to.

    `inputs` has a function for each placeholder, which gives its value.
    """
    graph, current, known = module.graph, recording(), dict[torch.fx.Node, Any]()
    outputs = graph.output_node().args[0]
    needed, returned = _upstream(graph, outputs), _upstream(graph, outputs[changed:])
    last_in_frame, unstopped = {}, dict[torch.fx.Node, Any]()  # one stop_gradient serves a whole no_grad block
    spellings: dict[
        Any, Size
    ] = {}  # PyTorch's `(h - 3) // 2 + 1` may be our `(h - 1) // 2`, and a graph needs only one
    for node in graph.nodes:
        if node in needed and node.op == "placeholder":
            known[node] = inputs[node]()
        elif node in needed and node.op == "get_attr":
            known[node] = getattr(module, node.target)
        elif node in needed and node.op == "call_function":
            call = exported.call_of(node)
            current.place, current.frame = (call.place if call else current.place), _frame(node)
            for source in node.all_input_nodes:
                if isinstance(number := source.meta.get("val"), torch.SymInt) and number.node.expr in spellings:
                    known[source] = unstopped[source] = spellings[number.node.expr]
            try:
                stops = bool(call and call.stops_gradient)
                value = _applied(exported, node, ChainMap(unstopped, known) if stops else known)
                unstopped[node] = _checked(value, node.meta.get("val"))
                known[node] = _stopped(unstopped[node]) if stops else unstopped[node]
            except GraphError as error:
                raise fault_at(current.place, error) from None
            if isinstance(example := node.meta.get("val"), torch.Tensor):
                sizes = zip(example.shape, known[node].shape)
                spellings = {n.node.expr: ours for n, ours in sizes if isinstance(n, torch.SymInt)} | spellings
            if node in returned:
                last_in_frame[current.frame] = known[node]
    for frame, value in last_in_frame.items():
        if frame and isinstance(value, Value) and value.step.frame == frame:
            name, kind, *_ = frame[-1].replace(":", "").split()
            value.step.hint = name if name.isidentifier() else kind.lower()
    return list(torch.fx.map_arg(outputs, known.__getitem__))


def _upstream(graph: torch.fx.Graph, outputs: Sequence[Any]) -> set[torch.fx.Node]:
    found = {each for each in outputs if isinstance(each, torch.fx.Node)}
    for node in reversed(graph.nodes):
        found.update(node.all_input_nodes if node in found else ())
    return found


def _frame(node: torch.fx.Node) -> FramePath:
    """A title for each submodule that the node was called in: its name, its class, and which call of it this is."""
    titles, outer = [], ROOT
    for key, (path, kind) in node.meta.get("nn_module_stack", {}).items():
        if path.startswith(f"{ROOT}."):
            name = path.removeprefix(f"{outer}.").removeprefix(f"{ROOT}.")
            name = path.removeprefix(f"{ROOT}.") if name.isdecimal() else name
            _, again, number = key.partition("@")
            titles.append(f"{name}: {kind.rpartition('.')[2]}" + (f" (call {int(number) + 1})" if again else ""))
            outer = path
    return tuple(titles)


def _applied(exported: Exported, node: torch.fx.Node, known: Mapping[torch.fx.Node, Any]) -> Any:
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), known.__getitem__)
    target, example = node.target, node.meta.get("val")
    if target is operator.getitem:
        if args[0][args[1]] is None:
            raise GraphError(f"result {args[1]} of {node.args[0].target} cannot be imported")
        return args[0][args[1]]
    if target in _ON_NUMBERS:
        return _on_numbers(_ON_NUMBERS[target], args, example)
    if target is torch.ops.higher_order.cond:
        return _choice(exported, *args)
    found = match(target, args, kwargs) if isinstance(target, torch._ops.OpOverload) else None
    if found is None:
        call = exported.call_of(node)
        is_part = call and hasattr(target, "_schema") and call.function not in operator_name(target)
        raise GraphError(
            f"the operator {target} cannot be imported" + (f". {call.function} needs it" if call and is_part else "")
        )
    first = example[0] if isinstance(example, list | tuple) else example
    wanted = {"result": scalar_type(first.dtype)} if "result" in found.rule.parameters else {}
    return found.rule.translate(**found.arguments, **wanted)


def _on_numbers(text: str, args: tuple[Any, ...], example: Any) -> Any:
    types = [arg.dtype if isinstance(arg, Value) else type(arg) for arg in args]
    if isinstance(example, float | torch.SymFloat) or any(t is float or getattr(t, "is_float", 0) for t in types):
        value = elementwise(text, args, recording().float, BOOL if isinstance(example, torch.SymBool) else None)
        return cast(value, I64) if isinstance(example, int | torch.SymInt) else value
    return (op if isinstance(example, bool | torch.SymBool) else size)(text, *args)


def _choice(exported: Exported, condition: Any, then: Any, otherwise: Any, operands: list[Any]) -> list[Value]:
    arms = []
    for arm in (then, otherwise):
        given = zip(arm.graph.find_nodes(op="placeholder"), operands)
        arms.append(translate(exported, arm, {node: (lambda value=value: value) for node, value in given}))
    test = op("ravel({})[0]", condition) if getattr(condition, "ndim", 0) else condition
    return [op("{} if {} else {}", first, cast(test, BOOL), second) for first, second in zip(*arms)]


def _checked(value: Any, example: Any) -> Any:
    """With the type that PyTorch gives it. A shape other than PyTorch's is an error now, not a wrong result later."""
    if isinstance(example, list | tuple):
        return [part and _checked(part, each) for part, each in zip(value, example)]
    if not isinstance(example, torch.Tensor):
        return value
    value = cast(value, scalar_type(example.dtype))
    pairs = zip(value.shape, example.shape)
    if value.ndim != example.ndim or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs):
        raise GraphError(f"this use cannot be imported: it would not have PyTorch's shape, {list(example.shape)}")
    return value


def _stopped(value: Any) -> Any:
    if isinstance(value, list):
        return [_stopped(part) for part in value]
    is_live = isinstance(value, Value) and value.dtype.is_float and not value.step.text.startswith("stop_gradient(")
    return op("stop_gradient({})", value) if is_live else value
