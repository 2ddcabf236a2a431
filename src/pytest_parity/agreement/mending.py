"""Weights or code? Tries other weights where the values part, until the outputs agree.

A recipe is judged by value, on the few calls around the landmark. The best is tried on the later
layers too, since a converter makes its mistake in each. If the outputs still differ, the values
part further on, and the next round looks there.
"""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..backends.sketches import WholeRun
from ..core.store import budget_bytes
from ..core.tensors import Array
from .evidence import Evidence
from .lookup import Parting
from .proposals import Proposals
from .recipes import Changes, Recipe, changes_of
from .reordered import in_the_order_of_the_reference
from .runs import Sketch
from .surroundings import Surroundings
from .units import Holdings, Unit

logger = logging.getLogger(__name__)

# Two exchanged blocks take a round for each of their layers.
MAX_ROUNDS = 12
# Of one round: its trials, and the calls that they may replay, which is a few runs' worth.
MAX_TRIALS, MAX_CALLS = 200, 10_000
# For each element of a trial in float32: the new value, its copy for the model, and the old one.
BYTES_TO_TRY = 12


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
            here |= changes_of(recipe, self.ref, self.cand)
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
        return Mending({}, is_whole=False, is_in_the_code=Proposals(around).has_the_same_weights())

    def reorder(self, equals: Mapping[str, Collection[str]]) -> Mending:
        """`equals` has, for each of the candidate's weights, the reference's with its values."""
        for changes in in_the_order_of_the_reference(self.ref, self.cand, equals):
            if self.outputs_agree(self._whole_weights(changes)):
                return Mending(changes, is_whole=True)
        return Mending({}, is_whole=False)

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
        if sum(self.cand.size(fill.target) for fill in fills) * BYTES_TO_TRY > budget_bytes():
            return {}
        return changes_of(fills, self.ref, self.cand)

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
        least = evidence.share_that_agrees

        def agreeing(changes: Changes) -> list[bool]:
            weights = self._whole_weights(so_far | changes, {unit.name for unit in changes})
            found = map(evidence.cand.pool.find, samples(weights))
            return [bool(one and one.share >= least) for one in found]

        untouched = sum(agreeing({}))
        trials_left = min(MAX_TRIALS, MAX_CALLS // len(calls))
        for family in Proposals(around).families(self.may_reorder_a_copy):
            best, most = None, untouched
            trials = self._worth_a_trial(family, so_far)
            for recipe, changes in itertools.islice(trials, trials_left):
                trials_left -= 1
                outcomes = agreeing(changes)
                if sum(outcomes) > most:
                    best, most = recipe, sum(outcomes)
                    if outcomes[-1]:
                        break
            if best:
                return best
        return None

    def _worth_a_trial(
        self, family: Iterator[Recipe], so_far: Changes
    ) -> Iterator[tuple[Recipe, Changes]]:
        tried = set()
        for recipe in family:
            changes = changes_of(recipe, self.ref, self.cand)
            key = tuple((unit, hash(change.right.tobytes())) for unit, change in changes.items())
            is_fresh = key not in tried and so_far.keys().isdisjoint(changes)
            if changes and is_fresh and not any(map(self._equals_its_namesake, changes)):
                tried.add(key)
                yield recipe, changes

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
