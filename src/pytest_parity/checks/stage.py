"""Runs two functions on the same inputs, and compares what they return."""

from __future__ import annotations

from dataclasses import replace

from ..backends.protocol import Capability
from ..results import Check
from ..sides.sameness import sameness
from ..sides.side import Side, leaving_no_trace
from .compare import Criteria
from .end_to_end import end_to_end, in_one_layout
from .inside import look_inside
from .sharded import on_every_rank

OUTPUTS_ALONE = "only its outputs are recorded; to place the fault, use bisect or --parity-live"


def stage(name: str, reference: Side, candidate: Side, criteria: Criteria) -> Check:
    def compare(seen: Side) -> Check:
        reference, seen = in_one_layout(first, seen)
        check = end_to_end(name, "stage", reference, seen, criteria)
        numeric = any(not row.ok and row.compared and row.max is not None for row in check.rows)
        between_models = len(reference.models) == len(seen.models) == 1 and not same
        if not (numeric and between_models):
            return check
        if reference.can & (Capability.KEEP | Capability.REPLAY):
            return replace(check, notes=(*check.notes, OUTPUTS_ALONE))
        return look_inside(check, reference, seen, criteria)

    first = reference
    same = sameness(reference, candidate)
    with leaving_no_trace(reference, candidate):
        check = on_every_rank(candidate, compare)
    return replace(check, notes=check.notes + same)
