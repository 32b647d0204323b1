"""Bundles of a graph with type variables or `...`.

A Python bundle is one module with one function, which calls the variant for its arguments' types. The other kinds
have a set of files for each variant, and `...` is a size like any other there.
"""

import ast
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from ikun.emit.bundles.answers import Case
from ikun.emit.bundles.subject import Subject, plain
from ikun.emit.launchers.python import as_tuple
from ikun.model.document.type_variables import spelt
from ikun.model.elaborate.generic import Convention, naming_types
from ikun.model.errors import GraphError

Made = TypeVar("Made")
Values = dict[str, Any]  # of a module's templates


def for_each_variant(subjects: Sequence[Subject], make: Callable[[Subject], Made]) -> dict[Subject, Made]:
    """A variant that this kind refuses gets a note, unless all are refused."""
    made, refusals = {}, []
    for subject in subjects:
        try:
            with naming_types(subject.types):
                made[subject] = make(subject)
        except GraphError as error:
            refusals.append(error)
            subject.notes[:] = [f"It is left out. {error.diagnostics[0].message.partition(': ')[2]}"]
    if not made:
        raise refusals[0]
    return made


def notes_of(subjects: Sequence[Subject]) -> list[str]:
    """A note that is not about all variants says which it is about."""
    shared = [note for note in subjects[0].notes if all(note in other.notes for other in subjects)]
    return shared + [f"With {spelt(s.types)}: {note}" for s in subjects for note in s.notes if note not in shared]


def one_module(subjects: Sequence[Subject], made: dict[Subject, Values]) -> dict[str, str]:
    convention = Convention.of([subject.program for subject in made])
    kept: dict[tuple[str, ...], Subject] = {}
    for dtypes, subject in zip(convention.dtypes, made):
        if kept.setdefault(dtypes, subject) is not subject:
            subject.notes[:] = ["It is left out, since no input array tells it apart. Choose it with --type."]
    first, made = next(iter(made)), {subject: made[subject] for subject in kept.values()}
    values = made[first] | _described(made) | {"bf16": any(each.get("bf16") for each in made.values())}
    factories = {subject: "_for_" + ("_".join(subject.types.values()) or "one_leading_axis") for subject in made}
    parts = [
        f"def {factories[subject]}():\n"
        + _indented(
            f"{subject.render(f'{subject.kind}.py', **own, part='variant').strip()}\n\nreturn {own['function']}"
        )
        for subject, own in made.items()
    ]
    parts.append("VARIANTS = {\n" + "".join(f"    {key!r}: {factories[s]}(),\n" for key, s in kept.items()) + "}")
    values["choices"] = "; ".join(filter(None, (spelt(subject.types) for subject in made)))
    values |= {"dispatch": _dispatch(convention, first, values), "has_leading": bool(convention.leading)}
    name, cases = values["module"], [_with_two_leading_axes(s.case, convention) for s in made if s.case]
    files = {f"{name}.py": first.render(f"{first.kind}.py", **values, part="generic", variants="\n\n\n".join(parts))}
    if cases:
        files[f"test_{name}.py"] = first.render("test.py", **values, part="generic")
        files[f"{name}.answers.json"] = json.dumps([case.as_data() for case in cases]) + "\n"
    notes = [plain(note) for note in notes_of(subjects)]
    return files | {first.readme: first.render("python.md", **values, part="generic", notes=notes, tested=bool(cases))}


def _described(made: dict[Subject, Values]) -> Values:
    """The inputs and outputs, with the variable's name for a type that follows it."""

    def general(texts: Sequence[str]) -> str:
        words = []
        for options in zip(*(re.split(r"(\w+)", text) for text in texts)):
            names = (name for name in next(iter(made)).types if options == tuple(each.types[name] for each in made))
            words.append(options[0] if len(set(options)) == 1 else next(names, "/".join(options)))
        return "".join(words)

    return {
        side: [(*rows[0][:-1], general([row[-1] for row in rows])) for rows in zip(*(v[side] for v in made.values()))]
        for side in ("inputs", "outputs")
    }


def _indented(code: str) -> str:
    """The kernels' source, which is in strings of many lines, stays as it is."""
    tree = ast.parse(code)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    strings = (node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings)
    inside = {line for node in strings for line in range(node.lineno, node.end_lineno or 0)}
    lines = (line if number in inside or not line else f"    {line}" for number, line in enumerate(code.split("\n")))
    return "\n".join(lines)


def _dispatch(convention: Convention, subject: Subject, values: Values) -> list[str]:
    """The body of the module's function. No parameter's name starts with an underscore."""
    names = {one.name: name for one, (name, _) in zip(subject.program.inputs, values["inputs"])}

    def listed(inputs: Sequence[str]) -> str:
        return f"{tuple(inputs)!r}, {as_tuple(names[name] for name in inputs)}"

    lines = [f"_variant = variant_for({listed([name for name, _ in convention.deciding])}, VARIANTS)"]
    if convention.leading:
        trailing = tuple(count + (name in convention.records) for name, count in convention.leading.items())
        lines.append(f"_leading = leading_axes({listed(list(convention.leading))}, {trailing})")
    passed = [
        f"flatten_leading({name}, _leading)" if key in convention.leading else name for key, name in names.items()
    ]
    passed += ["device=device"] * (subject.kind == "torch" and not values["operators"][0].tensors)
    lines.append(f"_outputs = _variant({', '.join(passed)})")
    results = []
    for number, (key, _, _) in enumerate(values["outputs"]):
        result = f"_outputs[{number}]" if len(values["outputs"]) > 1 else "_outputs"
        if key in convention.restored and key in convention.owned:
            result = f"write_back({names[key]}, {result})"
        elif key in convention.restored:
            result = f"restore_leading({result}, _leading, {convention.restored[key]})"
        results.append(result)
    return [*lines, f"return {', '.join(results)}"]


def _with_two_leading_axes(case: Case, convention: Convention) -> Case:
    """So that the self-test goes through the flattening too."""

    def split(side: dict[str, Any], axes: dict[str, tuple[int, ...]]) -> dict[str, Any]:
        def shape(name: str, sizes: Sequence[int]) -> list[int]:
            halves = ((1, n) if n % 2 else (2, n // 2) for n in sizes)
            pairs = (pair if axis in axes.get(name, ()) else (sizes[axis],) for axis, pair in enumerate(halves))
            return [size for pair in pairs for size in pair]

        return {name: [one | {"shape": shape(name, one["shape"])} for one in fields] for name, fields in side.items()}

    inputs = split(case.inputs, dict.fromkeys(convention.leading, (0,)))
    outputs, weights = (split(side, convention.restored) for side in (case.outputs, case.weights))
    gradients = split(case.gradients, dict.fromkeys(convention.leading, (0,)))
    return replace(case, inputs=inputs, outputs=outputs, weights=weights, gradients=gradients)
