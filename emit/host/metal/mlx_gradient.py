"""Gives a call its gradient, for `mx.grad` and `mx.vjp`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import mlx.core as mx

Call = Callable[..., Mapping[str, Any]]


def with_gradient(
    forward: Call, backward: Call, inputs: Mapping[str, Any], outputs: Sequence[str], reads: Sequence[str],
    learnt: Sequence[str],
) -> Mapping[str, Any]:  # fmt: skip
    """`backward` takes the values that `reads` names, and gives the gradients of the `learnt` inputs."""
    tracked = [name for name in learnt if isinstance(inputs[name], mx.array)]
    if not tracked:
        return forward(*inputs.values())

    def run(arrays: Sequence[Any]) -> list[Any]:
        results = forward(*{**inputs, **dict(zip(tracked, arrays))}.values())
        return [results[name] for name in outputs]

    def differentiate(arrays: Sequence[Any], gradients: Sequence[Any], results: Sequence[Any]) -> list[Any]:
        known = {**dict(zip(outputs, results)), **inputs, **dict(zip(tracked, arrays))}
        known |= {f"grad_{name}": gradient for name, gradient in zip(outputs, gradients)}
        found = backward(*(known[name] for name in reads))
        return [found[f"grad_{name}"] for name in tracked]

    function = mx.custom_function(run)
    function.vjp(differentiate)
    return dict(zip(outputs, function([inputs[name] for name in tracked])))
