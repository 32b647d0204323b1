import pytest

from ikun.gui.document import Document
from tests.model.graphs import export, graph_of, op, sym


class Studio:
    """The panes of the user's window."""

    def __init__(self, user):
        self.user, self.docks = user, user.window.docks
        self.panes = self.docks.panes
        self.live = self.panes.live

    @property
    def document(self) -> Document:
        return self.live.document

    @property
    def source(self):
        return str(self.panes.code.source.view.listing)

    def open(self, graph=None, pane="Lowering"):
        """By default, out = sin(exp(x)) + x."""
        x = sym("x", "f32[n]", id="x")
        body = op("add", op("sin", op("exp", x, id="exp"), id="sin"), x, id="add")
        self.user.open(graph or graph_of(export("out", body, id="out")))
        self.docks.bring_up(pane)
        self.settle()

    def settle(self):
        live = self.live
        for _ in range(2):  # one answer may lead to another question
            self.user.wait_until(iter([False, True]).__next__)
            workers = (live.compiler, live.assembler, live.previewer, live.runner, live.checker, live.profiler)
            self.user.wait_until(lambda workers=workers: not any(worker.is_busy for worker in workers))

    def change(self, id, wait=True, **data):
        self.document.apply("Change", {id: self.document.graph[id].with_data(**data)})
        if wait:
            self.settle()

    def press(self, action):
        """Clicks the action's button."""
        self.user.click_on(next(each for each in action.associatedObjects() if each.inherits("QToolButton")))
        self.settle()

    def click_tab(self, tabs, title):
        number = [tabs.tabText(each) for each in range(tabs.count())].index(title)
        self.user.click_on(tabs, tabs.tabRect(number).center())
        self.settle()

    def click_line(self, view, line, widget=None):
        view.scroll_to(line)
        area = next(area for block, area in view.blocks_in_view() if block.blockNumber() == line)
        place = area.center().toPoint()
        place.setX(8)
        self.user.click_on(widget or view.viewport(), place)
        self.settle()

    def type_into(self, field, text):
        self.user.click_on(field)
        self.user.keys("Ctrl+A")
        self.user.enter(text)
        self.settle()


@pytest.fixture
def studio(user):
    studio = Studio(user)
    studio.panes.lowering.hide_idle.setChecked(False)
    yield studio
    code, lowering = studio.panes.code, studio.panes.lowering
    for action in (
        code.all_sizes,
        code.show_ptx,
        code.show_plan,
        code.pause,
        code.fold,
        *code.beside.values(),
    ):
        action.setChecked(False)
    for tabs in (code.tabs, lowering.tabs):
        tabs.setCurrentIndex(0)
    code.find_bar.dismiss()
    lowering.search.clear()
    lowering.scrubber.setValue(0)
