"""What a launch plan asks of whatever runs it."""

import contextlib
import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ikun.model.errors import RunError

Dim3 = Sequence[int]  # along x, y and z
Faults = Sequence[tuple[str, str | None]]  # each with its message and its graph node


class DeviceLost(RunError):
    """Every later call on the device will fail too. Only a new process can use it again."""


class Extent(NamedTuple):
    """Where an array lies."""

    address: int
    filled: int  # how many bytes from there on are surely its own
    repeats: bool  # whether it is broadcast, so that several elements are in one place


class Host(ABC):
    """A buffer is whatever `allocate` gives. Work may be queued: only `read` must wait for it."""

    architecture = 0  # of an NVIDIA GPU: 80 for sm_80
    most_shared = 0  # the bytes of shared memory that a block may ask for there

    @abstractmethod
    def allocate(self, count: int, dtype: str) -> Any:
        """Room for `count` scalars, aligned to 16 bytes."""

    @abstractmethod
    def table(self, key: str, data: bytes, dtype: str) -> Any:
        """A buffer that holds `data`, and is never written."""

    @abstractmethod
    def aligned(self, buffer: Any) -> bool:
        """Whether its address is a multiple of 16."""

    @abstractmethod
    def zero(self, buffer: Any) -> None: ...

    @abstractmethod
    def copy(self, target: Any, source: Any, size: int, target_offset: int, source_offset: int) -> None:
        """All three amounts are in bytes."""

    @abstractmethod
    def read(self, buffer: Any, code: str) -> Any:
        """The first element, whose type has that code in the `struct` module."""

    @abstractmethod
    def launch(self, entry: str, grid: Dim3, block: Dim3, buffers: Sequence[Any], info: bytes, shared: int = 0) -> None:
        """Runs `grid` blocks. The kernel takes the buffers and then, unless it is empty, `info` as a struct.

        `shared` is in bytes of dynamic shared memory, which only CUDA has.
        """

    def supports(self, architecture: int, shared: int) -> bool:
        """Whether the GPU is `sm_<architecture>` or later, and gives a block that much shared memory."""
        return architecture <= self.architecture and shared <= self.most_shared

    def require_architecture(self, least: int) -> None:
        if self.architecture < least:
            raise RunError(f"the kernels are for sm_{least} or later, and this GPU is sm_{self.architecture}")

    def require_shared(self, entry: str, shared: int) -> None:
        if self.most_shared < shared:
            raise RunError(f"{entry} needs {shared} bytes of shared memory, and this GPU gives {self.most_shared}")

    def report(self, status: Any, faults: Faults) -> None:
        """Stops the run if a kernel has left the number of a fault in `status`."""
        if fault := self.read(status, "I"):
            raise RunError(*faults[fault - 1])

    def check_owned(self, arrays: Mapping[str, Extent]) -> None:
        """Each element of the inputs that are updated in place needs memory of its own."""
        for name, array in arrays.items():
            if array.repeats:
                raise RunError(f"input {name!r} is updated in place, so it cannot be a broadcast view")
        for (name, one), (other_name, other) in itertools.combinations(arrays.items(), 2):
            if one.filled and other.filled and -one.filled < one.address - other.address < other.filled:
                raise RunError(f"inputs {name!r} and {other_name!r} are updated in place, so they cannot overlap")

    def scratch(self, key: str, count: int, dtype: str) -> Any:
        """As `allocate`, for a buffer that the caller never sees: it may be the one that `key` last had."""
        return self.allocate(count, dtype)

    def counter(self, key: str, count: int, dtype: str) -> Any:
        """Zeros that the kernels leave as zeros, so that they can be kept for the next call."""
        buffer = self.allocate(count, dtype)
        self.zero(buffer)
        return buffer

    @contextlib.contextmanager
    def fork(self, stream: str) -> Iterator[None]:
        """What is queued inside may run beside what follows, until `join`. By default it does not."""
        yield

    def join(self, stream: str) -> None:
        return
