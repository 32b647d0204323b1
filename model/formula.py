"""Formulas: nodes written as Python expressions."""

import ast
from functools import lru_cache


@lru_cache(maxsize=4096)
def port_names(text: str) -> tuple[str, ...]:
    """The free names that a Formula shows as ports, in order of first use. Empty if the text does not parse."""
    try:
        tree = ast.parse(text.strip())
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return ()
    names = sorted((n for n in ast.walk(tree) if isinstance(n, ast.Name)), key=lambda n: (n.lineno, n.col_offset))
    hidden = {n.arg for n in ast.walk(tree) if isinstance(n, ast.arg)} | {"inf", "nan"}
    hidden |= {n.id for n in names if isinstance(n.ctx, ast.Store)}
    hidden |= {n.func.id for n in ast.walk(tree) if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)}
    return tuple(dict.fromkeys(n.id for n in names if n.id not in hidden))
