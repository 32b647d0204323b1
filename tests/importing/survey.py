"""Imports each case of `layers.py` alone, compares it with PyTorch, and compiles it for CUDA and Metal.

python -m tests.importing.survey [--on DEVICE] [--dtype NAME] [--forward] [--show] [NAME...]
"""

import argparse
import copy
import sys
import time

import torch

import ikun
from ikun.model.importing.recording import output_names
from ikun.model.samples.recipes import inputs_of
from tests.importing import layers


def check_other_sizes(code, args, graph, on):
    """At other sizes the graph agrees with PyTorch, or stops. Gives the sizes at which it stops."""
    _, tensors = ikun.from_torch(code, args)
    kernel, given, stops = ikun.build(graph, on=on), list(inputs_of(graph).values()), []
    given = sorted(given, key=lambda each: graph[each.node].data["order"])[: len(args)]
    for change in (lambda n: 1, lambda n: n + 1, lambda n: 2 * n) if "samples" in graph.data else ():
        sizes = {name: change(n) for name, n in graph.data["samples"]["sizes"].items()}
        shapes = [[sizes.get(size, size) for size in each.type.sizes] for each in given]
        others = [resized(arg, shape) for arg, shape in zip(args, shapes)]
        try:
            want = output_names(copy.deepcopy(code)(*copy.deepcopy(others)))
        except (RuntimeError, ValueError, IndexError):
            continue
        try:
            got = kernel(**tensors | {each.name: other for each, other in zip(given, others)})
        except ikun.RunError:
            stops.append(sizes)
            continue
        for name, value in want.items():
            layers.assert_close(got[name], value, f"{name} at {sizes}")
    return stops


def resized(example, shape):
    return (
        example.flatten()[torch.randint(example.numel(), shape)]
        + (torch.rand(shape) if example.is_floating_point() else False)
        if shape
        else example
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--on", default="reference")
    parser.add_argument("--dtype", help="of the floats, such as float16")
    parser.add_argument("--forward", action="store_true", help="leave the gradients out")
    parser.add_argument("--show", action="store_true", help="print each graph's types and formulas")
    options = parser.parse_args()
    cases, failed = layers.cases(), 0
    for name in options.names or cases:
        (code, *inputs), start = cases[name], time.process_time()
        try:
            args = layers.examples(inputs)
            if options.dtype:
                dtype = getattr(torch, options.dtype)
                code = code.to(dtype) if isinstance(code, torch.nn.Module) else code
                args = [x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for x in args]
            graphs = layers.check(code, args, options.on, not options.forward)
            stops = [] if options.dtype else check_other_sizes(code, args, graphs[0], options.on)
            for graph in filter(None, graphs) if options.dtype != "float64" else ():
                ikun.compile(graph, "cuda"), ikun.compile(graph, "metal")
        except Exception as error:
            failed += 1
            print(f"{name}: FAILED {type(error).__name__}: {str(error).strip()[:400]}", flush=True)
            continue
        print(
            f"{name}: ok, {time.process_time() - start:.1f} s of CPU" + f"; it stops at {stops}" * bool(stops),
            flush=True,
        )
        for node in graphs[0].nodes() if options.show else ():
            if text := node.data.get("text") or node.data.get("type"):
                print(f"    {node.id}: " + text.replace("\n", "; "))
    print(f"{len(options.names or cases) - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
