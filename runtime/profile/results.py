"""What the profiler finds. Every figure is an estimate: nothing here was measured."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass
class Work:
    """What the whole grid does in one launch, on one line of the source or on all of them."""

    instructions: float = 0  # each counts once for a warp
    sectors_fetched: float = 0  # of 32 bytes, by the requests to global memory
    sectors_used: float = 0  # the bytes that those requests wanted, over 32
    shared_requests: float = 0  # of shared and local memory
    bank_conflicts: float = 0  # their passes through the banks, beyond the fewest that their bytes need
    dram_bytes: float = 0
    l2_bytes: float = 0


@dataclass
class KernelProfile:
    blocks: int
    threads: int  # in a block
    registers: int  # of a thread
    shared_bytes: int  # of a block
    occupancy: float  # the share of a multiprocessor's warps that are resident
    occupancy_limit: str
    busy: dict[str, float]  # the microseconds for which each unit works
    mix: dict[str, float]  # the share of each opcode, the commonest first
    work: Work
    lines: dict[int, Work]  # by line of the source, from 0
    notes: list[str]  # where the model is weak for this launch

    @property
    def warps(self) -> int:
        return self.blocks * -(-self.threads // 32)


@dataclass
class StepProfile:
    """A launch, a fill or a wait. Those of a loop that are alike are one, with its `count`."""

    name: str  # for a launch, its entry point
    microseconds: float  # of one
    limit: str
    memory_share: float = 0  # the time that DRAM needs for the bytes that it touches, over its own
    kernel: KernelProfile | None = None
    nodes: frozenset[str] = frozenset()
    count: int = 1


@dataclass
class Profile:
    """One call of a graph."""

    gpu: str
    sizes: dict[str, float]  # with the scalar inputs
    steps: list[StepProfile]
    floor_microseconds: float  # of one launch that only reads the inputs and writes the outputs
    source: str
    origins: tuple[frozenset[str], ...]  # the nodes of each line
    notes: list[str] = field(default_factory=list)

    @property
    def microseconds(self) -> float:
        return sum(step.microseconds * step.count for step in self.steps)

    @property
    def memory_share(self) -> float:
        return min(self.floor_microseconds / self.microseconds, 1) if self.steps else 0

    @property
    def limits(self) -> dict[str, float]:
        """The microseconds of the steps with each limit, the most first."""
        times: dict[str, float] = defaultdict(float)
        for step in self.steps:
            times[step.limit] += step.microseconds * step.count
        return dict(sorted(times.items(), key=lambda item: -item[1]))
