"""The lengths that two models state, past which they may compute in another way."""

from __future__ import annotations

import re
from dataclasses import dataclass

from ...core.settings import Length, thresholds
from ..examining.examination import Examination

_DISTANCE = re.compile(r"window|attention_chunk")


@dataclass(frozen=True)
class StatedLengths:
    limit: int  # the reference's longest input, or else the candidate's. 0 if neither has one
    ropes: list[Length]  # at which a rope begins to scale
    unpassed: list[Length]  # the windows and the ropes' lengths that no real input has passed


def stated_lengths(examination: Examination) -> StatedLengths:
    pair = examination.pair
    limits = [model.interface.longest for model in pair.models if model.interface.longest]
    named: dict[tuple[int, bool], Length] = {}
    for model, side in zip(pair.models, pair.sides):
        for length in thresholds(model.interface.settings, side.models[0].layers()):
            named.setdefault((length.value, length.window), length)
    unpassed = []
    for length in named.values():
        is_unreachable = length.window and bool(limits) and length.value >= max(limits)
        if length.value >= examination.longest and not is_unreachable:
            unpassed.append(length)
    ropes = [length for length in named.values() if not length.window]
    return StatedLengths(next(iter(limits), 0), ropes, unpassed)


def is_a_distance(length: Length) -> bool:
    """How far a token may look. A chunk in which a long input is computed needs a real one."""
    return bool(_DISTANCE.search(length.name.lower()))
