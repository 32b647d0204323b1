"""The manual's commands and code run, and all that it points to exists."""

import importlib.util
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from markdown_it import MarkdownIt

import ikun
from ikun.cli import commands
from ikun.lowering.pipeline import PASSES
from ikun.model.document.file import dumps, loads
from ikun.runtime import DEVICES
from tests import examples
from tests.release.tutorial import follow

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
NEEDS_TORCH = re.compile(r"import torch|torch\.compile|_torch\.py|gate\.ikun")
TORCH_ON_THE_CPU = ("tutorial.md", "importing.md") if importlib.util.find_spec("torch") else ()
# Fragments that make sense only inside other code, and commands that install, test or measure the project.
NOT_RUN = re.compile(
    r"nest: Nest|@ALGEBRA|Program\(source|app/start\.py|python benchmarks/|python -m tests|pip install"
)


def tokens(page):
    return MarkdownIt("gfm-like", {"linkify": False}).parse(page.read_text("utf-8"))


(SCALE,) = (token.content for token in tokens(PAGES["language.md"]) if token.info == "json")


def inline(page):
    return [child for token in tokens(page) for child in token.children or ()]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", PAGES)
def test_links_pictures_and_files_exist(name):
    page = PAGES[name]
    for token in inline(page):
        link = token.attrs.get("href") or token.attrs.get("src")
        if link and "://" not in link:
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), link
    for path in re.findall(
        r"\b(?:app|assets|benchmarks|docs|emit|gui|lowering|model|runtime|tests)/[\w/.-]*[\w/]", page.read_text("utf-8")
    ):
        assert (ROOT / path).exists(), path


def test_every_page_and_picture_is_linked():
    linked = {token.attrs.get("href") for token in inline(PAGES["README.md"])}
    assert {f"docs/{name}" for name in PAGES if name != "README.md"} <= linked
    shown = {
        Path(token.attrs["src"]).name for page in PAGES.values() for token in inline(page) if token.type == "image"
    }
    assert {path.name for path in ROOT.glob("docs/images/*")} == shown


def test_the_sample_file_is_as_it_would_be_saved():
    assert dumps(loads(SCALE)) == SCALE


def first_column(name, pattern):
    return re.findall(rf"^\| `{pattern}", PAGES[name].read_text("utf-8"), re.M)


def test_the_tables_list_what_there_is():
    assert first_column("passes.md", r"([\w-]+)` \| (yes|no)")[1:] == [
        (step.name, "yes" if step.optional else "no") for step in PASSES
    ]
    assert {*first_column("command-line.md", r"ikun (\w+)"), "edit"} == set(commands.names())


def blocks(name):
    """The page's Python, and its shell commands one by one."""
    for token in tokens(PAGES[name]):
        if token.type == "fence" and not NOT_RUN.search(token.content):
            if token.info == "python":
                yield "python", token.content
            elif token.info == "sh" or token.content.startswith("ikun "):
                yield from (("sh", line) for line in token.content.splitlines())


def shortened(code):
    """With small sizes and budgets, and the simulator where there is no GPU."""
    code = re.sub(r"(--size \w+)=\d+", r"\1=64", re.sub(r"budget=\d+", "budget=0.1", code))
    code = code.replace("ikun tune ", "ikun tune --budget 0.1 ")
    return code.replace('on="cuda"', 'on="cuda-sim"') if DEVICES["cuda"].lacks() else code


def run_page(name, ikun_command, with_torch):
    """In a folder with the files, and among the names, that the pages take for granted."""
    shutil.copytree(examples.FOLDER, "assets/examples")
    for example in "softmax", "saxpy":
        shutil.copy(examples.FOLDER / f"{example}.ikun.json", ".")
    Path("scale.ikun.json").write_text(SCALE)
    backward = SCALE.replace('"name": "x"', '"name": "grad_y"').replace('"name": "y"', '"name": "grad_x"')
    Path("scale_backward.ikun.json").write_text(backward)
    names = {"ikun": ikun, "numpy": np, "graph": examples.example("saxpy"), "array": np.float32([1, 2])}
    if with_torch:
        names["torch"] = torch = importlib.import_module("torch")
        names["logits"] = torch.randn(4, 9, device=torch.accelerator.current_accelerator(check_available=True))
    for language, code in blocks(name):
        if NEEDS_TORCH.search(code) and not with_torch:
            continue
        program, *words = shlex.split(shortened(code), comments=True) if language == "sh" else [None]
        if program == "ikun":
            status, printed = ikun_command(*words)
            assert status == 0, printed
        elif program:
            subprocess.run([sys.executable if program == "python" else program, *words], check=True)
        else:
            exec(shortened(code), names)


RUNS = [(name, False) for name in PAGES if any(blocks(name)) and name not in TORCH_ON_THE_CPU]
RUNS += [(name, True) for name in PAGES if any(NEEDS_TORCH.search(code) for _, code in blocks(name))]


@pytest.mark.parametrize(("name", "with_torch"), RUNS)
def test_commands_and_code_run(name, with_torch, ikun_command, request, tmp_path, monkeypatch):
    has_all = importlib.util.find_spec("torch") and not (DEVICES["cuda"].lacks() and DEVICES["metal"].lacks())
    if with_torch and not (has_all or name in TORCH_ON_THE_CPU):
        pytest.skip("needs PyTorch and a GPU")
    for folder in tmp_path, tmp_path / "kernels":
        monkeypatch.syspath_prepend(folder)
    if name == "tutorial.md":
        pictures = [picture for picture, _ in follow(request.getfixturevalue("user"), tmp_path)]
        assert pictures == re.findall(r"images/tutorial-(\w+)", PAGES[name].read_text("utf-8"))
        assert (tmp_path / "rms_norm_torch.py").exists()
    run_page(name, ikun_command, with_torch)
