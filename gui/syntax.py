"""Colours for highlighted text."""

from collections.abc import Iterator
from functools import cache

from pygments.lexer import Lexer
from pygments.token import Token, _TokenType
from PySide6.QtGui import QColor, QTextCharFormat

from ikun.gui.theme import theme

_COLOURS = {
    Token.Comment: "muted",
    Token.Comment.Preproc: "pink",
    Token.Keyword: "violet",
    Token.Keyword.Type: "teal",
    Token.Operator.Word: "violet",
    Token.Name.Function: "blue",
    Token.Name.Builtin: "blue",
    Token.Literal.Number: "orange",
    Token.Literal.String: "green",
}


def token_colour(token: _TokenType) -> QColor:
    known = next((each for each in reversed(token.split()) if each in _COLOURS), None)
    return theme.colours.named("text" if known is None else _COLOURS[known])


@cache
def _python_lexer() -> Lexer:
    from pygments.lexers.python import PythonLexer  # slow to load, and many graphs have no Formula

    return PythonLexer()


def formula_formats(line: str) -> Iterator[tuple[int, int, QTextCharFormat]]:
    """The start, length and format of each word in a line of a Formula."""
    for start, token, word in _python_lexer().get_tokens_unprocessed(line):
        if token in Token.Name:
            is_called = line.startswith("(", start + len(word))
            token = Token.Name.Function if is_called else Token.Literal.Number if word in ("inf", "nan") else Token.Name
        style = QTextCharFormat()
        style.setForeground(token_colour(token))
        yield qt_length(line[:start]), qt_length(word), style


def fault_format() -> QTextCharFormat:
    style = QTextCharFormat()
    style.setUnderlineStyle(QTextCharFormat.UnderlineStyle.WaveUnderline)
    style.setUnderlineColor(theme.colours.red)
    return style


def qt_length(text: str) -> int:
    """Qt counts UTF-16 units."""
    return len(text.encode("utf-16-le", "surrogatepass")) // 2
