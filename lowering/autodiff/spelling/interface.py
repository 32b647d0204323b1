"""Writes the inputs and outputs of a backward graph, and what it copies from the forward one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from keyword import iskeyword
from typing import TypeVar

import networkx as nx
import numpy as np

from ikun.lowering.autodiff.boundary import Boundary
from ikun.lowering.autodiff.spelling.arrays import Speller, holes
from ikun.lowering.autodiff.terms import Array
from ikun.lowering.autodiff.ties import PREFIX
from ikun.model.authoring import GraphWriter, Operand, Step
from ikun.model.document.graph import Node as GraphNode
from ikun.model.ir.node import Node, walk
from ikun.model.ir.polynomial import Polynomial
from ikun.model.ir.primitives import stored_dtype
from ikun.model.ir.program import Argument
from ikun.model.ir.size_expr import LEADING
from ikun.model.language.kinds import NODE_KEYS
from ikun.model.language.types import fields_text, tuple_names
from ikun.model.language.values import size_text

Path = tuple[str, ...]
T = TypeVar("T")


class Interface:
    def __init__(self, boundary: Boundary, writer: GraphWriter) -> None:
        self.boundary, self.forward, self.writer = boundary, boundary.forward, writer
        self._read: list[str] = []

    def _sizes(self, name: str) -> list[Node]:
        fields = self.boundary.readable[name].fields.values()
        return [self.boundary.renamed.get(size, size) for node in fields for size in node.shape]

    def declare(self, needed: Iterable[Node]) -> None:
        """Declares the inputs among the `needed` nodes, and those that give the sizes which nothing else does."""
        pending = [node for node in needed if node.op in ("input", "size") and node.attr]
        self._read = sorted({node.attr[0] for node in pending if node.op == "input"})
        declared = set(self._read)
        pending += [node for name in self._read for node in walk(self._sizes(name))]
        while pending:
            size, givers = pending.pop(), []
            if size.op == "input":
                givers = [size.attr[0]]
            elif size.op == "size" and not any(size in self._sizes(name) for name in declared):
                givers = self._giving(size)[:1] or [n for n in self.boundary.inputs if size in walk(self._sizes(n))]
            pending += [node for name in givers if name not in declared for node in walk(self._sizes(name))]
            declared.update(givers)
        for name in sorted(declared.difference(self._read)):
            self._input(name, keep=True)

    def _giving(self, size: Node) -> list[str]:
        """The inputs that have an axis of just that size."""
        known = [*self._read, *self.boundary.inputs, *(PREFIX + output.name for output in self.boundary.outputs)]
        return [name for name in known if size in self._sizes(name)]

    def size(self, speller: Speller, size: Node) -> Step:
        """By its name, unless it has none or would be found by dividing by another size, which may be 0."""
        products = (atoms for name in self._read for n in self._sizes(name) for atoms in Polynomial.of(n).terms)
        is_factor = any(size in atoms and len(atoms) > 1 for atoms in products)
        for name in self._giving(size)[:1]:
            argument = self.boundary.readable[name]
            place = self._sizes(name).index(size)
            if size.attr == LEADING:
                return speller.phrase("len({})", self._input(name))
            if is_factor and name not in self._read and place < argument.rank:
                return speller.phrase("{}.shape[{}]", self._input(name), place)
        return speller.phrase(size.attr)

    def node(self, id: str) -> GraphNode:
        """A node of the forward graph, with only its settings."""
        node = self.forward.graph[id]
        return replace(node, data={key: value for key, value in node.data.items() if key not in NODE_KEYS})

    def _table(self, table: Node) -> Step:
        """A copy of the Meta that made it, with all that is upstream; or else its numbers."""
        graph, meta, copies = self.forward.graph, self.forward.tables.get(table), dict[str | None, Step]()
        ids = [] if meta is None else nx.topological_sort(graph.dag.subgraph({meta, *nx.ancestors(graph.dag, meta)}))
        for node in map(self.node, ids):
            if node.kind == "Import" or any(None in node.sources(port) for port in node.inputs):
                break
            wires: dict[str, Operand] = {
                port: [copies[id] for id in on] if isinstance(on, tuple) else copies[on]
                for port, on in node.inputs.items() if on
            }  # fmt: skip
            copies[node.id] = self.writer.node(node.kind, node.data, wires, hint=node.id, origins=[node.id])
        if meta in copies:
            return self.writer.formula(f"{table.dtype}({{}})", copies[meta])
        values = np.frombuffer(table.attr.data, stored_dtype(table.dtype)).reshape(table.attr.shape)
        numbers = (values.astype(float) if table.dtype.is_float else values).tolist()
        return self.writer.formula(f"{table.dtype}({{}})", numbers, hint="table")

    def value(self, speller: Speller, node: Node) -> Step:
        """A table, or a field of an input."""
        if node.op == "table":
            return self._table(node)
        name, path = node.attr
        value = self._input(name)
        for field in path:
            is_name = field.isidentifier() and not iskeyword(field)
            value = speller.phrase(f"{{0}}.{field}" if is_name else "member({0}, {1})", value, field)
        is_generic = self.forward.scalar_name(self.boundary.readable[name], path) != node.dtype.name
        return speller.phrase(f"{node.dtype}({{}})", value) if is_generic else value

    def _input(self, name: str, keep: bool = False) -> Step:
        argument = self.boundary.readable[name]
        if name in self.boundary.inputs:
            data = self.forward.graph[argument.node].data
            keys = {"sample": data["sample"]} if "sample" in data else {}
            step = self.writer.input(name, data["type"], keep=keep, **keys)
        else:
            step = self.writer.input(name, self._type(argument, {path: path for path in argument.fields}), keep=keep)
        step.origins.add(argument.node)
        return step

    def _type(self, argument: Argument, paths: Mapping[Path, Path], outer: int = 0) -> str:
        """Of a part of an output. `paths` has each field's whole path by what is left of it."""
        first = next(iter(paths.values()))
        sizes = argument.fields[first].shape[outer : None if () in paths else argument.rank]
        texts = (size_text(self.boundary.renamed.get(size, size), depth=32) for size in sizes)
        axes = f"[{', '.join(texts)}]" * bool(sizes)
        if () in paths:
            return self.forward.scalar_name(argument, first) + axes
        parts = _parts(paths)
        types = [self._type(argument, part, argument.rank) for part in parts.values()]
        return fields_text(tuple(parts), types, tuple(parts) == tuple_names(len(parts))) + axes

    def export(self, speller: Speller, argument: Argument, gradients: Mapping[Path, Array]) -> None:
        """A gradient has its input's type. A field that is no float has zeros."""
        speller.origins = frozenset([argument.node])
        values = {path: speller.whole(term, axes) for path, (axes, term) in gradients.items()}
        for path, node in argument.fields.items():
            if (scalar := self.forward.scalar_name(argument, path)) != node.dtype.name:
                values[path] = speller.formula(f"{scalar}({{}})", values[path])
        value = values.get(())
        if value is None:
            axes, operands = next(iter(gradients.values())).axes[: argument.rank], list[Operand]()
            letters = ", ".join(speller.letters(len(axes)))

            def text(fields: Mapping[Path, Operand]) -> str:
                if () in fields:
                    operands.append(fields[()])
                    return f"{{}}[{letters}]" if axes else "{}"
                parts = _parts(fields)
                if tuple(parts) == tuple_names(len(parts)):
                    return f"({''.join(text(part) + ', ' for part in parts.values())})"
                pairs = []
                for name, part in parts.items():
                    operands.append(name)
                    pairs.append(f"{{}}: {text(part)}")
                return f"{{{{{', '.join(pairs)}}}}}"

            element = text(values)
            whole = f"tabulate(lambda {letters}: {element}, {holes(len(axes))})" if axes else element
            value = speller.formula(whole, *operands, *speller.sizes(axes))
        value = speller.wired(value, "")
        if isinstance(value, Step) and value.text and not value.name:
            value.hint = f"d{argument.name}"
        self.writer.output(PREFIX + argument.name, value).origins.add(argument.node)


def _parts(fields: Mapping[Path, T]) -> dict[str, dict[Path, T]]:
    parts: dict[str, dict[Path, T]] = {}
    for path, field in fields.items():
        parts.setdefault(path[0], {})[path[1:]] = field
    return parts
