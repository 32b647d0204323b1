"""The process that touches the device. It answers each line of JSON with one, and ends when its input does."""

import faulthandler
import fnmatch
import json
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from importlib import metadata
from typing import Any

from ikun.model.errors import GraphError, RunError
from ikun.runtime.devices import DEVICES, best_device, device_named, probe
from ikun.runtime.doctor import checks
from ikun.runtime.doctor.cases import CASES, TIMED


def describe(on: str | None, patterns: Sequence[str]) -> dict[str, Any]:
    for pattern in patterns:
        if not fnmatch.filter(CASES, pattern):
            return {"refusal": f"There is no case {pattern!r}. The cases are {', '.join(CASES)}."}
    names = [name for name in CASES if not patterns or any(fnmatch.fnmatch(name, each) for each in patterns)]
    # A GPU that cannot be used is what its owner needs to hear about, rather than that the CPU is well.
    device = device_named(on) if on else DEVICES["cuda"] if probe.has_nvidia_gpu() else best_device()
    missing = device.lacks()
    versions = {"IKun Studio": _own_version()} | ({} if missing and device.address else device.versions())
    if missing:
        return {"device": device.name, "versions": versions, "missing": missing}
    gpu = DEVICES["metal" if sys.platform == "darwin" else "cuda"]
    notes = [] if on or device is gpu else [f"No GPU was checked, since {gpu.name} cannot be used: {gpu.lacks()}"]
    timed = {name: sizes for name, sizes in TIMED.items() if name in names and device.is_fast}
    return {"device": device.name, "versions": versions, "notes": notes, "cases": names, "timed": timed}


def _own_version() -> str:
    return next((each.version for each in metadata.distributions(name="ikun-studio")), "not installed")


def check(on: str, case: str) -> dict[str, Any]:
    return {"entry_points": checks.check(CASES[case], device_named(on))}


def time(on: str, case: str) -> dict[str, Any]:
    rate, copy = checks.rates(CASES[case], TIMED[case], device_named(on))
    return {"bytes_per_second": rate, "copy_bytes_per_second": copy}


JOBS: dict[str, Callable[..., dict[str, Any]]] = {"describe": describe, "check": check, "time": time}


def serve() -> None:
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is for the parent, which then ends this
    # Drivers and compilers may print, or read: they get neither end of the conversation.
    asked, answered = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests = queue.SimpleQueue[str]()

    def listen() -> None:
        for line in asked:
            requests.put(line)
        os._exit(0)  # even from under a kernel that never ends

    threading.Thread(target=listen, daemon=True).start()
    while True:
        job, *arguments = json.loads(requests.get())
        try:
            answer = JOBS[job](*arguments)
        except (checks.WrongAnswer, GraphError, RunError) as error:
            answer = {"failure": str(error)}
        except Exception:
            answer = {"failure": traceback.format_exc(-4).rstrip()}
        print(json.dumps(answer), file=answered, flush=True)


if __name__ == "__main__":
    serve()
