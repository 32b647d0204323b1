"""The calling convention, which every device shares."""

import functools

import numpy as np
import pytest

from ikun.model.document.file import load
from ikun.model.errors import GraphError, RunError
from ikun.runtime import DEVICES, build
from tests.model.graphs import export, graph_of, sym, text, under
from tests.runtime.graphs import GRAPHS, POINT, assert_close, document, floats, graph, node


@functools.cache
def kernel(name, device):
    return build(GRAPHS[name][0], on=device)


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.sweep
def test_every_device_agrees_with_the_interpreter(name, device):
    for size in (700, 0, 5):
        want, got = (kernel(name, on)(**GRAPHS[name][1](size)) for on in ("reference", device))
        assert list(got) == list(want)
        for key in want:
            assert type(got[key]) is np.ndarray
            assert_close(got[key], want[key])


def test_inputs_may_have_any_strides_byte_order_or_alignment(device):
    x, y = floats(24, 40), floats(26)
    odd = np.frombuffer(b"\0" + y.tobytes(), np.float32, 12, offset=1)
    for given_x, given_y in [
        (x.T[::-3, ::2], y[:24:2]),
        (x.ravel()[1:61].reshape(5, 12), y[1:13]),
        (x[:, :12].astype(">f4"), odd),
    ]:
        out = kernel("elementwise", device)(a=2, x=given_x, y=given_y)["out"]
        assert_close(out, 2 * given_x.astype(np.float32) + given_y)


def test_records_are_matched_by_name_whatever_their_layout(device):
    p = np.zeros(9, {"names": ["y", "x"], "formats": ["f4", "f4"], "offsets": [1, 8], "itemsize": 13})
    p["x"], p["y"] = np.arange(9), 10
    q = kernel("records", device)(p=p[::2], by=np.array((3, 4), "f4,f4"))["q"]
    assert q.dtype == POINT
    assert q.tolist() == [(30, x + 4) for x in range(0, 9, 2)]


def test_records_of_mixed_types_with_arrays_inside(device):
    mixed = graph(
        {"p": "{on: bool, at: f32[2], id: i64}[n]"},
        {"q": "map(lambda v: (v.at * 2, {'id': v.id, 'off': not v.on}), p)"},
    )
    p = np.array([(True, (1, 2), 1 << 40), (False, (3, 4), -1)], [("on", "?"), ("at", "f4", 2), ("id", "i8")])
    q = build(mixed, on=device)(p=p)["q"]
    assert q["f0"].tolist() == [[2, 4], [6, 8]]
    assert q["f1"].tolist() == [(1 << 40, False), (-1, True)]


def test_outputs_are_fresh(device):
    same = build(graph({"x": "f32[n]"}, {"a": "x", "b": "x"}), on=device)
    x = floats(4)
    arrays = [x, *same(x=x).values(), *same(x=x).values()]
    assert all((array == x).all() and array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(a, b) for index, a in enumerate(arrays) for b in arrays[:index])


@pytest.mark.parametrize("step", [1, 2])
def test_an_owned_input_holds_its_output_even_if_another_input_is_the_same_array(device, step):
    x = floats(4000)[::step]
    want = x + np.roll(x, 1)
    assert kernel("owned", device)(x=x, y=x)["x"] is x
    assert_close(x, want)


def test_a_failed_check_names_its_node_and_the_kernel_stays_usable(device):
    with pytest.raises(RunError, match=r"'formulaout'.*range") as caught:
        kernel("gather", device)(k=np.int32([0, 3]))
    assert caught.value.node == "formulaout"
    assert kernel("gather", device)(k=[2])["out"].tolist() == [4]


def test_names_may_be_any_text(device):
    names = ["self", "host", "class", "a b", "a_b", "%d{x}'\"\\", "名", "min"]
    types = {name: "i32[n]" if index % 2 else "i32" for index, name in enumerate(names)}
    exports = (node(f"out{name}", "Export", {"body": f"in{name}"}, name=name) for name in names)
    inputs = {name: np.full(3 if index % 2 else (), index, np.int32) for index, name in enumerate(names)}
    results = build(graph(types, {}, *exports), on=device)(**inputs)
    assert {key: value.tolist() for key, value in results.items()} == {
        key: value.tolist() for key, value in inputs.items()
    }


def test_an_array_too_large_for_any_machine_is_a_run_error(device):
    with pytest.raises(RunError, match="memory"):
        build(graph({"n": "i64"}, {"out": "iota(n)"}), on=device)(n=1 << 55)


SIZED = {"starts": "i32[m + 1]", "pairs": "f32[2 * m + 2, k]", "k": "u8", "on": "bool", "unused": "f32"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": np.int32([])}, r"'starts' has shape \(0,\).*m \+ 1.*negative"),
        ({"pairs": floats(5, 3)}, r"'pairs' has shape \(5, 3\).*\(4, 3\): m is 1 \(from 'starts'\), k is 3"),
        ({"pairs": floats(12)}, r"'pairs' has shape \(12,\), but must have shape \[.*m.*, k\]"),
        ({"pairs": np.zeros((4, 3))}, "'pairs' must be float32, not float64"),
        ({"pairs": "text"}, "'pairs' must be float32"),
        ({"starts": [0, 1.5, 2]}, "'starts' must be int32, not 1.5"),
        ({"k": 256}, "'k' is out of range for uint8"),
        ({"k": 3.0}, "'k' must be uint8, not 3.0"),
        ({"k": np.int64(3)}, "'k' must be uint8, not int64"),
        ({"k": np.uint8([3])}, r"'k' must be one uint8, not an array of shape \(1,\)"),
        ({"on": 1}, "'on' must be bool"),
        ({"pairs": None, "pair": 0}, r"no input 'pair' \(did you mean 'pairs'\?\); input 'pairs' is missing"),
    ],
)
def test_a_wrong_argument_is_named_with_its_cause(change, message):
    sized = build(graph(SIZED, {"out": "(sum(starts), sum(sum(pairs)), m, k, on)"}), on="reference")
    good = {"starts": np.int32([1, 2]), "pairs": np.ones((4, 3), np.float32), "k": 3, "on": True, "unused": 1.0}
    assert sized(**good)["out"].item() == (3, 12, 1, 3, True)
    with pytest.raises(RunError, match=message):
        sized(**{key: value for key, value in (good | change).items() if value is not None})


def test_a_read_only_owned_input_is_refused():
    with pytest.raises(RunError, match="writable"):
        kernel("owned", "reference")(x=np.broadcast_to(np.float32(1), 3), y=floats(3))


def test_foreign_code_runs_only_when_trusted(tmp_path, device):
    (tmp_path / "twice.h").write_text("float twice(float v) { return 2 * v; }\n")
    call = node(
        "call",
        "CrossLangCall",
        {"args": ["inx"]},
        language="c",
        module_path="twice.h",
        function_name="twice",
        type="f32",
    )
    (tmp_path / "g.ikun.json").write_text(document({"x": "f32"}, {"y": "call"}, call))
    with pytest.raises(GraphError, match=r"'call'.*trust"):
        build(load(tmp_path / "g.ikun.json"), on=device)
    assert build(load(tmp_path / "g.ikun.json"), on=device, trusted=True)(x=4)["y"] == 8
    (tmp_path / "twice.h").write_text("float twice(float v) { return 2 * w; }\n")
    with pytest.raises((GraphError, RunError), match=r"\bw\b"):
        build(load(tmp_path / "g.ikun.json"), on=device, trusted=True)(x=4)


def test_a_missing_device_says_what_it_needs():
    with pytest.raises(GraphError, match="Did you mean 'cuda-sim'"):
        build(GRAPHS["fold"][0], on="cudasim")
    missing = next(name for name in ("metal", "cuda") if DEVICES[name].lacks())
    with pytest.raises(RunError, match=f"'{missing}' is not available: .+"):
        build(GRAPHS["fold"][0], on=missing)


def test_an_empty_output_that_numpy_cannot_hold(device):
    wide = build(graph({"k": "i64"}, {"y": "full(0, iota(k))"}), on=device)
    assert wide(k=5)["y"].shape == (0, 5)
    with pytest.raises(RunError, match="NumPy cannot hold"):
        wide(k=2**62)


def test_an_owned_array_is_reversed_in_its_own_memory(device):
    owned = under("Ownership", sym("x", "f32[n]"), ownership="Owned")
    x = np.float32([1, 2, 3])
    assert build(graph_of(export("x", text("u[::-1]", u=owned))), on=device)(x=x)["x"] is x
    assert x.tolist() == [3, 2, 1]
