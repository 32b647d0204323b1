"""What is past a limit is refused, by the figure that docs/limits.md gives. benchmarks/scaling.py times that."""

import re
import runpy
from pathlib import Path

import pytest

import ikun
from ikun.emit.bundles import render_bundle
from tests.model.graphs import export, graph_of, loop, put, reg, sym, text

ROOT = Path(__file__).parents[2]
PAST_LIMITS = runpy.run_path(ROOT / "benchmarks/scaling.py")["PAST_LIMITS"]
SLOW_TO_WRITE = {"700,000 nodes in 61 MB"}


@pytest.mark.parametrize("case", [case for case in PAST_LIMITS if case not in SLOW_TO_WRITE])
def test_it_is_refused(case, ikun_command):
    Path("g.ikun.json").write_text(PAST_LIMITS[case]())
    status, printed = ikun_command("check", "g.ikun.json")
    assert status == 1 and re.search("limit|nested|recursive", printed)
    for figure in re.findall(r"(?:limit of|up to) ([\d,]*\d)", printed):
        assert f"{int(figure.replace(',', '')):,}" in (ROOT / "docs/limits.md").read_text("utf-8")


def nested_repeats(depth, start):
    state = reg(start)
    step = text("a + roll(a, 1, 0)", a=state)
    return loop(sym("rounds", "i32"), put(state, nested_repeats(depth - 1, step) if depth > 1 else step))


def test_a_bundle_that_python_could_not_import_is_refused():
    graph = graph_of(export("y", nested_repeats(24, sym("x", "f32[n]"))))
    with pytest.raises(ikun.GraphError, match="inside more than 20 Repeats"):
        render_bundle(graph, "cupy")
