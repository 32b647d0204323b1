"""Python text that a graph is imported from. Reading it runs nothing."""

import ast
import os
import textwrap
import tokenize
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from ikun.model.document.graph import Graph
from ikun.model.errors import GraphError
from ikun.model.language.types import parse_type

PASTED = "<pasted code>"
_MOST_PASTED = 1 << 20  # characters
EXAMPLES, CONSTRUCTOR_ARGUMENTS = "get_inputs", "get_init_inputs"  # functions that a file may have


@dataclass(frozen=True)
class Source:
    """`name` is a Python expression, read in the file's or the text's namespace: `softmax`, `Block(64, 4)`."""

    name: str
    file: Path | None = None
    code: str = ""  # if there is no file

    @classmethod
    def of(cls, graph: Graph) -> "Source | None":
        """What the graph remembers. A file that has moved is looked for beside the graph's."""
        given = graph.data.get("source")
        if not isinstance(given, Mapping) or not isinstance(name := given.get("name"), str):
            return None
        if not isinstance(file := given.get("file"), str):
            return cls(name, code=given["code"]) if isinstance(given.get("code"), str) else None
        folder = graph.path.parent if graph.path else Path()
        places = [folder / file, folder / Path(file).name]
        return cls(name, next(filter(os.path.isfile, places), places[0]).absolute())

    def as_json(self, folder: Path | None = None) -> dict[str, Any]:
        """For a graph that is saved in `folder`."""
        if self.file is None:
            return {"name": self.name, "code": self.code}
        file = Path(os.path.abspath(self.file))
        is_near = folder is not None and file.is_relative_to(Path(os.path.abspath(folder)).parent)
        return {"name": self.name, "file": Path(os.path.relpath(file, folder)).as_posix() if is_near else str(file)}

    @property
    def label(self) -> str:
        return str(self.file or PASTED)

    def text(self) -> str:
        if self.file is None:
            return textwrap.dedent(self.code)
        try:
            with tokenize.open(self.file) as file:
                return file.read()
        except (OSError, SyntaxError, ValueError) as error:
            raise GraphError(f"cannot read {self.file}: {getattr(error, 'strerror', None) or error}") from None

    def tree(self) -> ast.Module:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.parse(self.text(), self.label)
        except SyntaxError as error:
            raise GraphError(f"{self.label}, line {error.lineno}: {error.msg}") from None
        except (ValueError, RecursionError, MemoryError) as error:
            raise GraphError(f"{self.label} is not Python that can be read: {error}") from None


class Parameter(NamedTuple):
    name: str
    type: str | None  # if its annotation is one
    default: str | None


class Definition(NamedTuple):
    """A function, a class with a `forward`, or an instance of such a class."""

    name: str  # as a Source's. That of a class has the arguments that are yet to be given: `Block(width)`
    parameters: list[Parameter]
    line: int

    @property
    def stem(self) -> str:
        return self.name.partition("(")[0]


def annotated_type(annotation: object) -> str | None:
    """The type in an annotation such as `"f32[n, d]"`."""
    try:
        return str(parse_type(annotation.strip("'\""))) if isinstance(annotation, str) else None
    except GraphError:
        return None


def definitions(tree: ast.Module) -> list[Definition]:
    """What could be imported, in the text's order."""
    found, forwards = [], dict[str, list[Parameter]]()
    for statement in tree.body:
        match statement:
            case ast.FunctionDef(name=name, args=args) | ast.Assign([ast.Name(name)], ast.Lambda(args=args)):
                found.append(Definition(name, _parameters(args), statement.lineno))
            case ast.ClassDef(name=name, body=body):
                methods = {each.name: _parameters(each.args)[1:] for each in body if isinstance(each, ast.FunctionDef)}
                forwards[name] = methods.get("forward", [])
                needed = [each.name for each in methods.get("__init__", ()) if not each.default]
                call = f"({', '.join(needed)})" if needed and not _defines(tree, CONSTRUCTOR_ARGUMENTS) else ""
                found.append(Definition(name + call, forwards[name], statement.lineno))
            case ast.Assign([ast.Name(name)], ast.Call() as made):
                maker = ast.unparse(made).partition("(")[0]
                layer = [Parameter("input", None, None)] if "nn" in maker.split(".") else []
                found.append(Definition(name, forwards.get(maker, layer), statement.lineno))
    return [each for each in found if each.parameters]


def is_importable(text: str) -> bool:
    try:
        return len(text) < _MOST_PASTED and bool(definitions(Source("", code=text).tree()))
    except GraphError:
        return False


def _defines(tree: ast.Module, function: str) -> bool:
    return any(isinstance(each, ast.FunctionDef) and each.name == function for each in tree.body)


def has_examples(tree: ast.Module) -> bool:
    return _defines(tree, EXAMPLES)


def _parameters(args: ast.arguments) -> list[Parameter]:
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    return [
        Parameter(
            arg.arg,
            annotated_type(arg.annotation and ast.unparse(arg.annotation)),
            ast.unparse(default) if default else None,
        )
        for arg, default in zip([*positional, *args.kwonlyargs], defaults)
    ]
