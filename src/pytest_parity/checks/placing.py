"""Adds to an end-to-end verdict the faulty places inside the two models."""

from __future__ import annotations

from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from .. import frameworks
from ..models.sides import Side, SideError, runs_another_model, runs_model_of
from ..numerics.leaves import pair_leaves
from ..numerics.masks import Masks
from ..numerics.spread import spread
from ..numerics.store import Store
from ..numerics.tensors import HALF, coarsest, is_inexact, roundoff
from ..numerics.trees import leaves
from ..phrases import listed, percent
from ..results import Allowed, Check, Finding
from ..tracing.coverage import ENOUGH, coverage_of
from ..tracing.ends import Ends
from ..tracing.faults import blame, faults_of
from ..tracing.limits import SINGLE
from ..tracing.noise import UNSTEADY
from ..tracing.pairs import Pair
from ..tracing.recorded import as_recorded, open_reference
from ..tracing.search import Outcome, Search
from ..tracing.sideways import mistaken_turns
from ..tracing.sifting import sift
from ..tracing.summary import caveats_on, notes_on, places_of, ranking
from .explaining import explain
from .inner_findings import finding_at, native_findings, up_to_a_reordering
from .values import Criteria, tensors_of

# What the outputs show of these is not explained by a wrong value inside.
STRUCTURAL = ("structure", "shape", "dtype", "layout", "error")
NOTHING_INSIDE = "bisect could judge nothing inside"


def look_inside(check: Check, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    if check.ref is None:
        return check
    if UNSTEADY.format(reference.label) in (row.allowed.basis for row in check.rows if row.allowed):
        return _noted(check, "nothing was placed, since the reference disagrees with itself")
    if not check.ok and criteria.mask is None and reference.inputs.has_padding_mask():
        check = _noted(check, "padded positions were compared too; give mask= to leave them out")
    ends = _ends(check, criteria, coarsest(reference.digits, candidate.digits))
    with closing(Store()) as store, ExitStack() as stack:
        try:
            search = Search(open_reference(reference, ends), candidate, ends, store)
        except SideError as error:
            why = f"the reference raised {error.summary} when watched"
            return _noted(_limited(check, f"{NOTHING_INSIDE}: {why}"), f"nothing was placed: {why}")
        if unrounded := [*search.regime.unrounded]:
            stack.enter_context(search.candidate.model.rounded(unrounded, search.precision))
        quantised = bool(search.theirs.layers[0].settings.get("quantised"))
        outcome = search.run(clear=not quantised)
        if not quantised:
            if turned := mistaken_turns(search, outcome):
                search.setting.straight.update(pair.born for pair in turned)
                outcome = search.run()
            sift(search, outcome)
        ran = {candidate: outcome.survey.calls.counts, reference: search.setting.trace.calls}
        for side, other in ((candidate, reference), (reference, candidate)):
            if not ran[side] and runs_another_model(side):
                uses = f"the {other.label}" if runs_model_of(side, other) else "another model"
                return _never_ran(check, side.label, uses)
        check = _covered(check, search, outcome)
        if quantised:
            return as_recorded(_quantised(check, outcome, criteria), search, outcome)
        if check.ok and criteria.tolerance.given:
            check = _tolerating(check, search, outcome, criteria.tolerance.given)
        return as_recorded(_with_faults(check, search, outcome), search, outcome)


def _covered(check: Check, search: Search, outcome: Outcome) -> Check:
    """With what was judged, and what was not."""
    coverage = coverage_of(search, outcome)
    check = replace(check, places=places_of(outcome), coverage=coverage)
    raised, missed = outcome.survey.raised, coverage.missed
    if raised and check.cand is not None:
        missed = f"the candidate raised {raised.summary} when watched"
    check = _limited(check, *caveats_on(search, outcome))
    if not any(place.candidate for place in check.places):
        check = _limited(check, ": ".join(filter(None, (NOTHING_INSIDE, missed))))
    elif raised or coverage.parameters < ENOUGH * coverage.total_parameters:
        share = percent(coverage.parameters, coverage.total_parameters)
        check = _limited(check, f"judged only {share} of the parameters: {missed}")
    return _noted(check, *notes_on(search, outcome))


def _never_ran(check: Check, idle: str, other: str) -> Check:
    message = f"no layer of the {idle} ran, and the function that should call it uses {other}"
    return replace(check, findings=(*check.findings, Finding(None, None, "error", message=message)))


def _tolerating(check: Check, search: Search, outcome: Outcome, given: Allowed) -> Check:
    """The outputs are within a given tolerance, so a place is a fault only if it is not."""

    def exceeds(pair: Pair) -> bool:
        kept = outcome.survey.actual.get(pair)
        for link in pair.links if kept else ():
            assert kept is not None
            ours, live = link.ours(), link.live(search.setting.live)
            within = np.isclose(link.alignment.theirs(kept.get()), ours, given.rtol, given.atol)
            if not (within if live is None else within | ~live).all():
                return True
        return False

    before = {fault.candidate: None for fault in faults_of(search, outcome)}
    outcome.faults = [p for p in outcome.faults if exceeds(outcome.shown_at.get(p, p))]
    outcome.native, outcome.settings_count = {}, False
    after = {fault.candidate for fault in faults_of(search, outcome)}
    spared = [place or "the model's own code" for place in before if place not in after]
    check = replace(check, places=places_of(outcome))
    if not spared:
        return check
    return _noted(check, f"over rounding noise, but within the given tolerance: {listed(spared)}")


def _with_faults(check: Check, search: Search, outcome: Outcome) -> Check:
    placed = [(fault, finding_at(fault, search, outcome)) for fault in faults_of(search, outcome)]
    reordered: list[Finding] = []
    if not check.ok:
        placed, reordered = up_to_a_reordering(placed, search, outcome)
    findings = explain(placed, search, outcome) + reordered + native_findings(search, outcome)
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
        finding = finding_at(blame(worst, worst), search, outcome)
        message = "the logic agrees, but the candidate loses far more to rounding here"
        finding = replace(
            finding, cause="precision", confirmed=search.digits.upcasts, message=message
        )
        return replace(check, findings=(finding, *kept))
    if unobserved:
        return _noted(check, f"every layer agrees when run alone: it differs only {unobserved}")
    return _noted(check, "every paired layer agrees within its rounding noise")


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


def _ends(check: Check, criteria: Criteria, digits: str) -> Ends:
    def natives(ref: Any, cand: Any, side: str) -> dict[str, Any]:
        if cand is None:  # it raised
            return {p: leaf for p, leaf in leaves(ref).items() if frameworks.is_tensor(leaf)}
        pairs = pair_leaves(ref, cand, frameworks.is_tensor, criteria.ignore).pairs
        return {
            p.path: getattr(p, side) for p in pairs if frameworks.is_tensor(p.ref) and not p.problem
        }

    both = tensors_of(check.ref, check.cand, criteria.ignore) if check.cand is not None else {}
    masks = Masks(criteria.mask, check.ref, [], frameworks.export)
    live, errors, dtypes = {}, [], []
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
            dtypes.append(cand.dtype)
            errors.append(spread(ref, cand, live.get(path)).whole)
    # With no caveat, 16-bit sides were also shown to agree in float64, to float32's noise.
    if digits in HALF and check.ok and not check.caveats and not criteria.tolerance.given:
        errors = [error * SINGLE / roundoff(digits) for error in errors]
    return Ends(
        lambda output: natives(output, check.cand, "ref"),
        lambda output: natives(check.ref, output, "cand"),
        live,
        check.ok,
        max(errors, default=None),
        coarsest(*dtypes),
    )


def _noted(check: Check, *notes: str) -> Check:
    return replace(check, notes=check.notes + notes)


def _limited(check: Check, *caveats: str) -> Check:
    """The latest come first."""
    return replace(check, caveats=tuple(dict.fromkeys(caveats + check.caveats)))
