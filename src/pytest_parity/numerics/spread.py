"""Error relative to the reference, measured three ways so that no shape of error hides."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from .tensors import Array, Tensor

# A row of fewer elements has no steady scale, so trailing axes are merged until it has this many.
MIN_ROW = 16
# A nearly silent row is judged on this share of the typical row's scale, not on its own.
QUIET_ROW = 0.25
# Masks are written as -1e4 or less. Such values must not set the scale for the real ones.
SENTINEL = 9e3
SENTINEL_GAP = 8


@dataclass(frozen=True)
class Spread:
    whole: float  # L2 norm of the error over that of the reference
    row: float  # the same for the worst row
    element: float  # the worst |error| / (|reference| + its row's RMS)

    @classmethod
    def even(cls, level: float) -> Spread:
        return cls(level, level, level)

    def __or__(self, other: Spread) -> Spread:
        """The larger of each measure."""
        return Spread(*map(max, self.parts, other.parts))

    def __and__(self, other: Spread) -> Spread:
        return Spread(*map(min, self.parts, other.parts))

    def __mul__(self, factor: float) -> Spread:
        return Spread(*(part * factor for part in self.parts))

    def __truediv__(self, other: Spread) -> float:
        """How many times `other` this is, on the measure where that is most."""
        return max(ours / theirs for ours, theirs in zip(self.parts, other.parts))

    @property
    def parts(self) -> tuple[float, float, float]:
        return self.whole, self.row, self.element


def spread(ref: Tensor, cand: Tensor, live: Array | None = None) -> Spread:
    """`live`, which broadcasts to the tensors, says which elements count.

    The same non-finite value on both sides is no error here; any other is an infinite one.
    """
    parts = _prepare(ref, cand, live)
    if isinstance(parts, Spread):
        return parts
    size, error, scale, counts, _ = parts
    ref_squares = np.einsum("ij,ij->i", size, size).astype(np.float64)
    squares = np.einsum("ij,ij->i", error, error).astype(np.float64)
    if not ref_squares.any():
        return Spread.even(1.0)
    rms = _row_scale(ref_squares, counts)
    scale = size if scale is None else scale
    scale += rms[:, None].astype(scale.dtype)
    return Spread(
        math.sqrt(squares.sum() / ref_squares.sum()),
        float((np.sqrt(squares / counts) / rms).max()),
        float(np.divide(error, scale, out=scale).max()),
    )


def allowance(ref: Tensor, cand: Tensor, limit: Spread, live: Array | None = None) -> Array:
    """What `limit.element` allows each element, in the tensors' own units."""
    parts = _prepare(ref, cand, live)
    if isinstance(parts, Spread):
        return np.zeros(ref.shape)
    size, _, scale, counts, unit = parts
    squares = np.einsum("ij,ij->i", size, size).astype(np.float64)
    rms = _row_scale(squares, counts) if squares.any() else np.zeros(len(size))
    allowed: Array = limit.element * unit * ((size if scale is None else scale) + rms[:, None])
    return allowed.reshape(ref.shape)


def sentinels(size: Array) -> Array | None:
    """Where magnitudes stand far above all the others, as the fill value of a mask does."""
    huge: Array = size >= SENTINEL
    rest = float(size.max(where=~huge, initial=0))
    return huge if huge.any() and 0 < rest < SENTINEL / SENTINEL_GAP else None


def _prepare(
    ref: Tensor, cand: Tensor, live: Array | None
) -> Spread | tuple[Array, Array, Array | None, Array, float]:
    """By rows: |ref| for the scale, |error|, all of |ref| if that is more, counts, and the unit."""
    r, c = ref.values(), cand.values()
    work = np.result_type(r.dtype, c.dtype, np.float32)
    width = _row_width(ref.shape)
    counts = np.array(width)
    with np.errstate(all="ignore"):
        error = np.subtract(c, r, dtype=work, order="C").reshape(-1, width)
        error = np.abs(error, out=None if work.kind == "c" else error)
        size = np.abs(r, order="C").reshape(-1, width).astype(error.dtype, copy=False)
    if live is not None:
        dead = ~np.broadcast_to(live, ref.shape).reshape(-1, width)
        error[dead] = size[dead] = 0
        counts = np.maximum(width - dead.sum(axis=1), 1)
    worst = error.max()
    if not np.isfinite(worst):
        odd = ~np.isfinite(error)
        same = ((r == c) | (np.isnan(r) & np.isnan(c))).reshape(-1, width)
        if (odd & ~same).any():
            return Spread.even(math.inf)
        error[odd] = size[odd] = 0
        worst = error.max()
    if worst == 0:
        return Spread.even(0.0)

    scale, top = None, float(size.max())
    huge = sentinels(size) if top >= SENTINEL else None
    if huge is not None:
        scale, size = size, np.where(huge, 0, size)
        # A sentinel's own error counts in proportion to it.
        error[huge] *= float(size.max()) / scale[huge]
        scale[huge] = top = float(size.max())
    unit = 1.0
    if top and not (1e-9 < top < 1e9 and worst < 1e15):  # squares would leave the dtype's range
        unit = top
        size, error = (
            size.astype(np.float64) / top,
            np.minimum(error.astype(np.float64) / top, 1e99),
        )
        scale = None if scale is None else scale.astype(np.float64) / top
    return size, error, scale, counts, unit


def _row_width(shape: tuple[int, ...]) -> int:
    width = 1
    for length in reversed(shape):
        if width >= MIN_ROW:
            break
        width *= length
    return width


def _row_scale(squares: Array, counts: Array) -> Array:
    rms = np.sqrt(squares / counts)
    scale: Array = np.maximum(rms, QUIET_ROW * np.median(rms[rms > 0]))
    return scale
