"""The simulator's matrix instructions against the layouts that CuTe publishes, and its reports of their misuse."""

import re
from importlib.metadata import PackageNotFoundError, distribution

import ml_dtypes
import numpy as np
import pytest

from ikun.runtime.simulator import Program, SimulatorFault, allocate
from ikun.runtime.toolchain import CompileError

MMAS = (
    "SM80_16x8x16_F32F16F16F32_TN",
    "SM80_16x8x16_F32BF16BF16F32_TN",
    "SM80_16x8x8_F32TF32TF32F32_TN",
    "SM80_16x8x32_S32S8S8S32_TN",
    "SM80_16x8x32_S32U8S8S32_TN",
    "SM89_16x8x32_F32E4M3E5M2F32_TN",
    "SM75_16x8x8_F32F16F16F32_TN",
    "SM75_8x8x16_S32S8S8S32_TN",
)
LOADS = ("SM75_U32x4_LDSM_N", "SM75_U32x2_LDSM_N", "SM75_U16x8_LDSM_T")
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "f32": np.float32, "s32": np.int32}
DTYPES |= {"s8": np.int8, "u8": np.uint8, "e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2}


class CuTe:
    """Reads the headers in the nvidia-cutlass wheel."""

    def __init__(self):
        try:
            folder = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include/cute")
        except PackageNotFoundError:
            pytest.skip("needs nvidia-cutlass")
        paths = [f"{stem}_sm{arch}.hpp" for stem in ("atom/mma_traits", "arch/mma") for arch in (80, 89, 75)]
        paths += ["atom/copy_traits_sm75.hpp", "arch/copy_sm75.hpp"]
        self.text = "".join((folder / path).read_text("utf-8") for path in paths)

    def instruction(self, name):
        """The text of its asm statement."""
        strings = re.search(rf"struct {name}\s.*?asm(?: volatile)? ?\((.*?)\n\s*:", self.text, re.S)[1]
        return "".join(re.findall(r'"(.*?)"', strings))

    def layout(self, name, member):
        """For each lane and value, the place that it stands for."""
        base, body = re.search(
            rf"_Traits<{name}>\s*(?::\s*MMA_Traits<(\w+)>)?\s*\{{(.*?)\}};", self.text, re.S
        ).groups()
        if not (found := re.search(rf"using {member}\s*=\s*(.*?);", body, re.S)):
            return self.layout(base, member)
        text = found[1] if "<" in found[1] else re.search(rf"using {found[1]}\s*=(.*?);", self.text, re.S)[1]
        shape, stride = np.array(re.findall(r"_(\d+)", text), int).reshape(2, -1)
        return (np.indices(shape).T @ stride).reshape(-1, 32).T


@pytest.fixture(scope="module")
def cute():
    return CuTe()


@pytest.fixture(scope="module")
def program(cute):
    def registers(form, count):
        return ", ".join(form.format(at=at, count=count) for at in range(count))

    source = ""
    for name in MMAS:
        text = cute.instruction(name)
        d, a, b, c = (group.count("%") for group in re.findall(r"\{.*?\}", text))
        total, kind = ("float", "f") if ".f32" in text else ("int", "r")
        given = (
            registers(f'"{k}"({x}[lane * {{count}} + {{at}}])', n) for k, x, n in zip("rr" + kind, "abc", (a, b, c))
        )
        source += f"""extern "C" __global__ void {name}(const unsigned* a, const unsigned* b, {total}* c) {{
            int lane = threadIdx.x;
            asm volatile("{text}" : {registers(f'"={kind}"(c[lane * {{count}} + {{at}}])', d)} : {", ".join(given)});
        }}\n"""
    for name in LOADS:
        text = cute.instruction(name)
        source += f"""extern "C" __global__ void {name}(const uint4* rows, unsigned* out) {{
            __shared__ uint4 tile[32];
            int lane = threadIdx.x;
            tile[lane ^ 5] = rows[lane];
            __syncwarp();
            asm volatile("{text}" : {registers('"=r"(out[lane * {count} + {at}])', text.count("%") - 1)}
                         : "r"(unsigned(__cvta_generic_to_shared(&tile[lane ^ 5]))));
        }}\n"""
    return Program(source, "cuda")


def on_device(array):
    buffer = allocate(array.nbytes).view(array.dtype).reshape(array.shape)
    buffer[...] = array
    return buffer


@pytest.mark.parametrize("name", MMAS)
def test_a_product_has_cutes_layouts(cute, program, name):
    m, n, k, *types = re.search(r"m(\d+)n(\d+)k(\d+)\.row\.col\.(\w+)\.(\w+)\.(\w+)", cute.instruction(name)).groups()
    rng = np.random.default_rng(0)
    c, a, b = (
        rng.integers(0 if kind == "u8" else -7, 8, (int(rows), int(columns))).astype(DTYPES[kind])
        for kind, (rows, columns) in zip(types, ((m, n), (m, k), (n, k)))
    )
    held = [on_device(x.ravel("F")[cute.layout(name, f"{side}Layout")]) for side, x in zip("ABC", (a, b, c))]
    program.launch(name, [1], [32], held)
    wanted = np.float64(a) @ np.float64(b).T + c
    np.testing.assert_array_equal(held[2], wanted.ravel("F")[cute.layout(name, "CLayout")])


@pytest.mark.parametrize("name", LOADS)
def test_a_load_of_matrices_has_cutes_layouts(cute, program, name):
    source, target = (np.uint16(cute.layout(name, side)[:, ::16] // 16) for side in ("SrcLayout", "DstLayout"))
    got = on_device(np.zeros_like(target))
    program.launch(name, [1], [32], [on_device(source), got])
    np.testing.assert_array_equal(got, target)


MISUSE = r"""
extern "C" __global__ void misuse(const uint4* x, uint4* y, int fault) {
    extern __shared__ __align__(16) uint4 tile[];
    unsigned t = threadIdx.x, own = __cvta_generic_to_shared(&tile[t]), r[2];
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: "r"(own), "l"(x + t), "r"(t < 60 ? 16 : 4));
    if (fault != 1) asm volatile("cp.async.commit_group;");
    asm volatile("cp.async.commit_group;");
    if (fault != 2) asm volatile("cp.async.wait_group %0;" :: "n"(1));
    if (fault != 3) __syncthreads();
    y[t] = tile[t ^ 31];
    if (fault != 4 || t % 32 < 16)
        asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(r[0]) : "r"(own + 8 * (fault == 5)));
    float d[4] = {};
    if (fault != 6 || t != 40)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%4}, {%4}, {%0,%1,%2,%3};"
            : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) : "r"(r[0]));
}
"""


def run_misuse(fault, shared=1024):
    x, y = (on_device(np.arange(1, 257, dtype=np.uint32).reshape(64, 4)) for _ in range(2))
    Program(MISUSE, "cuda").launch("misuse", [1], [64], [x, y, np.int32(fault).tobytes()], shared)
    return x, y


def test_an_asynchronous_copy_fills_up_with_zeros():
    x, y = run_misuse(0)
    x[60:, 1:] = 0
    np.testing.assert_array_equal(y, x[np.arange(64) ^ 31])


FAULTS = ["copy not awaited"] * 2 + ["race", "divergent warp: ldmatrix", "misaligned", "divergent warp: mma"]


@pytest.mark.parametrize(("fault", "message"), list(enumerate(FAULTS, 1)))
def test_misuse_is_reported(fault, message):
    with pytest.raises(SimulatorFault, match=message):
        run_misuse(fault)


def test_dynamic_shared_memory_ends_where_the_launch_says():
    with pytest.raises(SimulatorFault, match="out of bounds"):
        run_misuse(0, shared=1008)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("m16n8k8", "m16n8k16", "wrong number of registers"), ('"+f"(d[0])', '"=f"(d[0])', "needs the constraint f")],
)
def test_a_statement_is_taken_at_its_word(old, new, message):
    with pytest.raises(CompileError, match=message):
        Program(MISUSE.replace(old, new), "cuda")
