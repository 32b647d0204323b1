"""How each target spells things. What a table leaves out is a function of that name in `library/`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ikun.model.ir.node import MATHS
from ikun.model.ir.scalars import SCALARS, Scalar


@dataclass(frozen=True, eq=False)
class Dialect:
    """A key of `functions` is a name, and after a dot perhaps the type of operand that it is for."""

    name: str
    title: str
    preamble: tuple[str, ...]
    types: Mapping[str, str]
    long_suffix: str
    functions: Mapping[str, str]
    inline: str  # what stands before a helper function
    entry: tuple[str, ...]  # what stands before an entry point's name
    info: str  # the type of an entry point's last argument
    info_reference: str
    spaces: Mapping[str, str]  # what stands before a pointer's element type
    shared: str  # the type of a shared array's element, plain
    shared_aligned: str  # and for wide accesses
    geometry: Mapping[str, str]
    restrict: str = ""
    slots: bool = False  # each argument names its place, and shared arrays are declared in the entry point
    geometry_parameters: Mapping[str, str] = field(default_factory=dict)  # without these, geometry is built in
    warp: Mapping[str, str] = field(default_factory=dict)
    barriers: Mapping[str, str] = field(default_factory=dict)
    atomics: Mapping[str, str] = field(default_factory=dict)  # on integers, for the library's `native_atomic`
    shuffles_words: bool = False  # a shuffle takes at most 32 bits a component
    careful_division: bool = False  # `/` and `%` are not trusted with a negative operand, or a `u32` near its top
    contracts_in_statement: bool = True  # and no further, by its preamble; without this, only `rounded_mul` is safe
    host_condition: str = ""  # holds for the compilers that build the host's code
    host_preamble: tuple[str, ...] = ()

    def bits_function(self, source: Scalar, target: Scalar) -> str:
        """What takes the bits of one type as the other, if there is such a function."""
        general = self.functions.get("bits_as", "").format(self.types[target.name])
        return self.functions.get(f"bits_as_{target}.{source}", general)


def _types(**spellings: str) -> dict[str, str]:
    return (
        {name: name for name in SCALARS}
        | {"i32": "int", "u32": "unsigned", "f32": "float", "f64": "double"}
        | spellings
    )


def _c_maths(names: set[str] | frozenset[str], dtype: str, spelling: str) -> dict[str, str]:
    return {f"{name}.{dtype}": spelling.format(_C_NAMES.get(name, name)) for name in names}


_C_NAMES = {"round": "rint", "abs": "fabs"}
_EXACT = frozenset({"floor", "ceil", "round", "abs", "fma", "copysign"})
_LIBM = (MATHS - {"sigmoid", "rsqrt"}) | _EXACT | {"pow", "fmod"}
_FETCHES = ("add", "bit_and", "bit_or", "bit_xor")
_SHUFFLES = {"shuffle": "", "shuffle_xor": "_xor", "shuffle_up": "_up", "shuffle_down": "_down"}

CUDA = Dialect(
    name="cuda",
    title="CUDA",
    preamble=(),
    types=_types(f16="__half", bf16="__nv_bfloat16"),
    long_suffix="LL",
    functions={
        **_c_maths(_LIBM | {"rsqrt", "fmin", "fmax"}, "f32", "{}f"),
        **_c_maths(_LIBM | {"rsqrt", "fmin", "fmax"}, "f64", "{}"),
        **{name: name for name in ("min", "max", "isnan")},
        "mul_add.f32": "fmaf",
        "mul_add.f64": "fma",
        "rounded_mul.f32": "__fmul_rn",
        "rounded_mul.f64": "__dmul_rn",
        "popcount.u32": "__popc",
        "popcount.u64": "__popcll",
        "mulhi.i32": "__mulhi",
        "mulhi.u32": "__umulhi",
        "mulhi.i64": "__mul64hi",
        "mulhi.u64": "__umul64hi",
        "float_to_i32.f32": "__float2int_rz",
        "float_to_u32.f32": "__float2uint_rz",
        "f16_to_float": "__half2float",
        "float_to_f16": "__float2half",
        "bf16_to_float": "__bfloat162float",
        "float_to_bf16": "__float2bfloat16",
        "bits_as_u16.f16": "__half_as_ushort",
        "bits_as_u16.bf16": "__bfloat16_as_ushort",
        "bits_as_u32.f32": "__float_as_uint",
        "bits_as_i32.f32": "__float_as_int",
        "bits_as_i64.f64": "__double_as_longlong",
        "bits_as_f16.u16": "__ushort_as_half",
        "bits_as_bf16.u16": "__ushort_as_bfloat16",
        "bits_as_f32.u32": "__uint_as_float",
        "bits_as_f32.i32": "__int_as_float",
        "bits_as_f64.i64": "__longlong_as_double",
        **{f"atomic_add.{dtype}": "atomicAdd" for dtype in ("i32", "u32", "u64", "f32", "f64")},
        **{f"atomic_set.{dtype}": "atomicExch" for dtype in ("i32", "u32", "u64", "f32")},
        **{
            f"atomic_{name}.{dtype}": f"atomic{name.removeprefix('bit_').title()}"
            for name in ("min", "max", "bit_and", "bit_or", "bit_xor")
            for dtype in ("i32", "u32", "i64", "u64")
        },
    },
    inline="__device__ __forceinline__",
    entry=('extern "C" __global__ void __launch_bounds__({threads}{blocks}) ',),
    info="const {}",
    info_reference="const {}&",
    spaces={"device": "", "shared": "", "local": ""},
    shared="__shared__ {}",
    shared_aligned="__shared__ __align__(16) {}",
    restrict=" __restrict__",
    geometry={
        "thread_index": "threadIdx.{axis}",
        "block_index": "blockIdx.{axis}",
        "block_size": "blockDim.{axis}",
        "grid_size": "gridDim.{axis}",
    },
    warp={
        **{kind: f"__shfl{infix}_sync(ALL_LANES, {{}}, {{}})" for kind, infix in _SHUFFLES.items()},
        **{kind: f"__{kind}_sync(ALL_LANES, {{}})" for kind in ("any", "all", "ballot")},
        "active_mask": "__activemask()",
    },
    barriers={
        "barrier": "__syncthreads()",
        "barrier.device": "__syncthreads()",
        "warp_barrier": "__syncwarp()",
        "warp_barrier.device": "__syncwarp()",
        "fence": "__threadfence()",
    },
    contracts_in_statement=False,
    host_condition="!defined(__CUDACC_RTC__) && !defined(__CUDA_ARCH__)",
    host_preamble=("#pragma nv_diag_suppress 1675  // nvcc hands GCC's pragma on, but warns that it does not know it",),
)

METAL = Dialect(
    name="metal",
    title="Metal",
    preamble=(
        "#include <metal_stdlib>",
        "using namespace metal;",
        "",
        "// Fast maths, Metal's default, loses NaNs and infinities. Before Metal 3.2, turn it off when compiling.",
        "#if __METAL_VERSION__ >= 320",
        "#pragma METAL fp math_mode(safe)",
        "#endif",
        "#pragma METAL fp contract(on)  // a product that has a variable is rounded, and so the same at every use",
    ),
    types=_types(i8="char", u8="uchar", i16="short", u16="ushort", u32="uint", i64="long", u64="ulong")
    | {"f16": "half", "bf16": "bfloat"},
    long_suffix="L",
    functions={
        **_c_maths((_LIBM | {"rsqrt"}) - {"erf", "expm1", "log1p", "atan2"}, "f32", "precise::{}"),
        **_c_maths(_EXACT | {"fmin", "fmax"}, "f32", "{}"),
        **{name: name for name in ("min", "max", "isnan", "popcount", "mulhi")},
        "mul_add": "fma",
        "f16_to_float": "float",
        "float_to_f16": "half",
        "bf16_to_float": "float",
        "float_to_bf16": "bfloat",
        "bits_as": "as_type<{}>",
    },
    inline="inline",
    entry=("[[max_total_threads_per_threadgroup({threads})]]", "kernel void "),
    info="constant {}&",
    info_reference="constant {}&",
    spaces={"device": "device ", "shared": "threadgroup ", "local": "thread "},
    shared="threadgroup {}",
    shared_aligned="alignas(16) threadgroup {}",
    slots=True,
    geometry={
        "thread_index": "thread_in_group.{axis}",
        "block_index": "group_in_grid.{axis}",
        "block_size": "group_size.{axis}",
        "grid_size": "group_count.{axis}",
    },
    geometry_parameters={
        "thread_index": "uint3 thread_in_group [[thread_position_in_threadgroup]]",
        "block_index": "uint3 group_in_grid [[threadgroup_position_in_grid]]",
        "block_size": "uint3 group_size [[threads_per_threadgroup]]",
        "grid_size": "uint3 group_count [[threadgroups_per_grid]]",
    },
    warp={
        **{kind: f"simd_shuffle{infix}({{}}, {{}})" for kind, infix in _SHUFFLES.items()},
        "any": "simd_any({})",
        "all": "simd_all({})",
        "ballot": "uint(simd_vote::vote_t(simd_ballot({})))",
        "active_mask": "uint(simd_vote::vote_t(simd_active_threads_mask()))",
    },
    barriers={
        "barrier": "threadgroup_barrier(mem_flags::mem_threadgroup)",
        "barrier.device": "threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup)",
        "warp_barrier": "simdgroup_barrier(mem_flags::mem_threadgroup)",
        "warp_barrier.device": "simdgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup)",
    },
    atomics={"set": "atomic_exchange_explicit"}
    | {name: f"atomic_fetch_{name.removeprefix('bit_')}_explicit" for name in ("min", "max", *_FETCHES)},
    shuffles_words=True,
    careful_division=True,
    host_condition="!defined(__METAL_VERSION__)",
)

CPU = Dialect(
    name="cpu",
    title="C++",
    preamble=(
        "// A product that has a variable must be rounded, so that it is the same at every use.",
        "#if defined(__clang__)",
        "#pragma clang fp contract(on)",
        "#elif defined(__GNUC__)",
        '#pragma GCC optimize("fp-contract=off")',
        "#elif defined(_MSC_VER)",
        "#pragma fp_contract(off)",
        "#endif",
    ),
    types=_types(),
    long_suffix="LL",
    functions={
        **_c_maths(_EXACT | {"sqrt"}, "f32", "__builtin_{}f"),
        **_c_maths(_LIBM - {"exp", "log"}, "f64", "__builtin_{}"),
        "isnan": "__builtin_isnan",
        "popcount.u32": "__builtin_popcount",
        "popcount.u64": "__builtin_popcountll",
        "bits_as": "bit_cast<{}>",
    },
    inline="static ALWAYS_INLINE",
    entry=('extern "C" void ',),
    info="const {}&",
    info_reference="const {}&",
    spaces={"device": "", "shared": "", "local": ""},
    shared="{}",
    shared_aligned="{}",
    restrict=" __restrict",
    geometry={"block_index": "block_index", "grid_size": "block_count"},
    geometry_parameters={"block_index": "int block_index", "grid_size": "int block_count"},
    barriers={"fence": "__atomic_thread_fence(__ATOMIC_SEQ_CST)"},
    atomics={"set": "__atomic_exchange_n"} | {name: f"__atomic_fetch_{name.removeprefix('bit_')}" for name in _FETCHES},
)

DIALECTS = {dialect.name: dialect for dialect in (CUDA, METAL, CPU)}
