"""The panes that show what the compiler finds, and their commands."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import QObject
from PySide6.QtGui import QAction
from PySide6.QtWidgets import QWidget

from ikun.gui.live import Live
from ikun.gui.panes.code_pane import CodePane
from ikun.gui.panes.lowering_pane import LoweringPane
from ikun.gui.panes.pane import Pane
from ikun.gui.panes.preview_pane import PreviewPane
from ikun.gui.panes.profile_pane import ProfilePane
from ikun.gui.panes.run_pane import RunPane
from ikun.gui.widgets import action


class Panes(QObject):
    def __init__(self, parent: QWidget, bring_up: Callable[[str], None]) -> None:
        """`bring_up` shows the pane of a title: a command does that for the pane in which it acts."""
        super().__init__(parent)
        self.live = live = Live(self)
        self.lowering, self.code = lowering, code = LoweringPane(live), CodePane(live)
        self.preview, self.run, self.profile = PreviewPane(live), RunPane(live), ProfilePane(live)
        # Each gets a dock, an entry in View > Panes, and its `commands` in the Compile menu.
        self.by_title: dict[str, Pane] = {
            "Lowering": lowering,
            "Code": code,
            "Preview": self.preview,
            "Run": self.run,
            "Profile": self.profile,
        }
        self.stop = action(parent, "Stop", "square", self._stop, "Escape")

        commands = {
            "Run": self.run.commands,
            "": [self.stop, code.pause, code.copy],
            "Lowering": [
                lowering.back,
                lowering.forward,
                lowering.play,
                lowering.hide_idle,
                lowering.check,
                lowering.restore,
            ],
            "Code": [code.all_sizes, code.find_text, code.fold, *code.extras],
        }
        commands |= {title: pane.commands for title, pane in self.by_title.items() if pane.commands}
        self.commands: list[QAction] = []
        for title, group in commands.items():
            if title and self.commands:
                self.commands.append(line := QAction(self))
                line.setSeparator(True)
            self.commands += group
            for command in group if title else ():
                command.triggered.connect(partial(self._show, title, bring_up))
        for worker in (live.runner, live.checker, live.previewer, live.profiler):
            worker.busy_changed.connect(self._offer_stop)
        self.preview.slowed.connect(self._offer_stop)
        self._offer_stop()

    def _show(self, title: str, bring_up: Callable[[str], None], _: bool = False) -> None:
        if not self.by_title[title].is_in_view:
            bring_up(title)

    def _offer_stop(self) -> None:
        """Esc belongs to others while there is nothing to stop."""
        is_running = self.run.is_running or self.profile.is_tuning
        self.stop.setEnabled(is_running or self.live.checker.is_busy or self.preview.is_slow)

    def _stop(self) -> None:
        self.run.stop()
        self.profile.stop()
        self.lowering.stop_check()
        self.preview.stop()
