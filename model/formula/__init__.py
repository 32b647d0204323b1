"""Reads a Formula's text, with Python's parser and never its evaluator, into the nodes that it stands for."""

from __future__ import annotations

import ast
import re
import textwrap
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial, reduce
from typing import Any, NamedTuple

from ikun.model.formula.calls import Arguments, BadKeyword, Callee, arranged
from ikun.model.ir.trampoline import Deep, run
from ikun.model.language.spellings import CAST_FIRST, CONSTANTS, FOLDS, LIBRARIES, METHODS, NUMPY, instead, unsupported
from ikun.model.language.standard import standard_functions
from ikun.model.language.types import MAX_RANK
from ikun.model.operators import OPERATORS
from ikun.model.operators.indexing import HOLE
from ikun.model.operators.scalar import MAX_LITERAL_BITS

MAX_LENGTH = 64 << 10
PRIVATE = "\0"  # ends the parameters of a lambda in the text, so that they capture no wire from outside it
FREE = "Free"  # the kind of a part that reads a port
METHOD = "Method"  # the kind of a part `x.name(...)`: an operator, unless `x` turns out to have a field of that name

BINARY = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.BitAnd: "bit_and", ast.BitOr: "bit_or", ast.BitXor: "bit_xor", ast.LShift: "shl",
    ast.RShift: "shr", ast.MatMult: "matmul",
}  # fmt: skip
UNARY = {ast.USub: "neg", ast.Invert: "bit_not", ast.Not: "not"}
COMPARE = {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
COMBINATORS = {"map": "Map", "filter": "Filter", "reduce": "Reduce"}
_FUNCTION_ARGUMENTS = {("scan", 0), ("tabulate", 0), ("astype", 1), ("bitcast", 1), ("limits", 0)}
_CONSTANTS = {bool: "BooleanConstant", int: "Constant", float: "FloatConstant", str: "StringConstant"}

Span = tuple[int, int]
Inputs = int | tuple[int | None, ...]  # None is a gap, which takes the parameter's default


class FormulaError(Exception):
    def __init__(self, message: str, span: Span | None = None, mend: str | None = None) -> None:
        super().__init__(message)
        self.message, self.span, self.mend = message, span, mend


class Part(NamedTuple):
    """A node that the text stands for. Its inputs are the places of earlier parts."""

    kind: str
    data: Mapping[str, Any]
    inputs: Mapping[str, Inputs]
    span: Span
    operand_spans: Mapping[tuple[str, int], Span]  # by port and position, where the text writes them out


@dataclass(frozen=True, slots=True)
class Formula:
    parts: tuple[Part, ...]
    root: int
    ports: tuple[str, ...]  # the free names, less those that are used only as built-in functions
    free: frozenset[str]
    labels: Mapping[int, str]  # the names that the text gives to parts


def parse(text: str, own: frozenset[str] = frozenset()) -> Formula:
    """`own` has the free names that the graph gives a meaning, which wins over NumPy's. Raises FormulaError."""
    if len(text) > MAX_LENGTH:
        raise FormulaError(f"the text is longer than the limit of {MAX_LENGTH >> 10} KB", mend="Split it into nodes.")
    return _read_short(text, own) if len(text) <= 500 else _read_long(text, own)


def _read(text: str, own: frozenset[str]) -> Formula:
    return _Reader(text, own).read()


_read_short, _read_long = lru_cache(8192)(_read), lru_cache(32)(_read)


def is_built_in(name: str) -> bool:
    """Whether a name that is nothing else is a function."""
    return name in OPERATORS or name in standard_functions()


def free_names(text: str) -> frozenset[str]:
    """The names that a wire could be given for: the ports, and also `np` and the built-in functions that it calls."""
    try:
        return parse(text).free
    except FormulaError:
        return frozenset()


def port_names(text: str) -> tuple[str, ...]:
    """A Formula's ports, in order of first use. None at all while the text does not parse."""
    try:
        return parse(text).ports
    except FormulaError:
        return ()


def _dotted(at: ast.expr) -> tuple[str, str]:
    """`a` and `b.c`, for `a.b` or `a.b.c`."""
    match at:
        case ast.Attribute(ast.Name(root), name):
            return root, name
        case ast.Attribute(ast.Attribute(ast.Name(root), first), second):
            return root, f"{first}.{second}"
    return "", ""


class _Reader:
    def __init__(self, text: str, own: frozenset[str]) -> None:
        self.own = own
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
            if isinstance(line, ast.AugAssign):
                raise self._refuse(line, "nothing changes in place", "Assign the name again, as in a = a + b.")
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

    def _add(self, at: ast.expr, kind: str, data: Mapping[str, Any], /, **inputs: Inputs) -> int:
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
        if value is None:
            return self._add(at, "Symbol", {"name": "None"})
        if type(value) not in _CONSTANTS:
            raise self._refuse(at, f"{value!r} is not a value that a graph can hold")
        if isinstance(value, int) and value.bit_length() > MAX_LITERAL_BITS:
            raise self._refuse(at, f"the literal has more than the limit of {MAX_LITERAL_BITS} bits")
        return self._add(at, _CONSTANTS[type(value)], {"value": value})

    def _operator(self, at: ast.expr, name: str, *args: int | None, **data: Any) -> int:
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
            case ast.BinOp(left=left, op=binary, right=right):
                return self._infix(at, BINARY[type(binary)], [left, right], (yield self._values([left, right])))
            case ast.UnaryOp(ast.USub(), ast.Constant(value=int() | float() as number)) if type(number) is not bool:
                return self._constant(at, -number)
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
                if isinstance(at, ast.Tuple) and any(isinstance(item, ast.Starred) for item in items):
                    return (yield from self._joined_shape(at))
                name = "tuple" if isinstance(at, ast.Tuple) else "array"
                return self._infix(at, name, items, (yield self._values(items)))
            case ast.Dict(keys=keys, values=items):
                pairs = [side for pair in zip(keys, items) for side in pair if side is not None]
                if not keys or len(pairs) != 2 * len(keys):
                    raise self._refuse(at, "a record is written {'x': a, 'y': b}")
                return self._operator(at, "record", *(yield self._values(pairs)))
            case ast.Attribute() if name := self._numpy_name(at):
                return self._numpy_value(at, name)
            case ast.Attribute(value=ast.Name() as record, attr=name):
                part = self._name(record, False, False, member=name)
                return self._operator(at, "member", part, self._constant(at, self._spelt(name)))
            case ast.Attribute(value=record, attr=name):
                return self._operator(at, "member", (yield self._value(record)), self._constant(at, self._spelt(name)))
            case ast.Subscript():
                return (yield from self._subscript(at))
            case ast.Starred():
                raise self._refuse(at, "`*` cannot unpack here", "It does so in a shape, and among reshape's sizes.")
            case ast.Lambda():
                return (yield from self._lambda(at))
            case ast.Call(ast.Name("float"), [ast.Constant("inf" | "+inf" | "-inf" | "nan" as word)], []) if (
                self._is_pythons("float")
            ):
                return self._constant(at, float(word))
            case ast.Call():
                return (yield from self._call(at))
            case ast.ListComp() | ast.GeneratorExp():
                raise self._refuse(at, "comprehensions are not part of formulas", "Write map(lambda v: ..., x).")
        raise self._refuse(at, "this Python syntax is not part of formulas")

    def _name(self, at: ast.Name, as_function: bool, called: bool, member: str = "") -> int:
        if at.id in self.names:
            return self.names[at.id]
        if at.id in ("inf", "nan"):
            return self._constant(at, float(at.id))
        name = self._spelt(at.id)
        self.free.add(name)
        if not (as_function and is_built_in(name)):
            start = self._span(at)[0]
            self.ports[name] = min(self.ports.get(name, start), start)
        return self._add(at, FREE, {"name": name, "called": called, "function": as_function, "member": member})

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

    def _joined_shape(self, at: ast.Tuple) -> Deep[int]:
        """`(*a, b)` is `a + (b,)`."""
        pieces = yield self._values(
            [e.value if isinstance(e, ast.Starred) else ast.copy_location(ast.Tuple([e]), e) for e in at.elts]
        )
        return reduce(partial(self._operator, at, "add"), pieces)  # type: ignore[no-any-return]

    def _is_pythons(self, name: str) -> bool:
        """Whether neither the text nor the graph has another meaning for the name."""
        if name not in self.names:
            self.free.add(name)
        return name not in self.names and name not in self.own

    def _numpy_name(self, at: ast.expr) -> str:
        """NAME, if this is an `np.NAME` that we have. Otherwise empty."""
        root, name = _dotted(at)
        return name if root == "np" and (name in NUMPY or name in CONSTANTS) and self._is_pythons("np") else ""

    def _numpy_value(self, at: ast.expr, name: str) -> int:
        if name in CONSTANTS:
            return self._constant(at, CONSTANTS[name])
        if name not in FOLDS:
            return self._operator(at, NUMPY[name])
        param = self._add(at, "Symbol", {"name": f"x{PRIVATE}"})
        body = self._operator(at, NUMPY[name], param, self._constant(at, None))
        return self._add(at, "Lambda", {"params": [f"x{PRIVATE}"]}, body=body)

    def _callee(self, at: ast.Call) -> Callee:
        match at.func:
            case ast.Attribute() if (name := self._numpy_name(at.func)) in NUMPY:
                return Callee(f"np.{name}", NUMPY[name], folds_all=name in FOLDS)
            case ast.Attribute(value=receiver, attr=name) if name in METHODS:
                return Callee(name, METHODS[name], folds_all=name in FOLDS, receiver=receiver)
            case ast.Name(id=name):
                is_own = name in self.names or name in self.own
                return Callee(name, name if name in OPERATORS else "", is_certain=not is_own)
        return Callee("this function", "")

    def _call(self, at: ast.Call) -> Deep[int]:
        callee = self._callee(at)
        try:
            call = arranged(callee, at)
        except BadKeyword as error:
            root, name = _dotted(at.func)
            if root == "np" and not callee.operator:  # the keyword is not what is wrong
                raise self._refuse(at.func, *unsupported(name.partition(".")[0], is_built_in(name))) from None
            if root in LIBRARIES and root not in self.names and (len(root) > 1 or not callee.operator):
                raise self._refuse(at.func, f"unknown name '{root}'", instead(root)) from None
            raise self._refuse(error.keyword, error.message, error.mend) from None
        is_combinator = callee.name in COMBINATORS and callee.name not in self.names
        args: list[int | None] = []
        for place, item in enumerate(call.args):
            takes_function = (is_combinator and place == 0) or (callee.operator, place) in _FUNCTION_ARGUMENTS
            args.append((yield self._value(item, as_function=takes_function)) if item else None)
        written = {("args", place): item for place, item in enumerate(call.args) if item}
        claim = {(keyword.arg, 0): keyword.value for keyword in at.keywords if keyword.arg == "associative"}
        if is_combinator:
            given = [arg for arg in args if arg is not None]
            return self._written(self._combinator(at, callee.name, given, call.settings), claim)
        type = (yield self._value(call.dtype, as_function=True)) if call.dtype else None
        if type is not None and callee.operator in CAST_FIRST and args:
            args[0] = self._operator(at, "astype", args[0], type)
        if callee.receiver:
            data = {"name": callee.name, "operator": callee.operator, "keywords": call.keywords, "given": len(at.args)}
            part = self._add(at, METHOD, data, args=tuple(args))
        elif callee.name.startswith("np."):
            if not args:
                raise self._refuse(at, f"{callee.name} is given no argument")
            part = self._operator(at, callee.operator, *args)
        else:
            func = yield self._value(at.func, as_function=True, called=bool(args))
            data = {"operator": callee.operator, **call.settings} if callee.operator else {}
            if call.axis or call.keepdims:
                return (yield from self._along_axis(at, callee.name, func, args, call))
            part = self._add(at, "Apply", data | {"keywords": call.keywords}, func=func, args=tuple(args))
        self._written(part, written | claim)
        return part if type is None else self._operator(at, "astype", part, type)

    def _along_axis(self, at: ast.Call, name: str, func: int, args: list[int | None], call: Arguments) -> Deep[int]:
        """Calls a function of the last axis with another axis moved there."""
        last = self._constant(at, -1)
        axis = last if not call.axis or ast.unparse(call.axis) == "-1" else (yield self._value(call.axis))
        moved = [arg if axis == last else self._operator(at, "moveaxis", arg, axis, last) for arg in args]
        result = self._add(at, "Apply", {}, func=func, args=tuple(moved))
        if "softmax" in name:
            return result if axis == last else self._operator(at, "moveaxis", result, last, axis)
        return self._operator(at, "expand_dims", result, axis) if call.keepdims else result

    def _combinator(self, at: ast.Call, name: str, args: list[int], data: dict[str, bool]) -> int:
        if name == "map" and len(args) >= 2:
            return self._add(at, "Map", data, f=args[0], x=tuple(args[1:]))
        ports = ("f", "init", "x") if name == "reduce" else ("f", "x")
        if len(args) != len(ports):
            raise self._refuse(at, f"wrong number of arguments: it is written {name}({', '.join(ports)})")
        return self._add(at, COMBINATORS[name], data, **dict(zip(ports, args)))

    def _subscript(self, at: ast.Subscript) -> Deep[int]:
        items = at.slice.elts if isinstance(at.slice, ast.Tuple) else [at.slice]
        if len(items) > MAX_RANK:
            raise self._refuse(at, "too many indices")
        pattern, holes = [], list[ast.expr]()
        for item in items:
            if isinstance(item, ast.Slice):
                bounds = [None if self._is_none(bound) else bound for bound in (item.lower, item.upper, item.step)]
                pattern.append(":".join(HOLE * bool(bound) for bound in bounds).removesuffix(":"))
                holes += filter(None, bounds)
            elif self._is_none(item) or (isinstance(item, ast.Constant) and item.value is ...):
                pattern.append("None" if self._is_none(item) else "...")
            else:
                pattern.append(HOLE)
                holes.append(item)
        array, *args = yield self._values([at.value, *holes])
        if set(pattern) == {HOLE}:
            return self._operator(at, "get_index", array, *args)
        if pattern == [f"{HOLE}:{HOLE}"]:
            return self._operator(at, "slice", array, *args)
        if not pattern:
            raise self._refuse(at, "the subscript is empty")
        return self._operator(at, "subscript", array, self._constant(at, ", ".join(pattern)), *args)

    def _is_none(self, at: ast.expr | None) -> bool:
        if isinstance(at, ast.Attribute):
            return at.attr == "newaxis" and bool(self._numpy_name(at))
        return isinstance(at, ast.Constant) and at.value is None
