import re
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ikun.runtime import nvrtc, simulator, toolchain
from ikun.runtime.simulator import Program, SimulatorFault, allocate, build_engine, build_library
from ikun.runtime.toolchain import CompileError

SOURCE = r"""
#include <cuda_fp16.h>
#include <cuda_bf16.h>
struct Info { int n; int faulty; };
template <typename T, int N> struct alignas(sizeof(T) * N) Pack { T v[N]; };
#define ALL 0xffffffffu

__device__ __forceinline__ int block_sum(int value) {
    __shared__ int partial[32];
    for (int by = 16; by; by /= 2) value += __shfl_xor_sync(ALL, value, by);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
    __syncthreads();
    value = 0;
    for (int warp = 0; warp < blockDim.x / 32; warp++) value += partial[warp];
    __syncthreads();
    return value;
}

extern "C" __global__ void __launch_bounds__(128) copy(const int* __restrict__ x, int* y, const Info info) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < info.n + (info.faulty == 1)) {
        int value = x[i];  // fault 1
        y[i - (info.faulty == 2)] = value;  // fault 2
    }
    if (info.faulty == 3) *(Pack<int, 4>*)y = *(const Pack<int, 4>*)(x + 1);  // fault 3
    if (info.faulty == 4 && threadIdx.x == 0) y[0] = 1;  // fault 4
    if (info.faulty == 5) ((int*)x)[i] = 0;  // fault 5
    int mine[4] = {};
    if (info.faulty == 6) mine[i] = 1;  // fault 6
    if (info.faulty == 7) mine[0] = 2147483647 - 100 + i;  // fault 7
    if (info.faulty == 8) mine[0] = 1 / (i - i);  // fault 8
    if (info.faulty == 9) mine[0] = int(1e8f * i);  // fault 9
    if (info.faulty == 10) mine[0] = 1u << i;  // fault 10
}

extern "C" __global__ void rotate(const int* x, int* y, const Info info) {
    __shared__ int tile[128];
    int t = threadIdx.x, i = blockIdx.x * 128 + t;
    int* start = tile;
    start[t + (info.faulty == 11)] = i < info.n ? x[i] : 0;  // fault 11
    if (info.faulty == 12) {
        if (t < 64) __syncthreads();  // fault 12
        else __syncthreads();
    }
    if (info.faulty == 13 && t > 100) return;
    if (info.faulty == 15) __syncwarp();
    else if (info.faulty != 14) __syncthreads();  // fault 13
    int value = tile[(t + 1) % 128];  // fault 14, fault 15
    if (info.faulty == 16 && t % 32 < 16) value = __shfl_down_sync(ALL, value, 1);  // fault 16
    if (info.faulty == 17) value = __shfl_sync(0xffff, value, 0);  // fault 17
    if (info.faulty == 18 && t % 32 < 16) value = __shfl_xor_sync(0xffff, value, 16);  // fault 18
    __syncthreads();
    if (i < info.n) y[i] = value;
}

extern "C" __global__ void total(const int* x, int* y, int* partial, unsigned* ticket, const Info info) {
    __shared__ bool is_last;
    int i = blockIdx.x * 128 + threadIdx.x;
    int sum = block_sum(i < info.n ? x[i] : 0);
    if (threadIdx.x == 0) {
        partial[blockIdx.x] = sum;
        if (info.faulty != 19) __threadfence();
        is_last = atomicAdd(ticket, 1u) == gridDim.x - 1;
    }
    __syncthreads();
    if (!is_last) return;
    if (info.faulty != 20) __threadfence();
    sum = 0;
    for (int b = threadIdx.x; b < gridDim.x; b += 128) sum += partial[b];  // fault 19, fault 20
    sum = block_sum(sum);
    if (threadIdx.x == 0) y[0] = sum;
}

// y[t] is the sum of tiles 0..t. counters[0] gives tickets; [1] counts the steps back; flags follow.
extern "C" __global__ void look_back(const int* x, int* y, volatile int* sums, unsigned* counters, const Info info) {
    __shared__ unsigned ticket;
    volatile unsigned* flags = counters + 2;
    if (threadIdx.x == 0) ticket = info.faulty == 22 ? blockIdx.x : atomicAdd(counters, 1u);
    __syncthreads();
    int tile = ticket, i = tile * 128 + threadIdx.x;
    int sum = block_sum(i < info.n ? x[i] : 0);
    if (threadIdx.x) return;
    sums[2 * tile] = sum;
    if (info.faulty != 21) __threadfence();
    flags[tile] = 1;
    for (int before = tile - 1; before >= 0; before--) {
        unsigned flag;
        while ((flag = flags[before]) == 0) {}  // fault 22
        if (info.faulty != 24) __threadfence();
        sum += sums[2 * before + flag - 1];  // fault 21, fault 24
        atomicAdd(counters + 1, 1u);
        if (flag == 2) break;
    }
    sums[2 * tile + 1] = y[tile] = sum;
    if (info.faulty != 21) __threadfence();
    flags[tile] = 2;
}

extern "C" __global__ void histogram(const int* x, int* y, const Info info) {
    __shared__ int bins[128];
    int i = blockIdx.x * 128 + threadIdx.x;
    bins[threadIdx.x] = 0;
    if (info.faulty != 23) __syncthreads();
    if (i < info.n) atomicAdd(&bins[x[i] % 128], 1);  // fault 23
    __syncthreads();
    atomicAdd(y + threadIdx.x, bins[threadIdx.x]);
}

extern "C" __global__ void lanes(int* y, float* unset) {
    __shared__ float never_written[32];
    __shared__ int neighbour[32];
    int t = threadIdx.y * 8 + threadIdx.x;
    y[t] = __shfl_up_sync(ALL, t, 3, 8);
    y[32 + t] = __shfl_down_sync(ALL, (long long)t << 32, 3, 8) >> 32;
    y[64 + t] = __shfl_sync(ALL, t, 9, 16);
    y[96 + t] = __ballot_sync(ALL, t % 3 == 0);
    neighbour[t] = t;
    __syncwarp(t < 16 ? 0xffff : 0xffff0000);
    y[128 + t] = neighbour[t ^ 1];
    y[160 + t] = __dp4a(0x01020304u, 0x01010101u * t, 5u);
    unset[t] = never_written[t];
}

extern "C" __global__ void narrow(const double* x, __half* h, __nv_bfloat16* b, float* back) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    h[i] = __double2half(x[i]);
    b[i] = __float2bfloat16(float(x[i]));
    back[i] = __half2float(h[i]);
}
"""


@pytest.fixture(scope="module")
def program():
    return Program(SOURCE, "cuda")


def run(program, name, faulty=0, n=1000):
    blocks = -(-n // 128)
    x = allocate(4 * n).view(np.int32)
    x[:] = np.arange(n) * 7 % 1001
    y = allocate(4 * n).view(np.int32)
    y[:] = 0
    counters = np.zeros(blocks + 2, np.uint32)
    scratch = [allocate(8 * blocks), counters] if name in ("total", "look_back") else []
    program.launch(name, [blocks], [128], [x, y, *scratch, struct.pack("ii", n, faulty)])
    return x, y, counters


def test_threads_meet_at_barriers(program):
    x, y, _ = run(program, "rotate", n=1024)
    assert (y == np.roll(x.reshape(8, 128), -1, axis=1).ravel()).all()


def test_the_last_block_to_take_a_ticket_may_read_what_the_others_fenced(program):
    x, y, _ = run(program, "total", n=30_000)
    assert y[0] == x.sum()


def test_look_back_is_accepted_and_meets_unfinished_neighbours(program):
    x, y, counters = run(program, "look_back", n=128 * 200)
    assert (y[:200] == x.cumsum()[127::128]).all()
    assert counters[1] > 2 * 200


def test_atomics_do_not_race_with_each_other(program):
    x, y, _ = run(program, "histogram")
    assert (y[:128] == np.bincount(x % 128)).all()


def test_warp_operations_and_poisoned_shared_memory(program):
    y, unset, t = np.zeros((6, 32), np.int32), np.zeros(32, np.float32), np.arange(32)
    program.launch("lanes", [1], [8, 4], [y, unset])
    ballot = np.full(32, sum(1 << lane for lane in range(0, 32, 3)))
    want = [np.where(t % 8 >= 3, t - 3, t), np.where(t % 8 < 5, t + 3, t), t // 16 * 16 + 9, ballot, t ^ 1, 10 * t + 5]
    assert (y == want).all()
    assert np.isnan(unset).all()


def test_narrow_floats_round_as_numpy_does(program):
    halves = np.arange(0, 1 << 16, 4, dtype=np.uint16).view(np.float16)
    with np.errstate(all="ignore"):
        ties = (halves.astype(float) + np.nextafter(halves, np.float16(np.inf))) / 2
        x = np.concatenate([halves, ties, ties * (1 + 1e-12), ties * 3e30])
        h, b, back = (np.zeros(len(x), dtype) for dtype in (np.float16, ml_dtypes.bfloat16, np.float32))
        program.launch("narrow", [len(x) // 128], [128], [x, h, b, back])
        np.testing.assert_array_equal(back, x.astype(np.float16))
        np.testing.assert_array_equal(b.astype(float), x.astype(np.float32).astype(b.dtype).astype(float))


FAULTS = [
    ("copy", 1, "out of bounds: .* reads 4 bytes at byte 4000 of `x`"),
    ("copy", 2, "out of bounds: .* writes 4 bytes at byte -4 of `y`"),
    ("copy", 3, "misaligned access: .* 16-byte alignment at byte 4 of `x`"),
    ("copy", 4, "race between blocks"),
    ("copy", 5, "`x`, which is read-only"),
    ("copy", 6, "out of bounds: an index"),
    ("copy", 7, "signed integer overflow"),
    ("copy", 8, "division by zero"),
    ("copy", 9, "a float is cast"),
    ("copy", 10, "a shift"),
    ("rotate", 11, "out of bounds: .* at byte 512 of `tile`"),
    ("rotate", 12, "divergent barrier: .* different ones"),
    ("rotate", 13, "divergent barrier: .* has ended"),
    ("rotate", 14, "race in a block: .* `tile`"),
    ("rotate", 15, "race in a block: .* `tile`"),
    ("rotate", 16, "wrong mask: .* waits for lanes 0xffffffff"),
    ("rotate", 17, "wrong mask: .* leaves it out"),
    ("rotate", 18, "wrong mask: .* shuffles from lane 16"),
    ("total", 19, "race between blocks: .* `partial`"),
    ("total", 20, "race between blocks: .* `partial`"),
    ("look_back", 21, "race between blocks: .* `sums`"),
    ("look_back", 24, "race between blocks: .* `sums`"),
    ("look_back", 22, "endless wait"),
    ("histogram", 23, "race in a block: .* `bins`"),
]


@pytest.mark.parametrize(("name", "number", "message"), FAULTS)
def test_a_planted_fault_is_reported_with_its_line(program, name, number, message):
    with pytest.raises(SimulatorFault, match=message) as caught:
        run(program, name, number, n=128 * 200 if name == "look_back" else 1000)
    lines = [SOURCE.split("\n")[line - 1] + "," for line in caught.value.lines]
    assert any(f"fault {number}," in line for line in lines), caught.value
    x, y, _ = run(program, "copy")
    assert (x == y).all()


@pytest.mark.parametrize(("grid", "block"), [([1], [256]), ([0], [128]), ([1, 65536], [128])])
def test_a_launch_past_the_limits_is_refused(program, grid, block):
    with pytest.raises(SimulatorFault, match=r"a (grid|block) of"):
        program.launch("copy", grid, block, [allocate(4), allocate(4), bytes(8)])


def test_a_large_private_array_fits_the_stack():
    source = """extern "C" __global__ void last(int* y) {
        int mine[100000];
        for (int i = 0; i < 100000; i++) mine[i] = i + threadIdx.x;
        __syncthreads();
        y[threadIdx.x] = mine[99999] + mine[0];
    }"""
    y = np.zeros(4, np.int32)
    Program(source, "cuda").launch("last", [1], [4], [y])
    assert y.tolist() == [99999, 100001, 100003, 100005]


@pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
def test_nvrtc_takes_these_kernels_and_knows_every_name_that_the_simulator_declares():
    triple, headers = toolchain.host_triple(), Path(simulator.__file__).with_name("cuda")
    flags = ("-x", "c++", "-I", headers, "-include", headers / "prelude.h", "-E", "-P")
    declared = toolchain.clang(*flags, text="#include <cuda_bf16.h>", triple=triple)
    names = set(re.findall(r'(?:inline|extern "C") [\w ]+ (\w+)\(', declared)) - {"operator"}
    assert len(names) > 200
    nvrtc.assemble(SOURCE + "namespace known {" + "".join(f"using ::{name};" for name in names) + "}")


def test_a_compiler_error_names_the_line():
    with pytest.raises(CompileError, match=r"line 2: .*'int32_t'"):
        Program('\nextern "C" __global__ void k(int* y) { int32_t x = 0; }', "cuda")


@pytest.mark.parametrize(
    ("triple", "magic"), [("aarch64-linux-gnu", b"\x7fELF"), ("aarch64-apple-macos11", b"\xcf\xfa\xed\xfe")]
)
def test_it_cross_compiles_for_arm64(triple, magic):
    for library in build_engine(triple), build_library(SOURCE, "cuda", triple):
        header = library.read_bytes()[:20]
        assert header.startswith(magic)
        assert header[18] == 183 if "linux" in triple else header[4:8] == b"\x0c\0\0\x01"
