"""The verdict on one pair of tensors."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...core.heat import heat
from ...core.layouts import reconcile
from ...core.masks import locate, select
from ...core.metrics import WORST_KEPT, Distance, count_non_finite, difference, kl_by_row
from ...core.relative_error import count_over, relative_error
from ...core.tensors import Array, Resident, Tensor, coarsest, is_inexact, kind_of
from ...core.thresholds import QUIET, STEADY
from ...core.tolerances import Tolerance, derive, limit_for, quiet_slices, typical_size
from ...errors import UsageError
from ...limits.measured import Measure, Measured
from ...phrases import count
from ...results import Allowed, Element, Row
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind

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
    counted = _Counted(leaf, select(leaf.ref, leaf.mask), select(leaf.cand, leaf.mask))
    row = replace(row, compared=counted.ref.size, masked=leaf.ref.size - counted.ref.size)
    if not row.compared:
        why = "the mask hides every element" if leaf.ref.size else "both tensors are empty"
        return Judged(replace(row, cause="shape", detail=f"{why}, so nothing was compared"))
    if kind_of(leaf.ref.dtype) == "other":
        return Judged(_by_equality(row, counted))

    is_float = is_inexact(leaf.ref.dtype)
    if is_float or tolerance.given:
        row = replace(row, metric=tolerance.metric)  # integers are exact, whatever the metric
    if tolerance.given:
        return _under(tolerance.given, row, counted)
    if exact or not is_float:
        return _under(EXACT, row, counted)
    if measure:
        return _under_measured(measure, row, counted)
    return _under_derived(row, counted, rerun_failed=False)


@dataclass(frozen=True)
class _Counted:
    """The elements of a leaf that its mask keeps."""

    leaf: Leaf
    ref: Tensor
    cand: Tensor

    def difference(self, allowed: Allowed, metric: str) -> Distance:
        return difference(self.ref, self.cand, allowed.atol, allowed.rtol, precise=metric != "max")

    def elements(self, flat: Any) -> tuple[Element, ...]:
        return tuple(self._element(int(index)) for index in flat)

    def _element(self, index: int) -> Element:
        position = locate(index, self.ref.shape, self.leaf.mask)
        return Element(position, _value_at(self.ref, index), _value_at(self.cand, index))


def _value_at(tensor: Tensor, index: int) -> Any:
    item = tensor.take(np.array([index])).values().item()
    return item if type(item) in (bool, int, float, str) else str(item)


def _by_equality(row: Row, counted: _Counted) -> Row:
    """For values that have no distance, such as strings."""
    over = np.flatnonzero(counted.ref.data != counted.cand.data)
    worst = counted.elements(over[:WORST_KEPT])
    return replace(row, ok=not over.size, over=over.size, worst=worst, allowed=EXACT)


def _under(allowed: Allowed, row: Row, counted: _Counted, diff: Distance | None = None) -> Judged:
    """Held to an `atol` and an `rtol`. `diff` is the difference under those, if it is known."""
    diff = diff or counted.difference(allowed, row.metric)
    row = _with_difference(row, diff, allowed, counted)
    if diff.non_finite:
        return Judged(_non_finite(row, counted.ref, counted.cand))
    if row.metric != "max":
        row = _by_figure(row, allowed, counted)
    is_all_zeros = not diff.ref_ref and not diff.max
    return Judged(row, blank=is_all_zeros and is_inexact(counted.ref.dtype) and row.compared > 1)


def _with_difference(row: Row, diff: Distance, allowed: Allowed, counted: _Counted) -> Row:
    return replace(
        row,
        ok=not diff.over,
        over=diff.over,
        max=diff.max,
        mean=diff.mean,
        cosine=diff.cosine,
        allowed=allowed,
        used=diff.used,
        passing_atol=diff.passing_atol if diff.over else None,
        worst=counted.elements(index for _, index in diff.worst),
    )


def _under_measured(measure: Measure, row: Row, counted: _Counted) -> Judged:
    diff = counted.difference(EXACT, row.metric)
    if not diff.max or diff.non_finite:  # no rerun could change the verdict
        return _under(EXACT, row, counted, diff)
    leaf = counted.leaf
    measured = measure(leaf.path, leaf.ref, leaf.cand, leaf.mask)
    if measured is None:
        return _under_derived(row, counted, rerun_failed=True)
    row = _with_difference(row, diff, EXACT, counted)
    if row.metric == "max":
        row = _by_relative_error(row, counted, measured)
    else:
        atol = limit_for(row.metric, measured.limit.value.row, counted.ref)
        row = _by_figure(row, Allowed("measured", atol, basis=measured.limit.basis), counted)
    if row.ok and not measured.hidden:
        return Judged(row, gap=measured.limit.gap)
    return _failed_as_reruns_show(row, measured)


def _failed_as_reruns_show(row: Row, measured: Measured) -> Judged:
    if measured.hidden:  # a tolerance that passes this would only hide it
        row = replace(row, passing_atol=None)
    row = replace(
        row,
        ok=False,
        used=max(row.used or 0, measured.hidden),
        cause=measured.cause,
        detail="; ".join(filter(None, (row.detail, measured.detail))),
        _random_side=measured.random_side,
        _fails_only_in_float64=row.ok,
    )
    return Judged(row, measured.confirmed)


def _under_derived(row: Row, counted: _Counted, *, rerun_failed: bool) -> Judged:
    dtype = coarsest(counted.ref.dtype, counted.cand.dtype, counted.leaf.precision)
    why = ", since the noise could not be measured" if rerun_failed else ""
    allowed = derive(counted.ref, dtype, why)
    verdict = _under(allowed, row, counted)
    if not verdict.row.ok or not verdict.row.max:
        return verdict
    gap = Gap(GapKind.UNMEASURED) if rerun_failed else _small_slices_differ(counted, allowed)
    return replace(verdict, gap=gap)


def _small_slices_differ(counted: _Counted, allowed: Allowed) -> Gap | None:
    """With nothing to rerun, small slices that differ may be a fault or cancelling terms."""
    ref, cand = counted.ref, counted.cand
    if isinstance(ref, Resident) or isinstance(cand, Resident):
        return None
    for slices in quiet_slices(ref):
        error = relative_error(ref.take(slices.flat), cand.take(slices.flat)).whole
        is_steady = ref.size // ref.shape[slices.axis] >= STEADY
        if is_steady and error > allowed.rtol * QUIET:
            how_many = count(len(slices.indices), "slice")
            facts = how_many, str(slices.axis), f"{slices.times:,.0f}", f"{error:.1e}"
            return Gap(GapKind.SMALL_SLICES, facts=facts)
    return None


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


def _non_finite(row: Row, ref: Tensor, cand: Tensor) -> Row:
    counts = []
    for side, tensor in (("reference", ref), ("candidate", cand)):
        kinds = zip(("NaN", "infinite"), count_non_finite(tensor))
        has = " and ".join(f"{number:,} {kind}" for kind, number in kinds if number)
        if has:
            counts.append(f"the {side} has {has}")
    seen = "; ".join(counts) or "the difference overflows"
    return replace(
        row,
        max=math.nan,
        mean=math.nan,
        cosine=math.nan,
        used=math.inf,
        passing_atol=None,
        cause="non-finite",
        detail=f"{seen}. NaN matches nothing, and an infinity only itself",
    )


def _by_figure(row: Row, allowed: Allowed, counted: _Counted) -> Row:
    """A metric that gives one figure for the whole tensor decides."""
    if row.metric == "kl":
        row = replace(row, kl=_worst_kl(counted))
    if allowed.source == "derived":
        allowed = replace(allowed, atol=limit_for(row.metric, allowed.rtol, counted.ref), rtol=0.0)
    figure = float(getattr(row, row.metric))
    ok = row.max == 0 if allowed is EXACT else figure <= allowed.atol
    used = 0.0 if ok else math.inf
    if allowed.atol:
        used = figure / allowed.atol
    row = replace(row, ok=ok, allowed=allowed, used=used, over=0, passing_atol=figure)
    return replace(row, worst=(), passing_atol=None) if ok else row


def _worst_kl(counted: _Counted) -> float:
    leaf = counted.leaf
    masked_axes = 0 if leaf.mask is None else leaf.mask.ndim
    if len(leaf.ref.shape) <= masked_axes or counted.ref.shape[-1] < 2:
        raise UsageError(
            f"metric='kl' takes the softmax over the last axis of {leaf.ref.shape}, which "
            "needs two or more entries and no mask on it; use another metric"
        )
    return float(kl_by_row(counted.ref.values(), counted.cand.values()).max())


def _by_relative_error(row: Row, counted: _Counted, measured: Measured) -> Row:
    """The error relative to the reference decides: in the whole, each row and each element."""
    error = relative_error(counted.ref, counted.cand)
    limit = measured.limit.value
    used = error / limit
    # Three measures decide, so the limit is stated as the size at which this error would meet one.
    if row.max and 0 < used < math.inf:
        reach = row.max / used
    else:
        reach = limit.element * typical_size(counted.ref)
    row = replace(row, allowed=Allowed("measured", reach, basis=measured.limit.basis), used=used)
    if used <= 1:
        return replace(row, ok=True, over=0, worst=(), passing_atol=None)
    over = count_over(counted.ref, counted.cand, limit)
    detail = ""
    if not over and not measured.of_part:
        detail = (
            f"no one element stands out, but the relative error is {error.whole:.1e} in all and "
            f"{error.row:.1e} in the worst row, where {limit.whole:.1e} and "
            f"{limit.row:.1e} are allowed"
        )
    return replace(row, ok=False, over=over, detail=detail)
