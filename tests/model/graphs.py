"""Builds small graphs for tests, and runs them: on the device that IKUN_TEST_ON names, or else on the interpreter,
with a fixed sample of them on the compiled devices in its place.
"""

import os
import zlib
from dataclasses import dataclass
from unittest import SkipTest, TestCase

import ml_dtypes
import numpy as np

from ikun.model.document.file import dumps
from ikun.model.document.graph import Graph, Node
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, RunError, Severity
from ikun.model.evaluate import evaluate
from ikun.model.ir.scalars import SCALARS
from ikun.model.language.kinds import KINDS, NODE_KEYS
from ikun.runtime import DEVICES, build

ONE_COMPILED_IN = 64
f16, bf16, f32, f64 = np.float16, ml_dtypes.bfloat16, np.float32, np.float64
i8, u8, i16, u16, i32, u32, i64, u64 = np.int8, np.uint8, np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64
_CONSTANTS = {bool: "BooleanConstant", int: "Constant", float: "FloatConstant", str: "StringConstant"}


@dataclass(eq=False)
class Draft:
    kind: str
    data: dict
    ports: dict
    id: str | None = None


def node(kind, *wired, id=None, **keys):
    """Positional arguments fill the kind's ports in order; the last, if a list port, takes all the rest."""
    known = KINDS[kind]
    data = {key: value for key, value in keys.items() if known.setting(key) or key in NODE_KEYS}
    ports = {key: value for key, value in keys.items() if key not in data}
    for place, port in enumerate(known.ports[: len(wired)]):
        ports[port.name] = list(wired[place:]) if port.many else wired[place]
    return Draft(kind, data, ports, id)


def sym(name, type=None, **keys):
    return node("Symbol", name=name, **keys, **({"type": type} if type else {}))


def text(formula, /, id=None, **ports):
    return Draft("Formula", {"text": formula}, ports, id)


def op(name, *args, **keys):
    return node("Extension", *args, name=name, **keys)


def fn(params, body, **keys):
    return node("Lambda", body, params=params.split(), **keys)


def export(name, body, **keys):
    return node("Export", body, name=name, **keys)


def reg(start, **keys):
    return node("Reg", start, **keys)


def put(target, value, **keys):
    return node("StateUpdate", target, value, **keys)


def seq(*items, **keys):
    return node("Seq", *items, **keys)


def when(cond, then, otherwise, **keys):
    return node("Choice", cond, then, otherwise, **keys)


def loop(count, *updates, **keys):
    return node("Repeat", count, seq(*updates) if updates[1:] else updates[0], **keys)


def under(constraint, body, id=None, **settings):
    return node("WithConstraint", body, node(f"{constraint}Constraint", **settings), id=id)


def inside(context, body, **keys):
    return node("WithContext", node(f"{context}Context"), body, **keys)


def graph_of(*roots, path=None):
    """The graph of all that `roots` reach. Plain values on ports become constants."""
    nodes, ids, pending = {}, {}, []

    def id_of(wired):
        if isinstance(wired, list):
            return tuple(map(id_of, wired))
        if wired is None:
            return None
        draft = wired if isinstance(wired, Draft) else Draft(_CONSTANTS[type(wired)], {"value": wired}, {})
        if draft not in ids:
            ids[draft] = draft.id or f"n{len(ids)}"
            pending.append(draft)
        return ids[draft]

    id_of(list(roots))
    while pending:
        draft = pending.pop()
        inputs = {port: id_of(wired) for port, wired in draft.ports.items()}
        nodes[ids[draft]] = Node(ids[draft], draft.kind, draft.data, inputs)
    return Graph(nodes.values(), path=path)


def type_of(dtype, shape, names):
    if dtype.subdtype:
        return type_of(dtype.base, (), names) + str(list(dtype.shape))
    element = next((scalar.name for scalar in SCALARS.values() if scalar.numpy_name == dtype.name), None)
    element = element or "{" + ", ".join(f"{name}: {type_of(dtype[name], (), names)}" for name in dtype.names) + "}"
    sizes = [names.setdefault(length, "nmkpqrst"[len(names)]) for length in shape]
    return element + (f"[{', '.join(sizes)}]" if sizes else "")


def program_graph(body, *others, **given):
    """A graph with the output `out`. Each of `given` is an input's type, or a value; equal lengths share a name.

    The sizes are called n, m, k... in order of first appearance. Text as `body` is a Formula.
    """
    names = {}
    types = {name: v if isinstance(v, str) else type_of(v.dtype, v.shape, names) for name, v in given.items()}
    inputs = (sym(name, type, id=name) for name, type in types.items())
    return graph_of(
        export("out", text(body, id="formula") if isinstance(body, str) else body, id="out"), *others, *inputs
    )


def _sampled_device(graph):
    """A build takes half a second, so only some graphs get one. The graph's text decides, so runs repeat."""
    written = dumps(graph)
    turn, rest = divmod(zlib.crc32(written.encode(errors="replace")), ONE_COMPILED_IN)
    device = ("cpu", "cuda-sim", "metal-sim")[turn % 3]
    return None if rest or DEVICES[device].lacks() or (device == "metal-sim" and "f64" in written) else device


def run_graph(graph, **values):
    program = elaborate(graph).checked()
    values = {argument.name: values[argument.name] for argument in program.inputs}
    device = os.environ.get("IKUN_TEST_ON") or _sampled_device(graph)
    if device is None:
        return evaluate(program, values)
    try:
        return build(graph, on=device)(**{name: value.copy() for name, value in values.items()})
    except GraphError as error:
        if device.startswith("metal") and "f64" in str(error):
            raise SkipTest("Metal has no f64") from None
        raise


def run(body, *others, **values):
    return run_graph(program_graph(body, *others, **values), **values)["out"]


def same(got, want, tolerance=0.0):
    want = np.asarray(want)
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    if want.dtype.names:
        for name in want.dtype.names:
            same(got[name], want[name], tolerance)
    elif want.dtype.kind in "iub":
        np.testing.assert_array_equal(got, want)
    else:
        np.testing.assert_allclose(got.astype(f64), want.astype(f64), rtol=tolerance, atol=tolerance)


def gives(body, want, tolerance=0.0, **values):
    same(run(body, **values), want, tolerance)


def stops(body, pattern, **values):
    with TestCase().assertRaisesRegex(RunError, pattern) as caught:
        run(body, **values)
    return caught.exception


def refused(body, pattern, *others, **types):
    """The errors, of which one must match."""
    with TestCase().assertRaisesRegex(GraphError, pattern) as caught:
        elaborate(program_graph(body, *others, **types)).checked()
    assert all(found.node and found.severity is Severity.ERROR for found in caught.exception.diagnostics)
    return caught.exception.diagnostics
