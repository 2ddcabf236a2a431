"""Pairs the rows that were gathered for an expert with the same tokens' rows on the other side."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..core.alignment import Alignment
from ..core.layouts import Shape
from ..core.tensors import Array

# Channels enough to tell tokens apart.
CHANNELS = 64
MAX_ROW_PAIRS = 1 << 26


def rows_in(shape: Shape) -> int:
    return int(np.prod(shape[:-1]))


@dataclass(frozen=True)
class Gather:
    """Which of the reference's rows each of some rows of the candidate is."""

    ref_count: int
    cand_count: int
    ref_rows: tuple[int, ...]
    cand_rows: tuple[int, ...]

    def over(self, ref: Shape, cand: Shape) -> Alignment | None:
        """For any two tensors with these rows: an expert works on each row by itself."""
        if not ref or ref[-1:] != cand[-1:]:
            return None
        if rows_in(ref) != self.ref_count or rows_in(cand) != self.cand_count:
            return None
        covers_candidate = len(self.cand_rows) == self.cand_count
        return Alignment(
            (self.ref_count, ref[-1]),
            (self.cand_count, ref[-1]),
            (0, 1),
            ref_rows=self.ref_rows,
            cand_rows=None if covers_candidate else self.cand_rows,
        )


def find_gather(ref: Array, cand: Array, close: float) -> Gather | None:
    """None if no row of the candidate is within `close` of one of the reference's."""
    if ref.shape[-1:] != cand.shape[-1:]:
        return None
    if rows_in(ref.shape) * rows_in(cand.shape) > MAX_ROW_PAIRS:
        return None
    ref, cand = _thinned_rows(ref), _thinned_rows(cand)
    with np.errstate(all="ignore"):
        # The squared distances, less each candidate row's own square, which ranks nothing.
        distances = (ref * ref).sum(1) - 2 * cand @ ref.T
        nearest = np.nan_to_num(distances, nan=np.inf).argmin(1)
        errors = np.linalg.norm(cand - ref[nearest], axis=1)
        agrees = errors < close * np.linalg.norm(cand, axis=1)
    if not agrees.any():
        return None
    ref_rows, cand_rows = nearest[agrees].tolist(), np.flatnonzero(agrees).tolist()
    return Gather(len(ref), len(cand), tuple(ref_rows), tuple(cand_rows))


def _thinned_rows(tensor: Array) -> Array:
    width = tensor.shape[-1]
    stride = max(1, width // CHANNELS)
    return tensor.reshape(-1, width)[:, ::stride].astype(np.float64)
