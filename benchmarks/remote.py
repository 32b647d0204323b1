"""What the link to another machine costs: `python benchmarks/remote.py ssh://host/cuda`."""

import argparse
import statistics
import subprocess
from collections.abc import Callable
from time import perf_counter

import numpy as np

import ikun
from ikun.model.document.graph import Graph, Node
from ikun.runtime.devices import device_named

LARGE = 1 << 25  # elements


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    times = []
    for _ in range(repeats):
        start = perf_counter()
        work()
        times.append(perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("on", help="ssh://[user@]host[:port]/device")
    device = device_named(parser.parse_args().on)
    if not device.address:
        parser.error("the device must be on another machine")
    nodes = [
        Node("x", "Symbol", {"name": "x", "type": "f32[n]"}),
        Node("f", "Formula", {"text": "x + 1"}, {"x": "x"}),
        Node("y", "Export", {"name": "y"}, {"body": "f"}),
    ]
    print(f"connecting             {seconds(device.lacks):8.2f} s")
    kernel = ikun.build(Graph(nodes), on=device.name)
    print(f"a build, once cached   {1e3 * seconds(lambda: ikun.build(Graph(nodes), on=device.name), 5):8.2f} ms")
    small, large = np.ones(1000, np.float32), np.random.default_rng(0).random(LARGE, np.float32)
    print(f"a call of 4 kB         {1e3 * seconds(lambda: kernel(x=small), 500):8.2f} ms")
    print(f"a call of 134 MB       {2e-6 * large.nbytes / seconds(lambda: kernel(x=large), 3):8.0f} MB/s")
    sink = ["ssh", *device.address.command("import os; os.execvp('dd', ['dd', 'of=/dev/null', 'bs=1048576'])")]
    empty, full = (
        seconds(lambda data=data: subprocess.run(sink, input=data, capture_output=True, check=True), 3)  # type: ignore[misc]
        for data in (b"", large.tobytes())
    )
    print(f"ssh alone, into dd     {1e-6 * large.nbytes / (full - empty):8.0f} MB/s")


if __name__ == "__main__":
    main()
