"""`precision`: values that passed through a coarser dtype."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..backends.programs import Op
from ..core.tensors import HALF, Array, Tensor, roundoff
from ..verdict.causes import Cause
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair
from .words import at

CAUSE: Cause = "precision"
_CASTS = ("to", "type", "type_as", "half", "bfloat16")
_FULL = ("float32", "float64")


def narrowing_cast(fault: Fault) -> Iterator[Idea]:
    """Each cast to 16 bits is left out alone, and then all of them."""
    casts = [op for op in fault.calls if _narrows(op)]
    for cast in casts:
        yield _without([cast])
    if len(casts) > 1:
        yield _without(casts)


def _narrows(op: Op) -> bool:
    casts = op.name in _CASTS or "dtype" in op.arguments
    from_full = bool(op.inputs) and op.inputs[0].dtype in _FULL
    return casts and from_full and op.dtype in HALF


def _without(casts: list[Op]) -> Repair:
    message = f"the cast to {casts[0].dtype}{at(casts[0])} loses digits that the reference keeps"
    edits = {op: op.inputs[0] if op.name in _CASTS else {"dtype": None} for op in casts}
    return Repair(edits, CAUSE, message)


def coarser_grid(fault: Fault) -> Iterator[Idea]:
    ref, cand = fault.expected.flat[fault.sample], fault.actual.flat[fault.sample]
    if len(np.unique(cand)) < MIN_ELEMENTS or cand.dtype.kind != "f":
        return
    for dtype in reversed(HALF):
        if not _looks_rounded(ref, cand, dtype):
            continue
        # Rounding cannot be undone, so the trial is off by all that it does not explain.
        trial = fault.expected + (fault.actual - _in(dtype, fault.expected))
        if fault.repairs(trial):
            yield Repair(trial, CAUSE, f"the candidate's values are the reference's in {dtype}")
        yield Guess(CAUSE, f"the candidate's values all lie on the grid of {dtype}")


def _looks_rounded(ref: Array, cand: Array, dtype: str) -> bool:
    ref_is_finer = np.mean(_in(dtype, ref) != ref) > 0.5
    are_close = np.linalg.norm(cand - ref) < 4 * roundoff(dtype) * np.linalg.norm(ref)
    return bool(ref_is_finer and are_close and np.array_equal(_in(dtype, cand), cand))


def _in(dtype: str, values: Array) -> Array:
    return Tensor.of(values, dtype).values()
