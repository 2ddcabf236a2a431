"""How a divergence fails a test, whatever the test does afterwards."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from .. import ledger
from ..errors import UsageError
from .attempt import ATTEMPT, EXECUTION, Execution, execution_of, remark, unsent
from .failures import ParityErrorFailed, account, ending_in
from .options import marker_settings
from .recordings import REPLAYER, explain_numpy, save
from .selection import is_parity_test

if TYPE_CHECKING:
    from ..results import Finding


@pytest.hookimpl(wrapper=True)
def pytest_runtest_setup(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if earlier := item.stash.get(EXECUTION, None):  # a rerun has the same item
        kept = [each for each in item.user_properties if each not in earlier.properties]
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
        ending = error
    finally:
        execution.in_body = False
    count = ledger.since(before)
    if count.made:
        unsent(item)["checked"] = True
    attempt = item.stash.get(ATTEMPT, None)
    vacuous = is_parity_test(item) and not count.made and not (attempt and attempt.parity.checks)
    if vacuous and ending is None and set(execution.subtests) == {"skipped"}:
        ending = pytest.skip.Exception("every subtest was skipped")
    if REPLAYER in item.stash:  # a stale recording fails a test that caught the error, too
        ending = item.stash[REPLAYER].failure or ending
    findings = [f for check in (attempt.parity.checks if attempt else ()) for f in check.findings]
    if isinstance(ending, (AttributeError, TypeError)) or any(f.cause == "error" for f in findings):
        explain_numpy(item)
    if problem := save(item, _obstacle(findings, ending, execution)):
        _fail(f"parity: {problem}")
    _fail_if_diverged(item, ending)
    if isinstance(ending, UsageError) and is_parity_test(item):
        _fail(f"parity: {ending}{_line_in(item, ending)}")
    if ending is not None:
        raise ending
    if vacuous:
        from ..report.terminal import NOTHING

        _fail(NOTHING)
    return result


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
    raised, attempt = call.excinfo, item.stash.get(ATTEMPT, None)
    report = yield
    skipped = report.skipped and not hasattr(report, "wasxfail")
    if skipped and raised and attempt and raised.value is attempt.failure:
        report.outcome, report.longrepr = "failed", item.repr_failure(raised)
    return report


def _fail(message: str) -> NoReturn:
    # This frame is not hidden, or pytest would add a line to say that all of them are.
    raise pytest.fail.Exception(message, pytrace=False) from None


def _fail_if_diverged(item: pytest.Item, later: BaseException | None) -> None:
    attempt = item.stash.get(ATTEMPT, None)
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
    attempt = item.stash.get(ATTEMPT, None)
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
    raised = next((each._raised for each in findings if "reference" in each._raised), ())
    if len(raised) > 1:
        return "both sides raised"
    return "the reference raised" if raised else None


def _line_in(item: pytest.Item, error: BaseException) -> str:
    import traceback

    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(item.path)]
    return f"\n  at {item.path.name}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
