"""How nearly a tensor of the target is one of the source's, in whatever layout."""

from __future__ import annotations

import math
from collections import Counter
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..core.alignment import Alignment, alignments
from ..core.tensors import Array
from ..core.trace import Activation
from .shared_rows import Order, as_rows, channel_order, nearest_rows

# Two unrelated tensors of one size are about this far apart.
UNLIKE = 1.5
# Rounding builds up, so the limit follows the errors that were accepted, by this factor.
DRIFT = 6
# Beyond this distance, the angle between two tensors says more.
FAR = 0.7
MAX_LAYOUTS = 12


class Likeness(NamedTuple):
    error: float = UNLIKE
    activation: Activation | None = None
    layout: Alignment | None = None  # if the one can be put in the other's place
    channels: tuple[Order, ...] = ()  # if the target has them in another order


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
        if ref.size != cand.size:
            with_no_layout = min(with_no_layout, self._as_some_rows(ref))
        # Where all the values must be shared and are not, no order of channels can help.
        if with_no_layout <= self.limit or ref.size != cand.size or self._padded:
            orders = self._channel_orders(ref)
            if orders:
                error = min(with_no_layout, self.limit / DRIFT)  # so that the limit stays
                return Likeness(error, activation, None, _changed_orders(orders))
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
        """As one item of a batch is, the tokens of one expert, or those that are not padding."""
        paired = (nearest_rows(*matrices) for matrices in as_rows(ref, self.values))
        return min((distance(*rows, self._padded) for rows in paired), default=UNLIKE)

    def _channel_orders(self, ref: Array) -> list[Order]:
        """For each axis that may be that of the channels, if its rows are shared."""
        share = 0.5 if self._padded else 1
        orders = [channel_order(*both, self.limit, share) for both in as_rows(ref, self.values)]
        return list(filter(None, orders))


def _changed_orders(orders: list[Order]) -> tuple[Order, ...]:
    """A weight takes the one of its own length, so two of one length leave that in doubt."""
    lengths = Counter(map(len, set(orders)))
    sure = [order for order in dict.fromkeys(orders) if lengths[len(order)] == 1]
    return tuple(order for order in sure if list(order) != sorted(order))


def distance(ref: Array, cand: Array, padded: bool = False) -> float:
    gap = cand - ref
    if padded and ref.ndim > 1:
        sizes = np.linalg.norm(ref, axis=-1)
        rows = np.linalg.norm(gap, axis=-1)[sizes > 0] / sizes[sizes > 0]
        error = float(np.median(rows)) if rows.size else float(np.abs(gap).max())
    else:
        error = float(np.linalg.norm(gap.ravel()) / (np.linalg.norm(ref.ravel()) or 1))
    if error > FAR:
        error = max(error, _between_directions(ref, cand))
    return error if error < UNLIKE else UNLIKE


def _between_directions(ref: Array, cand: Array) -> float:
    """A tensor that only shrinks comes closer to any other, though it is no more like it."""
    norms = float(np.linalg.norm(ref.ravel())) * float(np.linalg.norm(cand.ravel()))
    if not 0 < norms < math.inf:
        return UNLIKE
    return math.sqrt(max(0, 2 - 2 * float(np.vdot(ref, cand).real) / norms))
