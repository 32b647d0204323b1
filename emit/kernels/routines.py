"""The functions that `call` ops stand for. Those with the same text are one."""

from collections.abc import Callable, Sequence

from ikun.emit.c import tree
from ikun.emit.c.dialect import Dialect
from ikun.emit.c.printer import Line, Printer
from ikun.lowering.kernel.ir import Kernel
from ikun.lowering.kernel.names import stem


class Routines:
    """For one source. `names` has all that they may come to be called, which no variable must hide."""

    def __init__(self, kernels: Sequence[Kernel], dialect: Dialect) -> None:
        self._print = Printer(dialect).lines
        hints = [stem(op.attr) for kernel in kernels for op in kernel.body.walk() if op.name == "call"]
        self.names = {_numbered(hint, number) for hint in set(hints) for number in range(hints.count(hint))}
        self._known: dict[str, dict[str, str]] = {}  # by hint and by text
        self._unwritten: list[list[Line]] = []

    def name(self, hint: str, define: Callable[[str], tree.Function]) -> str:
        """The name of the function that `define` makes when it is given that name."""
        known = self._known.setdefault(hint := stem(hint), {})
        text = "\n".join(line.text for line in self._print([define(hint)]))
        if text not in known:
            known[text] = _numbered(hint, len(known))
            self._unwritten.append(self._print([define(known[text])]))
        return known[text]

    def take_definitions(self) -> list[list[Line]]:
        """Those that are new since the last time."""
        taken, self._unwritten = self._unwritten, []
        return taken


def _numbered(hint: str, number: int) -> str:
    return f"{hint}{number + 1}" if number else hint
