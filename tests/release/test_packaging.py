"""An editable install hides what a wheel would lack."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

import networkx as nx

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
SETUP = PROJECT["tool"]["setuptools"]
FILES = {
    path: ".".join([package, *path.relative_to(ROOT / folder).parent.parts])
    for package, folder in SETUP["package-dir"].items()
    for path in (ROOT / folder).rglob("*")
    if path.is_file() and path.parent.name != "__pycache__" and not path.name.startswith(".")
}
MODULES = [path for path in FILES if path.suffix == ".py"]


def test_every_package_is_listed():
    assert {FILES[path] for path in MODULES} == set(SETUP["packages"])


def test_every_data_file_is_listed():
    folders, patterns = SETUP["package-dir"].values(), SETUP["package-data"]["*"]
    listed = {path for folder in folders for pattern in patterns for path in (ROOT / folder).glob(pattern)}
    assert not FILES.keys() - listed - set(MODULES)


def imported(path):
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            yield statement.module.partition(".")[0]


def test_every_library_that_is_imported_is_declared():
    def normal(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    extras = PROJECT["project"]["optional-dependencies"]
    declared = set(
        map(
            normal,
            [
                *PROJECT["project"]["dependencies"],
                *extras["cpu"],
                *extras["cuda"],
                *extras["metal"],
                *extras["profile"],
            ],
        )
    )
    libraries = {name for path in MODULES for name in imported(path)} - sys.stdlib_module_names - {"ikun"}
    the_users_own, installed = {"torch", "cupy", "mlx"}, packages_distributions()
    for name in (libraries - the_users_own) & installed.keys():
        assert declared & set(map(normal, installed[name])), name


def test_no_module_imports_one_that_imports_it():
    """Imports in functions and under TYPE_CHECKING count, and so do those of a package's own `__init__`."""
    names = {path: f"{FILES[path]}.{path.stem}".removesuffix(".__init__") for path in MODULES}
    imports = nx.DiGraph()
    imports.add_nodes_from(names.values())
    for path, name in names.items():
        for statement in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(statement, ast.Import):
                imports.add_edges_from((name, alias.name) for alias in statement.names if alias.name in imports)
            elif isinstance(statement, ast.ImportFrom) and statement.module in imports:
                inner = (f"{statement.module}.{alias.name}" for alias in statement.names)
                imports.add_edges_from((name, each if each in imports else statement.module) for each in inner)
    assert imports.number_of_edges() > 1000
    assert not [sorted(cycle) for cycle in nx.strongly_connected_components(imports) if len(cycle) > 1]
