"""A candidate that is sharded over several ranks, as plain sides, with one verdict for all."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any

from ... import backends
from ...backends.protocol import Model
from ...results import Check
from ...sides.side import Side


@dataclass(frozen=True)
class RankViews:
    # The candidate as each rank sees it. This is lazy: it goes on to the next rank only if the
    # ranks' copies of some tensor have differed. So finish the check on one before taking the next.
    sides: Iterable[Side]
    members: Sequence[int] = ()  # the ranks' numbers; empty if the candidate is not sharded

    def worst(self, checks: Sequence[Check]) -> Check:
        """The check that fails earliest. There is one for each of `sides`, in that order."""
        worst = min(checks, key=_onset)
        if not self.members:
            return worst
        note = f"the candidate is sharded over {len(self.members)} ranks"
        earliest_ranks = [
            rank for rank, check in zip(self.members, checks) if _onset(check) == _onset(worst)
        ]
        if len(earliest_ranks) < len(checks):
            note += f", and differs first on rank {', '.join(map(str, earliest_ranks))}"
        return replace(worst, notes=(*worst.notes, note))


@contextmanager
def on_every_rank(candidate: Side) -> Iterator[RankViews]:
    shardings = (adapter.sharding(list(candidate.models)) for adapter in backends.active())
    sharding = next(filter(None, shardings), None)
    if sharding is None:
        yield RankViews([candidate])
        return

    def side_of(function: Callable[..., Any], models: Sequence[Model]) -> Side:
        side = Side.of(candidate.label, function, candidate.inputs, models=models)
        return side.seeded(candidate.seed)

    with closing(sharding.views(candidate.function)) as views:
        sides = (side_of(function, models) for function, models in views)
        yield RankViews(sides, sharding.members)


def _onset(check: Check) -> tuple[bool, float]:
    """Sorts failures first, by how early they begin: one rank's error soon reaches the others."""
    faults = (index for index, place in enumerate(check.places) if place.verdict == "fault")
    return check.ok, next(faults, math.inf)
