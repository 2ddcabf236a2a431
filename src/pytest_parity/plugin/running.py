"""Which tests run, and how a divergence fails one."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from .. import ledger
from ..errors import UsageError
from .options import enabled, marker_settings
from .recordings import RECORDER, REPLAYER, UNUSED, save
from .summary import Summary

if TYPE_CHECKING:
    from ..session import Parity


class Attempt:
    """One test's checks, and how many of them have been acted on and sent."""

    def __init__(self, parity: Parity, item: pytest.Item) -> None:
        self.parity, self.item = parity, item
        self.judged = 0
        self.sent = 0

    def fail_if_diverged(self, later: BaseException | None = None) -> None:
        __tracebackhide__ = True
        fresh = self.parity.checks[self.judged :]
        self.judged = len(self.parity.checks)
        if not all(fresh):
            if later is not None:
                sent = self.item.stash.setdefault(UNSENT, {})
                sent["notes"] = [*sent.get("notes", ()), f"afterwards the test {_ending(later)}"]
            after = "" if later is None else f"\n\nAfterwards the test {_ending(later)}"
            if replayer := self.item.stash.get(REPLAYER, None):
                from ..report.outcomes import replayed

                after = f"\n\n  {replayed(replayer.subject.label)}{after}"
            raise pytest.fail.Exception(self.parity.report() + after, pytrace=False) from None


def _ending(error: BaseException) -> str:
    if isinstance(error, pytest.skip.Exception):
        return f"skipped itself: {error}"
    if isinstance(error, UsageError):
        return f"stopped: {error}"
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"raised {type(error).__name__}{where}: {str(error)[:500]}"


ATTEMPT = pytest.StashKey[Attempt]()
MADE = pytest.StashKey[int]()
UNSENT = pytest.StashKey[dict[str, Any]]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "parity(reference=, candidate=, reference_python=, candidate_python=, reference_options=, "
        "candidate_options=): a comparison of two models, which runs with --parity",
    )
    if not hasattr(config, "workerinput"):  # under xdist, only the controller reports
        summary = Summary(config)
        config.pluginmanager.register(summary, "parity-summary")
        config.pluginmanager.register(summary.reports, "parity-reports")


def _is_parity_test(item: pytest.Item) -> bool:
    if item.get_closest_marker("parity") or ATTEMPT in item.stash:
        return True
    # The name alone will not do: a serial port's tests have a parameter or fixture called parity.
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})
    homes = [getattr(each.func, "__module__", "") for each in fixtures.get("parity", ())]
    return bool(homes) and homes[-1] == f"{__package__}.fixtures"


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if not enabled(config):
        for item in items:
            if item.get_closest_marker("parity"):
                item.add_marker(pytest.mark.skip(reason="a parity test: run it with --parity"))
    elif config.getoption("parity_only"):
        config.hook.pytest_deselected(items=[i for i in items if not _is_parity_test(i)])
        items[:] = filter(_is_parity_test, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    __tracebackhide__ = True
    before = ledger.made
    ending: BaseException | None = None
    result = None
    try:
        result = yield
        marker_settings(item)  # a misspelt key is an error even if no model was asked for
    except (KeyboardInterrupt, pytest.exit.Exception):
        raise
    except BaseException as error:
        ending = error
    item.stash[MADE] = ledger.made - before
    attempt = item.stash.get(ATTEMPT, None)
    if REPLAYER in item.stash:  # a stale recording fails a test that caught the error, too
        ending = item.stash[REPLAYER].failure or ending
    save(item, item.stash.setdefault(UNSENT, {}), _obstacle(attempt, ending))
    if attempt:
        attempt.fail_if_diverged(ending)
    if isinstance(ending, UsageError) and _is_parity_test(item):
        pytest.fail(f"parity: {ending}{_line_in(item, ending)}", pytrace=False)
    if ending is not None:
        raise ending
    checked = item.stash[MADE] or (attempt and attempt.parity.checks)
    if _is_parity_test(item) and not checked:
        from ..report.terminal import NOTHING

        pytest.fail(NOTHING, pytrace=False)
    return result


def _obstacle(attempt: Attempt | None, ending: BaseException | None) -> str | None:
    """Why what the reference gave in this run should not replace its recording."""
    if ending is not None:
        return "the test did not reach its end"
    said = (
        f.message for check in (attempt.parity.checks if attempt else ()) for f in check.findings
    )
    return next((text for text in said if text.startswith("the reference raised")), None)


def _line_in(item: pytest.Item, error: BaseException) -> str:
    import traceback

    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == str(item.path)]
    return f"\n  at {item.path.name}:{frames[-1].lineno}: {frames[-1].line}" if frames else ""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Results travel on the report as JSON data, which is what crosses to xdist's controller."""
    report = yield
    attempt = item.stash.get(ATTEMPT, None)
    if call.when == "call" and item.stash.get(MADE, 0):
        vars(report)["parity_made"] = True
    if UNUSED in item.config.stash:  # only the process that collects can tell
        vars(report)["parity_unused"] = item.config.stash[UNUSED]
        del item.config.stash[UNUSED]
    if _is_parity_test(item) and (enabled(item.config) or attempt):
        vars(report)["parity"] = _news(item, attempt)
        report.user_properties = list(item.user_properties)
    held: tuple[pytest.StashKey[Any], ...] = ATTEMPT, RECORDER, REPLAYER
    for key in held if call.when == "teardown" else ():
        if key in item.stash:
            del item.stash[key]  # each holds the outputs
    return report


def _news(item: pytest.Item, attempt: Attempt | None) -> dict[str, Any]:
    """What has happened since the test's last report. JUnit takes it from the user properties."""
    news, item.stash[UNSENT] = item.stash.get(UNSENT, {}), {}
    if replayer := item.stash.get(REPLAYER, None):
        news["recording"] = replayer.subject.label
        news["notes"] = [*news.get("notes", ()), *replayer.notes]
        if ("parity.recording", replayer.subject.label) not in item.user_properties:
            item.user_properties.append(("parity.recording", replayer.subject.label))
    if attempt and (fresh := attempt.parity.checks[attempt.sent :]):
        from ..report.data import to_data
        from ..report.junit import properties

        news["checks"] = to_data(fresh)
        for number, check in enumerate(fresh, attempt.sent + 1):
            item.user_properties.extend(properties(number, check))
        attempt.sent += len(fresh)
    return news
