"""A job summary and annotations for GitHub Actions. Users' text stays text in both."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..results import Check
from . import terminal, words
from .outcomes import ReportedTest, RunReport

# GitHub drops a step's summary over 1 MiB, and other tools write to it too.
SUMMARY_BYTES = 1 << 19
ROWS_SHOWN = 50
# GitHub cuts an annotation at 4,096 characters.
MESSAGE_LENGTH = 4000
_COMMAND = re.compile(r"(?<!\S)::|##\[")


def error_commands(run: RunReport, in_repository: Callable[[str], str]) -> list[str]:
    """An error on the line of each failed test's first diverging check."""
    return [_error_command(test, in_repository) for test in run.tests if test.failed]


def _error_command(test: ReportedTest, in_repository: Callable[[str], str]) -> str:
    location, title = test.location, f"parity: {test.id}"
    if failed := [check for check in test.checks if not check.ok]:
        location = failed[0].location or test.location
        title = terminal.headline(test.checks)
    properties = []
    if location:
        file, line = location
        properties += [f"file={_property(in_repository(file))}", f"line={line}"]
    properties.append(f"title={_property(title)}")
    message = "\n".join([*test.remarks, _account(test)])
    return f"::error {','.join(properties)}::{_data(message[:MESSAGE_LENGTH])}"


def holds_commands(run: RunReport) -> bool:
    """Whether the runner might take something in the terminal's report for a command."""
    for test in run.tests:
        texts = test.id, test.error or "", terminal.render(test.checks)
        if any(map(_COMMAND.search, texts)):
            return True
    return False


def summary(run: RunReport) -> str:
    parts = [f"## Parity: {run.headline}"]
    room = SUMMARY_BYTES
    for shown, test in enumerate(sorted(run.tests, key=lambda test: not test.failed)):
        text = _section(test)
        room -= len(text.encode(errors="replace"))
        if room < 0:
            parts.append(f"... and {words.count(len(run.tests) - shown, 'more test')}")
            break
        parts.append(text)
    if run.unused:
        parts.append("Unused recordings: " + ", ".join(map(_code, run.unused[:ROWS_SHOWN])))
    return "\n\n".join(parts) + "\n"


def _section(test: ReportedTest) -> str:
    parts = [f"### {test.status.capitalize()}: {_code(test.id)}", *map(_code, test.remarks)]
    if test.checks:
        parts.append(_table(test.checks))
    if test.failed:
        parts.append(_fenced(_account(test)))
    else:
        parts += [_code(_in_one_line(terminal.notes(check))) for check in test.checks]
    return "\n\n".join(filter(None, parts))


def _table(checks: list[Check]) -> str:
    noun = words.noun(checks)
    headings = f"| {noun.capitalize()} | Shape | Largest difference | Allowed | Result |"
    lines = [headings, "|---" * 5 + "|"]
    for check in checks[:ROWS_SHOWN]:
        verdict = "ok" if check.ok else f"**{words.result(check)}**"
        lines.append(f"| {' | '.join(map(_code, words.columns(check)))} | {verdict} |")
    if len(checks) > ROWS_SHOWN:
        lines += ["", f"... and {words.count(len(checks) - ROWS_SHOWN, f'more {noun}')}"]
    return "\n".join(lines)


def _fenced(text: str) -> str:
    """The fence is longer than any run of backticks in the text, so none can close it."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}text\n{text}\n{fence}"


def _in_one_line(lines: list[str]) -> str:
    return " ".join(" ".join(lines).split())


def _account(test: ReportedTest) -> str:
    return test.error or terminal.render(test.checks)


def _code(text: str) -> str:
    """Entities leave Markdown nothing to read, and within <code> GitHub links no name."""
    spelt = re.sub(r"[^A-Za-z0-9 ,()\x80-\U0010ffff]", _entity, words.printable(text))
    return f"<code>{spelt}</code>" if text else ""


def _entity(match: re.Match[str]) -> str:
    return f"&#{ord(match[0])};"


def _data(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _property(text: str) -> str:
    return _data(text).replace(":", "%3A").replace(",", "%2C")
