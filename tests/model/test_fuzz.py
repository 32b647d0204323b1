"""Whatever is read, the outcome is a result or a GraphError; whatever is accepted runs, or stops with a RunError."""

import contextlib
import json
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from ikun.lowering.verify import verify_stage
from ikun.model.document.file import dumps, loads
from ikun.model.elaborate import elaborate
from ikun.model.errors import GraphError, RunError
from ikun.model.evaluate import OutOfBudget, evaluate
from ikun.model.ir.primitives import fold
from ikun.model.ir.scalars import BF16, F16, F32, F64
from ikun.model.language.kinds import KINDS
from ikun.model.language.types import parse_type
from ikun.model.operators import OPERATORS
from ikun.model.operators.literals import rounded
from ikun.model.reference.usage import KIND_EXAMPLES, example_graph
from tests.model.formulas import VALUES
from tests.model.graphs import program_graph

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)
WORDS = st.sampled_from([*KINDS, "x", "k", "n4", "n5", "f32[n]", "add", "id", "kind", "inputs", "name", "type", "args"])
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | WORDS | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=6,
)


def survives(graph, inputs=None):
    elaboration = elaborate(graph)
    assert elaboration.types.keys() <= elaboration.sorts.keys()
    with contextlib.suppress(GraphError, RunError, OutOfBudget):
        program = elaboration.checked()
        verify_stage(SimpleNamespace(name="elaborate", state=program))
        if inputs:
            evaluate(program, inputs, budget=5_000_000)


def opens_or_is_refused(text):
    try:
        graph = loads(text)
    except GraphError:
        return
    assert dumps(loads(dumps(graph))) == dumps(graph)
    survives(graph)


@seeded
@given(st.sampled_from(sorted(KIND_EXAMPLES.values())), st.data())
def test_a_file_with_any_value_changed(example, data):
    document = json.loads(dumps(example_graph(example)))
    entry = data.draw(st.sampled_from(document["nodes"][4:]))
    holder = data.draw(st.sampled_from([entry, entry, entry.get("inputs", entry), document]))
    holder[data.draw(st.sampled_from([*holder, "bypass", "order", "label"]))] = data.draw(WORDS | JSON)
    opens_or_is_refused(json.dumps(document))


@seeded
@given(st.binary(max_size=20) | JSON.map(json.dumps))
def test_any_text_as_a_file(text):
    opens_or_is_refused(text)


@seeded
@given(
    st.lists(
        st.sampled_from([*"(){}[],:+-*'n2é ", "//", "f32", "U8", "x:", "[n]", "(f16,", "[m + 1]"]), max_size=9
    ).map("".join)
)
def test_any_text_as_a_type(text):
    with contextlib.suppress(GraphError):
        assert parse_type(str(parse_type(text))) == parse_type(text)


@seeded
@given(st.text('a1_é." ', min_size=1, max_size=3))
def test_any_field_name_is_shown_as_it_can_be_written(name):
    written = parse_type(f"{{'{name}': f32}}")
    assert parse_type(str(written)).element.names == (name,)


def _compound(inner):
    forms = [
        "({} + {})",
        "({} < {})",
        "({} if {} else {})",
        "{}[{}]",
        "{}[{}:{}]",
        "({}, {})",
        "[{}, {}]",
        "{}[:, None]",
    ]
    forms += ["map(lambda e: {}, {})", "filter(lambda e: {}, {})", "reduce(lambda e, two: {}, {}, {})", "({}).x"]
    calls = st.builds(
        lambda name, args: f"{name}({', '.join(args)})", st.sampled_from(sorted(OPERATORS)), st.lists(inner, max_size=3)
    )
    return calls | st.builds(
        lambda form, args: form.format(*args), st.sampled_from(forms), st.tuples(inner, inner, inner)
    )


FORMULAS = st.recursive(
    st.sampled_from([*VALUES, "e", "n", "0", "1", "-1", "0.5", "True", "add", "'x'"]), _compound, max_leaves=7
)


@seeded
@given(FORMULAS | st.text(max_size=12))
def test_any_formula(formula):
    survives(program_graph(formula, **VALUES), VALUES)


@seeded
@given(st.floats(), st.sampled_from([F16, BF16, F32]))
def test_a_literal_rounds_as_a_cast_does(number, scalar):
    np.testing.assert_equal(rounded(number, scalar), fold("cast", [(number, F64)], scalar))
