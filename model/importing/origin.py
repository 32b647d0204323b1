"""What an imported graph remembers of the code that it came from."""

import inspect
import os
import sys
from typing import Any


def name_of(code: Any) -> str:
    name = getattr(code, "__name__", None) or type(code).__name__
    return name if name.isidentifier() else "kernel"


def described(code: Any) -> dict[str, Any]:
    """The file's keys for a graph of that function or module. It has a `source` if a file gives the code a name."""
    definition = code if inspect.isroutine(code) else type(code)
    summary = inspect.cleandoc(definition.__doc__ or "").partition("\n\n")[0].replace("\n", " ")
    data: dict[str, Any] = {"description": summary[:300]} if summary else {}
    for module in (sys.modules.get(getattr(definition, "__module__", "")), sys.modules.get("__main__")):
        names = [name for name, value in getattr(module, "__dict__", {}).items() if value is code]
        if names and os.path.isfile(file := getattr(module, "__file__", None) or ""):
            return data | {"source": {"file": os.path.abspath(file), "name": names[0]}}
    return data
