from PySide6.QtCore import QPoint

from tests.model.graphs import node, op, program_graph, sym, text


def row_of(pane, name):
    return [step.name for step in pane.steps].index(name)


def click_pass(studio, name, x=70):
    passes = studio.panes.lowering.passes
    item = passes.item(row_of(studio.panes.lowering, name))
    passes.scrollToItem(item)
    studio.user.click_on(passes.viewport(), QPoint(x, passes.visualItemRect(item).center().y()))
    studio.settle()


def listed(pane):
    return [step.name for row, step in enumerate(pane.steps) if not pane.passes.isRowHidden(row)]


def test_stepping_by_key_button_list_and_scrubber(studio):
    studio.open()
    pane = studio.panes.lowering
    studio.user.keys("F8", "F8", "F7")
    assert pane.title.text() == pane.steps[1].name
    studio.press(pane.forward)
    assert pane.position == pane.passes.currentRow() == 2
    studio.user.click_on(pane.scrubber, pane.scrubber.place(len(pane.steps) - 1).toPoint())
    studio.settle()
    assert [title.split()[0] for title in pane.graph.diagram.groups.values()] == ["kernel"]
    click_pass(studio, "fuse")
    assert (pane.title.text(), pane.summary.text()) == ("fuse", pane.steps[pane.position].summary)
    assert "2 rewrites" in pane.facts.text
    assert [box.mark for box in pane.graph.diagram.boxes if box.mark] == ["removed"] * 2


def test_the_position_survives_edits_and_errors(studio):
    studio.open()
    pane = studio.panes.lowering
    click_pass(studio, "fuse")
    studio.click_tab(pane.tabs, "Diff")
    studio.change("sin", name="cos")
    assert "+ out: f32[1000] = for i < 1000: cos(exp(x[i])) + x[i]" in str(pane.text.listing)
    studio.change("sin", name="nonsense")
    assert pane.title.text() == "fuse" and pane.facts.text.startswith("stale") and "cos(" in str(pane.text.listing)


def test_only_the_view_that_is_shown_is_computed(studio):
    studio.open()
    pane = studio.panes.lowering
    text, costs = pane.text.listing, pane.chart.costs
    click_pass(studio, "fuse")
    diagram = pane.graph.diagram
    studio.docks.bring_up("Problems")
    studio.change("sin", name="cos")
    assert pane.text.listing is text and pane.chart.costs is costs and pane.graph.diagram is diagram
    studio.docks.bring_up("Lowering")
    studio.settle()
    assert "cos" in [box.title for box in pane.graph.diagram.boxes]


def test_search_and_hiding_narrow_the_steps(studio):
    studio.open()
    pane = studio.panes.lowering
    studio.press(pane.hide_idle)
    assert listed(pane) == [step.name for step in pane.steps if step.changed] and "parallelise" not in listed(pane)
    studio.type_into(pane.search, "fuse map")
    assert listed(pane) == ["fuse"] and pane.title.text() == "fuse"
    studio.type_into(pane.search, "parallelise")
    assert listed(pane) == ["parallelise"]


def test_play_visits_each_pass_that_changed_something(studio):
    studio.open()
    pane, visited = studio.panes.lowering, []
    pane._player.setInterval(1)
    connection = pane.scrubber.valueChanged.connect(visited.append)
    studio.press(pane.play)
    studio.user.wait_until(lambda: not pane.play.isChecked())
    pane.scrubber.disconnect(connection)
    assert visited == [row for row, step in enumerate(pane.steps) if step.changed and row]


def test_switching_a_pass_off_changes_the_code_which_stays_right(studio):
    studio.open()
    pane, fused = studio.panes.lowering, studio.source
    click_pass(studio, "schedule", x=12)
    assert not studio.live.results.skip
    click_pass(studio, "fuse", x=12)
    assert studio.source != fused and pane.steps[pane.position].skipped and "1 pass off" in studio.panes.code.note.text
    studio.press(pane.check)
    assert [verdict.ok for verdict in pane.passes.verdicts.values()] == [True] * len(pane.steps)
    assert "agree with the interpreter" in pane.banner.label.text()
    studio.press(studio.panes.code.show_plan)
    assert pane.passes.verdicts
    studio.press(pane.restore)
    assert studio.source == fused and not pane.passes.verdicts


def test_rules_show_before_and_after_and_lead_to_their_nodes(studio):
    studio.open()
    pane = studio.panes.lowering
    click_pass(studio, "fuse")
    studio.click_tab(pane.tabs, "Rules")
    assert "fuse map × 2" in pane.rules.toPlainText() and "sin(exp(x[i]))" in pane.rules.toPlainText()
    link = pane.rules.document().find("→ exp")
    link.setPosition(link.position() - 1)
    studio.user.click_on(pane.rules.viewport(), pane.rules.cursorRect(link).center())
    assert studio.document.selection == {"exp"}


def test_what_did_not_happen_is_told_with_its_reason(studio):
    piped = node("Pipe", op("exp", sym("x")), "first", label="<b>stage</b>")
    studio.open(program_graph(text("scan(lambda a, b: a * b + 1, 0.0, p)[k]", p=piped), x="f32[n]", k="i32[m]"))
    pane, told = studio.panes.lowering, ""
    studio.click_tab(pane.tabs, "Rules")
    for step in pane.steps:
        if step.remarks:
            click_pass(studio, step.name)
            told += pane.rules.toPlainText()
    assert "in order" in told and "Pipe" in told and "check" in told and "<b>stage</b>" in told


def test_the_cost_follows_the_sample_sizes(studio):
    studio.open()
    pane = studio.panes.lowering
    studio.click_tab(pane.tabs, "Cost")
    assert [cost.bytes for cost in (pane.chart.costs[0], pane.chart.costs[-1])] == [28_000, 8_000]
    with studio.document.edit("Resize") as edit:
        edit.set_data(samples={"sizes": {"n": 10**10}})
    studio.settle()
    assert pane.chart.costs[-1].bytes == 8 * 10**10
    studio.user.click_on(pane.chart, QPoint(pane.chart.width() - 10, 30))
    assert pane.position == len(pane.steps) - 1


def test_the_ir_and_the_graph_are_linked_to_the_canvas_both_ways(studio):
    studio.open()
    pane = studio.panes.lowering
    box = next(box for box in pane.graph.diagram.boxes if box.title == "sin")
    studio.user.click_on(pane.graph, pane.graph.screen_area(box).center().toPoint())
    assert studio.document.selection == {"sin"}
    studio.click_tab(pane.tabs, "Diff")
    lit = "\n".join(pane.text.listing.lines[line] for line in pane.text.lit)
    assert "sin(" in lit and "exp(" not in lit
    studio.click_line(pane.text, next(n for n, line in enumerate(pane.text.listing.lines) if "exp(" in line))
    assert "exp" in studio.document.selection and "sin" not in studio.document.selection
