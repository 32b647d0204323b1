"""The scalar types."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Number = bool | int | float


class FloatFormat(NamedTuple):
    """A sign bit, then these. One with no infinity uses its top exponent for numbers too, and has one NaN."""

    exponent_bits: int
    fraction_bits: int
    numpy_name: str
    has_infinity: bool = True

    @property
    def least_exponent(self) -> int:
        """That of the least normal number."""
        return 2 - (1 << self.exponent_bits - 1)

    @property
    def largest(self) -> float:
        """The greatest finite value."""
        spare = not self.has_infinity
        return (2 - 2.0 ** (spare - self.fraction_bits)) * 2.0 ** (1 - self.least_exponent + spare)


@dataclass(frozen=True, eq=False)
class Scalar:
    """One scalar type. There is one object for each, so compare with `is`."""

    name: str
    family: Literal["bool", "signed", "unsigned", "float"]
    bytes: int
    format: FloatFormat | None = None

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()

    @property
    def bits(self) -> int:
        return 8 * self.bytes

    @property
    def is_float(self) -> bool:
        return self.family == "float"

    @property
    def is_half(self) -> bool:
        return self is F16 or self is BF16

    @property
    def is_fp8(self) -> bool:
        """These have no arithmetic. They move as their bits, as a trip through `f32` would saturate an infinity."""
        return self is F8E4M3 or self is F8E5M2

    @property
    def is_integer(self) -> bool:
        return self.family in ("signed", "unsigned")

    @property
    def lowest(self) -> int:
        """The least value of an integer type or of bool."""
        return -(1 << self.bits - 1) if self.family == "signed" else 0

    @property
    def highest(self) -> int:
        """The greatest value of an integer type or of bool."""
        return 1 if self.family == "bool" else self.lowest + (1 << self.bits) - 1

    @property
    def working(self) -> "Scalar":
        """The type in which values are held between loading and storing."""
        return F32 if self.is_half else self

    @property
    def numpy_name(self) -> str:
        """The name that `numpy.dtype` takes, once ml_dtypes is imported."""
        if self.format:
            return self.format.numpy_name
        return "bool" if self is BOOL else f"{'u' * (self.family == 'unsigned')}int{self.bits}"

    @property
    def needs_ml_dtypes(self) -> bool:
        return self is BF16 or self.is_fp8


BOOL = Scalar("bool", "bool", 1)
I8, I16, I32, I64 = (Scalar(f"i{8 * size}", "signed", size) for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (Scalar(f"u{8 * size}", "unsigned", size) for size in (1, 2, 4, 8))
F8E4M3 = Scalar("f8e4m3", "float", 1, FloatFormat(4, 3, "float8_e4m3fn", has_infinity=False))
F8E5M2 = Scalar("f8e5m2", "float", 1, FloatFormat(5, 2, "float8_e5m2"))
F16 = Scalar("f16", "float", 2, FloatFormat(5, 10, "float16"))
BF16 = Scalar("bf16", "float", 2, FloatFormat(8, 7, "bfloat16"))
F32 = Scalar("f32", "float", 4, FloatFormat(8, 23, "float32"))
F64 = Scalar("f64", "float", 8, FloatFormat(11, 52, "float64"))

SCALARS = {
    scalar.name: scalar for scalar in (BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64)
}
