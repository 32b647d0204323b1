"""The matrix instructions: one warp adds the product of an m x k and a k x n matrix to an m x n one."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from ikun.lowering.target import Target
from ikun.model.ir.scalars import BF16, F8E4M3, F8E5M2, F16, F32, I8, I32, U8, Scalar


class Digit(NamedTuple):
    """`lane // unit % base * step`."""

    unit: int
    base: int
    step: int = 1


class Fragment(NamedTuple):
    """A lane holds two neighbours in a row of each 8 x 8 block. The first is at these sums of the lane's digits."""

    row: tuple[Digit, ...]
    column: tuple[Digit, ...]


@dataclass(frozen=True)
class MatrixUnit:
    name: str
    operands: tuple[Scalar, Scalar]  # `f32` stands for tf32 values on CUDA
    total: Scalar
    m: int
    n: int
    k: int
    result: Fragment
    arch: int = 0  # the oldest NVIDIA GPU that has an instruction for it; the source serves sm_75 even so
    has_ldmatrix: bool = True  # if not, each lane loads its own items


_MMA = Fragment((Digit(4, 8),), (Digit(1, 4, 2),))
# Apple does not specify this one. It is what MLX relies on, for operands and results alike.
_SIMDGROUP = Fragment((Digit(2, 4), Digit(16, 2, 4)), (Digit(1, 2, 2), Digit(8, 2, 4)))
PTX_TYPES = {F16: "f16", BF16: "bf16", F32: "tf32", I8: "s8", U8: "u8", F8E4M3: "e4m3", F8E5M2: "e5m2"}


def _cuda_units() -> Iterator[MatrixUnit]:
    for types, total, arch in (
        ([F16], F32, 75),
        ([BF16], F32, 80),
        ([F32], F32, 80),
        ([I8, U8], I32, 75),
        ([F8E4M3, F8E5M2], F32, 75),  # before sm_89, as halves
    ):
        for a, b in product(types, repeat=2):
            name = "_".join(["mma", *dict.fromkeys((PTX_TYPES[a], PTX_TYPES[b]))])
            yield MatrixUnit(name, (a, b), total, 16, 8, 32 // a.bytes, _MMA, arch)


SIMDGROUP = MatrixUnit("mma_8x8", (F32, F32), F32, 8, 8, 8, _SIMDGROUP, has_ldmatrix=False)
PLAIN = MatrixUnit("plain", (F32, F32), F32, 16, 8, 4, _MMA, has_ldmatrix=False)
"""No instruction, but each lane's own multiply-adds, with the results where `mma.sync` would have them."""

UNITS = {unit.name: unit for unit in (*_cuda_units(), SIMDGROUP)}
HELD_TF32 = replace(UNITS["mma_tf32"], has_ldmatrix=False)
"""For a left operand that lanes hold as results: the unit's terms `c` and `c + 4` stand for `2 * c` and `2 * c + 1`."""


def unit_for(target: Target, a: Scalar, b: Scalar) -> MatrixUnit | None:
    """The unit that multiplies values of those types exactly."""
    if target.name == "metal":
        return SIMDGROUP if a.is_float and b.is_float else None
    units = (unit for unit in UNITS.values() if 0 < unit.arch <= (target.arch or unit.arch))
    return next((unit for unit in units if unit.operands == (a, b)), None) if target.gpu else None
