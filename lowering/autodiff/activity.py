"""Which terms a gradient flows through."""

from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ikun.lowering.autodiff.indices import axes_of, has_axes
from ikun.lowering.autodiff.pointwise import STEPS
from ikun.lowering.autodiff.terms import array_of, body_of
from ikun.model.ir.node import Node, bottom_up, nest, walk


class Activity:
    """Says whether a term varies smoothly with any of the `sources`, which are arrays."""

    def __init__(self, sources: Collection[Node]) -> None:
        self._known = {source: source.dtype.is_float for source in sources}
        self._first = min((source.serial for source in sources), default=0)

    def __call__(self, term: Node) -> bool:
        known = self._known
        return bottom_up(term, known, self._operands, lambda node: any(known[arg] for arg in self._operands(node)))

    def _operands(self, node: Node) -> Iterable[Node]:
        is_flat = node.serial < self._first or not node.dtype.is_float or node.op in STEPS or node.op == "hold"
        return () if is_flat else node.args


def operands(array: Node) -> Iterator[Node]:
    """The arrays that an array is made from."""
    for node in walk([nest(array)[1]], has_axes):
        yield from (arg for arg in node.args if node.op != "var" and not has_axes(arg))


class _Response(NamedTuple):
    """Adding `d` to another value adds `times * d` to this one, or if it `scales`, multiplies it by `exp` of that."""

    scales: bool
    times: float
    axes: tuple[Node, ...]  # those of `d`


def pivots(roots: Collection[Node]) -> set[Node]:
    """The maxima that are subtracted only to keep `exp` in range, as in a softmax. Their gradient is exactly 0."""
    arrays = [node for node in walk(roots) if not has_axes(node)]
    users: dict[Node, list[Node]] = {}
    candidates = set[Node]()
    for array in arrays:
        for operand in operands(array):
            users.setdefault(operand, []).append(array)
        body = nest(array)[1]
        if body.op == "sub" and body.dtype.is_float and _is_extreme(body.args[1]):
            candidates.add(array_of(body.args[1])[0])
    results = {array_of(root)[0] for root in roots}
    return {pivot for pivot in candidates if _cancels(pivot, users, results)}


def _is_extreme(term: Node, depth: int = 3) -> bool:
    body = body_of(term)
    if body.op in ("select", "max", "min", "cast") and depth:
        return any(_is_extreme(arg, depth - 1) for arg in body.args)
    return body.op == "total" and body.attr in ("max", "min")


def _cancels(pivot: Node, users: dict[Node, list[Node]], results: set[Node]) -> bool:
    responses = {pivot: _Response(False, 1, tuple(nest(pivot)[0]))}
    pending = set(users[pivot])
    while pending:
        pending.remove(array := min(pending, key=hash))
        response = _response(nest(array)[1], responses)
        if response is None:
            return False
        if response.times:
            responses[array] = response
            pending.update(users.get(array, ()))
    return results.isdisjoint(responses)


def _response(body: Node, responses: dict[Node, _Response]) -> _Response | None:
    """None if it is neither a shift nor a scaling."""
    if body.op in ("read", "index", "recurrence"):
        return None
    args, found = body.args[body.bound :], dict[int, _Response]()
    for place, arg in enumerate(args):
        array = array_of(arg)[0]
        if response := responses.get(array):
            names = dict(zip(nest(array)[0], axes_of(arg)))
            found[place] = response._replace(axes=tuple(names[axis] for axis in response.axes))
    kinds = {(response.scales, response.axes) for response in found.values()}
    if len(kinds) != 1:
        return None
    (scales, axes), op = kinds.pop(), body.attr if body.op == "total" else body.op
    times = [found[place].times if place in found else 0 for place in range(len(args))]
    if not set(axes).isdisjoint(body.args[: body.bound]):
        return None
    if op == "select":
        # An arm that is 0 when scaled, or infinite when shifted, stays what it is.
        fixed = (0.0,) if scales else (float("inf"), -float("inf"))
        times = [each for each, arm in zip(times[1:], args[1:]) if not (arm.op == "const" and arm.attr in fixed)]
    if op in ("cast", "tf32", "select", "max", "min") or (scales and op in ("add", "sub", "neg")):
        return _Response(scales, times[0], axes) if len(set(times)) == 1 and body.dtype.is_float else None
    if body.op in (("mul", "truediv", "dot") if scales else ("add", "sub")):
        return _Response(scales, times[0] + times[1] * (-1 if op in ("sub", "truediv") else 1), axes)
    if op == ("log" if scales else "exp"):
        return _Response(not scales, times[0], axes)
    if not scales and body.op in ("mul", "truediv") and args[1].op == "const" and args[1].attr:
        return _Response(False, times[0] * (args[1].attr if op == "mul" else 1 / args[1].attr), axes)
    return _Response(False, -times[0], axes) if op == "neg" else None
