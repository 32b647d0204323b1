// Maths with no branch, call or table (fmod aside), so that loops over it vectorise. helpers.py explains the format.

//: expm1_near_zero mention
// exp(x) - 1, for |x| <= log(2) / 2.
$inline float expm1_near_zero(float x) {
    const float tail = (0.001394653f * x + 0.008366631f) * x + 0.04166628f;
    return x + x * x * ((tail * x + 0.16666542f) * x + 0.5f);
}
//: nearest_whole mention
// Rounds |x| < 2^22, and leaves it in `bits` as an integer too.
$inline float nearest_whole(float x, unsigned& bits) {
    const float shifted = x + 0x1.8p23f;
    bits = bit_cast<unsigned>(shifted) - 0x4b400000;
    return shifted - 0x1.8p23f;
}
//: minus_octaves mention
// Takes the nearest multiple of log(2) from x, in two parts so that no digit is lost.
$inline float minus_octaves(float x, unsigned& octaves) {
    const float whole = nearest_whole(x * 1.442695f, octaves);
    return x - whole * 0.693359375f + whole * 2.1219444e-4f;
}
//: times_power_of_two mention
// In two steps, as the power itself may be out of range.
$inline float times_power_of_two(float x, unsigned exponent) {
    const unsigned first = int(exponent) >> 1;
    return x * bit_cast<float>((first + 127) << 23) * bit_cast<float>((exponent - first + 127) << 23);
}

//: exp f32
$inline float $NAME(float x) {
    unsigned octaves;
    const float rest = minus_octaves(x < -104 ? 0 : x > 89 ? 89 : x, octaves);  // an underflow would be slow
    return x < -104 ? 0 : times_power_of_two(1 + expm1_near_zero(rest), octaves);
}
//: exp2 f32
$inline float $NAME(float x) {
    unsigned octaves;
    const float inside = x < -151 ? 0 : x > 129 ? 129 : x;
    const float rest = (inside - nearest_whole(inside, octaves)) * 0.6931472f;
    return x < -151 ? 0 : times_power_of_two(1 + expm1_near_zero(rest), octaves);
}
//: expm1 f32
$inline float $NAME(float x) {
    unsigned octaves;
    const float rest = minus_octaves(x < -18 ? -18 : x > 89 ? 89 : x, octaves);
    const float half_power = bit_cast<float>((octaves + 126) << 23);
    return __builtin_fabsf(x) < 0x1p-25f ? x : 2 * (half_power * expm1_near_zero(rest) + (half_power - 0.5f));
}
//: tanh f32
$inline float $NAME(float x) {
    unsigned octaves;
    const float size = __builtin_fabsf(x), rest = minus_octaves(size > 10 ? 20 : 2 * size, octaves);
    const float power = bit_cast<float>((octaves + 127) << 23);
    const float grown = power * expm1_near_zero(rest) + (power - 1);
    return __builtin_copysignf(grown / (grown + 2), x);
}

//: log_of_digits mention
// Splits x into 2^exponent and a factor near 1, and gives the factor's logarithm.
$inline float log_of_digits(float x, float& exponent) {
    const bool tiny = x < 0x1p-126f;
    const unsigned bits = bit_cast<unsigned>(tiny ? x * 0x1p24f : x) - 0x3f3504f3;
    exponent = float(int(bits) >> 23) - (tiny ? 24 : 0);
    const float excess = bit_cast<float>((bits & 0x7fffff) + 0x3f3504f3) - 1;
    float tail = ((-0.07863218f * excess + 0.12878546f) * excess - 0.13125764f) * excess + 0.14181532f;
    tail = (((tail * excess - 0.16624938f) * excess + 0.20002277f) * excess - 0.250008f) * excess + 0.33333316f;
    const float logarithm = excess + excess * excess * (tail * excess - 0.5f);
    return x > 0 ? (x < INFINITY ? logarithm : x) : x == 0 ? -INFINITY : NAN;
}
//: log f32
$inline float $NAME(float x) {
    float exponent;
    const float rest = log_of_digits(x, exponent);
    return exponent * 0.693359375f + (rest - exponent * 2.1219444e-4f);
}
//: log2 f32
$inline float $NAME(float x) {
    float exponent;
    const float rest = log_of_digits(x, exponent);
    return exponent + rest * 1.442695f;
}

//: pow f32
// 2^(y * log2(x)) in double, which leaves the float exact where it can be.
$inline float $NAME(float x, float y) {
    const double size = __builtin_fabsf(x);
    const u64 bits = bit_cast<u64>(size) - 0x3fe6a09e667f3bcd;
    const double factor = bit_cast<double>((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd);
    const double s = (factor - 1) / (factor + 1), s2 = s * s;
    const double series = 1 + s2 * (1.0 / 3 + s2 * (1.0 / 5 + s2 * (1.0 / 7 + s2 * (1.0 / 9 + s2 * (1.0 / 11)))));
    const double finite = (int(bits >> 32) >> 20) + 2.8853900817779268 * s * series;
    const double product = y * (size == 0 ? -INFINITY : size < INFINITY ? finite : size);
    const double inside = product < -200 ? -200 : product > 200 ? 200 : product, shifted = inside + 0x1.8p52;
    const double z = (inside - (shifted - 0x1.8p52)) * 0.6931471805599453;
    const double tail = 1.0 / 24 + z * (1.0 / 120 + z * (1.0 / 720 + z * (1.0 / 5040 + z * (1.0 / 40320))));
    const double scale = bit_cast<double>((bit_cast<u64>(shifted) + 1023) << 52);
    const float power = size == 1 && y == y ? 1 : float(scale * (1 + z * (1 + z * (0.5 + z * (1.0 / 6 + z * tail)))));
    const bool whole = __builtin_floorf(y) == y, odd = whole && __builtin_floorf(0.5f * y) != 0.5f * y;
    const float signed_power = odd ? __builtin_copysignf(power, x) : x < 0 && x > -INFINITY && !whole ? NAN : power;
    return x == 1 || y == 0 ? 1 : signed_power;
}

//: minus_quarter_turns mention
// Takes the nearest multiple of pi / 2 from any x. Digits of 2 / pi that could add only whole turns are skipped,
// and the next two groups have 28 bits, so their products with x are exact.
$inline float minus_quarter_turns(float x, unsigned& quarters) {
    const float size = __builtin_fabsf(x);
    const bool a = size < 0x1p53f, b = size < 0x1p81f, c = size < 0x1p109f;
    const double high = x * (a ? 0xa2f9836p-30 : b ? 0xe4e4415p-58 : c ? 0x29fc275p-86 : 0x7d1f534p-114);
    const double middle = x * (a ? 0xe4e4415p-58 : b ? 0x29fc275p-86 : c ? 0x7d1f534p-114 : 0xddc0db6p-142);
    const double low = x * (a ? 0x1.4fe13abe8fa9ap-59 : b ? 0x1.f47d4d377036ep-86
                            : c ? 0x1.bb81b6c52b328p-113 : 0x1.4acc9e21c8210p-143);
    const double turned = 4 * ((high - __builtin_rint(high)) + (middle - __builtin_rint(middle)));
    const double shifted = turned + low + 0x1.8p52;
    quarters = unsigned(bit_cast<u64>(shifted));
    return float((turned - (shifted - 0x1.8p52) + low) * 1.5707963267948966);
}
//: turned_sine mention
// sin(x + quarters * pi / 2), for |x| <= pi / 4.
$inline float turned_sine(float x, unsigned quarters) {
    const float s = x * x;
    const float sine = x + x * s * (-1.0f / 6 + s * (1.0f / 120 + s * (-1.0f / 5040 + s * (1.0f / 362880))));
    const float cosine = 1 + s * (-0.5f + s * (1.0f / 24 + s * (-1.0f / 720 + s * (1.0f / 40320))));
    const float value = quarters & 1 ? cosine : sine;
    return quarters & 2 ? -value : value;
}
//: sin f32
$inline float $NAME(float x) {
    unsigned quarters;
    const float rest = minus_quarter_turns(x, quarters);
    return x == 0 ? x : turned_sine(rest, quarters);
}
//: cos f32
$inline float $NAME(float x) {
    unsigned quarters;
    const float rest = minus_quarter_turns(x, quarters);
    return turned_sine(rest, quarters + 1);
}
//: tan f32
$inline float $NAME(float x) {
    unsigned quarters;
    const float rest = minus_quarter_turns(x, quarters);
    return x == 0 ? x : turned_sine(rest, quarters) / turned_sine(rest, quarters + 1);
}

//: atan2 f32
$inline float $NAME(float y, float x) {
    const float across = __builtin_fabsf(x), up = __builtin_fabsf(y);
    const float slope = up == across ? (up == 0 ? 0.0f : 1.0f) : (up > across ? across : up) / (up > across ? up : across);
    const float s = slope * slope;
    float tail = ((0.0029823054f * s - 0.016612925f) * s + 0.043606862f) * s - 0.07585273f;
    tail = (((tail * s + 0.106812485f) * s - 0.14214832f) * s + 0.1999422f) * s - 0.3333317f;
    const float shallow = slope + slope * s * tail, acute = up > across ? 1.5707964f - shallow : shallow;
    return __builtin_copysignf(bit_cast<int>(x) < 0 ? 3.1415927f - acute : acute, y);
}

//: far_remainder mention
// Out of line, or the compiler would call the C library whether it is needed or not.
static NEVER_INLINE float far_remainder(float a, float b) { return __builtin_fmodf(a, b); }
//: fmod f32
// In double, a quotient this small leaves an exact remainder.
$inline float $NAME(float a, float b) {
    const double quotient = double(a) / b;
    if (!(__builtin_fabs(quotient) < 0x1p26 && __builtin_fabsf(b) < INFINITY)) return far_remainder(a, b);
    return __builtin_copysignf(float(a - __builtin_trunc(quotient) * b), a);
}

//: exp f64
$inline double $NAME(double x) {
    const double inside = x < -746 ? 0 : x > 710 ? 710 : x, shifted = inside * 1.4426950408889634 + 0x1.8p52;
    const double whole = shifted - 0x1.8p52, rest = inside - whole * 0x1.62e42feep-1 - whole * 0x1.a39ef35793c76p-33;
    double series = 1.0 / 6227020800;
    series = ((series * rest + 1.0 / 479001600) * rest + 1.0 / 39916800) * rest + 1.0 / 3628800;
    series = (((series * rest + 1.0 / 362880) * rest + 1.0 / 40320) * rest + 1.0 / 5040) * rest + 1.0 / 720;
    series = (((series * rest + 1.0 / 120) * rest + 1.0 / 24) * rest + 1.0 / 6) * rest + 0.5;
    const u64 octaves = bit_cast<u64>(shifted) + 2046, first = octaves >> 1;  // in two steps, with both biases
    const double power = (1 + (rest + rest * rest * series)) * bit_cast<double>(first << 52);
    return x < -746 ? 0 : power * bit_cast<double>((octaves - first) << 52);
}
//: log f64
$inline double $NAME(double x) {
    const bool tiny = x < 0x1p-1022;
    const u64 bits = bit_cast<u64>(tiny ? x * 0x1p54 : x) - 0x3fe6a09e667f3bcd;
    const double exponent = (int(bits >> 32) >> 20) - (tiny ? 54 : 0);
    const double excess = bit_cast<double>((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1;
    const double s = excess / (2 + excess), s2 = s * s;
    double series = (((2.0 / 21 * s2 + 2.0 / 19) * s2 + 2.0 / 17) * s2 + 2.0 / 15) * s2 + 2.0 / 13;
    series = ((((series * s2 + 2.0 / 11) * s2 + 2.0 / 9) * s2 + 2.0 / 7) * s2 + 2.0 / 5) * s2 + 2.0 / 3;
    const double rest = excess - (s * (excess - s2 * series) - exponent * 0x1.a39ef35793c76p-33);
    return x > 0 ? (x < INFINITY ? exponent * 0x1.62e42feep-1 + rest : x) : x == 0 ? -INFINITY : NAN;
}
