"""C identifiers from any text: recognisable, and never a keyword, a type or a macro of any target."""

import re
import unicodedata
from functools import lru_cache

from ikun.model.ir.size_expr import LEADING

LONGEST = 40
_PUNCTUATION = dict(
    zip(
        "\u2010\u2013\u2014\u2212\u2018\u2019\u201c\u201d\xd7\u2026\u2192\u2264\u2265\u2260\xb2\xb3",
        ["-", "-", "-", "-", "'", "'", '"', '"', "x", "...", "->", "<=", ">=", "!=", "^2", "^3"],
    )
)

_WORDS = (
    # C and C++
    """alignas alignof and and_eq asm auto bitand bitor break case catch class co_await co_return co_yield compl complex
    concept const const_cast consteval constexpr constinit continue contract_assert decltype default delete do
    dynamic_cast else enum explicit export extern false for friend goto if imaginary import inline main module mutable
    namespace new noexcept noreturn not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return signed sizeof static static_assert static_cast std struct switch template
    this thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void
    volatile while xor xor_eq
    """
    # Lower-case macros of system headers and compilers
    """assert cdecl errno far hyper i386 interface linux math_errhandling mips near offsetof pascal powerpc small sparc
    stderr stdin stdout sun unix
    """
    # Metal and its ancestor OpenCL
    """addrspace_cast as_type constant device fast fragment generic global kernel local mem_flags metal object_data pipe
    precise quad ray_data read_only read_write thread threadgroup threadgroup_imageblock vec_step vertex write_only
    """
)
_RESERVED = frozenset(_WORDS.split())
_TYPE = r"(packed_|atomic_)?(bool|u?char|u?short|u?int|u?long|half|b?float|double)(\d+(x\d)?)?|(i|u|f|bf)(8|16|32|64)"
_TYPE += "|f8e4m3|f8e5m2"
_RISKY = re.compile(rf"{_TYPE}|\w+_t|(cl|memory_order)_\w+")
# Macros are open-ended, and nearly all have capitals. Of the single capitals, only these are taken.
_CAPITALS = re.compile(r"[IT]|\w+[A-Z]\w*|[A-Z]\w+")


@lru_cache(maxsize=4096)
def identifier(text: str, fallback: str = "value") -> str:
    """`text` as a name that is safe in a function or a struct. Different texts may give the same one."""
    name = stem(text, fallback)
    return f"{name}_" if name in _RESERVED or _RISKY.fullmatch(name) or _CAPITALS.fullmatch(name) else name


def stem(text: str, fallback: str = "value") -> str:
    """`text` in letters, digits and single underscores: safe once it has an affix."""
    if text == LEADING:
        return "leading"
    spelt = "".join(map(_ascii, unicodedata.normalize("NFKD", text[: 2 * LONGEST])))
    name = "_".join(re.findall("[A-Za-z0-9]+", spelt))[:LONGEST].rstrip("_") or fallback
    return f"{fallback}_{name}" if name[0].isdigit() else name


def ascii_text(text: str) -> str:
    """Prose in ASCII: letters as in identifiers, and by code point what has no such spelling."""
    return re.sub(r"[^\x00-\x7f]", lambda found: _spelt(found[0]), unicodedata.normalize("NFC", text))


def _spelt(character: str) -> str:
    """None becomes blank, `*` or `/`, so a comment ends where it did."""
    if character in _PUNCTUATION:
        return _PUNCTUATION[character]
    if character.isalpha() and unicodedata.name(character, "").startswith(("LATIN", "GREEK", "MICRO")):
        return stem(character)
    return character.encode("unicode_escape").decode()


def _ascii(character: str) -> str:
    if character.isascii():
        return character
    if character.casefold().isascii():
        return character.casefold()
    if unicodedata.combining(character):
        return ""
    if not character.isalnum():
        return " "
    script, *_, letter = unicodedata.name(character, "? ?").lower().split() * 2
    return f" {letter} " if script == "greek" else f" u{ord(character):x} "
