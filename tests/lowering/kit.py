"""Runs a graph on both simulators against the interpreter, and reads what the compilers made of it."""

import re
from typing import NamedTuple

import numpy as np
import pytest

from ikun import compile
from ikun.lowering import plan
from ikun.lowering.choice.decision import evaluator
from ikun.model.elaborate import elaborate
from ikun.model.evaluate import evaluate
from ikun.model.ir import size_expr
from ikun.model.ir.scalars import SCALARS
from ikun.runtime import build, nvrtc
from ikun.runtime.calling.compare import compare, parts
from tests.model.graphs import export, graph_of, sym, text

DEVICES = ("cuda-sim", "metal-sim")


def graph(outputs, **types):
    """`outputs` is the body of `out`, or a dict of bodies. Text is a Formula."""
    bodies = outputs if isinstance(outputs, dict) else {"out": outputs}
    exports = (export(name, text(body) if isinstance(body, str) else body) for name, body in bodies.items())
    return graph_of(*exports, *(sym(name, type) for name, type in types.items() if type))


def inputs_of(subject, seed=0, only=None, **sizes):
    """Small whole numbers, so that most results are exact in any order. A scalar input may be among `sizes`."""
    rng, given = np.random.default_rng(seed), {}
    for node in subject.nodes():
        if node.kind != "Symbol" or "type" not in node.data or (only and node.data["name"] not in only):
            continue
        name, (element, _, axes) = node.data["name"], node.data["type"].partition("[")
        shape = tuple(eval(axis, {}, sizes) for axis in axes.rstrip("]").split(",") if axis)
        fields = [(field, SCALARS[kind].numpy_name) for field, kind in re.findall(r"(\w+): (\w+)", element)]
        given[name] = np.zeros(shape, fields or SCALARS[element].numpy_name)
        for _, part in parts(name, given[name]):
            part[...] = sizes.get(name, rng.integers(0 if part.dtype.kind in "ub" else -4, 5, shape))
    return given


def agrees(subject, *all_sizes, devices=DEVICES):
    program = elaborate(subject).checked()
    for device in devices:
        kernel = build(subject, on=device)
        for sizes in all_sizes:
            given = inputs_of(subject, only=[argument.name for argument in program.inputs], **sizes)
            wanted = evaluate(program, given)
            for output, got in kernel(**given).items():
                for (name, part), (_, want) in zip(parts(output, got), parts(output, wanted[output])):
                    verdict = compare(part, want)
                    assert verdict.agrees, f"{name} on {device} at {sizes}: {verdict.message}"


def rules(subject, target="cuda"):
    """The names of the rules that the schedule pass used."""
    stages = compile(subject, target).lowering.stages
    return {firing.rule.name for stage in stages if stage.name == "schedule" for firing in stage.log.firings}


def warnings(subject, target="cuda"):
    return [found.message for found in compile(subject, target).lowering.diagnostics]


class Launched(NamedTuple):
    entry: str
    threads: int = 0
    buffers: tuple = ()
    kernel: str = ""


def trace(subject, **options):
    return [each.entry for each in launches(subject, **options)]


def launches(subject, aligned=True, target="cuda", **sizes):
    """What the host does for those sizes: each launch, and a "copy" for each copy."""

    class Values(dict):
        def __missing__(self, key):
            return aligned if isinstance(key, size_expr.Aligned) else sizes[key.name]

    values, done = Values(), []

    def run(steps):
        for step in steps:
            match step:
                case plan.Let():
                    values[step.variable] = size_expr.evaluate(step.value, values)
                case plan.Branch():
                    run(step.then if size_expr.evaluate(step.condition, values) else step.otherwise)
                case plan.While():
                    while size_expr.evaluate(step.condition, values):
                        run(step.body)
                case plan.Copy():
                    done.append(Launched("copy"))
                case plan.Launch():
                    variant = next(each for each in step.variants if size_expr.evaluate(each.when, values))
                    threads = size_expr.evaluate(size_expr.product(*variant.grid, *variant.block), values)
                    done.append(Launched(variant.entry, threads, step.buffers, step.name))

    run(compile(subject, target).lowering.result.plan.steps)
    return done


class Ptx:
    """The entry that is launched first at those sizes, compiled for sm_90."""

    def __init__(self, subject, **sizes):
        if not nvrtc.available():
            pytest.skip("needs NVRTC")
        self.entry = next(step for step in trace(subject, **sizes) if step != "copy")
        assembly = nvrtc.assemble(compile(subject, "cuda").source)
        self.text, self.resources = assembly.entry_ptx(self.entry), assembly.resources[self.entry]
        self.local_bytes = max(each.stack for name, each in assembly.resources.items() if not name.endswith("i64"))

    def count(self, pattern, text=None):
        return len(re.findall(rf"^\s*(?:@!?%p\d+ )?(?:{pattern})", self.text if text is None else text, re.M))

    def wide(self, access, text=None):
        """How many accesses of 16 bytes there are, of a kind such as `ld.global`."""
        return self.count(rf"{re.escape(access)}(\.nc)?\.(v4\.[fbus]32|v2\.[fbus]64)", text)

    @property
    def loop(self):
        """Of the stretches that a branch goes back over, the one with the most multiply-adds."""
        labels = {found[1]: found.start() for found in re.finditer(r"^(\$\w+):", self.text, re.M)}
        jumps = re.finditer(r"bra(?:\.uni)?\s+(\$\w+);", self.text)
        return max((self.text[labels[jump[1]] : jump.start()] for jump in jumps), key=lambda text: text.count("fma"))


def chosen(subject, target="cuda", **sizes):
    """The innermost candidates that run at those sizes, each with its layout there."""
    ran, value = {each.kernel for each in launches(subject, target=target, **sizes)}, sizes_of(sizes)
    decisions = (each for stage in compile(subject, target).lowering.stages for each in stage.log.decisions)
    planned = [each for decision in decisions for each in decision.planned if ran & set(each.launches)]
    return [(each.name, each.layout(value).mapped(value)) for each in planned if each.name != "stored apart"]


def schedules(subject, **sizes):
    return [name for name, _ in chosen(subject, **sizes)]


def sizes_of(sizes):
    return evaluator({size_expr.Variable(name): size for name, size in sizes.items()})
