import itertools

import pytest

import ikun
from ikun.lowering.choice.layout import Axis, Layout, Level, Owner
from ikun.lowering.choice.prediction import Access
from ikun.lowering.explain.schedules import schedule_lines, schedules
from ikun.lowering.explain.warp_accesses import element_of, number, touched
from ikun.model.ir.signature import variable
from ikun.model.samples.data import Samples
from ikun.runtime.profile.profiling import lacks
from tests import examples
from tests.lowering.kit import graph
from tests.model.graphs import node, op, text

FIRST = Owner(0, 0, 0, 0, 0)
WARP = Layout((Axis.of("i", 1000, (Level.THREAD_X, 64), rest=Level.BLOCK_X),))


def shown(subject, target="cuda", **sizes):
    stages = ikun.compile(subject, target).lowering.stages
    return schedules(stages, {variable(name): size for name, size in sizes.items()})


def test_an_owner_gives_back_its_element():
    row = Axis.of("row", 13, (Level.THREAD_X, 2), (Level.REGISTER, 2), (Level.THREAD_Y, 2), rest=Level.BLOCK_Y)
    column = Axis.of("column", 50, (Level.VECTOR, 2), (Level.THREAD_X, 4), (Level.BLOCK_X, 2), rest=Level.LOOP)
    layout = Layout((row, column))
    for index in itertools.product(range(13), range(50)):
        assert element_of(layout, layout.owner(dict(zip(("row", "column"), index)), number)) == list(index)
    assert element_of(WARP, FIRST._replace(block=15, thread=40)) is None


@pytest.mark.parametrize(
    ("stride", "sectors", "conflicts"), [(0, 1, 0), (1, 4, 0), (2, 8, 1), (32, 32, 31), (33, 32, 0)]
)
def test_a_stride_gives_its_sectors_and_conflicts(stride, sectors, conflicts):
    found = touched(WARP, Access("x", 4, 0, 0, (stride,)), FIRST)
    assert (len(found.sectors), found.conflicts) == (sectors, conflicts)


def test_the_choice_follows_the_sizes_and_names_its_rivals():
    subject = graph("softmax(x)", x="f32[r, c]")
    (short,), (long,) = (shown(subject, r=4096, c=c) for c in (1024, 1 << 20))
    assert "registers" in short.sentence and short.options[0].name != long.options[0].name
    assert long.options[0].name in [each.name for each in short.options[1:]]
    assert any("stencil" in names for names in short.refusals)
    assert any(line.startswith("  Load x: 16 B a lane, 16 sectors, 100% used") for line in schedule_lines(short))


@pytest.mark.parametrize("name", ["blur", "heat", "keep_positive", "histogram", "top_k_sampling", "attention"])
def test_every_kind_of_recipe_can_be_told(name):
    subject = examples.example(name)
    found = schedules(ikun.compile(subject, "cuda").lowering.stages, Samples(subject).variables)
    assert found and all(each.sentence in "\n".join(schedule_lines(each)) for each in found)


def test_a_product_shows_the_pairs_that_its_lanes_store():
    (product,) = shown(graph("a @ b", a="f32[m, k]", b="f32[k, n]"), m=4096, k=4096, n=4096)
    assert "Store out: 8 B a lane, 8 sectors, 100% used" in "\n".join(schedule_lines(product))


def test_a_tile_shows_its_store_and_its_reads_of_shared_memory():
    (transpose,) = shown(graph("b.T", b="f32[k, n]"), k=4096, n=4096)
    lines = "\n".join(schedule_lines(transpose))
    assert "Store out: 16 B a lane, 16 sectors" in lines and "b from shared memory: 4 B a lane, " in lines


@pytest.mark.parametrize("target", ["cuda", "cpu"])
def test_a_stored_array_says_why(target):
    first, second = shown(graph(op("sin", node("Pipe", text("exp(x)"), "first")), x="f32[n]"), target, n=1000)
    assert first.stored[0].startswith("first goes through memory (4 kB): ") and not second.stored and second.sentence


def test_a_stored_operand_has_a_reason_too():
    subject = graph("f16(softmax(f32(q @ q.mT))) @ q", q="f16[16, 16, 16]")
    reasons = [line for each in shown(subject) for line in each.stored]
    assert reasons and not any("None" in line for line in reasons)


@pytest.mark.skipif(bool(lacks()), reason="needs the profile extra")
def test_each_candidate_can_be_asked_for_and_its_picture_agrees_with_the_machine_code():
    sizes = {"r": 8192, "c": 1024}
    for name in (each.name for each in shown(graph("sum(x, 1)", x="f32[r, c]"), **sizes)[0].options):
        subject = graph(node("Scheduled", text("sum(x, 1)"), candidate=name), x="f32[r, c]")
        option = shown(subject, **sizes)[0].options[0]
        assert option.name == name and not ikun.compile(subject, "cpu").diagnostics
        sectors = touched(option.layout, option.accesses[0][0], FIRST).sectors
        work = ikun.profile(subject, sizes).steps[0].kernel.work
        assert sum(sectors.values()) / len(sectors) / 32 == pytest.approx(work.sectors_used / work.sectors_fetched, 0.1)
