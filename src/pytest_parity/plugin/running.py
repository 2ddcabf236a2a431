"""How a divergence fails a test, whatever the test does afterwards."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from .. import ledger
from ..errors import UsageError
from .attempt import ATTEMPT, Attempt, remark, unsent
from .options import marker_settings
from .recordings import REPLAYER, explain_numpy, save
from .selection import is_parity_test

if TYPE_CHECKING:
    from ..results import Finding

# Of a later exception's message. The divergence is what matters.
MESSAGE_LENGTH = 500
UNENFORCED = (
    "a check on the test's own Parity() diverged, and the test passed; only the parity fixture "
    "or a with block fails a test for that"
)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    before = ledger.now()
    ending: BaseException | None = None
    result = None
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
    count = ledger.since(before)
    if count.made:
        unsent(item)["checked"] = True
    attempt = item.stash.get(ATTEMPT, None)
    if REPLAYER in item.stash:  # a stale recording fails a test that caught the error, too
        ending = item.stash[REPLAYER].failure or ending
    findings = [f for check in (attempt.parity.checks if attempt else ()) for f in check.findings]
    if isinstance(ending, (AttributeError, TypeError)) or any(f.cause == "error" for f in findings):
        explain_numpy(item)
    if problem := save(item, _obstacle(findings, ending)):
        _fail(f"parity: {problem}")
    _fail_if_diverged(item, ending)
    if isinstance(ending, UsageError) and is_parity_test(item):
        _fail(f"parity: {ending}{_line_in(item, ending)}")
    if ending is not None:
        raise ending
    if is_parity_test(item) and not (attempt and attempt.parity.checks):
        if not count.made:
            from ..report.terminal import NOTHING

            _fail(NOTHING)
        if count.diverged:  # not a failure, since the test may have asserted just that
            remark(item, UNENFORCED)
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


def _fail(message: str, attempt: Attempt | None = None) -> NoReturn:
    # This frame is not hidden, or pytest would add a line to say that all of them are.
    failure = pytest.fail.Exception(message, pytrace=False)
    if attempt:
        attempt.failure = failure
    raise failure from None


def _fail_if_diverged(item: pytest.Item, later: BaseException | None) -> None:
    attempt = item.stash.get(ATTEMPT, None)
    if attempt is None or all(attempt.unjudged()):
        return
    parts = [attempt.parity.report()]
    if replayer := item.stash.get(REPLAYER, None):
        from ..report.outcomes import replayed

        parts.append(f"  {replayed(replayer.subject.label)}")
    if later is not None:
        remark(item, f"afterwards the test {_ending(later)}")
        parts.append(f"Afterwards the test {_ending(later)}")
    _fail("\n\n".join(parts), attempt)


def _exit_as_failed_if_diverged(item: pytest.Item, error: Any) -> None:
    attempt = item.stash.get(ATTEMPT, None)
    if attempt and not all(attempt.unjudged()):
        error.args = (f"{error.msg}; {attempt.parity.report().splitlines()[0]}",)
        error.returncode = error.returncode or pytest.ExitCode.TESTS_FAILED


def _ending(error: BaseException) -> str:
    if isinstance(error, pytest.skip.Exception):
        return f"skipped itself: {error}"
    if isinstance(error, UsageError):
        return f"stopped: {error}"
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"raised {type(error).__name__}{where}: {str(error)[:MESSAGE_LENGTH]}".removesuffix(": ")


def _obstacle(findings: list[Finding], ending: BaseException | None) -> str | None:
    """Why what the reference gave in this run should not replace its recording."""
    if ending is not None:
        return "the test did not reach its end"
    said = (finding.message.partition(";")[0] for finding in findings)
    raised = ("the reference raised", "both sides raised")
    return next((text for text in said if text.startswith(raised)), None)


def _line_in(item: pytest.Item, error: BaseException) -> str:
    import traceback

    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(item.path)]
    return f"\n  at {item.path.name}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""
