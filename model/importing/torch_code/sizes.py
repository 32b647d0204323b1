"""Names for the sizes that export left open, and the conditions on them under which its trace holds."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._sympy.printers import PythonPrinter

from ikun.model.authoring.grouping import Names

_BY_RANK = {1: "n", 2: "nd", 3: "ntd", 4: "nchw", 5: "ncdhw"}
_SPARE = "mkpqrsuv"
_TORCH = Path(torch.__file__).parent
_LARGE = (720720, 2 * 720720)  # an equation that holds for both is no fixed size, but such as the 4 of `chunk(4)`
_OURS = Path(__file__).parent


class Sizes:
    """`written` has, for each example, the size that the user gave each axis, or None."""

    def __init__(
        self, examples: Sequence[torch.Tensor], written: Sequence[Sequence[str] | None], taken: Collection[str]
    ) -> None:
        self._names: dict[Any, str] = {}  # by symbol
        self.samples: dict[str, int] = {}
        self._env: Any = next(
            (n.node.shape_env for each in examples for n in each.shape if not isinstance(n, int)), None
        )
        self._guards = [] if self._env is None else list(self._env.guards)
        self._pinned = self._pins()
        names, used = Names(taken), set(taken)
        for example, texts in zip(examples, written):
            for axis, length in enumerate(example.shape):
                symbol = self._expression(length)
                if getattr(symbol, "is_Symbol", False) and symbol not in self._names:
                    usual = _BY_RANK.get(example.ndim, "n" * example.ndim)[axis]
                    wish = next((name for name in usual + _SPARE if name not in used), usual)
                    self._names[symbol] = name = texts[axis] if texts else names.fresh(wish)
                    used.add(name)
                    if name.isidentifier():
                        self.samples[name] = int(length.node.hint)

    def _pins(self) -> dict[Any, int]:
        """A size that export found to be a certain number, such as a pool's result of 1, must be that number here."""
        equal = (expr for guard in self._guards if (expr := self._env.replace(guard.expr)).is_Equality)
        fixed = [expr for expr in equal if any(side.is_Integer and side != 0 for side in expr.args)]
        hints = self._env.backed_var_to_val if fixed else {}
        return {s: hints[s] for expr in fixed if not _holds_for(expr, _LARGE) for s in expr.free_symbols if s in hints}

    def _expression(self, length: Any) -> Any:
        return length if isinstance(length, int) else self._env.replace(length.node.expr).xreplace(self._pinned)

    def _text(self, expression: Any) -> str:
        names = {str(symbol): name if name.isidentifier() else f"({name})" for symbol, name in self._names.items()}
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), PythonPrinter().doprint(expression))

    def of(self, example: torch.Tensor) -> list[str]:
        expressions = map(self._expression, example.shape)
        return [self._names.get(each) or self._text(each) for each in expressions]

    def conditions(self) -> Iterator[str]:
        """What the code asked of the sizes, with the answer that the examples gave."""
        for guard in self._guards:
            expression, asker = self._env.replace(guard.expr).xreplace(self._pinned), guard.sloc.framework_loc
            file = Path(getattr(asker, "filename", _TORCH / "fx"))
            symbols = getattr(expression, "free_symbols", None)
            if not symbols or not symbols <= self._names.keys():
                continue
            # PyTorch mostly asks to choose strides and kernels, or to refuse, which the graph does for itself.
            # Its decompositions also ask how many pieces there are, or whether a size divides evenly.
            is_users = not (file.is_relative_to(_TORCH) or file.is_relative_to(_OURS))
            is_structural = file.is_relative_to(_TORCH / "_decomp") and expression.is_Equality
            if is_users or (is_structural and not _holds_for(expression, range(2, 50))):
                yield self._text(expression)


def _holds_for(condition: Any, sizes: Iterable[int]) -> bool:
    return all(condition.xreplace(dict.fromkeys(condition.free_symbols, size)) for size in sizes)
