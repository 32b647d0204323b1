// Definitions for Metal. helpers.py explains the format.

//: expm1 f32
// Metal has none. Near 0, where exp(x) - 1 cancels, this is the Taylor series.
inline float $NAME(float x) {
    if (fabs(x) < 0.35f) {
        const float tail = 1.0f / 24 + x * (1.0f / 120 + x * (1.0f / 720 + x * (1.0f / 5040)));
        return x * (1 + x * (0.5f + x * (1.0f / 6 + x * tail)));
    }
    return precise::exp(x) - 1;
}

//: atan2 f32
// Metal does not promise a result at the origin.
inline float $NAME(float y, float x) {
    return x == 0 && y == 0 ? copysign(signbit(x) ? M_PI_F : 0.0f, y) : precise::atan2(y, x);
}
//: cbrt f32
inline float $NAME(float x) {
    const float root = copysign(precise::pow(fabs(x), 1.0f / 3), x);
    return x == 0 || isinf(x) ? x : root + (x / (root * root) - root) / 3;
}
//: hypot f32
inline float $NAME(float a, float b) {
    const float large = fmax(fabs(a), fabs(b)), ratio = fmin(fabs(a), fabs(b)) / large;
    if (isinf(large)) return large;
    return isnan(a + b) || large == 0 ? fabs(a + b) : large * precise::sqrt(1 + ratio * ratio);
}

//: divide u32
// Apple's compiler is reported to divide a constant near 2^32 wrongly, so half of the dividend is divided.
inline uint divide(uint a, uint b) {
    const uint even = b == 0 ? 0 : (a >> 1) / b * 2;
    return even + (b != 0 && a - even * b >= b);
}
//: floor_div u32
inline uint floor_div(uint a, uint b) { return $divide(a, b); }
//: floor_mod u32
inline uint floor_mod(uint a, uint b) { return b == 0 ? 0 : a - $divide(a, b) * b; }
//: magnitude signed
// Metal leaves % undefined for a negative operand, so signed integers are divided as their magnitudes.
inline $U magnitude($T x) { return x < 0 ? -$U(x) : $U(x); }
//: divide signed
// Truncates, and is defined for every divisor.
inline $T divide($T a, $T b) {
    const $U quotient = b == 0 ? 0 : $magnitude(a) / magnitude(b);
    return $T((a < 0) != (b < 0) ? -quotient : quotient);
}
//: floor_div signed
// Rounds down, as in Python, and is defined for every divisor.
inline $T floor_div($T a, $T b) {
    if (b == 0) return 0;
    const $U quotient = $magnitude(a) / magnitude(b);
    return $T((a < 0) == (b < 0) ? quotient : -quotient - (quotient * magnitude(b) != magnitude(a)));
}
//: floor_mod signed
// The remainder with the divisor's sign, as in Python.
inline $T floor_mod($T a, $T b) {
    const $U rest = b == 0 ? 0 : $magnitude(a) % magnitude(b);
    const $U size = rest != 0 && (a < 0) != (b < 0) ? magnitude(b) - rest : rest;
    return $T(b < 0 ? -size : size);
}

//: f8e5m2_to_float f8e5m2
// It is the upper byte of a half.
inline float f8e5m2_to_float(f8e5m2 x) { return float(as_type<half>(ushort(x << 8))); }

//: Pack mention
// Moves in accesses as wide as its size allows, up to 16 bytes.
template <typename T, int N, int BYTES = N * sizeof(T)>
struct alignas(BYTES % 16 ? BYTES & -BYTES : 16) Pack {
    T items[N];
};
//: load_vector u8
// Reads $N elements into registers, in wide accesses.
inline void $NAME(thread $ELEMENT* to, const $SPACE$ELEMENT* from) {
    struct alignas($ALIGN) Vector { $ELEMENT items[$N]; };
    const Vector whole = *reinterpret_cast<const $SPACE$VECTOR*>(from);
    #pragma unroll
    for (int i = 0; i < $N; ++i) to[i] = whole.items[i];
}
//: store_vector u8
// Writes $N elements from registers, in wide accesses.
inline void $NAME($SPACE$ELEMENT* to, const thread $ELEMENT* from) {
    struct alignas($ALIGN) Vector { $ELEMENT items[$N]; } whole;
    #pragma unroll
    for (int i = 0; i < $N; ++i) whole.items[i] = from[i];
    *reinterpret_cast<$SPACE$VECTOR*>(to) = whole;
}
//: load_pack u8 u32
// Reads N elements into registers, from an address that is aligned for their Pack.
template <int N, typename T>
inline void load_pack(thread T* to, const $SPACE T* from) {
    const Pack<T, N> pack = *reinterpret_cast<const $SPACE Pack<T, N>*>(from);
    #pragma unroll
    for (int i = 0; i < N; ++i) to[i] = pack.items[i];
}
//: store_pack u8 u32
// Writes N elements from registers, to an address that is aligned for their Pack.
template <int N, typename T>
inline void store_pack($SPACE T* to, const thread T* from) {
    Pack<T, N> pack;
    #pragma unroll
    for (int i = 0; i < N; ++i) pack.items[i] = from[i];
    *reinterpret_cast<$SPACE Pack<T, N>*>(to) = pack;
}
//: load_pack_partly u8
// As load_pack, for the first `count` elements. The rest are zeros.
template <int N, typename T, typename Count>
inline void load_pack_partly(thread T* to, const $SPACE T* from, Count count) {
    if (count >= N) return load_pack<N>(to, from);
    #pragma unroll
    for (int i = 0; i < N; ++i) {
        to[i] = T();
        if (i < count) to[i] = from[i];
    }
}
//: store_pack_partly u8
// As store_pack, for the first `count` elements.
template <int N, typename T, typename Count>
inline void store_pack_partly($SPACE T* to, const thread T* from, Count count) {
    if (count >= N) return store_pack<N>(to, from);
    #pragma unroll
    for (int i = 0; i < N; ++i) {
        if (i < count) to[i] = from[i];
    }
}

//: udot u8
// Adds the dot product of N bytes to `total`.
template <int N>
inline uint udot(const thread uchar* a, const thread uchar* b, uint total) {
    #pragma unroll
    for (int i = 0; i < N; ++i) total += a[i] * b[i];
    return total;
}

//: shuffle i32
inline int $NAME(int value, int lane) { return $NATIVE(value, lane); }
//: shuffle i64 u64
// Metal shuffles no 64-bit integer, so it goes as two words.
inline $T $NAME($T value, int lane) { return as_type<$T>($NATIVE(as_type<uint2>(value), lane)); }

//: warp_fold_add i32 u32 f32
// Over each group of `lanes` lanes, a power of two. The whole warp takes part, and every lane gets the result.
inline $T $NAME($T value, int lanes) {
    if (lanes >= 32) return simd_sum(value);
    for (int step = 1; step < lanes; step *= 2) value = $COMBINED;
    return value;
}

//: relaxed_load i32 u32
inline $T relaxed_load(const $SPACE $T* address) {
    return atomic_load_explicit(reinterpret_cast<const $SPACE atomic<$T>*>(address), memory_order_relaxed);
}
//: relaxed_store i32 u32
inline void relaxed_store($SPACE $T* address, $T value) {
    atomic_store_explicit(reinterpret_cast<$SPACE atomic<$T>*>(address), value, memory_order_relaxed);
}
//: atomic_add_in_device f32
inline float atomic_add(device float* address, float value) {
    return atomic_fetch_add_explicit(reinterpret_cast<device atomic_float*>(address), value, memory_order_relaxed);
}
//: native_atomic i32 u32
inline $T $NAME($SPACE $T* address, $T value) {
    return $NATIVE(reinterpret_cast<$SPACE atomic<$T>*>(address), value, memory_order_relaxed);
}
//: compare_and_swap_loop f32
inline float $NAME($SPACE float* address, float value) {
    $SPACE atomic_uint* bits = reinterpret_cast<$SPACE atomic_uint*>(address);
    uint seen = atomic_load_explicit(bits, memory_order_relaxed);
    while (true) {
        const float old = $OLD;
        const uint wanted = $WANTED;
        if (wanted == seen) return old;
        if (atomic_compare_exchange_weak_explicit(bits, &seen, wanted, memory_order_relaxed, memory_order_relaxed)) {
            return old;
        }
    }
}

//: fast_exp2 f32
// Metal's fast one promises nothing for an infinity.
inline float fast_exp2(float x) { return precise::exp2(x); }

//: mma f32
// d += a * b, all 8 x 8, on the SIMD-group's matrix unit. Each lane holds two neighbours in a row of each.
inline void mma_8x8(thread float* d, const thread float* a, const thread float* b) {
    simdgroup_float8x8 left, right, total;
    for (int i = 0; i < 2; ++i) {
        left.thread_elements()[i] = a[i];
        right.thread_elements()[i] = b[i];
        total.thread_elements()[i] = d[i];
    }
    simdgroup_multiply_accumulate(total, left, right, total);
    for (int i = 0; i < 2; ++i) d[i] = total.thread_elements()[i];
}

//: swizzle i32
// The place of an element in a shared tile. Rows permute their 16-byte chunks, so that 8 rows use all the banks.
$inline int swizzle(int row, int column, int columns, int chunk) {
    const int chunks = columns / chunk, phases = chunks % 8 ? chunks & -chunks : 8;
    return row * columns + (column ^ (row & 7) / (8 / phases) * chunk);
}
