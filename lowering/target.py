"""What the passes need to know of each target."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ikun.model.errors import GraphError
from ikun.model.ir.node import Node

WARP = 32
VECTOR_BYTES = 16
LOCAL_ELEMENTS = 64


@dataclass(frozen=True)
class Target:
    name: str
    title: str
    gpu: bool
    doubles: bool = True
    wide_atomics: bool = True
    blocks_cooperate: bool = False  # a block may wait for another, and a fence orders their memory
    converts_fp8_pairs: bool = False  # one instruction converts two 8-bit floats
    resident_blocks: int = 0  # how many blocks of 256 threads keep a large device busy
    shared_bytes: int = 0
    launch_bytes: int = 64 << 10  # what one block moves in the time that a launch takes


TARGETS = {
    target.name: target
    for target in (
        Target(
            "cuda",
            "CUDA",
            gpu=True,
            blocks_cooperate=True,
            converts_fp8_pairs=True,
            resident_blocks=1024,
            shared_bytes=48 << 10,
        ),
        Target(
            "metal", "Metal", gpu=True, doubles=False, wide_atomics=False, resident_blocks=512, shared_bytes=32 << 10
        ),
        Target("cpu", "C++", gpu=False),
    )
}


def fits_locally(shape: Sequence[Node]) -> bool:
    """Whether an array is small enough for a thread to keep in its registers or on its stack."""
    return all(size.op == "const" for size in shape) and prod(size.attr for size in shape) <= LOCAL_ELEMENTS


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise GraphError(f"There is no target {name!r}. The targets are {', '.join(TARGETS)}.")
    return TARGETS[name]
