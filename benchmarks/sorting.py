"""`sort`, `argsort` and `top_k` on the cpu device, beside NumPy. Every result is checked before it is timed.

    python benchmarks/sorting.py                                  all cores, by the clock
    taskset -c 0 python benchmarks/sorting.py --processor-time    one core, on a busy machine

NumPy's sorts are its stable ones. Its top-k is `argpartition`, and then a sort of the k that are kept.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import source_tree

source_tree.use()

import numpy as np  # noqa: E402
from contenders import OURS, Contender, ours  # noqa: E402
from kernels import Race, lead, row  # noqa: E402
from workloads import Workload  # noqa: E402

SHAPES = ((1, 2_000_000), (500, 4096), (8000, 256), (30_000, 64), (250_000, 8))
SCALARS = ("f32", "i32", "f64")
TOP_K_SHAPES = (
    (32, 128_000, 50),
    (500, 4096, 8),
    (30_000, 64, 2),
    (8000, 256, 8),
    (1, 2_000_000, 64),
    (32, 50_000, 1000),
)


def numpy_top_k(x: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    kept = np.argpartition(x, -k)[:, -k:]
    values = np.take_along_axis(x, kept, -1)
    order = np.argsort(-values, kind="stable")
    return np.take_along_axis(values, order, -1), np.take_along_axis(kept, order, -1)


def cases() -> Iterator[tuple[Workload, Callable[[np.ndarray], Any], float]]:
    """Each with NumPy's form, and how many times as fast as that it must be."""

    def workload(name: str, scalar: str, rows: int, length: int, **outputs: str) -> Workload:
        sizes, inputs = {"r": rows, "c": length}, {"x": f"{scalar}[r, c]"}
        # NumPy's top-k may order equal values either way.
        return Workload(f"{name} {scalar} {rows}x{length}", inputs, outputs, sizes, sizes, sizes, outliers=1e-3)

    for function in np.sort, np.argsort:
        for scalar in SCALARS:
            for shape in SHAPES:
                name = function.__name__
                yield workload(name, scalar, *shape, out=f"{name}(x)"), partial(function, kind="stable"), 1
    for *shape, k in TOP_K_SHAPES:
        outputs = {"values": f"top_k(x, {k})[0]", "indices": f"top_k(x, {k})[1]"}
        yield workload(f"top {k}", "f32", *shape, **outputs), partial(numpy_top_k, k=k), 2


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefix", nargs="?", default="", help="only the rows whose names start so")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine; pin the run to one core")
    options, missed = parser.parse_args(), 0
    row(f"{'milliseconds':<28}", [OURS, "NumPy", "lead", "must"])
    for workload, peer, must in cases():
        if not workload.name.startswith(options.prefix):
            continue
        x = workload.arguments(workload.cpu)["x"]
        if x.dtype.kind == "i":  # all four bytes differ, so that no pass of a radix sort is skipped
            x = np.random.default_rng(0).integers(-(2**31), 2**31, x.shape, x.dtype)
        contenders = (
            Contender(OURS, partial(ours, workload, {"x": x}, "cpu")),
            Contender("NumPy", partial(partial, peer, x)),
        )
        times = Race(workload, contenders).times(
            3, min, 0, time.process_time if options.processor_time else time.perf_counter
        )
        ratio = lead(times, ["NumPy"])
        row(
            f"{workload.name:<28}",
            [times[OURS] * 1e3, times["NumPy"] * 1e3, f"{ratio:.1f}x", f"{must}x", "MISSED" if ratio < must else ""],
            1,
        )
        missed += ratio < must
    return int(options.check and missed > 0)


if __name__ == "__main__":
    sys.exit(main())
