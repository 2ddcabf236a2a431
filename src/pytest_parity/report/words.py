"""Figures and names as every report writes them."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence

from ..phrases import count as count
from ..phrases import short_path as short_path
from ..results import Allowed, Check, Row
from ..verdict.causes import RANDOM

WIDTH = 96  # pytest may indent it by four


def figure(value: float | None) -> str:
    if value is None:
        return "-"
    return "0" if value == 0 else f"{value:.1e}"


def at_least(value: float) -> str:
    """Two digits, rounded up, so that a tolerance which is copied from the report passes."""
    text = f"{value:.1e}"
    if float(text) < value:
        text = f"{float(text) + 10 ** (math.floor(math.log10(value)) - 1):.1e}"
    return text


def given(value: float) -> str:
    """A number that the user wrote, with all its digits."""
    if not value:
        return "0"
    texts = (f"{value:.{digits}e}" for digits in range(17))
    return next(text for text in texts if float(text) == value)


def times(ratio: float) -> str:
    """Two digits, with no exponent below a billion."""
    rounded = f"{ratio:.2g}"
    return f"{float(rounded):,.0f}" if 10 <= ratio < 1e9 else rounded


def first_few(items: Sequence[str], most: int) -> list[str]:
    """With "..." in the place of the rest."""
    return list(items) if len(items) <= most else [*items[:most], "..."]


def joined(items: Sequence[str]) -> str:
    """As "a, b and c"."""
    if len(items) < 2:
        return "".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def noun(checks: Sequence[Check]) -> str:
    """What to call these. A stage is a check that the user named."""
    named = checks and all(check.kind in ("stage", "compare") for check in checks)
    return "stage" if named else "check"


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it stays on its own line."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def allowed(row: Row) -> str:
    limit = row.allowed
    if limit is None:
        return ""
    if limit.source == "exact":
        return "exact"
    if is_unmeasured(row):
        return "(not measured)"
    if limit.source == "given":
        return _given_limit(limit, row.metric)
    metric = "" if row.metric == "max" else f"{row.metric} "
    relative = f" + {figure(limit.rtol)} |ref|" if limit.rtol else ""
    return f"{metric}{figure(limit.atol)}{relative} ({limit.source})"


def _given_limit(limit: Allowed, metric: str) -> str:
    parts = []
    if limit.atol or not limit.rtol:
        name = "atol" if metric == "max" else metric
        parts.append(f"{name} {given(limit.atol)}")
    if limit.rtol:
        parts.append(f"rtol {given(limit.rtol)}")
    return f"{', '.join(parts)} (given)"


def is_unmeasured(row: Row) -> bool:
    """A side that disagrees with itself has no noise to measure."""
    return row.cause in RANDOM and _basis(row) == "measured"


def _basis(row: Row) -> str | None:
    return row.allowed.source if row.allowed else None


def is_plain(row: Row) -> bool:
    """Whether the row is a string or another value that is no tensor."""
    return row.shape == () and row.compared == 1 and row.max is None


def result(check: Check) -> str:
    return {"same": "ok", "different": "diverged", "unsure": "unsure"}[check.verdict]


def where(check: Check) -> str:
    """Why a check failed although the figures beside it are within their limit."""
    row = leading_row(check)
    if row.ok:
        return "inside"
    limit = row.allowed
    if limit is None or limit.source != "measured" or is_unmeasured(row):
        return ""
    size = getattr(row, row.metric)
    is_within = size is not None and size <= limit.atol
    return "in float64" if is_within else ""


def used(row: Row) -> str:
    """How close a passing row came to its limit."""
    if not row.ok or row.used is None or _basis(row) == "exact":
        return ""
    return "<1% of limit" if 0 < row.used < 0.01 else f"{row.used:.0%} of limit"


def leading_row(check: Check) -> Row:
    """The first row that failed, or else the one that came closest."""
    for row in check.rows:
        if not row.ok:
            return row
    return max(check.rows, key=lambda row: (row.used or 0, row.compared), default=Row("", False))


def shape(check: Check) -> str:
    paired = [row for row in check.rows if row.shape is not None]
    if not paired:
        return "-"
    if not check.differs and check.tried:
        return count(len(paired), "input")
    if len(check.rows) > 1:
        return count(len(paired), "value" if any(map(is_plain, paired)) else "tensor")
    return str(paired[0].dtype if is_plain(paired[0]) else paired[0].shape)


def columns(check: Check) -> tuple[str, str, str, str]:
    """A check's line in any table: its name, shape, largest difference and limit."""
    row = leading_row(check)
    return printable(check.name), shape(check), figure(row.max), allowed(row)


def wrap(start: str, text: str, hang: str) -> list[str]:
    """Lines that fit the report, and none for an empty text.

    Paths and other long words stay whole, so that they can be copied.
    """
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=start,
        subsequent_indent=hang,
        break_long_words=False,
        break_on_hyphens=False,
    )


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> list[str]:
    """Aligned columns. A row of one cell spans them all."""
    full = [row for row in rows if len(row) > 1]
    widths = [max(map(len, column)) for column in zip(*full)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths) if width]
        lines.append((indent + "  ".join(cells)).rstrip())
    return lines
