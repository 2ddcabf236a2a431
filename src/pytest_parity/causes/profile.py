"""Where in a tensor the error lies."""

from __future__ import annotations

import numpy as np

from ..numerics.tensors import Array
from .evidence import Evidence

# A slice whose worst error is under this share of the tensor's worst is taken to agree.
QUIET = 2e-3
_LISTED = 5
_BINS = 24
_LEVELS = " .:-=+*#"


def worst_along(evidence: Evidence, axis: int) -> Array:
    error = evidence.error
    others = tuple(each for each in range(error.ndim) if each != axis)
    return np.asarray(np.nan_to_num(np.maximum(error.max(axis=others), -error.min(axis=others))))


def differing(evidence: Evidence, axis: int) -> Array:
    worst = worst_along(evidence, axis)
    return np.asarray(worst > QUIET * worst.max())


def first_differing(evidence: Evidence, axis: int) -> int:
    return int(differing(evidence, axis).argmax())


def shape_of_error(evidence: Evidence) -> tuple[str, ...]:
    """A line for each axis: batch rows, positions and channels, in whatever order they come."""
    lines = []
    for axis, length in enumerate(evidence.actual.shape):
        worst = worst_along(evidence, axis)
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
