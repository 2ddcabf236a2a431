"""Gathers every test's checks, and prints them at the end of the run."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import pytest

from .options import enabled

if TYPE_CHECKING:
    from ..results import Check

# With these, pytest runs no test, and so no check is expected.
_DRY_RUNS = ("collectonly", "setuponly", "setupplan", "showfixtures", "show_fixtures_per_test")


class Summary:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.checks: dict[str, list[Check]] = {}
        self.checked = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        sent = getattr(report, "parity_checks", None)
        self.checked |= bool(sent) or hasattr(report, "parity_made")
        if sent:
            from ..report.data import check_from

            self.checks.setdefault(report.nodeid, []).extend(map(check_from, sent))

    @property
    def vacuous(self) -> bool:
        dry = any(self.config.getoption(name, False) for name in _DRY_RUNS)
        return enabled(self.config) and not self.checked and not dry

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        quiet = (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED)
        if self.vacuous and session.exitstatus in quiet:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if not self.checks and not self.vacuous:
            return
        terminalreporter.section("parity")
        if self.vacuous:
            terminalreporter.line("--parity checked nothing, so the run fails", red=True, bold=True)
            return
        from ..report import terminal, words

        for test in sorted(self.checks):  # xdist reports in any order
            checks = self.checks[test]
            terminalreporter.line(words.printable(test), bold=True)
            header, *lines = terminal.stage_table(checks)
            terminalreporter.line(header)
            for check, line in zip(checks, lines):
                terminalreporter.line(line, green=check.ok, red=not check.ok)
            for check in checks:
                for line in terminal.notes(check):
                    terminalreporter.line(line)
        every = [check for checks in self.checks.values() for check in checks]
        agree = sum(check.ok for check in every)
        terminalreporter.line(f"{agree} of {words.count(len(every), 'stage')} in agreement")
