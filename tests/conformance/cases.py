"""A graph with its right answers, and the comparison of a device with them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple
from unittest import TestCase

import numpy as np

import ikun
from ikun.model.document.graph import Graph
from ikun.runtime.calling.compare import parts
from ikun.runtime.simulator import SimulatorFault
from tests.model.graphs import export, f32, f64, graph_of, op, put, sym, text, under


class Stops(NamedTuple):
    """In place of the outputs: the run raises a RunError whose message matches."""

    pattern: str


@dataclass
class Case:
    """`runs(rng)` gives pairs: the inputs by name, and the outputs by name (or just `out`, or Stops)."""

    name: str
    roots: list
    runs: Callable
    tolerance: float = 0.0  # as a share of the element plus the output's root mean square
    relative: bool = False  # as a share of the element alone
    outliers: float = 0.0  # the share of elements that a chaotic iteration may get wrong
    cuda_shows: str = ""
    files: dict = field(default_factory=dict)  # the texts of those beside the graph

    def graph(self, folder=None):
        for name, content in self.files.items():
            (folder / name).write_text(content, encoding="utf-8")
        path = folder / "graph.ikun.json" if self.files else None
        return Graph(graph_of(*self.roots).nodes(), {"name": self.name}, path=path)

    def verify(self, kernel, most_runs=None):
        """Results are compared once all runs are over, as a call must not disturb what an earlier one gave."""
        results = []
        for number, (given, want) in enumerate(self.runs(np.random.default_rng(0))[:most_runs]):
            handed = {name: value.copy("CF"[number % 2]) for name, value in given.items()}
            if isinstance(want, Stops):
                with TestCase().assertRaisesRegex(ikun.RunError, f"(?is){want.pattern}") as caught:
                    kernel(**handed)
                assert not isinstance(caught.exception, SimulatorFault)
                continue
            results.append((number, kernel(**handed), want if isinstance(want, dict) else {"out": want}))
            for name in given.keys() - results[-1][2].keys():  # one named as an output may be Owned
                assert handed[name].tobytes() == given[name].tobytes(), f"run {number} wrote the input {name}"
        for number, got, want in results:
            assert got.keys() == want.keys()
            for output in want:
                for (name, wanted), (_, have) in zip(
                    parts(output, want[output]), parts(output, got[output]), strict=True
                ):
                    self._compare(f"{name} of run {number}", have, wanted)

    def _compare(self, what, got, want):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), what
        right = got == want
        if want.dtype.kind not in "iub":
            exact = want.astype(f64)
            finite = exact[np.isfinite(exact)]
            typical = np.sqrt(np.mean(finite**2)) if finite.size and not self.relative else 0
            right = np.isclose(got.astype(f64), exact, self.tolerance, self.tolerance * typical, equal_nan=True)
        wrong = np.flatnonzero(~right)
        assert len(wrong) <= self.outliers * want.size, (
            f"{what}: {len(wrong)} differ; [{wrong[0]}] is {got.flat[wrong[0]]}, not {want.flat[wrong[0]]}"
        )


class Cases(list):
    def add(self, name, body, *runs, others=(), **options):
        """A case with the one output `out`, and those runs."""
        self.append(Case(name, [export("out", body), *others], lambda _: runs, **options))

    def at(self, sizes, outputs, **options):
        """Decorates `trial(rng, *size)`, which names the case and gives a run for each of `sizes`."""

        def register(trial):
            def runs(rng):
                return [trial(rng, *np.atleast_1d(size).tolist()) for size in sizes]

            bodies = outputs if isinstance(outputs, dict) else {"out": outputs}
            self.append(Case(trial.__name__, [export(*pair) for pair in bodies.items()], runs, **options))
            return trial

        return register


def over(formula, /, **ports):
    """A Formula. A port that is given a type, as text, is wired to an input of its own name."""
    wired = {name: sym(name, port) if isinstance(port, str) else port for name, port in ports.items()}
    return text(formula.strip(), **{name: port for name, port in wired.items() if re.search(rf"\b{name}\b", formula)})


def fields(whole, names):
    """An output for each part of a tuple."""
    return {name: op("get_index", whole, place) for place, name in enumerate(names.split())}


def added(base, indices, values, combine="add"):
    """A scatter that may collide."""
    return under("Atomic", put(op("get_index", base, indices), values, combine=combine))


def normal(rng, *shape, dtype=f32):
    return rng.standard_normal(shape).astype(dtype)
