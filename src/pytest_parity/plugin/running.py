"""How a divergence fails a test, whatever the test does afterwards."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from .. import ledger
from ..errors import UsageError
from .failures import ParityErrorFailed, account, ending_in
from .fixture_checks import (
    EXECUTION,
    FIXTURE_CHECKS,
    Execution,
    checks_of,
    execution_of,
    remark,
    unsent,
)
from .options import marker_settings
from .recordings import REPLAYER, explain_numpy, save
from .selection import is_parity_test
from .tracebacks import shorten_assertion

if TYPE_CHECKING:
    from ..results import Finding


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if earlier := item.stash.get(EXECUTION, None):  # a rerun has the same item
        kept = [pair for pair in item.user_properties if pair not in earlier.properties]
        item.user_properties[:] = kept
    item.stash[EXECUTION] = Execution()
    yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    before, execution = ledger.now(), execution_of(item)
    ending: BaseException | None = None
    result = None
    execution.in_body = True
    try:
        result = yield
        marker_settings(item)  # a misspelt key is an error even if no model was asked for
    except KeyboardInterrupt:
        raise
    except pytest.exit.Exception as error:
        _exit_as_failed_if_diverged(item, error)
        raise
    except BaseException as error:
        shorten_assertion(error)
        ending = error
    finally:
        execution.in_body = False

    made_checks = bool(ledger.since(before).made)
    if made_checks:
        unsent(item)["checked"] = True
    is_vacuous = is_parity_test(item) and not made_checks and not checks_of(item)
    ending = _final_ending(item, ending, is_vacuous)
    _settle_recording(item, ending)
    _fail_if_diverged(item, ending)
    _end(item, ending, is_vacuous)
    return result


def _final_ending(
    item: pytest.Item, raised: BaseException | None, is_vacuous: bool
) -> BaseException | None:
    """The exception that ends the test, which may be one that it did not raise itself."""
    replayer = item.stash.get(REPLAYER, None)
    if replayer and replayer.failure:  # a stale recording fails a test that caught the error, too
        return replayer.failure
    if raised is None and is_vacuous and set(execution_of(item).subtests) == {"skipped"}:
        return pytest.skip.Exception("every subtest was skipped")
    return raised


def _settle_recording(item: pytest.Item, ending: BaseException | None) -> None:
    """Explains an error that a replay may have caused, and saves what was recorded."""
    __tracebackhide__ = True
    findings = [finding for check in checks_of(item) for finding in check.findings]
    a_model_raised = any(finding.cause == "error" for finding in findings)
    if a_model_raised or isinstance(ending, (AttributeError, TypeError)):
        explain_numpy(item)
    if problem := save(item, _obstacle(findings, ending, execution_of(item))):
        _fail(f"parity: {problem}")


def _end(item: pytest.Item, ending: BaseException | None, is_vacuous: bool) -> None:
    """Ends a test in which nothing diverged. It passes only if this returns."""
    __tracebackhide__ = True
    if isinstance(ending, UsageError) and is_parity_test(item):
        _fail(f"parity: {ending}{_line_in(item, ending)}")
    if ending is not None:
        raise ending
    if is_vacuous:
        from ..report.terminal import NOTHING

        _fail(NOTHING)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item) -> Generator[None, None, None]:
    """For checks that fixtures made. An interrupted run ends its fixtures without this hook."""
    __tracebackhide__ = True
    try:
        yield
    except (KeyboardInterrupt, pytest.exit.Exception):
        raise
    except BaseException as error:
        _fail_if_diverged(item, error)
        raise
    _fail_if_diverged(item, None)


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
def pytest_runtest_makereport_for_unittest(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """pytest holds back a TestCase's skip, and only now puts it in the place of our failure."""
    raised, attempt = call.excinfo, item.stash.get(FIXTURE_CHECKS, None)
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and raised and attempt and raised.value is attempt.failure:
        report.outcome, report.longrepr = "failed", item.repr_failure(raised)
    return report


def _fail(message: str) -> NoReturn:
    # This frame is not hidden, or pytest would add a line to say that all of them are.
    raise pytest.fail.Exception(message, pytrace=False) from None


def _fail_if_diverged(item: pytest.Item, later: BaseException | None) -> None:
    attempt = item.stash.get(FIXTURE_CHECKS, None)
    if attempt is None or all(attempt.unjudged()):
        return
    message = account(item, attempt.parity.checks)
    if attempt.diverged_only_in_subtests():
        message = f"{message.splitlines()[0]}; each failed subtest has its report"
    if later is not None:
        remark(item, f"afterwards the test {ending_in(later)}")
        message += f"\n\nAfterwards the test {ending_in(later)}"
    attempt.failure = ParityErrorFailed(message)
    raise attempt.failure from None


def _exit_as_failed_if_diverged(item: pytest.Item, error: Any) -> None:
    attempt = item.stash.get(FIXTURE_CHECKS, None)
    if attempt and not all(attempt.unjudged()):
        error.args = (f"{error.msg}; {attempt.parity.report().splitlines()[0]}",)
        error.returncode = error.returncode or pytest.ExitCode.TESTS_FAILED


def _obstacle(
    findings: list[Finding], ending: BaseException | None, execution: Execution
) -> str | None:
    """Why what the reference gave in this run should not replace its recording."""
    if ending is not None:
        return "the test did not reach its end"
    if execution.cut_short:
        return "a subtest did not reach its end"
    for finding in findings:
        if "reference" in finding._raised:
            return "both sides raised" if len(finding._raised) > 1 else "the reference raised"
    return None


def _line_in(item: pytest.Item, error: BaseException) -> str:
    import traceback

    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if frame.filename == str(item.path):
            return f"\n  at {item.path.name}:{frame.lineno}: {frame.line}"
    return ""
