import pytest

from ikun.runtime.profile.profiling import lacks
from tests.model.graphs import program_graph

pytestmark = pytest.mark.skipif(bool(lacks()), reason="needs the profile extra")


def test_the_profile_follows_sizes_and_edits_and_links_its_lines(studio):
    studio.open(program_graph("x[::8] * 2", x="f32[n]"), pane="Profile")
    pane = studio.panes.profile
    assert pane.headline.text().startswith("Estimated, not measured") and pane.profile.sizes["n"] > 1e7
    assert pane.steps.topLevelItem(0).text(2) == "DRAM"
    line, work = max(pane.lines.kernel.lines.items(), key=lambda item: item[1].sectors_fetched)
    assert work.sectors_fetched == pytest.approx(8 * work.sectors_used)
    pane.lines.view.scroll_to(line)
    studio.user.click_on(pane.lines, dict(pane.lines.rows())[line].center().toPoint())
    assert "formula" in studio.document.selection

    studio.type_into(pane.sizes, "m=64")
    assert "no size or scalar input named 'm'" in pane.banner.label.text() and pane.lines.view.is_stale
    studio.type_into(pane.sizes, "n=64")
    assert pane.steps.topLevelItem(0).text(2) == "launch" and pane.banner.isHidden()

    pane.fixed.click()
    studio.change("formula", wait=False, text="sqrt(x)")
    assert pane.lines.view.is_stale
    studio.user.wait_until(lambda: not pane.lines.view.is_stale)
    assert "MUFU" in pane.lines.kernel.mix and pane.profile.sizes == {"n": 64}
    assert "Only for n = 64" in pane.profile.source
    pane.fixed.setChecked(False)
