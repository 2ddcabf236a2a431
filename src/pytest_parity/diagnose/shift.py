"""`shift`: the right values a few places off, from a crop or from uneven padding."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..backends.programs import Op
from ..core.tensors import Array
from ..verdict.causes import Cause
from .calls import is_window, segment_inputs, shape_of
from .fault import MIN_ELEMENTS, Fault, Guess, Idea, Repair

CAUSE: Cause = "shift"
MAX_SHIFT = 8
# The edges of a map depend on what the padding holds, so a shifted input is judged inside them.
MARGIN = 2
# Each shift is first tried on about this many elements.
_SAMPLE = 256


class Slide(NamedTuple):
    """By one step along each of these axes."""

    axes: tuple[int, ...]
    step: int

    def of(self, array: Array) -> Array:
        """Element i is what element i + step was, or zero."""
        to = [slice(None)] * array.ndim
        source = [slice(None)] * array.ndim
        ahead, back = max(0, self.step), max(0, -self.step)
        for axis in self.axes:
            to[axis] = slice(back, array.shape[axis] - ahead)
            source[axis] = slice(ahead, array.shape[axis] - back)
        result = np.zeros_like(array)
        result[tuple(to)] = array[tuple(source)]
        return result


def shifted(fault: Fault) -> Iterator[Idea]:
    shape = fault.actual.shape
    if not shape:
        return
    index = np.unravel_index(fault.sample[:: max(1, len(fault.sample) // _SAMPLE)], shape)
    for slide in _slides(shape):
        if _mends_much(fault, slide, index) and not _swaps_blocks(fault, slide):
            when = "later" if slide.step > 0 else "earlier"
            axes = " and ".join(map(str, slide.axes))
            message = (
                f"the candidate's values come {abs(slide.step)} {when} along axis {axes}; "
                "check padding, cropping and offsets"
            )
            yield Repair(_moved_back(fault, slide), CAUSE, message)


def _slides(shape: tuple[int, ...]) -> Iterator[Slide]:
    """The shortest first, and none by more than half of an axis."""
    for size, axis in itertools.product(range(1, MAX_SHIFT + 1), range(len(shape))):
        if shape[axis] > 2 and 2 * size <= shape[axis]:
            yield Slide((axis,), size)
            yield Slide((axis,), -size)
    if len(shape) == 4:  # an image, along its height and width, with the channels last or first
        for height, width in ((1, 2), (2, 3)):
            if min(shape[height], shape[width]) > 4:
                yield from (Slide((height, width), step) for step in (1, -1, 2, -2))


def _mends_much(fault: Fault, slide: Slide, index: tuple[Array, ...]) -> bool:
    """Much of what was wrong must be put right, and not merely cut off with the edge."""
    moved = list(index)
    inside = np.ones(len(index[0]), bool)
    for axis in slide.axes:
        moved[axis] = index[axis] + slide.step
        inside &= (moved[axis] >= 0) & (moved[axis] < fault.actual.shape[axis])
    wanted = fault.expected[index].astype(np.float64)
    before = np.abs(fault.actual[index] - wanted)
    after = np.abs(fault.actual[tuple(indices[inside] for indices in moved)] - wanted[inside])
    mended_at = index[slide.axes[0]][inside][after < before[inside] / 100]
    if len(mended_at) < max(MIN_ELEMENTS - 2, np.count_nonzero(before) / 3):
        return False
    return bool(
        np.ptp(mended_at)
    )  # one wrong index, in a tensor that is even along it, is no shift


def _swaps_blocks(fault: Fault, slide: Slide) -> bool:
    """A long shift that comes round again is parts in another order, which is a `layout`."""
    axis = slide.axes[0]
    is_long = 3 * abs(slide.step) >= fault.actual.shape[axis]
    return is_long and fault.repairs(np.roll(fault.actual, -slide.step, axis))


def _moved_back(fault: Fault, slide: Slide) -> Array:
    """Where the shift leaves nothing to compare, the reference's own values stand in."""
    known = np.ones(fault.actual.shape, bool) if fault.mask is None else fault.mask
    return np.where(slide.of(known), slide.of(fault.actual), fault.expected)


def uneven_padding(fault: Fault) -> Iterator[Idea]:
    """With a stride, the output is no shift of the right one, but the input was read as if so."""
    program, shape = fault.program, fault.actual.shape
    window = next(filter(is_window, fault.calls), None)
    if program is None or window is None or not segment_inputs(program) or len(shape) < 3:
        return
    source = next((op for op in window.inputs if op.weight is None), None)
    if source is None or len(shape_of(source)) != len(shape):
        return
    axes = _spatial_axes(window, len(shape))
    inner = _inside_the_margins(shape, axes)
    if np.abs(fault.error[inner]).max() < np.abs(fault.error).max() / 100:
        yield Guess("padding", "only the edges differ; check what the padding is filled with")
        return
    for step, when in ((-1, "late"), (1, "early")):
        trial = fault.rerun({source: Slide(axes, step).of(program.value(source))})
        if trial is not None:
            message = (
                f"its windows start one element too {when}; pad as the reference does, "
                "since 'same' padding is uneven at a stride over 1"
            )
            yield Repair(np.where(inner, trial, fault.expected), CAUSE, message)


def _spatial_axes(window: Op, ndim: int) -> tuple[int, ...]:
    if window.arguments.get("data_format") == "channels_last":
        return tuple(range(1, ndim - 1))
    return tuple(range(2, ndim))


def _inside_the_margins(shape: tuple[int, ...], axes: tuple[int, ...]) -> Array:
    middle = [slice(None)] * len(shape)
    for axis in axes:
        margin = min(MARGIN, shape[axis] // 4)
        middle[axis] = slice(margin, shape[axis] - margin)
    inner = np.zeros(shape, bool)
    inner[tuple(middle)] = True
    return inner
