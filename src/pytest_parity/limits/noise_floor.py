"""The limits for inner tensors: holds each match's error against the noise at its place."""

from __future__ import annotations

from dataclasses import dataclass, field

from ..core import thresholds
from ..core.matches import Match
from ..core.relative_error import RelativeError
from ..core.trace import Activation
from .ladder import FLOAT64, UNMEASURED, Noise, Rung, as_float64_noise, is_few

# By the index of an activation. Whichever rung measured it, each is `as_float64_noise`.
NoiseByPlace = dict[int, RelativeError]


def on_rung(rung: Rung, moved: dict[int, RelativeError]) -> NoiseByPlace:
    """From how far each activation moved in the run of this rung."""
    return {index: as_float64_noise(Noise(size, rung)) for index, size in moved.items()}


def larger_of(first: NoiseByPlace, second: NoiseByPlace) -> NoiseByPlace:
    """At each place that either has."""
    merged = dict(first)
    for index, noise in second.items():
        merged[index] = noise | first.get(index, noise)
    return merged


@dataclass(frozen=True)
class NoiseFloor:
    floor: float
    measured: NoiseByPlace = field(default_factory=dict)
    tried: frozenset[int] = frozenset()  # the others agree too closely to need a measure

    def noise(self, activation: Activation) -> RelativeError:
        floor = RelativeError.even(self.floor)
        if activation.index not in self.tried:
            return floor
        size, rung = self.measured.get(activation.index), FLOAT64
        if size is None:
            # So many roundings of 16 bits would be no limit at all.
            assumed = thresholds.UNMEASURED * min(self.floor, thresholds.SINGLE)
            size, rung = RelativeError.even(assumed), UNMEASURED
        return as_float64_noise(Noise(size | floor, rung, by_luck=is_few(activation.size)))

    def ratio(self, match: Match, errors: tuple[RelativeError, ...]) -> float:
        """How many times its noise the error is."""
        return max(error / self.noise(link.activation) for link, error in zip(match.links, errors))

    def suspects(self, match: Match, errors: tuple[RelativeError, ...]) -> bool:
        return self.ratio(match, errors) > FLOAT64.factor
