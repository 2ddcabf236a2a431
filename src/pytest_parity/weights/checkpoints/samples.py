"""Small samples of tensors, and how far apart they are."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from ...core.tensors import Array
from ...formats.dtypes import decode

_SAMPLE = 256
# A distance is the mean squared gap over the summed variance: 0 for equal samples, and about 1 for
# unrelated ones.
_CLOSE = 0.2
CAST = 1e-5  # as far as a cast to bfloat16 moves a sample
# Fewer values than this are close by chance too often, so they must be equal up to a cast.
_FEW = 32


def sample_of(array: Array, dtype: str = "") -> Array:
    """From the same places in every tensor of one size."""
    values = decode(array.flat[_places(array.size)], dtype)
    return np.asarray(np.nan_to_num(values.real.astype(np.float64), posinf=0, neginf=0))


@lru_cache(maxsize=256)
def _places(size: int) -> Array:
    if size <= _SAMPLE:
        return np.arange(size)
    return np.random.default_rng(0).integers(0, size, _SAMPLE)


def close_within(sample: Array) -> float:
    """The distance below which another sample is taken to be of the same tensor."""
    return _CLOSE if len(sample) >= _FEW else CAST


class Samples:
    def __init__(self, samples: Iterable[Array]) -> None:
        self._rows = np.array(list(samples))
        with np.errstate(all="ignore"):
            self._squares = np.square(self._rows).mean(1)
            self._variances = self._rows.var(1)

    def distances(self, sample: Array) -> Array:
        with np.errstate(all="ignore"):
            variances = self._variances + sample.var()
            scale = self._squares + np.square(sample).mean()
            gaps = scale - 2 * (self._rows @ sample) / len(sample)
            # The product is quick but cancels, so the few that are close are done again directly.
            near = np.flatnonzero(gaps <= _CLOSE * variances + CAST * scale)
            gaps[near] = np.square(self._rows[near] - sample).mean(1)
            return np.asarray(np.nan_to_num(np.where(gaps == 0, 0, gaps / variances), nan=np.inf))


def nearest(
    left: Iterable[Array], right: Iterable[Array], *, only_close: bool
) -> list[tuple[int, int]]:
    """Pairs arrays of one shape by index, the closest first, and equals in their order."""
    pairs: dict[int, int] = {}
    taken = set()
    for distance, i, j in sorted(_all_distances(left, right)):
        if only_close and distance == math.inf:
            break
        if i not in pairs and j not in taken:
            pairs[i] = j
            taken.add(j)
    return list(pairs.items())


def _all_distances(left: Iterable[Array], right: Iterable[Array]) -> list[tuple[float, int, int]]:
    """With the index on each side. All that are not close count as infinitely far."""
    plain, transposed = [], []
    for array in right:
        plain.append(sample_of(array))
        # A square matrix that was copied without its transpose should still find its match.
        is_square = array.shape == array.shape[::-1]
        transposed.append(sample_of(array.T if is_square else array))
    as_they_are, as_transposed = Samples(plain), Samples(transposed)
    edges = []
    for i, sample in enumerate(map(sample_of, left)):
        distances = np.minimum(as_they_are.distances(sample), as_transposed.distances(sample))
        for j, distance in enumerate(distances):
            edges.append((distance if distance < close_within(sample) else math.inf, i, j))
    return edges
