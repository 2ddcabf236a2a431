"""`--parity-html`: each test's checks, and for each fault its place, its cause and its shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

from ..results import Check, Finding, Place
from . import findings, gaps, plots, terminal, words
from .outcomes import ReportedTest, RunReport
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


def html_report(run: RunReport) -> str:
    tests = sorted(run.tests, key=lambda test: not test.failed)
    unused = [tag("li", tag("code", printable(path))) for path in run.unused]
    return page(
        f"parity: {run.headline}",
        tag("h1", run.headline, class_="good" if run.ok else "bad"),
        *map(_test, tests),
        _note(f"Made by pytest-parity {version('pytest-parity')}."),
        tag("section", tag("h2", "Unused recordings"), tag("ul", *unused)) if unused else None,
        css=plots.CSS + _CSS,
    )


def _test(test: ReportedTest) -> Html:
    colour = {"passed": "good", "failed": "bad"}.get(test.status, "muted")
    status = tag("span", test.status.capitalize(), class_=colour)
    detailed = [check for check in test.checks if check.differs or check.places]
    return tag(
        "section",
        tag("h2", status, " ", _name(test.id)),
        *(_note(printable(remark)) for remark in test.remarks),
        _evidence(test.checks),
        tag("pre", test.error) if test.error else None,
        *_overview(test.checks),
        *(tag("div", *_check(check)) for check in detailed),
    )


def _overview(checks: list[Check]) -> Iterator[Html]:
    """A table of the checks, what they did not judge, and their notes."""
    if checks:
        noun = words.noun(checks).capitalize()
        headings = (noun, "Shape", "Max |difference|", "Allowed", "Result")
        yield table(headings, map(_check_row, checks), "checks")
    if unjudged := gaps.section(terminal.gaps_of(checks), in_python=True):
        yield tag("pre", "\n".join(unjudged).strip("\n"))
    for check in checks:
        if notes := terminal.notes(check):
            yield _note(" ".join(notes))


def _note(text: str) -> Html:
    return tag("p", text, class_="note")


def _definitions(facts: Mapping[str, Sequence[object]], class_: str | None = None) -> Html:
    parts = []
    for label, content in facts.items():
        parts += [tag("dt", label), tag("dd", *content)]
    return tag("dl", *parts, class_=class_)


def _evidence(checks: list[Check]) -> Html | None:
    """What several checks of a test share is said once."""
    facts: dict[str, list[Html]] = defaultdict(list)
    for label, text in dict.fromkeys(fact for check in checks for fact in check.evidence):
        facts[label].append(tag("div", printable(text)))
    return _definitions(facts, "evidence") if facts else None


def _name(text: str) -> Html:
    return tag("span", printable(text), class_="name")


def _row(*cells: object, bad: bool) -> Html:
    return tag("tr", *(tag("td", cell) for cell in cells), class_="bad" if bad else None)


def _check_row(check: Check) -> Html:
    verdict = words.result(check)
    if check.ok:
        if used := words.used(words.leading_row(check)):
            verdict += f", {used}"
        verdict = tag("span", verdict, class_="good")
    name, *figures = words.columns(check)
    return _row(_name(name), *figures, verdict, bad=not check.ok)


def _check(check: Check) -> Iterator[Html]:
    verb = "diverges" if check.differs else "agrees"
    yield tag("h3", f"'{printable(check.name)}' {verb}")
    groups = findings.grouped(check.findings)
    yield from _findings(check, groups)
    if check.places:
        yield plots.depth_plot(check.places)
    yield from _heat_maps(check, groups)
    if check.places:
        yield _places(check.places)
    if check.differs:
        text = tag("pre", "\n".join(terminal.describe(check)))
        yield tag("details", tag("summary", "The figures"), text, open=None if check.places else "")


def _findings(check: Check, groups: list[list[Finding]]) -> Iterator[Html]:
    for group in groups[:FINDINGS_SHOWN]:
        yield _finding(check, group)
    if more := sum(map(len, groups[FINDINGS_SHOWN:])):
        yield _note(f"... and {words.count(more, 'more finding')}")


def _heat_maps(check: Check, groups: list[list[Finding]]) -> list[Html]:
    leaders = [group[0] for group in groups]
    maps = [(finding.heat, finding.candidate or "the model") for finding in leaders]
    maps += [(row.heat, row.path or "the output") for row in check.rows]
    telling = [(heat, title) for heat, title in maps if heat and plots.has_pattern(heat)]
    return [plots.heat_map(heat, printable(title)) for heat, title in telling[:MAPS_SHOWN]]


def _places(places: Sequence[Place]) -> Html:
    headings = ("", "Candidate", "Reference", "Shape", "Error", "Noise", "Verdict")
    rows = (_place(number, place) for number, place in enumerate(places, 1))
    title = f"The paired layers: {words.count(len(places), 'place')}"
    return tag("details", tag("summary", title), table(headings, rows, "places"))


def _finding(check: Check, group: list[Finding]) -> Html:
    finding = group[0]
    facts = {
        "Candidate": _module(finding.candidate),
        "Reference": _module(finding.reference),
        "First at call": finding.call,
        "Source": _source(finding, check),
        "Error": _error(finding),
        "Reference code": _code(finding, "reference"),
        "Candidate code": _code(finding, "candidate"),
        "Cause": _cause(finding),
        "Fix": printable(findings.fix(finding)) or None,
        "Details": _details([printable(detail) for detail in findings.details(finding)]),
        "Elsewhere": printable(findings.repeats(group)) or None,
    }
    return _definitions({label: [fact] for label, fact in facts.items() if fact is not None})


def _module(path: str | None) -> Html | None:
    return None if path is None else _name(findings.name(path))


def _source(finding: Finding, check: Check) -> Html | None:
    """The candidate's line, or else the one that asked for the check."""
    if finding.source:
        return _name(words.short_path(finding.source))
    if check.location:
        file, line = check.location
        return _name(words.short_path(f"{file}:{line}"))
    return None


def _error(finding: Finding) -> str | None:
    if finding.error is None:
        return None
    return f"{figure(finding.error)}, where rounding gives {figure(finding.noise)}"


def _cause(finding: Finding) -> Html:
    message = f": {printable(finding.message)}" if finding.message else None
    return tag("span", tag("b", findings.verdict(finding)), message)


def _code(finding: Finding, side: str) -> Html | None:
    lines = [line for line in finding.lines if line.side == side]
    return _details([f"{findings.position(line)}  {printable(line.text)}" for line in lines])


def _details(texts: list[str]) -> Html | None:
    if not texts:
        return None
    return tag("div", *(tag("div", text, class_="detail") for text in texts))


def _place(number: int, place: Place) -> Html:
    names = _name(plots.place_name(place)), _name(place.reference or "(the model)")
    figures = place.shape, figure(place.error), figure(place.noise)
    return _row(number, *names, *figures, place.verdict, bad=place.verdict == "fault")
