"""Builds each parity test's outcome from its reports, which may be of subtests and of reruns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from ..report.json_report import check_from
from ..report.outcomes import Outcome
from ..report.terminal import gist


@dataclass
class _Execution:
    outcome: Outcome
    superseded: bool = False  # by a rerun


class Gathered:
    """The executions of one test. Under rerunfailures, a subtest reports before its setup does."""

    def __init__(self, relative: Callable[[str], str]) -> None:
        self.relative = relative
        self.executions: dict[str, _Execution] = {}

    def add(self, report: pytest.TestReport, sent: dict[str, Any]) -> None:
        # A report on a crashed xdist worker carries nothing.
        key = sent.get("execution") or next(reversed(self.executions))
        if key not in self.executions:
            location = report.location[0], (report.location[1] or 0) + 1
            self.executions[key] = _Execution(Outcome(report.nodeid, location=location))
        execution = self.executions[key]
        execution.superseded |= str(report.outcome) == "rerun"
        if sent.get("subtest"):
            _add_subtest(execution.outcome, report)
        else:
            self._add_phase(execution.outcome, report, sent)

    def _add_phase(self, test: Outcome, report: pytest.TestReport, sent: dict[str, Any]) -> None:
        for check in map(check_from, sent.get("checks", ())):
            at = check.location and (self.relative(check.location[0]), check.location[1])
            found = (
                replace(f, source=f.source and self.relative(f.source)) for f in check.findings
            )
            test.checks.append(replace(check, location=at, findings=tuple(found)))
        test.recording = sent.get("recording", test.recording)
        test.notes += [note for note in sent.get("notes", ()) if note not in test.notes]
        if report.when == "call" and not all(test.checks):
            test.error = None  # a subtest's, which is in the notes too
        if report.failed and not test.failed:
            test.status = "failed"
            test.error = _why(report) if all(test.checks) else None
        elif report.skipped and not test.failed:
            test.status = _status(report)

    def outcome(self) -> Outcome:
        """The last execution's, unless one failed for good, as on another of xdist's workers."""
        every = list(self.executions.values())
        failed = [each for each in every if each.outcome.failed and not each.superseded]
        final = (failed or every)[-1].outcome
        earlier = [
            f"on attempt {number}, {gist(each.outcome.checks)}"
            for number, each in enumerate(every, 1)
            if each.superseded and each.outcome is not final and not all(each.outcome.checks)
        ]
        return replace(final, notes=earlier + final.notes)


def _add_subtest(test: Outcome, report: pytest.TestReport) -> None:
    """One that fails fails the test. One that skips itself does not skip the test."""
    if report.passed:
        return
    name = (report.head_line or "").removeprefix(report.location[2]).strip()
    why = _why(report)
    first_line = why.partition("\n")[0].removeprefix("parity: ")
    test.notes.append(f"subtest {name} {_status(report)}: {first_line}".removesuffix(": "))
    if report.failed and not test.failed:
        test.status, test.error = "failed", f"in subtest {name}: {why}"


def _status(report: pytest.TestReport) -> str:
    return "xfailed" if hasattr(report, "wasxfail") else report.outcome


def _why(report: pytest.TestReport) -> str:
    """Without the traceback, and so without the banner that xdist puts above it."""
    if isinstance(report.longrepr, (tuple, list)):  # a skip's file, line and reason
        return str(report.longrepr[2]).removeprefix("Skipped").removeprefix(": ")
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr).removeprefix("Failed: ")
