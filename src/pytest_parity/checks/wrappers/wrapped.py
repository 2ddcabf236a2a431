"""What a wrapper gives a check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from ...results import Check
from ...sides.side import Side


@dataclass(frozen=True)
class Wrapped:
    sides: tuple[Side, Side]
    # Adds to the check on those sides what is to be said of the wrapping. It is called once, last.
    with_account: Callable[[Check], Check] = lambda check: check
    # Raises if a check on those sides cannot be trusted. It is also shown those of the steps.
    vet: Callable[[Check], None] = lambda check: None
