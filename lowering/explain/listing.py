"""Text whose lines know the graph nodes that they came from, and the difference of two such texts."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import NamedTuple

Origins = frozenset[str]
NO_ORIGINS: Origins = frozenset()
_MATCHING_BUDGET = 400_000  # pairs of lines; difflib is quadratic


class Line(NamedTuple):
    text: str
    origins: Origins = NO_ORIGINS

    def indented(self) -> "Line":
        return Line(f"    {self.text}", self.origins)


@dataclass(frozen=True)
class Listing:
    """In a diff, `marks` has a "+", a "-" or a space for each line."""

    lines: Sequence[str] = ()
    origins: Sequence[Origins] = ()
    marks: str = ""

    @classmethod
    def of(cls, lines: Iterable[tuple[str, Origins]], marks: str = "") -> "Listing":
        rows = list(lines)
        return cls([text for text, _ in rows], [origins for _, origins in rows], marks)

    def __str__(self) -> str:
        return "\n".join(map("{} {}".format, self.marks, self.lines) if self.marks else self.lines)


def plain(name: str) -> str:
    """A user's name on one line, quoted unless it reads as a name."""
    return name if name.replace(".", "_").isidentifier() else repr(name)


def diff(before: Listing, after: Listing) -> Listing:
    """All of `after`, with the lines that it lost put back in their places."""
    lines: list[tuple[str, Origins]] = []
    marks = []
    for old, new, same in runs(before.lines, after.lines):
        if not same:
            lines += ((before.lines[at], before.origins[at]) for at in old)
            marks.append("-" * len(old))
        lines += ((after.lines[at], after.origins[at]) for at in new)
        marks.append((" " if same else "+") * len(new))
    return Listing.of(lines, "".join(marks))


def runs(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[range, range, bool]]:
    """Pairs of stretches that cover both texts in order, and whether the two are equal."""
    old = new = 0
    for old_start, new_start, length in [*_matches(before, after), (len(before), len(after), 0)]:
        if old < old_start or new < new_start:
            yield range(old, old_start), range(new, new_start), False
        old, new = old_start + length, new_start + length
        if length:
            yield range(old_start, old), range(new_start, new), True


def _matches(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    shorter = min(len(before), len(after))
    head = next((at for at in range(shorter) if before[at] != after[at]), shorter)
    tail = next((at for at in range(shorter - head) if before[-1 - at] != after[-1 - at]), shorter - head)
    old, new = before[head : len(before) - tail], after[head : len(after) - tail]
    yield 0, 0, head
    if len(old) * len(new) <= _MATCHING_BUDGET:
        for old_start, new_start, length in SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()[:-1]:
            yield head + old_start, head + new_start, length
    else:
        counts, reached = Counter(old), -1
        places = {line: at for at, line in enumerate(old) if counts[line] == 1}
        for at, line in enumerate(new):
            if places.get(line, -1) > reached:
                reached = places[line]
                yield head + reached, head + at, 1
    yield len(before) - tail, len(after) - tail, tail
