"""How far apart two tensors are, in one pass of cache-sized chunks."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass

import numpy as np

from ...core.blocks import is_safe
from ...core.spans import BLOCK, SPAN
from ...core.tensors import HOST, Array
from ...formats.checkpoint import Entry


@dataclass(frozen=True)
class Measures:
    """Sums over the elements that are finite on both sides. A layer's are its tensors' added."""

    sum_abs: float = 0.0
    max_abs: float = 0.0
    left_abs: float = 0.0
    right_abs: float = 0.0
    squares: float = 0.0
    left_squares: float = 0.0
    right_squares: float = 0.0
    non_finite: int = 0
    """Elements with a NaN on either side, or an infinity that the other side does not share."""

    @property
    def equal(self) -> bool:
        return self.max_abs == 0 and self.non_finite == 0

    @property
    def relative_l1(self) -> float:
        if self.sum_abs == 0:
            return 0.0
        return self.sum_abs / max(self.left_abs, self.right_abs)

    @property
    def cosine(self) -> float:
        """1 for equal tensors, zero ones too; 0 between a zero tensor and any other."""
        left, right = math.sqrt(self.left_squares), math.sqrt(self.right_squares)
        if self.max_abs == 0:
            return 1.0
        if left * right == 0:
            return 0.0
        # From the differences, since a dot product cannot tell 1 - 1e-9 from 1.
        distance = (self.squares - (left - right) * (left - right)) / (2 * left * right)
        return 1 - min(max(distance, 0), 2)


def total(parts: Iterable[Measures]) -> Measures:
    return _combine([astuple(part) for part in parts])


def measure(left: Entry, right: Entry) -> Measures:
    """Both entries have the same size and order of elements."""
    read_left, read_right = left.spans(), right.spans()
    scratch = np.empty(min(BLOCK, left.size), np.float32)
    rows = []
    with np.errstate(all="ignore"):
        for start in range(0, left.size, SPAN):
            stop = min(start + SPAN, left.size)
            a, b = read_left(start, stop), read_right(start, stop)
            narrow = all(side.dtype in (np.float32, np.float16) for side in (a, b))
            for at in range(0, len(a), BLOCK):
                x, y = a[at : at + BLOCK], b[at : at + BLOCK]
                sums = _quick(x, y, scratch[: len(x)]) if narrow else None
                rows.append(sums or _careful(x, y))
    return _combine(rows)


def _combine(rows: list[tuple[float, ...]]) -> Measures:
    """Each row has the fields of `Measures`, in their order."""
    if not rows:
        return Measures()
    sum_abs, max_abs, *other_sums, non_finite = zip(*rows, strict=True)
    left_abs, right_abs, squares, left_squares, right_squares = map(sum, other_sums)
    return Measures(
        sum(sum_abs),
        max(max_abs),
        left_abs,
        right_abs,
        squares,
        left_squares,
        right_squares,
        int(sum(non_finite)),
    )


def _quick(a: Array, b: Array, scratch: Array) -> tuple[float, ...] | None:
    a, b = a.astype(np.float32, copy=False), b.astype(np.float32, copy=False)
    np.abs(np.subtract(a, b, out=scratch), out=scratch)
    summed, largest, squares = HOST.total(scratch), scratch.max(), scratch.dot(scratch)
    left, right = (HOST.total(np.abs(side, out=scratch)) for side in (a, b))
    if not all(map(is_safe, (summed, left, right))):
        return None  # to be redone in float64
    return tuple(map(float, (summed, largest, left, right, squares, a.dot(a), b.dot(b), 0)))


def _careful(a: Array, b: Array) -> tuple[float, ...]:
    finite = np.isfinite(a) & np.isfinite(b)
    non_finite = np.count_nonzero(~finite & (a != b))
    a, b = a[finite], b[finite]
    x, y = (side.astype(np.result_type(side, np.float64)) for side in (a, b))
    if a.dtype.kind == b.dtype.kind and a.dtype.kind in "iu":
        # float64 cannot tell neighbours above 2**53 apart; the wrapped difference is exact.
        high, low = np.maximum(a, b).astype(np.uint64), np.minimum(a, b).astype(np.uint64)
        d = (high - low).astype(np.float64)
    else:
        d = np.abs(x - y)
    x, y = np.abs(x), np.abs(y)
    sums = (d.sum(), d.max(initial=0), x.sum(), y.sum(), d.dot(d), x.dot(x), y.dot(y), non_finite)
    return tuple(map(float, sums))
