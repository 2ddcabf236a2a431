"""A few numbers that stand for a large tensor. Recordings hold them, so they never change.

A *sample* has some of its values as they are, from every position. A *fold* has sums of
neighbours, with mixed signs, so a fault in a value that the sample misses still shows.
"""

from __future__ import annotations

import math
import zlib

import numpy as np

from ...core.tensors import Array, Tensor, kind_of

# Positions are left out before a row is cut to fewer values than this.
MIN_COLUMNS = 4
# A fold has rows of so many sums. A single one may be near zero by chance, and so look quiet.
FOLD_WIDTH = 16
SIGNS_PERIOD = 1021  # a prime, so that it lines up with no axis
# Beyond this, a value counts by its logarithm, so that a sum fits float16.
LARGEST, GROWTH, INFINITE = 9e3, 100, 1e40
# So many values are summed at a time, which bounds the memory.
FOLDED_AT_ONCE = 1 << 22


def sample_of(tensor: Tensor, elements: int) -> Tensor:
    grid = tensor.data.reshape(-1, tensor.shape[-1])
    height, width = grid.shape
    columns = min(width, max(elements // height, MIN_COLUMNS))
    rows = min(height, max(elements // columns, 1))
    return Tensor(grid[np.ix_(_spread(rows, height), _spread(columns, width))], tensor.dtype)


def _spread(count: int, size: int) -> Array:
    """Indices from the first to the last, since faults gather at a border."""
    return np.arange(count) * (size - 1) // max(count - 1, 1)


def fold_of(tensor: Tensor, elements: int) -> Tensor | str:
    """In the tensor's own dtype. Integers must be equal, so theirs is a checksum."""
    flat = tensor.data.reshape(-1)
    if kind_of(tensor.dtype) not in ("float", "complex"):
        return f"CRC-32 {zlib.crc32(flat.astype(np.int64).tobytes()):08x}"
    count = max(elements // FOLD_WIDTH, 1) * FOLD_WIDTH
    length = math.ceil(flat.size / count)  # of the run of values in one sum
    signs = _signs(length) / math.sqrt(length)  # so that a sum is about as large as its terms
    step = max(FOLDED_AT_ONCE // length, 1) * length
    sums = []
    for start in range(0, flat.size, step):
        values = _bounded(Tensor(flat[start : start + step], tensor.dtype).values())
        sums.append(np.pad(values, (0, -values.size % length)).reshape(-1, length) @ signs)
    folded = np.resize(np.concatenate(sums), count)  # where a few are lacking, the first again
    return Tensor.of(folded.reshape(-1, FOLD_WIDTH)).astype(tensor.dtype)


def _signs(length: int) -> Array:
    indices = np.arange(length) % SIGNS_PERIOD
    return np.where(indices * indices % SIGNS_PERIOD < SIGNS_PERIOD // 2, 1.0, -1.0)


def _bounded(values: Array) -> Array:
    """A mask's fill, such as -1e9 or -inf, would swamp its sum. Two fills stay unequal."""
    if values.dtype.kind == "c":
        return np.asarray(_bounded(values.real) + 1j * _bounded(values.imag))
    finite = np.nan_to_num(
        values.astype(np.float64), nan=LARGEST, posinf=INFINITE, neginf=-INFINITE
    )
    is_large = np.abs(finite) > LARGEST
    large = finite[is_large]
    finite[is_large] = np.sign(large) * (LARGEST + GROWTH * np.log(np.abs(large) / LARGEST))
    return finite
