import numpy as np

from tests.model.graphs import export, graph_of, sym, text


def test_a_scalar_from_a_file_shows_its_file_and_can_go_back_to_a_slider(studio, tmp_path):
    np.save(path := tmp_path / "a.npy", np.float32(7))
    a = sym("a", "f32", id="a", sample={"fill": "file", "path": str(path)})
    studio.open(graph_of(export("out", text("a * 2")), a), "Preview")
    pane = studio.panes.preview
    assert (pane.number.text(), pane.samples.controls["a", "path"].text()) == ("14", str(path))
    fills = pane.samples.controls["a", "fill"]
    fills.setCurrentText("Constant")
    fills.activated.emit(fills.currentIndex())
    studio.settle()
    assert pane.number.text() == "2" and ("a", "slider") in pane.samples.controls
