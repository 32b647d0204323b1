"""For a command that cannot go on without the worker's answer."""

from PySide6.QtCore import QEventLoop, Qt, QTimer
from PySide6.QtWidgets import QProgressDialog

from ikun.gui.shell.workbench import Workbench
from ikun.gui.widgets.dialogs import ask
from ikun.model.editing.faces import without_ids
from ikun.runtime.worker.wire import Failure, Job, Result

_QUICK_MS = 400  # a longer wait shows a dialog


def wait_for(bench: Workbench, job: Job[Result], title: str, refusal: str) -> Result | None:
    """Waits for the worker, while the window paints but takes no edit. None if it is cancelled, or fails.

    `title` is that of the dialog that a long wait shows; `refusal` heads the message of a failure.
    """
    compiler, answers = bench.live.compiler, list[Result | Failure]()
    dialog, pause = QProgressDialog("Working…", "Cancel", 0, 0, bench), QEventLoop()
    dialog.setWindowTitle(title)
    dialog.setWindowModality(Qt.WindowModality.ApplicationModal)

    def end_if_answered() -> None:
        if not compiler.has(type(job)):
            pause.quit()
            dialog.accept()

    compiler.ask(job, answers.append, answers.append)
    compiler.busy_changed.connect(end_if_answered)
    QTimer.singleShot(_QUICK_MS, pause, pause.quit)
    pause.exec(QEventLoop.ProcessEventsFlag.ExcludeUserInputEvents)
    if compiler.has(type(job)):
        dialog.exec()
    compiler.busy_changed.disconnect(end_if_answered)
    compiler.cancel(type(job))
    dialog.reset()  # or it would show itself after a while
    dialog.deleteLater()
    if not isinstance(answer := next(iter(answers), None), Failure):
        return answer
    if answer.node is not None:
        bench.live.document.reveal([answer.node])
    ask(bench, refusal, more="\n".join(without_ids(bench.live.document.graph, answer.message).splitlines()[:8]))
    return None
