"""The JSON Schema of a graph file, from the tables of kinds and operators."""

from typing import Any

from ikun.model.document.file import FORMAT, MAX_NODES, VERSION
from ikun.model.document.node_checks import MAX_COUNT
from ikun.model.language.kinds import GRAPH_KEYS, KINDS, NODE_KEYS, Form, Kind, Setting
from ikun.model.operators import OPERATORS

Json = dict[str, Any]
_NAME: Json = {"type": "string", "minLength": 1}
_FORMS: dict[Form, Json] = {
    Form.INTEGER: {"type": "integer"},
    Form.COUNT: {"type": "integer", "minimum": 1, "maximum": MAX_COUNT},
    Form.FLOAT: {"anyOf": [{"type": "number"}, {"enum": ["inf", "-inf", "nan"]}]},
    Form.BOOLEAN: {"type": "boolean"},
    Form.TEXT: {"type": "string"},
    Form.FORMULA: {"type": "string"},
    Form.TYPE: {"type": "string"},
    Form.NAME: _NAME,
    Form.NAMES: {"type": "array", "items": _NAME, "uniqueItems": True},
    Form.OPERATOR: {"enum": sorted(OPERATORS)},
}
_WIRE, _WIRES = {"$ref": "#/$defs/wire"}, {"$ref": "#/$defs/wires"}


def _described(keys: dict[str, str]) -> Json:
    return {key: {"description": text} for key, text in keys.items()}


def _setting(setting: Setting) -> Json:
    form = _FORMS.get(setting.form) or {"enum": list(setting.choices)}
    form = {"anyOf": [form, {"type": "null"}]} if setting.optional else form
    return {**({"description": setting.help} if setting.help else {}), **form}


def _kind(kind: Kind) -> Json:
    ports = {port.name: _WIRES if port.many else _WIRE for port in kind.ports}
    inputs = {"properties": ports, "additionalProperties": _WIRE if kind.name == "Formula" else False}
    return {
        "if": {"properties": {"kind": {"const": kind.name}}},
        "then": {
            "description": kind.help,
            "properties": {**{setting.name: _setting(setting) for setting in kind.settings}, "inputs": inputs},
            "required": [setting.name for setting in kind.settings if not setting.optional],
        },
    }


def schema() -> Json:
    node = {
        "type": "object",
        "required": ["id", "kind"],
        "properties": {
            "id": {"type": "string"},
            "kind": {"enum": list(KINDS)},
            "inputs": {"type": "object"},
            **_described(NODE_KEYS),
        },
        "allOf": [_kind(kind) for kind in KINDS.values()],
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "IKun graph",
        "type": "object",
        "required": ["format", "version", "nodes"],
        "properties": {
            "format": {"const": FORMAT},
            "version": {"const": VERSION},
            "nodes": {"type": "array", "maxItems": MAX_NODES, "items": {"$ref": "#/$defs/node"}},
            **_described(GRAPH_KEYS),
            "types": {
                "description": GRAPH_KEYS["types"],
                "type": "object",
                "additionalProperties": {"type": "array", "minItems": 1, "items": {"type": "string"}},
            },
        },
        "$defs": {
            "wire": {"description": "A node's id, or null.", "type": ["string", "null"]},
            "wires": {"type": ["array", "null"], "items": _WIRE},
            "node": node,
        },
    }
