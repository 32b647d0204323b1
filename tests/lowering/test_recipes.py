"""The manual's recipe works as it is printed."""

import re
from pathlib import Path

from ikun.lowering.schedule.gpu import maps, recipes
from tests.lowering.kit import agrees, graph, schedules
from tests.model.graphs import node, text

MANUAL = Path(__file__).parents[2] / "docs/architecture.md"


def test_the_manuals_recipe_is_ranked_and_runs(monkeypatch):
    names = {**vars(maps), "Nest": recipes.Nest}
    exec(re.search(r"```python\n(def plain_map.*?)```", MANUAL.read_text(), re.S)[1], names)
    monkeypatch.setattr(recipes, "RECIPES", [*recipes.RECIPES, recipes.Recipe("plain map", names["plain_map"])])
    body = text("x * 2 + x[0]")
    assert schedules(graph(body, x="f32[r, c]"), r=4096, c=4096) == ["map"]
    named = graph(node("Scheduled", body, candidate="plain map"), x="f32[r, c]")
    assert schedules(named, r=4096, c=4096) == ["plain map"]
    agrees(named, {"r": 9, "c": 70})
