"""Where nothing can be patched, finds the one place at which the error jumps over the noise."""

from __future__ import annotations

from collections.abc import Iterator

from ...backends.protocol import Capability
from ...core.matches import largest
from ...core.taps import END
from ...core.thresholds import CLEARLY_NEARER, FACTOR, PERTURBED_FACTOR, RELATED, ULP_FACTOR
from ..comparison import Comparison, Ruling, Verdict
from ..trials import Trials

# Of the suspects that come before a tensor that agrees, so many at each end are tried with a run.
MAX_TRIED = 8


def built_up_noise(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    if any(found.ratio(match) > ULP_FACTOR for match in found.errors):
        yield trials.noise(found, {m.activation.index for m in found.errors}, set())


def first_jump(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """One that differs is only another quantity, if the next that depends on it agrees."""
    rerun = Capability.RERUN in trials.reference.side.can & trials.candidate.can
    # The noise of a side that cannot be rerun is not known, and may be far over the other's.
    factor = ULP_FACTOR if trials.digits.coarse else FACTOR if rerun else PERTURBED_FACTOR
    order = [*found.errors]
    ends = {match for match in order if match.tap.edge == END}
    over = [
        m for m in order if (not trials.outputs.agree if m in ends else found.ratio(m) > factor)
    ]
    sound = set(order).difference(over)
    last_sound = max((index for index, match in enumerate(order) if match in sound), default=0)
    early = [match for match in order[:last_sound] if match not in sound]
    suspects = {match for match in over if largest(found.errors[match]) <= trials.close}
    suspects.update(over[len(early) :])
    # Outputs that agree to float32's noise leave no room for a large fault. Under 16 bits they do.
    doubted = [] if trials.outputs.agree and not trials.digits.coarse else early
    for match in dict.fromkeys([*doubted[:MAX_TRIED], *doubted[-MAX_TRIED:]]):
        reached = trials.dependents(found, match)
        related = (m for m in order if m in ends or largest(found.errors[m]) < RELATED)
        if next((m not in sound for m in related if m in reached and m is not match), False):
            suspects.add(match)
            break
    first = next((index for index, match in enumerate(order) if match in suspects), len(order))
    # The error may have jumped a little earlier, and only then grown over the limit.
    least = max(FACTOR, found.ratio(order[first]) / CLEARLY_NEARER) if suspects else 0
    while (
        suspects and first and order[first - 1] in sound and found.ratio(order[first - 1]) > least
    ):
        first -= 1
    for index, match in enumerate(order):
        if index == first:
            yield Verdict(match, "fault", f"its error is {found.ratio(match):,.0f} times its noise")
        elif match not in sound and index > first and largest(found.errors[match]) < RELATED:
            yield Verdict(match, "inherited", "it comes after the first fault")
        elif match not in sound:
            yield Verdict(match, "unrelated", "it is not shown to be the same quantity")
