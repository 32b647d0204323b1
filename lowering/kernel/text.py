"""Kernel IR as text, which `parse` reads back.

    module "scale"
    record "Info" {"n": i64}
    kernel scale device info "Info" "Doubles x." {
      entry scale i32 256 {"WIDTH": 4} "Any size."
      (%x: device const f32*, %y: device f32*) {
        %i: small = thread_index [0]
        %item: f32 = load %x, %i
        %1: f32 = add %item, %item  from ["twice"]
        store %y, %i, %1
      }
    }

Attributes, origins and texts are JSON. A value is `%` and its name, if it has one, and a number where that is needed.
"""

import json
import re
from collections import Counter
from typing import NamedTuple

from ikun.lowering.kernel.ir import Kernel, Module, Op, Pointer, Region, Value
from ikun.lowering.plan import Record
from ikun.model.ir.scalars import Scalar


class Line(NamedTuple):
    text: str
    origins: frozenset[str] = frozenset()


class Writer:
    """Two steps that one writer shows give a value one spelling, so their diff holds only what changed."""

    def __init__(self, origins: bool = False) -> None:
        self.origins = origins
        self._spellings: dict[Value, str] = {}
        self._counts: Counter[str] = Counter()

    def module(self, module: Module) -> list[Line]:
        lines = [Line(f"module {_json(module.name)}")]
        lines += [Line(f"foreign {_json(foreign)}", frozenset([foreign.node])) for foreign in module.foreign]
        for record in records(module):
            fields = ", ".join(f"{_json(name)}: {dtype}" for name, dtype in record.fields)
            lines.append(Line(f"record {_json(record.name)} {{{fields}}}"))
        return lines + [line for kernel in module.kernels for line in self.kernel(kernel)]

    def kernel(self, kernel: Kernel) -> list[Line]:
        info = f" info {_json(kernel.info.name)}" if kernel.info else ""
        head = f"kernel {kernel.name} {kernel.place}{info} {_json(kernel.comment)}{self._from(kernel.origins)} {{"
        lines = [Line(head, kernel.origins)]
        for entry in kernel.entries:
            rest = f"{_json(dict(entry.constants))} {_json(entry.comment)}"
            rest += f" blocks {entry.blocks}" if entry.blocks else ""
            lines.append(Line(f"  entry {entry.name} {entry.index} {entry.threads} {rest}"))
        lines.append(Line(f"  {self._opening(kernel.body)}"))
        return [*lines, *self._inside(kernel.body, "    ", kernel.origins), Line("  }"), Line("}")]

    def op(self, op: Op, indent: str = "") -> list[Line]:
        text = indent + (f"{self._typed(op.results)} = " if op.results else "") + op.name
        if op.attr is not None:
            text += f" [{_json(op.attr)}]"
        if op.operands:
            text += " " + ", ".join(map(self.value, op.operands))
        text += self._from(op.origins)
        lines = []
        for region in op.regions:
            lines.append(Line(f"{text} {self._opening(region)}", op.origins))
            lines += self._inside(region, f"{indent}  ", op.origins)
            text = f"{indent}}}"
        return [*lines, Line(text, op.origins)]

    def value(self, value: Value) -> str:
        if value not in self._spellings:
            name = value.name
            self._counts[name] += 1
            count = self._counts[name]
            plain = name if re.fullmatch(r"[A-Za-z_]\w*", name) else _json(name)
            self._spellings[value] = f"%{count}" if not name else f"%{plain}" if count == 1 else f"%{plain}.{count}"
        return self._spellings[value]

    def _opening(self, region: Region) -> str:
        return f"({self._typed(region.arguments)}) {{" if region.arguments else "{"

    def _inside(self, region: Region, indent: str, origins: frozenset[str]) -> list[Line]:
        lines = [line for op in region.ops for line in self.op(op, indent)]
        if region.yields:
            lines.append(Line(f"{indent}yield {', '.join(map(self.value, region.yields))}", origins))
        return lines

    def _typed(self, values: tuple[Value, ...] | list[Value]) -> str:
        return ", ".join(f"{self.value(value)}: {_type(value.type)}" for value in values)

    def _from(self, origins: frozenset[str]) -> str:
        return f"  from {_json(sorted(origins))}" if origins and self.origins else ""


def show(subject: Module | Kernel | Op, origins: bool = False) -> str:
    writer = Writer(origins)
    if isinstance(subject, Op):
        lines = writer.op(subject)
    else:
        lines = writer.module(subject) if isinstance(subject, Module) else writer.kernel(subject)
    return "\n".join(line.text for line in lines)


def records(module: Module) -> list[Record]:
    """Every struct that `module` mentions."""
    found: dict[Record, None] = {}
    for kernel in module.kernels:
        for value in (*kernel.body.arguments, *(result for op in kernel.body.walk() for result in op.results)):
            if isinstance(value.type, Pointer) and isinstance(value.type.element, Record):
                found[value.type.element] = None
        if kernel.info:
            found[kernel.info] = None
    return list(found)


def _type(subject: Scalar | Pointer) -> str:
    if isinstance(subject, Scalar):
        return subject.name
    element = subject.element.name if isinstance(subject.element, Scalar) else _json(subject.element.name)
    return f"{subject.space} {'' if subject.writable else 'const '}{element}*"


def _json(value: object) -> str:
    # A line break of any kind inside a text would shift the lines that follow.
    text = json.dumps(value, ensure_ascii=False)
    return text if text.isprintable() else json.dumps(value)
