"""Checks of an operator's arguments, wherever PyTorch would drop a derivative without a word."""

from typing import Any

import torch

from ikun.model.errors import RunError


def without_tangent(name: str, value: Any) -> Any:
    """A custom operator cannot have a rule for forward mode, and PyTorch then takes its derivative to be zero."""
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and isinstance(value, torch.Tensor):
        is_wrapped = torch._C._functorch.is_functorch_wrapped_tensor(value)  # which may hide a tangent
        if is_wrapped or forward_ad.unpack_dual(value).tangent is not None:
            raise RunError(f"this operator has no forward-mode derivative, such as jvp or jacfwd needs for {name!r}")
    return value


def need_gradient(*values: Any) -> bool:
    return any(isinstance(one, torch.Tensor) and one.requires_grad for one in values) and torch.is_grad_enabled()


def without_gradient(name: str, value: Any, why: str) -> Any:
    if need_gradient(value):
        raise RunError(f"input {name!r} requires grad, but {why}. Pass it detached if it needs none")
    return without_tangent(name, value)


def scalar_tensor(name: str, value: Any, dtype: Any) -> Any:
    """A number stays on the CPU, where reading it does not wait for the GPU."""
    if isinstance(value, torch.Tensor):
        return without_tangent(name, value).to(dtype)
    return torch.tensor(value, dtype=dtype, device="cpu")
