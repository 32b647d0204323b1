"""Checks one node against its kind: its settings, its keys and its ports."""

import math
import re
from itertools import islice
from typing import Any

from ikun.model.document.graph import Node
from ikun.model.errors import GraphError, Severity, did_you_mean
from ikun.model.language.build_context import Refusal, Respell
from ikun.model.language.kinds import KINDS, NODE_KEYS, Form, Kind, Setting
from ikun.model.language.spellings import RENAMED, instead, is_foreign
from ikun.model.language.types import TypeBindings, parse_type
from ikun.model.operators import OPERATORS

_WANTED = {
    Form.INTEGER: "a whole number",
    Form.COUNT: "a whole number from 1 to 65,536",
    Form.FLOAT: 'a number, "inf", "-inf" or "nan"',
    Form.BOOLEAN: "true or false",
    Form.TEXT: "text",
    Form.FORMULA: "text",
    Form.NAME: "a name",
    Form.OPERATOR: "an operator's name",
    Form.NAMES: "a list of different names",
    Form.TYPE: 'a type, such as "f32[n]"',
}
MAX_COUNT = 1 << 16
MOST_STRAYS = 8  # of the unknown keys or ports in one place that get a warning each
_NOT_IN_NAMES = re.compile("[\0\ud800-\udfff]")  # JSON can hold half a surrogate pair, and no other file can


def unknown(what: str, word: str, key: str, candidates: Any, severity: Severity = Severity.ERROR) -> Refusal:
    """A misspelt `word`, with a suggestion that sets the node's `key` if there is one."""
    near, advice = RENAMED.get(word), None
    if near not in candidates:
        near = did_you_mean(word, candidates)
        if "add" in candidates and is_foreign(word) and (near is None or near in OPERATORS):
            near, advice = None, instead(word)  # among the operators: `sinc` is no slip for `sin`
    remedies = [Respell(key, word, near)] if near and key else []
    return Refusal(f"{what} '{word:.60}'", f"Did you mean '{near}'?" if near else advice, *remedies, severity=severity)


def read_settings(node: Node, variables: TypeBindings = ()) -> tuple[dict[str, Any], list[Refusal]]:
    """The node's settings as the elaborator wants them, and all that is wrong with the node by itself."""
    kind = KINDS.get(node.kind)
    if kind is None:
        return {}, [unknown("unknown kind", node.kind, "kind", KINDS)]
    settings, findings = {}, []
    for setting in kind.settings:
        try:
            settings[setting.name] = _read(setting, node.data.get(setting.name), variables)
        except Refusal as refusal:
            findings.append(refusal)
    unknown_keys = (key for key in node.data if key not in settings and key not in NODE_KEYS and not kind.setting(key))
    for key in islice(unknown_keys, MOST_STRAYS):
        known = [*(setting.name for setting in kind.settings), *NODE_KEYS]
        findings.append(unknown("the file keeps, but nothing uses, the unknown key", key, "", known, Severity.WARNING))
    if node.kind != "Formula":
        findings += _port_findings(node, kind)
    return settings, findings


def _port_findings(node: Node, kind: Kind) -> list[Refusal]:
    findings: list[Refusal] = []
    for name, wired in node.inputs.items():
        port = kind.port(name)
        if port is None and len(findings) < MOST_STRAYS:
            known = [port.name for port in kind.ports]
            findings.append(unknown("nothing reads the unknown port", name, "", known, Severity.WARNING))
        elif port and not port.many and isinstance(wired, tuple) and len(wired) > 1:
            findings.append(Refusal(f"port '{name}' takes one wire, but has {len(wired)}", port=name))
    return findings


def _is_name(value: object) -> bool:
    return isinstance(value, str) and value != "" and not _NOT_IN_NAMES.search(value)


def _read(setting: Setting, value: Any, variables: TypeBindings) -> Any:
    if value is None:
        if setting.optional:
            return setting.default
        wanted = _WANTED.get(setting.form) or f"one of {', '.join(setting.choices)}"
        raise Refusal(f"the setting '{setting.name}' is missing", f"Give it {wanted}.")
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    match setting.form:
        case Form.INTEGER | Form.COUNT if is_number and (isinstance(value, int) or value.is_integer()):
            if setting.form is Form.INTEGER or 1 <= value <= MAX_COUNT:
                return int(value)
        case Form.FLOAT if (is_number and not math.inf > abs(value) >= 1 << 1023) or isinstance(value, float):
            return float(value)
        case Form.FLOAT if isinstance(value, str) and value.lower() in ("inf", "+inf", "-inf", "nan"):
            return float(value)
        case Form.BOOLEAN if isinstance(value, bool):
            return value
        case Form.TEXT | Form.FORMULA if isinstance(value, str):
            return value
        case Form.NAME if _is_name(value):
            return value
        case Form.NAMES if isinstance(value, list | tuple) and all(map(_is_name, value)):
            if len(set(value)) == len(value):
                return tuple(value)
        case Form.OPERATOR if isinstance(value, str):
            if value not in OPERATORS:
                raise unknown("unknown operator", value, setting.name, OPERATORS)
            return value
        case Form.CHOICE:
            if value in setting.choices:
                return value
            refusal = unknown(f"'{setting.name}' cannot be", str(value), setting.name, setting.choices)
            refusal.mend = refusal.mend or f"It is one of {', '.join(setting.choices)}."
            raise refusal
        case Form.TYPE if isinstance(value, str):
            try:
                return None if setting.optional and not value.strip() else parse_type(value, variables)
            except GraphError as error:
                raise Refusal(str(error)) from None
    raise Refusal(f"the setting '{setting.name}' must be {_WANTED[setting.form]}, but is {value!r:.60}")
