"""Where nothing can be patched, finds the one place at which the error jumps over the noise."""

from __future__ import annotations

from collections.abc import Iterator

from ...backends.protocol import Capability
from ...core.matches import Match, largest
from ...core.taps import END
from ...core.thresholds import CLEARLY_NEARER, RELATED
from ...limits.ladder import EMULATED, FLOAT64, ONE_SIDE_ONLY, Rung
from ..comparison import Comparison, MatchVerdict, Ruling
from ..trials import Trials

# Of the suspects that come before a tensor that agrees, so many at each end are tried with a run.
MAX_TRIED = 8


def built_up_noise(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """It is measured if an error could be over the tightest limit that `first_jump` may set."""
    if any(comparison.ratio(match) > EMULATED.factor for match in comparison.errors):
        indices = {match.activation.index for match in comparison.errors}
        yield trials.noise(comparison, indices, set())


def first_jump(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """One that differs is only another quantity, if the next that depends on it agrees."""
    differing = _over_their_limits(comparison, trials)
    suspects = _without_other_quantities(differing, comparison, trials)
    first = _where_the_error_began(suspects, differing, comparison)
    is_after_it = False
    for match in comparison.errors:
        if match is first:
            is_after_it = True
            ratio = comparison.ratio(match)
            yield MatchVerdict(match, "fault", f"its error is {ratio:,.0f} times its noise")
        elif match in differing and is_after_it and _is_related(match, comparison):
            yield MatchVerdict(match, "inherited", "it comes after the first fault")
        elif match in differing:
            yield MatchVerdict(match, "unrelated", "it is not shown to be the same quantity")


def _rung_of(trials: Trials) -> Rung:
    if trials.digits.coarse:
        return EMULATED
    if Capability.RERUN in trials.reference.side.can & trials.candidate.can:
        return FLOAT64
    return ONE_SIDE_ONLY


def _over_their_limits(comparison: Comparison, trials: Trials) -> set[Match]:
    factor = _rung_of(trials).factor

    def is_over(match: Match) -> bool:
        if match.tap.edge == END:  # the outputs have their verdict already
            return not trials.outputs.agree
        return comparison.ratio(match) > factor

    return set(filter(is_over, comparison.errors))


def _without_other_quantities(
    differing: set[Match], comparison: Comparison, trials: Trials
) -> set[Match]:
    """A tensor that differs before one that agrees may only look like its match."""
    doubtful = _before_the_last_sound(differing, comparison)
    suspects = differing.difference(doubtful)
    suspects.update(
        match for match in doubtful if largest(comparison.errors[match]) <= trials.close
    )
    # Outputs that agree to float32's noise leave no room for a large fault. Under 16 bits they do.
    if trials.outputs.agree and not trials.digits.coarse:
        return suspects
    for match in dict.fromkeys([*doubtful[:MAX_TRIED], *doubtful[-MAX_TRIED:]]):
        if _next_dependent(match, comparison, trials) in differing:
            return suspects | {match}
    return suspects


def _before_the_last_sound(differing: set[Match], comparison: Comparison) -> list[Match]:
    order = list(comparison.errors)
    while order and order[-1] in differing:
        order.pop()
    return [match for match in order if match in differing]


def _next_dependent(match: Match, comparison: Comparison, trials: Trials) -> Match | None:
    """The first that changes with this one, among those known to be their match's quantity."""
    dependents = trials.dependents(comparison, match) - {match}
    for later in comparison.errors:
        if later in dependents and (later.tap.edge == END or _is_related(later, comparison)):
            return later
    return None


def _where_the_error_began(
    suspects: set[Match], differing: set[Match], comparison: Comparison
) -> Match | None:
    """It may have jumped a little before the first suspect, and only then grown over the limit."""
    order = list(comparison.errors)
    position = next((index for index, match in enumerate(order) if match in suspects), None)
    if position is None:
        return None
    first = order[position]
    least = max(FLOAT64.factor, comparison.ratio(first) / CLEARLY_NEARER)
    for earlier in reversed(order[:position]):
        if earlier in differing or comparison.ratio(earlier) <= least:
            break
        first = earlier
    return first


def _is_related(match: Match, comparison: Comparison) -> bool:
    return largest(comparison.errors[match]) < RELATED
