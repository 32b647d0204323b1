"""Text whose lines know the graph nodes that they came from, and the difference of two such texts."""

from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from typing import NamedTuple

Origins = frozenset[str]
NO_ORIGINS: Origins = frozenset()
_MATCHING_BUDGET = 100_000  # pairs of lines; difflib is quadratic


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

    @cached_property
    def nodes(self) -> Origins:
        """Those that have a line which is not a comment."""
        return NO_ORIGINS.union(*{each for text, each in zip(self.lines, self.origins) if not text.startswith("//")})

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
    old = new = same = 0  # how far both are covered, and how many lines before that are equal
    for old_start, new_start, length in _matches(before, after):
        if old < old_start or new < new_start:
            if same:
                yield range(old - same, old), range(new - same, new), True
            yield range(old, old_start), range(new, new_start), False
            same = 0
        old, new, same = old_start + length, new_start + length, same + length
    if same:
        yield range(old - same, old), range(new - same, new), True


def _matches(before: Sequence[str], after: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """Equal stretches: their starts and length. Lines that occur once in each text pin the rest down."""
    old = new = 0
    for old_stop, new_stop in [*_anchors(before, after), (len(before), len(after))]:
        if old < old_stop and new < new_stop:
            for old_start, new_start, length in _matches_between(before[old:old_stop], after[new:new_stop]):
                yield old + old_start, new + new_start, length
        yield old_stop, new_stop, int(old_stop < len(before))
        old, new = old_stop + 1, new_stop + 1


def _anchors(before: Sequence[str], after: Sequence[str]) -> list[tuple[int, int]]:
    """The most such lines that are in the same order in both, by patience sorting."""
    old_counts, new_counts = Counter(before), Counter(after)
    places = {line: at for at, line in enumerate(before) if old_counts[line] == new_counts[line] == 1}
    tops: list[tuple[int, int]] = []
    earlier: dict[tuple[int, int], tuple[int, int] | None] = {}
    for pair in ((places[line], at) for at, line in enumerate(after) if line in places):
        pile = bisect(tops, pair)
        earlier[pair] = tops[pile - 1] if pile else None
        tops[pile : pile + 1] = [pair]
    chain, last = [], tops[-1] if tops else None
    while last is not None:
        chain.append(last)
        last = earlier[last]
    return chain[::-1]


def _matches_between(old: Sequence[str], new: Sequence[str]) -> Iterable[tuple[int, int, int]]:
    if old == new:
        return [(0, 0, len(old))]
    if len(old) * len(new) > _MATCHING_BUDGET:
        return []
    return SequenceMatcher(None, old, new, autojunk=False).get_matching_blocks()[:-1]
