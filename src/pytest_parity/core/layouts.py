"""The transpose, reshape or crop that would give two tensors one shape."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import Iterator

import numpy as np

from .masks import select
from .relative_error import relative_error
from .tensors import Array, Tensor, coarsest, roundoff

# Permutations grow as the factorial of the rank.
MAX_RANK = 6
# Tensors that line up are this close at worst, and those that do not are about 1.4 apart.
ALIGNED = 1e-3


@dataclass(frozen=True)
class Remedy:
    cause: str  # "layout" or "shape"
    action: str
    agrees: bool  # whether the values then agree too


def permutations(shape: tuple[int, ...], target: tuple[int, ...]) -> Iterator[tuple[int, ...]]:
    """The orders of axes that turn `shape` into `target`."""
    if len(shape) <= MAX_RANK and sorted(shape) == sorted(target):
        for order in itertools.permutations(range(len(shape))):
            if tuple(shape[axis] for axis in order) == target:
                yield order


def reconcile(ref: Tensor, cand: Tensor, mask: Array | None = None) -> Remedy | None:
    """The change that makes the values agree, or failing that the first that makes shapes fit."""
    first = None
    close = max(ALIGNED, 16 * roundoff(coarsest(ref.dtype, cand.dtype)))
    for cause, action, ours, theirs in _changes(ref.data, cand.data):
        first = first or Remedy(cause, action, agrees=False)
        fits = mask is not None and mask.shape == ours.shape[: mask.ndim]
        pair = [Tensor(ours, ref.dtype), Tensor(theirs, cand.dtype)]
        r, c = (select(each, mask if fits else None) for each in pair)
        if r.size and r.data.dtype.kind in "iufc" and relative_error(r, c).whole <= close:
            return Remedy(cause, action, agrees=True)
    return first


def _changes(ref: Array, cand: Array) -> Iterator[tuple[str, str, Array, Array]]:
    squeezed = np.squeeze(ref).shape == np.squeeze(cand).shape
    reshape = f"reshaping the candidate to {ref.shape}"
    for order in permutations(cand.shape, ref.shape):
        yield "layout", f"transposing the candidate's axes to {order}", ref, cand.transpose(order)
    if ref.size == cand.size:
        yield "shape" if squeezed else "layout", reshape, ref, cand.reshape(ref.shape)
    if ref.ndim != cand.ndim or ref.ndim > MAX_RANK:
        return
    for order in itertools.permutations(range(cand.ndim)):
        turned = cand.transpose(order)
        axes = [axis for axis in range(ref.ndim) if ref.shape[axis] != turned.shape[axis]]
        straight = order == tuple(range(cand.ndim))
        if len(axes) == 1 or (axes and straight):
            prefix = "" if straight else f"transposing the candidate's axes to {order} and "
            yield from _crops(ref, turned, prefix)


def _crops(ref: Array, cand: Array, prefix: str) -> Iterator[tuple[str, str, Array, Array]]:
    common = tuple(map(min, ref.shape, cand.shape))
    for share in (0, 1, 0.5):  # of the surplus that is cut from the start
        steps, views = [], []
        for side, array in (("reference", ref), ("candidate", cand)):
            starts = [int((have - keep) * share) for have, keep in zip(array.shape, common)]
            cuts = [slice(start, start + keep) for start, keep in zip(starts, common)]
            views.append(array[tuple(cuts)])
            if array.shape != common:
                text = [
                    ":" if have == keep else f"{cut.start or ''}:{cut.stop}"
                    for cut, have, keep in zip(cuts, array.shape, common)
                ]
                steps.append(f"cropping the {side} to [{', '.join(text)}]")
        yield "shape", prefix + " and ".join(steps), views[0], views[1]
