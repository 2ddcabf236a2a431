"""Moves the blame for right values in a wrong order back to where that order began."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from ...core.alignment import alignments
from ...core.matches import Link, Match
from ...core.tensors import Array, Tensor
from ..comparison import Comparison, MatchVerdict, Rematch, Ruling
from ..trials import Patch, Trials

# How many of the latest reorderings are undone for a fault: queries and keys go together.
REORDERINGS = 2


def transposed_axes(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """Tells axes of equal length that were exchanged by mistake from a layout of the port's own.

    The matcher follows such an exchange, and expects it of the tensors after. If it is a mistake,
    such as a square image on its side, the next module is blamed although it is sound.
    """
    first_transposed: dict[Match, Match] = {}  # by the fault just after it
    for earlier, match in pairwise(comparison.errors):
        begins_a_transpose = bool(earlier.plain) and _is_transposed(earlier)
        if begins_a_transpose and _is_transposed(match) and comparison.kind(match) == "fault":
            first_transposed[match] = earlier
    if not first_transposed:
        return
    mistaken = []

    def judge_untransposed(match: Match, cand: Array) -> None:
        plainest = alignments(match.activation.shape, match.shape)[0]
        straight = replace(match, links=(Link(match.activation, plainest),))
        if not comparison.noise.suspects(straight, straight.errors(cand, comparison.masks)):
            mistaken.append(first_transposed[match])

    spec = trials.spec("with a transpose undone")
    patch = _in_the_usual_order(comparison, set(first_transposed.values()))
    trials.replay(comparison, spec, first_transposed, patch=patch, seen=judge_untransposed)
    if mistaken:
        yield Rematch("the next module agrees if these are not transposed", straight=mistaken)


def _is_transposed(match: Match) -> bool:
    """In a way that its shape does not show."""
    order = match.links[0].alignment.order
    return match.activation.shape == match.shape and order != tuple(sorted(order))


def channel_order(comparison: Comparison, trials: Trials) -> Iterator[Ruling]:
    """A fault that goes when earlier channels are put in the reference's order lies there.

    So it is where a layer's rows were permuted, and the columns of the next one were not.
    """
    pending = _reorderings_before_faults(comparison)
    sources = _sources_of_orders(comparison)
    shown_at: dict[Match, Match] = {}  # by the reordering that is at fault
    for count in range(1, REORDERINGS + 1):
        undone = {
            fault: before[-count:] for fault, before in pending.items() if len(before) >= count
        }
        if not undone:
            break
        for fault in _mended_by_undoing(undone, comparison, trials):
            del pending[fault]
            yield MatchVerdict(fault, "ok", "it agrees once earlier channels are put in order")
            for reordering in undone[fault]:
                shown_at.setdefault(sources[reordering], fault)
    for source, fault in shown_at.items():
        yield MatchVerdict(
            source, "fault", "its order of channels breaks what follows", shown_at=fault
        )


def _reorderings_before_faults(comparison: Comparison) -> dict[Match, list[Match]]:
    """For each fault, the last few tensors before it that have an unusual order, if any has."""
    before = {}
    reorderings: list[Match] = []
    for match in comparison.errors:
        if reorderings and comparison.kind(match) == "fault":
            before[match] = reorderings[-REORDERINGS:]
        if match.plain:
            reorderings.append(match)
    return before


def _sources_of_orders(comparison: Comparison) -> dict[Match, Match]:
    """For each tensor with an unusual order, the one in which that order began."""
    reorderings = [match for match in comparison.errors if match.plain]
    sources = {match: match for match in reorderings}
    for earlier, match in pairwise(reorderings):
        if _passes_on(earlier, match, comparison):
            sources[match] = sources[earlier]
    return sources


def _passes_on(earlier: Match, match: Match, comparison: Comparison) -> bool:
    """Whether code with no weights kept an order of channels, as an activation function does."""
    if not any(_columns(earlier)) or _columns(earlier) != _columns(match):
        return False
    module, _, edge, _ = match.first_seen
    return edge == "in" or not comparison.modules.cand.by_path[module].weights


def _columns(match: Match) -> tuple[object, object]:
    alignment = match.links[0].alignment
    return alignment.ref_columns, alignment.cand_columns


def _mended_by_undoing(
    reorderings: dict[Match, list[Match]], comparison: Comparison, trials: Trials
) -> list[Match]:
    """The faults that go in a run in which the reorderings before each are undone."""
    undone = {match for before in reorderings.values() for match in before}
    spec = trials.spec("with channels in the reference's order")
    patch = _in_the_usual_order(comparison, undone)
    errors = trials.replay(comparison, spec, reorderings, patch=patch)
    return [fault for fault in errors if not comparison.noise.suspects(fault, errors[fault])]


def _in_the_usual_order(comparison: Comparison, matches: set[Match]) -> Patch:
    """These get the reference's order of axes and channels."""

    def patch(match: Match, cand: Array) -> Tensor | None:
        if match not in matches:
            return None
        return Tensor.of(match.patch(cand, comparison.masks, match.plain))

    return patch
