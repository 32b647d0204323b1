import sys

import pytest

from ikun.cli import main
from tests.gui.conftest import shared_window, user
from tests.runtime.conftest import device, exported, stand_in

__all__ = ["device", "exported", "shared_window", "stand_in", "user"]


@pytest.fixture
def ikun_command(tmp_path, monkeypatch, capsys):
    """Gives a function that runs `ikun` in a scratch folder, and returns its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*words):
        for stream in sys.stdout, sys.stderr:
            stream.reconfigure(errors="backslashreplace")  # as the real ones are
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, words)))
        return ended.value.code, "".join(capsys.readouterr())

    return run
