"""Random Formulas that are also NumPy programs, against NumPy. IKUN_NUMPY_PROGRAMS sets how many, for a wider run.

Every line but the last keeps to small whole numbers, so that an argmax or a comparison cannot turn on a rounding.
"""

import os
import re
from random import Random

import numpy as np
import pytest

import ikun
from ikun.model.editing.refactor import collapse_to_formula, expand_formula
from ikun.model.language.spellings import FOLDS, METHODS
from ikun.runtime import DEVICES
from tests.model.graphs import f32, program_graph, run_graph

PROGRAMS = int(os.environ.get("IKUN_NUMPY_PROGRAMS", "150"))
COMPILED_SHARE = 30  # one in so many programs also runs on the cpu device
STEPS = []


def step(least_rank=0, most_rank=5):
    """Registers `write(random, name, shape)`, which gives an expression in the array of that name."""

    def register(write):
        STEPS.append((write, range(least_rank, most_rank + 1)))
        return write

    return register


def axis(random, shape):
    return random.randrange(-len(shape), len(shape))


def axes(random, rank, least=1):
    return tuple(a - rank * random.randrange(2) for a in random.sample(range(rank), random.randint(least, rank)))


def called(random, name, x, *args, **keywords):
    """As a method where there is one, and else after `np.`."""
    given = [*map(str, args), *(f"{key}={value}" for key, value in keywords.items())]
    is_method = name in METHODS and random.random() < 0.5
    return f"({x}).{name}({', '.join(given)})" if is_method else f"np.{name}({', '.join([x, *given])})"


def fold(random, name, x, shape):
    keywords = {"keepdims": random.random() < 0.7} if random.random() < 0.5 else {}
    options = [None, axis(random, shape), *[axes(random, len(shape))] * (not name.startswith("arg"))]
    match random.randrange(4):
        case 0:
            return called(random, name, x, **keywords)
        case 1:
            return called(random, name, x, random.choice(options), **keywords)
    return called(random, name, x, **keywords, axis=random.choice(options))


@step(1)
def exact_fold(random, x, shape):
    name = random.choice([name for name in FOLDS if name not in ("mean", "var", "std")])
    operand = {"prod": f"np.sign({x})", "any": f"{x} > 1", "all": f"{x} > -3"}.get(name, x)
    return fold(random, name, operand, shape) + ".astype(np.float32)"


@step(1)
def against_its_fold(random, x, shape):
    return f"{x} - {called(random, random.choice(['sum', 'max', 'min']), x, axes(random, len(shape)), keepdims=True)}"


@step(1)
def running(random, x, shape):
    name, operand = random.choice([("cumsum", x), ("cumprod", f"np.sign({x} + 0.5)")])
    return called(random, name, operand, **random.choice([{}, {"axis": axis(random, shape)}]))


@step()
def elementwise(random, x, shape):
    template = random.choice(
        [
            "np.where(x > 0, x, -2 * x)", "np.clip(x, -1, 2)", "x.clip(None, 1)", "np.clip(x, a_min=0, a_max=None)",
            "np.sign(x)", "np.square(x)", "np.minimum(x, 1)", "np.maximum(x, -x)", "np.abs(x) - np.ones_like(x)",
            "np.floor(x / 2) + np.ceil(x / 4)", "np.trunc(x / 2)", "np.round(x / 2)", "np.mod(x, 3)",
            "np.power(x, 2) + np.zeros_like(x)", "np.full_like(x, 3) * x", "np.subtract(x, np.flip(x))",
            "np.isinf(1 / np.abs(x)).astype(np.float32)", "np.isfinite(1 / x).astype(x.dtype) + x",
            "np.where(np.isnan(x / x), 5, x)", "(x.astype(np.int32) // 2).astype('float32')",
            "np.logical_and(x > 0, np.logical_not(x > 2)).astype(np.float32)", "x * np.float32(x.size - x.ndim)",
        ]
    )  # fmt: skip
    return re.sub(r"\bx\b", x, template)


@step(1)
def subscript(random, x, shape):
    def item(n):
        start = random.randrange(n)
        stop, stride = random.randint(start + 1, n), random.randint(1, 3)
        first, last = random.choice([start, start - n, ""]), random.choice([stop, stop - n or "", ""])
        backwards = f"{random.choice([stop - 1, stop - 1 - n, ''])}:{random.choice([start - 1 if start else '', ''])}"
        listed = [random.randrange(-n, n) for _ in range(2)]
        options = [":", ":", f"{first}:{last}", f"{first}:{last}:{stride}", f"{backwards}:-{stride}"]
        return str(random.choice([*options, random.randrange(-n, n), random.randrange(-n, n), listed]))

    items, (start, stop) = [item(n) for n in shape], sorted(random.choices(range(len(shape) + 1), k=2))
    items = random.choice([items, items[: max(start, 1)], [*items[:start], "...", *items[stop:]]])
    for _ in range(random.choice([0, 0, 1, 2]) if len(shape) < 4 else 0):
        items.insert(random.randint(0, len(items)), random.choice(["None", "np.newaxis"]))
    return f"{x}[{', '.join(items)}]"


STEPS.append(STEPS[-1])


@step(1)
def reordered(random, x, shape):
    order, moved = axes(random, len(shape), len(shape)), axes(random, len(shape))
    return random.choice(
        [
            f"{x}.T",
            f"{x}.mT" if len(shape) > 1 else f"np.transpose({x})",
            called(random, "transpose", x, random.choice([order, list(order)])),
            f"{x}.transpose({', '.join(map(str, order))})",
            called(random, "swapaxes", x, axis(random, shape), axis(random, shape)),
            f"np.moveaxis({x}, {moved}, {order[: len(moved)]})",
            f"np.flip({x}, {random.choice([None, axis(random, shape), moved])})",
            f"np.roll({x}, {random.randint(-7, 7)}, axis={random.choice([None, axis(random, shape), moved])})",
            f"np.roll({x}, shift={tuple(random.randint(-3, 3) for _ in moved)}, axis={moved})",
        ]
    )


@step(1, 3)
def reshaped(random, x, shape):
    new = axes(random, len(shape) + 1)[:1]
    return random.choice(
        [
            f"{x}.reshape(-1)",
            f"{x}.flatten()",
            f"np.ravel({x})",
            f"{x}.reshape({x}.shape[-1], -1)",
            f"np.reshape({x}, (-1, 1, {x}.shape[0]))",
            f"{x}.reshape({x}.shape[::-1])",
            f"np.reshape({x}, {list(shape[::-1])})",
            f"np.expand_dims({x}, {new[0]})",
            f"np.expand_dims({x}, (0, -1))",
            called(random, "squeeze", f"np.expand_dims({x}, {new})", axis=new),
            f"np.broadcast_to({x}[..., None], ({''.join(f'{x}.shape[{a}], ' for a in range(len(shape)))}2))",
            f"{x} + np.arange({x}.shape[-1], dtype=np.float32)",
            f"{x}[..., None] * np.arange(7, -3, -4).astype(np.float32)",
            f"{x}[..., None] + np.arange(0.5, 2, 0.5, dtype=np.float32) * 2",
        ]
    )


@step(1, 3)
def joined(random, x, shape):
    along, brackets = axis(random, shape), random.choice(["[{}]", "({},)"])
    short = f"np.take({x}, [0], {along})"
    if random.random() < 0.5:
        arrays = ", ".join(random.choices([x, f"-{x}", short], k=random.randint(1, 4)))
        return f"np.concatenate({brackets.format(arrays)}, axis={random.choice([along, along, None])})"
    arrays = ", ".join(random.choices([x, f"-{x}", f"{x} + 1"], k=random.randint(1, 3)))
    return f"np.stack({brackets.format(arrays)}, {axis(random, (*shape, 1))})"


@step(1, 3)
def padded(random, x, shape):
    pairs = [(random.randint(0, 4), random.randint(0, 2)) for _ in shape]
    widths = random.choice([1, pairs[0], pairs, tuple(pairs), (pairs[0],)])
    modes = ["", ", constant_values=-2", ", 'edge'", ", mode='reflect'", ", mode='symmetric'", ", mode='wrap'"]
    return f"np.pad({x}, {widths}{random.choice(modes)})"


@step(1)
def triangle(random, x, shape):
    return f"np.{random.choice(['tril', 'triu'])}({x}{random.choice(['', ', 1', ', k=-1', ', 2'])})"


@step(1)
def ordered(random, x, shape):
    along = random.choice([None, axis(random, shape), axis(random, shape)])
    order = f"np.argsort(-{x}, axis={along}, kind='stable')"
    best = called(random, "argmax", x, axis(random, shape) if along is None else along, keepdims=True)
    taken = f"np.take_along_axis({x}, {order if along is None else random.choice([order, best])}, {along})"
    return random.choice([f"np.sort({x})", f"np.sort({x}, {along})", f"{order}.astype(np.float32)", taken, taken])


@step(1, 3)
def product(random, x, shape):
    own, other = "ijk"[: len(shape)], "".join(random.choice(pair) for pair in ["ia", "jb", "kc"][: len(shape)])
    letters = sorted(set(own + other))
    result = "".join(random.sample(letters, random.randint(0, min(len(letters), 3))))
    options = [
        f"np.einsum('{own},{other}->{result}', {x}, {x} + 1)",
        f"np.einsum('{own},{other}', {x}, -{x})",
        f"np.einsum('{own},{other},{own}->{result}', {x}, np.sign({x}), np.sign({x} - 1))",
        f"np.einsum('...k,...k->...', {x}, {x})",
        f"np.einsum('{own}->{own[::-1][: random.randint(0, 3)]}', {x})",
        f"np.outer({x}[..., 0], {x}[0])",
        f"{x} @ {x}[{'0, ' * (len(shape) - 1)}:]",
    ]
    if len(shape) > 1:
        matrix = f"{x}[{'-1, ' * (len(shape) - 2)}:]"
        options += [f"{x} @ {x}.mT", f"np.matmul({matrix}.T, {x})", f"{matrix}[:, 0] @ {x}"]
        options += [called(random, "dot", x, f"{x}.mT"), f"np.einsum('...ii->...i', {x}.mT @ {x})"]
    return random.choice(options)


def last_line(random, x, shape):
    if shape and random.random() < 0.3:
        return fold(random, random.choice(["mean", "var", "std"]), x, shape)
    ufuncs = "exp exp2 expm1 log log2 log10 log1p sqrt sin cos tanh sinh cosh arcsin arccos arctan arctanh reciprocal"
    unary, binary = random.choice(ufuncs.split()), random.choice(["arctan2", "hypot", "logaddexp"])
    return random.choice([x, x, f"np.{unary}({x} / 4 + 0.0)", f"np.{binary}({x} + 0.0, np.pi - {x})"])


def program(seed):
    """The text, the input, its type, and NumPy's answer."""
    random = Random(seed)
    shape = [random.randint(1, 5) for _ in range(random.randint(1, 3))]
    sizes = [random.choice([name, name, str(n)]) for name, n in zip("bnm", shape)]
    names = {"np": np, "t0": f32(np.random.default_rng(seed).integers(-4, 5, shape))}
    lines, x = [], "t0"
    with np.errstate(all="ignore"):
        for number in range(1, random.randint(2, 5)):
            write = random.choice([write for write, ranks in STEPS if names[x].ndim in ranks])
            text = write(random, x, names[x].shape)
            value = np.asarray(eval(text, names))
            if value.size <= 3000 and value.ndim <= 5:
                is_large, x = abs(value).max() > 50, f"t{number}"
                names[x] = np.asarray(value % 9 - 4) if is_large else value
                lines.append(f"{x} = ({text}) % 9 - 4" if is_large else f"{x} = {text}")
        lines.append(last_line(random, x, names[x].shape))
        return "\n".join(lines), names["t0"], f"f32[{', '.join(sizes)}]", np.asarray(eval(lines[-1], names))


def check(seed, run):
    text, given, type, want = program(seed)
    try:
        got = run(program_graph(text, t0=type), given)
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=2e-5)
    except Exception as error:
        error.add_note(f"seed {seed}, with t0: {type} of shape {given.shape}:\n{text}")
        raise


def test_the_interpreter_agrees_with_numpy():
    for seed in range(PROGRAMS):
        check(seed, lambda graph, given: run_graph(graph, t0=given)["out"])


def test_expanding_and_collapsing_keep_the_answer():
    def run(graph, given):
        before = set(graph)
        graph.apply(expand_formula(graph, "formula"))
        expanded = run_graph(graph, t0=given)["out"]
        if set(graph) - before:
            graph.apply(collapse_to_formula(graph, {"formula", *(set(graph) - before)}))
        np.testing.assert_array_equal(run_graph(graph, t0=given)["out"], expanded)
        return expanded

    for seed in range(PROGRAMS, PROGRAMS + PROGRAMS // 3):
        check(seed, run)


def test_compiled_code_agrees_with_numpy():
    if reason := DEVICES["cpu"].lacks():
        pytest.skip(reason)
    for seed in range(0, PROGRAMS, COMPILED_SHARE):
        check(seed, lambda graph, given: ikun.build(graph, on="cpu")(t0=given)["out"])
