"""`--parity-html`: each test's checks, and for each fault its place, its cause and its shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from importlib.metadata import version

from ..results import Check, Finding, Place
from . import findings, gaps, plots, terminal, words
from .outcomes import Outcome, Run
from .page import Html, page, table, tag
from .words import figure, printable

# A fault in the weights or the gradients may give hundreds of findings, much alike.
FINDINGS_SHOWN = 10
MAPS_SHOWN = 3
_CSS = """
h2 { overflow-wrap: anywhere; } h2 .name { font-size: 15px; font-weight: 600; }
h3 { font-size: 15px; margin: 24px 0 8px; overflow-wrap: anywhere; }
dl { display: grid; grid-template-columns: max-content minmax(0, 1fr); gap: 2px 20px;
  margin: 0 0 12px; padding: 10px 14px; background: var(--panel);
  border-left: 3px solid var(--bad); }
dl.evidence { border-left-color: var(--line); font-size: 13px; margin-top: 8px; }
dt { color: var(--muted); } dd { margin: 0; overflow-wrap: anywhere; }
.detail { font: 13px/1.6 ui-monospace, "DejaVu Sans Mono", monospace; white-space: pre-wrap; }
tr.bad td { font-weight: 600; }
.note { margin: 0 0 4px; font-size: 13px; color: var(--muted); overflow-wrap: anywhere; }
"""


def html_report(run: Run) -> str:
    tests = sorted(run.tests, key=lambda test: not test.failed)
    unused = [tag("li", tag("code", printable(path))) for path in run.unused]
    return page(
        f"parity: {run.headline}",
        tag("h1", run.headline, class_="good" if run.ok else "bad"),
        *map(_test, tests),
        tag("p", f"Made by pytest-parity {version('pytest-parity')}.", class_="note"),
        tag("section", tag("h2", "Unused recordings"), tag("ul", *unused)) if unused else None,
        css=plots.CSS + _CSS,
    )


def _test(test: Outcome) -> Html:
    colour = {"passed": "good", "failed": "bad"}.get(test.status, "muted")
    status = tag("span", test.status.capitalize(), class_=colour)
    noun = words.noun(test.checks).capitalize()
    headings = (noun, "Shape", "Max |difference|", "Allowed", "Result")
    notes = (" ".join(terminal.notes(check)) for check in test.checks)
    unjudged = gaps.section(terminal.gaps_of(test.checks), in_python=True)
    return tag(
        "section",
        tag("h2", status, " ", _name(test.id)),
        *(tag("p", printable(remark), class_="note") for remark in test.remarks),
        _evidence(test.checks),
        tag("pre", test.error) if test.error else None,
        table(headings, map(_check_row, test.checks), "checks") if test.checks else None,
        tag("pre", "\n".join(unjudged).strip("\n")) if unjudged else None,
        *(tag("p", note, class_="note") for note in notes if note),
        *(tag("div", *_check(check)) for check in test.checks if check.differs or check.places),
    )


def _evidence(checks: list[Check]) -> Html | None:
    """What several checks of a test share is said once."""
    facts: dict[str, list[Html]] = defaultdict(list)
    for label, text in dict.fromkeys(fact for check in checks for fact in check.evidence):
        facts[label].append(tag("div", printable(text)))
    parts = (part for k, lines in facts.items() for part in (tag("dt", k), tag("dd", *lines)))
    return tag("dl", *parts, class_="evidence") if facts else None


def _name(text: str) -> Html:
    return tag("span", printable(text), class_="name")


def _row(*cells: object, bad: bool) -> Html:
    return tag("tr", *(tag("td", cell) for cell in cells), class_="bad" if bad else None)


def _check_row(check: Check) -> Html:
    used = words.used(words.leading_row(check))
    verdict = (
        tag("span", "ok" + f", {used}" * bool(used), class_="good")
        if check
        else words.result(check)
    )
    name, *figures = words.columns(check)
    return _row(_name(name), *figures, verdict, bad=not check.ok)


def _check(check: Check) -> Iterator[Html]:
    yield tag("h3", f"'{printable(check.name)}' {'diverges' if check.differs else 'agrees'}")
    groups = findings.grouped(check.findings)
    yield from (_finding(check, group) for group in groups[:FINDINGS_SHOWN])
    if len(groups) > FINDINGS_SHOWN:
        more = words.count(sum(map(len, groups[FINDINGS_SHOWN:])), "more finding")
        yield tag("p", f"... and {more}", class_="note")
    if check.places:
        yield plots.depth_plot(check.places)
    maps = [(f.heat, f.candidate or "the model") for f, *_ in groups if f.heat]
    maps += [(row.heat, row.path or "the output") for row in check.rows if row.heat]
    telling = [(heat, title) for heat, title in maps if plots.has_pattern(heat)]
    yield from (plots.heat_map(heat, printable(title)) for heat, title in telling[:MAPS_SHOWN])
    if check.places:
        headings = ("", "Candidate", "Reference", "Shape", "Error", "Noise", "Verdict")
        rows = table(headings, (_place(n, p) for n, p in enumerate(check.places, 1)), "places")
        title = f"The paired layers: {words.count(len(check.places), 'place')}"
        yield tag("details", tag("summary", title), rows)
    if check.differs:
        text = tag("pre", "\n".join(terminal.describe(check)))
        yield tag("details", tag("summary", "The figures"), text, open=None if check.places else "")


def _finding(check: Check, group: list[Finding]) -> Html:
    def place(path: str | None) -> Html | None:
        return None if path is None else _name(findings.name(path))

    finding, error = group[0], None
    if finding.error is not None:
        error = f"{figure(finding.error)}, where rounding gives {figure(finding.noise)}"
    said = printable(finding.message)
    asked = check.location and f"{check.location[0]}:{check.location[1]}"
    details = [tag("div", printable(d), class_="detail") for d in findings.details(finding)]
    facts = {
        "Candidate": place(finding.candidate),
        "Reference": place(finding.reference),
        "First at call": finding.call,
        "Source": _name(words.short_path(at)) if (at := finding.source or asked) else None,
        "Error": error,
        "Reference code": _code(finding, "reference"),
        "Candidate code": _code(finding, "candidate"),
        "Cause": tag("span", tag("b", findings.verdict(finding)), f": {said}" if said else None),
        "Fix": printable(findings.fix(finding)) or None,
        "Details": tag("div", *details) if details else None,
        "Elsewhere": printable(findings.repeats(group)) or None,
    }
    pairs = ((tag("dt", k), tag("dd", v)) for k, v in facts.items() if v is not None)
    return tag("dl", *(part for pair in pairs for part in pair))


def _code(finding: Finding, side: str) -> Html | None:
    lines = [
        tag("div", f"{findings.position(line)}  {printable(line.text)}", class_="detail")
        for line in finding.lines
        if line.side == side
    ]
    return tag("div", *lines) if lines else None


def _place(number: int, place: Place) -> Html:
    names = _name(plots.place_name(place)), _name(place.reference or "(the model)")
    figures = place.shape, figure(place.error), figure(place.noise)
    return _row(number, *names, *figures, place.verdict, bad=place.verdict == "fault")
