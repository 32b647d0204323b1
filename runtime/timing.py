"""How long a kernel takes on its device, with its inputs already there."""

import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ikun.runtime.devices import pool
from ikun.runtime.devices.host import DeviceHost
from ikun.runtime.kernel import PlanKernel, run_errors

ROUNDS = 5
COPY_BYTES = 256 << 20  # far more than any cache


@dataclass(frozen=True)
class Timing:
    seconds: float  # of one call among many that are queued back to back: the median of five rounds
    launches: dict[str, tuple[int, float]]  # by name: how often it runs in a call, and for how long, timed one by one


class _Stopwatch:
    """Stands in for a host, and times each launch."""

    def __init__(self, host: DeviceHost, times: dict[str, list[float]]) -> None:
        self._host, self._times = host, times

    def __getattr__(self, name: str) -> Any:
        return _Stopwatch(self._host.cpu, self._times) if name == "cpu" else getattr(self._host, name)

    def launch(self, entry: str, *rest: Any) -> None:
        self._times.setdefault(entry, []).append(self._host.seconds(partial(self._host.launch, entry, *rest)))


def _median_seconds(host: DeviceHost, work: Callable[[], object], budget: float) -> float:
    work()  # compiles, and warms the caches
    once = host.seconds(work)
    if once > budget:
        return once
    calls = min(max(int(budget / ROUNDS / max(once, 1e-7)), 1), 1000)

    def round_of_calls() -> None:
        for _ in range(calls):
            work()

    return statistics.median(host.seconds(round_of_calls) for _ in range(ROUNDS)) / calls


def time_kernel(kernel: PlanKernel, inputs: Mapping[str, Any], budget: float = 0.25) -> Timing:
    """Takes NumPy inputs, leaves them as they are, and spends about `budget` seconds."""
    names = {variant.entry: launch.name for launch in kernel.plan.launches for variant in launch.variants}

    def measure(host: DeviceHost) -> Timing:
        run = kernel.prepare(host, kernel.spared(inputs))
        seconds = _median_seconds(host, partial(run, host), budget)
        times: dict[str, list[float]] = {}
        run(_Stopwatch(host, times))
        launches: dict[str, tuple[int, float]] = {}
        for entry, each in times.items():
            count, total = launches.get(names[entry], (0, 0.0))
            launches[names[entry]] = count + len(each), total + sum(each)
        return Timing(seconds, launches)

    with run_errors():
        timing: Timing = kernel.new_host().run(measure)
    return timing


def copy_rate(kernel: PlanKernel, size: int = COPY_BYTES) -> float:
    """The bytes a second, read and written together, of a plain copy on the kernel's device."""

    def measure(host: DeviceHost) -> float:
        source, target = host.allocate(size, "uint8"), host.allocate(size, "uint8")
        host.zero(source)
        return 2 * size / _median_seconds(host, lambda: host.copy(target, source, size, 0, 0), 0.1)

    with run_errors():
        rate = float(kernel.new_host().run(measure))
    pool.release()  # or the two buffers would stay, however small the kernel's own are
    return rate
