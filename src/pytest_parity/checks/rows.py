"""The verdict on one pair of tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..core.heat import heat
from ..core.layouts import reconcile
from ..core.masks import locate, select
from ..core.metrics import WORST_KEPT, Difference, count_non_finite, difference, kl_by_row
from ..core.relative_error import count_over, relative_error
from ..core.tensors import Array, Resident, Tensor, coarsest, is_inexact, kind_of
from ..core.tolerances import (
    QUIET,
    STEADY,
    Measure,
    Measured,
    Tolerance,
    derive,
    limit_for,
    quiet_parts,
    typical_size,
)
from ..errors import UsageError
from ..phrases import count
from ..results import Allowed, Element, Row
from ..verdict.gaps import Gap, GapKind

EXACT = Allowed("exact")


@dataclass(frozen=True)
class Leaf:
    path: str
    ref: Tensor
    cand: Tensor
    mask: Array | None = None
    precision: str | None = None  # a coarser dtype that the values are known to have been in


@dataclass(frozen=True)
class Judged:
    row: Row
    confirmed: bool = False  # of `row.cause`
    blank: bool = False  # both sides are all zeros, which says little about either
    gap: Gap | None = None


def judge_leaf(
    leaf: Leaf, tolerance: Tolerance, *, exact: bool = False, measure: Measure | None = None
) -> Judged:
    """With no given tolerance: exact if `exact`, else measured if it can be, else derived."""
    verdict = _judge(leaf, tolerance, exact, measure)
    if verdict.row.ok or not verdict.row.compared:
        return verdict
    return replace(verdict, row=replace(verdict.row, heat=heat(leaf.ref, leaf.cand, leaf.mask)))


def _judge(leaf: Leaf, tolerance: Tolerance, exact: bool, measure: Measure | None) -> Judged:
    row = Row(leaf.path, False, leaf.ref.shape, leaf.ref.dtype, leaf.cand.shape, leaf.cand.dtype)
    unfit = _unfit(leaf, row, exact)
    if unfit:
        return unfit
    ref, cand = select(leaf.ref, leaf.mask), select(leaf.cand, leaf.mask)
    row = replace(row, compared=ref.size, masked=leaf.ref.size - ref.size)
    if not ref.size:
        why = "the mask hides every element" if leaf.ref.size else "both tensors are empty"
        return Judged(replace(row, cause="shape", detail=f"{why}, so nothing was compared"))
    if kind_of(ref.dtype) == "other":
        over = np.flatnonzero(ref.data != cand.data)
        worst = _elements(over[:WORST_KEPT], ref, cand, leaf.mask)
        return Judged(replace(row, ok=not over.size, over=over.size, worst=worst, allowed=EXACT))

    inexact = is_inexact(ref.dtype)
    if not inexact and not tolerance.given:
        tolerance = Tolerance()  # exact, whatever the metric
    allowed, found, measured = _find_limit(
        leaf, ref, cand, tolerance, exact or not inexact, measure
    )
    row = replace(
        row,
        ok=not found.over,
        over=found.over,
        max=found.max,
        mean=found.mean,
        cosine=found.cosine,
        metric=tolerance.metric,
        allowed=allowed,
        used=found.used,
        passing_atol=found.passing_atol if found.over else None,
        worst=_elements([index for _, index in found.worst], ref, cand, leaf.mask),
    )
    if found.non_finite:
        return Judged(_non_finite(row, ref, cand))
    if tolerance.metric != "max":
        row = _by_figure(row, allowed, leaf, ref, cand, measured)
    elif measured:
        row = _by_relative_error(row, ref, cand, measured)
    if measured and (not row.ok or measured.hidden):
        used = max(row.used or 0, measured.hidden)
        detail = "; ".join(filter(None, (row.detail, measured.detail)))
        if measured.hidden:  # a tolerance that passes this would only hide it
            row = replace(row, passing_atol=None)
        row = replace(row, ok=False, used=used, cause=measured.cause, detail=detail)
        return Judged(replace(row, _random_side=measured.random_side), measured.confirmed)
    blank = inexact and ref.size > 1 and not found.ref_ref and not found.max
    gap = measured.gap if measured else None
    if row.ok and allowed.source == "derived" and found.max:
        gap = Gap(GapKind.UNMEASURED) if measure else _hidden_part(ref, cand, allowed)
    return Judged(row, blank=blank, gap=gap)


def _hidden_part(ref: Tensor, cand: Tensor, allowed: Allowed) -> Gap | None:
    """With nothing to rerun, a small part that differs may be a fault or cancelling terms."""
    on_device = isinstance(ref, Resident) or isinstance(cand, Resident)
    for part in () if on_device else quiet_parts(ref):
        error = relative_error(ref.take(part.flat), cand.take(part.flat)).whole
        if error > allowed.rtol * QUIET and ref.size // ref.shape[part.axis] >= STEADY:
            slices = count(len(part.slices), "slice")
            facts = slices, str(part.axis), f"{part.times:,.0f}", f"{error:.1e}"
            return Gap(GapKind.SMALL_SLICES, facts=facts)
    return None


def _find_limit(
    leaf: Leaf,
    ref: Tensor,
    cand: Tensor,
    tolerance: Tolerance,
    exact: bool,
    measure: Measure | None,
) -> tuple[Allowed, Difference, Measured | None]:
    def held_to(allowed: Allowed) -> Difference:
        return difference(ref, cand, allowed.atol, allowed.rtol, precise=tolerance.metric != "max")

    if tolerance.given or exact:
        allowed = tolerance.given or EXACT
        return allowed, held_to(allowed), None
    why = ""
    if measure:
        found = held_to(EXACT)
        if not found.max or found.non_finite:  # no rerun could change the verdict
            return EXACT, found, None
        measured = measure(leaf.path, leaf.ref, leaf.cand, leaf.mask)
        if measured:
            return EXACT, found, measured
        why = ", since the noise could not be measured"
    allowed = derive(ref, coarsest(ref.dtype, cand.dtype, leaf.precision), why)
    return allowed, held_to(allowed), None


def _dtypes_clash(ref: Tensor, cand: Tensor, exact: bool) -> bool:
    if kind_of(ref.dtype) != kind_of(cand.dtype):
        return True
    if kind_of(ref.dtype) == "other":  # strings of two lengths are one kind
        return bool(ref.data.dtype.kind != cand.data.dtype.kind)
    return exact and ref.dtype != cand.dtype


def _unfit(leaf: Leaf, row: Row, exact: bool) -> Judged | None:
    ref, cand = leaf.ref, leaf.cand
    if _dtypes_clash(ref, cand, exact):
        detail = f"the reference is {ref.dtype} and the candidate {cand.dtype}"
        return Judged(replace(row, cause="dtype", detail=detail))
    if ref.shape == cand.shape:
        return None
    detail = f"the reference is {ref.shape} and the candidate {cand.shape}"
    remedy = reconcile(ref, cand, leaf.mask)
    if remedy is None:
        return Judged(replace(row, cause="shape", detail=detail))
    outcome = "lines the values up" if remedy.agrees else "matches the shapes, but not the values"
    row = replace(row, cause=remedy.cause, detail=f"{detail}; {remedy.action} {outcome}")
    return Judged(row, remedy.agrees)


def _elements(flat: Any, ref: Tensor, cand: Tensor, mask: Array | None) -> tuple[Element, ...]:
    def value(tensor: Tensor, index: int) -> Any:
        item = tensor.take(np.array([index])).values().item()
        return item if type(item) in (bool, int, float, str) else str(item)

    return tuple(
        Element(locate(index, ref.shape, mask), value(ref, index), value(cand, index))
        for index in map(int, flat)
    )


def _non_finite(row: Row, ref: Tensor, cand: Tensor) -> Row:
    counts = []
    for side, tensor in (("reference", ref), ("candidate", cand)):
        kinds = dict(zip(("NaN", "infinite"), count_non_finite(tensor)))
        has = " and ".join(f"{count:,} {kind}" for kind, count in kinds.items() if count)
        counts += [f"the {side} has {has}"] if has else []
    seen = "; ".join(counts) or "the difference overflows"
    detail = f"{seen}. NaN matches nothing, and an infinity only itself"
    nothing = math.nan
    row = replace(row, max=nothing, mean=nothing, cosine=nothing, used=math.inf, passing_atol=None)
    return replace(row, cause="non-finite", detail=detail)


def _by_figure(
    row: Row, allowed: Allowed, leaf: Leaf, ref: Tensor, cand: Tensor, measured: Measured | None
) -> Row:
    """A metric that gives one figure for the whole tensor decides."""
    if row.metric == "kl":
        rank = len(leaf.ref.shape) - (0 if leaf.mask is None else leaf.mask.ndim)
        if rank < 1 or ref.shape[-1] < 2:
            raise UsageError(
                f"metric='kl' takes the softmax over the last axis of {leaf.ref.shape}, which "
                "needs two or more entries and no mask on it; use another metric"
            )
        row = replace(row, kl=float(kl_by_row(ref.values(), cand.values()).max()))
    if measured:
        limit = limit_for(row.metric, measured.limit.row, ref)
        allowed = Allowed("measured", limit, basis=measured.basis)
    elif allowed.source == "derived":
        limit = limit_for(row.metric, allowed.rtol, ref)
        allowed = replace(allowed, atol=limit, rtol=0.0)
    figure = float(getattr(row, row.metric))
    ok = row.max == 0 if allowed is EXACT else figure <= allowed.atol
    used = figure / allowed.atol if allowed.atol else (0.0 if ok else math.inf)
    row = replace(row, ok=ok, allowed=allowed, used=used, over=0, worst=() if ok else row.worst)
    return replace(row, passing_atol=None if ok else figure)


def _by_relative_error(row: Row, ref: Tensor, cand: Tensor, measured: Measured) -> Row:
    """The error relative to the reference decides: in the whole, each row and each element."""
    error = relative_error(ref, cand)
    used = error / measured.limit
    # Three measures decide, so the limit is stated as the size at which this error would meet one.
    if row.max and 0 < used < math.inf:
        reach = row.max / used
    else:
        reach = measured.limit.element * typical_size(ref)
    allowed = Allowed("measured", reach, basis=measured.basis)
    if used <= 1:
        return replace(
            row, ok=True, allowed=allowed, used=used, over=0, worst=(), passing_atol=None
        )
    over = count_over(ref, cand, measured.limit)
    detail = ""
    if not over and not measured.of_part:
        detail = (
            f"no one element stands out, but the relative error is {error.whole:.1e} in all and "
            f"{error.row:.1e} in the worst row, where {measured.limit.whole:.1e} and "
            f"{measured.limit.row:.1e} are allowed"
        )
    return replace(row, ok=False, allowed=allowed, used=used, over=over, detail=detail)
