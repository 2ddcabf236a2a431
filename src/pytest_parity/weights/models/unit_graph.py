"""Which unit of a model comes after which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from ...backends.layout import Unit

NORMS = ("norm", "batch-norm")


class UnitGraph:
    """A unit is missing from `feeders` where the model's code did not show its place."""

    def __init__(self, units: Sequence[Unit]) -> None:
        self.feeders = _feeders(units)
        self.consumers: dict[Unit, list[Unit]] = defaultdict(list)
        for unit, feeders in self.feeders.items():
            for feeder in feeders:
                self.consumers[feeder].append(unit)
        # A set of units is a number with a bit for each, since a large model has thousands.
        self._bits = {unit: 1 << index for index, unit in enumerate(units)}
        self._upstream = self._all_upstream()
        # Without the code, a norm is taken to follow the layer that is declared just before it.
        self._declared = {
            unit: [before]
            for before, unit in pairwise(units)
            if unit.kind in NORMS and before.kind not in NORMS
        }

    def _all_upstream(self) -> dict[Unit, int]:
        upstream = dict.fromkeys(self.feeders, 0)
        changed = True
        while changed:
            changed = False
            for unit, feeders in self.feeders.items():
                bits = upstream[unit]
                for feeder in feeders:
                    bits |= self._bits[feeder] | upstream.get(feeder, 0)
                if bits != upstream[unit]:
                    upstream[unit] = bits
                    changed = True
        return upstream

    def knows(self, units: Sequence[Unit]) -> bool:
        return all(unit in self.feeders for unit in units)

    def fed_by(self, unit: Unit) -> list[Unit] | None:
        return self.feeders.get(unit, self._declared.get(unit))

    def depths(self, units: Sequence[Unit]) -> list[int]:
        """For each of `units`, how many of the others come before it."""
        among = sum(self._bits[unit] for unit in units)
        return [(self._upstream.get(unit, 0) & among).bit_count() for unit in units]

    def side_by_side(self, units: Sequence[Unit]) -> bool:
        """Whether some of them are known to lie on parallel branches."""
        depths = self.depths([unit for unit in units if unit in self.feeders])
        return len(set(depths)) < len(depths)

    def in_order(self, units: list[Unit]) -> list[Unit]:
        """In the order of the data flow if that is known, or else as they were declared."""
        if not self.knows(units):
            return units
        depths = dict(zip(units, self.depths(units)))
        return sorted(units, key=depths.__getitem__)


def _feeders(units: Sequence[Unit]) -> dict[Unit, list[Unit]]:
    by_layer = defaultdict(list)
    for unit in units:
        by_layer[unit.layer.path].append(unit)
    return {unit: _feeders_of(unit, by_layer) for unit in units if unit.layer.fed_by is not None}


def _feeders_of(unit: Unit, by_layer: Mapping[str, list[Unit]]) -> list[Unit]:
    if unit.stage:
        return _at_stage(by_layer[unit.layer.path], unit.stage - 1)
    feeders = []
    for path in unit.layer.fed_by or ():
        if path in by_layer:
            last_stage = max(feeder.stage for feeder in by_layer[path])
            feeders += _at_stage(by_layer[path], last_stage)
    return feeders


def _at_stage(units: list[Unit], stage: int) -> list[Unit]:
    return [unit for unit in units if unit.stage == stage]
