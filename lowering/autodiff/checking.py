"""Checks any backward graph, derived or written by hand, against central differences of the forward graph.

Both run in the interpreter with every float as `f64`, so a verdict is about the mathematics and not about rounding.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from ikun.lowering.autodiff.ties import PREFIX, has_floats, require_tied
from ikun.model.errors import RunError
from ikun.model.evaluate import ForeignCall, evaluate
from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, Table, bottom_up, walk
from ikun.model.ir.primitives import Array, stored_dtype
from ikun.model.ir.program import Argument, Program
from ikun.model.ir.scalars import F64
from ikun.model.ir.structured import assemble, field_of

Arrays = Mapping[str, Array]
Outcome = Literal["right", "wrong", "unknown"]
_STEPS = (1e-6, 1e-8, 1e-4, 1e-2)  # the later ones get between close kinks, or past the rounding of foreign code
_FROZEN = "\0"  # ends the name of an input's copy that no step moves


class Verdict(NamedTuple):
    name: str
    outcome: Outcome
    detail: str


class _Difference(NamedTuple):
    slope: float
    scale: float  # how large a slope along such a direction usually is
    doubt: float  # from rounding, and from kinks, across which the slope is anywhere between those on the two sides
    is_finite: bool

    @classmethod
    def of(cls, up: Array, middle: Array, down: Array, step: float) -> "_Difference":
        """From the weighted outputs, a step apart."""
        counts = np.isfinite(up) & np.isfinite(middle) & np.isfinite(down)
        changes, bends = (up - down)[counts] / (2 * step), (up - 2 * middle + down)[counts] / (2 * step)
        doubt = np.abs(bends).sum() + 1e-15 * np.linalg.norm(middle[counts]) / step
        return cls(float(changes.sum()), float(np.linalg.norm(changes)), float(doubt), bool(counts.all()))

    def allows(self, slope: float, tolerance: float) -> bool:
        return abs(slope - self.slope) <= tolerance * self.scale + self.doubt + 1e-12


def check_gradients(
    forward: Program, backward: Program, inputs: Arrays, foreign: ForeignCall | None = None,
    run_backward: Callable[[Arrays], Arrays] | None = None, budget: int | None = None,
) -> list[Verdict]:  # fmt: skip
    """A verdict on each gradient that `backward` gives, near those inputs of `forward`.

    `run_backward` runs the backward graph on a device, in its own types, in place of the interpreter.
    """
    require_tied(forward, backward)
    rng, wide = np.random.default_rng(0), _in_f64(forward)
    narrowest = min(node.dtype.bytes for node in walk(forward.roots + backward.roots) if node.dtype.is_float)
    tolerance = (3e-3 if run_backward else 1e-4) * (1 if narrowest > 2 else 10 if narrowest == 2 else 100)

    def random_like(argument: Argument, model: Array) -> Array:
        return _floats(argument, model, lambda values: rng.standard_normal(values.shape))

    def held(argument: Argument, values: Array) -> Array:
        """What a device would see of them."""
        return _floats(argument, _stored(argument, values)) if run_backward else values

    def run(values: Arrays) -> dict[str, Array]:
        return evaluate(wide, {**values, **{name + _FROZEN: value for name, value in point.items()}}, foreign, budget)

    # The jitter parts ties, where there is no derivative.
    point = {
        one.name: held(one, _floats(one, inputs[one.name], lambda x: x + 1e-3 * rng.random(x.shape)))
        for one in forward.inputs
    }
    results, outputs = run(point), [one for one in forward.outputs if has_floats(one)]
    weights = {one.name: held(one, random_like(one, results[one.name])) for one in outputs}
    offered = results | point | {PREFIX + name: values for name, values in weights.items()}
    if run_backward:
        got = run_backward({one.name: _stored(one, offered[one.name]) for one in backward.inputs})
    else:
        frozen = {name + _FROZEN: value for name, value in offered.items()}
        got = evaluate(_in_f64(backward), offered | frozen, foreign, budget)

    def weighted(values: Arrays) -> Array:
        return np.concatenate([_flat(one, values[one.name]) * _flat(one, weights[one.name]) for one in outputs])

    def differences(one: Argument, direction: Array) -> Iterator[_Difference]:
        for step in _STEPS:
            try:
                ends = [run(point | {one.name: _moved(one, point[one.name], direction, by)}) for by in (step, -step)]
            except RunError:
                continue
            if all(_shapes(y, end[y.name]) == _shapes(y, results[y.name]) for y in outputs for end in ends):
                yield _Difference.of(weighted(ends[0]), weighted(results), weighted(ends[1]), step)

    def verdict(one: Argument, name: str) -> Verdict:
        direction, smooth = random_like(one, point[one.name]), list[_Difference]()
        if (shapes := _shapes(one, got[name])) != _shapes(one, direction):
            return Verdict(name, "wrong", f"its shape is {shapes[0]}, and that of {one.name} is {direction.shape}")
        slope = float(_flat(one, got[name]) @ _flat(one, direction))
        detail = f"along a random direction it gives {slope:.6g}, and finite differences give {{:.6g}}"
        for found in differences(one, direction):
            if found.doubt <= max(0.05 * found.scale, 1e-6) and (found.is_finite or found.scale):
                smooth.append(found)
            if smooth and found.doubt <= tolerance * found.scale and found.allows(slope, tolerance):
                break
        smooth.sort(key=lambda found: found.doubt)
        if smooth and smooth[0].allows(slope, tolerance):
            return Verdict(name, "right", detail.format(smooth[0].slope))
        # Only steps of two lengths that agree can show it to be wrong.
        if any(smooth[0].is_finite and other.allows(smooth[0].slope, 0.05) for other in smooth[1:]):
            return Verdict(name, "wrong", detail.format(smooth[0].slope))
        return Verdict(name, "unknown", "the forward graph is not finite or not smooth at these inputs")

    with np.errstate(all="ignore"):
        return [verdict(one, PREFIX + one.name) for one in forward.inputs if PREFIX + one.name in got]


def _floats(argument: Argument, values: Array, change: Callable[[Array], Array] = lambda values: values) -> Array:
    """With each float field as `f64`, and changed."""
    fields = {path: field_of(np.asarray(values), path) for path in argument.fields}
    floats = {path: np.asarray(change(fields[path].astype("f8"))) for path in _float_paths(argument)}
    return assemble(fields | floats, argument.rank)


def _float_paths(argument: Argument) -> list[tuple[str, ...]]:
    return [path for path, node in argument.fields.items() if node.dtype.is_float]


def _stored(argument: Argument, values: Array) -> Array:
    fields = argument.fields.items()
    return assemble({p: field_of(values, p).astype(stored_dtype(node.dtype)) for p, node in fields}, argument.rank)


def _moved(argument: Argument, values: Array, direction: Array, step: float) -> Array:
    moved = values.copy()
    for path in _float_paths(argument):
        field_of(moved, path)[...] += step * field_of(direction, path)
    return moved


def _flat(argument: Argument, values: Array) -> Array:
    return np.concatenate([field_of(values, path).astype("f8").ravel() for path in _float_paths(argument)])


def _shapes(argument: Argument, values: Array) -> list[tuple[int, ...]]:
    return [field_of(values, path).shape for path in argument.fields]


def _in_f64(program: Program) -> Program:
    """Nothing is rounded, and what is under `stop_gradient` reads copies of the inputs."""
    b, done, frozen = Builder(), dict[Node, Node](), dict[Node, Node]()

    def freeze(node: Node) -> Node:
        if node.op == "input" and node.dtype.is_float:
            return b.input(node.attr[0].removesuffix(_FROZEN) + _FROZEN, node.dtype, node.args, node.attr[1])
        return b.remake(node, [frozen[arg] for arg in node.args])

    def widen(node: Node) -> Node:
        args, attr = [done[arg] for arg in node.args], node.attr
        dtype, b.origins = F64 if node.dtype.is_float else node.dtype, node.origins
        if node.op == "tf32" or (node.op == "cast" and args[0].dtype is dtype):
            return args[0]
        if node.op in ("bitcast", "foreign"):
            own = [b.cast(arg, old.dtype) for arg, old in zip(args, node.args)]
            return b.cast(b.remake(node, own), dtype)
        if node.op == "mark" and attr.kind == "copy" and attr.setting == "stop_gradient":
            return bottom_up(args[0], frozen, lambda inner: inner.args, freeze)
        if node.op == "table" and node.dtype.is_float:
            attr = Table(attr.shape, np.frombuffer(attr.data, stored_dtype(node.dtype)).astype("f8").tobytes())
        return b.make(node.op, tuple(args), attr, dtype, node.bound)

    def widened(argument: Argument) -> Argument:
        fields = argument.fields.items()
        return replace(argument, fields={path: bottom_up(n, done, lambda node: node.args, widen) for path, n in fields})

    return Program(program.name, b, tuple(map(widened, program.inputs)), tuple(map(widened, program.outputs)))
