"""Gathers every test's checks, and reports them at the end of the run."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from .options import enabled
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
        if report.skipped and isinstance(report.longrepr, tuple):
            self.skipped += report.longrepr[2].endswith(SKIPPED)
        self.unused.update(getattr(report, "parity_unused", {}))
        if hasattr(report, "parity_unenforced"):
            self.unenforced.add(report.nodeid)
        sent = getattr(report, "parity", None)
        self.checked |= hasattr(report, "parity_checked") or bool(sent and sent.get("checks"))
        if sent is None and report.nodeid not in self.tests:
            return
        from .gathering import Gathered

        self.tests.setdefault(report.nodeid, Gathered(self._relative)).add(report, sent or {})
        if sent and "saved" in sent:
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
        if self.vacuity and session.exitstatus in _QUIET:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self.dry or not (self.tests or enabled(self.config)):
            return
        from ..report.outcomes import Run

        # Sorted, since xdist reports in any order.
        tests = [self.tests[test].outcome() for test in sorted(self.tests)]
        saved = {
            test: {self._relative(path): size for path, size in files.items()}
            for test, files in self.saved.items()
        }
        run = Run(tests, session.exitstatus == pytest.ExitCode.OK, self._tidy(), saved)
        if not self.reports.write(run) and session.exitstatus in _QUIET:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _tidy(self) -> list[str]:
        """The unused files. Where a recording was made, tensors that it left behind are deleted."""
        if not (self.saved or self.unused):
            return []
        from ..sides.recordings.folders import orphans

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
        if self.skipped:
            tests = f"{self.skipped:,} parity test{'s' * (self.skipped > 1)}"
            terminalreporter.line(f"{tests} skipped; run with --parity", yellow=True)
        for text in _unenforced(sorted(self.unenforced)):
            terminalreporter.line(text, yellow=True)
        if self.reports.run is None:
            return
        from ..report.summary import section

        lines = list(section(self.reports.run))
        lines += [(text, {"red": failed}) for text, failed in self.reports.lines]
        if self.vacuity:
            lines.append((self.vacuity, {"red": True, "bold": True}))
        if lines:
            terminalreporter.section("parity")
        for text, markup in lines:
            terminalreporter.line(text, **markup)


def _unenforced(tests: list[str]) -> list[str]:
    """Kept short, since a suite may assert many divergences on purpose."""
    if not tests:
        return []
    from ..report.words import count, printable

    rest = len(tests) - UNENFORCED_SHOWN
    return [
        f"{count(len(tests), 'test')} passed though a check diverged; only the parity fixture "
        "or a with block fails a test for that:",
        *(f"  {printable(test)}" for test in tests[:UNENFORCED_SHOWN]),
        *([f"  ... and {rest:,} more"] if rest > 0 else []),
    ]
