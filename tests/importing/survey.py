"""Imports each case of `layers.py` alone, compares it with PyTorch, and compiles it for CUDA and Metal.

python -m tests.importing.survey [--on DEVICE] [--forward] [--show] [NAME...]
"""

import argparse
import sys
import time

import ikun
from tests.importing import layers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--on", default="reference")
    parser.add_argument("--forward", action="store_true", help="leave the gradients out")
    parser.add_argument("--show", action="store_true", help="print each graph's types and formulas")
    options = parser.parse_args()
    cases, failed = layers.cases(), 0
    for name in options.names or cases:
        (code, *inputs), start = cases[name], time.process_time()
        try:
            graphs = layers.check(code, layers.examples(inputs), options.on, not options.forward)
            for graph in filter(None, graphs):
                ikun.compile(graph, "cuda"), ikun.compile(graph, "metal")
        except Exception as error:
            failed += 1
            print(f"{name}: FAILED {type(error).__name__}: {str(error).strip()[:400]}", flush=True)
            continue
        print(f"{name}: ok, {time.process_time() - start:.1f} s of CPU", flush=True)
        for node in graphs[0].nodes() if options.show else ():
            if text := node.data.get("text") or node.data.get("type"):
                print(f"    {node.id}: " + text.replace("\n", "; "))
    print(f"{len(options.names or cases) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
