"""Finds the suspects: places whose error, padding aside, is over their rounding noise."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...core.matches import Match, largest, wholly_patched
from ...core.relative_error import RelativeError
from ...core.tensors import HALF, Array, Tensor, roundoff
from ...core.thresholds import FELT_IN_HALF, FOLDED_SHARE, NOTICEABLE, ceiling
from ...limits.ladder import FLOAT64, ONE_ULP, OWN_WEIGHTS_ONCE, Rung
from ...limits.noise_floor import NoiseByPlace, larger_of, on_rung
from ...limits.precision import is_lossy
from ...limits.reruns import FOR_NOISE
from ...sides.runs import RunSpec
from ..comparison import Comparison, MatchVerdict, Rematch, Ruling
from ..trials import Patch, Trials
from .equivalent import may_be_deliberate


def padding(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Once something differs, one backward pass finds the rows that no output depends on."""
    is_noticeable = any(largest(errors) > NOTICEABLE for errors in comparison.errors.values())
    if (comparison.faults or is_noticeable) and comparison.hints.differentiable is None:
        masks = trials.reference.padding()
        why = "there is no backward pass" if masks is None else f"{len(masks)} tensors have some"
        yield Rematch(why, masks=masks, differentiable=masks is not None)


def local_noise(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """The noise that each segment adds to exact inputs. Most agree too closely to need it."""
    errors = comparison.errors
    suspects = [match for match in errors if comparison.noise.suspects(match, errors[match])]
    if not suspects:
        return
    patched = wholly_patched(errors, comparison.calls)
    noise = trials.noise(comparison, _needing_noise(suspects, comparison), patched)
    noise = replace(noise, measured=_believed(noise.measured, trials))

    suspects = [match for match in suspects if noise.suspects(match, errors[match])]
    of_candidate = _believed(_left_in_candidate(suspects, comparison, trials), trials)
    noise = replace(noise, measured=larger_of(noise.measured, of_candidate))
    yield noise
    for match in suspects:
        if noise.suspects(match, errors[match]):
            ratio = noise.ratio(match, errors[match])
            yield MatchVerdict(match, "fault", f"its error is {ratio:,.0f} times its noise")


def _needing_noise(suspects: list[Match], comparison: Comparison) -> set[int]:
    """The indices of the activations that a later rule may hold to their noise."""
    if any(may_be_deliberate(match, comparison) for match in suspects):
        # A trial that leaves a suspect free moves the places after it.
        matches = list(comparison.errors)
    else:
        reordered = [match for match in comparison.errors if match.plain]
        matches = suspects + reordered
    return {link.activation.index for match in matches for link in match.links}


def _believed(noises: NoiseByPlace, trials: Trials) -> NoiseByPlace:
    """Without what is too large for rounding."""
    rough = trials.digits.rough
    believed = {}
    for index, noise in noises.items():
        if noise.whole <= ceiling(rough):
            is_of_16_bits = rough in HALF and noise.whole > roundoff(rough) * FELT_IN_HALF
            believed[index] = noise * FOLDED_SHARE if is_of_16_bits else noise
    return believed


def _left_in_candidate(
    suspects: list[Match], comparison: Comparison, trials: Trials
) -> NoiseByPlace:
    """The rounding that the candidate has in the search's runs, and the reference's lack."""
    kept = [match for match in suspects if match in comparison.actual]
    responses, regime = _Responses(kept, comparison, trials), trials.regime
    # Once folded, a layer may lose more to rounding than the reference's weights show: 1 + w does.
    if trials.digits.upcast_from:
        in_float32 = responses.to_its_kernels() or responses.to_large_angles()
        return larger_of(in_float32, responses.to_its_own_weights(regime.tables + regime.folded))
    if is_lossy(trials.candidate) and not trials.candidate.quantised:
        to_its_inputs = responses.to_its_inputs(trials.candidate.digits)
        return larger_of(to_its_inputs, responses.to_its_own_weights(regime.folded))
    return {}


class _Responses:
    """How far some tensors of the candidate move when it rounds otherwise."""

    def __init__(self, matches: list[Match], comparison: Comparison, trials: Trials) -> None:
        self._matches, self._comparison, self._trials = matches, comparison, trials

    def to_its_kernels(self) -> NoiseByPlace:
        """Those that refuse float64. That run rounds large angles otherwise too."""
        if not self._trials.candidate.arithmetic.fallback:
            return {}
        return self._measure(FLOAT64, self._trials.spec(FOR_NOISE, dither=True), self._matches)

    def to_large_angles(self) -> NoiseByPlace:
        """They are exact in float64, but the reference may keep its sinusoids in float32."""
        candidate = self._trials.candidate
        if not candidate.arithmetic.has_large_angles:
            return {}
        if is_lossy(candidate) or self._trials.digits.upcast_from in HALF:
            spec = self._trials.spec(FOR_NOISE, dither=True)
        else:  # it is in float32, and was upcast only for a 16-bit reference's sake
            spec = self._trials.spec(FOR_NOISE, upcast_from=None)
        return self._measure(FLOAT64, spec, self._faint("float32"))

    def to_its_own_weights(self, names: tuple[str, ...]) -> NoiseByPlace:
        """Those in 16 bits of which the reference has no copy."""
        if not names:
            return {}
        spec = self._trials.spec(FOR_NOISE, perturb_weights=(names, 0))
        return self._measure(OWN_WEIGHTS_ONCE, spec, self._matches)

    def to_its_inputs(self, dtype: str) -> NoiseByPlace:
        """For a side that cannot be upcast, as an ONNX graph in float16.

        Most segments lose one rounding, but a softmax of large scores makes many of it.
        """
        seeds = itertools.count()

        def one_ulp_away(match: Match, cand: Array) -> Tensor:
            exact = match.patch(cand, self._comparison.masks)
            rounded = Tensor.of(exact, dtype)
            moved = rounded.perturbed(next(seeds)).values()
            # What 16 bits hold exactly, as the ones of a mask, has no rounding.
            is_rounded = (rounded.values() != exact) & np.isfinite(moved)
            return Tensor.of(np.where(is_rounded, moved, exact))

        spec = self._trials.spec(FOR_NOISE)
        return self._measure(ONE_ULP, spec, self._faint(dtype), one_ulp_away)

    def _faint(self, dtype: str) -> list[Match]:
        """A larger error than `dtype` could explain is worth no run."""
        errors = self._comparison.errors
        return [match for match in self._matches if largest(errors[match]) <= ceiling(dtype)]

    def _measure(
        self, rung: Rung, spec: RunSpec, matches: list[Match], patch: Patch | None = None
    ) -> NoiseByPlace:
        comparison = self._comparison
        moved: dict[int, RelativeError] = {}

        def measure(match: Match, cand: Array) -> None:
            for link in match.links:
                index = link.activation.index
                distance = link.between(comparison.actual[match].get(), cand, comparison.masks)
                moved[index] = distance | moved.get(index, distance)

        if matches:
            self._trials.replay(comparison, spec, matches, patch=patch, seen=measure)
        return on_rung(rung, moved)
