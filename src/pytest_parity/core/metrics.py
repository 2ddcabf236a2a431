"""How far apart two tensors of one shape are, in one pass and with no whole copy of either."""

from __future__ import annotations

import heapq
import math
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from . import blocks
from .spans import BLOCK, SPAN, Span, spans
from .tensors import HOST, SINGLE_OR_LESS, Array, Resident, Tensor, on_one_device

# More would only wait for memory.
MAX_THREADS = 4
WORST_KEPT = 3


class _JudgedBlock(NamedTuple):
    start: int
    stop: int
    sums: blocks.Sums


@dataclass(frozen=True)
class Distance:
    """`blocks.Sums` for whole tensors, and the metrics that follow from them."""

    count: int
    max: float
    total: float
    ref_ref: float
    ref_diff: float
    diff_diff: float
    used: float
    over: int
    non_finite: int
    worst: list[tuple[float, int]]  # (excess, flat index), worst first

    @property
    def passing_atol(self) -> float:
        return self.worst[0][0] if self.worst else 0.0

    @property
    def mean(self) -> float:
        return self.total / self.count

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


def difference(
    ref: Tensor, cand: Tensor, atol: float, rtol: float, *, precise: bool = False
) -> Distance:
    """Which elements are over is always exact. The sums have float32's digits unless `precise`."""
    quick = not precise and ref.dtype in SINGLE_OR_LESS and cand.dtype in SINGLE_OR_LESS
    judged = _judge(ref, cand, atol, rtol, quick)
    sums = blocks.combined([block.sums for block in judged])
    return Distance(
        count=ref.size,
        max=sums.max,
        total=sums.total,
        ref_ref=sums.ref_ref,
        ref_diff=sums.ref_diff,
        diff_diff=sums.diff_diff,
        used=sums.used,
        over=sums.over,
        non_finite=sums.non_finite,
        worst=_worst(judged, ref, cand, atol, rtol),
    )


def _judge(ref: Tensor, cand: Tensor, atol: float, rtol: float, quick: bool) -> list[_JudgedBlock]:
    """Span by span, on several threads where that helps."""

    def judge(span: Span) -> list[_JudgedBlock]:
        start, index = span
        with np.errstate(all="ignore"):
            return _judge_span(start, ref.part(index), cand.part(index), atol, rtol, quick)

    parts = list(spans(ref.shape, SPAN))
    # Another thread would queue its kernels on another stream than the one that made the values.
    on_device = isinstance(ref, Resident) or isinstance(cand, Resident)
    threads = 1 if on_device or len(parts) < 2 else _threads()
    if threads <= 1:
        return list(chain.from_iterable(map(judge, parts)))
    with ThreadPoolExecutor(threads) as pool:
        return list(chain.from_iterable(pool.map(judge, parts)))


def _threads() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(MAX_THREADS, int(asked) if asked.isdecimal() else _cores())


def _cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _judge_span(
    start: int, ref: Tensor, cand: Tensor, atol: float, rtol: float, quick: bool
) -> list[_JudgedBlock]:
    on_device = on_one_device(ref, cand) if quick else None
    if on_device:
        r, c, on = on_device
        sums = blocks.quickly(r, c, atol, rtol, on)
        if sums:
            return [_JudgedBlock(start, start + ref.size, sums)]
    of_ref, of_cand = ref.flattened().data, cand.flattened().data
    judged = []
    for first in range(0, of_ref.size, BLOCK):
        r = Tensor(of_ref[first : first + BLOCK], ref.dtype).values()
        c = Tensor(of_cand[first : first + BLOCK], cand.dtype).values()
        sums = None
        if quick:
            r, c = r.astype(np.float32, copy=False), c.astype(np.float32, copy=False)
            sums = blocks.quickly(r, c, atol, rtol, HOST)
        sums = sums or blocks.exactly(r, c, atol, rtol)
        judged.append(_JudgedBlock(start + first, start + first + r.size, sums))
    return judged


def _worst(
    judged: list[_JudgedBlock], ref: Tensor, cand: Tensor, atol: float, rtol: float
) -> list[tuple[float, int]]:
    failing = [block for block in judged if block.sums.over]
    worst = []
    for start, stop, _ in heapq.nlargest(WORST_KEPT, failing, key=lambda block: block.sums.excess):
        r, c = (tensor.take(np.arange(start, stop)).values() for tensor in (ref, cand))
        with np.errstate(all="ignore"):
            in_block = blocks.worst(r, c, atol, rtol, WORST_KEPT)
        worst += [(excess, start + index) for excess, index in in_block]
    return heapq.nlargest(WORST_KEPT, worst, key=lambda item: item[0])


def count_non_finite(tensor: Tensor) -> tuple[int, int]:
    """How many elements are NaN, and how many infinite."""
    nans = infinities = 0
    for _, index in spans(tensor.shape, SPAN):
        values = tensor.part(index).values()
        nans += int(np.count_nonzero(np.isnan(values)))
        infinities += int(np.count_nonzero(np.isinf(values)))
    return nans, infinities


def kl_by_row(ref: Array, cand: Array) -> Array:
    """KL(softmax(ref) || softmax(cand)) over the last axis."""
    of_ref, of_cand = ref.reshape(-1, ref.shape[-1]), cand.reshape(-1, ref.shape[-1])
    step = max(1, BLOCK // ref.shape[-1])
    with np.errstate(all="ignore"):
        parts = [
            _kl(of_ref[i : i + step], of_cand[i : i + step]) for i in range(0, len(of_ref), step)
        ]
    return np.concatenate(parts).reshape(ref.shape[:-1])


def _kl(ref: Array, cand: Array) -> Array:
    log_p, log_q = _log_softmax(ref), _log_softmax(cand)
    p, q, log_ratio = np.exp(log_p), np.exp(log_q), log_p - log_q
    # Adding q - p, which sums to 0, leaves no term negative, so a tiny result keeps its digits.
    terms = np.where(
        np.abs(log_ratio) < 1, p * (log_ratio + np.expm1(-log_ratio)), p * log_ratio + q - p
    )
    terms = np.where(np.isneginf(log_p), q, terms)
    same = (ref == cand).all(axis=-1)  # covers a row of nothing but minus infinity
    return np.where(same, 0.0, terms.sum(axis=-1))


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float64)
    shifted -= shifted.max(axis=-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return result
