"""The long form of `ikun doctor`, for a machine with a GPU. It runs from a checkout with nothing installed.

    python benchmarks/acceptance.py                     every part, in twenty minutes at most
    python benchmarks/acceptance.py --part sanitizer    one part, in under eight

It goes on after a failure, and writes its JSON after each check. What cannot run here, or finds no time, is reported
as not run. The exit status is 0 if all passed, 1 if a check failed, and 3 if none failed but some were not run.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import source_tree

source_tree.use()

from ikun.model.document.file import write_atomically  # noqa: E402
from ikun.runtime import DEVICES  # noqa: E402
from ikun.runtime.doctor.child import Answer, Child, Stopped  # noqa: E402
from ikun.runtime.doctor.examine import PATIENCE, examine  # noqa: E402

HERE = Path(__file__).resolve().parent
JOBS = [sys.executable, str(HERE / "acceptance_jobs.py")]
PART_SECONDS, ALL_SECONDS = 460, 1180
OUT_OF_TIME = "there was no time left"

BUNDLES = {"cuda": ("torch", "cupy", "cmake"), "metal": ("torch", "mlx")}
BUNDLED_EXAMPLES = ("softmax", "dot", "keep_positive", "heat", "particles")
SANITIZER_TOOLS = ("memcheck", "racecheck", "synccheck")

Check = Callable[[Child], Answer]  # no "failure" and no "not_run" in the answer is a pass


class Part:
    """Runs checks until its time is up, and keeps their answers."""

    def __init__(self, options: argparse.Namespace, seconds: float, changed: Callable[[], None]) -> None:
        self.options, self.on, self.stop = options, options.on, threading.Event()
        self.answers: dict[str, Answer] = {}
        self.details: dict[str, Any] = {}
        self._changed, self._start, self._end = changed, time.monotonic(), None
        self._timer = threading.Timer(seconds, self.stop.set)
        self._timer.start()

    def close(self) -> None:
        self._timer.cancel()
        self.stop.set()
        self._end = time.monotonic()

    def expect(self, names: Iterable[str]) -> None:
        """So that the JSON is true whenever the run is cut off."""
        self.answers |= {name: {"not_run": OUT_OF_TIME} for name in names if name not in self.answers}

    def record(self, name: str, answer: Answer) -> None:
        if answer.get("failure") and answer != self.answers.get(name):
            print(f"  FAILED {name}: {answer['failure']}", flush=True)
        self.answers[name] = answer
        self._changed()

    def run(self, checks: dict[str, Check], jobs: int) -> None:
        self.expect(checks)
        pending = iter(checks.items())

        def work() -> None:
            with contextlib.closing(Child(JOBS, self.stop)) as child, contextlib.suppress(Stopped):
                for name, check in pending:
                    self.record(name, check(child))

        with ThreadPoolExecutor(jobs) as pool:
            try:
                for worker in [pool.submit(work) for _ in range(jobs)]:
                    worker.result()
            except BaseException:
                self.stop.set()
                raise

    def run_jobs(self, job: str, *arguments: object, names: Sequence[object] = (), jobs: int) -> None:
        """Each of `names` through a job of acceptance_jobs.py, which lists them if none is given."""
        if not names:
            with contextlib.closing(Child(JOBS, self.stop)) as child:
                listed = child.ask(["names", job], PATIENCE)
            if "failure" in listed:
                self.record("listing the cases", listed)
                return
            names = listed["names"]
        requests = {str(name): [job, self.on, name, *arguments] for name in names[: self.options.most]}
        self.run({name: partial(Child.ask, request=one, patience=PATIENCE) for name, one in requests.items()}, jobs)

    def command(self, *words: object, **options: Any) -> Answer:
        """Runs a program, and at the end of the part's time ends it with all that it has started."""
        with tempfile.TemporaryFile() as log:
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(list(map(str, words)), start_new_session=True, **streams, **options)
            while process.poll() is None and not self.stop.wait(0.1):
                pass
            if is_cut_off := process.poll() is None:
                process.kill() if os.name == "nt" else os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            log.seek(0)
            output = log.read().decode(errors="replace")[-20_000:]
        if is_cut_off:
            return {"not_run": OUT_OF_TIME, "output": output}
        failure = "\n".join([f"status {process.returncode}", *output.splitlines()[-12:]])
        return {"output": output} | ({"failure": failure} if process.returncode else {})

    def summary(self) -> dict[str, Any]:
        answers = dict(self.answers)
        counts = Counter(
            "failed" if each.get("failure") else "not run" if each.get("not_run") else "passed"
            for each in answers.values()
        )
        status = "failed" if counts["failed"] else "not run" if not counts["passed"] else "passed"
        status = "partly run" if status == "passed" and counts["not run"] else status
        seconds = round((self._end or time.monotonic()) - self._start, 1)
        return {"status": status, "seconds": seconds, "counts": dict(counts), "checks": answers, **self.details}


def doctor(part: Part) -> None:
    def take(report: Any, _: str = "") -> None:
        part.details |= {"versions": report.versions, "speeds": list(map(asdict, report.speeds))}
        part.expect([*report.cases, *(f"timing {name}" for name in report.timed)])
        for result in report.results:
            part.record(result.case, asdict(result))
        for speed in report.speeds:
            part.record(f"timing {speed.case}", {"failure": speed.failure})

    from ikun.runtime.doctor.cases import CASES

    report = examine(part.on, list(CASES)[: part.options.most], take, part.stop)
    take(report)
    if report.missing:
        part.record("device", {"failure": report.missing})


def conformance(part: Part) -> None:
    part.run_jobs("conformance", jobs=part.options.jobs)


def sanitizer(part: Part) -> None:
    places = [os.environ.get("PATH", ""), f"{os.environ.get('CUDA_HOME', '/usr/local/cuda')}/bin"]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(places))

    def check(tool: str, _: Child) -> Answer:
        if part.on != "cuda" or not program:
            return {"not_run": "it needs the cuda device and compute-sanitizer"}
        # The bindings ask the driver for functions that it may not have, and a call that matters is checked anyway.
        quiet = ["--report-api-errors", "no"] if tool == "memcheck" else []
        answer = part.command(program, "--tool", tool, *quiet, "--error-exitcode", 9, *JOBS, part.on)
        if "Device not supported" in answer["output"]:
            return {"not_run": "compute-sanitizer does not support this device"}
        if answer.keys() == {"output"} and "SUMMARY: 0 " not in answer["output"]:
            return answer | {"failure": f"it did not say that it found nothing:\n{answer['output'][-1000:]}"}
        return answer

    part.run({tool: partial(check, tool) for tool in SANITIZER_TOOLS}, part.options.jobs)


def large(part: Part) -> None:
    elements = part.options.elements
    if elements >= 1 << 31 and not DEVICES[part.on].is_fast:
        part.record("large", {"not_run": "a simulator is too slow: rehearse with --elements"})
        return
    part.details["elements"] = elements
    part.run_jobs("large", elements, jobs=1)  # each takes up to 10 GB of the host's memory


def bundles(part: Part) -> None:
    def check(kind: str, example: str, child: Child) -> Answer:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            if answer := child.ask(["export", example, kind, folder], PATIENCE):
                return answer
            if kind == "cmake":
                is_here = shutil.which("nvcc") and shutil.which("cmake")
                build, test = (
                    "cmake --build build --config Release",
                    "ctest -C Release --test-dir build --no-tests=error -V",
                )
                steps = [line.split() for line in ("cmake -B build", build, test)]
            else:
                is_here, steps = importlib.util.find_spec(kind), [[sys.executable, f"test_{example}_{kind}.py"]]
            if part.on not in BUNDLES or not is_here:
                return {"not_run": f"its self-test needs a GPU and {'nvcc with CMake' if kind == 'cmake' else kind}"}
            Path(folder, "ikun.py").write_text("raise ImportError('a bundle must need nothing of ours')")
            for step in steps:
                if (answer := part.command(*step, cwd=folder)).keys() != {"output"}:
                    return answer
            return {}

    kinds = BUNDLES.get(DEVICES[part.on].target, BUNDLES["cuda"])
    pairs = [(kind, example) for example in BUNDLED_EXAMPLES for kind in kinds][: part.options.most]
    part.run({" ".join(pair): partial(check, *pair) for pair in pairs}, part.options.jobs)


def random(part: Part) -> None:
    part.run_jobs("random", names=range(part.options.graphs), jobs=part.options.jobs)


def benchmarks(part: Part) -> None:
    def check(_: Child) -> Answer:
        if part.on not in ("cuda", "cpu"):
            return {"not_run": "the peers run only on cuda and cpu"}
        from workloads import WORKLOADS

        with tempfile.TemporaryDirectory() as folder:
            figures, names = Path(folder, "figures.json"), [each.name for each in WORKLOADS[: part.options.most]]
            answer = part.command(
                sys.executable, HERE / "kernels.py", "--on", part.on, "--check", "--json", figures, *names
            )
            found = json.loads(figures.read_bytes()) if figures.exists() else {}
        if found.get("absent") and not found["failed"]:
            return found | {"output": answer["output"], "not_run": f"peers are missing: {', '.join(found['absent'])}"}
        return answer | found

    part.run({"kernels.py": check}, 1)


# Most telling first, each with the seconds that are kept for it while earlier ones run.
PARTS = {doctor: 120, conformance: 140, sanitizer: 120, large: 140, bundles: 90, random: 110, benchmarks: PART_SECONDS}


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    devices, names = [name for name, device in DEVICES.items() if device.target], [part.__name__ for part in PARTS]
    parser.add_argument("--on", choices=devices, default="metal" if sys.platform == "darwin" else "cuda")
    parser.add_argument("--part", choices=names, action="append", help="may be repeated; by default, all")
    parser.add_argument("--json", type=Path, default=Path("acceptance.json"), metavar="PATH")
    parser.add_argument("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="1 for a GPU in exclusive mode")
    parser.add_argument("--graphs", type=int, default=300, help="how many random graphs")
    rehearsal = parser.add_argument_group("for a rehearsal; the JSON records these")
    rehearsal.add_argument("--most", type=int, metavar="N", help="only the first N checks of each part")
    rehearsal.add_argument("--elements", type=int, default=1 << 31, help="of the large arrays")
    rehearsal.add_argument("--seconds", type=float, default=PART_SECONDS, help="the most for a part")
    options = parser.parse_args()
    if min(options.jobs, options.graphs, options.elements, 1 if options.most is None else options.most) < 1:
        parser.error("counts must be 1 or more")
    options.part = [name for name in names if name in (options.part or names)]
    return options


def main() -> int:
    options, start, lock = parse_options(), time.monotonic(), threading.Lock()
    chosen, parts = [each for each in PARTS if each.__name__ in options.part], dict[str, Part]()

    def summaries() -> dict[str, Any]:
        return {name: parts[name].summary() if name in parts else {"status": "not run"} for name in options.part}

    def save() -> None:
        with lock:
            found = summaries()
            passed = all(each["status"] == "passed" for each in found.values())
            record = {"passed": passed, "options": vars(options), "parts": found}
            write_atomically(options.json, json.dumps(record, indent=1, default=str).encode())

    try:
        save()
    except OSError as error:
        sys.exit(f"cannot write {options.json}: {error.strerror or error}")
    if reason := DEVICES[options.on].lacks():
        sys.exit(f"Nothing was run, since {options.on} cannot be used: {reason}")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache, contextlib.suppress(KeyboardInterrupt):
        os.environ["IKUN_CACHE"] = cache
        for place, run in enumerate(chosen):
            left = ALL_SECONDS - (time.monotonic() - start) - sum(PARTS[later] for later in chosen[place + 1 :])
            print(f"{run.__name__}...", flush=True)
            part = parts[run.__name__] = Part(options, min(left, options.seconds), save)
            with contextlib.closing(part), contextlib.suppress(Stopped):
                try:
                    run(part)
                except (OSError, ImportError, ValueError) as error:
                    part.record(run.__name__, {"failure": repr(error)})
            found = part.summary()
            counts = ", ".join(f"{count} {status}" for status, count in found["counts"].items())
            print(f"  {found['status'].upper()} after {found['seconds']:.0f} s: {counts or OUT_OF_TIME}")
            for why, count in Counter(filter(None, (each.get("not_run") for each in part.answers.values()))).items():
                print(f"  {count} not run: {why}")
            save()
    save()
    print(f"The details are in {options.json}.")
    statuses = {each["status"] for each in summaries().values()}
    return 1 if "failed" in statuses else 0 if statuses == {"passed"} else 3


if __name__ == "__main__":
    sys.exit(main())
