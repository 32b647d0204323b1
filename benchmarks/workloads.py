"""The timed kernels: each graph as it would be drawn with no thought for speed, and the sizes to run it at."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ikun.model.document.graph import Graph, Node
from ikun.model.elaborate import elaborate
from ikun.model.ir import size_expr
from ikun.model.ir.signature import signature

Sizes = Mapping[str, int]


@dataclass
class Workload:
    """A peer is a function of this name. It takes the inputs and gives the outputs, both in the order listed."""

    name: str
    inputs: Mapping[str, str]  # their types
    outputs: Mapping[str, str | Node]  # a formula, or the node that gives it
    small: Sizes
    cpu: Sizes
    gpu: Sizes
    bespoke: float | None = None  # microseconds on an H100 at the `gpu` sizes, of CUDA written for those alone
    values: Mapping[str, Any] = field(default_factory=dict)  # a number, "uniform", a range to span, or a size to index
    nodes: list[Node] = field(default_factory=list)
    tolerance: float = 1e-3
    outliers: float = 0.0  # the share of elements that rounding may decide otherwise

    def graph(self) -> Graph:
        nodes = [Node(name, "Symbol", {"name": name, "type": text}) for name, text in self.inputs.items()]
        for name, body in self.outputs.items():
            body = formula(f"{name}_formula", body) if isinstance(body, str) else body
            nodes += [body, Node(f"{name}_export", "Export", {"name": name}, {"body": body.id})]
        return Graph([*nodes, *self.nodes], {"name": self.name})

    def arguments(self, sizes: Sizes) -> dict[str, Any]:
        """The same on every run. Records have their fields along a further axis, as on a GPU."""
        rng, variables = np.random.default_rng(0), {size_expr.Variable(name): size for name, size in sizes.items()}
        parameters = {each.name: each for each in signature(elaborate(self.graph()).checked()).inputs}
        arguments = {}
        for name in self.inputs:
            fields, recipe = parameters[name].fields, self.values.get(name)
            shape = [size_expr.evaluate(size, variables) for size in fields[0].shape] + [len(fields)] * (
                len(fields) > 1
            )
            dtype = np.dtype(fields[0].dtype.numpy_name)
            if not shape:
                arguments[name] = recipe
            elif isinstance(recipe, tuple):
                ends = [sizes.get(end, end) for end in recipe]
                arguments[name] = np.linspace(*ends, *shape).astype(dtype)
            elif dtype.kind in "iu":
                arguments[name] = rng.integers(0, sizes.get(recipe, 256), shape, dtype)
            else:
                draw = rng.random if recipe == "uniform" else rng.standard_normal
                arguments[name] = draw(shape, np.float32).astype(dtype, copy=False)
        return arguments


def formula(id: str, text: str, /, **wires: str) -> Node:
    return Node(id, "Formula", {"text": text}, wires)


def _register(id: str, start: str, step: str, registers: tuple[str, ...]) -> list[Node]:
    wires = {name: f"{name}_register" for name in registers if name in _words(step)}
    return [
        formula(f"{id}_start", start),
        Node(f"{id}_register", "Reg", {}, {"value": f"{id}_start"}),
        formula(f"{id}_step", step, **wires),
        Node(f"{id}_update", "StateUpdate", {}, {"target": f"{id}_register", "value": f"{id}_step"}),
    ]


def _words(text: str) -> tuple[str, ...]:
    return compile(text, "formula", "exec").co_names


def repeat(count: str, /, **registers: tuple[str, str]) -> list[Node]:
    """The Repeat `loop` and its parts. Each register has a starting value and a next one."""
    wires = {name: f"{name}_register" for name in registers if name in _words(count)}
    updates = tuple(f"{name}_update" for name in registers)
    return [
        *(node for name, texts in registers.items() for node in _register(name, *texts, tuple(registers))),
        formula("loop_count", count, **wires),
        Node("loop_body", "Seq", {}, {"items": updates}),
        Node("loop", "Repeat", {}, {"count": "loop_count", "body": "loop_body" if updates[1:] else updates[0]}),
    ]


def scatter_add(target: str, value: str) -> list[Node]:
    """The node `scattered` and its parts."""
    return [
        formula("target", target),
        formula("value", value),
        Node("update", "StateUpdate", {"combine": "add"}, {"target": "target", "value": "value"}),
        Node("atomic", "AtomicConstraint", {}),
        Node("scattered", "WithConstraint", {}, {"body": "update", "constraint": "atomic"}),
    ]


def _taps(axis: int) -> str:
    pairs = (
        f"{weight} * (shift(x, -{by}, {axis}) + shift(x, {by}, {axis}))" for by, weight in ((2, 1 / 16), (1, 1 / 4))
    )
    return " + ".join([*pairs, "0.375 * x"])


VECTOR = {"small": {"n": 1 << 14}, "cpu": {"n": 1 << 24}, "gpu": {"n": 1 << 26}}
ROWS = {"small": {"r": 32, "c": 512}, "cpu": {"r": 4096, "c": 4096}, "gpu": {"r": 16384, "c": 4096}}
IMAGE = {"small": {"h": 128, "w": 128}, "cpu": {"h": 4096, "w": 4096}, "gpu": {"h": 8192, "w": 8192}}
_SOFTMAX = "softmax = lambda row: exp(row - amax(row)) / sum(exp(row - amax(row)))\nmap(softmax, x)"
_PULLS = (
    "pull = lambda s, dx, dy, dz: (sum(s * dx), sum(s * dy), sum(s * dz))\n"
    "cubed = lambda r: m * r * r * r\n"
    "toward = lambda dx, dy, dz: pull(cubed(rsqrt(dx * dx + dy * dy + dz * dz + 0.01)), dx, dy, dz)\n"
    "map(lambda px, py, pz: toward(x - px, y - py, z - pz), x, y, z)"
)
_PARTICLE = "{x: f32, y: f32, z: f32, vx: f32, vy: f32, vz: f32}"
_FALL = (
    "moved = lambda p, vy: "
    "{'x': p.x + p.vx * dt, 'y': p.y + vy * dt, 'z': p.z + p.vz * dt, 'vx': p.vx, 'vy': vy, 'vz': p.vz}\n"
    "map(lambda p: moved(p, p.vy - 9.81 * dt), state)"
)

WORKLOADS = [
    Workload("saxpy", {"a": "f32", "x": "f32[n]", "y": "f32[n]"}, {"out": "a * x + y"},
             **VECTOR, bespoke=266, values={"a": 2.5}),
    Workload("bias_gelu", {"x": "f16[r, c]", "b": "f16[c]"},
             {"out": "v = f32(x) + f32(b)\nf16(0.5 * v * (1 + tanh(0.7978845608 * (v + 0.044715 * v * v * v))))"},
             **ROWS, bespoke=92, tolerance=1e-2),
    Workload("dot", {"x": "f32[n]", "y": "f32[n]"}, {"out": "dot(x, y)"}, **VECTOR, bespoke=176),
    Workload("softmax", {"x": "f32[r, c]"}, {"out": _SOFTMAX}, **ROWS, bespoke=180),
    Workload("softmax_narrow", {"x": "f32[r, c]"}, {"out": _SOFTMAX},
             {"r": 256, "c": 48}, {"r": 1 << 18, "c": 48}, {"r": 1 << 20, "c": 48}, 136),
    Workload("add_rmsnorm", {"x": "f16[r, c]", "residual": "f16[r, c]", "weight": "f16[c]"},
             {"h": "x + residual",
              "out": "map(lambda v: f16(v * rsqrt(mean(v * v) + 1e-6) * f32(weight)), f32(x + residual))"},
             **ROWS, bespoke=181, tolerance=1e-2),
    Workload("column_sum", {"x": "f32[r, c]"}, {"out": "sum(x)"},
             ROWS["small"], {"r": 16384, "c": 1024}, {"r": 65536, "c": 1024}, 96),
    Workload("cumsum", {"x": "f32[n]"}, {"out": "scan(add, 0.0, x)"}, **VECTOR, bespoke=222, values={"x": "uniform"}),
    Workload("recurrence", {"a": "f32[n]", "b": "f32[n]"},
             {"out": "then = lambda l, r: (l[0] * r[0], l[1] * r[0] + r[1])\n"
                     "map(lambda s: s[1], scan(then, (1.0, 0.0), zip(a, b), associative=True))"},
             **VECTOR, bespoke=339, values={"a": "uniform"}),
    Workload("keep_positive", {"x": "f32[n]"}, {"out": "filter(lambda v: v > 0, x)"}, **VECTOR, bespoke=192),
    Workload("histogram", {"x": "u8[n]"}, {"out": formula("counts", "bins", bins="scattered")},
             VECTOR["small"], {"n": 1 << 25}, {"n": 1 << 28}, 93, nodes=scatter_add("full(256, 0)[x]", "1")),
    Workload("blur", {"x": "f32[h, w]"}, {"out": formula("down", _taps(0), x="across")},
             **IMAGE, bespoke=183, nodes=[formula("across", _taps(1))]),
    Workload("heat", {"start": "f32[h, w]", "steps": "i32"}, {"out": formula("final", "u", u="loop")},
             IMAGE["small"], {"h": 2048, "w": 2048}, {"h": 4096, "w": 4096}, 271, values={"steps": 20},
             nodes=repeat("steps", u=(
                 "start", "u + 0.2 * (shift(u, -1, 0) + shift(u, 1, 0) + shift(u, -1, 1) + shift(u, 1, 1) - 4 * u)"))),
    Workload("transpose", {"x": "f32[h, w]"}, {"out": "transpose(x)"}, **IMAGE, bespoke=188),
    Workload("mandelbrot", {"re": "f32[w]", "im": "f32[h]", "limit": "i32"},
             {"out": formula("image", "map(lambda cy: map(lambda cx: pixel(cx, cy), re), im)", pixel="pixel")},
             IMAGE["small"], {"h": 1024, "w": 1024}, {"h": 4096, "w": 4096}, 370,
             values={"re": (-2, 1), "im": (-1.5, 1.5), "limit": 256}, outliers=0.01,
             nodes=[*repeat("count < limit and x * x + y * y <= 4",
                            x=("0.0", "x * x - y * y + cx"), y=("0.0", "2 * x * y + cy"), count=("0", "count + 1")),
                    formula("escape", "final[2]", final="loop"),
                    Node("pixel", "Lambda", {"params": ["cx", "cy"]}, {"body": "escape"})]),
    Workload("nbody", dict.fromkeys("xyzm", "f32[n]"),
             {f"a{axis}": formula(axis * 2, f"unzip(pulls)[{at}]", pulls="pulls") for at, axis in enumerate("xyz")},
             {"n": 256}, {"n": 8192}, {"n": 32768}, 566, values={"m": "uniform"}, nodes=[formula("pulls", _PULLS)]),
    Workload("udot_scores", {"vectors": "u8[m, d]", "query": "u8[d]"},
             {"out": "map(lambda v: udot(v, query), vectors)"},
             {"m": 64, "d": 512}, {"m": 1 << 17, "d": 512}, {"m": 1 << 19, "d": 512}, 91),
    Workload("particles", {"state": f"{_PARTICLE}[n]", "dt": "f32"}, {"out": _FALL},
             {"n": 4096}, {"n": 1 << 22}, {"n": 1 << 24}, 270, values={"dt": 0.01}),
    Workload("nearest_centre", {"points": "f32[n, 8]", "centres": "f32[k, 8]"},
             {"out": "map(lambda p: i32(argmin(map(lambda c: sum((p - c) ** 2), centres))), points)"},
             {"n": 2048, "k": 64}, {"n": 1 << 18, "k": 64}, {"n": 1 << 22, "k": 64}, 200, outliers=1e-4),
    Workload("matmul", {"a": "f32[m, k]", "b": "f32[k, n]"},
             {"out": "map(lambda row: map(lambda column: dot(row, column), transpose(b)), a)"},
             *(dict.fromkeys("mkn", size) for size in (128, 1024, 4096)), 3051),
]  # fmt: skip
