"""Where in a tensor the error lies."""

from __future__ import annotations

import numpy as np

from ..core.tensors import Array
from .fault import Fault

# A slice whose worst error is under this share of the tensor's worst is taken to agree.
QUIET = 2e-3
_LISTED = 5
_BINS = 24
_LEVELS = " .:-=+*#"


def worst_along(fault: Fault, axis: int) -> Array:
    """The largest error at each index of the axis."""
    error = fault.error
    others = tuple(other for other in range(error.ndim) if other != axis)
    return np.asarray(np.nan_to_num(np.maximum(error.max(axis=others), -error.min(axis=others))))


def differing(fault: Fault, axis: int) -> Array:
    """For each index of the axis, whether it does."""
    worst = worst_along(fault, axis)
    return np.asarray(worst > QUIET * worst.max())


def first_differing(fault: Fault, axis: int) -> int:
    return int(differing(fault, axis).argmax())


def shape_of_error(fault: Fault) -> tuple[str, ...]:
    """A line for each axis: batch rows, positions and channels, in whatever order they come."""
    lines = []
    for axis, length in enumerate(fault.actual.shape):
        worst = worst_along(fault, axis)
        if length > 1 and worst.any():
            indices = f"{_which_differ(worst)}, most at {worst.argmax()}"
            lines.append(f"error along axis {axis}: |{_bar(worst)}| {indices}")
    return tuple(lines)


def _which_differ(worst: Array) -> str:
    wrong, length = np.flatnonzero(worst > QUIET * worst.max()), len(worst)
    if len(wrong) == length:
        return f"all {length:,} differ"
    if len(wrong) > 2 and wrong[-1] - wrong[0] == len(wrong) - 1:
        return f"only {wrong[0]} to {wrong[-1]} of {length:,} differ"
    if len(wrong) <= _LISTED:
        return f"only at {', '.join(map(str, wrong))} of {length:,}"
    return f"{len(wrong):,} of {length:,} differ"


def _bar(worst: Array) -> str:
    bins = np.array([part.max() for part in np.array_split(worst, min(len(worst), _BINS))])
    levels = np.ceil(bins / bins.max() * (len(_LEVELS) - 1) - QUIET).astype(int)
    return "".join(_LEVELS[level] for level in levels)
