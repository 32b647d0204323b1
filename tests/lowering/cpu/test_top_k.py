"""The cpu device has top-k schedules of its own: in rounds for short rows, and through a bar for a large k."""

import numpy as np
import pytest

import ikun
from ikun.runtime import DEVICES
from tests.lowering.kit import graph
from tests.lowering.test_sorting import assert_same, awkward, order_of


@pytest.mark.skipif(bool(DEVICES["cpu"].lacks()), reason="it needs the cpu extra")
@pytest.mark.parametrize("scalar", ["f16", "f32", "i64"])
def test_top_k_with_ties_and_with_keys_that_come_last(scalar):
    outputs = {"few": "top_k(x, 16)[1]", "values": "top_k(x, k)[0]", "many": "top_k(x, k)[1]"}
    kernel = ikun.build(graph(outputs, x=f"{scalar}[r, c]", k="i32"), on="cpu")
    for length, k in (16, 16), (97, 97), (130, 65), (509, 200), (513, 66), (5000, 70), (5000, 2600):
        x = awkward(scalar, (4, length))
        x[0], x[1] = np.sort(x[0]), -np.inf if scalar[0] == "f" else np.iinfo(x.dtype).min
        found, order = kernel(x=x, k=k), order_of(x, descending=True)
        assert_same(found["few"], order[:, :16])
        assert_same(found["many"], order[:, :k])
        assert_same(found["values"], np.take_along_axis(x, order[:, :k], -1))
