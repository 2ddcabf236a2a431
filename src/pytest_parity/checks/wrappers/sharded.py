"""A candidate that is sharded over several ranks, as plain sides, with one verdict for all."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from ... import backends
from ...results import Check
from ...sides.side import Side


@dataclass(frozen=True)
class RankViews:
    # The candidate as each rank sees it, for as long as their copies of a tensor differ. Whether
    # they do shows only in a check, so make one on each side before taking the next.
    sides: Iterable[Side]
    members: Sequence[int] = ()  # none, for a candidate that is not sharded

    def worst(self, checks: Sequence[Check]) -> Check:
        worst = min(checks, key=_onset)
        if not self.members:
            return worst
        note = f"the candidate is sharded over {len(self.members)} ranks"
        first = [
            rank for rank, check in zip(self.members, checks) if _onset(check) == _onset(worst)
        ]
        if len(first) < len(checks):
            note += f", and differs first on rank {', '.join(map(str, first))}"
        return replace(worst, notes=(*worst.notes, note))


@contextmanager
def on_every_rank(candidate: Side) -> Iterator[RankViews]:
    shardings = (adapter.sharding(list(candidate.models)) for adapter in backends.active())
    sharding = next(filter(None, shardings), None)
    if sharding is None:
        yield RankViews([candidate])
        return
    with closing(sharding.views(candidate.function)) as views:
        sides = (
            Side.of(candidate.label, function, candidate.inputs, models=models).seeded(
                candidate.seed
            )
            for function, models in views
        )
        yield RankViews(sides, sharding.members)


def _onset(check: Check) -> tuple[bool, float]:
    """Sorts failures first, by how early they begin: one rank's error soon reaches the others."""
    faults = (index for index, place in enumerate(check.places) if place.verdict == "fault")
    return check.ok, next(faults, math.inf)
