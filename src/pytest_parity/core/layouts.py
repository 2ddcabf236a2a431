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


Shape = Tuple[int, ...]
Cut = Tuple[Tuple[int, int], ...]  # a start and a stop for each axis


def transposes(shape: Shape) -> Iterator[tuple[tuple[int, ...], Shape]]:
    """Each order of axes with the shape that it gives, the plain one first."""
    for order in itertools.permutations(range(len(shape))) if len(shape) <= MAX_RANK else ():
        yield order, tuple(shape[axis] for axis in order)


def conventional_orders(ndim: int) -> list[tuple[int, ...]]:
    """The orders of axes that frameworks disagree by, the plain one first.

    Each moves a kernel's channels and keeps its spatial axes in order; swapping those is a fault.
    """
    axes = tuple(range(ndim))
    if ndim < 2:
        return [axes]
    first, last = axes[:2], axes[-2:]
    moves = [axes, axes[2:] + first[::-1], last[::-1] + axes[:-2], axes[2:] + first]
    return list(dict.fromkeys([*moves, last + axes[:-2], first[::-1] + axes[2:]]))


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) or (1,)


def splits(fine: Shape, coarse: Shape) -> bool:
    """Whether merging neighbouring axes of `fine` gives `coarse`."""
    products = (set(itertools.accumulate(shape, operator.mul)) for shape in (coarse, fine))
    return next(products) <= next(products)


def regroups(one: Shape, other: Shape) -> bool:
    """Whether one shape only merges or splits neighbouring axes of the other."""
    one, other = squeezed(one), squeezed(other)
    return math.prod(one) == math.prod(other) and (splits(one, other) or splits(other, one))


def crop(shape: Shape, keep: Shape, share: float) -> Cut:
    """`share` of the surplus is cut from the start."""
    starts = (int((have - kept) * share) for have, kept in zip(shape, keep))
    return () if shape == keep else tuple((s, s + kept) for s, kept in zip(starts, keep))


def slices(cut: Cut) -> tuple[slice, ...]:
    return tuple(slice(start, stop) for start, stop in cut)


@dataclass(frozen=True)
class Remedy:
    cause: Cause  # "layout" or "shape"
    action: str
    agrees: bool  # whether the values then agree too


def reconcile(ref: Tensor, cand: Tensor, mask: Array | None = None) -> Remedy | None:
    """The change that makes the values agree, or failing that the first that makes shapes fit."""
    first = None
    close = max(CLOSE, 16 * roundoff(coarsest(ref.dtype, cand.dtype)))
    for cause, action, left, right in _changes(ref.data, cand.data):
        first = first or Remedy(cause, action, agrees=False)
        fits = mask is not None and mask.shape == left.shape[: mask.ndim]
        pair = [Tensor(left, ref.dtype), Tensor(right, cand.dtype)]
        r, c = (select(each, mask if fits else None) for each in pair)
        if r.size and r.data.dtype.kind in "iufc" and relative_error(r, c).whole <= close:
            return Remedy(cause, action, agrees=True)
    return first


def _changes(ref: Array, cand: Array) -> Iterator[tuple[Cause, str, Array, Array]]:
    moves = {order: shape for order, shape in transposes(cand.shape) if len(shape) == ref.ndim}
    for order in (order for order, shape in moves.items() if shape == ref.shape):
        yield "layout", f"transposing the candidate's axes to {order}", ref, cand.transpose(order)
    if ref.size == cand.size:
        cause: Cause = "shape" if squeezed(ref.shape) == squeezed(cand.shape) else "layout"
        yield cause, f"reshaping the candidate to {ref.shape}", ref, cand.reshape(ref.shape)
    for order, shape in moves.items():
        unequal, straight = sum(map(operator.ne, ref.shape, shape)), order == tuple(sorted(order))
        first = [] if straight else [f"transposing the candidate's axes to {order}"]
        common, sides = tuple(map(min, ref.shape, shape)), (ref, cand.transpose(order))
        for share in (0, 1, 0.5) if unequal == 1 or (unequal and straight) else ():
            cuts = [crop(side.shape, common, share) for side in sides]
            steps = [
                f"cropping the {label} to [{', '.join(map(_in_words, cut, side.shape))}]"
                for label, cut, side in zip(("reference", "candidate"), cuts, sides)
                if cut
            ]
            left, right = (side[slices(cut)] for side, cut in zip(sides, cuts))
            yield "shape", " and ".join(first + steps), left, right


def _in_words(span: tuple[int, int], length: int) -> str:
    return ":" if span == (0, length) else f"{span[0] or ''}:{span[1]}"
