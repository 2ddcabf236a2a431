"""The rounding that a 16-bit candidate keeps in float64: its tables, and kernels that fall back."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from ..numerics.spread import Spread
from ..numerics.tensors import Array
from .anchoring import Candidate, Survey
from .limits import NUDGED_SHARE
from .pairs import Pair
from .reference import Live


def kept_rounding(
    candidate: Candidate, survey: Survey, live: Live, pairs: Collection[Pair], tables: list[str]
) -> dict[int, Spread]:
    """By value of the reference: how far these pairs move when it is made to round another way."""
    found: dict[int, Spread] = {}
    pairs = [pair for pair in pairs if pair in survey.actual]

    def measure(again: Candidate, share: float) -> None:
        def seen(pair: Pair, cand: Array) -> None:
            for link in pair.links:
                noise = link.between(survey.actual[pair].get(), cand, live) * share
                found[link.value.index] = found.get(link.value.index, noise) | noise

        again.replay(survey.errors, live, judged=pairs, seen=seen)

    if pairs and candidate.side.fallback:
        measure(replace(candidate, dither=True), 1.0)
    if pairs and tables:
        with candidate.model.nudged(tables, 0):
            measure(candidate, NUDGED_SHARE)
    return found
