"""Numbers the calls in a stream of events, and reads idle rows off a gradient."""

from __future__ import annotations

from collections import Counter

import numpy as np

from ..numerics.tensors import Array, Tensor
from .protocol import Event, Sighting

# Along a shorter axis, such as a small batch, a ReLU leaves whole lines of zeros by chance.
MIN_ROW = 4


class Calls:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._open: dict[str, list[int]] = {}

    def number(self, event: Event) -> int:
        """Which call of its layer this is. Give it every event, once and in order."""
        if event.edge == "out":
            return self._open[event.layer].pop()
        call = self.counts[event.layer]
        self.counts[event.layer] += 1
        self._open.setdefault(event.layer, []).append(call)
        return call

    def sightings(self, event: Event) -> dict[str, Sighting]:
        call = self.number(event)
        return {slot: (event.layer, call, event.edge, slot) for slot in event.tensors}


def live_rows(idle: Array) -> Tensor | None:
    """The elements that count, given those whose gradient is zero; None if they all do.

    Only whole rows are left out: a lone zero behind a ReLU or a max pool is not padding.
    """
    if not idle.any():
        return None
    dead = np.array(False)  # it grows only the axes along which it varies
    for axis, length in enumerate(idle.shape):
        rows = idle.all(axis=axis, keepdims=True)
        if length >= MIN_ROW and rows.any():
            dead = dead | rows
    return Tensor.of(np.broadcast_to(~dead, idle.shape)) if dead.any() else None
