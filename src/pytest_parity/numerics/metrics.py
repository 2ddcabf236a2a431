"""How far apart two tensors of one shape are, in one pass over cache-sized blocks."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from .tensors import Array, Tensor, is_inexact

# Two blocks and their difference fit in a core's own cache.
BLOCK = 1 << 15
WORST_KEPT = 3
# A block that float32 arithmetic finds this close to its limit is judged again in float64.
MARGIN = 1 - 2.0**-20
# Squares of differences outside this range leave float32's range.
SQUARABLE = (1e-15, 1e15)


@dataclass
class Difference:
    """Sums over the elements that are finite on both sides, and counts of the rest."""

    count: int = 0
    max: float = 0.0
    total: float = 0.0
    over: int = 0  # outside atol + rtol * |ref|, counting `non_finite`
    used: float = 0.0  # the largest share of its allowance that an element took
    passing_atol: float = 0.0
    non_finite: int = 0  # NaN, or an infinity that the other side lacks
    worst: list[tuple[float, int]] = field(default_factory=list)  # (excess, flat index)
    ref_ref: float = 0.0
    ref_diff: float = 0.0
    diff_diff: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.count

    @property
    def rms(self) -> float:
        return math.sqrt(self.ref_ref / self.count)

    @property
    def cosine(self) -> float:
        """1 minus the similarity, from the difference, which keeps its digits near 0."""
        if self.max == 0:
            return 0.0
        growth = 2 * self.ref_diff + self.diff_diff
        ref, cand = math.sqrt(self.ref_ref), math.sqrt(max(self.ref_ref + growth, 0.0))
        if not 0 < ref * cand < math.inf:
            return 1.0
        stretch = growth / (ref + cand)
        return min(max((self.diff_diff - stretch * stretch) / (2 * ref * cand), 0.0), 2.0)


def difference(ref: Tensor, cand: Tensor, atol: float, rtol: float) -> Difference:
    found = Difference(count=ref.size)
    flat = ref.data.reshape(-1), cand.data.reshape(-1)
    quick = {ref.dtype, cand.dtype} <= {"float32", "float16", "bfloat16"}
    with np.errstate(all="ignore"):
        for start in range(0, ref.size, BLOCK):
            r = Tensor(flat[0][start : start + BLOCK], ref.dtype).values()
            c = Tensor(flat[1][start : start + BLOCK], cand.dtype).values()
            if not (quick and _add_passing(found, r, c, atol, rtol)):
                _add_exactly(found, r, c, atol, rtol, start, is_inexact(ref.dtype))
    return found


def _add_passing(found: Difference, r: Array, c: Array, atol: float, rtol: float) -> bool:
    """Add a block in float32, if it plainly passes."""
    r = r.astype(np.float32, copy=False)
    diff = c - r
    ref_ref, ref_diff, diff_diff = float(r @ r), float(r @ diff), float(diff @ diff)
    size = np.abs(diff, out=diff)
    top = float(size.max())
    if not SQUARABLE[0] ** 2 < ref_ref < math.inf or not (
        top == 0 or SQUARABLE[0] < top < SQUARABLE[1]
    ):
        return False
    used = top / atol if atol else (math.inf if top else 0.0)
    # The bound above ignores rtol. It will do if it cannot be the largest so far.
    if rtol and used > found.used:
        allowance = np.abs(r)
        allowance *= np.float32(rtol)
        allowance += np.float32(max(atol, np.finfo(np.float32).tiny))
        used = float(np.divide(size, allowance, out=allowance).max())
    if not used <= MARGIN:
        return False
    found.max, found.used = max(found.max, top), max(found.used, used)
    found.total += float(size @ _ONES[: size.size])
    found.ref_ref += ref_ref
    found.ref_diff += ref_diff
    found.diff_diff += diff_diff
    return True


_ONES = np.ones(BLOCK, np.float32)


def _add_exactly(
    found: Difference, r: Array, c: Array, atol: float, rtol: float, start: int, inexact: bool
) -> None:
    wide = np.complex128 if "c" in (r.dtype.kind, c.dtype.kind) else np.float64
    if inexact:
        r, c = r.astype(wide), c.astype(wide)
        diff = c - r
    else:
        diff, r = _integer_difference(r, c), r.astype(wide)
    size = np.abs(diff)
    broken = None
    if not np.isfinite(size.max()):
        finite = np.isfinite(size)
        broken = ~finite & (r != c)
        found.non_finite += int(np.count_nonzero(broken))
        r, diff, size = np.where(finite, r, 0), np.where(finite, diff, 0), np.where(finite, size, 0)
    found.max = max(found.max, float(size.max()))
    found.total += float(size.sum())
    found.ref_ref += float(np.vdot(r, r).real)
    found.ref_diff += float(np.vdot(r, diff).real)
    found.diff_diff += float(size @ size)

    slack = rtol * np.abs(r) if rtol else 0.0
    allowance = atol + slack
    found.used = max(found.used, float(np.fmax.reduce(size / allowance, initial=0.0)))
    over = size > allowance
    excess = size - slack
    if broken is not None:
        over |= broken
        excess[broken] = np.inf
    count = int(np.count_nonzero(over))
    found.over += count
    for _ in range(min(count, WORST_KEPT)):
        index = int(excess.argmax())
        if len(found.worst) == WORST_KEPT and excess[index] <= found.worst[-1][0]:
            break
        found.worst.append((float(excess[index]), start + index))
        found.worst = sorted(found.worst, key=lambda item: -item[0])[:WORST_KEPT]
        found.passing_atol = found.worst[0][0]
        excess[index] = -np.inf


def _integer_difference(r: Array, c: Array) -> Array:
    """Exact where it matters: float64 cannot tell neighbours apart above 2**53."""
    diff: Array = c.astype(np.float64) - r.astype(np.float64)
    if max(r.itemsize, c.itemsize) == 8:
        wrapped = (c.astype(np.uint64) - r.astype(np.uint64)).view(np.int64)
        diff = np.where(np.abs(diff) < 2.0**62, wrapped, diff)
    return diff


def kl_by_row(ref: Array, cand: Array) -> Array:
    """KL(softmax(ref) || softmax(cand)) over the last axis."""
    with np.errstate(all="ignore"):
        p, q = _log_softmax(ref), _log_softmax(cand)
        terms = np.where(np.isneginf(p), 0.0, np.exp(p) * (p - q))
    same = (ref == cand).all(axis=-1)  # covers a row of nothing but minus infinity
    return np.where(same, 0.0, np.maximum(terms.sum(axis=-1), 0.0))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result
