"""The conditions under which the host reaches something, kept small however many ways lead there."""

from collections.abc import Callable, Iterable

from ikun.model.ir import size_expr as h

Path = frozenset[h.Expr]
"""The conditions that all hold on one way."""

ALWAYS = Path()
UNKNOWN = Path([h.Variable("")])
"""A way that depends on more than the sizes."""

_MOST_PATHS = 4


def taken(path: Path, cond: h.Expr, holds: bool = True) -> list[Path]:
    """`path` and then one arm of a branch on `cond`; nothing if that arm cannot be reached."""
    parts = set(h.conjuncts(cond)) - path - {1}
    if holds:
        return [] if 0 in parts or any(h.call("not", part) in path for part in parts) else [path | parts]
    return [path | ({h.call("not", cond)} - {1})] if parts else []


def is_known(paths: Iterable[Path]) -> bool:
    return not any(path >= UNKNOWN for path in paths)


def condition(paths: Iterable[Path]) -> h.Expr:
    """Whether any of `paths` is taken."""
    paths = list(paths)
    common = Path.intersection(*paths) if paths else ALWAYS
    every = [h.every(*sorted(path, key=h.describe)) for path in (common, *(path - common for path in paths))]
    return h.every(every[0], h.joined("or", 0, *every[1:]))


def simplest(paths: Iterable[Path], name: Callable[[str, h.Expr], h.Expr]) -> list[Path]:
    """Without those that ask more than another does. Many get one `name`, or they would double at each layer."""
    paths = set(paths)
    kept = [path for path in paths if not any(other < path for other in paths)]
    kept.sort(key=lambda path: sorted(map(h.describe, path)))
    if len(kept) <= _MOST_PATHS:
        return kept
    common = Path.intersection(*kept)
    rest = [path - common for path in kept]
    return [common | ({name("needed", condition(rest))} if is_known(kept) else UNKNOWN)]
