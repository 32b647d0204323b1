"""The doctor's jobs, in the process that touches the device."""

import fnmatch
import sys
from collections.abc import Sequence

from ikun.runtime.devices import DEVICES, best_device, device_named, probe
from ikun.runtime.doctor import checks
from ikun.runtime.doctor.cases import CASES, TIMED
from ikun.runtime.doctor.child import Answer, serve


def describe(on: str | None, patterns: Sequence[str]) -> Answer:
    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            return {"refusal": f"There is no case {pattern!r}. The cases are {', '.join(CASES)}."}
    names = [name for name in CASES if not patterns or any(fnmatch.fnmatch(name, each) for each in patterns)]
    # A GPU that cannot be used is what its owner needs to hear about, rather than that the CPU is well.
    device = device_named(on) if on else DEVICES["cuda"] if probe.has_nvidia_gpu() else best_device()
    missing = device.lacks()
    versions = {"IKun Studio": probe.version_of("ikun-studio")} | (
        {} if missing and device.address else device.versions()
    )
    if missing:
        return {"device": device.name, "versions": versions, "missing": missing}
    gpu = DEVICES["metal" if sys.platform == "darwin" else "cuda"]
    notes = [] if on or device is gpu else [f"No GPU was checked, since {gpu.name} cannot be used: {gpu.lacks()}"]
    timed = {name: sizes for name, sizes in TIMED.items() if name in names and device.is_fast}
    return {"device": device.name, "versions": versions, "notes": notes, "cases": names, "timed": timed}


def check(on: str, case: str) -> Answer:
    try:
        return {"entry_points": checks.check(CASES[case], device_named(on))}
    except checks.CannotRun as reason:
        return {"not_run": str(reason)}


def time(on: str, case: str) -> Answer:
    rate, copy = checks.rates(CASES[case], TIMED[case], device_named(on))
    return {"bytes_per_second": rate, "copy_bytes_per_second": copy}


def main() -> None:
    serve({"describe": describe, "check": check, "time": time})


if __name__ == "__main__":
    main()
