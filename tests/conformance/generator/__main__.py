"""Checks many random graphs, each in a process of its own, and prints the smallest form of each new fault."""

import argparse
import faulthandler
import multiprocessing
import signal
import time
from collections import Counter
from random import Random
from typing import NamedTuple

from ikun.runtime import DEVICES
from tests.conformance.generator.check import COMPILED, Difference
from tests.conformance.generator.core import RULES
from tests.conformance.generator.example import Example


class Fault(NamedTuple):
    place: str
    kind: str
    report: str


def isolated(example, seconds, **options):
    """The counts of `check`, or a Fault. A crash or a hang costs one example."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def work():
        faulthandler.enable()
        faulthandler.register(signal.SIGVTALRM, all_threads=False, chain=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            sender.send(example.check(**options))
        except Difference as found:
            sender.send(Fault(found.place, found.kind, str(found)))

    process = context.Process(target=work)
    process.start()
    sender.close()
    try:
        return receiver.recv() if receiver.poll(30 * seconds) else Fault("", "too slow", "it waits for ever")
    except EOFError:
        process.join()
        return Fault(
            "", "too slow" if process.exitcode == -signal.SIGVTALRM else "crash", f"exit status {process.exitcode}"
        )
    finally:
        process.kill()
        process.join()


def smallest(example, fault, seconds, options):
    if fault.place in DEVICES and fault.place != "reference":
        options = options | {"devices": [fault.place], "passes": False}
    elif fault.place:
        options = options | {"run": False}

    def still_fails():
        nonlocal fault
        found = isolated(example, seconds, **options)
        if is_same := isinstance(found, Fault) and found.kind == fault.kind:
            fault = found
        return is_same

    example.shrink(still_fails)
    return fault


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", type=int, nargs="*", help="check just these")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--on", nargs="+", default=COMPILED, choices=[d for d in DEVICES if d != "reference"])
    parser.add_argument("--run-every", type=int, default=1, metavar="N", help="only emit the code of the others")
    parser.add_argument("--shrink", type=int, default=2, metavar="N", help="shrink the first N faults of each kind")
    parser.add_argument("--seconds", type=float, default=20, help="the most processor time for one graph")
    parser.add_argument("--real", action="store_true", help="real floats, held within an error bound against f64")
    parser.add_argument("--fixed", action="store_true", help="compile for the sizes of one trial")
    rules = [make.__name__ for _, _, make in RULES]
    parser.add_argument("--favour", nargs="+", default=(), choices=rules, metavar="RULE", help=", ".join(rules))
    given = parser.parse_args()
    counts, faults, start = Counter(), Counter(), time.monotonic()
    Example(Random(0)).check(devices=given.on, run=False)  # so that every child finds the compiler imported
    for seed in given.seeds or range(given.first, given.first + given.count):
        try:
            example = Example(Random(seed), given.favour, given.real)
        except RecursionError:  # favoured rules may go on calling one another
            continue
        options = {"devices": given.on, "run": seed % given.run_every == 0, "fixed": seed if given.fixed else None}
        found = isolated(example, given.seconds, **options)
        counts["graphs"] += 1
        if isinstance(found, Fault):
            faults[found.kind] += 1
            print(f"seed {seed}: {found.place}: {found.kind}", flush=True)
            if faults[found.kind] <= given.shrink and found.kind != "too slow":
                print(f"{smallest(example, found, given.seconds, options).report}\n{example}\n", flush=True)
        else:
            counts += found
        if counts["graphs"] % 100 == 0:
            print(f"{time.monotonic() - start:.0f} s: {dict(counts)}; {faults.total()} faults", flush=True)
    print(f"In all, {time.monotonic() - start:.0f} s: {dict(counts)}; faults: {dict(faults)}")
    return int(bool(faults))


if __name__ == "__main__":
    raise SystemExit(main())
