// The Metal language, on top of C++ for OpenCL, which has the same address spaces and vectors.
// Only what Metal has may be declared here and in metal_stdlib: a kernel that compiles must compile on a Mac.
#pragma once
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
#define SIM_GLOBAL __global
#include "../common.h"

#define __METAL_VERSION__ 320
#define __HAVE_BFLOAT__ 1
#define device __global
#define threadgroup __local
#define thread __private

// Words that OpenCL has taken and Metal has not.
#define local ikun_sim_local
#define global ikun_sim_global
#define generic ikun_sim_generic
#define pipe ikun_sim_pipe
#define read_only ikun_sim_read_only
#define write_only ikun_sim_write_only
#define read_write ikun_sim_read_write
#define vec_step ikun_sim_vec_step
#define atomic_int ikun_sim_atomic_int
#define atomic_uint ikun_sim_atomic_uint
#define atomic_float ikun_sim_atomic_float
#define atomic_long ikun_sim_atomic_long
#define atomic_ulong ikun_sim_atomic_ulong
#define atomic_flag ikun_sim_atomic_flag

// The entry point's wrapper reads these from the text.
#define buffer(index) maybe_unused
#define max_total_threads_per_threadgroup(count) maybe_unused
#define thread_position_in_grid maybe_unused
#define thread_position_in_threadgroup maybe_unused
#define thread_index_in_threadgroup maybe_unused
#define thread_index_in_simdgroup maybe_unused
#define simdgroup_index_in_threadgroup maybe_unused
#define threadgroup_position_in_grid maybe_unused
#define threads_per_grid maybe_unused
#define threads_per_threadgroup maybe_unused
#define threads_per_simdgroup maybe_unused
#define simdgroups_per_threadgroup maybe_unused
#define threadgroups_per_grid maybe_unused

typedef unsigned char uchar, uint8_t;
typedef unsigned short ushort, uint16_t;
typedef unsigned int uint, uint32_t;
typedef unsigned long ulong, uint64_t, size_t;
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long int64_t, ptrdiff_t;
typedef __bf16 bfloat;

#define SIM_VECTORS(T)                                       \
    typedef T T##2 __attribute__((ext_vector_type(2)));      \
    typedef T T##3 __attribute__((ext_vector_type(3)));      \
    typedef T T##4 __attribute__((ext_vector_type(4)));
SIM_VECTORS(char) SIM_VECTORS(uchar) SIM_VECTORS(short) SIM_VECTORS(ushort) SIM_VECTORS(int) SIM_VECTORS(uint)
SIM_VECTORS(long) SIM_VECTORS(ulong) SIM_VECTORS(half) SIM_VECTORS(bfloat) SIM_VECTORS(float)

template <typename To, typename From> constexpr To as_type(From x) { return __builtin_bit_cast(To, x); }

extern "C" __global const ikun_sim_dim ikun_sim_thread, ikun_sim_block, ikun_sim_block_size, ikun_sim_grid_size;

// For the instrumenter: Metal leaves `%` undefined if an operand is negative.
extern "C" void ikun_sim_no_negative_remainders() {}

namespace ikun_sim {
// A position as the type that the parameter has: a scalar, or a vector of two or three.
template <typename T> T position(uint x, uint y, uint z) {
    if constexpr (__is_integral(T)) {
        return x;
    } else {
        T result = x;
        result.y = y;
        if constexpr (__builtin_vectorelements(T) == 3) result.z = z;
        return result;
    }
}

// `float4(...)`, which OpenCL lacks: from one scalar, one vector, or a scalar for each part.
template <typename Vector, typename... Parts> Vector vector(Parts... parts) {
    typedef __remove_cvref(decltype(Vector()[0])) Part;
    if constexpr (sizeof...(Parts) != 1) return Vector{Part(parts)...};
    else if constexpr ((__is_arithmetic(Parts) && ...)) return Part(parts...);
    else return __builtin_convertvector((parts, ...), Vector);
}
}  // namespace ikun_sim

#define uchar2(...) ikun_sim::vector<uchar2>(__VA_ARGS__)
#define uchar4(...) ikun_sim::vector<uchar4>(__VA_ARGS__)
#define ushort2(...) ikun_sim::vector<ushort2>(__VA_ARGS__)
#define ushort4(...) ikun_sim::vector<ushort4>(__VA_ARGS__)
#define int2(...) ikun_sim::vector<int2>(__VA_ARGS__)
#define int4(...) ikun_sim::vector<int4>(__VA_ARGS__)
#define uint2(...) ikun_sim::vector<uint2>(__VA_ARGS__)
#define uint4(...) ikun_sim::vector<uint4>(__VA_ARGS__)
#define half2(...) ikun_sim::vector<half2>(__VA_ARGS__)
#define half4(...) ikun_sim::vector<half4>(__VA_ARGS__)
#define float2(...) ikun_sim::vector<float2>(__VA_ARGS__)
#define float4(...) ikun_sim::vector<float4>(__VA_ARGS__)

#pragma GCC poison double
