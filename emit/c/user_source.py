"""Reads just enough of a user's C to put a GPU's keywords in it."""

import re
from collections.abc import Iterator, Mapping
from itertools import count, pairwise
from typing import NamedTuple

from ikun.lowering.kernel.names import ascii_text, stem

_TOKEN = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)|(?P<directive>^[ \t]*\#(?:\\\n|[^\n])*)"""
    r"""|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|\S""",
    re.DOTALL | re.MULTILINE,
)
_SPELT = re.compile(
    r"""(?P<comment>//[^\n]*|/\*.*?\*/)|(?P<quoted>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
    r"|(?P<word>(?:\w|[^\x00-\x7f\s])+)|[^\x00-\x7f]",
    re.DOTALL,
)
_TYPE_WORD = re.compile(r"const|unsigned|signed|float|int|short|char|long|bool|void|u?int\d+_t")
_TAGS = ("struct", "enum", "union", "class")


class Token(NamedTuple):
    text: str
    start: int


class Declaration(NamedTuple):
    """A function or a variable outside any function."""

    name: str
    words: list[str]
    start: int  # where a keyword can go
    is_function: bool


def in_ascii(text: str) -> str:
    """The same program, for any encoding: names are respelt apart from all others, and quoted characters escaped."""
    taken = set(re.findall(r"\w+", text))
    names: dict[str, str] = {}

    def respelt(found: re.Match[str]) -> str:
        part = found[0]
        if part.isascii():
            return part
        if found.lastgroup == "comment":
            return ascii_text(part)
        if part[0] == '"' and not text.endswith(("L", "u", "U"), 0, found.start()):
            return "".join(chr(byte) if byte < 128 else f"\\{byte:o}" for byte in part.encode(errors="replace"))
        if found.lastgroup == "quoted":
            return "".join(each if each.isascii() else f"\\U{ord(each):08x}" for each in part)
        if found.lastgroup == "word" and part not in names:
            spellings = (f"{stem(part)}_{number or ''}" for number in count())  # with `_`, none is a keyword
            names[part] = next(name for name in spellings if name not in taken)
            taken.add(names[part])
        return names.get(part, " ")

    return _SPELT.sub(respelt, text)


def tokens(text: str) -> list[Token]:
    """Without comments and the preprocessor's lines."""
    return [Token(found[0], found.start()) for found in _TOKEN.finditer(text) if not found.lastgroup]


def declarations(text: str) -> Iterator[Declaration]:
    head: list[Token] = []
    depth = 0
    for token in tokens(text):
        if depth:
            depth += (token.text == "{") - (token.text == "}")
            ends = not depth and _is_function([each.text for each in head])
            head += [token] * (not depth)
        elif token.text == "{":
            words = [each.text for each in head]
            ends = words[:1] == ["namespace"] or words == ["extern", '"C"']  # what these hold is outside too
            head, depth = ([], 0) if ends else (head, 1)
        else:
            ends = token.text in (";", "}")
            head += [token] * (not ends)
        if ends:
            if declaration := _declaration(head):
                yield declaration
            head = []


def _is_function(words: list[str]) -> bool:
    return next((word for word in words if word in ("(", "[", "=")), "") == "("


def _declaration(head: list[Token]) -> Declaration | None:
    words = [token.text for token in head]
    end = next((at for at, word in enumerate(words) if word in ("(", "[", "=")), len(words))
    only_a_type = end == len(words) and words[:1] and words[0] in _TAGS and (words[-1] == "}" or len(words) == 2)
    if end < 2 or only_a_type or words[0] in ("typedef", "using"):
        return None
    first = words.index(">") + 1 if words[0] == "template" and ">" in words[:end] else 2 * (words[1] == '"C"')
    return Declaration(words[end - 1], words, head[min(first, end - 1)].start, _is_function(words))


def pointer_types(text: str) -> Iterator[int]:
    """Where each type that is a pointer begins."""
    found = tokens(text)
    own = {after.text for before, after in pairwise(found) if before.text in _TAGS}
    own |= set(re.findall(r"\btypedef\b(?:[^;{]|\{[^}]*\})*?(\w+)\s*;", text))
    start = None
    for token in found:
        if token.text == "*" and start is not None:
            yield start
        if not (_TYPE_WORD.fullmatch(token.text) or token.text in own or token.text in _TAGS):
            start = None
        elif start is None:
            start = token.start


def inserted(text: str, insertions: Mapping[int, str]) -> str:
    ends = [*sorted(insertions), len(text)]
    return text[: ends[0]] + "".join(insertions[start] + text[start:end] for start, end in pairwise(ends))
