"""A small picture of where in a tensor the error lies."""

from __future__ import annotations

from contextvars import ContextVar

import numpy as np

from ..results import Heat
from .spans import SPAN
from .tensors import Array, Tensor, kind_of

# It costs a pass over both tensors, so it is made only for a report that draws it.
WANTED: ContextVar[bool] = ContextVar("heat wanted", default=False)
ROWS, COLUMNS = 32, 96
# Levels 1 to 9 span at most this many decades below the peak.
DECADES = 4
MASKED, NON_FINITE = ".", "x"


def heat(ref: Tensor, cand: Tensor, mask: Array | None = None) -> Heat | None:
    """The last axis runs across and all the others down. `mask` covers the leading axes."""
    drawable = ref.shape == cand.shape and ref.size > 1 and kind_of(ref.dtype) != "other"
    if not WANTED.get() or not drawable:
        return None
    by_row = None if mask is None else _mask_by_row(mask, ref.shape)
    grid = _largest_by_cell(_as_matrix(ref), _as_matrix(cand), by_row)
    peak = float(grid[np.isfinite(grid)].max(initial=0.0))
    least = max(float(grid[grid > 0].min(initial=peak)), peak / 10**DECADES)
    rows = tuple("".join(_level(value, peak, least) for value in row) for row in grid)
    return Heat(ref.shape, peak, least, rows)


def _as_matrix(tensor: Tensor) -> Tensor:
    return Tensor(tensor.data.reshape(-1, tensor.shape[-1]), tensor.dtype)


def _mask_by_row(mask: Array, shape: tuple[int, ...]) -> Array:
    """With the rows of `_as_matrix`, and either its columns or a single one."""
    mask = mask.reshape(mask.shape + (1,) * (len(shape) - mask.ndim))
    columns = mask.shape[-1]
    return np.broadcast_to(mask, (*shape[:-1], columns)).reshape(-1, columns)


def _largest_by_cell(ref: Tensor, cand: Tensor, mask: Array | None) -> Array:
    """The largest difference in each cell of the picture, or -1 where all of it is masked."""
    height, width = ref.shape
    down, across = _edges(height, ROWS), _edges(width, COLUMNS)
    grid = np.full((len(down) - 1, len(across) - 1), -1.0)
    step = max(1, SPAN // width)
    for cells, first, last in zip(grid, down, down[1:]):
        for start in range(first, last, step):
            part = (slice(start, min(start + step, last)),)
            size = _size(ref.part(part).values(), cand.part(part).values())
            if mask is not None:
                size = np.where(mask[part], size, -1.0)
            largest = np.maximum.reduceat(size.max(axis=0), across[:-1])
            np.maximum(cells, largest, out=cells)
    return grid


def _edges(length: int, most: int) -> list[int]:
    cells = min(length, most)
    return [length * index // cells for index in range(cells + 1)]


def _size(ref: Array, cand: Array) -> Array:
    with np.errstate(all="ignore"):
        size = np.abs(np.subtract(cand, ref, dtype=np.result_type(ref, cand, np.float32)))
    return np.where(ref == cand, 0.0, np.where(np.isnan(size), np.inf, size))


def _level(value: float, peak: float, least: float) -> str:
    if value <= 0:
        return "0" if value == 0 else MASKED
    if not np.isfinite(value):
        return NON_FINITE
    depth = np.log(peak / max(value, least)) / np.log(peak / least) if peak > least else 0
    return str(9 - round(8 * float(depth)))
