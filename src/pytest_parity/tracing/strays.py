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
from .probing import RELATED
from .reference import Live
from .trace import Value

KEPT = 6
# They only sharpen a place, which is not worth the memory of a very large tensor.
MAX_BYTES = 1 << 24
# Two errors whose sizes are this close are one error, carried on by an addition.
SAME_ERROR = 1e-3
# The same for relative errors, carried on through masking or scaling.
SAME_SHARE = 0.1


def signature(array: Array) -> tuple[int, int]:
    """Equal for two arrangements of the same values."""
    return array.size, fingerprint(Tensor.of(array), "float32")


class Strays:
    def __init__(self, live: Live) -> None:
        self.since_pair = 0
        self._live = live
        self._kept: deque[tuple[Array, Birth]] = deque(maxlen=KEPT)

    def add(self, cand: Array, birth: Birth) -> None:
        if cand.nbytes <= MAX_BYTES:
            self._kept.append((cand.copy(), birth))
            self.since_pair += 1

    def first_near(self, nearby: list[Value]) -> Birth | None:
        """Of those since the last pair, the first that is like one of these values."""
        for stray, birth in self._latest():
            if any(gap < RELATED * size for gap, size in self._gaps(stray, nearby)):
                return birth
        return None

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
            gaps = self._gaps(stray, nearby)
            if any(math.isclose(gap, error, rel_tol=SAME_ERROR) for gap, _ in gaps):
                return birth
        share = error / (_norm(ours, live) or math.inf)
        for stray, birth in self._latest() if share < RELATED else ():
            gaps = self._gaps(stray, nearby)
            if any(math.isclose(gap, share * size, rel_tol=SAME_SHARE) for gap, size in gaps):
                return birth
        return self.rearranged(cand)

    def _latest(self) -> list[tuple[Array, Birth]]:
        return [*self._kept][max(0, len(self._kept) - self.since_pair) :]

    def _gaps(self, stray: Array, values: Iterable[Value]) -> Iterator[tuple[float, float]]:
        """For each way to lay the stray over a value: their distance, and the value's size."""
        for value in values:
            for alignment in alignments(value.shape, stray.shape):
                link = Link(value, alignment)
                ours, live = link.ours(), link.live(self._live)
                yield _norm(alignment.theirs(stray) - ours, live), _norm(ours, live)


def _norm(array: Array, live: Array | None) -> float:
    flat = (array if live is None else np.where(live, array, 0)).reshape(-1)
    with np.errstate(all="ignore"):
        return math.sqrt(flat @ flat)
