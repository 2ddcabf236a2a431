"""The files that a run writes, and what it tells GitHub Actions."""

from __future__ import annotations

import os
from collections.abc import Generator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..errors import UsageError
from ..seals import require_replaceable, write_sealed

if TYPE_CHECKING:
    from ..report.outcomes import RunReport


class Reports:
    def __init__(self, config: pytest.Config) -> None:
        self.config = config
        self.run: RunReport | None = None
        self.lines: list[tuple[str, bool]] = []  # each with whether it tells of a failure
        given = {kind: config.getoption(f"parity_{kind}") for kind in ("json", "html")}
        # Made absolute now, since a test may change the working directory.
        self.paths = {
            kind: config.invocation_params.dir / os.path.expanduser(path)
            for kind, path in given.items()
            if path is not None
        }
        try:
            for kind, path in self.paths.items():
                require_replaceable(path, f"--parity-{kind}")
        except (UsageError, OSError) as error:
            raise pytest.UsageError(str(error)) from None
        if len(set(map(os.path.realpath, self.paths.values()))) < len(self.paths):
            raise pytest.UsageError("--parity-json and --parity-html name one file; give two")
        self.on_github = os.environ.get("GITHUB_ACTIONS") == "true"

    def write(self, run: RunReport) -> bool:
        """Whether every file that was asked for was written."""
        from ..report.html_report import html_report
        from ..report.json_report import json_report

        self.run = run
        for kind, path in self.paths.items():
            try:
                report = json_report(run) if kind == "json" else html_report(run)
                write_sealed(path, report, f"--parity-{kind}")
                self.lines.append((f"{kind.upper()} report: {path}", False))
            except UsageError as error:
                self.lines.append((str(error), True))
        written = not any(failed for _, failed in self.lines)
        if self.on_github and (target := os.environ.get("GITHUB_STEP_SUMMARY")):
            self._add_to_job_summary(run, target)
        return written

    def _add_to_job_summary(self, run: RunReport, path: str) -> None:
        from ..report.github import summary

        try:  # appended, since the step's other commands write to it too
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"\n{summary(run)}")
        except OSError as error:
            self.lines.append((f"cannot write the job summary ({error.strerror})", True))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_terminal_summary(self, terminalreporter: Any) -> Generator[None, None, None]:
        """Around pytest's account of the failures, in which a name might pass for a command."""
        if not self.on_github or self.run is None:
            return (yield)
        import secrets

        from ..report import github

        token = secrets.token_hex(16) if github.holds_commands(self.run) else None
        if token:
            terminalreporter.write_line(f"::stop-commands::{token}")
        yield
        if token:
            terminalreporter.write_line(f"::{token}::")
        for line in github.error_commands(self.run, self._in_repository):
            terminalreporter.write_line(line)

    def _in_repository(self, path: str) -> str:
        workspace = os.environ.get("GITHUB_WORKSPACE") or self.config.rootpath
        return Path(os.path.relpath(self.config.rootpath / path, workspace)).as_posix()
