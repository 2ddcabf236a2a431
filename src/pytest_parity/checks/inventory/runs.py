"""What the runs of a pair have not reached, and what its code vouches for there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from ...core.modules import ancestors
from ...core.names import with_n_for_numbers
from ...core.settings import Length, thresholds
from ...phrases import listed
from ...sides.recordings.scopes import Unavailable
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.examination import Examination
from ..examining.pair import Pair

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
    pair = examination.pair
    limits = [model.interface.longest for model in pair.models if model.interface.longest]
    lengths: dict[int, Length] = {}
    for model, side in zip(pair.models, pair.sides):
        for length in thresholds(model.interface.settings, side.models[0].layers()):
            lengths.setdefault(length.value, length)
    for length in lengths.values():
        is_unreachable = length.window and bool(limits) and length.value >= max(limits)
        if length.value >= examination.longest and not is_unreachable:
            yield Gap(GapKind.LENGTH, length.name, facts=(f"{length.value:,}",))


def untaken_ways(pair: Pair) -> Iterator[Gap]:
    """A graph's branches, and a cache that nothing fills."""
    for model in pair.models:
        for name in model.shipment.branches:
            yield Gap(GapKind.BRANCH, name, model.label)
        if unfed := list(model.shipment.unfed_cache):
            yield Gap(GapKind.CACHE, side=model.label, facts=(listed(unfed, 2),))
