"""Printing. A graph's names may hold anything, and must not act on the terminal."""

import re
import sys
from collections.abc import Iterable, Sequence


def _inert(line: str) -> str:
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", lambda found: repr(found[0])[1:-1], line)


def say(lines: Iterable[str]) -> None:
    for line in lines:
        print(_inert(line))


def complain(lines: Iterable[str]) -> None:
    for line in lines:
        print(_inert(line), file=sys.stderr)


def table(rows: Sequence[Sequence[str]], numbers: range = range(0)) -> list[str]:
    """Rows in columns, of which those in `numbers` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    return [
        "  ".join(
            cell.rjust(width) if at in numbers else cell.ljust(width)
            for at, (cell, width) in enumerate(zip(row, widths))
        ).rstrip()
        for row in rows
    ]
