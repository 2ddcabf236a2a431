"""What the values of two whole runs say about the first fault."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from ..core.modules import Weight, is_matrix
from ..core.thresholds import (
    BESIDE_PADDING,
    MOSTLY_PADDING,
    NEARLY_REPRODUCED,
    NO_DRIFT,
    REPRODUCED,
)
from ..diagnose.diff import Diff, PairedSteps
from .lookup import Lookup, Parting, Walk
from .pool import MAX_PARTS
from .runs import Sketch

# By which each further look narrows the tolerance.
NARROWING = 8


@dataclass(frozen=True)
class Evidence:
    ref: Lookup
    cand: Lookup
    tolerance: float

    @classmethod
    def of(cls, ref: Sketch, cand: Sketch, tolerance: float) -> Evidence:
        return cls(Lookup(ref, cand, tolerance), Lookup(cand, ref, tolerance), tolerance)

    @classmethod
    def at_its_sharpest(cls, ref: Sketch, cand: Sketch, widest: float, least: float) -> Evidence:
        """Values that only just agree may carry a fault already, as where a norm hides a factor."""
        evidence = cls.of(ref, cand, widest)
        while evidence.has_drifted and evidence.tolerance > least:
            evidence = cls.of(ref, cand, max(evidence.tolerance / NARROWING, least))
        return evidence

    def with_candidate(self, cand: Sketch) -> Evidence:
        """The same run with other weights, so with the same steps."""
        cand.verified = self.cand.sketch.verified
        return Evidence.of(self.ref.sketch, cand, self.tolerance)

    @cached_property
    def walk(self) -> Walk:
        """Through the candidate, which may compute much that the reference does not.

        A step may be mostly padding, or an expert's work on tokens that did not choose it. So the
        reference's own walk, if it gets further, says which steps hold its last right values.
        """
        parting = self._ref_walk.parting
        if parting is None:
            return Walk(self.cand, self.ref)
        holders = {holder for step in parting.agreed for holder in self._holders_of(step)}
        # One that follows wrong values may hold only what they do not reach, such as a marker.
        partly_wrong = self.ref.makers(parting.wrong) - self.cand.sketch.ancestry(
            self._whole(holders)
        )
        too_late = self.cand.sketch.descendants(partly_wrong - holders)
        is_sure = parting.landmark not in self.ref.may_differ_in_padding
        doubted = too_late if is_sure else set()
        return Walk(self.cand, self.ref, frozenset(holders - too_late), frozenset(doubted))

    def _whole(self, steps: set[int]) -> list[int]:
        return [step for step in steps if self.cand.share(step) >= BESIDE_PADDING]

    def _holders_of(self, ref_step: int) -> Iterator[int]:
        found = self.ref.found(ref_step)
        steps = found.steps if found else ()
        is_a_loop = len(steps) > MAX_PARTS  # of which only some steps may hold any
        for step in steps:
            least = MOSTLY_PADDING if is_a_loop else 0
            if ref_step in self.ref.sketch.padded and self.cand.leaves_out_padding(step, ref_step):
                least = REPRODUCED
            if self.cand.share(step) >= least and not self.cand.spoils_its_operand(step):
                yield step

    @cached_property
    def _ref_walk(self) -> Walk:
        return Walk(self.ref, self.cand)

    @cached_property
    def parting(self) -> Parting | None:
        """Where the candidate goes wrong. None if its values do not show that."""
        return None if self.has_drifted else self.walk.parting

    @cached_property
    def has_drifted(self) -> bool:
        """An error that grows slowly, as rounding does, may cross the tolerance anywhere."""
        parting = self.walk.parting
        if parting is None:
            return False
        # A fault leaves a value as it was, or far off. It does not bring most to the brink.
        first = self.cand.found(parting.landmark)
        if first and first.share > BESIDE_PADDING and first.distance > NO_DRIFT / 2:
            return True
        distances = [found.distance for found in map(self.cand.found, parting.agreed) if found]
        return bool(distances) and statistics.median(distances) > NO_DRIFT

    @cached_property
    def last_shared(self) -> list[int]:
        """For each of the last results that agree: the first step of the reference to hold it."""
        agreed = self.parting.agreed if self.parting else []
        return sorted(
            min(found.steps) for found in map(self.cand.found, agreed) if found and found.steps
        )

    @cached_property
    def ref_parting(self) -> Parting | None:
        """The same point in the reference, unless its own walk ends before the last agreement."""
        parting = self._ref_walk.parting
        is_in_step = parting and parting.landmark > min(self.last_shared, default=-1)
        return parting if is_in_step else None

    @cached_property
    def suspects(self) -> Diff:
        """Each side's steps from the last agreement to the landmark."""
        ref = _suspects(self.ref.sketch, self.ref_parting)
        return Diff(ref, _suspects(self.cand.sketch, self.parting))

    @cached_property
    def share_that_agrees(self) -> float:
        """Of a result's values, going by the last that did: the rest of those is padding."""
        agreed = self.parting.agreed if self.parting else []
        return BESIDE_PADDING if any(map(self._has_padding, agreed)) else NEARLY_REPRODUCED

    def _has_padding(self, index: int) -> bool:
        """Its values may be too small for any sample, until a norm makes them as large as any."""
        found = self.cand.found(index)
        if found is None or found.share < NEARLY_REPRODUCED:
            return True
        holders = {piece for step in found.steps for piece in self.ref.pieces_with(step)}
        return 0 < self.ref.size_of(holders) < self.cand.size_of(self.cand.pieces_with(index))

    @cached_property
    def is_ref_opaque(self) -> bool:
        """Whether the reference does several layers' work in one step, with nothing seen inside.

        The candidate's first landmark then has no equal there, even if it is right.
        """
        return len(self.ref_matrices) > 1

    @cached_property
    def ref_matrices(self) -> list[Weight]:
        """Those that the reference applies at its landmark, each by itself."""
        sketch, parting = self.ref.sketch, self.ref_parting
        sources = sketch.inputs[parting.landmark] if parting else ()
        made_of = [sketch.weights.get(source, ()) for source in sources]
        names = {name for names in made_of if len(names) == 1 for name in names}
        return [w for w in sketch.model.weights if w.name in names and is_matrix(w)]

    @cached_property
    def outgrown(self) -> set[int]:
        """The candidate's steps from which it goes on to compute a result that agrees."""
        sketch = self.cand.sketch
        read = (source for index in self._last_right for source in sketch.inputs[index])
        return sketch.ancestry(read)

    @cached_property
    def mixed_rightly(self) -> set[int]:
        """Of those, the steps whose order and signs are right too, or do not matter."""
        sketch = self.cand.sketch
        # Rows in another order would pass for padding, so all the values must agree.
        shares = {index: self.cand.share(index) for index in self._last_right}
        wholly_right = [index for index, share in shares.items() if share >= REPRODUCED]
        mixing = filter(sketch.mixes, sketch.ancestry(wholly_right))
        return sketch.ancestry(source for index in mixing for source in sketch.inputs[index])

    @cached_property
    def _last_right(self) -> list[int]:
        """On each path to the output, the step that computes the last values that agree."""
        if self.parting is None:
            return []  # the fault is in values that were not sampled, so it could be anywhere
        sketch = self.cand.sketch
        _, agreed = self.walk.from_the_output
        # Some values are right whatever came before, as where a function saturates.
        wrong = sketch.descendants(self.parting.wrong)
        return [sketch.source_of(index) for index in agreed if index not in wrong]


def _suspects(sketch: Sketch, parting: Parting | None) -> PairedSteps:
    if parting is None:
        return PairedSteps(sketch.label, [], {}, frozenset())
    steps = sketch.steps[: parting.landmark + 1]
    return PairedSteps(sketch.label, steps, {}, frozenset(), parting.passed, [], sketch.data)
