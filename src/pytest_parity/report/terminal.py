"""The report on a test's checks, as text."""

from __future__ import annotations

from collections.abc import Sequence

from ..phrases import listed, percent
from ..results import Check, Finding, Row
from ..verdict.gaps import Gap
from . import findings, gaps, outputs, words
from .steps import step_summary, step_table
from .tried import tried_summary
from .words import count, printable, wrap

# A run of passing checks longer than this is folded.
FOLD = 6
CHECKS_SHOWN = 5
ROWS_SHOWN = 3
FINDINGS_SHOWN = 5

NOTHING = (
    "parity: nothing was compared, so nothing is known. Make a check, such as parity.stage(...) "
    "or parity.compare(...)"
)
# What passing and failing mean, for the checks that have no name of the user's.
VERDICTS = {
    "bisect": ("bisect finds no fault", "the outputs differ, but bisect cannot say where"),
    "probe": ("probe finds no input on which the two differ", "probe finds a difference"),
    "tokenizers": ("the tokenizers agree", "the tokenizers differ"),
    "settings": ("the settings agree", "the settings differ"),
    "weights": ("the weights agree", "the weights differ"),
    "roundtrip": ("the model survives its round trip", "the model does not survive its round trip"),
    "gradients": ("the gradients agree", "the gradient check fails"),
    "decode": ("decoding agrees at every step", "decoding diverges"),
    "invariance": ("the model agrees with itself", "the model disagrees with itself"),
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
    lines = ["", *check_table(checks, fold=True)]
    for position, check in enumerate(failed[:CHECKS_SHOWN]):
        lines += ["", *describe(check, brief=position > 0)]
    if len(failed) > CHECKS_SHOWN:
        more = count(len(failed) - CHECKS_SHOWN, f"more diverging {words.noun(failed)}")
        lines += ["", f"... and {more}"]
    known = [finding.accept for check in failed for finding in check.findings if finding.accept]
    lines += gaps.if_intended(known, in_python)
    lines += gaps.section(gaps_of(checks), in_python)
    headed = _with_caveat(checks) if all(checks) else None
    said = [line for check in checks for line in notes(check, headed=check is headed)]
    return [*lines, "", *said] if said else lines


def headline(checks: Sequence[Check]) -> str:
    return f"parity: {gist(checks)}"


def gist(checks: Sequence[Check]) -> str:
    failed = [check for check in checks if check.differs]
    if not failed:
        return _success(checks) if all(checks) else gaps.doubt(gaps_of(checks))
    if failed[0].kind in VERDICTS:
        others = f" (the first of {len(failed)} failed checks)" * (len(failed) > 1)
        return f"{_failure(failed[0])}{others}"
    name = f"'{printable(failed[0].name)}'"
    if len(failed) > 1:
        return f"{name} is the first of {len(failed)} diverging {words.noun(failed)}s"
    only = f"is the only diverging {words.noun(checks)}"
    return f"{name} {only if len(checks) > 1 else 'diverges'}"


def gaps_of(checks: Sequence[Check]) -> list[Gap]:
    return [gap for check in checks for gap in check.gaps]


def _with_caveat(checks: Sequence[Check]) -> Check | None:
    return next((check for check in checks if check.caveats), None)


def _success(checks: Sequence[Check]) -> str:
    """With the first reason, if any, for which the pass says less than usual."""
    noun, first = words.noun(checks), checks[0]
    if len(checks) > 1:
        passed = f"{count(len(checks), noun)} {'agree' if noun == 'stage' else 'pass'}"
    elif first.kind == "bisect" and not any(place.candidate for place in first.places):
        passed = "the outputs agree"
    else:
        passed = VERDICTS[first.kind][0] if first.kind in VERDICTS else "1 stage agrees"
    accepted = [gap.name for gap in gaps_of(checks) if gap.state == "accepted"]
    if accepted:
        passed += f", with {printable(listed(list(dict.fromkeys(accepted))))} accepted"
    limited = _with_caveat(checks)
    if limited is None:
        return passed
    where = f"in '{printable(limited.name)}' " if len(checks) > 1 else ""
    return f"{passed}, but {where}{printable(limited.caveats[0])}"


def _failure(check: Check) -> str:
    if check.findings and check.findings[0].cause == "incomplete":
        return f"the port agrees through `{check.findings[0].candidate}`, and stops there"
    if check.kind == "settings":
        names = [row.path for row in check.rows if not row.ok]
        return f"the settings differ in {printable(listed(names, 3))}"
    if check.trigger:
        return f"probe finds a fault: the candidate {printable(check.trigger)}"
    placed = [finding for finding in _inside(check) if finding.candidate is not None]
    if check.kind == "bisect" and placed:
        faults = len(findings.grouped(placed))
        if faults < len(placed):
            return f"bisect finds {count(faults, 'fault')}, in {count(len(placed), 'place')}"
        return f"bisect finds {count(len(placed), 'faulty place')}"
    if any(row.cause == "error" for row in check.rows):
        return f"{check.name} stopped at an exception"
    if check.kind == "bisect" and any(finding.cause != "unknown" for finding in check.findings):
        return "bisect finds that the models differ"
    return VERDICTS[check.kind][1]


def check_table(checks: Sequence[Check], *, fold: bool = False) -> list[str]:
    first = next((check for check in checks if check.differs), None)
    rows: list[Sequence[str]] = [(words.noun(checks), "shape", "max |diff|", "allowed", "")]
    passing: list[Sequence[str]] = []
    for check in [*checks, None]:
        if check is not None and not check.differs:
            verdict = words.result(check) + (
                ", with a caveat" if check.ok and check.caveats else ""
            )
            used = words.used(words.leading_row(check))
            passing.append((*words.columns(check), f"{verdict}  {used}"))
            continue
        if fold and len(passing) > FOLD:
            passing[2:-2] = [(f"... {len(passing) - 4} more agree",)]
        rows += passing
        passing = []
        if check is not None:
            verdict = "DIVERGED" if check is first else "diverged"
            rows.append((*words.columns(check), f"{verdict} {words.where(check)}"))
    return words.table(rows)


def notes(check: Check, *, headed: bool = False) -> list[str]:
    """`headed` leaves out the caveat that the headline has given."""
    said = list(check.notes)
    if check.coverage and any(place.candidate for place in check.places):
        c = check.coverage
        share = f"{percent(c.parameters, c.total_parameters)} of parameters and "
        calls = f"{c.calls:,} of {count(c.total_calls, 'layer call')}"
        missed = f" ({check._untold})" if check._untold else ""
        said.insert(0, f"judged {share if c.total_parameters else ''}{calls}{missed}")
    if check.differs:  # what else was not judged may be why
        said[:0] = gaps.briefly(check.gaps)
    else:
        said[:0] = check.caveats[1:] if headed else check.caveats
    if check.steps:
        said.insert(0, step_summary(check))
    masked = sum(row.masked for row in check.rows)
    if masked and not check.differs:
        said.append(f"{count(masked, 'element')} masked")
    paragraphs = filter(None, (check.keep, *tried_summary(check.tried), "; ".join(said)))
    start = f"  {printable(check.name)}: "
    costs = (line for text in check.quantisation for line in wrap("  rounding: ", text, "    "))
    return [*costs, *(line for text in paragraphs for line in wrap(start, text, "    "))]


def describe(check: Check, *, brief: bool = False) -> list[str]:
    """A failed check in full. Bisect was asked for the places, so there they come first."""
    inside = _inside(check)
    leading = check.kind in ("bisect", "probe") and bool(inside)
    limit = 1 if brief else FINDINGS_SHOWN
    groups = findings.grouped(inside)
    blocks = [findings.place(g, first=not position) for position, g in enumerate(groups[:limit])]
    others = [f.candidate or f.reference or "(the model)" for g in groups[limit:] for f in g]
    blocks.append(_more("faulty place", others))
    if leading and brief:  # the headline is another check's
        blocks[0].insert(0, f"{_failure(check)}:")
    blocks.insert(len(blocks) if leading else 0, _outputs(check, brief or leading))
    return [line for block in blocks if block for line in ("", *block)][1:]


def _outputs(check: Check, brief: bool) -> list[str]:
    failed = [row for row in check.rows if not row.ok]
    if not failed:
        name = outputs.title(check, Row("", True))
        return wrap(f"{name}: ", "within its tolerance on these inputs; the fault is inside", "  ")
    shown = failed[: 1 if brief or check.steps else ROWS_SHOWN]
    lines = [line for row in shown for line in _row(check, row, brief)]
    if check.steps and not brief:
        return [*lines, "", *step_table(check)]
    what = f"diverging {ROW_NOUNS.get(check.kind, 'output')}"
    return lines + _more(what, [row.path for row in failed[len(shown) :]])


def _row(check: Check, row: Row, brief: bool) -> list[str]:
    own = [finding for finding in check.findings if _is_of(finding, row)]
    start = f"{outputs.title(check, row)}: "
    if row.compared:
        lines = outputs.figures(check, row, brief=brief)
    elif own and own[0].message:
        lines = findings.cause(own.pop(0), start)
    else:  # an exception's text is given at its place
        lines = wrap(start, "none" if row.cause == "error" else row.detail or "not compared", "  ")
    return lines + [line for finding in own for line in findings.cause(finding)]


def _more(what: str, names: list[str]) -> list[str]:
    listed = ", ".join(names[:FOLD]) + ", ..." * (len(names) > FOLD)
    return wrap(f"... and {count(len(names), f'more {what}')}: ", listed, "    ")


def _inside(check: Check) -> list[Finding]:
    failed = [row for row in check.rows if not row.ok]
    return [f for f in check.findings if not any(_is_of(f, row) for row in failed)]


def _is_of(finding: Finding, row: Row) -> bool:
    """Whether a finding is about this output, and not about a place inside the models."""
    return (
        finding.error is None
        and row.path in {finding.reference or "", finding.candidate or ""}
        and (bool(row.path) or not (finding.reference or finding.candidate))
    )
