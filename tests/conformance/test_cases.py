"""Graphs with known answers, on every device that this machine has."""

import re

import pytest

import ikun
from ikun.emit import compile_program
from ikun.model.elaborate import elaborate
from ikun.runtime import DEVICES, nvrtc
from ikun.runtime.building import load
from tests.conformance.edges import EDGES
from tests.conformance.generator.check import COMPILED
from tests.conformance.kernels import KERNELS
from tests.conformance.kinds import KINDS, REFUSED
from tests.conformance.promises import PROMISES
from tests.conformance.workloads import WORKLOADS
from tests.model.graphs import export, graph_of, sym, text

CASES = [*WORKLOADS, *KINDS, *EDGES, *PROMISES, *KERNELS]


def each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@each(CASES)
@pytest.mark.sweep
def test_gives_the_right_answers(case, device, tmp_path):
    ikun.save(case.graph(tmp_path), tmp_path / "graph.ikun.json")
    graph = ikun.load(tmp_path / "graph.ikun.json")
    is_foreign = any(each.kind == "CrossLangCall" for each in graph.nodes())
    if is_foreign:
        if reason := DEVICES["cpu"].lacks():
            pytest.skip(reason)
        with pytest.raises(ikun.GraphError, match="trust"):
            ikun.build(graph, on=device)
    if device.startswith("metal") and any("f64" in each.data.get("type", "") for each in graph.nodes()):
        with pytest.raises(ikun.GraphError, match="f64"):
            ikun.build(graph, on=device)
    else:
        case.verify(ikun.build(graph, on=device, trusted=is_foreign))


@pytest.mark.skipif(not nvrtc.available(), reason="it needs the cuda extra")
@each(CASES)
@pytest.mark.sweep
def test_nvrtc_compiles_the_cuda(case, tmp_path):
    compiled = ikun.compile(case.graph(tmp_path), "cuda")
    assembly = nvrtc.assemble(compiled.source)
    assert assembly.warnings == ""
    on_the_gpu = (kernel for kernel in compiled.lowering.result.module.kernels if kernel.place == "device")
    assert assembly.resources.keys() == {entry.name for kernel in on_the_gpu for entry in kernel.entries}


@each([case for case in CASES if case.cuda_shows])
def test_the_cuda_shows_what_the_graph_asks_for(case, tmp_path):
    assert re.search(case.cuda_shows, ikun.compile(case.graph(tmp_path), "cuda").source)


@pytest.mark.parametrize(("body", "pattern"), REFUSED.values(), ids=REFUSED)
def test_refuses(body, pattern, device):
    with pytest.raises(ikun.GraphError, match=f"(?is){pattern}"):
        ikun.build(graph_of(export("out", body)), on=device)


@each(WORKLOADS)
@pytest.mark.sweep
def test_is_right_without_each_optional_pass(case):
    """The devices take turns, and a pass that changes nothing in the source needs no run."""
    program = elaborate(case.graph()).checked()
    turn = WORKLOADS.index(case)
    lowerings = {device: compile_program(program, DEVICES[device].target) for device in COMPILED}
    runs = 0
    for place, step in enumerate(lowerings["cpu"].lowering.stages):
        device = COMPILED[(turn + place) % len(COMPILED)]
        if reason := DEVICES[device].lacks():
            pytest.skip(reason)
        if step.optional and lowerings[device].lowering.stages[place].changed:
            compiled = compile_program(program, DEVICES[device].target, [step.name], verify=True)
            case.verify(load(compiled, device), most_runs=2)
            runs += 1
    assert runs, "no optional pass changes this workload"


def test_counts_past_31_bits():
    """Nothing so long is stored, and only the cpu device gets through it in time."""
    if reason := DEVICES["cpu"].lacks():
        pytest.skip(reason)
    graph = graph_of(export("out", text("sum(iota(count) & 3)", count=sym("count", "i64"))))
    assert ikun.build(graph, on="cpu")(count=2**31 + 4)["out"] == (2**29 + 1) * 6
