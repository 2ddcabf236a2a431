"""The cause of a difference between two tensors of one shape, with no model to look into."""

from __future__ import annotations

from functools import cache

import numpy as np

from ..core.relative_error import RelativeError, relative_error
from ..core.spans import BLOCK, spans
from ..core.tensors import Array, Resident, Tensor, kind_of
from ..results import Row
from .engine import Diagnosis, diagnose
from .fault import Fault

# Each trial copies the tensor, and beyond this that would cost more than the comparison did.
MAX_ELEMENTS = 1 << 24


def diagnose_values(ref: Tensor, cand: Tensor, leading: Array | None, row: Row) -> Diagnosis:
    """`leading` is a mask over the first axes."""
    allowed = row.allowed
    numeric = kind_of(ref.dtype) in ("float", "integer") and 1 < ref.size <= MAX_ELEMENTS
    on_device = isinstance(ref, Resident) or isinstance(cand, Resident)
    if not numeric or on_device or allowed is None:
        return Diagnosis()
    expected, actual = (_as_floats(each) for each in (ref, cand))
    mask = None
    if leading is not None:
        mask = np.broadcast_to(leading.T, expected.shape[::-1]).T

    @cache
    def limit() -> RelativeError:
        """No looser than the one that was measured, or that the chosen metric implies."""
        return relative_error(ref, cand, mask) * (1 / (row.used or np.inf))

    def excess(trial: Array) -> float:
        if trial is actual:
            return np.inf
        if row.metric == "max" and allowed.source != "measured":
            for _, at in spans(expected.shape, BLOCK):
                close = np.isclose(trial[at], expected[at], allowed.rtol, allowed.atol)
                if not close.all(where=True if mask is None else mask[at]):
                    return 2.0
            return 0.0
        error = relative_error(ref, Tensor.of(trial), mask)
        return 0.0 if error & limit() == error else 2.0

    return diagnose(Fault(expected, actual, mask, excess))


def _as_floats(tensor: Tensor) -> Array:
    values = tensor.values()
    return np.ascontiguousarray(values, np.result_type(values, np.float32))
