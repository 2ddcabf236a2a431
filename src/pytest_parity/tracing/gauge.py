"""Holds each pair's error against the rounding noise at its place."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..numerics.spread import Spread
from .limits import FACTOR, FEW_ELEMENTS, SINGLE
from .pairs import Pair
from .trace import Value

# Where the noise could not be measured, it is taken to be this many roundings.
UNMEASURED = 1024


@dataclass(frozen=True)
class Gauge:
    floor: float
    measured: dict[int, Spread] = field(default_factory=dict)
    tried: frozenset[int] = frozenset()  # the others agree too closely to need a measure

    def noise(self, value: Value) -> Spread:
        floor = Spread.even(self.floor)
        if value.index not in self.tried:
            return floor
        noise = self.measured.get(value.index, Spread.even(self._unmeasured)) | floor
        # The noise of a few elements may be small by luck.
        return noise * FACTOR if value.size < FEW_ELEMENTS else noise

    @property
    def _unmeasured(self) -> float:
        """So many roundings of 16 bits would be no limit at all."""
        return UNMEASURED * min(self.floor, SINGLE)

    def ratio(self, pair: Pair, errors: tuple[Spread, ...]) -> float:
        """How many times its noise the error is."""
        return max(error / self.noise(link.value) for link, error in zip(pair.links, errors))

    def suspects(self, pair: Pair, errors: tuple[Spread, ...]) -> bool:
        return self.ratio(pair, errors) > FACTOR


def size(errors: tuple[Spread, ...]) -> float:
    return max(error.whole for error in errors)
