"""Types as they are written: `f32`, `(f32, i32)`, `{x: f32, y: f32}[n]`, `i32[m + 1]`, `T[..., d]`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from ikun.model.errors import GraphError, did_you_mean
from ikun.model.ir.scalars import BOOL, F16, F32, F64, I64, SCALARS, Scalar
from ikun.model.ir.size_expr import LEADING

MAX_RANK = MAX_NESTING = 32
_MAX_LENGTH, _MAX_SIZE_OPERATORS = 16 << 10, 32
_SPELLINGS = {
    **SCALARS,
    **{scalar.numpy_name: scalar for scalar in SCALARS.values()},
    "bool_": BOOL,
    "half": F16,
    "single": F32,
    "double": F64,
}
_SIGNS = {"+": "add", "-": "sub", "*": "mul", "//": "floordiv"}

Size = int | str | tuple[str, "Size", "Size"]  # a number, a name, or an operator on two sizes
TypeBindings = tuple[tuple[str, Scalar], ...]  # the type that each type variable stands for


@dataclass(frozen=True)
class Fields:
    """A record, or a tuple, whose names are `f0`, `f1`..."""

    names: tuple[str, ...]
    types: tuple[Type, ...]
    is_tuple: bool


@dataclass(frozen=True)
class Type:
    element: Scalar | Fields
    sizes: tuple[Size, ...] = ()

    def __str__(self) -> str:
        element = self.element
        text = str(element)
        if isinstance(element, Fields):
            text = fields_text(element.names, list(map(str, element.types)), element.is_tuple)
        return text + (f"[{', '.join(map(_size_text, self.sizes))}]" if self.sizes else "")

    def size_names(self) -> list[str]:
        """The names in its sizes, in order of first use."""
        inner = self.element.types if isinstance(self.element, Fields) else ()
        own = [name for size in self.sizes for name in _names(size)]
        return list(dict.fromkeys([*own, *(name for item in inner for name in item.size_names())]))


def tuple_names(count: int) -> tuple[str, ...]:
    return tuple(f"f{place}" for place in range(count))


def fields_text(names: tuple[str, ...], types: list[str], is_tuple: bool) -> str:
    if is_tuple:
        return f"({', '.join(types)}{',' * (len(types) == 1)})"
    return "{" + ", ".join(f"{_field_text(name)}: {text}" for name, text in zip(names, types)) + "}"


def _is_word(text: str) -> bool:
    return text.isidentifier() or text.isalnum()


def _field_text(name: str) -> str:
    return name if _is_word(name) else f"'{name}'" if '"' in name else f'"{name}"'


def _names(size: Size) -> Iterator[str]:
    if isinstance(size, tuple):
        yield from _names(size[1])
        yield from _names(size[2])
    elif isinstance(size, str):
        yield size


def _size_text(size: Size, tightness: int = 0) -> str:
    if not isinstance(size, tuple):
        return str(size)
    sign = next(sign for sign, name in _SIGNS.items() if name == size[0])
    own = 1 if sign in "+-" else 2
    text = f"{_size_text(size[1], own)} {sign} {_size_text(size[2], own + 1)}"
    return f"({text})" if own < tightness else text


def scalar_named(name: str) -> Scalar | None:
    """The scalar type by our name or NumPy's, in any case."""
    return _SPELLINGS.get(name.strip().lower())


def is_like_a_variable(name: str) -> bool:
    """Whether it is a capital letter, such as T or T2, that names no scalar type."""
    return bool(re.fullmatch(r"[A-Z]\d?", name)) and not scalar_named(name)


@lru_cache(maxsize=1024)
def parse_type(text: str, variables: TypeBindings = ()) -> Type:
    """Raises GraphError."""
    if len(text) > _MAX_LENGTH:
        raise GraphError(f"the type is longer than the limit of {_MAX_LENGTH >> 10} KB")
    parser = _Parser(text, variables)
    result = parser.type(0)
    if parser.tokens:
        raise parser.expected("the end")
    return result


class _Parser:
    def __init__(self, text: str, variables: TypeBindings) -> None:
        self.text, self.variables = text, dict(variables)
        # A name may hold marks and other letters that `\w` does not match.
        self.tokens: list[str] = re.findall(r"""//|\.\.\.|"[^"]*"|'[^']*'|(?:\w|[^\x00-\x7f\s])+|\S""", text)[::-1]
        self.operators = 0

    def refuse(self, cause: str) -> GraphError:
        return GraphError(f"cannot read the type '{self.text[:80]}': {cause}")

    def expected(self, what: str) -> GraphError:
        return self.refuse(f"expected {what}, found {repr(self.tokens[-1]) if self.tokens else 'the end'}")

    def take(self, *choices: str) -> str | None:
        return self.tokens.pop() if self.tokens and self.tokens[-1] in choices else None

    def word(self, what: str) -> str:
        if not self.tokens or not _is_word(self.tokens[-1]):
            raise self.expected(what)
        return self.tokens.pop()

    def items(self, closing: str) -> Iterator[None]:
        """Pauses before each item of a list."""
        while True:
            yield
            comma = self.take(",")
            if self.take(closing):
                return
            if not comma:
                raise self.expected(f"',' or '{closing}'")

    def type(self, depth: int) -> Type:
        if depth > MAX_NESTING:
            raise self.refuse("it is nested too deeply")
        element: Scalar | Fields
        if self.take("("):
            types = tuple(self.type(depth + 1) for _ in self.items(")"))
            element = Fields(tuple_names(len(types)), types, True)
        elif self.take("{"):
            names, types = zip(*[(self.field(), self.type(depth + 1)) for _ in self.items("}")])
            if len(set(names)) < len(names):
                raise self.refuse("two fields have one name")
            element = Fields(names, types, False)
        else:
            element = self.scalar()
        sizes: list[Size] = []
        for _ in self.items("]") if self.take("[") else ():
            self.operators = 0
            sizes.append(LEADING if not sizes and not depth and self.take(LEADING) else self.size())
        if sizes and self.take("["):
            raise self.refuse("all sizes go in one pair of brackets, as in f32[rows, 4]")
        result = Type(element, tuple(sizes))
        if _rank(result) > MAX_RANK:
            raise self.refuse(f"it has more than {MAX_RANK} axes")
        return result

    def scalar(self) -> Scalar:
        name = self.word("a type such as f32")
        if found := scalar_named(name) or self.variables.get(name):
            return found
        if is_like_a_variable(name):
            raise self.refuse(f"'{name}' is not a type. For a type variable, list its choices in the graph's \"types\"")
        near = {"float": "f32", "int": "i32"}.get(name.lower()) or did_you_mean(name, _SPELLINGS)
        hint = f"did you mean {_SPELLINGS[near]}?" if near else f"the scalar types are {' '.join(SCALARS)}"
        raise self.refuse(f"'{name}' is not a type; {hint}")

    def field(self) -> str:
        quoted = self.tokens and len(self.tokens[-1]) > 2 and self.tokens[-1][0] in "'\""
        name = self.tokens.pop()[1:-1] if quoted else self.word("a field's name")
        if not self.take(":"):
            raise self.expected("':'")
        return name

    def size(self, levels: tuple[tuple[str, ...], ...] = (("+", "-"), ("*", "//"))) -> Size:
        if not levels:
            return self.factor()
        size = self.size(levels[1:])
        while sign := self.take(*levels[0]):
            self.count_operator()
            size = (_SIGNS[sign], size, self.size(levels[1:]))
        return size

    def factor(self) -> Size:
        if self.take("("):
            self.count_operator()
            size = self.size()
            if not self.take(")"):
                raise self.expected("')'")
            return size
        if self.take(LEADING):
            raise self.refuse("`...` can only be the whole first size of an array, as in f32[..., d]")
        word = self.word("a size")
        if word.isidentifier():
            return word
        if not re.fullmatch(r"[0-9]{1,19}", word) or int(word) > I64.highest:
            raise self.refuse(f"'{word[:30]}' is not a size")
        return int(word)

    def count_operator(self) -> None:
        self.operators += 1
        if self.operators > _MAX_SIZE_OPERATORS:
            raise self.refuse("a size is too long")


def _rank(type: Type) -> int:
    inner = type.element.types if isinstance(type.element, Fields) else ()
    return len(type.sizes) + max(map(_rank, inner), default=0)
