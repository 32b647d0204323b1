"""Makes `ikun` importable from this checkout where it is not installed, as on a borrowed GPU machine."""

import atexit
import importlib.util
import os
import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def use() -> None:
    """Copies the folders into place as a wheel has them, so that the processes that this one starts find them too."""
    if importlib.util.find_spec("ikun"):
        return
    site = tempfile.mkdtemp(prefix="ikun-")
    atexit.register(shutil.rmtree, site, ignore_errors=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    for package, folder in project["tool"]["setuptools"]["package-dir"].items():
        shutil.copytree(ROOT / folder, Path(site, *package.split(".")), dirs_exist_ok=True)
    sys.path.insert(0, site)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))
