"""What the plugin holds on a test while it runs."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import pytest

from .. import ledger

if TYPE_CHECKING:
    from ..results import Check
    from ..session import Parity

_SERIALS = itertools.count()


@dataclass
class Execution:
    """One run of any test, from its setup on. A plugin that reruns the test starts another."""

    id: str = field(default_factory=lambda: f"{os.getpid()}:{next(_SERIALS)}")
    before: ledger.Count = field(default_factory=ledger.now)
    in_body: bool = False  # a report that is made meanwhile is a subtest's
    subtests: list[str] = field(default_factory=list)  # their outcomes
    cut_short: bool = False  # a subtest raised
    passed: bool = True  # in every phase so far
    properties: list[tuple[str, str]] = field(default_factory=list)  # ours, for JUnit


class Moment(NamedTuple):
    """When a check was made."""

    time: float
    subtest: object  # unittest's current one, if any


@dataclass
class FixtureChecks:
    """The checks of a test's `parity` fixture, and how many have been acted on and sent."""

    parity: Parity
    judged: int = 0
    sent: int = 0
    failure: BaseException | None = None  # the last that was raised for them
    moments: dict[int, Moment] = field(default_factory=dict)  # by a check's index
    claimed: set[int] = field(default_factory=set)  # by subtests

    def unjudged(self) -> list[Check]:
        """The checks since this was last asked."""
        fresh = self.parity.checks[self.judged :]
        self.judged = len(self.parity.checks)
        return fresh

    def claim(self, is_inside: Callable[[Moment], bool]) -> list[Check]:
        """The checks of a subtest that has ended, without those of the subtests within it."""
        unclaimed = {index for index, at in self.moments.items() if is_inside(at)} - self.claimed
        self.claimed |= unclaimed
        return [check for index, check in enumerate(self.parity.checks) if index in unclaimed]

    def diverged_only_in_subtests(self) -> bool:
        diverged = {index for index, check in enumerate(self.parity.checks) if not check.ok}
        return diverged <= self.claimed


EXECUTION = pytest.StashKey[Execution]()
FIXTURE_CHECKS = pytest.StashKey[FixtureChecks]()
UNSENT = pytest.StashKey[dict[str, Any]]()


def execution_of(item: pytest.Item) -> Execution:
    return item.stash.setdefault(EXECUTION, Execution())


def checks_of(item: pytest.Item) -> list[Check]:
    """Those of the test's `parity` fixture, if it has that."""
    attempt = item.stash.get(FIXTURE_CHECKS, None)
    return attempt.parity.checks if attempt else []


def unsent(item: pytest.Item) -> dict[str, Any]:
    """What the test's next report will carry to the summary."""
    return item.stash.setdefault(UNSENT, {})


def remark(item: pytest.Item, *notes: str) -> None:
    unsent(item).setdefault("notes", []).extend(notes)
