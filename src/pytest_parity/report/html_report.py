"""`--parity-html`: each test's checks, and for each fault its place, its cause and its shape."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import version

from ..results import Check, Place
from . import context, findings, gaps, outputs, plots, terminal, words
from .cited import position
from .failure import describe, is_summed_up
from .faults import Fault, grouped, places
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
        *_lead(test.checks),
        *(_note(printable(remark)) for remark in test.remarks),
        tag("pre", test.error) if test.error else None,
        *_overview(test.checks),
        _evidence(test.checks),
        *(tag("div", *_check(check)) for check in detailed),
    )


def _lead(checks: list[Check]) -> Iterator[Html]:
    """As in the terminal: the verdict, each fault with its fix, and how the sides were set up."""
    failed = [check for check in checks if check.differs]
    if not failed:
        return
    yield tag("h3", terminal.gist(checks))
    for check in failed:
        faults = grouped(check.findings)
        for fault in faults[:FINDINGS_SHOWN]:
            yield _fault(fault, check)
        if more := sum(map(len, faults[FINDINGS_SHOWN:])):
            yield _note(f"... and {words.count(more, 'more finding')}")
    for setup in dict.fromkeys(setup for check in failed for setup in check.setups):
        yield _note(printable(f"The {setup.side} runs with {context.described(setup)}"))


def _fault(fault: Fault, check: Check) -> Html:
    is_the_only_one = len(fault) == len(check.findings)
    in_outputs = outputs.size(check) if is_the_only_one and is_summed_up(check) else ""
    shown: dict[str, Sequence[object]] = {}
    for fact in findings.facts(fault, in_outputs=in_outputs):
        code = [f"{position(line)}  {line.text}" for line in fact.code]
        text = tag("div", printable(fact.text)) if fact.text else None
        shown[fact.label.capitalize()] = [text, *map(_detail, [*code, *fact.details])]
    if "At" not in shown and check.location:  # the line that asked for the check
        file, line = check.location
        shown["At"] = [_name(words.short_path(f"{file}:{line}"))]
    # An output's finding has that output's path, which may be empty, and is no place in the code.
    where = places(fault, None) if fault[0].candidate or fault[0].error is not None else ""
    shown["In"] = [_name(f"{check.name}: {where}" if where else check.name)]
    return _definitions(shown)


def _detail(text: str) -> Html:
    return tag("div", printable(text), class_="detail")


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
    if check.places:
        yield plots.depth_plot(check.places)
    yield from _heat_maps(check)
    if check.places:
        yield _places(check.places)
    if check.differs:
        text = tag("pre", "\n".join(describe(check, verbose=True)))
        yield tag("details", tag("summary", "In full"), text, open=None if check.places else "")


def _heat_maps(check: Check) -> list[Html]:
    leaders = [fault[0] for fault in grouped(check.findings)]
    maps = [(finding.heat, finding.candidate or "the model") for finding in leaders]
    maps += [(row.heat, row.path or "the output") for row in check.rows]
    telling = [(heat, title) for heat, title in maps if heat and plots.has_pattern(heat)]
    return [plots.heat_map(heat, printable(title)) for heat, title in telling[:MAPS_SHOWN]]


def _places(places: Sequence[Place]) -> Html:
    headings = ("", "Candidate", "Reference", "Shape", "Error", "Noise", "Verdict")
    rows = (_place(number, place) for number, place in enumerate(places, 1))
    title = f"The paired layers: {words.count(len(places), 'place')}"
    return tag("details", tag("summary", title), table(headings, rows, "places"))


def _place(number: int, place: Place) -> Html:
    names = _name(plots.place_name(place)), _name(place.reference or "(the model)")
    figures = place.shape, figure(place.error), figure(place.noise)
    return _row(number, *names, *figures, place.verdict, bad=place.verdict == "fault")
