from PySide6.QtWidgets import QFileDialog

import ikun
from ikun.model.document.file import loads
from tests.runtime.graphs import document

SQUARE = document({"x": "f32[n]"}, {"y": "sin(x) * x"}, name="wave")


def checked(user):
    pane = user.window.bench.docks.panes.run
    pane.check_gradients.trigger()
    user.wait_until(lambda: not pane.is_running)
    return pane


def test_the_backward_graph_opens_linked_and_is_checked_as_it_is_edited(user):
    user.open(loads(SQUARE))
    forward, formula = user.document, next(n.id for n in user.graph.nodes() if n.kind == "Formula")
    assert checked(user).status.text == "Agrees with finite differences"
    user.command("Make Backward Graph")
    backward = user.document
    assert backward.graph.name == "wave_backward" and backward.is_modified and backward.path is None
    backward.select(["dx"])
    user.command("Go to Linked Nodes")
    assert user.document is forward and formula in forward.selection
    forward.select([formula])
    user.command("Go to Linked Nodes")
    assert user.document is backward and "dx" in backward.selection
    assert checked(user).status.text == "Agrees with finite differences"
    node = backward.graph["dx"]
    backward.apply("Edit", {"dx": node.with_data(text=node.data["text"].replace("cos", "sin"))})
    pane = checked(user)
    assert pane.status.text == "Differs from finite differences" and pane.report.outcomes[0].node == "grad_x"


def test_a_backward_graph_alone_asks_for_its_forward_graph(user, tmp_path, monkeypatch):
    ikun.save(loads(SQUARE), path := tmp_path / "wave.ikun.json")
    user.open(loads(document({"grad_y": "f32[n]"}, {"grad_x": "-grad_y * 7"})))
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *_: (str(path), ""))
    assert checked(user).status.text == "Differs from finite differences"
