from PySide6.QtWidgets import QFileDialog

from ikun.gui.panes.reference_picker import ANOTHER_FUNCTION
from tests.model.graphs import export, graph_of, sym, text

CODE = "def mine(x):\n    out = x + 1\n    out[2:4, 60:] = 0\n    return out\n"


def choose(box, title):
    box.setCurrentText(title)
    box.activated.emit(box.currentIndex())


def test_a_run_is_compared_with_the_users_function_and_shows_where_they_differ(studio, tmp_path, monkeypatch):
    (path := tmp_path / "mine.py").write_text(CODE)
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
    studio.open(graph_of(export("y", text("x + 1", x=sym("x", "f32[r, c]")))), "Run")
    pane = studio.panes.run
    choose(pane.against, ANOTHER_FUNCTION)
    studio.user.click_on(pane.button)
    studio.user.wait_until(lambda: pane.report)
    assert pane.status.text.startswith("Differs from mine") and "within [2:4, 60:64]" in pane.report.outcomes[0].message
    assert pane.where.isVisible() and sum(pane.where.outcome.mask.cells) == 8


def test_the_code_that_a_file_names_is_used_only_with_consent(studio):
    graph = graph_of(export("y", text("x + 1", x=sym("x", "f32[r, c]"))))
    graph.data["source"] = {"name": "mine", "code": CODE}
    studio.open(graph, "Run")
    for answer, is_used in (("Cancel", False), ("Trust", True)):
        studio.user.answers.append(answer)
        choose(studio.panes.run.against, "vs mine")
        assert (studio.live.results.against is not None) == is_used
