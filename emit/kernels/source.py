"""A whole source file: the launch contract, the definitions that the kernels need, and the kernels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from ikun.emit.c import msvc
from ikun.emit.c.dialect import CPU, DIALECTS, Dialect
from ikun.emit.c.helpers import Helpers, words
from ikun.emit.c.printer import INDENT, Line, Printer, comment
from ikun.emit.c.scope import Structs
from ikun.emit.kernels.body import Unit
from ikun.emit.kernels.contract import errors, header, launches
from ikun.emit.kernels.foreign import ForeignCode
from ikun.emit.kernels.functions import functions
from ikun.emit.kernels.memory import pointer_type
from ikun.emit.kernels.routines import Routines
from ikun.lowering.kernel.ir import Kernel, Module
from ikun.lowering.plan import Plan

BLANK = Line("")


@dataclass
class Text:
    """Lines, and those that each entry point and each kernel takes up."""

    lines: list[Line] = field(default_factory=list)
    entries: dict[str, range] = field(default_factory=dict)
    kernels: dict[str, range] = field(default_factory=dict)
    host: range = range(0)

    def paragraph(self, lines: Iterable[Line]) -> range:
        added = list(lines)
        if added and self.lines:
            self.lines.append(BLANK)
        self.lines += added
        return range(len(self.lines) - len(added), len(self.lines))

    def append(self, other: "Text") -> None:
        start = self.paragraph(other.lines).start
        for own, theirs in ((self.entries, other.entries), (self.kernels, other.kernels)):
            own.update({name: range(start + span.start, start + span.stop) for name, span in theirs.items()})


def source(module: Module, plan: Plan | None, target: str) -> Text:
    dialect = DIALECTS[target]
    on_host = [kernel for kernel in module.kernels if kernel.place == "host" and dialect is not CPU]
    text = Text()
    text.paragraph(part for line in header(module.name, plan, dialect) for part in comment(line.text, "", line.origins))
    guarded = bool(on_host) and dialect.slots  # a C++ compiler cannot read Metal
    text.paragraph(_plain("#ifdef __METAL_VERSION__") * guarded)
    text.append(_unit([kernel for kernel in module.kernels if kernel not in on_host], dialect, plan))
    text.paragraph(_plain("#endif") * guarded)
    if on_host:
        opening = ["// The kernels that run on the host, as C++17.", f"#if {dialect.host_condition}"]
        text.paragraph(_plain("\n".join([*opening, *dialect.host_preamble])))
        start = len(text.lines)
        text.append(_unit(on_host, CPU, plan, "on_host"))
        text.host = range(start + 1, len(text.lines))
        text.paragraph(_plain("#endif"))
    return text


def _plain(text: str, origins: frozenset[str] = frozenset()) -> list[Line]:
    return [Line(line, origins) for line in text.split("\n")] if text else []


def _unit(kernels: Sequence[Kernel], dialect: Dialect, plan: Plan | None, namespace: str = "") -> Text:
    helpers, structs, printer = Helpers(dialect), Structs(), Printer(dialect)
    foreign = ForeignCode(kernels, dialect, helpers)
    helpers.packs_words = all(
        pointer_type(op.operands[0]).element.bytes % 4 == 0
        for kernel in kernels
        for op in kernel.body.walk()
        if op.name in ("load_pack", "store_pack")
    )
    helpers.avoids_templates = dialect is not CPU and all(len(kernel.entries) == 1 for kernel in kernels)
    unit = Unit(dialect, helpers, structs, foreign, Routines(kernels, dialect), errors(plan))
    contracts = launches(plan, dialect)
    declared = 0
    code = Text()
    users: dict[object, list[list[str]]] = {}
    for kernel in kernels:
        users.setdefault(kernel.info, []).append(kernel.name.split("_"))
    for kernel in kernels:
        if kernel.info and (sharing := users.pop(kernel.info, None)):
            common = takewhile(lambda parts: len(set(parts)) == 1, zip(*sharing))
            structs.name(kernel.info, "_".join(parts[0] for parts in common) or kernel.name)
        made = functions(kernel, unit)
        for record in list(structs.names)[declared:]:
            fields = (
                f"{INDENT}{dialect.types[dtype.name]} {structs.field(record, name)};" for name, dtype in record.fields
            )
            code.paragraph(_plain("\n".join([f"struct {structs.name(record)} {{", *fields, "};"])))
        declared = len(structs.names)
        for routine in unit.routines.take_definitions():
            code.paragraph(routine)
        spans: list[range] = []
        for entry, function in made:
            remarks = [kernel.comment] * (not spans) + ([contracts.get(entry.name, entry.comment)] if entry else [])
            above = [line for remark in remarks if remark for line in comment(remark, origins=kernel.origins)]
            spans.append(code.paragraph(above + printer.lines([function])))
            if entry:
                code.entries[entry.name] = spans[-1]
        code.kernels[kernel.name] = range(spans[0].start, spans[-1].stop)

    mentions = "\n".join([*(line.text for line in code.lines), foreign.needs])
    needed = helpers.definitions(mentions)
    text = Text()
    text.paragraph(_plain("\n".join(dialect.preamble)))
    text.paragraph(_plain("\n".join([each for each in needed if each.startswith("#include")] + foreign.includes)))
    if dialect is CPU:
        text.paragraph(_plain(msvc.stand_ins(words("\n".join([*needed, mentions])))))
    text.paragraph(_plain(f"namespace {namespace} {{") * bool(namespace))
    text.paragraph(_plain("\n".join(each for each in needed if each.startswith("using"))))
    for definition in sorted(needed, key=lambda text: not text.startswith(("#", "constexpr"))):
        if not definition.startswith(("#include", "using")):
            text.paragraph(_plain(definition))
    for definition, origins in foreign.definitions:
        text.paragraph(_plain(definition, origins))
    text.append(code)
    text.paragraph(_plain(f"}}  // namespace {namespace}") * bool(namespace))
    return text
