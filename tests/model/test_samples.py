import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import ikun
from ikun.model.document.graph import Graph, Node
from ikun.model.ir.scalars import SCALARS
from ikun.model.samples.data import Samples
from ikun.model.samples.recipes import FILLS, inputs_of
from tests.examples import NAMES, example


def graph_with(sizes=None, path=None, **inputs):
    nodes = [Node(name, "Symbol", {"name": name, "type": type, "sample": how}) for name, (type, how) in inputs.items()]
    return Graph(nodes, {"samples": {"sizes": sizes or {}}}, path)


def sample(type, sizes=None, folder=None, **how):
    return Samples(graph_with(sizes, folder and folder / "g.ikun.json", x=(type, how))).arguments("x")["x"]


def test_a_seed_gives_the_same_numbers_and_two_inputs_differ():
    x, y = Samples(graph_with(x=("f32[n]", {}), y=("f32[n]", {}))).arguments("xy").values()
    assert np.array_equal(x, sample("f32[n]")) and not np.array_equal(x, y)
    assert not np.array_equal(x, sample("f32[n]", seed=1))
    assert abs(x.mean()) < 0.2 and 0.8 < x.std() < 1.2


def test_the_fills():
    assert sample("f32[n]", {"n": 3}, fill="ramp", low=-1, high=1).tolist() == [-1, 0, 1]
    assert sample("i32[2, 2]", fill="constant", value=7).tolist() == [[7, 7], [7, 7]]
    assert set(sample("u8[n]", fill="uniform", low=3, high=5)) == {3, 4, 5}
    assert set(sample("i64[n, k]", {"k": 4}, fill="uniform", high="k").flat) == {0, 1, 2, 3}
    offsets = sample("i32[n + 1]", {"n": 9}, fill="sorted", high=500).tolist()
    assert offsets == sorted(offsets) and (len(offsets), offsets[0], offsets[-1]) == (10, 0, 500)
    picture = sample("u8[h, w, 3]", fill="picture")
    assert (picture.min(), picture.max()) == (0, 255) and (picture[..., 0] != picture[..., 2]).any()


@pytest.mark.parametrize("fill", [fill for fill in FILLS if fill not in ("file", "values")])
def test_every_fill_suits_every_type_and_shape(fill):
    for scalar in SCALARS.values():
        for shape in ((0,), (5,), (3, 0), (2, 3, 4), (2, 1, 5, 6)):
            made = sample(f"{scalar}{list(shape)}", fill=fill, low=-1e30, high=1e30)
            assert (made.dtype.name, made.shape) == (scalar.numpy_name, shape)


def test_a_record_has_a_recipe_for_each_field():
    made = sample(
        "{a: f32, b: (i32, u8[2])}[3]", fill="constant", value=1, fields={"b": {"fields": {"f1": {"value": 9}}}}
    )
    assert (made["a"].tolist(), made["b"]["f0"].tolist(), made["b"]["f1"].tolist()) == ([1] * 3, [1] * 3, [[9, 9]] * 3)
    changed = inputs_of(graph_with(x=("{a: f32}[3]", {"seed": 2})))["x"].with_settings(("a",), mean=5)
    assert changed == {"seed": 2, "fields": {"a": {"mean": 5}}}


def test_an_integer_input_can_be_a_size():
    made = Samples(graph_with(k=("i32", {"value": 4}), x=("f32[2 * k]", {}))).arguments("kx")
    assert (made["k"], made["x"].shape) == (4, (8,))


def test_a_file_gives_its_sizes_to_the_other_inputs(tmp_path):
    np.savez(tmp_path / "data.npz", x=np.arange(6.0), other=np.ones(2))
    how = {"fill": "file", "path": "data.npz"}
    samples = Samples(graph_with({"n": 99}, tmp_path / "g.ikun.json", x=("f32[n + 1]", how), y=("f32[n]", {})))
    x, y = samples.arguments("xy").values()
    assert (x.tolist(), x.dtype, y.shape, samples.fixed_by) == ([0, 1, 2, 3, 4, 5], np.float32, (5,), {"n": "x"})


def test_bf16_comes_back_from_a_file(tmp_path):
    np.save(tmp_path / "a.npy", np.array([1.5, -2], ml_dtypes.bfloat16))
    assert sample("bf16[n]", folder=tmp_path, fill="file", path="a.npy").astype(float).tolist() == [1.5, -2]


def test_a_picture_is_read_as_the_type_asks(tmp_path):
    Image.new("RGB", (5, 7), (255, 0, 51)).save(tmp_path / "a.png")
    how = {"folder": tmp_path, "fill": "file", "path": "a.png"}
    assert sample("u8[h, w, 3]", **how)[6, 4].tolist() == [255, 0, 51]
    assert sample("f64[3, h, w]", **how)[:, 6, 4].tolist() == [1, 0, 0.2]
    assert sample("{r: u8, b: u8}[h, w]", **how)[6, 4].tolist() == (255, 51)
    assert sample("f32[h, w]", **how).shape == (7, 5)


@pytest.mark.parametrize(
    ("type", "how", "cause"),
    [
        ("f32[n]", {"fill": "nromal"}, "one of normal"),
        ("f32[n]", {"mean": "big"}, "'mean' must be a finite number"),
        ("f32[n]", {"seed": -1}, "from 0 up"),
        ("i32[n]", {"high": "m"}, "neither a number nor a size"),
        ("u8", {"value": 300}, "does not fit u8"),
        ("f32[n - 2000]", {}, "shape"),
        ("f32[1000000, 1000000]", {}, "over the limit"),
        ("f32[2]", {"fill": "values", "values": [1, 2, 3]}, r"shape \(3,\)"),
        ("f32[n]", {"fill": "values", "values": [[1], 2]}, "cannot be read"),
        ("f32[n]", {"fill": "file"}, "no sample file"),
        ("f32[n]", {"fill": "file", "path": "missing.npy"}, "no such file"),
        ("f32[n]", {"fill": "file", "path": "objects.npy"}, "pickle"),
        ("f32[n]", {"fill": "file", "path": "cut.png"}, "cannot be read"),
        ("f32[h, w]", {"fill": "file", "path": "program.eps"}, "cannot identify"),
        ("f32[n]", {"fill": "file", "path": "two.npz"}, "only 'a', 'b'"),
        ("i32[n]", {"fill": "file", "path": "two.npz", "key": "a"}, "do not fit i32"),
        ("f32[n, m]", {"fill": "file", "path": "two.npz", "key": "a"}, "does not fit"),
    ],
)
def test_a_bad_sample_names_its_input_and_the_cause(tmp_path, type, how, cause):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "two.npz", a=np.array([0.5]), b=np.ones(1))
    Image.new("L", (2, 2)).save(tmp_path / "program.eps")
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    with pytest.raises(ikun.GraphError, match=cause) as caught:
        sample(type, folder=tmp_path, **how)
    assert caught.value.diagnostics[0].node == "x"


@pytest.mark.parametrize("junk", [3, [], "text", {"sizes": [1]}, {"sizes": {"n": -1}}, {"sizes": {"n": "5"}}])
def test_keys_of_the_wrong_shape_give_the_defaults(junk):
    graph = Graph([Node("x", "Symbol", {"name": "x", "type": "f32[n]", "sample": junk})], {"samples": junk})
    assert Samples(graph).field("x").shape == (1000,)


@pytest.mark.parametrize("name", NAMES)
def test_every_example_runs_on_its_samples(name):
    samples = Samples(graph := example(name))
    outputs = ikun.build(graph, on="reference", trusted=True)(**samples.arguments(samples.inputs))
    assert all(np.size(value) for value in outputs.values())
