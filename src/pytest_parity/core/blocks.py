"""Sums over one block of two tensors: quickly in float32, or exactly in float64."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, Sequence

import numpy as np

from .tensors import Array, ArrayLibrary

# An element that float32 arithmetic finds this close to its limit is judged again in float64.
MARGIN = 2.0**-20
# Squares and ratios of numbers in this range stay well inside float32's own.
SMALLEST, LARGEST = 1e-15, 1e15


class Sums(NamedTuple):
    """Of the elements that are finite on both sides, with counts of the rest."""

    max: float
    total: float
    ref_ref: float
    ref_diff: float
    diff_diff: float
    used: float  # the largest share of its allowance that an element took
    over: int = 0  # outside atol + rtol * |ref|, counting `non_finite`
    excess: float = 0.0  # the largest |diff| - rtol * |ref|, if any element is over
    non_finite: int = 0  # NaN, or an infinity that the other side lacks


def combined(blocks: Sequence[Sums]) -> Sums:
    """The sums over all of these blocks."""
    if len(blocks) == 1:  # as for any small tensor, where this step would show in the time
        return blocks[0]
    return Sums(
        max=max((block.max for block in blocks), default=0.0),
        total=sum(block.total for block in blocks),
        ref_ref=sum(block.ref_ref for block in blocks),
        ref_diff=sum(block.ref_diff for block in blocks),
        diff_diff=sum(block.diff_diff for block in blocks),
        used=max((block.used for block in blocks), default=0.0),
        over=sum(block.over for block in blocks),
        excess=max((block.excess for block in blocks), default=0.0),
        non_finite=sum(block.non_finite for block in blocks),
    )


def quickly(r: Any, c: Any, atol: float, rtol: float, on: ArrayLibrary) -> Sums | None:
    """For flat float32 arrays. None if they hold anything that float32 cannot judge."""
    xp = on.library
    diff = c - r
    ref_ref, ref_diff, diff_diff = float(r @ r), float(r @ diff), float(diff @ diff)
    size = xp.abs(diff, out=diff)
    top = float(size.max())
    squares_fit = SMALLEST**2 < ref_ref < math.inf
    if not squares_fit or not all(map(is_safe, (top, atol, rtol))):
        return None

    # An element is over if its ratio is over the bound. Dividing through by rtol leaves |ref|
    # unrounded, however small it is.
    ratio, bound, highest = size, atol, top
    if rtol and top:
        ratio, bound = xp.abs(r), rtol
        ratio += atol / rtol
        highest = float(xp.divide(size, ratio, out=ratio).max())
        if math.isnan(highest):  # 0/0
            ratio[size == 0] = 0
            highest = float(ratio.max())
    used = _share(highest, bound)
    sums = Sums(top, on.total(size), ref_ref, ref_diff, diff_diff, used)
    if used < 1 - MARGIN:
        return sums

    plainly_over = ratio > bound * (1 + MARGIN)
    perhaps_over = ratio > bound * (1 - MARGIN)
    over = int(xp.count_nonzero(plainly_over))
    if over != int(xp.count_nonzero(perhaps_over)):
        near = perhaps_over ^ plainly_over
        over += exactly(on.fetch(r[near]), on.fetch(c[near]), atol, rtol).over
    if not over:
        return sums._replace(used=min(used, 1.0))
    excess = float((size - rtol * xp.abs(r)).max()) if rtol else top
    return sums._replace(over=over, excess=excess)


def is_safe(value: float) -> bool:
    return value == 0 or SMALLEST < value < LARGEST


def _share(value: float, limit: float) -> float:
    if limit:
        return value / limit
    return math.inf if value else 0.0


def exactly(r: Array, c: Array, atol: float, rtol: float) -> Sums:
    """For flat arrays of any numeric dtype."""
    r, diff, broken = _finite_parts(r, c)
    size = np.abs(diff)
    slack = rtol * np.abs(r) if rtol else 0.0
    allowance = atol + slack
    non_finite = int(np.count_nonzero(broken))
    return Sums(
        max=float(size.max()),
        total=float(size.sum()),
        ref_ref=float(np.vdot(r, r).real),
        ref_diff=float(np.vdot(r, diff).real),
        diff_diff=float(size @ size),
        used=float(np.fmax.reduce(size / allowance, initial=0.0)),
        over=int(np.count_nonzero(size > allowance)) + non_finite,
        excess=math.inf if non_finite else float((size - slack).max()),
        non_finite=non_finite,
    )


def worst(r: Array, c: Array, atol: float, rtol: float, count: int) -> list[tuple[float, int]]:
    """The excess and index of the elements that are furthest over, worst first."""
    r, diff, broken = _finite_parts(r, c)
    size, slack = np.abs(diff), rtol * np.abs(r)
    excess = np.where(size > atol + slack, size - slack, -np.inf)
    excess[broken] = np.inf
    furthest = []
    for _ in range(count):
        index = int(excess.argmax())
        if excess[index] > -np.inf:
            furthest.append((float(excess[index]), index))
            excess[index] = -np.inf
    return furthest


def _finite_parts(r: Array, c: Array) -> tuple[Array, Array, Array]:
    """The reference and the difference, zero where not finite, and where that is a mismatch."""
    if r.dtype.kind in "biu":
        diff, wide = _integer_difference(r, c), r.astype(np.float64)
    else:
        wide = r.astype(np.result_type(r.dtype, c.dtype, np.float64))
        diff = c - wide
    finite = np.isfinite(diff)
    if finite.all():
        return wide, diff, ~finite
    return np.where(finite, wide, 0), np.where(finite, diff, 0), ~finite & (r != c)


def _integer_difference(r: Array, c: Array) -> Array:
    """Exact where it matters: float64 cannot tell neighbours apart above 2**53."""
    diff: Array = c.astype(np.float64) - r.astype(np.float64)
    if c.dtype.kind in "biu" and max(r.itemsize, c.itemsize) == 8:
        wrapped = (c.astype(np.uint64) - r.astype(np.uint64)).view(np.int64)
        diff = np.where(np.abs(diff) < 2.0**62, wrapped, diff)
    return diff
