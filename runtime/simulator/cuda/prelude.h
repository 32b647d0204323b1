// What NVRTC declares before the first line of a source, for the CPU.
#pragma once
#include "../common.h"

#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDA_ARCH__ 900
#define __global__
#define __device__
#define __host__
#define __constant__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __shared__ static __attribute__((section("__DATA,ikun_shared")))

typedef unsigned long size_t;
typedef long ptrdiff_t;

#define SIM_VECTORS(name, T)                                                                  \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                                        \
    struct name##3 { T x, y, z; };                                                            \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; };             \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                                \
    inline name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                        \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
SIM_VECTORS(char, signed char)
SIM_VECTORS(uchar, unsigned char)
SIM_VECTORS(short, short)
SIM_VECTORS(ushort, unsigned short)
SIM_VECTORS(int, int)
SIM_VECTORS(uint, unsigned)
SIM_VECTORS(longlong, long long)
SIM_VECTORS(ulonglong, unsigned long long)
SIM_VECTORS(float, float)
SIM_VECTORS(double, double)

extern "C" const uint3 ikun_sim_thread, ikun_sim_block, ikun_sim_block_size, ikun_sim_grid_size;
#define threadIdx ikun_sim_thread
#define blockIdx ikun_sim_block
#define blockDim ikun_sim_block_size
#define gridDim ikun_sim_grid_size
constexpr int warpSize = 32;

// Barriers and fences

inline int __syncthreads_count(int holds) { return ikun_sim_barrier(3, holds); }
inline int __syncthreads_or(int holds) { return ikun_sim_barrier(3, holds) != 0; }
inline int __syncthreads_and(int holds) { return ikun_sim_barrier(3, !holds) == 0; }
#define __syncthreads() ((void)ikun_sim_barrier(3, false))
inline void __syncwarp(unsigned mask = ~0u) { ikun_sim_warp_barrier(mask, 3); }
inline void __threadfence() { ikun_sim_fence(true); }
inline void __threadfence_system() { ikun_sim_fence(true); }
inline void __threadfence_block() { ikun_sim_fence(false); }
inline void __nanosleep(unsigned) {}
inline void __trap() { __builtin_trap(); }
#define assert(holds) ((holds) ? void() : __builtin_trap())

// Warp operations. Narrower integers are promoted, as there is no overload for them.

inline unsigned __ballot_sync(unsigned mask, int holds) { return ikun_sim_ballot(mask, holds); }
inline int __any_sync(unsigned mask, int holds) { return ikun_sim_ballot(mask, holds) != 0; }
inline int __all_sync(unsigned mask, int holds) { return ikun_sim_ballot(mask, !holds) == 0; }
inline unsigned __activemask() { return ikun_sim_ballot(ikun_sim::CONVERGED, true); }

#define SIM_SHUFFLE(T, name, Argument, source)                                                \
    inline T name(unsigned mask, T value, Argument by, int width = 32) {                      \
        unsigned lane = ikun_sim_lane, first = lane & ~(width - 1), offset = by & 31;         \
        return SIM_FROM_BITS(T, ikun_sim_shuffle(mask, SIM_TO_BITS(value), source));          \
    }
#define SIM_SHUFFLES(T)                                                                                   \
    SIM_SHUFFLE(T, __shfl_sync, int, first + (offset & (width - 1)))                                      \
    SIM_SHUFFLE(T, __shfl_xor_sync, int, (lane ^ offset) < first + width ? lane ^ offset : lane)          \
    SIM_SHUFFLE(T, __shfl_up_sync, unsigned, lane >= first + offset ? lane - offset : lane)               \
    SIM_SHUFFLE(T, __shfl_down_sync, unsigned, lane + offset < first + width ? lane + offset : lane)
SIM_SHUFFLES(int)
SIM_SHUFFLES(unsigned)
SIM_SHUFFLES(long)
SIM_SHUFFLES(unsigned long)
SIM_SHUFFLES(long long)
SIM_SHUFFLES(unsigned long long)
SIM_SHUFFLES(float)
SIM_SHUFFLES(double)

// Atomics, and loads and stores that say how they are cached

#define SIM_ATOMIC(T, name, builtin) \
    inline T name(T* address, T value) { return builtin(address, value, __ATOMIC_RELAXED); }
#define SIM_ATOMIC_ORDER(T) SIM_ATOMIC(T, atomicMin, __atomic_fetch_min) SIM_ATOMIC(T, atomicMax, __atomic_fetch_max)
#define SIM_ATOMIC_BITS(T)                       \
    SIM_ATOMIC(T, atomicAnd, __atomic_fetch_and) \
    SIM_ATOMIC(T, atomicOr, __atomic_fetch_or)   \
    SIM_ATOMIC(T, atomicXor, __atomic_fetch_xor)
#define SIM_ATOMIC_CAS(T)                                                                            \
    inline T atomicCAS(T* address, T expected, T value) {                                            \
        __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED); \
        return expected;                                                                             \
    }
#define SIM_INTEGER_ATOMICS(T)                                                                  \
    SIM_ATOMIC(T, atomicAdd, __atomic_fetch_add) SIM_ATOMIC(T, atomicExch, __atomic_exchange_n) \
    SIM_ATOMIC_ORDER(T) SIM_ATOMIC_BITS(T) SIM_ATOMIC_CAS(T)
SIM_INTEGER_ATOMICS(int)
SIM_INTEGER_ATOMICS(unsigned)
SIM_INTEGER_ATOMICS(unsigned long long)
SIM_ATOMIC_ORDER(long long)
SIM_ATOMIC_BITS(long long)
SIM_ATOMIC_CAS(unsigned short)
SIM_ATOMIC(int, atomicSub, __atomic_fetch_sub)
SIM_ATOMIC(unsigned, atomicSub, __atomic_fetch_sub)
SIM_ATOMIC(float, atomicAdd, __atomic_fetch_add)
SIM_ATOMIC(double, atomicAdd, __atomic_fetch_add)

inline float atomicExch(float* address, float value) {
    return __builtin_bit_cast(float, atomicExch((unsigned*)address, __builtin_bit_cast(unsigned, value)));
}

namespace ikun_sim {
template <typename T, typename Change> T update(T* address, Change change) {
    auto bits = (typename bits_of<sizeof(T)>::type*)address;
    auto old = __atomic_fetch_or(bits, 0, __ATOMIC_RELAXED);
    for (;;) {
        T next = change(SIM_FROM_BITS(T, old));
        if (__atomic_compare_exchange_n(bits, &old, SIM_TO_BITS(next), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED))
            return SIM_FROM_BITS(T, old);
    }
}

// Reads past the first-level cache, as a volatile load does.
template <typename T> T load_uncached(const T* address) {
    constexpr int WORD = alignof(T) < 8 ? alignof(T) : 8;
    using Word = typename bits_of<WORD>::type;
    struct { Word words[sizeof(T) / WORD]; } copy;
    for (unsigned index = 0; index < sizeof(T) / WORD; index++)
        copy.words[index] = ((const volatile Word*)address)[index];
    return __builtin_bit_cast(T, copy);
}
}  // namespace ikun_sim

inline unsigned atomicInc(unsigned* address, unsigned limit) {
    return ikun_sim::update(address, [=](unsigned old) { return old >= limit ? 0 : old + 1; });
}
inline unsigned atomicDec(unsigned* address, unsigned limit) {
    return ikun_sim::update(address, [=](unsigned old) { return old == 0 || old > limit ? limit : old - 1; });
}

template <typename T> T __ldg(const T* address) { return *address; }
template <typename T> T __ldcs(const T* address) { return *address; }
template <typename T> T __ldcg(const T* address) { return ikun_sim::load_uncached(address); }
template <typename T> T __ldcv(const T* address) { return ikun_sim::load_uncached(address); }
template <typename T> void __stcs(T* address, T value) { *address = value; }
template <typename T> void __stcg(T* address, T value) { *address = value; }

extern "C" void* memcpy(void*, const void*, size_t);
extern "C" void* memset(void*, int, size_t);

// What ptx.py makes of inline PTX and of dynamic shared memory

extern "C" {
void ikun_sim_mma(unsigned m, unsigned k, unsigned a_format, unsigned b_format, const unsigned* given, unsigned* results);
void ikun_sim_ldmatrix(unsigned count, bool transposed, unsigned address, unsigned* results);
void ikun_sim_copy_async(unsigned address, const char* from, unsigned size, unsigned given);
void ikun_sim_commit_copies();
void ikun_sim_await_copies(unsigned pending);
unsigned ikun_sim_shared_address(const void* pointer);
}
#define __cvta_generic_to_shared(pointer) size_t(ikun_sim_shared_address(pointer))
#define SIM_WORD(value) __builtin_bit_cast(unsigned, value)
#define SIM_SET_WORD(place, word) place = __builtin_bit_cast(__remove_reference_t(decltype(place)), word)

namespace ikun_sim {
inline void* dynamic_shared() {
    __shared__ __align__(16) char dynamic_shared_memory[227 << 10];  // the engine gives it the launch's size
    return dynamic_shared_memory;
}
}  // namespace ikun_sim

template <typename Word> Word ikun_sim_extreme(bool greatest, Word a_bits, Word b_bits) {
    float a = __builtin_bit_cast(float, a_bits), b = __builtin_bit_cast(float, b_bits);
    if (a != a || b != b) return 0x7FFFFFFF;
    return a == b ? (greatest ? a_bits & b_bits : a_bits | b_bits) : (a > b) == greatest ? a_bits : b_bits;
}

template <typename Word> Word ikun_sim_exp2(Word bits) {
    float power = __builtin_exp2f(__builtin_bit_cast(float, bits));
    return power < __FLT_MIN__ ? 0 : SIM_WORD(power);
}

// Maths

#define SIM_MATHS_1(name)                                              \
    extern "C" double name(double); extern "C" float name##f(float);   \
    inline float name(float x) { return name##f(x); }
#define SIM_MATHS_2(name)                                                              \
    extern "C" double name(double, double); extern "C" float name##f(float, float);    \
    inline float name(float x, float y) { return name##f(x, y); }
SIM_MATHS_1(exp) SIM_MATHS_1(exp2) SIM_MATHS_1(expm1) SIM_MATHS_1(log) SIM_MATHS_1(log2) SIM_MATHS_1(log10)
SIM_MATHS_1(log1p) SIM_MATHS_1(sqrt) SIM_MATHS_1(cbrt) SIM_MATHS_1(sin) SIM_MATHS_1(cos) SIM_MATHS_1(tan)
SIM_MATHS_1(asin) SIM_MATHS_1(acos) SIM_MATHS_1(atan) SIM_MATHS_1(sinh) SIM_MATHS_1(cosh) SIM_MATHS_1(tanh)
SIM_MATHS_1(asinh) SIM_MATHS_1(acosh) SIM_MATHS_1(atanh) SIM_MATHS_1(erf) SIM_MATHS_1(erfc) SIM_MATHS_1(lgamma)
SIM_MATHS_1(tgamma) SIM_MATHS_1(fabs) SIM_MATHS_1(floor) SIM_MATHS_1(ceil) SIM_MATHS_1(trunc) SIM_MATHS_1(round)
SIM_MATHS_1(rint) SIM_MATHS_1(nearbyint)
SIM_MATHS_2(pow) SIM_MATHS_2(atan2) SIM_MATHS_2(hypot) SIM_MATHS_2(fmod) SIM_MATHS_2(remainder) SIM_MATHS_2(fmin)
SIM_MATHS_2(fmax) SIM_MATHS_2(fdim) SIM_MATHS_2(copysign) SIM_MATHS_2(nextafter)
extern "C" double fma(double, double, double), ldexp(double, int);
extern "C" float fmaf(float, float, float), ldexpf(float, int);
inline float fma(float x, float y, float z) { return fmaf(x, y, z); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return 1 / sqrt(double(x)); }
inline float rsqrt(float x) { return rsqrtf(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

#define SIM_FLOAT_FUNCTIONS(T, letter)                                 \
    inline bool isnan(T x) { return x != x; }                          \
    inline bool isinf(T x) { return __builtin_isinf(x); }              \
    inline bool isfinite(T x) { return __builtin_isfinite(x); }        \
    inline bool signbit(T x) { return __builtin_signbit(x); }          \
    inline T abs(T x) { return fabs(x); }                              \
    inline T min(T x, T y) { return fmin(x, y); }                      \
    inline T max(T x, T y) { return fmax(x, y); }                      \
    inline T __##letter##add_rn(T x, T y) { return x + y; }            \
    inline T __##letter##sub_rn(T x, T y) { return x - y; }            \
    inline T __##letter##mul_rn(T x, T y) { return x * y; }            \
    inline T __##letter##div_rn(T x, T y) { return x / y; }
SIM_FLOAT_FUNCTIONS(float, f)
SIM_FLOAT_FUNCTIONS(double, d)

#define SIM_MIN_MAX(Result, A, B)                                                   \
    inline Result min(A x, B y) { return (Result)x < (Result)y ? x : y; }           \
    inline Result max(A x, B y) { return (Result)x > (Result)y ? x : y; }
#define SIM_INTEGER_FUNCTIONS(T)                                                                \
    SIM_MIN_MAX(T, T, T) SIM_MIN_MAX(unsigned T, unsigned T, unsigned T)                        \
    SIM_MIN_MAX(unsigned T, T, unsigned T) SIM_MIN_MAX(unsigned T, unsigned T, T)               \
    inline T abs(T x) { return x < 0 ? 0 - (unsigned T)x : x; }
SIM_INTEGER_FUNCTIONS(int)
SIM_INTEGER_FUNCTIONS(long)
SIM_INTEGER_FUNCTIONS(long long)
inline long long llabs(long long x) { return abs(x); }

// Bits

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline unsigned __byte_perm(unsigned x, unsigned y, unsigned selector) {
    const unsigned long long bytes = (unsigned long long)y << 32 | x;
    unsigned picked = 0;
    for (int i = 0; i < 4; ++i) picked |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return picked;
}
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }
inline unsigned __brev(unsigned x) { return __builtin_bitreverse32(x); }
inline int __mulhi(int x, int y) { return (long long)x * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return (unsigned long long)x * y >> 32; }
inline long long __mul64hi(long long x, long long y) { return (unsigned __int128)x * (unsigned __int128)y >> 64; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return (unsigned __int128)x * y >> 64;
}

inline unsigned __dp4a(unsigned x, unsigned y, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (x >> shift & 255) * (y >> shift & 255);
    return sum;
}
inline int __dp4a(int x, int y, int start) {
    unsigned sum = start;
    for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(x >> shift) * (signed char)(y >> shift);
    return sum;
}

#define SIM_BITCAST(name, To, From) inline To name(From x) { return __builtin_bit_cast(To, x); }
SIM_BITCAST(__float_as_int, int, float)
SIM_BITCAST(__float_as_uint, unsigned, float)
SIM_BITCAST(__int_as_float, float, int)
SIM_BITCAST(__uint_as_float, float, unsigned)
SIM_BITCAST(__double_as_longlong, long long, double)
SIM_BITCAST(__longlong_as_double, double, long long)

// These saturate. As on the hardware, NaN gives 0 only from a float to 32 bits, and otherwise the top bit alone.
namespace ikun_sim {
template <typename To, typename From> To saturate(From x) {
    constexpr To TOP = To(1ull << (8 * sizeof(To) - 1)), LEAST = To(-1) < 0 ? TOP : 0, MOST = ~LEAST;
    if (x != x) return sizeof(To) + sizeof(From) == 8 ? 0 : TOP;
    return x <= From(LEAST) ? LEAST : x >= From(MOST) ? MOST : To(x);
}
}  // namespace ikun_sim
#define SIM_TO_INTEGER(From, name, To)                                                          \
    inline To __##From##2##name##_rz(From x) { return ikun_sim::saturate<To>(x); }              \
    inline To __##From##2##name##_rn(From x) { return ikun_sim::saturate<To>(rint(x)); }        \
    inline To __##From##2##name##_rd(From x) { return ikun_sim::saturate<To>(floor(x)); }
#define SIM_TO_INTEGERS(From)                                           \
    SIM_TO_INTEGER(From, int, int) SIM_TO_INTEGER(From, uint, unsigned) \
    SIM_TO_INTEGER(From, ll, long long) SIM_TO_INTEGER(From, ull, unsigned long long)
SIM_TO_INTEGERS(float)
SIM_TO_INTEGERS(double)
