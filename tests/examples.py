"""The bundled examples, for tests that go over them all."""

from pathlib import Path

import ikun
from ikun import assets

FOLDER = Path(assets.__file__).parent / "examples"
NAMES = sorted(path.name.partition(".")[0] for path in FOLDER.glob("*.ikun.json"))


def example(name):
    return ikun.load(FOLDER / f"{name}.ikun.json")
