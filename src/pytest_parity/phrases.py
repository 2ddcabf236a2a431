"""Wording for the notes and errors that are written beneath `report/`."""

from __future__ import annotations

LISTED = 4


def listed(names: list[str], most: int = LISTED) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
