"""The limit for a 16-bit output whose terms cancel, as they may in a classifier's two logits.

Its noise is then over the ceiling, as if the reruns had computed something else. The finer side
tells how far the terms cancel, so that careless 16-bit code gains nothing by its own noise.
"""

from __future__ import annotations

from dataclasses import replace

from ..core.relative_error import RelativeError
from ..core.tensors import roundoff
from .half_precision import Logic, compare_logic
from .ladder import (
    FLOAT64,
    ONE_ULP,
    TERMS_THAT_CANCEL,
    Limit,
    Noise,
    is_few,
    limit_from,
    unseen_below,
)
from .precision import Rounding
from .side_output import Observed, SideOutput


def where_terms_cancel(coarse: SideOutput, fine: SideOutput, plan: Rounding | None) -> Limit | None:
    """None if the reruns show a fault, or do not show that the terms cancel."""
    logic = compare_logic_however_noisy(coarse, fine, plan)
    if logic is None:
        return _without_float64(coarse, fine) if is_few(coarse.elements) else None
    size = _scaled_response(fine, coarse.digits) if logic.agrees else None
    if size is None:
        return None
    limit = limit_from(Noise(size, TERMS_THAT_CANCEL, fine.label, dtype=coarse.digits))
    return Limit(limit.value, f"{limit.basis}; in float64 the two agree", logic.limit.gap)


def compare_logic_however_noisy(
    coarse: SideOutput, fine: SideOutput, plan: Rounding | None
) -> Logic | None:
    coarse = replace(coarse, may_cancel=True)
    fine = replace(fine, may_cancel=fine.is_lossy)
    size = coarse.rounding_noise() if plan else None
    if size is None:
        return None
    return compare_logic(Observed(coarse.as_noise(size, FLOAT64), coarse, fine), plan)


def _without_float64(coarse: SideOutput, fine: SideOutput) -> Limit | None:
    """As for an ONNX graph. A response over the ceiling counts as far as both sides have it."""
    if fine.is_lossy or coarse.response() is not None:
        return None
    of_coarse = replace(coarse, may_cancel=True).response()
    of_fine = _scaled_response(fine, coarse.digits) if of_coarse else None
    if of_coarse is None or of_fine is None:
        return None
    limit = limit_from(coarse.as_noise(of_coarse & of_fine, ONE_ULP))
    return replace(limit, gap=unseen_below(coarse.digits, ", and that is large where terms cancel"))


def _scaled_response(fine: SideOutput, dtype: str) -> RelativeError | None:
    """How far it would move for one ulp of `dtype`."""
    response = replace(fine, may_cancel=fine.is_lossy).response()
    if response is None:
        return None
    return response * (roundoff(dtype) / roundoff(fine.digits))
