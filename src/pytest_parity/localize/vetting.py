"""Holds the places that the search blames against the values of two whole runs."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ..agreement.evidence import Evidence
from ..agreement.lengths import other_length
from ..agreement.pool import Pool
from ..backends.sketches import largest_magnitudes
from ..core.matches import largest
from ..core.modules import ancestors
from ..core.names import pattern
from ..core.taps import Tap
from ..core.thresholds import (
    ALL_WRONG,
    MOST_APART,
    PLAINLY_APART,
)
from ..diagnose.engine import Diagnosis
from .blame import Blame, blame_up_to_a_reordering
from .by_value import ByValue
from .comparison import Rematch
from .rules.equivalent import in_any_call
from .trials import Trials

logger = logging.getLogger(__name__)

# The elements of all the results in a segment whose trials are still quick.
MAX_SEGMENT = 1 << 22
# No one block applies more weights than this.
BLOCK = 16

Diagnosed = tuple[Blame, Diagnosis]


class Vetting:
    """It asks for the evidence only once some pair is not sure."""

    def __init__(self, by_value: ByValue, trials: Trials) -> None:
        self._by_value, self._trials, self._comparison = by_value, trials, by_value.comparison
        self._step_of = by_value.step_of

    @property
    def _evidence(self) -> Evidence:
        assert self._by_value.evidence is not None
        return self._by_value.evidence

    def refutation(self) -> Rematch | None:
        """A patch of a pair that is none spoils the next place too, so the search starts over."""
        comparison, trials = self._comparison, self._trials
        blamed, _ = blame_up_to_a_reordering(comparison, trials)
        if not (trials.patched and self._can_be_vetted(blamed)) or other_length(self._evidence):
            return None
        real = list(self._real_pairs(blamed))
        refuted = {in_any_call(blame.match) for blame in blamed if blame not in real}
        distinct = [match for match in comparison.faults if in_any_call(match) in refuted]
        return Rematch("the values refute these pairs", distinct) if real and distinct else None

    def _can_be_vetted(self, blamed: list[Blame]) -> bool:
        comparison = self._comparison
        is_plain = all(comparison.is_sure_pair(blame.match) for blame in blamed)
        # Between tensors of one shape, no length differs.
        is_plain = is_plain and not any(link.alignment.crops for link in comparison.links)
        if not blamed or is_plain or self._trials.outputs.agree:
            return False
        return self._by_value.evidence is not None

    def supported(self, blamed: list[Blame]) -> list[Blame]:
        """Without the pairs that are none, and the places that only inherit an error."""
        if not self._can_be_vetted(blamed):
            return blamed
        if other_length(self._evidence):
            return []  # every later tensor is cut to fit, and wrong at its edge
        real = [blame for blame in self._real_pairs(blamed) if not self._is_too_late(blame)]
        return self._without_heirs(self._without_echoes(real)) if self._trials.patched else real

    def _real_pairs(self, blamed: list[Blame]) -> Iterator[Blame]:
        """Behind the first fault no value agrees, so there a pair goes by its earlier namesakes."""
        refuted = {_in_any_layer(match.tap) for match in self._comparison.hints.distinct}
        for blame in blamed:
            tap = blame.match.tap
            name = _in_any_layer(tap)
            if (
                self._is_no_pair(blame)
                or self._is_of_other_calls(blame)
                or self._is_a_bad_guess(blame)
            ):
                refuted.add(name)
                continue
            is_behind = self._step_of(tap) in self._behind_the_first_fault
            # The first may be all that the search has seen of that fault.
            if name not in refuted or not is_behind or blame is blamed[0]:
                yield blame

    @cached_property
    def _behind_the_first_fault(self) -> set[int]:
        evidence = self._evidence
        if evidence.parting is None:
            return set()
        landmark = evidence.parting.landmark
        return evidence.cand.sketch.descendants([landmark]) - {landmark}

    def credible(self, faults: list[Diagnosed]) -> list[Diagnosed]:
        """Where pairs are not sure, a later place needs more to show for it than an error."""
        kept = faults[:1]
        for fault in faults[1:]:
            if self._is_a_further_fault(fault, kept):
                kept.append(fault)
        if len(kept) == len(faults) or self._by_value.evidence is None:
            return faults
        return kept

    def _is_a_further_fault(self, fault: Diagnosed, earlier: list[Diagnosed]) -> bool:
        blame, diagnosis = fault
        if self._follows_a_doubtful_patch(blame, *earlier[-1]):
            return False
        has_as_many_calls = self._has_as_many_calls(blame)
        if has_as_many_calls and self._comparison.is_sure_pair(blame.match):
            return True
        if diagnosis.explanation and diagnosis.confirmed:
            mended = {other.explanation.layer for _, other in earlier if other.explanation}
            return not diagnosis.explanation.layer or diagnosis.explanation.layer not in mended
        place, places = blame.match.cand_place, [other.match.cand_place for other, _ in earlier]
        if pattern(place) in map(pattern, places):
            return True
        # What a block returns carries the error of any layer in it.
        holds_a_fault = any(place in ancestors(other) for other in places)
        return has_as_many_calls and diagnosis.explanation is not None and not holds_a_fault

    def _follows_a_doubtful_patch(self, blame: Blame, before: Blame, diagnosis: Diagnosis) -> bool:
        """A weightless step after an unexplained tensor may have been given another quantity."""
        order = list(self._comparison.errors)
        follows_at_once = order.index(blame.match) == order.index(before.match) + 1
        layer = self._comparison.modules.cand.by_path[blame.match.cand_place]
        return follows_at_once and not diagnosis.confirmed and not layer.weights

    def _is_no_pair(self, blame: Blame) -> bool:
        """The two tensors are far apart, yet the candidate's values part only later."""
        match, comparison = blame.match, self._comparison
        step = self._step_of(match.tap)
        is_right = step in self._evidence.outgrown or self._awaits_its_function(step)
        if not is_right or match not in comparison.actual:
            return False
        if not largest(comparison.errors[match]) > PLAINLY_APART:
            return False
        # A few wrong rows, or NaN, may be in no sample. Another order or sign changes them all.
        is_all_wrong = any(ALL_WRONG < error.whole < np.inf for error in comparison.errors[match])
        # An input that served rightly elsewhere may still be the wrong one for this call.
        is_a_result = match.tap.edge == "out"
        is_mixed_rightly = step in self._evidence.mixed_rightly
        if is_all_wrong and is_a_result and is_mixed_rightly:
            return True
        # The right values in a wrong order stay the reference's, until something mixes them.
        samples = [largest_magnitudes(link.activation.kept.get()) for link in match.links]
        found = Pool(dict(enumerate(samples)), [], MOST_APART).find(
            largest_magnitudes(comparison.actual[match].get())
        )
        if found is None or found.share > 1 / 2:
            return False
        logger.debug("%s is not what it was paired with: later values agree", match.tap)
        return True

    def _is_a_bad_guess(self, blame: Blame) -> bool:
        """An input was held to a value that the candidate had before, and that did not help."""
        match, comparison = blame.match, self._comparison
        if match.tap.edge != "in" or comparison.is_sure_pair(match):
            return False
        order = list(comparison.errors)
        place = order.index(match)
        sound = (earlier for earlier in order[:place] if comparison.kind(earlier) == "ok")
        if all(earlier.activation is not match.activation for earlier in sound):
            return False
        results = (later for later in order[place + 1 : place + 2] if later.tap.edge == "out")
        return any(
            result.tap.module == match.tap.module and comparison.kind(result) == "fault"
            for result in results
        )

    def _awaits_its_function(self, step: int | None) -> bool:
        """The values part in a function of this result, which the reference's layer may include."""
        parting, sketch = self._evidence.parting, self._evidence.cand.sketch
        if parting is None or step is None or parting.wrong[0] in sketch.landmarks:
            return False
        first = parting.wrong[0]
        reads = {sketch.whole_of(operand) for operand in sketch.operands(first)}
        return reads == {sketch.whole_of(step)} and sketch.size(first) == sketch.size(step)

    def _is_of_other_calls(self, blame: Blame) -> bool:
        """Its values are right, and one side makes them in more calls, so a shape fit by chance."""
        step = self._step_of(blame.match.tap)
        if step is None or blame.only_reorders or self._has_as_many_calls(blame):
            return False
        return self._evidence.walk.agrees(self._evidence.cand.sketch.whole_of(step))

    def _has_as_many_calls(self, blame: Blame) -> bool:
        match, comparison = blame.match, self._comparison
        ref_calls = len(comparison.trace.calls[match.activation.tap.module])
        return ref_calls == comparison.calls[match.tap.module]

    def _is_too_late(self, blame: Blame) -> bool:
        """Much of a large model lies before it unjudged, and each trial would run all that again.

        The values say more of where such a fault is, at a small share of the cost.
        """
        evidence = self._evidence
        step = self._step_of(blame.match.tap)
        if evidence.parting is None or step is None:
            return False
        sketch = evidence.cand.sketch
        patched = {self._step_of(match.tap) for match in self._comparison.errors} - {step}
        segment = {step}
        for index in range(step, -1, -1):
            if index in segment:
                segment.update(source for source in sketch.inputs[index] if source not in patched)
        is_large = sum(map(sketch.size, segment & sketch.data)) > MAX_SEGMENT
        return is_large and len(segment & sketch.landmarks) > max(BLOCK, len(sketch.landmarks) / 4)

    def _without_echoes(self, blamed: list[Blame]) -> list[Blame]:
        """One value of the reference is one quantity. Of two wrong tensors, at most one is it."""
        first_with: dict[object, Blame] = {}
        for blame in blamed:
            link = blame.match.links[0]
            first_with.setdefault((link.activation, link.alignment), blame)
        return list(first_with.values())

    def _without_heirs(self, blamed: list[Blame]) -> list[Blame]:
        """A later place counts only if no wrong value reaches it round the patches."""
        wrong = self._by_value.reached_round_the_patches
        reached = [blame for blame in blamed if self._step_of(blame.match.tap) in wrong]
        for heir in reached[1:]:
            logger.debug("%s reads values that an earlier fault made wrong", heir.match.tap)
        return [blame for blame in blamed if blame not in reached[1:]]


def _in_any_layer(tap: Tap) -> Tap:
    return tap._replace(module=pattern(tap.module), call=0)
