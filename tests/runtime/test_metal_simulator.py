import struct

import ml_dtypes
import numpy as np
import pytest

from ikun.runtime.simulator import Program, SimulatorFault, allocate, build_library
from ikun.runtime.toolchain import CompileError

HEAD = "#include <metal_stdlib>\nusing namespace metal;\n"
SOURCE = (
    HEAD
    + r"""
struct Info { int n; int faulty; };
constant float weights[2] = {0.5f, 2.0f};

template <typename T> T block_sum(T value, threadgroup T* partial, uint t, mem_flags flags) {
    value = simd_sum(value);
    if (t % 32 == 0) partial[t / 32] = value;
    threadgroup_barrier(flags);
    return partial[0] + partial[1] + partial[2] + partial[3];  // fault 1
}

[[max_total_threads_per_threadgroup(128)]]
kernel void total(device const int* x [[buffer(0)]], device atomic_int* y [[buffer(1)]],
                  constant Info& info [[buffer(2)]], uint3 i [[thread_position_in_grid]],
                  uint t [[thread_index_in_threadgroup]]) {
    threadgroup int partial[4];
    threadgroup int sum;
    int value = int(i.x) < info.n + (info.faulty == 2) ? x[i.x] : 0;  // fault 2
    value = block_sum(value, partial, t, info.faulty == 1 ? mem_flags::mem_device : mem_flags::mem_threadgroup);
    if (t == 127) sum = value;
    if (info.faulty != 3 || t < 64) threadgroup_barrier(mem_flags::mem_threadgroup);  // fault 3
    if (t == 0) atomic_fetch_add_explicit(y, sum, memory_order_relaxed);
    if (info.faulty == 4) value = int4(*(device const int4*)(x + 2)).x;  // fault 4
    if (info.faulty == 5 && t == 0) ((device int*)y)[1] = value;  // fault 5
    if (info.faulty == 6 && t % 32 < 8) value = simd_shuffle(value, 9);  // fault 6
}

kernel void lanes(device int* y [[buffer(0)]], device half* h [[buffer(1)]], device bfloat* b [[buffer(2)]],
                  uint t [[thread_index_in_simdgroup]]) {
    int some = 0;
    if (t % 2) some = simd_sum(1);
    y[t] = simd_sum(some);
    y[32 + t] = simd_prefix_exclusive_sum(int(t));
    y[64 + t] = as_type<long>(simd_shuffle_down(as_type<uint2>(long(t) << 32), 1)) >> 32;
    y[96 + t] = int(simd_vote::vote_t(simd_ballot(t < 5)));
    y[128 + t] = isnan(tanh(50.0f)) + 2 * int(precise::tanh(50.0f)) + 4 * int(simd_max(t ? 1.0f : NAN));
    h[t] = half(float4(float(t), 0, 0, 0).x * weights[t % 2] / 3);
    b[t] = bfloat(float(h[t]));
}
"""
)


@pytest.fixture(scope="module")
def program():
    return Program(SOURCE, "metal")


def total(program, faulty=0):
    x, y = allocate(4000).view(np.int32), np.zeros(2, np.int32)
    x[:] = np.arange(1000)
    program.launch("total", [8], [128], [x, y, struct.pack("ii", 1000, faulty)])
    return y[0]


def test_a_threadgroup_folds_through_its_memory(program):
    assert total(program) == 499_500


def test_simd_functions_act_on_the_lanes_that_reach_them(program):
    y, h, b, t = np.zeros((5, 32), np.int32), np.zeros(32, np.float16), np.zeros(32, ml_dtypes.bfloat16), np.arange(32)
    program.launch("lanes", [1], [32], [y, h, b])
    assert (y == [t * 0 + 256, t * (t - 1) // 2, np.minimum(t + 1, 31), t * 0 + 31, t * 0 + 7]).all()
    assert (h == (t * np.where(t % 2, 2, 0.5) / 3).astype(np.float16)).all()
    assert (b == h.astype(np.float32).astype(b.dtype)).all()


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (1, "race in a block: .* `partial`"),
        (2, "out of bounds: .* `x`"),
        (3, "divergent barrier"),
        (4, "misaligned access"),
        (5, "race between blocks"),
        (6, "wrong mask"),
    ],
)
def test_a_planted_fault_is_reported_with_its_line(program, number, message):
    with pytest.raises(SimulatorFault, match=message) as caught:
        total(program, number)
    assert any(SOURCE.split("\n")[line - 1].endswith(f"fault {number}") for line in caught.value.lines)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("double z = 0;", "poisoned"),
        ("x[0] = erf(x[0]);", "undeclared identifier 'erf'"),
        ("float* z = x;", "no address space"),
        ("threadgroup float* z = x;", "address space|cannot initialize"),
        ("long z = simd_sum(1l);", "no matching function"),
        ("atomic_fetch_max_explicit((device atomic_float*)x, 1.0f, memory_order_relaxed);", "no matching function"),
    ],
)
def test_what_metal_lacks_does_not_compile(body, message):
    with pytest.raises(CompileError, match=message):
        Program(HEAD + f"kernel void k(device float* x [[buffer(0)]]) {{ {body} }}", "metal")


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("device float* x [[buffer(31)]]", "31 slots"),
        ("device float* x [[buffer(0)]], device float* y [[buffer(0)]]", "is taken"),
        ("uint t [[thread_position_in_threadgroup]], uint3 b [[threadgroup_position_in_grid]]", "all be scalars"),
        ("int t [[thread_position_in_grid]]", "fits its type"),
    ],
)
def test_a_signature_that_metal_refuses_is_refused(parameters, message):
    with pytest.raises(CompileError, match=message):
        Program(HEAD + f"kernel void k({parameters}) {{}}", "metal")


def test_too_much_threadgroup_memory_is_reported():
    program = Program(HEAD + "kernel void k() { threadgroup float tile[8193]; tile[0] = 0; }", "metal")
    with pytest.raises(SimulatorFault, match="too much shared memory"):
        program.launch("k", [1], [1], [])


@pytest.mark.parametrize("triple", ["aarch64-linux-gnu", "aarch64-apple-macos11"])
def test_it_cross_compiles_for_arm64(triple):
    assert b"ikun_sim_entry_total" in build_library(SOURCE, "metal", triple).read_bytes()
