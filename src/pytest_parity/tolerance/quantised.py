"""Keeps the error of a quantised side from being measured as rounding noise."""

from __future__ import annotations

from dataclasses import replace

from ..core.relative_error import RelativeError
from ..core.tensors import Array, Tensor
from ..core.thresholds import QUANTISED_CEILING
from ..core.tolerances import Measure, Measured
from ..runners.runner import Runner


def unless_quantised(measure: Measure, *sides: Runner) -> Measure:
    """One ulp can move a value to the next integer, and 16-bit noise is as large as such a step."""

    def capped(path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        measured = measure(path, ref, cand, mask)
        quantised = [side.label for side in sides if side.quantised]
        if not quantised or (measured and measured.cause == "training-mode"):
            return measured
        limit = RelativeError.even(QUANTISED_CEILING)
        if measured is None or measured.limit.whole > QUANTISED_CEILING:
            measured = Measured(limit, "no more than float32 rounding, as a side is quantised")
        detail = (
            f"the {quantised[0]} is quantised, so it is another model; give atol= to say how "
            "much error is acceptable. parity.bisect ranks the layers by the error that each adds"
        )
        return replace(measured, cause="precision", confirmed=False, detail=detail)

    return capped
