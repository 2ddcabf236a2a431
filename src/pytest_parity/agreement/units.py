"""The weights that a step applies, in units: a whole weight, or one slice of a stack of them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..backends.sketches import largest_magnitudes
from ..core.modules import Inventory, Weight
from ..core.tensors import Array
from .runs import Sketch

# A weight that lacks one of so many values is not looked at further.
PROBES = 8
# A fused weight is at most so many times as large as its least part, such as the keys'.
MAX_PARTS = 12


class Unit(NamedTuple):
    name: str
    part: int | None = None  # its index in a stack, as of scanned layers or of experts

    def __str__(self) -> str:
        return self.name if self.part is None else f"{self.name}[{self.part}]"


class Holdings:
    """One side's weights."""

    def __init__(self, model: Inventory, read: Callable[[Weight], Array | None]) -> None:
        self.model, self._read = model, read
        self.by_name = {weight.name: weight for weight in model.weights}
        self.layer_of = {w.name: layer.path for layer in model.layers for w in layer.weights}

    def values(self, unit: Unit) -> Array:
        whole = self._read(self.by_name[unit.name])
        assert whole is not None  # since a side that can be sketched is live
        return whole if unit.part is None else np.asarray(whole[unit.part])

    def shape(self, unit: Unit) -> tuple[int, ...]:
        shape = self.by_name[unit.name].shape
        return shape if unit.part is None else shape[1:]

    def size(self, unit: Unit) -> int:
        return math.prod(self.shape(unit))

    def is_constant(self, unit: Unit) -> bool:
        values = self.values(unit)
        return bool(values.min() == values.max())

    def slices(self, name: str) -> list[Unit]:
        return [Unit(name, part) for part in range(self.by_name[name].shape[0])]

    def holder_of(self, values: Array, but: Unit | None = None) -> Unit | None:
        """The first weight, or slice of a stack, that has these values in any layout."""
        probes = values.flat[np.linspace(0, values.size - 1, PROBES).astype(int)]

        def holds(unit: Unit) -> bool:
            held = self.values(unit)
            return unit != but and all((held == probe).any() for probe in probes)

        for name, weight in self.by_name.items():
            is_a_stack = len(weight.shape) > max(values.squeeze().ndim, 1)
            size = math.prod(weight.shape[1:]) if is_a_stack else weight.size
            if values.size <= size <= MAX_PARTS * values.size and holds(Unit(name)):
                for unit in filter(holds, self.slices(name) if is_a_stack else [Unit(name)]):
                    if _is_part_of(values, self.values(unit)):
                        return unit
        return None

    def moved_on(self, unit: Unit, steps: int) -> Unit | None:
        """Its namesake so many layers, or experts, further on."""
        series = self._series(unit)
        place = series.index(unit) + steps
        return series[place] if place < len(series) else None

    def _series(self, unit: Unit) -> list[Unit]:
        shape = self.by_name[unit.name].shape
        names = [
            weight.name
            for weight in self.model.weights
            if weight.shape == shape and in_any_layer(weight.name) == in_any_layer(unit.name)
        ]
        names.sort(key=lambda name: [int(number) for number in re.findall(r"\d+", name)])
        if unit.part is None:
            return [Unit(name) for name in names]
        return [part for name in names for part in self.slices(name)]

    def applied_by(self, sketch: Sketch, index: int) -> list[Unit]:
        names = [name for name in sketch.weights_of(index) if name in self.by_name]
        return [Unit(name, self._part_read(sketch, index, name)) for name in names]

    def _part_read(self, sketch: Sketch, index: int, name: str) -> int | None:
        """Which slice of a weight a step applies, if it takes just one."""
        weight = self.by_name[name]
        if len(weight.shape) < 2 or weight.shape[0] < 2:
            return None
        cuts = [
            step
            for step in sorted(sketch.weights)
            if sketch.weights[step] == {name} and _cuts_one_slice(sketch, step, weight)
        ]
        constants = [source for source in sketch.inputs[index] if source in sketch.weights]
        read = sketch.ancestry(constants).intersection(cuts)
        sample = sketch.sample(min(read)) if read else None
        if sample is None:
            return None
        whole = self.values(Unit(name))
        equal = [
            part
            for part, values in enumerate(whole)
            if np.array_equal(largest_magnitudes(values), sample)
        ]
        # Slices that were never loaded are all alike, and a scan takes them in turn.
        in_turn = cuts.index(min(read)) % len(whole)
        return in_turn if in_turn in equal else next(iter(equal), None)


def _is_part_of(values: Array, whole: Array) -> bool:
    """Each as often as it occurs: in 16 bits, any large weight has most numbers at least once."""
    ascending, (distinct, counts) = np.sort(whole, None), np.unique(values, return_counts=True)
    held = np.searchsorted(ascending, distinct, "right") - np.searchsorted(ascending, distinct)
    return bool((held >= counts).all())


def in_any_layer(name: str) -> str:
    """Equal for `h.0.fc_1` and `h.1.fc_1`, and for `block_0` and `block_1`. `h.0.fc_2` differs."""
    without_indices, indices = re.subn(r"(?<![^.])\d+(?![^.])", "#", name)
    return without_indices if indices else re.sub(r"\d+", "#", name, count=1)


def _cuts_one_slice(sketch: Sketch, step: int, weight: Weight) -> bool:
    sizes = [sketch.size(source) for source in sketch.inputs[step]]
    is_smaller = sketch.size(step) * weight.shape[0] == weight.size
    return is_smaller and (weight.size in sizes or -1 in sizes)
