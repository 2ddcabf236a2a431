"""The weights of two models that were also run, where a run's verdict comes first.

A port may fold a scale into a weight, or drop a head that only training needs. So a weight that
differs is a fault only if it is surely the other's counterpart, and no run has read all of it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ...backends.protocol import Capability
from ...core.tensors import Array, Tensor, coarsest, kind_of, roundoff
from ...core.thresholds import FACTOR
from ...errors import UsageError
from ...inputs.clues import ROWS_AT_ONCE
from ...inputs.shipped import ShippedModel
from ...phrases import count, listed
from ...results import Check, Finding, Row
from ...sides.models import as_model, as_pipeline
from ...verdict.gaps import Gap, GapKind
from ..weights import compared_weights
from .loading import loading_gaps
from .reach import READ_WHOLE, Reach
from .runs import Runs

# A weight that was rewritten has changed almost everywhere. Fewer changes than this are damage.
MOSTLY = 0.7


@dataclass
class _Sorted:
    """The candidate's names, but for the first list in `lone`."""

    rows: list[Row] = field(default_factory=list)
    faults: list[Finding] = field(default_factory=list)
    rewritten: list[str] = field(default_factory=list)
    unexplained: list[str] = field(default_factory=list)
    lone: tuple[list[str], list[str]] = field(default_factory=lambda: ([], []))


def weights_in_use(runs: Runs) -> tuple[Check | None, list[Gap]]:
    """The check, if any weight could be compared, and the gaps among all the weights."""
    reaches = Reach(runs, 0), Reach(runs, 1)
    gaps = [gap for side in runs.pair.sides for gap in unloaded_weights(side)]
    try:
        check = _compared(runs)
    except UsageError as error:
        return None, [*gaps, *_uncompared(reaches, runs, str(error))]
    found = _sorted(check, reaches, runs.search)
    if not runs.differ:
        gaps += _gaps(found, reaches, runs)
    if not found.rows:
        return None, gaps
    rewritten = []
    if found.rewritten:
        facts = count(len(found.rewritten), "weight"), listed(found.rewritten, 3)
        rewritten.append(Gap(GapKind.REWRITTEN, facts=facts))
    rows, findings = tuple(found.rows), tuple(found.faults)
    return replace(check, rows=rows, findings=findings, _unjudged=tuple(rewritten)), gaps


def _compared(runs: Runs) -> Check:
    reference, candidate = runs.pair.runners()
    if Capability.WEIGHTS not in reference.can & candidate.can or candidate.quantised:
        raise UsageError("a side does not show them as floats")
    return compared_weights(reference.models[0].native, candidate.models[0].native, rounding=True)


def unloaded_weights(side: ShippedModel) -> Iterator[Gap]:
    """But for those that inference does without."""
    model = as_model(side.model) or as_pipeline(side.model)
    layers = model.layers() if model and side.loading.unloaded else ()
    names = (weight.name for layer in layers for weight in layer.weights if not weight.buffer)
    return loading_gaps(side.loading, side.label, names, side.shipment.spare_weights)


def _sorted(check: Check, reaches: tuple[Reach, Reach], search: Check) -> _Sorted:
    found, findings = _Sorted(), iter(check.findings)
    for row in check.rows:
        if row.ok:
            found.rows.append(row)
            continue
        finding = next(findings)
        if finding.reference is None or finding.candidate is None:
            own = 0 if finding.candidate is None else 1
            if row.path in reaches[own].weights:
                found.lone[own].append(row.path)
        elif _is_rewritten(row, finding.reference, reaches, search):
            found.rewritten.append(row.path)
        elif row.compared and _is_counterpart(row, finding.reference):
            found.rows.append(row)
            found.faults.append(finding)
        else:
            found.unexplained.append(row.path)
    return found


def _is_counterpart(row: Row, ref_name: str) -> bool:
    namesakes = f".{ref_name}".endswith(f".{row.path}") or f".{row.path}".endswith(f".{ref_name}")
    return namesakes or 2 * row.over <= row.compared


def _is_rewritten(row: Row, ref_name: str, reaches: tuple[Reach, Reach], search: Check) -> bool:
    """Whether the runs show the candidate's other values to be right."""
    reach = reaches[1]
    if not row.compared or row.path not in reach.weights or search.coverage is None:
        return False
    layer = reach.layer_of(row.path)
    verdicts = {place.verdict for place in search.places if place.candidate == layer.path}
    if layer.path in search.coverage._muted:
        return False
    if search.differs and (not verdicts or "fault" in verdicts):
        return False
    if layer.kind not in READ_WHOLE and row.over <= MOSTLY * row.compared:
        return False
    extent = reach.extent(row.path)
    if extent in ("rows", "experts") and ref_name in reaches[0].weights:
        return _is_scaled_copy(reaches[0].model.read(ref_name), reach.model.read(row.path))
    return extent == "whole"


def _is_scaled_copy(ref: Tensor, cand: Tensor) -> bool:
    """With one factor, and one row added to all. The rows that were read vouch for the rest."""
    if ref.shape != cand.shape or kind_of(cand.dtype) != "float":
        return False

    def rows(tensor: Tensor, start: int, stop: int) -> Array:
        return np.asarray(Tensor(tensor.data[start:stop], tensor.dtype).values(), np.float64)

    first_ref, first_cand = rows(ref, 0, ROWS_AT_ONCE), rows(cand, 0, ROWS_AT_ONCE)
    spread = first_ref - first_ref.mean(axis=0)
    factor = (spread * first_cand).sum() / ((spread * spread).sum() or 1)
    offset = (first_cand - factor * first_ref).mean(axis=0)
    limit = FACTOR * roundoff(coarsest(ref.dtype, cand.dtype, "float32")) * np.abs(first_cand).max()
    for start in range(0, ref.shape[0], ROWS_AT_ONCE):
        stop = start + ROWS_AT_ONCE
        error = rows(cand, start, stop) - factor * rows(ref, start, stop) - offset
        if not np.abs(error).max() <= limit:
            return False
    return True


def _gaps(found: _Sorted, reaches: tuple[Reach, Reach], runs: Runs) -> Iterator[Gap]:
    candidate = reaches[1]
    unexplained = [name for name in found.unexplained if not candidate.is_spare(name)]
    for part, names in candidate.parts(unexplained).items():
        yield Gap(GapKind.OTHER_VALUES, part, candidate.side.label, (listed(names, 3),))
    for reach, lone in zip(reaches, found.lone):
        yield from _of_lone(reach, lone)
    equal = {row.path for row in found.rows if row.ok}
    names = [name for name in candidate.learnt() if name in equal]
    yield from _unreached(candidate, names, runs, reaches[0])


def _of_lone(reach: Reach, lone: list[str]) -> Iterator[Gap]:
    label, learnt = reach.side.label, set(reach.learnt())
    spare = [name for name in lone if reach.is_spare(name)]
    extents = {name: reach.extent(name) for name in lone if name in learnt and name not in spare}
    stacks = [name for name, extent in extents.items() if extent == "experts"]
    unread = [name for name, extent in extents.items() if extent in ("rows", "none")]
    for kind, names in ((GapKind.EXPERTS, stacks), (GapKind.LONE_WEIGHT, unread)):
        for part, own in reach.parts(names).items():
            yield Gap(kind, part, label, (listed(own, 3),))
    if spare:
        yield Gap(GapKind.SPARE, side=label, facts=(listed(list(reach.parts(spare))),))
    told = {*spare, *stacks, *unread}
    if judged := [name for name in lone if name not in told]:
        facts = count(len(judged), "weight"), listed(judged, 3)
        yield Gap(GapKind.JUDGED_BY_RUNS, side=label, facts=facts)


def _unreached(
    reach: Reach, names: list[str], runs: Runs, other: Reach | None = None
) -> Iterator[Gap]:
    """Equal weights do not make a part the same, unless its code has run."""
    doubtful = [
        name
        for name in names
        if not (
            reach.surely_ran(name) or reach.is_spare(name) or reach.has_a_sibling_that_ran(name)
        )
    ]
    if doubtful and runs.same_code:  # which spares a run, as the gap will be closed
        called = runs.search.coverage._called if runs.search.coverage else ()
        doubtful = [n for n in doubtful if not any(reach.layer_of(n).path in c for c in called)]
    else:
        doubtful = [name for name in doubtful if reach.extent(name) == "none"]
    if other is not None:  # a leftover, as of fused layers, whose work the runs have compared
        doubtful = [name for name in doubtful if not other.was_seen_to_run(name)]
    for part in reach.parts(doubtful):
        yield Gap(GapKind.UNREACHED, part, reach.side.label)


def _uncompared(reaches: tuple[Reach, Reach], runs: Runs, why: str) -> Iterator[Gap]:
    """The runs then judge what they read whole, of a side that shows its weights."""
    if runs.differ:
        return
    yield Gap(GapKind.ONLY_RUN, facts=(why,))
    reach = next((reach for reach in reaches if reach.learnt()), None)
    if reach is None:
        return
    names = [name for name in reach.learnt() if not reach.is_spare(name)]
    yield from _unreached(reach, names, runs)
    if partly := [name for name in names if reach.extent(name) in ("rows", "experts")]:
        yield Gap(GapKind.UNCOMPARED, side=reach.side.label, facts=(listed(partly, 3), why))
