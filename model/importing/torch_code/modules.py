"""The tensors that a module holds, and copies of it that hold others."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode


def tensors_of(code: Any) -> dict[str, torch.Tensor]:
    """By path: the parameters, the buffers, and the tensors that are plain attributes."""
    if not isinstance(code, torch.nn.Module):
        return {}
    held = dict(code.named_parameters(remove_duplicate=False)) | dict(code.named_buffers(remove_duplicate=False))
    for path, module in code.named_modules(remove_duplicate=False):
        held |= {f"{path}.{key}".lstrip("."): x for key, x in vars(module).items() if isinstance(x, torch.Tensor)}
    return held


def held_tensors(code: Any, taken: Sequence[str]) -> dict[str, tuple[str, torch.Tensor]]:
    """By path: the input's name and the tensor, for all that a module holds. Tied weights have the first one's name."""
    held = tensors_of(code)
    names: dict[int, str] = {}
    for path, tensor in held.items():
        name = path.replace(".", "_")
        while id(tensor) not in names and (name in taken or name in names.values()):
            name = f"self_{name}"
        names.setdefault(id(tensor), name)
    return {path: (names[id(tensor)], tensor) for path, tensor in held.items()}


class StandIns:
    """Tensors with no data on a real device. On `meta`, `torch.tensor(2, device=x.device)` would lose its value."""

    def __init__(self, code: Any, tensors: Sequence[torch.Tensor] = ()) -> None:
        self.code, self.mode = code, FakeTensorMode(allow_non_fake_inputs=True)
        self.held = list(tensors_of(code).values())
        self.device = next((each.device for each in (*self.held, *tensors) if each.ndim and not each.is_meta), "cpu")

    def tensor(self, model: torch.Tensor) -> torch.Tensor:
        with self.mode:
            return torch.empty(model.shape, dtype=model.dtype, device=self.device)

    def module(self) -> Any:
        copied = with_tensors(self.code, {each: self.tensor(each) for each in self.held})
        for module in copied.modules() if self.held else ():
            for name in [name for name, value in vars(module).items() if isinstance(value, torch.Tensor)]:
                module.register_buffer(name, vars(module).pop(name))  # export wants the data of a plain attribute
        return copied


def with_tensors(code: Any, replacements: Mapping[torch.Tensor, torch.Tensor]) -> Any:
    """A copy of a module that holds other tensors."""
    parameter = torch.nn.Parameter
    memo = {
        id(old): parameter(new, old.requires_grad) if isinstance(old, parameter) else new
        for old, new in replacements.items()
    }
    return copy.deepcopy(code, memo)
