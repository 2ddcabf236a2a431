"""An output that failed, as text."""

from __future__ import annotations

from ..results import Check, Element, Row
from . import words
from .words import count, figure, printable, wrap


def title(check: Check, row: Row) -> str:
    name = "output" if check.kind in ("bisect", "probe") else check.name
    return printable(name + f", {row.path}" * bool(row.path) + f" ({row.cell})" * bool(row.cell))


def figures(check: Check, row: Row, *, brief: bool) -> list[str]:
    """How far apart the two sides are in a row that was compared."""
    lines = wrap(f"{title(check, row)}: ", _extent(row), "  ")
    if row.worst:
        first = _element(row.worst[0])
        if not row.shape:
            first = first.removeprefix(": ")
        else:
            first = ("worst" if row.metric == "max" else "largest |diff|") + first
        lines += wrap("  ", first + _passing(row) * (row.metric == "max"), "    ")
    if brief:
        return lines
    for element in row.worst[1:]:
        lines += wrap("  ", f"then{_element(element)}", "    ")
    if row.max is not None and row.cause != "non-finite" and row.compared > 1:
        sizes = f"max {figure(row.max)}, mean {figure(row.mean)}, 1 - cosine {figure(row.cosine)}"
        lines.append(f"  |diff|: {sizes}")
    if row.allowed and row.allowed.basis:
        lines += wrap("  allowed: ", row.allowed.basis, "    ")
    return lines


def _extent(row: Row) -> str:
    if words.is_plain(row):
        return f"the {'strings' if row.dtype == 'str' else 'values'} differ"
    what = f"{row.dtype} {row.shape}" if row.shape else str(row.dtype)
    elements = count(row.compared, "element")
    masked = f"; {row.masked:,} masked" * bool(row.masked)
    if row.metric != "max":
        size = figure(getattr(row, row.metric))
        return f"{what}, {row.metric} {size} across {elements}{masked}{_passing(row)}"
    if not row.over or words.is_unmeasured(row):
        return f"{what}, {elements} compared{masked}"
    if row.compared == 1 and not row.masked:
        return f"{what}, the values differ"
    return f"{what}, {row.over:,} of {count(row.compared, 'compared element')} over{masked}"


def _passing(row: Row) -> str:
    # No tolerance makes one token id as good as another.
    inexact = any(kind in (row.dtype or "") for kind in ("float", "complex"))
    if not row.passing_atol or not inexact:
        return ""
    return f"; would pass at atol {words.at_least(row.passing_atol)}"


def _element(element: Element) -> str:
    values = element.reference, element.candidate
    texts = [repr(value) for value in values]
    if all(isinstance(value, float) for value in values):
        shown = ([f"{value:.{digits}g}" for value in values] for digits in range(5, 18))
        texts = next((pair for pair in shown if pair[0] != pair[1]), texts)
    where = f" at {list(element.index)}" if element.index else ""
    return f"{where}: reference {texts[0]}, candidate {texts[1]}"
