"""`non-finite` and `training-mode`: faults that hide every other."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from ..backends.programs import Edits, Op, Program
from .attention import HIDDEN
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair
from .fitting import at, numbers
from .weights import right_weights


def non_finite(fault: Fault) -> Iterator[Idea]:
    program = fault.program
    if np.isfinite(fault.error).all() or not np.isfinite(fault.expected).all():
        return
    message = "the candidate has NaN or infinity where the reference is finite"
    first = program and _first_non_finite(program)
    if program and first:
        message = f"finite values turn to NaN or infinity in {first.name}{at(first)}"
        fills: Edits = {
            op: {key: HIDDEN}
            for op in program.ops
            for key, value in numbers(program, op)
            if value == -math.inf
        }
        if fills and first.name == "softmax":
            remedy = ", on a row that is all -inf; mask with a large finite number"
            yield Repair(fills, "non-finite", message + remedy)
    yield Guess("non-finite", message)


def _first_non_finite(program: Program) -> Op | None:
    floats = [op for op in program.ops if op.function and op.shape and "float" in op.dtype]
    for test in (np.isnan, np.isposinf):  # a mask is made of -inf on purpose
        for op in floats:
            if test(program.value(op)).any():
                return op
    return None


def training_mode(fault: Fault) -> Iterator[Idea]:
    site, program = fault.site, fault.program
    if site is None:
        return
    edits = {op: edit for op in (program.ops if program else ()) if (edit := _switched_off(op))}
    remedy = "call .eval()" if site.layer.training else "pass it the model's training flag"
    if edits:
        op = next(iter(edits))
        message = f"{op.name}{at(op)} runs as in training; {remedy}"
        yield Repair({**edits}, "training-mode", message)
        if "norm" in op.name.lower():
            # Its running statistics have moved with every run since.
            if repaired := right_weights(fault, {**edits}):
                yield Repair(repaired[1], "training-mode", message)
            yield Guess("training-mode", message)
    elif program and program.result.shape is None and not site.layer.weights:
        again = fault.rerun({program.result: {}})
        if again is not None and not np.array_equal(again, fault.actual, equal_nan=True):
            message = f"{site.layer.type} gives another result each time; make it heed training="
            yield Repair({program.result: program.ops[0]}, "training-mode", message)
            yield Guess("training-mode", message)
    elif site.layer.training and (site.layer.kind == "batch-norm" or "Drop" in site.layer.type):
        yield Guess("training-mode", f"{site.layer.type} is in training mode; {remedy}")


def dropped_out(fault: Fault) -> Iterator[Idea]:
    """Each wrong element is zero, or larger by one factor."""
    ref, cand = (each.flat[fault.sample] for each in (fault.expected, fault.actual))
    wrong = ~np.isclose(cand, ref, rtol=1e-2, atol=0) & (ref != 0)
    ratios = cand[wrong] / ref[wrong]
    kept = ratios[ratios != 0]
    if MIN_ELEMENTS <= len(kept) < len(ratios) and 1 < kept.max() < kept.min() * 1.02:
        rate = 1 - 1 / np.median(kept)
        message = f"the candidate's values are the reference's after a dropout of {rate:.2g}"
        yield Guess("training-mode", message)


def _switched_off(op: Op) -> dict[int | str, object] | None:
    if op.name == "scaled_dot_product_attention" and op.argument("dropout_p"):
        return {op.key("dropout_p"): 0.0}
    key = "train" if "train" in op.arguments else op.key("training")
    off = 0 in (op.arguments.get(name) for name in ("p", "dropout_p"))
    return {key: False} if op.arguments.get(key) is True and not off else None
