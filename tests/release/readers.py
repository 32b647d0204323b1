"""The four readers of text, as the fuzzer sees them: what to call, where to start, and how to change an input."""

import ast
import json
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ikun import assets
from ikun.lowering.kernel import parse, text
from ikun.lowering.kernel.ops import OPS
from ikun.lowering.pipeline import lower
from ikun.model.document.file import dumps, load
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError
from ikun.model.ir.scalars import SCALARS
from ikun.model.language.kinds import KINDS, NODE_KEYS
from ikun.model.language.types import parse_type
from ikun.model.operators import OPERATORS
from ikun.model.reference.usage import KIND_EXAMPLES, example_graph
from tests.lowering.kernel.test_kernel_text import SAMPLE
from tests.model.formulas import CASES, VALUES
from tests.model.graphs import program_graph
from tests.model.test_chomsky import DOUBLE, XS
from tests.model.test_fuzz import opens_or_is_refused, survives

EXAMPLES = Path(assets.__file__).parent / "examples"
NUMBERS = [*map(str, (0, 1, -1, 33, 65536, 2**31, 2**63 - 1, -(2**63), 2**64, 10**400)), "1e308", "1e999", "0.5"]
TYPES = ["f32[n, 4]", "{x: F16, 'y z': (u8, bool[2])}[(m + 1) * n // 2 - 3]", "(float32,)", "{a: i64[k]}[0, 1]"]


class Reader(NamedTuple):
    read: Callable  # takes bytes
    seeds: Callable
    words: list[str]
    graft: Callable | None = None  # puts a part of one well-formed input into another; else raises ValueError


def read_type(data):
    written = data.decode(errors="replace")
    try:
        found = parse_type(written)
    except GraphError:
        return
    assert parse_type(str(found)) == found
    survives(program_graph("x", x=written))


def read_formula(data):
    survives(program_graph(data.decode(errors="replace"), **VALUES), VALUES)


def read_ir(data):
    try:
        module = parse.parse(data.decode(errors="replace"))
    except GraphError:
        return
    assert text.show(module, origins=True).startswith("module ")


def file_seeds():
    yield from (dumps(example_graph(example)) for example in KIND_EXAMPLES.values())
    yield from (path.read_text("utf-8") for path in sorted(EXAMPLES.glob("*.ikun.json")))
    yield json.dumps({"Map": [DOUBLE, {"Source": [0, XS]}]})


def ir_seeds():
    yield SAMPLE
    for name in "saxpy", "histogram", "foreign_call", "mandelbrot":
        program = elaborate(load(EXAMPLES / f"{name}.ikun.json")).checked()
        yield text.show(lower(program, "cuda").result.module)


def graft_json(host, donor, random):
    """Puts a value from either file, or a word, in place of another. Small changes to bytes seldom leave JSON."""
    document = json.loads(host)
    own, others = list(_places(document)), list(_places(json.loads(donor)))
    if not own or not others:
        raise ValueError("no part to change")
    holder, key = random.choice(own)
    alike = [other[name] for other, name in own + others if name == key]
    ids = [other[name] for other, name in own if name == "id"]
    fresh = [*KINDS] if key == "kind" else [*OPERATORS, *TYPES, *map(json.loads, NUMBERS)]
    holder[key] = json.loads(json.dumps(random.choice(random.choice([alike, ids or alike, fresh]))))
    return json.dumps(document)


def _places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        if key != "pos":
            yield value, key
            yield from _places(value[key])


def graft_formula(host, donor, random):
    """Puts an expression from the other formula, a name or a number in place of one, or a call around one."""

    def pick(source):
        parts = [part for part in ast.walk(ast.parse(source)) if isinstance(part, ast.expr)]
        return ast.get_source_segment(source, random.choice(parts))

    try:
        old, new = pick(host), pick(donor)
    except (SyntaxError, IndexError, RecursionError, MemoryError) as error:
        raise ValueError("not Python") from error
    name, number = random.choice([*OPERATORS]), random.choice(NUMBERS)
    choices = [
        f"({new})",
        f"({new})",
        random.choice([*VALUES]),
        number,
        name,
        f"{name}({old})",
        f"{name}({old}, {new})",
    ]
    return host.replace(old, random.choice(choices), 1)


_FILE_WORDS = {*KINDS, *NODE_KEYS, *(part.name for kind in KINDS.values() for part in (*kind.settings, *kind.ports))}
_SYNTAX = ["lambda e: ", " if ", " else ", " and ", " or ", "not ", "None", "True", "...", "axis=", "associative=True"]
READERS = {
    "file": Reader(
        opens_or_is_refused,
        file_seeds,
        [*map(json.dumps, sorted(_FILE_WORDS)), *NUMBERS, "null", "true", "NaN", "\\ud800", "\\u0000"],
        graft_json,
    ),
    "type": Reader(read_type, lambda: TYPES, [*SCALARS, *NUMBERS, "//", "[n]", "{x: ", "float32", "é"]),
    "formula": Reader(
        read_formula,
        lambda: CASES,
        [*OPERATORS, *NUMBERS, *_SYNTAX, "map(", "filter(", "reduce(", "**", "//", "<<", "inf", "nan", "\nw = "],
        graft_formula,
    ),
    "ir": Reader(read_ir, ir_seeds, [*OPS, *SCALARS, *NUMBERS, "yield ", "from ", "shared ", "blocks ", "\\ud800"]),
}
