"""Runs `torch.export` and the decompositions, and notes for each operator which line of the user's called it."""

import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ikun.model.importing.places import Place, Stack
from ikun.model.importing.torch_code.modules import StandIns
from ikun.model.importing.torch_code.table import RULES, match, operator_name

ROOT = "imported"  # the attribute under which the exported wrapper holds the user's module
_NOTE = "ikun"
_MOST_ROUNDS = 3


class TorchCall(NamedTuple):
    """One call from the user's code into PyTorch."""

    function: str
    place: Place
    stops_gradient: bool


class _Noting(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Export keeps only the lines of methods called `forward`, and decomposing forgets `detach` and `no_grad`."""

    def __init__(self, calls: list[TorchCall]) -> None:
        super().__init__()
        self.calls, self.stack, self.graph = calls, Stack(), get_proxy_mode().tracer.graph

    def __torch_function__(self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # the arms of torch.cond
            return function(*args, **(kwargs or {}))
        if function is torch._C._set_grad_enabled:
            with torch._C.DisableTorchFunction():  # or export would move the block into a graph of its own
                return function(*args)
        if function == torch.Tensor.data.__get__:
            function = torch.Tensor.detach
        name = getattr(function, "__name__", "")
        in_place = name.endswith("_") and (name == "__setitem__" or not name.endswith("__"))
        stops = name in ("detach", "detach_") or not (torch.is_grad_enabled() or in_place or _in_custom_function())
        self.calls.append(TorchCall(name, self.stack.place(), stops))
        result = function(*args, **(kwargs or {}))
        for node in takewhile(
            lambda node: "custom" not in node.meta and node.op != "placeholder", reversed(self.graph.nodes)
        ):
            node.meta["custom"] = {_NOTE: len(self.calls) - 1}  # decomposing hands this key on
        return result


def _in_custom_function() -> bool:
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if found := "torch.autograd.function" in modules:
        warnings.warn("The graph has the forward of a torch.autograd.Function, and not its backward.", stacklevel=1)
    return found


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, code: Any, call: Callable[[Any, Sequence[Any]], Any]) -> None:
        super().__init__()
        setattr(self, ROOT, code)
        self.call = call

    def forward(self, *tensors: torch.Tensor) -> Any:
        return self.call(getattr(self, ROOT), tensors)


class Exported(NamedTuple):
    program: Any
    calls: list[TorchCall]

    def call_of(self, node: torch.fx.Node) -> TorchCall | None:
        number = node.meta.get("custom", {}).get(_NOTE)
        return None if number is None else self.calls[number]


@contextmanager
def quietly() -> Iterator[None]:
    """PyTorch logs a traceback for each error that it then raises, and warns of its own deprecated parts."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
            yield
    finally:
        logging.disable(level)


def export(
    code: Any, call: Callable[[Any, Sequence[Any]], Any], tensors: Sequence[torch.Tensor],
    named_axes: Sequence[Sequence[bool]],
) -> Exported:  # fmt: skip
    """Exports `call(code, tensors)`, with only operators that have a rule or that PyTorch cannot decompose."""
    calls: list[TorchCall] = []
    stand_ins = StandIns(code, tensors)
    code = stand_ins.module() if any(each.is_meta for each in stand_ins.held) else code
    tensors = list(map(stand_ins.tensor, tensors))  # always: export would take two views of a tensor for one input
    dim = torch.export.Dim
    shapes = tuple([dim.AUTO if is_named else dim.STATIC for is_named in axes] for axes in named_axes)

    def noted(code: Any, tensors: Sequence[torch.Tensor]) -> Any:
        with _Noting(calls):
            return call(code, tensors)

    with (
        quietly(),
        torch.enable_grad(),
        torch.device(stand_ins.device) if torch.get_default_device().type == "meta" else nullcontext(),
        shape_config.patch(backed_size_oblivious=True),  # or export assumes that no size is 0 or 1, and does not say
    ):
        wrapper = _Wrapper(code, noted)
        program = torch.export.export(wrapper, tuple(tensors), dynamic_shapes=(shapes,) if shapes else None)
        refused: set[Any] = set()
        for _ in range(_MOST_ROUNDS):
            if not (unmatched := set(_unmatched(program.graph)) - refused):
                break
            refused |= unmatched
            table = {
                op: how for op, how in _decompositions().items() if op in refused or operator_name(op) not in RULES
            }
            program = program.run_decompositions(table)
    return Exported(program, calls)


def _unmatched(graph: torch.fx.Graph) -> Iterator[Any]:
    for node in graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            yield node.target
        elif isinstance(node.target, torch._ops.OpOverload) and not match(node.target, node.args, node.kwargs):
            is_assertion = not (node.target._schema.returns or node.target._schema.is_mutable)
            yield from () if is_assertion else [node.target]


@cache
def _decompositions() -> Mapping[Any, Any]:
    """Those into PyTorch's core operators, and for the rest whatever else PyTorch has."""
    others = {op: how for op, how in decomposition_table.items() if isinstance(op, torch._ops.OpOverload)}
    functional = {op: how for op, how in others.items() if not op._schema.is_mutable}
    return {**functional, **torch.export.default_decompositions().materialize()}
