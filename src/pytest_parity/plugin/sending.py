"""Puts a test's results on its reports as JSON data, which crosses to xdist's controller."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from .. import ledger
from .attempt import ATTEMPT, UNSENT, Attempt, Execution, execution_of, remark, unsent
from .options import enabled
from .recordings import RECORDER, REPLAYER, UNUSED
from .selection import is_parity_test

UNENFORCED = (
    "a check on the test's own Parity() diverged, and the test passed; only the parity fixture "
    "or a with block fails a test for that"
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    attempt, execution = item.stash.get(ATTEMPT, None), execution_of(item)
    reported = is_parity_test(item) and (enabled(item.config) or attempt)
    if execution.in_body:  # its checks go with the test's own report, in their order
        if reported:
            vars(report)["parity"] = {"execution": execution.id, "subtest": True}
        return report
    execution.passed &= report.passed and "failed" not in execution.subtests
    # Not a failure, since the test may have asserted just that.
    if call.when == "teardown" and execution.passed and ledger.since(execution.before).diverged:
        if reported:
            remark(item, UNENFORCED)
        else:
            vars(report)["parity_unenforced"] = True
    if item.stash.get(UNSENT, {}).get("checked"):  # any test may use a Parity of its own
        vars(report)["parity_checked"] = True
    if UNUSED in item.config.stash:  # only the process that collects can tell
        vars(report)["parity_unused"] = item.config.stash[UNUSED]
        del item.config.stash[UNUSED]
    if reported:
        vars(report)["parity"] = _news(item, attempt, execution)
        report.user_properties = list(item.user_properties)
    held: tuple[pytest.StashKey[Any], ...] = ATTEMPT, RECORDER, REPLAYER
    for key in (UNSENT, *(held if call.when == "teardown" else ())):  # those hold the outputs
        if key in item.stash:
            del item.stash[key]
    return report


def _news(item: pytest.Item, attempt: Attempt | None, execution: Execution) -> dict[str, Any]:
    """What has happened since the test's last report. JUnit takes it from the user properties."""
    news, added = unsent(item), []
    news["execution"] = execution.id
    if replayer := item.stash.get(REPLAYER, None):
        news["recording"] = replayer.subject.label
        remark(item, *replayer.notes)
        if ("parity.recording", replayer.subject.label) not in item.user_properties:
            added.append(("parity.recording", replayer.subject.label))
    if attempt and (fresh := attempt.parity.checks[attempt.sent :]):
        from ..report.json_report import to_data
        from ..report.junit import properties

        news["checks"] = to_data(fresh)
        for number, check in enumerate(fresh, attempt.sent + 1):
            added += properties(number, check)
        attempt.sent += len(fresh)
    item.user_properties += added
    execution.properties += added
    return news
