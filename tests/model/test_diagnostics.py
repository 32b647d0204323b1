"""Every refusal names the node, the cause and the mend."""

import pytest

from ikun.model.document.file import save
from ikun.model.document.graph import Graph, Node
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, Severity
from ikun.model.language.kinds import KINDS, Sort
from tests.model.graphs import (
    Draft,
    export,
    fn,
    graph_of,
    inside,
    loop,
    node,
    op,
    program_graph,
    put,
    refused,
    reg,
    seq,
    sym,
    text,
    under,
    when,
)

TYPES = {
    "x": "f32[n]",
    "y": "f32[m]",
    "j": "i32[n]",
    "a": "f32[n, m]",
    "p": "{x: f32, id: u8}[n]",
    "s": "f32",
    "c": "bool",
}
x, j, e = sym("x"), sym("j"), sym("e")

FORMULAS = {
    "": "empty",
    "x +": "line 1: invalid syntax",
    "x\0": "character|null",
    "y = x": "last line",
    "import os\nx": "only lines of",
    "x[0] = 1\nx": "only a name",
    "[v for v in x]": "map",
    "x @ y": "n and m",
    "x in x": "`in` and `is`",
    "None": "an output must be.*None",
    "b'x'": "not a value",
    "f'{x}'": "not part of formulas",
    "[]": "empty",
    "{**p}": "record is written",
    "lambda *v: v": "plain parameters",
    "lambda v, v: v": "one name",
    "sum(x, dim=0)": r"no argument 'dim'.*Write axis=.*sum\(x, axis=0, keepdims=False\)",
    "map(neg)": r"map\(f, x\)",
    "reduce(add, 0, x, associative=c)": "True or False",
    "a[..., 0, ...]": "only one",
    "x[::s]": "step",
    "x" + " " * 70000: "64 KB",
    "(" * 300 + "x" + ")" * 300: "nested",
    "-" * 20000 + "x": "nested",
    "x[" + "0," * 40 + "]": "too many indices",
    "2 ** 10 ** 10": "4096 bits",
    "1 << 10 ** 10": "4096 bits",
    "exq(x)": "unknown name 'exq'. Did you mean 'exp'",
    "multiply(x, x)": "Did you mean 'mul'",
    "gain * x": "'gain'. Wire that port",
    "p.idd": "no field 'idd'. Did you mean 'id'",
    "x.mT": "at least 2 axes",
    "x.max": r"method: write x.max\(...\)",
    "torch.exp(x)": "by its name alone",
    "where(x, x, x)": "condition must be a bool",
    "X + 1": "Did you mean 'x'",
    "qq + 1": "'qq'. Wire",
    "iota((2, 3))": "separate arguments",
    "(1000 if x > 0 else 2) * (1000 if y > 0 else 3)": "n and m",
    "x + j": r"f32\[n\] and i32\[n\].*f32\(",
    "x + y": "n and m",
    "x + x[1:]": "n and n - 1",
    "x + [1, 2]": "n and 2",
    "x + f32(iota(m))": "n and m",
    "j * 1.5": "float literal",
    "j / 2": "//",
    "exp(j)": "needs floats.*f32",
    "x & x": "integers or bools",
    "not x": "needs bools.*!= 0",
    "c + c": "needs numbers",
    "j + 2 ** 31": "2147483648 does not fit i32",
    "u8(j) > -1": "-1 does not fit u8",
    "f16(x) + 1e6": "does not fit f16",
    "2 ** 63": "does not fit i64",
    "1e300": "does not fit f32",
    "x + True": "cannot be f32",
    "c == 1": "cannot be bool",
    "u8(j) + (200 if c else 1) * 2 + ((200 if c else 1) + 100)": "400 does not fit u8",
    "c & [1, 2][j]": "cannot become bool",
    "p + 1": "Take it apart",
    "x + 'a'": "a string",
    "f32(neg)": "a function",
    "'text'": "an output must be",
    "add(x)": r"add\(a, b\)",
    "max(x)": "amax",
    "x(1)": "must be a function",
    "map(x, x)": "f must be a function",
    "map(neg, s)": "x must be an array",
    "map(add, x, y)": "n and m",
    "map(lambda v: neg, x)": "result must be",
    "map(lambda v: j[:v], j)": "ragged",
    "filter(lambda v: v, x)": "must be a bool",
    "filter(lambda r: r > 0, a)": "single bool",
    "1 if s else 2": "must be a bool",
    "x if c else j": "different types",
    "x if c else y": r"f32\[n\] and f32\[m\]",
    "x if c else s": "different shapes",
    "(s, s) if c else s": "different types",
    "p if c else p[0]": "different types",
    "bitcast(s, 'i32' if c else 'u32')": "strings exist only",
    "reduce(add, s, j)": "different types",
    "reduce(lambda t, v: v, s, j)": "starts as f32, but its next value is i32",
    "reduce(lambda t, v: concat(t, t), x, x)": "would vary",
    "reduce(lambda t, v: t, s, j, associative=True)": "associative fold",
    "reduce(lambda t, v: (t, t), 0, x)": "different types",
    "reduce(lambda t, v: neg, s, x)": "next value",
    "reduce(add, neg, x)": "init must be",
    "x[s]": "must be an integer",
    "x[x > 0]": "Filter",
    "x[0, 0]": "2 indices, but has 1 axis",
    "s[0]": "must be an array",
    "(s, s)[2]": "out of range",
    "(s, s)[j[0]]": "integer literal",
    "u, v = (s, s, s)\nu": "2 parts",
    "zip(x, a)[j, 1, 0]": "two steps",
    "sum(a, 2)": "axis 2 is out of range",
    "sum(a, j[0])": "integer literal",
    "sum(s)": "must be an array",
    "mean(j)": "needs floats",
    "dot(a, a)": "m and n",
    "udot(u8(a), u8(a))": "vectors",
    "x[:, :]": "2 indices, but has 1 axis",
    "x[1:, ..., 1:]": "2 indices, but has 1 axis",
    "p[:, 0, 0]": "3 indices, but has 1 axis",
    "x[::0]": "step cannot be 0",
    "subscript(x, 'i', 0)": "pattern must be",
    "subscript(x, '_:_', 0)": "2 places",
    "np.median(x)": r"np.median is not supported.*sort\(x\)",
    "np.softmax(x)": "without np",
    "np.exq(x)": "Did you mean 'np.exp'",
    "np.linalg.inv(a)": "np.linalg is not supported",
    "np.sum()": "no argument",
    "x.sort()": r"Write sort\(x\)",
    "x.unsqueeze(0)": "expand_dims",
    "x.maen()": "Did you mean 'mean'",
    "topk(x, 2)": "Did you mean 'top_k'",
    "linspace(0, 1, n)": "arange",
    "sum(x, 0, axis=0)": "'axis' twice",
    "conv(x, stride=2)": "not given its argument 'weight'",
    "np.median(x, axis=0)": "np.median is not supported. Sort",
    "tl.sum(x, axis=0)": "unknown name 'tl'. Call an operator",
    "x.exp()": r"no method or field 'exp'. Write exp\(x",
    "top_k(x, 2).values": "Unpack it",
    "z = x\nz += 1\nz": "nothing changes in place",
    "np.linalg.norm(a, 2)": "Matrix norms",
    "split(full(5, s), 2)": "2 equal parts",
    "gelu(x, approximate='tanh')": r"written gelu\(x\)",
    "sum(*x.shape)": "cannot unpack",
    "sum(a, (0, -2))": "named twice",
    "sum(a, keepdims=1)": "True or False",
    "argmax(a, (0, 1))": "one axis",
    "x.astype('word')": "scalar type",
    "x @ s": "must be an array",
    "a.T @ j": "different types",
    "einsum('ij,j', a)": "for 2 arrays",
    "einsum('i->i', a)": "do not fit",
    "einsum('ij->k', a)": "'k' must be in an operand",
    "einsum('i j -> 1', a)": "cannot read",
    "einsum('ii', a)": "n and m",
    "squeeze([1, 2], 0)": "size 2",
    "broadcast_to(x, (n, m))": "m and n",
    "concatenate(a)": "tuple of arrays",
    "concatenate([a, x])": "different shapes",
    "stack([x, y])": "n and m",
    "pad(a, ((1, 1),) * 3)": "Take it apart",
    "pad(x, ((1, 1), (1, 1)))": "pair for each",
    "pad(x, 1, mode='mean')": "'constant', 'edge'",
    "pad(x, 1, constant_values=(1, 2))": "single value",
    "take_along_axis(a, j, 1)": "as many axes",
    "arange(0, n, 0)": "cannot be 0",
    "conv(x, x)": "cannot take the input",
    "conv(a, a[None], groups=0)": "at least 1",
    "conv(a, a[None], stride=(1, 2))": "2 numbers for 1 axis",
    "conv(a, a[None], stride=2, padding='same')": "stride of 1",
    "conv(a, a.T[None])": "channels differ: n and m",
    "max_pool([1, 2], 3)": "larger than",
    "max_pool(x, 2, padding=2)": "half the size",
    "avg_pool(j, 2)": "needs floats",
    "f8e4m3(a) @ y": "different types",
    "cumsum(f8e4m3(x))": "8-bit floats",
    "udot(j, j)": "unsigned.*u32",
    "iota(j)": "single integer",
    "transpose(x)": "at least 2 axes",
    "permute(a, 0, 0)": "each of the 2 axes",
    "reshape([1, 2, 3], 2, 2)": "cannot reshape",
    "concat(a, x)": "different shapes",
    "shift(a, 1)": "axis",
    "unzip(x)": "array of tuples",
    "zip(x, y)": "n and m",
    "full(2, neg)": "value of full",
    "[x, y]": "n and m",
    "bitcast(x, 'f16')": "one width",
    "bitcast(x, 'word')": "not a type",
    "bitcast(x, 3)": "must be a string",
    "record('x', 1, 'x', 2)": "two fields",
    "record('x', 1, 'y')": "no value",
    "get_or(x, a, 0)": "too many axes",
    "t = (s, s)\n" + "t = (t, t)\n" * 60 + "t": "4096 parts",
    "t = (s, s)\n" + "t = (t, t)\n" * 10 + "f = copy\n" + "f = lambda v: f(f(v))\n" * 40 + "f(t)": "budget",
    "0x" + "f" * 9000: "4096 bits",
    "t = s\n" + "t = [t]\n" * 40 + "t": "32 axes",
    "(lambda f: f(f, 1))(lambda f, v: v if v > 3 else f(f, v + 1) + f(f, v + 2))": "recursive",
    "t = lambda f: lambda v: f(f(v))\nt(t)(t)(t)(t)(exp)(s)": "budget|recursive",
}


@pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: ascii(formula[:50]))
def test_formula(formula):
    assert refused(formula, FORMULAS[formula], **TYPES)[0].node in ("formula", "out")


@pytest.mark.parametrize("formula", ["sinc(x)", "np.sinc(x)", "cbrt(x)", "x.put(0)", "x * sig"])
def test_no_fix_is_offered_for_a_name_that_is_hardly_a_slip(formula):
    assert not refused(formula, "", **TYPES)[-1].fixes


def bad(kind, *wired, **keys):
    return node(kind, *wired, id="bad", **keys)


def twice_updated():
    r = reg(0)
    return loop(2, put(r, 1), put(r, 2), id="bad")


def nested_update():
    r = reg(0)
    return loop(2, put(r, loop(2, put(r, 1), id="bad")))


def shrinking():
    r = reg(x)
    return loop(2, put(r, text("filter(lambda v: v > 0, r)", r=r)), id="bad")


def endless():
    r = reg(0)
    return loop(True, put(r, op("sub", 1, r)))


def foreign(**keys):
    return node(
        "CrossLangCall", 1.0, **{"language": "c", "module_path": "", "function_name": "f", "type": "f32", **keys}
    )


DOUBLED = text("x * 2")
LINEAR = under("Ownership", x, ownership="Linear", id="bad")
NODES = [
    (Draft("Mapp", {}, {}, "bad"), "unknown kind 'Mapp'. Did you mean 'Map'"),
    (bad("Extension", x), "'name' is missing"),
    (bad("Extension", x, name="+"), "Did you mean 'add'"),
    (bad("Constant", value=1.5), "must be a whole number"),
    (bad("FloatConstant", value="big"), "must be a number"),
    (bad("Tiled", x, size=0), "from 1 to"),
    (bad("Lambda", 1, params=["a", "a"]), "different names"),
    (bad("StateUpdate", text("x[0]"), 1, combine="sum"), "cannot be 'sum'.*one of set, add"),
    (bad("Symbol", name="z", type="flaot32[n]"), "did you mean f32"),
    (bad("Symbol", name="z", type="f32[n"), "expected ',' or ']'"),
    (bad("Symbol", name="z", type="f32[2 - 3]"), "negative"),
    (bad("Symbol", name="z", type="f32[n // 0]"), "divides by zero"),
    (bad("Symbol", name="z", type="f32[s]"), "'s' is used as a size"),
    (bad("Symbol", name="z", type="f32[q // 2]"), "no input gives the size 'q'"),
    (op("add", sym("x", "f32[n]", id="a1"), bad("Symbol", name="x", type="i32[n]")), "declared as i32.*and as f32"),
    (op("add", node("Map", fn("e", e), x), bad("Symbol", name="e")), "outside that Lambda"),
    (bad("Map", None, x), "port 'f' is not wired"),
    (bad("Map", op("neg")), "port 'x' is not wired"),
    (op("add", x, None, id="bad"), "place 2 of port 'args'"),
    (op("mul", x, id="bad"), r"argument 'b' is not wired.*mul\(a, b\)"),
    (Draft("Reg", {}, {"value": [1, 2]}, "bad"), "takes one wire"),
    (bad("Apply", fn("a b", 1), 1), r"2 parameters \(a, b\), but is given 1 argument"),
    (bad("Apply", fn("a", 1), seq()), "must be a value"),
    (bad("Compose", op("neg"), x), "g must be a function"),
    (bad("Map", fn("e", seq(when(sym("c"), node("Return", 1), seq()))), x), "no value unless"),
    (node("Map", fn("e", op("neg", node("Return", e), id="bad")), x), "a Return cannot stand here"),
    (loop(2, seq(put(reg(0), 1), node("Return", 1)), id="bad"), "Return cannot stand inside a Repeat"),
    (loop(2, put(reg(0), node("Return", 1), id="bad")), "a Return cannot stand here"),
    (op("neg", when(sym("c"), x, seq()), id="bad"), "no value"),
    (node("Apply", fn("", when(text("x > 0"), node("Return", 1), 2, id="bad"))), "array as the condition"),
    (bad("Apply", fn("", seq(when(sym("c"), node("Return", x), seq()), j))), "Returns and its last value"),
    (bad("Trap", 1), "must be a string"),
    (bad("Pipe", x, 1), "name must be a string"),
    (bad("Repeat", 2), "'body' is not wired"),
    (loop(2, seq(), id="bad"), "updates no Reg"),
    (loop(2, put(text("x[0]"), 1), id="bad"), "is not a Reg"),
    (loop(1.5, put(reg(0), 1), id="bad"), "count must be"),
    (loop(text("x > 0"), put(reg(0), 1), id="bad"), "single bool"),
    (twice_updated(), "updated twice"),
    (nested_update(), "updated twice"),
    (shrinking(), "size of the Reg would vary"),
    (loop(2, put(reg(sym("s")), x), id="bad"), "would vary"),
    (loop(2, put(reg(0.5), text("j[0]")), id="bad"), "starts as f32"),
    (put(reg(0), 1, id="bad"), "outside any Repeat"),
    (put(x, 1, id="bad"), "must be a Reg, or get_index"),
    (put(text("x[j]"), 1, id="bad"), "AtomicConstraint"),
    (under("Atomic", put(text("x[j]"), sym("y"), id="bad")), "n and m"),
    (put(text("x[0]"), 1, combine="bit_or", id="bad"), "integers or bools"),
    (bad("Meta", text("x[0]")), "needs the input 'x'"),
    (inside("Comptime", sym("n"), id="bad"), "needs the size 'n'"),
    (node("Map", fn("e", bad("Meta", e)), text("iota(3)")), "changes in a loop"),
    (bad("Meta", text("iota(3)[5]")), "stopped.*range"),
    (node("Apply", fn("e", bad("Meta", e)), text("iota(3)[1:two]", two=text("sum(iota(5))"))), "out of range"),
    (bad("Meta", foreign()), "CrossLangCall"),
    (bad("Meta", endless()), "budget"),
    (bad("Meta", text("iota(10 ** 12)")), "budget"),
    (bad("Meta", text("sum(iota(10 ** 12))")), "budget"),
    (bad("Meta", text("sum(scan(add, 0, iota(60_000_000)))")), "budget"),
    (bad("Meta", text("iota(2 ** 21)")), "limit of 1,048,576"),
    (bad("WithContext", node("AtomicConstraint"), x), "takes a context"),
    (bad("WithConstraint", x, node("GpuContext")), "takes a constraint"),
    (under("Type", x, type="f32[q]", id="bad"), r"f32\[n\], not f32\[q\]"),
    (under("Type", x, type="f32", id="bad"), r"f32\[n\], not f32"),
    (under("Type", sym("p"), type="{x: f32}[n]", id="bad"), "not {x: f32}"),
    (under("Type", 1.5, type="i32", id="bad"), "cannot become i32"),
    (under("Effect", text("x[0]", id="reads"), effect="Pure", id="bad"), "not Pure: node 'reads' indexes.*ReadOnly"),
    (bad("Map", under("Effect", fn("e", text("x[e]")), effect="Pure", id="pure"), j), "'pure'.*not Pure"),
    (under("Effect", foreign(), effect="ReadOnly", id="bad"), "calls foreign code"),
    (under("Ownership", DOUBLED, ownership="Owned", id="bad"), "is for an input"),
    (
        under("Ownership", under("Ownership", x, ownership="Owned"), ownership="Borrowed", id="bad"),
        "both Owned and Borrowed",
    ),
    (op("mul", LINEAR, LINEAR), "exactly one wire, but is on 2"),
    (op("add", LINEAR, DOUBLED), "exactly one wire"),
    (seq(bad("ResourceDrop", x), 1), "Borrowed"),
    (seq(node("ResourceDrop", DOUBLED), bad("ResourceDrop", DOUBLED), 1), "dropped 2 times, but has only 1 reference"),
    (node("Apply", fn("e", seq(bad("ResourceDrop", e), 1)), x), "Borrowed"),
    (bad("ResourceClone", op("neg")), "must be a number, an array"),
    (foreign(id="bad", type="f32[n]"), "must give a scalar"),
    (foreign(id="bad", function_name="f(); g"), "not the name of a function"),
    (foreign(id="bad", module_path="absent.h"), "no file 'absent.h'"),
    (bad("Import", module="stdd", symbol="f"), "'stdd'. Did you mean 'std'"),
    (bad("Import", module="std", symbol="sofmax"), "Did you mean 'softmax'"),
    (bad("Import", module="../up", symbol="f"), "is a path"),
]


@pytest.mark.parametrize(("body", "pattern"), NODES, ids=[pattern for _, pattern in NODES])
def test_node(body, pattern):
    assert [found.node for found in refused(body, pattern, **TYPES)] == ["bad"]


@pytest.mark.parametrize(
    ("roots", "pattern"),
    [
        ([], "no output"),
        ([export("f", op("neg"))], "no output.*only a definition"),
        ([export("y", 1), export("y", 2)], "two outputs named 'y'"),
        ([export("y", node("Return", 1))], "outside any Lambda"),
        (
            [export("x", op("sum", under("Ownership", sym("x", "f32[n]"), ownership="Owned")))],
            "stored in the Owned input",
        ),
        ([export("y", x), sym("x", "f32"), sym("x", "i32")], "declared as"),
        ([export("y", x), sym("x", "f33")], "is at fault.*did you mean f32"),
        (
            [
                export("y", node("Import", module="m", symbol="f")),
                node("Module", export("f", 1), export("f", 2), name="m"),
            ],
            "2 Exports",
        ),
        (
            [
                export("y", node("Import", module="m", symbol="f")),
                node("Module", export("f", node("Import", module="m", symbol="f")), name="m"),
            ],
            "import cycle",
        ),
    ],
)
def test_graph(roots, pattern):
    with pytest.raises(GraphError, match=pattern):
        elaborate(graph_of(*roots)).checked()


@pytest.mark.parametrize(
    ("definition", "pattern"),
    [
        (fn("e", node("Apply", node("Import", module="other", symbol="g"), e)), "import cycle"),
        (text("lambda e: e + x"), "in the module 'lib': unknown name 'x'"),
        (fn("e", sym("x", "f32[n]")), "input 'x' of its own file"),
        (node("Import", module="broken", symbol="f"), "cannot import broken.ikun.json"),
        (node("Import", module="link", symbol="f"), "outside the graph's folder"),
        (fn("e", foreign(module_path="../secret.h")), "outside the graph's folder"),
    ],
)
def test_imported_file(tmp_path, definition, pattern):
    folder = tmp_path / "graphs"
    folder.mkdir()
    (tmp_path / "secret.h").write_text("")
    (folder / "broken.ikun.json").write_text("{")
    (folder / "link.ikun.json").symlink_to(tmp_path / "secret.h")
    save(graph_of(export("f", definition)), folder / "lib.ikun.json")
    save(graph_of(export("g", node("Import", module="lib", symbol="f"))), folder / "other.ikun.json")
    body = node("Map", node("Import", module="lib", symbol="f"), sym("x", "f32[n]"))
    with pytest.raises(GraphError, match=pattern):
        elaborate(graph_of(export("y", body), path=folder / "main.ikun.json")).checked()


@pytest.mark.parametrize(
    ("body", "others", "pattern"),
    [
        (x, [op("add", x, j, id="odd")], "different types"),
        (x, [node("Module", op("neg"), name="m", id="odd")], "items must be Exports"),
        (Draft("Reg", {"colour": 1}, {"value": x}, "odd"), [], "unknown key 'colour'"),
        (Draft("Reg", {}, {"value": x, "vaule": x}, "odd"), [], "unknown port 'vaule'"),
        (text("x", id="odd", old=j), [], "does not use that name"),
        (node("SoALayout", x, id="odd"), [], "no effect"),
        (node("Tiled", 1, size=2, id="odd"), [], "no effect"),
        (under("Atomic", x, id="odd"), [], "no scatter"),
        (text("x[i64(-1)]", id="odd"), [], "stops the run whenever"),
        (text("x[:i64(-1)]", id="odd"), [], "len(x) - 1"),
    ],
)
def test_warning(body, others, pattern):
    result = elaborate(program_graph(body, *others, **TYPES))
    (found,) = result.diagnostics
    assert result.program is not None
    assert (found.node, found.severity) == ("odd", Severity.WARNING)
    assert pattern in str(found)


def test_an_unknown_key_of_the_file_is_a_warning():
    graph = program_graph("1")
    graph.data["plugin"] = {}
    assert ["'plugin'" in found.message for found in elaborate(graph).diagnostics] == [True]


def test_all_faults_are_reported_together_and_each_once():
    first, second = op("add", x, j, id="first"), text("exp(j) + gain", id="second")
    hidden = fn("e", op("add", e, op("sqrt", j, id="hidden")))
    found = refused(op("tuple", op("neg", first), node("Map", hidden, first), second), "gain", **TYPES)
    assert sorted(fault.node for fault in found) == ["first", "hidden", "second", "second"]


def test_a_fault_leaves_the_types_of_all_that_is_not_downstream():
    row = sym("row", id="row")
    broken = op("add", op("exp", row, id="exp"), j, id="broken")
    loose = op("sum", row, id="loose")
    unfinished = node("Map", fn("v", op("add", sym("v", id="v"), op("len", x, id="len"))), None, id="unfinished")
    result = elaborate(program_graph(node("Map", fn("row", broken), sym("a"), id="map"), loose, unfinished, **TYPES))
    assert [(found.node, found.severity) for found in result.diagnostics] == [
        ("broken", "error"),
        ("unfinished", "warning"),
    ]
    assert [result.types.get(id) for id in ("row", "exp", "loose", "len", "p")] == [
        "f32[m]",
        "f32[m]",
        "f32",
        "i64",
        TYPES["p"],
    ]
    assert not {"broken", "map", "v", "unfinished"} & result.types.keys()
    assert [result.sorts[id] for id in ("row", "loose", "map")] == [Sort.ARRAY, Sort.SCALAR, Sort.ARRAY]


def test_a_fault_in_a_formula_has_its_place_in_the_text():
    formula = "größe = x\r\ngröße * (x + j)"
    (found,) = refused(formula, r"in `x \+ j`", **TYPES)
    assert formula[slice(*found.span)] == "x + j"


@pytest.mark.parametrize(
    ("body", "mended"),
    [
        ("t = j\nx * (t + 1)", "t = j\nx * (f32(t + 1))"),
        ("j * 0.5", "f32(j) * 0.5"),
        ("sqrt(j)", "sqrt(f32(j))"),
        ("x if c else j", "x if c else f32(j)"),
        ("(j) / (2)", "(j) // (2)"),
        ("sqroot(x) + 1", "sqrt(x) + 1"),
        ("p.idd", "p.id"),
        (op("add", j, x, pos=[0, 0]), None),
        (op("truediv", j, 2), None),
        (op("sqroot", x), None),
        (op("member", sym("p"), "idd"), None),
        (node("Reduce", op("add"), sym("s"), j), None),
        (Draft("Regg", {}, {"value": x}), None),
        (op("neg", put(text("x[j]"), 1)), None),
        (node("Apply", node("Import", module="std", symbol="sofmax"), x), None),
    ],
)
def test_the_first_fix_mends_the_graph(body, mended):
    graph = program_graph(body, **TYPES)
    (found,) = elaborate(graph).diagnostics
    graph.apply(found.fixes[0].changes)
    assert elaborate(graph).diagnostics == ()
    assert mended is None or graph["formula"].data["text"] == mended


def test_a_node_with_no_settings_at_all_is_refused_not_fatal():
    nodes = [Node(kind, kind) for kind in KINDS]
    outputs = [Node(f"out {kind}", "Export", {"name": kind}, {"body": kind}) for kind in KINDS]
    result = elaborate(Graph([*nodes, *outputs]))
    assert {found.node.removeprefix("out ") for found in result.diagnostics} == set(KINDS)
