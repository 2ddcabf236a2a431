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
    error = fault.error
    others = tuple(each for each in range(error.ndim) if each != axis)
    return np.asarray(np.nan_to_num(np.maximum(error.max(axis=others), -error.min(axis=others))))


def differing(fault: Fault, axis: int) -> Array:
    worst = worst_along(fault, axis)
    return np.asarray(worst > QUIET * worst.max())


def first_differing(fault: Fault, axis: int) -> int:
    return int(differing(fault, axis).argmax())


def shape_of_error(fault: Fault) -> tuple[str, ...]:
    """A line for each axis: batch rows, positions and channels, in whatever order they come."""
    lines = []
    for axis, length in enumerate(fault.actual.shape):
        worst = worst_along(fault, axis)
        if length < 2 or not worst.any():
            continue
        wrong = np.flatnonzero(worst > QUIET * worst.max())
        if len(wrong) == length:
            which = f"all {length:,} differ"
        elif len(wrong) > 2 and wrong[-1] - wrong[0] == len(wrong) - 1:
            which = f"only {wrong[0]} to {wrong[-1]} of {length:,} differ"
        elif len(wrong) <= _LISTED:
            which = f"only at {', '.join(map(str, wrong))} of {length:,}"
        else:
            which = f"{len(wrong):,} of {length:,} differ"
        bins = np.array([part.max() for part in np.array_split(worst, min(length, _BINS))])
        levels = np.ceil(bins / bins.max() * (len(_LEVELS) - 1) - QUIET).astype(int)
        bar = "".join(_LEVELS[level] for level in levels)
        lines.append(f"error along axis {axis}: |{bar}| {which}, most at {worst.argmax()}")
    return tuple(lines)
