"""Warns of a scratch array that grows faster than the inputs and the outputs, such as a stored matrix of scores."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ikun.lowering.explain.units import in_bytes
from ikun.lowering.plan import Allocate, Branch, Let, Plan, Step, bodies
from ikun.model.errors import Diagnostic, Severity
from ikun.model.ir import size_expr
from ikun.model.ir.signature import variable
from ikun.model.ir.size_expr import Aligned, Call, Expr, Variable

Term = tuple[str, ...]  # a product of sizes, by their sorted names

_LARGE_BYTES, _LARGE_SHARE = 64 << 20, 4  # with fixed sizes nothing grows, and only the amount tells
_MOST_TERMS, _GROWTH = 16, 16
_MEND = "Work on part of the data at a time, or remove a Pipe that stores this."


def scratch_warnings(plan: Plan, sizes: Mapping[str, int], target: str) -> list[Diagnostic]:
    """At most one, for the largest such array on the path that a call with `sizes` takes."""
    here = _Sizes(plan, sizes)
    if not here.scratch:
        return []
    arguments = _argument_bytes(plan)
    given_terms, given = set[Term]().union(*map(here.terms, arguments)), sum(map(here.value, arguments))
    found = []
    for name, size in here.scratch:
        amount, terms = here.value(size), here.terms(size)
        faster = [term for term in terms if _outgrows(term, given_terms, amount > given)]
        if faster or amount > max(_LARGE_BYTES, _LARGE_SHARE * given):
            found.append((amount, name, size, max(faster, key=lambda term: (len(term), term), default=())))
    if not found:
        return []
    amount, name, size, term = max(found, key=lambda each: each[:2])
    message = f"The scratch array {name} takes {in_bytes(amount)}, and the inputs and outputs {in_bytes(given)}"
    if term:
        grown = {name: sizes[name] * _GROWTH for name in term}
        now, then = (", ".join(f"{name} = {some[name]:,}" for name in grown) for some in (sizes, grown))
        message = (
            f"The scratch array {name} grows as {' * '.join(term)}, faster than the inputs and outputs: it takes "
            f"{in_bytes(amount)} at {now}, and {in_bytes(_Sizes(plan, {**sizes, **grown}).value(size))} at {then}"
        )
    origins = next((launch.origins for launch in plan.launches if name in launch.written), frozenset[str]())
    origins -= {parameter.node for parameter in plan.signature.inputs}
    return [
        Diagnostic(name if name in origins else min(origins, default=None), Severity.WARNING, message, target, _MEND)
    ]


def has_large_scratch(plan: Plan) -> bool:
    """For fixed sizes: whether a scratch array is as large as any argument."""
    here = _Sizes(plan, {})
    return any(here.value(size) >= max(map(here.value, _argument_bytes(plan))) for _, size in here.scratch)


def _argument_bytes(plan: Plan) -> list[Expr]:
    fields = [field for one in (*plan.signature.inputs, *(one for one, _ in plan.outputs)) for field in one.fields]
    return [size_expr.product(*field.shape, field.dtype.bytes) for field in fields]


def _outgrows(term: Term, given: set[Term], is_larger_now: bool) -> bool:
    """A layer's activations pair sizes that no argument pairs, but count only once they are the larger."""
    powers = Counter(term)
    if any(powers <= Counter(other) for other in given):
        return False
    has_higher_power = any(all(other.count(name) < power for other in given) for name, power in powers.items())
    return is_larger_now or has_higher_power or all(len(term) > len(other) for other in given)


class _Sizes:
    """The plan's expressions as numbers, and as the terms by which they grow. What a run reads back counts as 1."""

    def __init__(self, plan: Plan, sizes: Mapping[str, int]) -> None:
        self._values: dict[Variable | Aligned, int] = {variable(name): size for name, size in sizes.items()}
        self._terms: dict[Expr, set[Term]] = {variable(name): {(name,)} for name in sizes}
        for step in (step for step in self._path(plan.steps, every_arm=True) if isinstance(step, Let)):
            self._values[step.variable], self._terms[step.variable] = self.value(step.value), self.terms(step.value)
        self.scratch = [
            (step.buffer, size_expr.product(step.count, plan.buffers[step.buffer].element.bytes))
            for step in self._path(plan.steps)
            if isinstance(step, Allocate) and plan.buffers[step.buffer].role == "scratch"
        ]

    def _path(self, steps: Sequence[Step], every_arm: bool = False) -> Iterator[Step]:
        for step in steps:
            yield step
            if isinstance(step, Branch) and not every_arm:
                yield from self._path(step.then if self.value(step.condition) else step.otherwise)
            else:
                for body in bodies(step).values():
                    yield from self._path(body, every_arm)

    def value(self, expr: Expr) -> int:
        known = {leaf: self._values.get(leaf, 1) for leaf in size_expr.leaves(expr)}
        try:
            return int(size_expr.evaluate(expr, known))
        except ZeroDivisionError:  # in an arm that these sizes do not take
            return 0

    def terms(self, expr: Expr) -> set[Term]:
        if not isinstance(expr, Call):
            return self._terms.get(expr, {()})
        parts = list(map(self.terms, expr.args))
        match expr.operation:
            case "mul":
                terms = {tuple(sorted(left + right)) for left in parts[0] for right in parts[1]}
            case "floordiv":
                divisor = Counter(max(parts[1], key=lambda term: (len(term), term)))
                terms = {tuple(sorted((Counter(term) - divisor).elements())) for term in parts[0]}
            case "min" | "mod":
                terms = min(parts, key=lambda part: max(map(len, part)))
            case "select":
                terms = parts[1 if self.value(expr.args[0]) else 2]
            case "add" | "sub" | "max" | "ceil_pow2":
                terms = set[Term]().union(*parts)
            case _:
                terms = {()}
        return set(sorted(terms, key=lambda term: (-len(term), term))[:_MOST_TERMS])
