"""Imports PyTorch's own sample inputs for its operators, and compares the results. It needs the package `expecttest`.

    python -m tests.importing.operator_samples [--samples N] [--dtype float32] [--gradients] [NAME...]

A refusal is listed, and is no failure. A wrong result is one.
"""

import argparse
import random
import re
import sys
import warnings

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import ikun
from tests.importing import layers

# Their results are random or undefined, or they need a GPU.
UNCOMPARABLE = re.compile("rand|normal$|uniform|bernoulli|cauchy|exponential|geometric|dropout|rrelu|empty|jiterator")


def check(operator, sample, gradients):
    leaves, structure = pytree.tree_flatten(([sample.input, *sample.args], sample.kwargs))
    places = [place for place, leaf in enumerate(leaves) if torch.is_tensor(leaf)]

    def function(*tensors):
        given = dict(zip(places, tensors))
        args, kwargs = pytree.tree_unflatten([given.get(at, leaf) for at, leaf in enumerate(leaves)], structure)
        return operator.op(*args, **kwargs)

    if not all(map(torch.is_tensor, pytree.tree_leaves(function(*(leaves[place].clone() for place in places))))):
        raise ikun.GraphError("not compared: its result is no tensor")
    layers.check(function, [leaves[place] for place in places], gradients=gradients and operator.supports_autograd)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--samples", type=int, default=3, help="for each operator")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--start", type=int, default=0, help="how many operators to skip")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gradients", action="store_true")
    options, counts = parser.parse_args(), {"agree": 0, "refused": 0, "WRONG": 0}
    dtype = getattr(torch, options.dtype)
    warnings.simplefilter("ignore")
    for operator in op_db[options.start :]:
        name = operator.name.removeprefix("nn.functional.")
        if (options.names and name not in options.names) or dtype not in operator.supported_dtypes("cpu"):
            continue
        if not options.names and UNCOMPARABLE.search(name):
            continue
        samples = list(operator.sample_inputs("cpu", dtype))
        for sample in random.Random(options.seed).sample(samples, min(len(samples), options.samples)):
            try:
                check(operator, sample, options.gradients)
                counts["agree"] += 1
            except Exception as error:
                if "not differentiable" in str(error):
                    continue
                verdict = "refused" if isinstance(error, ikun.GraphError | ikun.RunError) else "WRONG"
                counts[verdict] += 1
                cause = " ".join(str(error).rpartition("`: ")[2].split())
                print(f"{verdict} {name}: {cause[:200]} | {sample.summary()[12:240]}", flush=True)
    print(counts)
    return bool(counts["WRONG"])


if __name__ == "__main__":
    sys.exit(main())
