"""The C tree as lines of text."""

import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from ikun.emit.c import tree
from ikun.emit.c.dialect import Dialect
from ikun.emit.c.tree import Binary, Block, Call, Conditional, Expr, Origins, Statement, Unary
from ikun.lowering.kernel.names import ascii_text

COLUMNS = 110
INDENT = "    "

_LEVELS = ["||", "&&", "|", "^", "&", "== !=", "< <= > >=", "<< >>", "+ -", "* / %"]
_BINDS = {operator: level for level, operators in enumerate(_LEVELS, 1) for operator in operators.split()}
_PREFIX, _POSTFIX = len(_LEVELS) + 1, len(_LEVELS) + 2
_BITWISE = frozenset({"|", "^", "&", "<<", ">>"})
_COMPARISONS = frozenset({"==", "!=", "<", "<=", ">", ">="})
_COMPOUND = _BITWISE | {"+", "-", "*", "/", "%"}
_COMMUTATIVE = frozenset({"+", "*", "|", "^", "&"})
_PRAGMAS = {"full": "unroll", "simd": "clang loop vectorize(enable)", "scalar": "clang loop vectorize(disable)"}


class Line(NamedTuple):
    text: str
    origins: Origins = frozenset()


def comment(text: str, indent: str = "", origins: Origins = frozenset()) -> list[Line]:
    """Any text as `//` lines of ASCII, none of which can end early, run on into the next, or hide what it holds."""
    lines = []
    for paragraph in text.split("\n"):
        shown = paragraph if paragraph.isprintable() else "".join(_visible(character) for character in paragraph)
        shown = ascii_text(shown)
        shown = shown.replace("*/", "* /").replace("/*", "/ *").replace("??/", "? ?/")
        room = max(COLUMNS - len(indent) - 3, 40)
        parts = [shown]
        if len(shown) > room:
            margin = shown[: len(shown) - len(shown.lstrip())]
            parts = textwrap.wrap(shown, room, subsequent_indent=margin and margin + INDENT, break_on_hyphens=False)
        for part in map(str.rstrip, parts):
            stop = "." * part.endswith("\\")
            lines.append(Line(f"{indent}// {part}{stop}".rstrip(), origins))
    return lines


def _remarked(code: str, statement: Statement) -> str:
    room = COLUMNS - len(code) - 5
    if not isinstance(statement, tree.Evaluate) or not statement.remark or room < 16:
        return code
    return f"{code}  {comment(textwrap.shorten(ascii_text(statement.remark), room, placeholder='...'))[0].text}"


def _visible(character: str) -> str:
    return character if character.isprintable() else character.encode("unicode_escape").decode()


def _binds(expr: Expr) -> int:
    if type(expr) is Binary:
        return _BINDS[expr.operator]
    return 0 if type(expr) is Conditional else _PREFIX if type(expr) is Unary else _POSTFIX


def _brackets(expr: Expr) -> tuple[str, str]:
    return ("{", "}") if type(expr) is tree.Braces else ("(", ")")


def _needs_parentheses(parent: Binary, operand: Expr, on_the_right: bool) -> bool:
    level, inner = _BINDS[parent.operator], _binds(operand)
    if inner < level or (inner == level and on_the_right and parent.operator not in ("&&", "||")):
        return True
    if type(operand) is not Binary or operand.operator == parent.operator not in _COMPARISONS:
        return False
    # C does without these, but readers and compilers' warnings ask for them.
    return (
        parent.operator in _BITWISE
        or (operand.operator in _BITWISE and parent.operator in _COMPARISONS)
        or (parent.operator == "||" and operand.operator == "&&")
        or (parent.operator in _COMPARISONS and operand.operator in _COMPARISONS)
    )


def _starts_paragraph(previous: Statement, statement: Statement, outermost: bool) -> bool:
    if isinstance(previous, tree.Comment):
        return False
    after_block = isinstance(previous, tree.If | tree.For | tree.While)
    return isinstance(statement, tree.Comment) or (outermost and after_block and isinstance(statement, tree.Declare))


class Printer:
    def __init__(self, dialect: Dialect) -> None:
        self.dialect = dialect

    def show(self, expr: Expr) -> str:
        """`expr` on one line."""
        if expr.shown is None:
            expr.shown = self._flat(expr)
        return expr.shown

    def _within(self, expr: Expr, parenthesised: bool) -> str:
        return f"({self.show(expr)})" if parenthesised else self.show(expr)

    def _flat(self, expr: Expr) -> str:
        match expr:
            case tree.Var():
                return expr.name
            case tree.Literal():
                return expr.text
            case Binary():
                left = self._within(expr.left, _needs_parentheses(expr, expr.left, False))
                return f"{left} {expr.operator} {self._within(expr.right, _needs_parentheses(expr, expr.right, True))}"
            case tree.Index():
                return f"{self.show(expr.base)}[{self.show(expr.offset)}]"
            case tree.Member():
                return f"{self.show(expr.base)}.{expr.name}"
            case Call():
                opening, closing = _brackets(expr)
                return f"{expr.function}{opening}{', '.join(map(self.show, expr.arguments))}{closing}"
            case tree.Cast():
                return f"{expr.type}({self.show(expr.operand)})"
            case Unary():
                return expr.operator + self._within(expr.operand, _binds(expr.operand) <= _PREFIX)
            case Conditional():
                condition, then = (self._within(part, _binds(part) == 0) for part in (expr.condition, expr.then))
                return f"{condition} ? {then} : {self.show(expr.otherwise)}"
            case tree.Geometry():
                return self.dialect.geometry[expr.kind].format(axis="xyz"[expr.axis])
        assert isinstance(expr, tree.WarpPrimitive)
        return self.dialect.warp[expr.kind].format(*map(self.show, expr.arguments))

    def _wrapped(self, start: str, expr: Expr, end: str, indent: str) -> list[str]:
        """`expr` between two texts, broken at its loosest operators if one line cannot hold it."""
        whole = f"{start}{self.show(expr)}{end}"
        if len(whole) <= COLUMNS:
            return [whole]
        inner = indent + INDENT
        pieces: list[tuple[str, Expr, str]] = []  # an operand, between its own two texts
        if isinstance(expr, Call | tree.Cast):
            name, parts = (expr.function, expr.arguments) if isinstance(expr, Call) else (expr.type, (expr.operand,))
            opening, closing = _brackets(expr)
            start, end = f"{start}{name}{opening}", closing + end
            pieces = [("", part, ",") for part in parts[:-1]] + [("", part, "") for part in parts[-1:]]
        elif isinstance(expr, Binary):
            operands = [("", expr.left, _needs_parentheses(expr, expr.left, False))]
            operands.append((f"{expr.operator} ", expr.right, _needs_parentheses(expr, expr.right, True)))
            pieces = [(lead + "(" * bracketed, part, ")" * bracketed) for lead, part, bracketed in operands]
        elif isinstance(expr, Conditional):
            arms = [("", expr.condition), ("? ", expr.then)]
            pieces = [(lead + "(" * (_binds(part) == 0), part, ")" * (_binds(part) == 0)) for lead, part in arms]
            pieces.append((": ", expr.otherwise, ""))
        if not pieces:
            return [whole]
        lines, gap = [start], ""
        for number, (lead, part, tail) in enumerate(pieces, 1):
            tail += end * (number == len(pieces))
            fits = len(lines[-1]) + len(gap + lead + self.show(part) + tail) <= COLUMNS
            stays = number == 1 and not isinstance(expr, Call | tree.Cast)
            if stays or (fits and not isinstance(expr, Conditional)):
                lines[-1:] = self._wrapped(
                    lines[-1] + gap + lead, part, tail, inner if isinstance(part, Call) else indent
                )
            else:
                lines += self._wrapped(inner + lead, part, tail, inner)
            gap = " "
        return lines

    def lines(self, block: Iterable[Statement | None], indent: str = "") -> list[Line]:
        lines: list[Line] = []
        previous = None
        for statement in block:
            if statement is not None:
                if previous and _starts_paragraph(previous, statement, len(indent) <= len(INDENT)):
                    lines.append(Line(""))
                previous = statement
                lines += self._statement(statement, indent)
        return lines

    def _statement(self, statement: Statement, indent: str) -> list[Line]:
        origins = statement.origins

        def around(start: str, expr: Expr | None, end: str) -> list[Line]:
            texts = self._wrapped(indent + start, expr, end, indent) if expr else [indent + start + end]
            return [Line(text, origins) for text in texts]

        def braced(head: list[Line], body: Block) -> list[Line]:
            return [*head, *self.lines(body, indent + INDENT), Line(f"{indent}}}", origins)]

        match statement:
            case tree.Declare() | tree.Assign() | tree.Evaluate() | tree.Jump():
                *lines, last = around(*self._simple(statement), ";")
                return [*lines, Line(_remarked(last.text, statement), origins)]
            case tree.Comment():
                return comment(statement.text, indent, origins)
            case tree.If():
                return self._branch(statement, indent)
            case tree.For():
                counter, step = map(self._one_line, (statement.counter, statement.step))
                head = around(f"for ({counter}; {self.show(statement.condition)}; {step}", None, ") {")
                if len(head[0].text) > COLUMNS:
                    head = around(f"for ({counter};", None, "")
                    head += around(f"     {self.show(statement.condition)}; {step}", None, ") {")
                return braced(self._unroll(statement, indent) + head, statement.body)
            case tree.While():
                head = around("while (", statement.condition, ") {")
                return braced(self._unroll(statement, indent) + head, statement.body)
        assert isinstance(statement, tree.Function)
        *above, name = statement.head
        signature = [f"{name}({', '.join(statement.parameters)}) {{"]
        if len(signature[0]) > COLUMNS:
            rows = [", ".join(statement.parameters)]
            if len(INDENT + rows[0]) > COLUMNS:
                rows = [f"{parameter}," for parameter in statement.parameters[:-1]] + statement.parameters[-1:]
            signature = [f"{name}(", *(INDENT + row for row in rows), ") {"]
        return braced([Line(text, origins) for text in above + signature], statement.body)

    def _one_line(self, statement: Statement) -> str:
        start, value = self._simple(statement)
        return start + (self.show(value) if value else "")

    def _simple(self, statement: Statement) -> tuple[str, Expr | None]:
        """A statement of one line: some text, then perhaps an expression."""
        match statement:
            case tree.Declare():
                count = f"[{self.show(statement.count)}]" if statement.count else ""
                return f"{statement.type} {statement.name}{count}{' = ' * bool(statement.value)}", statement.value
            case tree.Evaluate():
                return "", statement.value
            case tree.Jump():
                return statement.keyword + " " * bool(statement.value), statement.value
        assert isinstance(statement, tree.Assign)
        target, value = self.show(statement.target), statement.value
        if isinstance(value, Binary) and value.operator in _COMPOUND:
            if self.show(value.left) == target:
                counts = value.operator in "+-" and self.show(value.right) == "1"
                return (value.operator * 2 + target, None) if counts else (f"{target} {value.operator}= ", value.right)
            if value.operator in _COMMUTATIVE and self.show(value.right) == target:
                return f"{target} {value.operator}= ", value.left
        return f"{target} = ", value

    def _branch(self, branch: tree.If, indent: str) -> list[Line]:
        lines: list[Line] = []
        start = "if ("
        while True:
            then, otherwise = ([each for each in block if each] for block in (branch.then, branch.otherwise))
            if (
                not lines
                and not otherwise
                and len(then) == 1
                and isinstance(then[0], tree.Jump | tree.Assign | tree.Evaluate)
            ):
                text = f"{indent}if ({self.show(branch.condition)}) {self._one_line(then[0])};"
                if len(text) <= COLUMNS - 10:
                    return [Line(_remarked(text, then[0]), branch.origins | then[0].origins)]
            head = self._wrapped(indent + start, branch.condition, ") {", indent + INDENT)
            lines += [Line(text, branch.origins) for text in head] + self.lines(then, indent + INDENT)
            if len(otherwise) != 1 or not isinstance(otherwise[0], tree.If):
                break
            start, branch = "} else if (", otherwise[0]
        if otherwise:
            lines += [Line(f"{indent}}} else {{", branch.origins), *self.lines(otherwise, indent + INDENT)]
        return [*lines, Line(f"{indent}}}", branch.origins)]

    @staticmethod
    def _unroll(loop: tree.For | tree.While, indent: str) -> list[Line]:
        if loop.unroll is None:
            return []
        kind, *counts = str(loop.unroll).split()
        pragma = _PRAGMAS.get(kind, f"unroll {kind}")
        for count in counts:
            pragma += f" interleave_count({count[1:]})" if count[0] == "x" else f" vectorize_width({count})"
        return [Line(f"{indent}#pragma {pragma}", loop.origins)]
