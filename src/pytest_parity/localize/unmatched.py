"""The candidate's latest tensors that had no counterpart, in which a later error may have begun."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from ..core.alignment import alignments
from ..core.fingerprints import fingerprint
from ..core.matches import Link, Origin
from ..core.tensors import Array, Tensor
from ..core.thresholds import RELATED, SAME_ERROR
from ..core.trace import Activation, PaddingMasks

KEPT = 6
# They only sharpen a place, which is not worth the memory of a very large tensor.
MAX_BYTES = 1 << 24


def signature(array: Array) -> tuple[int, int]:
    """Equal for two arrangements of the same values."""
    return array.size, fingerprint(Tensor.of(array), "float32")


class Unmatched:
    def __init__(self, masks: PaddingMasks) -> None:
        self.since_match = 0
        self._masks = masks
        self._kept: deque[tuple[Array, Origin]] = deque(maxlen=KEPT)

    def add(self, cand: Array, origin: Origin) -> None:
        if cand.nbytes <= MAX_BYTES:
            self._kept.append((cand.copy(), origin))
            self.since_match += 1

    def first_near(self, nearby: Sequence[Activation]) -> Origin | None:
        """Of those since the last match, the first that is like one of these values."""
        for tensor, origin in self._latest():
            if any(gap < RELATED * size for gap, size in self._gaps(tensor, nearby)):
                return origin
        return None

    def rearranged(self, cand: Array) -> Origin | None:
        """The origin of an earlier tensor of which this one is only a rearrangement."""
        alike = [(tensor, origin) for tensor, origin in self._kept if tensor.size == cand.size]
        ref = signature(cand) if alike else None
        return next((origin for tensor, origin in alike if signature(tensor) == ref), None)

    def first_with_error(
        self, link: Link, cand: Array, nearby: Sequence[Activation]
    ) -> Origin | None:
        """The origin of the first tensor that already held this tensor's error."""
        ref, own, mask = link.ref(), link.alignment.of_cand(cand), link.mask(self._masks)
        error = _norm(own - ref, mask)
        if math.isclose(_norm(ref, mask), _norm(own, mask), rel_tol=1e-5):
            return None  # the right values in the wrong order: the rearranging is the fault
        for tensor, origin in self._kept:
            gaps = self._gaps(tensor, nearby)
            if any(math.isclose(gap, error, rel_tol=SAME_ERROR) for gap, _ in gaps):
                return origin
        return self.rearranged(cand)

    def _latest(self) -> list[tuple[Array, Origin]]:
        return [*self._kept][max(0, len(self._kept) - self.since_match) :]

    def _gaps(self, tensor: Array, values: Iterable[Activation]) -> Iterator[tuple[float, float]]:
        """For each way to lay the tensor over a value: their distance, and the value's size."""
        for value in values:
            for alignment in alignments(value.shape, tensor.shape):
                link = Link(value, alignment)
                ref, mask = link.ref(), link.mask(self._masks)
                yield _norm(alignment.of_cand(tensor) - ref, mask), _norm(ref, mask)


def _norm(array: Array, mask: Array | None) -> float:
    flat = (array if mask is None else np.where(mask, array, 0)).reshape(-1)
    with np.errstate(all="ignore"):
        return math.sqrt(flat @ flat)
