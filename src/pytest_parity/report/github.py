"""A job summary and annotations for GitHub Actions. Users' text stays text in both."""

from __future__ import annotations

import re
from collections.abc import Callable

from . import terminal, words
from .outcomes import Outcome, Run

# GitHub drops a step's summary over 1 MiB, and other tools write to it too.
SUMMARY_BYTES = 1 << 19
ROWS_SHOWN = 50
# GitHub cuts an annotation at 4,096 characters.
MESSAGE_LENGTH = 4000
_COMMAND = re.compile(r"(?<!\S)::|##\[")


def error_commands(run: Run, in_repository: Callable[[str], str]) -> list[str]:
    """An error on the line of each failed test's first diverging check."""
    lines = []
    for test in (test for test in run.tests if test.failed):
        first = next((check for check in test.checks if not check.ok), None)
        location = (None if first is None else first.location) or test.location
        title = f"parity: {test.id}" if first is None else terminal.headline(test.checks)
        keys = {"file": in_repository(location[0]), "line": str(location[1])} if location else {}
        listed = ",".join(f"{k}={_property(v)}" for k, v in {**keys, "title": title}.items())
        message = "\n".join([*test.remarks, _account(test)])
        lines.append(f"::error {listed}::{_data(message[:MESSAGE_LENGTH])}")
    return lines


def holds_commands(run: Run) -> bool:
    """Whether the runner might take something in the terminal's report for a command."""
    texts = (text for t in run.tests for text in (t.id, t.error or "", terminal.render(t.checks)))
    return any(map(_COMMAND.search, texts))


def summary(run: Run) -> str:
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


def _section(test: Outcome) -> str:
    parts = [f"### {test.status.capitalize()}: {_code(test.id)}", *map(_code, test.remarks)]
    if test.checks:
        noun = words.noun(test.checks)
        headings = f"| {noun.capitalize()} | Shape | Largest difference | Allowed | Result |"
        rows = [headings, "|---" * 5 + "|"]
        for check in test.checks[:ROWS_SHOWN]:
            verdict = "ok" if check.ok else f"**{words.result(check)}**"
            rows.append(f"| {' | '.join(map(_code, words.columns(check)))} | {verdict} |")
        parts.append("\n".join(rows))
        if len(test.checks) > ROWS_SHOWN:
            parts.append(f"... and {words.count(len(test.checks) - ROWS_SHOWN, f'more {noun}')}")
    if test.failed:
        account = _account(test)
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", account))])
        parts.append(f"{fence}text\n{account}\n{fence}")
    else:
        parts += [_code(" ".join(" ".join(n).split())) for n in map(terminal.notes, test.checks)]
    return "\n\n".join(filter(None, parts))


def _account(test: Outcome) -> str:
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
