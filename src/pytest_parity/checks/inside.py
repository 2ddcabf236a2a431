"""Adds to an end-to-end verdict what a search inside the two models found."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import Any

from .. import backends
from ..backends.protocol import Capability
from ..core.leaves import pair_leaves
from ..core.masks import Masks
from ..core.relative_error import relative_error
from ..core.store import Store
from ..core.tensors import HALF, coarsest, is_inexact, roundoff
from ..core.thresholds import ENOUGH_JUDGED, SINGLE
from ..core.trees import leaves
from ..limits.half_precision import fallback_gap
from ..localize.comparison import ComparedOutputs
from ..localize.coverage import coverage_of
from ..localize.search import Result, prepare, search
from ..phrases import percent
from ..results import Check, Finding
from ..sides.runs import RunError
from ..sides.sameness import runs_another_model, runs_model_of
from ..sides.side import Side
from ..verdict.gaps import Gap, GapKind
from ..weights.rules import Rules
from .compare import Criteria, tensors_of
from .findings.placed import SAME_INPUTS, findings_of, worst_rounding
from .findings.unjudged import coarse_limits, notes_on, places_of, ranking

# What the outputs show of these is not explained by a wrong value inside.
STRUCTURAL = ("structure", "shape", "dtype", "layout", "error")


def look_inside(
    check: Check,
    reference: Side,
    candidate: Side,
    criteria: Criteria,
    rules: Rules | None = None,
    then: Callable[[Check, Result], Check] = lambda check, result: check,
) -> Check:
    """`then` may add to the findings, while the search's result is at hand."""
    if check.ref is None:
        return check
    if any(row._random_side == reference.label for row in check.rows):
        return _noted(check, "nothing was placed, since the reference disagrees with itself")
    if not check.ok and criteria.mask is None and reference.inputs.has_padding_mask():
        check = _noted(check, "padded positions were compared too; give mask= to leave them out")
    for side in (each for each in (reference, candidate) if Capability.OBSERVE not in each.can):
        why = f"the {side.label}'s backend does not declare OBSERVE, so it shows no inner tensor"
        return _noted(_limited(check, _nothing_inside(why)), *[why] * (not check.ok))
    outputs = _outputs(check, criteria, coarsest(reference.digits, candidate.digits))
    with closing(Store()) as store:
        try:
            result = search(prepare(reference, candidate, outputs, rules, store))
        except RunError as error:
            why = f"the reference raised {error.summary} when watched"
            return _noted(_limited(check, _nothing_inside(why)), f"nothing was placed: {why}")
        ran = {candidate: result.found.calls, reference: result.found.trace.calls}
        for side, other in ((candidate, reference), (reference, candidate)):
            if not ran[side] and runs_another_model(side):
                uses = f"the {other.label}" if runs_model_of(side, other) else "another model"
                return _never_ran(check, side.label, uses)
        check = _limited(check, *coarse_limits(result), fallback_gap(reference, candidate))
        check = _noted(_covered(check, result), *notes_on(result))
        if store.spilt:
            check = _noted(check, f"{store.spilt >> 20:,} MB of captures went to disk")
        if candidate.quantised:
            return _quantised(check, ranking(result.found), criteria)
        return then(_with_faults(check, result), result)


def _covered(check: Check, result: Result) -> Check:
    """With what was judged, and what was not."""
    coverage, raised = coverage_of(result.found), result.found.raised
    check = replace(check, places=places_of(result.found), coverage=coverage)
    missed = coverage.missed
    if raised and check.cand is not None:
        missed = f"the candidate raised {raised.summary} when watched"
    if not any(place.candidate for place in check.places):
        return _limited(check, _nothing_inside(missed))
    if raised or coverage.parameters < ENOUGH_JUDGED * coverage.total_parameters:
        share = percent(coverage.parameters, coverage.total_parameters)
        is_idle = coverage._never_ran or coverage._muted
        kind = GapKind.PARTLY_RUN if is_idle else GapKind.PARTLY_INSIDE
        return _limited(check, Gap(kind, facts=(share, missed)))
    return check


def _nothing_inside(why: str) -> Gap:
    return Gap(GapKind.NOTHING_INSIDE, facts=(f": {why}" if why else "",))


def _never_ran(check: Check, label: str, other: str) -> Check:
    message = f"no layer of the {label} ran, and the function that should call it uses {other}"
    return replace(check, findings=(*check.findings, Finding(None, None, "error", message=message)))


def _with_faults(check: Check, result: Result) -> Check:
    found, outputs_fit = result.found, all(f.cause not in STRUCTURAL for f in check.findings)
    findings = findings_of(result, check.ok, outputs_fit)
    kept = [f for f in check.findings if f.cause in STRUCTURAL]
    if found.raised and (place := found.seen.stopped_in) is not None:
        kept = [replace(f, candidate=place) if f.cause == "error" else f for f in kept]
    inside = any(match.tap.module for match in found.errors)
    sound = any(found.kind(match) == "ok" for match in found.errors)
    shown = found.calls and found.trace.calls  # both sides' tensors
    if shown and not (
        result.patched or check.ok or sound or kept or any(f.confirmed for f in findings)
    ):
        message = f"no tensor of the candidate agrees with any of the reference's; {SAME_INPUTS}"
        details = ("if they were, the fault lies before the first tensor that both show",)
        error = Finding(None, None, "error", message=message, details=details)
        return replace(check, findings=(error,), places=())
    if findings and (inside or check.ok or any(f.cause != "unknown" or f.lines for f in findings)):
        return replace(check, findings=(*findings, *kept))
    if check.ok or len(kept) == len(check.findings):
        return replace(check, findings=tuple(kept))
    if not inside:
        return check
    if finding := worst_rounding(result):
        return replace(check, findings=(finding, *kept))
    if unobserved := found.modules.cand.layers[0].settings.get("unobserved"):
        return _noted(check, f"every layer agrees when run alone: it differs only {unobserved}")
    return _noted(check, "every paired layer agrees within its rounding noise")


def _quantised(check: Check, ranks: list[str], criteria: Criteria) -> Check:
    """An int8 model is another model: only a given tolerance can pass it."""
    if criteria.tolerance.given and check.ok:
        return _noted(check, f"quantised; the most error is added by {', '.join(ranks[:3])}")
    remedy = "" if criteria.tolerance.given else "; give atol= to say how much error is acceptable"
    details = ("relative error that each layer adds:", *(f"  {rank}" for rank in ranks))
    finding = Finding(None, None, "precision", False, f"the candidate is quantised{remedy}")
    kept = [f for f in check.findings if f.cause in STRUCTURAL]
    return replace(check, findings=(replace(finding, details=details), *kept))


def _outputs(check: Check, criteria: Criteria, digits: str) -> ComparedOutputs:
    def natives(ref: Any, cand: Any, side: str) -> dict[str, Any]:
        if cand is None:  # it raised
            return {p: leaf for p, leaf in leaves(ref).items() if backends.is_tensor(leaf)}
        pairs = pair_leaves(ref, cand, backends.is_tensor, criteria.ignore).pairs
        return {
            p.path: getattr(p, side) for p in pairs if backends.is_tensor(p.ref) and not p.problem
        }

    both = tensors_of(check.ref, check.cand, criteria.ignore) if check.cand is not None else {}
    masks = Masks(criteria.mask, check.ref, [], backends.export)
    counted, errors, dtypes = {}, [], []
    for path, (ref, cand) in both.items():
        if (
            ref.shape == cand.shape
            and ref.size
            and is_inexact(ref.dtype)
            and is_inexact(cand.dtype)
        ):
            mask = masks.over(path, ref.shape)
            if mask is not None:
                counted[path] = mask.reshape(mask.shape + (1,) * (len(ref.shape) - mask.ndim))
            dtypes.append(cand.dtype)
            errors.append(relative_error(ref, cand, counted.get(path)).whole)
    # With no gap, 16-bit sides were also shown to agree in float64, to float32's noise.
    if digits in HALF and check.ok and not check._unjudged and not criteria.tolerance.given:
        errors = [error * SINGLE / roundoff(digits) for error in errors]
    return ComparedOutputs(
        lambda output: natives(output, check.cand, "ref"),
        lambda output: natives(check.ref, output, "cand"),
        counted,
        check.ok,
        max(errors, default=None),
        coarsest(*dtypes),
        criteria.tolerance.given,
    )


def _noted(check: Check, *notes: str) -> Check:
    return replace(check, notes=check.notes + notes)


def _limited(check: Check, *gaps: Gap | None) -> Check:
    """The latest come first."""
    return replace(check, _unjudged=(*filter(None, gaps), *check._unjudged))
