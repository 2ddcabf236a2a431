"""What the runs of a pair have not reached, and what its code vouches for there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...core.modules import ancestors
from ...core.names import with_n_for_numbers
from ...phrases import listed
from ...sides.recordings.scopes import Unavailable
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.examination import Examination
from ..examining.pair import Pair
from ..long_inputs.lengths import stated_lengths

# Where both sides run the same code on the same weights and settings, no run is needed for these.
_OF_CODE = (GapKind.UNREACHED, GapKind.LENGTH, GapKind.DECODING, GapKind.MEMORY, GapKind.BRANCH)


def vouched(gaps: Iterable[Gap], examination: Examination) -> Iterator[Gap]:
    """With one note in the place of the gaps that equal code closes."""
    closed = []
    for gap in gaps:
        if _is_vouched_for(gap, examination):
            closed.append(gap.subject or gap.kind.value)
        else:
            yield gap
    if closed:
        yield Gap(GapKind.SAME_CODE, facts=(listed(list(dict.fromkeys(closed))),))


def _is_vouched_for(gap: Gap, examination: Examination) -> bool:
    if gap.kind not in _OF_CODE:
        return False
    if examination.same_code:
        return True
    return gap.kind is GapKind.UNREACHED and _calls_no_kernel(gap.subject, examination.pair)


def _calls_no_kernel(part: str, pair: Pair) -> bool:
    """Where only the kernels differ, a part that has no use for them is the same code."""
    try:
        ref, cand = (model.code for model in pair.models)
        if not pair.has_one_program or ref.structure != cand.structure:
            return False
    except Unavailable:
        return False
    if ref.kernel_callers is None or cand.kernel_callers is None:
        return False
    callers = {with_n_for_numbers(path) for path in (*ref.kernel_callers, *cand.kernel_callers)}
    holders = {above for path in callers for above in ancestors(path)}
    return part not in holders and callers.isdisjoint(ancestors(part))


def unpassed_lengths(examination: Examination) -> Iterator[Gap]:
    if not examination.longest:
        return
    unjudged = examination.unjudged_lengths
    if unjudged is None:
        unjudged = dict.fromkeys(stated_lengths(examination).unpassed, "")
    for length, obstacle in unjudged.items():
        why = f", and {obstacle}" if obstacle else ""
        yield Gap(GapKind.LENGTH, length.name, facts=(f"{length.value:,}", why))


def untaken_ways(pair: Pair) -> Iterator[Gap]:
    """A graph's branches, a cache that nothing fills, and graphs that nothing runs."""
    for model in pair.models:
        for name in model.shipment.unknown_graphs:
            yield Gap(GapKind.GRAPH, name, model.label, ("it is not known how the model uses it",))
        for name in model.shipment.branches:
            yield Gap(GapKind.BRANCH, name, model.label)
        if unfed := list(model.shipment.unfed_cache):
            yield Gap(GapKind.CACHE, side=model.label, facts=(listed(unfed, 2),))
