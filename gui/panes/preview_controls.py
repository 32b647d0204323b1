"""The small controls round a preview."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import QRect, QSignalBlocker, Qt, QTimer, Signal
from PySide6.QtGui import QImage, QPainter, QPaintEvent
from PySide6.QtWidgets import QSlider, QSpinBox, QWidget

from ikun.gui.theme import theme, ui_font
from ikun.gui.widgets import guarded, label, row, tool_button
from ikun.gui.widgets.icons import icon

_LARGEST_INDEX = (1 << 31) - 1
_PLAY_MS, _LEAST_FRAME_MS, _MOST_FRAME_MS = 4000, 40, 350


class Pickers(QWidget):
    """A spin box for each of some indices."""

    def __init__(self, title: str, tip: str, changed: Callable[[], None]) -> None:
        super().__init__(toolTip=tip)
        self.boxes: list[QSpinBox] = []
        self._changed = changed
        self._row = row(label(title, muted=True), margins=(2, 0), gap=3)
        self.setLayout(self._row)
        self.hide()

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(box.value() for box in self.boxes)

    def offer(self, lengths: Sequence[int], values: Sequence[int]) -> None:
        while len(self.boxes) < len(lengths):
            self.boxes.append(box := QSpinBox(accessibleName=self.toolTip()))
            box.valueChanged.connect(self._changed)
            self._row.addWidget(box)
        for number, (box, value) in enumerate(zip(self.boxes, [*values, *[0] * len(self.boxes)])):
            with QSignalBlocker(box):
                box.setVisible(number < len(lengths))
                box.setMaximum(min(lengths[number] - 1, _LARGEST_INDEX) if number < len(lengths) else 0)
                if box.value() != value:
                    box.setValue(value)
        self.setVisible(bool(lengths))


class Rounds(QWidget):
    """Scrubs through the rounds of a Repeat, or plays them. Each frame waits until the one before has been shown."""

    moved = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.is_playing = False
        self.play = tool_button("play", "Play the rounds", lambda: self.set_playing(not self.is_playing))
        self.slider, self.caption = QSlider(Qt.Orientation.Horizontal, accessibleName="Round"), label(muted=True)
        self._timer = QTimer(self, singleShot=True)
        self._timer.timeout.connect(self._advance)
        self.slider.valueChanged.connect(self.moved)
        self.slider.sliderPressed.connect(lambda: self.set_playing(False))
        self.setLayout(row(self.play, self.slider, self.caption, margins=(6, 0), gap=6))
        self.hide()

    def offer(self, rounds: tuple[int, int] | None, is_result: bool) -> None:
        """`rounds` are the one on show and the last. A Repeat's result comes after a round, and all else is in one."""
        self.setVisible(rounds is not None)
        if rounds is None:
            self.set_playing(False)
            return
        shown, last = (min(number, _LARGEST_INDEX) for number in rounds)
        with QSignalBlocker(self.slider):
            self.slider.setMaximum(last)
            if not self.slider.isSliderDown():
                self.slider.setValue(shown)
        text = f"after {{:,}} of {last:,}" if is_result else f"round {{:,}} of {last + 1:,}"
        self.caption.setFixedWidth(self.fontMetrics().horizontalAdvance(text.format(last + 1)) + 4)
        self.caption.setText(text.format(shown + (not is_result)))
        if self.is_playing and shown < last:
            self._timer.start(max(_LEAST_FRAME_MS, min(_MOST_FRAME_MS, _PLAY_MS // last)))
        else:
            self.set_playing(False)

    def set_playing(self, playing: bool) -> None:
        self.is_playing = playing and self.slider.maximum() > 0
        self.play.setIcon(icon("pause" if self.is_playing else "play"))
        self._timer.stop()
        if self.is_playing:
            self._advance()

    def _advance(self) -> None:
        at, last = self.slider.value(), self.slider.maximum()
        self.slider.setValue(0 if at == last else at + max(1, last * _LEAST_FRAME_MS // _PLAY_MS))


class ColourBar(QWidget):
    def __init__(self) -> None:
        super().__init__()
        self.scale, self.range = b"", (0.0, 1.0)
        self.setFixedWidth(58)
        self.hide()

    def show_scale(self, scale: bytes, range: tuple[float, float]) -> None:
        """`scale` has the red, green and blue of each of 256 shades, or nothing."""
        self.scale, self.range = scale, range
        self.setVisible(bool(scale))
        self.update()

    @guarded
    def paintEvent(self, event: QPaintEvent) -> None:
        shades, bar = QImage(self.scale, 1, 256, 3, QImage.Format.Format_RGB888), QRect(23, 22, 12, self.height() - 44)
        with QPainter(self) as painter:
            painter.fillRect(self.rect(), theme.colours.panel)
            painter.drawImage(bar, shades.flipped())
            painter.setPen(theme.colours.border)
            painter.drawRect(bar)
            painter.setPen(theme.colours.muted)
            painter.setFont(ui_font(10))
            for value, top in zip(self.range, (bar.bottom() + 2, 4)):
                painter.drawText(QRect(0, top, self.width(), 16), Qt.AlignmentFlag.AlignCenter, f"{value:.3g}")
