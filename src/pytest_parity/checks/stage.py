"""Runs two functions on the same inputs, and compares what they return."""

from __future__ import annotations

from contextlib import closing
from dataclasses import replace

from ..core.store import Store
from ..results import Check
from ..sides.recordings.scopes import Unavailable, off_the_record
from ..sides.sameness import sameness
from ..sides.side import Side, leaving_no_trace
from .compare import Criteria
from .judging.end_to_end import end_to_end
from .searching.by_value import first_fault_by_value, with_placed
from .searching.inside import look_inside
from .searching.remedies import FailedCheck
from .wrappers.sharded import on_every_rank

OUTPUTS_ALONE = "only its outputs are recorded; to place the fault, use bisect or --parity-live"


def stage(name: str, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    same = sameness(reference, candidate)
    may_look_inside = len(reference.models) == len(candidate.models) == 1 and not same
    with leaving_no_trace(reference, candidate), on_every_rank(candidate) as ranks:
        checks = [_stage(name, reference, side, criteria, may_look_inside) for side in ranks.sides]
        check = ranks.worst(checks)
    return replace(check, notes=check.notes + same)


def _stage(
    name: str, reference: Side, candidate: Side, criteria: Criteria, may_look_inside: bool
) -> Check:
    check = end_to_end(name, "stage", reference, candidate, criteria)
    values_differ = any(not row.ok and row.compared and row.max is not None for row in check.rows)
    if not (values_differ and may_look_inside):
        return check
    try:
        with off_the_record(), closing(Store()) as store:
            placed, result = look_inside(check, reference, candidate, criteria, store)
            if result is None:
                return placed
            failed = FailedCheck(placed, reference, candidate, criteria)
            by_value = first_fault_by_value(failed, result)
            return with_placed(placed, by_value) if by_value else placed
    except Unavailable:
        return replace(check, notes=(*check.notes, OUTPUTS_ALONE))
