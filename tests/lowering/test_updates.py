"""A Repeat that changes a little of an array in each round does not copy the rest."""

import pytest

import ikun
from ikun.model.ir.size_expr import Variable
from tests.lowering.kit import DEVICES, agrees, graph
from tests.lowering.work import work_of
from tests.model.graphs import fn, loop, node, op, put, reg, text, under, when


def counting(count, start, step):
    """`step(at)` gives the next array, where `at` makes a Formula in the array `u` and the counter `i`."""
    ports = {"u": reg(text(start)), "i": reg(text("i64(1)"))}

    def at(formula, **more):
        return text(formula, **{name: wired for name, wired in (ports | more).items() if name in formula})

    return op("get_index", loop(text(count), put(ports["u"], step(at)), put(ports["i"], at("i + 1"))), 0)


def swap(at):
    return put(at("v[i - 1]", v=put(at("u[i]"), at("u[i - 1]"))), at("u[i]"))


def read_back(at):
    first = put(at("u[i]"), at("u[i - 1]"), combine="add")
    return put(at("v[0]", v=first), at("v[i] - v[0]", v=first))


STEPS = {
    "one": lambda at: put(at("u[i]"), at("u[i - 1] - u[i]")),
    "swap": swap,
    "read back": read_back,
    "in one arm": lambda at: when(at("u[i] < u[i - 1]"), swap(at), at("u")),
    "nested arms": lambda at: when(
        at("u[0] > 2"), put(at("u[0]"), -3), when(at("u[i] > 0"), at("u"), put(at("u[0]"), 1, combine="add"))
    ),
}


def cost(subject, target, **sizes):
    lowered = ikun.compile(subject, target).lowering.result
    return work_of(lowered, {Variable(name): size for name, size in sizes.items()})


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("in_a_map", [False, True])
@pytest.mark.sweep
def test_single_updates_are_one_launch_of_linear_work(step, in_a_map):
    body = counting("c - 1", "row", STEPS[step])
    subject = graph(
        node("Map", fn("row", body), text("a")) if in_a_map else body, a="i32[r, c]", row=None if in_a_map else "i32[c]"
    )
    for target in ("cuda", "cpu"):
        short, long = (cost(subject, target, r=1, c=c) for c in (1000, 2000))
        assert long.launches <= 2
        assert long.operations + long.addressing < 2.5 * (short.operations + short.addressing)
    agrees(subject, {"r": 3, "c": 90}, {"r": 2, "c": 1}, devices=[*DEVICES, "cpu"])


@pytest.mark.parametrize(
    "step",
    [
        lambda at: put(at("u[i]"), at("u[i - 1] - roll(u[i], 1, 0)")),
        lambda at: put(at("u[i, 0]"), at("sum(u[i - 1]) % 5")),
        lambda at: under("Atomic", put(at("u[abs(a[i]) % 2, 0]"), at("a[i]"), combine="add")),
    ],
)
def test_a_round_of_launches_updates_its_array_in_place(step):
    subject = graph(counting("r - 1", "a", step), a="i32[r, c]")
    copied = [
        step for step in ikun.compile(subject, "cuda").source.splitlines() if " copy " in step and "bytes" in step
    ]
    assert len(copied) == 1
    agrees(subject, {"r": 7, "c": 300}, {"r": 3, "c": 200_000}, {"r": 1, "c": 1}, devices=[*DEVICES, "cpu"])
