import os
import struct
import zlib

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
            low, high = (-400, 400) if scalar.is_float else (scalar.lowest, scalar.highest)
            made = sample(f"{scalar}{list(shape)}", fill=fill, low=low, high=high, deviation=1e30)
            assert np.isfinite(made.astype(float)).all()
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
        ("i32[n]", {"fill": "file", "path": "two.npz", "key": "a"}, "0.5 does not fit i32"),
        ("f32[n]", {"fill": "file", "path": "odd.npz", "key": "complex"}, r"\(1\+2j\) does not fit f32"),
        ("f32[n]", {"fill": "file", "path": "odd.npz", "key": "text"}, "values do not fit f32"),
        ("i64[n]", {"fill": "file", "path": "odd.npz", "key": "time"}, "values do not fit i64"),
        ("f32[n]", {"fill": "file", "path": "odd.npz", "key": "huge"}, r"1e\+300 does not fit f32"),
        ("i64[n]", {"fill": "file", "path": "odd.npz", "key": "edge"}, "does not fit i64"),
        ("u64[n]", {"fill": "file", "path": "odd.npz", "key": "negative"}, "-1 does not fit u64"),
        ("bool[n]", {"fill": "file", "path": "odd.npz", "key": "negative"}, "-1 does not fit bool"),
        ("f32", {"fill": "file", "path": "odd.npz", "key": "negative"}, r"shape \(2,\)"),
        ("i32[n]", {"fill": "values", "values": [1, 2.5]}, "2.5 does not fit i32"),
        ("i32[n]", {"fill": "values", "values": ["nan"]}, "nan does not fit i32"),
        ("f32[n]", {"fill": "values", "values": [None]}, "None is not a number"),
        ("f16[n]", {"fill": "values", "values": ["nan", 65520]}, "65520 does not fit f16"),
        ("f8e4m3[n]", {"fill": "values", "values": ["inf"]}, "inf does not fit f8e4m3"),
        ("u8[n]", {"fill": "constant", "value": 300}, "value 300 does not fit u8"),
        ("u8[n]", {"fill": "ramp", "low": -1}, "low -1 does not fit u8"),
        ("f16[n]", {"fill": "uniform", "high": 1e6}, "high 1000000.0 does not fit f16"),
        ("i32", {"value": 2.5}, "2.5 does not fit i32"),
        ("f16", {"value": 1e6}, "does not fit f16"),
        ("f32[n, m]", {"fill": "file", "path": "two.npz", "key": "a"}, "does not fit"),
    ],
)
def test_a_bad_sample_names_its_input_and_the_cause(tmp_path, type, how, cause):
    np.save(tmp_path / "objects.npy", np.array([{}]))
    np.savez(tmp_path / "two.npz", a=np.array([0.5]), b=np.ones(1))
    odd = {"complex": [1 + 2j], "text": ["1"], "time": np.ones(1, "M8[s]"), "huge": [1e300], "edge": [2.0**63]}
    np.savez(tmp_path / "odd.npz", **odd, negative=[1, -1])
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


def test_a_scalar_may_come_from_a_file_or_a_list(tmp_path):
    np.save(tmp_path / "a.npy", np.int64(7))
    how = {"fill": "file", "path": "a.npy"}
    assert (sample("f32", folder=tmp_path, **how), sample("f32", fill="values", values=[2.5])) == (7, 2.5)
    made = Samples(graph_with(None, tmp_path / "g.ikun.json", k=("i32", how), x=("f32[k]", {}))).arguments("kx")
    assert (made["k"], made["x"].shape) == (7, (7,))


def test_values_that_fit_are_kept_exactly():
    assert sample("u64[n]", fill="values", values=[2**64 - 1, 2.0]).tolist() == [2**64 - 1, 2]
    assert sample("i64[1]", fill="constant", value=2**53 + 1).tolist() == [2**53 + 1]
    assert sample("f16[n]", fill="values", values=["-inf", 65519]).tolist() == [-np.inf, 65504]
    assert sample("f8e5m2[n]", fill="values", values=["inf", 1.125 + 1e-9]).astype(float).tolist() == [np.inf, 1.25]


def test_a_file_is_read_again_though_its_size_and_time_are_the_same(tmp_path):
    for value in (1, 2):
        np.save(tmp_path / "a.npy", np.array([value], ml_dtypes.float8_e4m3fn))
        os.utime(tmp_path / "a.npy", (1e9, 1e9))
        assert sample("f8e4m3[n]", folder=tmp_path, fill="file", path="a.npy") == value


DEPTHS = np.uint16([[0, 1000, 32768, 65535]])


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.pgm"])
def test_a_deep_grey_picture_keeps_its_bits(tmp_path, name):
    Image.fromarray(DEPTHS.astype(np.int32) if name == "a.pgm" else DEPTHS).save(tmp_path / name)
    how = {"folder": tmp_path, "fill": "file", "path": name}
    assert (sample("u16[h, w]", **how) == DEPTHS).all() and (sample("f64[h, w]", **how) == DEPTHS / 65535).all()
    assert sample("u16[h, w, 4]", **how)[0, 1].tolist() == [1000, 1000, 1000, 65535]
    with pytest.raises(ikun.GraphError, match="1000 does not fit u8"):
        sample("u8[h, w]", **how)


@pytest.mark.parametrize("pixels", [np.float32([[-0.5, 0.25, 1e6]]), np.int32([[-7, 0, 1 << 20]])])
def test_a_tiff_of_measurements_keeps_its_values(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "a.tif")
    assert (sample("f32[h, w]", folder=tmp_path, fill="file", path="a.tif") == pixels).all()


def test_a_picture_that_would_be_misread_is_refused(tmp_path):
    chunks = [b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(bytes(7)), b"IEND"]
    framed = (struct.pack(">I", len(one) - 4) + one + struct.pack(">I", zlib.crc32(one)) for one in chunks)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    (tmp_path / "a.ppm").write_bytes(b"P6 1 1 65535 " + bytes(6))
    Image.new("CMYK", (1, 1)).save(tmp_path / "a.jpg", icc_profile=b"a printer")
    Image.new("L", (1, 1)).save(tmp_path / "a.tif", save_all=True, append_images=[Image.new("L", (1, 1))])
    for name, cause in ("a.png", "16 bits"), ("a.ppm", "16 bits"), ("a.jpg", "CMYK"), ("a.tif", "2 pages"):
        with pytest.raises(ikun.GraphError, match=cause):
            sample("f32[h, w, 3]", folder=tmp_path, fill="file", path=name)


def test_a_picture_is_upright_and_has_its_palettes_colours(tmp_path):
    image, exif = Image.new("P", (2, 1)), Image.Exif()
    image.putpalette([10, 20, 30, 40, 50, 60])
    image.putpixel((1, 0), 1)
    exif[0x0112] = 8  # to be turned to the left
    image.save(tmp_path / "a.png", exif=exif, transparency=0)
    pixels = sample("u8[h, w, 4]", folder=tmp_path, fill="file", path="a.png")
    assert pixels.tolist() == [[[40, 50, 60, 255]], [[10, 20, 30, 0]]]


def test_a_tiff_is_turned_upright(tmp_path):
    Image.fromarray(np.uint16([[1, 2, 3], [4, 5, 6]])).save(tmp_path / "a.tif", tiffinfo={0x0112: 6})
    assert sample("u16[h, w]", folder=tmp_path, fill="file", path="a.tif").tolist() == [[4, 1], [5, 2], [6, 3]]


def test_a_pgm_of_ten_bits_keeps_its_values(tmp_path):
    (tmp_path / "a.pgm").write_bytes(b"P2 2 1 1023 5 1023")
    how = {"folder": tmp_path, "fill": "file", "path": "a.pgm"}
    assert (sample("u16[h, w]", **how).tolist(), sample("f64[h, w]", **how).tolist()) == ([[5, 1023]], [[5 / 1023, 1]])
