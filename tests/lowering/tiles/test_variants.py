"""Each schedule with 64-bit indices, with computed sizes, and with each optional pass left out."""

import re

import pytest

from ikun.emit import compile_program
from ikun.lowering.pipeline import PASSES
from ikun.lowering.schedule.codegen import index_narrowing
from ikun.model.document.graph import Graph
from ikun.model.elaborate import elaborate
from tests.lowering.kit import agrees, rules, trace
from tests.lowering.products import test_folded_products, test_products
from tests.lowering.tiles import test_records, test_rounds, test_stages, test_stencil, test_transposed

SIZES = {"h": 19, "w": 36, "m": 18, "k": 5, "n": 20, "steps": 5}
CASES = {
    "stencil": (test_stencil.CASES["both borders"], SIZES),
    "rounds": (test_rounds.CASES["with a source"], SIZES),
    "product": (test_products.CASES["triangle"], SIZES),
    "folded product": (test_folded_products.CASES["how far"], SIZES | {"m": 2048}),
    "transposed": (test_transposed.CASES["fused"], SIZES),
    "records": (test_records.CASES["records"], SIZES),
    "stages": (test_stages.CASES["wrapped"], SIZES),
}


@pytest.mark.parametrize("name", CASES)
def test_64_bit_indices(name, monkeypatch):
    monkeypatch.setattr(index_narrowing, "_LIMIT", 1)
    subject, sizes = CASES[name]
    assert all(entry.endswith("_i64") for entry in trace(subject, **sizes))
    agrees(subject, sizes)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep
def test_the_kernels_are_well_formed_without_any_one_pass(name):
    program = elaborate(CASES[name][0]).checked()
    for step in PASSES:
        if step.optional:
            compile_program(program, "cuda", [step.name], verify=True)


@pytest.mark.parametrize("name", CASES)
def test_sizes_that_are_computed(name):
    """Each is found once, where every loop that needs it can see it."""
    subject, sizes = CASES[name]
    longer = []
    for node in subject.nodes():
        if node.kind == "Symbol" and "type" in node.data:
            node = node.with_data(type=re.sub(r"\b([hwmkn])\b", r"\1 + 4", node.data["type"]))
        elif node.kind == "Formula":
            node = node.with_data(text=re.sub(r"(, |f32\()([mkn])\b", r"\1\2 + 4", node.data["text"]))
        longer.append(node)
    assert rules(Graph(longer)) == rules(subject)
    compile_program(elaborate(Graph(longer)).checked(), "cuda", (), verify=True)
    agrees(Graph(longer), sizes, devices=["cuda-sim"])
