"""The user's own functions (CrossLangCall), made callable from a kernel on each target.

Only nvcc has C's headers, so their common names are supplied here.
"""

import re
from collections.abc import Sequence

from ikun.emit.c import user_source
from ikun.emit.c.dialect import CPU, CUDA, METAL, Dialect
from ikun.emit.c.helpers import Helpers, words
from ikun.emit.c.terms import Term, Terms
from ikun.emit.c.tree import Call, Cast, Expr
from ikun.lowering.kernel.ir import Kernel, Op
from ikun.model.errors import Diagnostic, GraphError, Severity, did_you_mean
from ikun.model.ir.node import Foreign
from ikun.model.ir.scalars import F32, Scalar

_C_HEADER = re.compile(r"c?(math|tgmath|stdint|stdbool|stddef|stdlib|limits|float|inttypes)(\.h)?|metal_stdlib")
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:include[ \t]*[<\"]([^>\"\n]*)[>\"]|pragma[ \t]+once).*\n?", re.MULTILINE)
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)", re.MULTILINE)
_PLACED = frozenset({"__device__", "__global__", "__constant__", "__shared__", "constant", "kernel"})

_ONE_ARGUMENT = """exp exp2 expm1 log log2 log10 log1p sqrt cbrt sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh erf erfc lgamma tgamma fabs floor ceil trunc round rint"""
_TWO_ARGUMENTS = "pow atan2 hypot fmod remainder fmin fmax copysign"
_MATHS = dict.fromkeys(_ONE_ARGUMENT.split(), "a") | dict.fromkeys(_TWO_ARGUMENTS.split(), "ab") | {"fma": "abc"}
_METAL_LACKS = frozenset({"erfc", "lgamma", "tgamma", "remainder"})
_TESTS = ("isnan", "isinf", "isfinite", "signbit")
_BUILT_INS = frozenset({*_MATHS, *(f"{name}f" for name in _MATHS), *_TESTS, "abs"})
_INTEGERS = {f"{'u' * (sign == 'u')}int{bits}_t": f"{sign}{bits}" for sign in "iu" for bits in (8, 16, 32, 64)}
_CONSTANTS = {
    "M_PI": "3.14159265358979323846",
    "M_PI_2": "1.57079632679489661923",
    "M_E": "2.71828182845904523536",
    "M_LN2": "0.69314718055994530942",
    "M_LN10": "2.30258509299404568402",
    "M_LOG2E": "1.44269504088896340736",
    "M_SQRT2": "1.41421356237309504880",
    "M_SQRT1_2": "0.70710678118654752440",
    "FLT_MAX": "3.40282347e38f",
    "FLT_MIN": "1.17549435e-38f",
    "FLT_EPSILON": "1.19209290e-7f",
    **dict.fromkeys(["INT_MAX", "INT32_MAX"], "2147483647"),
    **dict.fromkeys(["INT_MIN", "INT32_MIN"], "(-2147483647 - 1)"),
    **dict.fromkeys(["UINT_MAX", "UINT32_MAX"], "4294967295u"),
}


class _File:
    """One source file, or the built-ins if its text is empty. It gets a namespace, so its names meet no others."""

    def __init__(self, first: Foreign, namespace: str, dialect: Dialect, helpers: Helpers) -> None:
        self.first, self.namespace, self.dialect, self.helpers = first, namespace, dialect, helpers
        self.text = user_source.in_ascii(re.sub(r"\r\n?", "\n", first.source).removeprefix("\ufeff").strip())
        self.declarations = list(user_source.declarations(self.text))
        self.functions = {each.name: each for each in self.declarations if each.is_function}
        self.nodes: set[str] = set()
        self.stand_ins: dict[str, str] = {}
        for word in words(self.text):
            if word not in _BUILT_INS or re.search(rf"\b{word}\s*\(", self.text):
                self._supply(word, first)

    def add(self, call: Foreign) -> None:
        self.nodes.add(call.node)
        if call.language not in ("c", self.dialect.name):
            raise self._refusal(call, f"it is written for {call.language}", "Write it in plain C to run anywhere.")
        if not re.fullmatch(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", call.function, re.ASCII):
            raise self._refusal(call, "that is not the name of a function")
        name = call.function.rpartition("::")[2]
        if self.text and name not in self.functions:
            guess = did_you_mean(name, self.functions)
            raise self._refusal(call, "the file has no such function", guess and f"Did you mean {guess}?")
        if not self.text and call.language == "c" and call.function not in _BUILT_INS:
            raise self._refusal(call, "it is not among C's maths functions", "Give the file that defines it.")
        self._supply(call.function, call)

    def spelling(self, function: str) -> str:
        return f"{self.namespace}::{function}" if self.text or function in self.stand_ins else function

    def _refusal(self, call: Foreign, reason: str, mend: str | None = None) -> GraphError:
        message = f"{call.function} cannot be called from {self.dialect.title}: {reason}"
        return GraphError(Diagnostic(call.node, Severity.ERROR, message, mend=mend, title="CrossLangCall"))

    def _supply(self, word: str, call: Foreign) -> None:
        """Defines `word`, if C's headers would have."""
        dialect = self.dialect
        if any(each.name == word for each in self.declarations if "}" in each.words or not each.is_function):
            return
        if word in _INTEGERS and dialect is not METAL:
            self.stand_ins[word] = f"using {word} = {dialect.types[_INTEGERS[word]]};"
        elif word == "size_t" and dialect is CPU:
            self.stand_ins[word] = "using size_t = decltype(sizeof 0);"
        elif word in _CONSTANTS and word not in _DEFINE.findall(self.text):
            self.stand_ins[word] = f"#ifndef {word}\n#define {word} {_CONSTANTS[word]}\n#endif"
        elif word in _BUILT_INS and call.language == "c" and dialect is not CUDA and (text := self._maths(word, call)):
            self.stand_ins[word] = text

    def _maths(self, word: str, call: Foreign) -> str | None:
        on_cpu, inline = self.dialect is CPU, self.dialect.inline
        if word in _TESTS:
            return f"{inline} bool {word}(double a) {{ return __builtin_{word}(a); }}" if on_cpu else None
        if word == "abs":
            return f"template <typename T> {inline} T abs(T a) {{ return a < 0 ? -a : a; }}" if on_cpu else None
        name = word if word in _MATHS else word.removesuffix("f")
        if on_cpu:
            function = f"__builtin_{word}"
        elif name in _METAL_LACKS:
            raise self._refusal(call, f"Metal has no {name}", "Write it out in the source file.")
        else:
            function = self.helpers.function(name, F32) if self.helpers.defines(name, F32) else f"precise::{name}"
        dtype = "double" if name == word and on_cpu else "float"
        parameters = ", ".join(f"{dtype} {each}" for each in _MATHS[name])
        return f"{inline} {dtype} {word}({parameters}) {{ return {function}({', '.join(_MATHS[name])}); }}"

    def includes(self) -> list[str]:
        lines = _INCLUDE.finditer(self.text)
        return [line[0].strip() for line in lines if line[1] and not _C_HEADER.fullmatch(line[1])]

    def definition(self) -> str:
        code = _INCLUDE.sub("", self._with_keywords()).strip()
        undone = [f"#undef {name}" for name in dict.fromkeys(_DEFINE.findall(code))]
        inside = "\n".join(filter(None, [*self.stand_ins.values(), code, *undone]))
        return inside and f"namespace {self.namespace} {{\n{inside}\n}}  // namespace {self.namespace}"

    def _with_keywords(self) -> str:
        text, keywords = self.text, {}
        if self.dialect is METAL and self.first.language == "c":
            if any(token.text == "double" for token in user_source.tokens(text)):
                raise self._refusal(self.first, "its file uses double, which Metal lacks", "Use float.")
            # Metal asks where a pointer points. A scalar function is given none, so it is to its own variables.
            keywords = dict.fromkeys(user_source.pointer_types(text), "thread ")
            # It has no static variables in a function either, and a constant one can do without.
            inner = {each.start for each in user_source.tokens(text)} - {each.start for each in self.declarations}
            text = re.sub(r"static(?=\s+const\b)", lambda word: " " * 6 if word.start() in inner else word[0], text)
        for each in self.declarations:
            if _PLACED.isdisjoint(each.words) and (
                self.dialect is CUDA or (self.dialect is METAL and not each.is_function)
            ):
                keywords[each.start] = "__device__ " if self.dialect is CUDA else "constant "
        text = user_source.inserted(text, keywords)
        return re.sub(r"\brestrict\b", "__restrict", text) if self.first.language == "c" else text


class ForeignCode:
    """All that one source calls."""

    def __init__(self, kernels: Sequence[Kernel], dialect: Dialect, helpers: Helpers) -> None:
        self._files: dict[str, _File] = {}
        self.names: set[str] = set()  # that a kernel's variables must not hide
        for call in (op.attr for kernel in kernels for op in kernel.body.walk() if op.name == "foreign"):
            if call.source not in self._files:
                namespace = f"user{len(self._files) + 1}" if self._files else "user"
                self._files[call.source] = _File(call, namespace, dialect, helpers)
            self._files[call.source].add(call)
            self.names.update(words(self._files[call.source].spelling(call.function)))
        files = self._files.values()
        self.includes = list(dict.fromkeys(line for file in files for line in file.includes()))
        self.definitions = [(file.definition(), frozenset(file.nodes)) for file in files]
        # The user's own words must not call up our helpers, but for these.
        used = (word for file in files for word in words(file.text) if word in ("INFINITY", "NAN", "__half"))
        self.needs = "\n".join([*used, *(text for file in files for text in file.stand_ins.values())])

    def call(self, terms: Terms, op: Op, args: list[Term]) -> Term:
        result, file = op.results[0].type, self._files[op.attr.source]
        assert isinstance(result, Scalar)
        types = [operand.type for operand in op.operands if isinstance(operand.type, Scalar)]
        # C has no floats of 8 or 16 bits, so they go in and out as floats.
        widened = (terms.exact(terms.cast(arg, dtype, _in_c(dtype)), _in_c(dtype)) for arg, dtype in zip(args, types))
        call: Expr = Call(file.spelling(op.attr.function), tuple(arg.expr for arg in widened))
        declared = file.functions.get(op.attr.function)
        returned = declared.words[: declared.words.index(declared.name)] if declared else []
        if [word for word in returned if word not in ("static", "inline")] != [terms.spell(_in_c(result))]:
            call = Cast(terms.spell(_in_c(result)), call)
        return terms.cast(Term(call, _in_c(result)), _in_c(result), result)


def _in_c(dtype: Scalar) -> Scalar:
    return F32 if dtype.is_fp8 else dtype.working
