"""`precision`: values that passed through a coarser dtype."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..frameworks.programs import Op
from ..numerics.tensors import HALF, Tensor, roundoff
from .evidence import MIN_ELEMENTS, Evidence, Explanation
from .fitting import at

CAUSE = "precision"
_CASTS = ("to", "type", "type_as", "half", "bfloat16")
_WIDE = ("float32", "float64")


def narrowing_cast(evidence: Evidence) -> Iterator[Explanation]:
    program = evidence.program
    casts = [op for op in program.ops if _narrows(op)] if program else []
    for chosen in ([op] for op in casts) if len(casts) > 1 else ():
        yield from _without(evidence, chosen)
    if casts:
        yield from _without(evidence, casts)


def _narrows(op: Op) -> bool:
    casts = op.name in _CASTS or "dtype" in op.arguments
    return casts and op.dtype in HALF and any(i.dtype in _WIDE for i in op.inputs[:1])


def _without(evidence: Evidence, casts: list[Op]) -> Iterator[Explanation]:
    message = f"the cast to {casts[0].dtype}{at(casts[0])} loses digits that the reference keeps"
    edits = {op: op.inputs[0] if op.name in _CASTS else {"dtype": None} for op in casts}
    return evidence.edited(edits, CAUSE, message)


def coarser_grid(evidence: Evidence) -> Iterator[Explanation]:
    ours, theirs = (each.flat[evidence.sample] for each in (evidence.expected, evidence.actual))
    if len(np.unique(theirs)) < MIN_ELEMENTS or theirs.dtype.kind != "f":
        return
    for dtype in HALF[::-1]:
        rounded = Tensor.of(ours, dtype).values()
        fine = np.mean(rounded != ours) > 0.5
        close = np.linalg.norm(theirs - ours) < 4 * roundoff(dtype) * np.linalg.norm(ours)
        if fine and close and np.array_equal(Tensor.of(theirs, dtype).values(), theirs):
            whole = Tensor.of(evidence.expected, dtype).values()
            if evidence.repairs(evidence.expected + (evidence.actual - whole)):
                yield Explanation(
                    CAUSE, f"the candidate's values are the reference's in {dtype}", True
                )
            yield Explanation(CAUSE, f"the candidate's values all lie on the grid of {dtype}")
