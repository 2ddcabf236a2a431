"""The rows that two tensors share, where one has fewer of them or its channels in another order.

A row is the channels of one token or pixel. Its values identify it however the tokens are batched,
packed or padded, and its sorted values do so whatever the order of the channels.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from ..core.tensors import Array

ROWS_SAMPLED = 16
# Along another axis than the last, fewer channels than this are more likely a batch or heads.
MIN_CHANNELS = 3
MAX_CHANNELS = 1 << 13  # for a table of the distances between all of them

Order = tuple[int, ...]
"""For each channel of the target, the source's that it holds."""


def as_rows(ref: Array, cand: Array) -> Iterator[tuple[Array, Array]]:
    """Both as matrices of one width, for each place that their channels may have."""
    for ref_axis in _channel_axes(ref):
        for cand_axis in _channel_axes(cand):
            if ref.shape[ref_axis] == cand.shape[cand_axis]:
                yield _rows(ref, ref_axis), _rows(cand, cand_axis)


def _channel_axes(array: Array) -> list[int]:
    """The last, or the one after the batch."""
    if array.ndim > 2 and array.shape[1] >= MIN_CHANNELS:
        return [-1, 1]
    return [-1] if array.ndim else []


def _rows(array: Array, axis: int) -> Array:
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def nearest_rows(ref: Array, cand: Array) -> tuple[Array, Array]:
    """A sample of the rows of the one that has fewer, and the other's nearest. `ref`'s first."""
    if len(ref) < len(cand):
        sample = _sample(ref)
        return sample, cand[_nearest(sample, cand)]
    sample = _sample(cand)
    return ref[_nearest(sample, ref)], sample


def _sample(rows: Array) -> Array:
    """Rows of zeros are padding, which the other side may well lack."""
    numbers = np.flatnonzero(rows.any(axis=1))
    if not numbers.size:
        return rows[:1]
    sample: Array = rows[numbers[:: max(1, len(numbers) // ROWS_SAMPLED)]]
    return sample


def _nearest(few: Array, many: Array) -> Array:
    # In float32, the terms of this sum would round away the gap between two similar rows.
    few, many = few.astype(np.float64), many.astype(np.float64)
    numbers: Array = (np.einsum("ij,ij->i", many, many) - 2 * few @ many.T).argmin(axis=1)
    return numbers


def channel_order(ref: Array, cand: Array, limit: float, share: float) -> Order | None:
    """The order of channels under which this `share` of a sample of rows is on both sides."""
    if ref.shape[1] > MAX_CHANNELS:
        return None
    ref_has_fewer = len(ref) < len(cand)
    few, many = (_sample(ref), cand) if ref_has_fewer else (_sample(cand), ref)
    many = many[_of_like_norm(few, many, limit)]
    if not len(many):
        return None
    partners = many[_nearest(np.sort(few), np.sort(many))]
    are_shared = _are_close(np.sort(few), np.sort(partners), limit)
    if are_shared.mean() < share:
        return None
    few, partners = few[are_shared], partners[are_shared]
    ref_rows, cand_rows = (few, partners) if ref_has_fewer else (partners, few)
    order = _nearest(cand_rows.T, ref_rows.T)
    is_one_to_one = len(set(order.tolist())) == len(order)
    if is_one_to_one and _are_close(ref_rows[:, order], cand_rows, limit).all():
        return tuple(order.tolist())
    return None


def _of_like_norm(few: Array, many: Array, limit: float) -> Array:
    """Which of `many` are worth sorting."""
    wanted, norms = np.linalg.norm(few, axis=1), np.linalg.norm(many, axis=1)
    are_alike: Array = (np.abs(norms[:, None] - wanted) <= limit * wanted).any(axis=1)
    return are_alike


def _are_close(first: Array, second: Array, limit: float) -> Array:
    gaps = np.linalg.norm(first - second, axis=1)
    are_close: Array = gaps <= limit * np.linalg.norm(first, axis=1)
    return are_close
