import itertools
import json
import os
import pickle
import sys

import pytest

import ikun
from ikun.model.document import drafts, file
from ikun.model.document.file import dumps, load, loads, save
from ikun.model.document.graph import Node
from ikun.model.errors import GraphError

SCALE = """{
  "format": "ikun-graph",
  "version": 1,
  "name": "scale",
  "nodes": [
    {"id": "x", "kind": "Symbol", "name": "größe", "type": "f32[n]", "pos": [0, 0]},
    {"id": "f", "kind": "Formula", "text": "lambda v: 2 * v", "pos": [0, 120]},
    {"id": "m", "kind": "TiledMap", "size": 2, "inputs": {"f": "f", "x": ["x"]}, "pos": [240, 40]},
    {"id": "y", "kind": "Export", "name": "y", "inputs": {"body": "m"}, "pos": [480, 40]}
  ]
}
"""


def document(*nodes, **keys):
    return json.dumps({"format": "ikun-graph", "version": 1, "nodes": nodes, **keys})


def test_opening_and_saving_changes_no_byte(tmp_path):
    (tmp_path / "a").write_bytes(SCALE.encode())
    save(load(tmp_path / "a"), tmp_path / "b")
    assert (tmp_path / "b").read_bytes() == SCALE.encode()


def test_moving_a_node_changes_its_line_alone():
    graph = loads(SCALE)
    graph.apply({"f": graph["f"].with_data(pos=[5, 6])})
    assert dumps(graph) == SCALE.replace("[0, 120]", "[5, 6]")


def reordered(text):
    return json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(reversed(pairs))))


@pytest.mark.parametrize(
    "content",
    [
        SCALE.encode("utf-8-sig"),
        SCALE.encode("utf-16"),
        SCALE.replace("\n", "\r\n").encode(),
        reordered(SCALE),
        SCALE.replace('"size": 2', '"size": 2.0').replace('"version": 1', '"version": 1.0'),
        SCALE.replace('["x"]', '"x"').replace('"body": "m"', '"body": ["m"]'),
    ],
)
def test_files_as_people_have_them_give_the_clean_file(content):
    assert dumps(loads(content)) == SCALE


def test_what_is_not_understood_is_saved_back():
    nodes = [
        {"id": "a", "kind": "Warp", "knob": {"z": [1.5, None], "a": "\ud800"}},
        {"id": "b", "kind": "Warp", "inputs": {"one": "a", "list": ["a", None], "none": None, "empty": []}},
        {"id": "c", "kind": "Map", "colour": 3, "inputs": {"g": ["a"], "f": ["a", "b"]}},
    ]
    text = document(*nodes, plugin={"b": 1})
    assert json.loads(dumps(loads(text))) == json.loads(text)


def test_a_lone_surrogate_survives_saving(tmp_path):
    save(loads(document({"id": "\ud800", "kind": "Seq"})), tmp_path / "a")
    assert list(load(tmp_path / "a")) == ["\ud800"]


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        (SCALE[:150], r"line 6, column \d+"),
        ("", "it is empty"),
        (b"\xff\xfe\xfd", "line 1 is not UTF-16"),
        ("[" * 100_000, "nested too deeply"),
        (document(extra=json.loads("[" * 80 + "]" * 80)), "nested too deeply"),
        ("[]", "not an IKun graph"),
        (document(version=2), "version 2"),
        (document(version="1"), '"version" must be 1'),
        (document(nodes={}), '"nodes" must be a list'),
        (document({"kind": "Seq"}), r"nodes\[0\].*id"),
        (document({"id": "a"}), "'a'.*kind"),
        (document({"id": "a", "kind": "Seq", "inputs": []}), "'a'.*inputs"),
        (document({"id": "a", "kind": "Seq", "inputs": {"items": [3]}}), "'a'.*port 'items'"),
        (document({"id": "a", "kind": "Seq"}, {"id": "a", "kind": "Seq"}), r"'a'.*duplicate id.*nodes\[1\]"),
        (SCALE.replace('"body": "m"', '"body": "gone"'), "'y'.*'body'.*'gone'"),
        (SCALE.replace('["x"]', '["y"]'), "cycle: (m -> y -> m|y -> m -> y)"),
    ],
)
def test_a_broken_file_is_refused_with_the_place_and_the_cause(text, pattern):
    with pytest.raises(GraphError, match=pattern):
        loads(text)


def test_limits(monkeypatch, tmp_path):
    graph = loads(SCALE)
    monkeypatch.setattr(file, "MAX_NODES", 3)
    with pytest.raises(GraphError, match="would not open again"):
        save(graph, tmp_path / "a")
    with pytest.raises(GraphError, match="more than the limit of 3 nodes"):
        loads(SCALE)
    with pytest.raises(GraphError, match="64 MB"):
        loads(b" " * (file.MAX_BYTES + 1))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(GraphError, match=r"absent\.json"):
        load(tmp_path / "absent.json")


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX links and modes")
def test_saving_keeps_the_link_and_the_permissions(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.write_text("old")
    real.chmod(0o640)
    link.symlink_to(real)
    save(loads(SCALE), link)
    assert link.is_symlink()
    assert (real.read_bytes(), real.stat().st_mode & 0o777) == (SCALE.encode(), 0o640)


def test_a_full_disk_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    (tmp_path / "a").write_text("old")
    with pytest.raises(GraphError, match="No space left"):
        save(loads(SCALE), tmp_path / "a")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("a", "old")]


def test_the_clipboard_holds_only_the_wires_among_its_nodes():
    pasted = loads(dumps(loads(SCALE), only=["m", "f"]))
    assert {node.id: node.inputs for node in pasted.nodes()} == {"f": {}, "m": {"f": "f"}}


def test_undoing_an_edit_restores_the_file():
    graph = loads(SCALE)
    undo = graph.apply({"x": None, "f": None, "new": Node("new", "Seq", {}, {"items": ("m", "m")})})
    assert graph["m"].inputs == {}
    assert [wire.position for wire in graph.uses("m") if wire.target == "new"] == [0, 1]
    graph.apply(undo)
    assert dumps(graph) == SCALE


def test_a_refused_edit_changes_nothing():
    graph = loads(SCALE)
    assert graph.would_cycle("y", "m")
    assert not graph.would_cycle("x", "y")
    with pytest.raises(GraphError, match="cycle"):
        graph.apply({"f": None, "m": graph["m"].with_input("x", ["y"]).with_input("f", None)})
    assert dumps(graph) == SCALE


def test_a_graph_pickles():
    assert dumps(pickle.loads(pickle.dumps(loads(SCALE)))) == SCALE


@pytest.mark.parametrize("number", ["1e999", "-1E400", "Infinity", "NaN"])
def test_a_number_that_no_float_holds_is_saved_as_valid_json(number):
    saved = dumps(loads(SCALE.replace("[0, 120]", f"[0, {number}]")))
    assert json.loads(saved, parse_constant=pytest.fail)["nodes"][1]["pos"] == [0, str(float(number))]


@pytest.mark.skipif(os.name == "nt" or os.geteuid(), reason="only root can give a file away")
def test_saving_keeps_the_owner_and_the_group(tmp_path):
    (path := tmp_path / "shared").write_text("old")
    os.chown(path, 1234, 5678)
    save(loads(SCALE), path)
    assert (path.stat().st_uid, path.stat().st_gid) == (1234, 5678)


def test_saving_keeps_hard_links(tmp_path):
    (first := tmp_path / "first").write_text("old" * 1000)
    (second := tmp_path / "second").hardlink_to(first)
    save(loads(SCALE), first)
    assert first.samefile(second) and second.read_text() == SCALE
    assert sorted(tmp_path.iterdir()) == [first, second]


@pytest.mark.parametrize("failing", [0, 1])
def test_a_full_disk_leaves_a_hard_linked_file_whole(tmp_path, monkeypatch, failing):
    calls = itertools.count()

    def full(_):
        if next(calls) == failing:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    (first := tmp_path / "first").write_text("old")
    (second := tmp_path / "second").hardlink_to(first)
    with pytest.raises(GraphError, match="No space left"):
        save(loads(SCALE), first)
    assert first.samefile(second) and second.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [first, second]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork, and files with no name")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("step", "left"), [("fsync", 0), ("replace", 1)])
def test_a_killed_save_leaves_the_old_file_and_nothing_that_outlasts_the_next(tmp_path, step, left):
    (path := tmp_path / "a").write_text("old")
    if not (child := os.fork()):
        try:
            setattr(os, step, lambda *_: os._exit(9))
            save(loads(SCALE), path)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert (path.read_text(), len(list(tmp_path.glob(".*")))) == ("old", left)
    save(loads(SCALE), path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize(("step", "calls"), [("fsync", 0), ("replace", 0), ("fsync", 1), ("replace", 1)])
def test_the_save_after_a_killed_one_joins_the_hard_links_again(tmp_path, step, calls):
    (first := tmp_path / "first").write_text("old")
    (second := tmp_path / "second").hardlink_to(first)
    if not (child := os.fork()):
        try:
            real, count = getattr(os, step), itertools.count()
            setattr(os, step, lambda *given: os._exit(9) if next(count) == calls else real(*given))
            save(loads(SCALE), first)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    assert {first.read_text(), second.read_text()} <= {"old", SCALE}
    save(loads(SCALE), first)
    assert first.samefile(second) and second.read_text() == SCALE
    assert sorted(tmp_path.iterdir()) == [first, second]


@pytest.mark.parametrize("nameless", [True, False])
def test_a_save_leaves_the_draft_of_another_that_is_under_way(tmp_path, monkeypatch, nameless):
    def save_another_first(draft, target):
        monkeypatch.undo()
        save(loads(SCALE), tmp_path / "b")
        os.replace(draft, target)

    monkeypatch.setattr(os, "replace", save_another_first)
    if not nameless:
        monkeypatch.setattr(drafts, "_nameless_file", lambda folder: None)
    save(loads(SCALE), tmp_path / "a")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": SCALE, "b": SCALE}


def test_what_is_not_a_graph_is_named(tmp_path):
    with pytest.raises(GraphError, match=r"ikun\.save takes a graph, not a str"):
        save("a.ikun.json", loads(SCALE))
    with pytest.raises(GraphError, match=r"ikun\.compile takes a graph, not a function"):
        ikun.compile(lambda x: x, "cpu")
