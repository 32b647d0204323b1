import os
import shutil
from pathlib import Path

import pytest

from ikun.runtime import build, nvrtc, toolchain
from ikun.runtime.toolchain import cache
from tests.runtime.graphs import VECTOR, graph


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("IKUN_CACHE", str(tmp_path))
    return tmp_path / "kernels"


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def change_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def put_a_folder(path):
    path.unlink()
    (path / "inner").mkdir(parents=True)


def link_to_itself(path):
    path.unlink()
    path.symlink_to(path)


DAMAGES = [
    lambda path: path.write_bytes(b""),
    cut_in_half,
    change_a_byte,
    put_a_folder,
    link_to_itself,
    Path.unlink,
    lambda path: path.chmod(0),
]


def entry(key, made):
    return cache.cached(key, ".bin", lambda path: (made.append(key), path.write_text(f"content of {key}")))


@pytest.mark.parametrize("pattern", ["*.bin", "*.sha256"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_file_is_made_again_once(folder, damage, pattern):
    path = entry("a", [])
    damage(*folder.glob(pattern))
    assert entry("a", []) == path and path.read_text() == "content of a"
    entry("a", made := [])
    assert not made


def test_another_keys_file_is_not_taken():
    first, second = entry("a", []), entry("b", [])
    for suffix in "", ".sha256":
        shutil.copy(f"{first}{suffix}", f"{second}{suffix}")
    assert entry("b", []).read_text() == "content of b"


@pytest.mark.parametrize("on", ["cpu", "cuda-sim"])
def test_a_library_may_be_damaged_while_it_is_in_use(folder, on):
    first = build(graph(VECTOR, {"y": "2 * x"}), on=on)
    for path in folder.glob("*.so"):
        path.write_bytes(b"")
    second = build(graph(VECTOR, {"y": "2 * x"}), on=on)
    shutil.rmtree(folder)
    assert first(x=[1.0])["y"] == second(x=[1.0])["y"] == 2


@pytest.mark.skipif(not nvrtc.available(), reason="needs NVRTC")
def test_a_damaged_cubin_is_compiled_again(folder):
    source = 'extern "C" __global__ void fill(int* out) { *out = 1; }'
    whole = nvrtc.cubin(source, "sm_90")
    change_a_byte(*folder.glob("*.cubin"))
    assert nvrtc.cubin(source, "sm_90") == whole


def test_the_cache_may_be_removed_at_any_step_of_a_build(folder, monkeypatch):
    def after(function):
        def then_remove(*arguments, **options):
            result = function(*arguments, **options)
            shutil.rmtree(folder, ignore_errors=True)
            return result

        return then_remove

    monkeypatch.setattr(toolchain, "zig", after(toolchain.zig))
    monkeypatch.setattr(toolchain, "cache_folder", after(cache.cache_folder))
    assert build(graph(VECTOR, {"y": "2 * x"}), on="cpu")(x=[1.0])["y"] == 2
    paths = iter([folder / "gone", entry("a", [])])
    assert cache.content_of(lambda: next(paths)) == b"content of a"


def test_a_cache_that_cannot_be_written_is_done_without(folder):
    folder.touch()
    assert build(graph(VECTOR, {"y": "2 * x"}), on="cpu")(x=[1.0])["y"] == 2


def test_the_cache_drops_what_was_used_least(folder, monkeypatch):
    monkeypatch.setattr(cache, "CACHED_FILES", 10)
    for key in range(400):
        assert entry(str(key), []).exists()
    assert len(list(folder.glob("*.bin"))) == len(list(folder.glob("*.sha256"))) < 400
