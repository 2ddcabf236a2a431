"""Holds what the search has paired against the values of two whole runs, which need no pairing."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import takewhile

import numpy as np

from ..agreement.evidence import Evidence
from ..agreement.lengths import other_length
from ..agreement.pool import Pool
from ..agreement.runs import Sketch
from ..agreement.units import Holdings
from ..backends.programs import Sketchable
from ..backends.protocol import Capability
from ..backends.sketches import largest_magnitudes
from ..core.matches import largest
from ..core.modules import ancestors
from ..core.names import pattern
from ..core.taps import END, Tap
from ..core.tensors import HALF, Array
from ..core.thresholds import (
    ALL_WRONG,
    LEAST_APART,
    LEAST_APART_IN_FLOAT64,
    MOST_APART,
    OF_THE_ERROR,
    PLAINLY_APART,
)
from ..diagnose.engine import Diagnosis
from ..limits.precision import precision_of
from .blame import Blame
from .comparison import Comparison
from .operations import sketched
from .trials import Trials

logger = logging.getLogger(__name__)

# The elements of all the results in a segment whose trials are still quick.
MAX_SEGMENT = 1 << 22
# No one block applies more weights than this.
BLOCK = 16

Diagnosed = tuple[Blame, Diagnosis]


class ByValue:
    """The two runs are made when the evidence is first asked for."""

    def __init__(self, trials: Trials, comparison: Comparison) -> None:
        self._trials, self._comparison = trials, comparison
        self.run: Sketchable | None = None  # the candidate's, once there is evidence
        self.has_left_some_out = False  # later places, which may yet be faults of their own
        model = trials.candidate.models[0]
        self.ref_weights = Holdings(comparison.modules.ref, trials.reference.read)
        self.cand_weights = Holdings(comparison.modules.cand, lambda w: model.read(w.name).values())

    @cached_property
    def evidence(self) -> Evidence | None:
        """None if a side shows no operations, or has too few digits to know a number by."""
        trials = self._trials
        if Capability.RECORD_OPS not in trials.can & trials.reference.side.can:
            return None
        if trials.digits.rough in HALF or trials.candidate.quantised or self._comparison.raised:
            return None
        try:
            with trials.on_equal_weights():
                return self._gather()
        except Exception:  # such as a call that cannot be made again
            logger.debug("the values of the two runs could not be compared", exc_info=True)
            return None

    def _gather(self) -> Evidence | None:
        trials, modules = self._trials, self._comparison.modules
        sides = trials.reference.side, trials.candidate
        in_float64 = all(side.arithmetic.runs_in_float64 for side in sides)
        path = self._worst_output()
        ref_steps = trials.reference.sketch(path, in_float64)
        if ref_steps is None:
            return None
        spec = trials.spec("to sample all that it computes")
        if in_float64 and not spec.upcast_from:
            spec = trials.spec(spec.why, upcast_from=precision_of(trials.candidate))
        cand = sketched(trials.candidate, spec, trials.outputs.of_candidate, path)
        if cand is None:
            return None
        self.run = cand.run

        least = LEAST_APART_IN_FLOAT64 if in_float64 else LEAST_APART
        error = np.nan_to_num(trials.outputs.error or 1, nan=1)
        tolerance = float(np.clip(error * OF_THE_ERROR, least, MOST_APART))
        ref = Sketch("reference", ref_steps, modules.ref)
        ref.counted = self._without_padding(ref)
        sketch = Sketch("candidate", cand.steps, modules.cand)
        sketch.verified = self._right_before_the_first_fault(sketch)
        return Evidence.at_its_sharpest(ref, sketch, tolerance, least)

    def _right_before_the_first_fault(self, cand: Sketch) -> set[int]:
        """The search has compared every element of these, which no sample can overrule."""
        comparison = self._comparison
        sound = takewhile(lambda match: comparison.kind(match) != "fault", comparison.errors)
        agreeing = (match for match in sound if comparison.kind(match) == "ok")
        taps = (match.tap for match in agreeing if match.links[0].alignment.covers_candidate)
        return {cand.whole_of(cand.by_tap[tap]) for tap in taps if tap in cand.by_tap}

    def _without_padding(self, ref: Sketch) -> dict[int, Array]:
        """New samples for the reference's results of which the outputs depend on only some rows."""
        samples = {}
        for index, mask in self._comparison.masks.items():
            activation = self._comparison.trace.activations[index]
            is_the_end = activation.tap == Tap("", 0, END, self._worst_output())
            step = len(ref.steps) - 1 if is_the_end else ref.by_tap.get(activation.tap)
            if step is not None and ref.size(step) == activation.size:
                counted = activation.kept.get()[np.broadcast_to(mask, activation.shape)]
                samples[ref.whole_of(step)] = largest_magnitudes(counted)
        return samples

    def _worst_output(self) -> str:
        errors = self._trials.outputs.errors
        paths = errors or self._comparison.trace.ends
        return max(paths, key=lambda path: errors.get(path, 0), default="")

    def step_of(self, tap: Tap) -> int | None:
        """In the candidate's sketch. None for a tensor that the worst output does not come from."""
        assert self.evidence is not None
        sketch = self.evidence.cand.sketch
        if tap.edge == END and tap.arg == self._worst_output():
            return len(sketch.steps) - 1
        return sketch.by_tap.get(tap)

    def agreeing_layers(self) -> set[str]:
        """The candidate's whose every weight is applied to give values that the reference has."""
        evidence, layer_of = self.evidence, self.cand_weights.layer_of
        if evidence is None:
            return set()
        sketch = evidence.cand.sketch
        agreeing: set[str] = set()
        doubted: set[str] = set()
        for landmark in sketch.landmarks:
            layers = {layer_of[name] for name in sketch.weights_of(landmark) if name in layer_of}
            agrees = any(map(evidence.walk.agrees, sketch.rest_of_layer(landmark)))
            (agreeing if agrees else doubted).update(layers)
        return agreeing - doubted

    def supported(self, blamed: list[Blame]) -> list[Blame]:
        """Without the pairs that are none, and the places that only inherit an error."""
        comparison = self._comparison
        is_plain = all(comparison.is_sure_pair(blame.match) for blame in blamed)
        # Between tensors of one shape, no length differs.
        is_plain = is_plain and not any(link.alignment.crops for link in comparison.links)
        if not blamed or is_plain or self._trials.outputs.agree or self.evidence is None:
            return blamed
        if other_length(self.evidence):
            return []  # every later tensor is cut to fit, and wrong at its edge
        real = [blame for blame in self._real_pairs(blamed) if not self._is_too_late(blame)]
        return self._without_heirs(self._without_echoes(real)) if self._trials.patched else real

    def _real_pairs(self, blamed: list[Blame]) -> Iterator[Blame]:
        """Behind the first fault no value agrees, so there a pair goes by its earlier namesakes."""
        refuted = set()
        for blame in blamed:
            tap = blame.match.tap
            name = pattern(tap.module), tap.edge, tap.arg
            if self._is_no_pair(blame) or self._is_of_other_calls(blame):
                refuted.add(name)
            elif name not in refuted or self.step_of(tap) not in self._behind_the_first_fault:
                yield blame

    @cached_property
    def _behind_the_first_fault(self) -> set[int]:
        evidence = self.evidence
        assert evidence is not None
        if evidence.parting is None:
            return set()
        landmark = evidence.parting.landmark
        return evidence.cand.sketch.descendants([landmark]) - {landmark}

    @cached_property
    def reached_round_the_patches(self) -> set[int]:
        """The steps that were wrong in the search too, because of the first fault."""
        evidence = self.evidence
        if evidence is None or evidence.parting is None:
            return set()
        sketch = evidence.cand.sketch
        patched = {self.step_of(match.tap) for match in self._comparison.errors}
        wrong = set(evidence.parting.wrong)
        for index in range(min(wrong), len(sketch.steps)):
            if any(source in wrong and source not in patched for source in sketch.inputs[index]):
                wrong.add(index)
        return wrong

    def credible(self, faults: list[Diagnosed]) -> list[Diagnosed]:
        """Where pairs are not sure, a later place needs more to show for it than an error."""
        kept = faults[:1]
        if any(self._comparison.is_sure_pair(b.match) and cause.confirmed for b, cause in kept):
            return faults  # the search has shown that it can pair these two models
        for fault in faults[1:]:
            if self._is_a_further_fault(fault, kept):
                kept.append(fault)
        if len(kept) == len(faults) or self.evidence is None:
            return faults
        self.has_left_some_out = True
        return kept

    def _is_a_further_fault(self, fault: Diagnosed, earlier: list[Diagnosed]) -> bool:
        blame, diagnosis = fault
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

    def _is_no_pair(self, blame: Blame) -> bool:
        """The two tensors are far apart, yet the candidate goes on to the reference's values."""
        assert self.evidence is not None
        match, comparison = blame.match, self._comparison
        if self.step_of(match.tap) not in self.evidence.outgrown or match not in comparison.actual:
            return False
        if not largest(comparison.errors[match]) > PLAINLY_APART:
            return False
        # A few wrong rows, or NaN, may be in no sample. Another order or sign changes them all.
        is_all_wrong = any(ALL_WRONG < error.whole < np.inf for error in comparison.errors[match])
        if is_all_wrong and self.step_of(match.tap) in self.evidence.mixed_rightly:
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

    def _is_of_other_calls(self, blame: Blame) -> bool:
        """Its values are right, and one side makes them in more calls, so a shape fit by chance."""
        assert self.evidence is not None
        step = self.step_of(blame.match.tap)
        if step is None or self._has_as_many_calls(blame):
            return False
        return self.evidence.walk.agrees(self.evidence.cand.sketch.whole_of(step))

    def _has_as_many_calls(self, blame: Blame) -> bool:
        match, comparison = blame.match, self._comparison
        ref_calls = len(comparison.trace.calls[match.activation.tap.module])
        return ref_calls == comparison.calls[match.tap.module]

    def _is_too_late(self, blame: Blame) -> bool:
        """Much of a large model lies before it unjudged, and each trial would run all that again.

        The values say more of where such a fault is, at a small share of the cost.
        """
        evidence = self.evidence
        assert evidence is not None
        step = self.step_of(blame.match.tap)
        if evidence.parting is None or step is None:
            return False
        sketch = evidence.cand.sketch
        patched = {self.step_of(match.tap) for match in self._comparison.errors} - {step}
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
        wrong = self.reached_round_the_patches
        reached = [blame for blame in blamed if self.step_of(blame.match.tap) in wrong]
        for heir in reached[1:]:
            logger.debug("%s reads values that an earlier fault made wrong", heir.match.tap)
        return [blame for blame in blamed if blame not in reached[1:]]
