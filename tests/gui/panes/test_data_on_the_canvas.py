import numpy as np
import pytest
from PIL import Image
from PySide6.QtCore import QMimeData, Qt, QUrl
from PySide6.QtGui import QDragEnterEvent, QDropEvent, QGuiApplication
from PySide6.QtWidgets import QApplication, QFileDialog

from ikun.model.document.file import load, save
from ikun.model.samples.data import Samples
from tests.gui.driver import LEFT, PLAIN, chain

PIXELS = np.random.default_rng(0).integers(0, 256, (20, 30, 3), np.uint8)


def drop(studio, path, place):
    data, canvas = QMimeData(), studio.user.canvas
    data.setUrls([QUrl.fromLocalFile(str(path))])
    rest, pixel = (Qt.DropAction.CopyAction, data, LEFT, PLAIN), canvas.to_pixel(place)
    for event in (QDragEnterEvent(pixel, *rest), QDropEvent(pixel, *rest)):
        QApplication.sendEvent(canvas.viewport(), event)


def thumbnail(studio, id, other_than=None):
    studio.user.wait_until(lambda: studio.document.thumbnails.get(id, other_than) != other_than)
    canvas = studio.user.canvas
    return canvas.scene_items.nodes[canvas.drawing.boxes[id]].look.thumbnail


def save_to(monkeypatch, path):
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(path), ""))


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "my photo.png")
    return path


def test_a_dropped_picture_becomes_an_input_that_shows_it_and_travels_with_the_graph(studio, photo, monkeypatch):
    user = studio.user
    user.keys("Ctrl+N")
    drop(studio, photo, (0, 0))
    (id,) = user.document.selection
    assert (user.graph[id].data["name"], user.graph[id].data["type"]) == ("my_photo", "f32[h, w, 3]")
    assert thumbnail(studio, id).pixels == PIXELS.tobytes()
    for folder, written in ((photo.parent, "my photo.png"), (photo.parent / "graphs", "../my photo.png")):
        folder.mkdir(exist_ok=True)
        save_to(monkeypatch, folder / "g.ikun.json")
        user.keys("Ctrl+Shift+S")
        saved = load(folder / "g.ikun.json")
        assert saved[id].data["sample"]["path"] == written and not user.document.is_modified
        assert Samples(saved).sizes == {"h": 20, "w": 30}


def test_other_files_are_dropped_too(studio, tmp_path):
    user = studio.user
    studio.open(chain())
    np.save(tmp_path / "ramp.npy", np.arange(7, dtype=np.float32))
    np.save(tmp_path / "sum.npy", np.zeros(9, np.int16))
    (tmp_path / "torn.png").write_bytes(b"no picture")
    drop(studio, tmp_path / "ramp.npy", user.header("x"))
    assert Samples(user.graph).sizes == {"n": 7} and len(user.graph) == 6
    drop(studio, tmp_path / "sum.npy", (500, 250))
    (new,) = user.document.selection
    assert (user.graph[new].data["name"], user.graph[new].data["type"]) == ("x2", "i16[n2]")
    drop(studio, tmp_path / "torn.png", user.header("y"))
    assert "Cannot read torn.png" in user.canvas.message.text() and len(user.graph) == 7
    save(chain(), path := tmp_path / "other.ikun.json")
    drop(studio, path, (500, 250))
    user.wait_until(lambda: user.document.path == path)


def test_a_thumbnail_follows_the_edits_upstream(studio):
    user = studio.user
    studio.open(chain())
    studio.change("x", sample={"fill": "ramp", "low": 0, "high": 1})
    user.click(user.header("exp"))
    user.keys("T")
    rising = thumbnail(studio, "exp")
    assert rising.text == "1 … 2.72" and rising.curve[0] == 0 and rising.curve[-1] == 1
    studio.change("exp", name="amax", wait=False)
    assert thumbnail(studio, "exp", other_than=rising).text == "1"
    boxes = user.canvas.drawing.boxes
    assert not boxes["exp"].rect.meets(boxes["neg"].rect)
    user.keys("T")
    assert "preview" not in user.graph["exp"].data and not user.document.thumbnails_in_view


def test_a_preview_has_colour_maps_and_is_saved_and_copied_whole(studio, tmp_path, monkeypatch):
    user, pane = studio.user, studio.panes.preview
    values = np.linspace(-1, 3, 20 * 1500, dtype=np.float32).reshape(20, 1500)
    np.save(source := tmp_path / "wide.npy", values)
    user.keys("Ctrl+N")
    drop(studio, source, (0, 0))
    studio.docks.bring_up("Preview")
    studio.settle()
    assert (pane.colours.currentText(), pane.colour_bar.range, pane.colour_bar.isVisible()) == (
        "Viridis",
        (-1, 3),
        True,
    )
    pane.colours.setFocus()
    user.keys("Up")
    studio.settle()
    assert user.graph[pane.node].data["preview"] == {"thumbnail": True, "colours": "grey"}
    for name in ("out.png", "out.npy", "wide.npy"):
        save_to(monkeypatch, tmp_path / name)
        studio.press(pane.save)
    grey = np.asarray(Image.open(tmp_path / "out.png"))
    np.testing.assert_allclose(grey[..., 0], (values + 1) / 4 * 255, atol=0.51)
    assert np.array_equal(np.load(tmp_path / "out.npy"), values) and "Cannot save wide.npy" in pane.banner.label.text()
    studio.press(pane.copy)
    assert QGuiApplication.clipboard().image().size().toTuple() == (1500, 20)
