"""What the passes need to know of each target."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

from ikun.model.errors import GraphError
from ikun.model.ir.node import Node

WARP = 32
VECTOR_BYTES = 16
LOCAL_ELEMENTS = 64
STATIC_SHARED_BYTES = 48 << 10  # what every NVIDIA GPU gives a block without being asked

# Each NVIDIA architecture, with the most shared memory that a block may ask for there, in KB.
_SHARED_KB = {60: 48, 61: 48, 70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
_SHARED_KB |= {100: 227, 103: 227, 110: 227, 120: 99, 121: 99}
_OLDEST_SERVED = 75  # by a source that names no architecture
ARCHITECTURES = {f"sm_{number}": number for number in _SHARED_KB}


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
    arch: int = 0  # 80 if the source is for sm_80; 0 if it is for every GPU, and the host chooses at each call

    def supports(self, arch: int = 0, shared: int = 0) -> bool | None:
        """Whether the GPU is `sm_<arch>` or later and gives a block `shared` bytes. None if only the host can tell."""
        if self.name != "cuda":
            return not arch and shared <= self.shared_bytes
        if self.arch:
            return arch <= self.arch and shared <= most_shared_bytes(self.arch)
        return True if arch <= _OLDEST_SERVED and shared <= most_shared_bytes(_OLDEST_SERVED) else None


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


def most_shared_bytes(arch: int) -> int:
    return _SHARED_KB[arch] << 10


def fits_locally(shape: Sequence[Node]) -> bool:
    """Whether an array is small enough for a thread to keep in its registers or on its stack."""
    return all(size.op == "const" for size in shape) and prod(size.attr for size in shape) <= LOCAL_ELEMENTS


def target_named(name: str) -> Target:
    if name not in TARGETS:
        raise GraphError(f"There is no target {name!r}. The targets are {', '.join(TARGETS)}.")
    return TARGETS[name]
