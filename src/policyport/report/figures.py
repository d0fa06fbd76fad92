"""Figures as people read them: three significant digits and a unit."""

from collections.abc import Sequence

ABSENT = "-"


def _scaled(value: float | None, units: Sequence[str]) -> str:
    """Each unit is a thousand times the one before."""
    if value is None:
        return ABSENT
    step = 0
    while step + 1 < len(units) and value >= 999.5:
        value, step = value / 1000, step + 1
    return f"{number(value)}{units[step]}"


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:.3g}"


def duration(microseconds: float | None) -> str:
    return _scaled(microseconds, (" µs", " ms", " s"))


def amount(value: float | None) -> str:
    return _scaled(value, ("", " k", " M", " G"))


def size(size_bytes: float | None) -> str:
    return _scaled(size_bytes, (" B", " kB", " MB", " GB"))


def share(value: float | None) -> str:
    return ABSENT if value is None else f"{value:.1%}" if 0 < value < 0.1 else f"{value:.0%}"


def times(ratio: float | None) -> str:
    return ABSENT if ratio is None else f"{ratio:,.0f}x" if ratio >= 9.95 else f"{ratio:.2g}x"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).strip()


def listed(names: Sequence[str], most: int = 4) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
