// Definitions for every target. helpers.py explains the format.

//: i8 mention
using i8 = signed char;
//: u8 mention
using u8 = unsigned char;
//: i16 mention
using i16 = short;
//: u16 mention
using u16 = unsigned short;
//: i64 mention
using i64 = long long;
//: u64 mention
using u64 = unsigned long long;
//: f8e4m3 mention
using f8e4m3 = unsigned char;  // its bits
//: f8e5m2 mention
using f8e5m2 = unsigned char;  // its bits

//: keep_looping mention
// A compiler may assume that a loop with no side effect ends, and make up its result. This is a side effect.
$inline void keep_looping() {
    volatile bool looping = true;
    if (looping) return;
}

//: min_nan float
// Unlike fmin, keeps a NaN.
$inline $T min_nan($T a, $T b) { return a < b || a != a ? a : b; }
//: max_nan float
// Unlike fmax, keeps a NaN.
$inline $T max_nan($T a, $T b) { return a > b || a != a ? a : b; }
//: at_most float
// A NaN stays a NaN.
$inline $T at_most($T x, $T limit) { return x > limit ? limit : x; }
//: at_least float
// A NaN stays a NaN.
$inline $T at_least($T x, $T limit) { return x < limit ? limit : x; }

//: sigmoid float
$inline $T sigmoid($T x) { return 1 / (1 + $exp(-x)); }
//: rsqrt float
$inline $T $NAME($T x) { return 1 / $sqrt(x); }

//: log1p f32
// The quotient makes up for the rounding of 1 + x.
$inline float $NAME(float x) {
    const float sum = 1 + x;
    return sum == 1 ? x : $log(sum) * (x < 16777216.0f ? x / (sum - 1) : 1.0f);
}
//: erf f32
// Polynomials for erf(x) / x below 1, and for log(1 - erf(x)) from there on.
$inline float $NAME(float x) {
    const float square = x * x, size = $abs(x), past = size < 4 ? size - 1 : 3.0f;
    float inner = 7.889123e-05f * square - 0.0008020842f;
    inner = ((inner * square + 0.0051895357f) * square - 0.026854444f) * square + 0.112836f;
    inner = (inner * square - 0.37612626f) * square + 0.12837917f;
    float outer = (-1.9402429e-05f * past + 0.00027738558f) * past - 0.0019883183f;
    outer = ((outer * past + 0.010025146f) * past - 0.04155431f) * past - 0.84310883f;
    outer = (outer * past - 2.6389675f) * past - 1.8496056f;
    return size >= 1 ? $copysign(1 - $exp(outer), x) : x + x * inner;
}

//: floor_mod float
// The remainder with the divisor's sign, as in Python.
$inline $T floor_mod($T a, $T b) {
    const $T rest = $fmod(a, b);
    if (rest == 0) return $copysign(rest, b);
    return (rest < 0) != (b < 0) ? rest + b : rest;
}
//: floor_div float
// As in Python. Rounding a / b down would be 1 too much where the quotient itself was rounded up.
$inline $T floor_div($T a, $T b) {
    if (b == 0) return a / b;
    const $T rest = $fmod(a, b);
    const $T quotient = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    if (quotient == 0) return $copysign(quotient, a / b);
    const $T whole = $floor(quotient);
    return 2 * (quotient - whole) > 1 ? whole + 1 : whole;
}

//: divide signed
// Truncates, and is defined for every divisor.
$inline $T divide($T a, $T b) { return b == 0 ? 0 : b == -1 ? $T(-$U(a)) : a / b; }
//: divide unsigned
$inline $T divide($T a, $T b) { return b == 0 ? 0 : a / b; }
//: floor_div signed
// Rounds down, as in Python, and is defined for every divisor.
$inline $T floor_div($T a, $T b) {
    if (b == 0 || b == -1) return b == 0 ? 0 : $T(-$U(a));
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
//: floor_div unsigned
$inline $T floor_div($T a, $T b) { return b == 0 ? 0 : a / b; }
//: floor_mod signed
// The remainder with the divisor's sign, as in Python.
$inline $T floor_mod($T a, $T b) {
    const $T rest = b == 0 || b == -1 ? 0 : a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
//: floor_mod unsigned
$inline $T floor_mod($T a, $T b) { return b == 0 ? 0 : a % b; }

//: shift_left signed unsigned
// A count that is negative or too large shifts everything out.
$inline $T shift_left($T a, $T count) { return $U(count) < $BITS ? $U(a) << count : 0; }
//: shift_right signed
// A count that is negative or too large leaves only the sign.
$inline $T shift_right($T a, $T count) { return a >> ($U(count) < $BITS ? count : $BITS - 1); }
//: shift_right unsigned
// A count that is too large shifts everything out.
$inline $T shift_right($T a, $T count) { return count < $BITS ? a >> count : 0; }

//: wrapping_abs signed
$inline $T wrapping_abs($T a) { return a < 0 ? $T(-$U(a)) : a; }
//: wrapping_pow signed
// A negative exponent truncates, as a division would.
$inline $T wrapping_pow($T base, $T exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    $U power = 1;
    for ($U factor = base; exponent != 0; exponent >>= 1, factor *= factor) {
        if (exponent & 1) power *= factor;
    }
    return $T(power);
}
//: wrapping_pow unsigned
$inline $T wrapping_pow($T base, $T exponent) {
    $T power = 1;
    for (; exponent != 0; exponent >>= 1, base *= base) {
        if (exponent & 1) power *= base;
    }
    return power;
}

//: saturate float
// Truncates. What does not fit gives the nearest limit, and a NaN gives 0.
$inline $TO $NAME($T x) {
    if (x >= $ABOVE) return $HIGHEST;
    return x > $BELOW ? $TO(x) : x == x ? $LOWEST : 0;
}

//: saturate_narrow float
// Truncates. What does not fit gives the nearest limit, and a NaN gives 0.
$inline $TO $NAME($T x) { return $TO($WITHIN); }

//: odd_float f64
// Rounds to odd, so that rounding again to fewer bits gives what rounding x itself would.
$inline float odd_float(double x) {
    const float nearest = float(x);
    if (nearest == x || x != x) return nearest;
    return $FLOAT_OF(($BITS_OF(nearest) - (x > 0 ? nearest > x : nearest < x)) | 1);
}
//: odd_float signed unsigned
// Rounds to odd, so that rounding again to fewer bits gives what rounding x itself would.
$inline float odd_float($T x) {
    const $U size = x > 0 ? $U(x) : -$U(x);
    $U dropped = 0;
    for ($U rest = size >> 24; rest != 0; rest >>= 1) dropped = 2 * dropped + 1;
    const float kept = float(size & dropped ? (size & ~dropped) | (dropped + 1) : size);
    return x > 0 || x == 0 ? kept : -kept;
}

//: tf32 f32
// Rounds to 10 bits of fraction, ties away from zero.
$inline float tf32(float x) { return x == x ? $FLOAT_OF(($BITS_OF(x) + 0x1000) & 0xffffe000) : NAN; }

//: encode_fp8 mention
// Rounds to even, saturates at the code LARGEST, and keeps a NaN.
template <int FRACTION_BITS, $u32 LARGEST>
$inline $u32 encode_fp8(float x) {
    constexpr $u32 DROPPED = 23 - FRACTION_BITS, REBIAS = (128 - (64 >> FRACTION_BITS)) << 23;
    constexpr $u32 SHIFTER = REBIAS + ((DROPPED + 1) << 23);  // its last digit is the least subnormal
    const $u32 size = $BITS_OF(x) & 0x7fffffff;
    const $u32 normal = (size - REBIAS + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED;
    const $u32 subnormal = $BITS_OF($FLOAT_OF(size) + $FLOAT_OF(SHIFTER)) - SHIFTER;
    const $u32 code = size < REBIAS + (1 << 23) ? subnormal : normal < LARGEST ? normal : LARGEST;
    return size > 0x7f800000 ? 0x7f : code | ($BITS_OF(x) >> 24 & 0x80);
}
//: decode_fp8 mention
// The codes past LARGEST are NaN, but for 0x7c, which is infinity.
template <int FRACTION_BITS, $u32 LARGEST>
$inline float decode_fp8($u32 x) {
    constexpr $u32 REBIAS = (128 - (64 >> FRACTION_BITS)) << 23, LEAST_NORMAL = REBIAS + (1 << 23);
    const $u32 code = x & 0x7f, moved = code << (23 - FRACTION_BITS);
    const $u32 subnormal = $BITS_OF($FLOAT_OF(LEAST_NORMAL + moved) - $FLOAT_OF(LEAST_NORMAL));
    const $u32 finite = code >> FRACTION_BITS ? REBIAS + moved : subnormal;
    return $FLOAT_OF((code <= LARGEST ? finite : code == 0x7c ? 0x7f800000 : 0x7fc00000) | (x & 0x80) << 24);
}
//: float_to_f8e4m3 f32
$inline f8e4m3 float_to_f8e4m3(float x) { return f8e4m3(encode_fp8<3, 0x7e>(x)); }
//: float_to_f8e5m2 f32
$inline f8e5m2 float_to_f8e5m2(float x) { return f8e5m2(encode_fp8<2, 0x7b>(x)); }
//: f8e4m3_to_float f8e4m3
$inline float f8e4m3_to_float(f8e4m3 x) { return decode_fp8<3, 0x7e>(x); }
//: f8e5m2_to_float f8e5m2
$inline float f8e5m2_to_float(f8e5m2 x) { return decode_fp8<2, 0x7b>(x); }

//: warp_fold bool signed unsigned float
// Over each group of `lanes` lanes, a power of two. The whole warp takes part, and every lane gets the result.
$inline $T $NAME($T value, int lanes) {
    for (int step = 1; step < 32; step *= 2) {
        if (step < lanes) value = $COMBINED;
    }
    return value;
}
//: block_fold bool signed unsigned float
// As $WARP; more than 32 lanes are the whole block, whose warps meet in `partials`.
$inline $T $NAME($T value, int lanes, $SPACE$T* partials$MORE) {
    value = $WARP(value, lanes);
    if (lanes <= 32) return value;
    const int lane = $TID % 32, warp = $TID / 32;
    if (lane == 0) partials[warp] = value;
    $BARRIER;
    return $WARP(lane < lanes / 32 ? partials[lane] : $NEUTRAL, 32);
}

//: relaxed_load bool signed unsigned float
// Sees what other blocks have written.
$inline $T relaxed_load(const $T* address) { return *static_cast<const volatile $T*>(address); }
//: relaxed_store bool signed unsigned float
// Is seen by other blocks.
$inline void relaxed_store($T* address, $T value) { *static_cast<volatile $T*>(address) = value; }

//: load_vector_partly u8
// As $WHOLE, for the first `count` elements. The rest are zeros.
$inline void $NAME($LOCAL$ELEMENT* to, const $SPACE$ELEMENT* from, $COUNT count) {
    if (count >= $N) return $WHOLE(to, from);
    #pragma unroll
    for (int i = 0; i < $N; ++i) {
        to[i] = $ELEMENT();
        if (i < count) to[i] = from[i];
    }
}
//: store_vector_partly u8
// As $WHOLE, for the first `count` elements.
$inline void $NAME($SPACE$ELEMENT* to, const $LOCAL$ELEMENT* from, $COUNT count) {
    if (count >= $N) return $WHOLE(to, from);
    #pragma unroll
    for (int i = 0; i < $N; ++i) {
        if (i < count) to[i] = from[i];
    }
}
//: load_pack_partly u8
// As load_pack, for the first `count` elements. The rest are zeros.
template <int N, typename T, typename Count>
$inline void load_pack_partly(T* to, const T* from, Count count) {
    if (count >= N) return load_pack<N>(to, from);
    #pragma unroll
    for (int i = 0; i < N; ++i) to[i] = i < count ? from[i] : T();
}
//: store_pack_partly u8
// As store_pack, for the first `count` elements.
template <int N, typename T, typename Count>
$inline void store_pack_partly(T* to, const T* from, Count count) {
    if (count >= N) return store_pack<N>(to, from);
    #pragma unroll
    for (int i = 0; i < N; ++i) {
        if (i < count) to[i] = from[i];
    }
}
