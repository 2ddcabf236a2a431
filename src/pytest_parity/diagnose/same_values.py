"""Which steps of the reference and of the candidate hold the same values.

A result is known by its sorted values, which no layout and no repetition changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np

from ..backends.programs import ListedOp
from ..core.masks import visible
from ..core.tensors import Array
from ..core.thresholds import SENTINEL

BINS = 64
# Of a longer segment, such as a loop over many steps, only the first are paired.
MAX_STEPS = 3000
CHANNELS = 8  # are enough to tell tokens apart
MAX_TOKEN_LISTS = 60
# Sets a mask's bins far from those of any other result.
_MASK = 1e30


class StepPair(NamedTuple):
    """The indices of two steps that hold the same values."""

    ref: int
    cand: int


class SortedValues(NamedTuple):
    """All that is compared of one result."""

    means: Array  # of its sorted values, in equal bins
    masked: float  # the share of its values that are fills, or are not finite
    overflowed: float  # the share that is NaN, or huge and positive

    @property
    def is_mask(self) -> bool:
        return bool(self.means[0] == _MASK)


def sorted_values(steps: list[ListedOp]) -> dict[int, SortedValues]:
    """For each step whose result is a tensor of numbers."""
    by_step = {}
    for index, step in enumerate(steps[:MAX_STEPS]):
        values = step.value.values() if step.value else None
        if values is not None and values.size and values.dtype.kind in "biufc":
            by_step[index] = _sorted(values)
    return by_step


def _sorted(values: Array) -> SortedValues:
    if values.dtype.kind == "c":
        values = np.stack([values.real, values.imag])
    shown = visible(values)
    if shown is not None:
        # One side's mask may be true where the other's is false, so the smaller share counts.
        share = float(shown.mean())
        return SortedValues(np.full(BINS, _MASK), min(share, 1 - share), 0)

    ordinary = values[np.abs(values) < SENTINEL] if values.dtype.kind == "f" else values
    if not ordinary.size:
        ordinary = np.nan_to_num(values)
    overflowed = (~(values < SENTINEL)).mean() if ordinary.size < values.size else 0
    means = _bin_means(np.sort(ordinary, axis=None))
    return SortedValues(means, 1 - ordinary.size / values.size, overflowed)


def _bin_means(ascending: Array) -> Array:
    """An element on the edge of two bins is shared by both, so repeating a tensor changes none."""
    sums = np.append(0, ascending.cumsum(dtype=float))
    edges = np.linspace(0, ascending.size, BINS + 1)
    whole = np.minimum(edges.astype(int), ascending.size - 1)
    sums_at_edges = sums[whole] + (edges - whole) * ascending[whole]
    return np.asarray(np.diff(sums_at_edges) * (BINS / ascending.size))


def equal_results(
    ref: Mapping[int, SortedValues], cand: Mapping[int, SortedValues], limit: float
) -> Iterator[StepPair]:
    ref_steps = list(ref)
    ref_means = np.array([result.means for result in ref.values()]).reshape(-1, BINS)
    ref_shares = np.array([(r.masked, r.overflowed) for r in ref.values()]).reshape(-1, 2)
    for cand_step, result in cand.items():
        gaps = np.abs(ref_means - result.means).max(axis=1)
        near = gaps <= limit * np.abs(result.means).max()
        near &= np.abs(ref_shares - (result.masked, result.overflowed)).max(axis=1) < 1e-9
        for row in np.flatnonzero(near):
            yield StepPair(ref_steps[row], cand_step)


def gathered_tokens(
    ref: list[ListedOp], cand: list[ListedOp], paired: Collection[StepPair], limit: float
) -> Iterator[StepPair]:
    """Lists of tokens of which one holds all the other's rows, as an expert's are among all."""
    ref_lists = _token_lists(ref, {pair.ref for pair in paired})
    cand_lists = _token_lists(cand, {pair.cand for pair in paired})
    for ref_step, cand_step in product(ref_lists, cand_lists):
        few, many = sorted((ref_lists[ref_step], cand_lists[cand_step]), key=len)
        if len(few) < len(many) and _are_among(few, many, limit):
            yield StepPair(ref_step, cand_step)


def _token_lists(steps: list[ListedOp], paired: set[int]) -> dict[int, Array]:
    """The first channels of each unpaired matrix of floats that is no weight."""
    matrices = []
    for index, step in enumerate(steps):
        value = step.value
        if value is None or step.weight or index in paired:
            continue
        if value.size and len(value.shape) == 2 and "float" in value.dtype:
            matrices.append((index, value))
    return {
        index: matrix.values()[:, :CHANNELS]
        for index, matrix in matrices[:MAX_TOKEN_LISTS]
        if matrix.shape[1] >= CHANNELS
    }


def _are_among(few: Array, many: Array, limit: float) -> bool:
    """Going by the first, the middle and the last row."""
    probes = few[[0, len(few) // 2, -1], None]
    to_the_nearest = np.abs(probes - many).max(axis=2).min(axis=1)
    return bool(to_the_nearest.max() < limit * np.abs(few).max())


def equal_weights(
    ref: list[ListedOp], cand: list[ListedOp], equals: Mapping[str, Collection[str]]
) -> Iterator[StepPair]:
    """By their fingerprints, since a large weight is listed without its values."""
    for cand_step, step in enumerate(cand):
        if step.weight is None or step.weight not in equals:
            continue
        for ref_step, source in enumerate(ref):
            if source.weight in equals[step.weight]:
                yield StepPair(ref_step, cand_step)


def lie_alike(step: ListedOp, partner: ListedOp, limit: float) -> bool:
    """Whether two results with the same values also have them in the same order."""
    if step.value is None or partner.value is None:
        return True
    if step.value.shape != partner.value.shape:
        return False
    a, b = _clipped(step.value.values()), _clipped(partner.value.values())
    size = np.linalg.norm(a[np.abs(a) < SENTINEL])
    return bool(np.linalg.norm(a - b) <= BINS * limit * size)


def _clipped(values: Array) -> Array:
    """With one value for every fill of a mask."""
    return np.asarray(np.clip(np.nan_to_num(values.astype(complex).real), -SENTINEL, SENTINEL))
