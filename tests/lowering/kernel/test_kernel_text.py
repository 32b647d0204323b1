"""The text form of kernel IR, and the verifier."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ikun.lowering.kernel.ir import Value
from ikun.lowering.kernel.parse import parse
from ikun.lowering.kernel.text import Writer, show
from ikun.lowering.kernel.verify import MalformedKernel, verify_module
from ikun.model.errors import GraphError
from ikun.model.ir.scalars import F32

SAMPLE = r"""module "a \"sample\""
foreign ["node", "c", "cube", "float cube(float v);\n"]
record "point" {"x": f32, "größe 2": u8}
record "Info" {"n": i64}
kernel sample device info "Info" "Says what it does."  from ["a"] {
  entry sample_x4 i32 256 {"WIDTH": 4} "When aligned."
  (%points: device const "point"*, %"the sums": device f32*) {
    %n: index = load_info ["n"]
    %1: small = const [0]
    %2: small = constant ["WIDTH"]
    %3: f32 = const [-Infinity]
    %sum: local f32* = variable %3  from ["a", "b"]
    for ["full"] %1, %n, %2 (%i: index) {
      %x: f32 = load ["x"] %points, %i
      %4: bool = lt %x, %3
      %x.2: f32 = if %4 {
        yield %x
      } {
        %5: f32 = foreign [["node", "c", "cube", "float cube(float v);\n"]] %x
        yield %5
      }
      store %sum, %x.2
    }
    comment ["two\nlines"]
    barrier
  }
}"""


def test_text_reads_back_as_it_was_printed():
    module = parse(SAMPLE)
    verify_module(module)
    assert show(module, origins=True) == SAMPLE
    assert module.kernels[0].body.ops[3].attr == -math.inf
    assert [buffer.name for buffer in module.kernels[0].body.arguments] == ["points", "the sums"]


@given(st.text(max_size=12))
@settings(max_examples=50, derandomize=True, deadline=None)
def test_any_name_reads_back(name):
    module = parse(SAMPLE)
    module.kernels[0].body.arguments[0].name = name
    assert parse(show(module)).kernels[0].body.arguments[0].name == name


@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.text('%"{}[](),:=*\n 1x.', max_size=3))
@settings(max_examples=200, derandomize=True, deadline=None)
def test_damaged_text_is_a_module_or_a_message(at, length, patch):
    try:
        assert parse(SAMPLE[:at] + patch + SAMPLE[at + length :]).name is not None
    except GraphError as error:
        assert "line" in str(error)


def test_one_writer_keeps_a_value_s_spelling():
    writer, first, second = Writer(), Value(F32), Value(F32)
    assert [writer.value(each) for each in (first, second, second, first)] == ["%1", "%2", "%2", "%1"]


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("lt %x, %3", "less %x, %3", "no such op"),
        ("lt %x, %3", "lt %x", "takes"),
        ("lt %x, %3", "lt %x, %1", "wrong types"),
        ('load ["x"]', 'load ["y"]', "wrong types"),
        ("yield %x\n", "yield %1\n", "wrong types"),
        ("store %sum, %x.2", "store %sum, %5", "not visible"),
        ("store %sum, %x.2", 'store ["x"] %points, %i, %x', "read-only"),
        ("barrier", "%9: f32 = barrier", "number of results"),
        ("barrier", "%8: small = thread_index [0]\n%9: local f32* = local %8", "known when compiling"),
        ('constant ["WIDTH"]', 'constant ["HEIGHT"]', "every entry point"),
        ('load_info ["n"]', 'load_info ["m"]', "no such field"),
        ("const [0]", "const [4294967296]", "wrong types"),
        ("entry sample_x4", "entry 4x", "identifier"),
    ],
)
def test_the_verifier_names_each_fault(right, wrong, complaint):
    with pytest.raises(MalformedKernel, match=complaint):
        verify_module(parse(SAMPLE.replace(right, wrong)))
