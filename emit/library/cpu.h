// Definitions for C++ with no headers, for Clang and GCC; msvc.py supplies their built-ins.
// helpers.py explains the format.

//: ALWAYS_INLINE mention
#ifdef _MSC_VER
#define ALWAYS_INLINE __forceinline
#else
#define ALWAYS_INLINE inline __attribute__((always_inline))
#endif
//: NEVER_INLINE mention
#ifdef _MSC_VER
#define NEVER_INLINE __declspec(noinline)
#else
#define NEVER_INLINE __attribute__((noinline))
#endif
//: INFINITY mention
#ifndef INFINITY
#define INFINITY __builtin_inff()
#endif
//: NAN mention
#ifndef NAN
#define NAN __builtin_nanf("")
#endif
//: f16 mention
using f16 = unsigned short;  // its bits
//: bf16 mention
using bf16 = unsigned short;  // its bits

//: bit_cast mention
template <typename To, typename From>
$inline To bit_cast(From x) { return __builtin_bit_cast(To, x); }

//: min signed unsigned
template <typename T>
$inline T min(T a, T b) { return b < a ? b : a; }
//: max signed unsigned
template <typename T>
$inline T max(T a, T b) { return b > a ? b : a; }

//: mul_add float
// Rounds once, unless the processor would have to emulate that.
$inline $T mul_add($T a, $T b, $T c) {
#if defined(__FMA__) || defined(__ARM_FEATURE_FMA)
    return $fma(a, b, c);
#else
    return a * b + c;
#endif
}

//: mulhi i32
$inline int mulhi(int a, int b) { return int(i64(a) * b >> 32); }
//: mulhi u32
$inline unsigned mulhi(unsigned a, unsigned b) { return unsigned(u64(a) * b >> 32); }
//: high_product mention
$inline u64 high_product(u64 a, u64 b) {
#ifdef __SIZEOF_INT128__
    return u64(__uint128_t(a) * b >> 64);
#else
    const u64 low = 0xffffffff, middle = (a >> 32) * (b & low) + ((a & low) * (b & low) >> 32);
    return (a >> 32) * (b >> 32) + (middle >> 32) + (((a & low) * (b >> 32) + (middle & low)) >> 32);
#endif
}
//: mulhi i64
$inline i64 mulhi(i64 a, i64 b) { return i64(high_product(a, b) - (a < 0 ? b : 0) - (b < 0 ? a : 0)); }
//: mulhi u64
$inline u64 mulhi(u64 a, u64 b) { return high_product(a, b); }

//: f16_to_float f16
$inline float f16_to_float(f16 x) {
#if defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
    return float(bit_cast<_Float16>(x));
#else
    const unsigned moved = (x & 0x7fffu) << 13;
    const float size = moved >= 0x0f800000 ? bit_cast<float>(moved | 0x7f800000) : bit_cast<float>(moved) * 0x1p112f;
    return x & 0x8000 ? -size : size;
#endif
}
//: float_to_f16 f32
$inline f16 float_to_f16(float x) {
#if defined(__clang__) && (defined(__F16C__) || defined(__aarch64__))
    return bit_cast<f16>(_Float16(x));
#else
    const float size = __builtin_fabsf(x);
    const unsigned bits = bit_cast<unsigned>(size);
    const unsigned normal = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
    const unsigned subnormal = bit_cast<unsigned>(size + 0.5f) - 0x3f000000;  // the sum does the rounding
    const unsigned rounded = size < 0x1p-14f ? subnormal : size < 65520.0f ? normal : x == x ? 0x7c00 : 0x7e00;
    return f16(rounded | (bit_cast<unsigned>(x) >> 16 & 0x8000));
#endif
}
//: bf16_to_float bf16
$inline float bf16_to_float(bf16 x) { return bit_cast<float>(unsigned(x) << 16); }
//: float_to_bf16 f32
// Rounds to even.
$inline bf16 float_to_bf16(float x) {
    const unsigned bits = bit_cast<unsigned>(x);
    return bf16(x != x ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

//: load_pack u8 u32
template <int N, typename T>
$inline void load_pack(T* to, const T* from) { __builtin_memcpy(to, from, N * sizeof(T)); }
//: store_pack u8 u32
template <int N, typename T>
$inline void store_pack(T* to, const T* from) { __builtin_memcpy(to, from, N * sizeof(T)); }

//: starts_line mention
$inline bool starts_line(const void* address) { return u64(address) % 64 == 0; }
//: store_streaming u8 u32
// Whole cache lines go straight to memory, and what they replace is never read.
template <int N, typename T>
$inline void store_streaming(T* to, const T* from) {
#ifdef __clang__
    for (int at = 0; at < int(N * sizeof(T) / 64); ++at) {
        char __attribute__((vector_size(64))) line;
        __builtin_memcpy(&line, (const char*)from + at * 64, 64);
        __builtin_nontemporal_store(line, (decltype(line)*)to + at);
    }
#else
    for (int i = 0; i < N; ++i) to[i] = from[i];
#endif
}
//: prefetch u8
template <int N, typename T>
$inline void prefetch(const T* from) {
    for (u64 at = 0; at < N * sizeof(T); at += 64) __builtin_prefetch((const char*)from + at);
}

//: store_kept u8 u32
// Writes the elements that are kept, side by side. No branch depends on the data.
template <int N, typename T>
$inline void store_kept(T* to, const T* from, const bool* kept) {
#if defined(__clang__) && __clang_major__ >= 15 && defined(__AVX512BW__) && defined(__AVX512VL__)
    if (sizeof(T) == 4 || sizeof(T) == 8) {
        constexpr int WORDS = sizeof(T) == 8 ? 2 : 1, LANES = 16 / WORDS;
        for (int at = 0; at < N; at += LANES) {
            int __attribute__((vector_size(64))) words;
            char __attribute__((vector_size(16))) flags, none = {};
            __builtin_memcpy(&words, from + at, 64);
            for (int word = 0; word < 16; ++word) flags[word] = kept[at + word / WORDS];
            const unsigned short mask = __builtin_ia32_cmpb128_mask(flags, none, 4, 0xffff);  // 4 is "differs"
            const int count = __builtin_popcount(mask);
            words = __builtin_ia32_compresssi512_mask(words, words, mask);
            __builtin_ia32_storedqusi512_mask((int*)to, words, (1 << count) - 1);
            to += count / WORDS;
        }
        return;
    }
#endif
    T dense[N];
    u64 count = 0;
    for (int i = 0; i < N; count += kept[i++]) dense[count] = from[i];
    __builtin_memcpy(to, dense, count * sizeof(T));
}

//: udot u8
// Adds the dot product of N bytes to `total`.
template <int N>
$inline unsigned udot(const u8* a, const u8* b, unsigned total) {
    for (int i = 0; i < N; ++i) total += a[i] * b[i];
    return total;
}

//: relaxed_load bool signed unsigned
template <typename T>
$inline T relaxed_load(const T* address) { return __atomic_load_n(address, __ATOMIC_RELAXED); }
//: relaxed_store bool signed unsigned
template <typename T>
$inline void relaxed_store(T* address, T value) { __atomic_store_n(address, value, __ATOMIC_RELAXED); }
//: native_atomic signed unsigned
$inline $T $NAME($T* address, $T value) { return $NATIVE(address, value, __ATOMIC_RELAXED); }
//: compare_and_swap_loop signed unsigned float
$inline $T $NAME($T* address, $T value) {
    $U* bits = reinterpret_cast<$U*>(address);
    $U seen = __atomic_load_n(bits, __ATOMIC_RELAXED);
    while (true) {
        const $T old = $OLD;
        const $U wanted = $WANTED;
        if (wanted == seen) return old;
        if (__atomic_compare_exchange_n(bits, &seen, wanted, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return old;
    }
}
