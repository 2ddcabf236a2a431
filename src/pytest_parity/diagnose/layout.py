"""`layout`: the same values in another order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.alignment import match_columns
from ..core.layouts import transposes
from ..core.tensors import Array
from ..verdict.causes import Cause
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair

CAUSE: Cause = "layout"
# Sorting more than this costs more than the rest of a comparison.
MAX_SORTED = 1 << 20


def order_in_words(order: Array) -> str:
    """A permutation, as blocks or as a transposed grid where it is one."""
    size = len(order)
    starts = np.flatnonzero(np.diff(order, prepend=order[0] - 2) != 1)
    if len(starts) <= 4:
        spans = (f"{run[0]}:{run[-1] + 1}" for run in np.split(order, starts[1:]))
        return f"the order {', '.join(spans)}"
    for rows in (n for n in range(2, size) if size % n == 0):
        if order[1] == size // rows and (order == np.arange(size).reshape(rows, -1).T.flat).all():
            return f"the order ({size // rows}, {rows}) for ({rows}, {size // rows})"
    return f"the order {', '.join(map(str, order[:8]))}" + ", ..." * (size > 8)


def other_order(fault: Fault) -> Iterator[Idea]:
    actual, shape = fault.actual, fault.actual.shape
    if len(np.unique(fault.expected.flat[fault.sample])) < MIN_ELEMENTS - 2:
        return
    actual = np.ascontiguousarray(actual)
    for axes, held in [*transposes(shape)][1:]:
        back = tuple(map(int, np.argsort(axes)))
        if held == shape:
            message = f"the candidate's axes are in another order; transpose them by {back}"
        else:
            message = f"the values lie as {held} and were reshaped; transpose them by {back}"
        yield Repair(actual.reshape(held).transpose(back), CAUSE, message)
        if held != shape:
            message = f"the values were transposed by {back} where the reference reshapes them"
            yield Repair(actual.transpose(axes), CAUSE, message)
    for axis in (axis for axis, length in enumerate(shape) if length > 2):
        yield Repair(np.flip(actual, axis), CAUSE, f"axis {axis} is reversed")
    if fault.mask is None and actual.size <= MAX_SORTED:
        ref, cand = (np.sort(each, axis=None) for each in (fault.expected, actual))
        gaps = np.where(ref == cand, 0, ref - cand.astype(float))  # the same infinity
        if not np.abs(gaps).max() <= np.abs(fault.error).max() / 100:
            return
        yield from _along_one_axis(fault)
        yield Guess(CAUSE, "the candidate has the reference's values in another order")
    elif fault.mask is not None and actual.size <= MAX_SORTED:
        yield from _along_one_axis(fault)


def _along_one_axis(fault: Fault) -> Iterator[Idea]:
    for axis in reversed(range(fault.actual.ndim)):
        ref, cand = (np.moveaxis(a, axis, -1) for a in (fault.expected, fault.actual))
        mask = None if fault.mask is None else np.moveaxis(fault.mask, axis, -1)
        rows = np.ones(ref.shape[:-1], bool) if mask is None else mask.all(axis=-1)
        if ref.shape[-1] < 2 or not rows.any():
            continue
        ref, cand = (each[rows].astype(np.float64) for each in (ref, cand))
        sums = [np.sort(each.sum(axis=0)) for each in (ref, cand)]
        if np.abs(sums[0] - sums[1]).max() > 1e-2 * np.abs(sums[0]).max():
            continue
        found = match_columns(ref, cand, None)
        if found and found.ref_columns:
            order = np.array(found.ref_columns)
            message = f"along axis {axis}, the candidate has the values in {order_in_words(order)}"
            yield Repair(fault.actual.take(np.argsort(order), axis), CAUSE, message)
