"""Gathers every test's checks, and reports them at the end of the run."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .options import enabled
from .reports import Reports

if TYPE_CHECKING:
    from ..report.outcomes import Outcome

# With these, pytest runs no test, and so no check is expected.
_DRY_RUNS = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
_QUIET = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
UNUSED_SHOWN = 20


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.reports = Reports(config)
        self.tests: dict[str, Outcome] = {}
        self.checked = False
        self.saved: dict[str, dict[str, int]] = {}  # by test: its recording's files and sizes
        self.unused: dict[str, list[str]] = {}  # by folder
        self.started = time.time()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.unused.update(getattr(report, "parity_unused", {}))
        sent = getattr(report, "parity", None)
        self.checked |= hasattr(report, "parity_made") or bool(sent and sent.get("checks"))
        if sent is None and report.nodeid not in self.tests:
            return
        from ..report.data import check_from
        from ..report.outcomes import Outcome

        sent = sent or {}  # a report on a crashed xdist worker carries nothing
        if report.nodeid not in self.tests or report.when == "setup":  # a test may be run again
            line = (report.location[1] or 0) + 1
            self.tests[report.nodeid] = Outcome(report.nodeid, location=(report.location[0], line))
        test = self.tests[report.nodeid]
        for check in map(check_from, sent.get("checks", ())):
            at = check.location and (self._relative(check.location[0]), check.location[1])
            found = (
                replace(f, source=f.source and self._relative(f.source)) for f in check.findings
            )
            test.checks.append(replace(check, location=at, findings=tuple(found)))
        test.recording = sent.get("recording", test.recording)
        test.notes += [note for note in sent.get("notes", ()) if note not in test.notes]
        if "saved" in sent:
            self.saved[test.id] = sent["saved"]
        if report.failed and not test.failed:
            test.status = "failed"
            test.error = _why(report) if all(test.checks) else None
        elif report.skipped and not test.failed:
            test.status = "xfailed" if hasattr(report, "wasxfail") else "skipped"

    @property
    def dry(self) -> bool:
        return any(self.config.getoption(name, False) for name in _DRY_RUNS)

    @property
    def vacuity(self) -> str | None:
        if not enabled(self.config) or self.dry:
            return None
        if not self.checked:
            return "--parity checked nothing, so the run fails"
        if self.config.getoption("parity_record") and not self.saved:
            return "--parity-record recorded nothing, so the run fails: it records reference_model"
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.vacuity and session.exitstatus in _QUIET:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.dry or not (self.tests or enabled(self.config)):
            return
        from ..report.outcomes import Run

        tests = [self.tests[test] for test in sorted(self.tests)]  # xdist reports in any order
        run = Run(tests, session.exitstatus == pytest.ExitCode.OK, self._tidy())
        if not self.reports.write(run) and session.exitstatus in _QUIET:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _tidy(self) -> list[str]:
        """The unused files. Where a recording was made, tensors that it left behind are deleted."""
        from ..models.recordings.folders import orphans

        renewed = {Path(next(iter(files))).parents[1] for files in self.saved.values()}
        for path in (path for folder in renewed for path in orphans(folder)):
            with contextlib.suppress(OSError):
                if path.stat().st_mtime < self.started:  # or another run may be writing its own
                    path.unlink()
        left = [str(path) for folder in self.unused for path in orphans(Path(folder))]
        manifests = [path for paths in self.unused.values() for path in paths]
        return sorted(map(self._relative, manifests + left))

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self.config.rootpath}{os.sep}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        run = self.reports.run
        shown = [test for test in run.tests if test.checks or test.remarks] if run else []
        if run is None or not (shown or self.vacuity or self.reports.lines):
            return
        from ..report import terminal, words

        line = terminalreporter.line
        terminalreporter.section("parity")
        for test in shown:
            line(words.printable(test.id), bold=True)
            if test.checks:
                header, *rows = terminal.stage_table(test.checks)
                line(header)
                for check, row in zip(test.checks, rows):
                    line(row, green=check.ok, red=not check.ok)
            for note in (note for check in test.checks for note in terminal.notes(check)):
                line(note)
            for remark in test.remarks + self._recorded(test.id):
                line(f"  {words.printable(remark)}")
        if every := [check for test in shown for check in test.checks]:
            line(f"{sum(map(bool, every))} of {words.count(len(every), 'stage')} in agreement")
        if self.saved:
            files = {path: size for each in self.saved.values() for path, size in each.items()}
            line(f"{words.count(len(self.saved), 'recording')}, {_size(files)} in all")
        if run.unused:
            line(f"{words.count(len(run.unused), 'unused recording file')} to delete:", yellow=True)
            for path in run.unused[:UNUSED_SHOWN] + ["..."] * (len(run.unused) > UNUSED_SHOWN):
                line(f"  {words.printable(path)}")
        for text, failed in self.reports.lines:
            line(text, red=failed)
        if self.vacuity:
            line(self.vacuity, red=True, bold=True)

    def _recorded(self, test: str) -> list[str]:
        files = self.saved.get(test)
        return [f"recorded in {self._relative(next(iter(files)))}, {_size(files)}"] if files else []


def _size(files: dict[str, int]) -> str:
    total = sum(files.values())
    return f"{total / 1e6:,.1f} MB" if total >= 1e6 else f"{total / 1e3:,.1f} kB"


def _why(report: pytest.TestReport) -> str:
    """Without the traceback, and so without the banner that xdist puts above it."""
    crash = getattr(report.longrepr, "reprcrash", None)
    return str(crash.message if crash else report.longrepr).removeprefix("Failed: ")
