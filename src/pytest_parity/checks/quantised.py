"""Keeps the error of a quantised side from being measured as rounding noise."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ..frameworks.local import LocalModel
from ..models.sides import Side
from ..numerics.spread import Spread
from ..numerics.tensors import Array, Tensor
from ..numerics.tolerances import Measured
from .rows import Measure

# Over float32's noise, for a stage that runs only float layers; far under a step of 8 bits (4e-3).
CEILING = 1e-4


def unless_quantised(measure: Measure, *sides: Side) -> Measure:
    """One ulp can move a value to the next integer, and 16-bit noise is as large as such a step."""

    @cache
    def quantised() -> list[str]:
        return [
            side.label
            for side in sides
            for model in side.models
            if isinstance(model, LocalModel) and model.layers()[0].settings.get("quantised")
        ]

    def capped(path: str, ref: Tensor, cand: Tensor, mask: Array | None) -> Measured | None:
        measured = measure(path, ref, cand, mask)
        if not quantised() or (measured and measured.cause == "training-mode"):
            return measured
        limit = Spread.even(CEILING)
        if measured is None or measured.limit.whole > CEILING:
            measured = Measured(limit, "no more than float32 rounding, as a side is quantised")
        detail = (
            f"the {quantised()[0]} is quantised, so it is another model; give atol= to say how "
            "much error is acceptable. parity.bisect ranks the layers by the error that each adds"
        )
        return replace(measured, cause="precision", confirmed=False, detail=detail)

    return capped
