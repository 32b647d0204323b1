"""Links a graph into terms: formulas expanded, imports followed, bypassed nodes left out, free names known."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from ikun.model.document.graph import Graph, Node
from ikun.model.document.node_checks import read_settings, unknown
from ikun.model.document.type_variables import picked
from ikun.model.elaborate.imports import find_file, read_library
from ikun.model.errors import Severity
from ikun.model.formula import FREE, MAX_LENGTH, PRIVATE, Formula, FormulaError, Part, parse
from ikun.model.ir.trampoline import Deep, run
from ikun.model.language import standard
from ikun.model.language.build_context import Refusal
from ikun.model.language.kinds import KINDS
from ikun.model.language.spellings import ALONG_LAST_AXIS, TAKE_DTYPE, TAKE_SEQUENCE, WITHOUT_EFFECT
from ikun.model.language.types import TypeBindings
from ikun.model.operators import OPERATORS

MAX_WORDS = 500_000
MAX_DEPENDENCIES = 5_000_000  # of a term on a parameter or a Reg
_WIRES_IN_A_VISIT = 8
_NO_NAMES: frozenset[Any] = frozenset()
# The parser treats these names specially, unless the graph has its own by that name.
_READ_SPECIALLY = {"np", "float", *ALONG_LAST_AXIS, *TAKE_DTYPE, *TAKE_SEQUENCE, *WITHOUT_EFFECT}
_LEAVES = {"Symbol", "Constant", "FloatConstant", "BooleanConstant", "StringConstant"}


@dataclass(slots=True, eq=False, repr=False)  # a repr would unfold the DAG
class Term:
    """A node of a graph, or one that a Formula stands for."""

    kind: str
    data: Mapping[str, Any]
    inputs: dict[str, tuple[Term | None, ...]]
    node: Node
    unit: LinkedFile
    findings: list[Refusal]
    label: str = ""
    part: Part | None = None  # of the Formula
    free: frozenset[Any] = _NO_NAMES  # the parameter names and the loops' Regs that its value depends on
    origins: frozenset[str] = _NO_NAMES
    scatters: bool = False  # whether there is a StateUpdate upstream
    weight: int = 1  # what a visit counts for: more than 1 if it has many wires

    def children(self) -> Iterator[Term]:
        return (child for wired in self.inputs.values() for child in wired if child is not None)

    def child(self, port: str) -> Term | None:
        wired = self.inputs.get(port)
        return wired[0] if wired else None


@dataclass(eq=False)
class LinkedFile:
    """One file. `module` is empty for the user's own graph."""

    graph: Graph
    module: str
    nodes: dict[str, Node] = field(init=False)
    terms: dict[str, Term | None] = field(default_factory=dict)  # None: bypassed, with nothing to hand on
    params: set[str] = field(init=False)
    type_variables: TypeBindings = field(init=False)  # another file's are never bound, as no call chooses them
    modules: dict[str, list[Node]] = field(init=False)
    _definitions: dict[str | None, dict[str, list[Node]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.type_variables = () if self.module else picked(self.graph)
        self.nodes = {node.id: node for node in self.graph.nodes()}
        _check_words(self.nodes.values())
        self.params, self.modules = set(), {}
        for node in self.nodes.values():
            if node.kind == "Lambda" and isinstance(params := node.data.get("params"), list | tuple):
                self.params.update(name for name in params if isinstance(name, str))
            elif node.kind == "Module":
                self.modules.setdefault(str(node.data.get("name")), []).append(node)

    @cached_property
    def names(self) -> set[str]:
        """The parameters, the Symbols' names and the words of their types."""
        symbols = [node.data for node in self.nodes.values() if node.kind == "Symbol"]
        words = (word for data in symbols for word in re.split(r"[\s\[\](),+*/-]+", str(data.get("type"))))
        return {*self.params, *(str(data.get("name")) for data in symbols), *words}

    def may_bind(self, name: str, ports: Container[str]) -> bool:
        """Whether a Formula with those wired ports may mean a function or a record of the graph's own by that name."""
        return name in ports or name in self.params or (name == "np" and self._has_record_named_np)

    @cached_property
    def _has_record_named_np(self) -> bool:
        symbols = (node.data for node in self.nodes.values() if node.kind == "Symbol")
        return any(data.get("name") == "np" and "{" in str(data.get("type")) for data in symbols)

    def exports(self) -> list[Node]:
        """Those outside all Modules."""
        listed = {id for named in self.modules.values() for module in named for id in module.sources("items")}
        return self._exports_among(id for id in self.nodes if id not in listed)

    def definitions(self, module: str | None) -> dict[str, list[Node]]:
        """By name: the Exports of the Modules so named, or for None those that another file can import."""
        if module not in self._definitions:
            holders = chain(*self.modules.values()) if module is None else self.modules[module]
            listed = self._exports_among(
                dict.fromkeys(id for each in holders for id in each.sources("items") if id is not None)
            )
            self._definitions[module] = _by_name(listed) | (_by_name(self.exports()) if module is None else {})
        return self._definitions[module]

    def _exports_among(self, ids: Iterable[str]) -> list[Node]:
        return [node for id in ids if (node := self.nodes[id]).kind == "Export" and node.data.get("bypass") is not True]


def _by_name(exports: Iterable[Node]) -> dict[str, list[Node]]:
    found: dict[str, list[Node]] = {}
    for export in exports:
        found.setdefault(str(export.data.get("name")), []).append(export)
    return found


def _check_words(nodes: Collection[Node]) -> None:
    """Bounds what a file's formulas and types expand to, before any time goes into parsing them."""
    texts = [node.data.get("text") for node in nodes if node.kind == "Formula"]
    texts += {written for node in nodes if isinstance(written := node.data.get("type"), str)}
    whole = " ".join(text for text in texts if isinstance(text, str) and len(text) <= MAX_LENGTH)
    if len(whole) > MAX_WORDS and next(islice(re.finditer(r"\w+|\S", whole), MAX_WORDS, None), None):
        raise Refusal(f"the file's formulas and types have more than the limit of {MAX_WORDS:,} words and signs")


def updates(body: Term | None) -> Iterator[Term | None]:
    """The items of a Repeat's body, through any Seqs."""
    pending, seen = [body], set()
    while pending:
        term = pending.pop()
        if term is not None and term.kind == "Seq" and term not in seen:
            seen.add(term)
            pending += term.inputs["items"][::-1]
        else:
            yield term


def updated_regs(repeat: Term) -> list[Term]:
    targets = (item.child("target") for item in updates(repeat.child("body")) if item and item.kind == "StateUpdate")
    return [target for target in targets if target and target.kind == "Reg"]


class Linker:
    def __init__(self, graph: Graph) -> None:
        self.root = LinkedFile(graph, "")
        self.terms: list[Term] = []  # each after its inputs
        self._files: dict[Path, LinkedFile] = {}
        self._open: set[tuple[LinkedFile, str]] = set()
        for id in self.root.nodes:
            if id not in self.root.terms:
                run(self._link(self.root, id))
        self.standard = self._standard_functions()
        self._find_free_names()

    def _standard_functions(self) -> dict[str, Term | None]:
        """The functions of `std` that a Symbol may turn out to stand for."""
        names = {term.data.get("name") for term in self.terms if term.kind == "Symbol" and not term.data.get("type")}
        wanted = [name for name in standard.standard_functions() if name in names]
        if not wanted:
            return {}
        unit = self._file(standard.PATH, standard.MODULE)
        ids = {name: unit.definitions(None)[name][0].id for name in wanted}
        return {name: unit.terms[id] if id in unit.terms else run(self._link(unit, id)) for name, id in ids.items()}

    def _file(self, path: Path, module: str) -> LinkedFile:
        if path not in self._files:
            self._files[path] = LinkedFile(read_library(path), module)
        return self._files[path]

    def reached(self, roots: Iterable[Term], stops: Container[Term | None] = ()) -> set[Term]:
        """The roots and all that is upstream of them, but for what is only behind one of `stops`."""
        reached = set(roots)
        for term in reversed(self.terms):
            if term in reached and term not in stops:
                reached.update(term.children())
        return reached

    def _link(self, unit: LinkedFile, id: str) -> Deep[Term | None]:
        node, linked = unit.nodes[id], unit.terms
        self._open.add((unit, id))
        inputs: dict[str, tuple[Term | None, ...]] = {}
        cyclic = False
        for port in node.inputs:
            sources = node.sources(port)
            for source in sources:
                if (unit, source) in self._open:  # reached again through an Import
                    cyclic = True
                elif source is not None and source not in linked:
                    yield self._link(unit, source)
            inputs[port] = tuple(None if source is None else linked.get(source) for source in sources)
        settings, findings = read_settings(node, unit.type_variables)
        if cyclic:
            findings.append(_import_cycle())
        term: Term | None
        if node.data.get("bypass") is True and node.kind in KINDS:
            through = KINDS[node.kind].through or next((p.name for p in node.ports if node.kind == "Formula"), "")
            term = next(iter(inputs.get(through, ())), None)
        elif node.kind == "Formula" and "text" in settings:
            term = self._formula(unit, node, settings["text"], inputs, findings)
        else:
            ports = KINDS[node.kind].ports if node.kind in KINDS else ()
            inputs = {port.name: inputs.get(port.name, ()) for port in ports}
            if node.kind == "Import" and len(settings) == 2:
                try:
                    inputs["body"] = ((yield from self._import(unit, settings["module"], settings["symbol"])),)
                except Refusal as refusal:
                    findings.append(refusal)
            elif node.kind == "TypeConstraint" and "type" in settings:
                names = settings["type"].size_names()
                inputs["sizes"] = tuple(self._add("Size", {"name": name}, {}, node, unit, []) for name in names)
            term = self._add(node.kind, settings, inputs, node, unit, findings)
        if term and not term.label and isinstance(label := node.data.get("label"), str):
            term.label = label
        self._open.remove((unit, id))
        linked[id] = term
        return term

    def _add(self, *fields: Any) -> Term:
        term = Term(*fields)
        self.terms.append(term)
        return term

    def _formula(
        self,
        unit: LinkedFile,
        node: Node,
        text: str,
        wired: dict[str, tuple[Term | None, ...]],
        findings: list[Refusal],
    ) -> Term:
        ports = {name: terms[0] for name, terms in wired.items() if terms and terms[0] is not None}
        try:
            formula = parse(text)
            if own := frozenset(name for name in formula.free & _READ_SPECIALLY if unit.may_bind(name, ports)):
                formula = parse(text, own)
        except FormulaError as error:
            return self._add(
                "Formula", {}, wired, node, unit, [*findings, Refusal(error.message, error.mend, span=error.span)]
            )
        spelt = {name: _as_declared(name, ports, unit) for name in formula.free if not name.isascii()}
        for name in ports:
            if name not in formula.free and name not in spelt.values():
                message = f"port '{name}' has a wire, but the text does not use that name"
                findings.append(Refusal(message, "Use it, or remove the wire.", port=name, severity=Severity.WARNING))
            elif len(wired[name]) > 1:
                findings.append(Refusal(f"port '{name}' takes one wire, but has {len(wired[name])}", port=name))
        for name, term in ports.items():
            if term.kind == "Reg" and not term.label:  # what a formula calls it is the user's name for it too
                term.label = name
        root = self._parts(unit, node, formula, ports, spelt)
        return self._add("Wire", {}, {"body": (root,)}, node, unit, findings) if findings else root

    def _parts(
        self, unit: LinkedFile, node: Node, formula: Formula, ports: Mapping[str, Term], spelt: Mapping[str, str]
    ) -> Term:
        made: list[Term | None] = []
        for place, part in enumerate(formula.parts):
            kind, data, sources, *_ = part
            if kind == FREE:
                name = spelt.get(data["name"], data["name"])
                is_operator = data["called"] and name in OPERATORS and name not in unit.params
                if name in ports or is_operator:
                    made.append(ports.get(name))  # None: the call below becomes the operator
                    continue
                kind, data = "Symbol", {**data, "name": name}
            inputs = {
                port: tuple(None if i is None else made[i] for i in at) if isinstance(at, tuple) else (made[at],)
                for port, at in sources.items()
            }
            if kind == "Apply" and inputs["func"][0] is None:
                kind, data = "Extension", {**data, "name": data["operator"]}
                del inputs["func"]
            made.append(self._add(kind, data, inputs, node, unit, [], formula.labels.get(place, ""), part))
        root = made[formula.root]
        assert root is not None
        return root

    def _import(self, unit: LinkedFile, module: str, symbol: str) -> Deep[Term | None]:
        home = unit
        if module not in unit.modules:
            home = self._file(find_file(unit.graph.path, module, unit.modules), module)
        exports = home.definitions(module if module in unit.modules else None)
        matches = exports.get(symbol)
        if not matches:
            raise unknown(f"module '{module}' has no Export", symbol, "symbol", exports)
        if len(matches) > 1:
            raise Refusal(f"module '{module}' has {len(matches)} Exports named '{symbol}'", "Rename all but one.")
        id = matches[0].id
        if (home, id) in self._open:
            raise _import_cycle()
        return home.terms[id] if id in home.terms else (yield self._link(home, id))

    def _find_free_names(self) -> None:
        carried = {reg for term in self.terms if term.kind == "Repeat" for reg in updated_regs(term)}
        dependencies = 0
        for term in self.terms:
            kind, free, origins = term.kind, _NO_NAMES, [term.node.id]
            term.scatters = kind == "StateUpdate"
            for place, child in enumerate(term.children()):
                term.scatters |= child.scatters
                term.weight = 1 + place // _WIRES_IN_A_VISIT
                if child.free and child.free is not free:
                    free = free | child.free if free else child.free
                    dependencies += len(free)
                    if dependencies > MAX_DEPENDENCIES:
                        raise Refusal(
                            f"the nodes' dependencies on parameters and Regs pass the limit of {MAX_DEPENDENCIES:,}"
                        )
                if child.kind in _LEAVES and child.unit is term.unit:  # they have no IR node of their own
                    origins.append(child.node.id)
            if kind in ("Symbol", "Size") and term.data.get("type") is None:
                name = term.data.get("name", "")
                free = frozenset({name}) if name in term.unit.params or name.endswith(PRIVATE) else free
            elif kind == "Lambda":
                free = free.difference(term.data.get("params", ()))
            elif kind == "Reg" and term in carried:
                free = free | {term}
            elif kind == "Repeat":
                free = free.difference(updated_regs(term))
            term.free = _NO_NAMES if kind == "Import" else free
            term.origins = _NO_NAMES if term.unit.module else frozenset(origins)


def _as_declared(name: str, ports: Iterable[str], unit: LinkedFile) -> str:
    """Python composes a name's accents, so a formula's "é" may stand for a declared "e" with an accent after it."""
    if name in ports or name in unit.names:
        return name
    decomposed = unicodedata.normalize("NFD", name)
    return decomposed if decomposed in ports or decomposed in unit.names else name


def _import_cycle() -> Refusal:
    message = "an import cycle: the definition imports itself, and functions cannot be recursive"
    return Refusal(message, "Use a Repeat for a loop.")
