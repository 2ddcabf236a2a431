"""Where one side's numbers stop being the other side's.

What differs before a later agreement is only another spelling. So the walk goes back from the
output, and stops at each result that the other side has too. Of the steps that it passes, the first
to apply a weight is the *landmark*: both sides must compute that, so the fault is there or before.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..core.thresholds import (
    BESIDE_PADDING,
    MOSTLY_PADDING,
    NEARLY_REPRODUCED,
    NO_FALL,
    REPRODUCED,
)
from .pool import Found, merged
from .runs import Sketch


@dataclass(frozen=True)
class Parting:
    """Where one side's values part from the other's."""

    landmark: int  # or the last step that differs, if no weight is applied after the values part
    wrong: list[int]  # the steps up to it that compute on the data, after the last agreement
    passed: list[int]  # those, and the moves and the constants that they read
    agreed: list[int]  # the results that they read, and that the other side has too


class Lookup:
    """One side's steps, looked up among the other side's. Each is looked up once."""

    def __init__(self, sketch: Sketch, other: Sketch, tolerance: float) -> None:
        self.sketch, self._other, self.pool = sketch, other, other.pool(tolerance)
        self._tolerance = tolerance
        self._found: dict[int, Found | None] = {}
        self._loop_of = {index: loop for loop in reversed(sketch.loops) for index in loop}
        self._pieces_of = {index: pieces for pieces in sketch.pieces for index in pieces}
        self._found_loops: dict[tuple[int, ...], Found | None] = {}

    def found(self, index: int) -> Found | None:
        """None for a step whose values tell nothing, such as a mask or a weight."""
        if index not in self._found:
            self._found[index] = self._look_up(index)
        return self._found[index]

    def share(self, index: int) -> float:
        found = self.found(index)
        return found.share if found else 0.0

    @cached_property
    def may_differ_in_padding(self) -> set[int]:
        """The steps that may hold padding, unless they follow a result that is wrong without it."""
        sketch = self.sketch
        wrong: set[int] = set()
        for index in sorted(sketch.descendants(sketch.counted)):
            if index in sketch.counted and self.found(index):
                is_wrong = self.share(index) < REPRODUCED
            else:
                is_wrong = not wrong.isdisjoint(sketch.inputs[index])
            if is_wrong:
                wrong.add(index)
        return sketch.padded - wrong

    def leaves_out_padding(self, index: int, other_step: int) -> bool:
        """A result that is smaller than the other side's does, unless it is cut from a layer's."""
        is_smaller = self.sketch.size(index) < self._other.size(other_step)
        return is_smaller and self.sketch.source_of(index) not in self.sketch.landmarks

    def spoils_its_operand(self, index: int) -> bool:
        """Whether it makes other numbers from a result of its size that agrees. No padding does."""
        maker = self.sketch.source_of(index)
        operands = self.sketch.operands(maker)
        if maker in self.sketch.landmarks or len(operands) != 1:
            return False
        operand = self.sketch.whole_of(operands[0])
        if self.sketch.size(operand) != self.sketch.size(maker):
            return False
        before = self.share(operand)
        return before >= BESIDE_PADDING and self.share(maker) < BESIDE_PADDING * before

    def pieces_with(self, index: int) -> tuple[int, ...]:
        """The calls that make the same quantity, with this one."""
        return self._pieces_of.get(index, (index,))

    def size_of(self, steps: Iterable[int]) -> int:
        return sum(map(self.sketch.size, steps))

    def has_a_wrong_piece(self, index: int) -> bool:
        """Whether another call that makes the same quantity, as for a later token, is wrong."""
        pieces = (
            piece for piece in self.pieces_with(index) if piece != index and self.found(piece)
        )
        return any(
            self.share(piece) < MOSTLY_PADDING and piece not in self.may_differ_in_padding
            for piece in pieces
        )

    def since_the_share_fell(self, index: int) -> set[int]:
        """The steps before this one that already lack about as much, back to the one that lost it.

        Empty if no step did, since then what they lack is padding.
        """
        sketch, lacking = self.sketch, set[int]()
        while operands := [*filter(self.found, map(sketch.whole_of, sketch.operands(index)))]:
            worst = min(operands, key=self.share)
            before = self.share(worst)
            if self.share(index) < NO_FALL * before:
                return lacking
            if not MOSTLY_PADDING <= before < REPRODUCED:
                break
            lacking.add(worst)
            index = worst
        return set()

    def has_another_energy(self, index: int) -> bool:
        """Whether a few values are wrong, as at a picture's edge. Samples may lack them all."""
        found, whole = self.found(index), self.sketch.without_padding(index)
        if found is None or whole is None or not whole.energy:
            return False
        holders = map(self._other.without_padding, found.steps)
        parts = [part for part in holders if part and part.energy]
        if len(parts) < len(found.steps) or sum(part.size for part in parts) != whole.size:
            return False
        energies = np.append(self._other.energies, sum(part.energy for part in parts))
        # A square is twice as far off as its number.
        return not np.isclose(energies, whole.energy, 2 * self._tolerance, 0).any()

    def makers(self, steps: Iterable[int]) -> set[int]:
        """The other side's steps that computed the values of these."""
        holders = (found.steps for found in map(self.found, steps) if found)
        return {self._other.source_of(step) for step in itertools.chain(*holders)}

    def _look_up(self, index: int) -> Found | None:
        pooled = self.sketch.pooled
        if index not in pooled:
            return None
        counted = self.sketch.counted.get(index)
        alone = self.pool.find(counted.sample if counted else pooled[index])
        loop = self._loop_of.get(index)
        if loop is None or (alone and alone.share > BESIDE_PADDING):
            return alone
        # One step of many may hold none of the largest values that the other side has kept.
        if loop not in self._found_loops:
            self._found_loops[loop] = self._look_up_together(loop)
        return self._found_loops[loop] or alone

    def _look_up_together(self, loop: tuple[int, ...]) -> Found | None:
        found = self.pool.find(merged([self.sketch.pooled[step] for step in loop]))
        if found is None or found.share < 1:
            return None
        # The largest values of a scan over layers may all be one layer's, and vouch for no other.
        held = sum(map(self._other.size, found.steps))
        return found if held >= sum(map(self.sketch.size, loop)) else None


@dataclass(frozen=True)
class Walk:
    """Back through one side's steps."""

    side: Lookup
    other: Lookup
    vouched_for: frozenset[int] = frozenset()  # these agree, going by the other side's walk
    doubted: frozenset[int] = frozenset()  # these follow values that it has found to be wrong

    def agrees(self, index: int) -> bool:
        """Whether the other side has this result's values, or this has all of one of the other's.

        In the second case the rest is padding, or frames that only this side computes.
        """
        if index in self.vouched_for or index in self.side.sketch.verified:
            return True
        found = self.side.found(index)
        if found is None or found.share < MOSTLY_PADDING:
            return False
        if found.share < BESIDE_PADDING:
            return self._is_mostly_padding(index, found)
        if found.share >= REPRODUCED or index in self.side.may_differ_in_padding:
            return True
        if self._is_right_only_in_part(index, found):
            return False
        return all(
            self.other.share(step) >= REPRODUCED or self._may_share_padding(index, step)
            for step in found.steps
        )

    def _is_mostly_padding(self, index: int, found: Found) -> bool:
        """As a late token of a padded batch is, where the other side computes no padding."""
        pieces = self.side.pieces_with(index)
        its_pieces = {piece for step in found.steps for piece in self.other.pieces_with(step)}
        is_larger = self.side.size_of(pieces) > self.other.size_of(its_pieces)
        has_all = all(self.other.share(piece) >= REPRODUCED for piece in its_pieces)
        return len(pieces) > 1 and is_larger and has_all

    def _is_right_only_in_part(self, index: int, found: Found) -> bool:
        """The other side has it in some calls, as in a prompt's, and the rest is no padding."""
        sketch = self.side.sketch
        has_no_padding = index in sketch.wholly_counted or index in self.doubted
        if not (has_no_padding or any(map(self.other.has_a_wrong_piece, found.steps))):
            return False
        held = sum(map(self.other.sketch.size, found.steps))
        return found.share < NEARLY_REPRODUCED and held < sketch.size(index)

    def _may_share_padding(self, index: int, other_step: int) -> bool:
        has_padding = other_step in self.other.may_differ_in_padding
        return has_padding and not self.side.leaves_out_padding(index, other_step)

    def _only_seems_to_agree(self, index: int) -> bool:
        sketch = self.side.sketch
        if sketch.source_of(index) in sketch.verified:
            return False
        # Padding is no excuse for a whole part of what is joined, so each is judged by itself.
        if sketch.joins(index) and self.side.share(index) < REPRODUCED:
            return True
        if self._picks_alone(index) or self._lacks_a_bias(index):
            return True
        return self.side.has_another_energy(index)

    def _lacks_a_bias(self, index: int) -> bool:
        """Whether it is a layer's result, and the other side has it only before adding a bias."""
        sketch, other = self.side.sketch, self.other.sketch
        if index not in sketch.landmarks or sketch.end_of_layer(index) != index:
            return False
        makers = self.side.makers([index]) & other.landmarks
        sums = {other.end_of_layer(maker) for maker in makers} - makers
        sums &= other.between_layers  # inside a recurrent kernel, terms are added in any order
        return bool(sums) and all(self.other.share(step) < REPRODUCED for step in sums)

    def _picks_alone(self, index: int) -> bool:
        """Whether only this side has dropped some values here, as a ReLU or a max pooling does.

        The other side has all that are left, so they seem to agree.
        """
        sketch, found = self.side.sketch, self.side.found(index)
        maker = sketch.source_of(index)
        if found is None or not found.steps:
            return False
        if maker in sketch.landmarks:  # they were dropped before a gain was applied
            return self._lacks_much_of(maker)
        if not sketch.keeps_its_values(index):
            return False
        # Then the other side's result is the equal of an earlier step of this side's.
        equals = self.other.makers(found.steps) - {maker}
        if not equals.isdisjoint(sketch.descendants([maker])):
            return False
        return not equals.isdisjoint(sketch.ancestry([maker]))

    def _lacks_much_of(self, index: int) -> bool:
        """Whether the other side's results that hold its values are no larger, yet have more."""
        found, other = self.side.found(index), self.other
        if found is None or found.share < REPRODUCED or not found.steps:
            return False
        if sum(map(other.sketch.size, found.steps)) > self.side.sketch.size(index):
            return False
        if index in self.side.sketch.counted or not other.sketch.padded.isdisjoint(found.steps):
            return False
        return all(0 < other.share(step) < BESIDE_PADDING for step in found.steps)

    @cached_property
    def from_the_output(self) -> tuple[list[int], list[int]]:
        return self._back_from(len(self.side.sketch.steps) - 1)

    @cached_property
    def parting(self) -> Parting | None:
        """None if the output agrees."""
        sketch = self.side.sketch
        passed, last_agreed = self.from_the_output
        differing = [index for index in passed if self.side.found(index)]
        if not differing:
            return None
        landmarks = sketch.landmarks.intersection(differing)
        # Of several branches, the one that differs on the other side too.
        shared = self.side.makers(self.vouched_for)  # this side may compute these twice
        starts = (index for index in last_agreed if self.side.makers([index]) & shared)
        landmarks = landmarks & sketch.descendants([*self.vouched_for, *starts]) or landmarks
        landmark = _nearest_the_input(self.side, landmarks) if landmarks else max(differing)
        parting = self._up_to(landmark)
        if self.agrees(parting.wrong[0]):  # it is wrong by other signs than its share
            return parting
        # A fault in some rows passes for padding, until a sample happens to hold more of them.
        lacking = self.side.since_the_share_fell(parting.wrong[0]) - sketch.verified
        if not lacking:
            return parting
        return self._up_to(min(lacking & sketch.landmarks, default=landmark), lacking)

    def _up_to(self, landmark: int, wrong_too: Container[int] = ()) -> Parting:
        sketch = self.side.sketch
        passed, agreed = self._back_from(landmark, wrong_too)
        wrong = [index for index in passed if sketch.computes(index) and index in sketch.data]
        return Parting(landmark, wrong or [landmark], passed, agreed)

    def _back_from(self, end: int, wrong_too: Container[int] = ()) -> tuple[list[int], list[int]]:
        """The steps that are passed, and those that agree, at which the walk stops."""
        reached, passed, agreed = {end}, [], []
        for index in range(end, -1, -1):
            if index not in reached:
                continue
            is_right = self.agrees(index) and not self._only_seems_to_agree(index)
            if is_right and index not in wrong_too:
                agreed.append(index)
            else:
                passed.append(index)
                reached.update(self.side.sketch.inputs[index])
        return passed[::-1], agreed[::-1]


def _nearest_the_input(side: Lookup, landmarks: set[int]) -> int:
    """Of those that follow no other, the one whose weights the model applies first.

    That need not be the first in time: an early layer may go wrong only in a late frame.
    """
    sketch = side.sketch
    followers = sketch.descendants(
        index for index, sources in enumerate(sketch.inputs) if not landmarks.isdisjoint(sources)
    )
    first_use: dict[tuple[str, ...], int] = {}
    for index in sorted(sketch.landmarks):
        first_use.setdefault(tuple(sketch.weights_of(index)), index)
    leading = sorted(landmarks - followers)
    # Among many frames, one may fall a little short by chance.
    plainly_wrong = [index for index in leading if side.share(index) < BESIDE_PADDING]
    return min(
        plainly_wrong or leading, key=lambda index: first_use[tuple(sketch.weights_of(index))]
    )


def weighted_layers_from(sketch: Sketch, parting: Parting | None) -> set[str]:
    """Those that apply a weight to values that differ."""
    later = sketch.descendants([parting.landmark]) if parting else set()
    return {sketch.steps[index].layer for index in later & sketch.landmarks}
