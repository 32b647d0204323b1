"""A long function that a kernel uses several times is written once."""

import struct

import numpy as np
import pytest

from ikun.lowering.kernel.builder import KernelBuilder
from ikun.lowering.kernel.ir import Entry, Kernel, Module, Pointer, Value
from ikun.lowering.plan import Record
from ikun.model.ir.scalars import F32, I32, U8


def twice_called(rounds, results):
    """Each round adds `scale * v + 1` to `v`, where `scale` is the kernel's own."""
    k = KernelBuilder()
    k.body.arguments = y, small = [Value(Pointer(F32, "device"), "combine"), Value(Pointer(U8, "device"), "small")]
    scale = k.once("load_info", F32, "scale", "scale")

    def build(own):
        v, count = own
        for _ in range(rounds):
            v = k.prim("add", v, k.prim("add", k.prim("mul", scale, v), k.const(1, F32)))
        return [v, k.prim("max", count, k.const(9, U8))][:results]

    for at in range(2):
        made = k.call("combine", [k.load(y, at), k.load(small, at)], ["v", "count"], build)
        for pointer, value in zip((y, small), made):
            k.store(pointer, at, value)
    return Module("m", [Kernel("k", "", k.body, Record("Info", (("scale", F32),)), [Entry("k", I32, {}, 1, "")])])


@pytest.mark.parametrize(("rounds", "results", "mentions"), [(3, 2, 3), (3, 1, 3), (1, 2, 0)])
def test_only_a_long_function_is_called(bench, rounds, results, mentions):
    assert bench.load(twice_called(rounds, results)).count(" combine(") == mentions
    y, small = np.float32([0, 1]), np.uint8([3, 200])
    bench.run("k", y, small, struct.pack("f", 1))
    assert y.tolist() == [2**rounds - 1, 2 ** (rounds + 1) - 1]
    assert small.tolist() == [9 if results == 2 else 3, 200]
