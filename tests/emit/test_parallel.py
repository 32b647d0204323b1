"""Warp operations, atomics and wide accesses, as they run and as NVIDIA's compiler sees them."""

import re

import numpy as np
import pytest

from ikun.lowering.kernel.builder import KernelBuilder
from ikun.lowering.kernel.ir import INDEX, Entry, Kernel, Module, Pointer, Value
from ikun.lowering.plan import Record
from ikun.model.ir.primitives import MEANINGS, stored_dtype
from ikun.model.ir.scalars import BF16, BOOL, F16, F32, F64, I8, I32, I64, SCALARS, U8, U16, U32, U64
from ikun.runtime import nvrtc

needs_nvrtc = pytest.mark.skipif(not nvrtc.available(), reason="needs the cuda extra")
PARTICLE = Record("particle", tuple((name, F32) for name in ("x", "y", "z", "vx", "vy", "vz")))
MIXED = Record("mixed", (("flag", U8), ("size", F16), ("count", I32)))


def begin(source, target):
    b = KernelBuilder()
    b.body.arguments = [Value(Pointer(source, "device", False), "x"), Value(Pointer(target, "device"), "y")]
    return b, *b.body.arguments, b.place("thread_index")


def end(b, name, both_indices=False):
    entries = [Entry(name, I32, {}, 64, ""), *[Entry(f"{name}_wide", I64, {}, 64, "")] * both_indices]
    return Kernel(name, "", b.body, None, entries)


def has(bench, dtype):
    return bench.target != "metal" or dtype is not F64


def sample(dtype, count=64):
    numbers = np.random.default_rng(0).integers(-3, 1 << 40, count)
    return (numbers % 2 if dtype is BOOL else numbers % 7 - 3 if dtype.is_float else numbers).astype(
        stored_dtype(dtype)
    )


def test_shuffles_carry_every_type(gpu):
    types = [dtype for dtype in SCALARS.values() if not (dtype.is_half or dtype.is_fp8) and has(gpu, dtype)]
    kernels = []
    for dtype in [*types, INDEX]:
        b, x, y, tid = begin(*[I32 if dtype is INDEX else dtype] * 2)
        value = b.cast(b.load(x, tid), dtype)
        for kind, lane in (("shuffle_xor", 1), ("shuffle_down", 3), ("shuffle_up", 2), ("shuffle", 7)):
            value = b.make(kind, dtype, value, lane)
        b.store(y, tid, value)
        kernels.append(end(b, f"pass_{dtype}", both_indices=True))
    gpu.load(Module("shuffles", kernels))
    for name, dtype in [*((f"pass_{dtype}", dtype) for dtype in types), ("pass_index", I32), ("pass_index_wide", I32)]:
        x = sample(dtype)
        y = np.zeros_like(x)
        gpu.run(name, x, y, threads=64)
        assert y.tolist() == x[[9, 41]].repeat(32).tolist(), name


def test_votes(gpu):
    b, x, y, tid = begin(I32, U32)
    holds = b.prim("gt", b.load(x, tid), b.const(0, I32))
    votes = [b.make("vote", BOOL, holds, attr=kind) for kind in ("any", "all")]
    results = [*votes, b.make("ballot", U32, holds), b.make("active_mask", U32)]
    with b.when(b.prim("eq", tid, 0)):
        for at, result in enumerate(results):
            b.store(y, at, result)
    gpu.load(Module("votes", [end(b, "votes")]))
    y = np.zeros(4, np.uint32)
    gpu.run("votes", np.int32([1, 0, 1] + [0] * 29), y, threads=32)
    assert y.tolist() == [1, 0, 5, 0xFFFFFFFF]


def test_folds_across_lanes_and_blocks(gpu):
    folds = [("add", F32), ("max", F32), ("add", I32), ("mul", U64), ("min", I8), ("bit_xor", U16), ("or", BOOL)]
    kernels = []
    for monoid, dtype in [*folds, ("add", INDEX)]:
        b, x, y, tid = begin(*[I32 if dtype is INDEX else dtype] * 2)
        value = b.cast(b.load(x, tid), dtype)
        b.store(y, tid, b.make("fold_lanes", dtype, value, 8, attr=monoid))
        b.store(y, b.add(tid, 64), b.make("fold_block", dtype, value, 64, b.shared(dtype, 32, "part"), attr=monoid))
        kernels.append(end(b, f"{monoid}_{dtype}_kernel", both_indices=True))
    gpu.load(Module("folds", kernels))
    for monoid, dtype, name in [
        *((*each, f"{each[0]}_{each[1]}_kernel") for each in folds),
        ("add", I32, "add_index_kernel_wide"),
    ]:
        x, y = sample(dtype) | 1 if monoid == "mul" else sample(dtype), np.zeros(128, stored_dtype(dtype))
        gpu.run(name, x, y, threads=64)
        want = [MEANINGS[monoid].reduce(x.reshape(-1, lanes), 1, x.dtype).repeat(lanes) for lanes in (8, 64)]
        assert y.tolist() == np.concatenate(want).tolist(), name


def atomics(target):
    types = [I32, U32, F32, *[I64, U64, F64] * (target != "metal")]
    combines = ["add", "min", "max", "set", "bit_and", "bit_or", "bit_xor"]
    cases = [(combine, dtype) for dtype in types for combine in combines[: 4 if dtype.is_float else None]]
    kernels = []
    for combine, dtype in cases:
        b, x, y, _ = begin(dtype, dtype)
        at = b.place("block_index" if target == "cpu" else "thread_index")
        b.make("atomic", dtype, y, 0, b.load(x, at), attr=combine)
        if target != "cpu":
            private, first = b.shared(dtype, 1, "private"), b.prim("eq", at, 0)
            with b.when(first):
                b.store(private, 0, b.load(y, 1))
            b.do("barrier")
            b.make("atomic", dtype, private, 0, b.load(x, at), attr=combine)
            b.do("barrier")
            with b.when(first):
                b.store(y, 1, b.load(private, 0))
        kernels.append(end(b, f"{combine}_{dtype}_kernel"))
    return cases, Module("atomics", kernels)


def test_atomics_in_device_and_shared_memory(bench):
    cases, module = atomics(bench.target)
    bench.load(module)
    on_cpu = bench.target == "cpu"
    for combine, dtype in cases:
        for x in [sample(dtype), *[np.where(np.arange(64) == 9, np.nan, sample(dtype))] * dtype.is_float]:
            x, y = x.astype(stored_dtype(dtype)), np.full(2, 5, stored_dtype(dtype))
            bench.run(f"{combine}_{dtype}_kernel", x, y, **{"blocks" if on_cpu else "threads": 64})
            for got in y[: 1 if on_cpu else 2]:
                if combine == "set":
                    assert got in x or np.isnan(got)
                else:
                    np.testing.assert_equal(
                        got, MEANINGS[combine].reduce(x, dtype=x.dtype, initial=5), f"{combine} {dtype}"
                    )


@needs_nvrtc
def test_atomics_compile_with_nvrtc(cuda):
    assert not nvrtc.assemble(cuda.emit(atomics("cuda")[1])).warnings


def copier(element, width, name, partly=True):
    b, x, y, tid = begin(element, element)
    items, start = b.local(element, width, "items"), b.mul(tid, width)
    count = [b.prim("sub", b.mul(b.place("grid_size"), 4 * width - 1), start)] if partly else []
    b.do("load_pack", items, 0, x, start, width, *count)
    b.do("store_pack", items, 0, y, start, width, *count)
    return end(b, name)


PACKS = [(BOOL, 16), (U8, 16), (F16, 8), (BF16, 8), (F32, 4), (F32, 8), (I64, 2), (PARTICLE, 2), (MIXED, 2)]


def test_packs_copy_what_is_there_and_no_more(gpu):
    packs = [*PACKS, (U8, 1), (U8, 3), (F16, 2), (F16, 3), (F32, 3), (PARTICLE, 1)]
    gpu.load(Module("packs", [copier(*pack, f"copy{number}") for number, pack in enumerate(packs)]))
    for number, (element, width) in enumerate(packs):
        x = np.ones((4 * width - 1) * element.bytes, np.uint8)
        x[1 :: element.bytes] = element is not MIXED  # its padding
        y = np.zeros_like(x)
        gpu.run(f"copy{number}", x, y, threads=6)
        y[1 :: element.bytes] *= element is not MIXED
        assert y.tolist() == x.tolist(), (element, width)


@needs_nvrtc
@pytest.mark.parametrize("partly", [False, True])
def test_packs_are_16_byte_accesses_through_registers(cuda, partly):
    module = Module("packs", [copier(*pack, f"copy{number}", partly) for number, pack in enumerate(PACKS)])
    assembly = nvrtc.assemble(cuda.emit(module))
    assert not assembly.warnings
    for number, (element, width) in enumerate(PACKS):
        for access in ("ld", "st"):
            wide = re.findall(
                rf"{access}\.global(?:\.nc)?\.(?:v4\.[ubf]32|v2\.[ubf]64)", assembly.entry_ptx(f"copy{number}")
            )
            assert len(wide) == element.bytes * width // 16, (element, access)
        assert assembly.resources[f"copy{number}"].stack == 0


def byte_products(width):
    b, x, y, _ = begin(U8, U32)
    left, right = b.local(U8, width, "left"), b.local(U8, width, "right")
    b.do("load_pack", left, 0, x, 0, width)
    b.do("load_pack", right, 0, x, 16, width)
    b.store(y, 0, b.make("udot", U32, left, 0, right, 0, width, b.load(y, 0)))
    return end(b, f"udot{width}")


def test_udot(bench):
    bench.load(Module("udot", [byte_products(width) for width in (1, 6, 16)]))
    x = np.arange(224, 256, dtype=np.uint8)
    for width in (1, 6, 16):
        y = np.uint32([7])
        bench.run(f"udot{width}", x, y)
        assert y[0] == 7 + x[:width].astype(int) @ x[16 : 16 + width]


@needs_nvrtc
def test_udot_is_bare_dp4a(cuda):
    ptx = nvrtc.assemble(cuda.emit(Module("udot", [byte_products(16)]))).ptx
    assert ptx.count("dp4a") == 4
    assert not re.search(r"\b(prmt|bfe|bfi|shr|and)\.", ptx)
