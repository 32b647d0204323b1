"""Colours for highlighted text."""

from collections.abc import Iterator

from pygments.lexer import RegexLexer
from pygments.token import Token, _TokenType
from PySide6.QtGui import QColor, QTextCharFormat

from ikun.gui.theme import theme
from ikun.model.language.spellings import ATTRIBUTES, CONSTANTS, NUMPY

_COLOURS = {
    Token.Comment: "muted",
    Token.Comment.Preproc: "pink",
    Token.Keyword: "violet",
    Token.Keyword.Type: "teal",
    Token.Operator.Word: "violet",
    Token.Name.Function: "blue",
    Token.Name.Attribute: "teal",
    Token.Name.Builtin: "blue",
    Token.Literal.Number: "orange",
    Token.Literal.String: "green",
}


def token_colour(token: _TokenType) -> QColor:
    known = next((each for each in reversed(token.split()) if each in _COLOURS), None)
    return theme.colours.named("text" if known is None else _COLOURS[known])


class _FormulaLexer(RegexLexer):
    """Pygments' own lexer for Python takes a tenth of a second to load, and knows far more than a Formula can say."""

    tokens = {  # noqa: RUF012
        "root": [
            (r"#.*", Token.Comment),
            (r"'[^']*'?|\"[^\"]*\"?", Token.Literal.String),
            (r"(lambda|if|else|and|or|not|True|False|None)\b", Token.Keyword),
            (rf"np\.({'|'.join(CONSTANTS)})\b", Token.Literal.Number),
            (rf"np\.({'|'.join(NUMPY)})\b|(?<=[\w)\]])\.({'|'.join(ATTRIBUTES)})\b", Token.Name.Builtin),
            (r"\w+(?==[^=])", Token.Name.Attribute),
            (r"(inf|nan)\b|\.?\d(?:[eE][-+]|[\w.])*", Token.Literal.Number),
            (r"\w+(?=\()", Token.Name.Function),
            (r"\w+|.", Token.Text),
        ]
    }


_LEXER = _FormulaLexer()


def formula_formats(line: str) -> Iterator[tuple[int, int, QTextCharFormat]]:
    """The start, length and format of each word in a line of a Formula."""
    for start, token, word in _LEXER.get_tokens_unprocessed(line[:1000]):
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
