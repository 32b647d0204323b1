// Conversions of the 16-bit floats, as the dialects' headers and Clang's own code call them.
#pragma once
#include "base.h"

// Rounds to even, to a float of 16 bits of which FRACTION are its fraction.
template <int FRACTION> static u16 narrow(double value) {
    constexpr int BIAS = (1 << (14 - FRACTION)) - 1;
    constexpr u64 INFINITE = (2 * BIAS + 1) << FRACTION;
    u64 bits = __builtin_bit_cast(u64, value);
    u16 sign = bits >> 48 & 0x8000;
    if (value != value) return sign | 0x7FFF;
    int exponent = int(bits >> 52 & 0x7FF) - 1023 + BIAS;
    int dropped = 52 - FRACTION + (exponent < 1 ? 1 - exponent : 0);
    if (dropped > 54) return sign;
    u64 digits = (bits & ((1ul << 52) - 1)) | 1ul << 52;
    u64 rounded = (digits + (1ul << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
    if (exponent > 1) rounded += u64(exponent - 1) << FRACTION;
    return sign | (rounded < INFINITE ? rounded : INFINITE);
}

EXPORT u16 ikun_sim_to_half(double value) { return narrow<10>(value); }
EXPORT u16 ikun_sim_to_bfloat(double value) { return narrow<7>(value); }
EXPORT float ikun_sim_from_bfloat(u16 bits) { return __builtin_bit_cast(float, u32(bits) << 16); }

EXPORT float ikun_sim_from_half(u16 bits) {
    u32 magnitude = bits & 0x7FFF;
    float value = magnitude >= 0x7C00 ? __builtin_bit_cast(float, magnitude << 13 | 0x7F800000)
                  : magnitude < 0x400 ? magnitude * 0x1p-24f
                                      : __builtin_bit_cast(float, (magnitude << 13) + (112 << 23));
    return bits >> 15 ? -value : value;
}

// These pass their 16 bits in a vector register, as a float's low half is passed.
static float in_register(u16 bits) { return __builtin_bit_cast(float, u32(bits)); }
EXPORT float __extendhfsf2(float half) { return ikun_sim_from_half(__builtin_bit_cast(u32, half)); }
EXPORT float __truncsfhf2(float value) { return in_register(narrow<10>(value)); }
EXPORT float __truncdfhf2(double value) { return in_register(narrow<10>(value)); }
EXPORT float __truncsfbf2(float value) { return in_register(narrow<7>(value)); }
EXPORT float __truncdfbf2(double value) { return in_register(narrow<7>(value)); }
