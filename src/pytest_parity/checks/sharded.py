"""Makes a check on a candidate that is sharded over several ranks, with one verdict for all."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from dataclasses import replace

from ..frameworks.local import LocalModel
from ..models.sides import Side
from ..results import Check


def on_every_rank(candidate: Side, check: Callable[[Side], Check]) -> Check:
    """Where the ranks' copies of a tensor differ, the check is made as each rank sees them."""
    models = [m for m in candidate.models if isinstance(m, LocalModel) and m.framework == "torch"]
    if "torch.distributed.tensor" not in sys.modules or not models:
        return check(candidate)
    from ..frameworks.torch.sharding import ShardedModel, Viewpoint, ranks_of

    ranks = ranks_of([model.model for model in models])
    if ranks is None:
        return check(candidate)
    checks = []
    try:
        for position in range(len(ranks.members)):
            view = Viewpoint(ranks, position)
            seen = [ShardedModel(m, view) if m in models else m for m in candidate.models]
            side = Side(
                candidate.label, view.calling(candidate.function), candidate.inputs, models=seen
            )
            checks.append(check(side))
            if not view.parted:
                break
    finally:
        ranks.exchange("the end of the check")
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
