"""The names of one function's variables, and of one source's structs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from ikun.lowering.kernel.names import identifier, stem
from ikun.lowering.plan import Record

Frame = list[tuple[str, str, int]]
"""Each name that a block declares, its hint, and the number that the hint had reached before."""


class Scope:
    """A name is used again after its block has ended, and never hides another."""

    def __init__(self, reserved: Iterable[str] = ()) -> None:
        self._reserved = frozenset(reserved)
        self._taken: set[str] = set()
        self._numbers: dict[str, int] = {}
        self.frame: Frame = []

    def declare(self, hint: str, frame: Frame | None = None) -> str:
        """A new name in the innermost block, or in the enclosing one whose `frame` that is."""
        base = stem(hint)
        reached = number = self._numbers.get(base, 0)
        while True:
            number += 1
            name = identifier(base) if number == 1 else f"{base}_{number}{'_' * (not base.islower())}"
            name += "_" * (name in self._reserved and not name.endswith("_"))
            if self.is_free(name):
                break
        self._taken.add(name)
        self._numbers[base] = number
        (self.frame if frame is None else frame).append((name, base, reached))
        return name

    def is_free(self, name: str) -> bool:
        return name not in self._taken and name not in self._reserved

    def release(self, name: str) -> None:
        """Takes back a name of the innermost block that was not needed after all."""
        at = next(at for at in reversed(range(len(self.frame))) if self.frame[at][0] == name)
        _, base, reached = self.frame.pop(at)
        self._numbers[base] = reached
        self._taken.remove(name)

    @contextmanager
    def block(self) -> Iterator[None]:
        outer, self.frame = self.frame, []
        yield
        for name, base, reached in reversed(self.frame):
            self._taken.remove(name)
            self._numbers[base] = reached
        self.frame = outer


class Structs:
    """The C names of records and of their fields."""

    def __init__(self) -> None:
        self.names: dict[Record, str] = {}
        self.fields: dict[Record, dict[str, str]] = {}

    def name(self, record: Record, kernel: str = "") -> str:
        """An info struct is named after the kernels that take it."""
        if record not in self.names:
            base = "".join(part[0].upper() + part[1:] for part in stem(kernel or record.name, "record").split("_"))
            # No macro or built-in type ends so.
            base += "Info" if kernel else "Record" * (not base.endswith(("Record", "Element", "Result")))
            taken = set(self.names.values())
            candidates = (base if number == 1 else f"{base}{number}" for number in range(1, len(taken) + 2))
            self.names[record] = next(name for name in candidates if name not in taken)
            scope = Scope()
            self.fields[record] = {field: scope.declare(field) for field, _ in record.fields}
        return self.names[record]

    def field(self, record: Record, field: str) -> str:
        self.name(record)
        return self.fields[record][field]
