"""Tells rounding from logic, and finds the faults that only 16 bits have."""

from __future__ import annotations

from collections.abc import Iterator

from ...core.matches import Errors, Match, largest
from ...core.relative_error import RelativeError
from ...core.tensors import HALF, Array, Tensor, roundoff
from ...core.thresholds import (
    BEYOND_ROUNDING,
    COARSE_ANGLE_FACTOR,
    HALF_FACTOR,
    MASK_FILL,
    TYPICAL_ROUNDING,
    ceiling,
)
from ...limits.ladder import FLOAT64, ONE_SIDE_ONLY
from ..comparison import Comparison, MatchVerdict, Ruling
from ..trials import Trials


def gone_in_float64(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """An error that goes when the candidate runs in float64 is no fault of logic."""
    faint = [match for match in comparison.faults if comparison.ratio(match) < BEYOND_ROUNDING]
    if not faint or trials.digits.upcast_from:
        return
    if trials.digits.upcasts():
        precision = trials.candidate.precision or "float32"
        spec = trials.spec("to tell rounding from logic", upcast_from=precision)
        for match, errors in trials.replay(comparison, spec, faint, skip=True).items():
            if not comparison.noise.suspects(match, errors):
                yield MatchVerdict(match, "rounding", "it agrees in float64")
    elif not trials.digits.coarse:
        for match in faint:
            if comparison.ratio(match) <= ONE_SIDE_ONLY.factor:
                yield MatchVerdict(match, "rounding", "it is faint, and cannot be tried in float64")


def in_half_precision(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Among the places that are sound in float64: an overflow, or digits that 16 bits lack."""
    dtype = trials.digits.upcast_from
    if dtype is None or dtype not in HALF:
        return
    runs = _SixteenBitRuns(comparison, trials, dtype)
    errors, angle = runs.in_its_own_precision()
    losses = runs.losses(errors)
    faulty = [match for match, loss in losses.items() if loss > HALF_FACTOR]
    if faulty:
        angle = 0.0
    elif angle and losses:
        # Such angles are a fault by themselves. The place is where they cost the most.
        worst = max(losses, key=losses.__getitem__)
        faulty = [worst] if losses[worst] > COARSE_ANGLE_FACTOR else []
    for match in faulty:
        error, loss = largest(errors[match]), losses[match]
        why = f"it loses {loss:,.0f} times what it must"
        yield MatchVerdict(match, "half-precision", why, in_half=(error, error / loss, angle))


class _SixteenBitRuns:
    """What each segment of a 16-bit candidate loses, and what it could not help losing."""

    def __init__(self, comparison: Comparison, trials: Trials, dtype: str) -> None:
        self._comparison, self._trials, self._dtype = comparison, trials, dtype
        self._one_rounding = RelativeError.even(roundoff(dtype) * TYPICAL_ROUNDING)
        self._side = trials.candidate
        if self._side.arithmetic.routed:  # or a tie between two experts would read as lost digits
            trials.replay(comparison, trials.spec("to see which experts it chooses"))
            self._side = self._side.following(self._side.arithmetic.routes, ceiling(dtype))
        # A side fills its masks with what its dtype holds, and the reference's would overflow.
        self._free = set(filter(_holds_a_fill, comparison.errors))

    def in_its_own_precision(self) -> tuple[Errors, float]:
        """The errors of the places that are no faults, and the largest angle that 16 bits spoil."""
        comparison, dtype = self._comparison, self._dtype
        patched = (match for match in comparison.errors if match not in self._free)
        sound = [match for match in patched if comparison.kind(match) != "fault"]
        spec = self._trials.spec(f"in its own {dtype}", upcast_from=None, round_inputs=dtype)
        with self._side.models[0].watching_angles() as angles:
            errors = self._trials.replay(comparison, spec, sound, free=self._free, side=self._side)
        return errors, angles.largest if angles else 0.0

    def losses(self, errors: Errors) -> dict[Match, float]:
        """For each error that is over a few roundings: how many times the least possible it is."""
        suspects = [match for match in errors if self._is_over_rounding(errors[match])]
        if not suspects:
            return {}
        losses = {}
        for match, least in self._on_rounded_inputs(suspects).items():
            by_link = zip(errors[match], least)
            losses[match] = max(error / (noise | self._one_rounding) for error, noise in by_link)
        return losses

    def _is_over_rounding(self, errors: tuple[RelativeError, ...]) -> bool:
        return max(error / self._one_rounding for error in errors) > FLOAT64.factor

    def _on_rounded_inputs(self, matches: list[Match]) -> Errors:
        """What rounding a segment's inputs and small angles does to it, no kernel can avoid."""
        comparison, dtype = self._comparison, self._dtype

        def rounded(match: Match, cand: Array) -> Tensor:
            return Tensor.of(match.patch(cand, comparison.masks), dtype)

        spec = self._trials.spec(f"on inputs that are rounded to {dtype}")
        with self._side.models[0].watching_angles(dtype):
            return self._trials.replay(
                comparison, spec, matches, free=self._free, patch=rounded, side=self._side
            )


def _holds_a_fill(match: Match) -> bool:
    return any(link.ref().min() <= -MASK_FILL for link in match.links)
