"""The definitions in `library/`, each emitted only if the code mentions it.

A line `//: name selector...` starts a definition. The selectors are the types or families that it is for; the first
that fits is taken, a dialect's own before the common ones. In its text `$T` is that type and `$U` its unsigned twin,
`$u32` and the like are types, `$exp` and the like are functions of `$T`, `$BITS_OF` and `$FLOAT_OF` go between a
float and its bits, and other capitals are given where it is used.
With the selector `mention` it has no type, and is emitted wherever its name occurs.
"""

import re
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from ikun.emit.c.dialect import Dialect
from ikun.emit.c.printer import COLUMNS, INDENT
from ikun.lowering.kernel.checks import ATOMICS
from ikun.lowering.kernel.matrix_units import UNITS
from ikun.lowering.kernel.ops import SHUFFLES
from ikun.model.ir.node import MATHS, MONOIDS
from ikun.model.ir.scalars import F32, SCALARS, U32, Scalar

WORD = re.compile(r"[A-Za-z_]\w*")
FOLD_NAMES = {name: name for name in MONOIDS} | {"add": "sum", "mul": "product", "and": "all", "or": "any"}
_LONG_FUNCTION = re.compile(rf"^(?=.{{{COLUMNS + 1}}})(\w.*?\) )\{{ (.*) \}}$", re.MULTILINE)
_COMMENT = re.compile(r"//.*")
_TAKEN = (MATHS - {"sigmoid"}) | {"pow", "fmod", "cbrt", "hypot"}  # by the C library, even with no header


class _Definition(NamedTuple):
    selectors: list[str]
    text: str


@cache
def _library(dialect: Dialect) -> dict[str, list[_Definition]]:
    found: dict[str, list[_Definition]] = {}
    folder = files("ikun.emit") / "library"
    paths = sorted((path for path in folder.iterdir() if path.name.startswith(dialect.name)), key=str)
    for path in (*paths, folder / "common.h", folder / "common_gpu.h"):
        for part in re.split(r"^//: ", path.read_text("utf-8"), flags=re.MULTILINE)[1:]:
            head, _, text = part.partition("\n")
            name, *selectors = head.split()
            found.setdefault(name, []).append(_Definition(selectors, text.strip()))
    return found


@cache
def vocabulary(dialect: Dialect) -> frozenset[str]:
    """The names that a kernel's body may need, and so must not hide."""
    tables = (dialect.types, dialect.functions, dialect.geometry, dialect.warp, dialect.barriers)
    spellings = " ".join(spelling for table in tables for spelling in table.values())
    made = [f"{stem}_{name}" for stem in (*_TAKEN, "float_to") for name in SCALARS]
    made += [f"{scope}_{name}" for scope in ("warp", "block") for name in FOLD_NAMES.values()]
    made += [f"{verb}_x{n}{end}" for verb in ("load", "store") for n in range(1, 65) for end in ("", "_partly")]
    made += [*SHUFFLES, *(f"atomic_{name}" for name in ATOMICS)]
    made += [*UNITS, "load_transposed", "load_left_bytes", "load_right_bytes", "widen_f8e4m3", "widen_f8e5m2"]
    return frozenset([*WORD.findall(spellings), *_library(dialect), *made]) - {"axis"}


def unsigned(dtype: Scalar) -> Scalar:
    return SCALARS[f"u{dtype.bits}"]


def words(code: str) -> dict[str, None]:
    """The identifiers in `code`, in order."""
    return dict.fromkeys(WORD.findall(_COMMENT.sub("", code)))


class Helpers:
    """What one source needs."""

    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect
        self.packs_words = False  # every element of a pack is whole words, so shorter definitions will do
        self.avoids_templates = False  # each kernel has one entry point, so a helper would have one instance
        self._library = _library(dialect)
        self._asked: set[tuple[object, ...]] = set()
        self._texts: dict[str, None] = {}  # each after those that it uses

    def built_in(self, name: str, dtype: Scalar) -> str | None:
        functions = self.dialect.functions
        return functions.get(f"{name}.{dtype}") or functions.get(name)

    def defines(self, name: str, dtype: Scalar) -> bool:
        return self._find(name, dtype) is not None

    def function(self, name: str, dtype: Scalar, **given: str) -> str:
        """The name to call. A definition that serves under several names is given its `NAME`."""
        spelt = given.get("NAME", name)
        if built_in := self.built_in(spelt, dtype):
            return built_in
        if name in _TAKEN:
            spelt = f"{name}_{dtype}"
        self._define(name, dtype, given | {"NAME": spelt})
        return spelt

    def instance(self, name: str, dtype: Scalar, count: int) -> str:
        """The name to call for a `template <int N>`, which is defined for that N alone."""
        spelt = f"{name}_x{count}"
        self._define(name, dtype, {"NAME": spelt, "INSTANCE": str(count)})
        return spelt

    def definitions(self, code: str) -> list[str]:
        """All that was asked for, and the types, macros and templates that `code` mentions."""
        self._mentioned(code)
        return list(self._texts)

    def _find(self, name: str, dtype: Scalar | None) -> str | None:
        keys = {dtype.name, dtype.family} if dtype else {"mention"}
        fitting = (each for each in self._library.get(name, ()) if not keys.isdisjoint(each.selectors))
        return next((each.text for each in fitting), None)

    def _define(self, name: str, dtype: Scalar | None, given: dict[str, str]) -> None:
        key = (name, dtype, *given.items())
        if key not in self._asked:
            self._asked.add(key)
            template = self._find(name, dtype)
            assert template is not None, f"{self.dialect.title} has no {name} for {dtype}"
            if "INSTANCE" in given:
                template = re.sub(r"\bN\b", "$INSTANCE", template.replace("template <int N>\n", ""))
                template = template.replace(f" {name}(", " $NAME(", 1)
            text = re.sub(
                r"\$(\w+)", lambda key: given[key[1]] if key[1] in given else self._fill(key[1], dtype), template
            )
            self._mentioned(text)
            self._texts[_LONG_FUNCTION.sub(rf"\1{{\n{INDENT}\2\n}}", text)] = None

    def _fill(self, key: str, dtype: Scalar | None) -> str:
        types = self.dialect.types
        if key == "inline" or key in types:
            return types.get(key, self.dialect.inline)
        if key in ("BITS_OF", "FLOAT_OF"):
            return self.dialect.bits_function(*((F32, U32) if key == "BITS_OF" else (U32, F32)))
        assert dtype is not None
        if key in ("T", "U", "BITS"):
            return {"T": types[dtype.name], "U": types[unsigned(dtype).name], "BITS": str(dtype.bits)}[key]
        return self.function(key, dtype)

    def _mentioned(self, code: str) -> None:
        for word in words(code):
            if word in self._library and self._find(word, None):
                self._define(word, None, {})
