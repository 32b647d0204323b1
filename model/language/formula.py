"""Reads a Formula's text, with Python's parser and never its evaluator, into the nodes that it stands for."""

from __future__ import annotations

import ast
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from ikun.model.ir.trampoline import Deep, run
from ikun.model.language.types import MAX_RANK
from ikun.model.operators import OPERATORS
from ikun.model.operators.scalar import MAX_LITERAL_BITS

MAX_LENGTH = 64 << 10
PRIVATE = "\0"  # ends the parameters of a lambda in the text, so that they capture no wire from outside it
FREE = "Free"  # the kind of a part that reads a port

BINARY = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "bit_and", ast.BitOr: "bit_or", ast.BitXor: "bit_xor", ast.LShift: "shl",
    ast.RShift: "shr",
}  # fmt: skip
UNARY = {ast.USub: "neg", ast.Invert: "bit_not", ast.Not: "not"}
COMPARE = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
COMBINATORS = {"map": "Map", "filter": "Filter", "reduce": "Reduce"}
_CONSTANTS = {bool: "BooleanConstant", int: "Constant", float: "FloatConstant", str: "StringConstant"}

Span = tuple[int, int]


class FormulaError(Exception):
    def __init__(self, message: str, span: Span | None = None, mend: str | None = None) -> None:
        super().__init__(message)
        self.message, self.span, self.mend = message, span, mend


class Part(NamedTuple):
    """A node that the text stands for. Its inputs are the places of earlier parts."""

    kind: str
    data: Mapping[str, Any]
    inputs: Mapping[str, int | tuple[int, ...]]
    span: Span
    operand_spans: Mapping[tuple[str, int], Span]  # by port and position, where the text writes them out


@dataclass(frozen=True, slots=True)
class Formula:
    parts: tuple[Part, ...]
    root: int
    ports: tuple[str, ...]  # the free names, less those that are used only as operators
    free: frozenset[str]
    labels: Mapping[int, str]  # the names that the text gives to parts


def parse(text: str) -> Formula:
    """Raises FormulaError."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"the text is longer than the limit of {MAX_LENGTH >> 10} KB", mend="Split it into nodes.")
    return _read_short(text) if len(text) <= 500 else _read_long(text)


def _read(text: str) -> Formula:
    return _Reader(text).read()


_read_short, _read_long = lru_cache(8192)(_read), lru_cache(32)(_read)


def port_names(text: str) -> tuple[str, ...]:
    """A Formula's ports, in order of first use. None at all while the text does not parse."""
    try:
        return parse(text).ports
    except FormulaError:
        return ()


class _Reader:
    def __init__(self, text: str) -> None:
        self.parts: list[Part] = []
        self.names: dict[str, int] = {}  # assigned names and the parameters in scope
        self.free: set[str] = set()
        self.labels: dict[int, str] = {}
        self.ports: dict[str, int] = {}  # with the offset of the first use
        # Python folds look-alike letters in names (the micro sign becomes mu); a port keeps the user's spelling.
        self.spelling = {unicodedata.normalize("NFKC", word): word for word in re.findall(r"\w+", text)}
        written = re.findall(r"[^\r\n]*(?:\r\n|\r|\n|$)", text)
        self.source = textwrap.dedent("\n".join(line.rstrip("\r\n") for line in written))
        self.lines = self.source.split("\n")
        self.starts, offset = [], 0
        for line, dedented in zip(written, self.lines):
            self.starts.append(offset + len(line.rstrip("\r\n")) - len(dedented))
            offset += len(line)

    def read(self) -> Formula:
        *assignments, last = self._statements()
        for line in assignments:
            if not isinstance(line, ast.Assign):
                raise self._refuse(line, "only lines of `name = expression` may come before the last expression")
            value = run(self._value(line.value))
            for target in line.targets:
                self._assign(target, value)
        if not isinstance(last, ast.Expr):
            raise self._refuse(last, "the last line must be an expression, which is the Formula's value")
        root = run(self._value(last.value))
        ports = tuple(sorted(self.ports, key=self.ports.__getitem__))
        return Formula(tuple(self.parts), root, ports, frozenset(self.free), self.labels)

    def _statements(self) -> list[ast.stmt]:
        try:
            with warnings.catch_warnings(action="ignore"):
                statements = ast.parse(self.source).body
        except SyntaxError as error:
            line = min(error.lineno or 1, len(self.lines))
            start = self.starts[line - 1] + min(max((error.offset or 1) - 1, 0), len(self.lines[line - 1]))
            raise FormulaError(f"line {line}: {error.msg}", (start, start + 1)) from None
        except (RecursionError, MemoryError):
            raise FormulaError("the text is nested too deeply", mend="Name some parts on lines of their own.") from None
        except ValueError:
            raise FormulaError("the text holds a character that is not allowed") from None
        if not statements:
            raise FormulaError("the text is empty", mend="Write an expression, such as `x * 2`.")
        return statements

    def _span(self, at: ast.expr | ast.stmt | ast.keyword) -> Span:
        return self._offset(at.lineno, at.col_offset), self._offset(at.end_lineno or at.lineno, at.end_col_offset or 0)

    def _offset(self, line: int, byte: int) -> int:
        text = self.lines[line - 1]
        return self.starts[line - 1] + (byte if text.isascii() else len(text.encode()[:byte].decode()))

    def _refuse(self, at: ast.expr | ast.stmt | ast.keyword, message: str, mend: str | None = None) -> FormulaError:
        return FormulaError(message, self._span(at), mend)

    def _spelt(self, name: str) -> str:
        return name if name.isascii() else self.spelling.get(name, name)

    def _add(self, at: ast.expr, kind: str, data: Mapping[str, Any], /, **inputs: int | tuple[int, ...]) -> int:
        self.parts.append(Part(kind, data, inputs, self._span(at), {}))
        return len(self.parts) - 1

    def _written(self, part: int, operands: Mapping[tuple[str, int], ast.expr]) -> int:
        self.parts[part] = self.parts[part]._replace(
            operand_spans={at: self._span(item) for at, item in operands.items()}
        )
        return part

    def _infix(self, at: ast.expr, name: str, items: Sequence[ast.expr], args: Sequence[int]) -> int:
        return self._written(
            self._operator(at, name, *args), {("args", place): item for place, item in enumerate(items)}
        )

    def _constant(self, at: ast.expr, value: object) -> int:
        if type(value) not in _CONSTANTS:
            raise self._refuse(at, f"{value!r} is not a value that a graph can hold")
        if isinstance(value, int) and value.bit_length() > MAX_LITERAL_BITS:
            raise self._refuse(at, f"the literal has more than the limit of {MAX_LITERAL_BITS} bits")
        return self._add(at, _CONSTANTS[type(value)], {"value": value})

    def _operator(self, at: ast.expr, name: str, *args: int, **data: Any) -> int:
        return self._add(at, "Extension", {"name": name, **data}, args=args)

    def _choice(self, at: ast.expr, cond: int, then: int, otherwise: int) -> int:
        return self._add(at, "Choice", {}, cond=cond, then=then, **{"else": otherwise})

    def _assign(self, target: ast.expr, value: int) -> None:
        if isinstance(target, ast.Name):
            self.names[target.id] = value
            self.labels.setdefault(value, self._spelt(target.id))
        elif isinstance(target, ast.Tuple | ast.List):
            for place, item in enumerate(target.elts):
                index = self._constant(item, place)
                self._assign(item, self._operator(item, "get_index", value, index, unpacks=len(target.elts)))
        else:
            raise self._refuse(target, "only a name can be assigned to", "A StateUpdate node replaces elements.")

    def _values(self, items: Sequence[ast.expr]) -> Deep[list[int]]:
        values = []
        for item in items:
            values.append((yield self._value(item)))
        return values

    def _value(self, at: ast.expr, as_function: bool = False, called: bool = False) -> Deep[int]:
        match at:
            case ast.Constant(value=value):
                return self._constant(at, value)
            case ast.Name():
                return self._name(at, as_function, called)
            case ast.BinOp(op=ast.MatMult()):
                raise self._refuse(at, "there is no @ operator", "Use dot(a, b) for vectors, and map it over rows.")
            case ast.BinOp(left=left, op=binary, right=right):
                return self._infix(at, BINARY[type(binary)], [left, right], (yield self._values([left, right])))
            case ast.UnaryOp(op=unary, operand=operand):
                part: int = yield self._value(operand)
                return self._operator(at, UNARY[type(unary)], part) if type(unary) in UNARY else part
            case ast.BoolOp(op=logic, values=items):
                return self._chain(at, isinstance(logic, ast.And), (yield self._values(items)))
            case ast.Compare(left=left, ops=relations, comparators=items):
                if any(type(relation) not in COMPARE for relation in relations):
                    raise self._refuse(at, "`in` and `is` are not part of formulas", "Compare with == or !=.")
                items = [left, *items]
                sides = yield self._values(items)
                names = (COMPARE[type(relation)] for relation in relations)
                tests = [self._infix(at, name, items[k : k + 2], sides[k : k + 2]) for k, name in enumerate(names)]
                return self._chain(at, True, tests)
            case ast.IfExp(test=test, body=body, orelse=otherwise):
                part = self._choice(at, *(yield self._values([test, body, otherwise])))
                return self._written(part, {("then", 0): body, ("else", 0): otherwise})
            case ast.Tuple(elts=items) | ast.List(elts=items):
                if not items:
                    raise self._refuse(at, "an empty tuple or list has no type", "full(0, v) is an empty array.")
                name = "tuple" if isinstance(at, ast.Tuple) else "array"
                return self._infix(at, name, items, (yield self._values(items)))
            case ast.Dict(keys=keys, values=items):
                pairs = [side for pair in zip(keys, items) for side in pair if side is not None]
                if not keys or len(pairs) != 2 * len(keys):
                    raise self._refuse(at, "a record is written {'x': a, 'y': b}")
                return self._operator(at, "record", *(yield self._values(pairs)))
            case ast.Attribute(value=record, attr=name):
                return self._operator(at, "member", (yield self._value(record)), self._constant(at, self._spelt(name)))
            case ast.Subscript(value=array, slice=index):
                items = index.elts if isinstance(index, ast.Tuple) else [index]
                if len(items) > MAX_RANK:
                    raise self._refuse(at, "too many indices")
                places = [place for place, item in enumerate(items) if _is_index(item)]
                if places and places[-1] - places[0] >= len(places):
                    return (yield from self._scattered_subscript(at, (yield self._value(array)), items, places))
                return (yield from self._subscript(at, (yield self._value(array)), items))
            case ast.Lambda():
                return (yield from self._lambda(at))
            case ast.Call():
                return (yield from self._call(at))
            case ast.ListComp() | ast.GeneratorExp():
                raise self._refuse(at, "comprehensions are not part of formulas", "Write map(lambda v: ..., x).")
        raise self._refuse(at, "this Python syntax is not part of formulas")

    def _name(self, at: ast.Name, as_function: bool, called: bool) -> int:
        if at.id in self.names:
            return self.names[at.id]
        if at.id in ("inf", "nan"):
            return self._constant(at, float(at.id))
        name = self._spelt(at.id)
        self.free.add(name)
        if not (as_function and name in OPERATORS):
            start = self._span(at)[0]
            self.ports[name] = min(self.ports.get(name, start), start)
        return self._add(at, FREE, {"name": name, "called": called})

    def _chain(self, at: ast.expr, every: bool, tests: list[int]) -> int:
        """`and` or `or` of the tests: each is evaluated only if those before it leave the answer open."""
        result = tests[-1]
        for test in tests[-2::-1]:
            known = self._constant(at, not every)
            result = self._choice(at, test, result, known) if every else self._choice(at, test, known, result)
        return result

    def _lambda(self, at: ast.Lambda) -> Deep[int]:
        signature = at.args
        if signature.vararg or signature.kwarg or signature.kwonlyargs or signature.posonlyargs or signature.defaults:
            raise self._refuse(at, "a lambda takes plain parameters only")
        params = [self._spelt(arg.arg) + PRIVATE for arg in signature.args]
        if len(set(params)) < len(params):
            raise self._refuse(at, "two parameters of this lambda have one name")
        shadowed = {arg.arg: self.names[arg.arg] for arg in signature.args if arg.arg in self.names}
        self.names |= {arg.arg: self._add(at, "Symbol", {"name": name}) for arg, name in zip(signature.args, params)}
        body = yield self._value(at.body)
        for arg in signature.args:
            del self.names[arg.arg]
        self.names |= shadowed
        return self._add(at, "Lambda", {"params": params}, body=body)

    def _call(self, at: ast.Call) -> Deep[int]:
        name = at.func.id if isinstance(at.func, ast.Name) else ""
        built_in = name not in self.names and name in COMBINATORS
        operator = OPERATORS.get(name)
        items, data, written = list(at.args), {}, {}
        params = ("f", "init", "x") if name == "reduce" else operator.params if operator else ()
        named = {keyword.arg: keyword for keyword in at.keywords}
        if name in ("reduce", "scan") and (claim := named.pop("associative", None)):
            if not isinstance(claim.value, ast.Constant) or not isinstance(claim.value.value, bool):
                raise self._refuse(claim, "associative must be True or False")
            data["associative"], written["associative", 0] = claim.value.value, claim.value
        while len(items) < len(params) and params[len(items)] in named:
            items.append(named.pop(params[len(items)]).value)
        for keyword in named.values():
            mend = f"It is written {operator.signature}." if operator else "Give the arguments in order."
            raise self._refuse(
                keyword, f"{name or 'this function'} takes no argument '{keyword.arg or '**'}' here", mend
            )
        takes_function = built_in or name in ("scan", "tabulate")
        args = []
        for place, item in enumerate(items):
            args.append((yield self._value(item, as_function=takes_function and place == 0)))
        if built_in:
            return self._written(self._combinator(at, name, args, data), written)
        func = yield self._value(at.func, as_function=True, called=bool(args))
        part = self._add(at, "Apply", {"operator": name, **data} if operator else {}, func=func, args=tuple(args))
        return self._written(part, written | {("args", place): item for place, item in enumerate(items)})

    def _combinator(self, at: ast.Call, name: str, args: list[int], data: dict[str, bool]) -> int:
        if name == "map" and len(args) >= 2:
            return self._add(at, "Map", data, f=args[0], x=tuple(args[1:]))
        ports = ("f", "init", "x") if name == "reduce" else ("f", "x")
        if len(args) != len(ports):
            raise self._refuse(at, f"wrong number of arguments: it is written {name}({', '.join(ports)})")
        return self._add(at, COMBINATORS[name], data, **dict(zip(ports, args)))

    def _subscript(self, at: ast.expr, array: int, items: Sequence[ast.expr], axis: int = 0) -> Deep[int]:
        """`array[items]`, where the items start at `axis`. Later axes go first, so that earlier ones stay put."""
        if not items:
            return array
        first = items[0]
        if _is_constant(first, ...):
            if not all(_is_constant(item, None) for item in items[1:]):
                raise self._refuse(first, "only None can follow `...`", "Write a `:` for each axis.")
            for _ in items[1:]:
                array = self._operator(at, "expand", array, self._constant(at, -1))
            return array
        if _is_constant(first, None):
            array = yield self._subscript(at, array, items[1:], axis)
            return self._operator(at, "expand", array, self._constant(first, axis))
        if isinstance(first, ast.Slice) and not (first.lower or first.upper or first.step):
            return (yield from self._subscript(at, array, items[1:], axis + 1))
        if axis:
            row = self._row(at)
            return self._over_rows(at, array, row, (yield self._subscript(at, row, items, axis - 1)))
        if isinstance(first, ast.Slice):
            return (yield from self._subscript(at, (yield self._slice(at, array, first)), items[1:], 1))
        count = next((place for place, item in enumerate(items) if not _is_index(item)), len(items))
        array = yield self._subscript(at, array, items[count:], count)
        return self._operator(at, "get_index", array, *(yield self._values(items[:count])))

    def _scattered_subscript(self, at: ast.expr, array: int, items: Sequence[ast.expr], places: list[int]) -> Deep[int]:
        """`x[i, :, j]`. As in NumPy, the axes of index arrays that stand apart come first in the result."""
        array = yield self._subscript(at, array, [ast.Slice() if _is_index(item) else item for item in items])
        for goal, place in enumerate(places):
            for axis in reversed(range(goal, place)):
                array = self._swapped(at, array, axis)
        return self._operator(at, "get_index", array, *(yield self._values([items[place] for place in places])))

    def _swapped(self, at: ast.expr, array: int, axis: int) -> int:
        """With `axis` and the next exchanged. `permute` would need the rank, which is not known yet."""
        if not axis:
            return self._operator(at, "transpose", array)
        row = self._row(at)
        return self._over_rows(at, array, row, self._swapped(at, row, axis - 1))

    def _row(self, at: ast.expr) -> int:
        return self._add(at, "Symbol", {"name": f"row{len(self.parts)}{PRIVATE}{PRIVATE}"})

    def _over_rows(self, at: ast.expr, array: int, row: int, body: int) -> int:
        function = self._add(at, "Lambda", {"params": [self.parts[row].data["name"]]}, body=body)
        return self._add(at, "Map", {}, f=function, x=(array,))

    def _slice(self, at: ast.expr, array: int, bounds: ast.Slice) -> Deep[int]:
        if bounds.lower or bounds.upper:
            start = (yield self._value(bounds.lower)) if bounds.lower else self._constant(at, 0)
            stop = (yield self._value(bounds.upper)) if bounds.upper else self._operator(at, "len", array)
            array = self._operator(at, "slice", array, start, stop)
        match bounds.step:
            case None:
                return array
            case ast.Constant(value=int(stride)) if stride > 0:
                backwards = False
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int(stride))) if stride and not (
                bounds.lower or bounds.upper
            ):
                backwards = True
            case _:
                raise self._refuse(bounds, "a step must be a positive literal, or a negative one with no bounds")
        length = self._operator(at, "len", array)
        if stride == 1:  # so that the size is plainly the same
            places = self._operator(at, "iota", length)
        else:
            step, padded = self._constant(at, stride), self._operator(at, "add", length, self._constant(at, stride - 1))
            count = self._operator(at, "floordiv", padded, step)
            places = self._operator(at, "mul", self._operator(at, "iota", count), step)
        if backwards:
            places = self._operator(at, "sub", self._operator(at, "sub", length, self._constant(at, 1)), places)
        return self._operator(at, "get_index", array, places)


def _is_constant(at: ast.expr, value: object) -> bool:
    return isinstance(at, ast.Constant) and at.value is value


def _is_index(at: ast.expr) -> bool:
    return not (isinstance(at, ast.Slice) or _is_constant(at, None) or _is_constant(at, ...))
