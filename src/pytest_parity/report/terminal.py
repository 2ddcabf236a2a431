"""The report on a test's checks, as text."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from ..results import Check, Element, Finding, Row
from . import words
from .steps import step_summary, step_table
from .words import count, figure, printable

WIDTH = 96  # pytest may indent it by four
# A run of passing stages longer than this is folded.
FOLD = 6
CHECKS_SHOWN = 5
ROWS_SHOWN = 3
FINDINGS_SHOWN = 5
LABEL = 21

NOTHING = (
    "parity: nothing was compared, so nothing is known. Make a check, such as parity.stage(...) "
    "or parity.compare(...)"
)


def render(checks: Sequence[Check]) -> str:
    if not checks:
        return NOTHING
    failed = [check for check in checks if not check.ok]
    lines = [headline(checks), "", *stage_table(checks, fold=True)]
    for position, check in enumerate(failed[:CHECKS_SHOWN]):
        lines += ["", *describe(check, brief=position > 0)]
    if len(failed) > CHECKS_SHOWN:
        lines += ["", f"... and {count(len(failed) - CHECKS_SHOWN, 'more diverging stage')}"]
    said = [line for check in checks for line in notes(check)]
    return "\n".join(lines + (["", *said] if said else []))


def headline(checks: Sequence[Check]) -> str:
    failed = [check for check in checks if not check.ok]
    if not failed:
        return f"parity: {count(len(checks), 'stage')} {'agrees' if len(checks) == 1 else 'agree'}"
    name = f"'{printable(failed[0].name)}'"
    if len(failed) > 1:
        return f"parity: {name} is the first of {len(failed)} diverging stages"
    return f"parity: {name} {'is the only diverging stage' if len(checks) > 1 else 'diverges'}"


def stage_table(checks: Sequence[Check], *, fold: bool = False) -> list[str]:
    first = next((check for check in checks if not check.ok), None)
    rows: list[Sequence[str]] = [("stage", "shape", "max |diff|", "allowed", "")]
    passing: list[Sequence[str]] = []
    for check in [*checks, None]:
        if check is not None and check.ok:
            passing.append(_cells(check, f"ok  {words.used(words.leading_row(check))}"))
            continue
        if fold and len(passing) > FOLD:
            passing[2:-2] = [(f"... {len(passing) - 4} more agree",)]
        rows += passing
        passing = []
        if check is not None:
            rows.append(_cells(check, "DIVERGED" if check is first else "diverged"))
    return words.table(rows)


def _cells(check: Check, verdict: str) -> tuple[str, ...]:
    row = words.leading_row(check)
    return printable(check.name), words.shape(check), figure(row.max), words.allowed(row), verdict


def notes(check: Check) -> list[str]:
    said = list(check.notes)
    if check.coverage and check.coverage.total_calls:
        c = check.coverage
        share = (
            f"{c.parameters / c.total_parameters:.0%} of parameters and "
            if c.total_parameters
            else ""
        )
        said.insert(0, f"judged {share}{c.calls:,} of {count(c.total_calls, 'layer call')}")
    if check.steps:
        said.insert(0, step_summary(check))
    masked = sum(row.masked for row in check.rows)
    if masked and check.ok:
        said.append(f"{count(masked, 'element')} masked")
    return _wrap(f"  {printable(check.name)}: ", "; ".join(said), "    ") if said else []


def describe(check: Check, *, brief: bool = False) -> list[str]:
    """A failed check in full: its rows that failed, then its findings."""
    failed = [row for row in check.rows if not row.ok]
    shown = failed[: 1 if brief or check.steps else ROWS_SHOWN]
    lines = []
    for row in shown:
        lines += _row(check, row, brief)
        lines += [line for f in check.findings if _is_of(f, row) for line in _cause(f, "  ")]
    if check.steps and not brief:
        lines += ["", *step_table(check)]
    elif len(failed) > len(shown):
        others = [printable(row.path) for row in failed[len(shown) :]]
        more = ", ..." if len(others) > FOLD else ""
        lines += _wrap(f"  and {len(others):,} more: ", ", ".join(others[:FOLD]) + more, "    ")
    if not failed:
        lines.append(f"{printable(check.name)}: the outputs agree, but the models differ inside")
    placed = [f for f in check.findings if not any(_is_of(f, row) for row in failed)]
    limit = 1 if brief else FINDINGS_SHOWN
    for position, finding in enumerate(placed[:limit]):
        lines += ["", *_place(finding, first=position == 0)]
    if len(placed) > limit:
        others = [printable(f.candidate or f.reference or "(the model)") for f in placed[limit:]]
        more = ", ..." if len(others) > FOLD else ""
        lines += [
            "",
            *_wrap(f"  and {len(others):,} more: ", ", ".join(others[:FOLD]) + more, "    "),
        ]
    return lines


def _is_of(finding: Finding, row: Row) -> bool:
    """Whether a finding is about this output, and not about a place inside the models."""
    return (
        finding.error is None
        and row.path in {finding.reference or "", finding.candidate or ""}
        and (bool(row.path) or not (finding.reference or finding.candidate))
    )


def _row(check: Check, row: Row, brief: bool) -> list[str]:
    title = printable(f"{check.name}, {row.path}" if row.path else check.name)
    title += printable(f" ({row.cell})") if row.cell else ""
    if not row.compared:
        return [f"{title}:"]
    what = f"{row.dtype} {row.shape}" if row.shape else str(row.dtype)
    if row.metric == "max":
        how = f"{row.over:,} of {count(row.compared, 'compared element')} over"
    else:
        how = (
            f"{row.metric} {figure(getattr(row, row.metric))} over {count(row.compared, 'element')}"
        )
    lines = _wrap(
        f"{title}: ", f"{what}, {how}" + f"; {row.masked:,} masked" * bool(row.masked), "  "
    )
    if row.worst:
        passing = (
            f"; would pass at atol {words.at_least(row.passing_atol)}" if row.passing_atol else ""
        )
        lines += _wrap("  ", f"worst{_element(row.worst[0])}{passing}", "    ")
    if brief:
        return lines
    lines += [f"  then{_element(element)}" for element in row.worst[1:]]
    if row.max is not None and row.cause != "non-finite":
        figures = f"max {figure(row.max)}, mean {figure(row.mean)}, 1 - cosine {figure(row.cosine)}"
        lines.append(f"  |diff|: {figures}")
    if row.allowed and row.allowed.basis:
        lines += _wrap("  allowed: ", row.allowed.basis, "    ")
    return lines


def _element(element: Element) -> str:
    values = element.reference, element.candidate
    texts = [repr(value) for value in values]
    if all(isinstance(value, float) for value in values):
        shown = ([f"{value:.{digits}g}" for value in values] for digits in range(5, 18))
        texts = next((pair for pair in shown if pair[0] != pair[1]), texts)
    where = f" at {list(element.index)}" if element.index else ""
    return f"{where}: reference {texts[0]}, candidate {texts[1]}"


def _cause(finding: Finding, indent: str, pad: int = 0) -> list[str]:
    if finding.cause == "unknown":
        label, text = (
            ("cause", f"unknown{'; ' * bool(finding.message)}{finding.message}")
            if pad
            else ("", finding.message)
        )
    else:
        # These state what was seen, and need no trial.
        plain = finding.cause in ("error", "structure", "shape", "dtype", "non-finite")
        label = "cause" if plain else f"cause ({'confirmed' if finding.confirmed else 'likely'})"
        text = f"{finding.cause}{': ' * bool(finding.message)}{finding.message}"
    start = indent + (label.ljust(pad) if pad else f"{label} " * bool(label))
    hang = indent + " " * (pad or 2)
    lines = _wrap(start, text, hang) if text else []
    return lines + [hang + printable(detail) for detail in finding.details]


def _place(finding: Finding, *, first: bool) -> list[str]:
    def name(path: str | None) -> str:
        return "(none)" if path is None else path or "(the model's own code)"

    call = "" if finding.call is None else f", first at call {finding.call}"
    facts = {
        "first faulty place" if first else "next faulty place": name(finding.candidate) + call,
        "source": finding.source and words.short_path(finding.source),
        "reference": name(finding.reference),
    }
    if finding.error is not None and finding.noise:
        ratio = finding.error / finding.noise
        size = (
            f"{words.times(ratio)} times its rounding noise" if ratio < 1e12 else "far over noise"
        )
        facts["error"] = f"{figure(finding.error)}, {size}; its inputs agree"
    lines = [
        line
        for label, text in facts.items()
        if text
        for line in _wrap(f"  {label:<{LABEL}}", text, " " * (LABEL + 2))
    ]
    return lines + _cause(finding, "  ", LABEL)


def _wrap(start: str, text: str, hang: str) -> list[str]:
    return textwrap.wrap(
        printable(text),
        WIDTH,
        initial_indent=start,
        subsequent_indent=hang,
        break_long_words=False,
        break_on_hyphens=False,
    )
