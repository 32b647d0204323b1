"""Holds a device's floats within an error bound against an f64 evaluation, for any graph.

The bound comes from Monte Carlo arithmetic. The graph is evaluated in f64 once as it is, and then several times with
each inexact operation off by a few ulp of its own type. How far an element moves is how far a right device may be
off. So cancellation and long sums get the room that they need, and nothing else gets any. An element that these
errors change entirely, as by flipping a comparison, is undecided, and any value passes.
"""

from types import GeneratorType

import numpy as np

from ikun.model.elaborate import elaborate
from ikun.model.errors import RunError
from ikun.model.evaluate import Evaluator, sizes
from ikun.model.evaluate.batch import LaneValues
from ikun.model.evaluate.core import FORMS
from ikun.model.ir import size_expr
from ikun.model.ir.node import MATHS, PRIMITIVES, Loop, Scatter, cast_target, walk
from ikun.model.ir.primitives import meaning, stored_dtype
from ikun.model.ir.scalars import BOOL, F32, F64
from ikun.model.ir.signature import signature, variable
from ikun.model.ir.structured import assemble, field_of
from ikun.runtime import DEVICES, build

ULPS = 4  # the error that each operation is given. The bound is twice what that causes
FEWEST_RUNS, MOST_RUNS = 3, 24
# Where a loop amplifies errors their spread has a long tail, so a miss by up to this many bounds gets more runs.
NEAR_MISS, MOST_RUNS_IF_NEAR = 8, 384
_ROUNDED_ONCE = {"add", "sub", "mul", "fma", "mul_add", "mod"}
_APPROXIMATE = MATHS - {"floor", "ceil", "round"} | {"truediv", "div", "pow"}


def assert_accurate(graph, *cases, devices=("cpu", "cuda-sim", "metal-sim")):
    """Runs the graph on each device. A case gives sizes and any inputs by name; other inputs are random."""
    present = [device for device in devices if not DEVICES[device].lacks()]
    if not present:
        import pytest  # only here: benchmarks/acceptance.py uses the bounds with none installed

        pytest.skip(DEVICES[devices[0]].lacks())
    bounds = [ErrorBound(graph, random_inputs(graph, seed, **case)) for seed, case in enumerate(cases)]
    for device in present:
        kernel = build(graph, on=device)
        for number, bound in enumerate(bounds):
            violation = bound.violation(kernel(**{name: value.copy() for name, value in bound.inputs.items()}))
            assert not violation, f"case {number} on {device}: {violation}"
    for number, counts in enumerate(bound.counts() for bound in bounds):
        assert counts["elements undecided"] <= counts["elements bounded"], f"case {number} is too unstable: {counts}"


def random_inputs(graph, seed=0, /, **given):
    """Standard normal floats and integers from 0 to 4. `given` has the sizes, and may have inputs."""
    rng, inputs = np.random.default_rng(seed), {}
    known = {variable(name): value for name, value in given.items()}
    for parameter in signature(elaborate(graph).checked()).inputs:
        fields = {}
        for path, scalar, lengths in parameter.fields:
            if parameter.name in given:
                values = field_of(np.asarray(given[parameter.name]), path)
            else:
                shape = tuple(size_expr.evaluate(length, known) for length in lengths)
                values = rng.standard_normal(shape) if scalar.is_float else rng.integers(0, 5, shape)
            fields[path] = np.asarray(values).astype(stored_dtype(scalar))
        inputs[parameter.name] = assemble(fields, parameter.rank)
    return inputs


class ErrorBound:
    """What the outputs of a graph may be for those inputs."""

    def __init__(self, graph, inputs, skips=False):
        """With `skips`, a masked sum of products leaves out the terms whose weight is 0."""
        self.graph, self.program, self.inputs = graph, elaborate(graph).checked(), inputs
        self.sums, self.may_round = _sums(self.program), _may_round(self.program)
        self.roots = [*self.program.roots, *(magnitude for _, magnitude in self.sums.values() if magnitude)]
        self.skipping = _skipping(self.program.builder, self.roots) if skips else {}
        self.exact, self.runs = self._evaluate(0), 0
        self.spread = {node: np.zeros(np.shape(values)) for node, values in self.exact.items()}
        self._widen(FEWEST_RUNS)

    def violation(self, got):
        """What is wrong with those outputs, or None. More runs are made before any is said to be wrong."""
        bounds = [self]
        if self._first_violation(got, bounds) and _skipping(self.program.builder, self.program.roots):
            bounds.append(ErrorBound(self.graph, self.inputs, skips=True))
        while found := self._first_violation(got, bounds):
            runs = min(bound.runs for bound in bounds)
            if runs >= (MOST_RUNS if self._first_violation(got, bounds, NEAR_MISS) else MOST_RUNS_IF_NEAR):
                break
            for bound in bounds:
                bound._widen(max(2 * runs, bound.runs))
        return found

    def counts(self):
        undecided = sum(int(self._is_undecided(node).sum()) for node in self.exact)
        total = sum(values.size for values in self.exact.values())
        return {"elements bounded": total - undecided, "elements undecided": undecided}

    def _evaluate(self, run):
        evaluator = _Noisy(self, run)
        return {node: evaluator.array(node) for node in self.program.roots}

    def _widen(self, runs):
        for run in range(self.runs + 1, runs + 1):
            try:
                results = self._evaluate(run)
            except RunError:  # rounding decides a check here, and a device that passes it has another result
                continue
            for node, values in results.items():
                exact = self.exact[node]
                if values.shape != exact.shape or self.spread[node] is None:
                    self.spread[node] = None  # rounding decides even its length
                    continue
                with np.errstate(all="ignore"):
                    gap = abs(values.astype(float) - exact.astype(float)) if node.dtype.is_float else np.inf
                gap = np.where(_same(values, exact), 0, np.nan_to_num(gap, nan=np.inf, posinf=np.inf))
                self.spread[node] = np.maximum(self.spread[node], gap)
        self.runs = runs

    def _is_undecided(self, node):
        if self.spread[node] is None:
            return np.ones(self.exact[node].shape, bool)
        magnitudes = np.nan_to_num(abs(self.exact[node].astype(float)), posinf=0)
        # A result that is all rounding error, such as the mean of centred data, must still be small.
        return self.spread[node] > 0.2 * (magnitudes + magnitudes.sum() / max(magnitudes.size, 1)) + 0.01

    def _first_violation(self, got, bounds, factor=1):
        """An element is right if it is within any of `bounds`, each widened by `factor`."""
        for output in self.program.outputs:
            for path, node in output.fields.items():
                have, exact = field_of(np.asarray(got[output.name]), path), self.exact[node]
                name, dtype = ".".join([output.name, *path]), stored_dtype(node.dtype)
                if self.spread[node] is None:
                    continue
                if (have.dtype, have.shape) != (dtype, exact.shape):
                    return f"{name} is {have.dtype}{list(have.shape)}, not {dtype}{list(exact.shape)}"
                fits = np.any([bound._fits(self.program.roots.index(node), have, factor) for bound in bounds], 0)
                if (wrong := np.flatnonzero(~fits)).size:
                    at = wrong[0]
                    where = f"[{at}] is {have.flat[at]}, not {exact.flat[at]} +- {2 * self.spread[node].flat[at]:.2g}"
                    return f"{wrong.size} of {name}{list(have.shape)} are out of bounds; {where}"
        return None

    def _fits(self, number, have, factor):
        node = self.program.roots[number]
        if self.spread[node] is None or (exact := self.exact[node]).shape != have.shape:
            return np.zeros(have.shape, bool)
        fits, room = _same(have, exact) | self._is_undecided(node), 2 * factor * self.spread[node]
        if node.dtype.is_float:
            with np.errstate(all="ignore"):
                low, high = (_rounded(exact.astype(float) + side, node.dtype) for side in (-room, room))
            fits |= (low <= have.astype(float)) & (have.astype(float) <= high)
        return fits


def _same(a, b):
    return np.asarray((a == b) | ((a != a) & (b != b)))


def _rounded(values, scalar):
    return np.asarray(meaning("cast", F64, scalar)(np.asarray(values))).astype(float)


def _sums(program):
    """For each float sum or product: its indices, and for a sum a node that adds up the magnitudes of its terms."""
    b, found = program.builder, {}

    def magnitude(term):
        if term.op == "tabulate":
            return b.tabulate(term.args[:1], magnitude(term.args[1]))
        if term.shape:
            return b.tabulate([index := b.var(term.shape[0])], magnitude(b.index(term, index)))
        return b.prim("mul", *map(magnitude, term.args)) if term.op == "mul" else b.prim("abs", term)

    for node in walk(program.roots):
        if not node.dtype.is_float:
            continue
        if node.op == "scatter" and (update := Scatter.of(node)).combine == "add":
            absolute = update._replace(base=magnitude(update.base), value=magnitude(update.value))
            found[node] = update.vars, b.scatter(absolute)
            continue
        if node.op in ("reduce", "prefix"):
            monoid, (var, init, term), make = node.attr, node.args, getattr(b, node.op)
        elif node.op == "part" and (loop := Loop.of(node.args[0])).var:
            var, init, step, state = loop.var, loop.inits[node.attr], loop.steps[node.attr], loop.states[node.attr]
            terms = [arg for arg in step.args if arg.free.isdisjoint((*loop.states, *loop.operands))]
            if state not in step.args or len(terms) != 1:
                continue
            monoid, term, make = step.op, terms[0], b.prefix if node.args[0].op == "scan" else b.reduce
        else:
            continue
        if monoid in ("add", "mul"):
            found[node] = [var], make("add", var, magnitude(init), magnitude(term)) if monoid == "add" else None
    return found


def _skipping(b, roots):
    """For each sum of products with a masked factor: the same without the terms in which that factor is 0."""

    def is_mask(node):
        return node.dtype.is_float and node.op in ("select", "if", "cast") and node.args[0].dtype is BOOL

    found = {}
    for node in walk(roots):
        if node.op == "reduce" and node.attr == "add" and node.dtype.is_float and node.args[2].op == "mul":
            var, init, term = node.args
            for weight in (factor for factor in term.args if any(map(is_mask, walk([factor])))):
                zero = b.const(0.0, node.dtype)
                term = b.prim("select", b.prim("eq", weight, zero), zero, term)
                found[node] = b.reduce("add", var, init, term)
    return found


def _may_round(program):
    """The halves that a device may or may not round: in a Pipe or a Reg, and the operands of a product."""
    found = set()
    for node in walk(program.roots):
        if node.op == "mark" and node.attr.kind in ("stage", "register"):
            found.add(node)
        elif node.op == "reduce" and node.attr == "add" and node.args[2].op == "mul":
            found.update(_widened_halves(node.args[2].args))
        elif node.op in ("fold", "while") and not (loop := Loop.of(node)).operands:
            is_repeat = all(loop.var not in step.free for step in loop.steps)
            found.update((*loop.inits, *loop.steps) if is_repeat else ())
    return {node for node in found if node.dtype.is_half}


def _widened_halves(factors):
    """With each factor, the half that it is an element or a cast of."""
    for factor in factors:
        yield factor
        while factor.op in ("index", "tabulate", "guard", "cast") and not factor.dtype.is_half:
            yield (factor := factor.args[factor.op in ("tabulate", "guard")])


class _Noisy(Evaluator):
    """Holds every float as an f64. Run 0 has no errors; those of 1 are all up, of 2 all down, of the others random."""

    def __init__(self, bound, run):
        super().__init__([*bound.roots, *bound.skipping.values()], bound.inputs | sizes(bound.program, bound.inputs))
        self.bound, self.run = bound, run
        self.forms = dict.fromkeys(FORMS, _Noisy._form)

    def _form(self, node, frame, demand):
        computed = self.bound.skipping.get(node, node)
        made = FORMS[node.op](self, computed, frame, demand) if node.op not in PRIMITIVES else None
        if made is None:
            lanes = yield from self._primitive(node, frame, demand)
        else:
            lanes = (yield from made) if type(made) is GeneratorType else made
        if not node.dtype.is_float or node.dtype.is_fp8 or lanes.array.dtype == object:
            return lanes
        values = lanes.array.astype(float, copy=False)
        if self.run and node in self.bound.sums:
            indices, magnitude = self.bound.sums[node]
            counts, _ = yield from self.values([i.extent for i in indices if i.extent.free <= node.free], frame, demand)
            scale = abs(values) * np.sqrt(np.prod([max(float(count.max()), 1) for count in counts]))
            if magnitude:
                scale = scale + (yield self.value(magnitude, frame, demand)).array
            values = self._shaken(values, scale * _unit(node.dtype.working) * ULPS)
        if self.run and node in self.bound.may_round:
            values = self._narrowed(values, node.dtype, lambda wide: _rounded(wide, node.dtype))
        if node.dtype.working is F32 and (node in self.bound.sums or node.op in _ROUNDED_ONCE | _APPROXIMATE):
            values = np.where(abs(values) > F32.format.largest, values * np.inf, values)
            values = np.where(abs(values) < 2.0**-126, values * (self.run % 2 == 0), values)  # Metal flushes these
        return lanes._replace(array=np.asarray(values))

    def _primitive(self, node, frame, demand):
        arrays, missing = yield from self.values(node.args, frame, demand)
        source, target = node.args[0].dtype, cast_target(node)
        compute = meaning(node.op, source, target)
        if node.op == "tf32":
            values = self._narrowed(arrays[0], None, lambda wide: compute(np.asarray(wide, np.float32)).astype(float))
        elif node.op == "cast" and source.is_float and not source.is_fp8 and target.is_float and target is not F64:
            values = arrays[0] if source.working is target else self._narrowed(arrays[0], target, compute)
        else:
            values = np.asarray(compute(*arrays))
        if self.run and node.dtype.is_float and node.op in _ROUNDED_ONCE | _APPROXIMATE:
            is_exact = node.op in _ROUNDED_ONCE and node.dtype is not F64 and values.astype(np.float32) == values
            values = np.where(is_exact, values, self._shaken(values, abs(values) * _unit(node.dtype.working) * ULPS))
        return LaneValues(np.asarray(values), missing)

    def _narrowed(self, values, scalar, rounding):
        """Rounds to either neighbour, since a device may move a factor across the rounding. None stands for tf32."""
        nearest = np.asarray(rounding(values))
        if self.run % 4 == 0:  # as devices mostly do: only so does a value come to equal one that is very near
            return nearest
        least = 2.0**scalar.format.least_exponent if scalar else 0
        unit = np.maximum(2.0 ** (np.frexp(values)[1] - 1), least) * (_unit(scalar) if scalar else 2.0**-10)
        return np.where(nearest.astype(float) == values, nearest, rounding(self._shaken(values, 0.75 * unit)))

    def _shaken(self, values, error):
        """The error's sign is a hash of the value, so that a value that is computed twice comes out the same."""
        signs = 1 if self.run == 1 else -1
        if self.run > 2:
            bits = np.array(values, float).view(np.uint64) + np.uint64(self.run * 0x2545F4914F6CDD1D % 2**64)
            for _ in range(2):
                bits = (bits ^ bits >> np.uint64(29)) * np.uint64(0x9E3779B97F4A7C15)
            signs = np.where(bits >> np.uint64(63), 1, -1) * (
                0.7 + 0.3 * (bits >> np.uint64(32) & np.uint64(255)) / 255
            )
        return np.where(np.isfinite(values) & np.isfinite(error), values + signs * error, values)


def _unit(scalar):
    return 2.0**-scalar.format.fraction_bits
