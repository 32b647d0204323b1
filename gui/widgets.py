"""Small pieces that several parts of the editor share. In all of them, a user's text stays text."""

import sys
from collections.abc import Callable
from functools import wraps
from html import escape
from typing import ParamSpec, TypeVar, cast

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QLabel, QMessageBox, QToolButton, QWidget

from ikun.gui.icons import icon

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def guarded(method: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """For a paint or event method: an exception is reported at once. Left to unwind through Qt, it can crash it."""

    @wraps(method)
    def guard(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return method(*args, **kwargs)
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            return cast(_Result, True)  # for an event filter: handled

    return guard


def plain_label(text: str = "", muted: bool = False) -> QLabel:
    label = QLabel(textFormat=Qt.TextFormat.PlainText, wordWrap=True)
    label.setText(text)
    label.setProperty("muted", muted)
    return label


def as_html(text: str) -> str:
    """For tooltips, which would otherwise guess whether text is markup."""
    return "<span>" + escape(text).replace("\n", "<br>") + "</span>"


def without_mnemonics(text: str) -> str:
    return text.replace("&", "&&")


def tool_button(icon_name: str, tip: str, action: Callable[[], object]) -> QToolButton:
    button = QToolButton()
    button.setIcon(icon(icon_name))
    button.setToolTip(tip)
    button.setAccessibleName(tip)
    button.clicked.connect(lambda: action())
    return button


def confirm(parent: QWidget, question: str, deed: str, more: str = "") -> bool:
    """Asks before something that would lose work."""
    return ask(parent, question, deed, "Cancel", more=more, is_risky=True) == deed


def ask(
    parent: QWidget | None, text: str, *answers: str, more: str = "", details: str = "", is_risky: bool = False
) -> str:
    """Shows a message and returns the answer. Enter gives the first, unless that `is_risky`; Esc gives the last."""
    box = QMessageBox(QMessageBox.Icon.NoIcon, "IKun Studio", "", parent=parent)
    box.setTextFormat(Qt.TextFormat.RichText)
    box.setText(f"<p><b>{as_html(text)}</b></p>" + f"<p>{as_html(more[:2000])}</p>" * bool(more))
    box.setDetailedText(details)
    answers = answers or ("OK",)
    buttons = [box.addButton(answer, QMessageBox.ButtonRole.ActionRole) for answer in answers]
    box.setDefaultButton(buttons[-1 if is_risky else 0])
    box.setEscapeButton(buttons[-1])
    box.exec()
    answer = next((answer for answer, button in zip(answers, buttons) if button is box.clickedButton()), answers[-1])
    box.deleteLater()
    return answer
