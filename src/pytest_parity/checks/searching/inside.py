"""Adds to an end-to-end verdict what a search inside the two models found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from ... import backends
from ...backends.protocol import Capability
from ...core.leaves import pair_leaves
from ...core.masks import Masks
from ...core.relative_error import relative_error
from ...core.store import Store
from ...core.tensors import HALF, Tensor, coarsest, is_inexact, roundoff
from ...core.thresholds import ENOUGH_JUDGED, SINGLE
from ...core.trees import leaves
from ...limits.half_precision import fallback_gap
from ...localize.comparison import ComparedOutputs
from ...localize.coverage import coverage_of, lacks_pairs
from ...localize.search import SearchResult, prepare, search
from ...phrases import percent
from ...results import Check, Finding
from ...sides.runs import RunError, RunSpec
from ...sides.sameness import runs_another_model, runs_model_of
from ...sides.side import Side
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ...weights.rules import Rules
from ..compare import Criteria, tensors_of
from ..findings.facts import shared_nan
from ..findings.placed import SAME_INPUTS, findings_of, worst_rounding
from ..findings.unjudged import NO_FAULTY_LAYER, coarse_limits, notes_on, places_of, ranking
from ..judging.outputs import judge_runs

# What the outputs show of these is not explained by a wrong value inside.
STRUCTURAL = ("structure", "shape", "dtype", "layout", "error")
BY_VALUE = "layers with no counterpart were judged by whether the reference computes their values"


def look_inside(
    check: Check,
    reference: Side,
    candidate: Side,
    criteria: Criteria,
    store: Store,
    rules: Rules | None = None,
) -> tuple[Check, SearchResult | None]:
    """With the search's result if it could place faults. That holds while the store is open."""
    if check.ref is None:
        return check, None
    if any(row._random_side == reference.label for row in check.rows):
        return _noted(check, "nothing was placed, since the reference disagrees with itself"), None
    if not check.ok and criteria.mask is None and reference.inputs.has_padding_mask():
        check = _noted(check, "padded positions were compared too; give mask= to leave them out")
    for side in (reference, candidate):
        if Capability.OBSERVE not in side.can:
            return _unobservable(check, side), None
    outputs = _compared_outputs(check, criteria, coarsest(reference.digits, candidate.digits))
    try:
        result = search(prepare(reference, candidate, outputs, rules, store))
    except RunError as error:
        why = f"the reference raised {error.summary} when watched"
        return _noted(_limited(check, _nothing_inside(why)), f"nothing was placed: {why}"), None
    if finding := _never_ran(reference, candidate, result):
        return replace(check, findings=(*check.findings, finding)), None
    check = _limited(check, *coarse_limits(result), fallback_gap(reference, candidate))
    check = _covered(check, result)
    if store.spilt:
        check = _noted(check, f"{store.spilt >> 20:,} MB of captures went to disk")
    if candidate.quantised:
        return _quantised(check, ranking(result.comparison), criteria), None
    agrees_when_watched = partial(_agrees_when_watched, check, reference, candidate, criteria)
    return _with_faults(check, result, agrees_when_watched), result


def _unobservable(check: Check, side: Side) -> Check:
    why = f"the {side.label}'s backend does not declare OBSERVE, so it shows no inner tensor"
    limited = _limited(check, _nothing_inside(why))
    return limited if check.ok else _noted(limited, why)


def _covered(check: Check, result: SearchResult) -> Check:
    """With what was judged, and what was not."""
    by_value: set[str] = set()
    if check.ok and lacks_pairs(result.comparison):
        by_value = result.by_value.agreeing_layers()
    coverage, raised = coverage_of(result.comparison, by_value), result.comparison.raised
    check = replace(check, places=places_of(result.comparison), coverage=coverage)
    check = _noted(check, BY_VALUE) if by_value else check
    check = _noted(check, *notes_on(result, by_value))
    missed = coverage.missed
    if raised and check.cand is not None:
        missed = f"the candidate raised {raised.summary} when watched"
    if not by_value and not any(place.candidate for place in check.places):
        return _limited(check, _nothing_inside(missed))
    if raised or coverage.parameters < ENOUGH_JUDGED * coverage.total_parameters:
        share = percent(coverage.parameters, coverage.total_parameters)
        is_idle = coverage._never_ran or coverage._muted
        kind = GapKind.PARTLY_RUN if is_idle else GapKind.PARTLY_INSIDE
        return _limited(check, Gap(kind, facts=(share, missed)))
    return check


def _nothing_inside(why: str) -> Gap:
    return Gap(GapKind.NOTHING_INSIDE, facts=(f": {why}" if why else "",))


def _never_ran(reference: Side, candidate: Side, result: SearchResult) -> Finding | None:
    """A call that closes over the wrong model would compare that one with itself."""
    calls = {candidate: result.comparison.calls, reference: result.comparison.trace.calls}
    for side, other in ((candidate, reference), (reference, candidate)):
        if not calls[side] and runs_another_model(side):
            used = f"the {other.label}" if runs_model_of(side, other) else "another model"
            caller = f"the function that should call it uses {used}"
            message = f"no layer of the {side.label} ran, and {caller}"
            return Finding(None, None, "error", message=message)
    return None


def _with_faults(
    check: Check, result: SearchResult, agrees_when_watched: Callable[[], bool]
) -> Check:
    structural = _structural_findings(check, result)
    placed = findings_of(result, check.ok, not structural)
    if not (check.ok or structural) and _nothing_agrees(result, placed):
        message = f"no tensor of the candidate agrees with any of the reference's; {SAME_INPUTS}"
        details = ("if they were, the fault lies before the first tensor that both show",)
        error = Finding(None, None, "error", message=message, details=details)
        return replace(check, findings=(error,), places=())
    saw_inside = any(match.tap.module for match in result.comparison.errors)
    if placed and (saw_inside or check.ok or _say_more(placed, result)):
        return replace(check, findings=(*placed, *structural))
    if check.ok or len(structural) == len(check.findings):
        return replace(check, findings=tuple(structural))
    if not saw_inside:
        return check
    return _with_no_faulty_layer(check, result, structural, agrees_when_watched)


def _say_more(placed: Sequence[Finding], result: SearchResult) -> bool:
    """A fault at the outputs alone, with no cause and no line, only repeats their verdict."""
    if any(finding.cause != "unknown" for finding in placed):
        return True
    cited = {line.side for finding in placed for line in finding.lines}
    # Against a wrapped runtime, which shows no weights, every line of the reference's is a suspect.
    return "candidate" in cited or bool(cited and result.comparison.modules.cand.weights)


def _structural_findings(check: Check, result: SearchResult) -> list[Finding]:
    """Those of the outputs, with an error placed in the layer that raised it."""
    findings = [finding for finding in check.findings if finding.cause in STRUCTURAL]
    place = result.comparison.seen.stopped_in
    if not result.comparison.raised or place is None:
        return findings
    return [replace(f, candidate=place) if f.cause == "error" else f for f in findings]


def _nothing_agrees(result: SearchResult, placed: Sequence[Finding]) -> bool:
    """With no patching, that is likelier to be other inputs, as for a dump, than a first fault."""
    found = result.comparison
    both_show_tensors = bool(found.calls and found.trace.calls)
    if result.patched or not both_show_tensors or any(finding.confirmed for finding in placed):
        return False
    return not any(found.kind(match) == "ok" for match in found.errors)


def _with_no_faulty_layer(
    check: Check,
    result: SearchResult,
    structural: list[Finding],
    agrees_when_watched: Callable[[], bool],
) -> Check:
    """The outputs differ all the same."""
    if finding := shared_nan(result.comparison) or worst_rounding(result):
        return replace(check, findings=(finding, *structural))
    unobserved = result.comparison.modules.cand.layers[0].settings.get("unobserved")
    if unobserved and agrees_when_watched():
        return _noted(check, f"every layer agrees when run alone: it differs only {unobserved}")
    return _noted(check, NO_FAULTY_LAYER)


def _agrees_when_watched(
    check: Check, reference: Side, candidate: Side, criteria: Criteria
) -> bool:
    """A watched run is not compiled or optimised. Nothing is patched in this one."""
    spec = RunSpec("layer by layer, to see if its output then agrees")
    try:
        output = candidate.watch(spec, lambda event: None).output
    except RunError:
        return False
    return judge_runs(check.name, check.kind, reference, candidate, check.ref, output, criteria).ok


def _quantised(check: Check, ranks: list[str], criteria: Criteria) -> Check:
    """An int8 model is another model: only a given tolerance can pass it."""
    if criteria.tolerance.given and check.ok:
        return _noted(check, f"quantised; the most error is added by {', '.join(ranks[:3])}")
    if check.cand is None:  # it raised, which no rounding explains
        return check
    remedy = "" if criteria.tolerance.given else "; give atol= to say how much error is acceptable"
    details = ("relative error that each layer adds:", *(f"  {rank}" for rank in ranks))
    finding = Finding(None, None, "precision", False, f"the candidate is quantised{remedy}")
    structural = [finding for finding in check.findings if finding.cause in STRUCTURAL]
    return replace(check, findings=(replace(finding, details=details), *structural))


def _compared_outputs(check: Check, criteria: Criteria, digits: str) -> ComparedOutputs:
    masks = Masks(criteria.mask, check.ref, [], backends.export)
    counted, errors, dtypes = {}, {}, []
    for path, (ref, cand) in _float_outputs(check, criteria).items():
        mask = masks.over(path, ref.shape)
        if mask is not None:
            counted[path] = mask.reshape(mask.shape + (1,) * (len(ref.shape) - mask.ndim))
        dtypes.append(cand.dtype)
        errors[path] = relative_error(ref, cand, counted.get(path)).whole
    # With no gap, 16-bit sides were also shown to agree in float64, to float32's noise.
    if digits in HALF and check.ok and not check._unjudged and not criteria.tolerance.given:
        errors = {path: error * SINGLE / roundoff(digits) for path, error in errors.items()}
    return ComparedOutputs(
        lambda output: _natives(output, check.cand, criteria)[0],
        lambda output: _natives(check.ref, output, criteria)[1],
        counted,
        check.ok,
        errors,
        coarsest(*dtypes),
        criteria.tolerance.given,
    )


def _float_outputs(check: Check, criteria: Criteria) -> dict[str, tuple[Tensor, Tensor]]:
    """Those that have values, in one shape on both sides."""
    if check.cand is None:  # it raised
        return {}
    return {
        path: (ref, cand)
        for path, (ref, cand) in tensors_of(check.ref, check.cand, criteria.ignore).items()
        if ref.shape == cand.shape and ref.size and is_inexact(ref.dtype) and is_inexact(cand.dtype)
    }


def _natives(ref: Any, cand: Any, criteria: Criteria) -> tuple[dict[str, Any], dict[str, Any]]:
    """Each side's compared tensors by path, as its framework gave them."""
    if cand is None:  # it raised
        tensors = {path: leaf for path, leaf in leaves(ref).items() if backends.is_tensor(leaf)}
        return tensors, tensors
    pairs = pair_leaves(ref, cand, backends.is_tensor, criteria.ignore).pairs
    pairs = [pair for pair in pairs if backends.is_tensor(pair.ref) and not pair.problem]
    return {pair.path: pair.ref for pair in pairs}, {pair.path: pair.cand for pair in pairs}


def _noted(check: Check, *notes: str) -> Check:
    return replace(check, notes=check.notes + notes)


def _limited(check: Check, *gaps: Gap | None) -> Check:
    """The latest come first."""
    return replace(check, _unjudged=(*filter(None, gaps), *check._unjudged))
