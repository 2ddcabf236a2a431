"""The parts of a tensor that are far smaller than the rest, as scores are beside pixel boxes."""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from . import tolerances
from .tensors import Array, Tensor

# An error in a slice this many times smaller than the rest hardly shows in the whole.
QUIET = 32
# A slice of fewer elements is that small by chance too often, and must be smaller by far.
STEADY, QUIET_ALONE = 4, 1024
# Elements that are read of a slice to tell its size.
PER_SLICE = 8


class Part(NamedTuple):
    axis: int
    slices: Array
    flat: Array  # the indices of its elements, or of a sample of them
    times: float  # how much larger the whole tensor is


def quiet_parts(tensor: Tensor) -> Iterator[Part]:
    """Along each axis, the slices far under the rest, then those far under these, and so on."""
    random, most = np.random.default_rng(0), tolerances.SAMPLE
    for axis, length in enumerate(tensor.shape):
        if length < 2:
            continue
        slices = np.sort(random.permutation(length)[: most // PER_SLICE])
        values = np.abs(tensor.take(_flat(tensor, axis, slices, most).reshape(-1)).values())
        values = np.where(np.isfinite(values), values, 0).astype(float).reshape(len(slices), -1)
        sizes, whole = values.mean(1), values.mean()
        gap = QUIET if values.shape[1] >= STEADY else QUIET_ALONE
        while (quiet := (sizes > 0) & (sizes * gap < sizes.mean())).any():
            slices, sizes = slices[quiet], sizes[quiet]
            flat = _flat(tensor, axis, slices, most).reshape(-1)
            yield Part(axis, slices, flat, float(whole / sizes.mean()))


def _flat(tensor: Tensor, axis: int, slices: Array, most: int) -> Array:
    """A row of flat indices for each slice, with no more than `most` in all."""
    length, inner = tensor.shape[axis], int(np.prod(tensor.shape[axis + 1 :], dtype=np.int64))
    size, room = tensor.size // length, most // len(slices)
    at = np.arange(size) if size <= room else np.random.default_rng(0).integers(0, size, room)
    flat: Array = (at // inner * length + slices[:, None]) * inner + at % inner
    return flat
