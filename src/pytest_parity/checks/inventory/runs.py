"""What the runs of a pair have reached, and what its code vouches for where they have not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from ...core.settings import Length, thresholds
from ...inputs.fields import IDS, Given
from ...phrases import listed
from ...results import Check
from ...verdict.gaps import Gap, GapKind
from ..pair import Pair

# Where both sides run the same code on the same weights and settings, no run is needed for these.
_OF_CODE = (GapKind.UNREACHED, GapKind.LENGTH, GapKind.DECODING, GapKind.MEMORY, GapKind.BRANCH)


@dataclass(frozen=True)
class Runs:
    pair: Pair
    search: Check  # on the first input
    later: tuple[Check, ...] = ()  # the probing and the decoding, if they were done
    also_made: tuple[str, ...] = ()  # optional inputs, for which there is a run or a gap already

    def then(self, check: Check) -> Runs:
        return replace(self, later=(*self.later, check))

    def with_gaps(self, *gaps: Gap) -> Runs:
        """What no run has judged is said under the search."""
        unjudged = *self.search._unjudged, *gaps
        return replace(self, search=replace(self.search, _unjudged=unjudged))

    @property
    def was_probed(self) -> bool:
        return any(check.tried for check in self.later)

    @property
    def differ(self) -> bool:
        """The runs then ended early, so what they did not reach is beside the point."""
        return any(check.differs for check in (self.search, *self.later))

    @cached_property
    def longest(self) -> int:
        """In tokens, or 0 for models that take none."""
        axes = Given.of(self.pair.runners()[0].inputs).axes
        given = [axis.size for axis in axes if axis.main.role in IDS]
        return max([0, *given, *(check._longest for check in self.later)])

    @cached_property
    def same_code(self) -> bool:
        reference, candidate = self.pair.sides
        return self.pair.has_one_program and reference.code.is_same(candidate.code)

    def vouched(self, gaps: Iterable[Gap]) -> Iterator[Gap]:
        """With one note in the place of the gaps that equal code closes."""
        closed = []
        for gap in gaps:
            if gap.kind in _OF_CODE and self.same_code:
                closed.append(gap.subject or gap.kind.value)
            else:
                yield gap
        if closed:
            yield Gap(GapKind.SAME_CODE, facts=(listed(list(dict.fromkeys(closed))),))


def unpassed_lengths(runs: Runs) -> Iterator[Gap]:
    if not runs.longest:
        return
    limits = [side.interface.longest for side in runs.pair.sides if side.interface.longest]
    lengths: dict[int, Length] = {}
    for side, runner in zip(runs.pair.sides, runs.pair.runners()):
        for length in thresholds(side.interface.settings, runner.models[0].layers()):
            lengths.setdefault(length.value, length)
    for length in lengths.values():
        is_unreachable = length.window and bool(limits) and length.value >= max(limits)
        if length.value >= runs.longest and not is_unreachable:
            yield Gap(GapKind.LENGTH, length.name, facts=(f"{length.value:,}",))


def untaken_ways(runs: Runs) -> Iterator[Gap]:
    """A graph's branches, and a cache that nothing fills."""
    for side in runs.pair.sides:
        branch = Gap(GapKind.BRANCH, side=side.label)
        yield from (replace(branch, subject=name) for name in side.shipment.branches)
        if unfed := list(side.shipment.unfed_cache):
            yield Gap(GapKind.CACHE, side=side.label, facts=(listed(unfed, 2),))
