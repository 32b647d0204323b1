import json
import struct

import pytest

from ikun.model.document.file import dumps, loads
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError
from ikun.model.language.kinds import KINDS
from tests.model.graphs import f32, i32, run_graph, same

XS, V = {"Symbol": "xs"}, {"Symbol": "v"}
DOUBLE = {"Lambda": [["v"], {"Extension": ["mul", [V, {"Constant": 2}]]}]}
X = f32([1, -2])


def bits(number):
    return {"FloatConstant": struct.unpack("<Q", struct.pack("<d", number))[0]}


def opened(tree):
    return loads(json.dumps(tree))


def typed(graph):
    """Gives the types that the graph asks for."""
    for fault in (found for found in elaborate(graph).diagnostics if found.severity == "error"):
        assert "type" in str(fault)
        graph.apply({fault.node: graph[fault.node].with_data(type="f32[n]")})
    return graph


COUNTER = {"Reg": {"Constant": 0}}


@pytest.mark.parametrize(
    ("tree", "want"),
    [
        ({"Map": [DOUBLE, XS]}, 2 * X),
        ({"Source": [{"source_id": 0, "span": {"start": 0, "end": 1}}, {"TiledMap": [64, DOUBLE, XS]}]}, 2 * X),
        ({"Map": [{"Lambda": [["xs"], {"Extension": ["neg", [XS]]}]}, XS]}, -X),
        ({"Reduce": [{"Extension": ["max", []]}, bits(float("-inf")), {"Vectorized": [4, XS]}]}, f32(1)),
        ({"WithContext": ["GpuContext", {"Apply": [DOUBLE, [bits(0.25)]]}]}, f32(0.5)),
        ({"WithConstraint": [{"TypeConstraint": "f32"}, {"Constant": 3}]}, f32(3)),
        ({"WithConstraint": [{"Constant": 3}, {"EffectConstraint": "Pure"}]}, i32(3)),
        ({"Export": ["out", {"Seq": [{"Seq": []}, {"Pipe": [XS, {"StringConstant": "a"}]}]}]}, X),
        (
            {
                "Repeat": [
                    {"Constant": 4},
                    {"StateUpdate": [COUNTER, {"Extension": ["add", [COUNTER, {"Constant": 2}]]}]},
                ]
            },
            i32(8),
        ),
    ],
)
def test_a_tree_runs_once_its_symbols_have_types(tree, want):
    graph = opened(tree)
    assert graph.converted
    same(run_graph(loads(dumps(typed(graph))), xs=X)["out"], want)


def test_a_foreign_call_asks_for_its_type():
    call = {"language": "c", "module_path": "", "function_name": "cbrtf", "arguments": [bits(8.0)]}
    with pytest.raises(GraphError, match="CrossLangCall 'crosslangcall1': the setting 'type' is missing"):
        elaborate(opened({"CrossLangCall": call})).checked()


def test_a_module_keeps_its_definitions():
    graph = opened({"Module": ["m", [{"Export": ["f", DOUBLE]}, {"Export": ["g", {"Import": ["m", "f"]}]}]]})
    assert [str(found.severity) for found in elaborate(graph).diagnostics] == ["note"]


def test_a_variant_that_is_not_known_is_kept():
    graph = opened({"Meta": {"BinaryOp": ["+", XS, "None"]}})
    assert graph["unknown1"].data == {"operands": ["+", XS, "None"]}
    assert "BinaryOp" not in KINDS


@pytest.mark.parametrize(
    "tree", [{"Map": [DOUBLE]}, {"Meta": 3}, {"FloatConstant": 0.5}, "Map", "Reg", {"Source": [1]}, {"Seq": [[1]]}]
)
def test_a_malformed_tree_is_refused(tree):
    with pytest.raises(GraphError, match="not an IKunTree"):
        opened(tree)
