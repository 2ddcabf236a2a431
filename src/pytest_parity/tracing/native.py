"""Faults that show only in a candidate's own 16 bits: an overflow, or digits that it lacks."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

from .. import frameworks
from ..numerics.spread import Spread
from ..numerics.tensors import HALF, roundoff
from .anchoring import Candidate
from .gauge import size
from .limits import FACTOR, ceiling
from .pairs import Pair
from .reference import Live

# Rounding the inputs of a sum of n like terms costs sqrt(n) times less than rounding the sum, as a
# sound attention does to its scores. This is twice that, for heads of 256 channels.
OWN_FACTOR = 32
# No activation is this large.
FILL = 1e9


@dataclass(frozen=True)
class NativeFault:
    error: float
    noise: float
    angle: float = 0.0  # the largest angle that was held in 16 bits, if that is the evidence


def native_faults(
    candidate: Candidate, pairs: list[Pair], sound: list[Pair], live: Live
) -> dict[Pair, NativeFault]:
    """Among the pairs that are `sound` in float64."""
    dtype = candidate.wide
    if dtype is None or dtype not in HALF:
        return {}
    if candidate.side.known.routed:  # or a tie between two experts would read as lost digits
        candidate.replay(pairs, live)
        side = candidate.side.following(candidate.side.known.latest.routes, ceiling(dtype))
        candidate = replace(candidate, side=side)
    # A side fills its masks with what its dtype holds, where the reference's fill would overflow.
    pairs = [pair for pair in pairs if not any(link.ours().min() <= -FILL for link in pair.links)]
    sound = [*filter(set(pairs).__contains__, sound)]
    native = replace(candidate, wide=None, dtype=dtype)
    watching: Any = nullcontext()
    rounding_angles: Any = nullcontext()
    if candidate.model.framework == "torch" and frameworks.installed("torch"):
        from ..frameworks.torch.angles import CoarseAngles, RoundedAngles

        watching, rounding_angles = CoarseAngles(), RoundedAngles(dtype)
    with watching as angles:
        found = native.replay(pairs, live, judged=sound)
    floor = Spread.even(roundoff(dtype) / 2)
    doubtful = [pair for pair in found if max(error / floor for error in found[pair]) > FACTOR]
    if not doubtful:
        return {}
    # What rounding a stretch's inputs and small angles does to it, no 16-bit kernel can avoid.
    with rounding_angles:
        unavoidable = candidate.replay(pairs, live, judged=doubtful, rounding=dtype)
    ratios = {
        pair: max(error / (noise | floor) for error, noise in zip(found[pair], unavoidable[pair]))
        for pair in doubtful
        if pair in unavoidable
    }
    faulty = [pair for pair in ratios if ratios[pair] > OWN_FACTOR]
    angle = 0.0
    if not faulty and angles and angles.largest:
        # Such angles are a fault by themselves. The place is where they cost the most.
        worst = max(ratios, key=ratios.__getitem__, default=None)
        faulty, angle = [worst] if worst and ratios[worst] > FACTOR / 2 else [], angles.largest
    return {p: NativeFault(size(found[p]), size(found[p]) / ratios[p], angle) for p in faulty}
