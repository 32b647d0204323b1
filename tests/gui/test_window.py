"""Menus, tabs, docks, themes, the inspector, the start page and pictures."""

from collections import Counter
from xml.etree import ElementTree

import pytest
from PySide6.QtCore import Qt
from PySide6.QtGui import QImage
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QLabel

from ikun.gui import help, main, picture
from ikun.gui.canvas import scene_items
from ikun.gui.shell.command_search import menu_actions
from ikun.gui.shell.start import example_paths
from ikun.gui.state import remember_file
from ikun.gui.theme import DARK, LIGHT, theme
from ikun.model.document.file import save
from ikun.model.errors import GraphError
from tests.gui.driver import assert_canvas_matches_model, chain, graph_of

MARKUP = "<img src=x><b>&amp;"


def test_no_two_commands_share_a_shortcut(user):
    keys = Counter(each.toString() for _, action in menu_actions(user.window) for each in action.shortcuts())
    assert len(keys) > 60 and max(keys.values()) == 1 and "" not in keys


def test_an_exception_in_a_paint_is_reported_and_crashes_nothing(user, qtbot, monkeypatch):
    monkeypatch.setattr(scene_items, "paint_node", lambda *_: 1 / 0)
    with qtbot.captureExceptions() as caught:
        user.open(chain())
        QApplication.processEvents()
    monkeypatch.undo()
    assert caught


def test_a_newcomer_starts_on_softmax_and_the_docks_remember_their_places(user, tmp_path):
    first = main.open_window(None)
    first.resize(1366, 768)
    QApplication.processEvents()
    assert (first.bench.page.document.title, first.bench.page.document.path, first.size().toTuple()) == (
        "softmax",
        None,
        (1366, 768),
    )
    assert all(not first.docks.docks[title].visibleRegion().isEmpty() for title in ("Preview", "Code", "Palette"))
    first.docks.docks["Palette"].close()
    first.close()
    save(chain(), path := tmp_path / "mine.ikun.json")
    remember_file(path)
    second = main.open_window(None)
    assert second.bench.page is None and second.bench.start.recent.item(0).text() == "mine"
    second.bench.new_page()
    assert second.docks.docks["Palette"].isHidden() and not second.docks.docks["Inspector"].isHidden()
    second.close()


def test_the_gallery_opens_an_example_and_tabs_keep_their_own_history(user):
    gallery = user.window.bench.start.gallery
    assert gallery.count() == len(example_paths()) >= 20
    user.click_on(gallery.viewport(), gallery.visualItemRect(gallery.item(0)).center())
    assert user.document.title == "saxpy"
    user.keys("Ctrl+A", "Del", "Ctrl+N", "Ctrl+Z", "Ctrl+Shift+Tab")
    assert len(user.graph) == 0 and user.window.bench.tabs.tabText(1) == "saxpy •"
    user.keys("Ctrl+Z")
    assert len(user.graph) == 10


def test_the_theme_changes_what_is_drawn(user):
    user.open(chain())
    for mode, colours in (("Light", LIGHT), ("Dark", DARK)):
        user.command(f"{mode} Theme")
        image = user.canvas.grab().toImage()
        inside = user.canvas.to_pixel((490, 72)).toPoint()
        assert theme.colours is colours and image.pixelColor(inside) == colours.raised


def test_the_theme_follows_the_system(user, monkeypatch):
    hints = QApplication.styleHints()
    user.command("System Theme")
    monkeypatch.setattr(hints, "colorScheme", lambda: Qt.ColorScheme.Light)
    hints.colorSchemeChanged.emit(Qt.ColorScheme.Light)
    assert theme.colours is LIGHT
    user.command("Dark Theme")
    assert theme.colours is DARK


@pytest.mark.parametrize("colours", [DARK, LIGHT])
def test_text_has_contrast(colours):
    def luminance(colour):
        linear = [c / 12.92 if c < 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in colour.getRgbF()[:3]]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    for ink in ["text", "muted", "red", "orange", "yellow", "green", "teal", "blue", "violet", "pink", "grey"]:
        for ground in (colours.raised, colours.panel):
            low, high = sorted([luminance(colours.named(ink)), luminance(ground)])
            assert high / low >= 4.4, ink


def test_the_inspector_edits_the_selection_and_follows_undo(user):
    user.open(chain())
    inspector = user.window.docks.inspector
    user.click(user.header("neg"))
    user.wait_until(lambda: "a" in inspector.fields)
    for caption, text in (("a", "7"), ("label", "minus seven")):
        inspector.fields[caption].setFocus()
        user.enter(text)
        QApplication.processEvents()
    assert user.canvas.drawing.boxes["neg"].face.title == "minus seven" and user.steps == 2
    user.keys("Ctrl+1", "Ctrl+Z", "Ctrl+Z")
    user.wait_until(lambda: inspector.fields["label"].text() == inspector.fields["a"].text() == "")


def test_the_inspector_shows_each_problem_whole(user):
    formula = {"id": "f", "kind": "Formula", "text": "a * second + a_third_and_longer_name"}
    user.open(graph_of(formula, {"id": "y", "kind": "Export", "name": "y", "inputs": {"body": "f"}}))
    user.document.select(["f"])
    user.wait_for_compiler()
    QTest.qWait(20)
    labels = [each for each in user.window.docks.inspector.findChildren(QLabel) if "unknown" in each.text()]
    assert len(labels) == 3 and all(each.height() >= each.heightForWidth(each.width()) for each in labels)


def test_typing_in_the_inspector_is_kept_when_another_node_is_clicked(user):
    user.open(chain())
    user.click(user.header("neg"))
    user.wait_until(lambda: "label" in user.window.docks.inspector.fields)
    user.window.docks.inspector.fields["label"].setFocus()
    user.write("kept")
    user.click(user.header("x"))
    assert user.graph["neg"].data["label"] == "kept" and "label" not in user.graph["x"].data


def test_odd_values_in_a_file_are_drawn_and_stay_text(user, tmp_path):
    odd = [None, True, "<b>\0\x1b", 1e400, [], [1, "a"], {"x": [[1]]}, [1e30, 0]]
    keys = ["pos", "label", "comment", "group", "reroutes", "inline", "name", "type", "params", "text", "value"]
    kinds = ["Symbol", "Lambda", "Formula", "Extension", "Module", "Constant", "Import"]
    nodes = [
        {"id": f"{kind}{n}", "kind": kind, **dict.fromkeys(keys, value)}
        for kind in kinds
        for n, value in enumerate(odd)
    ]
    nodes.append(
        {
            "id": "marked",
            "kind": "Map",
            "label": MARKUP,
            "comment": MARKUP,
            "inputs": {"f": ["Lambda0", "Lambda1"], "x": [None]},
        }
    )
    frames = [
        *odd,
        *({"rect": value, "text": value, "colour": value} for value in odd),
        {"rect": [0, 0, -5, 0], "text": MARKUP},
    ]
    user.open(graph_of(*nodes, frames=frames, name=MARKUP, description=7))
    user.wait_for_compiler()
    for box in user.canvas.drawing.boxes.values():
        user.document.select([box.id])
        user.window.docks.inspector.refresh()
        assert "<img" not in help.tooltip(user.document, box.node, box.face, None) + help.node_page(
            user.graph, box.node
        )
    user.keys("Ctrl+A", "L", "Ctrl+D")
    assert_canvas_matches_model(user.canvas)
    picture.save_picture(user.canvas.drawing, tmp_path / "odd.svg")
    assert MARKUP in "".join(ElementTree.parse(tmp_path / "odd.svg").getroot().itertext())


def test_pictures(qapp, tmp_path):
    picture.draw(chain(), tmp_path / "a.svg")
    assert {"exp", "f32[n]"} <= {text.strip() for text in ElementTree.parse(tmp_path / "a.svg").getroot().itertext()}
    picture.draw(chain(), tmp_path / "a.png", dark=True)
    image = QImage(str(tmp_path / "a.png"))
    assert image.width() > 1600 and image.pixelColor(0, 0) == DARK.canvas
    with pytest.raises(GraphError, match="must end in"):
        picture.draw(chain(), tmp_path / "a.bmp")


def test_a_large_graph_is_an_overview_from_afar_and_has_items_only_near_the_view(user):
    nodes = [{"id": "n0", "kind": "Symbol", "name": "x", "type": "f32[n]", "pos": [0, 0]}]
    for n in range(1, 900):
        place = [n % 30 * 200, n // 30 * 120]
        nodes.append(
            {"id": f"n{n}", "kind": "Extension", "name": "abs", "inputs": {"args": [f"n{n - 1}"]}, "pos": place}
        )
    user.open(graph_of(*nodes))
    assert 0 < len(user.canvas.scene_items.nodes) < 100
    user.keys("Home")
    assert not user.canvas.scene().items()
    start, end = (3052, 1830), (3152, -100)
    user.drag(start, end)
    assert user.graph["n465"].data["pos"][1] < 0
    assert user.canvas.grab().toImage().pixelColor(user.canvas.to_pixel(end).toPoint()) != DARK.canvas
    user.keys("F")
    assert_canvas_matches_model(user.canvas)
