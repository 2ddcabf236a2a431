"""The transposes, reshapes and crops by which one tensor may hold the values of another."""

from __future__ import annotations

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Iterator, Tuple

from ..verdict.causes import Cause
from .masks import select
from .relative_error import relative_error
from .tensors import Array, Tensor, coarsest, roundoff
from .thresholds import CLOSE

# Permutations grow as the factorial of the rank.
MAX_RANK = 5
# How much of the surplus a crop may take from the start: none, all, or half.
CROP_SHARES = (0, 1, 0.5)


Shape = Tuple[int, ...]
Cut = Tuple[Tuple[int, int], ...]  # a start and a stop for each axis


def transposes(shape: Shape) -> Iterator[tuple[tuple[int, ...], Shape]]:
    """Each order of axes with the shape that it gives, the plain one first."""
    if len(shape) > MAX_RANK:
        return
    for order in itertools.permutations(range(len(shape))):
        yield order, tuple(shape[axis] for axis in order)


def conventional_orders(ndim: int) -> list[tuple[int, ...]]:
    """The orders of axes that frameworks disagree by, the plain one first.

    Each moves a kernel's channels and keeps its spatial axes in order; swapping those is a fault.
    """
    axes = tuple(range(ndim))
    if ndim < 2:
        return [axes]
    first_two, after_them = axes[:2], axes[2:]
    before_them, last_two = axes[:-2], axes[-2:]
    orders = [
        axes,
        after_them + first_two[::-1],
        last_two[::-1] + before_them,
        after_them + first_two,
        last_two + before_them,
        first_two[::-1] + after_them,
    ]
    return list(dict.fromkeys(orders))


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) or (1,)


def splits(fine: Shape, coarse: Shape) -> bool:
    """Whether merging neighbouring axes of `fine` gives `coarse`."""
    return _running_products(coarse) <= _running_products(fine)


def _running_products(shape: Shape) -> set[int]:
    return set(itertools.accumulate(shape, operator.mul))


def regroups(one: Shape, other: Shape) -> bool:
    """Whether one shape only merges or splits neighbouring axes of the other."""
    if math.prod(one) != math.prod(other):
        return False
    first, second = squeezed(one), squeezed(other)
    return splits(first, second) or splits(second, first)


def crop(shape: Shape, keep: Shape, share: float) -> Cut:
    """`share` of the surplus is cut from the start."""
    if shape == keep:
        return ()
    starts = (int((length - kept) * share) for length, kept in zip(shape, keep))
    return tuple((start, start + kept) for start, kept in zip(starts, keep))


def slices(cut: Cut) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in cut)


@dataclass(frozen=True)
class Remedy:
    cause: Cause  # "layout" or "shape"
    action: str
    agrees: bool  # whether the values then agree too


@dataclass(frozen=True)
class _Reshaping:
    """A change that gives both sides one shape, and the two after it."""

    cause: Cause
    action: str
    ref: Array
    cand: Array


def reconcile(ref: Tensor, cand: Tensor, mask: Array | None = None) -> Remedy | None:
    """The change that makes the values agree, or failing that the first that makes shapes fit."""
    first = None
    for change in _reshapings(ref.data, cand.data):
        if _agree(Tensor(change.ref, ref.dtype), Tensor(change.cand, cand.dtype), mask):
            return Remedy(change.cause, change.action, agrees=True)
        if first is None:
            first = Remedy(change.cause, change.action, agrees=False)
    return first


def _agree(ref: Tensor, cand: Tensor, mask: Array | None) -> bool:
    if mask is not None and mask.shape == ref.shape[: mask.ndim]:
        ref, cand = select(ref, mask), select(cand, mask)
    if not ref.size or ref.data.dtype.kind not in "iufc":
        return False
    close = max(CLOSE, 16 * roundoff(coarsest(ref.dtype, cand.dtype)))
    return relative_error(ref, cand).whole <= close


def _reshapings(ref: Array, cand: Array) -> Iterator[_Reshaping]:
    """Transposes, then a reshape, then crops."""
    turns = list(transposes(cand.shape)) if cand.ndim == ref.ndim else []
    for order, shape in turns:
        if shape == ref.shape:
            yield _Reshaping("layout", _transposing(order), ref, cand.transpose(order))
    if ref.size == cand.size:
        cause: Cause = "shape" if squeezed(ref.shape) == squeezed(cand.shape) else "layout"
        action = f"reshaping the candidate to {ref.shape}"
        yield _Reshaping(cause, action, ref, cand.reshape(ref.shape))
    for order, _ in turns:
        yield from _crops(ref, cand, order)


def _crops(ref: Array, cand: Array, order: tuple[int, ...]) -> Iterator[_Reshaping]:
    """A candidate that is transposed as well is cropped on one axis only."""
    cand = cand.transpose(order)
    is_transposed = order != tuple(sorted(order))
    unequal_axes = sum(a != b for a, b in zip(ref.shape, cand.shape))
    if unequal_axes == 0 or (is_transposed and unequal_axes > 1):
        return
    common = tuple(map(min, ref.shape, cand.shape))
    for share in CROP_SHARES:
        ref_cut, cand_cut = crop(ref.shape, common, share), crop(cand.shape, common, share)
        steps = [_transposing(order)] if is_transposed else []
        if ref_cut:
            steps.append(_cropping("reference", ref_cut, ref.shape))
        if cand_cut:
            steps.append(_cropping("candidate", cand_cut, cand.shape))
        yield _Reshaping("shape", " and ".join(steps), ref[slices(ref_cut)], cand[slices(cand_cut)])


def _transposing(order: tuple[int, ...]) -> str:
    return f"transposing the candidate's axes to {order}"


def _cropping(side: str, cut: Cut, shape: Shape) -> str:
    return f"cropping the {side} to [{', '.join(map(_as_slice, cut, shape))}]"


def _as_slice(span: tuple[int, int], length: int) -> str:
    start, stop = span
    if start:
        return f"{start}:{stop}"
    return ":" if stop == length else f":{stop}"
