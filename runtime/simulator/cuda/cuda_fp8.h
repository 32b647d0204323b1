// The conversions of 8-bit floats, by search among their values, so that they share nothing with the emitted ones.
#pragma once
#include "cuda_bf16.h"

typedef unsigned char __nv_fp8_storage_t;
typedef unsigned short __nv_fp8x2_storage_t;
enum __nv_saturation_t { __NV_SATFINITE = 1 };  // the only kind that the hardware has
enum __nv_fp8_interpretation_t { __NV_E4M3, __NV_E5M2 };

namespace ikun_sim {
inline float fp8_value(int code, __nv_fp8_interpretation_t format) {
    if (format == __NV_E5M2) return ikun_sim_from_half(code << 8);
    int exponent = code >> 3 & 15, fraction = code & 7;
    float size = (code & 0x7F) == 0x7F ? __builtin_nanf("") : exponent ? (8 + fraction) << (exponent - 1) : fraction;
    return (code & 0x80 ? -size : size) / 512;
}
}  // namespace ikun_sim

inline __nv_fp8_storage_t __nv_cvt_float_to_fp8(float x, __nv_saturation_t, __nv_fp8_interpretation_t format) {
    if (x != x) return 0x7F;
    int low = 0, high = format == __NV_E4M3 ? 0x7E : 0x7B;
    while (low < high) {
        int code = (low + high) / 2;
        float tie = (ikun_sim::fp8_value(code, format) + ikun_sim::fp8_value(code + 1, format)) / 2;
        if (fabsf(x) > tie || (fabsf(x) == tie && code % 2)) low = code + 1;
        else high = code;
    }
    return low | signbit(x) << 7;
}
inline __nv_fp8x2_storage_t __nv_cvt_float2_to_fp8x2(float2 x, __nv_saturation_t how, __nv_fp8_interpretation_t format) {
    return __nv_cvt_float_to_fp8(x.x, how, format) | __nv_cvt_float_to_fp8(x.y, how, format) << 8;
}

// NVIDIA's give __half_raw and __half2_raw, which convert to these.
struct alignas(4) __half2 { __half x, y; };
inline float2 __half22float2(__half2 x) { return {x.x, x.y}; }
inline __half __nv_cvt_fp8_to_halfraw(__nv_fp8_storage_t x, __nv_fp8_interpretation_t format) {
    return ikun_sim::fp8_value(x, format);
}
inline __half2 __nv_cvt_fp8x2_to_halfraw2(__nv_fp8x2_storage_t x, __nv_fp8_interpretation_t format) {
    return {ikun_sim::fp8_value(x & 255, format), ikun_sim::fp8_value(x >> 8, format)};
}
