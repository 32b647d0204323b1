"""Messages and questions."""

import os
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QMessageBox, QWidget

from ikun.gui.widgets import as_html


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


def choose_new_file(
    parent: QWidget, folder: Path | None, title: str, name: str, filter: str, suffixes: tuple[str, ...]
) -> Path | None:
    """Asks where to write. A name without one of `suffixes` gets that of the chosen filter."""
    name = "".join(letter if letter.isalnum() or letter in "-_. " else "_" for letter in name)
    chosen, kind = QFileDialog.getSaveFileName(
        parent, title, str((folder or Path.cwd()) / f"{name}{suffixes[0]}"), filter
    )
    if not chosen or chosen.lower().endswith(suffixes):
        return Path(chosen).absolute() if chosen else None
    path = Path(
        chosen + next((each for each in suffixes if f"*{each}" in kind), suffixes[0])
    ).absolute()  # the dialog asked about the name without it
    is_free = not os.path.lexists(path) or confirm(parent, f"{path.name} exists. Replace it?", "Replace")
    return path if is_free else None
