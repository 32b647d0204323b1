"""Pygments lexers for the text that the panes show. Each can start at any line, so only lines in view are read."""

from collections.abc import Iterator
from functools import cache
from typing import Any, ClassVar

from pygments.lexer import Lexer, RegexLexer
from pygments.token import Comment, Keyword, Name, Number, Operator, String, Text, _TokenType

from ikun.model.ir.scalars import SCALARS

_NUMBER = r"0[xX][0-9a-fA-F.]+(?:[pP][+-]?\d+)?\w*|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?\w*"
_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""


def _words(token: _TokenType, *texts: str) -> dict[str, _TokenType]:
    return dict.fromkeys(" ".join(texts).split(), token)


def _vectors(scalars: str, widths: str) -> str:
    return " ".join(f"{scalar} {scalar}{width}" for scalar in scalars.split() for width in widths)


class _WordLexer(RegexLexer):
    """Looks each name up in `words`, which is far quicker than a pattern for each kind of word."""

    words: ClassVar[dict[str, _TokenType]] = {}

    def get_tokens_unprocessed(self, text: str, *args: Any) -> Iterator[tuple[int, _TokenType, str]]:
        for start, token, word in super().get_tokens_unprocessed(text, *args):
            yield start, self.words.get(word, token) if token in (Name, Name.Function) else token, word


class CppLexer(_WordLexer):
    name = "C++"
    words = _words(
        Keyword,
        "alignas alignof break case const const_cast constexpr continue decltype default do else enum extern for goto",
        "if inline namespace noexcept operator reinterpret_cast restrict return sizeof static static_assert",
        "static_cast struct switch template typedef typename union using volatile while __attribute__ __restrict",
        "__restrict__",
    )
    words |= _words(Keyword.Type, "auto bool char double float int long short signed size_t unsigned void")
    words |= _words(Keyword.Type, *(f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)), *SCALARS)
    words |= _words(Number, "true false nullptr INFINITY NAN")
    tokens = {  # noqa: RUF012  (Pygments' own way to declare a lexer)
        "root": [
            (r"^[ \t]*#.*", Comment.Preproc),
            (r"[ \t]+|\n", Text.Whitespace),
            (r"[^\W\d]\w*(?=(?:<[\w, ]*>)?\()", Name.Function),
            (r"[^\W\d]\w*", Name),
            (_NUMBER, Number),
            (r"//.*", Comment.Single),
            (r"/\*[\s\S]*?(?:\*/|\Z)", Comment.Multiline),
            (r"\[\[[\w(), :]*\]\]", Comment.Preproc),
            (_STRING, String),
            (r".", Operator),
        ]
    }


class CudaLexer(CppLexer):
    name = "CUDA"
    words = CppLexer.words | _words(
        Keyword,
        "__global__ __device__ __host__ __shared__ __constant__ __forceinline__ __noinline__ __launch_bounds__",
        "__align__ __grid_constant__",
    )
    words |= _words(Keyword.Type, _vectors("char uchar short ushort int uint longlong ulonglong float double", "1234"))
    words |= _words(Keyword.Type, "dim3 __half __half2 __nv_bfloat16 __nv_bfloat162")
    words |= _words(Name.Builtin, "threadIdx blockIdx blockDim gridDim warpSize")


class MetalLexer(CppLexer):
    name = "Metal"
    words = CppLexer.words | _words(Keyword, "kernel vertex fragment device constant threadgroup thread as_type")
    words |= _words(Keyword.Type, _vectors("bool char uchar short ushort int uint long ulong half bfloat float", "234"))
    words |= _words(Keyword.Type, _vectors("packed_half packed_float packed_int packed_uint", "234"))
    words |= _words(Keyword.Type, "atomic atomic_bool atomic_int atomic_uint atomic_ulong atomic_float simd_vote vec")
    words |= _words(
        Name.Builtin, "metal precise fast mem_flags mem_none mem_device mem_threadgroup memory_order_relaxed"
    )


class IrLexer(_WordLexer):
    """Array IR, kernel IR and launch plans."""

    name = "IKun IR"
    words = _words(
        Keyword,
        "input output for from reduce prefix fold scan loop while next scatter into positions where associative atomic",
        "if else and or not hint module record kernel entry yield return doubling plan launch allocate release let",
        "require when grid block write in on zero swap read report join device shared local",
    )
    words |= _words(Keyword.Type, "index small", *SCALARS) | _words(Number, "true false inf nan")
    tokens = {  # noqa: RUF012
        "root": [
            (r"[ \t]+|\n", Text.Whitespace),
            (r"%[\w.#]+", Text),
            (r"[^\W\d]\w*(?=\(| %| \[)", Name.Function),
            (r"[^\W\d][\w#]*", Name),
            (_NUMBER, Number),
            (_STRING, String),
            (r".", Operator),
        ]
    }


class SassLexer(RegexLexer):
    name = "SASS"
    tokens = {  # noqa: RUF012
        "root": [
            (r"[ \t]+|\n", Text.Whitespace),
            (r"@!?\w+|\.entry", Keyword),
            (r"U?(?:R\d+|RZ|P\d|PT)\b[\w.]*|B\d+\b|[a-z]+(?=\[)", Text),
            (r"[A-Z][\w.]*", Keyword.Type),
            (r"[.$a-z_][\w$]*", Name.Function),
            (_NUMBER, Number),
            (r".", Operator),
        ]
    }


@cache
def lexer_for(language: str) -> Lexer:
    """`language` is a target, "ir", "ptx" or "sass"."""
    if language == "ptx":
        from pygments.lexers.ptx import PtxLexer

        return PtxLexer()
    return {"cuda": CudaLexer, "metal": MetalLexer, "cpu": CppLexer, "ir": IrLexer, "sass": SassLexer}[language]()
