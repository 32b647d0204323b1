"""What the targets' languages leave open, and what other people's compilers and locales lack."""

import re
import shutil
import subprocess

import numpy as np
import pytest

import ikun
from ikun.emit.c import msvc
from ikun.runtime import nvrtc, toolchain
from ikun.runtime.simulator import Program, SimulatorFault
from tests.emit import test_parallel, test_primitives
from tests.emit.test_graphs import DEVICES, awkward, calling, compiles_for_nvidia
from tests.lowering.kit import graph
from tests.model.graphs import loop, put, reg, sym, text

TARGETS = ("cuda", "metal", "cpu")


def counting(condition, step):
    rest, rounds = reg(sym("k")), reg(text("i32(0)"))
    updates = put(rest, text(step, r=rest, c=rounds)), put(rounds, text("c + 1", c=rounds))
    return graph(loop(text(condition, r=rest, c=rounds), *updates), k="i32", limit="i32")


@pytest.mark.parametrize(
    ("condition", "step", "may_spin"),
    [
        ("r != 0", "r - 2", True),
        ("r < limit", "r + 2", True),
        ("r <= limit", "r + 1", True),
        ("r < limit", "r - 1", True),
        ("c < r", "r + 1", True),
        ("c < limit or r != 0", "r - 2", True),
        ("r < limit", "r + 1 if c > 0 else r", True),
        ("c < limit and r != 0", "r - 2", False),
        ("r > limit", "r - 1", False),
    ],
)
def test_a_loop_has_a_side_effect_unless_it_surely_ends(condition, step, may_spin):
    for target in TARGETS:
        assert ("keep_looping();" in ikun.compile(counting(condition, step), target).source) == may_spin


def test_compilers_keep_a_loop_that_may_not_end():
    def clang_loops(source):
        flags = ("-x", "c++", "-O3", "-w", "-S", "-emit-llvm", "-o", "-")
        return " phi " in toolchain.clang(*flags, text=source, triple=toolchain.host_triple())

    def nvrtc_loops(source):
        return bool(re.search(r"^(\$\w+):.*bra(\.uni)?\s+\1;", nvrtc.assemble(source).ptx, re.M | re.S))

    source = ikun.compile(counting("r != 0", "r - 2"), "cpu").source
    assert clang_loops(source) and not clang_loops(source.replace("keep_looping();", ""))
    if nvrtc.available():
        assert nvrtc_loops(ikun.compile(counting("r != 0", "r - 2"), "cuda").source)


def test_the_metal_simulator_reports_a_remainder_of_a_negative():
    program = Program("kernel void k(device int* x [[buffer(0)]]) {\n    x[0] %= x[1];\n}", "metal")
    fine = np.int32([7, 3])
    program.launch("k", [1], [1], [fine])
    assert fine[0] == 1
    for operands in ([-7, 3], [7, -3]):
        with pytest.raises(SimulatorFault, match=r"(?s)% of a negative operand.*line 2"):
            program.launch("k", [1], [1], [np.int32(operands)])


def test_metal_never_divides_a_whole_u32_by_a_variable():
    formulas = {"quotient": "4294967294 // d", "rest": "4294967294 % d", "proved": "4294967295 % max(d, 1)"}
    subject, d = graph(formulas, d="u32[n]"), np.uint32([1, 2, 3, 7, 2**31, 2**31 + 1, 2**32 - 2, 2**32 - 1])
    assert not re.search(r"0xfffffff.u [/%]|\ba [/%] b", ikun.compile(subject, "metal").source)
    got = ikun.build(subject, on="metal-sim")(d=d)
    np.testing.assert_array_equal([got[name] for name in formulas], [4294967294 // d, 4294967294 % d, 4294967295 % d])


@pytest.mark.parametrize("target", TARGETS)
def test_any_names_give_ascii(target, tmp_path):
    source = ikun.compile(awkward(tmp_path), target).source
    assert source.isascii() and "Input alpha:" in source
    failing = graph(text("x[k]", id="Größe \N{EM DASH} 数"), x="f32[länge]", k="i32[n]")
    assert "Grosse - \\u6570" in ikun.compile(failing, target).source


ACCENTED = """/* Größe *\N{COMBINING ACUTE ACCENT}/ still a comment \N{FULLWIDTH ASTERISK}\N{FULLWIDTH SOLIDUS} */
#define DÉCALAGE 3  // ≤ 4 \N{FULLWIDTH REVERSE SOLIDUS}
float scaled(float größe) {
    const float grosse_ = 10, é = 100, è = 1000, ínt = 2;
    return größe * grosse_ + é + è + ínt + DÉCALAGE + 10000 * sizeof("é数");
}
"""


@pytest.mark.parametrize("device", DEVICES)
def test_a_users_c_means_the_same_in_ascii(device, tmp_path):
    subject = calling(tmp_path, function="scaled", text=ACCENTED, body="call")
    source = ikun.compile(subject, device.removesuffix("-sim")).source
    assert source.isascii() and "// <= 4" in source
    assert ikun.build(subject, on=device, trusted=True)(x=np.float32([2]))["out"].tolist() == [61125]
    if device == "cuda-sim":
        compiles_for_nvidia(source, tmp_path)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs GCC, for the standard headers")
def test_what_msvc_is_given_is_standard_and_means_the_same(cpu, tmp_path, monkeypatch):
    """GCC compiles MSVC's branches, with its own extensions taken away."""

    def as_msvc_sees_it(source):
        source = source.replace(msvc.CONDITION, "1").replace("#ifdef _MSC_VER", "#if 1")
        source = source.replace("#ifdef __SIZEOF_INT128__", "#if 0").replace("defined(__FMA__)", "0")
        own = gcc("-E", "-P", source=re.sub("#include.*", "", source))
        assert set(re.findall(r"\b__\w+", own)) <= {"__builtin_bit_cast", "__restrict", "__forceinline", "__declspec"}
        return source

    def gcc(*flags, source):
        done = subprocess.run(["g++", *flags, "-x", "c++", "-"], input=source, capture_output=True, text=True)
        assert not done.returncode, done.stderr[:2000]
        return done.stdout

    def build_library(source):
        library = tmp_path / f"{len(list(tmp_path.iterdir()))}.so"
        flags = ("-std=c++17", "-pedantic-errors", "-D__forceinline=inline", "-D__declspec(x)=", "-shared", "-fPIC")
        gcc(*flags, "-o", library, source=as_msvc_sees_it(source))
        return library

    monkeypatch.setitem(type(cpu).load.__globals__, "build_library", build_library)
    test_primitives.test_every_primitive_means_what_the_interpreter_says(cpu)
    test_parallel.test_atomics_in_device_and_shared_memory(cpu)
