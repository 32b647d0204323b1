"""Decides which expressions share a Formula, and writes its text."""

import keyword
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ikun.model.authoring.steps import Step

_COLUMNS = 60
_TINY = 24  # characters, up to which an expression that reads no step is written out at each use
# A Formula ends before a step that has a hint once it is this long, and before any other at the second length.
_SMALL, _LARGE = 110, 330
_RESERVED = ("np", "inf", "nan", "map", "filter", "reduce", *keyword.kwlist)


class Names:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken, self._counts = {*_RESERVED, *taken}, Counter[str]()

    def fresh(self, wish: str) -> str:
        name = stem = identifier(wish)
        while name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}{'_' * stem[-1].isdigit()}{self._counts[stem] + 1}"
        self._taken.add(name)
        return name


def identifier(text: str) -> str:
    """The nearest text that Python reads as one name."""
    name = re.sub(r"\W", "_", unicodedata.normalize("NFKC", text))
    name = "".join(letter if f"_{letter}".isidentifier() else "_" for letter in name)
    return name if name.isidentifier() else f"_{name}"


@dataclass(eq=False)
class Group:
    """The steps that become one node. The first is its value, and each comes before those that it reads."""

    members: list[Step] = field(default_factory=list)
    length: int = 0


def _is_tiny(step: Step) -> bool:
    return bool(step.text) and not step.operands and not step.name and step.words.length <= _TINY


def _is_written_out(step: Step, user: Step) -> bool:
    return bool(user.text) and _is_tiny(step) and step.words.names.isdisjoint(user.words.parameters)


def groups(steps: Sequence[Step], roots: Iterable[Step]) -> list[Group]:
    """The nodes that `roots` need, sources first. `steps` has each step after those that it reads."""
    lengths = _lengths(steps)
    users: dict[Step, set[Group]] = defaultdict(set, {root: set() for root in roots})
    made = []
    for step in reversed(steps):
        if step not in users:
            continue
        group = next(iter(users[step])) if len(users[step]) == 1 else None
        if group is None or not _joins(step, group, lengths[step]):
            made.append(group := Group())
        group.members.append(step)
        group.length += step.words.length if step.text else 0
        for source in step.sources():
            if not _is_written_out(source, step):
                users[source].add(group)
    return made[::-1]


def _lengths(steps: Sequence[Step]) -> dict[Step, int]:
    """How long each expression is, with the steps that have no name or hint and so would follow it."""
    lengths: dict[Step, int] = {}
    for step in steps:
        following = (lengths[source] for source in step.operands if not (source.name or source.hint))
        lengths[step] = min(_LARGE, step.words.length + sum(following)) if step.text else 0
    return lengths


def _joins(step: Step, group: Group, length: int) -> bool:
    root = group.members[0]
    if not (step.text and root.text) or step.name or step.frame not in (None, root.frame):
        return False
    return group.length + length <= _SMALL if step.hint else group.length + step.words.length <= _LARGE


def formula_text(group: Group) -> tuple[str, dict[str, Step]]:
    """The Formula's text, and what is wired to each of its ports."""
    members = group.members[::-1]
    uses = Counter(source for step in members for source in step.sources())
    words = [step.words for step in (*members, *filter(_is_tiny, uses))]
    names = Names(name for each in words for name in each.names | each.parameters)
    texts: dict[Step, str] = {}  # of the members
    named: dict[Step, str] = {}  # the ports, and the members that have a line
    for step in members:

        def spell(source: Step, user: Step = step) -> str:
            return source.filled(str) if _is_written_out(source, user) else named.get(source) or texts[source]

        sources = [each for each in step.operands if each not in named and not _is_written_out(each, step)]
        for source in sources:
            if source not in texts or uses[source] > 1 or step.words.parameters:
                named[source] = names.fresh(source.called())
        # What has a name of its own is the first to move to a line.
        inline = [source for source in sources if source not in named and len(texts[source]) > _TINY // 2]
        inline.sort(key=lambda source: len(texts[source]) * (2 if source.hint else 1))
        while len(text := step.filled(spell)) > _COLUMNS and inline:
            source = inline.pop()
            named[source] = names.fresh(source.called())
        texts[step] = text
    lines = [f"{named[step]} = {texts[step]}" for step in members[:-1] if step in named]
    return "\n".join([*lines, texts[members[-1]]]), {name: step for step, name in named.items() if step not in texts}
