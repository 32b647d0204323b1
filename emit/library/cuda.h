// Definitions for CUDA. helpers.py explains the format.

//: __half mention
#include <cuda_fp16.h>
//: __float2half mention
#include <cuda_fp16.h>
//: __ushort_as_half mention
#include <cuda_fp16.h>
//: __nv_bfloat16 mention
#include <cuda_bf16.h>
//: __float2bfloat16 mention
#include <cuda_bf16.h>
//: __ushort_as_bfloat16 mention
#include <cuda_bf16.h>
//: __NV_E4M3 mention
#include <cuda_fp8.h>
//: __NV_E5M2 mention
#include <cuda_fp8.h>

//: assert mention
#ifndef __CUDACC_RTC__
#undef NDEBUG  // a failed check must stop a release build too
#include <assert.h>
#endif
//: INFINITY mention
#ifndef INFINITY  // NVRTC has no <math.h>
#define INFINITY __int_as_float(0x7f800000)
#endif
//: NAN mention
#ifndef NAN  // NVRTC has no <math.h>
#define NAN __int_as_float(0x7fffffff)
#endif
//: FP8_INSTRUCTIONS mention
#if __CUDA_ARCH__ >= 890  // before that, NVIDIA's header converts with doubles and loops
#define FP8_INSTRUCTIONS 1
#else
#define FP8_INSTRUCTIONS 0
#endif
//: ALL_LANES mention
constexpr unsigned ALL_LANES = 0xffffffff;

//: keep_looping mention
// A compiler may assume that a loop with no side effect ends, and make up its result. This one costs nothing.
$inline void keep_looping() { asm volatile(""); }

//: min_nan f32
// Unlike fminf, keeps a NaN.
$inline float min_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a != a || b != b ? a + b : fminf(a, b);
#endif
}
//: max_nan f32
// Unlike fmaxf, keeps a NaN.
$inline float max_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}

//: float_to_f8e4m3 f32
$inline f8e4m3 float_to_f8e4m3(float x) {
#if FP8_INSTRUCTIONS
    return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E4M3);
#else
    return encode_fp8<3, 0x7e>(x);
#endif
}
//: float_to_f8e5m2 f32
$inline f8e5m2 float_to_f8e5m2(float x) {
#if FP8_INSTRUCTIONS
    return __nv_cvt_float_to_fp8(x, __NV_SATFINITE, __NV_E5M2);
#else
    return encode_fp8<2, 0x7b>(x);
#endif
}
//: f8e4m3_to_float f8e4m3
$inline float f8e4m3_to_float(f8e4m3 x) {
#if FP8_INSTRUCTIONS
    return __half2float(__nv_cvt_fp8_to_halfraw(x, __NV_E4M3));
#else
    return decode_fp8<3, 0x7e>(x);
#endif
}
//: f8e5m2_to_float f8e5m2
// It is the upper byte of a half.
$inline float f8e5m2_to_float(f8e5m2 x) { return __half2float(__ushort_as_half(x << 8)); }
//: floats_to_f8e4m3 f32
template <int N>
$inline void floats_to_f8e4m3(f8e4m3* to, const float* from) {
    constexpr int PAIRED = FP8_INSTRUCTIONS ? N / 2 * 2 : 0;
    #pragma unroll
    for (int i = 0; i < PAIRED; i += 2) {
        const auto pair = __nv_cvt_float2_to_fp8x2(make_float2(from[i], from[i + 1]), __NV_SATFINITE, __NV_E4M3);
        memcpy(to + i, &pair, 2);
    }
    #pragma unroll
    for (int i = PAIRED; i < N; ++i) to[i] = $float_to_f8e4m3(from[i]);
}
//: floats_to_f8e5m2 f32
template <int N>
$inline void floats_to_f8e5m2(f8e5m2* to, const float* from) {
    constexpr int PAIRED = FP8_INSTRUCTIONS ? N / 2 * 2 : 0;
    #pragma unroll
    for (int i = 0; i < PAIRED; i += 2) {
        const auto pair = __nv_cvt_float2_to_fp8x2(make_float2(from[i], from[i + 1]), __NV_SATFINITE, __NV_E5M2);
        memcpy(to + i, &pair, 2);
    }
    #pragma unroll
    for (int i = PAIRED; i < N; ++i) to[i] = $float_to_f8e5m2(from[i]);
}
//: f8e4m3_to_floats f8e4m3
template <int N>
$inline void f8e4m3_to_floats(float* to, const f8e4m3* from) {
    constexpr int PAIRED = FP8_INSTRUCTIONS ? N / 2 * 2 : 0;
    #pragma unroll
    for (int i = 0; i < PAIRED; i += 2) {
        const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(from[i] | from[i + 1] << 8, __NV_E4M3));
        to[i] = pair.x, to[i + 1] = pair.y;
    }
    #pragma unroll
    for (int i = PAIRED; i < N; ++i) to[i] = $f8e4m3_to_float(from[i]);
}

//: Pack mention
// Moves in accesses as wide as its size allows, up to 16 bytes.
template <int BYTES>
struct alignas(BYTES % 16 ? BYTES & -BYTES : 16) Pack {
    unsigned words[BYTES / 4];
};
//: load_vector u8
// Reads $N elements into registers, in wide accesses.
$inline void $NAME($ELEMENT* to, const $ELEMENT* from) {
    struct alignas($ALIGN) Vector { unsigned words[$WORDS]; };
    const Vector vector = *reinterpret_cast<const Vector*>(from);
    memcpy(to, &vector, sizeof vector);
}
//: store_vector u8
// Writes $N elements from registers, in wide accesses.
$inline void $NAME($ELEMENT* to, const $ELEMENT* from) {
    struct alignas($ALIGN) Vector { unsigned words[$WORDS]; } vector;
    memcpy(&vector, from, sizeof vector);
    *reinterpret_cast<Vector*>(to) = vector;
}
//: load_pack u32
// Reads N elements into registers, from an address that is aligned for their Pack.
template <int N, typename T>
$inline void load_pack(T* to, const T* from) {
    const auto pack = *reinterpret_cast<const Pack<N * sizeof(T)>*>(from);
    memcpy(to, &pack, sizeof pack);
}
//: store_pack u32
// Writes N elements from registers, to an address that is aligned for their Pack.
template <int N, typename T>
$inline void store_pack(T* to, const T* from) {
    Pack<N * sizeof(T)> pack;
    memcpy(&pack, from, sizeof pack);
    *reinterpret_cast<decltype(pack)*>(to) = pack;
}
//: load_pack u8
// Reads N elements into registers, from an address that is aligned for their Pack.
template <int N, typename T>
$inline void load_pack(T* to, const T* from) {
    if constexpr (N * sizeof(T) % 4 == 0) {
        const auto pack = *reinterpret_cast<const Pack<N * sizeof(T)>*>(from);
        memcpy(to, &pack, sizeof pack);
    } else {
        for (int i = 0; i < N; ++i) to[i] = from[i];
    }
}
//: store_pack u8
// Writes N elements from registers, to an address that is aligned for their Pack.
template <int N, typename T>
$inline void store_pack(T* to, const T* from) {
    if constexpr (N * sizeof(T) % 4 == 0) {
        Pack<N * sizeof(T)> pack;
        memcpy(&pack, from, sizeof pack);
        *reinterpret_cast<decltype(pack)*>(to) = pack;
    } else {
        for (int i = 0; i < N; ++i) to[i] = from[i];
    }
}

//: udot u8
// Adds the dot product of N bytes to `total`, four at a time.
template <int N>
$inline unsigned udot(const u8* a, const u8* b, unsigned total) {
    int i = 0;
#if __CUDA_ARCH__ >= 610
    #pragma unroll
    for (; i + 4 <= N; i += 4) {
        unsigned left, right;
        memcpy(&left, a + i, 4);
        memcpy(&right, b + i, 4);
        total = __dp4a(left, right, total);
    }
#endif
    for (; i < N; ++i) total += a[i] * b[i];
    return total;
}

//: atomic_add i64
$inline i64 atomic_add(i64* address, i64 value) { return atomicAdd(reinterpret_cast<u64*>(address), u64(value)); }
//: atomic_set i64
$inline i64 atomic_set(i64* address, i64 value) { return atomicExch(reinterpret_cast<u64*>(address), u64(value)); }
//: compare_and_swap_loop float
$inline $T $NAME($T* address, $T value) {
    $U* bits = reinterpret_cast<$U*>(address);
    $U seen = *static_cast<volatile $U*>(bits);
    while (true) {
        const $T old = $OLD;
        const $U expected = seen, wanted = $WANTED;
        if (wanted == expected || (seen = atomicCAS(bits, expected, wanted)) == expected) return old;
    }
}

//: sigmoid f32
// The quick division is within 2 ulp, and has no branch.
$inline float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }
