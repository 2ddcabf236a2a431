"""Tells a fault from a difference that the candidate makes up for later, as with a folded scale.

`unfelt` clears such differences where the outputs agree. This rule also works beside a real fault:
it leaves each suspect unpatched, and looks at its witness, the next place that depends on it.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...core.matches import Errors, Match, largest
from ...core.thresholds import ABSORBED, RELIEVED
from ..comparison import Comparison, Rematch, Ruling
from ..trials import Trials
from .equivalent import MAX_IN_A_ROW, in_any_call, may_be_deliberate, scrambling


class _Cluster(NamedTuple):
    """Suspects in a row, with no place between them that depends on them."""

    suspects: list[Match]
    witness: Match | None  # the first patched place after them that does


def absorbed(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Leave a suspect unpatched. If the next place to change is no worse for it, it is no fault."""
    suspects = [match for match in comparison.faults if may_be_deliberate(match, comparison)]
    if not suspects:
        return
    errors = _errors_without_patches(suspects, comparison, trials)
    harmless = _with_their_other_calls(_harmless(suspects, errors, comparison, trials), suspects)
    if not harmless:
        return
    unproven = _with_a_blind_witness(harmless, comparison, trials)
    unproven.update(_felt_past_the_witness(harmless, errors, comparison, trials))
    cleared = [match for match in harmless if match not in unproven]
    if cleared:
        yield Rematch("the code after them makes up for these differences", distinct=cleared)


def _harmless(
    suspects: list[Match], errors: Errors, comparison: Comparison, trials: Trials
) -> list[Match]:
    """All were left unpatched in one run. Only if that clears none are they tried one by one."""
    an_output_is_wrong = any(match in comparison.faults for match in comparison.outputs)
    harmless: list[Match] = []
    undecided: list[_Cluster] = []
    for cluster in _clusters(set(suspects), errors, comparison):
        if _is_harmless(cluster, errors, comparison):
            harmless += cluster.suspects
        elif len(cluster.suspects) > 1:
            undecided.append(cluster)  # a real fault among them hides that the others are harmless
        elif cluster.witness is None and an_output_is_wrong:
            undecided.append(cluster)  # this run did not reach that output, and another may
    return harmless or _harmless_alone(undecided, comparison, trials)


def _is_harmless(cluster: _Cluster, errors: Errors, comparison: Comparison) -> bool:
    if cluster.witness:
        least_error = min(largest(comparison.errors[match]) for match in cluster.suspects)
        return _is_unharmed(cluster.witness, least_error, errors, comparison)
    # Nothing depends on them, as far as the outputs could show.
    outputs = comparison.outputs
    return bool(outputs) and all(errors.get(match) == comparison.errors[match] for match in outputs)


def _harmless_alone(
    clusters: list[_Cluster], comparison: Comparison, trials: Trials
) -> list[Match]:
    """Each run tries one suspect of every cluster, until a run clears some.

    That parts a norm's gain, folded into the next layer, from a wrong epsilon beside it.
    """
    for position in range(MAX_IN_A_ROW):
        tried = [
            cluster.suspects[position] for cluster in clusters if position < len(cluster.suspects)
        ]
        if not tried:
            break
        errors = _errors_without_patches(tried, comparison, trials)
        harmless = [match for match in tried if _is_harmless_alone(match, errors, comparison)]
        if harmless:
            return harmless
    return []


def _is_harmless_alone(suspect: Match, errors: Errors, comparison: Comparison) -> bool:
    order = list(comparison.errors)
    later = order[order.index(suspect) + 1 :]
    witness = next((match for match in later if _depends(match, suspect, errors, comparison)), None)
    if witness is None:
        return False
    if _is_unharmed(witness, largest(comparison.errors[suspect]), errors, comparison):
        return True
    # The witness may have a fault of its own. If the patch made that far worse, it did the harm.
    is_relieved = largest(errors[witness]) * RELIEVED < largest(comparison.errors[witness])
    return is_relieved and witness in comparison.faults


def _with_their_other_calls(harmless: list[Match], suspects: list[Match]) -> list[Match]:
    """In a loop, what holds for most of a module's calls holds for the rest."""
    tried, passed = Counter(map(in_any_call, suspects)), Counter(map(in_any_call, harmless))
    mostly_harmless = {tap for tap in tried if 2 * passed[tap] > tried[tap]}
    return [
        match for match in suspects if match in harmless or in_any_call(match) in mostly_harmless
    ]


def _with_a_blind_witness(
    harmless: list[Match], comparison: Comparison, trials: Trials
) -> set[Match]:
    """Those whose witness would pass any error of their size, as behind a layer scale of 1e-6."""
    scrambled = {match for match in harmless if match in comparison.actual}
    spec = trials.spec("with some suspects scrambled")
    errors = trials.replay(comparison, spec, patch=scrambling(comparison, scrambled))
    unproven = set()
    for suspects, witness in _clusters(scrambled, errors, comparison):
        if witness and not comparison.noise.suspects(witness, errors[witness]):
            unproven.update(suspects)
    return unproven


def _felt_past_the_witness(
    harmless: list[Match], errors: Errors, comparison: Comparison, trials: Trials
) -> list[Match]:
    """A block's first norm undoes a scale of its input, but the residual takes it around that.

    `errors` are those with no suspect patched. The clusters before the first place that this harms
    are tried alone, the nearest first, since a real fault among the suspects may have done it.
    """
    order = list(comparison.errors)
    clusters = _clusters(set(harmless), errors, comparison)
    first_harmed = next(_harmed_by(harmless, errors, comparison), None)
    if first_harmed is None:
        return []
    earlier = set(order[: order.index(first_harmed)])
    before = [cluster.suspects for cluster in clusters if cluster.suspects[-1] in earlier]
    spec = trials.spec("with a few suspects left unpatched")
    for suspects in before[::-1][:MAX_IN_A_ROW]:
        alone = trials.replay(comparison, spec, [first_harmed], free=set(suspects))
        if any(_harmed_by(suspects, alone, comparison)):
            return suspects
    return []


def _harmed_by(suspects: list[Match], errors: Errors, comparison: Comparison) -> Iterator[Match]:
    """The places that were sound with the patches, and now keep much of these suspects' error."""
    least_error = min(largest(comparison.errors[match]) for match in suspects)
    for match, error in errors.items():
        is_large = largest(error) * ABSORBED >= least_error
        if comparison.kind(match) == "ok" and is_large and comparison.noise.suspects(match, error):
            yield match


def _errors_without_patches(
    suspects: list[Match], comparison: Comparison, trials: Trials
) -> Errors:
    spec = trials.spec("with some suspects left unpatched")
    return trials.replay(comparison, spec, free=set(suspects))


def _clusters(
    suspects: Collection[Match], errors: Errors, comparison: Comparison
) -> list[_Cluster]:
    """`errors` are those of a run in which the suspects did not get the reference's values."""
    clusters = []
    in_a_row: list[Match] = []
    for match in comparison.errors:
        if match in suspects:
            in_a_row.append(match)
        elif in_a_row and _depends(match, in_a_row[-1], errors, comparison):
            clusters.append(_Cluster(in_a_row, match))
            in_a_row = []
    if in_a_row:
        clusters.append(_Cluster(in_a_row, None))
    return clusters


def _depends(match: Match, suspect: Match, errors: Errors, comparison: Comparison) -> bool:
    if match not in errors:
        return False
    # A later tensor that has the suspect's activation is the true counterpart of that.
    return match.links == suspect.links or errors[match] != comparison.errors[match]


def _is_unharmed(witness: Match, cause: float, errors: Errors, comparison: Comparison) -> bool:
    """Whether an error the size of `cause` is all but gone at its witness."""
    is_absorbed = largest(errors[witness]) * ABSORBED < cause
    return is_absorbed and not comparison.noise.suspects(witness, errors[witness])
