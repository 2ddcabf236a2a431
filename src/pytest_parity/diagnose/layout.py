"""`layout`: the same values in another order."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.alignment import match_columns
from ..core.layouts import transposes
from ..core.tensors import Array
from ..verdict.causes import Cause
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair
from .words import first_few

CAUSE: Cause = "layout"
# Sorting more than this costs more than the rest of a comparison.
MAX_SORTED = 1 << 20
MAX_BLOCKS = 4  # as many as an LSTM has gates
# Of a batch, whose every row is held against every other.
MAX_ROWS = 32


def order_in_words(order: Array) -> str:
    """A permutation, as blocks or as a transposed grid where it is one."""
    blocks = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    if len(blocks) <= MAX_BLOCKS:
        return "the order " + ", ".join(f"{block[0]}:{block[-1] + 1}" for block in blocks)
    # A grid that is read by its columns steps first by the length of a row.
    size, columns = len(order), int(order[1])
    if 1 < columns < size and size % columns == 0:
        rows = size // columns
        if (order == np.arange(size).reshape(rows, columns).T.flat).all():
            return f"the order ({columns}, {rows}) for ({rows}, {columns})"
    return "the order " + first_few([str(index) for index in order], 8)


def other_order(fault: Fault) -> Iterator[Idea]:
    if len(np.unique(fault.expected.flat[fault.sample])) < MIN_ELEMENTS - 2:
        return
    actual = np.ascontiguousarray(fault.actual)
    yield from _transposed(actual)
    for axis, length in enumerate(fault.actual.shape):
        if length > 2:
            yield Repair(np.flip(actual, axis), CAUSE, f"axis {axis} is reversed")
    if actual.size > MAX_SORTED:
        return
    if fault.mask is not None:  # the padding may hold anything, so sorting it all shows nothing
        yield from _along_one_axis(fault)
    elif _has_the_same_values(fault):
        yield from _along_one_axis(fault)
        yield Guess(CAUSE, "the candidate has the reference's values in another order")
    yield from _other_rows(fault)


def _other_rows(fault: Fault) -> Iterator[Idea]:
    """Each row of the reference's is one of the candidate's, as after beams change places."""
    if fault.actual.ndim < 2 or not 1 < len(fault.actual) <= MAX_ROWS:
        return
    ref, cand = (values.reshape(len(values), -1) for values in (fault.expected, fault.actual))
    order = [int(np.abs(cand - row).max(axis=1).argmin()) for row in ref]
    if order != list(range(len(order))):
        rows = first_few([str(row) for row in order], 8)
        message = f"the reference has the candidate's rows {rows} here; take them in that order"
        yield Repair(fault.actual[order], CAUSE, message)


def _transposed(actual: Array) -> Iterator[Idea]:
    """A transpose that was left out, or a reshape that stands for one, or the reverse."""
    for axes, held in list(transposes(actual.shape))[1:]:
        back = tuple(map(int, np.argsort(axes)))
        turned_back = actual.reshape(held).transpose(back)
        if held == actual.shape:
            message = f"the candidate's axes are in another order; transpose them by {back}"
            yield Repair(turned_back, CAUSE, message)
        else:
            message = f"the values lie as {held} and were reshaped; transpose them by {back}"
            yield Repair(turned_back, CAUSE, message)
            message = f"the values were transposed by {back} where the reference reshapes them"
            yield Repair(actual.transpose(axes), CAUSE, message)


def _has_the_same_values(fault: Fault) -> bool:
    ref, cand = np.sort(fault.expected, axis=None), np.sort(fault.actual, axis=None)
    gaps = np.where(ref == cand, 0, ref - cand.astype(float))  # the same infinity
    return bool(np.abs(gaps).max() <= np.abs(fault.error).max() / 100)


def _along_one_axis(fault: Fault) -> Iterator[Idea]:
    for axis in reversed(range(fault.actual.ndim)):
        order = _order_along(fault, axis)
        if order is not None:
            message = f"along axis {axis}, the candidate has the values in {order_in_words(order)}"
            yield Repair(fault.actual.take(np.argsort(order), axis), CAUSE, message)


def _order_along(fault: Fault, axis: int) -> Array | None:
    """For each of the candidate's indices, the reference's that has its values."""
    ref, cand = np.moveaxis(fault.expected, axis, -1), np.moveaxis(fault.actual, axis, -1)
    whole = np.ones(ref.shape[:-1], bool) if fault.mask is None else fault.mask.all(axis=axis)
    if ref.shape[-1] < 2 or not whole.any():
        return None
    ref, cand = ref[whole].astype(np.float64), cand[whole].astype(np.float64)
    # The columns' sums rule out most axes, before the columns are matched.
    ref_sums, cand_sums = np.sort(ref.sum(axis=0)), np.sort(cand.sum(axis=0))
    if np.abs(ref_sums - cand_sums).max() > 1e-2 * np.abs(ref_sums).max():
        return None
    alignment = match_columns(ref, cand, None)
    return np.array(alignment.ref_columns) if alignment and alignment.ref_columns else None
