"""The examples are right, tidy and commented, and between them use every kind."""

from itertools import combinations

import numpy as np
import pytest

import ikun
from ikun.gui.canvas.geometry import Drawing
from ikun.gui.document import Document
from ikun.gui.shell.start import example_paths
from ikun.model.document.file import dumps, load
from ikun.model.editing.frames import text_area
from ikun.model.elaborate import elaborate
from ikun.model.language.kinds import KINDS
from ikun.model.samples.data import Samples

each_example = pytest.mark.parametrize("path", example_paths(), ids=lambda path: path.name.partition(".")[0])


def test_every_kind_is_used():
    assert {node.kind for path in example_paths() for node in load(path).nodes()} == set(KINDS)


@each_example
def test_it_is_tidy(qapp, path):
    document = Document(load(path))
    assert dumps(document.graph) == path.read_text(encoding="utf-8") and document.graph.data["description"]
    drawing = Drawing(document)
    boxes, areas = [box.rect for box in drawing.boxes.values()], [rect for _, rect in drawing.zones()]
    areas += [frame.rect for frame in drawing.frames]
    assert drawing.frames and all("\n" in frame.text for frame in drawing.frames)
    assert not any(a.meets(b) for a, b in combinations(boxes + list(map(text_area, drawing.frames)), 2))
    astride = {id for zone, _ in drawing.zones() if zone.entries for id in (zone.owner, *zone.entries)}
    within = [box.rect for box in drawing.boxes.values() if box.id not in astride]
    assert all(a.holds(b) or b.holds(a) or not a.meets(b) for a, b in combinations(areas + within, 2))
    for zone, rect in drawing.zones():
        assert {box.id for box in drawing.boxes_in(rect)} == zone.members
    assert all(cable.source.rect.right < cable.target.rect.left for cable in drawing.cables)


@each_example
@pytest.mark.sweep
def test_it_compiles_and_runs_on_its_samples(path):
    graph = load(path)
    assert not elaborate(graph).diagnostics
    assert ikun.compile(graph, "metal").source
    graph.data["samples"] = {
        "sizes": {name: min(size, 32) if name in "hw" else size for name, size in Samples(graph).sizes.items()}
    }
    samples = Samples(graph)
    for value in ikun.build(graph, on="reference", trusted=True)(**samples.arguments(samples.inputs)).values():
        for part in (value[name] for name in value.dtype.names) if value.dtype.names else [value]:
            assert part.size and np.isfinite(part).all()
