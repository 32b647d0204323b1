"""How long a kernel takes on its device, with its inputs already there."""

import statistics
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, runtime_checkable

from ikun.runtime.calling import pool
from ikun.runtime.calling.host import DeviceHost
from ikun.runtime.calling.kernel import PlanKernel, run_errors
from ikun.runtime.calling.recorder import HostProxy

ROUNDS = 5
COPY_BYTES = 256 << 20  # far more than any cache
MOST_CALLS, MOST_REPLAYED_LAUNCHES = 1000, 2000  # in a round

Clock = Callable[[Callable[[], object]], float]


@dataclass(frozen=True)
class Timing:
    seconds: float  # of one call among many that are queued back to back: the median of five rounds
    launches: dict[str, tuple[int, float]]  # by name: how often it runs in a call, and for how long, timed one by one
    call_seconds: float | None = None  # where `seconds` is the GPU's own time: the same with Python's launches


@runtime_checkable
class _HasOwnClock(Protocol):
    def device_seconds(self, work: Callable[[], object]) -> float: ...


class _Recording(HostProxy):
    """Notes what a call reads back, and whether the GPU could do all of the call without asking the host."""

    def __init__(self, host: DeviceHost) -> None:
        super().__init__(host)
        self.values: list[Any] = []
        self.launches, self.is_replayable, self._has_decided = 0, True, False

    def read(self, buffer: Any, code: str) -> Any:
        self.values.append(self._host.read(buffer, code))
        self._has_decided = True
        return self.values[-1]

    def launch(self, *arguments: Any) -> None:
        self.launches += 1
        self.is_replayable &= not self._has_decided
        self._host.launch(*arguments)


class _Replay(HostProxy):
    """Never waits: it knows the answers."""

    def __init__(self, host: DeviceHost, values: Iterable[Any]) -> None:
        super().__init__(host)
        self._values = iter(values)

    def read(self, buffer: Any, code: str) -> Any:
        return next(self._values)

    def report(self, status: Any, faults: object) -> None:
        return


class _Stopwatch(HostProxy):
    """Times each launch."""

    def __init__(self, host: DeviceHost, clock: Clock, times: dict[str, list[float]]) -> None:
        super().__init__(host)
        self._clock, self._times = clock, times

    @property
    def cpu(self) -> "_Stopwatch":
        return _Stopwatch(self._host.cpu, self._host.cpu.seconds, self._times)

    def launch(self, entry: str, *rest: Any) -> None:
        self._times.setdefault(entry, []).append(self._clock(partial(self._host.launch, entry, *rest)))


def _median_seconds(clock: Clock, work: Callable[[], object], budget: float, most_calls: int = MOST_CALLS) -> float:
    work()  # compiles, and warms the caches
    once = clock(work)
    if once > budget:
        return once
    calls = min(max(int(budget / ROUNDS / max(once, 1e-7)), 1), most_calls)

    def round_of_calls() -> None:
        for _ in range(calls):
            work()

    return statistics.median(clock(round_of_calls) for _ in range(ROUNDS)) / calls


def time_kernel(kernel: PlanKernel, inputs: Mapping[str, Any], budget: float = 0.25) -> Timing:
    """Takes NumPy inputs, leaves them as they are, and spends about `budget` seconds on each figure."""
    names = {variant.entry: launch.name for launch in kernel.plan.launches for variant in launch.variants}
    uses_cpu = any(buffer.place == "host" for buffer in kernel.plan.buffers.values())

    def measure(host: DeviceHost) -> Timing:
        run = kernel.prepare(host, kernel.spared(inputs))
        seconds = _median_seconds(host.seconds, partial(run, host), budget)
        clock, call_seconds = host.seconds, None
        if isinstance(host, _HasOwnClock):
            run(recorded := _Recording(host))
            if 0 < recorded.launches <= MOST_REPLAYED_LAUNCHES:
                clock = host.device_seconds
                if recorded.is_replayable and not uses_cpu:
                    # Queueing a round takes Python's time, however quick the GPU is.
                    calls = min(MOST_REPLAYED_LAUNCHES // recorded.launches, int(budget / ROUNDS / seconds) + 1)
                    call_seconds = seconds
                    seconds = _median_seconds(clock, lambda: run(_Replay(host, recorded.values)), budget, calls)
        times: dict[str, list[float]] = {}
        run(_Stopwatch(host, clock, times))
        launches: dict[str, tuple[int, float]] = {}
        for entry, each in times.items():
            count, total = launches.get(names[entry], (0, 0.0))
            launches[names[entry]] = count + len(each), total + sum(each)
        host.wait()
        return Timing(seconds, launches, call_seconds)

    with run_errors():
        timing: Timing = kernel.new_host().run(measure)
    return timing


def copy_rate(kernel: PlanKernel, size: int = COPY_BYTES) -> float:
    """The bytes a second, read and written together, of a plain copy on the kernel's device."""

    def measure(host: DeviceHost) -> float:
        source, target = host.allocate(size, "uint8"), host.allocate(size, "uint8")
        host.zero(source)
        return 2 * size / _median_seconds(host.seconds, lambda: host.copy(target, source, size, 0, 0), 0.1)

    with run_errors():
        rate = float(kernel.new_host().run(measure))
    pool.release()  # or the two buffers would stay, however small the kernel's own are
    return rate
