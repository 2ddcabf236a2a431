"""The report on a test's checks, as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..phrases import listed, percent
from ..results import Check, Coverage, Finding, Row
from ..verdict.gaps import Gap
from . import findings, gaps, outputs, words
from .steps import step_summary, step_table
from .tried import tried_summary
from .words import count, printable, wrap

# A run of passing checks longer than this is folded, down to so many at each of its ends.
FOLD, FOLD_ENDS = 6, 2
NAMES_SHOWN = 6
CHECKS_SHOWN = 5
ROWS_SHOWN = 3
FINDINGS_SHOWN = 5

NOTHING = (
    "parity: nothing was compared, so nothing is known. Make a check, such as parity.stage(...) "
    "or parity.compare(...)"
)


class _Headlines(NamedTuple):
    passed: str
    failed: str


# What passing and failing mean, for the checks that have no name of the user's.
VERDICTS = {
    "bisect": _Headlines(
        "bisect finds no fault", "the outputs differ, but bisect cannot say where"
    ),
    "probe": _Headlines("probe finds no input on which the two differ", "probe finds a difference"),
    "tokenizers": _Headlines("the tokenizers agree", "the tokenizers differ"),
    "processor": _Headlines("the processors agree", "the processors differ"),
    "settings": _Headlines("the settings agree", "the settings differ"),
    "weights": _Headlines("the weights agree", "the weights differ"),
    "roundtrip": _Headlines(
        "the model survives its round trip", "the model does not survive its round trip"
    ),
    "gradients": _Headlines("the gradients agree", "the gradient check fails"),
    "decode": _Headlines("decoding agrees at every step", "decoding diverges"),
    "invariance": _Headlines("the model agrees with itself", "the model disagrees with itself"),
}
ROW_NOUNS = {
    "weights": "weight",
    "settings": "setting",
    "gradients": "gradient",
    "roundtrip": "value",
    "decode": "step",
}


def render(checks: Sequence[Check]) -> str:
    if not checks:
        return NOTHING
    return "\n".join([headline(checks), *body(checks, in_python=True)])


def body(checks: Sequence[Check], *, in_python: bool) -> list[str]:
    """All below the first line. `in_python` also spells `--accept` as a keyword."""
    failed = [check for check in checks if check.differs]
    lines = ["", *check_table(checks, fold=True), *_failures(failed)]
    lines += gaps.if_intended(_acceptable(failed), in_python)
    lines += gaps.section(gaps_of(checks), in_python)
    if closing := _notes_of_all(checks):
        lines += ["", *closing]
    return lines


def _failures(failed: list[Check]) -> list[str]:
    """The first in full, and the next few in brief."""
    lines = []
    for position, check in enumerate(failed[:CHECKS_SHOWN]):
        lines += ["", *describe(check, brief=position > 0)]
    if len(failed) > CHECKS_SHOWN:
        more = count(len(failed) - CHECKS_SHOWN, f"more diverging {words.noun(failed)}")
        lines += ["", f"... and {more}"]
    return lines


def _acceptable(failed: list[Check]) -> list[str]:
    """The names by which `--accept` would let their differences pass."""
    names = []
    for check in failed:
        names += [finding.accept for finding in check.findings if finding.accept]
    return names


def _notes_of_all(checks: Sequence[Check]) -> list[str]:
    in_headline = _first_with_caveat(checks) if all(checks) else None
    lines = []
    for check in checks:
        lines += notes(check, headed=check is in_headline)
    return lines


def headline(checks: Sequence[Check]) -> str:
    return f"parity: {gist(checks)}"


def gist(checks: Sequence[Check]) -> str:
    if failed := [check for check in checks if check.differs]:
        return _first_failure(failed, checks)
    if all(checks):
        return _success(checks)
    return gaps.doubt(gaps_of(checks))


def gaps_of(checks: Sequence[Check]) -> list[Gap]:
    return [gap for check in checks for gap in check.gaps]


def _first_with_caveat(checks: Sequence[Check]) -> Check | None:
    return next((check for check in checks if check.caveats), None)


def _success(checks: Sequence[Check]) -> str:
    """With the first reason, if any, for which the pass says less than usual."""
    text = _what_passed(checks) + gaps.with_accepted(gaps_of(checks))
    limited = _first_with_caveat(checks)
    if limited is None:
        return text
    where = f"in '{printable(limited.name)}' " if len(checks) > 1 else ""
    return f"{text}, but {where}{printable(limited.caveats[0])}"


def _what_passed(checks: Sequence[Check]) -> str:
    if len(checks) > 1:
        noun = words.noun(checks)
        verb = "agree" if noun == "stage" else "pass"
        return f"{count(len(checks), noun)} {verb}"
    check = checks[0]
    if check.kind == "bisect" and not _saw_inside(check):
        return "the outputs agree"
    if check.kind in VERDICTS:
        return VERDICTS[check.kind].passed
    return "1 stage agrees"


def _saw_inside(check: Check) -> bool:
    return any(place.candidate for place in check.places)


def _first_failure(failed: list[Check], checks: Sequence[Check]) -> str:
    first = failed[0]
    if first.kind in VERDICTS:
        others = f" (the first of {len(failed)} failed checks)" if len(failed) > 1 else ""
        return _failure(first) + others
    name = f"'{printable(first.name)}'"
    if len(failed) > 1:
        return f"{name} is the first of {len(failed)} diverging {words.noun(failed)}s"
    if len(checks) > 1:
        return f"{name} is the only diverging {words.noun(checks)}"
    return f"{name} diverges"


def _failure(check: Check) -> str:
    if check.findings and check.findings[0].cause == "incomplete":
        return f"the port agrees through `{check.findings[0].candidate}`, and stops there"
    if check.kind == "settings":
        names = [row.path for row in _failed_rows(check)]
        return f"the settings differ in {printable(listed(names, 3))}"
    settings = [row.path for row in _failed_rows(check) if row.cause == "setting"]
    if check.kind == "processor" and settings:
        return f"the processors differ in {printable(listed(settings, 3))}"
    if check.trigger:
        return f"probe finds a fault: the candidate {printable(check.trigger)}"
    if check.kind == "bisect":
        occasion = f"on {check._occasion}, " if check._occasion else ""
        return occasion + _bisect_failure(check)
    return _stopped(check) or VERDICTS[check.kind].failed


def _bisect_failure(check: Check) -> str:
    placed = [finding for finding in _inside(check) if finding.candidate is not None]
    if placed:
        faults = len(findings.grouped(placed))
        if faults < len(placed):
            return f"bisect finds {count(faults, 'fault')}, in {count(len(placed), 'place')}"
        return f"bisect finds {count(len(placed), 'faulty place')}"
    if stopped := _stopped(check):
        return stopped
    if any(finding.cause != "unknown" for finding in check.findings):
        return "bisect finds that the models differ"
    return VERDICTS["bisect"].failed


def _stopped(check: Check) -> str | None:
    raised = any(row.cause == "error" for row in check.rows)
    return f"{check.name} stopped at an exception" if raised else None


def check_table(checks: Sequence[Check], *, fold: bool = False) -> list[str]:
    first_failed = next((check for check in checks if check.differs), None)
    rows: list[Sequence[str]] = [(words.noun(checks), "shape", "max |diff|", "allowed", "")]
    for differs, neighbours in groupby(checks, key=lambda check: check.differs):
        if differs:
            rows += [_failed_cells(check, is_first=check is first_failed) for check in neighbours]
        else:
            passing = list(map(_passing_cells, neighbours))
            rows += _folded(passing) if fold else passing
    return words.table(rows)


def _failed_cells(check: Check, *, is_first: bool) -> Sequence[str]:
    verdict = "DIVERGED" if is_first else "diverged"
    return *words.columns(check), f"{verdict} {words.where(check)}"


def _passing_cells(check: Check) -> Sequence[str]:
    verdict = words.result(check)
    if check.ok and check.caveats:
        verdict += ", with a caveat"
    return *words.columns(check), f"{verdict}  {words.used(words.leading_row(check))}"


def _folded(rows: list[Sequence[str]]) -> list[Sequence[str]]:
    if len(rows) <= FOLD:
        return rows
    hidden = len(rows) - 2 * FOLD_ENDS
    return [*rows[:FOLD_ENDS], (f"... {hidden} more agree",), *rows[-FOLD_ENDS:]]


def notes(check: Check, *, headed: bool = False) -> list[str]:
    """`headed` leaves out the caveat that the headline has given."""
    lines = []
    for text in check.quantisation:
        lines += wrap("  rounding: ", text, "    ")
    remarks = "; ".join(_remarks(check, headed))
    for paragraph in (check.keep, *tried_summary(check.tried), remarks):
        lines += wrap(f"  {printable(check.name)}: ", paragraph, "    ")
    return lines


def _remarks(check: Check, headed: bool) -> Iterator[str]:
    if check.steps:
        yield step_summary(check)
    if check.differs:  # what else was not judged may be why
        yield from gaps.briefly(check.gaps)
    else:
        yield from check.caveats[1:] if headed else check.caveats
    if check.coverage and _saw_inside(check):
        yield _coverage(check.coverage, missed=check._missed_inside)
    yield from check.notes
    masked = sum(row.masked for row in check.rows)
    if masked and not check.differs:
        yield f"{count(masked, 'element')} masked"


def _coverage(coverage: Coverage, missed: str) -> str:
    judged = f"{coverage.calls:,} of {count(coverage.total_calls, 'layer call')}"
    if coverage.total_parameters:
        share = percent(coverage.parameters, coverage.total_parameters)
        judged = f"{share} of parameters and {judged}"
    return f"judged {judged} ({missed})" if missed else f"judged {judged}"


def describe(check: Check, *, brief: bool = False) -> list[str]:
    """A failed check in full. Bisect was asked for the places, so there they come first."""
    inside = _inside(check)
    places = _places(inside, 1 if brief else FINDINGS_SHOWN)
    places_lead = check.kind in ("bisect", "probe", "decode") and bool(inside)
    if not places_lead:
        return _paragraphs([_outputs(check, brief=brief), *places])
    if brief:  # the headline is another check's
        places[0].insert(0, f"{_failure(check)}:")
    return _paragraphs([*places, _outputs(check, brief=True)])


def _paragraphs(blocks: list[list[str]]) -> list[str]:
    """With an empty line between each two."""
    lines: list[str] = []
    for block in blocks:
        if lines and block:
            lines.append("")
        lines += block
    return lines


def _places(inside: list[Finding], most: int) -> list[list[str]]:
    """A block of lines for each of the first faults, and one that names the other places."""
    groups = findings.grouped(inside)
    blocks = [findings.place(group, first=group is groups[0]) for group in groups[:most]]
    others = []
    for group in groups[most:]:
        others += [finding.candidate or finding.reference or "(the model)" for finding in group]
    return [*blocks, _more("faulty place", others)]


def _outputs(check: Check, *, brief: bool) -> list[str]:
    failed = _failed_rows(check)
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
    causes = [finding for finding in check.findings if _is_of(finding, row)]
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


def _failed_rows(check: Check) -> list[Row]:
    return [row for row in check.rows if not row.ok]


def _inside(check: Check) -> list[Finding]:
    """The findings that are about no failed output."""
    failed = _failed_rows(check)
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
