"""One failed check as text: its faults, and its outputs."""

from __future__ import annotations

from ..results import Check, Finding, Row
from . import findings, outputs, words
from .faults import Fault, grouped, places
from .steps import step_table
from .words import count, printable, wrap

NAMES_SHOWN = 6
ROWS_SHOWN = 3
FAULTS_SHOWN = 5
# The places of a headline, which has a verdict and a count before them on its line.
MAX_HEADLINE_PLACES = 72
ROW_NOUNS = {
    "weights": "weight",
    "settings": "setting",
    "gradients": "gradient",
    "roundtrip": "value",
    "decode": "step",
}


def faults_summary(check: Check) -> str:
    """As "1 fault, in h.{0..5}.ln_1". Empty if nothing was placed."""
    placed = _placed(check)
    if not placed:
        return ""
    faults = grouped(placed)
    where = _in_a_headline(faults) or count(len(placed), "place")
    return f"{count(len(faults), 'fault')}, in {where}"


def _placed(check: Check) -> list[Finding]:
    return [finding for finding in inside(check) if finding.candidate is not None]


def _in_a_headline(faults: list[Fault]) -> str:
    """Their places, or nothing if those would not fit."""
    text = printable(words.joined(list(dict.fromkeys(places(fault, None) for fault in faults))))
    is_one_place = sum(map(len, faults)) == 1
    return text if is_one_place or len(text) <= MAX_HEADLINE_PLACES else ""


def leads_with_faults(check: Check) -> bool:
    """These checks were asked for the places, so those come before the outputs."""
    return check.kind in ("bisect", "probe", "decode") and bool(inside(check))


def describe(
    check: Check, *, brief: bool = False, verbose: bool = False, headed: bool = False
) -> list[str]:
    """`brief` gives its first fault alone. `headed` says that `faults_summary` stands above."""
    faults = grouped(inside(check))
    in_one_line = is_summed_up(check) and not verbose
    in_outputs = outputs.size(check) if in_one_line else ""
    is_alone = len(faults) == 1 and faults[0][0].cause != "incomplete"

    shown = faults if verbose else faults[: 1 if brief else FAULTS_SHOWN]
    blocks = []
    for fault in shown:
        heading = _heading(fault, faults, headed=headed, verbose=verbose)
        facts = findings.block(fault, verbose=verbose, in_outputs=in_outputs if is_alone else "")
        blocks.append(heading + facts)
    if rest := faults[len(shown) :]:
        where = places([finding for fault in rest for finding in fault]) or "the model"
        blocks.append(wrap(f"... and {count(len(rest), 'more fault')}, in ", where, "    "))

    if not leads_with_faults(check):
        fixes = [findings.block([finding]) for finding in _of_outputs_with_a_fix(check)]
        blocks = [*fixes, _outputs(check, brief=brief or (bool(fixes) and not verbose)), *blocks]
    elif not in_one_line:
        blocks.append(_outputs(check, brief=not verbose))
    elif not is_alone:
        blocks.append(wrap("  in the end: ", in_outputs, "    "))
    return paragraphs(blocks)


def _of_outputs_with_a_fix(check: Check) -> list[Finding]:
    """Nothing was placed, as on a long input, and yet there is a change to lead with."""
    if leads_with_faults(check):
        return []
    with_a_fix = [finding for finding in check.findings if findings.fix(finding)]
    return [finding for finding in with_a_fix if finding not in inside(check)]


def is_summed_up(check: Check) -> bool:
    """Whether one figure will do for its outputs. Another shape, say, needs more."""
    if not leads_with_faults(check) or check.steps:
        return False
    if len(inside(check)) < len(check.findings):
        return False
    return all(row.max is not None and row.cause is None for row in failed_rows(check))


def _heading(fault: Fault, faults: list[Fault], *, headed: bool, verbose: bool) -> list[str]:
    where = places(fault, None) if verbose else places(fault)
    if fault[0].candidate is None or fault[0].cause == "incomplete":
        return []
    placed = [other for other in faults if other[0].candidate is not None]
    if len(placed) > 1:
        return wrap(f"fault {placed.index(fault) + 1}, in ", where, "    ")
    if headed and _in_a_headline(placed):
        return []
    return wrap("1 fault, in ", where, "    ")


def paragraphs(blocks: list[list[str]]) -> list[str]:
    """With an empty line between each two."""
    lines: list[str] = []
    for block in blocks:
        if lines and block:
            lines.append("")
        lines += block
    return lines


def _outputs(check: Check, *, brief: bool) -> list[str]:
    failed = failed_rows(check)
    if not failed:
        name = outputs.title(check, Row("", True))
        return wrap(f"{name}: ", "within its tolerance on these inputs; the fault is inside", "  ")
    if check.steps and not brief:
        return [*_row(check, failed[0], brief), "", *step_table(check)]
    shown = 1 if brief else ROWS_SHOWN
    lines = []
    for row in failed[:shown]:
        lines += _row(check, row, brief)
    what = f"diverging {ROW_NOUNS.get(check.kind, 'output')}"
    return lines + _more(what, [row.path for row in failed[shown:]])


def _row(check: Check, row: Row, brief: bool) -> list[str]:
    told = _of_outputs_with_a_fix(check)
    causes = [finding for finding in check.findings if _is_of(finding, row) and finding not in told]
    start = f"{outputs.title(check, row)}: "
    if row.compared:
        lines = outputs.figures(check, row, brief=brief)
    elif causes and causes[0].message:
        lines = findings.cause(causes.pop(0), start)
    elif row.cause == "error":  # an exception's text is given at its place
        lines = wrap(start, "none", "  ")
    else:
        lines = wrap(start, row.detail or "not compared", "  ")
    for finding in causes:
        lines += findings.cause(finding)
    return lines


def _more(what: str, names: list[str]) -> list[str]:
    """No line at all, if there are no names."""
    shown = ", ".join(words.first_few(names, NAMES_SHOWN))
    return wrap(f"... and {count(len(names), f'more {what}')}: ", shown, "    ")


def failed_rows(check: Check) -> list[Row]:
    return [row for row in check.rows if not row.ok]


def inside(check: Check) -> list[Finding]:
    """The findings that are about no failed output."""
    failed = failed_rows(check)
    return [
        finding for finding in check.findings if not any(_is_of(finding, row) for row in failed)
    ]


def _is_of(finding: Finding, row: Row) -> bool:
    """Whether a finding is about this output, and not about a place inside the models."""
    if finding.error is not None:
        return False
    if row.path:
        return row.path in (finding.reference, finding.candidate)
    return not finding.reference and not finding.candidate
