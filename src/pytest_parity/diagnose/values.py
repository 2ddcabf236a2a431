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
# A trial is only held against the row's limit, so its share of that is one of these.
_PASSES, _FAILS = 0.0, 2.0


def diagnose_values(ref: Tensor, cand: Tensor, leading: Array | None, row: Row) -> Diagnosis:
    """`leading` is a mask over the first axes."""
    allowed = row.allowed
    if allowed is None or not _can_be_examined(ref, cand):
        return Diagnosis()
    expected, actual = _as_floats(ref), _as_floats(cand)
    mask = None if leading is None else np.broadcast_to(leading.T, expected.shape[::-1]).T

    @cache
    def limit() -> RelativeError:
        """No looser than the one that was measured, or that the chosen metric implies."""
        return relative_error(ref, cand, mask) * (1 / (row.used or np.inf))

    def passes(trial: Array) -> bool:
        if row.metric == "max" and allowed.source != "measured":
            return _all_close(trial, expected, mask, allowed.rtol, allowed.atol)
        error = relative_error(ref, Tensor.of(trial), mask)
        return error & limit() == error  # the lesser of the two, by every measure

    def excess(trial: Array) -> float:
        if trial is actual:  # the row has failed already
            return np.inf
        return _PASSES if passes(trial) else _FAILS

    return diagnose(Fault(expected, actual, mask, excess))


def _can_be_examined(ref: Tensor, cand: Tensor) -> bool:
    on_device = isinstance(ref, Resident) or isinstance(cand, Resident)
    numeric = kind_of(ref.dtype) in ("float", "integer")
    return numeric and not on_device and 1 < ref.size <= MAX_ELEMENTS


def _as_floats(tensor: Tensor) -> Array:
    values = tensor.values()
    return np.ascontiguousarray(values, np.result_type(values, np.float32))


def _all_close(trial: Array, expected: Array, mask: Array | None, rtol: float, atol: float) -> bool:
    """A block at a time, so that a wrong trial is soon given up."""
    for _, block in spans(expected.shape, BLOCK):
        close = np.isclose(trial[block], expected[block], rtol, atol)
        if not close.all(where=True if mask is None else mask[block]):
            return False
    return True
