"""A test's checks as properties for pytest's own JUnit report."""

from __future__ import annotations

from collections.abc import Iterator

from ..results import Check
from . import words
from .findings import verdict


def properties(number: int, check: Check) -> Iterator[tuple[str, str]]:
    """Keyed by the check's number, since its name is any text and need not be unique."""
    row = words.leading_row(check)
    facts = {
        "name": check.name,
        "ok": str(check.ok).lower(),
        "gaps": " ".join(gap.name for gap in check.gaps if gap.state == "open"),
        "max_diff": None if row.max is None else f"{row.max:.6g}",
        "allowed": words.allowed(row),
    }
    if check.findings:
        first = check.findings[0]
        facts |= {"candidate": first.candidate, "reference": first.reference}
        facts["cause"] = verdict(first)
    for key, value in facts.items():
        if value:
            yield f"parity.{number}.{key}", words.printable(value)
