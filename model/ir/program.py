"""A whole program in array IR: what the elaborator makes, and what each array pass takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ikun.model.ir.builder import Builder
from ikun.model.ir.node import Mark, Node


@dataclass(frozen=True)
class Argument:
    """An input or an output: an array with `rank` axes of scalars, tuples or records.

    `fields` has a node for each scalar or array inside an element, by its path of names (`f0`, `f1`... in a tuple).
    A plain array has the one path `()`. Every field's shape starts with the same `rank` sizes.
    """

    name: str
    node: str  # the id of its Symbol or Export
    rank: int
    fields: Mapping[tuple[str, ...], Node]
    split: bool = False  # SoALayout: a buffer for each field
    owned: bool = False  # an output that is stored in the input of the same name, or that input


@dataclass(frozen=True)
class Program:
    name: str
    builder: Builder
    inputs: tuple[Argument, ...]  # in signature order; those that an Export reaches, or that give a size it needs
    outputs: tuple[Argument, ...]
    hints: tuple[Mark, ...] = ()  # schedule marks that a pass took out; each is for the nodes that come from its node

    fused: bool = False  # so a later pass that makes maps should fuse them too
    sizes: Mapping[str, int] = field(default_factory=dict)  # those that the caller fixed, which are now constants

    @property
    def roots(self) -> list[Node]:
        return [root for output in self.outputs for root in output.fields.values()]

    def with_roots(self, replacements: Mapping[Node, Node]) -> "Program":
        outputs = tuple(
            replace(output, fields={path: replacements[root] for path, root in output.fields.items()})
            for output in self.outputs
        )
        return replace(self, outputs=outputs)
