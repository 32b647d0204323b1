"""Random kernels, where inlining a value or optimising in the wrong order would change the result."""

import random

import numpy as np

from ikun.lowering.kernel.builder import KernelBuilder
from ikun.lowering.kernel.ir import INDEX, Entry, Kernel, Module, Pointer, Region, Value
from ikun.lowering.kernel.parse import parse
from ikun.lowering.kernel.passes import KERNEL_PASSES
from ikun.lowering.kernel.text import show
from ikun.lowering.kernel.verify import verify_module
from ikun.lowering.plan import Plan
from ikun.lowering.target import TARGETS
from ikun.lowering.trace import Log, Lowered
from ikun.model.ir.scalars import BOOL, I32, I64, U32

SEEDS = range(12)
NAMES = ["", "", "", "", "sum", "x", "j", "chosen", "old_x", "min", "int"]
MEANINGS = {
    "add": lambda a, b: a + b, "sub": lambda a, b: a - b, "mul": lambda a, b: a * b, "bit_xor": lambda a, b: a ^ b,
    "bit_and": lambda a, b: a & b, "min": min, "lt": lambda a, b: a < b, "eq": lambda a, b: a == b,
    "and": lambda a, b: a and b, "or": lambda a, b: a or b, "not": lambda a: not a, "cast": int, "copy": int,
    "select": lambda c, a, b: a if c else b, "remainder": lambda a, b: a % b,
}  # fmt: skip


class Generator:
    def __init__(self, seed):
        self.rng, self.b = random.Random(seed), KernelBuilder()
        b = self.b
        self.memory = Value(Pointer(U32, "device"), "x")
        self.table = Value(Pointer(U32, "device", False), "table")
        b.body.arguments = [self.table, self.memory]
        self.values = [b.load(self.table, at) for at in range(3)]
        self.variables = [b.variable(self.value(), self.name()) for _ in range(2)]
        self.arrays = [b.local(U32, 4, "items"), self.memory]
        self.single = b.local(U32, 1, "single")
        for array, at in [*((self.arrays[0], at) for at in range(4)), (self.single, 0)]:
            b.store(array, at, self.value())
        self.statements(25, 3)
        for at, value in enumerate([*map(b.load, self.variables), b.load(self.arrays[0], 1), self.value()]):
            b.store(self.memory, 4 + at, value)
        entries = [Entry(f"k{seed}", I32, {}, 1, ""), Entry(f"k{seed}_wide", I64, {}, 1, "")]
        self.kernel = Kernel(f"k{seed}", "", b.body, None, entries[: 1 + seed % 2])

    def name(self):
        return self.rng.choice(NAMES)

    def value(self):
        """Most values are used once, and soon."""
        rng = self.rng
        if rng.random() < 0.1:
            return self.b.const(rng.choice([0, 1, 2, 0x9E3779B9]), U32)
        at = rng.randrange(max(len(self.values) - 4, 0), len(self.values))
        return self.values.pop(at) if rng.random() < 0.6 and len(self.values) > 3 else self.values[at]

    def offset(self):
        b = self.b
        if self.rng.random() < 0.5:
            return self.rng.randrange(4)
        return b.cast(b.prim("remainder", self.value(), b.const(4, U32)), INDEX)

    def condition(self):
        b, kind = self.b, self.rng.choice(["lt", "lt", "lt", "eq", "and", "or", "not", "const"])
        if kind == "const":
            return b.const(self.rng.random() < 0.5, BOOL)
        if kind in ("lt", "eq"):
            return b.prim(kind, self.value(), self.value())
        return b.prim(kind, *(self.condition() for _ in range(1 if kind == "not" else 2)))

    def region(self, depth, yields=0, prologue=None):
        outer = list(self.values)
        with self.b.inside(Region()) as region:
            self.statements(self.rng.choice([0, 1, 2, 6]), depth - 1)
            region.yields = [self.value() for _ in range(yields)] if prologue is None else prologue()
        self.values = outer
        return region

    def statements(self, count, depth):
        for _ in range(count):
            made = self.statement(self.rng.randrange(16 if depth > 0 else 11), depth)
            for value in made if isinstance(made, list) else [made] * isinstance(made, Value):
                value.name = self.name()
                self.values.append(value)

    def statement(self, kind, depth):
        rng, b = self.rng, self.b
        match kind:
            case 0 | 1 | 2:
                return b.prim(rng.choice(["add", "sub", "mul", "bit_xor", "min"]), self.value(), self.value())
            case 3:
                return b.load(rng.choice(self.variables))
            case 4:
                return b.load(rng.choice([*self.arrays, self.table]), self.offset())
            case 5:
                return b.store(rng.choice(self.variables), None, self.value())
            case 6:
                return b.store(rng.choice(self.arrays), self.offset(), self.value())
            case 7:
                return b.make("atomic", U32, self.memory, self.offset(), self.value(), attr="add")
            case 8:
                return b.prim("select", self.condition(), self.value(), self.value())
            case 9:
                return rng.choice([lambda: b.load(self.single, 0), lambda: b.store(self.single, 0, self.value())])()
            case 10:
                return b.make("copy", U32, self.value())
            case 11 | 12 | 13:
                condition, yields = self.condition(), rng.choice([0, 1, 1, 2])
                made = b.branch(condition, self.region(depth, yields), self.region(depth, yields))
                return made or b.branch(condition, self.region(depth), Region())
            case 14:
                stop, outer = self.offset(), list(self.values)
                with b.loop("j", 0, stop) as counter:
                    self.values.append(b.cast(counter, U32))
                    self.statements(5, depth - 1)
                self.values = outer
            case 15:
                rounds = b.variable(b.const(0, U32), "rounds")

                def test():
                    return [b.prim("and", b.prim("lt", b.load(rounds), b.const(3, U32)), self.condition())]

                tested, body = self.region(depth, prologue=test), self.region(depth)
                with b.inside(body):
                    b.store(rounds, None, b.add(b.load(rounds), b.const(1, U32)))
                b.repeat(tested, body)
        return None


def interpret(region, known):
    for op in region.ops:
        args = [known[operand] for operand in op.operands]
        match op.name:
            case "const":
                results = [op.attr]
            case "variable" | "local":
                results = [[args[0]] if op.name == "variable" else [None] * args[0]]
            case "load":
                results = [args[0][sum(args[1:])]]
            case "store":
                args[0][sum(args[1:-1])], results = args[-1], []
            case "atomic":
                results = [args[0][args[1]]]
                args[0][args[1]] = (results[0] + args[2]) % 2**32
            case "if":
                results = interpret(op.regions[0 if args[0] else 1], known)
            case "for":
                for counter in range(*args):
                    interpret(op.regions[0], known | {op.regions[0].arguments[0]: counter})
            case "while":
                while interpret(op.regions[0], known)[0]:
                    interpret(op.regions[1], known)
            case _:
                results = [MEANINGS[op.name](*args) % 2**32]
        known.update(zip(op.results, results) if op.results else ())
    return [known[value] for value in region.yields]


def optimised(module, target):
    lowered = Lowered(module, Plan("random", None, {}, (), {}, (), ()))
    for step in KERNEL_PASSES:
        before = lowered.module, show(lowered.module, origins=True)
        lowered = step.run(lowered, Log(TARGETS[target]))
        verify_module(lowered.module)
        assert show(before[0], origins=True) == before[1], f"{step.name} changed its input"
    return lowered.module


def test_random_kernels_run_as_written_before_and_after_the_passes(bench):
    module = Module("random", [Generator(seed).kernel for seed in SEEDS])
    assert show(parse(show(module))) == show(module)
    for version in (module, optimised(module, bench.target)):
        bench.load(version)
        for original, kernel in zip(module.kernels, version.kernels):
            for trial in range(3):
                table, memory = np.random.default_rng(trial).integers(0, [7, 2**32, 3][trial], (2, 8), np.uint32)
                want = memory.tolist()
                interpret(original.body, dict(zip(original.body.arguments, [table.tolist(), want])))
                given = {"table": table, "x": memory}
                bench.run(kernel.entries[-1].name, *(given[buffer.name] for buffer in kernel.body.arguments))
                assert memory.tolist() == want, f"{kernel.name}, {'as written' if version is module else 'optimised'}"
