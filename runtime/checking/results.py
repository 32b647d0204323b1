"""What a check finds. The editor imports this, so it does not import NumPy or the compiler."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ikun.lowering.explain.units import counted


class Mask(NamedTuple):
    """Where an output is wrong, as a picture: its last axis runs across, and the others down."""

    width: int
    height: int
    cells: bytes  # 1 where any element that the cell covers is wrong


class Outcome(NamedTuple):
    """One output, or one field of it, against what was expected."""

    name: str
    node: str
    type: str
    agrees: bool | None  # None: there was nothing to compare it with
    message: str
    mask: Mask | None = None


def overall(verdicts: Iterable[bool | None]) -> bool | None:
    found = set(verdicts)
    return False if False in found else True if True in found else None


class Call(NamedTuple):
    sizes: str
    entries: Sequence[str]  # that it launched
    outcomes: Sequence[Outcome]

    @property
    def agrees(self) -> bool | None:
        return overall(outcome.agrees for outcome in self.outcomes)

    @property
    def telling(self) -> Outcome:
        """The outcome that says most: one that differs, else one that is not exact."""
        return min(self.outcomes, key=lambda each: (each.agrees is not False, "exactly" in each.message))

    @property
    def message(self) -> str:
        outcome = self.telling
        return f"{outcome.name}: {outcome.message}" if len(self.outcomes) > 1 else outcome.message


class Check(NamedTuple):
    """So far, until `planned` calls have been made."""

    device: str
    against: str  # "the interpreter", or the name of the user's function
    entries: Sequence[str]
    planned: int
    calls: Sequence[Call]
    excuses: Mapping[str, str]  # why no call is planned for that entry point

    @property
    def agrees(self) -> bool | None:
        return overall(call.agrees for call in self.calls)

    @property
    def unchecked(self) -> dict[str, str]:
        """Each entry point whose results were never compared, and why."""
        compared = {entry for call in self.calls if call.agrees is not None for entry in call.entries}
        launched = {entry: call.message for call in self.calls for entry in call.entries}
        otherwise = "it was not launched here: it depends on the data, or needs another GPU"
        rest = (entry for entry in self.entries if entry not in compared)
        return {entry: launched.get(entry) or self.excuses.get(entry, otherwise) for entry in rest}

    @property
    def summary(self) -> str:
        total, calls = counted(len(self.entries), "entry point"), counted(len(self.calls), "call")
        if self.agrees is None:
            return f"Nothing could be compared with {self.against} on {self.device}"
        if not self.agrees:
            wrong = sum(call.agrees is False for call in self.calls)
            return f"Differs from {self.against} on {self.device}, in {wrong} of {calls}"
        checked = f"{len(self.entries) - len(self.unchecked)} of {total}" if self.unchecked else f"all {total}"
        return f"Agrees with {self.against} on {self.device}: {checked}, in {calls}"
