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
        counts = rows_in(ref), rows_in(cand)
        if not ref or ref[-1:] != cand[-1:] or counts != (self.ref_count, self.cand_count):
            return None
        every = len(self.cand_rows) == self.cand_count
        return Alignment(
            (self.ref_count, ref[-1]),
            (self.cand_count, ref[-1]),
            (0, 1),
            ref_rows=self.ref_rows,
            cand_rows=None if every else self.cand_rows,
        )


def find_gather(ref: Array, cand: Array, close: float) -> Gather | None:
    """None if no row of the candidate is within `close` of one of the reference's."""
    if (
        ref.shape[-1:] != cand.shape[-1:]
        or rows_in(ref.shape) * rows_in(cand.shape) > MAX_ROW_PAIRS
    ):
        return None
    step = max(1, ref.shape[-1] // CHANNELS)
    r, c = (x.reshape(-1, x.shape[-1])[:, ::step].astype(np.float64) for x in (ref, cand))
    with np.errstate(all="ignore"):
        nearest = np.nan_to_num((r * r).sum(1) - 2 * c @ r.T, nan=np.inf).argmin(1)
        same = np.linalg.norm(c - r[nearest], axis=1) < close * np.linalg.norm(c, axis=1)
    if not same.any():
        return None
    return Gather(
        len(r), len(c), tuple(nearest[same].tolist()), tuple(np.flatnonzero(same).tolist())
    )
