"""The graph that is being exported, and what every kind of bundle asks of it."""

import functools
import re
from collections.abc import Collection
from typing import Any

import jinja2

from ikun.emit import Compiled, compile_program
from ikun.emit.bundles.answers import Case, NoAnswers, known_case, widened
from ikun.emit.launchers.interface import type_text
from ikun.lowering.array.fixed_sizes import with_fixed_sizes
from ikun.lowering.kernel.names import identifier
from ikun.lowering.options import Options
from ikun.lowering.plan import Plan
from ikun.lowering.target import TARGETS
from ikun.model.elaborate.generic import TypeVariant
from ikun.model.errors import GraphError
from ikun.model.evaluate import ForeignCall
from ikun.model.ir import size_expr
from ikun.model.ir.signature import Parameter

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("ikun.emit.bundles"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_TEMPLATES.filters["repr"] = repr


class Subject:
    def __init__(self, variant: TypeVariant, kind: str, options: Options, foreign: ForeignCall | None = None) -> None:
        (self.types, self.graph, self.program), self.kind, self.foreign = variant, kind, foreign
        self.options = options
        self.name = identifier(self.graph.name.lower(), "kernel").rstrip("_")
        self.host_modules = ["checks"]  # of `emit.host`, which a Python bundle carries beside those of its kind
        self.notes: list[str] = []
        self._plans: dict[str, Plan] = {}

    @property
    def readme(self) -> str:
        """So that a folder can hold many bundles, and a README of its own."""
        return f"README_{self.name}_{self.kind}.md"

    def refusal(self, reason: str) -> GraphError:
        return GraphError(f"This graph cannot be exported as {self.kind}: {reason}.")

    def compiled(self, target: str, skip: Collection[str] = ()) -> Compiled:
        compiled = compile_program(self.program, target, skip, options=self.options)
        self._plans[target] = compiled.plan
        return compiled

    def if_it_can(self, target: str, must: bool = False) -> Compiled | None:
        try:
            return self.compiled(target)
        except GraphError as error:
            if must:
                raise
            self.notes.append(f"There is no {'CPU' if target == 'cpu' else TARGETS[target].title} version: {error}")
            return None

    @functools.cached_property
    def case(self) -> Case | None:
        program = with_fixed_sizes(self.program, self.options.sizes)
        try:
            case = known_case(self.graph, program, self.foreign)
        except NoAnswers as reason:
            self.notes.append(f"The self-test has no known answers: {reason}")
            return None
        return widened(case, self.graph, program, list(self._plans.values()), self.foreign)

    def render(self, template: str, /, **values: Any) -> str:
        """A module's `part` is "whole", or for a generic graph "variant", or "generic" for what is round those."""
        values = {"name": self.name, "kind": self.kind, "part": "whole", "options": self.options} | values
        values["untested"] = self.case.untested if template.endswith(".md") and self.case else ()
        values["fixed"] = ", ".join(f"{plain(name)} = {size}" for name, size in (self.options.sizes or {}).items())
        return _TEMPLATES.get_template(f"{template}.jinja").render(values)


def plain(text: str) -> str:
    """A user's text with nothing left that means anything to Markdown, a docstring or a comment."""
    return "".join(c if c.isalnum() or c in " _.,:+-*/()[]{}" else "?" for c in text).replace("*/", "* /")


def as_ascii(code: str) -> str:
    """C++ that means the same, for CuPy and MSVC, which write or read it in the locale's encoding."""
    return re.sub(r"[^\0-\x7f]", lambda found: f"\\U{ord(found[0]):08x}", code)


def described(parameter: Parameter) -> str:
    """Such as `f32[rows, 4]`, or `{x: f32, y: f32}[n]`."""

    def axes(sizes: tuple[size_expr.Expr, ...]) -> str:
        return type_text(sizes) if sizes else ""

    first, rank = parameter.fields[0], parameter.rank
    fields = ", ".join(f"{'.'.join(field.path)}: {field.dtype}{axes(field.shape[rank:])}" for field in parameter.fields)
    return plain(f"{{{fields}}}{axes(first.shape[:rank])}" if first.path else f"{first.dtype}{axes(first.shape)}")
