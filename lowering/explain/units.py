"""Quantities in three figures, and short lists of facts."""


def _scaled(amount: float, units: tuple[str, ...]) -> str:
    for unit in units:
        if amount < 999.5 or unit == units[-1]:
            break
        amount /= 1000
    return f"{amount:.3g} {unit}".rstrip()


def in_bytes(count: float) -> str:
    return _scaled(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def in_count(count: float) -> str:
    return _scaled(count, ("", "k", "M", "G", "T", "P"))


def in_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, ("µs", "ms", "s"))


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or f'{noun}s'}"


def counted_if_any(count: int, noun: str, plural: str = "") -> str:
    return counted(count, noun, plural) if count else ""


def joined(separator: str, *phrases: str) -> str:
    """Those that are not empty."""
    return separator.join(filter(None, phrases))
