"""Finds every faulty place in a port, with no stage list, name map or tolerance."""

from __future__ import annotations

from dataclasses import replace

from ..models.sides import Side, leaving_no_trace, sameness
from ..results import Check
from .placing import look_inside
from .stage import end_to_end
from .values import Criteria


def bisect(reference: Side, candidate: Side, criteria: Criteria) -> Check:
    with leaving_no_trace(reference, candidate):
        check = end_to_end("bisect", "bisect", reference, candidate, criteria)
        check = look_inside(check, reference, candidate, criteria)
    return replace(check, notes=check.notes + sameness(reference, candidate))
