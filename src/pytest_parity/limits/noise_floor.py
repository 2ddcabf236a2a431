"""Holds each match's error against the rounding noise at its place."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..core.matches import Match
from ..core.relative_error import RelativeError
from ..core.thresholds import FACTOR, FEW_ELEMENTS, SINGLE, UNMEASURED
from ..core.trace import Activation


@dataclass(frozen=True)
class NoiseFloor:
    floor: float
    measured: dict[int, RelativeError] = field(default_factory=dict)
    tried: frozenset[int] = frozenset()  # the others agree too closely to need a measure

    def noise(self, activation: Activation) -> RelativeError:
        floor = RelativeError.even(self.floor)
        if activation.index not in self.tried:
            return floor
        noise = self.measured.get(activation.index, RelativeError.even(self._unmeasured)) | floor
        # The noise of a few elements may be small by luck.
        return noise * FACTOR if activation.size < FEW_ELEMENTS else noise

    @property
    def _unmeasured(self) -> float:
        """So many roundings of 16 bits would be no limit at all."""
        return UNMEASURED * min(self.floor, SINGLE)

    def ratio(self, match: Match, errors: tuple[RelativeError, ...]) -> float:
        """How many times its noise the error is."""
        return max(error / self.noise(link.activation) for link, error in zip(match.links, errors))

    def suspects(self, match: Match, errors: tuple[RelativeError, ...]) -> bool:
        return self.ratio(match, errors) > FACTOR
