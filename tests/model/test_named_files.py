import json
import os

import ikun
from ikun.model.elaborate.imports import LIBRARIES, named_files


def write(path, *nodes):
    nodes = [{"id": f"n{number}", **node} for number, node in enumerate(nodes)]
    path.write_text(json.dumps({"format": "ikun-graph", "version": 1, "nodes": nodes}))
    return path


def imports(module):
    return {"kind": "Import", "module": module, "symbol": "f"}


def test_every_file_is_found_through_cycles_and_faults(tmp_path):
    sample = {"fill": "file", "path": "../x.npy", "fields": {"a": {"fill": "ramp", "path": "a.png"}, "b": 3}}
    main = write(
        tmp_path / "main.ikun.json",
        *map(imports, ["near", "broken", "missing", "../out", None, "std"]),
        {"kind": "Symbol", "sample": sample},
        {"kind": "Symbol", "sample": {"path": "nul\0"}},
    )
    write(tmp_path / "near.ikun.json", imports("far"))
    write(tmp_path / "far.ikun.json", imports("near"), {"kind": "CrossLangCall", "module_path": "c/f.h"})
    (tmp_path / "broken.ikun.json").write_text("{")
    names = [f"{name}.ikun.json" for name in ("main", "near", "far", "broken")] + ["c/f.h", "../x.npy", "a.png"]
    found = named_files(ikun.load(main))
    assert {path for path in found if path.parent != LIBRARIES.resolve()} == {(tmp_path / n).resolve() for n in names}


def test_a_module_is_read_again_though_its_size_and_time_are_the_same(tmp_path):
    main = write(tmp_path / "main.ikun.json", imports("lib"), {"kind": "Export", "name": "y", "inputs": {"body": "n0"}})
    for value in (1, 2):
        nodes = {"kind": "Constant", "value": value}, {"kind": "Export", "name": "f", "inputs": {"body": "n0"}}
        os.utime(write(tmp_path / "lib.ikun.json", *nodes), (1e9, 1e9))
        assert ikun.build(ikun.load(main), on="reference")()["y"] == value
