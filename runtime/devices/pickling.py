"""Pickles a program as a list of its nodes. Pickle itself would recurse on their depth, and hash unfinished ones."""

from dataclasses import dataclass, replace
from typing import Any

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Node, walk
from ikun.model.ir.program import Program


@dataclass(frozen=True)
class FlatProgram:
    """The copy is for evaluating only: a variable that its builder made anew might equal one that it has."""

    program: Program

    def __reduce__(self) -> tuple[Any, ...]:
        sides = self.program.inputs, self.program.outputs
        nodes = list(walk(field for side in sides for one in side for field in one.fields.values()))
        place = {node: number for number, node in enumerate(nodes)}
        rows = [(n.op, [place[arg] for arg in n.args], n.attr, n.dtype, n.bound, n.origins) for n in nodes]
        arguments = [
            [(replace(one, fields={}), {path: place[field] for path, field in one.fields.items()}) for one in side]
            for side in sides
        ]
        return _unpickle, (self.program.name, rows, arguments, self.program.sizes)


def _unpickle(name: str, rows: list[Any], arguments: list[Any], sizes: dict[str, int]) -> FlatProgram:
    builder, nodes = Builder(), list[Node]()
    for op, args, attr, dtype, bound, origins in rows:
        builder.origins = origins
        nodes.append(builder.make(op, tuple(nodes[arg] for arg in args), attr, dtype, bound))
    inputs, outputs = (
        tuple(replace(one, fields={path: nodes[place] for path, place in places.items()}) for one, places in side)
        for side in arguments
    )
    return FlatProgram(Program(name, builder, inputs, outputs, sizes=sizes))
