"""A tinted notice across the top of a pane or of the canvas."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QPainter, QPaintEvent
from PySide6.QtWidgets import QPushButton, QSizePolicy, QWidget

from ikun.gui.live import Live
from ikun.gui.theme import mix, theme
from ikun.gui.widgets import as_html, guarded, label, row
from ikun.gui.widgets.icons import icon
from ikun.model.editing.faces import without_ids
from ikun.runtime.worker.wire import Failure

Offer = tuple[str, Callable[[], object]]  # a button's text, and what it does
_TONE_ICONS = {"red": "circle-alert", "yellow": "triangle-alert", "blue": "info", "green": "circle-check"}
_LONGEST = 260


class Banner(QWidget):
    """It has at most two buttons, and is hidden while it has nothing to say."""

    def __init__(self) -> None:
        super().__init__()
        self.label, self.button, self.other_button = label(wrap=True), QPushButton(), QPushButton()
        self.label.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
        self.label.setSizePolicy(QSizePolicy.Policy.Ignored, QSizePolicy.Policy.Preferred)
        self._tone = "blue"
        self._offers: dict[QPushButton, Offer | None] = {}
        for each in (self.button, self.other_button):
            each.clicked.connect(partial(self._take_offer, each))
        self.setLayout(layout := row(self.label, self.button, self.other_button, gap=8))
        layout.setContentsMargins(29, 4, 6, 4)
        layout.setStretch(0, 1)
        self.setSizePolicy(QSizePolicy.Policy.Preferred, QSizePolicy.Policy.Maximum)
        self.hide()

    def say(self, text: str, tone: str = "blue", offer: Offer | None = None, other: Offer | None = None) -> None:
        first = text.partition("\n")[0][:_LONGEST]
        self.label.setText(first if first == text else f"{first} …")
        self.setToolTip("" if first == text else as_html(text[:4000]))
        self._tone, self._offers = tone, {self.button: offer, self.other_button: other}
        for button, each in self._offers.items():
            button.setText(each[0] if each else "")
            button.setVisible(each is not None)
        self.setVisible(bool(text))
        self.update()

    def _take_offer(self, button: QPushButton) -> None:
        if offer := self._offers[button]:
            offer[1]()

    def report(self, live: Live, failure: Failure, lead: str = "", then: Callable[[], object] | None = None) -> None:
        """Offers the way on from a failure: to trust the graph's foreign code, and `then`; or to see its node."""
        node, message = failure.node, without_ids(live.document.graph, failure.message)
        text = f"{lead}{message}\n\n{failure.detail}".rstrip()

        def trust() -> None:
            self.say("")
            live.trust(failure.untrusted)
            if then:
                then()

        if failure.untrusted:
            self.say(failure.message, "yellow", ("Trust and run", trust))
            sources = dict.fromkeys(call.source for call in failure.untrusted if call.source)
            self.setToolTip(as_html("\n\n".join(sources)[:4000]))
        else:
            self.say(text, "red", ("Show node", lambda: live.document.reveal([node])) if node else None)

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        colours = theme.colours
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), mix(colours.panel, colours.named(self._tone), 0.16))
            icon(_TONE_ICONS[self._tone], self._tone).paint(painter, 8, (self.height() - 14) // 2, 14, 14)
