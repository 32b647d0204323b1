"""The Python of the `cuda` and `metal` devices, against stand-ins for their drivers."""

from types import SimpleNamespace

import numpy as np
import pytest

from ikun.emit import compile
from ikun.model.errors import RunError
from ikun.runtime import build, load, nvrtc, timing
from ikun.runtime.toolchain import CompileError
from tests.runtime.graphs import GRAPHS, assert_close, floats, graph, without_records
from tests.runtime.stand_ins import memory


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
    torch.current_stream, driver.contexts = 0x77, [0xC0]
    kernel, x = on_cuda(driver, graph({"x": "f32[n]"}, {"total": "sum(x)"})), as_tensor(torch, floats(50_000))
    kernel(x=x)
    assert driver.calls.count("cuModuleLoadData") == 1
    driver.calls.clear()
    assert_close(kernel(x=x)["total"].values, np.array(floats(50_000).sum()))
    assert set(driver.calls) <= {"cuCtxGetCurrent", "cuStreamIsCapturing", "cuLaunchKernel"}
    assert {stream for _, stream in driver.launches} == {0x77}

    driver.capturing.add(0x77)  # a graph gets a counter of its own, and clears it on each replay
    kernel(x=x)
    assert "cuMemsetD8Async" in driver.calls
    assert "cuStreamSynchronize" not in driver.calls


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


def test_another_librarys_arrays_come_back_as_its_own(driver, stand_in):
    class Other(memory.DeviceArray):
        def __array_namespace__(self):
            return SimpleNamespace(from_dlpack=lambda array: Other(array.values))

    stand_in("torch")
    kept = on_cuda(driver, GRAPHS["filter"][0])(x=Other(memory.on_device(np.float32([1, -1, 2]))))["kept"]
    assert (type(kept), kept.tolist()) == (Other, [1, 2])


def test_cuda_is_timed_with_events(driver, stand_in):
    kernel = on_cuda(driver, GRAPHS["repeat"][0])
    measured = timing.time_kernel(kernel, GRAPHS["repeat"][1](10), budget=0.01)
    assert measured.seconds == 0.1
    assert all(seconds == pytest.approx(0.1 * count) for count, seconds in measured.launches.values())
    assert timing.copy_rate(kernel, 1000) == pytest.approx(20_000)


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
