"""Adds to an end-to-end verdict the faulty places inside the two models."""

from __future__ import annotations

import math
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from .. import frameworks
from ..models.sides import Side, SideError
from ..numerics.heat import WANTED, heat
from ..numerics.leaves import pair_leaves
from ..numerics.masks import Masks
from ..numerics.spread import spread
from ..numerics.tensors import Tensor, is_inexact, roundoff
from ..numerics.trees import leaves
from ..results import Check, Finding, Heat
from ..tracing.ends import Ends
from ..tracing.faults import Fault, blame, faults_of
from ..tracing.gauge import size
from ..tracing.pairs import Pair
from ..tracing.recorded import as_recorded, open_reference
from ..tracing.search import Outcome, Search
from ..tracing.store import Store
from ..tracing.summary import coverage_of, notes_on, places_of, ranking
from ..tracing.trace import END
from .explaining import explain
from .values import Criteria, tensors_of

# What the outputs show of these is not explained by a wrong value inside.
STRUCTURAL = ("structure", "shape", "dtype", "layout", "error")


def look_inside(check: Check, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    if check.ref is None:
        return check
    if any("reference disagrees" in row.allowed.basis for row in check.rows if row.allowed):
        return _noted(check, "nothing was placed, since the reference disagrees with itself")
    ends = _ends(check, criteria)
    with closing(Store()) as store, ExitStack() as stack:
        try:
            search = Search(open_reference(reference, ends), candidate, ends, store)
        except SideError as error:
            return _noted(
                check, f"nothing was placed: the reference raised {error.summary} when watched"
            )
        if search.unrounded:
            stack.enter_context(search.candidate.model.rounded(search.unrounded, search.precision))
        quantised = bool(search.theirs.layers[0].settings.get("quantised"))
        outcome = search.run(clear=not quantised)
        check = replace(
            check,
            places=places_of(outcome),
            coverage=coverage_of(search, outcome),
            notes=check.notes + notes_on(search, outcome),
        )
        if quantised:
            return as_recorded(_quantised(check, outcome, criteria), search, outcome)
        return as_recorded(_with_faults(check, search, outcome), search, outcome)


def _with_faults(check: Check, search: Search, outcome: Outcome) -> Check:
    placed = [(fault, _placed(fault, search, outcome)) for fault in faults_of(search, outcome)]
    findings = explain(placed, search, outcome) + _native(search, outcome)
    kept = [f for f in check.findings if f.cause in STRUCTURAL]
    frames = outcome.pairer.frames
    if outcome.survey.raised and frames:
        kept = [replace(f, candidate=frames[-1].layer) if f.cause == "error" else f for f in kept]
    inside = any(pair.sighting[0] for pair in outcome.survey.errors)
    if findings and (inside or check.ok or any(f.cause != "unknown" for f in findings)):
        return replace(check, findings=(*findings, *kept))
    if check.ok or len(kept) == len(check.findings):
        return replace(check, findings=tuple(kept))
    if not inside:
        return check
    unobserved = search.theirs.layers[0].settings.get("unobserved")
    if outcome.rounding:
        errors = outcome.survey.errors
        worst = max(outcome.rounding, key=lambda pair: outcome.gauge.ratio(pair, errors[pair]))
        finding = _placed(blame(worst, worst), search, outcome)
        message = "the logic agrees, but the candidate loses far more to rounding here"
        finding = replace(finding, cause="precision", confirmed=search.upcasts, message=message)
        return replace(check, findings=(finding, *kept))
    if unobserved:
        return _noted(check, f"every layer agrees when run alone: it differs only {unobserved}")
    return _noted(check, "every paired layer agrees within its rounding noise")


def _native(search: Search, outcome: Outcome) -> list[Finding]:
    findings: dict[str | None, Finding] = {}
    for pair, fault in outcome.native.items():
        error, noise = fault.error, fault.noise
        finding = _placed(blame(pair, pair), search, outcome)
        finite = math.isfinite(error)
        message = (
            f"it agrees when run in float64, and {'not' if finite else 'overflows'} in "
            f"{search.precision}; compute this step in float32"
        )
        if fault.angle:
            message = (
                f"angles of up to {fault.angle:g} radians are held in {search.precision}; {message}"
            )
        cause = "precision" if finite else "non-finite"
        noise = noise if finite else roundoff(search.precision)
        finding = replace(finding, error=error, noise=noise, cause=cause, message=message)
        findings.setdefault(finding.candidate, replace(finding, confirmed=True))
    return [*findings.values()]


def _placed(fault: Fault, search: Search, outcome: Outcome) -> Finding:
    pair, gauge = fault.shown_at, outcome.gauge
    errors = outcome.survey.errors[pair]
    error = size(errors)
    ratio = gauge.ratio(pair, errors)
    layer, call, edge, _ = fault.pair.birth.sighting
    total = 1 if edge == END else outcome.survey.calls.counts[layer]
    details = []
    if fault.before is not None:
        details.append(f"the value is wrong before {fault.before or 'the model'} is called")
    unfed = fault.pair.birth.sighting in outcome.pairer.unfed
    if unfed:
        details.append("its input has no counterpart, so the fault may lie earlier")
    if total > 1:
        details.append(f"{fault.bad_calls:,} of its {total:,} calls differ")
    return Finding(
        fault.reference,
        fault.candidate,
        error=error,
        noise=error / ratio if 0 < ratio < float("inf") else gauge.floor,
        source=search.setting.cand_layers[fault.owner].source,
        call=call if total > 1 else None,
        details=tuple(details),
        heat=_heat(pair, search, outcome),
        inputs_agree=bool(fault.owner) and not (unfed or fault.pair.gap),
    )


def _heat(pair: Pair, search: Search, outcome: Outcome) -> Heat | None:
    kept, link = outcome.survey.actual.get(pair), pair.links[0]
    if kept is None or not WANTED.get():
        return None
    theirs = link.alignment.theirs(kept.get())
    return heat(Tensor.of(link.ours()), Tensor.of(theirs), link.live(search.setting.live))


def _quantised(check: Check, outcome: Outcome, criteria: Criteria) -> Check:
    """An int8 model is another model: only a given tolerance can pass it."""
    ranks = ranking(outcome)
    if criteria.tolerance.given and check.ok:
        return _noted(check, f"quantised; the most error is added by {', '.join(ranks[:3])}")
    message = "the candidate is quantised; give atol= to say how much error is acceptable"
    details = ("relative error that each layer adds:", *(f"  {rank}" for rank in ranks))
    kept = [f for f in check.findings if f.cause in STRUCTURAL]
    if criteria.tolerance.given:
        message = "the candidate is quantised"
    finding = Finding(None, None, "precision", message=message, details=details)
    return replace(check, findings=(finding, *kept))


def _ends(check: Check, criteria: Criteria) -> Ends:
    def natives(ref: Any, cand: Any, side: str) -> dict[str, Any]:
        if cand is None:  # it raised
            return {p: leaf for p, leaf in leaves(ref).items() if frameworks.is_tensor(leaf)}
        pairs = pair_leaves(ref, cand, frameworks.is_tensor, criteria.ignore).pairs
        return {
            p.path: getattr(p, side) for p in pairs if frameworks.is_tensor(p.ref) and not p.problem
        }

    both = tensors_of(check.ref, check.cand, criteria.ignore) if check.cand is not None else {}
    masks = Masks(criteria.mask, check.ref, [], frameworks.export)
    live, errors = {}, []
    for path, (ref, cand) in both.items():
        if (
            ref.shape == cand.shape
            and ref.size
            and is_inexact(ref.dtype)
            and is_inexact(cand.dtype)
        ):
            mask = masks.over(path, ref.shape)
            if mask is not None:
                live[path] = mask.reshape(mask.shape + (1,) * (len(ref.shape) - mask.ndim))
            errors.append(spread(ref, cand, live.get(path)).whole)
    return Ends(
        lambda output: natives(output, check.cand, "ref"),
        lambda output: natives(check.ref, output, "cand"),
        live,
        check.ok,
        max(errors, default=None),
    )


def _noted(check: Check, note: str) -> Check:
    return replace(check, notes=(*check.notes, note))
