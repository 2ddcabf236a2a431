"""Asks the values of two whole runs where the first fault is, and if weights are to blame."""

from __future__ import annotations

import logging
from dataclasses import replace

from ...agreement.evidence import Evidence, wrong_steps
from ...agreement.mending import Mender, Mending
from ...agreement.runs import Parting
from ...backends.protocol import Capability
from ...backends.sketches import WholeRun
from ...localize.search import SearchResult
from ...results import Check, Finding
from ...sides.side import Side
from ...verdict.causes import OF_WEIGHTS, RANDOM
from ..compare import Criteria
from ..findings.parting import at_the_parting
from ..findings.wrong_weights import wrong_weights
from .remedies import FailedCheck

logger = logging.getLogger(__name__)

# These are seen directly, or lie in no value that another run would repeat.
_NEED_NO_VALUES = (*RANDOM, "error", "incomplete", "inputs", "non-finite", "structure", "dtype")


def with_first_fault_by_value(
    reference: Side, candidate: Side, criteria: Criteria, check: Check, result: SearchResult
) -> Check:
    outputs_agree = all(row.ok for row in check.rows)
    if outputs_agree or _is_settled(check, result):
        return check
    evidence = result.by_value.evidence
    if evidence is None or evidence.parting is None:
        return check
    failed = FailedCheck(check, reference, candidate, criteria)
    mending = _mending(failed, evidence, result)
    if mending.is_whole:
        return replace(check, findings=wrong_weights(mending, check.findings, result))
    findings = _with_the_first_placed(check.findings, evidence, evidence.parting, result)
    if mending.changes and not findings[0].confirmed:
        findings = (*wrong_weights(mending, findings, result)[:1], *findings[1:])
    return replace(check, findings=findings)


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
    if first.error is None:  # it is of the outputs, or of the lists of weights
        return findings if first.candidate else (by_value, *later)
    blame, _ = result.faults[0] if result.faults else (None, None)
    step = result.by_value.step_of(blame.match) if blame else None
    sketch = evidence.cand.sketch
    if step is None or step not in sketch.descendants([parting.landmark]):
        return findings
    layers = {sketch.steps[index].layer for index in wrong_steps(evidence.cand, parting)}
    if first.confirmed or first.candidate in layers - {""}:
        return findings
    return (by_value, *later)
