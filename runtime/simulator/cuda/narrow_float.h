// What __half and __nv_bfloat16 have in common.
#pragma once

extern "C" {
unsigned short ikun_sim_to_half(double);
unsigned short ikun_sim_to_bfloat(double);
float ikun_sim_from_half(unsigned short);
float ikun_sim_from_bfloat(unsigned short);
}

namespace ikun_sim {
// A double that rounds to 16 bits as `x` itself would: the digits that it cannot hold leave a trace in its last.
template <typename T> double sticky(T x) {
    if constexpr (sizeof(T) == 8 && T(1) / 2 == 0)
        if (x >> 53 != 0 && x >> 53 != T(-1)) return double(x & 2047 ? (x & ~T(2047)) | 2048 : x);
    return double(x);
}
}  // namespace ikun_sim

#define SIM_NARROW_OPERATOR(T, op)                                                       \
    inline T operator op(T x, T y) { return T(float(x) op float(y)); }                   \
    inline T& operator op##=(T& x, T y) { return x = x op y; }
#define SIM_NARROW_COMPARISON(T, op) inline bool operator op(T x, T y) { return float(x) op float(y); }
#define SIM_NARROW_FROM(T, name, From) inline T name(From x) { return T(x); }

// The conversions to several types make `x + 1.0f` ambiguous, as it is with NVIDIA's headers.
#define SIM_NARROW_FLOAT(T, name, format)                                                                       \
    struct T {                                                                                                  \
        T() = default;                                                                                          \
        template <typename From, typename = typename ikun_sim::only_if<__is_arithmetic(From), void>::type>      \
        T(From x) : bits(ikun_sim_to_##format(ikun_sim::sticky(x))) {}                                          \
        operator float() const { return ikun_sim_from_##format(bits); }                                         \
        operator int() const { return __float2int_rz(*this); }                                                  \
        operator unsigned() const { return __float2uint_rz(*this); }                                            \
        operator long long() const { return __float2ll_rz(*this); }                                             \
        operator unsigned long long() const { return __float2ull_rz(*this); }                                   \
        operator bool() const { return bits & 0x7FFF; }                                                         \
      private:                                                                                                  \
        unsigned short bits;                                                                                    \
    };                                                                                                          \
    SIM_NARROW_OPERATOR(T, +) SIM_NARROW_OPERATOR(T, -) SIM_NARROW_OPERATOR(T, *) SIM_NARROW_OPERATOR(T, /)     \
    SIM_NARROW_COMPARISON(T, ==) SIM_NARROW_COMPARISON(T, !=) SIM_NARROW_COMPARISON(T, <)                       \
    SIM_NARROW_COMPARISON(T, <=) SIM_NARROW_COMPARISON(T, >) SIM_NARROW_COMPARISON(T, >=)                       \
    inline T operator-(T x) { return T(-float(x)); }                                                            \
    inline float __##name##2float(T x) { return x; }                                                            \
    inline bool __hisnan(T x) { return x != x; }                                                                \
    SIM_NARROW_FROM(T, __float2##name, float) SIM_NARROW_FROM(T, __float2##name##_rn, float)                    \
    SIM_NARROW_FROM(T, __double2##name, double) SIM_NARROW_FROM(T, __int2##name##_rn, int)                      \
    SIM_NARROW_FROM(T, __uint2##name##_rn, unsigned) SIM_NARROW_FROM(T, __ll2##name##_rn, long long)            \
    SIM_NARROW_FROM(T, __ull2##name##_rn, unsigned long long)                                                   \
    SIM_BITCAST(__##name##_as_short, short, T) SIM_BITCAST(__##name##_as_ushort, unsigned short, T)             \
    SIM_BITCAST(__short_as_##name, T, short) SIM_BITCAST(__ushort_as_##name, T, unsigned short)                 \
    SIM_SHUFFLES(T)                                                                                             \
    inline T atomicAdd(T* address, T value) { return ikun_sim::update(address, [=](T old) { return old + value; }); }
