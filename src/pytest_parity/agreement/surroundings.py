"""The weights of each side around the point where the values part, and the calls that read them."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from .evidence import Evidence
from .lookup import Parting
from .recipes import MAX_FUSED, Layer
from .runs import Sketch
from .units import Holdings, Unit

# Of the landmarks just before the one that differs, and of those after it.
BEFORE, AFTER = 6, 3
# A trial is followed for so many steps past the landmark, and judged at so many of them.
FOLLOWED, JUDGED = 40, 6
# A stack of more is not searched slice by slice.
MAX_SLICES = 64

Split = tuple[int, ...]  # the sizes of the parts into which code cuts a result


@dataclass(frozen=True)
class Surroundings:
    evidence: Evidence
    parting: Parting
    ref: Holdings
    cand: Holdings

    @property
    def _sketch(self) -> Sketch:
        return self.evidence.cand.sketch

    @cached_property
    def _siblings(self) -> list[list[int]]:
        """The nearest landmarks before it, each with those that read the same input."""
        return _with_siblings(self._sketch, _landmarks_before(self._sketch, self.parting.landmark))

    @cached_property
    def _steps_before(self) -> list[int]:
        return sorted({*itertools.chain(*self._siblings)} - {self.parting.landmark})

    @cached_property
    def at_the_landmark(self) -> list[Layer]:
        return _applied_at(self.cand, self._sketch, self.parting.landmark)

    @cached_property
    def _steps_beside(self) -> list[int]:
        landmark = self.parting.landmark
        if landmark not in self._sketch.landmarks:  # it is only the last step that differs
            return [landmark]
        (steps,) = _with_siblings(self._sketch, [landmark])
        return steps

    @cached_property
    def beside_the_landmark(self) -> list[Layer]:
        """Its layer and those that read the same input, as Q, K and V do, if there are such."""
        layers = _layers(self.cand, self._sketch, self._steps_beside)
        return layers if 1 < len(layers) <= MAX_FUSED else []

    @cached_property
    def before(self) -> list[Layer]:
        """Their results are the reference's, but perhaps in the wrong roles."""
        return _layers(self.cand, self._sketch, self._steps_before)

    @cached_property
    def _ref_steps(self) -> list[int]:
        sketch, parting = self.evidence.ref.sketch, self.evidence.ref_parting
        steps = _landmarks_after(sketch, self.evidence.last_shared[-1:], BEFORE)
        if parting:
            steps += [parting.landmark, *_landmarks_after(sketch, [parting.landmark], AFTER)]
            steps += _landmarks_before(sketch, parting.landmark)
        return sorted(set(steps))

    @cached_property
    def sources(self) -> list[Layer]:
        """The reference's layers that may do the work of these."""
        layers = _layers(self.ref, self.evidence.ref.sketch, self._ref_steps)
        return layers + list(_slices_of_stacks(self.ref, layers))

    @cached_property
    def opposite(self) -> list[Layer]:
        """Those at the reference's own landmark."""
        parting = self.evidence.ref_parting
        return _applied_at(self.ref, self.evidence.ref.sketch, parting.landmark) if parting else []

    def fusable(self) -> Iterator[tuple[list[Layer], list[Split]]]:
        """Layers that may be a fused weight or its parts, with the ways in which code cuts one."""
        ref_splits = _splits(self.evidence.ref.sketch, self._ref_steps)
        for steps in reversed(self._siblings):
            layers = _layers(self.cand, self._sketch, steps)
            splits = [*_splits(self._sketch, steps), *ref_splits]
            for length in range(min(len(layers), MAX_FUSED), 0, -1):
                for start in range(len(layers) - length + 1):
                    yield layers[start : start + length], splits

    def window(self) -> tuple[set[int], set[int]]:
        """By their numbers: the calls that a trial must replay, and those to judge it by."""
        sketch, landmark = self._sketch, self.parting.landmark
        later = sorted(sketch.descendants([landmark]))
        following = [index for index in later if sketch.ends_a_call(index)][:FOLLOWED]
        telling = [index for index in following if index in sketch.pooled]
        # The reference has the result of a layer with weights, whatever else it spells otherwise.
        judged = sorted(telling, key=lambda index: index not in sketch.landmarks)[:JUDGED]
        between = sketch.descendants([*self._steps_before, *self._steps_beside]) & sketch.ancestry(
            judged
        )
        read = {source for index in between for source in sketch.inputs[index]}
        of_weights = sketch.ancestry(source for source in read if sketch.weights.get(source))
        return set(map(sketch.call_of, between | of_weights)), set(map(sketch.call_of, judged))


def _landmarks_before(sketch: Sketch, landmark: int) -> list[int]:
    """The nearest on each path to it. A bias that is added apart comes with its product."""
    reached, before = set(sketch.inputs[landmark]), []
    for index in range(landmark - 1, -1, -1):
        if index not in reached:
            continue
        if index in sketch.landmarks:
            before.append(index)
        if index not in sketch.landmarks or sketch.adds_a_bias(index):
            reached.update(sketch.inputs[index])
    return sorted(before[:BEFORE])


def _landmarks_after(sketch: Sketch, starts: list[int], most: int) -> list[int]:
    later = sketch.descendants(starts).difference(starts)
    return sorted(sketch.landmarks & later)[:most]


def _with_siblings(sketch: Sketch, landmarks: list[int]) -> list[list[int]]:
    def input_of(landmark: int) -> int:
        """What its layer was given. A bias is added to that layer's own product."""
        given = next(step for step in sketch.inputs[landmark] if step not in sketch.weights)
        source = sketch.source_of(given)
        is_one_layer = source in sketch.landmarks and sketch.adds_a_bias(landmark)
        return input_of(source) if is_one_layer else source

    by_input = defaultdict(list)
    for landmark in sorted(sketch.landmarks):
        by_input[input_of(landmark)].append(landmark)
    groups = [by_input[source] for source in dict.fromkeys(map(input_of, landmarks))]
    # What every block reads, such as a conditioning, has too many readers to be one fused layer.
    return [
        group if len(group) <= 2 * BEFORE else [step for step in group if step in landmarks]
        for group in groups
    ]


def _splits(sketch: Sketch, landmarks: list[int]) -> list[Split]:
    """For each of these whose result is cut into a few parts that make it up."""
    parts = defaultdict(list)
    for index in sketch.pooled:
        if not sketch.computes(index) and sketch.source_of(index) in landmarks:
            parts[sketch.source_of(index)].append(sketch.size(index))
    return [
        tuple(sizes)
        for landmark, sizes in parts.items()
        if 1 < len(sizes) <= MAX_FUSED and sum(sizes) == sketch.size(landmark)
    ]


def _layers(side: Holdings, sketch: Sketch, landmarks: list[int]) -> list[Layer]:
    """The weights that these steps apply, by the layer that holds them."""
    by_layer: dict[tuple[str, int | None], set[Unit]] = defaultdict(set)
    for landmark in landmarks:
        for unit in side.applied_by(sketch, landmark):
            by_layer[side.layer_of[unit.name], unit.part].add(unit)
    # A norm that is written out subtracts its running mean in a step that is no landmark.
    for (path, part), units in by_layer.items():
        buffers = {weight.name for weight in side.model.by_path[path].weights if weight.buffer}
        if part is None:
            units.update(map(Unit, buffers & sketch.read & side.by_name.keys()))
    places = {name: place for place, name in enumerate(side.by_name)}
    return [
        tuple(sorted(units, key=lambda unit: (-side.size(unit), places[unit.name])))
        for units in by_layer.values()
    ]


def _applied_at(side: Holdings, sketch: Sketch, landmark: int) -> list[Layer]:
    """With the weights of the same layers that the next steps apply, such as a bias."""
    layers = _layers(side, sketch, [landmark, *_landmarks_after(sketch, [landmark], AFTER)])
    applied = set(side.applied_by(sketch, landmark))
    return [layer for layer in layers if not applied.isdisjoint(layer)]


def _slices_of_stacks(side: Holdings, layers: list[Layer]) -> Iterator[Layer]:
    """Of each stack that one call applies whole, as to all the experts."""
    for unit in itertools.chain.from_iterable(layers):
        shape = side.shape(unit)
        if unit.part is None and len(shape) == 3 and shape[0] <= MAX_SLICES and 1 not in shape:
            yield from ((part,) for part in side.slices(unit.name))
