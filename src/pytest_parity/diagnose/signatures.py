"""Guesses from where the error lies, for when every trial has failed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array
from .attention import last_attention
from .fault import Fault, Guess, Idea
from .paddings import padded_rows
from .profile import differing, first_differing

# For an error that begins at one index of an axis:
_MIN_LENGTH = 4  # of the axis
_MIN_SHARE_WRONG = 0.9  # of the indices from that one on
_MIN_GROWTH = 1.3  # it grows if the later half's error is over this many times the earlier's


def only_padded_rows(fault: Fault) -> Iterator[Idea]:
    """Some rows of the batch have padding, and only those differ."""
    # The batch is the first axis, or the second where time comes first. It is never the last.
    for axis in range(min(2, fault.actual.ndim - 1)):
        padded = _padded_along(fault, axis)
        if padded is None or padded.all():
            continue
        wrong = differing(fault, axis)
        if wrong.any() and not wrong[~padded].any():
            message = "only rows with padding differ, so the padding reaches real positions"
            yield Guess("padding", message)


def _padded_along(fault: Fault, axis: int) -> Array | None:
    """Which rows have padding, if this axis may be the batch."""
    shape = fault.actual.shape
    by_the_inputs = padded_rows(fault.site) if fault.site else None
    if by_the_inputs is not None and len(by_the_inputs) == shape[axis]:
        return by_the_inputs
    # Axis 1 may be time. Its late positions would then look like padded rows, and any error that
    # begins late would be blamed on padding. So it counts only if it is shorter than axis 0.
    may_be_the_batch = axis == 0 or shape[1] < shape[0]
    if fault.mask is None or not may_be_the_batch:
        return None
    mask_by_row = np.moveaxis(fault.mask, axis, 0).reshape(shape[axis], -1)
    return ~np.asarray(mask_by_row.all(axis=1))


def from_one_index(fault: Fault) -> Iterator[Idea]:
    """An error that begins partway through a sequence: a cache, a window or rotary positions."""
    site, attention = fault.site, last_attention(fault.program)
    if site and attention:
        # The scores end in (queries, keys), and a cache gives more keys than queries.
        has_a_cache = len(attention.shape) > 2 and attention.shape[-1] > attention.shape[-2]
        if has_a_cache and site.is_later_call:
            yield Guess("cache", "the first call agrees; check the cached steps' positions")
    elif site and fault.program:  # the segment has no attention, so none of these causes fits
        return
    for axis in range(1, fault.actual.ndim - 1):
        yield from _along_time(fault, axis)


def _along_time(fault: Fault, axis: int) -> Iterator[Idea]:
    wrong, first = differing(fault, axis), first_differing(fault, axis)
    if first == 0 or len(wrong) < _MIN_LENGTH or wrong[first:].mean() < _MIN_SHARE_WRONG:
        return
    seen = f"along axis {axis}, everything before index {first} agrees and the rest differs"
    if first > 1:
        yield Guess("mask", f"{seen}; look for a window or a length limit")
    # Only index 0 agrees, which is the one position that rotary embeddings leave unrotated. If the
    # segment's operations are known, `rope.py` has already tried repairs, so this adds nothing.
    elif fault.program is None and _grows(fault, axis):
        yield Guess("rope", f"{seen}, by more and more; check the rotary positions")


def _grows(fault: Fault, axis: int) -> bool:
    sizes = np.abs(np.moveaxis(fault.error, axis, 0)).reshape(fault.error.shape[axis], -1)
    early, late = np.array_split(sizes.mean(axis=1)[1:], 2)
    return bool(late.mean() > _MIN_GROWTH * early.mean())
