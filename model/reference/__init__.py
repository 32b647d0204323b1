"""Writes what derives from the tables: the node and operator pages, and the JSON Schema.

From the repository's root: `python -m ikun.model.reference`.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ikun.model.document.graph import Graph
from ikun.model.document.schema import schema
from ikun.model.editing.definitions import Definitions
from ikun.model.elaborate import elaborate
from ikun.model.errors import RunError
from ikun.model.evaluate import evaluate
from ikun.model.language import standard
from ikun.model.language.kinds import KINDS, Family, Kind, Setting
from ikun.model.language.spellings import METHODS, NUMPY
from ikun.model.operators import GROUPS, OPERATORS
from ikun.model.reference.usage import KIND_EXAMPLES, SAMPLES, example_graph, operator_example

_GENERATED = "<!-- Written by `python -m ikun.model.reference` from the tables in model/. Edit those instead. -->"
_DTYPES: dict[str, Any] = {"x": "f4", "k": "i4", "m": "i4", "p": [("a", "f4"), ("b", "i4")]}


def _shown(value: Any) -> str:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return ("[{}]" if isinstance(value, list) else "({})").format(", ".join(map(_shown, value)))
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def outcome(example: str) -> str:
    """What the interpreter makes of an example."""
    graph = example_graph(example)
    elaboration = elaborate(graph)
    try:
        inputs = {name: np.array(value, _DTYPES[name]) for name, (_, value) in SAMPLES.items()}
        ((_, value),) = evaluate(program := elaboration.checked(), inputs).items()
    except RunError as error:
        return f"stops the run: {re.sub(r'^[^:]*: ', '', error.message)}"
    return f"`{_shown(value)}`: `{elaboration.types[program.outputs[0].node]}`"


def _samples() -> str:
    return ", ".join(f"`{name}: {type} = {_shown(value)}`" for name, (type, value) in SAMPLES.items())


def _setting(setting: Setting) -> str:
    form = " ".join(f"`{choice}`" for choice in setting.choices) or setting.form.value
    return f"- Setting `{setting.name}` ({'optional; ' * setting.optional}{form}): {setting.help}".rstrip(": ")


def _kind(kind: Kind) -> Iterator[str]:
    yield from (f"### {kind.name}", "", kind.help, "")
    ports = [f"- Port `{p.name}{'[]' * p.many}`{f': {p.help}' * bool(p.help)}" for p in kind.ports]
    yield from [*map(_setting, kind.settings), *ports]
    example = KIND_EXAMPLES[kind.name]
    result = "calls `float cube(float)` from `cube.h`" if kind.name == "CrossLangCall" else outcome(example)
    yield from (f"- Example: `{example}` → {result}", "")


def _nodes_page() -> Iterator[str]:
    yield from ("# Nodes", "", _GENERATED, "")
    yield "Every kind of node. [The language](language.md) has the rules that they share. `[]` marks a port that takes"
    yield "an ordered list of wires. In an example, a capitalised call is a node, with its ports in order and then its"
    yield f"settings; all else is a Formula. The examples read {_samples()}."
    for family in Family:
        yield from ("", f"## {family}", "")
        yield "\n".join(line for kind in KINDS.values() if kind.family is family for line in _kind(kind)).rstrip()


def _operators_page() -> Iterator[str]:
    yield from ("# Operators", "", _GENERATED, "")
    yield "An Extension node names one of these, and a Formula calls it by name. The operands of an operator that"
    yield "works element by element share one scalar type, and broadcast. [The language](language.md#numbers) says how"
    yield f"numbers round and wrap. The examples read {_samples()}."
    for group in GROUPS:
        members = (operator for operator in OPERATORS.values() if operator.group == group)
        yield from _table(group.title(), ((each.name, each.signature, each.help) for each in members))
    functions = (each for each in Definitions(Graph()).of_module(standard.MODULE) if each.symbol not in OPERATORS)
    yield from _table(
        "The std library", ((f.symbol, f"{f.symbol}({', '.join(f.parameters)})", f.help) for f in functions)
    )
    yield from ("", "## NumPy's names", "", "Where the operator has another name, it follows in brackets.", "")
    for title, names in (("After `np.`", NUMPY), ("As methods", METHODS)):
        listed = (f"`{name}`" + f" (`{meaning}`)" * (name != meaning) for name, meaning in sorted(names.items()))
        yield f"- **{title}:** {', '.join(listed)}."


def _table(title: str, rows: Iterable[tuple[str, str, str]]) -> Iterator[str]:
    yield from ("", f"## {title}", "", "| Operator | Meaning | Example |", "| --- | --- | --- |")
    for name, signature, help in rows:
        example = operator_example(name)
        cells = (f"`{signature}`", re.sub(r"\*|\b_", r"\\\g<0>", help), f"`{example}` → {outcome(example)}")
        yield "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def generated() -> dict[str, str]:
    """Each file's text, by its path in the repository."""
    return {
        "docs/nodes.md": "\n".join(_nodes_page()) + "\n",
        "docs/operators.md": "\n".join(_operators_page()) + "\n",
        "assets/ikun-graph.schema.json": json.dumps(schema(), indent=1) + "\n",
    }
