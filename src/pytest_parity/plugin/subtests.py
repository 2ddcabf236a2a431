"""A check that diverges in a subtest fails that subtest, as an assertion there would."""

from __future__ import annotations

import time
from collections.abc import Generator

import pytest

from .failures import ParityErrorFailed, account, ending_in
from .fixture_checks import EXECUTION, FIXTURE_CHECKS, FixtureChecks, Moment
from .tracebacks import shorten_assertion


def note_moment(item: pytest.Item, attempt: FixtureChecks) -> None:
    """Called after each check, since pytest has no hook for the start of a subtest."""
    latest = len(attempt.parity.checks) - 1
    attempt.moments.setdefault(latest, Moment(time.time(), _unittest_subtest(item)))


def _unittest_subtest(item: pytest.Item) -> object:
    return getattr(getattr(item, "instance", None), "_subtest", None)


@pytest.hookimpl(wrapper=True, tryfirst=True, specname="pytest_runtest_makereport")
def pytest_runtest_makereport_for_subtests(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    execution = item.stash.get(EXECUTION, None)
    if execution is None or not execution.in_body:
        return (yield)
    error = call.excinfo.value if call.excinfo else None
    if error is not None:
        shorten_assertion(error)
    stops_the_run = isinstance(error, (KeyboardInterrupt, pytest.exit.Exception))
    if FIXTURE_CHECKS in item.stash and not stops_the_run:
        _fail_if_diverged(item, item.stash[FIXTURE_CHECKS], call)
    report = yield
    execution.subtests.append(report.outcome)
    skipped = report.skipped and not hasattr(report, "wasxfail")
    execution.cut_short |= error is not None and not skipped
    return report


def _fail_if_diverged(
    item: pytest.Item, attempt: FixtureChecks, call: pytest.CallInfo[None]
) -> None:
    def is_inside(moment: Moment) -> bool:
        if call.start:
            return moment.time >= call.start
        # pytest does not time unittest's subtests.
        return moment.subtest is not None and moment.subtest is _unittest_subtest(item)

    checks = attempt.claim(is_inside)
    if all(checks):
        return
    message = account(item, checks)
    if call.excinfo:
        message += f"\n\nAfterwards the subtest {ending_in(call.excinfo.value)}"
    try:
        raise ParityErrorFailed(message) from None
    except ParityErrorFailed:
        call.excinfo = pytest.ExceptionInfo.from_current()
