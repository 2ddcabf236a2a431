"""Tells rounding from logic, and finds the faults that only 16 bits have."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.matches import Match, largest
from ...core.relative_error import RelativeError
from ...core.tensors import HALF, Array, Tensor, roundoff
from ...core.thresholds import (
    BEYOND_ROUNDING,
    FACTOR,
    HALF_FACTOR,
    MASK_FILL,
    PERTURBED_FACTOR,
    ceiling,
)
from ..comparison import Comparison, Ruling, Verdict
from ..trials import Trials


def gone_in_float64(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """An error that goes when the candidate runs in float64 is no fault of logic."""
    faint = [match for match in found.faults if found.ratio(match) < BEYOND_ROUNDING]
    if not faint or trials.digits.upcast_from:
        return
    if trials.digits.upcasts():
        precision = trials.candidate.precision or "float32"
        spec = trials.spec("to tell rounding from logic", upcast_from=precision)
        for match, errors in trials.replay(found, spec, faint, skip=True).items():
            if not found.noise.suspects(match, errors):
                yield Verdict(match, "rounding", "it agrees in float64")
    elif not trials.digits.coarse:
        for match in faint:
            if found.ratio(match) <= PERTURBED_FACTOR:
                yield Verdict(match, "rounding", "it is faint, and cannot be tried in float64")


def in_half_precision(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Among the places that are sound in float64: an overflow, or digits that 16 bits lack."""
    dtype, runner = trials.digits.upcast_from, trials.candidate
    if dtype is None or dtype not in HALF:
        return
    if runner.arithmetic.routed:  # or a tie between two experts would read as lost digits
        trials.replay(found, trials.spec("to see which experts it chooses"))
        runner = runner.following(runner.arithmetic.routes, ceiling(dtype))
    # A side fills its masks with what its dtype holds, where the reference's fill would overflow.
    free = {m for m in found.errors if any(link.ref().min() <= -MASK_FILL for link in m.links)}
    sound = [match for match in found.errors if match not in free and found.kind(match) != "fault"]
    spec = trials.spec(f"in its own {dtype}", upcast_from=None, round_inputs=dtype)
    with runner.models[0].watching_angles() as angles:
        own = trials.replay(found, spec, sound, free=free, runner=runner)
    floor = RelativeError.even(roundoff(dtype) / 2)
    suspects = [match for match in own if max(error / floor for error in own[match]) > FACTOR]
    if not suspects:
        return

    def rounded(match: Match, cand: Array) -> Tensor:
        return Tensor.of(match.patch(cand, found.masks), dtype)

    # What rounding a segment's inputs and small angles does to it, no 16-bit kernel can avoid.
    spec = trials.spec(f"on inputs that are rounded to {dtype}")
    with runner.models[0].watching_angles(dtype):
        least = trials.replay(found, spec, suspects, free=free, patch=rounded, runner=runner)
    ratios = {
        match: max(error / (noise | floor) for error, noise in zip(own[match], least[match]))
        for match in least
    }
    faulty, angle = [match for match in ratios if ratios[match] > HALF_FACTOR], 0.0
    if not faulty and angles and angles.largest:
        # Such angles are a fault by themselves. The place is where they cost the most.
        worst = max(ratios, key=ratios.__getitem__, default=None)
        faulty, angle = [worst] if worst and ratios[worst] > FACTOR / 2 else [], angles.largest
    for match in faulty:
        error, why = largest(own[match]), f"it loses {ratios[match]:,.0f} times what it must"
        yield Verdict(match, "half-precision", why, in_half=(error, error / ratios[match], angle))
