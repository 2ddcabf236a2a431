"""Writes a fault that the search placed as a finding."""

from __future__ import annotations

import linecache
import math
import re
from dataclasses import replace

from ..frameworks.protocol import Layer
from ..numerics.heat import WANTED, heat
from ..numerics.tensors import Tensor, roundoff
from ..phrases import listed
from ..results import Finding, Heat
from ..tracing.faults import Fault, blame
from ..tracing.gauge import size
from ..tracing.order import out_of_order
from ..tracing.pairs import Pair
from ..tracing.partners import ancestors
from ..tracing.search import Outcome, Search
from ..tracing.trace import END

# The fault is never in a framework's own layer, but in how the port builds or calls it.
_STOCK = re.compile(r"[/\\](torch[/\\]nn|keras[/\\]src|flax[/\\](linen|nnx))[/\\]")
UNFED = "its input has no counterpart, so the fault may lie earlier"


def native_findings(search: Search, outcome: Outcome) -> list[Finding]:
    findings: dict[str | None, Finding] = {}
    dtype = search.candidate.wide or search.precision
    for pair, fault in outcome.native.items():
        error, noise = fault.error, fault.noise
        finding = finding_at(blame(pair, pair), search, outcome)
        finite = math.isfinite(error)
        message = (
            f"it agrees when run in float64, and {'not' if finite else 'overflows'} in "
            f"{dtype}; compute this step in float32"
        )
        if fault.angle:
            message = f"angles of up to {fault.angle:g} radians are held in {dtype}; {message}"
        cause = "precision" if finite else "non-finite"
        noise = noise if finite else roundoff(dtype)
        finding = replace(finding, error=error, noise=noise, cause=cause, message=message)
        findings.setdefault(finding.candidate, replace(finding, confirmed=True))
    return [*findings.values()]


def finding_at(fault: Fault, search: Search, outcome: Outcome) -> Finding:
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
        details.append(UNFED)
    if total > 1:
        details.append(f"{fault.bad_calls:,} of its {total:,} calls differ")
    return Finding(
        fault.reference,
        fault.candidate,
        error=error,
        noise=error / ratio if 0 < ratio < float("inf") else gauge.floor,
        source=None if edge == END else _source(fault.owner, search.setting.cand_layers),
        call=call if total > 1 else None,
        details=tuple(details),
        heat=_heat(pair, search, outcome),
        inputs_agree=bool(fault.owner) and not (unfed or fault.pair.gap),
    )


def moved_earlier(finding: Finding, layer: str, search: Search) -> Finding:
    """A finding that was `UNFED`, once a repair has shown the layer in which it lies."""
    details = tuple(detail for detail in finding.details if detail != UNFED)
    source = _source(layer, search.setting.cand_layers)
    return replace(finding, candidate=layer, source=source, details=details)


def up_to_a_reordering(
    placed: list[tuple[Fault, Finding]], search: Search, outcome: Outcome
) -> tuple[list[tuple[Fault, Finding]], list[Finding]]:
    """The faults before blocks that are out of order, and one finding for all that follows."""
    moved = out_of_order(search, outcome)
    inside = (i for i, (f, _) in enumerate(placed) if moved[0].block in ancestors(f.candidate))
    first = next(inside, None) if moved else None
    if first is None:
        return placed, []
    holders = listed([f"{each.block} has those of {each.holds}" for each in moved])
    finding = replace(
        placed[first][1],
        candidate=moved[0].block,
        reference=moved[0].due,
        source=_source(moved[0].block, search.setting.cand_layers),
        cause="weight-permuted",
        message=f"the blocks run their weights in another order than the reference's: {holders}",
        details=("nothing after it was placed; put the blocks in order first",),
    )
    return placed[:first], [finding]


def _heat(pair: Pair, search: Search, outcome: Outcome) -> Heat | None:
    kept, link = outcome.survey.actual.get(pair), pair.links[0]
    if kept is None or not WANTED.get():
        return None
    theirs = link.alignment.theirs(kept.get())
    return heat(Tensor.of(link.ours()), Tensor.of(theirs), link.live(search.setting.live))


def _source(path: str, layers: dict[str, Layer]) -> str | None:
    """The layer's own code, or for a stock layer the line of the port that uses it."""
    own = layers[path].source
    for above in ancestors(path) if own and _STOCK.search(own) else ():
        source = layers[above].source if above in layers else None
        if source and not _STOCK.search(source):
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
