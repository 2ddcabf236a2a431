"""Gathers every test's checks, and reports them at the end of the run."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..phrases import count
from .options import enabled, is_verbose
from .reports import Reports
from .selection import SKIPPED

if TYPE_CHECKING:
    from .gathering import Gathered

# With these, pytest runs no test, and so no check is expected.
_DRY_RUNS = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")
_QUIET = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
UNENFORCED_SHOWN = 5


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.reports = Reports(config)
        self.tests: dict[str, Gathered] = {}
        self.unenforced: set[str] = set()  # other tests, which passed though a check diverged
        self.checked = False
        self.skipped = 0  # for want of the flag
        self.vacuity: str | None = None  # why a run in which no test failed may not pass
        self.saved: dict[str, dict[str, int]] = {}  # by test: its recording's files and sizes
        self.unused: dict[str, list[str]] = {}  # by folder
        self.started = time.time()

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if _lacked_the_flag(report):
            self.skipped += 1
        self.unused.update(getattr(report, "parity_unused", {}))
        if hasattr(report, "parity_unenforced"):
            self.unenforced.add(report.nodeid)
        sent = getattr(report, "parity", {})
        if hasattr(report, "parity_checked") or sent.get("checks"):
            self.checked = True
        if not sent and report.nodeid not in self.tests:
            return
        from .gathering import Gathered

        self.tests.setdefault(report.nodeid, Gathered(self._relative)).add(report, sent)
        if "saved" in sent:
            self.saved[report.nodeid] = sent["saved"]

    @property
    def dry(self) -> bool:
        return any(self.config.getoption(name, False) for name in _DRY_RUNS)

    def _vacuity(self) -> str | None:
        if not enabled(self.config) or self.dry:
            return None
        if not self.checked:
            return "--parity checked nothing, so the run fails"
        if self.config.getoption("parity_record") and not self.saved:
            return "--parity-record recorded nothing, so the run fails: it records reference_model"
        return None

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus != pytest.ExitCode.INTERRUPTED:
            self.vacuity = self._vacuity()
        if self.vacuity:
            _fail_the_run(session)
        has_news = bool(self.tests) or enabled(self.config)
        if self.dry or not has_news:
            return
        from ..report.outcomes import RunReport

        self._delete_left_behind()
        # Sorted, since xdist reports in any order.
        tests = [self.tests[test].outcome() for test in sorted(self.tests)]
        ok = session.exitstatus == pytest.ExitCode.OK
        if not self.reports.write(RunReport(tests, ok, self._unused_files(), self._saved_files())):
            _fail_the_run(session)

    def _delete_left_behind(self) -> None:
        """Where a recording was made anew, the tensors that only the old one used."""
        if not self.saved:
            return
        from ..sides.recordings.folders import orphans

        manifests = (Path(next(iter(files))) for files in self.saved.values())
        for folder in {manifest.parents[1] for manifest in manifests}:
            for path in orphans(folder):
                with contextlib.suppress(OSError):
                    if path.stat().st_mtime < self.started:  # or another run may be writing it
                        path.unlink()

    def _unused_files(self) -> list[str]:
        if not self.unused:
            return []
        from ..sides.recordings.folders import orphans

        paths = []
        for folder, manifests in self.unused.items():
            paths += [*manifests, *map(str, orphans(Path(folder)))]
        return sorted(map(self._relative, paths))

    def _saved_files(self) -> dict[str, dict[str, int]]:
        saved = {}
        for test, files in self.saved.items():
            saved[test] = {self._relative(path): size for path, size in files.items()}
        return saved

    def _relative(self, path: str) -> str:
        return path.removeprefix(f"{self.config.rootpath}{os.sep}")

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.skipped:
            tests = count(self.skipped, "parity test")
            terminalreporter.line(f"{tests} skipped; run with --parity", yellow=True)
        for text in _unenforced(sorted(self.unenforced)):
            terminalreporter.line(text, yellow=True)
        if self.reports.run is None:
            return
        from ..report.summary import section

        lines = list(section(self.reports.run, verbose=is_verbose(self.config)))
        lines += [(text, {"red": failed}) for text, failed in self.reports.lines]
        if self.vacuity:
            lines.append((self.vacuity, {"red": True, "bold": True}))
        if lines:
            terminalreporter.section("parity")
        for text, markup in lines:
            terminalreporter.line(text, **markup)


def _lacked_the_flag(report: pytest.TestReport) -> bool:
    if not report.skipped or not isinstance(report.longrepr, tuple):
        return False
    _file, _line, reason = report.longrepr
    return reason.endswith(SKIPPED)


def _fail_the_run(session: pytest.Session) -> None:
    """Unless its exit code already tells of trouble."""
    if session.exitstatus in _QUIET:
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def _unenforced(tests: list[str]) -> list[str]:
    """Kept short, since a suite may assert many divergences on purpose."""
    if not tests:
        return []
    from ..report.words import printable

    lines = [
        f"{count(len(tests), 'test')} passed though a check diverged; only the parity fixture "
        "or a with block fails a test for that:",
        *(f"  {printable(test)}" for test in tests[:UNENFORCED_SHOWN]),
    ]
    if len(tests) > UNENFORCED_SHOWN:
        lines.append(f"  ... and {len(tests) - UNENFORCED_SHOWN:,} more")
    return lines
