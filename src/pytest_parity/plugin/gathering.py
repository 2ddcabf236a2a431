"""Builds each parity test's outcome from its reports, which may be of subtests and of reruns."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import pytest

from ..report.json_report import check_from
from ..report.outcomes import ReportedTest
from ..report.terminal import gist
from ..results import Check, Finding


@dataclass
class _ReportedExecution:
    outcome: ReportedTest
    superseded: bool = False  # by a rerun


class Gathered:
    """The executions of one test. Under rerunfailures, a subtest reports before its setup does."""

    def __init__(self, relative: Callable[[str], str]) -> None:
        self.relative = relative
        self.executions: dict[str, _ReportedExecution] = {}

    def add(self, report: pytest.TestReport, sent: dict[str, Any]) -> None:
        # A report on a crashed xdist worker carries nothing.
        key = sent.get("execution") or next(reversed(self.executions))
        if key not in self.executions:
            location = report.location[0], (report.location[1] or 0) + 1
            self.executions[key] = _ReportedExecution(
                ReportedTest(report.nodeid, location=location)
            )
        execution = self.executions[key]
        execution.superseded |= str(report.outcome) == "rerun"
        if sent.get("subtest"):
            _add_subtest(execution.outcome, report)
        else:
            self._add_phase(execution.outcome, report, sent)

    def _add_phase(
        self, test: ReportedTest, report: pytest.TestReport, sent: dict[str, Any]
    ) -> None:
        for data in sent.get("checks", ()):
            test.checks.append(self._with_relative_paths(check_from(data)))
        test.recording = sent.get("recording", test.recording)
        test.notes += [note for note in sent.get("notes", ()) if note not in test.notes]
        _update_status(test, report)

    def _with_relative_paths(self, check: Check) -> Check:
        if check.location:
            file, line = check.location
            check = replace(check, location=(self.relative(file), line))
        return replace(check, findings=tuple(map(self._with_relative_source, check.findings)))

    def _with_relative_source(self, finding: Finding) -> Finding:
        if not finding.source:
            return finding
        return replace(finding, source=self.relative(finding.source))

    def outcome(self) -> ReportedTest:
        final = self._final()
        earlier = []
        for number, execution in enumerate(self.executions.values(), 1):
            checks = execution.outcome.checks
            if execution.superseded and execution.outcome is not final and not all(checks):
                earlier.append(f"on attempt {number}, {gist(checks)}")
        return replace(final, notes=earlier + final.notes)

    def _final(self) -> ReportedTest:
        """The last execution's, unless one failed for good, as on another of xdist's workers."""
        last_first = list(reversed(self.executions.values()))
        for execution in last_first:
            if execution.outcome.failed and not execution.superseded:
                return execution.outcome
        return last_first[0].outcome


def _update_status(test: ReportedTest, report: pytest.TestReport) -> None:
    """A failure stands, whatever a later phase does. Its error is kept unless a check says why."""
    diverged = not all(test.checks)
    if report.when == "call" and diverged:
        test.error = None  # a subtest's, which is in the notes too
    if test.failed:
        return
    if report.failed:
        test.status = "failed"
        test.error = None if diverged else _why(report)
    elif report.skipped:
        test.status = _status(report)


def _add_subtest(test: ReportedTest, report: pytest.TestReport) -> None:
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
