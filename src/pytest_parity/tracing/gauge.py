"""Holds each pair's error against the rounding noise at its place."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..numerics.spread import Spread
from .noise import FACTOR, FEW_ELEMENTS
from .pairs import Pair
from .trace import Value

# Where the noise could not be measured, it is taken to be this many roundings.
UNMEASURED = 1024


@dataclass(frozen=True)
class Gauge:
    floor: float
    measured: dict[int, Spread] = field(default_factory=dict)
    complete: bool = False  # a value that is missing from `measured` was tried, and failed

    def noise(self, value: Value) -> Spread:
        known = self.measured.get(value.index)
        noise = Spread.even(self.floor * (UNMEASURED if known is None and self.complete else 1))
        noise = noise if known is None else noise | known
        # The noise of a few elements may be small by luck.
        return noise * FACTOR if value.size < FEW_ELEMENTS and self.complete else noise

    def ratio(self, pair: Pair, errors: tuple[Spread, ...]) -> float:
        """How many times its noise the error is."""
        return max(error / self.noise(link.value) for link, error in zip(pair.links, errors))

    def suspects(self, pair: Pair, errors: tuple[Spread, ...]) -> bool:
        return self.ratio(pair, errors) > FACTOR


def size(errors: tuple[Spread, ...]) -> float:
    return max(error.whole for error in errors)
