"""Writes the faults that a search placed as findings."""

from __future__ import annotations

import linecache
import math
import re
from dataclasses import replace
from itertools import takewhile

from ...backends.recording import is_stock
from ...core.heat import WANTED, heat
from ...core.matches import Match, largest
from ...core.modules import RECURRENT, ancestors
from ...core.taps import END
from ...core.tensors import Tensor, roundoff
from ...diagnose.engine import Diagnosis
from ...diagnose.epsilon import differing
from ...localize.blame import Blame, Reordering
from ...localize.comparison import Comparison, Verdict
from ...localize.search import Result
from ...phrases import listed
from ...results import Finding, Heat
from .facts import other_ids, other_shape, stops_short

UNFED = "its input has no counterpart, so the fault may lie earlier"
SAME_INPUTS = "check that both sides were given the same inputs"
INHERITED = "later places may inherit its error, so mend it and check again"
EXACTLY = "for the exact place, run it with --parity-live"


def findings_of(result: Result, agree: bool, outputs_fit: bool) -> list[Finding]:
    """Behind other inputs or another shape nothing can be judged, so those end the list."""
    found = result.found
    if not agree and (finding := other_ids(found)):
        return [finding]
    findings = [_explained(blame, diagnosis, result) for blame, diagnosis in result.faults]
    if not agree and found.seen.misshapen and (finding := other_shape(found, outputs_fit)):
        before = [*found.errors][: found.seen.misshapen.after]
        findings = [f for f, (blame, _) in zip(findings, result.faults) if blame.match in before]
        return [*findings, replace(finding, source=_source(finding.candidate or "", found))]
    short = not agree and result.patched and stops_short(found)
    if short and short[1] and not any(finding.confirmed for finding in findings):
        return [short[0]]
    if short and findings:
        findings[0] = replace(findings[0], details=(short[0].message, *findings[0].details))
    if result.reordering:
        findings.append(_out_of_order(result.reordering, result))
    half = (result.found.verdicts[match] for match in result.found.judged("half-precision"))
    first = {verdict.match.cand_place: verdict for verdict in [*half][::-1]}
    return findings + [_in_half(verdict, result) for verdict in reversed(first.values())]


def with_cause(finding: Finding, diagnosis: Diagnosis | None) -> Finding:
    if diagnosis and (found := diagnosis.explanation):
        finding = replace(finding, cause=found.cause, message=found.message)
        finding = replace(finding, confirmed=found.confirmed)
    if diagnosis:
        finding = replace(finding, details=finding.details + diagnosis.notes, lines=diagnosis.lines)
    return finding


def worst_rounding(result: Result) -> Finding | None:
    """For outputs that differ although every place has the reference's logic."""
    found = result.found
    worst = max(found.judged("rounding"), key=found.ratio, default=None)
    message = "the logic agrees, but the candidate loses far more to rounding here"
    if worst is None:
        return None
    finding = _finding(Blame(found.verdicts[worst]), result)
    return replace(finding, cause="precision", confirmed=result.digits.upcasts(), message=message)


def _finding(blame: Blame, result: Result) -> Finding:
    found, match = result.found, blame.match
    error, ratio = largest(found.errors[blame.shown_at]), found.ratio(blame.shown_at)
    (module, call, edge, _), owner = match.origin.tap, match.origin.enclosing
    total = 1 if edge == END else found.calls[module]
    unfed = match.origin.tap in found.seen.unfed
    return Finding(
        match.ref_place,
        match.cand_place,
        error=error,
        noise=error / ratio if 0 < ratio < math.inf else found.noise.floor,
        source=None if edge == END else _source(owner, found),
        call=call if total > 1 else None,
        details=_details(blame, found, unfed),
        heat=_heat(blame.shown_at, found),
        inputs_agree=result.patched and bool(owner) and not (unfed or match.wrong_input),
    )


def _details(blame: Blame, found: Comparison, unfed: bool) -> tuple[str, ...]:
    module, _, edge, _ = blame.match.origin.tap
    details = []
    if edge == "in":
        details.append(f"the value is wrong before {module or 'the model'} is called")
    if edge == "in" and not module:
        details.append("the two sides are given different inputs")
    if unfed:
        details.append(UNFED)
    if edge != END and found.calls[module] > 1:
        details.append(f"{blame.bad_calls:,} of its {found.calls[module]:,} calls differ")
    return tuple(details)


def _explained(blame: Blame, diagnosis: Diagnosis, result: Result) -> Finding:
    finding = _narrowed(
        with_cause(_finding(blame, result), diagnosis), blame, diagnosis, result.found
    )
    if blame.verdict.epsilons and diagnosis.explanation is None:
        message = differing(*blame.verdict.epsilons[::-1])
        finding = replace(finding, cause="norm-epsilon", message=message)
    if not result.patched:
        finding = _after_the_last_sound(finding, blame.match, result.found)
    gaps = result.thinned[1] if result.thinned else {}
    gap = gaps.get(blame.match.activation.index)
    narrowed = finding.candidate != blame.match.cand_place
    return _widened(finding, gap, result.found) if gap and not narrowed else finding


def _after_the_last_sound(finding: Finding, match: Match, found: Comparison) -> Finding:
    before = [*takewhile(lambda each: each is not match, found.errors)]
    sound = [each.cand_place for each in before if found.kind(each) == "ok"]
    layer = found.modules.ref.by_path[match.activation.tap.module]
    if sound and layer.kind != "embedding":
        detail = f"it begins after {sound[-1] or 'the inputs'}, the last place that agrees"
    else:
        detail = "nothing computed before it agrees; " + SAME_INPUTS
    return replace(finding, details=(detail, INHERITED, *finding.details))


def _narrowed(finding: Finding, blame: Blame, diagnosis: Diagnosis, found: Comparison) -> Finding:
    """A repair, or the first call that differs, shows which module of the segment is at fault."""
    place, layers = blame.match.cand_place, found.modules.cand.by_path
    repair = diagnosis.explanation if diagnosis.confirmed else None
    # A change to the code around a module may only make up for that module's wrong weights.
    layer = repair.layer if repair else None
    within = diagnosis.layer is not None and place in ancestors(diagnosis.layer)
    if layer in (None, *ancestors(place)) and (layer != place or within):
        layer = None if repair and (repair.weight or not repair.ops) else diagnosis.layer
    unfed = blame.match.origin.tap in found.seen.unfed
    stays = layer == place or (repair and layer in {*ancestors(place)})
    if layer and unfed and not stays:
        details = (*_details(blame, found, unfed=False), *diagnosis.notes)
        return replace(finding, candidate=layer, source=_source(layer, found), details=details)
    if not (repair and place):
        return finding
    # A recurrent layer's cell is no place of its own to the person who wrote the port.
    for path, inner in layers.items() if layers[place].kind not in RECURRENT else ():
        if path.startswith(f"{place}.") and any(w.name == repair.weight for w in inner.weights):
            return replace(finding, candidate=path)
    return finding


def _widened(finding: Finding, gap: tuple[str, str], found: Comparison) -> Finding:
    """An error that is first seen after places that a recording lost may have begun in any."""
    candidate = gap[0] if gap[0] in found.modules.cand.by_path else ""  # or it was renamed since
    seen = f"first seen at {finding.candidate or 'the output'}; {EXACTLY}"
    if not finding.confirmed:  # it was guessed from the last module alone
        finding = replace(finding, cause="unknown", message="")
    return replace(finding, candidate=candidate, reference=gap[1], source=None, details=(seen,))


def _out_of_order(reordering: Reordering, result: Result) -> Finding:
    moved = reordering.moved
    holders = listed([f"{each.block} has those of {each.holds}" for each in moved])
    return replace(
        _finding(reordering.first, result),
        candidate=moved[0].block,
        reference=moved[0].due,
        source=_source(moved[0].block, result.found),
        cause="weight-permuted",
        message=f"the blocks run their weights in another order than the reference's: {holders}",
        details=("nothing after it was placed; put the blocks in order first",),
    )


def _in_half(verdict: Verdict, result: Result) -> Finding:
    (error, noise, angle), dtype = verdict.in_half or (0, 0, 0), result.digits.upcast_from or ""
    finite = math.isfinite(error)
    message = (
        f"angles of up to {angle:g} radians are held in {dtype}; "
        * bool(angle)
        + f"it agrees when run in float64, and {'not' if finite else 'overflows'} in {dtype}; "
        "compute this step in float32"
    )
    finding = replace(
        _finding(Blame(verdict), result), error=error, message=message, confirmed=True
    )
    if finite:
        return replace(finding, noise=noise, cause="precision")
    return replace(finding, noise=roundoff(dtype), cause="non-finite")


def _heat(match: Match, found: Comparison) -> Heat | None:
    kept, link = found.actual.get(match), match.links[0]
    if kept is None or not WANTED.get():
        return None
    cand = link.alignment.of_cand(kept.get())
    return heat(Tensor.of(link.ref()), Tensor.of(cand), link.mask(found.masks))


def _source(path: str, found: Comparison) -> str | None:
    """The module's own code or, for one of a framework's, the line of the port that uses it."""
    layers = found.modules.cand.by_path
    own = layers[path].source
    for above in ancestors(path) if own and is_stock(own) else ():
        source = layers[above].source if above in layers else None
        if source and not is_stock(source):
            return _line_using(source, path.removeprefix(above).lstrip(".").partition(".")[0])
    return own


def _line_using(function: str, attribute: str) -> str:
    file, _, start = function.rpartition(":")
    lines = linecache.getlines(file)[int(start) - 1 :] if start.isdigit() else []
    definitions = 0
    for offset, line in enumerate(lines):
        definitions += line.lstrip().startswith(("def ", "class "))
        if definitions > 1:
            break
        if re.search(rf"self\.{re.escape(attribute)}\b", line):
            return f"{file}:{int(start) + offset}"
    return function
