"""A graph with a known answer, written in a line, and the inputs that such graphs read."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (it teaches NumPy the name "bfloat16")
import numpy as np

from ikun.model.document.graph import Graph, Node
from ikun.model.ir.scalars import SCALARS
from ikun.model.language.kinds import KINDS

Sizes = Mapping[str, int]


class Input(NamedTuple):
    """Random whole numbers. They are small, so that a sum is exact in any order."""

    dtype: str
    axes: str  # a letter for each size, or a digit
    low: int = -4
    high: int | str = 5  # a number or a size, which is itself left out
    fields: str = ""  # a letter for each field of a record

    @property
    def type(self) -> str:
        fields = ", ".join(f"{name}: {self.dtype}" for name in self.fields)
        return f"{f'{{{fields}}}' if fields else self.dtype}[{', '.join(self.axes)}]"

    def draw(self, rng: np.random.Generator, sizes: Sizes) -> Any:
        shape = [sizes.get(axis) or int(axis) for axis in self.axes]
        high = sizes[self.high] if isinstance(self.high, str) else self.high
        dtype = SCALARS[self.dtype].numpy_name
        values = rng.integers(self.low, high, (*shape, len(self.fields) or 1), np.int32).astype(dtype)
        return (values.view([(name, dtype) for name in self.fields]) if self.fields else values)[..., 0]


INPUTS = {
    "x": Input("f32", "n"),
    "y": Input("f32", "n"),
    "ints": Input("i32", "n"),
    "longs": Input("i64", "n"),
    "octets": Input("u8", "n", 0, 256),
    "places": Input("i32", "n", 0, "n"),
    "slots": Input("i32", "n", 0, "b"),
    "totals": Input("f32", "b"),
    "levels": Input("u8", "b", 0, 256),
    "points": Input("f32", "n", fields="uvw"),
    "triples": Input("f32", "n3"),
    "pixels": Input("u8", "rc3", 0, 256),
    "a": Input("f32", "rc"),
    "halves": Input("f16", "rc"),
    "bias": Input("bf16", "c"),
    "codes": Input("u8", "rc", 0, 256),
    "query": Input("u8", "c", 0, 256),
    "left": Input("f32", "mk"),
    "right": Input("f32", "kp"),
    "left16": Input("f16", "mk"),
    "right16": Input("f16", "kp"),
}
_USUAL_SIZES = {"n": "n=70004, n=1027", "r": "r=132 c=260, r=67 c=131", "m": "m=260 k=36 p=132, m=67 k=19 p=35"}


@dataclass(frozen=True, eq=False)
class Term:
    """A node, with terms on its ports. Text there is a Formula."""

    kind: str
    settings: Mapping[str, Any]
    ports: Mapping[str, Any]


def node(kind: str, *wired: Any, **settings: Any) -> Term:
    """`wired` goes on the kind's ports in order; a port that takes many takes a list."""
    return Term(kind, settings, dict(zip((port.name for port in KINDS[kind].ports), wired)))


def formula(text: str, **ports: Term | str) -> Term:
    return Term("Formula", {"text": text}, ports)


class Case(NamedTuple):
    """`answer` names the inputs as its parameters, and gives the output by NumPy, or a tuple for several bodies. For a
    run that must stop, it gives a part of the message.

    `sizes` is like "r=8 c=512, r=3 c=9": a run for each. A fast device has one more run, with the first size grown.
    """

    name: str
    body: Term | str | Sequence[Term | str]
    answer: Callable[..., Any]
    sizes: str = ""

    @property
    def input_names(self) -> list[str]:
        return list(inspect.signature(self.answer).parameters)

    @property
    def output_names(self) -> list[str]:
        if isinstance(self.body, Term) and self.body.kind == "Export":
            return [self.body.settings["name"]]
        return ["out"] if isinstance(self.body, Term | str) else [f"out{number}" for number in range(len(self.body))]

    def runs(self, growth: int = 1) -> list[Sizes]:
        text = self.sizes or _USUAL_SIZES[INPUTS[self.input_names[0]].axes[0]]
        runs = [parse_sizes(run) for run in text.split(",")]
        name, size = next(iter(runs[0].items()))
        return [*runs, runs[0] | {name: size * growth}] if growth > 1 else [*runs]

    def inputs(self, sizes: Sizes) -> dict[str, Any]:
        rng = np.random.default_rng(0)
        return {name: INPUTS[name].draw(rng, sizes) for name in self.input_names}

    def answers(self, inputs: Mapping[str, Any]) -> dict[str, Any] | str:
        answer = self.answer(**inputs)
        if isinstance(answer, str):
            return answer
        return dict(zip(self.output_names, answer if isinstance(answer, tuple) else [answer], strict=True))

    def graph(self) -> Graph:
        nodes = [Node(name, "Symbol", {"name": name, "type": INPUTS[name].type}) for name in self.input_names]
        ids: dict[Term, str] = {}

        def add(wired: Any) -> Any:
            if isinstance(wired, list):
                return tuple(map(add, wired))
            term = formula(wired) if isinstance(wired, str) else wired
            if term not in ids:
                ids[term] = f"{term.kind}{len(ids)}"
                nodes.append(Node(ids[term], term.kind, term.settings, {p: add(w) for p, w in term.ports.items()}))
            return ids[term]

        for name, body in zip(self.output_names, [self.body] if isinstance(self.body, Term | str) else self.body):
            add(body if isinstance(body, Term) and body.kind == "Export" else node("Export", body, name=name))
        return Graph(nodes, {"name": self.name.replace("-", "_")})


def parse_sizes(text: str) -> dict[str, int]:
    return {name: int(size) for name, _, size in (pair.partition("=") for pair in text.split())}
