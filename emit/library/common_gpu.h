// Arithmetic on indices and bit fields, for every GPU. helpers.py explains the format.

//: divide_by i32
// n / d for n >= 0, given 2^62 / d rounded up: that is n * reciprocal >> 62.
$inline int divide_by(int n, int, $i64 reciprocal) {
    const $u64 wide = $u32(n), low = wide * $u32(reciprocal);
    return int((wide * $u32(reciprocal >> 32) + (low >> 32)) >> 30);
}
//: divide_by i64
// n / d for n >= 0, given 2^62 / d rounded up. The product may be 1 too much.
$inline $T divide_by($T n, $T d, $T reciprocal) {
    const $T quotient = $mulhi(n * 4, reciprocal);
    return quotient - (quotient * d > n);
}
//: unpack_field f32
// (word >> shift & mask) + bias, for up to 8 bits. The field stays where it is, as the low digits of a power of two.
$inline float unpack_field($u32 word, $u32 shift, $u32 mask, float bias) {
    const $u32 place = shift % 16, power = (150 - place) << 23;
    return $FLOAT_OF((word >> (shift - place) & mask << place) | power) - ($FLOAT_OF(power) - bias);
}
