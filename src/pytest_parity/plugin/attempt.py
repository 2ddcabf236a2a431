"""What the plugin holds on a test while it runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ..results import Check
    from ..session import Parity


@dataclass
class Attempt:
    """The checks of a test's `parity` fixture, and how many have been acted on and sent."""

    parity: Parity
    judged: int = 0
    sent: int = 0
    failure: BaseException | None = None  # the last that was raised for them

    def unjudged(self) -> list[Check]:
        """The checks since this was last asked."""
        fresh, self.judged = self.parity.checks[self.judged :], len(self.parity.checks)
        return fresh


ATTEMPT = pytest.StashKey[Attempt]()
UNSENT = pytest.StashKey[dict[str, Any]]()


def unsent(item: pytest.Item) -> dict[str, Any]:
    """What the test's next report will carry to the summary."""
    return item.stash.setdefault(UNSENT, {})


def remark(item: pytest.Item, *notes: str) -> None:
    unsent(item).setdefault("notes", []).extend(notes)
