import pytest

from ikun.cli import main
from tests.runtime.graphs import document

SCALE = document({"a": "f32", "x": "f32[n]"}, {"y": "a * x * 1.0", "file": "sum(x)"}, name="scale")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Gives a function that runs a command line beside `g.json`, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line, graph=SCALE):
        (tmp_path / "g.json").write_text(graph)
        with pytest.raises(SystemExit) as ended:
            main(line.split())
        return ended.value.code, *capsys.readouterr()

    return run
