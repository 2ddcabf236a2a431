"""Weights or code? Tries other weights where the values part, until the outputs agree.

A recipe is judged by value, on the few calls around the landmark. The best is tried on the later
layers too, since a converter makes its mistake in each. If the outputs still differ, the values
part further on, and the next round looks there.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..backends.sketches import WholeRun
from ..core.tensors import Array
from . import recipes
from .evidence import Evidence
from .recipes import MAX_FUSED, Fill, Layer, Recipe
from .runs import Lookup, Parting, Sketch
from .units import Holdings, Unit

logger = logging.getLogger(__name__)

# Two exchanged blocks take a round for each of their layers.
MAX_ROUNDS = 12
# Of the landmarks just before the one that differs, and of those after it.
BEFORE, AFTER = 6, 3
# The calls that one round may replay. For most models, that is a few runs' worth.
MAX_CALLS = 10_000
# A stack of more is not searched slice by slice.
MAX_SLICES = 64


class Change(NamedTuple):
    right: Array
    fill: Fill


Changes = dict[Unit, Change]


class Mending(NamedTuple):
    changes: Changes  # in the order in which they were found
    is_whole: bool  # with them, the outputs agree


@dataclass(frozen=True)
class Mender:
    run: WholeRun
    ref: Holdings
    cand: Holdings
    outputs_agree: Callable[[dict[str, Array]], bool]  # given whole weights, by name
    # Whether to reorder a fused weight that is the reference's as it stands. Its code may as well.
    may_reorder_a_copy: bool

    def mend(self, evidence: Evidence) -> Mending:
        here: Changes = {}  # only where the values were seen to part
        everywhere: Changes = {}
        for _ in range(MAX_ROUNDS):
            recipe = self._best_recipe(evidence, here)
            if recipe is None:
                break
            logger.debug("other values mend %s", ", ".join(str(fill.target) for fill in recipe))
            here |= self._changes(recipe)
            everywhere = self._in_later_layers(recipe) | everywhere | here
            if self.outputs_agree(self._whole_weights(everywhere)):
                return Mending(here | everywhere, is_whole=True)
            if len(here) < len(everywhere) and self.outputs_agree(self._whole_weights(here)):
                return Mending(here, is_whole=True)
            steps = self.run.sketch(self._whole_weights(here))
            sketch = Sketch("candidate", steps, self.cand.model)
            evidence = replace(evidence, cand=Lookup(sketch, evidence.cand.pool))
        return Mending(here, is_whole=False)

    def _changes(self, recipe: Iterable[Fill]) -> Changes:
        """Without the weights that have those values already."""
        changes = {}
        for fill in recipe:
            side = self.cand if fill.is_own else self.ref
            held = self.cand.values(fill.target)
            right = fill.make([side.values(source) for source in fill.sources], held.shape)
            if not np.array_equal(right, held):
                changes[fill.target] = Change(right, fill)
        return changes

    def _in_later_layers(self, recipe: Recipe) -> Changes:
        fills = []
        for fill in recipe:
            side = self.cand if fill.is_own else self.ref
            for steps in itertools.count(1):
                target = self.cand.moved_on(fill.target, steps)
                sources = [side.moved_on(source, steps) for source in fill.sources]
                if target is None or not all(sources):
                    break
                fills.append(replace(fill, target=target, sources=tuple(filter(None, sources))))
        return self._changes(fills)

    def _whole_weights(self, changes: Changes) -> dict[str, Array]:
        whole: dict[str, Array] = {}
        for unit, change in changes.items():
            if unit.part is None:
                whole[unit.name] = np.ascontiguousarray(change.right)
                continue
            if unit.name not in whole:
                whole[unit.name] = self.cand.values(Unit(unit.name)).copy()
            whole[unit.name][unit.part] = change.right
        return whole

    def _best_recipe(self, evidence: Evidence, so_far: Changes) -> Recipe | None:
        """The one after which the most of the next results are the reference's, if any is."""
        parting, sketch = evidence.parting, evidence.cand.sketch
        if parting is None:
            return None
        before = _landmarks_before(sketch, parting.landmark)
        after = _landmarks_after(sketch, [parting.landmark], AFTER)
        calls, judged = _window(sketch, [*before, parting.landmark], parting.landmark, after)
        samples = self.run.window(calls, judged, self._whole_weights(so_far))

        def reproduced(changes: Changes) -> list[bool]:
            found = map(evidence.cand.pool.find, samples(self._whole_weights(so_far | changes)))
            return [bool(one and one.share >= parting.share) for one in found]

        best, most = None, sum(reproduced({}))
        trials = self._trials(evidence, parting, before, after, so_far)
        for recipe, changes in itertools.islice(trials, max(MAX_FUSED, MAX_CALLS // len(calls))):
            outcomes = reproduced(changes)
            if sum(outcomes) > most:
                best, most = recipe, sum(outcomes)
                if outcomes[-1]:
                    break
        return best

    def _trials(
        self,
        evidence: Evidence,
        parting: Parting,
        before: list[int],
        after: list[int],
        so_far: Changes,
    ) -> Iterator[tuple[Recipe, Changes]]:
        sketch = evidence.cand.sketch
        layers = _layers(self.cand, sketch, [parting.landmark, *after, *reversed(before)])
        applied = {*self.cand.applied_by(sketch, parting.landmark)}
        at_the_landmark = [layer for layer in layers if not applied.isdisjoint(layer)]
        earlier = _layers(self.cand, sketch, before)
        sources = list(_sliced(self.ref, _layers(self.ref, evidence.ref.sketch, _nearby(evidence))))
        suspects = list(dict.fromkeys([*at_the_landmark, *reversed(earlier)]))
        every = itertools.chain(
            self._from_the_reference(at_the_landmark, sources),
            self._exchanged(earlier),
            self._from_the_reference(suspects[len(at_the_landmark) :], sources),
            self._reordered(suspects, sources),
        )
        for recipe in every:
            changes = self._changes(recipe)
            is_fresh = so_far.keys().isdisjoint(changes)
            if changes and is_fresh and not any(map(self._equals_its_namesake, changes)):
                yield recipe, changes

    def _from_the_reference(self, layers: list[Layer], sources: list[Layer]) -> Iterator[Recipe]:
        for layer, source in itertools.product(layers, sources):
            yield from recipes.from_one_layer(self.cand, layer, self.ref, source)
        for layer in layers:
            for targets, width in self._as_rows([layer]):
                (count,) = targets.counts
                for group in _runs_of(sources):
                    for rows in recipes.as_rows(self.ref, group, width):
                        for order in _ways_to_take(count, rows.counts):
                            yield recipes.from_rows(self.cand, targets, self.ref, rows, order)

    def _exchanged(self, layers: list[Layer]) -> Iterator[Recipe]:
        """Two layers that read one input give the reference's values with either's weights."""
        for one, other in itertools.combinations(layers, 2):
            if list(map(self.cand.shape, one)) == list(map(self.cand.shape, other)):
                pairs = [*zip(one, other), *zip(other, one)]
                yield tuple(Fill(a, (b,), lambda held, _: held[0], True) for a, b in pairs)

    def _reordered(self, layers: list[Layer], sources: list[Layer]) -> Iterator[Recipe]:
        """A fused weight was cut up, or put together, in another way than its code reads it."""
        in_order = sorted(layers, key=lambda layer: list(self.cand.by_name).index(layer[0].name))
        for group in sorted(_runs_of(in_order), key=len, reverse=True):
            is_a_copy = all(self._is_a_copy(layer[0], sources) for layer in group)
            if is_a_copy and not self.may_reorder_a_copy:
                continue
            for rows, _ in self._as_rows(group):
                total = sum(rows.counts)
                for parts in [len(group)] if len(group) > 1 else range(2, MAX_FUSED + 1):
                    if total % parts == 0:
                        blocks = recipes.exchanges([total // parts] * parts)
                        for order in (*blocks, *recipes.regroupings(total, parts)):
                            yield recipes.from_rows(self.cand, rows, self.cand, rows, order)

    def _as_rows(self, layers: list[Layer]) -> Iterator[tuple[recipes.Rows, int]]:
        """With the channels that they take, which are at one end of a kernel's shape."""
        shape = [length for length in self.cand.shape(layers[0][0]) if length > 1]
        for width in dict.fromkeys(shape[-1:] + shape[:1]):
            for rows in recipes.as_rows(self.cand, layers, width):
                yield rows, width

    def _is_a_copy(self, unit: Unit, sources: list[Layer]) -> bool:
        for source in sources:
            for recipe in recipes.from_one_layer(self.cand, (unit,), self.ref, source):
                if not self._changes(recipe):
                    return True
        return False

    def _equals_its_namesake(self, unit: Unit) -> bool:
        """Then other values could only make up for a mistake in the code."""
        if unit.name not in self.ref.by_name or self.ref.shape(unit) != self.cand.shape(unit):
            return False
        return np.array_equal(self.ref.values(unit), self.cand.values(unit))


def _ways_to_take(count: int, sources: tuple[int, ...]) -> Iterator[Array]:
    """A band of one fused layer, or several layers joined."""
    if len(sources) == 1:
        yield from recipes.bands(sources[0], count)
    elif sum(sources) == count:
        yield np.arange(count)
        yield from recipes.exchanges(sources)


def _runs_of(layers: list[Layer]) -> Iterator[list[Layer]]:
    """Each layer alone, and with the next few."""
    for length in range(1, MAX_FUSED + 1):
        for start in range(len(layers) - length + 1):
            yield layers[start : start + length]


def _landmarks_before(sketch: Sketch, landmark: int) -> list[int]:
    """The nearest on each path to it. A bias that is added apart comes with its product."""
    reached, before = set(sketch.inputs[landmark]), []
    for index in range(landmark - 1, -1, -1):
        if index not in reached:
            continue
        if index in sketch.landmarks:
            before.append(index)
        is_elementwise = index in sketch.landmarks and sketch.steps[index].name == "add"
        if index not in sketch.landmarks or is_elementwise:
            reached.update(sketch.inputs[index])
    return sorted(before[:BEFORE])


def _landmarks_after(sketch: Sketch, starts: list[int], most: int) -> list[int]:
    later = sketch.descendants(starts).difference(starts)
    return sorted(sketch.landmarks & later)[:most]


def _nearby(evidence: Evidence) -> list[int]:
    """The reference's landmarks that may do the work of the candidate's, the likeliest first."""
    sketch, parting = evidence.ref.sketch, evidence.ref_parting
    nearby = _landmarks_after(sketch, evidence.last_shared[-1:], BEFORE)
    if parting:
        after = _landmarks_after(sketch, [parting.landmark], AFTER)
        nearby = [parting.landmark, *after, *nearby, *_landmarks_before(sketch, parting.landmark)]
    return sorted(set(nearby))


def _layers(side: Holdings, sketch: Sketch, landmarks: list[int]) -> list[Layer]:
    """The weights that these steps apply, by the layer that holds them."""
    by_layer: dict[tuple[str, int | None], dict[Unit, None]] = {}
    for landmark in landmarks:
        for unit in side.applied_by(sketch, landmark):
            by_layer.setdefault((side.layer_of[unit.name], unit.part), {})[unit] = None
    return [
        tuple(sorted(units, key=lambda unit: (-side.size(unit), _place(side, unit))))
        for units in by_layer.values()
    ]


def _place(side: Holdings, unit: Unit) -> int:
    return list(side.by_name).index(unit.name)


def _sliced(side: Holdings, layers: list[Layer]) -> Iterator[Layer]:
    """These, and then the slices of each stack that one call applies whole, as to all experts."""
    yield from layers
    for unit in itertools.chain.from_iterable(layers):
        shape = side.shape(unit)
        if unit.part is None and len(shape) == 3 and 1 < shape[0] <= MAX_SLICES and 1 not in shape:
            yield from ((part,) for part in side.slices(unit.name))


def _window(
    sketch: Sketch, suspects: list[int], landmark: int, after: list[int]
) -> tuple[set[int], set[int]]:
    """By their numbers: the calls from the suspects to those after, and the ones to judge by."""
    end = after or [len(sketch.steps) - 1]
    between = sketch.descendants(suspects) & sketch.ancestry([landmark, *end])
    constants = {source for index in between for source in sketch.inputs[index]}
    of_weights = sketch.ancestry(source for source in constants if sketch.weights.get(source))
    telling = between & sketch.descendants([landmark]) & sketch.pooled.keys()
    judged = filter(sketch.computes, telling)
    return set(map(sketch.call_of, between | of_weights)), set(map(sketch.call_of, judged))
