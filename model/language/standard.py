"""The functions of the bundled `std` library, which a name stands for when it is nothing else."""

import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from ikun import assets

MODULE = "std"
PATH = Path(assets.__file__).parent / MODULE / f"{MODULE}.ikun.json"


@cache
def standard_functions() -> Mapping[str, tuple[str, ...]]:
    """Their parameters, by name. A Formula's ports depend on these, so they are known before any graph is loaded."""
    nodes = {node["id"]: node for node in json.loads(PATH.read_bytes())["nodes"]}
    exports = (node for node in nodes.values() if node["kind"] == "Export")
    return {export["name"]: tuple(nodes[export["inputs"]["body"]]["params"]) for export in exports}
