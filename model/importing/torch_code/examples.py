"""Example tensors for code whose inputs are given as types, and a call of that code on NumPy's arrays."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations, islice, product
from typing import Any

import numpy as np
import torch

from ikun.model.errors import GraphError
from ikun.model.importing.recording import output_names
from ikun.model.importing.torch_code.exporting import quietly
from ikun.model.importing.torch_code.importing import signature_of
from ikun.model.importing.torch_code.modules import StandIns, held_tensors, with_tensors
from ikun.model.importing.torch_code.table import scalar_type, torch_type
from ikun.model.ir import size_expr
from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.scalars import Scalar
from ikun.model.language.types import Size, Type, parse_type

_FIRST_SIZE, _SIZE_STEP, _MOST_TRIES = 24, 24, 200


def examples_for(code: Any, types: Mapping[str, str], sizes: Mapping[str, int]) -> dict[str, torch.Tensor]:
    """Tensors of those types on which the code runs. A size that a layer fixes is sought among its weights' sizes."""
    parsed = {name: parse_type(text) for name, text in types.items()}
    names = dict.fromkeys(size for type in parsed.values() for size in type.size_names() if size not in sizes)
    usual = {name: _FIRST_SIZE + _SIZE_STEP * place for place, name in enumerate(names)} | dict(sizes)
    candidates = dict.fromkeys(n for _, tensor in held_tensors(code, []).values() for n in tensor.shape[1::-1])
    tries = [
        {name: _example(type, usual | chosen) for name, type in parsed.items()}
        for chosen in islice(_choices(list(names), list(candidates)), _MOST_TRIES)
    ]
    if len(tries) > 1:
        module = (stand_ins := StandIns(code)).module()
        for examples in tries:
            with suppress(Exception), stand_ins.mode, quietly():  # if none runs, importing with the first says why
                module(**{name: stand_ins.tensor(each) for name, each in examples.items()})
                return examples
    return tries[0]


def _choices(names: list[str], candidates: list[int]) -> Iterator[dict[str, int]]:
    """The fewest changes first."""
    for count in range(len(names) + 1):
        for changed in combinations(names[::-1], count):
            yield from (dict(zip(changed, numbers)) for numbers in product(candidates, repeat=count))


def _example(type: Type, sizes: Mapping[str, int]) -> torch.Tensor:
    def number(size: Size) -> int:
        if isinstance(size, tuple):
            return int(size_expr.OPERATIONS[size[0]].meaning(number(size[1]), number(size[2])))
        return sizes[size] if isinstance(size, str) else size

    if not isinstance(type.element, Scalar):
        raise GraphError(f"a tensor cannot have the type {type}")
    return torch.empty([max(number(size), 0) for size in type.sizes], dtype=torch_type(type.element), device="meta")


def run(code: Any, args: tuple[Any, ...], inputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The results of a copy of the code on the CPU, and the inputs as it left them: arguments and what it holds."""
    tensors = {name: _as_tensor(np.array(value)) for name, value in inputs.items()}
    signature = signature_of(code)
    given = dict(signature.bind_partial(*args).arguments) | {
        name: tensors[name] for name in signature.parameters if name in tensors
    }
    held = held_tensors(code, list(given))
    module = with_tensors(code, {old: tensors[name] for name, old in held.values() if name in tensors})
    bound = inspect.BoundArguments(signature, given)
    random_state = torch.get_rng_state()
    with torch.no_grad():
        results = output_names(module(*bound.args, **bound.kwargs))
    if not torch.equal(random_state, torch.get_rng_state()):
        raise GraphError(
            "the original draws PyTorch's random numbers, which are not the graph's. Import it after .eval()."
        )
    after = tensors | dict(held_tensors(module, list(given)).values())
    return {name: _as_array(torch.as_tensor(x)) for name, x in results.items()}, {
        name: _as_array(after[name]) for name in inputs
    }


def _as_tensor(array: Any) -> torch.Tensor:
    return torch.from_numpy(array.view(f"u{array.itemsize}")).view(getattr(torch, array.dtype.name))


def _as_array(tensor: torch.Tensor) -> Any:
    bits = tensor.detach().cpu().view(getattr(torch, f"uint{8 * tensor.itemsize}"))
    return bits.numpy().view(stored_dtype(scalar_type(tensor.dtype)))
