"""Keeps tensors out of what pytest prints of a parity test that raised."""

from __future__ import annotations

import re
import traceback
from collections.abc import Generator
from typing import Any

import pytest

from .. import ledger
from ..phrases import TENSOR
from .fixture_checks import execution_of
from .selection import is_parity_test

HIDDEN = "<tensors not shown>"
# pytest explains a failed `assert check` with the call that made it, and so with all its inputs.
_HOW_IT_WAS_MADE = re.compile(r"\n *\+ +(?:where|and) +\[?<Check .*", re.DOTALL)


def shorten_assertion(error: BaseException) -> None:
    if isinstance(error, AssertionError) and error.args and isinstance(error.args[0], str):
        message, cuts = _HOW_IT_WAS_MADE.subn("", error.args[0])
        if cuts:
            error.args = (message, *error.args[1:])


@pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
def pytest_runtest_makereport_for_tracebacks(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """pytest prints each frame's arguments. `--showlocals` still gives their values."""
    report = yield
    if call.excinfo is not None and _is_ours(item, call.excinfo.value):
        for frames, _crash, _joint in getattr(report.longrepr, "chain", ()):
            for entry in frames.reprentries:
                _hide_tensors(getattr(entry, "reprfuncargs", None))
    return report


def _is_ours(item: pytest.Item, error: BaseException) -> bool:
    """Any other test's traceback is left as it is."""
    if is_parity_test(item) or ledger.since(execution_of(item).before).made:
        return True
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") == "pytest_parity.session" for frame, _ in frames)


def _hide_tensors(arguments: Any) -> None:
    if arguments is not None:
        arguments.args = [
            (name, HIDDEN if TENSOR.search(str(text)) else text) for name, text in arguments.args
        ]
