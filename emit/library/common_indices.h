// Arithmetic on indices, for every GPU. helpers.py explains the format.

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
