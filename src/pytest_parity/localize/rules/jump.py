"""Where nothing can be patched, finds the one place at which the error jumps over the noise."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from ...backends.protocol import Capability
from ...core.matches import Match, largest
from ...core.names import pattern
from ...core.taps import END
from ...core.thresholds import CLEARLY_NEARER, FACTOR, PERTURBED_FACTOR, RELATED, ULP_FACTOR
from ..comparison import Comparison, Ruling, Verdict
from ..trials import Trials
from ..unpatched import UnpatchedTrials

# Suspects on parallel branches, such as Q, K and V, that are each tried with a run.
MAX_BRANCHES = 8


def built_up_noise(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    if any(found.ratio(match) > ULP_FACTOR for match in found.errors):
        yield trials.noise(found, {m.links[0].activation.index for m in found.errors}, set())


def first_jump(found: Comparison, trials: Trials) -> Iterator[Ruling]:
    """A tensor that differs is only another quantity, if one that depends on it agrees."""
    rerun = Capability.RERUN in trials.reference.side.can & trials.candidate.can
    # The noise of a side that cannot be rerun is not known, and may be far over the other's.
    factor = ULP_FACTOR if trials.digits.coarse else FACTOR if rerun else PERTURBED_FACTOR
    order = [*found.errors]
    ends = {match for match in order if match.tap.edge == END}
    over = [
        m for m in order if (not trials.outputs.agree if m in ends else found.ratio(m) > factor)
    ]
    sound = set(order).difference(over)
    last_sound = max(map(order.index, sound), default=-1)
    early = [match for match in over if order.index(match) < last_sound]
    suspects = {match for match in over if largest(found.errors[match]) <= trials.close}
    for match in [] if trials.outputs.agree else early[::-1][:MAX_BRANCHES]:
        reached = cast(UnpatchedTrials, trials).dependents(found, match)
        if reached is None or reached & sound:
            break
        suspects.update([match] if reached & ends else ())
    # What was another quantity in the layers that agree is so in the next layer too.
    other = set(map(_kind, set(early) - suspects)) - set(map(_kind, sound))
    suspects.update(match for match in over[len(early) :] if _kind(match) not in other)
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


def _kind(match: Match) -> tuple[str, str]:
    return pattern(match.tap.module), pattern(match.links[0].activation.tap.module)
