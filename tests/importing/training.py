"""Imports a transformer block, exports it, and trains it on the CPU beside the original. The losses must agree.

python -m tests.importing.training [--width 64] [--steps 10]
"""

import argparse
import copy
import importlib
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.nn.functional as F

import ikun
from ikun.emit.bundles import render_bundle, write_bundle
from tests.importing.layers import Block


def timed(what, work):
    start = time.process_time()
    result = work()
    print(f"{what}: {time.process_time() - start:.2f} s of CPU")
    return result


def losses(forward, parameters, width, steps):
    """Each step has another batch, and another length."""
    optimizer, batches = torch.optim.Adam(parameters, 1e-2), torch.Generator().manual_seed(0)
    for step in range(steps):
        x = torch.randn(2 + step % 3, 5 + 3 * step, width, generator=batches)
        loss = F.mse_loss(forward(x), x.sin())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    torch.manual_seed(0)
    original, example = Block(options.width, 4), (torch.randn(4, 16, options.width),)
    block = copy.deepcopy(original)
    timed("torch.export, the first time", lambda: torch.export.export(block, example))
    timed("torch.export", lambda: torch.export.export(block, example))
    graph, tensors = timed("ikun.from_torch, the first time", lambda: ikun.from_torch(block, example))
    graph.data["name"] = "transformer"
    timed("ikun.grad", lambda: ikun.grad(graph))

    with tempfile.TemporaryDirectory() as folder:
        write_bundle(timed("ikun export", lambda: render_bundle(graph, "torch")), Path(folder))
        sys.path.insert(0, folder)
        operator = importlib.import_module("transformer_torch").transformer

    ours = losses(lambda x: operator(**tensors | {"x": x}), block.parameters(), options.width, options.steps)
    pairs = list(zip(ours, losses(original, original.parameters(), options.width, options.steps)))
    for step, (got, want) in enumerate(pairs):
        print(f"step {step}: {got:.6f}, and the original's {want:.6f}")
    torch.testing.assert_close(*map(torch.tensor, zip(*pairs)), rtol=1e-4, atol=0)


if __name__ == "__main__":
    main()
