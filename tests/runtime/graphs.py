"""Small graphs, each with inputs to run it on, that between them use every step of a launch plan."""

import json

import ml_dtypes
import numpy as np

from ikun.model.document.file import loads


def node(id, kind, inputs=None, **settings):
    return {"id": id, "kind": kind, "inputs": inputs or {}, **settings}


def document(inputs, outputs, *nodes, name="sample"):
    """`inputs` has types by name. An output is a formula over the inputs, or the id of one of `nodes`."""
    ids = {one["id"] for one in nodes} | {f"in{key}" for key in inputs}
    made = [node(f"in{key}", "Symbol", name=key, type=type_) for key, type_ in inputs.items()]
    for key, body in outputs.items():
        made += [] if body in ids else [node(f"formula{key}", "Formula", text=body)]
        made.append(node(f"out{key}", "Export", {"body": body if body in ids else f"formula{key}"}, name=key))
    return json.dumps({"format": "ikun-graph", "version": 1, "name": name, "nodes": [*made, *nodes]})


def graph(*arguments, **options):
    return loads(document(*arguments, **options))


def within(id, context, text):
    body = node(f"{id}body", "Formula", text=text)
    return body, node(f"{id}context", context), node(id, "WithContext", {"context": f"{id}context", "body": body["id"]})


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


POINT = np.dtype([("x", "f4"), ("y", "f4")])
REPEAT = (
    node("reg", "Reg", {"value": "inx"}),
    node("next", "Formula", {"u": "reg"}, text="0.5 * (u + roll(u, 1, 0))"),
    node("update", "StateUpdate", {"target": "reg", "value": "next"}),
    node("repeat", "Repeat", {"count": "insteps", "body": "update"}),
)
OWNED = (
    node("owned", "OwnershipConstraint", ownership="Owned"),
    node("mine", "WithConstraint", {"body": "inx", "constraint": "owned"}),
    node("sum", "Formula", {"v": "mine"}, text="v + roll(y, 1, 0)"),
)
COUNTS = (
    node("bins", "Formula", text="full(16, 0)[k]"),
    node("one", "Constant", value=1),
    node("add", "StateUpdate", {"target": "bins", "value": "one"}, combine="add"),
    node("atomic", "AtomicConstraint"),
    node("counts", "WithConstraint", {"body": "add", "constraint": "atomic"}),
)
VECTOR = {"x": "f32[n]"}
SCALED = graph({"a": "f32", "x": "f32[n]"}, {"y": "exp(a * x)"})
SCALED_BACKWARD = graph({"a": "f32", "y": "f32[n]", "grad_y": "f32[n]"}, {"grad_x": "grad_y * a * y"})

# By name: the graph, and its inputs for a size.
GRAPHS = {
    "elementwise": (
        graph({"a": "f32", "x": "f32[r, c]", "y": "f32[c]"}, {"out": "a * x + y"}),
        lambda n: {"a": 2.5, "x": floats(n, 12), "y": floats(12)},
    ),
    "fold": (graph(VECTOR, {"total": "sum(x * x)", "top": "reduce(max, 0.0, x)"}), lambda n: {"x": floats(9 * n)}),
    "filter": (graph(VECTOR, {"kept": "filter(lambda v: v > 0, x)"}), lambda n: {"x": floats(9 * n)}),
    "repeat": (graph(VECTOR | {"steps": "i32"}, {"u": "repeat"}, *REPEAT), lambda n: {"x": floats(n), "steps": 3}),
    "gather": (
        graph({"k": "i32[n]"}, {"out": "[1.5, 2.5, 4.0][k]"}),
        lambda n: {"k": np.arange(n, dtype=np.int32) % 3},
    ),
    "histogram": (
        graph({"k": "i32[n]"}, {"counts": "counts"}, *COUNTS),
        lambda n: {"k": np.arange(n, dtype=np.int32) ** 2 % 16},
    ),
    "records": (
        graph(
            {"p": "{x: f32, y: f32}[n]", "by": "(f32, f32)"},
            {"q": "map(lambda v: {'x': v.y * by[0], 'y': v.x + by[1]}, p)"},
        ),
        lambda n: {"p": floats(2 * n).view(POINT), "by": (2.0, 1.0)},
    ),
    "narrow": (
        graph({"h": "f16[n]", "b": "bf16"}, {"out": "bf16(f32(h) * f32(b))"}),
        lambda n: {"h": floats(n).astype(np.float16), "b": ml_dtypes.bfloat16(1.5)},
    ),
    "owned": (graph(VECTOR | {"y": "f32[n]"}, {"x": "sum"}, *OWNED), lambda n: {"x": floats(n), "y": 3 * floats(n)}),
    "async": (
        graph(VECTOR, {"a": "side", "b": "x + 1"}, *within("side", "AsyncContext", "x * 2")),
        lambda n: {"x": floats(n)},
    ),
    "on_host": (
        graph(
            VECTOR,
            {"out": "after"},
            *within("host", "CpuContext", "x * 2"),
            node("after", "Formula", {"v": "host"}, text="v + x"),
        ),
        lambda n: {"x": floats(n)},
    ),
}
FP8 = graph({"q": "f8e4m3[n]", "s": "f8e5m2"}, {"out": "f8e5m2(f32(q) * f32(s))"})


def assert_close(got, want):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    for key in want.dtype.names or [...]:
        tolerance = 1e-2 if want[key].itemsize == 2 else 1e-4
        np.testing.assert_allclose(got[key].astype(float), want[key].astype(float), tolerance, tolerance)


def without_records(value):
    """As a library with no structured types has it."""
    if isinstance(value, np.ndarray) and value.dtype.names:
        return np.stack([value[key] for key in value.dtype.names], -1)
    return value
