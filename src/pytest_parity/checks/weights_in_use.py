"""The weights of two models that were also run, where a run's verdict comes first.

A port may fold a scale into a weight, or drop a head that only training needs. So weights fail
only where they differ, are surely a pair, and no run has shown their layer to agree.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ..backends.protocol import Capability
from ..core.modules import Layer
from ..errors import UsageError
from ..phrases import count, listed
from ..results import Check, Row
from ..runners.runner import Runner
from .weights import weights

# With more of the reference's weights than this missing, the port is of a part of it.
MOST_MISSING = 0.02
MOSTLY = 0.7
# Every run reads all the weights of these layers.
READ_WHOLE = ("dense", "conv", "depthwise", "conv-transpose", "norm", "batch-norm")


def weights_in_use(reference: Runner, candidate: Runner, search: Check) -> Check | str:
    """Or why they were not compared."""
    if Capability.WEIGHTS not in reference.can & candidate.can or candidate.quantised:
        return "the weights were not compared, as a side does not show them as floats"
    if reference.can & (Capability.KEEP | Capability.REPLAY):
        return "the weights were not compared, as a recording does not keep them"
    try:
        check = weights(reference.models[0].native, candidate.models[0].native, rounding=True)
    except UsageError as error:
        return f"the weights were not compared: {error}"
    layers = {w.name: layer for layer in candidate.models[0].layers() for w in layer.weights}
    findings = iter(check.findings)
    rows, kept = [], []
    aside: dict[str, list[Row]] = {"reference": [], "candidate": [], "rewritten": [], "unsure": []}
    for row in check.rows:
        finding = None if row.ok else next(findings)
        if finding is None:
            rows.append(row)
        elif finding.candidate is None or finding.reference is None:
            aside["candidate" if finding.candidate else "reference"].append(row)
        elif _was_judged(row, layers.get(finding.candidate), search):
            aside["rewritten"].append(row)
        elif row.compared and (
            2 * row.over <= row.compared or _namesakes(finding.reference, finding.candidate)
        ):
            rows.append(row)
            kept.append(finding)
        else:
            aside["unsure"].append(row)
    if not rows:
        return "no weight could be paired with an equal one, so only running has judged them"
    said = {
        kind: _WORDS[kind].format(count(len(found), "weight"), listed([r.path for r in found], 3))
        for kind, found in aside.items()
        if found
    }
    ours, theirs, paired = (
        sum(math.prod(row.shape or ()) for row in each)
        for each in (aside["reference"], aside["candidate"], rows)
    )
    grave = ["unsure", "rewritten", *["reference"] * (ours - theirs > MOST_MISSING * paired)]
    stacks = (row for row in aside["candidate"] if len(row.shape or ()) > 2)
    if any(layers[row.path].kind not in READ_WHOLE for row in stacks if row.path in layers):
        said["candidate"] += "; of such a stack, a run judges only the experts that it chooses"
        grave.append("candidate")
    caveats = tuple(said.pop(kind) for kind in grave if kind in said)
    notes = (*said.values(), *check.notes)
    return replace(check, rows=tuple(rows), findings=tuple(kept), notes=notes, caveats=caveats)


_WORDS = {
    "reference": "only the reference has {}: {}",
    "candidate": "only the candidate has {}: {}",
    "rewritten": "other values in {}, though the outputs agree: {}",
    "unsure": "no run has judged {} with no equal in the reference: {}",
}


def _namesakes(first: str, second: str) -> bool:
    return f".{first}".endswith(f".{second}") or f".{second}".endswith(f".{first}")


def _was_judged(row: Row, layer: Layer | None, search: Check) -> bool:
    """Of a table or a stack of experts, a run reads a part. If most of it differs, so does that."""
    if layer is None or search.coverage is None or layer.path in search.coverage._idle:
        return False
    verdicts = {place.verdict for place in search.places if place.candidate == layer.path}
    if not search.ok and (not verdicts or "fault" in verdicts):
        return False
    return bool(row.compared) and (layer.kind in READ_WHOLE or row.over > MOSTLY * row.compared)
