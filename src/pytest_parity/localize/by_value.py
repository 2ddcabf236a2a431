"""The values of two whole runs, which need no pairing, and where the search's tensors lie there."""

from __future__ import annotations

import logging
from functools import cached_property
from itertools import takewhile

import numpy as np

from ..agreement.evidence import Evidence
from ..agreement.runs import Counted, Sketch
from ..agreement.units import Holdings
from ..backends.programs import Sketchable
from ..backends.protocol import Capability
from ..backends.sketches import energy_of, largest_magnitudes
from ..core.taps import END, Tap
from ..core.tensors import HALF
from ..core.thresholds import (
    LEAST_APART,
    LEAST_APART_IN_FLOAT64,
    MOST_APART,
    OF_THE_ERROR,
)
from ..limits.precision import precision_of
from .comparison import Comparison
from .operations import sketched
from .trials import Trials

logger = logging.getLogger(__name__)


class ByValue:
    """The two runs are made when the evidence is first asked for."""

    def __init__(self, trials: Trials, comparison: Comparison) -> None:
        self._trials, self.comparison = trials, comparison
        self.run: Sketchable | None = None  # the candidate's, once there is evidence
        model = trials.candidate.models[0]
        self.ref_weights = Holdings(comparison.modules.ref, trials.reference.read)
        self.cand_weights = Holdings(comparison.modules.cand, lambda w: model.read(w.name).values())

    def after(self, comparison: Comparison) -> ByValue:
        """For another matching of the same two runs."""
        later = ByValue(self._trials, comparison)
        later.run, later.evidence = self.run, self.evidence
        return later

    @cached_property
    def evidence(self) -> Evidence | None:
        """None if a side shows no operations, or has too few digits to know a number by."""
        trials = self._trials
        if Capability.RECORD_OPS not in trials.can & trials.reference.side.can:
            return None
        if trials.digits.rough in HALF or trials.candidate.quantised or self.comparison.raised:
            return None
        try:
            with trials.on_equal_weights():
                return self._gather()
        except Exception:  # such as a call that cannot be made again
            logger.debug("the values of the two runs could not be compared", exc_info=True)
            return None

    def _gather(self) -> Evidence | None:
        trials, modules = self._trials, self.comparison.modules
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
        ref.knows_its_padding = bool(self.comparison.hints.differentiable)
        sketch = Sketch("candidate", cand.steps, modules.cand)
        sketch.verified = self._right_before_the_first_fault(sketch)
        return Evidence.at_its_sharpest(ref, sketch, tolerance, least)

    def _right_before_the_first_fault(self, cand: Sketch) -> set[int]:
        """The search has compared every element of these, which no sample can overrule."""
        comparison = self.comparison
        sound = takewhile(lambda match: comparison.kind(match) != "fault", comparison.errors)
        agreeing = (match for match in sound if comparison.kind(match) == "ok")
        taps = (match.tap for match in agreeing if match.links[0].alignment.covers_candidate)
        return {cand.whole_of(cand.by_tap[tap]) for tap in taps if tap in cand.by_tap}

    def _without_padding(self, ref: Sketch) -> dict[int, Counted]:
        """For the reference's results of which the outputs depend on only some rows."""
        counted = {}
        for index, mask in self.comparison.masks.items():
            activation = self.comparison.trace.activations[index]
            is_the_end = activation.tap == Tap("", 0, END, self._worst_output())
            step = len(ref.steps) - 1 if is_the_end else ref.by_tap.get(activation.tap)
            if step is not None and ref.size(step) == activation.size:
                values = activation.kept.get()[np.broadcast_to(mask, activation.shape)]
                sample = largest_magnitudes(values)
                counted[ref.whole_of(step)] = Counted(sample, values.size, energy_of(values))
        return counted

    def _worst_output(self) -> str:
        errors = self._trials.outputs.errors
        paths = errors or self.comparison.trace.ends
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

    @cached_property
    def reached_round_the_patches(self) -> set[int]:
        """The steps that were wrong in the search too, because of the first fault."""
        evidence = self.evidence
        if evidence is None or evidence.parting is None:
            return set()
        sketch = evidence.cand.sketch
        patched = {self.step_of(match.tap) for match in self.comparison.errors}
        wrong = set(evidence.parting.wrong)
        for index in range(min(wrong), len(sketch.steps)):
            if any(source in wrong and source not in patched for source in sketch.inputs[index]):
                wrong.add(index)
        return wrong
