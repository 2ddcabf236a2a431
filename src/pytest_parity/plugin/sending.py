"""Puts a test's results on its reports as JSON data, which crosses to xdist's controller."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import pytest

from .. import ledger
from .fixture_checks import FIXTURE_CHECKS, UNSENT, execution_of, remark, unsent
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
    execution = execution_of(item)
    if execution.in_body:  # a subtest's checks go with the test's own report, in their order
        if _is_reported(item):
            vars(report)["parity"] = {"execution": execution.id, "subtest": True}
        return report
    execution.passed &= report.passed and "failed" not in execution.subtests
    is_last_phase = call.when == "teardown"
    if is_last_phase and execution.passed and ledger.since(execution.before).diverged:
        _note_unenforced(item, report)
    _attach_news(item, report)
    _forget(item, UNSENT)
    if is_last_phase:  # these hold the outputs
        _forget(item, FIXTURE_CHECKS, RECORDER, REPLAYER)
    return report


def _is_reported(item: pytest.Item) -> bool:
    """Whether the test has a place in the summary."""
    return is_parity_test(item) and (enabled(item.config) or FIXTURE_CHECKS in item.stash)


def _note_unenforced(item: pytest.Item, report: pytest.TestReport) -> None:
    """A check diverged, and the test passed. That is no failure: it may have asserted just that."""
    if _is_reported(item):
        remark(item, UNENFORCED)
    else:
        vars(report)["parity_unenforced"] = True


def _attach_news(item: pytest.Item, report: pytest.TestReport) -> None:
    if item.stash.get(UNSENT, {}).get("checked"):  # any test may use a Parity of its own
        vars(report)["parity_checked"] = True
    if UNUSED in item.config.stash:  # only the process that collects can tell
        vars(report)["parity_unused"] = item.config.stash[UNUSED]
        del item.config.stash[UNUSED]
    if _is_reported(item):
        vars(report)["parity"] = _news(item)
        report.user_properties = list(item.user_properties)


def _forget(item: pytest.Item, *keys: pytest.StashKey[Any]) -> None:
    for key in keys:
        if key in item.stash:
            del item.stash[key]


def _news(item: pytest.Item) -> dict[str, Any]:
    """What has happened since the test's last report."""
    news = unsent(item)
    news["execution"] = execution_of(item).id
    if replayer := item.stash.get(REPLAYER, None):
        label = replayer.subject.label
        news["recording"] = label
        remark(item, *replayer.notes)
        if ("parity.recording", label) not in item.user_properties:
            _add_properties(item, [("parity.recording", label)])
    attempt = item.stash.get(FIXTURE_CHECKS, None)
    if attempt and (fresh := attempt.parity.checks[attempt.sent :]):
        from ..report.json_report import to_data
        from ..report.junit import properties

        news["checks"] = to_data(fresh)
        for number, check in enumerate(fresh, attempt.sent + 1):
            _add_properties(item, list(properties(number, check)))
        attempt.sent += len(fresh)
    return news


def _add_properties(item: pytest.Item, properties: list[tuple[str, str]]) -> None:
    """For JUnit. The execution notes them too, so that a rerun can take them out again."""
    item.user_properties += properties
    execution_of(item).properties += properties
