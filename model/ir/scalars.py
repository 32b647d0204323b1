"""The scalar types."""

from dataclasses import dataclass
from typing import Literal

Number = bool | int | float


@dataclass(frozen=True, eq=False)
class Scalar:
    """One scalar type. There is one object for each, so compare with `is`."""

    name: str
    family: Literal["bool", "signed", "unsigned", "float"]
    bytes: int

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
        return F32 if self.is_float and self.bytes == 2 else self

    @property
    def numpy_name(self) -> str:
        """The name that `numpy.dtype` takes, once ml_dtypes is imported."""
        stem = {"signed": "int", "unsigned": "uint", "float": "bfloat" if self is BF16 else "float"}
        return "bool" if self is BOOL else f"{stem[self.family]}{self.bits}"


BOOL = Scalar("bool", "bool", 1)
I8, I16, I32, I64 = (Scalar(f"i{8 * size}", "signed", size) for size in (1, 2, 4, 8))
U8, U16, U32, U64 = (Scalar(f"u{8 * size}", "unsigned", size) for size in (1, 2, 4, 8))
F16, F32, F64 = (Scalar(f"f{8 * size}", "float", size) for size in (2, 4, 8))
BF16 = Scalar("bf16", "float", 2)

SCALARS = {scalar.name: scalar for scalar in (BOOL, I8, U8, I16, U16, I32, U32, I64, U64, F16, BF16, F32, F64)}
