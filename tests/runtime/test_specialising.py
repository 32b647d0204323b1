"""`sizes`, `arch` and `checks`, and the plan's dynamic shared memory, on every host and in every bundle."""

import json
import pickle
import re
import runpy
import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import ikun
from ikun.emit import compile, render
from ikun.emit.bundles import render_bundle, subject, write_bundle
from ikun.emit.host.base import DeviceLost
from ikun.lowering import plan as steps
from ikun.lowering.kernel.rewrite import each_step
from ikun.lowering.kernel.specialise import specialise
from ikun.lowering.options import Options
from ikun.lowering.target import TARGETS
from ikun.lowering.trace import Log
from ikun.model.errors import GraphError, RunError
from ikun.runtime import build, load, nvrtc
from tests.runtime.graphs import GRAPHS, OWNED, VECTOR, assert_close, floats, graph
from tests.runtime.stand_ins import cudart, memory

SOFTMAX = graph({"x": "f32[r, c]"}, {"y": "softmax(x)"})
DOUBLE = graph(VECTOR, {"y": "2 * x"})
GATHER = GRAPHS["gather"][0]
IN_PLACE = graph(VECTOR | {"y": "f32[n]"}, {"x": "sum", "twice": "2 * y"}, *OWNED)


def shifted(values):
    """The same values, four bytes off their alignment."""
    room = np.empty(values.size + 8, values.dtype)
    moved = room[(4 - room.ctypes.data) % 16 // 4 :][: values.size]
    moved[:] = values
    return moved


@pytest.mark.parametrize("target", ["cuda", "metal"])
@pytest.mark.parametrize("sizes", [{"r": 4096, "c": 4096}, {"r": 77, "c": 1001}, {"r": 3, "c": 100_000}])
def test_with_every_size_fixed_each_launch_has_one_plain_entry_point(target, sizes):
    compiled = compile(SOFTMAX, target, sizes=sizes)
    assert all(len(launch.variants) == 1 for launch in compiled.plan.launches)
    assert compiled.entries.keys() == {launch.variants[0].entry for launch in compiled.plan.launches}
    assert "template" not in compiled.source and not re.search(r"\binfo\.[rc]\b", compiled.source)


def test_a_product_of_halves_has_one_entry_point_with_no_architecture_named():
    product = graph({"a": "f16[m, k]", "b": "f16[k, n]"}, {"y": "a @ b"})
    assert len(compile(product, "cuda", sizes=dict.fromkeys("mkn", 4096)).entries) == 1


def test_a_test_that_every_thread_passes_is_not_printed():
    def bounds_tests(n):
        compiled = compile(DOUBLE, "cuda", sizes={"n": n})
        return compiled.source.count("return;")

    assert (bounds_tests(1 << 20), bounds_tests((1 << 20) + 4)) == (0, 1)


def test_rows_that_fit_a_warp_take_no_shared_memory():
    source = compile(SOFTMAX, "cuda", sizes={"r": 64, "c": 256}).source
    assert "warp_max" in source and "__shared__" not in source


def test_a_fold_down_a_few_long_rows_is_scheduled():
    centred = graph({"a": "f32[r, c]"}, {"y": "a - amax(a, 1)[:, None]", "z": "sum(a - amax(a, 1)[:, None])"})
    assert compile(centred, "cuda", sizes={"r": 5, "c": 4100}).entries


def test_a_long_scan_or_filter_keeps_its_single_pass():
    for formula in "cumsum(x) * x", "filter(lambda v: v > 0, x)":
        assert len(compile(graph(VECTOR, {"y": formula}), "cuda", sizes={"n": 1 << 26}).plan.launches) == 1


def test_a_size_that_is_not_fixed_stays_free_and_another_is_refused(device):
    kernel = pickle.loads(pickle.dumps(build(SOFTMAX, device, sizes={"c": 200})))
    for rows in (0, 5):
        weights = np.exp(floats(rows, 200))
        assert_close(kernel(x=floats(rows, 200))["y"], weights / weights.sum(1, keepdims=True))
    with pytest.raises(RunError, match="built for c = 200"):
        kernel(x=floats(5, 201))


def test_unaligned_inputs_are_copied_and_an_owned_one_is_copied_back(device):
    kernel = build(IN_PLACE, device, sizes={"n": 2048})
    for place in np.copy, shifted:
        x, y = place(floats(2048)), place(3 * floats(2048))
        outputs = kernel(x=x, y=y)
        assert outputs["x"] is x
        assert_close(x, floats(2048) + np.roll(y, 1))
        assert_close(outputs["twice"], 6 * floats(2048))


@pytest.mark.parametrize("on", ["cuda-sim", "metal-sim"])
def test_records_need_only_the_alignment_of_their_fields(on):
    subject, inputs = GRAPHS["records"]
    given = inputs(100)
    moved = given | {"p": shifted(given["p"].view(np.float32)).view(given["p"].dtype)}
    assert_close(build(subject, on)(**moved)["q"], build(subject, "reference")(**given)["q"])


def test_a_scalar_input_can_be_fixed():
    ramp = graph({"k": "i32"}, {"y": "iota(k)"})
    assert "info" not in compile(ramp, "cuda", sizes={"k": 300}).source
    kernel = build(ramp, "reference", sizes={"k": 3})
    assert kernel(k=3)["y"].tolist() == [0, 1, 2]
    with pytest.raises(RunError, match="'k' must be 3"):
        kernel(k=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sizes": {"cc": 4}}, "no size 'cc'"),
        ({"sizes": {"c": -1}}, "whole number"),
        ({"sizes": {"c": 4.0}}, "whole number"),
        ({"sizes": [4]}, "must be a dict"),
        ({"arch": 80}, "sm_75, sm_80"),
        ({"checks": "off"}, "'wait' or 'assert'"),
    ],
)
def test_wrong_options_are_named(options, message):
    with pytest.raises(GraphError, match=message):
        ikun.compile(SOFTMAX, "cuda", **options)


def test_with_assertions_no_call_waits_and_a_failure_is_still_loud():
    compiled = compile(GATHER, "cuda", checks="assert")
    assert {type(step) for step in steps.flatten(compiled.plan.steps)} == {steps.Allocate, steps.Launch}
    if nvrtc.available():
        assert "__assertfail" in nvrtc.assemble(compiled.source).ptx
    for on in ("cuda-sim", "metal-sim"):  # Metal has no assertions, and so goes on waiting
        kernel = build(GATHER, on, checks="assert")
        assert kernel(k=np.int32([2, 0]))["out"].tolist() == [4, 1.5]
        with pytest.raises(RunError, match="out of range"):
            kernel(k=np.int32([2, 3]))


@pytest.mark.parametrize(("index", "fails"), [(2, False), (3, True)])
def test_in_a_cuda_graph_a_check_is_an_assertion(index, fails, driver, stand_in, monkeypatch):
    torch = stand_in("torch")
    torch.current_stream, driver.capturing[0x77] = 0x77, []
    driver.knows(compiled := compile(GATHER, "cuda"))
    kernel = load(compiled, "cuda")
    kept = []
    allocate = memory.allocate  # a graph's pool keeps its memory
    monkeypatch.setattr(memory, "allocate", lambda size: kept.append(allocate(size)) or kept[-1])
    kernel(k=torch.Tensor(memory.on_device(np.int32([index])), "cuda"))
    assert "cuStreamSynchronize" not in driver.calls
    driver.contexts.append(kernel.new_host().gpu.context)
    for work in driver.capturing.pop(0x77):
        work()
    assert bool(driver.sticky_error) == fails
    if fails:
        with pytest.raises(DeviceLost, match="a check failed"):
            kernel(k=np.int32([0]))


def test_a_cupy_bundle_can_be_captured_too(exported, stand_in):
    cupy, module = stand_in("cupy"), exported(GATHER, "cupy")
    with (stream := cupy.cuda.Stream()):
        stream.captured = []
        module.sample(cupy.asarray(np.int32([1])))
    assert stream.captured[-1] == "assert_no_fault" and "out of range" in module.KERNELS["assert_no_fault"].code


def test_a_gpu_before_the_architecture_is_refused_or_passed_over(driver):
    driver.capability = (7, 5)
    with pytest.raises(RunError, match="sm_80 or later, and this GPU is sm_75"):
        build(DOUBLE, "cuda", arch="sm_80")(x=floats(3))
    with pytest.warns(UserWarning, match="Passed over cuda: the kernels are for sm_80"):
        assert build(DOUBLE, arch="sm_80").device != "cuda"
    assert build(DOUBLE, "cuda").plan.arch == 75


def needing(lowered, **needs):
    """With the first variant of each launch only for a GPU that has `needs`."""

    def change(step):
        if not isinstance(step, steps.Launch):
            return [step]
        return [replace(step, variants=(replace(step.variants[0], **needs), *step.variants[1:]))]

    return lowered._replace(plan=replace(lowered.plan, steps=each_step(lowered.plan.steps, change)))


LARGE = 100 << 10
CHOOSY = needing(compile(DOUBLE, "cuda").lowering.result, arch=80, shared=LARGE)
FIRST, SECOND, *_ = (variant.entry for variant in CHOOSY.plan.launches[0].variants)


@pytest.mark.parametrize(
    ("capability", "kilobytes", "entry"), [((9, 0), 227, FIRST), ((8, 6), 99, SECOND), ((7, 5), 227, SECOND)]
)
def test_the_host_takes_the_first_variant_that_the_gpu_can_run(capability, kilobytes, entry, driver):
    driver.capability, driver.most_shared = capability, kilobytes << 10
    driver.knows(compiled := render(*CHOOSY, "cuda"))
    assert_close(load(compiled, "cuda")(x=floats(64))["y"], 2 * floats(64))
    assert [name for name, _ in driver.launches] == [entry]
    assert ("cuFuncSetAttribute" in driver.calls) == (entry == FIRST)


@pytest.mark.parametrize(("arch", "is_kept"), [(75, False), (86, False), (90, True)])
def test_a_named_architecture_keeps_only_its_own_variants(arch, is_kept):
    module, plan = specialise(CHOOSY, Log(replace(TARGETS["cuda"], arch=arch), Options(arch=arch)))
    assert (FIRST in render(module, plan, "cuda").entries) == is_kept


def test_the_bundles_ask_for_the_shared_memory(exported, stand_in, monkeypatch, tmp_path):
    monkeypatch.setattr(subject, "compile_program", lambda *_, **__: render(*CHOOSY, "cuda"))
    cupy, module = stand_in("cupy"), exported(DOUBLE, "cupy")
    assert_close(module.sample(cupy.asarray(floats(64))).values, 2 * floats(64))
    assert module.KERNELS[FIRST].max_dynamic_shared_size_bytes == LARGE
    launch = json.loads(render_bundle(DOUBLE, "source").files["sample.cuda.json"])["steps"][-1]
    assert (launch["variants"][0]["shared"], launch["variants"][0]["arch"]) == (LARGE, 80)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_cmake_bundle_takes_every_option_and_asserts_in_a_release_build(tmp_path, monkeypatch):
    checked = graph(VECTOR | {"k": "i32[n]"}, {"y": "x[k]"})
    lowered = needing(
        compile(checked, "cuda", sizes={"n": 256}, arch="sm_90", checks="assert").lowering.result, shared=LARGE
    )
    monkeypatch.setattr(subject, "compile_program", lambda *_, **__: render(*lowered, "cuda"))
    write_bundle(render_bundle(checked, "cmake", sizes={"n": 256}, arch="sm_90", checks="assert"), tmp_path)
    flags = ["-DNDEBUG", "-arch=compute_90", "-Xcompiler", "-fPIC", "--keep"]
    subprocess.run(["nvcc", *flags, "-c", "ikun_sample.cu", "sample_example.cpp"], cwd=tmp_path, check=True)
    assert "__assertfail" in (tmp_path / "ikun_sample.ptx").read_text()
    objects = [tmp_path / "ikun_sample.o", tmp_path / "sample_example.o"]
    assert cudart.run_example(tmp_path, objects, render(*lowered, "cuda"))[0] == 0


@pytest.mark.parametrize("kind", ["torch", "cupy", "mlx"])
def test_a_bundle_for_fixed_sizes_passes_its_self_test_and_refuses_others(kind, stand_in, driver, tmp_path, exported):
    library, sizes = stand_in(kind), {"r": 3, "c": 4096}
    driver.knows(compile(SOFTMAX, "cuda", sizes=sizes))
    module = exported(SOFTMAX, kind, sizes=sizes)
    runpy.run_path(tmp_path / f"test_sample_{kind}.py", run_name="__main__")
    wrong = library.tensor(floats(3, 8)).to("cuda") if kind == "torch" else library.array(floats(3, 8))
    with pytest.raises(module.RunError, match="built for r = 3, c = 4096"):
        module.sample(wrong)
    assert "only for r = 3, c = 4096" in (tmp_path / f"README_sample_{kind}.md").read_text()


def test_scratch_that_outgrows_the_arguments_gets_a_warning_with_its_size():
    def warnings(formula, **options):
        found = compile(graph(VECTOR, {"y": formula}), "cuda", **options).diagnostics
        return [each.message for each in found if "scratch" in each.message]

    squared = "sum(sort(x[:, None] * x, axis=1)[:, ::2], 0)"
    assert re.search(r"grows as n \* n.* [48] MB at n = 1,000", warnings(squared)[0])
    assert re.search(r"takes [48]0 GB", warnings(squared, sizes={"n": 100_000})[0])
    assert not warnings("sort(x) + sum(x)")
