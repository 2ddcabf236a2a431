"""An output that failed, as text."""

from __future__ import annotations

from ..phrases import OUTPUTS
from ..results import Check, Element, Row
from . import words
from .words import count, figure, printable, wrap


def title(check: Check, row: Row) -> str:
    name = "output" if check.kind in ("bisect", "probe") else check.name
    if row.path:
        name += f", {row.path}"
    if row.cell:
        name += f" ({row.cell})"
    return printable(name)


def size(check: Check) -> str:
    """How far apart the outputs are, for the end of a fault's `error` line."""
    failed = [row for row in check.rows if not row.ok]
    if not failed:
        return "the outputs are within their limit on these inputs"
    first = failed[0]
    path = first.path or _lone_output(check)
    name = f"the {path}" if path.isidentifier() else f"the output {path}".strip()
    text = f"{figure(first.max)} in {name}"
    if words.where(check) == "in float64":
        text += ", over its limit only in float64"
    if len(failed) > 1:
        text += f", the first of {len(failed)} that differ"
    return text


def _lone_output(check: Check) -> str:
    """`parity check` compares a single output as a bare tensor, and gives its name in a note."""
    names = (note.removeprefix(OUTPUTS) for note in check.notes if note.startswith(OUTPUTS))
    return next(filter(str.isidentifier, names), "")


def figures(check: Check, row: Row, *, brief: bool) -> list[str]:
    """How far apart the two sides are in a row that was compared."""
    lines = wrap(f"{title(check, row)}: ", _extent(row), "  ")
    if row.worst:
        lines += wrap("  ", _worst(row), "    ")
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


def _worst(row: Row) -> str:
    is_by_element = row.metric == "max"
    text = _element(row.worst[0])
    if not row.shape:
        text = text.removeprefix(": ")
    elif is_by_element:
        text = f"worst{text}"
    else:
        text = f"largest |diff|{text}"
    return text + _passing(row) if is_by_element else text


def _extent(row: Row) -> str:
    if words.is_plain(row):
        return f"the {'strings' if row.dtype == 'str' else 'values'} differ"
    what = f"{row.dtype} {row.shape}" if row.shape else str(row.dtype)
    elements = count(row.compared, "element")
    masked = f"; {row.masked:,} masked" if row.masked else ""
    if row.metric != "max":
        error = figure(getattr(row, row.metric))
        return f"{what}, {row.metric} {error} across {elements}{masked}{_passing(row)}"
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
    ref, cand = _told_apart(element.reference, element.candidate)
    where = f" at {list(element.index)}" if element.index else ""
    return f"{where}: reference {ref}, candidate {cand}"


def _told_apart(ref: object, cand: object) -> tuple[str, str]:
    """Floats get five digits, or as many more as show that they differ."""
    if isinstance(ref, float) and isinstance(cand, float):
        for digits in range(5, 18):
            ref_text, cand_text = f"{ref:.{digits}g}", f"{cand:.{digits}g}"
            if ref_text != cand_text:
                return ref_text, cand_text
    return repr(ref), repr(cand)
