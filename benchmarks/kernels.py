"""IKun's kernels beside those of other libraries. Every result is checked before it is timed.

    python benchmarks/kernels.py --on cpu            against NumPy and parallel Numba
    python benchmarks/kernels.py --on cpu --torch    against torch.compile
    python benchmarks/kernels.py --reduced           the `published` and `floors` rows, against torch.compile on the CPU
    python benchmarks/kernels.py --products          against OpenBLAS and PyTorch's attention on the CPU
    python benchmarks/kernels.py --on cuda           against PyTorch, torch.compile, JAX and CuPy
    python benchmarks/kernels.py --on cpu 'soft*'    some workloads, by name or pattern

It runs from a checkout with nothing installed but the dependencies. A time is that of a whole call from Python, with
the inputs on the device: the least of many on the CPU, and the median on a GPU, where calls queue up.
At the small sizes, `graphs` is torch.compile with CUDA graphs.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import source_tree

source_tree.use()

import numpy as np  # noqa: E402
from contenders import OURS, Contender, as_arrays, beside_library, beside_torch, on_cpu, on_cuda, ours  # noqa: E402
from others import MORE, OTHERS  # noqa: E402
from reduced import PRODUCTS, REDUCED  # noqa: E402
from workloads import WORKLOADS, Workload  # noqa: E402

Times, Clock = Mapping[str, float], Callable[[], float]
GPU_PEERS = ("PyTorch", "compile", "graphs", "JAX", "CuPy")
_ROUND_SECONDS, _SETTLE_SECONDS = 0.03, 0.15
_CPU_BATCHES = 30  # a short batch more often has all the cores to itself


class Target(NamedTuple):
    title: str
    ratio: float
    must: float
    aim: float


class WrongResult(Exception):
    pass


def outputs_of(workload: Workload, result: Any) -> list[np.ndarray]:
    return as_arrays(tuple(result[name] for name in workload.outputs) if isinstance(result, dict) else result)


def agree(workload: Workload, got: Sequence[np.ndarray], want: Sequence[np.ndarray]) -> bool:
    """A float may be off by a share of its own size plus that of a typical element."""
    if [array.shape for array in got] != [array.shape for array in want]:
        return False
    for ours_, theirs in zip(got, want):
        if theirs.dtype.kind == "f":
            ours_, theirs = ours_.astype(np.float32, copy=False), theirs.astype(np.float32, copy=False)
            typical = np.nan_to_num(abs(theirs), posinf=0).mean()
            same = np.isclose(ours_, theirs, workload.tolerance, workload.tolerance * typical)
        else:
            same = ours_ == theirs
        if np.size(same) - np.count_nonzero(same) > workload.outliers * np.size(same):
            return False
    return True


absent: list[str] = []  # the peers that failed or disagreed, each with the workload


class Race:
    """The contenders whose results agree with IKun's, of which there must be one."""

    def __init__(self, workload: Workload, contenders: Iterable[Contender]) -> None:
        self.calls: dict[Contender, Callable[[], Any]] = {}
        self.first_result: dict[str, float] = {}
        for contender in contenders:
            try:
                start = time.perf_counter()
                call = contender.prepare()
                contender.wait(result := call())
                self.first_result[contender.name] = time.perf_counter() - start
            except Exception as error:
                if contender.name == OURS:
                    raise
                note(f"{workload.name}: {contender.name} failed: {str(error).strip().splitlines()[:1]}")
                absent.append(f"{contender.name} on {workload.name}")
                continue
            if contender.name == OURS:
                self.outputs = outputs_of(workload, result)
            elif not agree(workload, self.outputs, outputs_of(workload, result)):
                note(f"{workload.name}: {contender.name} gives another result than {OURS}, and is left out")
                absent.append(f"{contender.name} on {workload.name}")
                continue
            self.calls[contender] = call
        if len(self.calls) < 2:
            raise WrongResult("no peer gives the same result")

    def times(
        self,
        rounds: int,
        pick: Callable[[list[float]], float],
        settle: float = 0,
        clock: Clock = time.perf_counter,
        batches: int = 1,
    ) -> Times:
        """The contenders take turns, so that a busy spell falls on all. `settle` lets spinning threads go to sleep."""
        found: dict[str, list[float]] = {contender.name: [] for contender in self.calls}
        for _ in range(rounds):
            for contender, call in self.calls.items():
                time.sleep(settle)
                once = _seconds(call, contender.wait, 1, clock)
                calls = min(int(_ROUND_SECONDS / batches / once) + 1, 1000)
                count = min(int(4 * _ROUND_SECONDS / once / calls), batches)
                found[contender.name] += [_seconds(call, contender.wait, calls, clock) for _ in range(count)] or [once]
        return {name: pick(each) for name, each in found.items()}


def _seconds(call: Callable[[], Any], wait: Callable[[Any], object], calls: int, clock: Clock) -> float:
    start = clock()
    for _ in range(calls - 1):
        call()
    wait(call())
    return max(clock() - start, 1e-9) / calls


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def row(name: str, cells: Iterable[float | str | None], digits: int = 0) -> None:
    texts = (f"{cell:,.{digits}f}" if isinstance(cell, float | int) else cell or "" for cell in cells)
    print(f"{name:<18}" + "".join(f"{text:>10}" for text in texts), flush=True)


def lead(times: Times, peers: Iterable[str]) -> float:
    """How many times faster IKun is than the best of `peers`."""
    return min((times[peer] for peer in peers if peer in times), default=np.nan) / times[OURS]


def mean_lead(results: Iterable[Times], peers: Sequence[str]) -> float:
    return float(np.exp(np.nanmean([np.log(lead(times, peers)) for times in results])))


def each(workloads: Iterable[Workload], measure: Callable[[Workload], Times], failed: list[str]) -> dict[str, Times]:
    """One workload's fault must not cost the figures of the others."""
    results = {}
    for workload in workloads:
        try:
            results[workload.name] = measure(workload)
        except Exception as error:
            note(f"{workload.name}: FAILED: {type(error).__name__}: {error}")
            failed.append(workload.name)
    return results


def checked_race(workload: Workload, sizes: Mapping[str, int], contenders: Callable[..., Iterable[Contender]]) -> Race:
    """At the small sizes, the interpreter is asked too."""
    arguments = workload.arguments(sizes)
    race = Race(workload, contenders(workload, arguments))
    if sizes is workload.small and not agree(
        workload, race.outputs, outputs_of(workload, ours(workload, arguments, "reference")())
    ):
        raise WrongResult("the interpreter gives another result")
    return race


def _cpu_times(workload: Workload, options: argparse.Namespace) -> Times:
    sizes = workload.small if options.small else workload.cpu
    race = checked_race(
        workload, sizes, beside_library if options.products else beside_torch if options.torch else on_cpu
    )
    clock = time.process_time if options.processor_time else time.perf_counter
    return race.times(options.rounds, min, 0 if options.processor_time else _SETTLE_SECONDS, clock, _CPU_BATCHES)


def peer_targets(workloads: Sequence[Workload], options: argparse.Namespace, failed: list[str]) -> Iterator[Target]:
    """Against one peer on the CPU."""
    peer = "library" if options.products else "compile"

    def measure(workload: Workload) -> Times:
        times = _cpu_times(workload, options)
        row(workload.name, [times[OURS] * 1e3, times[peer] * 1e3, f"{lead(times, [peer]):.2f}x"], 2)
        return times

    row("milliseconds", [OURS, peer, "lead"])
    leads = [lead(times, [peer]) for times in each(workloads, measure, failed).values()] or [np.nan]
    if options.products:
        yield Target("against OpenBLAS or PyTorch, the worst", min(leads), 0.9, 1)
        return
    yield Target("against torch.compile, median", statistics.median(leads), 1.3, 2)
    yield Target("against torch.compile, geometric mean", statistics.geometric_mean(leads), 1, 2)
    yield Target("against torch.compile, the worst", min(leads), 0.8, 1)


def cpu_targets(workloads: Sequence[Workload], options: argparse.Namespace, failed: list[str]) -> Iterator[Target]:
    def measure(workload: Workload) -> Times:
        times = _cpu_times(workload, options)
        cells = [times.get(name, np.nan) * (1e6 if options.small else 1e3) for name in (OURS, "NumPy", "Numba")]
        row(workload.name, [*cells, f"{lead(times, ['NumPy']):.1f}x", f"{lead(times, ['Numba']):.2f}x"], 1)
        return times

    row("microseconds" if options.small else "milliseconds", [OURS, "NumPy", "Numba", "vs NumPy", "vs Numba"])
    results = each([workload for workload in workloads if workload not in MORE], measure, failed).values()
    if hasattr(os, "getloadavg"):
        print(
            f"{os.cpu_count()} cores; the load over the last minute, this run's included, was {os.getloadavg()[0]:.1f}"
        )
    if not options.small:
        yield Target("against NumPy, geometric mean", mean_lead(results, ["NumPy"]), 3, 6)
        yield Target("against parallel Numba, geometric mean", mean_lead(results, ["Numba"]), 1, 2)
        yield Target(
            "against parallel Numba, the worst", min((lead(one, ["Numba"]) for one in results), default=0), 0.95, 1
        )


def cuda_targets(workloads: Sequence[Workload], options: argparse.Namespace, failed: list[str]) -> Iterator[Target]:
    contenders, starts = partial(on_cuda, rehearse=options.rehearse), []

    def measure(workload: Workload, large: bool) -> Times:
        race = checked_race(
            workload,
            workload.gpu if large and not options.rehearse else workload.small,
            partial(contenders, small=not large),
        )
        times, first = race.times(options.rounds, statistics.median), race.first_result
        cells = [times[name] * 1e6 if name in times else None for name in (OURS, *GPU_PEERS)]
        cold = [first[name] * 1e3 if name in first else None for name in (OURS, "compile")]
        row(
            workload.name,
            [*cells, f"{lead(times, GPU_PEERS):.2f}x", *([workload.bespoke] if large else cold)],
            0 if large else 1,
        )
        if not large and "compile" in first:
            starts.append(lead(first, ["compile"]))
        return times

    warm_up = Workload("warm_up", {"x": "f32[n]"}, {"out": "x + 1"}, *[{"n": 8}] * 3)
    checked_race(warm_up, warm_up.small, contenders)  # no workload should pay for imports and the driver's start
    print("Small sizes: microseconds for a call; then milliseconds to the first result, with empty caches.")
    row("", [OURS, *GPU_PEERS, "vs best", OURS, "compile"])
    small = each(workloads, partial(measure, large=False), failed)
    if not options.others:
        yield Target("small sizes, against the best peer, geometric mean", mean_lead(small.values(), GPU_PEERS), 1.5, 2)
        yield Target("first result, against torch.compile, median", statistics.median(starts or [np.nan]), 3, 5)
    if options.small:
        return
    print("\nLarge sizes: microseconds for a call. Bespoke CUDA was timed on an H100, and not in this run.")
    row("", [OURS, *GPU_PEERS, "vs best", "bespoke"])
    large = each(workloads, partial(measure, large=True), failed)
    if options.others:
        for name, times in large.items():
            yield Target(f"{name}, against torch.compile", lead(times, ["compile"]), 0.8, 1)
        return
    yield Target("large sizes, against the best peer, geometric mean", mean_lead(large.values(), GPU_PEERS), 1.6, 2)
    for name, times in large.items():
        yield Target(f"{name}, against its best peer", lead(times, GPU_PEERS), 0.75 if name == "matmul" else 0.9, 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--on", choices=["cpu", "cuda"], help="by default, each of them that is here")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed, or a peer did not run")
    parser.add_argument("--json", type=Path, metavar="PATH", help="write the targets and the failures there")
    parser.add_argument("--others", action="store_true", help="a second set, of kernels unlike the first twenty")
    parser.add_argument("--reduced", action="store_true", help="the sets of full_size.py, at sizes for the CPU")
    parser.add_argument("--products", action="store_true", help="products and attentions of several shapes")
    parser.add_argument("--torch", action="store_true", help="on the CPU, race torch.compile and not NumPy or Numba")
    parser.add_argument("--small", action="store_true", help="only the small sizes, which show the cost of a call")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine; pin the run to one core")
    parser.add_argument("--rehearse", action="store_true", help="try the CUDA half with no GPU; the times mean nothing")
    options = parser.parse_args()
    if options.check and options.rehearse:
        parser.error("a rehearsal's times mean nothing, so there is nothing to check")
    absent.clear()
    if options.reduced or options.products:
        options.on, options.torch = "cpu", True
    chosen = (
        PRODUCTS if options.products else REDUCED if options.reduced else OTHERS + MORE if options.others else WORKLOADS
    )
    workloads = [w for w in chosen if any(fnmatch(w.name, n) for n in options.names)]
    if not workloads:
        parser.error("no workload has such a name")
    from ikun.runtime import DEVICES

    devices = [options.on] if options.on else [name for name in ("cpu", "cuda") if not DEVICES[name].lacks()]
    if reason := DEVICES["cuda-sim" if options.rehearse else (devices or ["cpu"])[0]].lacks():
        parser.exit(1, f"{reason}\n")
    failed: list[str] = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as empty:
        caches = ("IKUN_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CUPY_CACHE_DIR")
        os.environ.update({name: os.path.join(empty, name) for name in caches}, XLA_PYTHON_CLIENT_PREALLOCATE="false")
        halves = {"cpu": peer_targets if options.torch else cpu_targets, "cuda": cuda_targets}
        targets = [target for device in devices for target in halves[device](workloads, options, failed)]
    print()
    for title, ratio, must, aim in targets:
        verdict = "meets the aim" if ratio >= aim else "holds" if ratio >= must else "MISSED"
        print(f"{title:<55}{ratio:6.2f}x   must {must}x, aim {aim}x: {verdict}")
    if failed:
        note(f"Failed: {', '.join(failed)}")
    if absent:
        note(f"Left out: {', '.join(absent)}")
    if options.check and not targets:
        note("These options have no target to check.")
    if options.json:
        rows = [target._asdict() | {"ratio": None if np.isnan(target.ratio) else target.ratio} for target in targets]
        options.json.write_text(json.dumps({"targets": rows, "failed": failed, "absent": absent}, indent=1), "utf-8")
    holds = targets and not absent and all(target.ratio >= target.must for target in targets)
    return int(bool(failed) or (options.check and not holds))


if __name__ == "__main__":
    sys.exit(main())
