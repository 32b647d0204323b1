"""Compares the profiler's estimates with the times that were measured on an H100 for measured/ceilings.cu.

python benchmarks/calibration.py          each variant, and the table of docs/profiler.md
python benchmarks/calibration.py --fit    the same, with constants that are fitted anew on the FITTING families alone
"""

import argparse
import json
import re
import struct
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ikun.runtime import nvrtc
from ikun.runtime.profile.sass import disassemble
from ikun.runtime.profile.steps import Buffer, Fill, Launch
from ikun.runtime.profile.timing import h100
from ikun.runtime.profile.timing.bounds import time_of
from ikun.runtime.profile.timing.counts import Counts

MEASURED = Path(__file__).with_name("measured")
TIMES = {
    family: {label: time for label, (time, _) in rows.items() if label != "copy"}
    for family, rows in json.loads((MEASURED / "ceilings.json").read_text()).items()
}
FITTING = "saxpy dot softmax column_sum cumsum histogram blur mandelbrot nbody particles".split()
HELD_OUT = [family for family in TIMES if family not in FITTING]
FIRST_GUESSES = h100.Fitted(3.1e6, 650, 0.12, 1.2, 1.1, 400, 20, 0.0004, 4e-6)
N = 1 << 26

Argument = Buffer | float


def counted(name: str, knobs: dict[str, int], grid: Sequence[int], *arguments: Argument) -> Counts:
    defines = "\n".join(f"#define {key} {value}" for key, value in knobs.items())
    source = (MEASURED / "ceilings.cu").read_text().replace("//KNOBS", defines)
    source = source.replace(f"K {name}(", f"__global__ __launch_bounds__(T) void {name}(")  # the others stay templates
    # The times were taken through CuPy, which adds -ftz=true.
    (function,) = disassemble(nvrtc.cubin(source, h100.ARCHITECTURE, options=["-ftz=true"])).values()
    packed = [
        a if isinstance(a, Buffer) else (struct.pack("<f" if type(a) is float else "<i", a), 4) for a in arguments
    ]
    return Counts(function, Launch(name, (*grid, 1, 1)[:3], (knobs.get("T", 256), 1, 1), packed))


def normal(count: int, dtype: str = "f4") -> Buffer:
    return Buffer(count, dtype, lambda some: np.random.default_rng(some).standard_normal(some))


def uniform(count: int, dtype: str = "f4", top: int = 1) -> Buffer:
    return Buffer(count, dtype, lambda some: np.random.default_rng(some).uniform(0, top, some))


def out(count: int, dtype: str = "f4") -> Buffer:
    return Buffer(count, dtype)


def arguments_of(family: str, name: str, blocks: int) -> tuple[Argument, ...]:
    scan = out(N), out(2 * blocks, "u8"), out(1)
    re, im = (Buffer(4096, "f4", lambda _, ends=ends: np.linspace(*ends, 4096)) for ends in ((-2, 1), (-1.5, 1.5)))
    return {
        "saxpy": (2.5, normal(N), normal(N), out(N), N),
        "bias_gelu": (normal(N, "f2"), normal(4096, "f2"), out(N, "f2"), N // 8, 512),
        "dot": (normal(N), normal(N), out(9000), out(1), out(1), N),
        "softmax": (normal(N), out(N), 4096 if name == "softmax_reread" else 1024),
        "softmax_narrow": (normal(48 << 20), out(48 << 20), 12),
        "add_rmsnorm": (normal(N, "f2"), normal(N, "f2"), normal(4096, "f2"), out(N, "f2"), out(N, "f2"), 512),
        "cumsum": (uniform(N), *scan),
        "recurrence": (uniform(N), normal(N), *scan),
        "keep_positive": (normal(N), *scan, out(1)),
        "histogram": (uniform(4 * N, "u1", 256), out(256), 4 * N if name == "histogram_global" else N // 4),
        "blur": (normal(N), out(N), 8192, 8192),
        "transpose": (normal(N), out(N), 8192, 8192),
        "mandelbrot": (re, im, out(N // 4), 4096, 256),
        "nbody": (*(normal(32768) for _ in range(4)), out(3 * 32768), 32768),
        "udot_scores": (uniform(4 * N, "u1", 256), uniform(512, "u1", 256), out(1 << 19), 32),
        "particles": (normal(6 << 24), out(6 << 24), 0.01),
        "nearest_centre": (normal(8 << 22), normal(8 * 64), out(1 << 22), 64),
        "matmul": (normal(N // 4), normal(N // 4), out(N // 4), 4096),
    }[family]


def steps_of(family: str, label: str) -> list[Counts | Fill]:
    """What was timed, rebuilt from its label."""
    numbers = [int(number) for number in re.findall(r"=(\d+)", label)]
    if family == "column_sum":
        (slices,), part = numbers, out(numbers[0] * 1024)
        first = counted(family, {}, (8, slices), normal(N), part, 65536, 256)
        return [first, counted(family, {}, (8, 1), part, out(1024), slices, 256)]
    if family == "heat":
        rounds, rows = numbers
        grid = [-(-4096 // (128 - (rounds + 3) // 4 * 8)), -(-4096 // (4 * rows))]
        knobs = {"T": 128, "U": rows, "STEPS": rounds}
        return [counted(family, knobs, grid, normal(N // 4), out(N // 4), 4096, 4096)] * (20 // rounds)
    if label == "reduce then scan":  # the scan of the 16,384 totals between the two counts as a small copy
        grid = [N // 4096]
        first, second = (
            counted(family, {"U": 4, "MODE": m}, grid, *arguments_of(family, family, *grid)) for m in (1, 2)
        )
        return [first, Fill("scan the totals", N // 512), second]
    name, settings, extents = re.split(r" \{|\} grid=", label)
    knobs = {key: int(value) for key, value in re.findall(r"(\w+): (\d+)", settings)}
    grid = [int(number) for number in re.findall(r"\d+", extents)]
    zeroed = [Fill("zero", 16 * grid[0])] * (family in ("cumsum", "recurrence", "keep_positive"))
    zeroed += [Fill("zero", 1024)] * (family == "histogram")
    return [*zeroed, counted(name, knobs, grid, *arguments_of(family, name, grid[0]))]


def estimate(steps: Sequence[Counts | Fill], fitted: h100.Fitted) -> float:
    distinct = {id(step): step for step in steps}.values()
    return sum(time_of(step, fitted).microseconds * steps.count(step) for step in distinct)


def fit() -> h100.Fitted:
    """Damped least squares on the logarithms, with each family weighted alike and a weak pull to the first guesses."""
    steps = cache(steps_of)

    def constants(x: np.ndarray) -> h100.Fitted:
        return h100.Fitted(*(float(f"{value:.4g}") for value in np.exp(x) * FIRST_GUESSES))

    def errors(x: np.ndarray) -> np.ndarray:
        misses = [
            np.log(estimate(steps(family, label), constants(x)) / time) / len(TIMES[family]) ** 0.5
            for family in FITTING
            for label, time in TIMES[family].items()
        ]
        return np.array([*misses, *0.03 * x])

    x = np.zeros(len(FIRST_GUESSES))
    for _ in range(3):
        here = errors(x)
        slopes = np.array([(errors(x + 0.1 * axis) - here) / 0.1 for axis in np.eye(len(x))]).T
        step = -np.linalg.lstsq(slopes, here)[0].clip(-0.7, 0.7)
        x = min((x + share * step for share in (0, 0.4, 1)), key=lambda trial: np.sum(errors(trial) ** 2))
    return constants(x)


class Variant(NamedTuple):
    family: str
    measured: float
    estimated: float
    dram_alone: float


def summarise(title: str, ratios: Sequence[float]) -> None:
    off = np.maximum(ratios, 1 / np.array(ratios))
    figures = f"median {np.median(off):.2f}, 90th percentile {np.percentile(off, 90):.2f}, worst {off.max():.2f}"
    print(f"{title:54} {len(off):3} variants: {figures}")


def validate(title: str, families: Sequence[str], fitted: h100.Fitted) -> None:
    print(f"\n{title:64} measured estimated ratio")
    rows = []
    for family in families:
        for label, measured in TIMES[family].items():
            steps = steps_of(family, label)
            moved = sum(step.total("dram bytes") for step in steps if isinstance(step, Counts))
            dram_alone = moved / fitted.dram_bytes_per_us + h100.LAUNCH_US * len(steps)
            rows.append(row := Variant(family, measured, estimate(steps, fitted), dram_alone))
            name = label if "{" in label else f"{family} {label}"
            print(f"{name:64} {measured:8.1f} {row.estimated:9.1f} {row.estimated / measured:5.2f}", flush=True)
    hard = [row for row in rows if row.measured > 1.25 * row.dram_alone]
    summarise(f"{title}, all", [row.estimated / row.measured for row in rows])
    summarise("  those measured over 1.25 times their DRAM time", [row.estimated / row.measured for row in hard])
    summarise("  the same, if DRAM time were the whole model", [row.dram_alone / row.measured for row in hard])
    pairs = [(a, b) for a in rows for b in rows if a.family == b.family and a.measured > 1.1 * b.measured]
    right = sum(a.estimated > b.estimated for a, b in pairs)
    print(f"  pairs in a family that differ by over 10%: {right} of {len(pairs)} are put in the right order")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--fit", action="store_true")
    print(chosen := fit() if parser.parse_args().fit else h100.FITTED)
    validate("Fitted on", FITTING, chosen)
    validate("Held out", HELD_OUT, chosen)
