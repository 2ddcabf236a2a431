"""The report on a test's checks, as text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

from ..phrases import INPUTS, OUTPUTS, listed, percent
from ..results import Check, Coverage
from ..verdict.gaps import OF_COVERAGE, Gap
from ..verdict.kinds import GapKind
from ..verdict.policy import HARMLESS
from . import context, gaps, words
from .failure import describe, failed_rows, faults_summary, leads_with_faults, paragraphs
from .steps import step_summary
from .tried import tried_summary
from .words import count, printable, wrap

# A run of passing checks longer than this is folded, down to so many at each of its ends.
FOLD, FOLD_ENDS = 6, 2
CHECKS_SHOWN = 5
# A misspelt name to ignore or accept may be why a check fails.
_SLIPS = {GapKind.IDLE_IGNORE, GapKind.IDLE_ACCEPT}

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


def render(checks: Sequence[Check], *, verbose: bool = False) -> str:
    if not checks:
        return NOTHING
    return "\n".join([headline(checks), *body(checks, in_python=True, verbose=verbose)])


def body(checks: Sequence[Check], *, in_python: bool, verbose: bool = False) -> list[str]:
    """All below the first line. `in_python` also spells `--accept` as a keyword."""
    failed = [check for check in checks if check.differs]
    failures = _failures(failed, verbose)
    # Among a test's own stages, the table is what shows where the two sides part.
    table_leads = not failed or (in_python and failed[0].kind in ("stage", "compare"))
    is_short = not (table_leads or verbose)
    if table_leads:
        blocks = [check_table(checks, fold=not verbose), *failures]
    elif verbose:
        blocks = [*failures, check_table(checks)]
    else:
        blocks = [*failures, _table_of_limits(failed)]
    lines = ["", *paragraphs(blocks)]
    lines += gaps.if_intended(_acceptable(failed), in_python)
    lines += gaps.section(gaps_of(checks), in_python)

    closing = context.setups(failed)
    if is_short:
        closing += [*context.what_agrees(checks), *short_notes(checks)]
    else:
        closing += _notes_of_all(checks)
    return [*lines, "", *closing] if closing else lines


def _failures(failed: list[Check], verbose: bool) -> list[list[str]]:
    """The first in full, and the next few in brief."""
    blocks = []
    for check in failed[:CHECKS_SHOWN]:
        is_first = check is failed[0]
        brief = not (is_first or verbose)
        headed = is_first and _is_headed_by_its_faults(check)
        lines = describe(check, brief=brief, verbose=verbose, headed=headed)
        if not is_first and leads_with_faults(check):
            lines.insert(0, f"{printable(check.name)}:")
        blocks.append(lines)
    if len(failed) > CHECKS_SHOWN:
        more = count(len(failed) - CHECKS_SHOWN, f"more diverging {words.noun(failed)}")
        blocks.append([f"... and {more}"])
    return blocks


def _table_of_limits(failed: list[Check]) -> list[str]:
    """For outputs that no fault explains, the figure to go by is how far over its limit each is."""
    unexplained = [
        check
        for check in failed
        if not leads_with_faults(check) and words.leading_row(check).max is not None
    ]
    return check_table(unexplained) if unexplained else []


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
    was_judged_by_value = check.coverage is not None and check.coverage._by_value
    return was_judged_by_value or any(place.candidate for place in check.places)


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
    if _is_incomplete(check):
        return f"the port agrees through `{check.findings[0].candidate}`, and stops there"
    if check.kind == "settings":
        names = [row.path for row in failed_rows(check)]
        return f"the settings differ in {printable(listed(names, 3))}"
    settings = [row.path for row in failed_rows(check) if row.cause == "setting"]
    if check.kind == "processor" and settings:
        return f"the processors differ in {printable(listed(settings, 3))}"
    if check.trigger:
        return f"probe finds a fault: the candidate {printable(check.trigger)}"
    if check.kind == "bisect":
        occasion = f"on {check._occasion}, " if check._occasion else ""
        return occasion + _bisect_failure(check)
    return _stopped(check) or VERDICTS[check.kind].failed


def _bisect_failure(check: Check) -> str:
    if summary := faults_summary(check):
        return summary
    if stopped := _stopped(check):
        return stopped
    if any(finding.cause != "unknown" for finding in check.findings):
        return "bisect finds that the models differ"
    return VERDICTS["bisect"].failed


def _is_headed_by_its_faults(check: Check) -> bool:
    """Whether its headline is the one that counts them."""
    return check.kind == "bisect" and not check.trigger and not _is_incomplete(check)


def _is_incomplete(check: Check) -> bool:
    return bool(check.findings) and check.findings[0].cause == "incomplete"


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
    remarks = "; ".join(_remarks(check, headed))
    return _under_its_name(check, [check.keep, *tried_summary(check.tried), remarks])


def short_notes(checks: Sequence[Check]) -> list[str]:
    """Beside a failure: all that qualifies a verdict or may explain it, and nothing else."""
    others_passed = any(check.ok for check in checks)
    answered = _answered_by_a_fix(checks)
    lines = []
    for check in checks:
        if check.differs:
            keep, remarks = check.keep, list(_remarks_on_a_failure(check, others_passed))
        else:
            slips = [gap.message for gap in check._unjudged if gap.kind in _SLIPS]
            keep, remarks = "", [*check.caveats, *slips]
        text = "; ".join(remark for remark in remarks if remark not in answered)
        lines += _under_its_name(check, [keep, text])
    return lines


def _answered_by_a_fix(checks: Sequence[Check]) -> set[str]:
    """A run with the fix has judged that one setting, so its gap would only say the fix again."""
    settings = (finding.setting for check in checks for finding in check.findings)
    mended = {setting[0] for setting in settings if setting}
    of_settings = (gap for gap in gaps_of(checks) if gap.kind is GapKind.SETTING)
    return {gap.message for gap in of_settings if gap.subject in mended}


def _under_its_name(check: Check, texts: list[str]) -> list[str]:
    lines = []
    for text in check.quantisation:
        lines += wrap("  rounding: ", text, "    ")
    for text in texts:
        lines += wrap(f"  {printable(check.name)}: ", text, "    ")
    return lines


def _remarks(check: Check, headed: bool) -> Iterator[str]:
    if check.steps:
        yield step_summary(check)
    if check.differs:  # what else was not judged may be why
        yield from gaps.beside_a_fault(check.gaps)
    else:
        yield from check.caveats[1:] if headed else check.caveats
    if check.coverage and _saw_inside(check):
        yield _coverage(check.coverage, missed=check._missed_inside)
    yield from check.notes
    masked = sum(row.masked for row in check.rows)
    if masked and not check.differs:
        yield f"{count(masked, 'element')} masked"


def _remarks_on_a_failure(check: Check, others_passed: bool) -> Iterator[str]:
    if check.steps:
        yield step_summary(check)
    yield from gaps.beside_a_fault(check.gaps)
    # For a check on its own, how much was judged is the one line on what agrees.
    is_wanted = check._missed_inside or not (others_passed or _has_said_how_much(check))
    if check.coverage and _saw_inside(check) and is_wanted:
        yield _coverage(check.coverage, missed=check._missed_inside)
    # Until the cause is known, even what the input was like may be a lead.
    is_explained = bool(check.findings) and all(finding.confirmed for finding in check.findings)
    harmless = {gap.message for gap in check._unjudged if gap.kind in HARMLESS - _SLIPS}
    for note in check.notes:
        is_routine = note.startswith((INPUTS, OUTPUTS)) or note in harmless
        if not (is_explained and is_routine):
            yield note


def _has_said_how_much(check: Check) -> bool:
    return any(gap.kind in OF_COVERAGE for gap in check._unjudged)


def _coverage(coverage: Coverage, missed: str) -> str:
    judged = f"{coverage.calls:,} of {count(coverage.total_calls, 'layer call')}"
    if coverage.total_parameters:
        share = percent(coverage.parameters, coverage.total_parameters)
        judged = f"{share} of parameters and {judged}"
    return f"judged {judged} ({missed})" if missed else f"judged {judged}"
