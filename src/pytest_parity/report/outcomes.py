"""What a run came to, test by test. Every report of a whole run is made from this."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..results import Check, Finding
from .words import count


@dataclass
class Outcome:
    id: str
    status: str = "passed"  # or "failed", "skipped" or "xfailed"
    location: tuple[str, int] | None = None
    checks: list[Check] = field(default_factory=list)
    error: str | None = None  # why it failed, where no check did
    recording: str | None = None  # the file that stood in for the reference
    notes: list[str] = field(default_factory=list)

    @property
    def failed(self) -> bool:
        return self.status == "failed"

    @property
    def remarks(self) -> list[str]:
        return ([replayed(self.recording)] if self.recording else []) + self.notes


@dataclass(frozen=True)
class Run:
    tests: list[Outcome]
    ok: bool
    unused: list[str]  # recordings that no test reads

    @property
    def headline(self) -> str:
        failed = sum(test.failed for test in self.tests)
        checks = [check for test in self.tests for check in test.checks]
        agreeing = f"{sum(map(bool, checks))} of {count(len(checks), 'stage')} in agreement"
        if failed:
            return f"{failed} of {count(len(self.tests), 'parity test')} failed; {agreeing}"
        if self.ok:
            return agreeing
        return f"The run did not pass; {agreeing}" if checks else "Nothing was checked"


def replayed(recording: str) -> str:
    return f"the reference was a recording, {recording}"


def cause(finding: Finding) -> str:
    if finding.cause in ("unknown", "error", "structure", "shape", "dtype", "non-finite"):
        return finding.cause
    return f"{finding.cause} ({'confirmed' if finding.confirmed else 'likely'})"
