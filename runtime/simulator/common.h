// What the dialects' headers need of the engine, and of C++'s library.
#pragma once

#ifndef SIM_GLOBAL
#define SIM_GLOBAL
#endif

struct ikun_sim_dim {
    unsigned x, y, z;
};

extern "C" {
extern SIM_GLOBAL const unsigned ikun_sim_lane;
extern SIM_GLOBAL const unsigned long ikun_sim_arguments[];
unsigned long ikun_sim_shuffle(unsigned long mask, unsigned long value, unsigned source);
unsigned ikun_sim_ballot(unsigned long mask, bool holds);
unsigned ikun_sim_gather(unsigned long mask, unsigned long value, unsigned long* values);
void ikun_sim_warp_barrier(unsigned long mask, unsigned spaces);
unsigned ikun_sim_barrier(unsigned spaces, bool holds);
void ikun_sim_fence(bool device_wide);
}

namespace ikun_sim {

enum : unsigned long { CONVERGED = 1ul << 32 };
enum : unsigned { DEVICE_MEMORY = 1, SHARED_MEMORY = 2 };

template <bool, typename T> struct only_if {};
template <typename T> struct only_if<true, T> { typedef T type; };
template <typename T> struct same { typedef T type; };

template <int BYTES> struct bits_of;
template <> struct bits_of<1> { typedef unsigned char type; };
template <> struct bits_of<2> { typedef unsigned short type; };
template <> struct bits_of<4> { typedef unsigned type; };
template <> struct bits_of<8> { typedef unsigned long type; };

}  // namespace ikun_sim

#define SIM_TO_BITS(value) __builtin_bit_cast(typename ikun_sim::bits_of<sizeof(value)>::type, value)
#define SIM_FROM_BITS(T, bits) __builtin_bit_cast(T, (typename ikun_sim::bits_of<sizeof(T)>::type)(bits))
