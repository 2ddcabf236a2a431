"""Makes a check on a candidate that is sharded over several ranks, with one verdict for all."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace

from .. import backends
from ..results import Check
from ..sides.side import Side


def on_every_rank(candidate: Side, check: Callable[[Side], Check]) -> Check:
    """Where the ranks' copies of a tensor differ, the check is made as each rank sees them."""
    ranks = next(
        filter(None, (each.sharding([*candidate.models]) for each in backends.active())), None
    )
    if ranks is None:
        return check(candidate)
    with closing(ranks.views(candidate.function)) as views:
        checks = [
            check(
                Side.of(candidate.label, function, candidate.inputs, models=models).seeded(
                    candidate.seed
                )
            )
            for function, models in views
        ]
    worst = min(checks, key=_onset)
    note = f"the candidate is sharded over {len(ranks.members)} ranks"
    alike = [str(r) for r, each in zip(ranks.members, checks) if _onset(each) == _onset(worst)]
    if len(alike) < len(checks):
        note += f", and differs first on rank {', '.join(alike)}"
    return replace(worst, notes=(*worst.notes, note))


def _onset(check: Check) -> tuple[bool, float]:
    """Sorts failures first, by how early they begin: one rank's error soon reaches the others."""
    faults = (index for index, place in enumerate(check.places) if place.verdict == "fault")
    return check.ok, next(faults, math.inf)
