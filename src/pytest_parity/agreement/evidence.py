"""What the values of two whole runs say about the first fault."""

from __future__ import annotations

import statistics
from dataclasses import dataclass
from functools import cached_property

from ..core.thresholds import BESIDE_PADDING, NO_DRIFT, REPRODUCED
from .runs import Lookup, Parting, Sketch


@dataclass(frozen=True)
class Evidence:
    ref: Lookup
    cand: Lookup
    has_padding: bool  # so some values may rightly differ

    @classmethod
    def of(cls, ref: Sketch, cand: Sketch, tolerance: float, has_padding: bool) -> Evidence:
        ref_pool, cand_pool = ref.pool(tolerance), cand.pool(tolerance)
        return cls(Lookup(ref, cand_pool), Lookup(cand, ref_pool), has_padding)

    @cached_property
    def earliest(self) -> Parting | None:
        """Where any of the candidate's values first differ, even if only those of its padding."""
        return self.cand.parting(REPRODUCED)

    @cached_property
    def parting(self) -> Parting | None:
        """Where the candidate goes wrong. None if its values do not show that."""
        parting = self.earliest
        if parting and self.has_padding and self._may_be_padding(parting):
            parting = self.cand.parting(BESIDE_PADDING) or parting
        return parting if parting and not self._has_drifted(parting) else None

    def _may_be_padding(self, parting: Parting) -> bool:
        return self.cand.is_reproduced(parting.landmark, BESIDE_PADDING)

    def _has_drifted(self, parting: Parting) -> bool:
        """An error that grows slowly, as rounding does, may cross the tolerance anywhere."""
        distances = [found.distance for found in map(self.cand.found, parting.agreed) if found]
        return bool(distances) and statistics.median(distances) > NO_DRIFT

    @cached_property
    def last_shared(self) -> list[int]:
        """For each of the last results that agree: the first step of the reference to hold it."""
        agreed = self.parting.agreed if self.parting else []
        return sorted(min(found.steps) for found in map(self.cand.found, agreed) if found)

    @cached_property
    def ref_parting(self) -> Parting | None:
        """The same point in the reference. One that is earlier only shows its own padding."""
        latest = max(self.last_shared, default=-1)
        for share in (REPRODUCED, BESIDE_PADDING):
            parting = self.ref.parting(share)
            is_padding = (
                parting is not None
                and self.has_padding
                and self.ref.is_reproduced(parting.landmark, BESIDE_PADDING)
            )
            if parting and parting.landmark > latest and not is_padding:
                return parting
        return None

    @cached_property
    def outgrown(self) -> set[int]:
        """The candidate's steps from which it goes on to compute a result that agrees."""
        sketch = self.cand.sketch
        _, agreed = self.cand.walk_back(len(sketch.steps) - 1, REPRODUCED)
        computing = filter(sketch.computes, sketch.ancestry(agreed))
        sound = [index for index in computing if self.cand.is_reproduced(index, REPRODUCED)]
        return sketch.ancestry(source for index in sound for source in sketch.inputs[index])


def wrong_steps(side: Lookup, parting: Parting) -> list[int]:
    """Those that compute on the data after the last agreement, up to the landmark."""
    sketch = side.sketch
    computing = (index for index in parting.unexplained if sketch.computes(index))
    return [index for index in computing if index in sketch.data] or [parting.landmark]
