"""Reads the text form of kernel IR."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from ikun.lowering.kernel.ir import INDEX, SMALL, Entry, Kernel, Module, Op, Pointer, Region, Value
from ikun.lowering.plan import Record
from ikun.model.errors import GraphError
from ikun.model.ir.node import Foreign
from ikun.model.ir.scalars import SCALARS, Scalar

T = TypeVar("T")

_TYPES = SCALARS | {"index": INDEX, "small": SMALL}
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_VALUE = rf"%(?:\d+|(?:[A-Za-z_]\w*|{_STRING})(?:\.\d+)?)"


def parse(text: str) -> Module:
    """The module that `text.show` gave this text for. It is not verified."""
    reader = _Reader(text)
    try:
        return reader.module()
    except RecursionError:
        raise reader.error("less nesting") from None


class _Reader:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self.values: dict[str, Value] = {}
        self.records: dict[str, Record] = {}

    def error(self, wanted: str) -> GraphError:
        line = self.text.count("\n", 0, self.at) + 1
        found = self.text[self.at :].strip().partition("\n")[0][:30]
        return GraphError(f"Kernel IR, line {line}: expected {wanted} at {found!r}.")

    def accept(self, pattern: str, space: str = r"\s*") -> str | None:
        match = re.compile(f"{space}({pattern})").match(self.text, self.at)
        if match:
            self.at = match.end()
        return match and match[1]

    def expect(self, pattern: str, wanted: str = "") -> Any:
        found = self.accept(pattern)
        if found is None:
            raise self.error(wanted or repr(pattern.replace("\\", "")))
        return found

    def json(self, kind: type[T]) -> T:
        self.accept("")
        try:
            value, end = json.JSONDecoder().raw_decode(self.text, self.at)
        except ValueError:
            raise self.error("JSON") from None
        if not isinstance(value, kind):
            raise self.error(f"a JSON {kind.__name__}")
        self.at = end
        return value

    def listed(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def one_of(self, table: Mapping[str, T], name: str, wanted: str) -> T:
        if name not in table:
            raise self.error(f"{wanted}, not {name},")
        return table[name]

    def module(self) -> Module:
        self.expect("module")
        module = Module(self.json(str), [])
        while self.accept(r"\Z") is None:
            word = self.expect("kernel|record|foreign")
            if word == "kernel":
                module.kernels.append(self.kernel())
            elif word == "foreign":
                module.foreign += (self.foreign(),)
            else:
                name = self.json(str)
                self.expect(r"\{")
                self.records[name] = Record(name, tuple(self.listed(self.field)))
                self.expect(r"\}")
        return module

    def strings(self) -> list[str]:
        items = self.json(list)
        if not all(isinstance(item, str) for item in items):
            raise self.error("a list of texts")
        return items

    def foreign(self) -> Foreign:
        parts = self.strings()
        if len(parts) != len(Foreign._fields):
            raise self.error(", ".join(Foreign._fields))
        return Foreign(*parts)

    def field(self) -> tuple[str, Scalar]:
        name = self.json(str)
        self.expect(":")
        return name, self.scalar()

    def scalar(self) -> Scalar:
        return self.one_of(_TYPES, self.expect(r"\w+", "a type"), "a type")

    def record(self) -> Record:
        return self.one_of(self.records, self.json(str), "a declared record")

    def kernel(self) -> Kernel:
        name, place = self.expect(r"\w+", "a name"), self.expect("device|host")
        info = self.record() if self.accept("info") else None
        comment, origins, entries = self.json(str), self.origins(), []
        self.expect(r"\{")
        while self.accept("entry"):
            entry, index, threads = self.expect(r"\w+", "a name"), self.scalar(), self.json(int)
            constants, words = self.json(dict), self.json(str)
            blocks = self.json(int) if self.accept("blocks") else 0
            entries.append(Entry(entry, index, constants, threads, words, blocks))
        body = self.region()
        self.expect(r"\}")
        return Kernel(name, comment, body, info, entries, place, origins)

    def origins(self) -> frozenset[str]:
        return frozenset(self.strings() if self.accept("from", " *") else ())

    def region(self) -> Region:
        region = Region()
        if self.accept(r"\("):
            region.arguments = self.listed(self.definition)
            self.expect(r"\)")
        self.expect(r"\{")
        while not self.accept(r"\}"):
            if self.accept(r"yield\b"):
                region.yields = self.listed(self.use)
            else:
                region.ops.append(self.op())
        return region

    def next_on_line(self, pattern: str) -> bool:
        return self.accept(f"(?={pattern})", " *") is not None

    def op(self) -> Op:
        results = []
        if self.accept("(?=%)") is not None:
            results = self.listed(self.definition)
            self.expect("=")
        op = Op(self.expect(r"\w+", "an op"), results=tuple(results))
        if self.accept(r"\[", " *"):
            op.attr = self.foreign() if op.name == "foreign" else self.json(object)
            self.expect(r"\]")
        if self.next_on_line("%"):
            op.operands = tuple(self.listed(self.use))
        op.origins = self.origins()
        while self.next_on_line("[({]"):
            op.regions += (self.region(),)
        return op

    def use(self) -> Value:
        return self.one_of(self.values, self.expect(_VALUE, "a value"), "a value that is defined")

    def definition(self) -> Value:
        self.expect("(?=%)", "a value")
        start = self.at
        self.at += 1
        name = self.json(str) if self.text.startswith('"', self.at) else self.accept(r"[A-Za-z_]\w*", "") or ""
        self.at = start
        spelling = self.expect(_VALUE, "a value")
        self.expect(":")
        self.values[spelling] = Value(self.type(), name)
        return self.values[spelling]

    def type(self) -> Scalar | Pointer:
        space: Any = self.accept("device|shared|local")
        if space is None:
            return self.scalar()
        writable = not self.accept("const")
        element = self.record() if self.next_on_line('"') else self.scalar()
        self.expect(r"\*")
        return Pointer(element, space, writable)
