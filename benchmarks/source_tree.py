"""Makes `ikun` importable from this checkout where it is not installed, as on a borrowed GPU machine."""

import importlib.util
import sys
from pathlib import Path


def use() -> None:
    if importlib.util.find_spec("ikun"):
        return
    root = Path(__file__).resolve().parents[1]
    folders = [str(root / "app"), str(root)]
    spec = importlib.util.spec_from_file_location("ikun", root / "app/__init__.py", submodule_search_locations=folders)
    assert spec and spec.loader
    sys.modules["ikun"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)
