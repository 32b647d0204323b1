"""`...` and type variables, through `build`, the command line and the bundles."""

import pickle
import runpy
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ikun
from ikun.cli import main
from ikun.emit.bundles import render_bundle, write_bundle
from ikun.model.elaborate import elaborate
from tests.model.graphs import bf16, export, f16, f32, f64, graph_of, same, sym, text, under
from tests.runtime.stand_ins import cudart

RANDOM = np.random.default_rng(0)


def generic(outputs, types=("bf16", "f16", "f32"), **inputs):
    exports = (export(name, text(body) if isinstance(body, str) else body) for name, body in outputs.items())
    graph = graph_of(*exports, *(sym(name, type) for name, type in inputs.items()))
    graph.data = {"name": "norm", "types": {"T": list(types)}}
    return graph


NORM = generic({"y": "v = f32(x)\nT(v * rsqrt(mean(v * v, -1, True) + 1e-6)) * w"}, x="T[..., d]", w="T[d]")
CALLS = [((2, 3, 8), bf16), ((5, 8), f32), ((8,), f16), ((2, 0, 8), f32)]


def operands(shape, dtype):
    return RANDOM.standard_normal(shape).astype(dtype), RANDOM.standard_normal(shape[-1]).astype(dtype)


def check_norm(call, calls=CALLS):
    for shape, dtype in calls:
        x, w = operands(shape, dtype)
        want = x.astype(f64) / np.sqrt(np.mean(x.astype(f64) ** 2, -1, keepdims=True) + 1e-6) * w.astype(f64)
        same(call(x, w), want.astype(dtype), 1e-5 if dtype is f32 else 2e-2)


def test_one_kernel_takes_any_rank_and_each_type(device):
    kernel = ikun.build(NORM, on=device)
    check_norm(lambda x, w: kernel(x=x, w=w)["y"], CALLS if device == "reference" else CALLS[:2])


def test_a_copy_has_every_variant():
    kernel = pickle.loads(pickle.dumps(ikun.build(NORM, on="reference")))
    check_norm(lambda x, w: kernel(x=x, w=w)["y"])


def test_outputs_get_the_leading_axes_wherever_they_have_that_size():
    formulas = {"rows": "sum(x, -1) + y", "turned": "x.T", "all": "sum(x)", "flat": "x.ravel()", "pairs": "zip(y, y)"}
    x, y = np.arange(24, dtype=f32).reshape(2, 3, 4), np.ones((2, 3), f32)
    kernel = ikun.build(generic(formulas, x="f32[..., d]", y="f32[...]"), on="reference")
    for got in kernel(x=x, y=y), kernel(x=x.tolist(), y=np.asfortranarray(y)):
        for name, want in {"rows": x.sum(-1) + y, "turned": np.moveaxis(x, -1, 0), "all": x.sum((0, 1))}.items():
            same(got[name], want)
        assert (got["flat"].shape, got["pairs"].shape) == ((24,), (2, 3))
    same(kernel(x=x[0, 0], y=2.0)["rows"], f32(8))


def test_records_and_owned_inputs():
    x = under("Ownership", sym("x", "T[..., 2]"), ownership="Owned")
    kernel = ikun.build(generic({"x": text("x + p.a[..., None]", x=x)}, p="{a: T, b: i32}[...]"), on="reference")
    p = np.ones((3, 4), [("a", f16), ("b", np.int32)])
    for x in np.zeros((3, 4, 2), f16), np.zeros((4, 3, 2), f16).swapaxes(0, 1):
        assert kernel(x=x, p=p)["x"] is x and (x == 1).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": np.ones((2, 8), f32), "w": np.ones(8, f16)}, "must together be bfloat16 or float16 or float32"),
        ({"x": np.ones((), f32), "w": np.ones(8, f32)}, "at least 1 ax"),
        ({"x": np.ones((2, 3, 7), f32), "w": np.ones(8, f32)}, "must have shape"),
        ({"w": np.ones(8, f32)}, "'x' is missing"),
    ],
)
def test_wrong_arguments_are_named(inputs, message):
    with pytest.raises(ikun.RunError, match=message):
        ikun.build(NORM, on="reference")(**inputs)


def test_leading_axes_must_be_the_same_and_not_just_as_many():
    kernel = ikun.build(generic({"z": "x + y"}, x="f32[...]", y="f32[...]"), on="reference")
    with pytest.raises(ikun.RunError, match=r"leading axes \(3, 2\), but input 'x' has \(2, 3\)"):
        kernel(x=np.ones((2, 3), f32), y=np.ones((3, 2), f32))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (generic({"y": "x / 2"}, ("f32", "i32"), x="T[n]"), "with T = i32: .*needs floats"),
        (generic({"y": "x"}, x="U[n]"), "list its choices"),
        (generic({"y": "x"}, ("f33",), x="T[n]"), "list its choices"),
        (generic({"y": "x"}, x="T[n, ...]"), "first size"),
        (generic({"y": "x"}, x="T[... + 1]"), "expected ',' or ']'"),
    ],
)
def test_faults_of_the_graph(graph, message):
    with pytest.raises(ikun.GraphError, match=message):
        ikun.build(graph, on="reference")


def test_a_file_whose_types_key_meant_something_else_still_compiles():
    graph = generic({"y": "x"}, x="f32[n]")
    graph.data["types"] = "floats"
    found = elaborate(graph)
    assert found.program and "no type variable is defined" in found.diagnostics[0].message


def test_types_and_sizes_can_be_fixed():
    assert "__nv_bfloat16" in ikun.compile(NORM, "cuda").source
    source = ikun.compile(NORM, "cuda", types={"T": "float32"}).source
    assert "bfloat" not in source and "leading" in source
    kernel = ikun.build(NORM, on="reference", types={"T": "f32"}, sizes={"...": 6})
    check_norm(lambda x, w: kernel(x=x, w=w)["y"], [((2, 3, 8), f32)])
    with pytest.raises(ikun.GraphError, match="lists bf16, f16, f32"):
        ikun.compile(NORM, "cuda", types={"T": "f64"})


def test_the_command_line_takes_the_types_from_the_arrays(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ikun.save(NORM, "g.json")

    def run(x, w):
        np.savez("in.npz", x=x, w=w)
        monkeypatch.setattr("sys.argv", "ikun run g.json --on reference --inputs in.npz -o out.npy".split())
        with pytest.raises(SystemExit, match="0"):
            main()
        return np.load("out.npy").view(x.dtype)

    check_norm(run, CALLS[:2])


@pytest.mark.parametrize("kind", ["cupy", "mlx"])
def test_a_python_bundle_has_one_function_for_all(kind, exported, stand_in):
    library = stand_in(kind)
    module = exported(generic({"y": "x * w", "s": "sum(x, -1)"}, ("f16", "f32"), x="T[..., d]", w="T[d]"), kind)
    assert "x: T[..., d]" in module.norm.__doc__ and "s: T[...]" in module.norm.__doc__
    runpy.run_path(Path(module.__file__).with_name(f"test_norm_{kind}.py"), run_name="__main__")
    x, w = operands((2, 3, 8), f32)
    s, y = module.norm(*map(library.asarray if kind == "cupy" else library.array, (w, x)))
    same(y.values, x * w, 1e-6)
    same(s.values, x.sum(-1), 1e-5)


def test_the_torch_bundle_compiles_whole_for_each_rank_and_type(exported):
    torch = pytest.importorskip("torch")
    module = exported(NORM, "torch")

    compiled = torch.compile(module.norm, fullgraph=True, dynamic=True, backend="aot_eager")

    def run(x, w):
        tensors = (torch.from_numpy(each.astype(f32)).to(getattr(torch, x.dtype.name)) for each in (w, x))
        return compiled(*tensors).float().numpy().astype(x.dtype)

    check_norm(run, CALLS[:2])


@pytest.mark.slow
@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
def test_the_cmake_bundle_builds_for_each_type_and_its_examples_pass(tmp_path):
    write_bundle(render_bundle(NORM, "cmake"), tmp_path)
    options = ["-DCMAKE_CUDA_ARCHITECTURES=90-virtual", "-DCMAKE_CXX_FLAGS=-fPIC"]
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "build", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build"], check=True)
    for scalar in NORM.data["types"]["T"]:
        objects = [*tmp_path.glob(f"build/CMakeFiles/*norm_{scalar}*.dir/*.o")]
        (folder := tmp_path / scalar).mkdir()
        assert cudart.run_example(folder, objects, ikun.compile(NORM, "cuda", types={"T": scalar}))[0] == 0


def test_other_bundles_have_files_for_each_type_and_say_what_is_left_out():
    assert {"norm_bf16.cu", "norm_f32.metal"} <= render_bundle(NORM, "source").files.keys()
    bundle = render_bundle(generic({"y": "x + 1"}, ("f32", "f64"), x="T[n]"), "mlx")
    assert "float64" not in bundle.files["norm_mlx.py"].partition("VARIANTS")[2]
    assert bundle.notes[0].startswith("With T = f64: It is left out") and "Metal" in bundle.notes[0]
