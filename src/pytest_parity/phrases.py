"""Wording for the notes and errors that are written beneath `report/`."""

from __future__ import annotations

LISTED = 4


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def percent(part: int, whole: int) -> str:
    """Rounded down, so that 100% is all of it."""
    return f"{100 * part // whole if whole else 0}%"


def listed(names: list[str], most: int = LISTED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
