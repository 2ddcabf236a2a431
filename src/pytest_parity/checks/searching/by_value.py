"""Asks the values of two whole runs where the first fault is, and if weights are to blame."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple

from ...agreement.editing import Edited, repair_of_the_code
from ...agreement.evidence import Evidence
from ...agreement.lengths import other_length
from ...agreement.lookup import weighted_layers_from
from ...agreement.mending import Mender, Mending
from ...backends.protocol import Capability
from ...backends.sketches import WholeRun
from ...core.modules import ancestors
from ...diagnose.fault import Explanation
from ...localize.search import SearchResult
from ...results import Check, Finding
from ...verdict.causes import OF_WEIGHTS, RANDOM
from ..findings.first_place import as_in_a_later_layer, other_faults, with_the_first_placed
from ..findings.incomplete import MAX_HEAD
from ..findings.left_out import as_a_layer_left_out
from ..findings.parting import at_another_length, with_its_repair
from ..findings.unjudged import NO_FAULTY_LAYER, NOTHING_MATCHED
from ..findings.wrong_weights import wrong_weights
from .remedies import FailedCheck

logger = logging.getLogger(__name__)

# These are seen directly, or lie in no value that another run would repeat.
_NEED_NO_VALUES = (*RANDOM, "error", "inputs", "non-finite", "structure", "dtype")
IN_THE_CODE = "the next layer has the reference's weights, so check the code, then their layout"


class Placed(NamedTuple):
    findings: tuple[Finding, ...]
    repair: Explanation | None = None  # of the first, if an edit to the code was found by value


def first_fault_by_value(failed: FailedCheck, result: SearchResult) -> Placed | None:
    """None if the values have nothing to add to what the search found."""
    outputs_agree = all(row.ok for row in failed.check.rows)
    if outputs_agree or _is_settled(failed.check, result):
        return None
    evidence = result.by_value.evidence
    if evidence is None:
        return None
    try:
        if evidence.parting or other_length(evidence):
            return _placed(failed, evidence, result)
        # The values may all be right, and only their order wrong.
        mending = _mending(failed, evidence, result)
        return Placed(wrong_weights(mending, (), result)) if mending.is_whole else None
    except Exception:  # the search's own findings still stand
        logger.debug("the first fault could not be placed by value", exc_info=True)
        return None


def with_placed(check: Check, placed: Placed) -> Check:
    notes = tuple(note for note in check.notes if note not in (NOTHING_MATCHED, NO_FAULTY_LAYER))
    return replace(check, findings=placed.findings, notes=notes)


def _is_settled(check: Check, result: SearchResult) -> bool:
    """Whether the search has left nothing for the values to say."""
    if not check.findings:
        return False
    first, comparison = check.findings[0], result.comparison
    if first.cause in _NEED_NO_VALUES:
        return True
    if not result.faults:
        return first.setting is not None
    blame, diagnosis = result.faults[0]
    if not comparison.is_sure_pair(blame.match):
        return False
    if first.setting or not first.confirmed:
        return first.setting is not None
    if first.cause in OF_WEIGHTS or (diagnosis.explanation and diagnosis.explanation.weight):
        # A doubtful later place is no fault if the right weights alone mend the outputs.
        # Blocks in another order are told more briefly as such than weight by weight.
        return bool(result.reordering) or all(finding.confirmed for finding in check.findings)
    # Other weights may be behind what looks like a factor or an offset.
    layer = comparison.modules.cand.by_path[blame.match.tap.module]
    return not comparison.modules.weights_differ(layer, blame.match.ref_module)


def _placed(failed: FailedCheck, evidence: Evidence, result: SearchResult) -> Placed:
    """An inner length first, then the weights, and then the code."""
    by_search, modules = failed.check.findings, result.comparison.modules
    first_cause = by_search[0].cause if by_search else None
    if first_cause == "incomplete":
        if _stops_short(evidence) and not as_a_layer_left_out(by_search[0], evidence, modules):
            return Placed(by_search)
        by_search = ()
    if first_cause == "shape" and by_search[0].source:  # it has found the layer
        return Placed(by_search)
    if length := other_length(evidence):
        return Placed((at_another_length(evidence, length, modules),))

    mending = _mending(failed, evidence, result)
    if mending.is_whole:
        return Placed(wrong_weights(mending, by_search, result))
    first, *later = with_the_first_placed(by_search, evidence, result)
    if first.confirmed:
        return Placed((first, *later))
    if mending.changes:
        return Placed((wrong_weights(mending, by_search, result)[0], *other_faults(first, later)))
    edited = _edited(evidence, result)
    # The search saw whole tensors, so an edit may confirm its guess but not overrule it.
    if edited and first.cause in ("unknown", edited.explanation.cause):
        repaired = with_its_repair(first, edited, evidence, modules)
        return Placed((repaired, *other_faults(first, later)), edited.explanation)
    first = as_in_a_later_layer(first, later)
    if mending.is_in_the_code and first.cause == "unknown" and _parts_within(first, evidence):
        first = replace(first, details=(IN_THE_CODE, *first.details))
    return Placed((first, *later))


def _parts_within(finding: Finding, evidence: Evidence) -> bool:
    """If not, the weights that were looked at are not those behind this finding."""
    wrong = evidence.parting.wrong if evidence.parting else []
    layers = (evidence.cand.sketch.steps[index].layer for index in wrong)
    return any((finding.candidate or "") in ancestors(layer) for layer in layers)


def _edited(evidence: Evidence, result: SearchResult) -> Edited | None:
    """At a sure pair the search has tried every edit, on whole tensors."""
    run = result.by_value.run
    was_tried = result.faults and result.comparison.is_sure_pair(result.faults[0][0].match)
    if was_tried or not isinstance(run, WholeRun):
        return None
    try:
        return repair_of_the_code(run, evidence)
    except Exception:  # a finding must never be lost for want of its cause
        logger.debug("other code could not be tried", exc_info=True)
        return None


def _stops_short(evidence: Evidence) -> bool:
    """Whether, once the values part, only the reference has more than a head to go."""
    ref = weighted_layers_from(evidence.ref.sketch, evidence.ref_parting)
    cand = weighted_layers_from(evidence.cand.sketch, evidence.parting)
    return len(cand) <= MAX_HEAD and (len(cand) < len(ref) or evidence.ref_parting is None)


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
            mending = mender.mend(evidence)
            if mending.is_whole:
                return mending
            reordered = mender.reorder(result.comparison.modules.equals)
            return reordered if reordered.is_whole else mending
        except Exception:  # a finding must never be lost for want of its cause
            logger.debug("other weights could not be tried", exc_info=True)
    return Mending({}, is_whole=False)
