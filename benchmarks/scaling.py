"""How time and memory grow with the graph, and how soon a graph that is past a limit is refused.

    python benchmarks/scaling.py [--check] [--only growth|commands|refusals] [--shape NAME] [--largest NODES]

Each figure comes from a process of its own. Times are processor times, which other work on the machine disturbs less
than it does wall times. Needs Linux or macOS.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from time import process_time
from typing import Any, NamedTuple

SIZES = (500, 5_000, 50_000)
STEPS = ("load", "check", "emit", "save")
MOST_GROWTH = 20  # for ten times the nodes; twice the proportion allows for caches and for sorting
PATIENCE = 300  # seconds of processor time


class Draft:
    """The nodes of a graph file with the input `x`."""

    def __init__(self) -> None:
        self.nodes: list[dict[str, Any]] = [{"id": "x", "kind": "Symbol", "name": "x", "type": "f32[n]"}]

    def add(self, kind: str, inputs: dict[str, Any] | None = None, **settings: Any) -> str:
        self.nodes.append({"id": (id := f"n{len(self.nodes)}"), "kind": kind, **settings, "inputs": inputs or {}})
        return id

    def operator(self, name: str, *args: str) -> str:
        return self.add("Extension", {"args": args}, name=name)

    def number(self) -> str:
        """A constant that is like no other, so that nothing is shared."""
        return self.add("FloatConstant", value=1 + len(self.nodes) / 65536)

    def text(self, output: str) -> str:
        self.add("Export", {"body": output}, name="y")
        return json.dumps({"format": "ikun-graph", "version": 1, "nodes": self.nodes})


def repeat(d: Draft, last: str) -> str:
    state = d.add("Reg", {"value": last})
    step = d.add("Formula", {"u": state, "c": d.number()}, text="u + c * shift(u, 1, 0)")
    return d.add(
        "Repeat", {"count": d.add("Constant", value=3), "body": d.add("StateUpdate", {"target": state, "value": step})}
    )


Link = Callable[[Draft, str], str]
SHAPES: dict[str, Link] = {
    "chain": lambda d, last: d.operator("tanh", d.operator("add", d.operator("mul", last, d.number()), "x")),
    "fan": lambda d, last: d.operator("add", last, d.operator("sin", d.operator("mul", "x", d.number()))),
    "diamonds": lambda d, last: d.operator("add", d.operator("sin", last), d.operator("cos", last)),
    "maps": lambda d, last: d.add("Map", {"f": d.add("Formula", text="lambda v: tanh(v)"), "x": [last]}),
    "folds": lambda d, last: d.operator("truediv", last, d.operator("sum", d.operator("exp", last))),
    "filters": lambda d, last: d.add(
        "Filter", {"f": d.add("Formula", {"c": d.number()}, text="lambda v: v < c"), "x": last}
    ),
    "repeats": repeat,
}


def linked(link: Link, nodes: int) -> str:
    draft, last = Draft(), "x"
    while len(draft.nodes) < nodes - 1:
        last = link(draft, last)
    return draft.text(last)


def formula(text: str, under: str | None = None) -> str:
    draft = Draft()
    last = draft.add("Formula", text=text)
    return draft.text(draft.add(under, {"body": last}) if under else last)


def doubling_calls() -> str:
    draft = Draft()
    last = draft.add("Formula", text="lambda v: sin(v)")
    for _ in range(60):
        last = draft.add("Compose", {"f": last, "g": last})
    return draft.text(draft.add("Apply", {"func": last, "args": ["x"]}))


def long_formulas() -> str:
    return linked(lambda d, last: d.add("Formula", {"a": last}, text=f"a = a + {len(d.nodes)}\n" * 4000 + "a"), 200)


def wide_tuple() -> str:
    return formula("t = (x, x)\n" + "t = (t, t)\n" * 30 + "t")


PAST_LIMITS: dict[str, Callable[[], str]] = {
    "a file of 65 MB": lambda: formula("x") + " " * (65 << 20),
    "700,000 nodes in 61 MB": lambda: linked(lambda d, last: d.operator("sin", last), 700_000),
    "JSON nested 100,000 deep": lambda: "[" * 100_000,
    "a Formula of 65 KB": lambda: formula("x + " * (65 << 8) + "x"),
    "a Formula nested 20,000 deep": lambda: formula("(" * 20_000 + "x" + ")" * 20_000),
    "a Formula with 60,000 signs": lambda: formula("-" * 60_000 + "x"),
    "formulas of 4 million words and signs": long_formulas,
    "a tuple of 2^31 parts": wide_tuple,
    "a literal of 9^9^9": lambda: formula("x + 9 ** 9 ** 9"),
    "2^60 inlined calls": doubling_calls,
    "a function that calls itself": lambda: formula("(lambda f: f(f))(lambda f: f(f))"),
    "a Meta of 10^12 elements": lambda: formula("sum(iota(10 ** 12))", "Meta"),
    "a Meta of 10^8 sines": lambda: formula("sum(sin(f64(iota(10 ** 8))))", "Meta"),
    "a Meta of 10^7 rounds in order": lambda: formula("reduce(lambda s, i: s * s + i, 1, iota(10 ** 7))", "Meta"),
    "a table of 2^21 elements": lambda: formula("iota(2 ** 21)", "Meta"),
}


class Process(NamedTuple):
    status: int
    output: str
    seconds: float
    megabytes: float


def python(*arguments: object) -> Process:
    def limit() -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (PATIENCE, PATIENCE))

    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, preexec_fn=limit) as child:
        assert child.stdout
        output = child.stdout.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    megabytes = usage.ru_maxrss / (1 << 20 if sys.platform == "darwin" else 1 << 10)
    return Process(os.waitstatus_to_exitcode(status), output, usage.ru_utime + usage.ru_stime, megabytes)


def time_steps(path: Path) -> dict[str, float]:
    """`check` is the editor's type check. `emit` goes on from there to the CUDA source."""
    from ikun.emit import compile_program
    from ikun.model.document.file import load, save
    from ikun.model.elaborate import elaborate

    seconds = {}

    def timed(step: str, function: Callable[..., Any], *arguments: Any) -> Any:
        start, result = process_time(), function(*arguments)
        seconds[step] = process_time() - start
        return result

    graph = timed("load", load, path)
    timed("emit", compile_program, timed("check", elaborate, graph).checked(), "cuda")
    timed("save", save, graph, path)
    return seconds


def growth(path: Path, shapes: list[str], largest: int) -> Iterator[bool]:
    print(f"\n{'shape':10}{'nodes':>7}{''.join(f'{step:>8} s' for step in STEPS)}{'MB':>7}")
    for shape in shapes:
        before: dict[str, float] = {}
        for nodes in (size for size in SIZES if size <= largest):
            path.write_text(linked(SHAPES[shape], nodes))
            done = python(__file__, "--time-steps", path)
            if done.status:
                print(f"{shape:10}{nodes:7}  MISSED: {(done.output.splitlines() or ['it took too long'])[-1]}")
                yield False
                break
            figures = json.loads(done.output) | {"memory": done.megabytes}
            steep = [name for name, figure in before.items() if figures[name] > MOST_GROWTH * max(figure, 0.01)]
            verdict = f"  MISSED: {', '.join(steep)} outgrew the graph" if steep else ""
            print(f"{shape:10}{nodes:7}{''.join(f'{figures[s]:10.3f}' for s in STEPS)}{done.megabytes:7.0f}{verdict}")
            before = figures
            yield not steep
            if steep:
                break


def commands(path: Path) -> Iterator[bool]:
    print(f"\n{'the whole process, best of three':52}{'s':>6}{'limit':>7}")

    def best(*arguments: object, rounds: int = 3) -> float:
        done = [python("-m", "ikun", *arguments) for _ in range(rounds)]
        return min(one.seconds if one.status == 0 else float("inf") for one in done)

    def row(title: str, seconds: float, limit: float) -> bool:
        print(f"{title:52}{seconds:6.2f}{limit:7}{'  MISSED' * (seconds > limit)}")
        return seconds <= limit

    yield row("ikun --help", best("--help"), 0.3)
    examples = (Path(__file__).parents[1] / "assets" / "examples").glob("*.ikun.json")
    ranked = sorted(examples, key=lambda example: best("emit", example, "--target", "cuda", rounds=1))
    for title, example in ("median", ranked[len(ranked) // 2]), ("slowest", ranked[-1]):
        title = f"ikun emit, the {title} example ({example.name.partition('.')[0]})"
        yield row(title, best("emit", example, "--target", "cuda"), 0.6)
    for title, shape, nodes in ("a chain of 5,000 nodes", "chain", 5000), ("60 diamonds in a row", "diamonds", 182):
        path.write_text(linked(SHAPES[shape], nodes))
        yield row(f"ikun emit, {title}", best("emit", path, "--target", "cuda"), 3)


def refusals(path: Path) -> Iterator[bool]:
    print(f"\n{'ikun check refuses, within 2 s and 1 GB':40}{'s':>6}{'MB':>7}")
    for title in PAST_LIMITS:
        python(__file__, "--write", title, path)  # here it would raise the memory that each child starts with
        done = python("-m", "ikun", "check", path)
        holds = done.status == 1 and "Traceback" not in done.output and done.seconds < 2 and done.megabytes < 1024
        message = done.output.partition("\n")[0].removeprefix("error: ")
        print(f"{title:40}{done.seconds:6.2f}{done.megabytes:7.0f}  {'' if holds else 'MISSED  '}{message:.90}")
        yield holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--check", action="store_true", help="exit with 1 if a limit is missed")
    parser.add_argument("--only", choices=["growth", "commands", "refusals"])
    parser.add_argument("--shape", choices=SHAPES, action="append")
    parser.add_argument("--largest", type=int, default=SIZES[-1], metavar="NODES")
    parser.add_argument("--time-steps", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--write", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.time_steps:
        print(json.dumps(time_steps(options.time_steps)))
        return 0
    if options.write:
        Path(options.write[1]).write_text(PAST_LIMITS[options.write[0]]())
        return 0
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "graph.ikun.json"
        # An installed package has its bytecode, whatever this shell says about writing it.
        os.environ.update(PYTHONPYCACHEPREFIX=folder, PYTHONDONTWRITEBYTECODE="")
        path.write_text(formula("x + sum(iota(3))", "Meta"))
        python("-m", "ikun", "check", path)
        parts = {
            "commands": commands(path),
            "refusals": refusals(path),
            "growth": growth(path, options.shape or list(SHAPES), options.largest),
        }
        verdicts = [holds for name, part in parts.items() if options.only in (None, name) for holds in part]
    print(f"\n{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}")
    return int(options.check and not all(verdicts))


if __name__ == "__main__":
    sys.exit(main())
