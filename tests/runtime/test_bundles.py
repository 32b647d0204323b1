import ast
import importlib.util
import json
import os
import platform
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ikun.assets
from ikun.emit import compile
from ikun.emit.bundles import KINDS, Bundle, WouldOverwrite, render_bundle, write_bundle
from ikun.emit.coverage import entry_points
from ikun.model.errors import GraphError
from ikun.runtime import DEVICES, build
from tests.runtime.graphs import (
    COUNTS,
    FP8,
    GRAPHS,
    OWNED,
    REPEAT,
    SCALED,
    SCALED_BACKWARD,
    VECTOR,
    assert_close,
    document,
    floats,
    graph,
    node,
    within,
    without_records,
)
from tests.runtime.stand_ins import cudart

ON_DEVICE = [name for name in GRAPHS if name != "on_host"]


def check(module, name, to_device):
    """Runs the bundle's own test, and then other sizes."""
    path = Path(module.__file__)
    runpy.run_path(path.with_name(f"test_{path.name}"), run_name="__main__")
    for size in (700, 3, 0):
        want = build(GRAPHS[name][0], on="reference")(**GRAPHS[name][1](size))
        inputs = {key: without_records(value) for key, value in GRAPHS[name][1](size).items()}
        got = module.sample(**{key: to_device(v) if isinstance(v, np.ndarray) else v for key, v in inputs.items()})
        for result, wanted in zip(got if len(want) > 1 else [got], want.values(), strict=True):
            assert_close(result.values, without_records(wanted))


@pytest.mark.parametrize("name", ON_DEVICE)
@pytest.mark.sweep
def test_torch_on_cuda_and_mps(name, exported, stand_in, driver, monkeypatch):
    torch = stand_in("torch")
    driver.knows(compile(GRAPHS[name][0], "cuda"))
    module = exported(GRAPHS[name][0], "torch")
    check(module, name, lambda values: torch.tensor(values).to("cuda"))
    assert driver.launches
    driver.launches.clear()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    check(module, name, lambda values: torch.tensor(values).to("mps"))
    assert not driver.launches


@pytest.mark.parametrize("name", ON_DEVICE)
def test_cupy(name, exported, stand_in):
    cupy = stand_in("cupy")
    check(exported(GRAPHS[name][0], "cupy"), name, cupy.asarray)


@pytest.mark.parametrize("name", ON_DEVICE)
def test_mlx(name, exported, stand_in):
    mx = stand_in("mlx")
    check(exported(GRAPHS[name][0], "mlx"), name, mx.array)


@pytest.mark.parametrize(("kind", "convert"), [("cupy", "asarray"), ("mlx", "array")])
def test_a_bundle_checks_its_arguments_and_its_indices(kind, convert, exported, stand_in):
    to_device = getattr(stand_in(kind), convert)
    module = exported(graph({"x": "f32[n]", "k": "i32[n]"}, {"out": "x - sum(x[k])"}), kind)
    x = to_device(floats(2))
    for k, message in [
        (np.int32([0]), "n is 1"),
        (np.int64([0, 1]), "'k' must be int32"),
        (np.int32([0, 2]), "out of range"),
    ]:
        with pytest.raises(module.RunError, match=message):
            module.sample(x=x, k=to_device(k))


def test_torch_takes_fp8_on_cuda(exported, stand_in, driver, tmp_path):
    stand_in("torch")
    driver.knows(compile(FP8, "cuda"))
    exported(FP8, "torch")
    runpy.run_path(tmp_path / "test_sample_torch.py", run_name="__main__")
    assert driver.launches and "no Metal version" in (tmp_path / "README_sample_torch.md").read_text()


def test_a_self_test_launches_the_entry_points_that_its_small_sample_does_not(exported, stand_in, driver, tmp_path):
    stand_in("torch")
    centred = graph({"x": "f32[r, c]"}, {"out": "x - amax(x, 1)[:, None]"})
    driver.knows(compiled := compile(centred, "cuda"))
    exported(centred, "torch")
    tests = runpy.run_path(tmp_path / "test_sample_torch.py")
    tests["test_known_answers"]()
    assert len({entry for entry, _ in driver.launches}) == 1
    tests["test_the_other_entry_points"]()
    untested = (tmp_path / "README_sample_torch.md").read_text().partition("another GPU: ")[2].partition(".")[0]
    launched = {entry for entry, _ in driver.launches}
    assert launched | set(untested.split(", ")) == set(entry_points(compiled.plan)) and len(launched) > 3


def test_a_self_test_can_fail(exported, stand_in, tmp_path):
    stand_in("cupy")
    exported(GRAPHS["fold"][0], "cupy")
    answers = json.loads((tmp_path / "sample_cupy.answers.json").read_text())
    answers["outputs"]["total"][0]["values"][0] *= 1.001
    (tmp_path / "sample_cupy.answers.json").write_text(json.dumps(answers))
    with pytest.raises(AssertionError, match="total differs"):
        runpy.run_path(tmp_path / "test_sample_cupy.py", run_name="__main__")


@pytest.mark.parametrize("kind", ["torch", "mlx"])
def test_the_self_test_checks_the_derived_gradient_and_fails_on_a_wrong_one(kind, exported, stand_in, tmp_path):
    library, script = stand_in(kind), tmp_path / f"test_sample_{kind}.py"
    if kind == "torch":
        library.cuda.is_available = lambda: False
    exported(SCALED, kind, backward=None)
    assert json.loads((tmp_path / f"sample_{kind}.answers.json").read_text())["gradients"].keys() == {"a", "x"}
    runpy.run_path(script)["test_the_gradients"]()
    bundle = render_bundle(SCALED, kind, graph({"grad_y": "f32[n]"}, {"grad_x": "-grad_y * 7"}))
    assert "grad_x is WRONG" in bundle.notes[0]
    write_bundle(bundle, tmp_path)
    del sys.modules[f"sample_{kind}"]
    with pytest.raises(AssertionError, match="the gradient of x differs"):
        runpy.run_path(script)["test_the_gradients"]()


def test_a_graph_with_no_gradient_is_still_exported():
    bundle = render_bundle(GRAPHS["owned"][0], "torch")
    assert "backward_operator" not in bundle.files["sample_torch.py"]
    assert bundle.notes[0].startswith("It has no gradient.") and "Owned" in bundle.notes[0]


def test_a_second_graph_is_the_gradient(exported, stand_in):
    torch = stand_in("torch")
    module, x = exported(SCALED, "torch", SCALED_BACKWARD), torch.tensor(floats(5)).to("mps")
    context = SimpleNamespace(save_for_backward=lambda *saved: setattr(context, "saved_tensors", saved))
    module.operator.setup_context(ctx=context, inputs=(2.0, x), output=module.sample(2.0, x))
    for_a, for_x = module.operator.backward(context, x)
    assert for_a is None
    assert_close(for_x.values, floats(5) * 2 * np.exp(2 * floats(5)))


@pytest.mark.parametrize(
    ("source_graph", "kind", "backward", "reason"),
    [
        (GRAPHS["on_host"][0], "torch", None, "CpuContext"),
        (
            graph({"k": "i32[n]"}, {"y": "counts"}, node("bins", "Formula", text="(k + 1)[k]"), *COUNTS[1:]),
            "mlx",
            None,
            "in place",
        ),
        (graph({"x": "f64[n]"}, {"y": "x + 1"}), "mlx", None, "f64"),
        (graph(VECTOR, {"y": "(x[0], 1)"}), "cupy", None, "fields of 'y' differ"),
        (SCALED, "torch", graph({"dy": "f32[n]"}, {"grad_x": "dy"}), "'dy' must be one of .*'grad_y'"),
        (SCALED, "torch", graph({"grad_y": "f32[n]"}, {"dx": "grad_y"}), "'dx' must be one of .*'grad_x'"),
        (SCALED, "torch", graph({"grad_y": "f32[n]"}, {"grad_x": "sum(grad_y)"}), "type of 'x'"),
        (FP8, "cupy", None, "cupy has no f8e4m3"),
        (FP8, "mlx", None, "mlx has no f8e4m3"),
        (SCALED, "cupy", SCALED_BACKWARD, "Only a torch"),
    ],
)
def test_a_kind_that_cannot_take_a_graph_says_why(source_graph, kind, backward, reason):
    with pytest.raises(GraphError, match=reason):
        render_bundle(source_graph, kind, backward)


def test_the_source_bundle_has_the_emitted_text_and_the_plan():
    files = render_bundle(GRAPHS["repeat"][0], "source").files
    for target, suffix in ("cuda", "cu"), ("metal", "metal"):
        assert files[f"sample.{suffix}"] == compile(GRAPHS["repeat"][0], target).source
        plan = json.loads(files[f"sample.{target}.json"])
        (loop,) = (step for step in plan["steps"] if step["step"] == "while")
        assert all(f"{variant['entry']}(" in files[f"sample.{suffix}"] for variant in loop["body"][0]["variants"])
        assert plan["signature"]["bindings"][0]["size"] == {"variable": "n"}
    wide = render_bundle(graph({"x": "f64[n]"}, {"y": "x + 1"}), "source")
    assert "sample.metal" not in wide.files
    assert "f64" in wide.notes[0]


HOSTILE = '../x"\'\'\'""" */ ${y} `z` \\'
AWKWARD = graph(
    {"self": "f32[n]", "class": "i32", HOSTILE: "f32[n]", "operator": "f32"},
    {"int": "both", "host": "inclass"},
    node("both", "Formula", {"p": "inself", "q": f"in{HOSTILE}", "r": "inoperator"}, text="(p + q * r)[iota(n)]"),
    name=HOSTILE,
)


@pytest.mark.parametrize("kind", ["torch", "cupy", "mlx"])
@pytest.mark.parametrize("name", [HOSTILE, "number", "import", "sum"])
def test_names_stay_text(kind, name, exported, stand_in, tmp_path, monkeypatch):
    library = stand_in(kind)
    if kind == "torch":
        monkeypatch.setattr(library.cuda, "is_available", lambda: False)
    monkeypatch.setitem(AWKWARD.data, "name", name)
    module = exported(AWKWARD, kind)
    runpy.run_path(tmp_path / f"test_{module.__name__}.py", run_name="__main__")
    assert Path(module.__file__).parent == tmp_path


EVERYTHING = graph(
    VECTOR
    | {"y": "f32[n]", "steps": "i32", "p": "{on: bool, class: f16}[m]", HOSTILE: "bf16"}
    | {"tiny": "f8e4m3[m]", "scale": "f8e5m2"},
    {
        "x": "sum",
        "u": "repeat",
        "kept": "filter(lambda v: v > 0, y)",
        "total": "sum(y * y)",
        "side": "side",
        "cpu": "cpu",
        "scaled": "f8e5m2(f32(tiny) * f32(scale))",
    }
    | {"q": "map(lambda v: (not v.on, [1.5, 2.5][i32(v.on)]), p)", "ramp": "iota(sum(y > 0))", "int": f"in{HOSTILE}"},
    *REPEAT,
    *OWNED,
    *within("side", "AsyncContext", "y * 3"),
    *within("cpu", "CpuContext", "y * 5"),
    name="int",
)


@pytest.mark.skipif(not (shutil.which("nvcc") and shutil.which("cmake")), reason="needs nvcc and CMake")
def test_the_cmake_bundle_builds_and_its_example_passes(tmp_path):
    for subject, kind in (EVERYTHING, "cmake"), (EVERYTHING, "source"), (SCALED, "cmake"):
        write_bundle(render_bundle(subject, kind), tmp_path)
    options = ["-DCMAKE_CUDA_ARCHITECTURES=90-virtual", "-DCMAKE_CXX_FLAGS=-fPIC"]
    subprocess.run(["cmake", "-S", tmp_path, "-B", tmp_path / "build", *options], check=True)
    subprocess.run(["cmake", "--build", tmp_path / "build", "--target", "int_example"], check=True)
    assert "sample_known_answers" in (tmp_path / "build" / "CTestTestfile.cmake").read_text()
    objects = [*tmp_path.glob("build/CMakeFiles/*.dir/*.o")]
    status, outside_workspace = cudart.run_example(tmp_path, objects, compile(EVERYTHING, "cuda"))
    assert status == 0
    cases = (tmp_path / "int_example.cpp").read_text().count("bool case_")
    assert outside_workspace <= cases  # `ramp`, on the run that finds its size


EXAMPLES = sorted(Path(ikun.assets.__file__).with_name("examples").glob("*.ikun.json"))


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name.partition(".")[0])
@pytest.mark.sweep
def test_every_example_exports_as_every_kind_that_can_take_it(path):
    example, refusals = ikun.load(path), []
    for kind in KINDS:
        try:
            files = render_bundle(example, kind).files
        except GraphError as error:
            refusals.append((kind, str(error)))
            continue
        assert any(re.fullmatch(rf"README_{example.name}_\w*{kind}.md", name) for name in files)
        for name in (name for name in files if name.endswith(".py")):
            ast.parse(files[name])
    assert all(
        kind not in ("source", "cmake") and re.search("CpuContext|in place|fields|f64|has no f8", why)
        for kind, why in refusals
    )


@pytest.mark.parametrize(
    ("kind", "device"), [("torch", "cuda"), ("torch", "metal"), ("cupy", "cuda"), ("mlx", "metal"), ("cmake", "cuda")]
)
def test_the_self_tests_pass_on_a_gpu_without_ikun(kind, device, tmp_path):
    if DEVICES[device].lacks() or not (shutil.which("nvcc") if kind == "cmake" else importlib.util.find_spec(kind)):
        pytest.skip(f"needs {device} and {kind}")
    for name in ("elementwise", "fold", "filter", "repeat", "records"):
        folder = tmp_path / name
        write_bundle(render_bundle(GRAPHS[name][0], kind), folder)
        (folder / "ikun.py").write_text("raise ImportError")
        commands = [["cmake", "-B", "build"], ["cmake", "--build", "build"], [folder / "build" / "sample_example"]]
        for command in commands if kind == "cmake" else [[sys.executable, f"test_sample_{kind}.py"]]:
            subprocess.run(command, cwd=folder, check=True)


def test_an_export_replaces_only_what_an_export_wrote(tmp_path):
    write_bundle(Bundle({"a.cu": "one", "README.md": "one"}, []), tmp_path)
    write_bundle(Bundle({"a.cu": "two", "README.md": "two"}, []), tmp_path)
    (tmp_path / "README.md").write_text("edited")
    (tmp_path / "b.cu").symlink_to(tmp_path / "elsewhere")
    third = Bundle({"a.cu": "three", "b.cu": "three", "README.md": "three"}, [])
    with pytest.raises(WouldOverwrite) as caught:
        write_bundle(third, tmp_path)
    assert [path.name for path in caught.value.paths] == ["b.cu", "README.md"]
    assert (tmp_path / "a.cu").read_text() == "two"
    assert {path.read_text() for path in write_bundle(third, tmp_path, force=True)} == {"three"}
    assert not (tmp_path / "elsewhere").exists()


@pytest.mark.parametrize("folder", [".", "new/deeper"])
def test_a_failed_export_leaves_the_folder_as_it_was(tmp_path, monkeypatch, folder):
    write_bundle(Bundle({"a.cu": "old"}, []), tmp_path)
    before, replace = {path: path.read_bytes() for path in tmp_path.iterdir()}, Path.replace

    def fail_on_the_last(path, target):
        if target.name == "c.cu":
            raise OSError(28, "No space left on device")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", fail_on_the_last)
    with pytest.raises(GraphError, match="No space"):
        write_bundle(Bundle({"a.cu": "new", "b.cu": "new", "c.cu": "new"}, []), tmp_path / folder)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def saved(folder, file, name, formula="x + 1"):
    (folder / file).write_text(document(VECTOR, {"y": formula}, name=name))
    return ikun.load(folder / file)


def test_exports_share_a_folder_with_each_other_and_with_a_readme(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    subjects = saved(tmp_path, "a.ikun.json", "first"), saved(tmp_path, "b.ikun.json", "second", "x * 2")
    bundles = [render_bundle(subject, kind) for subject in subjects for kind in KINDS]
    for bundle in bundles:
        write_bundle(bundle, tmp_path)
    assert all((tmp_path / name).read_text() == text for bundle in bundles for name, text in bundle.files.items())
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_graph_replaces_its_own_export_and_not_a_namesakes(tmp_path):
    for formula in ("x + 1", "x + 2"):
        write_bundle(render_bundle(saved(tmp_path, "a.ikun.json", "same", formula), "cupy"), tmp_path / "out")
    namesake = render_bundle(saved(tmp_path, "b.ikun.json", "same", "x + 3"), "cupy")
    with pytest.raises(WouldOverwrite, match="same_cupy"):
        write_bundle(namesake, tmp_path / "out")
    (tmp_path / "a.ikun.json").unlink()
    assert write_bundle(namesake, tmp_path / "out")


def test_a_projects_own_cmakelists_stays(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("project(mine)")
    bundle = render_bundle(SCALED, "cmake")
    assert tmp_path / "sample.ikun.cmake" in write_bundle(bundle, tmp_path, force=True)
    assert (tmp_path / "CMakeLists.txt").read_text() == "project(mine)"
    assert "include()" in bundle.notes[-1]


@pytest.mark.parametrize("role", ["graph", "backward", "sample", "hard link"])
def test_not_even_force_replaces_a_file_that_the_export_read(role, tmp_path):
    precious = tmp_path / "sample_torch.answers.json"
    subject, backward = saved(tmp_path, precious.name if role == "graph" else "a.ikun.json", "sample"), None
    if role == "backward":
        precious.write_text(document({"grad_y": "f32[n]"}, {"grad_x": "grad_y"}))
        backward = ikun.load(precious)
    elif role == "sample":
        precious.write_text("data")
        subject.apply({"inx": subject["inx"].with_data(sample={"fill": "file", "path": precious.name})})
    elif role == "hard link":
        os.link(subject.path, precious)
    before = precious.read_bytes()
    with pytest.raises(GraphError, match="is an input"):
        write_bundle(render_bundle(subject, "torch", backward), tmp_path, force=True)
    assert precious.read_bytes() == before


def test_files_are_made_in_the_folder_whose_permissions_they_should_inherit(tmp_path, monkeypatch):
    homes, write_bytes = set(), Path.write_bytes
    monkeypatch.setattr(Path, "write_bytes", lambda path, data: (homes.add(path.parent), write_bytes(path, data)))
    for text in ("one", "two"):
        write_bundle(Bundle({"a.cu": text}, []), tmp_path)
    assert homes == {tmp_path}
    assert sorted(path.name for path in tmp_path.iterdir()) == [".ikun-export.json", "a.cu"]


def test_what_a_compiler_reads_is_ascii(exported, stand_in):
    stand_in("cupy")
    subject = graph({"größe": "f32[长度]"}, {"é": "größe + 1"})
    assert exported(subject, "cupy").CUDA_SOURCE.isascii()
    assert all(text.isascii() for name, text in render_bundle(subject, "cmake").files.items() if name[-3:] != ".md")


@pytest.mark.parametrize("kind", ["torch", "mlx"])
def test_the_metal_bundles_refuse_an_intel_mac(kind, exported, stand_in, monkeypatch):
    library = stand_in(kind)
    module = exported(SCALED, kind)
    for fact, value in ("system", "Darwin"), ("machine", "x86_64"), ("version", "RELEASE_X86_64"):
        monkeypatch.setattr(platform, fact, lambda value=value: value)
    with pytest.raises(module.RunError, match="Intel Mac"):
        module.sample(2.0, library.array(floats(3)) if kind == "mlx" else library.tensor(floats(3)).to("mps"))


def test_a_sample_file_is_not_copied_into_a_bundle(tmp_path):
    np.save(tmp_path / "private.npy", np.float32([123456, 654321]))
    subject = graph({"x": "f32[n]"}, {"y": "x + 1"})
    subject.apply({"inx": subject["inx"].with_data(sample={"fill": "file", "path": str(tmp_path / "private.npy")})})
    files = render_bundle(subject, "cupy").files
    assert any('"values"' in text for text in files.values())
    assert not any("123456" in text for text in files.values())
