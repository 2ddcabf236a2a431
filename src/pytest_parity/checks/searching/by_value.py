"""Asks the values of two whole runs where the first fault is, and if weights are to blame."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from ...agreement.evidence import Evidence
from ...agreement.lengths import other_length
from ...agreement.lookup import Parting, weighted_layers_from
from ...agreement.mending import Mender, Mending
from ...backends.protocol import Capability
from ...backends.sketches import WholeRun
from ...core.matches import Match
from ...core.modules import ancestors
from ...core.names import pattern
from ...diagnose.engine import Diagnosis
from ...localize.search import SearchResult
from ...results import Check, Finding
from ...sides.side import Side
from ...verdict.causes import OF_WEIGHTS, RANDOM
from ..compare import Criteria
from ..findings.incomplete import MAX_HEAD
from ..findings.parting import at_another_length, at_the_parting
from ..findings.placed import UNFED
from ..findings.sources import source_of
from ..findings.unjudged import NO_FAULTY_LAYER, NOTHING_MATCHED
from ..findings.wrong_weights import wrong_weights
from .remedies import FailedCheck

logger = logging.getLogger(__name__)

# These are seen directly, or lie in no value that another run would repeat.
_NEED_NO_VALUES = (*RANDOM, "error", "inputs", "non-finite", "structure", "dtype")
_COPIES = ("to", "clone", "detach", "contiguous", "identity", "float", "type_as")


def with_first_fault_by_value(
    reference: Side, candidate: Side, criteria: Criteria, check: Check, result: SearchResult
) -> Check:
    outputs_agree = all(row.ok for row in check.rows)
    if outputs_agree or _is_settled(check, result):
        return check
    evidence = result.by_value.evidence
    if evidence is None or evidence.parting is None:
        return check
    findings = _findings(FailedCheck(check, reference, candidate, criteria), evidence, result)
    notes = tuple(note for note in check.notes if note not in (NOTHING_MATCHED, NO_FAULTY_LAYER))
    return replace(check, findings=findings, notes=notes)


def _findings(failed: FailedCheck, evidence: Evidence, result: SearchResult) -> tuple[Finding, ...]:
    by_search = failed.check.findings
    if by_search and by_search[0].cause == "incomplete":
        if _stops_short(evidence):
            return by_search
        by_search = ()
    is_shape_placed = any(f.cause == "shape" and f.source for f in by_search[:1])
    length = other_length(evidence)
    if length and not is_shape_placed:
        return (at_another_length(evidence, length, result.comparison.modules),)
    mending = _mending(failed, evidence, result)
    if mending.is_whole:
        return wrong_weights(mending, by_search, result)
    assert evidence.parting is not None
    first, *later = _with_the_first_placed(by_search, evidence, evidence.parting, result)
    if mending.changes and not first.confirmed:
        return (wrong_weights(mending, by_search, result)[0], *_other_faults(first, later))
    return (first, *later)


def _stops_short(evidence: Evidence) -> bool:
    """Whether, once the values part, only the reference has more than a head to go."""
    ref = weighted_layers_from(evidence.ref.sketch, evidence.ref_parting)
    cand = weighted_layers_from(evidence.cand.sketch, evidence.parting)
    return len(cand) <= MAX_HEAD and (len(cand) < len(ref) or evidence.ref_parting is None)


def _other_faults(replaced: Finding, later: Sequence[Finding]) -> list[Finding]:
    """Once the search's first place has proved wrong, its others count only with a proven cause."""
    place = pattern(replaced.candidate or "")
    return [f for f in later if f.confirmed and pattern(f.candidate or "") != place]


def _is_settled(check: Check, result: SearchResult) -> bool:
    """Whether the search has left nothing for the values to say."""
    if not check.findings:
        return False
    first = check.findings[0]
    if first.setting or first.cause in _NEED_NO_VALUES:
        return True
    if not (first.confirmed and result.faults):
        return False
    blame, _ = result.faults[0]
    # Other weights may be behind what looks like a factor or an offset.
    has_its_weights = not result.comparison.modules.weights_differ(
        result.comparison.modules.cand.by_path[blame.match.tap.module], blame.match.ref_module
    )
    is_the_cause = has_its_weights or first.cause in OF_WEIGHTS
    return is_the_cause and result.comparison.stands_alone(blame.match)


def _mending(failed: FailedCheck, evidence: Evidence, result: SearchResult) -> Mending:
    by_value, findings = result.by_value, failed.check.findings
    can_be_tried = Capability.WEIGHTS in failed.reference.can & failed.candidate.can
    if can_be_tried and isinstance(by_value.run, WholeRun):
        mender = Mender(
            by_value.run,
            by_value.ref_weights,
            by_value.cand_weights,
            failed.agrees_with_weights,
            may_reorder_a_copy=not (findings and findings[0].confirmed),
        )
        try:
            return mender.mend(evidence)
        except Exception:  # a finding must never be lost for want of its cause
            logger.debug("other weights could not be tried", exc_info=True)
    return Mending({}, is_whole=False)


def _with_the_first_placed(
    findings: tuple[Finding, ...], evidence: Evidence, parting: Parting, result: SearchResult
) -> tuple[Finding, ...]:
    by_value = at_the_parting(evidence, parting, result.comparison.modules)
    if not findings:
        return (by_value,)
    first, *later = findings
    if first.cause == "shape":
        return findings
    if first.error is None or not result.faults:  # it is of the outputs, or of the lists of weights
        return findings if first.candidate else (by_value, *later)
    blame, diagnosis = result.faults[0]
    if not result.comparison.stands_alone(blame.match):
        layer = _repaired_layer(diagnosis, result) or _handed_on_from(blame.match, evidence, result)
        if layer and layer not in ancestors(first.candidate or ""):
            source = source_of(layer, result.comparison.modules.cand)
            details = tuple(detail for detail in first.details if detail != UNFED)
            moved = replace(first, candidate=layer, source=source, details=details)
            return (moved, *_other_faults(first, later))
    if _is_near(blame.match, first, evidence, parting, result):
        return findings
    moved = replace(first, reference=by_value.reference, candidate=by_value.candidate)
    placed = replace(moved, source=by_value.source, call=None) if first.confirmed else by_value
    return (placed, *_other_faults(first, later))


def _repaired_layer(diagnosis: Diagnosis, result: SearchResult) -> str | None:
    """The one layer whose weights a repair changed, or from whose weights it took other rows."""
    repair, layer_of = diagnosis.explanation, result.by_value.cand_weights.layer_of
    if repair is None or not repair.confirmed:
        return None
    if repair.cause == "shift" and repair.layer in layer_of.values():
        return repair.layer
    names = {repair.weight, *(op.weight for op in repair.ops)}
    layers = {layer_of[name] for name in names if name in layer_of}
    return layers.pop() if len(layers) == 1 else None


def _handed_on_from(match: Match, evidence: Evidence, result: SearchResult) -> str | None:
    """A layer that only casts or copies an input that was not judged did not make it wrong."""
    sketch, step = evidence.cand.sketch, result.by_value.step_of(match)
    if step is None or match.origin.tap not in result.comparison.seen.unfed:
        return None
    while sketch.steps[step].name in _COPIES and sketch.inputs[step]:
        step = sketch.inputs[step][0]
    return sketch.steps[step].layer


def _is_near(
    match: Match, finding: Finding, evidence: Evidence, parting: Parting, result: SearchResult
) -> bool:
    """Whether the search's place is where the values part, or may be an earlier fault's."""
    sketch, step = evidence.cand.sketch, result.by_value.step_of(match)
    if step is None or step not in sketch.descendants(parting.wrong):
        return True  # values in a wrong order are still the reference's, so they show late
    layers = {sketch.steps[index].layer for index in parting.wrong}
    if finding.candidate in layers - {""}:
        return True
    # A layer that the reference has folded into the next one has no values in common with it.
    between = sketch.descendants([parting.landmark]) & sketch.ancestry([step]) & sketch.landmarks
    weighted = {sketch.steps[index].layer for index in between}
    return finding.confirmed and len(weighted) <= 2 and finding.candidate in weighted - {""}
