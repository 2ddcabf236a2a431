"""`non-finite` and `training-mode`: faults that hide every other."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..backends.programs import Edits, Op, Program
from ..core.modules import Layer
from ..verdict.causes import Cause
from .attention import FUSED, HIDDEN
from .calls import ArgumentKey, is_float, numbers
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair
from .weights import right_weights
from .words import at

TRAINING: Cause = "training-mode"


def non_finite(fault: Fault) -> Iterator[Idea]:
    if np.isfinite(fault.error).all() or not np.isfinite(fault.expected).all():
        return
    program = fault.program
    first = _first_non_finite(program) if program else None
    if program is None or first is None:
        yield Guess("non-finite", "the candidate has NaN or infinity where the reference is finite")
        return
    message = f"finite values turn to NaN or infinity in {first.name}{at(first)}"
    if first.name == "softmax" and (fills := _with_finite_fills(program)):
        remedy = ", on a row that is all -inf; mask with a large finite number"
        yield Repair(fills, "non-finite", message + remedy)
    yield Guess("non-finite", message)


def _first_non_finite(program: Program) -> Op | None:
    floats = [op for op in program.ops if op.function and op.shape and is_float(op)]
    for test in (np.isnan, np.isposinf):  # a mask is made of -inf on purpose
        for op in floats:
            if test(program.value(op)).any():
                return op
    return None


def _with_finite_fills(program: Program) -> Edits:
    edits: Edits = {}
    for op in program.ops:
        for key, value in numbers(program, op):
            if value == -math.inf:
                edits[op] = {key: HIDDEN}
    return edits


def training_mode(fault: Fault) -> Iterator[Idea]:
    if fault.site is None:
        return
    program, layer = fault.program, fault.site.layer
    remedy = "call .eval()" if layer.training else "pass it the model's training flag"
    edits: Edits = {op: change for op in fault.calls if (change := _switched_off(op))}
    if edits:
        yield from _with_flags_off(fault, edits, remedy)
    elif program and program.result.shape is None and not layer.weights:
        yield from _random_layer(fault, program, layer)
    elif layer.training and (layer.kind == "batch-norm" or "Drop" in layer.type):
        yield Guess(TRAINING, f"{layer.type} is in training mode; {remedy}")


def _switched_off(op: Op) -> dict[ArgumentKey, object] | None:
    """The argument that would make it run as in evaluation, if it does not."""
    if op.name == FUSED and op.argument("dropout_p"):
        return {op.key("dropout_p"): 0.0}
    if op.arguments.get("p") == 0 or op.arguments.get("dropout_p") == 0:
        return None
    key = "train" if "train" in op.arguments else op.key("training")
    return {key: False} if op.arguments.get(key) is True else None


def _with_flags_off(fault: Fault, edits: Edits, remedy: str) -> Iterator[Idea]:
    op = next(iter(edits))
    message = f"{op.name}{at(op)} runs as in training; {remedy}"
    yield Repair(edits, TRAINING, message)
    if "norm" in op.name.lower():
        # Its running statistics have moved with every run since.
        if repair := right_weights(fault, edits):
            yield Repair(repair.trial, TRAINING, message)
        yield Guess(TRAINING, message)


def _random_layer(fault: Fault, program: Program, layer: Layer) -> Iterator[Idea]:
    """A Keras layer is one call, which may drop values whatever it is told."""
    again = fault.rerun({program.result: {}})
    if again is not None and not np.array_equal(again, fault.actual, equal_nan=True):
        message = f"{layer.type} gives another result each time; make it heed training="
        yield Repair({program.result: program.ops[0]}, TRAINING, message)
        yield Guess(TRAINING, message)


def dropped_out(fault: Fault) -> Iterator[Idea]:
    """Each wrong element is zero, or larger by one factor."""
    ref, cand = fault.expected.flat[fault.sample], fault.actual.flat[fault.sample]
    wrong = ~np.isclose(cand, ref, rtol=1e-2, atol=0) & (ref != 0)
    ratios = cand[wrong] / ref[wrong]
    kept = ratios[ratios != 0]
    some_are_dropped = len(kept) < len(ratios)
    if some_are_dropped and len(kept) >= MIN_ELEMENTS and 1 < kept.max() < kept.min() * 1.02:
        rate = 1 - 1 / np.median(kept)
        message = f"the candidate's values are the reference's after a dropout of {rate:.2g}"
        yield Guess(TRAINING, message)
