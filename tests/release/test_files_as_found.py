"""Files as people have them give the clean file's result. Broken ones get the place and the cause, from any command."""

import io
import json
import unicodedata
import zipfile
from pathlib import Path

import numpy as np
import pytest

import ikun
from tests.runtime.graphs import document

CLEAN = """{
  "format": "ikun-graph",
  "version": 1,
  "name": "größe",
  "nodes": [
    {"id": "x", "kind": "Symbol", "name": "数据", "type": "f32[n, 2]"},
    {"id": "two", "kind": "Constant", "value": 2},
    {"id": "f", "kind": "Formula", "text": "lambda v: k * v", "inputs": {"k": "two"}},
    {"id": "m", "kind": "UnrolledMap", "factor": 2, "inputs": {"f": "f", "x": ["x"]}},
    {"id": "y", "kind": "Export", "name": "y", "inputs": {"body": "m"}}
  ]
}
"""
X = np.float32([[1, 2], [3, 4], [5, 6]])


def changed(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new).encode()


AS_FOUND = {
    **{encoding: CLEAN.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32")},
    "CRLF": changed("\n", "\r\n"),
    "escaped on one line": json.dumps(json.loads(CLEAN)).encode(),
    "sorted keys": json.dumps(json.loads(CLEAN), sort_keys=True, indent="\t").encode(),
    "2.0": changed('": 2', '": 2.0'),
    "2e0": changed('": 2', '": 2e0'),
    "spaces and capitals": changed("f32[n, 2]", " F32[ n,2 ] "),
    "NumPy's name": changed("f32", "float32"),
    "indented formula": changed("lambda v: k * v", r"\r\n  lambda v: k * v  # twice\r\n"),
    "null keys": changed('"value": 2', '"value": 2, "inputs": null, "pos": null, "label": null'),
}


@pytest.mark.parametrize("variant", AS_FOUND)
def test_a_graph_as_found_gives_the_clean_files_result(variant, ikun_command):
    Path("clean.ikun.json").write_bytes(CLEAN.encode())
    (path := Path("Мой файл (1) 数据.ikun.json")).write_bytes(AS_FOUND[variant])
    assert ikun_command("check", path) == (0, f"{path} compiles for cuda, metal, cpu\n")
    assert ikun.compile(ikun.load(path), "cuda").source == ikun.compile(ikun.load("clean.ikun.json"), "cuda").source


UNREADABLE = {
    "truncated": (CLEAN[:150].encode(), "line 7, column 5: it ends too early"),
    "empty": (b"", "empty"),
    "trailing comma": (changed('"m"}}\n', '"m"}},\n'), "line 1[01], .*comma"),
    "merge conflict": (changed('    {"id": "two"', '<<<<<<< HEAD\n    {"id": "two"'), "line 7, column 1.*merge"),
    "comment": (b"// mine\n" + CLEAN.encode(), "line 1, column 1: JSON has no comments"),
    "Latin-1": (CLEAN.encode("latin-1", "replace"), "line 4.*UTF-8"),
    "a picture": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "line 1.*UTF-8"),
    "other JSON": (b'{"cells": []}', "not an IKun graph"),
    "newer": (changed('"version": 1', '"version": 2'), "version 2.*update"),
    "duplicate id": (changed('"id": "two"', '"id": "x"'), r"'x'.*nodes\[0\] and nodes\[1\]"),
    "duplicate key": (changed('"value": 2', '"value": 2, "value": 3'), "'two'.*\"value\" twice"),
    "wire to nowhere": (changed('"body": "m"', '"body": "gone"'), "'y'.*'body'.*'gone'"),
    "cycle": (changed('["x"]', '["y"]'), "cycle: . -> . -> ."),
}
FAULTY = {
    "unknown kind": (changed("UnrolledMap", "UnroledMap"), "'m'.*Did you mean 'UnrolledMap'"),
    "bad type": (changed("f32[n, 2]", "f32[n, 2"), "'x'.*expected"),
    "bad setting": (changed('"factor": 2', '"factor": "two"'), "'m'.*'factor'.*whole number"),
    "bad formula": (changed("k * v", "k * * v"), "'f'.*line 1"),
    "half a character": (changed("数据", r"\ud800"), "'x'.*must be a name"),
    "unwired": (changed('"f": "f", ', ""), "'m'.*'f' is not wired"),
    "missing import": (changed('"Constant", "value": 2', '"Import", "module": "lib", "symbol": "k"'), "'two'.*'lib'"),
    "no output": (changed('"Export", "name": "y"', '"Meta"'), "no output"),
}
COMMANDS = ["check", "lower", "emit --target metal -o out", "run -o out", "bench", "export --as source -o out"]


@pytest.mark.parametrize("fault", UNREADABLE | FAULTY)
def test_every_command_names_the_place_and_the_cause(fault, ikun_command):
    content, pattern = (UNREADABLE | FAULTY)[fault]
    Path("g.ikun.json").write_bytes(content)
    with pytest.raises(ikun.GraphError, match=pattern) as refused:
        ikun.compile(ikun.load("g.ikun.json"), "cuda")
    for command, *options in map(str.split, COMMANDS + ["draw -o out.svg"] * (fault in UNREADABLE)):
        status, printed = ikun_command(command, "g.ikun.json", *options)
        assert status == 1 and str(refused.value) in printed, command
    assert [path.name for path in Path().iterdir()] == ["g.ikun.json"]


@pytest.mark.parametrize("fault", FAULTY)
def test_a_faulty_graph_is_saved_back_intact(fault, tmp_path):
    (path := tmp_path / "g.ikun.json").write_bytes(FAULTY[fault][0])
    ikun.save(ikun.load(path), path)
    assert json.loads(path.read_bytes()) == json.loads(FAULTY[fault][0])


@pytest.mark.parametrize("command", ["emit --target cuda", "run --on reference", "export --as source", "draw"])
@pytest.mark.parametrize("output", ["g.ikun.json/out.svg", "x" * 300 + ".svg"], ids=["under a file", "too long"])
def test_an_output_that_cannot_be_written_is_named(command, output, ikun_command, qapp):
    Path("g.ikun.json").write_bytes(CLEAN.encode())
    status, printed = ikun_command(*command.split(), "g.ikun.json", "-o", output)
    assert status == 1 and output in printed


def npz(save=np.savez, **arrays):
    content = io.BytesIO()
    save(content, **arrays)
    return content.getvalue()


def zipped(members):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, member in members.items():
            archive.writestr(name, member)
    return content.getvalue()


def with_byte(content, offset, value):
    """A zip whose first entry in the directory has a byte changed."""
    at = content.index(b"PK\x01\x02") + offset
    return content[:at] + bytes([value]) + content[at + 1 :]


def run_on(content, ikun_command):
    Path("g.ikun.json").write_text(document({"a": "f32", "x": "f32[n, 2]"}, {"y": "a * x"}))
    Path("in.npz").write_bytes(content)
    return ikun_command("run", "g.ikun.json", "--on", "reference", "--inputs", "in.npz", "-o", "out.npz")


NPY = npz(np.save, arr=X)
INPUTS_AS_FOUND = {
    "compressed": npz(np.savez_compressed, a=2.0, x=X),
    "Fortran order": npz(a=2, x=np.asfortranarray(X)),
    "big-endian": npz(a=np.array(2, ">f4"), x=X.astype(">f4")),
}


@pytest.mark.parametrize("variant", INPUTS_AS_FOUND)
def test_inputs_as_found(variant, ikun_command):
    assert run_on(INPUTS_AS_FOUND[variant], ikun_command) == (0, "device: reference\n")
    with np.load("out.npz") as outputs:
        np.testing.assert_array_equal(outputs["y"], 2 * X)


BAD_INPUTS = {
    "empty": (b"", "in.npz"),
    "truncated": (npz(a=2.0, x=X)[:200], "in.npz"),
    "a .npy": (NPY, "in.npz"),
    "pickled": (npz(a=2.0, x=np.array([{}])), "pickle"),
    "encrypted": (with_byte(npz(a=2.0, x=X), 8, 1), "in.npz"),
    "unknown compression": (with_byte(npz(a=2.0, x=X), 10, 99), "in.npz"),
    "bad header": (zipped({"x.npy": NPY.replace(b"}", b"(")}), "in.npz"),
    "not an array": (zipped({"a.npy": b"text", "x.npy": NPY}), "'a'"),
    "missing": (npz(x=X), "'a'"),
    "misspelt": (npz(a=2.0, X=X), "'X'"),
    "doubles": (npz(a=2.0, x=X.astype(float)), "float64"),
    "text": (npz(a="2", x=X), "'a'"),
    "wrong shape": (npz(a=2.0, x=X.T), "'x'"),
}


@pytest.mark.parametrize("fault", BAD_INPUTS)
def test_bad_inputs_are_named(fault, ikun_command):
    content, named = BAD_INPUTS[fault]
    status, printed = run_on(content, ikun_command)
    assert status == 1 and named in printed and not Path("out.npz").exists()


@pytest.mark.parametrize("form", ["NFC", "NFD"])
def test_accents_composed_or_not(form, tmp_path):
    accented = CLEAN.replace("k * v", "pondéré * v + f32(côté)").replace('"k"', '"pondéré"').replace("[n,", "[côté,")
    (path := tmp_path / "g.ikun.json").write_text(unicodedata.normalize(form, accented), "utf-8")
    np.testing.assert_array_equal(ikun.build(ikun.load(path), on="reference")(数据=X)["y"], 2 * X + 3)
