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
        self._masks = masks
        self._kept: deque[tuple[Array, Origin]] = deque(maxlen=KEPT)
        self._added_since_match = 0

    def add(self, cand: Array, origin: Origin) -> None:
        if cand.nbytes <= MAX_BYTES:
            self._kept.append((cand.copy(), origin))
            self._added_since_match += 1

    def note_a_match(self) -> None:
        self._added_since_match = 0

    def first_near(self, nearby: Sequence[Activation]) -> Origin | None:
        """Of those since the last match, the first that is like one of these activations."""
        start = max(0, len(self._kept) - self._added_since_match)
        for tensor, origin in list(self._kept)[start:]:
            if any(distance < RELATED * size for distance, size in self._distances(tensor, nearby)):
                return origin
        return None

    def rearranged(self, cand: Array) -> Origin | None:
        """The origin of an earlier tensor of which this one is only a rearrangement."""
        same_size = [(tensor, origin) for tensor, origin in self._kept if tensor.size == cand.size]
        if not same_size:
            return None
        wanted = signature(cand)
        return next((origin for tensor, origin in same_size if signature(tensor) == wanted), None)

    def first_with_error(
        self, link: Link, cand: Array, nearby: Sequence[Activation]
    ) -> Origin | None:
        """The origin of the first tensor that already held this tensor's error."""
        ref, aligned, mask = link.ref(), link.alignment.of_cand(cand), link.mask(self._masks)
        error = _norm(aligned - ref, mask)
        if math.isclose(_norm(ref, mask), _norm(aligned, mask), rel_tol=1e-5):
            return None  # the right values in the wrong order: the rearranging is the fault
        # An addition, such as a residual sum, carries an error on at exactly its size.
        for tensor, origin in self._kept:
            for distance, _ in self._distances(tensor, nearby):
                if math.isclose(distance, error, rel_tol=SAME_ERROR):
                    return origin
        return self.rearranged(cand)

    def _distances(
        self, tensor: Array, activations: Iterable[Activation]
    ) -> Iterator[tuple[float, float]]:
        """For each way to lay the tensor over an activation: their distance, and its norm."""
        for activation in activations:
            for alignment in alignments(activation.shape, tensor.shape):
                link = Link(activation, alignment)
                ref, mask = link.ref(), link.mask(self._masks)
                with np.errstate(invalid="ignore"):  # two masks may both hold -inf
                    difference = alignment.of_cand(tensor) - ref
                yield _norm(difference, mask), _norm(ref, mask)


def _norm(array: Array, mask: Array | None) -> float:
    if mask is not None:
        array = np.where(mask, array, 0)
    flat = array.reshape(-1)
    with np.errstate(all="ignore"):
        return math.sqrt(flat @ flat)
