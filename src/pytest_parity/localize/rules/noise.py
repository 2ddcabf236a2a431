"""Finds the suspects: places whose error, padding aside, is over their rounding noise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...core.matches import Match, largest, wholly_patched
from ...core.relative_error import RelativeError
from ...core.tensors import HALF, Array, roundoff
from ...core.thresholds import FELT_IN_HALF, FOLDED_SHARE, NOTICEABLE, ceiling
from ...limits.ladder import FLOAT64, OWN_WEIGHTS_ONCE
from ...limits.noise_floor import NoiseByPlace, larger_of, on_rung
from ...limits.reruns import FOR_NOISE
from ...sides.runs import RunSpec
from ..comparison import Comparison, Rematch, Ruling, Verdict
from ..trials import Trials
from .equivalent import may_be_deliberate


def padding(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Once something differs, one backward pass finds the rows that no output depends on."""
    differs = found.faults or any(largest(each) > NOTICEABLE for each in found.errors.values())
    if differs and found.hints.differentiable is None:
        masks = trials.reference.padding()
        why = "there is no backward pass" if masks is None else f"{len(masks)} tensors have some"
        yield Rematch(why, masks=masks, differentiable=masks is not None)


def local_noise(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """The noise that each segment adds to exact inputs. Most agree too closely to need it."""
    errors = comparison.errors
    suspects = [match for match in errors if comparison.noise.suspects(match, errors[match])]
    if not suspects:
        return
    noise = trials.noise(comparison, _needing_noise(suspects, comparison), wholly_patched(errors))
    noise = replace(noise, measured=_believed(noise.measured, trials))

    suspects = [match for match in suspects if noise.suspects(match, errors[match])]
    of_candidate = _believed(_left_in_candidate(suspects, comparison, trials), trials)
    noise = replace(noise, measured=larger_of(noise.measured, of_candidate))
    yield noise
    for match in suspects:
        if noise.suspects(match, errors[match]):
            ratio = noise.ratio(match, errors[match])
            yield Verdict(match, "fault", f"its error is {ratio:,.0f} times its noise")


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
    """What a 16-bit candidate still rounds in float64: its tables, and kernels that fall back."""
    kept = [match for match in suspects if match in comparison.actual]
    if not kept or not trials.digits.upcast_from:
        return {}
    noise: NoiseByPlace = {}
    if trials.candidate.arithmetic.fallback:
        spec = trials.spec(FOR_NOISE, dither=True)
        noise = on_rung(FLOAT64, _moved(kept, spec, comparison, trials))
    if trials.regime.tables:
        spec = trials.spec(FOR_NOISE, perturb_weights=(trials.regime.tables, 0))
        noise = larger_of(noise, on_rung(OWN_WEIGHTS_ONCE, _moved(kept, spec, comparison, trials)))
    return noise


def _moved(
    matches: list[Match], spec: RunSpec, comparison: Comparison, trials: Trials
) -> dict[int, RelativeError]:
    """How far these tensors of the candidate move in another run, by their activations' indices."""
    moved: dict[int, RelativeError] = {}

    def measure(match: Match, cand: Array) -> None:
        for link in match.links:
            index = link.activation.index
            distance = link.between(comparison.actual[match].get(), cand, comparison.masks)
            moved[index] = distance | moved.get(index, distance)

    trials.replay(comparison, spec, matches, seen=measure)
    return moved
