"""The weights of two models that were also run, where a run's verdict comes first.

A port may fold a scale into a weight, or drop a head that only training needs. So a weight that
differs is a fault only if it is surely the other's counterpart, and no run has read all of it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from ...backends.protocol import Capability
from ...core.names import are_namesakes
from ...core.tensors import Array, Tensor, coarsest, kind_of, roundoff
from ...core.thresholds import FACTOR, MOSTLY_CHANGED, SAME_WEIGHT
from ...errors import UsageError
from ...inputs.clues import ROWS_AT_ONCE
from ...inputs.shipped import ShippedModel
from ...phrases import count, listed
from ...results import Check, Finding, Row
from ...sides.models import as_model, as_pipeline
from ...sides.recordings.scopes import Unavailable
from ...verdict.gaps import Gap
from ...verdict.kinds import GapKind
from ..examining.examination import Examination
from ..weights import compared_weights, rows_with_findings
from .ignored import without_ignored_weights
from .kept_weights import ComparedWeights, compared_by_prints, kept_weights
from .loading import loading_gaps
from .reach import READ_WHOLE, Reach, Reaches
from .spare_rows import JudgedTables, tables_in_use
from .tables import keep_tables, unpaired_tables, without_rounding
from .weight_prints import as_printed, checksum_of

LABEL = "weights"


@dataclass
class _Sorted:
    """The weights by what became of them, under the candidate's names where it has them."""

    rows: list[Row] = field(default_factory=list)  # those that are equal, and the faults
    faults: list[Finding] = field(default_factory=list)
    rewritten: list[str] = field(default_factory=list)
    unexplained: list[str] = field(default_factory=list)
    unrecorded: list[str] = field(default_factory=list)  # only their values could tell
    only_in_reference: list[str] = field(default_factory=list)
    only_in_candidate: list[str] = field(default_factory=list)


def weights_in_use(examination: Examination) -> tuple[Check | None, list[Gap]]:
    """The check, if any weight could be compared, and the gaps among all the weights."""
    reaches = Reach(examination, 0), Reach(examination, 1)
    gaps = [gap for model in examination.pair.models for gap in unloaded_weights(model)]
    try:
        compared = _compared(examination, reaches)
    except UsageError as error:
        return None, [*gaps, *_uncompared(reaches, examination, str(error))]
    wanted = without_ignored_weights(compared.check, examination.request.criteria.ignore)
    weights = _sorted(compared._replace(check=wanted), reaches, examination.search)
    _add_tables(weights, tables_in_use(examination.pair))
    if not examination.differs:
        gaps += _gaps(weights, reaches, examination)
        gaps += unpaired_tables(reaches, compared.check)
    if not weights.rows:
        return None, gaps
    rewritten = []
    if weights.rewritten:
        facts = count(len(weights.rewritten), "weight"), listed(weights.rewritten, 3)
        rewritten.append(Gap(GapKind.REWRITTEN, facts=facts))
    rows, findings = tuple(weights.rows), tuple(weights.faults)
    if not compared.is_by_value:  # a report would give an estimate as if it were a count
        rows = tuple(replace(row, over=0) for row in rows)
    return replace(compared.check, rows=rows, findings=findings, _unjudged=tuple(rewritten)), gaps


def _compared(examination: Examination, reaches: Reaches) -> ComparedWeights:
    reference, candidate = examination.pair.sides
    if Capability.WEIGHTS not in reference.can & candidate.can or candidate.quantised:
        raise UsageError("a side does not show them as floats")
    natives = reference.models[0].native, candidate.models[0].native
    precision = coarsest("float32", reference.precision, candidate.precision)
    try:
        rules = examination.request.criteria.rules
        check = compared_weights(*natives, rules=rules, rounding=precision)
    except Unavailable:
        return compared_by_prints(reaches, examination.archive.kept(LABEL))
    check = without_rounding(check, reaches)
    examination.archive.keep(LABEL, lambda: kept_weights(reaches, check))
    keep_tables(reaches)
    return ComparedWeights(check)


def unloaded_weights(side: ShippedModel) -> Iterator[Gap]:
    """But for those that inference does without."""
    model = as_model(side.model) or as_pipeline(side.model)
    layers = model.layers() if model and side.loading.unloaded else ()
    names = (weight.name for layer in layers for weight in layer.weights if not weight.buffer)
    return loading_gaps(side.loading, side.label, names, side.shipment.spare_weights)


def _sorted(compared: ComparedWeights, reaches: Reaches, search: Check) -> _Sorted:
    weights = _Sorted()
    for row, finding in rows_with_findings(compared.check):
        if finding is None:
            weights.rows.append(row)
        elif finding.candidate is None:
            if row.path in reaches[0].weights:
                weights.only_in_reference.append(row.path)
        elif finding.reference is None:
            if row.path in reaches[1].weights:
                weights.only_in_candidate.append(row.path)
        else:
            is_rewritten = _is_rewritten(row, finding.reference, reaches, search)
            if is_rewritten:
                weights.rewritten.append(row.path)
            elif is_rewritten is None or row.path in compared.doubtful:
                weights.unrecorded.append(row.path)
            elif row.compared and _is_counterpart(row, finding.reference):
                weights.rows.append(row)
                weights.faults.append(finding)
            else:
                weights.unexplained.append(row.path)
    return weights


def _add_tables(weights: _Sorted, tables: JudgedTables) -> None:
    """These have no equal of their shape, but were compared without their spare rows."""
    weights.only_in_reference[:] = [n for n in weights.only_in_reference if n not in tables.of_ref]
    for names in (weights.only_in_candidate, weights.unexplained, weights.unrecorded):
        names[:] = [name for name in names if name not in tables.of_cand]
    for row, finding in tables.faults:
        weights.rows.append(row)
        weights.faults.append(finding)


def _is_counterpart(row: Row, ref_name: str) -> bool:
    return are_namesakes(ref_name, row.path) or row.over <= SAME_WEIGHT * row.compared


def _is_rewritten(row: Row, ref_name: str, reaches: Reaches, search: Check) -> bool | None:
    """Whether the runs show the candidate's other values to be right. None if that is not known."""
    reach = reaches[1]
    if not row.compared or row.path not in reach.weights or search.coverage is None:
        return False
    layer = reach.layer_of(row.path)
    verdicts = {place.verdict for place in search.places if place.candidate == layer.path}
    if layer.path in search.coverage._muted:
        return False
    if search.differs and (not verdicts or "fault" in verdicts):
        return False
    if layer.kind not in READ_WHOLE and row.over <= MOSTLY_CHANGED * row.compared:
        return False
    extent = reach.extent(row.path)
    if extent in ("rows", "experts") and ref_name in reaches[0].weights:
        return _was_scaled(ref_name, row.path, reaches)
    return extent == "whole"


def _was_scaled(ref_name: str, cand_name: str, reaches: Reaches) -> bool | None:
    """A recording knows that only of the table that the candidate had when it was made."""
    reference, candidate = reaches

    def by_value() -> bool:
        return _is_scaled_copy(reference.model.read(ref_name), candidate.model.read(cand_name))

    table = as_printed(candidate.model.read(cand_name), "float32")
    label = "scaled copy", ref_name, checksum_of(table)
    try:
        return reference.shipped.archive.recall(label, by_value)
    except Unavailable:
        return None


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


def _gaps(weights: _Sorted, reaches: Reaches, examination: Examination) -> Iterator[Gap]:
    candidate = reaches[1]
    unexplained = [name for name in weights.unexplained if not candidate.is_spare(name)]
    for part, names in candidate.parts(unexplained).items():
        yield Gap(GapKind.OTHER_VALUES, part, candidate.shipped.label, (listed(names, 3),))
    if weights.unrecorded:
        lacking = f"the values to judge {listed(weights.unrecorded, 3)} by, which has changed since"
        yield Gap(GapKind.RECORDING, facts=(lacking,))
    yield from _of_lone(reaches[0], weights.only_in_reference)
    yield from _of_lone(reaches[1], weights.only_in_candidate)
    equal = {row.path for row in weights.rows if row.ok}
    names = [name for name in candidate.learnt() if name in equal]
    yield from _unreached(candidate, names, examination, reaches[0])


def _of_lone(reach: Reach, lone: list[str]) -> Iterator[Gap]:
    """The weights that only one side has. The runs judge those that they read whole."""
    label, learnt = reach.shipped.label, set(reach.learnt())
    by_extent: dict[str, list[str]] = defaultdict(list)
    for name in lone:
        if reach.is_spare(name):
            by_extent["spare"].append(name)
        else:
            extent = reach.extent(name) if name in learnt else "whole"
            by_extent["rows" if extent == "none" else extent].append(name)
    for kind, extent in ((GapKind.EXPERTS, "experts"), (GapKind.LONE_WEIGHT, "rows")):
        for part, names in reach.parts(by_extent[extent]).items():
            yield Gap(kind, part, label, (listed(names, 3),))
    if spare := by_extent["spare"]:
        yield Gap(GapKind.SPARE, side=label, facts=(listed(list(reach.parts(spare))),))
    if judged := by_extent["whole"]:
        facts = count(len(judged), "weight"), listed(judged, 3)
        yield Gap(GapKind.JUDGED_BY_RUNS, side=label, facts=facts)


def _unreached(
    reach: Reach, names: list[str], examination: Examination, other: Reach | None = None
) -> Iterator[Gap]:
    """Equal weights do not make a part the same, unless its code has run."""
    doubtful = [name for name in names if not reach.needs_no_further_run(name)]
    if doubtful and examination.same_code:  # which spares a run, as the gap will be closed
        coverage = examination.search.coverage
        called = frozenset().union(*coverage._called) if coverage else frozenset()
        doubtful = [name for name in doubtful if reach.layer_of(name).path not in called]
    else:
        doubtful = [name for name in doubtful if reach.extent(name) == "none"]
    if other is not None:  # a leftover, as of fused layers, whose work the runs have compared
        doubtful = [name for name in doubtful if not other.was_seen_to_run(name)]
    for part in reach.parts(doubtful):
        yield Gap(GapKind.UNREACHED, part, reach.shipped.label)


def _uncompared(reaches: Reaches, examination: Examination, why: str) -> Iterator[Gap]:
    """The runs then judge what they read whole, of a side that shows its weights."""
    if examination.differs:
        return
    yield Gap(GapKind.ONLY_RUN, facts=(why,))
    reach = next((reach for reach in reaches if reach.learnt()), None)
    if reach is None:
        return
    names = [name for name in reach.learnt() if not reach.is_spare(name)]
    yield from _unreached(reach, names, examination)
    if partly := [name for name in names if reach.extent(name) in ("rows", "experts")]:
        yield Gap(GapKind.UNCOMPARED, side=reach.shipped.label, facts=(listed(partly, 3), why))
