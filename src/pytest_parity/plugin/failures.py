"""The exception with which a divergence fails a test, and what it says."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pytest

from ..errors import ParityError, UsageError
from ..phrases import without_values
from .options import is_verbose
from .recordings import REPLAYER

if TYPE_CHECKING:
    from ..results import Check

# Of a later exception's message. The divergence is what matters.
MESSAGE_LENGTH = 500


class ParityErrorFailed(pytest.fail.Exception, ParityError):  # type: ignore[misc, name-defined]
    """Is both, in type for `xfail(raises=)` and in name for rerunfailures' `--only-rerun`."""

    # It is printed as any other `pytest.fail`, in the terminal and in JUnit.
    __module__, __qualname__ = "builtins", "Failed"

    def __init__(self, report: str) -> None:
        pytest.fail.Exception.__init__(self, report, pytrace=False)


def account(item: pytest.Item, checks: Sequence[Check]) -> str:
    from ..report.outcomes import replayed
    from ..report.terminal import render

    report = render(checks, verbose=is_verbose(item.config))
    replayer = item.stash.get(REPLAYER, None)
    if replayer is None:
        return report
    return f"{report}\n\n  {replayed(replayer.subject.label)}"


def ending_in(error: BaseException) -> str:
    """What a test did after it diverged, to follow "Afterwards the test"."""
    if isinstance(error, pytest.skip.Exception):
        return f"skipped itself: {error}"
    if isinstance(error, UsageError):
        return f"stopped: {error}"
    import traceback

    frames = traceback.extract_tb(error.__traceback__)
    where = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
    message = without_values(str(error))[:MESSAGE_LENGTH]
    return f"raised {type(error).__name__}{where}: {message}".removesuffix(": ")
