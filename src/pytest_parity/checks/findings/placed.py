"""Writes the faults that a search placed as findings."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import takewhile

from ...core.heat import WANTED, heat
from ...core.matches import Match, largest
from ...core.modules import RECURRENT, Inventory, ancestors
from ...core.taps import END
from ...core.tensors import Tensor, roundoff
from ...diagnose.engine import Diagnosis
from ...diagnose.epsilon import differing
from ...diagnose.fault import Explanation, only_layer
from ...diagnose.overflow import overflow
from ...localize.blame import Blame, Reordering
from ...localize.comparison import Comparison, MatchVerdict
from ...localize.search import SearchResult
from ...phrases import listed
from ...results import Finding, Heat
from ...verdict.causes import OF_WEIGHTS
from .facts import other_ids, other_shape
from .incomplete import stops_short
from .sources import place_for, source_of

UNFED = "its input has no counterpart, so the fault may lie earlier"
SAME_INPUTS = "check that both sides were given the same inputs"
INHERITED = "later places may inherit its error, so mend it and check again"
WIDENED = "the outputs may not show it on a CPU, where onnxruntime widens most steps to float32"
EXACTLY = "for the exact place, run it with --parity-live"


def findings_of(result: SearchResult, agree: bool, outputs_fit: bool) -> list[Finding]:
    """`agree` says that the outputs do, and `outputs_fit` that at least their shapes do."""
    comparison = result.comparison
    if not agree:
        # Behind other inputs or another shape nothing can be judged, so those end the list.
        ids_differ = other_ids(comparison, outputs_fit)
        if ids_differ:
            return [ids_differ]
        up_to_a_shape = _up_to_another_shape(result, outputs_fit)
        if up_to_a_shape:
            return up_to_a_shape

    findings = _each_once([_explained(*fault, result) for fault in result.faults])
    incomplete = stops_short(comparison) if result.patched and not agree else None
    if incomplete:
        if incomplete.accounts_for(findings):
            return [incomplete.finding]
        if findings and incomplete.lacks_weights:
            details = (incomplete.finding.message, *findings[0].details)
            findings[0] = replace(findings[0], details=details)
    if result.reordering:
        findings.append(_out_of_order(result.reordering, result))
    return findings + _faults_in_half(result)


def _each_once(findings: list[Finding]) -> list[Finding]:
    """Several wrong tensors may have been traced to one mistake, as all that read a norm are."""
    first_of: dict[object, Finding] = {}
    for finding in findings:
        names_a_weight = finding.confirmed and finding.fix and finding.cause in OF_WEIGHTS
        mistake = finding.message if names_a_weight else (finding.candidate, finding.cause)
        first_of.setdefault(mistake, finding)
    return list(first_of.values())


def with_cause(finding: Finding, diagnosis: Diagnosis | None) -> Finding:
    if diagnosis is None:
        return finding
    finding = replace(finding, details=finding.details + diagnosis.notes, lines=diagnosis.lines)
    explanation = diagnosis.explanation
    if explanation is None:
        return finding
    return replace(
        finding,
        cause=explanation.cause,
        message=explanation.message,
        confirmed=explanation.confirmed,
    )


def worst_rounding(result: SearchResult) -> Finding | None:
    """For outputs that differ although every place has the reference's logic."""
    comparison = result.comparison
    worst = max(comparison.judged("rounding"), key=comparison.ratio, default=None)
    if worst is None:
        return None
    return replace(
        _placed(Blame(comparison.verdicts[worst]), result),
        cause="precision",
        confirmed=result.digits.upcasts(),
        message="the logic agrees, but the candidate loses far more to rounding here",
    )


def _up_to_another_shape(result: SearchResult, outputs_fit: bool) -> list[Finding]:
    """The faults before a result of another shape, and then that one. Empty if there is none."""
    comparison, misshapen = result.comparison, result.comparison.seen.misshapen
    if misshapen is None:
        return []
    last = other_shape(misshapen, comparison, outputs_fit)
    if last is None:
        return []
    before = list(comparison.errors)[: misshapen.after]
    faults = [(blame, diagnosis) for blame, diagnosis in result.faults if blame.match in before]
    return [*(_explained(blame, diagnosis, result) for blame, diagnosis in faults), last]


def _placed(blame: Blame, result: SearchResult) -> Finding:
    """A finding with its place and its error, and no cause yet."""
    comparison, match = result.comparison, blame.match
    tap, owner = match.origin.tap, match.origin.enclosing
    error, ratio = largest(comparison.errors[blame.shown_at]), comparison.ratio(blame.shown_at)
    had_other_inputs = tap in comparison.seen.unfed or match.wrong_input is not None
    return Finding(
        match.ref_place,
        match.cand_place,
        error=error,
        noise=error / ratio if 0 < ratio < math.inf else comparison.noise.floor,
        source=None if tap.edge == END else source_of(owner, comparison.modules.cand),
        call=tap.call if _calls_at(match, comparison) > 1 else None,
        details=_details(blame, comparison),
        heat=_heat(blame.shown_at, comparison),
        inputs_agree=result.patched and bool(owner) and not had_other_inputs,
    )


def _calls_at(match: Match, comparison: Comparison) -> int:
    tap = match.origin.tap
    return 1 if tap.edge == END else comparison.calls[tap.module]


def _details(blame: Blame, comparison: Comparison) -> tuple[str, ...]:
    tap = blame.match.origin.tap
    details = []
    if tap.edge == "in":
        details.append(f"the value is wrong before {tap.module or 'the model'} is called")
        if not tap.module and tap.call == 0:  # later ones may be given what the model returned
            details.append("the two sides are given different inputs")
    if tap in comparison.seen.unfed:
        details.append(UNFED)
    calls = _calls_at(blame.match, comparison)
    if calls > 1:
        details.append(f"{blame.bad_calls:,} of its {calls:,} calls differ")
    return tuple(details)


def _heat(match: Match, comparison: Comparison) -> Heat | None:
    if match not in comparison.actual or not WANTED.get():
        return None
    link = match.links[0]
    cand = link.alignment.of_cand(comparison.actual[match].get())
    return heat(Tensor.of(link.ref()), Tensor.of(cand), link.mask(comparison.masks))


def _explained(blame: Blame, diagnosis: Diagnosis, result: SearchResult) -> Finding:
    comparison, match = result.comparison, blame.match
    finding = with_cause(_placed(blame, result), diagnosis)
    finding = _narrowed(finding, match, diagnosis, comparison)
    finding = replace(finding, fix=_fix_of_a_weight(finding, diagnosis))
    if diagnosis.by is overflow:
        finding = _at_the_overflow(finding, diagnosis, comparison.modules.cand)
    # Only its output had a counterpart. With nothing seen inside, any first layer is suspect.
    saw_inside = any(seen.tap.module for seen in comparison.errors)
    if not finding.reference and diagnosis.ref_layer and saw_inside:
        finding = replace(finding, reference=diagnosis.ref_layer)
    if blame.verdict.epsilons and diagnosis.explanation is None:
        ref_epsilon, cand_epsilon = blame.verdict.epsilons
        message = differing(cand_epsilon, ref_epsilon)
        finding = replace(finding, cause="norm-epsilon", message=message)
    if not result.patched:
        details = (_where_it_begins(match, comparison), INHERITED, *finding.details)
        finding = replace(finding, details=details)
    was_narrowed = finding.candidate != match.cand_place
    if result.thinned and not was_narrowed:
        _, lost_before = result.thinned
        if match.activation.index in lost_before:
            cand_block, ref_block = lost_before[match.activation.index]
            finding = _widened(finding, ref_block, cand_block, comparison.modules.cand)
    return finding


def _fix_of_a_weight(finding: Finding, diagnosis: Diagnosis) -> str:
    weight = diagnosis.explanation.weight if diagnosis.explanation else None
    if weight is None or not finding.reference or finding.cause not in OF_WEIGHTS:
        return ""
    if finding.cause == "weight-transposed":
        return f"transpose {weight} when converting"
    return f"fill {weight} from its counterpart in the reference's {finding.reference}"


def _at_the_overflow(finding: Finding, diagnosis: Diagnosis, model: Inventory) -> Finding:
    """What follows an overflow may match nothing, so the first place that is judged is far on."""
    ops = diagnosis.explanation.ops if diagnosis.explanation else ()
    if ops and ops[0].layer in model.by_path and ops[0].layer != finding.candidate:
        layer = ops[0].layer
        source = source_of(layer, model)
        finding = replace(finding, candidate=layer, reference=None, source=source, details=())
    return replace(finding, details=(WIDENED, *finding.details))


def _where_it_begins(match: Match, comparison: Comparison) -> str:
    """For a side that cannot be patched, such as a dump."""
    before = takewhile(lambda earlier: earlier is not match, comparison.errors)
    sound = [earlier.cand_place for earlier in before if comparison.kind(earlier) == "ok"]
    # Nothing is computed before a lookup in a table, so its ids are the first suspect.
    is_lookup = comparison.modules.ref.by_path[match.activation.tap.module].kind == "embedding"
    if not sound or is_lookup:
        return f"nothing computed before it agrees; {SAME_INPUTS}"
    return f"it begins after {sound[-1] or 'the inputs'}, the last place that agrees"


def _narrowed(
    finding: Finding, match: Match, diagnosis: Diagnosis, comparison: Comparison
) -> Finding:
    """A segment may span several modules. Its diagnosis may show which of them is at fault."""
    place, model = match.cand_place, comparison.modules.cand
    repair = diagnosis.explanation if diagnosis.confirmed else None
    if edited := repair and _edited_layer(repair, place, model):
        reference = finding.reference if _are_nested(edited, place) else None
        source = source_of(edited, model)
        return replace(finding, candidate=edited, reference=reference, source=source, details=())
    # Its input had no counterpart, so a layer before it, such as a wrong GELU, went unjudged.
    if match.origin.tap in comparison.seen.unfed:
        layer = _other_layer_at_fault(place, diagnosis)
        if layer:
            details = tuple(detail for detail in finding.details if detail != UNFED)
            return replace(
                finding, candidate=layer, source=source_of(layer, model), details=details
            )
    if layer := repair and place and _inner_layer_with(repair.weight, place, model):
        return replace(finding, candidate=layer)
    return finding


def _edited_layer(repair: Explanation, place: str, model: Inventory) -> str | None:
    """The one whose code the repair would change, if that is not the place already."""
    layer = repair.belongs_in or only_layer(op for op in repair.edits or () if op.function)
    if not layer or layer not in model.by_path:
        return None
    # A factor or a term may make up for a mistake just inside that layer, or just around it.
    if repair.cause in ("scale", "offset") and _are_nested(layer, place):
        return None
    layer = place_for(layer, model)
    return None if layer == place else layer


def _are_nested(one: str, other: str) -> bool:
    return one in ancestors(other) or other in ancestors(one)


def _other_layer_at_fault(place: str, diagnosis: Diagnosis) -> str | None:
    """The layer whose calls a repair changed, or else the one in which the values first part."""
    parts_in, repair = diagnosis.layer, diagnosis.explanation
    if repair is None or not repair.confirmed:
        is_of_its_weights = repair is not None and repair.cause in OF_WEIGHTS
        return None if is_of_its_weights or parts_in == place else parts_in
    place_and_around = set(ancestors(place))
    if repair.layer is not None and repair.layer not in place_and_around:
        return repair.layer
    if repair.weight or not repair.ops:
        return None  # it changed no call, so it points nowhere else
    parts_inside = parts_in is not None and place in ancestors(parts_in)
    if repair.layer == place and not parts_inside:
        return None
    # A change to the code around a module may only make up for that module's wrong weights.
    around_it = set(ancestors(parts_in or ""))
    is_in_edited_code = any(op.function and op.layer in around_it for op in repair.ops)
    return parts_in if is_in_edited_code and parts_in not in place_and_around else None


def _inner_layer_with(weight_name: str | None, place: str, model: Inventory) -> str | None:
    # A recurrent layer's cell is no place of its own to the person who wrote the port.
    if model.by_path[place].kind in RECURRENT:
        return None
    for path, layer in model.by_path.items():
        is_inside = path.startswith(f"{place}.")
        if is_inside and any(weight.name == weight_name for weight in layer.weights):
            return path
    return None


def _widened(finding: Finding, ref_block: str, cand_block: str, model: Inventory) -> Finding:
    """An error that is first seen after places that a recording lost may have begun in any."""
    if cand_block not in model.by_path:
        cand_block = ""  # it was renamed after the recording was made
    if not finding.confirmed:  # its cause was guessed from the last module alone
        finding = replace(finding, cause="unknown", message="")
    details = (f"first seen at {finding.candidate or 'the output'}; {EXACTLY}",)
    return replace(finding, candidate=cand_block, reference=ref_block, source=None, details=details)


def _out_of_order(reordering: Reordering, result: SearchResult) -> Finding:
    first = reordering.moved[0]
    holders = listed([f"{moved.block} has those of {moved.holds}" for moved in reordering.moved])
    return replace(
        _placed(reordering.first, result),
        candidate=first.block,
        reference=first.due,
        source=source_of(first.block, result.comparison.modules.cand),
        cause="weight-permuted",
        message=f"the blocks run their weights in another order than the reference's: {holders}",
        details=("nothing after it was placed; put the blocks in order first",),
    )


def _faults_in_half(result: SearchResult) -> list[Finding]:
    """One for each place, on its first bad call."""
    first_by_place = {}
    for match in reversed(result.comparison.judged("half-precision")):
        first_by_place[match.cand_place] = result.comparison.verdicts[match]
    return [_in_half(verdict, result) for verdict in reversed(first_by_place.values())]


def _in_half(verdict: MatchVerdict, result: SearchResult) -> Finding:
    error, noise, angle = verdict.in_half or (0, 0, 0)
    dtype = result.digits.upcast_from or ""
    finding = replace(_placed(Blame(verdict), result), error=error, confirmed=True)
    if math.isfinite(error):
        finding = replace(finding, cause="precision", noise=noise)
        what_happens = f"it agrees when run in float64, and not in {dtype}"
    else:
        finding = replace(finding, cause="non-finite", noise=roundoff(dtype))
        what_happens = f"it agrees when run in float64, and overflows in {dtype}"
    if angle:
        what_happens = f"angles of up to {angle:g} radians are held in {dtype}; {what_happens}"
    return replace(finding, message=f"{what_happens}; compute this step in float32")
