"""What a run came to, test by test. Every report of a whole run is made from this."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..results import Check
from ..verdict.policy import Verdict, overall
from .gaps import with_accepted
from .words import count, noun


@dataclass
class ReportedTest:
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
    def verdict(self) -> Verdict:
        """A test that stopped before its end may not have made all of its checks."""
        verdicts = [check.verdict for check in self.checks]
        if self.failed:
            verdicts.append("unsure")
        return overall(verdicts)

    @property
    def remarks(self) -> list[str]:
        return [replayed(self.recording), *self.notes] if self.recording else list(self.notes)


@dataclass(frozen=True)
class RunReport:
    tests: list[ReportedTest]
    ok: bool
    unused: list[str]  # recordings that no test reads
    # By test: the files of the recording that it made, the manifest first, with their sizes.
    saved: dict[str, dict[str, int]] = field(default_factory=dict)

    @property
    def checks(self) -> list[Check]:
        return [check for test in self.tests for check in test.checks]

    @property
    def verdict(self) -> Verdict:
        """A test that was skipped, or that was expected to fail, has no say."""
        return overall(test.verdict for test in self.tests if test.status in ("passed", "failed"))

    @property
    def headline(self) -> str:
        agreeing = agreement(self.checks)
        if failed := sum(test.failed for test in self.tests):
            return f"{failed} of {count(len(self.tests), 'parity test')} failed; {agreeing}"
        if self.ok:
            return agreeing
        return f"The run did not pass; {agreeing}" if self.checks else "Nothing was checked"


def agreement(checks: list[Check]) -> str:
    limited = sum(bool(check.ok and check.caveats) for check in checks)
    agreeing = (
        f"{sum(check.ok for check in checks)} of {count(len(checks), noun(checks))} in agreement"
    )
    if limited:
        agreeing += f", {limited} with a caveat"
    return agreeing + with_accepted([gap for check in checks for gap in check.gaps])


def replayed(recording: str) -> str:
    return f"the reference was a recording, {recording}"
