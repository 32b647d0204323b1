"""What `ikun run` reads and writes, by the file's extension."""

import ml_dtypes
import numpy as np
import pytest
from PIL import Image

import ikun
from ikun.cli import main
from tests.runtime.graphs import graph

NARROW = {"bf16": ml_dtypes.bfloat16, "f8e4m3": ml_dtypes.float8_e4m3fn, "f8e5m2": ml_dtypes.float8_e5m2}
BYTES = np.arange(0, 240, 2, dtype=np.uint8)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(type, x, output, **outputs):
        ikun.save(graph({"x": type}, outputs or {"y": "x"}), "g.json")
        np.savez("in.npz", x=x)
        with pytest.raises(SystemExit) as ended:
            main(f"run g.json --on reference --inputs in.npz -o {output}".split())
        assert (tmp_path / output).exists() == (ended.value.code == 0)
        return capsys.readouterr().err

    return run


@pytest.mark.parametrize("name", NARROW)
def test_narrow_floats_are_read_as_declared_and_written_so_that_numpy_loads_them(run, name):
    x = np.array([0.5, -3, 12], NARROW[name])
    run(f"{name}[n]", x, "out.npz", wide="f32(x)", same="x")
    with np.load("out.npz") as written:
        assert written["wide"].tolist() == written["same"].view(NARROW[name]).tolist() == [0.5, -3, 12]


def test_fields_of_one_size_are_told_apart_by_their_declared_types(run):
    x = np.array([(1.5, 1.5)], [("a", NARROW["f8e4m3"]), ("b", NARROW["f8e5m2"])])
    run("{a: f8e4m3, b: f8e5m2}[n]", x, "out.npy", y="map(lambda v: f32(v.a) + 2 * f32(v.b), x)")
    assert np.load("out.npy").tolist() == [4.5]


def test_bytes_are_not_taken_for_another_type(run):
    assert "must be float16" in run("f16[n]", np.ones(2, NARROW["bf16"]), "out.npz")


@pytest.mark.parametrize(
    ("type", "x", "file", "pixels"),
    [
        ("u8[h, w]", BYTES.reshape(10, 12), "out.png", BYTES.reshape(10, 12)),
        ("f32[h, w, 3]", BYTES.reshape(5, 8, 3) / np.float32(255), "out.BMP", BYTES.reshape(5, 8, 3)),
        ("u8[3, h, w]", BYTES.reshape(3, 5, 8), "out.webp", BYTES.reshape(3, 5, 8).transpose(1, 2, 0)),
        ("u8[3, h, w]", BYTES.reshape(3, 10, 4), "out.png", BYTES.reshape(3, 10, 4).transpose(1, 2, 0)),
        ("bool[h, w, 1]", np.eye(2, dtype=bool)[..., None], "out.tif", 255 * np.eye(2)),
        ("u16[h, w]", np.uint16([[1, 60000]]), "out.png", np.uint16([[1, 60000]])),
    ],
)
def test_a_picture_holds_the_output(run, type, x, file, pixels):
    assert "note" not in run(type, x, file)
    with Image.open(file) as picture:
        assert np.array_equal(np.asarray(picture), pixels)


def test_values_that_a_picture_cannot_hold_are_counted(run):
    assert "3 values are not between 0 and 1" in run("f32[h, w]", np.float32([[-1, 1, 2, np.nan]]), "out.png")


@pytest.mark.parametrize(
    ("type", "file", "outputs", "words"),
    [
        ("f32[n]", "out.csv", {}, "must end in .npz, .npy"),
        ("f32[n]", "out.png", {}, "two or three axes"),
        ("i32[h, w]", "out.png", {}, "is i32"),
        ("u8[5, 5, 5]", "out.png", {}, "1, 3 or 4"),
        ("f32[n]", "out.npy", {"a": "x", "b": "-x"}, "2 outputs"),
    ],
)
def test_a_format_that_cannot_hold_the_outputs_is_refused_before_the_run(run, type, file, outputs, words):
    said = run(type, np.zeros(1), file, **outputs)
    assert words in said and "device:" not in said


@pytest.mark.parametrize(("shape", "file"), [((5, 5, 5), "out.png"), ((2, 2, 4), "out.jpg"), ((0, 2, 3), "out.png")])
def test_a_shape_that_only_the_run_tells_is_refused_after_it(run, shape, file):
    assert f"the shape {list(shape)}" in run("u8[a, b, c]", np.zeros(shape, np.uint8), file)
