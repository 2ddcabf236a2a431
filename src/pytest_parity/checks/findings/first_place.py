"""Holds the search's first place against the point where the values of two whole runs part."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ...agreement.evidence import Evidence
from ...agreement.lookup import Parting
from ...core.matches import Match
from ...core.modules import ancestors
from ...core.names import pattern
from ...core.taps import END
from ...core.thresholds import PLAINLY_APART, REPRODUCED
from ...diagnose.engine import Diagnosis
from ...diagnose.inventory import out_of_turn
from ...localize.search import SearchResult
from ...results import Finding
from ...verdict.causes import OF_WEIGHTS
from .left_out import as_a_layer_left_out
from .parting import at_the_parting
from .placed import UNFED
from .sources import place_for, source_of

# Of the layers through which a mistake may keep its form, as a factor does.
MAX_PASSED = 2
_COPIES = ("to", "clone", "detach", "contiguous", "identity", "float", "type_as")


def with_the_first_placed(
    findings: Sequence[Finding], evidence: Evidence, result: SearchResult
) -> list[Finding]:
    parting = evidence.parting
    assert parting is not None
    by_value = at_the_parting(evidence, parting, result.comparison.modules)
    left_out = as_a_layer_left_out(by_value, evidence, result.comparison.modules)
    by_value = left_out or by_value
    if not findings:
        return [by_value]
    first, *later = findings
    is_of_a_tensor = first.error is not None and bool(result.faults)
    if not is_of_a_tensor:  # but of the outputs, or of the lists of weights
        if first.source:
            return list(findings)
        return [by_value, *(findings if first.cause == "shape" else later)]
    if at_its_layer := _where_its_diagnosis_points(first, evidence, result):
        return [at_its_layer, *later]
    if _is_hidden_from_the_values(first, evidence, result):
        return list(findings)

    blame, diagnosis = result.faults[0]
    match = blame.match
    passed = _layers_passed(match, evidence, parting, result)
    if passed is None:
        if _only_encloses(first, match, by_value):
            return [by_value, *other_faults(first, later)]
        return [by_value] if _is_a_side_issue(findings, evidence, result) else list(findings)
    if left_out and not _says_more_than_a_layer_left_out(first, diagnosis):
        return [left_out, *other_faults(first, later)]
    if _is_at_the_parting(first, passed, evidence, parting):
        says_nothing = first.cause == "unknown" and match.tap.edge == END
        is_the_same_place = first.candidate == by_value.candidate
        return [by_value if says_nothing and is_the_same_place else first, *later]
    if result.patched and not _is_fed_by_the_parting(match, result):  # so there are two faults
        return [by_value, *(finding for finding in findings if finding.confirmed)]
    # No change to one tensor would undo an error that so many layers had mixed.
    repair = diagnosis.explanation
    if first.confirmed and repair and not repair.ops and len(passed) > MAX_PASSED:
        return list(findings)
    if first.confirmed:
        moved = _moved(first, by_value.candidate or "", result)
        return [replace(moved, reference=by_value.reference), *other_faults(first, later)]
    # What was guessed from a tensor that other layers have since mixed says nothing.
    if first.cause != "unknown" and len(passed) <= 1:
        by_value = replace(by_value, cause=first.cause, message=first.message)
    return [by_value, *other_faults(first, later)]


def _where_its_diagnosis_points(
    first: Finding, evidence: Evidence, result: SearchResult
) -> Finding | None:
    """None unless that is one layer of those in the faulty segment."""
    blame, diagnosis = result.faults[0]
    was_narrowed = first.candidate != blame.match.cand_place
    is_borne_out = first.cause != "unknown" and _parts_in(first.candidate, evidence)
    if was_narrowed and (first.confirmed or is_borne_out):
        return first
    layer = _repaired_layer(diagnosis, evidence, result)
    layer = layer or _handed_on_from(blame.match, evidence, result)
    if not layer:
        return None
    place = place_for(layer, result.comparison.modules.cand)
    return None if place in ancestors(first.candidate or "") else _moved(first, place, result)


def _says_more_than_a_layer_left_out(first: Finding, diagnosis: Diagnosis) -> bool:
    names_its_stand_in = diagnosis.by is out_of_turn
    # To take a step away only gives back the tensor that the missing layer should have read.
    is_proven = first.confirmed and first.cause != "extra-op"
    return is_proven or first.cause in OF_WEIGHTS or names_its_stand_in


def _only_encloses(first: Finding, match: Match, by_value: Finding) -> bool:
    """The search saw a wrong result with no cause, and the values part in a layer inside."""
    around = list(ancestors(by_value.candidate or ""))[1:]
    return first.cause == "unknown" and match.origin.tap.edge != "in" and first.candidate in around


def _is_a_side_issue(findings: Sequence[Finding], evidence: Evidence, result: SearchResult) -> bool:
    """The search saw only a faint difference with no cause, after which the values still agree."""
    first, match = findings[0], result.faults[0][0].match
    is_faint = (first.error or 0) < PLAINLY_APART
    is_outgrown = result.by_value.step_of(match.tap) in evidence.outgrown
    return is_faint and is_outgrown and all(finding.cause == "unknown" for finding in findings)


def _parts_in(layer: str | None, evidence: Evidence) -> bool:
    wrong = evidence.parting.wrong if evidence.parting else []
    return any(evidence.cand.sketch.steps[index].layer == layer for index in wrong)


def _is_fed_by_the_parting(match: Match, result: SearchResult) -> bool:
    steps = map(result.by_value.step_of, (match.origin.tap, match.tap))
    return not result.by_value.reached_round_the_patches.isdisjoint(steps)


def _is_hidden_from_the_values(first: Finding, evidence: Evidence, result: SearchResult) -> bool:
    # One expert of many may have none of the largest values of a stack of them.
    is_a_mixture = first.candidate in result.comparison.modules.stacked_blocks
    return is_a_mixture or (evidence.is_ref_opaque and bool(first.candidate))


def other_faults(replaced: Finding, later: Sequence[Finding]) -> list[Finding]:
    """Once the search's first place has proved wrong, its others count only with a proven cause."""
    place = pattern(replaced.candidate or "")
    proven = (finding for finding in later if finding.confirmed and UNFED not in finding.details)
    return [finding for finding in proven if pattern(finding.candidate or "") != place]


def as_in_a_later_layer(first: Finding, later: Sequence[Finding]) -> Finding:
    """With the cause that was proven where the same line went wrong again, as likely."""
    if first.cause != "unknown" or not first.lines:
        return first
    line = first.lines[0]
    for finding in later:
        is_alike = pattern(finding.candidate or "") == pattern(first.candidate or "")
        cited = [(its.file, its.number) for its in finding.lines[:1]]
        if finding.confirmed and is_alike and (line.file, line.number) in cited:
            return replace(first, cause=finding.cause, message=finding.message)
    return first


def _moved(finding: Finding, layer: str, result: SearchResult) -> Finding:
    details = tuple(detail for detail in finding.details if detail != UNFED)
    source = source_of(layer, result.comparison.modules.cand)
    return replace(finding, candidate=layer, source=source, details=details, call=None)


def _repaired_layer(diagnosis: Diagnosis, evidence: Evidence, result: SearchResult) -> str | None:
    """The one layer whose weights a repair changed, or whose calls, if the values part there."""
    repair, layer_of = diagnosis.explanation, result.by_value.cand_weights.layer_of
    if repair is None or not repair.confirmed:
        return None
    # Other rows of a table are still the reference's values, so they part only later.
    takes_other_rows = repair.cause == "shift" and repair.layer in layer_of.values()
    if _parts_in(repair.layer, evidence) or takes_other_rows:
        return repair.layer
    names = {repair.weight, *(op.weight for op in repair.ops)}
    layers = {layer_of[name] for name in names if name in layer_of}
    return layers.pop() if len(layers) == 1 else None


def _handed_on_from(match: Match, evidence: Evidence, result: SearchResult) -> str | None:
    """A layer that only casts or copies an input that was not judged did not make it wrong."""
    sketch, step = evidence.cand.sketch, result.by_value.step_of(match.tap)
    if step is None or match.origin.tap not in result.comparison.seen.unfed:
        return None
    maker = step
    while sketch.steps[maker].name in _COPIES and sketch.inputs[maker]:
        maker = sketch.inputs[maker][0]
    return None if maker == step else sketch.steps[maker].layer


def _layers_passed(
    match: Match, evidence: Evidence, parting: Parting, result: SearchResult
) -> set[str] | None:
    """Those that apply weights to wrong values before the search sees them.

    None if the search saw its fault first. It does where the right values are in a wrong order.
    """
    if match.wrong_input and match.origin.tap != match.tap:
        return None  # it followed a wrong input back to the call that handed that down
    sketch, step_of = evidence.cand.sketch, result.by_value.step_of
    step = step_of(match.origin.tap) or step_of(match.tap)
    # The search may have seen the same lines go wrong in another call.
    calls = next((loop for loop in sketch.loops if parting.landmark in loop), ())
    bad_calls = (
        call for call in calls if evidence.cand.found(call) and not evidence.walk.agrees(call)
    )
    wrong = sketch.descendants([*parting.wrong, *bad_calls])
    if step not in wrong:
        return None
    passed = wrong & sketch.ancestry([step]) & sketch.landmarks
    return {sketch.steps[index].layer for index in passed}


def _is_at_the_parting(
    finding: Finding, passed: set[str], evidence: Evidence, parting: Parting
) -> bool:
    if not finding.candidate:
        return not any(evidence.cand.sketch.steps[index].layer for index in parting.wrong)
    is_blurred = any(evidence.cand.share(index) < REPRODUCED for index in parting.agreed)
    if not passed and is_blurred:
        return True  # the values may have parted at any step since the last weights
    if not passed and not evidence.cand.sketch.steps[parting.wrong[0]].layer:
        return True  # the mistake is in the model's own code, and this is the next layer to run
    first_layer = evidence.cand.sketch.steps[parting.wrong[0]].layer
    begins_outside = bool(first_layer) and finding.candidate not in ancestors(first_layer)
    if _parts_in(finding.candidate, evidence) and (finding.confirmed or not begins_outside):
        return True
    # A layer that the reference has folded into the next one has no values in common with it.
    return finding.confirmed and len(passed) <= MAX_PASSED and finding.candidate in passed
