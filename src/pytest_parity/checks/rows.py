"""The verdict on one pair of tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import UsageError
from ..numerics.layouts import reconcile
from ..numerics.masks import locate, select
from ..numerics.metrics import WORST_KEPT, Difference, difference, kl_by_row
from ..numerics.spread import allowance, spread
from ..numerics.tensors import Array, Tensor, coarsest, is_inexact, kind_of
from ..numerics.tolerances import Measured, Tolerance, derive, limit_for
from ..results import Allowed, Element, Row

EXACT = Allowed("exact")
# Given an output's path, both tensors and the mask: the limit, if one could be measured.
Measure = Callable[[str, Tensor, Tensor, Array | None], Measured | None]


@dataclass(frozen=True)
class Leaf:
    path: str
    ref: Tensor
    cand: Tensor
    mask: Array | None = None
    precision: str | None = None  # a coarser dtype that the values are known to have been in


@dataclass(frozen=True)
class Verdict:
    row: Row
    confirmed: bool = False  # of `row.cause`


def judge_leaf(
    leaf: Leaf, tolerance: Tolerance, *, exact: bool = False, measure: Measure | None = None
) -> Verdict:
    """With no given tolerance: exact if `exact`, else measured if it can be, else derived."""
    whole = leaf.ref, leaf.cand
    row = Row(leaf.path, False, whole[0].shape, whole[0].dtype, whole[1].shape, whole[1].dtype)
    unfit = _unfit(leaf, row, exact)
    if unfit:
        return unfit
    ref, cand = select(leaf.ref, leaf.mask), select(leaf.cand, leaf.mask)
    row = replace(row, compared=ref.size, masked=leaf.ref.size - ref.size)
    if not ref.size:
        why = "the mask hides every element" if leaf.ref.size else "both tensors are empty"
        return Verdict(replace(row, cause="shape", detail=f"{why}, so nothing was compared"))
    if kind_of(ref.dtype) == "other":
        over = np.flatnonzero(ref.data != cand.data)
        worst = _elements(over[:WORST_KEPT], ref, cand, leaf.mask)
        return Verdict(replace(row, ok=not over.size, over=over.size, worst=worst, allowed=EXACT))

    inexact = is_inexact(ref.dtype)
    metric = tolerance.metric if inexact else "max"
    allowed = tolerance.given
    if allowed is None and (exact or measure or not inexact):
        allowed = EXACT
    dtype = coarsest(ref.dtype, cand.dtype, leaf.precision)
    allowed = allowed or derive(ref, dtype)
    found = difference(ref, cand, allowed.atol, allowed.rtol)
    measured = None
    if allowed is EXACT and measure and inexact and found.max and not found.non_finite:
        measured = measure(leaf.path, leaf.ref, leaf.cand, leaf.mask)
        if measured is None:
            allowed = derive(ref, dtype, ", since the noise could not be measured")
            found = difference(ref, cand, allowed.atol, allowed.rtol)

    row = replace(
        row,
        ok=not found.over,
        over=found.over,
        max=found.max,
        mean=found.mean,
        cosine=found.cosine,
        metric=metric,
        allowed=allowed,
        used=found.used,
        passing_atol=found.passing_atol if found.over else None,
        worst=_elements([index for _, index in found.worst], ref, cand, leaf.mask),
    )
    if found.non_finite:
        return Verdict(_non_finite(row, ref, cand, found))
    if metric != "max":
        row = _by_figure(row, leaf, ref, cand, found, measured)
    elif measured:
        row = _by_spread(row, ref, cand, leaf.mask, measured)
    if measured and (not row.ok or measured.hidden):
        used = max(row.used or 0, measured.hidden)
        detail = measured.detail or row.detail
        row = replace(row, ok=False, used=used, cause=measured.cause, detail=detail)
        return Verdict(row, measured.confirmed)
    return Verdict(row)


def _unfit(leaf: Leaf, row: Row, exact: bool) -> Verdict | None:
    ref, cand = leaf.ref, leaf.cand
    kinds = [ref.data.dtype.kind, cand.data.dtype.kind]
    other = kind_of(ref.dtype) == "other"
    if kind_of(ref.dtype) != kind_of(cand.dtype) or (
        kinds[0] != kinds[1] if other else exact and ref.dtype != cand.dtype
    ):
        detail = f"the reference is {ref.dtype} and the candidate {cand.dtype}"
        return Verdict(replace(row, cause="dtype", detail=detail))
    if ref.shape == cand.shape:
        return None
    detail = f"the reference is {ref.shape} and the candidate {cand.shape}"
    remedy = reconcile(ref, cand, leaf.mask)
    if remedy is None:
        return Verdict(replace(row, cause="shape", detail=detail))
    outcome = "lines the values up" if remedy.agrees else "matches the shapes, but not the values"
    row = replace(row, cause=remedy.cause, detail=f"{detail}; {remedy.action} {outcome}")
    return Verdict(row, remedy.agrees)


def _elements(flat: Any, ref: Tensor, cand: Tensor, mask: Array | None) -> tuple[Element, ...]:
    def value(tensor: Tensor, index: int) -> Any:
        item = Tensor(tensor.data.flat[index : index + 1], tensor.dtype).values().item()
        return item if type(item) in (bool, int, float, str) else str(item)

    return tuple(
        Element(locate(index, ref.shape, mask), value(ref, index), value(cand, index))
        for index in map(int, flat)
    )


def _non_finite(row: Row, ref: Tensor, cand: Tensor, found: Difference) -> Row:
    counts = []
    for side, tensor in (("reference", ref), ("candidate", cand)):
        values = tensor.values()
        kinds = {"NaN": np.isnan(values).sum(), "infinite": np.isinf(values).sum()}
        has = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        counts += [f"the {side} has {has}"] if has else []
    detail = f"{'; '.join(counts) or 'the difference overflows'}. NaN matches nothing, and an infinity only itself"
    nothing = math.nan
    row = replace(row, max=nothing, mean=nothing, cosine=nothing, used=math.inf, passing_atol=None)
    return replace(row, cause="non-finite", detail=detail)


def _by_figure(
    row: Row, leaf: Leaf, ref: Tensor, cand: Tensor, found: Difference, measured: Measured | None
) -> Row:
    """A metric that gives one figure for the whole tensor decides."""
    assert row.allowed is not None
    allowed = row.allowed
    if row.metric == "kl":
        rank = len(leaf.ref.shape) - (0 if leaf.mask is None else leaf.mask.ndim)
        if rank < 1 or ref.shape[-1] < 2:
            raise UsageError(
                f"metric='kl' takes the softmax over the last axis of {leaf.ref.shape}, which "
                "needs two or more entries and no mask on it; use another metric"
            )
        row = replace(row, kl=float(kl_by_row(ref.values(), cand.values()).max()))
    if measured:
        limit = limit_for(row.metric, measured.limit.row, found.rms)
        allowed = Allowed("measured", limit, basis=measured.basis)
    elif allowed.source == "derived":
        limit = limit_for(row.metric, allowed.rtol, allowed.atol / allowed.rtol * 2)
        allowed = replace(allowed, atol=limit, rtol=0.0)
    figure = float(getattr(row, row.metric))
    ok = figure <= allowed.atol and (allowed is not EXACT or not found.max)
    used = figure / allowed.atol if allowed.atol else (0.0 if ok else math.inf)
    row = replace(row, ok=ok, allowed=allowed, used=used, over=0, worst=() if ok else row.worst)
    return replace(row, passing_atol=None if ok else figure)


def _by_spread(row: Row, ref: Tensor, cand: Tensor, mask: Array | None, measured: Measured) -> Row:
    """The error relative to the reference decides: in the whole, each row and each element."""
    error = spread(ref, cand)
    used = error / measured.limit
    limits = allowance(ref, cand, measured.limit).reshape(-1)
    with np.errstate(invalid="ignore"):
        size = np.nan_to_num(
            np.abs(cand.values() - ref.values().astype(np.result_type(ref.values(), np.float32)))
        ).reshape(-1)
    allowed = Allowed("measured", float(limits[size.argmax()]), basis=measured.basis)
    if used <= 1:
        return replace(
            row, ok=True, allowed=allowed, used=used, over=0, worst=(), passing_atol=None
        )
    over = int(np.count_nonzero(size > limits))
    detail = ""
    if not over:
        detail = (
            f"no one element stands out, but the relative error is {error.whole:.1e} in all and "
            f"{error.row:.1e} in the worst row, where {measured.limit.whole:.1e} and "
            f"{measured.limit.row:.1e} are allowed"
        )
    return replace(row, ok=False, allowed=allowed, used=used, over=over, detail=detail)
