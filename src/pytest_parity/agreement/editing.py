"""Tries edits to the candidate's code where the values part, and judges each by value.

No tensor of the reference's is paired with the next layer's result. So an edit is right if that
result then has the values of a layer of the reference, which the candidate lacked until now.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..backends.sketches import KEPT, WholeRun, largest_magnitudes
from ..core.tensors import Array
from ..core.thresholds import NEARLY_REPRODUCED
from ..diagnose import OF_THE_CODE
from ..diagnose.calls import segment_inputs
from ..diagnose.diff import Diff, PairedSteps
from ..diagnose.engine import try_in_turn
from ..diagnose.fault import Explanation, Fault, FieldFactor, Idea, Repair
from ..diagnose.functions import FUNCTIONS, apply
from ..diagnose.words import at_frame, ratio_in_words
from .evidence import Evidence
from .lookup import Parting
from .pool import merged
from .runs import Sketch

# A number is fitted to so many of the largest values. Padding is seldom among so few.
FITTED_TO = 16
# Of all the results in an excerpt whose trials are still quick, in elements.
MAX_EXCERPT = 1 << 25
MAX_INPUTS = 3


@dataclass(frozen=True)
class Edited:
    explanation: Explanation
    calls: set[int]  # by their numbers, those that it changed


def repair_of_the_code(run: WholeRun, evidence: Evidence) -> Edited | None:
    """The first edit after which the next layer's result is the reference's, if any is.

    It counts only if the layer after that agrees too. To leave out a step that is merely too
    early, say, mends one layer alone.
    """
    parting, sketch = evidence.parting, evidence.cand.sketch
    if parting is None or evidence.ref_parting is None:
        return None
    near = sketch.end_of_layer(parting.landmark)
    later = sketch.landmarks & sketch.descendants([near]) - {near}
    far = sketch.end_of_layer(min(later)) if later else len(sketch.steps) - 1
    up_to_far = sketch.descendants([parting.landmark]) & sketch.ancestry([far])
    steps = up_to_far.union(parting.passed)
    if sum(map(sketch.size, steps & sketch.data)) > MAX_EXCERPT:
        return None
    excerpt = run.excerpt(set(map(sketch.call_of, steps)))
    numbers = {op: number for number, op in excerpt.calls.items()}
    to_near, to_far = (
        _Sampled(excerpt.calls[sketch.call_of(end)], excerpt.natives) for end in (near, far)
    )
    if to_near.result.shape is None or to_far.result.shape is None:
        return None  # a call with several results, such as a recurrent kernel
    fault = _FaultByValue(
        expected=_in_one_length(_next_of_the_reference(evidence.ref.sketch, evidence.ref_parting)),
        actual=to_near.run({}),
        mask=np.arange(KEPT) < FITTED_TO,
        excess=partial(_excess, evidence),
        program=to_near,
        operations=to_near,
        suspects=_in_the_program(evidence.suspects, to_near, numbers),
    )
    # A factor before a norm passes for another epsilon, and a wrong function for a missing one.
    hypotheses = [_factor_of_the_reference, *OF_THE_CODE, _function_of_the_reference]
    repair = try_in_turn(fault, hypotheses).explanation
    if repair is None or not repair.confirmed or repair.edits is None:
        return None
    if _excess(evidence, to_far.run(repair.edits)) > 1:
        return None
    return Edited(repair, {numbers[op] for op in repair.ops if op.function})


class _Sampled(Program):
    """Its result is known only by its largest magnitudes."""

    def run(self, edits: Edits, until: Op | None = None) -> Array:
        if until:
            return super().run(edits, until)
        values = super().run(edits)
        if not np.isfinite(values).all():  # a sample would hold only the rows that were spared
            return np.zeros(KEPT)
        return _in_one_length(largest_magnitudes(values))


def _in_one_length(sample: Array) -> Array:
    """The largest first, and zeros after the last."""
    return np.pad(sample[::-1], (0, KEPT - len(sample)))


@dataclass(frozen=True, eq=False)
class _FaultByValue(Fault):
    suspects: Diff | None = None

    @cached_property
    def diff(self) -> Diff | None:
        return self.suspects

    def distance(self, trial: Array | None) -> float:
        """Right values are not `expected` if one side has padding, or takes an item at a time."""
        if trial is not None and self.excess(trial) <= 1:
            return 0.0
        return super().distance(trial)


def _excess(evidence: Evidence, trial: Array) -> float:
    """Zero for the right values, and over any limit for others."""
    found = evidence.cand.pool.find(trial[trial > 0][::-1])
    # Nothing is allowed for padding, since an edit may mend only some rows.
    if found is None or found.share < NEARLY_REPRODUCED:
        return np.inf
    # An edit that leaves the layer out hands on values that the reference has before its own.
    ref, parting = evidence.ref, evidence.ref_parting
    assert parting is not None
    before = ref.sketch.ancestry([parting.landmark]) - {parting.landmark}
    is_new = any(ref.share(step) < NEARLY_REPRODUCED for step in found.steps)
    return 0.0 if is_new and before.isdisjoint(found.steps) else np.inf


def _next_of_the_reference(sketch: Sketch, parting: Parting) -> Array:
    """The sample of its next layer's result, for all the items if it takes them in turn."""
    end = sketch.end_of_layer(parting.landmark)
    loop = next((loop for loop in sketch.loops if end in loop), (end,))
    return merged([sketch.pooled[step] for step in loop])


def _in_the_program(suspects: Diff, program: Program, numbers: dict[Op, int]) -> Diff:
    """With each step's call numbered as in the excerpt, and not as in the whole run."""
    indices = {numbers[op]: index for index, op in enumerate(program.ops) if op in numbers}
    steps = [
        step._replace(op=None if step.op is None else indices.get(step.op))
        for step in suspects.cand.steps
    ]
    calls = {index: program.ops[step.op] for index, step in enumerate(steps) if step.op is not None}
    masks = frozenset(index for index, op in calls.items() if op.dtype == "bool")
    return Diff(suspects.ref, replace(suspects.cand, steps=steps, masks=masks))


def _factor_of_the_reference(fault: Fault) -> Iterator[Idea]:
    """One that only the reference applies to the last values that agree."""
    assert fault.diff is not None
    ref = fault.diff.ref
    for given, index in itertools.product(_last_that_agree(fault), ref.first):
        if factor := _factor_of(ref, index):
            words = ratio_in_words(factor, fault.nearby_lengths)
            message = f"the reference also multiplies by {words}{at_frame(ref.steps[index].stack)}"
            edits = {given: partial(np.multiply, factor)}
            yield Repair(edits, "scale", message, wants=FieldFactor(factor))


def _function_of_the_reference(fault: Fault) -> Iterator[Idea]:
    for given, name in itertools.product(_last_that_agree(fault), FUNCTIONS):
        message = f"the reference also applies {name}"
        yield Repair({given: partial(apply, name)}, "missing-op", message)


def _last_that_agree(fault: Fault) -> list[Op]:
    assert fault.program is not None
    return segment_inputs(fault.program)[:MAX_INPUTS]


def _factor_of(side: PairedSteps, index: int) -> float | None:
    """By which a product or a quotient has changed the largest value."""
    step = side.steps[index]
    operands = [source for source in step.inputs if source in side.data]
    if step.name not in ("mul", "div") or len(operands) != 1:
        return None
    before, after = side.values(operands[0]), side.values(index)
    if before is None or after is None or not (before.size and after.size):
        return None
    return float(after[-1] / before[-1])
