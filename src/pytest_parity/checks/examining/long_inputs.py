"""The step of `parity check` that judges windows, ropes and tables past every real input."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ...core.settings import Length, unequal
from ...core.store import BUDGET_VARIABLE, budget_bytes
from ...errors import UsageError
from ...results import Check
from ...sides.recordings.scopes import Unavailable, off_the_record
from ..long_inputs.far_runs import FarRun, judged_at
from ..long_inputs.faults import placed
from ..long_inputs.lengths import StatedLengths, is_a_distance, stated_lengths
from ..long_inputs.ways import Way, cache_costs, ways_in
from .examination import Examination


@dataclass
class _Progress:
    """What the ways so far have shown."""

    pending: list[Length]  # the settings that are still to be judged
    obstacles: dict[Length, str] = field(default_factory=dict)  # why one could not be
    notes: list[str] = field(default_factory=list)


def with_long_inputs(examination: Examination) -> Examination:
    if not (examination.request.budget and examination.longest):
        return examination
    # An older recording has nothing for this step. Each length that it names then stays a gap.
    with off_the_record(), suppress(Unavailable):
        return _examined(examination)
    return examination


def _examined(examination: Examination) -> Examination:
    stated, costs = stated_lengths(examination), cache_costs(examination)
    ways = list(ways_in(examination, stated, costs))
    examination.archive.rehearse(lambda: _keep_all(examination, ways, stated))
    if examination.differs or _is_vouched_for(examination):
        return examination
    progress = _Progress(list(stated.unpassed))
    for way in ways:
        fault = _first_fault(examination, way, stated, progress)
        if fault is not None:
            return examination.with_check(fault)
    if progress.notes:
        examination = examination.with_note(f"also tried: {', and '.join(progress.notes)}")
    unjudged = {
        named: progress.obstacles.get(named) or _why_no_way(named, costs)
        for named in progress.pending
    }
    return replace(examination, unjudged_lengths=unjudged)


def _is_vouched_for(examination: Examination) -> bool:
    """Every field counts here. Even a `dtype` may round the angles of far positions."""
    ref, cand = (model.interface.settings for model in examination.pair.models)
    return examination.same_code and not unequal(ref, cand)


def _why_no_way(named: Length, costs: dict[str, int | None]) -> str:
    closed = [label for label, cost in costs.items() if cost is None]
    if not closed or (named.window and not is_a_distance(named)):
        return ""
    return f"the {closed[0]} has no cache that could be filled in the place of one"


def _planned(way: Way, settings: list[Length]) -> list[int]:
    lengths = set(way.unnamed_lengths())
    for named in settings:
        lengths.update(way.lengths_to_pass(named))
    affordable = (length for length in lengths if way.bytes_for(length) <= budget_bytes())
    return sorted(length for length in affordable if length > way.shortest)


def _keep_all(examination: Examination, ways: list[Way], stated: StatedLengths) -> None:
    for way in ways:
        if lengths := _planned(way, stated.unpassed):
            for length in (way.shortest, *lengths):
                with suppress(UsageError):
                    FarRun(examination, way, length, is_kept=True).keep()


def _first_fault(
    examination: Examination, way: Way, stated: StatedLengths, progress: _Progress
) -> Check | None:
    """If there is none, it adds to the progress what this way has judged."""
    agreed: list[int] = []
    for length in _planned(way, progress.pending):
        judged = judged_at(examination, way, length)
        if judged is None:
            continue
        run, check = judged
        if not check.differs:
            agreed.append(length)
        elif _is_sound(examination, way):
            return placed(
                examination, way, stated.unpassed, max([way.shortest, *agreed]), run, check
            )
        else:
            agreed = []
            break
    _account_for(way, agreed, progress)
    return None


def _is_sound(examination: Examination, way: Way) -> bool:
    """Whether the way agrees where real inputs did. One side's ALiBi may count only real tokens."""
    judged = judged_at(examination, way, way.shortest)
    return judged is not None and not judged[1].differs


def _account_for(way: Way, agreed: list[int], progress: _Progress) -> None:
    if agreed:
        progress.notes.append(way.described(agreed[-1]))
    for named in list(progress.pending):
        needed = [length for length in way.lengths_to_pass(named) if length > way.shortest]
        if not needed:
            continue
        if set(needed) <= set(agreed):
            progress.pending.remove(named)
        elif (size := way.bytes_for(max(needed))) > budget_bytes():
            megabytes = math.ceil(size / (1 << 20))
            progress.obstacles[named] = (
                f"a cache of that length needs {BUDGET_VARIABLE}={megabytes}"
            )
        else:
            progress.obstacles[named] = (
                f"the two could not be compared on {way.described(max(needed))}"
            )
