"""The colours and fonts of the editor, in a light and a dark theme that follow the system."""

from dataclasses import dataclass, fields
from functools import cache, lru_cache
from pathlib import Path

from PySide6.QtCore import QObject, Qt, Signal
from PySide6.QtGui import QColor, QFont, QFontDatabase, QGuiApplication, QPalette
from PySide6.QtWidgets import QApplication

from ikun import assets

ASSETS = Path(assets.__file__).parent
MODES = ("system", "light", "dark")


@dataclass(frozen=True)
class Colours:
    dark: bool
    window: QColor  # bars and the space between panes
    panel: QColor  # the ground of lists and code
    raised: QColor  # nodes, buttons, pop-ups
    field: QColor  # whatever takes typing
    canvas: QColor
    grid: QColor
    border: QColor
    text: QColor
    muted: QColor
    accent: QColor
    on_accent: QColor
    selection: QColor  # the ground of selected rows and text
    red: QColor
    orange: QColor
    yellow: QColor
    green: QColor
    teal: QColor
    blue: QColor
    violet: QColor
    pink: QColor
    grey: QColor

    @property
    def disabled(self) -> QColor:
        return mix(self.raised, self.muted, 0.76)

    def named(self, name: str) -> QColor:
        colour: QColor = getattr(self, name)
        return colour

    def of_severity(self, severity: str) -> QColor:
        return {"error": self.red, "warning": self.yellow}.get(severity, self.blue)


def _colours(dark: bool, **codes: str) -> Colours:
    return Colours(dark, **{name: QColor(code) for name, code in codes.items()})


DARK = _colours(
    True, window="#20232b", panel="#1a1c23", raised="#2b2f3a", field="#181a20", canvas="#15171c", grid="#2c303a",
    border="#383d4a", text="#e3e6ee", muted="#9aa2b5", accent="#6ea8ff", on_accent="#0c1322", selection="#2d4470",
    red="#ff7480", orange="#ffa35c", yellow="#ecc759", green="#74d28c", teal="#4fd1c5", blue="#62b8ff",
    violet="#b794ff", pink="#f58ac8", grey="#a3adc2",
)  # fmt: skip
LIGHT = _colours(
    False, window="#eef0f4", panel="#ffffff", raised="#ffffff", field="#f1f3f7", canvas="#f7f8fb", grid="#d3d8e2",
    border="#ccd2dd", text="#1c2230", muted="#5c6579", accent="#2264d8", on_accent="#ffffff", selection="#d3e2fc",
    red="#cd2b3c", orange="#c25a08", yellow="#946c00", green="#1c8542", teal="#0a8178", blue="#1273c9",
    violet="#7747dc", pink="#bf3485", grey="#647088",
)  # fmt: skip


def mix(ground: QColor, tint: QColor, share: float) -> QColor:
    """`ground` with `share` of `tint` stirred in."""
    return QColor.fromRgb(_mixed(ground.rgb(), tint.rgb(), share))


@lru_cache(maxsize=1024)
def _mixed(ground: int, tint: int, share: float) -> int:
    channels = ((ground >> shift & 255, tint >> shift & 255, shift) for shift in (0, 8, 16))
    return sum(round(a + (b - a) * share) << shift for a, b, shift in channels)


def translucent(colour: QColor, opacity: float) -> QColor:
    return QColor(colour.red(), colour.green(), colour.blue(), round(opacity * 255))


@cache
def ui_font(pixels: int = 12, bold: bool = False) -> QFont:
    """Sized in pixels, so that a node's text fits it on every screen. The font is shared: copy it to change it."""
    font = QFontDatabase.systemFont(QFontDatabase.SystemFont.GeneralFont)
    font.setPixelSize(pixels)
    font.setWeight(QFont.Weight.DemiBold if bold else QFont.Weight.Normal)
    return font


@cache
def code_font(pixels: int = 12) -> QFont:
    font = QFont(["Menlo", "Consolas", "DejaVu Sans Mono", "monospace"])
    font.setStyleHint(QFont.StyleHint.Monospace)
    font.setPixelSize(pixels)
    return font


class Theme(QObject):
    """Read `colours` when painting, and repaint on `changed`."""

    changed = Signal()

    def __init__(self) -> None:
        super().__init__()
        self.colours = DARK
        self.mode = ""

    def use(self, mode: str) -> None:
        """Style the whole application; `mode` is one of MODES."""
        if not self.mode:
            QGuiApplication.styleHints().colorSchemeChanged.connect(self._restyle)
            QApplication.setStyle("Fusion")
        self.mode = mode
        self._restyle()

    def _restyle(self) -> None:
        system_is_light = QGuiApplication.styleHints().colorScheme() == Qt.ColorScheme.Light
        self.colours = LIGHT if self.mode == "light" or (self.mode != "dark" and system_is_light) else DARK
        application = QApplication.instance()
        assert isinstance(application, QApplication)
        application.setFont(ui_font())
        application.setPalette(_palette(self.colours))
        application.setStyleSheet(_style_sheet(self.colours))
        self.changed.emit()


theme = Theme()


def _palette(colours: Colours) -> QPalette:
    role = QPalette.ColorRole
    palette = QPalette(colours.raised, colours.window)
    for colour, roles in (
        (colours.text, (role.WindowText, role.Text, role.ButtonText, role.ToolTipText, role.HighlightedText)),
        (colours.panel, (role.Base,)),
        (colours.window, (role.Window, role.AlternateBase)),
        (colours.raised, (role.Button, role.ToolTipBase)),
        (colours.selection, (role.Highlight,)),
        (colours.muted, (role.PlaceholderText,)),
        (colours.accent, (role.Link, role.LinkVisited, role.Accent)),
    ):
        for each in roles:
            palette.setColor(each, colour)
    for each in (role.WindowText, role.Text, role.ButtonText):
        palette.setColor(QPalette.ColorGroup.Disabled, each, colours.disabled)
    return palette


def _style_sheet(colours: Colours) -> str:
    codes = {each.name: colours.named(each.name).name() for each in fields(colours) if each.name != "dark"}
    codes["hover"] = mix(colours.window, colours.text, 0.09).name()
    codes["handle"] = mix(colours.panel, colours.text, 0.22).name()
    codes["disabled"] = colours.disabled.name()
    codes["icons"] = (ASSETS / "icons").as_posix()
    sheet = (ASSETS / "theme.qss").read_text(encoding="utf-8")
    for name in sorted(codes, key=len, reverse=True):
        sheet = sheet.replace(f"@{name}", codes[name])
    return sheet
