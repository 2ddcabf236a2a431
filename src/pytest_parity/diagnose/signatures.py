"""Guesses from where the error lies, for when every trial has failed."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array
from .attention import last_attention
from .fault import Fault, Guess, Idea
from .paddings import padded_rows
from .profile import differing, first_differing


def only_padded_rows(fault: Fault) -> Iterator[Idea]:
    """The batch is the first axis, or the second where time comes first."""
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
    stated = padded_rows(fault.site) if fault.site else None
    if stated is not None and len(stated) == shape[axis]:
        return stated
    # Along time, the late positions are the padded ones, and differing there says nothing.
    may_be_the_batch = axis == 0 or shape[1] < shape[0]
    if fault.mask is None or not may_be_the_batch:
        return None
    return ~np.asarray(np.moveaxis(fault.mask, axis, 0).reshape(shape[axis], -1).all(axis=1))


def from_one_index(fault: Fault) -> Iterator[Idea]:
    """The signatures of a cache, of a window and of rotary positions."""
    site, attention = fault.site, last_attention(fault.program)
    if site and attention:
        has_a_cache = len(attention.shape) > 2 and attention.shape[-1] > attention.shape[-2]
        if has_a_cache and site.is_later_call:
            yield Guess("cache", "the first call agrees; check the cached steps' positions")
    elif site and fault.program:  # its calls are known, and none is an attention
        return
    for axis in range(1, fault.actual.ndim - 1):
        yield from _along_time(fault, axis)


def _along_time(fault: Fault, axis: int) -> Iterator[Idea]:
    wrong, first = differing(fault, axis), first_differing(fault, axis)
    if first == 0 or len(wrong) < 4 or wrong[first:].mean() < 0.9:
        return
    seen = f"along axis {axis}, everything before index {first} agrees and the rest differs"
    if first > 1:
        yield Guess("mask", f"{seen}; look for a window or a length limit")
    # Position 0 is not rotated at all. Where there are calls, a rotation has had its own trials.
    elif fault.program is None and _grows(fault, axis):
        yield Guess("rope", f"{seen}, by more and more; check the rotary positions")


def _grows(fault: Fault, axis: int) -> bool:
    sizes = np.abs(np.moveaxis(fault.error, axis, 0)).reshape(fault.error.shape[axis], -1)
    early, late = np.array_split(sizes.mean(axis=1)[1:], 2)
    return bool(late.mean() > 1.3 * early.mean())
