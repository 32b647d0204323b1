"""Random nests of guards, ragged loops and folds, against plain Python that computes one element at a time."""

import contextlib
import operator
import random
from functools import reduce
from itertools import accumulate

import numpy as np
import pytest

from ikun.model.errors import RunError
from ikun.model.evaluate import core, sequential
from tests.model.graphs import fn, i64, loop, node, op, put, reg, run, same, seq, sym, text, under, when


class Stop(Exception):
    pass


def at(items, index):
    if not 0 <= index < len(items):
        raise Stop
    return items[index]


def divided(a, b):
    return a // at([b] if b else [], 0)


class Maker:
    """Each method gives a node, and a function from the names' values to what it means. Numbers stay below 23."""

    def __init__(self, seed):
        self.random, self.count, self.made = random.Random(seed), 0, []

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def number(self, names, depth):
        shared = [made for needs, made in self.made if needs <= names.keys()]
        if shared and self.random.random() < 0.15:
            return self.random.choice(shared)
        if depth <= 0:
            name, constant = self.random.choice(list(names)), self.random.randrange(-1, 5)
            if self.random.random() < 0.25:
                return op("i64", constant), lambda env: constant
            return names[name], lambda env: env[name]
        forms = [
            self.arithmetic,
            self.choice,
            self.choice,
            self.element,
            self.total,
            self.fold,
            self.repeat,
            self.early,
        ]
        self.made.append((set(names), self.random.choice(forms)(names, depth - 1)))
        return self.made[-1][1]

    def function(self, names, depth, count=1, body=None):
        params = [self.name() for _ in range(count)]
        draft, meaning = (body or self.number)(names | {param: sym(param) for param in params}, depth)
        return fn(" ".join(params), draft), lambda env: lambda *args: meaning(env | dict(zip(params, args)))

    def test(self, names, depth):
        (a, first), (b, second) = self.number(names, depth), self.number(names, 0)
        name = self.random.choice(["lt", "ne", "ge"])
        return op(name, a, b), lambda env: getattr(operator, name)(first(env), second(env))

    def arithmetic(self, names, depth):
        (a, first), (b, second) = self.number(names, depth), self.number(names, depth)
        name, apply = self.random.choice([("add", operator.add), ("mul", operator.mul), ("floordiv", divided)])
        return text("a % 23 - 2", a=op(name, a, b)), lambda env: apply(first(env), second(env)) % 23 - 2

    def choice(self, names, depth, arm=None):
        (c, cond), (a, first), (b, second) = (
            self.test(names, depth),
            *((arm or self.number)(names, depth) for _ in "ab"),
        )
        if arm:  # sizes that cannot be compared while editing
            a, b = (node("Filter", text("lambda _: True"), array) for array in (a, b))
        return when(c, a, b), lambda env: first(env) if cond(env) else second(env)

    def early(self, names, depth):
        (c, cond), (a, first), (b, second) = (
            self.test(names, depth),
            self.number(names, depth),
            self.number(names, depth),
        )
        body = seq(when(c, node("Return", a), seq()), b)
        return node("Apply", fn("", body)), lambda env: first(env) if cond(env) else second(env)

    def element(self, names, depth):
        (x, items), (i, index) = self.array(names, depth), self.number(names, depth - 1)
        if self.random.random() < 0.3:
            return op("get_index", x, i), lambda env: at(items(env), index(env))
        return op("get_or", x, 3, i), lambda env: dict(enumerate(items(env))).get(index(env), 3)

    def total(self, names, depth):
        x, items = self.array(names, depth)
        formula, meaning = self.random.choice(
            [
                ("sum(x) % 23", lambda found: sum(found) % 23),
                ("len(x) % 23", lambda found: len(found) % 23),
                ("argmax(x) % 23 if len(x) > 0 else 1", lambda found: found.index(max(found)) % 23 if found else 1),
                ("reduce(lambda l, r: r, 2, x, associative=True)", lambda found: [2, *found][-1]),
            ]
        )
        return text(formula, x=x), lambda env: meaning(items(env))

    def fold(self, names, depth):
        (f, step), (x, items), (a, start) = (
            self.function(names, depth, 2),
            self.array(names, depth),
            self.number(names, 0),
        )
        return node("Reduce", f, a, x), lambda env: reduce(step(env), items(env), start(env))

    def repeat(self, names, depth):
        (a, start), (c, count), name = self.number(names, depth - 1), self.number(names, 0), self.name()
        value, left = reg(a), reg(op("mod", c, 4))
        s, step = self.number(names | {name: value}, depth)
        counting = loop(op("gt", left, 0), put(value, s), put(left, -1, combine="add"))
        draft = self.random.choice([op("get_index", counting, 0), loop(op("mod", c, 4), put(value, s))])
        return draft, lambda env: reduce(lambda old, _: step(env | {name: old}), range(count(env) % 4), start(env))

    def array(self, names, depth):
        if depth <= 0:
            n, count = self.number(names, 0)
            return self.random.choice(
                [
                    (sym("x"), lambda env: env["x"]),
                    (text("iota(a % 5)", a=n), lambda env: list(range(count(env) % 5))),
                    (text("table[a % m]", a=n), lambda env: env["table"][count(env) % len(env["table"])]),
                ]
            )
        form = self.random.randrange(6)
        if form == 0:
            return self.choice(names, depth - 1, self.array)
        x, items = self.array(names, depth - 1)
        if form == 1:
            f, keep = self.function(names, depth - 1, body=self.test)
            return node("Filter", f, x), lambda env: list(filter(keep(env), items(env)))
        if form == 2:
            f, step = self.function(names, depth - 1, 2)
            return op("scan", f, op("i64", 1), x), lambda env: list(accumulate(items(env), step(env), initial=1))[1:]
        if form == 3:
            y, more = self.array(names, depth - 1)
            return op("concat", x, y), lambda env: items(env) + more(env)
        if form == 4:
            counts = under("Atomic", put(text("full(3, i64(0))[x % 3]", x=x), x, combine="max"))
            return counts, lambda env: [max([0, *(e for e in items(env) if e % 3 == bin)]) for bin in range(3)]
        f, apply = self.function(names, depth - 1)
        return node("Map", f, x), lambda env: list(map(apply(env), items(env)))


def check(seed):
    """Whether the graph ran to its end."""
    maker, rng = Maker(seed), np.random.default_rng(seed)
    values = {"x": rng.integers(-1, 6, rng.integers(0, 5)), "table": rng.integers(0, 9, (7, 6))}
    cell, meaning = maker.function({"first": text("row[0]")}, maker.random.randint(1, 4))
    body = node("Map", fn("row", node("Map", cell, sym("row"))), sym("table"))
    env = {name: value.tolist() for name, value in values.items()}
    try:
        want = [list(map(meaning(env | {"first": row[0]}), row)) for row in env["table"]]
    except Stop:  # an error in a value that nothing needs may go unreported
        with contextlib.suppress(RunError):
            run(body, **values)
        return False
    same(run(body, **values), i64(want))
    return True


@pytest.mark.parametrize(("first_seed", "lanes"), [(0, 1 << 18), (1000, 16)])
def test_the_interpreter_agrees(first_seed, lanes, monkeypatch):
    monkeypatch.setattr(core, "_MOST_LANES", lanes)
    monkeypatch.setattr(sequential, "_FEWEST_TO_PACK", 2)
    assert sum(map(check, range(first_seed, first_seed + 60))) > 30
