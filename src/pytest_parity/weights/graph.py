"""Which unit of a model comes after which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from ..backends.layout import Unit

NORMS = ("norm", "batch-norm")


class Graph:
    """A unit is missing from `feeders` where the model's code did not show its place."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.feeders: dict[Unit, list[Unit]] = {}
        self.consumers: dict[Unit, list[Unit]] = defaultdict(list)
        self._bits = {unit: 1 << index for index, unit in enumerate(units)}
        by_layer = defaultdict(list)
        for unit in units:
            by_layer[unit.layer.path].append(unit)
        for unit in units:
            if unit.layer.fed_by is not None:
                inner = [u for u in by_layer[unit.layer.path] if u.stage == unit.stage - 1]
                outer = (u for path in unit.layer.fed_by for u in _last(by_layer.get(path, [])))
                self.feeders[unit] = inner if unit.stage else list(outer)
                for feeder in self.feeders[unit]:
                    self.consumers[feeder].append(unit)
        self._above = self._ancestors()
        # Without the code, a norm is taken to follow the layer that is declared just before it.
        self._declared = {
            unit: [before]
            for before, unit in pairwise(units)
            if unit.kind in NORMS and before.kind not in NORMS
        }

    def _ancestors(self) -> dict[Unit, int]:
        above = dict.fromkeys(self.feeders, 0)
        changed = True
        while changed:
            changed = False
            for unit, feeders in self.feeders.items():
                bits = above[unit]
                for feeder in feeders:
                    bits |= self._bits[feeder] | above.get(feeder, 0)
                changed |= bits != above[unit]
                above[unit] = bits
        return above

    def knows(self, units: Sequence[Unit]) -> bool:
        return all(unit in self.feeders for unit in units)

    def fed_by(self, unit: Unit) -> list[Unit] | None:
        return self.feeders.get(unit, self._declared.get(unit))

    def depths(self, units: Sequence[Unit]) -> list[int]:
        """For each of `units`, how many of the others come before it."""
        among = sum(self._bits[unit] for unit in units)
        return [(self._above.get(unit, 0) & among).bit_count() for unit in units]

    def side_by_side(self, units: Sequence[Unit]) -> bool:
        """Whether some of them are known to lie on parallel branches."""
        depths = self.depths([unit for unit in units if unit in self.feeders])
        return len(set(depths)) < len(depths)


def _last(units: list[Unit]) -> list[Unit]:
    return [unit for unit in units if unit.stage == max(other.stage for other in units)]
