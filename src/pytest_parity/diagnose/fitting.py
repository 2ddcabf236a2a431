"""Fits numbers to a fault: one inside a segment, or a line for each channel of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..backends.programs import Edits
from ..core.tensors import Array
from .fault import Fault

MAX_STEPS = 8
# A number is the wrong one to fit unless its first step promises to remove this much error.
PROMISE = 0.3
# Two numbers this close are the same, for the purpose of naming one.
SAME = 2e-4
# A number for each channel must be fitted to at least this many rows to prove anything.
MIN_ROWS = 4
MAX_ROWS = 256


def fit(fault: Fault, edit: Callable[[float], Edits], start: float, second: float) -> float | None:
    """The number whose edit leaves the least error, by secants from two guesses.

    None if the error does not depend on that number, or the segment cannot be run with it.
    """
    at_start, at_second = fault.rerun(edit(start)), fault.rerun(edit(second))
    if at_start is None or at_second is None:
        return None
    previous, previous_left = start, fault.residual(at_start)
    best, best_left = second, fault.residual(at_second)
    for step in range(MAX_STEPS):
        if previous_left @ previous_left < best_left @ best_left:
            previous, best = best, previous
            previous_left, best_left = best_left, previous_left
        move = _secant_move((best_left - previous_left) / (best - previous), best_left)
        if move is None or best + move == best:
            return None if step == 0 else best
        result = fault.rerun(edit(best + move))
        if result is None:
            return None
        previous, previous_left = best, best_left
        best, best_left = best + move, fault.residual(result)
    return best


def _secant_move(slope: Array, residual: Array) -> float | None:
    """The least-squares change to the number, unless it would remove little of the residual."""
    steepness = slope @ slope
    if not 0 < steepness < math.inf:
        return None
    move = -float(slope @ residual / steepness)
    if move**2 * steepness < PROMISE**2 * (residual @ residual):
        return None
    return move


def same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=SAME)


def rounded(number: float, digits: int) -> float:
    """To so many significant digits, as a person would have written it."""
    return float(f"{number:.{digits}g}")


def rows_along(array: Array, axis: int, mask: Array | None = None) -> Array:
    """A matrix with a column for each index of `axis`, of some of the rows that count whole."""
    array = np.moveaxis(array, axis, -1)
    whole = np.ones(array.shape[:-1], bool) if mask is None else mask.all(axis=axis)
    stride = max(1, np.count_nonzero(whole) // MAX_ROWS)
    chosen = tuple(indices[::stride] for indices in np.nonzero(whole))
    return array[chosen].astype(np.float64)


def fit_lines(x: Array, y: Array) -> tuple[Array, Array]:
    """For each column, the slope and the intercept that best take `x` to `y`."""
    centred = x - x.mean(axis=0)
    slopes = (centred * y).sum(axis=0) / (centred * centred).sum(axis=0)
    return slopes, (y - slopes * x).mean(axis=0)


def laid_along(vector: Array, axis: int | None, ndim: int) -> Array:
    """Shaped to broadcast along one axis of a tensor. With no axis, it is a single number."""
    return vector.reshape([-1 if index == axis else 1 for index in range(ndim)])
