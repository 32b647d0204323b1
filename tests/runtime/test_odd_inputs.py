"""Inputs that are not quite what they seem are read rightly, or refused."""

import functools
from collections import namedtuple
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from ikun.emit.host import checks
from ikun.model.errors import RunError
from ikun.runtime import build
from ikun.runtime.calling.compare import compare
from tests.model.graphs import export, graph_of, sym, text, under
from tests.runtime.graphs import graph


@functools.cache
def copying(type, on="reference"):
    kernel = build(graph({"x": type}, {"y": "x"}), on=on)
    return lambda x: kernel(x=x)["y"]


@functools.cache
def owning(formula, on="cpu", **types):
    inputs = {name: under("Ownership", sym(name, type), ownership="Owned") for name, type in types.items()}
    return build(graph_of(*(export(name, text(formula, u=value)) for name, value in inputs.items())), on=on)


def test_any_byte_but_zero_is_one_true(device):
    mask = np.uint8([0, 255, 2, 1]).view(bool)
    records = np.uint8([[255, 7], [0, 7], [2, 7]]).view([("on", "?"), ("id", "u1")])[:, 0]
    types = {"x": "bool[n]", "p": "{on: bool, id: u8}[m]", "k": "bool"}
    outputs = {"sums": "(sum(x), sum(map(lambda q: q.on, p)), i32(k))", "same": "x"}
    got = build(graph(types, outputs), on=device)(x=mask, p=records, k=mask[1:2].reshape(()))
    assert (got["sums"].item(), got["same"].view(np.uint8).tolist()) == ((3, 2, 1), [0, 1, 1, 1])
    assert mask.view(np.uint8).tolist() == [0, 255, 2, 1]
    assert owning("map(lambda v: not v, u)", device, x="bool[n]")(x=mask)["x"] is mask
    assert mask.view(np.uint8).tolist() == [1, 0, 0, 0]


MASKED = np.ma.array(np.float32([1, 2]), mask=[0, 1])
ENDLESS = []
ENDLESS += [ENDLESS, ENDLESS]


class Gives:
    """As the arrays of other libraries do."""

    def __init__(self, make, **attributes):
        self.make = make
        vars(self).update(attributes)

    def __array__(self, dtype=None, copy=None):
        return self.make()


@pytest.mark.parametrize(
    ("type", "value", "cause"),
    [
        ("f32[n]", MASKED, "masked"),
        ("f64", np.ma.masked, "masked"),
        ("f32", np.ma.array(np.float32(1), mask=True), "masked"),
        ("f64[n]", [1.0, np.ma.masked], "masked"),
        ("f32[m, n]", [MASKED, MASKED], "masked"),
        ("f64[m, n]", [[1, 2], MASKED], "masked"),
        ("{a: f32}[n]", np.ma.array(np.zeros(2, [("a", "f4")]), mask=[(0,), (1,)]), "masked"),
        ("{a: f32}", np.ma.array(np.zeros(2, [("a", "f4")]), mask=[(0,), (1,)])[1], "masked"),
        ("f32[n]", Gives(lambda: MASKED), "masked"),
        ("f32[n]", Gives(lambda: MASKED.data, null_count=1), "missing"),
        ("f32[n]", Gives(lambda: MASKED.data, dtype=SimpleNamespace(na_value=None), isna=lambda: [True]), "missing"),
        ("f32[m, n]", SimpleNamespace(toarray=None), "dense array.*toarray"),
        ("f32[m, n]", [[1, 2], [3]], "ragged.*1 and 2"),
        ("f32[m, n]", [[1, 2], 3], "ragged"),
        ("f32[m, n]", [np.ones(2), np.ones(3)], "ragged"),
        ("f32[n]", [[1], [2]], "more axes"),
        ("f32[m, n]", ENDLESS, "more axes"),
        ("f32[m, n]", [1, 2], r"shape \(2,\)"),
        ("f32[n]", {1.0, 2.0}, "not set"),
        ("f32[n]", iter([1.0]), "not list_iterator"),
        ("u8[n]", "12", "not str"),
        ("f32[n]", ["1"], "not str"),
        ("f32[m, n]", ["12"], "not str"),
        ("f32[n]", np.array(["1"], "T"), "must be float32"),
        ("f32[n]", [1, None], "not NoneType"),
        ("f32[n]", [1, 2j], "not complex"),
        ("f32[n]", [1, True], "not True"),
        ("f32[n]", [float("nan"), 1e39], "out of range"),
        ("f64[n]", [10**400], "out of range"),
        ("f8e4m3[n]", [500], "out of range"),
        ("f8e4m3", float("inf"), "out of range"),
        ("u8[n]", [1, 256], "out of range"),
        ("u64[n]", [-1], "out of range"),
        ("bool[n]", [True, 1], "not 1"),
        ("{a: f32, b: f32}[n]", (np.float32([1, 2]), np.float32([3, 4])), "records or columns"),
        ("{a: f32, b: f32}[n]", ([1, 2], [3, 4]), "must be a record"),
        ("{a: f32, b: f32}[n]", [(1, 2, 3)], "not a tuple of 3"),
        ("{s: {a: f32, b: f32}[2]}", {"s": ((1, 2), (3, 4))}, "records or columns"),
        ("{a: f32, b: f32}", namedtuple("Pair", "b c")(1, 2), "one with 'b', 'c'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_misread_is_refused(type, value, cause):
    with pytest.raises(RunError, match=f"input 'x.*{cause}"):
        copying(type)(value)


SWAPPED = namedtuple("Swapped", "b a")


@pytest.mark.parametrize("on", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("type", "value", "want"),
    [
        ("f32[m, n]", np.ma.array(np.float32([[1, 2]]), mask=False), [[1, 2]]),
        ("f32[m, n]", np.float32([[1, 2], [3, 4]]).view(np.matrix).T, [[1, 3], [2, 4]]),
        ("f32[m, n]", [np.float32([1, 2]), np.float64([3, 4]), (5, np.float32(6))], [[1, 2], [3, 4], [5, 6]]),
        ("f32[m, n]", [range(2), [float("-inf"), np.array(3, np.float32)]], [[0, 1], [-np.inf, 3]]),
        ("f32[m, n]", [[], []], [[], []]),
        ("u64[n]", [2**64 - 1, np.uint64(1)], [2**64 - 1, 1]),
        ("{a: f32, b: f32}[n]", ((1, 2), (3, 4)), [(1, 2), (3, 4)]),
        ("{a: f32, b: f32}[n]", [SWAPPED(2, 1), {"b": 4, "a": 3}, (5, 6)], [(1, 2), (3, 4), (5, 6)]),
        ("{a: f32, b: f32}[n]", SWAPPED([2, 4], np.float32([1, 3])), [(1, 2), (3, 4)]),
        ("{a: f32, b: f32}[n]", np.ma.array(np.array([(1, 2)], [("a", "f4"), ("b", "f4")])), [(1, 2)]),
        ("{a: f32, b: f32}[n]", [], []),
        ("{a: f32, b: f32}", SWAPPED(2, 1), (1, 2)),
    ],
)
def test_what_is_plain_is_read(type, value, want, on):
    assert copying(type, on)(value).tolist() == want


@pytest.mark.parametrize("type", ["f8e4m3", "f8e5m2"])
def test_a_number_is_rounded_to_one_byte_as_ml_dtypes_does(type):
    dtype = np.dtype({"f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}[type])
    exact = np.arange(256, dtype=np.uint8).view(dtype).astype(np.float32)
    exact = np.sort(exact[np.isfinite(exact)])
    values = np.concatenate([exact, (exact[1:] + exact[:-1]) / 2, exact * np.float32(0.97)])
    want = values.astype(dtype)
    assert [checks.float8_bits(value, dtype.name) for value in values.tolist()] == want.view(np.uint8).tolist()
    assert copying(f"{type}[n]")(values.tolist()).tobytes() == want.tobytes()
    assert compare(want, want).agrees and not compare(want, want[::-1]).agrees


@pytest.mark.parametrize("on", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([[1.0, 2.0]], "list can only be copied"),
        ([np.ones(2, np.float32)], "list can only be copied"),
        (((1.0, 2.0),), "tuple can only be copied"),
        (Gives(lambda: np.ones((1, 2), np.float32)), "Gives can only be copied"),
        (as_strided(np.ones(2, np.float32), (3, 2), (0, 4)), "overlapping"),
        (as_strided(np.ones(4, np.float32), (3, 2), (4, 4)), "overlapping"),
        (as_strided(np.ones(9, np.float32), (2, 2), (16, 2)), "overlapping"),
    ],
)
def test_an_owned_input_that_cannot_be_written_back_is_refused(value, cause, on):
    with pytest.raises(RunError, match=f"'x' is Owned.*{cause}"):
        owning("u + 10", on, x="f32[m, n]")(x=value)


@pytest.mark.parametrize("on", ["reference", "cpu"])
def test_owned_inputs_may_interleave_but_not_overlap(on):
    kernel, memory = owning("u + 10", on, x="f32[n]", y="f32[m]"), np.float32([0, 1, 2, 3])
    with pytest.raises(RunError, match="'x' and 'y' are both Owned"):
        kernel(x=memory[:3], y=memory[2:])
    kernel(x=memory[::2], y=Gives(lambda: memory[::-2]))
    assert memory.tolist() == [10, 11, 12, 13]
    with pytest.raises(RunError, match=r"'x\.a' and 'x\.b' are both Owned"):
        owning("u", on, x="{a: f32, b: f32}[n]")(x={"a": memory, "b": memory})


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="needs PyTorch")


@pytest.mark.parametrize(
    ("type", "name"), [("bf16", "bfloat16"), ("f8e4m3", "float8_e4m3fn"), ("f8e5m2", "float8_e5m2")]
)
def test_tensors_of_types_that_numpy_lacks(torch, type, name):
    tensor = torch.tensor([[1.5, -2], [3, 4]]).to(getattr(torch, name))
    assert copying(f"{type}[m, n]", "cpu")(tensor.T).astype(float).tolist() == [[1.5, 3], [-2, 4]]
    assert copying(type)(tensor[0, 0]) == 1.5
    assert owning("u[::-1]", x=f"{type}[n]")(x=(row := tensor[1]))["x"] is row
    assert tensor.float().tolist() == [[1.5, -2], [4, 3]]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_are_read_for_what_they_mean(torch):
    negated, learnt = torch.tensor([1 + 2j, 3 + 4j]).conj().imag, torch.ones(2, requires_grad=True)
    assert negated.is_neg() and copying("f32[n]")(negated).tolist() == [-2, -4]
    assert copying("f32[m, n]")([learnt, negated]).tolist() == [[1, 1], [-2, -4]]
    masked = torch.masked.masked_tensor(torch.ones(2), torch.tensor([True, False]))
    for odd in (
        torch.ones(2).to_sparse(),
        torch.ones(2, device="meta"),
        masked,
        torch.ones(2, dtype=torch.cfloat).conj(),
    ):
        with pytest.raises(RunError, match="input 'x'"):
            copying("f32[n]")(odd)
    for unwritable in negated, torch.ones(1).expand(2):
        with pytest.raises(RunError, match="Owned"):
            owning("u + 10", x="f32[n]")(x=unwritable)
    loss = (learnt * learnt).sum()
    owning("u + 10", x="f32[n]")(x=learnt)
    assert learnt.tolist() == [11, 11]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
