import pytest
from PySide6.QtCore import QPoint, QRect
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QTabBar, QToolButton

from ikun.gui.shell.workspaces import WORKSPACES
from tests.gui.driver import LEFT, PLAIN


@pytest.fixture
def docks(user):
    """At the size of a laptop's screen, without the layouts that other modules' larger windows have saved."""

    def reset():
        for name in reversed(WORKSPACES):
            docks.switch_to(name)
            docks.reset()

    size, docks = user.window.size(), user.window.docks
    user.window.resize(1280, 800)
    user.open_example("softmax")
    reset()
    yield docks
    user.window.resize(size)
    reset()


def in_view(docks):
    QApplication.processEvents()
    return {title for title, dock in docks.docks.items() if not dock.visibleRegion().isEmpty()}


def test_each_workspace_is_one_key_away_and_fits_a_laptop(user, docks):
    for keys, title in (("Ctrl+2", "Lowering"), ("Ctrl+3", "Code")):
        user.keys(keys)
        assert in_view(docks) == {title} and docks.docks[title].height() > 400 and docks.docks[title].width() == 1280
        assert user.canvas.shows_all() and user.canvas.hasFocus()
    user.keys("Ctrl+4")
    assert len(in_view(docks)) == 1 and user.window.menus.actions["Profile Workspace"].isChecked()
    user.keys("Ctrl+1")
    assert in_view(docks) == {"Palette", "Inspector", "Preview", "Code"} and user.window.size().toTuple() == (1280, 800)


def test_a_workspace_keeps_what_the_user_did_to_it(user, docks):
    docks.docks["Palette"].close()
    user.keys("Ctrl+2")
    docks.bring_up("Run")
    assert in_view(docks) == {"Run"}
    user.keys("Ctrl+1")
    assert in_view(docks) == {"Inspector", "Preview", "Code"}
    user.command("Reset the Workspace")
    assert "Palette" in in_view(docks)


def test_any_pane_can_be_maximised_and_restored(user, docks):
    before = in_view(docks)
    user.keys("Ctrl+Shift+F")
    assert not in_view(docks) and user.canvas.width() == 1280
    user.keys("Ctrl+Shift+F")
    docks.bring_up("Code")
    user.keys("Ctrl+Shift+F")
    assert in_view(docks) == {"Code"} and docks.docks["Code"].size() == docks.size()
    title = docks.docks["Code"].titleBarWidget()
    QTest.mouseDClick(user.window.windowHandle(), LEFT, PLAIN, title.mapTo(user.window, QPoint(200, 10)))
    assert in_view(docks) == before

    QTest.qWait(20)  # until Qt has deleted the tab bars that it replaced
    (tabs,) = [each for each in docks.children() if isinstance(each, QTabBar) and not each.visibleRegion().isEmpty()]
    user.click_on(tabs.findChildren(QToolButton)[-1])
    assert in_view(docks) == {"Preview"}
    docks.bring_up("Problems")
    assert user.canvas.isVisible() and "Problems" in in_view(docks)


def test_the_launch_plan_fits_and_shows_what_runs_at_these_sizes(user, docks):
    user.open_example("heat")
    code = docks.panes.code
    code.show_plan.trigger()
    user.wait_until(lambda: code.plan.diagram.boxes)
    for unfolded in (False, True):  # with 12 steps, the input is never just copied
        QApplication.processEvents()
        boxes = code.plan.diagram.boxes
        assert any(box.title == "copy" for box in boxes) == unfolded
        assert all(QRect(code.plan.rect()).contains(code.plan.screen_area(box).toRect()) for box in boxes)
        code.plan.repaint()
        user.click_on(code.plan, code.plan._note_area.center().toPoint())
    code.show_plan.trigger()


def test_the_ptx_gets_room_and_stays_in_its_workspace(user, docks):
    code = docks.panes.code
    in_view(docks)
    code.show_ptx.trigger()
    assert in_view(docks) == {"Code"} and code.ptx.isVisible() and code.source.width() > 600
    user.keys("Ctrl+1")
    assert "Palette" in in_view(docks) and not code.ptx.isVisible()
    user.keys("Ctrl+3")
    assert code.ptx.isVisible()
    code.show_ptx.trigger()


def test_a_selected_node_lights_its_own_lines_and_not_the_scaffolding(user, docks):
    user.wait_for_compiler()
    user.document.select([user.only("exp")])
    view = docks.panes.code.source.view
    assert view.lit and all("exp" in view.listing.lines[line] for line in view.lit)
    assert any("__global__" in view.listing.lines[line] for line in view.faintly_lit)


def test_a_tab_shows_the_whole_name_without_the_suffix(user, docks, tmp_path):
    for _ in range(12):
        user.keys("Ctrl+N")
    user.graph.path = tmp_path / "multi_head_attention.ikun.json"
    user.document.saved.emit()
    tabs = user.window.bench.tabs
    assert tabs.tabText(13) == "multi_head_attention"
    assert tabs.tabRect(13).width() > tabs.fontMetrics().horizontalAdvance("multi_head_attention")
