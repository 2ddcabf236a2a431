"""Finds the suspects: places whose error, padding aside, is over their rounding noise."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...core.matches import Match, largest, wholly_patched
from ...core.relative_error import RelativeError
from ...core.tensors import HALF, Array, roundoff
from ...core.thresholds import FACTOR, FOLDED_SHARE, NOTICEABLE, ULP_SHARE, ceiling
from ..comparison import Comparison, Rematch, Ruling, Verdict
from ..reference import Noise
from ..trials import Trials
from .equivalent import may_be_deliberate


def padding(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Once something differs, one backward pass finds the rows that no output depends on."""
    differs = found.faults or any(largest(each) > NOTICEABLE for each in found.errors.values())
    if differs and found.hints.differentiable is None:
        masks = trials.reference.padding()
        why = "there is no backward pass" if masks is None else f"{len(masks)} tensors have some"
        yield Rematch(why, masks=masks, differentiable=masks is not None)


def local_noise(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """The noise that each segment adds to exact inputs. Most agree too closely to need it."""
    suspects = [match for match in found.errors if found.ratio(match) > FACTOR]
    if not suspects:
        return
    # A trial that leaves a suspect free moves the places after it, so they need their noise.
    wanted: Iterable[Match] = found.errors
    if not any(may_be_deliberate(match, found) for match in suspects):
        wanted = [*suspects, *(match for match in found.errors if match.plain)]
    indices = {link.activation.index for match in wanted for link in match.links}
    noise = trials.noise(found, indices, wholly_patched(found.errors))
    noise = replace(noise, measured=_believed(noise.measured, trials))
    if trials.digits.upcast_from:
        kept = [m for m in suspects if m in found.actual and noise.suspects(m, found.errors[m])]
        own = _believed(_kept_rounding(found, trials, kept), trials) if kept else {}
        more = {index: each | noise.measured.get(index, each) for index, each in own.items()}
        noise = replace(noise, measured=noise.measured | more)
    yield noise
    for match in suspects:
        if (ratio := noise.ratio(match, found.errors[match])) > FACTOR:
            yield Verdict(match, "fault", f"its error is {ratio:,.0f} times its noise")


def _believed(noises: Noise, trials: Trials) -> Noise:
    rough = trials.digits.rough

    def adjusted(noise: RelativeError) -> RelativeError:
        in_half = rough in HALF and noise.whole > roundoff(rough) / 16
        return noise * FOLDED_SHARE if in_half else noise

    return {i: adjusted(n) for i, n in noises.items() if n.whole <= ceiling(rough)}


def _kept_rounding(found: Comparison, trials: Trials, matches: list[Match]) -> Noise:
    """What a 16-bit candidate still rounds in float64: its tables, and kernels that fall back."""
    noises: Noise = {}

    def measure(share: float, **how: object) -> None:
        def seen(match: Match, cand: Array) -> None:
            for link in match.links:
                noise = link.between(found.actual[match].get(), cand, found.masks) * share
                noises[link.activation.index] = noises.get(link.activation.index, noise) | noise

        trials.replay(found, trials.spec("to measure its noise", **how), matches, seen=seen)

    if trials.candidate.arithmetic.fallback:
        measure(1.0, dither=True)
    if trials.regime.tables:
        measure(ULP_SHARE, perturb_weights=(trials.regime.tables, 0))
    return noises
