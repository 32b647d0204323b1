"""Makes the graph of a module or a function: its inputs, its operators and its outputs."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.export.graph_signature import InputKind
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils import _pytree as pytree

from ikun.model.authoring.grouping import Names
from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError
from ikun.model.importing.arrays import cast
from ikun.model.importing.origin import described, name_of
from ikun.model.importing.places import located
from ikun.model.importing.recording import Recording, Value, output_names
from ikun.model.importing.torch_code.exporting import ROOT, Exported, export
from ikun.model.importing.torch_code.modules import held_tensors
from ikun.model.importing.torch_code.sizes import Sizes
from ikun.model.importing.torch_code.table import scalar_type
from ikun.model.importing.torch_code.translation import translate
from ikun.model.language.types import MAX_RANK

_MOST_LITERALS = 16  # elements of a tensor made in the code, up to which it is written into a Formula
_MOST_SAMPLED = 1 << 16


def signature_of(code: Any) -> inspect.Signature:
    """PyTorch's built-in functions have none, so their arguments are numbered."""
    entry = code.forward if isinstance(code, torch.nn.Module) else code
    return inspect.signature((lambda *input, **keywords: None) if inspect.isbuiltin(entry) else entry)


class Arguments(NamedTuple):
    """A call's arguments, flattened. `inputs` has the place among `leaves` of each that is an input of the graph."""

    bound: inspect.BoundArguments
    leaves: list[Any]
    structure: Any
    inputs: dict[str, int]

    @classmethod
    def of(cls, code: Any, args: Sequence[Any], kwargs: Mapping[str, Any], with_floats: bool) -> "Arguments":
        try:
            bound = signature_of(code).bind(*args, **kwargs)
        except TypeError as error:
            raise GraphError(f"the examples do not fit the parameters of {name_of(code)}: {error}") from None
        paths, structure = pytree.tree_flatten_with_path(dict(bound.arguments))
        inputs, kinds = {}, (torch.Tensor, float) if with_floats else torch.Tensor
        for place, (path, leaf) in enumerate(paths):
            if isinstance(leaf, kinds):
                name = "_".join(str(key).strip("[].'") for key in path)
                inputs[f"{name}_{place}" if name in inputs else name] = place
        return cls(bound, [leaf for _, leaf in paths], structure, inputs)

    def tensors(self) -> dict[str, torch.Tensor]:
        wide = any(getattr(leaf, "dtype", None) is torch.float64 for leaf in self.leaves)
        number = partial(torch.tensor, dtype=torch.float64 if wide else torch.float32, device="cpu")
        given = {name: self.leaves[place] for name, place in self.inputs.items()}
        return {name: number(leaf) if isinstance(leaf, float) else leaf for name, leaf in given.items()}

    def call(self, code: Any, tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
        given = dict(zip(self.inputs.values(), tensors))
        leaves = [given.get(place, leaf) for place, leaf in enumerate(self.leaves)]
        bound = inspect.BoundArguments(self.bound.signature, pytree.tree_unflatten(leaves, self.structure))
        return output_names(code(*bound.args, **bound.kwargs))


def imported(
    code: Any, args: Sequence[Any], kwargs: Mapping[str, Any], written: Mapping[str, Sequence[str]]
) -> tuple[Graph, dict[str, torch.Tensor]]:
    """`written` has the sizes that the user gave some inputs.

    What export cannot leave open becomes a constant: Python's floats, then all sizes but the first, then that too.
    """
    has_floats = any(isinstance(leaf, float) for leaf in pytree.tree_leaves([args, kwargs]))
    for open_axes, with_floats in product((MAX_RANK, 1, 0), (True, False) if has_floats else (False,)):
        arguments = Arguments.of(code, args, kwargs, with_floats)
        examples = arguments.tensors()
        named_axes = [_named_axes(example, written.get(name), open_axes) for name, example in examples.items()]
        try:
            exported = export(code, arguments.call, list(examples.values()), named_axes)
            graph, tensors = _Importer(code, exported, examples, written).run()
        except Exception as error:  # the user's code may raise anything
            failure = error
            if isinstance(error, GuardOnDataDependentSymNode) and not with_floats:
                break
            continue
        if examples.keys() != arguments.bound.arguments.keys():
            graph.data.pop("source", None)  # it would not say how to call the code
        return graph, tensors
    raise _explained(failure) from (None if isinstance(failure, GraphError) else failure)


def _named_axes(example: torch.Tensor, written: Sequence[str] | None, leading: int) -> list[bool]:
    """Which of the leading axes may have any size. One of size 1 may be there to broadcast."""
    named = [not size.isdecimal() for size in written] if written else [length > 1 for length in example.shape]
    return [is_named and axis < leading for axis, is_named in enumerate(named)]


def _explained(error: Exception) -> GraphError:
    if isinstance(error, GuardOnDataDependentSymNode):
        cause = "Python cannot branch on a tensor's data here. Write torch.where(condition, a, b), or torch.cond."
        error = GraphError(cause).with_traceback(error.__traceback__)
    return located(error)


class _Importer:
    def __init__(
        self, code: Any, exported: Exported, examples: Mapping[str, torch.Tensor], written: Mapping[str, Sequence[str]]
    ) -> None:
        self.exported, self.examples, self.written = exported, examples, written
        self.recording = Recording(name_of(code), **described(code))
        self.held = held_tensors(code, list(examples))
        self.tensors: dict[str, torch.Tensor] = {}
        self.taken = {*examples, *(name for name, _ in self.held.values())}
        self.names = Names(self.taken)
        self.recording.seed_name = self.names.fresh("seed")

    def run(self) -> tuple[Graph, dict[str, torch.Tensor]]:
        program, current = self.exported.program, self.recording
        specs = dict(zip(program.graph.find_nodes(op="placeholder"), program.graph_signature.input_specs))
        given = dict(zip((node for node, spec in specs.items() if spec.kind is InputKind.USER_INPUT), self.examples))
        sizes = Sizes([node.meta["val"] for node in given], list(map(self.written.get, self.examples)), self.taken)
        current.writer.data |= {"samples": {"sizes": sizes.samples}} if sizes.samples else {}
        current.example_sizes = sizes.samples
        with current.active():
            for each, name in given.items():
                self._input(name, self.examples[name], sizes.of(each.meta["val"]), keep=True, frame=())
            inputs = {each: partial(self._value, given.get(each), spec.target) for each, spec in specs.items()}
            mutations = sum(spec.target is not None for spec in program.graph_signature.output_specs)
            values = translate(self.exported, program.graph_module, inputs, mutations)
            current.place, current.frame = (), ()
            results, changed = self._outputs(values, {each.name: name for each, name in given.items()})
            graph = current.graph(results, changed, list(dict.fromkeys(sizes.conditions())))
        self.tensors[current.seed_name] = torch.tensor(0, device="cpu")
        used = {each.data["name"] for each in graph.nodes() if each.kind == "Symbol"}
        return graph, {name: self.tensors[name] for name in current.inputs if name in used}

    def _input(self, name: str, tensor: torch.Tensor, sizes: Sequence[object], **keys: Any) -> Value:
        self.tensors.setdefault(name, tensor)
        type = str(scalar_type(tensor.dtype)) + (f"[{', '.join(map(str, sizes))}]" if sizes else "")
        return self.recording.input(name, type, **keys, **_sample(tensor))

    def _value(self, name: str | None, target: str | None) -> Value:
        if name is not None:
            return self.recording.inputs[name]
        path = str(target).removeprefix(f"{ROOT}.")
        name, tensor = self.held.get(path) or (None, self.exported.program.constants[target])
        if name is None and 0 < tensor.numel() <= _MOST_LITERALS and not tensor.is_meta:
            return cast(tensor.tolist(), scalar_type(tensor.dtype))
        value = self._input(name or self.names.fresh("constant"), tensor, tensor.shape)
        value.step.hint = next((part for part in path.split(".")[::-1] if name and not part.isdecimal()), "constant")
        return value

    def _outputs(self, values: Sequence[Any], names: Mapping[str, str]) -> tuple[dict[str, Value], dict[str, Value]]:
        program, returned, changed = self.exported.program, [], {}
        for spec, value in zip(program.graph_signature.output_specs, values):
            if spec.target is None:
                returned.append(
                    value if isinstance(value, Value) else cast(value, scalar_type(torch.tensor(value).dtype))
                )
            else:
                changed[names.get(spec.target) or self.held[spec.target.removeprefix(f"{ROOT}.")][0]] = value
        return pytree.tree_unflatten(returned, program.call_spec.out_spec), changed


def _sample(tensor: torch.Tensor) -> dict[str, Any]:
    """A recipe for the editor's samples that is like the tensor: indices stay in range, and a variance positive."""
    if tensor.is_meta or not tensor.numel() or tensor.dtype is torch.bool:
        return {}
    some = tensor.detach().flatten()[:_MOST_SAMPLED].cpu().double()
    if not some.isfinite().all():
        return {}
    number = (lambda value: float(f"{value:.3g}")) if tensor.is_floating_point() else int
    low, high = number(some.min().item()), number(some.max().item())
    if low == high:
        return {"sample": {"fill": "constant", "value": low}}
    return {"sample": {"fill": "uniform", "low": low, "high": high}}
