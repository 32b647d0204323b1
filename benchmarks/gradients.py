"""Derived backward graphs against ones written by hand: launches, and the profiler's estimate for an H100."""

import argparse
import time
from typing import NamedTuple

import ikun
from ikun.model.document.graph import Graph, Node

CAUSAL = "p = softmax(where(iota(t) <= iota(s)[:, None], f32(q) @ f32(k).mT * 0.125, -inf))\n"
NORMED = "v, g = f32(x), f32(grad_out)\n{}\nunit = v * r\nu = g * f32(w)\n"
SWAPPED = "conv(x.swapaxes(0, 1), grad_out.swapaxes(0, 1), padding=1, dilation={})[..., :3, :3].swapaxes(0, 1)"


class Pair(NamedTuple):
    forward: str
    by_hand: str  # gives a tuple of the gradients, in the order of the inputs
    result: str  # the type of `out`
    sizes: dict[str, int]
    inputs: dict[str, str]

    def graphs(self) -> tuple[Graph, Graph]:
        """The forward graph, and the backward one that is written by hand."""
        given = self.inputs | {"out": self.result, "grad_out": self.result}
        gradients = {f"grad_{name}": f"all[{place}]" for place, name in enumerate(self.inputs)}
        return _graph(self.forward, self.inputs, {"out": "all"}), _graph(self.by_hand, given, gradients)


def _graph(text: str, inputs: dict[str, str], outputs: dict[str, str]) -> Graph:
    nodes = [Node(name, "Symbol", {"name": name, "type": type}) for name, type in inputs.items()]
    nodes.append(Node("all", "Formula", {"text": text}))
    for name, part in outputs.items():
        nodes.append(Node(f"{name} part", "Formula", {"text": part}, {"all": "all"}))
        nodes.append(Node(f"{name} export", "Export", {"name": name}, {"body": f"{name} part"}))
    return Graph(nodes)


ROWS, IMAGES = {"n": 16384, "d": 4096}, {"b": 32, "c": 64, "h": 56, "w": 56}
PAIRS = {
    "layer_norm": Pair(
        "layer_norm(x, w, bias, 1e-5)",
        NORMED.format("v = v - mean(v, -1)[:, None]\nr = rsqrt(mean(v * v, -1) + 1e-5)[:, None]")
        + "dx = (u - mean(u, -1)[:, None] - unit * mean(u * unit, -1)[:, None]) * r\n"
        "(f16(dx), f16(sum(g * unit, 0)), f16(sum(g, 0)))",
        "f16[n, d]", ROWS, {"x": "f16[n, d]", "w": "f16[d]", "bias": "f16[d]"},
    ),
    "rms_norm": Pair(
        "rms_norm(x, w, 1e-5)",
        NORMED.format("r = rsqrt(mean(v * v, -1) + 1e-5)[:, None]")
        + "(f16((u - unit * mean(u * unit, -1)[:, None]) * r), f16(sum(g * unit, 0)))",
        "f16[n, d]", ROWS, {"x": "f16[n, d]", "w": "f16[d]"},
    ),
    "batch_norm": Pair(
        "(x - x.mean((0, 2, 3), keepdims=True)) * rsqrt(x.var((0, 2, 3), keepdims=True) + 1e-5)",
        "over = lambda a: a.mean((0, 2, 3), keepdims=True)\nv = x - over(x)\nr = rsqrt(over(v * v) + 1e-5)\n"
        "((grad_out - over(grad_out) - v * (r * r * over(grad_out * v))) * r,)",
        "f32[b, c, h, w]", IMAGES, {"x": "f32[b, c, h, w]"},
    ),
    "softmax": Pair(
        "softmax(x)", "(out * (grad_out - sum(grad_out * out, -1)[:, None]),)", "f32[n, d]", ROWS, {"x": "f32[n, d]"}
    ),
    "gelu": Pair(
        "gelu(x)",
        "v = f32(x)\n(f16(f32(grad_out) * (0.5 + 0.5 * erf(v * 0.70710678) + v * exp(-0.5 * v * v) * 0.39894228)),)",
        "f16[n, d]", ROWS, {"x": "f16[n, d]"},
    ),
    "matmul": Pair(
        "a @ b", "(grad_out @ b.T, a.T @ grad_out)", "f16[m, n]", {"m": 4096, "n": 4096, "k": 4096},
        {"a": "f16[m, k]", "b": "f16[k, n]"},
    ),
    "linear_relu": Pair(
        "relu(x @ w.T + bias)", "g = where(out > 0, grad_out, 0)\n(g @ w, g.T @ x, sum(g, 0))", "f16[m, n]",
        {"m": 4096, "n": 4096, "k": 4096}, {"x": "f16[m, k]", "w": "f16[n, k]", "bias": "f16[n]"},
    ),
    "conv": Pair(
        "conv(x, f, padding=1)", f"(conv_transpose(grad_out, f, padding=1), {SWAPPED.format(1)})", "f16[b, o, h, w]",
        IMAGES | {"o": 64}, {"x": "f16[b, c, h, w]", "f": "f16[o, c, 3, 3]"},
    ),
    "conv_strided": Pair(
        "conv(x, f, stride=2, padding=1)",
        f"(conv_transpose(grad_out, f, 2, 1, output_padding=1)[..., :h, :w], {SWAPPED.format(2)})",
        "f16[b, o, (h + 1) // 2, (w + 1) // 2]", IMAGES | {"o": 128}, {"x": "f16[b, c, h, w]", "f": "f16[o, c, 3, 3]"},
    ),
    "attention": Pair(
        CAUSAL + "f16(p) @ v",
        CAUSAL + "g = f32(grad_out)\nds = f32(f16(p * (g @ f32(v).mT - sum(g * f32(out), -1)[..., None])))\n"
        "(f16(ds @ f32(k) * 0.125), f16(ds.mT @ f32(q) * 0.125), f16(p).mT @ grad_out)",
        "f16[b, s, 64]", {"b": 32, "s": 2048, "t": 2048},
        {"q": "f16[b, s, 64]", "k": "f16[b, t, 64]", "v": "f16[b, t, 64]"},
    ),
}  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PAIRS), metavar="NAME", help=", ".join(PAIRS))
    parser.add_argument("--steps", action="store_true", help="list each launch")
    given = parser.parse_args()
    print("| Graph | Derived in, CPU time | Derived: launches, µs | By hand: launches, µs |\n| --- | --- | --- | --- |")
    for name in given.names:
        (forward, by_hand), start = PAIRS[name].graphs(), time.process_time()
        derived, seconds = ikun.grad(forward), time.process_time() - start
        found = [ikun.profile(graph, sizes=PAIRS[name].sizes) for graph in (derived, by_hand)]
        cells = [f"{sum(step.count for step in each.steps if step.kernel)}, {each.microseconds:,.0f}" for each in found]
        print(f"| {name} | {seconds * 1000:.0f} ms | {' | '.join(cells)} |", flush=True)
        for each in found if given.steps else ():
            print("   ", ", ".join(f"{step.name} {step.microseconds:,.0f}" for step in each.steps))


if __name__ == "__main__":
    main()
