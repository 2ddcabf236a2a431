"""How nearly a tensor of the target is one of the source's, in whatever layout."""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..core.alignment import Alignment, alignments
from ..core.tensors import Array
from ..core.trace import Activation

# Two unrelated tensors of one size are about this far apart.
UNLIKE = 1.5
MAX_LAYOUTS, ROWS_SAMPLED = 12, 16


class Likeness(NamedTuple):
    error: float = UNLIKE
    activation: Activation | None = None
    layout: Alignment | None = None  # if the one can be put in the other's place


class TargetInput:
    """One tensor of the target. With `padded`, the worse half of its rows do not count."""

    def __init__(self, values: Array, limit: float, padded: bool) -> None:
        self.values, self.limit, self._padded = values, limit, padded
        self._known: dict[Activation, Likeness] = {}

    def likeness_to(self, activation: Activation) -> Likeness:
        if activation not in self._known:
            with np.errstate(all="ignore"):
                likeness = self._measured(activation)
            if not likeness.error < UNLIKE:
                likeness = Likeness(UNLIKE, activation)
            self._known[activation] = likeness
        return self._known[activation]

    def is_like(self, activation: Activation) -> bool:
        """Of two tensors of one size, the norms tell most pairs apart at once."""
        if activation.size == self.values.size and not self._padded:
            ref_norm = float(np.linalg.norm(activation.kept.get().ravel()))
            if abs(ref_norm - self._norm) > 2 * self.limit * ref_norm:
                return False
        return self.likeness_to(activation).error <= self.limit

    @cached_property
    def _norm(self) -> float:
        return float(np.linalg.norm(self.values.ravel()))

    def _measured(self, activation: Activation) -> Likeness:
        ref, cand = activation.kept.get(), self.values
        best = Likeness()
        for layout in alignments(ref.shape, cand.shape)[:MAX_LAYOUTS]:
            error = distance(layout.of_ref(ref), layout.of_cand(cand), self._padded)
            if error < best.error:
                best = Likeness(error, activation, None if layout.crops else layout)
            if error <= self.limit:
                return best
        with_no_layout = self._in_any_order(ref)
        if ref.shape[-1:] == cand.shape[-1:] and ref.size != cand.size:
            with_no_layout = min(with_no_layout, self._as_some_rows(ref))
        return Likeness(with_no_layout, activation) if with_no_layout < best.error else best

    @cached_property
    def _sorted(self) -> Array:
        return np.sort(self.values[self.values != 0])

    def _in_any_order(self, ref: Array) -> float:
        """As in windows, in permuted channels, or padded with zeros."""
        if np.count_nonzero(ref) != self._sorted.size or not self._sorted.size:
            return UNLIKE
        error = distance(np.sort(ref[ref != 0]), self._sorted)
        # Any two samples of one distribution are close once sorted, the more so the larger.
        return error if error <= self.limit else error * math.sqrt(self._sorted.size) / 2

    def _as_some_rows(self, ref: Array) -> float:
        """As the tokens of one expert are, or the last position."""
        width = ref.shape[-1]
        few, many = sorted((ref.reshape(-1, width), self.values.reshape(-1, width)), key=len)
        few = few[:: max(1, len(few) // ROWS_SAMPLED)]
        nearest = ((many * many).sum(axis=1) - 2 * few @ many.T).argmin(axis=1)
        return distance(many[nearest], few, self._padded)


def distance(ref: Array, cand: Array, padded: bool = False) -> float:
    gap = cand - ref
    if padded and ref.ndim > 1:
        sizes = np.linalg.norm(ref, axis=-1)
        rows = np.linalg.norm(gap, axis=-1)[sizes > 0] / sizes[sizes > 0]
        error = float(np.median(rows)) if rows.size else float(np.abs(gap).max())
    else:
        error = float(np.linalg.norm(gap.ravel()) / (np.linalg.norm(ref.ravel()) or 1))
    return error if error < UNLIKE else UNLIKE
