"""The Python of the `cuda` and `metal` devices, against stand-ins for their drivers."""

import gc
import os
import pickle
import re
import sys
import threading
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from ikun.emit import compile
from ikun.emit.host.base import DeviceLost
from ikun.emit.host.cuda import nvrtc as compilers
from ikun.model.errors import RunError
from ikun.runtime import build, load, nvrtc
from ikun.runtime.devices import buffer_cache, probe
from ikun.runtime.measuring import timing
from ikun.runtime.toolchain import CompileError
from tests.runtime.graphs import FP8, GRAPHS, OWNED, VECTOR, assert_close, floats, graph, node, without_records
from tests.runtime.stand_ins import libcuda, memory

DOUBLE, MASKED = graph(VECTOR, {"y": "2 * x"}), graph({"m": "bool[n]"}, {"y": "f32(m)"})


def on_cuda(driver, source_graph):
    compiled = compile(source_graph, "cuda")
    driver.knows(compiled)
    return load(compiled, "cuda")


def wanted(name, size):
    return build(GRAPHS[name][0], on="reference")(**GRAPHS[name][1](size))


def as_tensor(torch, values):
    return torch.Tensor(memory.on_device(values), "cuda")


@pytest.mark.parametrize("name", GRAPHS)
def test_cuda_takes_numpy_torch_and_cupy_arrays(name, driver, stand_in):
    torch, cupy = stand_in("torch"), stand_in("cupy")
    kernel = on_cuda(driver, GRAPHS[name][0])
    for size in (700, 0):
        want = wanted(name, size)
        for key, got in kernel(**GRAPHS[name][1](size)).items():
            assert_close(got, want[key])
        for kind, convert in (torch.Tensor, lambda values: as_tensor(torch, values)), (cupy.ndarray, cupy.asarray):
            inputs = {key: without_records(value) for key, value in GRAPHS[name][1](size).items()}
            inputs = {key: convert(value) if isinstance(value, np.ndarray) else value for key, value in inputs.items()}
            for key, got in kernel(**inputs).items():
                assert type(got) is kind
                assert (got is inputs.get(key)) == (name == "owned")
                assert_close(got.values, without_records(want[key]))
    assert not driver.contexts


def test_a_call_is_one_launch_on_the_callers_stream_with_no_wait_and_no_copy(driver, stand_in):
    torch = stand_in("torch")
    torch.current_stream = 0x77
    driver.contexts.append(libcuda.CONTEXT)
    kernel, x = on_cuda(driver, graph({"x": "f32[n]"}, {"total": "sum(x)"})), as_tensor(torch, floats(50_000))
    kernel(x=x)
    assert driver.calls.count("cuModuleLoadData") == 1
    driver.calls.clear()
    assert_close(kernel(x=x)["total"].values, np.array(floats(50_000).sum()))
    assert set(driver.calls) <= {"cuCtxGetCurrent", "cuStreamIsCapturing", "cuLaunchKernel"}
    assert {stream for _, stream in driver.launches} == {0x77}

    driver.capturing[0x77] = []  # a graph gets a counter of its own, and clears it on each replay
    kernel(x=x)
    assert "cuMemsetD8Async" in driver.calls
    assert "cuStreamSynchronize" not in driver.calls
    del kernel
    assert driver.alive("module") == 1  # the graph may still be launched


def test_a_call_that_waits_refuses_to_be_captured(driver, stand_in):
    torch = stand_in("torch")
    torch.current_stream, driver.capturing[0x77] = 0x77, []
    with pytest.raises(RunError, match="cannot capture"):
        on_cuda(driver, GRAPHS["filter"][0])(x=as_tensor(torch, floats(5)))


def test_tensors_may_be_strided_unaligned_or_the_owned_one_again(driver, stand_in):
    torch = stand_in("torch")
    kernel = on_cuda(driver, GRAPHS["owned"][0])
    for index in (slice(1, None), slice(None, None, 2)):
        x, values = as_tensor(torch, floats(999))[index], floats(999)[index]
        assert kernel(x=x, y=x)["x"] is x
        assert_close(x.values, values + np.roll(values, 1))
        assert x.version == 1


def test_wrong_tensors_are_refused(driver, stand_in):
    torch = stand_in("torch")
    kernel, x = on_cuda(driver, GRAPHS["owned"][0]), as_tensor(torch, floats(4))
    for inputs, message in [
        ({"y": floats(4)}, "'y' must be a tensor"),
        ({"y": x.to("cpu")}, "'y' is on .*cpu"),
        ({"y": as_tensor(torch, np.zeros(4))}, "'y' must be float32"),
        ({"y": x[:3]}, "n is 4"),
        ({}, "'y' is missing"),
        ({"y": x, "z": x}, "no input 'z'"),
    ]:
        with pytest.raises(RunError, match=message):
            kernel(x=x, **inputs)
    with pytest.raises(RunError, match="only NumPy"):
        on_cuda(driver, graph({"x": "f32[n]"}, {"pair": "(x[0], 1)"}))(x=x)


def test_arrays_that_are_updated_in_place_need_memory_of_their_own(driver, stand_in):
    second = node("other", "WithConstraint", {"body": "iny", "constraint": "owned"})
    doubled = node("twice", "Formula", {"v": "other"}, text="2 * v")
    kernel = on_cuda(driver, graph(VECTOR | {"y": "f32[n]"}, {"x": "sum", "y": "twice"}, *OWNED, second, doubled))
    torch, cupy, values = stand_in("torch"), stand_in("cupy"), memory.on_device(floats(8))
    for wrap in lambda values: torch.Tensor(values, "cuda"), cupy.ndarray:
        with pytest.raises(RunError, match="cannot overlap"):
            kernel(x=wrap(values[:4]), y=wrap(values[3:7]))
        with pytest.raises(RunError, match="broadcast"):
            kernel(x=wrap(values[:4]), y=wrap(np.broadcast_to(values[7:], 4)))
        want = 2 * values[1::2]
        kernel(x=wrap(values[::2]), y=wrap(values[1::2]))
        assert_close(values[1::2], want)


def test_any_byte_of_a_bool_array_but_0_is_true(driver, stand_in):
    torch, cupy = stand_in("torch"), stand_in("cupy")
    kernel, mask = on_cuda(driver, MASKED), np.uint8([255, 0, 2]).view(bool)
    for given in as_tensor(torch, mask), cupy.asarray(mask):
        given.values.view(np.uint8)[:] = [255, 0, 2]
        assert kernel(m=given)["y"].tolist() == [1, 0, 1]


def test_fp8_arrays_are_numpys_or_pytorchs(driver, stand_in):
    torch, cupy, _ = map(stand_in, ("torch", "cupy", "Metal"))
    cuda, q = on_cuda(driver, FP8), np.float32([1, -3, 0.25]).astype(ml_dtypes.float8_e4m3fn)
    for kernel, given in (cuda, q), (cuda, as_tensor(torch, q)), (build(FP8, on="metal"), q):
        out = kernel(q=given, s=2.0)["out"]
        assert (out.dtype, out.tolist()) == (ml_dtypes.float8_e5m2, [2, -6, 0.5])
    with pytest.raises(RunError, match="CuPy has no float8_e5m2"):
        on_cuda(driver, graph(VECTOR, {"y": "f8e5m2(x)"}))(x=cupy.asarray(floats(3)))


class Immutable(memory.DeviceArray):
    """As JAX's arrays."""

    def __array_namespace__(self):
        return SimpleNamespace(from_dlpack=lambda array: Immutable(array.values))


@pytest.mark.parametrize("torch_has_cuda", [True, False])
def test_another_librarys_arrays_are_left_alone_and_done_with(torch_has_cuda, driver, stand_in):
    torch = stand_in("torch")
    torch.cuda.is_available = lambda: torch_has_cuda
    lender = torch if torch_has_cuda else stand_in("cupy")
    x = Immutable(memory.on_device(np.float32([1, 2, 4])))
    result = on_cuda(driver, GRAPHS["owned"][0])(x=x, y=x)["x"]
    assert (type(result), result.tolist(), x.tolist()) == (Immutable, [5, 3, 6], [1, 2, 4])
    assert lender.waits


def test_a_cpu_build_of_pytorch_lends_nothing(driver, stand_in, monkeypatch):
    stand_in("torch").cuda.is_available = lambda: False
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(RunError, match="need CuPy, or a CUDA build"):
        on_cuda(driver, DOUBLE)(x=Immutable(memory.on_device(floats(3))))


def test_numpy_calls_run_on_the_current_gpu(driver):
    kernel = on_cuda(driver, DOUBLE)
    for ordinal in (1, 0):
        driver.contexts[:] = [libcuda.CONTEXT + ordinal]
        assert_close(kernel(x=floats(3))["y"], 2 * floats(3))
        assert [thing.context for thing in driver.objects.values()][-1] == libcuda.CONTEXT + ordinal


def test_nothing_is_left_on_the_gpu_by_a_failed_call_or_a_dropped_kernel(driver):
    gather = on_cuda(driver, GRAPHS["gather"][0])
    with pytest.raises(RunError, match="out of range"):
        gather(k=np.int32([7]))
    gc.collect()
    assert not driver.allocations
    gather(k=np.int32([1]))
    forked = on_cuda(driver, GRAPHS["async"][0])
    forked(x=floats(9))
    assert driver.allocations and driver.alive("module") and driver.alive("stream")
    kernels = [gather, forked]
    del gather, forked
    dropper = threading.Thread(target=lambda: (kernels.clear(), gc.collect()))  # which has no context
    dropper.start(), dropper.join()
    assert not driver.allocations
    assert {thing.kind for thing in driver.objects.values()} == {"function"}


def test_buffers_are_used_again_but_few_are_kept(driver, monkeypatch):
    kernel = on_cuda(driver, DOUBLE)
    for size in (1000, 1001, 1000):
        assert_close(kernel(x=floats(size))["y"], 2 * floats(size))
    assert driver.calls.count("cuMemAlloc") == 2
    driver.room = 2 * 8192  # there is room only without those
    kernel(x=floats(2048))
    with pytest.raises(RunError, match="out of memory"):
        kernel(x=floats(4000))
    gc.collect()
    monkeypatch.setattr(buffer_cache, "MOST_KEPT_BYTES", 5000)
    kernel(x=floats(1000))
    assert len(driver.allocations) == 1


def test_a_sticky_error_says_that_the_process_must_restart(driver):
    kernel = on_cuda(driver, DOUBLE)
    driver.sticky_error = 702
    with pytest.raises(DeviceLost, match=r"LAUNCH_TIMEOUT.*watchdog.*restart"):
        kernel(x=floats(3))


@pytest.mark.parametrize("on", ["cuda", "metal"])
def test_a_kernel_that_has_run_is_pickled(on, driver, stand_in):
    stand_in("Metal")
    driver.knows(compile(DOUBLE, "cuda"))
    kernel = build(DOUBLE, on)
    kernel(x=floats(3))
    kernel = pickle.loads(pickle.dumps(kernel))
    assert kernel.device == on
    assert_close(kernel(x=floats(9))["y"], 2 * floats(9))


def test_a_forked_process_is_told_to_spawn(driver, monkeypatch):
    kernel = on_cuda(driver, DOUBLE)
    monkeypatch.setattr(os, "getpid", lambda: -1)
    with pytest.raises(DeviceLost, match="spawn"):
        kernel(x=floats(3))
    assert "spawn" in probe.lacks_cuda()


def fake_nvrtc(major):
    made = object.__new__(compilers.Nvrtc)
    made.major, made.version = major, f"{major}.0"
    made.architectures = [50, 61, 70, 75, 90, 120][3 * (major == 13) :]
    return made


@pytest.mark.parametrize(
    ("version", "capability", "bindings", "installed", "outcome"),
    [
        (13000, (9, 0), 13, (13,), 13),
        (13000, (9, 0), 12, (12,), 12),
        (13000, (12, 1), 13, (13, 12), 13),
        (13000, (7, 0), 13, (13, 12), 12),
        (12020, (9, 0), 12, (13, 12), 12),
        (12020, (9, 0), 12, (13,), r"CUDA 12, and cannot load what NVRTC 13.*\[cuda12\].*580"),
        (12020, (9, 0), 13, (13, 12), r"cuda-bindings 13.*\[cuda12\]"),
        (13000, (6, 1), 13, (13,), r"does not compile for sm_61.*\[cuda12\]"),
        (13000, (14, 0), 13, (13,), r"does not compile for sm_140.*-U .*\[cuda\]"),
        (13000, (9, 0), 13, (), r"NVRTC is not installed.*\[cuda\]"),
        (13000, (5, 0), 13, (12,), "Pascal"),
        (11080, (9, 0), 12, (12,), r"CUDA 11\.8.*525"),
    ],
)
def test_the_compiler_is_one_that_fits_or_the_mend_is_named(
    version, capability, bindings, installed, outcome, driver, monkeypatch
):
    driver.version, driver.capability = version, capability
    monkeypatch.setattr("cuda.bindings.__version__", f"{bindings}.9")
    monkeypatch.setattr(compilers, "nvrtc_from_wheel", lambda major: fake_nvrtc(major) if major in installed else None)
    monkeypatch.setattr(compilers, "nvrtc_from_toolkit", lambda: None)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    facts = probe.describe_cuda()
    assert probe.has_nvidia_gpu() and facts["GPU"] == "Stand-in"
    if isinstance(outcome, int):
        assert (probe.lacks_cuda(), facts["NVRTC"]) == (None, f"{outcome}.0")
    else:
        assert re.search(outcome, probe.lacks_cuda())
    assert "cuDevicePrimaryCtxRetain" not in driver.calls


@pytest.mark.parametrize("capability", [(6, 1), (7, 0), (9, 0)])
def test_a_driver_for_cuda_12_runs_the_kernels(capability, driver):
    driver.version, driver.capability = 12020, capability
    if reason := probe.lacks_cuda():
        pytest.skip(f"needs the cuda12 extra ({reason})")
    for name in ("fold", "filter", "histogram", "narrow"):
        for key, got in on_cuda(driver, GRAPHS[name][0])(**GRAPHS[name][1](70)).items():
            assert_close(got, wanted(name, 70)[key])


@pytest.mark.parametrize("name", ["repeat", "gather", "filter", "async"])
def test_cuda_is_timed_without_pythons_launches(name, driver):
    measured = timing.time_kernel(on_cuda(driver, GRAPHS[name][0]), GRAPHS[name][1](10), budget=0.2)
    launches = sum(count for count, _ in measured.launches.values())
    assert measured.seconds == pytest.approx(launches * libcuda.KERNEL_MS / 1000)
    assert measured.call_seconds == pytest.approx(launches * (libcuda.KERNEL_MS + libcuda.LAUNCH_MS) / 1000)
    assert sum(seconds for _, seconds in measured.launches.values()) == pytest.approx(measured.seconds)
    assert not driver.alive("graph") and not driver.alive("executable") and not driver.capturing


@pytest.mark.parametrize("subject", [GRAPHS["on_host"][0], graph(VECTOR, {"y": "iota(sum(x > 0))"})])
def test_a_call_in_which_the_gpu_waits_for_the_host_is_timed_whole(subject, driver):
    measured = timing.time_kernel(on_cuda(driver, subject), {"x": abs(floats(10))}, budget=0.001)
    assert measured.call_seconds is None and measured.seconds >= libcuda.LAUNCH_MS / 1000


def test_metal_is_timed_by_the_gpus_clock_and_makes_no_buffers_meanwhile(stand_in):
    metal = stand_in("Metal")
    kernel, inputs = build(GRAPHS["gather"][0], on="metal"), GRAPHS["gather"][1](10)
    kernel(**inputs)
    made = len(metal.buffers_made)
    measured = timing.time_kernel(kernel, inputs, budget=0.01)
    assert measured.seconds == pytest.approx(0.002)  # clearing the status, and the kernel
    assert len(metal.buffers_made) <= made + 1


def test_metal_refuses_simd_groups_of_another_width(stand_in, monkeypatch):
    metal = stand_in("Metal")
    assert probe.describe_metal()["architecture"] == "Apple8"
    metal.simd_width = 64
    with pytest.raises(RunError, match="SIMD groups of 64"):
        build(DOUBLE, on="metal")(x=floats(3))
    metal.gpu_name = "Intel(R) UHD Graphics 630"
    assert re.search("SIMD groups of 32.*Intel", probe.lacks_metal())


@pytest.mark.parametrize("name", GRAPHS)
def test_metal(name, stand_in):
    stand_in("Metal")
    kernel = build(GRAPHS[name][0], on="metal")
    for size in (701, 0):
        want = wanted(name, size)
        for key, got in kernel(**GRAPHS[name][1](size)).items():
            assert_close(got, want[key])


@pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
def test_nvrtc_reports_resources_and_lines_with_no_gpu():
    source = """#include <cuda_fp16.h>
extern "C" __global__ void tiled(__half* x, int n) {
    __shared__ float tile[32];
    float mine[100];
    for (int i = 0; i < n; i++) mine[i] = x[i];
    tile[n] = mine[n / 2];
    __syncthreads();
    x[0] = __float2half(tile[0]);
}
extern "C" __global__ void idle() {}"""
    assembly = nvrtc.assemble(source)
    tiled, idle = assembly.resources["tiled"], assembly.resources["idle"]
    assert (tiled.shared, tiled.stack, idle.shared, idle.stack) == (128, 400, 0, 0)
    assert tiled.registers > idle.registers > 0
    lines = dict(zip(assembly.ptx.splitlines(), assembly.ptx_lines, strict=True))
    assert [line for text, line in lines.items() if "bar.sync" in text or "cvt.rn.f16" in text] == [6, 7]
    assert "bar.sync" not in assembly.entry_ptx("idle")
    with pytest.raises(CompileError, match="nothing"):
        nvrtc.assemble("nothing x;")
