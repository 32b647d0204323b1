"""The user's own functions (CrossLangCall), made callable from a kernel on each target."""

import re
from collections.abc import Iterator, Sequence

from ikun.emit.dialect import CPU, CUDA, METAL, Dialect
from ikun.emit.helpers import Helpers, words
from ikun.emit.terms import Term, Terms
from ikun.emit.tree import Call, Cast
from ikun.lowering.kernel.ir import Kernel, Op
from ikun.model.errors import Diagnostic, GraphError, Severity
from ikun.model.ir.node import Foreign
from ikun.model.ir.scalars import F32, Scalar

_C_HEADERS = (
    r"(?:(?:tg)?math|stdint|stdbool|stddef|stdlib|limits|float|inttypes)\.h|c(?:math|stdint|stddef|stdlib|limits|float)"
)
_INCLUDE = re.compile(r"^[ \t]*#[ \t]*(?:include[ \t]*[<\"]([^>\"\n]*)[>\"]|pragma[ \t]+once).*\n?", re.MULTILINE)
_TOKEN = re.compile(
    r"""(?P<skip>//[^\n]*|/\*.*?\*/|^[ \t]*\#(?:\\\n|[^\n])*)|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|\S""",
    re.DOTALL | re.MULTILINE,
)

# C's maths, by the number of arguments
_MATHS = {
    **dict.fromkeys(
        [
            "exp",
            "exp2",
            "expm1",
            "log",
            "log2",
            "log10",
            "log1p",
            "sqrt",
            "cbrt",
            "sin",
            "cos",
            "tan",
            "asin",
            "acos",
            "atan",
            "sinh",
            "cosh",
            "tanh",
            "asinh",
            "acosh",
            "atanh",
            "erf",
            "erfc",
            "lgamma",
            "tgamma",
            "fabs",
            "floor",
            "ceil",
            "trunc",
            "round",
            "rint",
            "nearbyint",
        ],
        1,
    ),
    **dict.fromkeys(["pow", "atan2", "hypot", "fmod", "remainder", "fmin", "fmax", "fdim", "copysign", "nextafter"], 2),
    "fma": 3,
}
_METAL_LACKS = {"lgamma", "tgamma", "remainder"}
_METAL_RECIPES = {
    "cbrt": "copysign(precise::pow(fabs(a), 1.0f / 3), a)",
    "hypot": "isinf(a) || isinf(b) ? INFINITY : a == 0 && b == 0 ? 0.0f : fmax(fabs(a), fabs(b)) * precise::sqrt(1 + precise::pow(fmin(fabs(a), fabs(b)) / fmax(fabs(a), fabs(b)), 2.0f))",
    "nearbyint": "rint(a)",
    **{name: f"metal::{name}(a)" for name in ("round", "trunc", "rint", "fabs")},
}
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


class ForeignCode:
    """Each file gets a namespace, so that its names meet neither another's nor ours."""

    def __init__(self, kernels: Sequence[Kernel], dialect: Dialect, helpers: Helpers) -> None:
        self.dialect, self.helpers = dialect, helpers
        self.includes: list[str] = []
        self.glue = ""  # code that may mention the library's types and macros
        self._files: dict[str, list[Foreign]] = {}
        self.names: set[str] = {"user"}
        for foreign in (op.attr for kernel in kernels for op in kernel.body.walk() if op.name == "foreign"):
            if foreign.language not in ("c", dialect.name):
                raise self._refusal(foreign, f"it is written in {foreign.language}", "Write it in C to run anywhere.")
            if not re.fullmatch(r"[A-Za-z_]\w*(::[A-Za-z_]\w*)*", foreign.function, re.ASCII):
                raise self._refusal(foreign, f"{foreign.function!r} is not the name of a function")
            self._files.setdefault(self._text(foreign), []).append(foreign)
            self.names |= {*words(foreign.function), *re.findall(r"#\s*define\s+(\w+)", foreign.source)}
        self._spaces = {text: f"user{number if number > 1 else ''}" for number, text in enumerate(self._files, 1)}
        self.names.update(self._spaces.values())

    def _refusal(self, foreign: Foreign, reason: str, mend: str | None = None) -> GraphError:
        message = f"{foreign.function} cannot be called from {self.dialect.title}: {reason}"
        return GraphError(
            Diagnostic(foreign.node, Severity.ERROR, message, self.dialect.name, mend, title="CrossLangCall")
        )

    @staticmethod
    def _text(foreign: Foreign) -> str:
        return foreign.source.replace("\r\n", "\n").replace("\r", "\n").removeprefix("\ufeff").strip()

    def call(self, terms: Terms, op: Op, args: list[Term]) -> Term:
        foreign, result = op.attr, op.results[0].type
        assert isinstance(result, Scalar)
        text = self._text(foreign)
        own = text or foreign.function in self._stand_ins(foreign.function, foreign)
        function = f"{self._spaces[text]}::{foreign.function}" if own else foreign.function
        types = [operand.type for operand in op.operands if isinstance(operand.type, Scalar)]
        call = Call(function, tuple(terms.exact(arg, dtype).expr for arg, dtype in zip(args, types)))
        # The function may return another type than the node says; a built-in's may depend on the target.
        declared = re.search(rf"\b{terms.spell(result)}\s+{foreign.function}\s*\(", text)
        return Term(call if declared else Cast(terms.spell(result), call), result)

    def definitions(self) -> list[tuple[str, frozenset[str]]]:
        found = []
        for text, calls in self._files.items():
            mentioned = text or " ".join(call.function for call in calls)
            stand_ins = list(self._stand_ins(mentioned, calls[0]).values())
            code = self._adapted(_INCLUDE.sub(self._include, text).strip(), calls[0])
            self.glue += "\n".join(["", *stand_ins, *(word for word in ("INFINITY", "NAN") if word in words(code))])
            if stand_ins or code:
                space, undone = (
                    self._spaces[text],
                    dict.fromkeys(re.findall(r"^\s*#\s*define\s+(\w+)", code, re.MULTILINE)),
                )
                parts = [f"namespace {space} {{", *stand_ins, code, *(f"#undef {name}" for name in undone)]
                body = "\n".join([*filter(None, parts), f"}}  // namespace {space}"])
                found.append((body, frozenset(call.node for call in calls)))
        return found

    def _include(self, line: re.Match[str]) -> str:
        """Moves a header out of the namespace. C's own are left out, as only nvcc has them."""
        if line[1] and not re.fullmatch(_C_HEADERS, line[1]) and line[0].strip() not in self.includes:
            self.includes.append(line[0].strip())
        return ""

    def _stand_ins(self, text: str, foreign: Foreign) -> dict[str, str]:
        """What `text` would have had from C's headers."""
        dialect, found = self.dialect, {}
        tokens = [token[0] for token in _TOKEN.finditer(text) if not token["skip"] or token[0].lstrip().startswith("#")]
        defined = {name for declaration in _declarations(text) if foreign.source and (name := _declared(declaration))}
        for word in words(" ".join(tokens)):
            if word in defined:
                continue
            if word in _INTEGERS and dialect is not METAL:
                found[word] = f"using {word} = {dialect.types[_INTEGERS[word]]};"
            elif word == "size_t" and dialect is CPU:
                found[word] = "using size_t = decltype(sizeof 0);"
            elif word in _CONSTANTS:
                found[word] = f"#ifndef {word}\n#define {word} {_CONSTANTS[word]}\n#endif"
            elif (
                foreign.language == "c"
                and dialect is not CUDA
                and (not foreign.source or re.search(rf"\b{word}\s*\(", text))
            ):
                if definition := self._maths(word, foreign):
                    found[word] = definition
        return found

    def _maths(self, word: str, foreign: Foreign) -> str | None:
        dialect = self.dialect
        if dialect is CPU and word in ("isnan", "isinf", "isfinite", "signbit"):
            return f"{dialect.inline} bool {word}(double a) {{ return __builtin_{word}(a); }}"
        if dialect is CPU and word == "abs":
            return f"template <typename T> {dialect.inline} T abs(T a) {{ return a < 0 ? -a : a; }}"
        name = word if word in _MATHS else word.removesuffix("f")
        if name not in _MATHS:
            return None
        names = "abc"[: _MATHS[name]]
        arguments, dtype = ", ".join(names), "double" if name == word and dialect is CPU else "float"
        if dialect is CPU:
            value = f"__builtin_{word}({arguments})"
        elif name in _METAL_LACKS:
            raise self._refusal(foreign, f"Metal has no {name}", "Write it out in the source file.")
        elif name in _METAL_RECIPES:
            value = _METAL_RECIPES[name]
        elif name in ("erf", "erfc", "expm1", "log1p"):
            value = "1 - " * (name == "erfc") + f"{self.helpers.function(name.removesuffix('c'), F32)}(a)"
        else:
            value = f"{'metal' if name in ('fdim', 'nextafter', 'copysign', 'fma') else 'precise'}::{name}({arguments})"
        return (
            f"{dialect.inline} {dtype} {word}({', '.join(f'{dtype} {each}' for each in names)}) {{ return {value}; }}"
        )

    def _adapted(self, text: str, foreign: Foreign) -> str:
        """`text` with the words that a GPU needs on its functions, tables and pointers."""
        edits: dict[int, str] = {}
        if self.dialect is METAL and foreign.language == "c":
            if any(token[0] == "double" for token in _TOKEN.finditer(text)):
                raise self._refusal(foreign, "it uses double, which Metal lacks", "Use float.")
            edits |= _thread_pointers(text)
        for declaration in _declarations(text):
            spelt = [token[0] for token in declaration]
            if _declared(declaration) is None or _PLACED.intersection(spelt):
                continue
            start = next(
                (token for token in declaration if token[0] != "extern" and token[0][0] != '"'), declaration[0]
            )
            if spelt[0] == "template":
                start = declaration[spelt.index(">") + 1] if ">" in spelt[:-1] else start
            if self.dialect is CUDA:
                edits[start.start()] = "__device__ "
            elif self.dialect is METAL and not _is_function(spelt):
                edits[start.start()] = "constant "
        for place in sorted(edits, reverse=True):
            text = text[:place] + edits[place] + text[place:]
        return re.sub(r"\brestrict\b", "__restrict", text) if foreign.language == "c" else text


_PLACED = frozenset(
    {"__device__", "__global__", "__constant__", "__shared__", "constant", "kernel", "typedef", "using"}
)
_SCALAR_POINTER = re.compile(
    r"(?:const\s+)?(?:(?:unsigned|signed|float|int|short|char|long|bool|u?int\d+_t)\s*)+(?:const\s*)?\*"
)


def _declarations(text: str) -> Iterator[list[re.Match[str]]]:
    """The tokens of each declaration outside any function, but for those in braces."""
    tokens: list[re.Match[str]] = []
    depth = 0
    for token in _TOKEN.finditer(text):
        word = token[0]
        if token["skip"]:
            continue
        spelt = [each[0] for each in tokens] if word in "{}" and depth <= 1 else []
        if not depth and (word == "}" or (word == "{" and (spelt[:1] == ["namespace"] or spelt == ["extern", '"C"']))):
            tokens = []  # what stands in these braces is outside any function too
            continue
        depth += (word == "{") - (word == "}")
        if not depth and (word == ";" or (word == "}" and _is_function(spelt))):
            if tokens:
                yield tokens
            tokens = []
        elif not depth:
            tokens.append(token)


def _is_function(spelt: list[str]) -> bool:
    return "(" in spelt and "=" not in spelt[: spelt.index("(")] and "[" not in spelt[: spelt.index("(")]


def _declared(declaration: list[re.Match[str]]) -> str | None:
    """The name of the function or variable, if it is one."""
    spelt = [token[0] for token in declaration]
    if spelt[0] in ("static_assert", "_Static_assert") or (
        spelt[0] in ("struct", "enum", "union", "class") and (len(spelt) < 3 or spelt[-1] == "}")
    ):
        return None
    end = next((at for at, word in enumerate(spelt) if word in "([="), len(spelt))
    return spelt[end - 1] if end > 1 else None


def _thread_pointers(text: str) -> dict[int, str]:
    """Metal asks where a pointer points. A scalar function has only its own variables to point to."""
    starts = {token.start() for token in _TOKEN.finditer(text) if not token["skip"]}
    return {found.start(): "thread " for found in _SCALAR_POINTER.finditer(text) if found.start() in starts}
