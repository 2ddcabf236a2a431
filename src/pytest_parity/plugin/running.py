"""Which tests run, and how a divergence fails one."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from .. import ledger
from ..errors import UsageError
from .options import enabled, marker_settings
from .summary import Summary

if TYPE_CHECKING:
    from ..session import Parity


class Attempt:
    """One test's checks, and how many of them have been acted on and sent."""

    def __init__(self, parity: Parity) -> None:
        self.parity = parity
        self.judged = 0
        self.sent = 0

    def fail_if_diverged(self, later: BaseException | None = None) -> None:
        __tracebackhide__ = True
        fresh = self.parity.checks[self.judged :]
        self.judged = len(self.parity.checks)
        if not all(fresh):
            after = "" if later is None else f"\n\nAfterwards the test {_ending(later)}"
            raise pytest.fail.Exception(self.parity.report() + after, pytrace=False) from None


def _ending(error: BaseException) -> str:
    if isinstance(error, pytest.skip.Exception):
        return f"skipped itself: {error}"
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    return f"raised {type(error).__name__}{where}: {str(error)[:500]}"


ATTEMPT = pytest.StashKey[Attempt]()
MADE = pytest.StashKey[int]()


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "parity(reference=, candidate=, reference_python=, candidate_python=, reference_options=, "
        "candidate_options=): a comparison of two models, which runs with --parity",
    )
    if not hasattr(config, "workerinput"):  # under xdist, only the controller reports
        config.pluginmanager.register(Summary(config), "parity-summary")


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
    if attempt and len(attempt.parity.checks) > attempt.sent:
        from ..report.data import to_data

        vars(report)["parity_checks"] = to_data(attempt.parity.checks[attempt.sent :])
        attempt.sent = len(attempt.parity.checks)
    if attempt and call.when == "teardown":
        del item.stash[ATTEMPT]  # the checks hold the outputs
    return report
