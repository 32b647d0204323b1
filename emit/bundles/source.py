"""The `source` bundle: the kernels' text, and the plan as data for a host of the user's own."""

import json
from collections.abc import Mapping
from typing import Any

from ikun.emit.bundles.subject import Subject, described, plain
from ikun.lowering.plan import Plan, Record, Step
from ikun.model.ir import size_expr
from ikun.model.ir.scalars import Scalar


def files(subject: Subject) -> dict[str, str]:
    metal = subject.if_it_can("metal")
    versions = {"cu": subject.if_it_can("cuda", must=not metal), "metal": metal}
    made = {}
    for suffix, compiled in versions.items():
        if compiled:
            plan = compiled.plan
            made[f"{subject.name}.{suffix}"] = compiled.source
            made[f"{subject.name}.{compiled.target}.json"] = plan_json(plan)
    if subject.case:
        made[f"{subject.name}.answers.json"] = subject.case.as_json()
    arguments = [("input", plain(one.name), described(one)) for one in plan.signature.inputs]
    arguments += [("output", plain(one.name), described(one)) for one, _ in plan.outputs]
    notes = [plain(note) for note in subject.notes]
    return made | {subject.readme: subject.render("source.md", files=list(made), arguments=arguments, notes=notes)}


def plan_json(plan: Plan) -> str:
    """With one line for each item of the plan's lists."""
    lines = ['"format": "ikun-plan"', '"version": 1']
    for key, value in _data(plan).items():
        if isinstance(value, list) and value:
            lines.append(f'"{key}": [\n  ' + ",\n  ".join(map(json.dumps, value)) + "\n ]")
        else:
            lines.append(f'"{key}": {json.dumps(value)}')
    return "{\n " + ",\n ".join(lines) + "\n}\n"


def _data(value: Any) -> Any:
    match value:
        case Scalar():
            return value.name
        case size_expr.Variable():
            return {"variable": value.name}
        case size_expr.Aligned():
            return {"aligned": value.buffer}
        case size_expr.Call():
            return [value.operation, *map(_data, value.args)]
        case Record():
            fields = zip(value.fields, value.offsets)
            return {
                "bytes": value.bytes,
                "fields": [{"name": n, "dtype": t.name, "offset": at} for (n, t), at in fields],
            }
        case Plan():
            return _fields(value) | {"buffers": [_data(buffer) for buffer in value.buffers.values()]}
        case bytes():
            return value.hex()
        case frozenset():
            return sorted(value)
        case tuple() if not hasattr(value, "_asdict"):
            return [_data(item) for item in value]
        case str() | int() | None:
            return value
    return ({"step": type(value).__name__.lower()} if isinstance(value, Step) else {}) | _fields(value)


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, Mapping):
        return {key: _data(item) for key, item in value.items()}
    return {key: _data(getattr(value, key)) for key in value.__match_args__}  # a dataclass or a named tuple
