"""The candidate's latest tensors that had no counterpart, in which a later error may have begun."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np

from ..numerics.fingerprints import fingerprint
from ..numerics.tensors import Array, Tensor
from .alignment import alignments
from .pairs import Birth, Link
from .reference import Live
from .trace import Value

KEPT = 6
# Two errors whose sizes are this close are one error, carried on by an addition.
SAME_ERROR = 1e-3


def signature(array: Array) -> tuple[int, int]:
    """Equal for two arrangements of the same values."""
    return array.size, fingerprint(Tensor.of(array), "float32")


class Strays:
    def __init__(self, live: Live) -> None:
        self._live = live
        self._kept: deque[tuple[Array, Birth]] = deque(maxlen=KEPT)

    def add(self, cand: Array, birth: Birth) -> None:
        self._kept.append((cand.copy(), birth))

    def rearranged(self, cand: Array) -> Birth | None:
        """The birth of a stray of which this tensor is only a rearrangement."""
        alike = [(stray, birth) for stray, birth in self._kept if stray.size == cand.size]
        ours = signature(cand) if alike else None
        return next((birth for stray, birth in alike if signature(stray) == ours), None)

    def origin(self, link: Link, cand: Array, nearby: list[Value]) -> Birth | None:
        """The birth of the first stray that already held this tensor's error."""
        ours, theirs, live = link.ours(), link.alignment.theirs(cand), link.live(self._live)
        error = _norm(theirs - ours, live)
        if math.isclose(_norm(ours, live), _norm(theirs, live), rel_tol=1e-5):
            return None  # the right values in the wrong order: the rearranging is the fault
        for stray, birth in self._kept:
            if any(math.isclose(e, error, rel_tol=SAME_ERROR) for e in self._gaps(stray, nearby)):
                return birth
        return self.rearranged(cand)

    def _gaps(self, stray: Array, values: Iterable[Value]) -> Iterator[float]:
        for value in values:
            fits = alignments(value.shape, stray.shape)
            for link in (Link(value, alignment) for alignment in fits):
                yield _norm(link.alignment.theirs(stray) - link.ours(), link.live(self._live))
            if not fits and stray.shape[-1:] == value.shape[-1:]:
                try:  # positions, for one, may be shared by the batch on one side only
                    gap = stray - value.kept.get()
                except ValueError:
                    continue
                yield _norm(gap, self._live.get(value.index))


def _norm(array: Array, live: Array | None) -> float:
    flat = (array if live is None else np.where(live, array, 0)).reshape(-1)
    with np.errstate(all="ignore"):
        return math.sqrt(flat @ flat)
