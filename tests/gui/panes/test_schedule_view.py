from PySide6.QtTest import QTest

from tests.model.graphs import program_graph


def test_pointing_tells_the_thread_and_a_candidate_is_tried_kept_and_undone(studio):
    studio.open(program_graph("softmax(x)", x="f32[r, c]"))
    pane, user = studio.panes.lowering, studio.user
    view = pane.schedule
    studio.click_tab(pane.tabs, "Schedule")
    studio.type_into(view.sizes, "r=4096 c=1024")
    own, before = view.option.name, user.text
    QTest.mouseMove(view.picture, view.picture.grid.area(1, 21).center().toPoint())
    assert view.pointed.text().startswith("At row 1, column 21") and "lane 5), register 1" in view.pointed.text()
    assert [len(found.sectors) for _, found, _ in view.accesses.rows] == [16, 16]
    studio.click_tab(view.tabs, "Not usable")
    assert view.refusals.isVisible() and "it has no scan" in view.refusals.toPlainText()

    other = view.candidates.topLevelItem(1)
    name = other.text(0)
    user.click_on(view.candidates.viewport(), view.candidates.visualItemRect(other).center())
    studio.settle()
    assert view.option.name == name and "__global__" in str(view.source.listing) and user.text == before
    user.click_on(view.banner.button)
    studio.settle()
    assert view.schedule.options[0].name == name and f'"candidate": "{name}"' in user.text
    user.keys("Ctrl+Z")
    studio.settle()
    assert view.schedule.options[0].name == own and user.text == before
