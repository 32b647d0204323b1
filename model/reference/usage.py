"""An example of each kind and each operator. The reference pages show them with what they give."""

import ast

from ikun.model.document.graph import Graph, Node
from ikun.model.language.kinds import KINDS
from ikun.model.operators import OPERATORS

SAMPLES = {
    "x": ("f32[n]", [1.0, -2.0, 3.0]),
    "k": ("i32[n]", [2, 0, 2]),
    "m": ("i32[r, n]", [[1, 2, 3], [4, 5, 6]]),
    "p": ("{a: f32, b: i32}[n]", [(0.5, 1), (1.5, 2), (2.5, 3)]),
}
"""The inputs that the examples read, with their types and values."""

_CHECKED = 'Choice(all(k >= 0), Seq(), Trap("negative"))'
_TWICE = "lambda v: 2 * v"

KIND_EXAMPLES = {
    "Constant": 'Extension(x, Constant(value=2), name="mul")',
    "FloatConstant": 'Reduce(max, FloatConstant(value="-inf"), x)',
    "BooleanConstant": "Choice(BooleanConstant(value=False), x, -x)",
    "StringConstant": 'Extension(p, StringConstant(value="b"), name="member")',
    "Symbol": 'Symbol(name="x", type="f32[n]")',
    "Export": 'Export(x + 1, name="out")',
    "Module": f'Module(Export({_TWICE}, name="twice"), name="mine"); Map(Import(module="mine", symbol="twice"), x)',
    "Import": 'Apply(Import(module="std", symbol="softmax"), x)',
    "Formula": 'Formula(text="d = x - mean(x)\\nmean(d * d)")',
    "Extension": 'Extension(x, name="abs")',
    "CrossLangCall": 'CrossLangCall(x[0], language="c", module_path="cube.h", function_name="cube", type="f32")',
    "Map": "Map(lambda a, b: a * f32(b), x, k)",
    "Filter": "Filter(lambda v: v > 0, x)",
    "Reduce": "Reduce(lambda number, digit: 10 * number + digit, 0, k)",
    "Lambda": 'Map(Lambda(row[0] + row[2], params=["row"]), m)',
    "Apply": "Apply(lambda a, b: a - b, x, 1)",
    "Closure": "Map(Closure(sub, 10), k)",
    "Compose": "Map(Compose(neg, abs), x)",
    "Return": 'Map(Lambda(Seq(Choice(v == 0, Return(-1), Seq()), 6 // v), params=["v"]), k)',
    "Choice": 'Map(Lambda(Choice(v != 0, 6 // v, 0), params=["v"]), k)',
    "Reg": "r = Reg(1); Repeat(10, StateUpdate(r, r * 2))",
    "StateUpdate": "StateUpdate(x[1], 0)",
    "Repeat": "a = Reg(0); b = Reg(1); Repeat(b < 50, Seq(StateUpdate(a, b), StateUpdate(b, a + b)))",
    "Seq": f"Seq({_CHECKED}, k)",
    "Trap": 'Choice(all(x >= 0), sqrt(x), Trap("negative"))',
    "Meta": 'Extension(Meta(iota(4) ** 2), k, name="get_index")',
    "WithContext": "WithContext(CpuContext(), x + 1)",
    "SafeContext": "WithContext(SafeContext(), u8(k) - 1)",
    "ComptimeContext": "WithContext(ComptimeContext(), sum(iota(101)))",
    **{f"{n}Context": f"WithContext({n}Context(), x - sum(x))" for n in ("Gpu", "Cpu", "Async", "Spatial", "Resource")},
    "WithConstraint": 'WithConstraint(x, TypeConstraint(type="f32[n]"))',
    "TypeConstraint": 'WithConstraint(200, TypeConstraint(type="u8"))',
    "EffectConstraint": 'WithConstraint(x[k], EffectConstraint(effect="ReadOnly"))',
    "OwnershipConstraint": 'a = WithConstraint(x, OwnershipConstraint(ownership="Owned")); Export(a * 2, name="x")',
    "AtomicConstraint": 'WithConstraint(StateUpdate(full(3, 0)[k], 1, combine="add"), AtomicConstraint())',
    "ResourceClone": "ResourceClone(x)",
    "ResourceDrop": "t = x * 2; Seq(ResourceDrop(t), k)",
    "LifeCycle": 't = Pipe(x * 2, "scratch"); Reduce(add, 0, LifeCycle(t, ResourceDrop(t)))',
    "Pipe": 'Map(neg, Pipe(x * 2, "doubled"))',
    "SoALayout": "Map(lambda q: q.a, SoALayout(p))",
    "AoSLayout": "AoSLayout(SoALayout(p))",
    "Tiled": "Tiled(transpose(m), size=32)",
    "Unrolled": "Unrolled(sum(x), factor=4)",
    "Vectorized": "Vectorized(x * 2, width=2)",
    "Scheduled": 'Scheduled(x * 2, candidate="map")',
    "TiledMap": f"TiledMap({_TWICE}, x, size=128)",
    "UnrolledMap": f"UnrolledMap({_TWICE}, x, factor=4)",
    "VectorizedMap": f"VectorizedMap({_TWICE}, x, width=4)",
    "SoAMap": "SoAMap(lambda v: (v, -v), k)",
    "GpuMap": f"GpuMap({_TWICE}, x)",
    "CpuMap": f"CpuMap({_TWICE}, x)",
}
"""A capitalised call is a node, with its ports in order and then its settings. All else is a Formula's text."""

_ARGUMENTS = {
    "div floordiv mod": "k - 5, 2", "min max": "x, 2", "clamp": "x, 0, 2", "fma": "x, x, 1", "isnan": "sqrt(x)",
    "and or": "x > 0, x < 2", "not": "x > 0", "bit_and bit_or bit_xor shl shr": "k + 4, 1", "bit_not popcount": "k + 5",
    "mulhi": "u8(k), 200", "bitcast": 'x, "u32"', "floor ceil round": "x / 2", "tuple array": "x[0], 7",
    "record": '"a", x[0], "b", 7', "member": 'p, "a"', "get_index": "x, k", "get_or": "x, 0, k + 1", "iota": "n",
    "tabulate": "lambda i, j: i * j, 2, n", "full": "2, x", "zip": "x, k", "unzip": "zip(x, k)", "permute": "m, 1, 0",
    "transpose len sum prod amax argmin": "m", "expand": "x, 1", "reshape": "m, n, r", "slice": "x, 1, n",
    "concat dot": "x, x", "shift roll": "x, 1, 0", "scan": "add, 0, x", "amin": "m, 1", "any all": "m > 1, 1",
    "udot": "u8(k + 200), u8(k)", "log log2 log1p sqrt rsqrt": "abs(x)", "f16 bf16 f32 f64 bool": "k",
    "f8e4m3 f8e5m2 tf32": "x / 3", "sort argsort": "x", "top_k": "x, 2", "where": "x > 0, x, 0", "clip": "x, max=2",
    "isinf isfinite": "1 / (x - 1)", "astype": "k, x.dtype", "promote": "f16(x)", "demote": "x / 3, f16(x)",
    "log10": "abs(x)", "arcsin arccos arctanh": "x / 4", "trunc": "x / 2", "bin_index": "x, -4, 4, 8",
    "subscript": 'm, ":, _:", -2', "take": "m, k, 1", "take_along_axis": "m, argmax(m, 1, True)", "swapaxes": "m, 0, 1",
    "moveaxis": "m, 0, -1", "expand_dims": "x, (0, 2)", "squeeze": "x[None]", "ravel tril triu": "m",
    "flip cumsum cumprod": "m, 1",
    "broadcast_to": "x, (2, n)", "concatenate stack": "(x, -x)", "pad": "x, (1, 2)", "arange": "1, 10, 4",
    "zeros ones": "(2, n)", "matmul": "m, m.T", "outer": "k, k", "einsum": '"ij,j->i", m, k',
    "conv": "x[None], [[[1, 1]]], padding=1", "conv_transpose": "x[None], [[[1, 2]]], stride=2",
    "max_pool avg_pool": "x, 2, stride=1", "split": "m, [1], axis=1", "repeat_elements": "k, 2", "around": "x / 3, 2",
    "arccosh": "abs(x)", "copysign": "2, x", "nan_to_num": "sqrt(x)", "limits": "f16", "vector_norm": "x",
    "layer_norm": "x, 1, 0, 1e-5", "rms_norm": "x, 1, 1e-5", "histogram": "k, 3", "blur_axis": "x, 0",
    "blur": "f32(m)", "hash": "k", "random random_normal": "7, iota(n)", "philox": "0, 0",
    "philox4x32": "(0, 0), (0, 0, 0, 0)",
}  # fmt: skip


def operator_example(name: str) -> str:
    """Of an operator or a function of `std`, in the notation of `KIND_EXAMPLES`."""
    arguments = next((text for names, text in _ARGUMENTS.items() if name in names.split()), None)
    arguments = arguments or ("x", "x, 2")[name in OPERATORS and OPERATORS[name].required > 1]
    return f'Extension({arguments}, name="{name}")' if name in ("and", "or", "not") else f"{name}({arguments})"


def example_graph(example: str) -> Graph:
    """The graph that an example describes, with its value as an output."""
    nodes = [Node(name, "Symbol", {"name": name, "type": type}) for name, (type, _) in SAMPLES.items()]
    named: dict[str, str] = {}

    def add(at: ast.expr) -> Node:
        if isinstance(at, ast.Call) and isinstance(at.func, ast.Name) and (kind := KINDS.get(at.func.id)):
            ids = [add(item).id for item in at.args]
            inputs = {p.name: tuple(ids[place:]) if p.many else ids[place] for place, p in enumerate(kind.ports)}
            settings = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in at.keywords}
            nodes.append(Node(f"n{len(nodes)}", kind.name, settings, inputs))
        else:
            wired = {
                part.id: named[part.id] for part in ast.walk(at) if isinstance(part, ast.Name) and part.id in named
            }
            nodes.append(Node(f"n{len(nodes)}", "Formula", {"text": ast.unparse(at)}, wired))
        return nodes[-1]

    for line in ast.parse(example).body:
        assert isinstance(line, ast.Assign | ast.Expr)
        last = add(line.value)
        if isinstance(line, ast.Assign):
            named[ast.unparse(line.targets[0])] = last.id
    return Graph(
        nodes if last.kind == "Export" else [*nodes, Node("out", "Export", {"name": "out"}, {"body": last.id})]
    )
