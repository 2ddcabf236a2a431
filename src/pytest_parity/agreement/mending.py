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
from .lookup import Parting
from .recipes import MAX_FUSED, Fill, Layer, Recipe
from .runs import Sketch
from .surroundings import Split, Surroundings
from .units import Holdings, Unit

logger = logging.getLogger(__name__)

# Two exchanged blocks take a round for each of their layers.
MAX_ROUNDS = 12
# Of one round: its trials, and the calls that they may replay, which is a few runs' worth.
MAX_TRIALS, MAX_CALLS = 200, 10_000


class Change(NamedTuple):
    right: Array
    fill: Fill


Changes = dict[Unit, Change]


class Mending(NamedTuple):
    changes: Changes  # in the order in which they were found
    is_whole: bool  # with them, the outputs agree
    is_in_the_code: bool = False  # none helps, and the weights at the fault are the reference's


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
        at_first = evidence.parting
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
            evidence = evidence.with_candidate(Sketch("candidate", steps, self.cand.model))
        if here or evidence.parting is None:
            return Mending(here if _has_moved_on(at_first, evidence) else {}, is_whole=False)
        around = Surroundings(evidence, evidence.parting, self.ref, self.cand)
        return Mending({}, is_whole=False, is_in_the_code=self._has_the_same_weights(around))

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

    def _whole_weights(self, changes: Changes, only: set[str] | None = None) -> dict[str, Array]:
        whole: dict[str, Array] = {}
        for unit, change in changes.items():
            if only is not None and unit.name not in only:
                continue
            if unit.part is None:
                whole[unit.name] = np.array(change.right, order="C")
                continue
            if unit.name not in whole:
                whole[unit.name] = self.cand.values(Unit(unit.name)).copy()
            whole[unit.name][unit.part] = change.right
        return whole

    def _best_recipe(self, evidence: Evidence, so_far: Changes) -> Recipe | None:
        """The one after which the most of the next results are the reference's, if any is."""
        if evidence.parting is None:
            return None
        around = Surroundings(evidence, evidence.parting, self.ref, self.cand)
        calls, judged = around.window()
        if not judged:
            return None
        samples = self.run.window(calls, judged, self._whole_weights(so_far))
        least = around.share_that_agrees()

        def agreeing(changes: Changes) -> list[bool]:
            weights = self._whole_weights(so_far | changes, {unit.name for unit in changes})
            found = map(evidence.cand.pool.find, samples(weights))
            return [bool(one and one.share >= least) for one in found]

        untouched = sum(agreeing({}))
        trials_left = min(MAX_TRIALS, MAX_CALLS // len(calls))
        for family in self._families(around):
            best, most = None, untouched
            for recipe, changes in itertools.islice(
                self._worth_a_trial(family, so_far), trials_left
            ):
                trials_left -= 1
                outcomes = agreeing(changes)
                if sum(outcomes) > most:
                    best, most = recipe, sum(outcomes)
                    if outcomes[-1]:
                        break
            if best:
                return best
        return None

    def _families(self, around: Surroundings) -> Iterator[Iterator[Recipe]]:
        """The plainest account first, since an earlier layer can often make up for a later one."""
        sources = around.sources
        if self._has_the_same_weights(around):  # so only their layout can be wrong
            yield self._from_the_reference(around.at_the_landmark, around.opposite)
        else:
            yield itertools.chain(
                self._in_rows(around.beside_the_landmark, sources),
                self._from_the_reference(around.at_the_landmark, sources),
            )
        # A weight that is all ones or zeros hands on values that are the reference's.
        idle = [layer for layer in around.before if any(map(self.cand.is_constant, layer))]
        yield self._from_the_reference(idle, sources)
        yield itertools.chain(self._exchanged(around.before), self._reordered(around))
        yield self._from_the_reference(around.before[::-1], sources)

    def _worth_a_trial(
        self, family: Iterator[Recipe], so_far: Changes
    ) -> Iterator[tuple[Recipe, Changes]]:
        tried = set()
        for recipe in family:
            changes = self._changes(recipe)
            key = tuple((unit, hash(change.right.tobytes())) for unit, change in changes.items())
            is_fresh = key not in tried and so_far.keys().isdisjoint(changes)
            if changes and is_fresh and not any(map(self._equals_its_namesake, changes)):
                tried.add(key)
                yield recipe, changes

    def _from_the_reference(self, layers: list[Layer], sources: list[Layer]) -> Iterator[Recipe]:
        for layer, source in itertools.product(layers, sources):
            yield from recipes.from_one_layer(self.cand, layer, self.ref, source)
        for layer in layers:
            yield from self._in_rows([layer], sources)

    def _in_rows(self, layers: list[Layer], sources: list[Layer]) -> Iterator[Recipe]:
        """From a fused layer of the reference, or from several that these have fused."""
        for targets, width in self._as_rows(layers) if layers else ():
            for group in _runs_of(sources):
                for rows in recipes.as_rows(self.ref, group, width):
                    for order in _ways_to_take(targets.counts, rows.counts):
                        yield recipes.from_rows(self.cand, targets, self.ref, rows, order)

    def _exchanged(self, layers: list[Layer]) -> Iterator[Recipe]:
        """Two layers that read one input give the reference's values with either's weights."""
        for one, other in itertools.combinations(layers, 2):
            if list(map(self.cand.shape, one)) == list(map(self.cand.shape, other)):
                pairs = [*zip(one, other), *zip(other, one)]
                yield tuple(Fill(a, (b,), lambda held, _: held[0], True) for a, b in pairs)

    def _reordered(self, around: Surroundings) -> Iterator[Recipe]:
        """A fused weight was cut up, or put together, in another way than its code reads it."""
        for group, splits in around.fusable():
            is_a_copy = all(self._is_a_copy(layer[0], around.sources) for layer in group)
            if is_a_copy and not self.may_reorder_a_copy:
                continue
            for rows, _ in self._as_rows(group):
                for counts in _ways_to_split(rows.counts, splits):
                    for order in (*recipes.exchanges(counts), *recipes.regroupings(counts)):
                        yield recipes.from_rows(self.cand, rows, self.cand, rows, order)

    def _as_rows(self, layers: list[Layer]) -> Iterator[tuple[recipes.Rows, int]]:
        """With the channels that they take, which are at one end of a kernel's shape."""
        shape = [length for length in self.cand.shape(layers[0][0]) if length > 1]
        for width in dict.fromkeys(shape[-1:] + shape[:1]):
            for rows in recipes.as_rows(self.cand, layers, width):
                yield rows, width

    def _has_the_same_weights(self, around: Surroundings) -> bool:
        """At the two sides' landmarks, in some layout."""
        units = list(itertools.chain(*around.at_the_landmark))
        if not units or len(units) != sum(map(len, around.opposite)):
            return False
        return all(self._is_a_copy(unit, around.opposite) for unit in units)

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


def _has_moved_on(at_first: Parting | None, now: Evidence) -> bool:
    """Whether a later layer agrees too. A wrong weight may give one value of the reference's."""
    if at_first is None or now.parting is None:
        return True
    sketch = now.cand.sketch
    passed = sketch.descendants([at_first.landmark]) & sketch.ancestry(now.parting.agreed)
    return len({sketch.steps[index].layer for index in passed & sketch.landmarks}) > 1


def _ways_to_take(targets: tuple[int, ...], sources: tuple[int, ...]) -> Iterator[Array]:
    """All the rows, with the parts in any order, or a band of one fused layer."""
    if sum(sources) == sum(targets) and max(len(targets), len(sources)) > 1:
        yield np.arange(sum(targets))
        yield from recipes.exchanges(max(targets, sources, key=len))
    elif len(targets) == len(sources) == 1:
        yield from recipes.bands(sources[0], targets[0])


def _runs_of(layers: list[Layer]) -> Iterator[list[Layer]]:
    """Each layer alone, and with the next few."""
    for length in range(1, MAX_FUSED + 1):
        for start in range(len(layers) - length + 1):
            yield layers[start : start + length]


def _ways_to_split(counts: tuple[int, ...], splits: list[Split]) -> list[tuple[int, ...]]:
    """As the layers are, or as either side's code cuts a result of theirs."""
    total = sum(counts)
    ways = [counts] if len(counts) > 1 else []
    for sizes in splits:
        if not any(size * total % sum(sizes) for size in sizes):
            ways.append(tuple(size * total // sum(sizes) for size in sizes))
    if len(counts) == 1:  # a reshape, and no cut, may part it
        parts = range(2, MAX_FUSED + 1)
        ways += [(total // count,) * count for count in parts if total % count == 0]
    return list(dict.fromkeys(ways))
