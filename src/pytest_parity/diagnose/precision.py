"""`precision`: values that passed through a coarser dtype."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..backends.programs import Op
from ..core.tensors import HALF, Tensor, roundoff
from ..verdict.causes import Cause
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair
from .fitting import at

CAUSE: Cause = "precision"
_CASTS = ("to", "type", "type_as", "half", "bfloat16")
_FULL = ("float32", "float64")


def narrowing_cast(fault: Fault) -> Iterator[Idea]:
    program = fault.program
    casts = [op for op in program.ops if _narrows(op)] if program else []
    for chosen in ([op] for op in casts) if len(casts) > 1 else ():
        yield from _without(fault, chosen)
    if casts:
        yield from _without(fault, casts)


def _narrows(op: Op) -> bool:
    casts = op.name in _CASTS or "dtype" in op.arguments
    return casts and op.dtype in HALF and any(i.dtype in _FULL for i in op.inputs[:1])


def _without(fault: Fault, casts: list[Op]) -> Iterator[Idea]:
    message = f"the cast to {casts[0].dtype}{at(casts[0])} loses digits that the reference keeps"
    edits = {op: op.inputs[0] if op.name in _CASTS else {"dtype": None} for op in casts}
    yield Repair(edits, CAUSE, message)


def coarser_grid(fault: Fault) -> Iterator[Idea]:
    ref, cand = (each.flat[fault.sample] for each in (fault.expected, fault.actual))
    if len(np.unique(cand)) < MIN_ELEMENTS or cand.dtype.kind != "f":
        return
    for dtype in HALF[::-1]:
        rounded = Tensor.of(ref, dtype).values()
        fine = np.mean(rounded != ref) > 0.5
        close = np.linalg.norm(cand - ref) < 4 * roundoff(dtype) * np.linalg.norm(ref)
        if fine and close and np.array_equal(Tensor.of(cand, dtype).values(), cand):
            whole = Tensor.of(fault.expected, dtype).values()
            if fault.repairs(trial := fault.expected + (fault.actual - whole)):
                yield Repair(trial, CAUSE, f"the candidate's values are the reference's in {dtype}")
            yield Guess(CAUSE, f"the candidate's values all lie on the grid of {dtype}")
